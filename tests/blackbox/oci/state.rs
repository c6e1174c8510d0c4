//! The state on disk: what it survives, and what it must never be taken to mean.

use std::os::unix::fs::MetadataExt;
use std::process::Stdio;
use std::thread;
use std::time::Instant;

use rustix::process::Signal;
use serde_json::{Value, json};

use super::container::{Container, IDLE};
use super::{ROOT, root_in};
use crate::harness::Host::PlainGuest;
use crate::harness::{Test, World, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(state_is_private_and_versioned),
        test!(damaged_state_can_be_deleted),
        test!(reused_pid_is_never_signalled).locally(ROOT),
        test!(one_of_many_racing_commands_wins),
        test!(delete_reclaims_a_killed_create),
        test!(delete_reclaims_a_killed_run),
        test!(delete_reclaims_a_killed_delete).locally(ROOT),
        test!(delete_reclaims_a_create_killed_in_a_hook).in_guests(root_in(PlainGuest)),
    ]
}

fn state_file(container: &Container<'_>) -> String {
    format!("{}/{}/state.json", container.root, container.id)
}

fn state_is_private_and_versioned(world: &World) {
    let container = Container::running(world);
    let directory = format!("{}/{}", container.root, container.id);
    let closed = |path: &str| world.metadata(path).mode() & 0o066 == 0;
    assert!(closed(&directory), "the copy of the configuration may hold secrets");

    let (file, pid) = (state_file(&container), container.pid());
    let written = world.read(&file);
    let mut state: Value = serde_json::from_str(&written).unwrap();
    assert_eq!(state["version"], 1);
    state["version"] = json!(2);
    world.write(&file, state.to_string());
    for verb in ["state", "kill"] {
        container.verb(&[verb]).run().complained(&["version"]);
    }
    world.write(&file, written);
    assert_eq!((container.status(), container.pid()), ("running".into(), pid));
}

fn damaged_state_can_be_deleted(world: &World) {
    let (container, sound) = (Container::new(world), Container::running(world));
    for content in ["", "{\"version\": 1"] {
        world.write(&state_file(&container), content);
        container.verb(&["state"]).run().exited(1);
        assert!(sound.runtime(&["list", "-q"]).succeeds().contains(&sound.id));
        container.destroy();
    }
}

fn reused_pid_is_never_signalled(world: &World) {
    let container = Container::new(world);
    container.save();
    // In a PID namespace of its own, the next PID can be chosen. Start times count in ticks.
    let script = r#"
        oci() { "$0" --root "$root" "$@"; }
        root=$1 id=$3
        oci run --detach --pid-file pid --bundle "$2" $id >/dev/null 2>&1
        pid=$(cat pid)
        oci kill $id KILL
        while [ -e /proc/$pid ]; do sleep 0.02; done; sleep 0.02
        echo $((pid - 1)) >/proc/sys/kernel/ns_last_pid
        sleep 300 &
        test $! = $pid
        oci state $id | grep -o stopped
        oci kill $id KILL 2>&1 | grep -o 'container not running'
        oci exec $id true 2>/dev/null || echo no exec
        oci kill --all $id KILL 2>/dev/null || :
        oci delete --force $id
        kill -USR1 $pid; wait $pid || kill -l $?"#;
    let run = world.unconfined().through(&["unshare", "--pid", "--kill-child", "--mount-proc"]);
    let run =
        run.sh(script).command(&[&world.oci, &container.root, &container.bundle, &container.id]);
    assert_eq!(run.succeeds(), "stopped\ncontainer not running\nno exec\nUSR1\n");
    container.assert_gone();
}

fn one_of_many_racing_commands_wins(world: &World) {
    let mut container = Container::new(world);
    container.script(&format!("echo once >>/starts; {IDLE}")).save();
    let winners = |words: &[&str]| {
        let racer = || container.verb(words).stdout(Stdio::null()).stderr(Stdio::null()).spawn();
        let racers = [(); 5].map(|()| racer());
        racers.map(|racer| racer.finish()).iter().filter(|end| end.status.success()).count()
    };
    assert_eq!(winners(&["create", "--bundle", &container.bundle]), 1);
    assert_eq!(container.processes(), [container.pid()]);
    assert_eq!(winners(&["start"]), 1);
    assert_eq!(winners(&["delete", "--force"]), 5);
    container.assert_gone();
}

/// Kills a command at instants spread over the time that it takes, and deletes after each.
fn kill_throughout(container: &Container<'_>, words: &[&str], prepare: impl Fn()) {
    const KILLS: u32 = 40;
    container.save();
    let spawn = || {
        prepare();
        container.verb(words).stdout(Stdio::null()).stderr(Stdio::null()).spawn()
    };
    let mut samples = [(); 3].map(|()| {
        let (command, start) = (spawn(), Instant::now());
        command.finish().exited(0);
        let elapsed = start.elapsed();
        container.destroy();
        elapsed
    });
    samples.sort();
    for step in 0..KILLS {
        let command = spawn();
        thread::sleep(samples[1] * step / KILLS);
        command.signal(Signal::KILL);
        command.finish();
        container.destroy();
    }
}

/// A container whose cgroup has parents to make and remove.
fn nested(world: &World) -> Container<'_> {
    let mut container = Container::new(world);
    container.set("linux.cgroupsPath", format!("{}/middle/leaf", container.id));
    container
}

fn delete_reclaims_a_killed_create(world: &World) {
    let container = nested(world);
    kill_throughout(&container, &["create", "--bundle", &container.bundle], || ());
}

fn delete_reclaims_a_killed_run(world: &World) {
    let container = nested(world);
    kill_throughout(&container, &["run", "--detach", "--bundle", &container.bundle], || ());
}

fn delete_reclaims_a_killed_delete(world: &World) {
    let container = nested(world);
    kill_throughout(&container, &["delete", "--force"], || drop(container.create(&[]).exited(0)));
}

fn delete_reclaims_a_create_killed_in_a_hook(world: &World) {
    let mut container = nested(world);
    let hook = json!({"path": "/bin/sh", "args": ["sh", "-c", "kill -KILL $PPID"]});
    container.add("hooks.createRuntime", hook).script("touch /started");
    assert_eq!(container.create(&[]).status.code(), None);
    container.verb(&["start"]).run().exited(1);
    container.destroy();
    assert!(!world.exists(&container.path("started")));
}
