//! Time limits, signals, and that nothing outlives agentbox.

use std::fs;
use std::io::{self, BufRead, BufReader};
use std::process::Stdio;

use rustix::process::Signal;

use crate::harness::Caller::{Delegated, Root, User};
use crate::harness::{
    Host, Leftovers, Test, World, cgroups, confined_processes_in, eventually, processes_in, test,
};

pub fn tests() -> Vec<Test> {
    vec![
        test!(time_out_sends_term_then_kills_the_tree),
        test!(time_out_wins_over_a_clean_exit),
        test!(command_cannot_stop_the_clock),
        test!(tree_ends_with_the_main_command).in_guests(&[Root, User]),
        test!(orphans_are_reaped),
        test!(signals_reach_the_commands_handler),
        test!(unhandled_signal_gives_the_true_status),
        test!(being_stopped_and_continued_changes_nothing),
        test!(killing_agentbox_kills_the_tree).in_guests(&[Root, Delegated, User]),
        test!(kills_during_start_up_leave_nothing).in_guests(&[Root, Delegated]),
        test!(later_run_reclaims_only_dead_runs).locally(&[Root]).in_guests(&[Root]),
        test!(dead_run_is_reclaimed_among_many_that_live).locally(&[Root]),
        test!(two_hundred_runs_overlap).alone(),
    ]
}

/// Starts a process in a session of its own that ignores TERM and holds stdout.
const DAEMON: &str = "setsid env --ignore-signal=TERM sleep 600 &";

#[track_caller]
fn assert_no_process_is_left(world: &World) {
    assert_eq!(processes_in(&world.workspace), []);
}

fn has_cgroup(name: &str) -> bool {
    cgroups().iter().any(|path| path.ends_with(name))
}

fn time_out_sends_term_then_kills_the_tree(world: &World) {
    let script = format!(
        "{DAEMON}
         (trap 'echo background got TERM; exit' TERM; while :; do sleep 0.1 || true; done) &
         trap '' TERM
         echo partial; sleep 600 | cat"
    );
    let run = world.exec(&["--timeout", "2s", "--stop-timeout", "1s"]);
    let report = run.sh(&script).report().ended("timed_out", 124);
    assert_no_process_is_left(world);
    assert_eq!(report.stdout(), "partial\nbackground got TERM\n");
    assert!(report["wall_ms"].as_f64().unwrap() >= 3000.0, "no grace period: {report}");
    report.hit_limit("timeout", "--timeout");
}

fn time_out_wins_over_a_clean_exit(world: &World) {
    // A grace period that was always waited out would count as a hang.
    let run = world.exec(&["--timeout", "500ms", "--stop-timeout", "10m"]);
    let output = run.sh("trap 'exit 0' TERM; sleep 600 & wait").run().exited(124);
    assert!(output.stderr.starts_with("agentbox:"), "{output}");
    assert!(output.stderr.contains("--timeout"), "{output}");
}

fn command_cannot_stop_the_clock(world: &World) {
    let script = "set +e; kill -STOP 1; kill -KILL 1; kill -TERM 1; kill -STOP $$";
    let run = world.exec(&["-u", "0", "--timeout", "500ms", "--stop-timeout", "200ms"]);
    run.sh(script).report().ended("timed_out", 124);
    assert_no_process_is_left(world);
}

fn tree_ends_with_the_main_command(world: &World) {
    let run = world.exec(&["--timeout", "10m"]);
    let running = run.spawn_until_ready(&format!("{DAEMON} echo ready; cat; exit 3"));
    assert!(confined_processes_in(&world.workspace).len() >= 2);
    running.release().exited(3);
    assert_no_process_is_left(world);
}

fn orphans_are_reaped(world: &World) {
    // Signal 0 reaches a zombie, so the loop ends only once init has reaped the orphan.
    let script = "orphan=$(sleep 0.1 >/dev/null & echo $!)
                  while kill -0 $orphan 2>/dev/null; do sleep 0.05; done";
    world.exec(&[]).sh(script).succeeds();
}

fn signals_reach_the_commands_handler(world: &World) {
    let signals = [
        ("TERM", Signal::TERM),
        ("INT", Signal::INT),
        ("HUP", Signal::HUP),
        ("QUIT", Signal::QUIT),
    ];
    for (name, signal) in signals {
        let script =
            format!("trap 'echo handled; exit 42' {name}; echo ready; while :; do :; done");
        let running = world.exec(&[]).spawn_until_ready(&script);
        running.signal(signal);
        assert_eq!(running.finish().exited(42).stdout, "handled\n");
    }
}

