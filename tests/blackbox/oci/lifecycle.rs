//! The verbs that take a container through its statuses, and those that report on it.

use std::io::{BufRead, Write};
use std::process::Stdio;

use rustix::process::Signal;
use serde_json::{Value, json};

use super::container::{Container, IDLE};
use super::leftovers::{cgroup_of, is_cgroup_v2};
use super::{ROOT, root_in};
use crate::harness::Caller::User;
use crate::harness::Host::{PlainGuest, SystemdGuest};
use crate::harness::{Test, World, eventually, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(create_start_kill_delete),
        test!(each_verb_needs_the_right_status),
        test!(an_id_is_used_once_at_a_time),
        test!(created_container_can_be_killed_or_deleted),
        test!(process_is_needed_only_to_start),
        test!(run_passes_streams_and_status),
        test!(run_forwards_signals),
        test!(run_can_detach_or_keep),
        test!(bundle_defaults_to_the_working_directory),
        test!(config_is_read_once),
        test!(kill_takes_names_and_numbers),
        test!(kill_all_reaches_what_outlives_init).locally(ROOT),
        test!(delete_ends_what_outlives_init).locally(ROOT).in_guests(root_in(PlainGuest)),
        test!(pause_freezes_until_resume).locally(ROOT).in_guests(root_in(SystemdGuest)),
        test!(paused_container_can_be_ended).locally(ROOT),
        test!(pause_needs_a_cgroup).locally(&[User]).needs_root(),
        test!(ps_lists_host_pids).locally(ROOT),
        test!(list_shows_every_container),
        test!(events_repeat_until_the_end).locally(ROOT),
    ]
}

fn create_start_kill_delete(world: &World) {
    let mut container = Container::new(world);
    container.script(&format!("echo started; {IDLE}")).set("annotations", json!({"a.b": "c"}));
    let created = container.create(&[]).exited(0);
    assert_eq!((&*created.stdout, &*created.stderr), ("", ""), "the streams are the container's");

    let state = container.state();
    assert_eq!((&state["id"], &state["bundle"]), (&json!(container.id), &json!(container.bundle)));
    assert_eq!(
        (&state["status"], &state["annotations"]),
        (&json!("created"), &json!({"a.b": "c"}))
    );
    assert!(state["ociVersion"].as_str().unwrap().starts_with("1."), "{state}");
    assert_eq!(container.printed(), "");

    assert_eq!(container.verb(&["start"]).succeeds(), "");
    container.wait_for_output("started\n");
    assert_eq!(container.status(), "running");
    assert_eq!(json!(container.processes()), json!([state["pid"]]), "no helper stays");

    container.stop();
    assert_eq!(container.state()["pid"].as_u64().unwrap_or(0), 0);
    container.verb(&["delete"]).succeeds();
    container.assert_gone();
}

fn each_verb_needs_the_right_status(world: &World) {
    let container = Container::running(world);
    for verb in ["start", "resume", "delete"] {
        container.verb(&[verb]).run().exited(1);
        assert_eq!(container.status(), "running", "after {verb}");
    }
    container.stop();
    for verb in ["start", "pause", "resume", "kill"] {
        container.verb(&[verb]).run().exited(1);
        assert_eq!(container.status(), "stopped", "after {verb}");
    }
    container.exec(&[], "true").run().exited(255);
    container.verb(&["delete"]).succeeds();
}

fn an_id_is_used_once_at_a_time(world: &World) {
    let container = Container::running(world);
    let pid = container.pid();
    container.create(&[]).complained(&[&container.id, "exists"]);
    container.run().run().complained(&["exists"]);
    assert_eq!((container.status(), container.pid()), ("running".into(), pid));
    container.destroy();
    container.launch();
}

fn created_container_can_be_killed_or_deleted(world: &World) {
    let mut container = Container::new(world);
    container.script("touch /started").create(&[]).exited(0);
    container.stop();
    container.destroy();

    container.create(&[]).exited(0);
    container.verb(&["delete"]).succeeds();
    container.assert_gone();
    assert!(!world.exists(&container.path("started")));

    container.run().succeeds();
    assert!(world.exists(&container.path("started")));
}

