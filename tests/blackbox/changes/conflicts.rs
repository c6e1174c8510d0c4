//! The user works on the same files, during a run and after it.

use serde_json::{Value, json};

use super::{BOTH, SET, apply, changes, cow, record, snapshot};
use crate::harness::{Test, World, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(changes_after_the_run_conflict),
        test!(changes_during_the_run_conflict).in_guests(BOTH),
        test!(named_sandbox_notes_the_host_after_each_call).needs(&["python3"]),
        test!(harmless_changes_do_not_conflict),
        test!(rename_beside_the_users_work_is_no_conflict),
    ]
}

const FILES: &str = "mkdir dir kept; echo 1 | tee edited deleted removed clean dir/a kept/file";
const COMMAND: &str = "echo 2 | tee edited removed created clean kept/file; rm -r deleted dir";
const USER: &str = "echo 3 | tee edited deleted created dir/new; rm -r removed kept";

/// Requires that `apply` refuses and writes nothing, and returns the conflicts.
#[track_caller]
fn conflicts(world: &World) -> Value {
    let before = snapshot(&world.workspace);
    let told = changes(world, &["apply", SET]).run().exited(1);
    let outcome: Value =
        serde_json::from_str(&changes(world, &["apply", SET, "--json"]).run().exited(1).stdout)
            .unwrap();
    for path in outcome["conflicts"].as_array().unwrap() {
        assert!(told.stderr.contains(path.as_str().unwrap()), "{told}");
    }
    assert_eq!(snapshot(&world.workspace), before);
    outcome["conflicts"].clone()
}

fn changes_after_the_run_conflict(world: &World) {
    world.on_host(FILES);
    record(world, COMMAND);
    world.on_host(USER);
    assert_eq!(
        conflicts(world),
        json!(["created", "deleted", "dir/new", "edited", "kept/", "kept/file", "removed"])
    );
    assert!(changes(world, &["diff", SET]).succeeds().contains("# Conflict: edited"));

    assert_eq!(apply(world, &["clean"])["applied"], json!(["clean"]));
    apply(world, &["--force"]);
    assert_eq!(world.list("."), ["clean", "created", "edited", "kept", "removed"]);
    assert_eq!(world.on_host("cat clean created edited kept/file removed"), "2\n".repeat(5));
}

fn changes_during_the_run_conflict(world: &World) {
    world.on_host(FILES);
    let running =
        cow(world).spawn_until_ready(&format!("({COMMAND}) > /dev/null; echo ready; cat"));
    world.on_host(USER);
    running.release().exited(0);
    assert_eq!(
        conflicts(world),
        json!(["created", "deleted", "dir/new", "edited", "kept/", "removed"])
    );
}

fn harmless_changes_do_not_conflict(world: &World) {
    world.on_host("echo 1 | tee touched restored agreed only-opened other");
    record(world, "echo 2 | tee touched restored agreed; touch only-opened");
    world.on_host("touch touched; rm restored; echo 1 > restored; echo 2 > agreed; echo 3 | tee only-opened other");
    assert_eq!(apply(world, &[])["applied"], json!(["restored", "touched"]));
    assert_eq!(world.on_host("cat touched restored agreed only-opened other"), "2\n2\n2\n3\n3\n");
}

fn rename_beside_the_users_work_is_no_conflict(world: &World) {
    world.write("old", "content");
    let running = cow(world).spawn_until_ready("mv old new; echo ready; cat");
    world.write("unrelated", "");
    running.release().exited(0);
    apply(world, &[]);
    assert_eq!(world.list("."), ["new", "unrelated"]);
}

fn named_sandbox_notes_the_host_after_each_call(world: &World) {
    world.on_host("mkdir dir; echo 1 | tee touched dir/file");
    world.subcommand("start").options(&[SET, "--workspace", "cow", "--lifetime", "90s"]).succeeds();
    let call = |script| world.exec(&["--in", SET]).sh(script).report().ended("exited", 0);
    assert_eq!(call("echo 2 > touched")["changes"]["modified"], json!(["touched"]));
    world.on_host("touch touched");
    let moved = call(r#"python3 -ISc 'import os; os.rename("dir", "moved")'"#);
    assert_eq!(moved["changes"]["added"], json!(["moved/file"]));
    world.subcommand("stop").options(&[SET]).succeeds();
    apply(world, &[]);
    assert_eq!(world.on_host("cat touched moved/file; ls"), "2\n1\nmoved\ntouched\n");
}
