//! What belongs to the host or to another container stays theirs, and a limit holds at every stage.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;

use rustix::process::Signal;
use serde_json::{Value, json};

use super::ROOT;
use super::container::{Container, IDLE};
use super::seccomp::refusing_mkdir;
use crate::harness::{Test, World, eventually, processes_in, status_field, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(mask_does_not_expose_the_hosts_null).locally(ROOT),
        test!(stream_does_not_expose_the_hosts_null).locally(ROOT),
        test!(accounts_are_not_read_through_a_descriptor),
        test!(links_do_not_lead_a_volume_to_proc_or_the_root),
        test!(recursive_options_stay_with_their_volume),
        test!(hook_from_the_image_has_the_limits),
        test!(waiting_init_has_its_filter_and_no_more_capabilities).locally(ROOT),
        test!(waiting_needs_nothing_of_the_profile).locally(ROOT),
        test!(stopped_container_spares_the_heir_of_its_cgroup).locally(ROOT).in_guests(ROOT),
        test!(only_the_containers_own_root_is_unmounted).locally(ROOT),
        test!(hung_hook_ends_with_create),
        test!(time_limit_reaches_what_outlives_init).locally(ROOT),
        test!(time_limit_reaches_exec_before_start).locally(ROOT),
        test!(exec_stays_out_of_namespaces_that_init_made).locally(ROOT),
        test!(exec_needs_room_for_one_process).locally(ROOT).in_guests(ROOT),
        test!(user_namespace_may_borrow_the_hosts_sysfs).locally(ROOT),
        test!(usage_errors_reach_the_log),
    ]
}

const READ_ONLY: &str = "Read-only file system";

/// A node of the test's own, to stand for the host's.
fn own_null(world: &World) -> String {
    let path = world.path("null");
    world.unconfined().command(&["mknod", "-m", "666", &path, "c", "1", "3"]).succeeds();
    path
}

fn mode(world: &World, path: &str) -> u32 {
    world.metadata(path).mode() & 0o777
}

fn mask_does_not_expose_the_hosts_null(world: &World) {
    let (null, mut container) = (own_null(world), Container::new(world));
    container.after_mounting(&format!("mount --bind {null} /dev/null")).write("secret", "");
    container.sh("chmod 600 /secret").succeeds();
    container.set("linux.maskedPaths", ["/secret"]).sh("echo >/secret; cat /secret").succeeds();
    container.sh("chmod 600 /secret").fails_with(READ_ONLY);

    // A user namespace gets the host's nodes, and this one maps their owner.
    container.map_ids(&[[0, 0, 1]], &[[0, 0, 1]]);
    container.sh("echo >/dev/null; chmod 600 /dev/null").fails_with(READ_ONLY);
    assert_eq!(mode(world, &null), 0o666);
}

fn stream_does_not_expose_the_hosts_null(world: &World) {
    let (mut container, running) = (Container::new(world), Container::running(world));
    let change = "cat; chmod 600 /proc/self/fd/0";
    for (path, expected) in [(own_null(world), 0o666), (world.write("file", ""), 0o600)] {
        container.sh(change).stdin(File::open(&path).unwrap()).succeeds();
        running.exec(&[], change).stdin(File::open(&path).unwrap()).succeeds();
        assert_eq!(mode(world, &path), expected, "{path}");
    }
}

fn accounts_are_not_read_through_a_descriptor(world: &World) {
    let accounts = "root:x:0:0::/found:/bin/sh\n";
    let (outside, mut container) = (world.write("accounts", accounts), Container::new(world));
    container.write("accounts", accounts);
    container.script("echo $HOME");
    let home = |target: &str| {
        let link = world.symlink(&container.path("etc/passwd"), target);
        let home = container.make("run", &["--preserve-fds", "1"]).redirected("3</").succeeds();
        fs::remove_file(link).unwrap();
        home
    };
    assert_eq!(home("/accounts"), "/found\n");
    for descriptor in 3..8 {
        assert_eq!(
            home(&format!("/proc/self/fd/{descriptor}/{}{outside}", "../".repeat(9))),
            "/\n"
        );
    }
}

