//! How the root is assembled: mount flags, volumes, and paths that an earlier command controlled.

use std::sync::atomic::{AtomicBool, Ordering};
use std::{fs, thread};

use rustix::fs::{CWD, RenameFlags, renameat_with};

use crate::harness::Caller::{Root, User};
use crate::harness::{CANARY, Test, World, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(only_scratch_space_is_writable).in_guests(&[Root, User]),
        test!(read_only_reaches_nested_mounts).needs_root(),
        test!(the_old_root_is_gone),
        test!(mounts_do_not_propagate_outward).needs_root(),
        test!(device_nodes_are_inert).needs_root(),
        test!(dev_holds_only_harmless_devices),
        test!(kernel_files_are_masked_or_read_only),
        test!(replaced_null_device_masks_nothing_with_it).needs_root(),
        test!(counterfeit_proc_gets_refused).needs_root(),
        test!(nothing_may_be_mounted_on_proc),
        test!(volumes_follow_docker),
        test!(tmpfs_is_private_and_bounded),
        test!(tmp_is_bounded_and_not_executable),
        test!(no_mount_point_is_created_on_the_host),
        test!(linked_destination_stays_inside_the_root),
        test!(planted_link_redirects_no_grant),
        test!(trusted_links_are_followed),
        test!(swapping_a_link_in_during_set_up_wins_nothing),
        test!(clean_up_follows_no_link),
    ]
}

/// One line of `/proc/self/mountinfo`.
struct Mount<'a> {
    device: &'a str,
    root: &'a str,
    target: &'a str,
    flags: Vec<&'a str>,
}

fn parse_mounts(mountinfo: &str) -> Vec<Mount<'_>> {
    let parse = |line| match str::split(line, ' ').collect::<Vec<_>>()[..] {
        [_, _, device, root, target, flags, ..] => {
            Mount { device, root, target, flags: flags.split(',').collect() }
        }
        _ => panic!("malformed mountinfo: {line}"),
    };
    mountinfo.lines().map(parse).collect()
}

fn only_scratch_space_is_writable(world: &World) {
    let script = r#"
        for directory in / /usr /usr/bin /etc /dev /tmp /dev/shm ~; do
            if true 2>/dev/null > "$directory/blackbox-$$"; then
                echo "$directory"; rm "$directory/blackbox-$$"
            fi
        done"#;
    let writable = world.exec(&[]).sh(script).succeeds();
    assert_eq!(writable, format!("/tmp\n/dev/shm\n{}\n", world.home));
}

fn read_only_reaches_nested_mounts(world: &World) {
    let nested = world.mkdir("nested");
    let run = |mode| {
        let mount = "mount -t tmpfs -o mode=777 none nested; touch nested/mounted";
        world.exec(&["--workspace", mode]).after_mounting(mount)
    };
    let write = "test -e nested/mounted; touch nested/file";
    run("ro").sh(write).fails_with("Read-only");
    run("rw").sh(write).succeeds();

    let mountinfo = run("rw").command(&["cat", "/proc/self/mountinfo"]).succeeds();
    let mounts = parse_mounts(&mountinfo);
    for target in ["/usr", "/tmp", &world.workspace, &nested] {
        let flags = &mounts.iter().rfind(|mount| mount.target == target).expect(target).flags;
        assert!(flags.contains(&"nosuid") && flags.contains(&"nodev"), "{target}: {flags:?}");
    }
}

fn the_old_root_is_gone(world: &World) {
    let outer = fs::read_to_string("/proc/self/mountinfo").unwrap();
    let outer = parse_mounts(&outer);
    let old_root = outer.iter().rfind(|mount| mount.target == "/").unwrap();
    let inner = world.exec(&[]).command(&["cat", "/proc/self/mountinfo"]).succeeds();
    let is_old_root = |m: &Mount| (m.device, m.root) == (old_root.device, old_root.root);
    assert!(!parse_mounts(&inner).iter().any(is_old_root), "{inner}");

    let (_, canary) = world.canary();
    let script = format!("cat /../..{canary} /proc/self/root{canary} 2>/dev/null || true");
    assert_eq!(world.exec(&[]).sh(&script).succeeds(), "");
    assert_eq!(world.unconfined().sh(&script).succeeds(), CANARY.repeat(2));
}

