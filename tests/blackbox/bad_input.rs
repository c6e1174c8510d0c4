//! Wrong input gives status 125 and one message that names it, and the command never starts.

use crate::harness::Caller::User;
use crate::harness::{Test, World, test};

pub fn tests() -> Vec<Test> {
    let tests = [
        test!(unknown_option_or_missing_command),
        test!(a_misplaced_word_gets_the_command_that_is_meant),
        test!(sizes),
        test!(durations),
        test!(counts),
        test!(keywords),
        test!(ulimits),
        test!(capabilities),
        test!(security_options),
        test!(users),
        test!(variables),
        test!(grants),
        test!(mounts),
        test!(files),
        test!(unknown_policy_key),
    ];
    tests.map(|test| test.locally(&[User])).into()
}

/// Requires that `option` accepts `good`, and refuses each of `bad` by name.
#[track_caller]
fn check(world: &World, option: &str, good: &str, bad: &[&str]) {
    world.exec(&[&format!("{option}={good}")]).command(&["true"]).succeeds();
    for value in bad {
        world.exec(&[&format!("{option}={value}")]).gets_refused(&[value]);
    }
}

fn unknown_option_or_missing_command(world: &World) {
    world.exec(&["--memroy", "1g"]).gets_refused(&["--memroy", "--memory"]);
    world.exec(&["--privileged"]).gets_refused(&["--privileged"]);
    world.exec(&["--timeout"]).run().refused(&["--timeout"]);
    world.exec(&["-c", "true"]).gets_refused(&["-c"]);
    world.exec(&[]).run().refused(&[]);
    world.unconfined().command(&[&world.agentbox, "exce"]).run().refused(&["exce"]);
}

fn a_misplaced_word_gets_the_command_that_is_meant(world: &World) {
    for (line, remedy) in [
        ("ls -l", "`agentbox exec -- ls`"),
        ("images", "`agentbox image list`"),
        ("apply fix", "`agentbox changes apply`"),
        ("show", "`agentbox kernel show` or `agentbox policy show`"),
        ("--policy dev exec true", "options follow the subcommand"),
        ("help nothing", "`agentbox --help`"),
        ("changes show", "`agentbox changes --help`"),
        ("changes --json diff", "`agentbox changes diff --help`"),
        ("exec --tier docker true", "process, container, gvisor or firecracker"),
    ] {
        let words = Vec::from_iter(line.split(' '));
        let output = world.subcommand(words[0]).options(&words[1..]).run().exited(125);
        assert!([&output.stdout, &output.stderr].iter().any(|it| it.contains(remedy)), "{output}");
    }
}

fn sizes(world: &World) {
    let bad =
        ["lots", "12x", "-1", "0", "1.2.3g", "NaN", "inf", "99999999999999999999g", "unlimited"];
    check(world, "--memory", "1.5g", &bad);
    check(world, "--max-output", "10k", &["lots", "-1"]);
    world.exec(&["--memory", ""]).gets_refused(&["--memory"]);
}

fn durations(world: &World) {
    let bad =
        ["soon", "0", "0s", "-5s", "25h", "86401", "5 parsecs", "1e400", "99999999999999999999h"];
    check(world, "--timeout", "24h", &bad);
    check(world, "--stop-timeout", "500ms", &["soon", "-1", "25h"]);
}

fn counts(world: &World) {
    check(world, "--cpus", "1.5", &["0", "-1", "many", "NaN", "inf"]);
    check(world, "--pids-limit", "1", &["0", "-1", "1.5", "many", "99999999999999999999"]);
}

fn keywords(world: &World) {
    check(world, "--workspace", "none", &["writable"]);
    check(world, "--tier", "container", &["docker"]);
    check(world, "--network", "none", &["host"]);
    check(world, "--policy", "default", &["no-such-policy"]);
}

fn ulimits(world: &World) {
    check(world, "--ulimit", "nofile=64", &["nofile", "nofile=x", "nofile=128:64", "nofile=-1"]);
    world.exec(&["--ulimit", "files=64"]).gets_refused(&["files"]);
    // Above any hard limit, so that only the kernel can refuse it.
    world.exec(&["--ulimit", "nofile=4000000000"]).gets_refused(&["nofile"]);
}

fn capabilities(world: &World) {
    check(world, "--cap-add", "CHOWN", &["SYS_ADMIN", "NET_ADMIN", "SYS_PTRACE", "ALL", "FLY"]);
    check(world, "--cap-drop", "ALL", &["FLY"]);
    world.exec(&["--cap-add", "cap_sys_admin"]).gets_refused(&[]);
}

fn security_options(world: &World) {
    check(world, "--security-opt", "no-new-privileges", &["bogus", "no-new-privileges=false"]);
    for profile in ["unconfined", "absent.json", "/dev/zero", "/usr"] {
        world.exec(&["--security-opt", &format!("seccomp={profile}")]).gets_refused(&[profile]);
    }
}

fn users(world: &World) {
    check(world, "--user", "1:1", &["no-such-user", "-1", "4294967295", "4294967296", "1:2:3"]);
}

fn variables(world: &World) {
    world.exec(&["-e", "=value"]).gets_refused(&["--env", "NAME=VALUE"]);
    let with_nul = world.write("nul.env", "A=1\nB=x\0y\n");
    world.exec(&["--env-file", &with_nul]).gets_refused(&["nul.env"]);
}

fn grants(world: &World) {
    world.symlink("loop", "loop");
    for option in ["--ro", "--rw"] {
        check(world, option, ".", &["/absent", "absent", "/", "loop"]);
        for another_name_for_root in ["/usr/..", "//", "/proc/self/root"] {
            world.exec(&[option, another_name_for_root]).gets_refused(&[]);
        }
    }
    world.exec(&["--ro", ""]).gets_refused(&[]);
}

fn mounts(world: &World) {
    let source = &world.workspace;
    let volumes = [
        ("/absent:/data".into(), "/absent"),
        ("/:/host".into(), "/"),
        ("named-volume:/data".into(), "named-volume"),
        (format!("{source}:relative"), "relative"),
        (format!("{source}:/"), "/"),
        (format!("{source}:/data:rx"), "rx"),
    ];
    for (volume, culprit) in volumes {
        world.exec(&["-v", &volume]).gets_refused(&[culprit]);
    }
    check(world, "--tmpfs", "/scratch:size=1m,noexec", &["relative", "/"]);
    for (option, culprit) in [("size=lots", "lots"), ("size=0", "0"), ("suid", "suid")] {
        world.exec(&["--tmpfs", &format!("/scratch:{option}")]).gets_refused(&[culprit]);
    }
}

fn files(world: &World) {
    world.write("empty.env", "");
    check(world, "--env-file", "empty.env", &["absent.env", "/usr", "/dev/zero"]);
    check(world, "--report", "report.json", &["absent/report.json", "/usr"]);
    check(world, "--workdir", "/usr", &["/usr/absent", "/usr/bin/env"]);
}

fn unknown_policy_key(world: &World) {
    let policy =
        |key| world.write("policy.toml", format!("version = 1\n[limits]\n{key} = \"1g\"\n"));
    world.exec(&["--policy", &policy("memory")]).command(&["true"]).succeeds();
    world.exec(&["--policy", &policy("memroy")]).gets_refused(&["memroy"]);
}
