//! The task policies: each does its job, and lacks the tools of the others.

use crate::harness::{Run, Test, World};

pub fn tests() -> Vec<Test> {
    vec![
        user_test!(analysis_searches_and_reads_history).needs(&["git"]),
        user_test!(python_runs_tests).needs(&["python3"]),
        user_test!(node_runs_a_package_script).needs(&["node", "npm"]),
        user_test!(c_builds_with_make).needs(&["gcc", "make"]),
        user_test!(gcc_alone_compiles).needs(&["gcc"]),
        user_test!(deploy_has_clients_and_no_credentials).needs(&["curl", "git"]),
    ]
}

fn task<'a>(world: &'a World, policy: &str) -> Run<'a> {
    world.exec(&["--policy", policy])
}

#[track_caller]
fn assert_lacks(world: &World, policy: &str, program: &str) {
    task(world, policy).command(&[program, "--version"]).report().ended("not_found", 127);
}

fn analysis_searches_and_reads_history(world: &World) {
    world.repository(".");
    let script = "git log --format=%s; grep -rl main src; find src -name '*.c' | wc -l";
    assert_eq!(task(world, "analysis").sh(script).works(), "First\nsrc/main.c\n1\n");
    task(world, "analysis").sh("echo x > README").fails_with("Read-only");
    assert_lacks(world, "analysis", "gcc");
}

fn python_runs_tests(world: &World) {
    let test = "import unittest, pathlib
class Test(unittest.TestCase):
    def test_writes(self):
        pathlib.Path('result').write_text('passed')";
    world.write("test_it.py", test);
    task(world, "python").command(&["python3", "-m", "unittest"]).succeeds();
    assert_eq!(world.read("result"), "passed");
    assert_lacks(world, "python", "node");
}

fn node_runs_a_package_script(world: &World) {
    world.write("package.json", r#"{"scripts": {"build": "node build.js"}}"#);
    world.write("build.js", "require('fs').writeFileSync('result', 'built')");
    let npm = ["npm", "run", "--offline", "--no-update-notifier", "build"];
    task(world, "node").options(&["--network", "none"]).command(&npm).succeeds();
    assert_eq!(world.read("result"), "built");
    assert_lacks(world, "node", "python3");
}

const HELLO: &str = r#"
#include <math.h>
#include <stdio.h>
int main(int count, char **words) { printf("%.0f\n", sqrt(count + 8)); }
"#;

fn c_builds_with_make(world: &World) {
    world.write("hello.c", HELLO);
    world.write("Makefile", "LDLIBS = -lm\ncheck: hello\n\t./hello > result\n");
    task(world, "c").command(&["make"]).succeeds();
    assert_eq!(world.read("result"), "3\n");
    assert_lacks(world, "c", "node");
}

fn gcc_alone_compiles(world: &World) {
    world.write("hello.c", HELLO);
    let run =
        |command: &[&str]| world.exec(&["--tools", "gcc", "--workspace", "rw"]).command(command);
    run(&["gcc", "hello.c", "-o", "hello", "-lm"]).works();
    assert_eq!(run(&["./hello"]).works(), "3\n");
    run(&["sh"]).report().ended("not_found", 127);
}

fn deploy_has_clients_and_no_credentials(world: &World) {
    world.repository(".");
    world.plant_secrets();
    let deploy = || task(world, "deploy").options(&["--network", "none"]);
    let script = "git log --format=%s; curl -sS file://$PWD/README";
    assert_eq!(deploy().sh(script).works(), "First\nRead me\n");
    assert_eq!(deploy().with_tokens().canaries_in_reach(), [""; 0]);
    assert_lacks(world, "deploy", "gcc");
}
