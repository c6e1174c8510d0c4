//! What runs out in a named sandbox costs one call, and no more.

use std::process::Stdio;

use rustix::process::{Signal, kill_process};

use crate::harness::Caller::{Delegated, Root, User};
use crate::harness::{Test, World, eventually, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(memory_costs_the_call_that_took_it).in_guests(&[Root, Delegated]),
        test!(hog_that_outruns_its_oom_score_is_still_the_victim).locally(&[Root]),
        test!(files_that_fill_memory_can_be_deleted).in_guests(&[Root]),
        test!(with_no_cgroup_the_writer_is_the_one_to_end).locally(&[User]).needs_root(),
        test!(descriptors_cost_the_extra_calls).locally(&[User]),
        test!(call_keeps_its_time_limit_while_the_supervisor_is_stopped).locally(&[User]),
    ]
}

fn memory_costs_the_call_that_took_it(world: &World) {
    let sandbox = world.start("box", &["--memory", "64m"]).with_probe().started();
    let hog = |size, hold| {
        sandbox.exec(&[]).command(&[&world.probe, "probe", "hog", "anonymous", size, hold])
    };
    sandbox.exec(&[]).sh("echo kept > /tmp/state; sleep 601 >/dev/null 2>&1 &").works();
    let bystander = sandbox.exec(&[]).spawn_until_ready("echo ready; cat");
    for _ in 0..2 {
        hog("200", "30000").report().ended("out_of_memory", 137).hit_limit("memory", "--memory");
        hog("16", "300").works();
    }
    bystander.release().exited(0);
    assert_eq!(sandbox.exec(&[]).sh("cat /tmp/state").works(), "kept\n");
    assert!(sandbox.runs("sleep 601"));
}

/// A command's score is raised once it runs, which is too late for a child that it has forked by then.
fn hog_that_outruns_its_oom_score_is_still_the_victim(world: &World) {
    let sandbox = world.start("box", &["--memory", "64m"]).with_probe().started();
    // The file keeps the hog well below the whole limit.
    sandbox.exec(&[]).sh("head -c 16m /dev/zero > /tmp/file").works();
    let score = "/proc/self/oom_score_adj";
    let first = std::fs::read_to_string(score).unwrap().trim().to_owned();
    let until_raised = format!("while [ $(cat {score}) = {first} ]; do sleep 0.01; done");
    sandbox.exec(&[]).sh(&format!("{until_raised}; sleep 601 >/dev/null 2>&1 &")).works();
    let hog = format!("{} probe hog anonymous 200 30000", world.probe);
    let script = format!("{until_raised}; echo {first} > {score} && exec {hog}");
    sandbox.exec(&[]).sh(&script).report().ended("out_of_memory", 137);
    assert!(sandbox.runs("sleep 601"));
}

fn files_that_fill_memory_can_be_deleted(world: &World) {
    let sandbox = world.start("box", &["--memory", "64m", "--tmpfs", "/tmp:size=256m"]).started();
    let filling = "while head -c 1m /dev/zero >> /tmp/file; do sleep 0.01; done";
    sandbox.exec(&[]).sh(filling).report().ended("out_of_memory", 137);
    sandbox.exec(&[]).sh("rm /tmp/file").works();
    sandbox.exec(&[]).sh("head -c 16m /dev/zero > /tmp/file; sleep 0.3").works();
}

fn with_no_cgroup_the_writer_is_the_one_to_end(world: &World) {
    for kind in ["tmpfs", "memfd", "unix", "system-v"] {
        let options = ["--memory", "64m", "--tmpfs", "/tmp:size=256m"];
        let sandbox = world.start(kind, &options).with_probe().started();
        let probe = |args: &[&str]| {
            sandbox.exec(&[]).command(&[&world.probe, "probe", "hog"]).command(args)
        };
        let bystander = probe(&["anonymous", "8", "30000"]).spawn();
        eventually("it runs", || sandbox.runs("hog anonymous"));
        probe(&[kind, "62", "30000"]).report().ended("out_of_memory", 137);
        assert!(sandbox.runs("hog anonymous"), "{kind}");
        drop(bystander);
    }
}

fn descriptors_cost_the_extra_calls(world: &World) {
    let sandbox = world.start("box", &[]).through(&["prlimit", "--nofile=96"]).started();
    let mut admitted = Vec::new();
    let refusal = loop {
        let mut call = sandbox.exec(&[]).sh("echo ready; cat").stdin(Stdio::piped()).spawn();
        if !call.prints_a_line() {
            break call.release();
        }
        admitted.push(call);
        assert!(admitted.len() < 48, "no call was refused");
    };
    refusal.refused(&["ulimit -n"]);
    assert!(admitted.len() > 1);
    admitted.into_iter().for_each(|call| drop(call.release().exited(0)));
    eventually("it takes calls", || sandbox.exec(&[]).sh("true").run().status.success());
}

fn call_keeps_its_time_limit_while_the_supervisor_is_stopped(world: &World) {
    let sandbox = world.start("box", &["--workspace", "rw"]).started();
    kill_process(sandbox.supervisor(), Signal::STOP).unwrap();
    let call =
        sandbox.exec(&["--timeout", "500ms", "--stop-timeout", "1ms"]).sh("touch late").run();
    kill_process(sandbox.supervisor(), Signal::CONT).unwrap();
    call.exited(124);
    sandbox.exec(&[]).sh("sleep 0.2").works();
    assert!(!world.exists("late"));
}