fn links_do_not_lead_a_volume_to_proc_or_the_root(world: &World) {
    let volume = world.mkdir("volume");
    for target in ["/proc", "/proc/sys", "/other/sys", "/", "..", "/elsewhere"] {
        let mut container = Container::new(world);
        world.symlink(&container.path("data"), target);
        container.mount("proc", "/other", &[]).bind(&volume, "/data", &["rbind", "rro"]);
        match target {
            "/elsewhere" => container.sh("touch /file /data/file").fails_with(READ_ONLY),
            _ => container.gets_refused(&["/data", "a link leads"]),
        }
    }
}

fn recursive_options_stay_with_their_volume(world: &World) {
    // Once the volume is at /mnt, its own link makes /data mean the root.
    let (volume, mut container) = (world.mkdir("volume"), Container::new(world));
    world.symlink(&format!("{volume}/turn"), "/bin");
    world.mkdir(&container.path("mnt/turn"));
    world.symlink(&container.path("data"), "/mnt/turn/..");
    container.bind(&volume, "/data", &["rbind", "rro"]).sh("touch /file").succeeds();
    container.sh("touch /mnt/file").fails_with(READ_ONLY);
}

fn hook_from_the_image_has_the_limits(world: &World) {
    let mut container = Container::new(world);
    let hook = json!({"path": "/bin/sh", "args": ["sh", "-c", "ulimit -n >/seen"]});
    container.add("hooks.startContainer", hook).sh("true").succeeds();
    assert_ne!(world.read(&container.path("seen")), "50\n");
    container.add("process.rlimits", json!({"type": "RLIMIT_NOFILE", "soft": 50, "hard": 60}));
    container.run().succeeds();
    assert_eq!(world.read(&container.path("seen")), "50\n");
}

/// Root's cache of filters is kept out of the host's `/run`.
fn filtered(world: &World, profile: Value) -> Container<'_> {
    let mut container = Container::new(world);
    container.after_mounting("mount -t tmpfs tmpfs /run").set("linux.seccomp", profile);
    container
}

fn waiting_init_has_its_filter_and_no_more_capabilities(world: &World) {
    let mut container = filtered(world, refusing_mkdir(libc::EMLINK));
    container.grant(&["CAP_KILL", "CAP_SYSLOG"]).create(&[]).exited(0);
    let status = world.read(&format!("/proc/{}/status", container.pid()));
    let fields =
        ["Seccomp", "NoNewPrivs", "CapPrm", "CapEff"].map(|name| status_field(&status, name));
    assert_eq!(fields, ["2", "0", "0000000400000020", "0000000400000020"]);
}

fn waiting_needs_nothing_of_the_profile(world: &World) {
    let names =
        "accept4 read readv recvmsg sendmsg close close_range capset fcntl rt_sigaction munmap";
    let names: Vec<_> = names.split(' ').collect();
    let rule = json!({"names": names, "action": "SCMP_ACT_KILL_PROCESS"});
    let mut container =
        filtered(world, json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [rule]}));
    container.set("annotations", json!({"large": "x".repeat(300_000)}));
    assert_eq!(container.set("process.args", ["echo", "ran"]).run().succeeds(), "ran\n");
    container.set("process.args", ["cat", "/proc/uptime"]).run().run().exited(128 + libc::SIGSYS);
}

fn stopped_container_spares_the_heir_of_its_cgroup(world: &World) {
    let (mut first, mut second) = (Container::new(world), Container::new(world));
    first.share("pid").launch();
    first.stop();
    second.set("linux.cgroupsPath", &first.id).launch();
    first.verb(&["kill", "--all"]).command(&["KILL"]).succeeds();
    first.verb(&["delete"]).succeeds();
    assert_eq!(second.status(), "running");
    second.destroy();
    first.assert_gone();
}

fn only_the_containers_own_root_is_unmounted(world: &World) {
    let mut container = Container::new(world);
    container.share("mount").unset("linux.cgroupsPath").save();
    let Container { id, root, bundle, rootfs, .. } = &container;
    let script = format!(
        r#"oci="{} --root {root}"
        create() {{ $oci create --bundle {bundle} $1 >{bundle}/said 2>&1; }}
        count() {{ grep -c " {rootfs} " /proc/self/mountinfo; }}
        mount --bind {rootfs} {rootfs}
        create {id}; count
        create {id}-second || grep -o 'has its mounts there' {bundle}/said
        $oci delete --force {id}-second; count
        $oci delete --force {id}; count
        unshare --mount $oci create --bundle {bundle} {id} >{bundle}/said 2>&1
        $oci delete --force {id}; count"#,
        world.oci
    );
    let counts = world.unconfined().after_mounting(":").sh(&script).succeeds();
    assert_eq!(counts, "2\nhas its mounts there\n2\n1\n1\n");
    container.assert_gone();
}