fn process_is_needed_only_to_start(world: &World) {
    let mut container = Container::new(world);
    container.unset("process").create(&[]).exited(0);
    container.verb(&["start"]).run().complained(&["process"]);
    assert_eq!(container.status(), "created");
    container.destroy();
}

fn run_passes_streams_and_status(world: &World) {
    let mut container = Container::new(world);
    let mut running = container.sh("cat; echo aside >&2; exit 7").stdin(Stdio::piped()).spawn();
    running.stdin.as_mut().unwrap().write_all(b"input").unwrap();
    let output = running.release().exited(7);
    assert_eq!((&*output.stdout, &*output.stderr), ("input", "aside\n"));
    container.assert_gone();

    let mut running = container.sh(&format!("echo ready; {IDLE}")).spawn();
    running.expect_line("ready");
    container.verb(&["kill"]).command(&["9"]).succeeds();
    running.finish().exited(137);
    container.assert_gone();
}

fn run_forwards_signals(world: &World) {
    let mut container = Container::new(world);
    let script = "trap 'exit 3' TERM; trap 'echo hup' HUP; sleep 300 & echo ready
                  while :; do wait || :; done";
    let mut running = container.sh(script).spawn();
    running.expect_line("ready");
    running.signal(Signal::HUP);
    running.expect_line("hup");
    running.signal(Signal::TERM);
    running.finish().exited(3);
    container.assert_gone();
}

fn run_can_detach_or_keep(world: &World) {
    let mut container = Container::new(world);
    for flag in ["--detach", "-d"] {
        container.detached(container.make("run", &[flag])).exited(0);
        assert_eq!(container.status(), "running");
        container.destroy();
    }
    container.script("exit 5").make("run", &["--keep", "--no-subreaper"]).run().exited(5);
    assert_eq!(container.status(), "stopped");
    container.destroy();
}

fn bundle_defaults_to_the_working_directory(world: &World) {
    let mut container = Container::new(world);
    container.script("echo ran").save();
    assert_eq!(container.verb(&["run"]).cwd(&container.bundle).succeeds(), "ran\n");
    container.verb(&["run"]).run().complained(&["config.json"]);

    container.detached(container.verb(&["create", "-b", &container.id])).exited(0);
    assert_eq!(container.state()["bundle"], container.bundle, "a relative bundle is made absolute");
}

fn config_is_read_once(world: &World) {
    let mut container = Container::new(world);
    container.add("process.env", "WHEN=before").script(&format!("echo $WHEN; {IDLE}"));
    container.create(&[]).exited(0);
    container.set("process.env", ["PATH=/bin", "WHEN=after"]).save();
    container.verb(&["start"]).succeeds();
    container.wait_for_output("before\n");
    assert_eq!(container.exec(&[], "echo $WHEN").succeeds(), "before\n");
}

fn kill_takes_names_and_numbers(world: &World) {
    let mut container = Container::new(world);
    let script = "for s in TERM USR1 USR2 HUP ALRM 37; do trap \"echo got $s\" $s; done
                  sleep 300 & echo ready; while :; do wait || :; done";
    container.script(script).launch();
    container.wait_for_output("ready");
    let kill = |signal: &[&str]| container.verb(&["kill"]).command(signal).run();
    for bad in ["NOSUCH", "999"] {
        kill(&[bad]).complained(&[bad]);
    }
    let spellings: [(&[&str], _); 6] = [
        (&[], "TERM"),
        (&["USR1"], "USR1"),
        (&["SIGUSR2"], "USR2"),
        (&["1"], "HUP"),
        (&["alrm"], "ALRM"),
        (&["37"], "37"),
    ];
    for (spelling, name) in spellings {
        kill(spelling).exited(0);
        container.wait_for_output(&format!("got {name}\n"));
    }
}

/// A stopped container, with a child that no PID namespace took along.
fn with_an_orphan(world: &World) -> Container<'_> {
    let mut container = Container::new(world);
    container.share("pid").script("sleep 300 &").launch();
    container.wait_until_stopped();
    assert_eq!(container.processes().len(), 1);
    container
}

fn kill_all_reaches_what_outlives_init(world: &World) {
    let container = with_an_orphan(world);
    container.verb(&["kill", "--all"]).command(&["9"]).succeeds();
    eventually("the orphan dies", || container.processes().is_empty());
}