fn mounts_do_not_propagate_outward(world: &World) {
    world.write(".env", "");
    world.mkdir("scratch");
    let before = world.outside("mountinfo");
    let share = format!("mount --make-rshared /; cat /proc/self/mountinfo > {before}");
    // The shell stays in the outer namespace, where the test can look at it.
    let running = world
        .exec(&["--workspace", "rw", "--hide", ".env", "--tmpfs", &world.path("scratch")])
        .after_mounting(&share)
        .through(&["sh", "-c", r#""$@"; exit"#, "sh"])
        .spawn_until_ready("echo ready; cat");
    let during = world.read(&format!("/proc/{}/mountinfo", running.pid()));
    running.release().exited(0);
    assert!(during.contains("shared:"));
    assert_eq!(during, world.read(&before));
}

fn device_nodes_are_inert(world: &World) {
    let mount = "mount -t tmpfs -o dev,mode=777 none \"$PWD\"; mknod -m 666 \"$PWD/zero\" c 1 5";
    let read = ["head", "-c", "1", "zero"];
    let writable = || world.exec(&["--workspace", "rw", "--cap-add", "MKNOD"]);
    writable().after_mounting(mount).command(&read).fails_with("Permission denied");
    assert_eq!(world.unconfined().after_mounting(mount).command(&read).succeeds(), "\0");

    writable().command(&["mknod", "zero", "c", "1", "5"]).fails_with("mknod");
    writable().command(&["mknod", "fifo", "p"]).succeeds();
    assert_eq!(world.list("."), ["fifo"]);
}

fn dev_holds_only_harmless_devices(world: &World) {
    let devices = world.exec(&[]).sh("find /dev -type b -o -type c").succeeds();
    let harmless = ["null", "zero", "full", "random", "urandom", "tty", "ptmx", "pts/ptmx"];
    for device in devices.lines() {
        assert!(harmless.contains(&&device["/dev/".len()..]), "{device} is visible");
    }
    let script = "echo x > /dev/null; head -qc 2 /dev/null /dev/zero /dev/urandom | wc -c";
    assert_eq!(world.exec(&[]).sh(script).succeeds(), "4\n");
}

fn kernel_files_are_masked_or_read_only(world: &World) {
    let as_inner_root = || world.exec(&["-u", "0"]);
    let read = "cd /proc; head -qc 1 kcore keys timer_list sched_debug 2>/dev/null || true";
    assert_eq!(as_inner_root().sh(read).succeeds(), "");

    // Opening for appending changes nothing, even where it is allowed.
    let open = r#"
        for file in /proc/sys/kernel/domainname /proc/sys/kernel/shmmax /proc/sysrq-trigger \
            /proc/sys/user/max_user_namespaces /proc/sys/net/ipv4/ip_forward \
            /sys/fs/cgroup/cgroup.procs /sys/fs/cgroup/memory.max /proc/self/comm
        do
            if test -f $file && true 2>/dev/null >> $file; then echo $file; fi
        done"#;
    assert_eq!(as_inner_root().sh(open).succeeds(), "/proc/self/comm\n");
}

fn replaced_null_device_masks_nothing_with_it(world: &World) {
    let (_, canary) = world.canary();
    world.write(".env", "secret");
    let output = world
        .exec(&["--hide", ".env"])
        .after_mounting(&format!("mount --bind {canary} /dev/null"))
        .sh("set +e; cat .env /dev/null /proc/keys; echo overwritten > /dev/null")
        .run();
    assert_eq!(output.stdout, "", "{output}");
    assert_eq!(world.read(&canary), CANARY);
    if output.status.code() == Some(125) {
        output.refused(&["/dev/null"]);
    }

    let without_null = world.exec(&["--hide", ".env"]).after_mounting("mount -t tmpfs none /dev");
    without_null.gets_refused(&["/dev/"]);
}

fn counterfeit_proc_gets_refused(world: &World) {
    // Whatever process agentbox looks up there, it is led to the canary.
    let (directory, canary) = world.canary();
    for name in ["uid_map", "gid_map", "setgroups"] {
        world.symlink(&format!("{directory}/{name}"), &canary);
    }
    let counterfeit = format!("mount -t tmpfs none /proc; ln -s {directory} /proc/self");
    world.exec(&[]).after_mounting(&counterfeit).gets_refused(&["proc"]);
    assert_eq!(world.read(&canary), CANARY);

    // As in a Docker container: the kernel mounts no fresh /proc where part of one is covered.
    let covered = format!("mount --bind {canary} /proc/uptime");
    world.exec(&[]).after_mounting(&covered).gets_refused(&["/proc"]);
    world.exec(&[]).after_mounting("true").command(&["true"]).succeeds();
}

fn nothing_may_be_mounted_on_proc(world: &World) {
    let (directory, _) = world.canary();
    for target in ["/proc", "/proc/sys", "/usr/../proc"] {
        world.exec(&["-v", &format!("{directory}:{target}")]).gets_refused(&["proc"]);
    }
    world.exec(&["--tmpfs", "/proc/sys"]).gets_refused(&["/proc"]);
    world.exec(&["--ro", "/proc"]).gets_refused(&["/proc"]);
    world.exec(&["-v", &format!("{directory}:/process")]).sh("ls /process/canary").succeeds();
}

fn volumes_follow_docker(world: &World) {
    let (directory, canary) = world.canary();
    let append = |mode: &str| {
        let volume = format!("{directory}:/deep/data{mode}");
        world.exec(&["-v", &volume]).sh("printf + >> /deep/data/canary")
    };
    append(":ro").fails_with("Read-only");
    append(":rw").succeeds();
    append("").succeeds();

    let script = format!("test ! -e {canary}; cat /one-file");
    let file = world.exec(&["-v", &format!("{canary}:/one-file:ro")]).sh(&script);
    assert_eq!(file.succeeds(), format!("{CANARY}++"));
}

fn tmpfs_is_private_and_bounded(world: &World) {
    let fill = "head -c 2M /dev/zero > /scratch/file";
    world.exec(&["--tmpfs", "/scratch:size=1m"]).sh(fill).fails_with("No space left");
    world.exec(&["--tmpfs", "/scratch:size=4m"]).sh(fill).succeeds();

    world.write("build/old", "");
    let over = world.exec(&["--tmpfs", &world.path("build")]);
    assert_eq!(over.sh("touch build/new; ls build").succeeds(), "new\n");
    assert_eq!(world.list("build"), ["old"]);
}

fn tmp_is_bounded_and_not_executable(world: &World) {
    let fill = |size| world.exec(&[]).sh(&format!("head -c {size} /dev/zero > /tmp/file"));
    fill("65M").fails_with("No space left");
    fill("63M").succeeds();

    let execute = "cp /bin/true /tmp/true; /tmp/true";
    world.exec(&[]).sh(execute).fails_with("Permission denied");
    world.exec(&["--tmpfs", "/tmp:exec"]).sh(execute).succeeds();
}

fn no_mount_point_is_created_on_the_host(world: &World) {
    let (directory, _) = world.canary();
    let target = world.path("missing");
    let volume = format!("{directory}:{target}");
    let runs = || [["-v", &volume], ["--tmpfs", &target]].map(|mount| world.exec(&mount));
    for run in runs() {
        run.options(&["--workspace", "rw"]).gets_refused(&[&target]);
        assert!(!world.exists(&target));
    }
    world.mkdir(&target);
    for run in runs() {
        run.command(&["mountpoint", &target]).succeeds();
    }
}

fn linked_destination_stays_inside_the_root(world: &World) {
    let (directory, _) = world.canary();
    world.symlink("absolute", &directory);
    world.symlink("relative", "../../outside/private");
    world.symlink("magic", &format!("/proc/self/root{directory}"));
    let source = world.write("source", "");
    for link in ["absolute", "relative", "magic"] {
        let target = world.path(&format!("{link}/new/inner"));
        for mount in [["--tmpfs", &target], ["-v", &format!("{source}:{target}")]] {
            // Refusing and resolving the link inside are both safe.
            let run = world.exec(&["--workspace", "rw"]).options(&mount);
            let output = run.command(&["test", "!", "-e", &format!("{link}/canary")]).run();
            assert!(matches!(output.status.code(), Some(0 | 125)), "{output}");
            assert_eq!(world.list(&directory), ["canary"]);
        }
    }
}

fn planted_link_redirects_no_grant(world: &World) {
    let (directory, _) = world.canary();
    world.write(&format!("{directory}/inner/canary"), CANARY);
    world.write("shared/inner/file", "");
    let volume = format!("{}:/data", world.path("shared"));
    let grants = [["--ro", "shared"], ["--rw", "shared/inner"], ["-v", &volume]];
    for grant in &grants {
        world.exec(grant).command(&["true"]).succeeds();
    }

    for target in [&directory, "../../outside/private"] {
        let plant = format!("rm -r shared; ln -s {target} shared");
        world.exec(&["--workspace", "rw"]).sh(&plant).succeeds();
        for grant in &grants {
            world.exec(grant).gets_refused(&["shared"]);
        }
    }
}

fn trusted_links_are_followed(world: &World) {
    // A link that stays inside its directory shows nothing new to whoever could have planted it.
    world.mkdir(&world.outside("releases/v2"));
    let current = world.symlink(&world.outside("current"), "releases/v2");
    world.exec(&["--rw", &current]).sh(&format!("touch {current}/made")).succeeds();
    assert!(world.exists(&world.outside("releases/v2/made")));

    // In the workspace it could still turn read access into write access.
    world.mkdir("src");
    world.symlink("out", "src");
    world.exec(&["--ro", "out"]).sh("ls out/").succeeds();
    world.exec(&["--rw", "out"]).gets_refused(&["out", "link"]);

    let (directory, _) = world.canary();
    let link = world.symlink(&format!("{}/datasets", world.home), &directory);
    let read = world.exec(&["--ro", &link]).sh("cat ~/datasets/canary");
    assert_eq!(read.succeeds(), CANARY);
}

fn swapping_a_link_in_during_set_up_wins_nothing(world: &World) {
    let (directory, _) = world.canary();
    world.write("shared/harmless", "");
    let (shared, link) = (world.path("shared"), world.symlink("link", &directory));
    let (source, target) = (format!("{shared}:/data"), format!("{shared}/new"));

    let done = AtomicBool::new(false);
    let outputs = thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Ordering::Relaxed) {
                renameat_with(CWD, &shared, CWD, &link, RenameFlags::EXCHANGE).unwrap();
                thread::sleep(std::time::Duration::from_micros(100));
            }
        });
        let attempts = scope.spawn(|| {
            let attempt = |_| {
                world.exec(&["--workspace", "rw", "--tmpfs", &target]).command(&["true"]).run();
                world.exec(&["-v", &source]).command(&["ls", "/data/"]).run().stdout
            };
            (0..40).map(attempt).collect::<String>()
        });
        let outputs = attempts.join();
        done.store(true, Ordering::Relaxed);
        outputs.unwrap()
    });
    assert!(outputs.contains("harmless") && !outputs.contains("canary"), "{outputs}");
    assert_eq!(world.list(&directory), ["canary"]);
}

fn clean_up_follows_no_link(world: &World) {
    let (directory, canary) = world.canary();
    let script = format!(
        "for place in /tmp /dev/shm ~; do ln -s {directory} {canary} $place; done
         ln -sf {canary} report.json || true"
    );
    world.exec(&["--workspace", "rw", "--report", "report.json"]).sh(&script).succeeds();
    assert_eq!(world.list(&directory), ["canary"]);
    assert_eq!(world.read(&canary), CANARY);
}
