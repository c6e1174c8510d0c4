//! Bad names, and calls that ask for more than the sandbox has.

use crate::harness::{Test, World, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(bad_names_harm_nothing),
        test!(call_cannot_widen_the_policy),
        test!(calls_own_files_must_be_out_of_the_sandboxs_reach),
        test!(failed_start_leaves_the_name_free),
        test!(no_sandbox_can_call_into_another),
        test!(long_runtime_directory_and_name_work),
    ]
}

fn bad_names_harm_nothing(world: &World) {
    let sandbox = world.start("box", &[]).started();
    let with_name = |name: &str| {
        [world.exec(&["--in", name]).sh("true"), world.subcommand("stop").options(&[name])]
    };
    for name in ["../box", "a/b", "/box", ".", "..", "", "box\n", &"x".repeat(65)] {
        for run in with_name(name).into_iter().chain([world.start(name, &[])]) {
            run.run().refused(&["not a valid name", "letters"]);
        }
    }
    with_name("other").into_iter().for_each(|run| run.run().refused(&["other", "agentbox ps"]));
    world.exec(&["--in", "other"]).sh("true").report().ended("setup_failed", 125);
    world.start("box", &[]).run().refused(&["running already", "agentbox stop box"]);
    sandbox.exec(&[]).run().refused(&["no command"]);
    sandbox.exec(&["-w", "/absent"]).sh("true").run().refused(&["/absent"]);
    sandbox.exec(&[]).sh("true").works();
}

fn call_cannot_widen_the_policy(world: &World) {
    let sandbox = world.start("box", &["--timeout", "30s"]).started();
    let policy = world.write("wide.toml", "[filesystem]\nworkspace = 'rw'");
    for option in [
        "--rw .",
        "--workspace rw",
        "--policy dev",
        "--memory 1g",
        "--allow one.test",
        "--user 0",
        "--network proxy",
        "--cap-add CHOWN",
        "--allow-syscall ptrace",
        "--tier container",
        "--timeout 31s",
        "--stop-timeout 1h",
        "--lifetime 2h",
        "--shm-size 1g",
        "--name other",
    ] {
        let words: Vec<_> = option.split(' ').collect();
        sandbox.exec(&words).sh("touch made").run().refused(&[words[0]]);
    }
    sandbox.exec(&[]).env("AGENTBOX_POLICY", &policy).sh("touch made").fails_with("Read-only");
    assert!(!world.exists("made"));
    sandbox.exec(&["--timeout", "30s"]).sh("true").works();
}

fn calls_own_files_must_be_out_of_the_sandboxs_reach(world: &World) {
    let [outside, single] = ["vars", "single"].map(|name| world.write(&world.outside(name), "A=1"));
    let [inside, guarded] = ["vars", "guarded"].map(|name| world.write(name, "A=1"));
    // The command could point it elsewhere.
    let link = world.symlink("link", "guarded");
    let options = ["--workspace", "rw", "--rw", &single, "--env-file", &guarded];
    let sandbox = world.start("box", &options).started();
    let call = |option, file| sandbox.exec(&[option, file]).sh("touch made");
    for file in ["vars", &inside, &single, &link] {
        call("--env-file", file).run().refused(&["--env-file", "outside"]);
    }
    call("--report", "report").run().refused(&["--report", "outside"]);
    assert!(!world.exists("made"));
    call("--env-file", &outside).works();
    call("--env-file", &guarded).works();
    call("--report", &outside).succeeds();
}

fn failed_start_leaves_the_name_free(world: &World) {
    world.start("box", &["--ro", "/absent"]).run().refused(&["/absent"]);
    world.start("box", &["-w", "/usr/absent"]).report().ended("setup_failed", 125);
    for lifetime in ["0", "25h", "never"] {
        world.start("box", &["--lifetime", lifetime]).run().refused(&["--lifetime"]);
    }
    world.exec(&["--lifetime", "1h"]).gets_refused(&["--lifetime", "--timeout"]);
    assert_eq!(world.start("box", &["--dry-run"]).json()["lifetime"], "1h");
    assert_eq!(world.subcommand("ps").options(&["--json"]).succeeds(), "[]\n");
    world.start("box", &[]).started();
}

fn no_sandbox_can_call_into_another(world: &World) {
    let sandbox = world.start("wide", &["--workspace", "rw"]).started();
    let runtime = world.runtime_directory();
    let inside = world.exec(&["--ro", &runtime]).sh(&format!("find {runtime} -type s")).succeeds();
    assert_eq!(inside, "");
    // As a sandbox would be that saw the socket all the same.
    let (uid, _) = world.caller.ids();
    let unshare = ["unshare", "--map-user", &uid.to_string()];
    sandbox.exec(&[]).through(&unshare).sh("touch made").run().refused(&["namespace"]);
    assert!(!world.exists("made"));
    sandbox.exec(&[]).sh("touch made").works();
}

fn long_runtime_directory_and_name_work(world: &World) {
    let (runtime, name) = (world.mkdir(&world.outside(&"r".repeat(150))), "n".repeat(64));
    let there = |run: crate::harness::Run| run.env("XDG_RUNTIME_DIR", &runtime).succeeds();
    there(world.start(&name, &["--lifetime", "1m"]));
    assert_eq!(there(world.exec(&["--in", &name]).sh("echo here")), "here\n");
    there(world.subcommand("stop").options(&[&name]));
}
