//! The six hooks: when and where each runs, what it is told, and what its failure does.

use serde_json::{Value, json};

use super::container::{Container, IDLE};
use super::seccomp::refusing_mkdir;
use crate::harness::Caller::User;
use crate::harness::{CANARY, PATH, Test, World, eventually, processes_in, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(hooks_run_in_order_with_the_state),
        test!(hooks_run_in_their_namespaces),
        test!(hooks_get_only_their_arguments_and_environment),
        test!(hook_from_the_image_is_confined).locally(&[User]),
        test!(hook_can_ask_for_the_state),
        test!(failure_during_create_destroys_the_container),
        test!(failure_during_start_stops_the_container),
        test!(failure_of_poststop_is_a_warning),
        test!(timeout_ends_a_hook),
        test!(hook_need_not_read_a_large_state),
    ]
}

const HOOKS: [&str; 6] =
    ["prestart", "createRuntime", "createContainer", "startContainer", "poststart", "poststop"];

fn shell(script: &str) -> Value {
    json!({"path": "/bin/sh", "args": ["sh", "-ec", script], "env": [format!("PATH={PATH}")]})
}

/// Adds a hook that runs `script` in the root filesystem, wherever that hook sees it.
fn add_hook(container: &mut Container<'_>, name: &str, script: &str) {
    let root = if name == "startContainer" { "/" } else { &container.rootfs };
    let hook = shell(&format!("cd {root}; {script}"));
    container.add(&format!("hooks.{name}"), hook);
}

fn hooks_run_in_order_with_the_state(world: &World) {
    let mut container = Container::new(world);
    container.set("annotations", json!({"key": "value"}));
    for name in HOOKS {
        add_hook(&mut container, name, &format!("cat >{name}; echo {name} >>order; echo noise"));
        add_hook(&mut container, name, "echo again >>order");
    }
    let ran = |count| {
        let expected: String =
            HOOKS[..count].iter().map(|name| format!("{name}\nagain\n")).collect();
        assert_eq!(world.read(&container.path("order")), expected);
    };
    container.create(&[]).exited(0);
    ran(3);
    let pid = container.pid();
    container.verb(&["start"]).succeeds();
    ran(5);
    container.stop();
    ran(5);
    container.destroy();
    container.destroy();
    ran(6);
    assert_eq!(container.printed(), "", "a hook's output is not the container's");

    let statuses = ["created", "created", "created", "created", "running", "stopped"];
    for (name, status) in HOOKS.into_iter().zip(statuses) {
        let state: Value = serde_json::from_str(&world.read(&container.path(name))).unwrap();
        assert_eq!(
            (&state["id"], &state["bundle"]),
            (&json!(container.id), &json!(container.bundle))
        );
        assert_eq!(state["annotations"]["key"], "value", "{name}");
        assert_eq!(state["status"], status, "{name}");
        match name {
            "poststop" => {}
            // The PID is as the hook's own namespace sees it.
            "createContainer" | "startContainer" => assert_eq!(state["pid"], 1, "{name}"),
            _ => assert_eq!(state["pid"], pid, "{name}"),
        }
    }
}

fn hooks_run_in_their_namespaces(world: &World) {
    let mut container = Container::new(world);
    let show = "readlink /proc/self/ns/mnt; readlink /proc/self/ns/net";
    for name in HOOKS {
        add_hook(&mut container, name, &format!("({show}) >{name}"));
    }
    // The mounts are there already, and the root is not yet switched.
    add_hook(&mut container, "createContainer", "echo injected >dev/file");
    let inside = container.sh(&format!("grep -q injected /dev/file; {show}")).succeeds();
    let outside = world.unconfined().sh(show).succeeds();
    for name in HOOKS {
        let expected = if name.ends_with("Container") { &inside } else { &outside };
        assert_eq!(&world.read(&container.path(name)), expected, "{name}");
    }
}

fn hooks_get_only_their_arguments_and_environment(world: &World) {
    let mut container = Container::new(world);
    for name in ["createRuntime", "createContainer"] {
        let script = format!("echo \"$0|$1|$OWN|$OUTSIDE\" >{}", world.path(name));
        let hook =
            json!({"path": "/bin/sh", "args": ["sh", "-c", script, "a b", ""], "env": ["OWN=x=y"]});
        container.add(&format!("hooks.{name}"), hook);
    }
    container.add("hooks.poststop", json!({"path": "/bin/true"}));
    assert_eq!(container.sh("true").env("OUTSIDE", CANARY).run().exited(0).stderr, "");
    assert_eq!([world.read("createRuntime"), world.read("createContainer")], ["a b||x=y|\n"; 2]);
}

