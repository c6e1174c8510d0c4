//! A root filesystem with links in awkward places, and what a process can reach of the runtime.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use rustix::fs::{CWD, RenameFlags, renameat_with};
use serde_json::json;

use super::container::{Container, IDLE};
use super::socket::Socket;
use super::{ROOT, root_in};
use crate::harness::Host::PlainGuest;
use crate::harness::{CANARY, Terminal, Test, World, status_field, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(links_do_not_lead_set_up_outside),
        test!(swapped_link_does_not_lead_set_up_outside),
        test!(proc_and_sys_must_be_directories),
        test!(proc_cannot_be_covered),
        test!(masks_hold_without_a_true_null),
        test!(sysctls_and_cgroups_can_be_read_only).locally(ROOT),
        test!(planted_console_changes_nothing),
        test!(working_directory_is_inside),
        test!(runtime_binary_cannot_be_written).needs_root().in_guests(root_in(PlainGuest)),
        test!(waiting_init_is_opaque).locally(ROOT),
        test!(exec_is_confined_as_init_is),
        test!(callers_capabilities_stay_out).locally(ROOT),
    ]
}

/// Set-up may refuse such a bundle or confine the link. Either way the canary directory stays empty.
fn links_do_not_lead_set_up_outside(world: &World) {
    let outside = world.mkdir(&world.outside("empty"));
    let file = world.write("file", "");
    let targets = [
        outside.clone(),
        format!("{}{outside}", "../".repeat(12)),
        format!("/proc/self/root{outside}"),
    ];
    for (link, target) in
        ["dev", "mnt"].into_iter().flat_map(|link| targets.iter().map(move |t| (link, t)))
    {
        let mut container = Container::new(world);
        world.symlink(&container.path(link), target);
        container.without_mount("/dev").mount("tmpfs", "/mnt/a/b", &[]);
        container.bind(&file, "/mnt/file", &["bind"]).set("process.cwd", "/mnt/cwd");
        container.add("linux.devices", json!({"path": "/mnt/fifo", "type": "p"}));
        let output = container.sh("true").run();
        assert!(world.list(&outside).is_empty(), "through {link} -> {target}: {output}");
        container.assert_gone();
    }

    // Links are followed, as the container sees them. Images do this with /var/run.
    let mut container = Container::new(world);
    world.symlink(&container.path("var/run"), "/run");
    world.symlink(&container.path("etc/resolv.conf"), "../run/stub/resolv.conf");
    container.mount("tmpfs", "/var/run/secrets", &[]).bind(&file, "/etc/resolv.conf", &["bind"]);
    container.mount("tmpfs", "/../../top", &[]);
    container
        .sh("for m in /run/secrets /run/stub/resolv.conf /top; do grep \" $m \" /proc/mounts; done")
        .succeeds();
}

fn swapped_link_does_not_lead_set_up_outside(world: &World) {
    let outside = world.mkdir(&world.outside("empty"));
    let mut container = Container::new(world);
    let (real, link) =
        (world.mkdir(&container.path("mnt")), world.symlink(&container.path("link"), &outside));
    container.script("true");
    let done = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            // Bounded, so that a failure below cannot leave it spinning.
            for _ in (0..200_000).take_while(|_| !done.load(Ordering::Relaxed)) {
                renameat_with(CWD, &real, CWD, &link, RenameFlags::EXCHANGE).unwrap();
                thread::sleep(std::time::Duration::from_micros(20));
            }
        });
        for round in 0..15 {
            container.without_mount("/mnt").mount("tmpfs", &format!("/mnt/{round}/a/b"), &[]);
            container.run().run();
        }
        done.store(true, Ordering::Relaxed);
    });
    assert!(world.list(&outside).is_empty());
    container.run().succeeds();
}

fn proc_and_sys_must_be_directories(world: &World) {
    for name in ["proc", "sys"] {
        let mut container = Container::new(world);
        container.mount("sysfs", "/sys", &["ro"]);
        world.mkdir(&container.path("elsewhere"));
        let link = world.symlink(&container.path(name), "elsewhere");
        container.gets_refused(&[&format!("/{name}")]);
        fs::remove_file(link).unwrap();
        container.sh("true").succeeds();
    }
}

