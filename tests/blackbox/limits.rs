//! Limits on memory, processes and CPU, under whichever mechanism the caller's host offers.

use std::path::Path;

use rustix::process::geteuid;

use crate::harness::Caller::{self, Delegated, LoggedIn, Root, User};
use crate::harness::{Host, Report, Run, Test, World, eventually, test};

/// The callers who get a cgroup.
const WITH_CGROUP: &[Caller] = &[Root, Delegated];
const EVERYONE: &[Caller] = &[Root, Delegated, User];

pub fn tests() -> Vec<Test> {
    let hog = |name, kind| Test::new(module_path!(), name, move |world| hog_is_ended(world, kind));
    vec![
        test!(mechanisms_are_named).in_guests(&[Root, Delegated, LoggedIn, User]),
        hog("anonymous_memory_is_limited", "anonymous").in_guests(EVERYONE),
        hog("shared_memory_is_limited", "shared"),
        hog("tmpfs_memory_is_limited", "tmpfs").in_guests(&[Root]),
        hog("memfd_memory_is_limited", "memfd"),
        hog("system_v_memory_is_limited", "system-v"),
        hog("unmapped_shared_memory_is_limited", "unmapped"),
        hog("memory_of_an_undumpable_process_is_limited", "undumpable"),
        hog("unix_socket_buffers_are_limited", "unix"),
        hog("tcp_buffers_are_limited", "tcp").locally(&[User]),
        test!(memory_is_summed_and_ends_the_whole_tree).in_guests(WITH_CGROUP),
        test!(only_real_memory_counts),
        test!(idle_sandbox_is_not_measured_until_it_wakes).locally(&[User]).needs_root(),
        test!(shared_memory_of_others_does_not_count).locally(&[User]),
        test!(fork_loop_stops_at_the_cap).in_guests(EVERYONE),
        test!(script_that_starts_itself_stops_at_the_cap),
        test!(sandboxes_do_not_share_a_cap),
        test!(two_busy_loops_get_one_core).alone(),
        test!(command_may_choose_among_its_cores),
        test!(fraction_of_a_core_is_held).locally(&[Root]).in_guests(WITH_CGROUP).alone(),
        test!(strict_accepts_a_cgroup).locally(&[Root]).in_guests(&[Root, Delegated, LoggedIn]),
        test!(strict_refuses_weaker_mechanisms).locally(&[User]).in_guests(&[User]).needs_root(),
        test!(ulimits_are_set_and_bind),
    ]
}

/// How long a hog that should be ended waits for that, and how long one that should not stays.
const UNTIL_ENDED: &str = "30000";
const A_FEW_SAMPLES: &str = "300";

fn cgroup_version() -> &'static str {
    let unified = Path::new("/sys/fs/cgroup/cgroup.controllers").exists();
    assert!(unified || Host::current() == Host::Local, "a guest must have cgroup v2");
    if unified { "cgroup-v2" } else { "cgroup-v1" }
}

fn mechanisms(report: &Report) -> [&str; 3] {
    ["memory", "pids", "cpu"].map(|limit| report["enforced"][limit].as_str().unwrap())
}

fn mechanisms_are_named(world: &World) {
    let report = world.exec(&[]).command(&["true"]).report().ended("exited", 0);
    let (cgroup, weaker) = ([cgroup_version(); 3], ["watch", "rlimit", "affinity"]);
    match world.caller {
        User if geteuid().is_root() => assert_eq!(mechanisms(&report), weaker),
        // Whoever runs the suite may have been delegated any of the controllers.
        User => {
            for (named, weak) in mechanisms(&report).into_iter().zip(weaker) {
                assert!(named == weak || named == cgroup_version(), "{report}");
            }
        }
        _ => assert_eq!(mechanisms(&report), cgroup),
    }
}

fn hog_is_ended(world: &World, kind: &str) {
    let hog = |memory, hold| {
        let run = world.exec(&["--memory", memory, "--tmpfs", "/tmp:size=128m"]);
        run.probe(&["hog", kind, "64", hold]).report()
    };
    hog("32m", UNTIL_ENDED).ended("out_of_memory", 137).hit_limit("memory", "--memory");

    let report = hog("128m", A_FEW_SAMPLES).ended("exited", 0);
    if kind == "anonymous" {
        let peak = report["peak_memory_bytes"].as_u64().unwrap();
        assert!((60 << 20..128 << 20).contains(&peak), "{report}");
    }
}

fn memory_is_summed_and_ends_the_whole_tree(world: &World) {
    // Each hog fits by itself, and the shell would go on if only a hog were killed.
    let hogs = |count| {
        let hog = format!("{} probe hog anonymous 24", world.probe);
        let script = match count {
            1 => format!("{hog} {A_FEW_SAMPLES}"),
            _ => format!("for i in $(seq {count}); do {hog} {UNTIL_ENDED} & done; sleep 30"),
        };
        let run = world.exec(&["--memory", "48m"]).with_probe();
        run.sh(&format!("{script}; echo survived")).report()
    };
    assert_eq!(hogs(3).ended("out_of_memory", 137).stdout(), "");
    assert_eq!(hogs(1).ended("exited", 0).stdout(), "survived\n");
}

fn only_real_memory_counts(world: &World) {
    for (kind, mebibytes) in [("reserved", "1024"), ("inherited", "32")] {
        let run = world.exec(&["--memory", "96m"]).probe(&["hog", kind, mebibytes, A_FEW_SAMPLES]);
        run.report().ended("exited", 0);
    }
}