fn hung_hook_ends_with_create(world: &World) {
    let (mut container, place) = (Container::new(world), world.mkdir("place"));
    let script = format!("cd {place}; exec /bin/sleep 300");
    container.add("hooks.createRuntime", json!({"path": "/bin/sh", "args": ["sh", "-c", script]}));
    for is_killed in [false, true] {
        let create = container.make("create", &[]).spawn();
        eventually("the hook runs", || !processes_in(&place).is_empty());
        if is_killed {
            create.signal(Signal::KILL);
        }
        container.verb(&["delete", "--force"]).succeeds();
        assert!(!create.finish().status.success());
        eventually("the hook ends", || processes_in(&place).is_empty());
        container.assert_gone();
    }
}

fn limit_time(container: &mut Container<'_>) {
    let policy = "version = 1\n[limits]\ntimeout = '1s'\nstop_timeout = '500ms'";
    container.with_host_files(&[("agentbox/policies/site.toml", policy)]);
    container.set("annotations", json!({"io.agentbox.policy": "site"}));
}

fn time_limit_reaches_what_outlives_init(world: &World) {
    let mut container = Container::new(world);
    let leave_child = "trap '' TERM; sleep 300 & trap - TERM";
    container.share("pid").script(leave_child).launch();
    container.wait_until_stopped();
    assert_eq!(container.processes().len(), 1);
    container.destroy();

    limit_time(&mut container);
    for end in ["true", IDLE] {
        container.script(&format!("{leave_child}; {end}")).launch();
        eventually("every process ends", || container.processes().is_empty());
        container.destroy();
    }
}

fn time_limit_reaches_exec_before_start(world: &World) {
    let mut container = Container::new(world);
    limit_time(&mut container);
    container.create(&[]).exited(0);
    assert!(!container.exec(&[], IDLE).run().status.success());
    container.wait_until_stopped();
}

fn exec_stays_out_of_namespaces_that_init_made(world: &World) {
    let mut container = Container::new(world);
    container.script("exec busybox unshare -U sh -c 'echo ready; exec sleep 300'").launch();
    container.wait_for_output("ready");
    let own = format!("{}\n", fs::read_link("/proc/self/ns/user").unwrap().display());
    assert_eq!(container.exec(&[], "readlink /proc/self/ns/user").succeeds(), own);
}

fn exec_needs_room_for_one_process(world: &World) {
    let mut container = Container::new(world);
    container.set("linux.resources.pids.limit", 2).launch();
    let inits = world.read(&format!("/proc/{}/cgroup", container.pid()));
    assert_eq!(container.exec(&[], "exec cat /proc/self/cgroup").succeeds(), inits);
    container.exec(&[], "true & wait").fails_with("fork");
}

fn user_namespace_may_borrow_the_hosts_sysfs(world: &World) {
    let mut container = Container::new(world);
    container.mount("sysfs", "/sys", &["ro"]).share("network").map_ids(&[[0, 0, 1]], &[[0, 0, 1]]);
    container.sh("test -d /sys/kernel").succeeds();
}

fn usage_errors_reach_the_log(world: &World) {
    let (container, log) = (Container::new(world), world.path("log"));
    let logged = ["--log", &log, "--log-format", "json"];
    container.runtime(&logged).command(&["--systemd-cgroup=false", "list"]).succeeds();
    for (words, part) in [(["state", "--nonsense"], "--nonsense"), (["kill", "--all"], "<ID>")] {
        container.runtime(&logged).command(&words).run().complained(&[part]);
        let entry: Value = serde_json::from_str(world.read(&log).lines().last().unwrap()).unwrap();
        assert!(entry["level"] == "error" && entry["msg"].to_string().contains(part), "{entry}");
    }
}