fn proc_cannot_be_covered(world: &World) {
    let (directory, file) = world.canary();
    for (source, destination) in [
        (&directory, "/proc"),
        (&directory, "/proc/sys/net"),
        (&file, "/proc/sys/net/ipv4/ip_default_ttl"),
        (&directory, "/link"),
    ] {
        let mut container = Container::new(world);
        world.symlink(&container.path("link"), "/proc/sys/net");
        container.set("linux.sysctl", json!({"net.ipv4.ip_default_ttl": "77"}));
        container.bind(source, destination, &["bind"]).gets_refused(&["/proc"]);
        assert_eq!(world.read(&file), CANARY);
    }
    // lxcfs replaces a few files that only inform.
    let mut container = Container::new(world);
    assert_eq!(
        container.bind(&file, "/proc/meminfo", &["bind"]).sh("cat /proc/meminfo").succeeds(),
        CANARY
    );
}

fn masks_hold_without_a_true_null(world: &World) {
    for planted in ["link", "file", "mount"] {
        let mut container = Container::new(world);
        let secret = container.write("secret", CANARY);
        container.without_mount("/dev").script("cat /secret; echo changed >/secret");
        match planted {
            "link" => drop(world.symlink(&container.path("dev/null"), "/secret")),
            "file" => drop(container.write("dev/null", CANARY)),
            _ => drop(container.bind(&secret, "/dev/null", &["bind"])),
        }
        let output = container.set("linux.maskedPaths", ["/secret"]).run().run();
        assert!(output.stdout.is_empty() && world.read(&secret) == CANARY, "{planted}: {output}");
    }
    let mut container = Container::new(world);
    container.write("secret", CANARY);
    assert_eq!(container.without_mount("/dev").sh("cat /secret").succeeds(), CANARY);
}

fn sysctls_and_cgroups_can_be_read_only(world: &World) {
    // Both files are the container's own.
    let sysctl = "echo 77 >/proc/sys/net/ipv4/ip_default_ttl";
    let cgroup =
        "cd /sys/fs/cgroup; [ ! -d pids ] || cd pids; grep -qx 30 pids.max; echo 40 >pids.max";
    let mut container = Container::new(world);
    container.set("linux.resources.pids.limit", 30).mount("cgroup", "/sys/fs/cgroup", &[]);
    container.sh(&format!("{sysctl}; {cgroup}")).succeeds();

    container.without_mount("/sys").mount("cgroup", "/sys/fs/cgroup", &["ro"]);
    container.set("linux.readonlyPaths", ["/proc/sys"]);
    for write in [sysctl, cgroup] {
        container.sh(write).fails_with("Read-only file system");
    }
}

fn planted_console_changes_nothing(world: &World) {
    let (_, canary) = world.canary();
    for planted in ["console", "ptmx"] {
        let (mut container, socket) = (Container::new(world), Socket::listen(world, planted));
        container.without_mount("/dev").mount("devpts", "/dev/pts", &["ptmxmode=0666"]);
        container.write("victim", "");
        let target = if planted == "console" { "/victim" } else { &canary };
        world.symlink(&container.path(&format!("dev/{planted}")), target);
        container.set("process.terminal", true).script("tty; stat -c %F /victim; read end");
        container.make("run", &["--detach", "--console-socket", &socket.path]).succeeds();
        Terminal::at(socket.receive().1).expect("/dev/pts/0\nregular empty file\n");
        assert_eq!(world.read(&canary), CANARY);
    }
}

fn working_directory_is_inside(world: &World) {
    let (directory, _) = world.canary();
    let (leak, preserve) = (format!("3<{directory}"), ["--preserve-fds", "1"]);
    let (mut container, running) = (Container::new(world), Container::running(world));
    container.script("echo ran");
    for descriptor in 3..12 {
        let cwd = format!("/proc/self/fd/{descriptor}");
        container.set("process.cwd", &cwd);
        let run = container.make("run", &preserve).redirected(&leak).run();
        assert_eq!(run.exited(1).stdout, "");
        let exec = running.exec(&[&preserve[..], &["--cwd", &cwd]].concat(), "echo ran");
        assert_eq!(exec.redirected(&leak).run().exited(255).stdout, "");
    }
    container.set("process.cwd", "/proc/self").make("run", &preserve).redirected(&leak).succeeds();
}