fn hook_from_the_image_is_confined(world: &World) {
    let mut container = Container::new(world);
    let script = r#"echo "$INSIDE|$OUTSIDE" >/seen; mkdir /made"#;
    container.add("hooks.startContainer", json!({"path": "/bin/sh", "args": ["sh", "-c", script]}));
    container.add("process.env", "INSIDE=1").sh("rm -r /made").env("OUTSIDE", CANARY).succeeds();
    assert_eq!(world.read(&container.path("seen")), "1|\n");

    container.set("linux.seccomp", refusing_mkdir(libc::EMLINK));
    container.run().run().complained(&["startContainer", "Too many links"]);
}

fn hook_can_ask_for_the_state(world: &World) {
    let mut container = Container::new(world);
    let ask = format!("{} --root {} state {}", world.oci, container.root, container.id);
    add_hook(&mut container, "poststart", &format!("{ask} >answer"));
    container.launch();
    assert!(world.read(&container.path("answer")).contains("running"));
}

/// A container whose first hook at `name` fails, and which records what else runs.
fn failing_at<'w>(world: &'w World, name: &str) -> Container<'w> {
    let mut container = Container::new(world);
    add_hook(&mut container, name, "echo it broke >&2; exit 3");
    add_hook(&mut container, name, "touch next");
    add_hook(&mut container, "poststop", "echo once >>cleaned");
    container.script(&format!("touch /started; {IDLE}"));
    container
}

fn failure_during_create_destroys_the_container(world: &World) {
    for name in &HOOKS[..3] {
        let container = failing_at(world, name);
        container.gets_refused(&[name, "it broke"]);
        assert!(
            !world.exists(&container.path("next")) && !world.exists(&container.path("started"))
        );
        assert_eq!(world.read(&container.path("cleaned")), "once\n", "{name}");
    }
    let mut container = Container::new(world);
    container.add("hooks.createRuntime", json!({"path": "/absent"})).gets_refused(&["/absent"]);
}

fn failure_during_start_stops_the_container(world: &World) {
    for name in ["startContainer", "poststart"] {
        let container = failing_at(world, name);
        container.create(&[]).exited(0);
        container.verb(&["start"]).run().complained(&[name, "it broke"]);
        eventually("the process ends", || container.processes().is_empty());
        assert!(!world.exists(&container.path("next")));
        assert!(name == "poststart" || !world.exists(&container.path("started")));
        container.destroy();
        assert_eq!(world.read(&container.path("cleaned")), "once\n", "{name}");

        container.run().run().complained(&[name]);
        container.assert_gone();
    }
}

fn failure_of_poststop_is_a_warning(world: &World) {
    let container = failing_at(world, "poststop");
    container.launch();
    container
        .verb(&["--debug", "delete", "--force"])
        .run()
        .exited(0)
        .said(&["poststop", "it broke"]);
    assert!(world.exists(&container.path("next")));
    container.assert_gone();
}

fn timeout_ends_a_hook(world: &World) {
    let (mut container, place) = (Container::new(world), world.mkdir("place"));
    // The child keeps the hook's output open.
    let mut hook = shell(&format!("cd {place}; sleep 300 & wait"));
    hook["timeout"] = json!(1);
    container.add("hooks.createRuntime", hook).gets_refused(&["createRuntime", "time"]);
    eventually("the hook's processes end", || processes_in(&place).is_empty());
}

fn hook_need_not_read_a_large_state(world: &World) {
    let mut container = Container::new(world);
    container.set("annotations", json!({"large": "x".repeat(300_000)}));
    for name in HOOKS {
        add_hook(&mut container, name, "head -c 300000 /dev/zero");
        add_hook(&mut container, name, "wc -c >>sizes");
    }
    container.sh("true").succeeds();
    let sizes = world.read(&container.path("sizes"));
    let whole = sizes.lines().filter(|size| size.parse::<u32>().unwrap() > 300_000);
    assert_eq!(whole.count(), HOOKS.len(), "{sizes}");
}