fn idle_sandbox_is_not_measured_until_it_wakes(world: &World) {
    let hog = format!("{} probe hog anonymous 64 {UNTIL_ENDED}", world.probe);
    let script = format!("sleep 600 & echo ready; cat; {hog}; echo survived");
    let running = world.exec(&["--memory", "32m"]).with_probe().spawn_until_ready(&script);
    // A measurement reads files in /proc, and a look at a CPU clock does not.
    let reads = || std::fs::read_to_string(format!("/proc/{}/io", running.pid())).unwrap();
    eventually("the supervisor reads nothing", || {
        let before = reads();
        std::thread::sleep(std::time::Duration::from_millis(700));
        reads() == before
    });
    // The kernel can give it huge pages meanwhile, so it is measured now and then all the same.
    let quiet = reads();
    eventually("the supervisor measures it again", || reads() != quiet);
    running.release().exited(137);
}

fn shared_memory_of_others_does_not_count(world: &World) {
    let script = format!("echo ready; exec {} probe hog reserved-shared 1024 1500", world.probe);
    let running = world.exec(&["--memory", "32m"]).with_probe().spawn_until_ready(&script);
    world.unconfined().probe(&["hog", "shared", "96", "1000"]).succeeds();
    running.release().exited(0);
}

fn fork_loop_stops_at_the_cap(world: &World) {
    let capped = world.exec(&["--pids-limit", "10"]).probe(&["fork", "40", "1500"]).report();
    let capped = capped.ended("exited", 0);
    assert_eq!(capped.stdout(), "9\n");
    capped.hit_limit("pids", "--pids-limit");

    let roomy = world.exec(&["--pids-limit", "50"]).probe(&["fork", "40", "0"]).report();
    assert_eq!(roomy.stdout(), "40\n");
    assert_eq!(roomy["denials"], serde_json::json!([]));
}

fn script_that_starts_itself_stops_at_the_cap(world: &World) {
    // A shell exits when it cannot fork. The deepest one lingers instead, at no cost in processes.
    let script = "trap 'exec sleep 1.5' EXIT; echo $1; [ $1 -ge 150 ] || sh again $(($1 + 1))
                  trap - EXIT";
    world.write("again", script);
    let report = world.exec(&[]).command(&["sh", "again", "1"]).report();
    assert_eq!(report.stdout().lines().last(), Some("100"), "{report}");
    report.hit_limit("pids", "--pids-limit");
}

fn sandboxes_do_not_share_a_cap(world: &World) {
    let capped = || world.exec(&["--pids-limit", "10"]);
    let mut first = capped().probe(&["fork", "40", UNTIL_ENDED]).spawn();
    first.expect_line("9");
    assert_eq!(capped().probe(&["fork", "40", "0"]).succeeds(), "9\n");
}

/// Requires that two busy loops get no more than `cpus` cores. Load can only lower the figure.
#[track_caller]
fn assert_cpu_is_held_to(world: &World, cpus: f64) {
    let run = world.exec(&["--cpus", &cpus.to_string()]);
    let report = run.probe(&["spin", "1500"]).report().ended("exited", 0);
    let (cpu, wall) = report.stdout().trim().split_once(' ').unwrap();
    let (cpu, wall): (f64, f64) = (cpu.parse().unwrap(), wall.parse().unwrap());
    // A quota is granted afresh in each period of 100 ms, and the run straddles an extra one.
    assert!(cpu <= cpus * (wall + 100.0) * 1.15, "{cpu} ms of CPU in {wall} ms: {report}");
    assert!(report["cpu_ms"].as_f64().unwrap() >= cpu * 0.9, "{report}");
}

fn two_busy_loops_get_one_core(world: &World) {
    assert_cpu_is_held_to(world, 1.0);

    // The limit is what holds them: allowed two cores, the command may run on two.
    let cores =
        |run: Run<'_>| -> u32 { run.command(&["nproc"]).succeeds().trim().parse().unwrap() };
    assert!(cores(world.exec(&["--cpus", "2"])) >= cores(world.unconfined()).min(2));
}

fn command_may_choose_among_its_cores(world: &World) {
    let script = "core=$(taskset -pc $$ | sed 's/.* //; s/[-,].*//'); taskset -c $core nproc";
    assert_eq!(world.exec(&["--cpus", "1"]).sh(script).works(), "1\n");
}

fn fraction_of_a_core_is_held(world: &World) {
    assert_cpu_is_held_to(world, 0.25);
}

fn strict_accepts_a_cgroup(world: &World) {
    // No workspace: on an old kernel its filesystem may refuse the ID mapping that root needs.
    let run = world.exec(&["--strict", "--workspace", "none"]).command(&["true"]);
    assert_eq!(mechanisms(&run.report().ended("exited", 0)), [cgroup_version(); 3]);
}

fn strict_refuses_weaker_mechanisms(world: &World) {
    world.exec(&["--strict"]).gets_refused(&["--strict", "cgroup"]);
    world.exec(&[]).command(&["true"]).succeeds();
}

fn ulimits_are_set_and_bind(world: &World) {
    let limited = || world.exec(&["--ulimit", "nofile=64:128", "--ulimit", "core=0"]);
    let show = "ulimit -Sn; ulimit -Hn; ulimit -Hc";
    assert_eq!(limited().sh(show).succeeds(), "64\n128\n0\n");
    limited().sh("ulimit -n 129").fails_with("not permitted");

    let write = |limit| {
        let run = world.exec(&["--ulimit", limit]);
        run.sh("exec head -c 8192 /dev/zero > /tmp/file").report()
    };
    write("fsize=4096").ended("signaled", 128 + libc::SIGXFSZ);
    write("fsize=8192").ended("exited", 0);
}