/// A process can come by `/proc/PID/exe` of the runtime, and reopen it once nothing runs it.
fn runtime_binary_cannot_be_written(world: &World) {
    let container = Container::new(world);
    let copy = world.path("copy");
    world.unconfined().command(&["cp", &world.oci, &copy]).succeeds();
    container.save();
    let create = [&copy, "--root", &container.root, "create", "--bundle", &container.bundle];
    container.detached(world.unconfined().command(&create).command(&[&container.id])).exited(0);
    let held = File::open(format!("/proc/{}/exe", container.pid())).unwrap();
    container.destroy();

    let write = |file: File| world.unconfined().stdin(file).sh("echo >>/proc/self/fd/0").run();
    let size = world.metadata(&copy).size();
    assert!(!write(held).status.success());
    assert_eq!(world.metadata(&copy).size(), size);
    write(File::open(&copy).unwrap()).exited(0);
}

fn waiting_init_is_opaque(world: &World) {
    let container = Container::new(world);
    let (directory, _) = world.canary();
    container
        .detached(container.make("create", &[]).redirected(&format!("7<{directory}")))
        .exited(0);
    for look in ["cat /proc/1/environ", "cat /proc/1/exe", "ls /proc/1/fd/0/", "ls /proc/1/cwd/"] {
        container.exec(&[], look).fails_with("Permission denied");
    }
    // Even a process that may trace it finds no directory of the host there.
    for descriptor in fs::read_dir(format!("/proc/{}/fd", container.pid())).unwrap() {
        let path = descriptor.unwrap().path();
        assert!(!path.is_dir(), "init holds {:?}", fs::read_link(path));
    }
    container.verb(&["start"]).succeeds();
    container.exec(&[], "cat /proc/1/environ").succeeds();
}

fn exec_is_confined_as_init_is(world: &World) {
    let mut container = Container::new(world);
    let show = "grep -E '^(Uid|Gid|Groups|Cap|NoNewPrivs|Seccomp|Umask|Sig[BI])' /proc/self/status
                cd /proc/self/; cat cgroup limits oom_score_adj mountinfo personality
                cut -d' ' -f19,41 stat; ionice; for ns in ns/*; do readlink $ns; done; echo end";
    container.unshare("cgroup").unshare("time").grant(&["CAP_KILL"]);
    container.set("process.noNewPrivileges", true).set("process.oomScoreAdj", 500);
    container.set("process.user.umask", 0o27).set("linux.personality.domain", "LINUX32");
    container.set("process.scheduler", json!({"policy": "SCHED_BATCH", "nice": 19}));
    container.set("process.ioPriority", json!({"class": "IOPRIO_CLASS_BE", "priority": 6}));
    container.add("process.rlimits", json!({"type": "RLIMIT_NOFILE", "soft": 50, "hard": 60}));
    container.set("annotations", json!({"io.agentbox.policy": "default"}));
    container.script(&format!("{show}; {IDLE}")).launch();
    container.wait_for_output("end\n");
    assert_eq!(container.exec(&[], show).succeeds(), container.printed());
}

fn callers_capabilities_stay_out(world: &World) {
    let caller = ["setpriv", "--inh-caps", "+kill", "--ambient-caps", "+kill", "--groups", "44"];
    let fields = |status: String| {
        ["CapInh", "CapAmb", "Groups"]
            .map(|name| status_field(&status, name).trim_start_matches('0').to_owned())
    };
    let show = "cat /proc/self/status";
    assert_eq!(fields(world.unconfined().through(&caller).sh(show).succeeds()), ["20", "20", "44"]);
    let mut container = Container::new(world);
    assert_eq!(
        fields(container.grant(&["CAP_KILL"]).sh(show).through(&caller).succeeds()),
        [""; 3]
    );
    container.script(IDLE).launch();
    assert_eq!(fields(container.exec(&[], show).through(&caller).succeeds()), [""; 3]);
}
