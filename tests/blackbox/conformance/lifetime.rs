//! How a sandbox ends, and how it stays.

use std::process::Stdio;

use rustix::process::Signal;

use super::Subject;
use crate::harness::{Running, descendants_of, eventually};

fn spawn_until_ready(run: crate::harness::Run, script: &str) -> Running {
    let mut running = run.script(script).stdin(Stdio::piped()).spawn();
    running.expect_line("ready");
    running
}

pub fn signals(on: &Subject) {
    // A shell that is signalled just before it blocks in `read` runs the trap only afterwards.
    let script = "trap 'echo told; exit 42' TERM; echo ready; while :; do sleep 0.1; done";
    let running = spawn_until_ready(on.exec(&[]), script);
    running.signal(Signal::TERM);
    assert_eq!(running.finish().exited(42).stdout, "told\n");
}

pub fn time_out(on: &Subject) {
    let run = on.exec(&["--timeout", "1s", "--stop-timeout", "200ms"]);
    let report = run.script("trap '' TERM; setsid sleep 600 & sleep 600").report();
    report.ended("timed_out", 124).hit_limit("timeout", "--timeout");
}

pub fn out_of_memory(on: &Subject) {
    let using = |size: &str| {
        let script = format!("echo begun; dd if=/dev/zero of=/dev/null bs={size}");
        on.exec(&["--memory", "64m"]).script(&script).report()
    };
    using("16M count=2").ended("exited", 0);
    let report = using("400M count=100").ended("out_of_memory", 137);
    report.hit_limit("memory", "--memory");
    // The host's limit ends all of gVisor, with whatever was still on its way out.
    if on.name == "gvisor" && report.stdout().is_empty() {
        report.warned_of("was ended before it had");
    } else {
        assert_eq!(report.stdout(), "begun\n");
    }
}

pub fn killed_supervisor(on: &Subject) {
    let running = spawn_until_ready(
        on.exec(&[]),
        "trap '' TERM; (setsid sleep 600 &); echo ready; sleep 600",
    );
    let tree = descendants_of(running.pid());
    assert!(tree.len() >= 2);
    running.signal(Signal::KILL);
    eventually("no process is left", || tree.iter().all(|process| process.has_exited()));
}

pub fn named_sandbox(on: &Subject) {
    let sandbox = on.start(&["--stop-timeout", "300ms"]);
    let call = |options: &[&str], script: &str| sandbox.exec(options).script(script);
    let ticker = "echo kept > ~/note; while echo tick; do sleep 0.2; done & echo $! > ~/pid";
    call(&[], ticker).succeeds();
    assert_eq!(call(&["-e", "A=b"], "cat ~/note; echo $A").works(), "kept\nb\n");
    sandbox.exec(&[]).command(&["/dev/null"]).report().ended("not_executable", 126);

    let slow = "(trap '' TERM; setsid sleep 600 & echo $! > ~/stubborn); trap 'echo told' TERM; echo ready; sleep 600 & wait";
    let report = call(&["--timeout", "3s"], slow).report().ended("timed_out", 124);
    assert_eq!(report.stdout(), "ready\ntold\n");
    call(&[], "! kill -0 $(cat ~/stubborn) 2>/dev/null && kill $(cat ~/pid)").works();

    let tree = descendants_of(sandbox.supervisor());
    assert_eq!(sandbox.stop().options(&["--json"]).json()["outcome"], "cancelled");
    assert!(tree.iter().all(|process| process.has_exited()));
}
