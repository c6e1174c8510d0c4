//! Real tools do real work inside, under the default limits.

use crate::harness::{Test, World, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(gcc_compiles_and_runs_a_program).needs(&["gcc"]),
        test!(python_passes_a_multiprocessing_suite).needs(&["python3"]),
        test!(git_reads_a_repository).needs(&["git"]),
        test!(node_runs_a_child_and_a_server).needs(&["node"]),
        test!(java_starts_under_the_default_limits).needs(&["java"]),
    ]
}

fn gcc_compiles_and_runs_a_program(world: &World) {
    world.write("threads.c", include_str!("fixtures/threads.c"));
    let build_in = |place| format!("gcc -O2 -pthread threads.c -o {place}/a; {place}/a");
    assert_eq!(world.exec(&["--tmpfs", "/tmp:exec"]).sh(&build_in("/tmp")).works(), "42\n");
    assert_eq!(world.list("."), ["threads.c"]);
    assert_eq!(world.exec(&["--workspace", "rw"]).sh(&build_in(".")).works(), "42\n");
}

fn python_passes_a_multiprocessing_suite(world: &World) {
    world.write("test_pools.py", include_str!("fixtures/test_pools.py"));
    let printed = world.exec(&[]).sh("python3 -m unittest test_pools 2>&1").works();
    assert!(printed.contains("Ran 6 tests"), "{printed}");
}

fn git_reads_a_repository(world: &World) {
    world.write("file", "one\n");
    let commit =
        "git init -q; git add .; git -c user.name=A -c user.email=a@example.org commit -qm First";
    world.unconfined().sh(commit).succeeds();
    world.write("file", "two\n");
    let read = "git log --format='%H %s'; git status --short; git diff; git fsck";
    let inside = world.exec(&[]).sh(read).works();
    assert!(inside.contains("First\n M file\n"), "{inside}");
    assert_eq!(inside, world.unconfined().sh(read).succeeds());
}

fn node_runs_a_child_and_a_server(world: &World) {
    world.write("server.js", include_str!("fixtures/server.js"));
    assert_eq!(world.exec(&[]).sh("node server.js").works(), "the child got: hello\n");
}

fn java_starts_under_the_default_limits(world: &World) {
    world.write("Sum.java", include_str!("fixtures/Sum.java"));
    assert_eq!(world.exec(&[]).sh("java Sum.java").works(), "500500\n");
}