fn unhandled_signal_gives_the_true_status(world: &World) {
    // The shell defers its trap until its child ends, so the whole group must get the signal.
    let script =
        "trap : TERM; sh -c 'echo ready; exec sleep 600' || echo child: $?; exec sleep 600";
    let mut running = world.exec(&[]).spawn_until_ready(script);
    running.signal(Signal::TERM);
    running.expect_line("child: 143");
    running.signal(Signal::HUP);
    running.finish().exited(128 + libc::SIGHUP);
}

fn being_stopped_and_continued_changes_nothing(world: &World) {
    let running = world.exec(&[]).spawn_until_ready("echo ready; cat; echo done; exit 7");
    for _ in 0..20 {
        running.signal(Signal::STOP);
        let status = || world.read(&format!("/proc/{}/status", running.pid()));
        eventually("agentbox stops", || status().contains("(stopped)"));
        running.signal(Signal::WINCH);
        running.signal(Signal::CONT);
    }
    assert_eq!(running.release().exited(7).stdout, "done\n");
}

fn killing_agentbox_kills_the_tree(world: &World) {
    let run = world.exec(&["--workspace", "rw"]);
    let running = run.spawn_until_ready(&format!("{DAEMON} echo ready; sleep 600"));
    assert!(confined_processes_in(&world.workspace).len() >= 2);
    running.signal(Signal::KILL);
    eventually("the tree is gone", || processes_in(&world.workspace).is_empty());
    assert_eq!(world.list("."), [""; 0]);
}

fn kills_during_start_up_leave_nothing(world: &World) {
    let times = match Host::current() {
        Host::Local => "200",
        _ => "25",
    };
    let leftovers = Leftovers::from_now();
    let run = world.exec(&[]).through_probe(&["kill-during-start", times]);
    assert_eq!(run.sh("echo; exec sleep 600").succeeds(), "0 survivors\n");
    leftovers.assert_swept(world);
}

fn later_run_reclaims_only_dead_runs(world: &World) {
    let start = || world.exec(&[]).spawn_until_ready("echo ready; cat");
    let living = start();
    let [living_name] = &world.records()[..] else { panic!("one run, but not one record") };

    let doomed = start();
    let doomed_name = world.records().into_iter().find(|name| name != living_name).unwrap();
    drop(doomed);
    eventually("the killed run's cgroups are empty", || {
        let mut own = cgroups().into_iter().filter(|path| path.ends_with(&doomed_name));
        own.all(|path| fs::read(path.join("cgroup.procs")).unwrap().is_empty())
    });
    assert!(has_cgroup(&doomed_name));

    start().release().exited(0);
    assert_eq!(world.records(), [living_name.as_str()]);
    assert!(!has_cgroup(&doomed_name) && has_cgroup(living_name));

    living.release().exited(0);
    assert_eq!(world.records(), [""; 0]);
    assert!(!has_cgroup(living_name));
}

fn dead_run_is_reclaimed_among_many_that_live(world: &World) {
    let start = || world.exec(&[]).spawn_until_ready("echo ready; cat");
    let living: Vec<_> = (0..40).map(|_| start()).collect();
    let records = world.records();
    drop(start());
    assert_eq!(world.records().len(), living.len() + 1);
    eventually("the killed run's record is gone", || {
        world.exec(&[]).command(&["true"]).succeeds();
        world.records() == records
    });
}

fn two_hundred_runs_overlap(world: &World) {
    // They share two pipes, which keeps the suite within a limit of 1024 descriptors.
    let (gate, gate_keeper) = io::pipe().unwrap();
    let (lines, line_sink) = io::pipe().unwrap();
    let sink = || Stdio::from(line_sink.try_clone().unwrap());
    let start = |_| {
        let run = world.exec(&["--workspace", "rw"]).sh("echo ready; exec cat");
        run.stdin(gate.try_clone().unwrap()).stdout(sink()).stderr(sink()).spawn()
    };
    let runs: Vec<_> = (0..200).map(start).collect();
    drop(line_sink);

    let mut lines = BufReader::new(lines).lines();
    for _ in &runs {
        assert_eq!(lines.next().unwrap().unwrap(), "ready");
    }
    drop(gate_keeper);
    for running in runs {
        running.finish().exited(0);
    }
    assert_eq!(world.records(), [""; 0]);
}