fn delete_ends_what_outlives_init(world: &World) {
    let container = with_an_orphan(world);
    container.verb(&["delete"]).succeeds();
    container.assert_gone();
}

fn pause_freezes_until_resume(world: &World) {
    let container = Container::running(world);
    let cgroup = cgroup_of(container.pid(), "freezer");
    let is_frozen = || match is_cgroup_v2() {
        true => world.read(&format!("{cgroup}/cgroup.events")).contains("frozen 1"),
        false => world.read(&format!("{cgroup}/freezer.state")) == "FROZEN\n",
    };
    container.verb(&["pause"]).succeeds();
    assert!(is_frozen());
    assert_eq!(container.status(), "paused");
    container.exec(&[], "true").run().exited(255).said(&["paused"]);

    container.verb(&["resume"]).succeeds();
    assert!(!is_frozen());
    container.exec(&[], "true").succeeds();
}

fn paused_container_can_be_ended(world: &World) {
    let container = Container::running(world);
    container.verb(&["pause"]).succeeds();
    container.verb(&["delete"]).run().exited(1);
    container.verb(&["kill", "--all"]).command(&["9"]).succeeds();
    container.wait_until_stopped();
    container.destroy();

    container.launch();
    container.verb(&["pause"]).succeeds();
    container.destroy();
}

fn pause_needs_a_cgroup(world: &World) {
    let container = Container::running(world);
    container.verb(&["pause"]).run().complained(&["cgroup"]);
    assert_eq!(container.status(), "running");
}

fn ps_lists_host_pids(world: &World) {
    let mut container = Container::new(world);
    container.script("sleep 301 & echo ready; wait").launch();
    container.wait_for_output("ready");
    let output = container.verb(&["ps", "--format", "json"]).run().exited(0);
    assert_eq!(output.stderr, "", "the shim parses stderr along with stdout");
    let mut pids: Vec<u64> = serde_json::from_str(&output.stdout).unwrap();
    pids.sort_unstable();
    assert_eq!((pids.len(), &pids), (2, &container.processes()));

    let table = container.verb(&["ps"]).succeeds();
    assert!(table.contains("PID") && table.contains("sleep 301"), "{table}");
    assert_eq!(table.lines().count(), 3, "{table}");
    let table = container.verb(&["ps"]).command(&["-e", "-o", "pid"]).succeeds();
    let listed: Vec<u64> = table.lines().skip(1).map(|pid| pid.trim().parse().unwrap()).collect();
    assert_eq!(listed, pids);
    container.verb(&["ps", "--format", "xml"]).run().complained(&["format"]);
}

fn list_shows_every_container(world: &World) {
    let (first, second) = (Container::new(world), Container::new(world));
    assert_eq!(first.runtime(&["list", "--quiet"]).succeeds(), "");
    first.launch();
    second.create(&[]).exited(0);
    assert_eq!(first.runtime(&["list", "-q"]).succeeds(), format!("{}\n{}\n", first.id, second.id));
    let listed = first.runtime(&["list", "--format", "json"]).json();
    assert_eq!(
        (&listed[0]["status"], &listed[1]["status"]),
        (&json!("running"), &json!("created"))
    );
    assert_eq!(listed[0]["pid"], first.pid());

    let table = first.runtime(&["list"]).succeeds();
    let rows: Vec<Vec<_>> = table.lines().map(|row| row.split_whitespace().collect()).collect();
    assert_eq!(rows[0], ["ID", "PID", "STATUS", "BUNDLE", "CREATED", "OWNER"]);
    assert_eq!(rows[1][..4], [&first.id, &first.pid().to_string(), "running", &first.bundle]);
}

fn events_repeat_until_the_end(world: &World) {
    let container = Container::running(world);
    let mut events = container.verb(&["events", "--interval", "20ms"]).spawn();
    for line in events.stdout.as_mut().unwrap().lines().take(2) {
        let event: Value = serde_json::from_str(&line.unwrap()).unwrap();
        assert_eq!((&event["type"], &event["id"]), (&json!("stats"), &json!(container.id)));
    }
    container.verb(&["events", "--interval", "0s"]).run().complained(&["interval"]);
    container.verb(&["delete", "--force"]).succeeds();
    events.finish().exited(0);
}
