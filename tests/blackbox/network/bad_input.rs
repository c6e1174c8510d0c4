//! A bad network option is status 125 and is named. Nothing here makes a connection.

use super::namespace::Namespace;
use crate::harness::Caller::User;
use crate::harness::{CANARY, Test, World, test};

pub fn tests() -> Vec<Test> {
    let tests = [
        test!(malformed_rule_is_named),
        test!(malformed_option_is_named),
        test!(contradictions_are_refused),
        test!(rules_are_bounded),
    ];
    tests.map(|test| test.locally(&[User]).needs_root().needs(&["ip"])).into()
}

fn malformed_rule_is_named(world: &World) {
    let host = Namespace::new(world);
    let run = |option, rule| host.around(world.exec(&["--network", "allowlist", option, rule]));
    for rule in [
        "one.test:0",
        "one.test:65536",
        "one.test:90-80",
        "one.test:http",
        "one..test",
        "one.*.test",
        "*one.test",
        "*.0.2.10",
        "[one.test]",
        "[2001:db8::10",
        "192.0.2.0/33",
        "192.0.2",
        "0300.0.2.10",
        "0xc000020a",
        "3221225994",
        "one.test two.test",
        "one.test/a/../b",
        "ftp://one.test",
        "@unknown",
    ] {
        run("--allow", rule).gets_refused(&[rule]);
    }
    run("--deny", "one..test").gets_refused(&["one..test"]);
    // What precedes the `@` may be a password, and is not repeated.
    run("--allow", "ada@one.test").gets_refused(&["one.test", "user"]);
    run("--allow", "").gets_refused(&["allow"]);
    run("--allow", "one.test\n.two.test").gets_refused(&["one.test"]);
    run("--allow", "one.test:65535").command(&["true"]).works();

    let policy =
        world.write("policy.toml", "version = 1\n[network]\nallow = [\"a\\u0000.test\"]\n");
    host.around(world.exec(&["--policy", &policy])).gets_refused(&["policy.toml", ".test"]);
}

fn malformed_option_is_named(world: &World) {
    let host = Namespace::new(world);
    let run = |option, value| {
        host.around(world.exec(&["--allow", "one.test", option, value])).env("TOKEN", CANARY)
    };
    let log = world.outside("audit.jsonl");
    let in_no_directory = world.outside("missing/deeper/audit.jsonl");
    world.write(&world.outside("missing"), "");
    for (option, bad, good) in [
        ("--network", "host", "proxy"),
        ("--add-host", "one.test", "one.test:2001:db8::10"),
        ("--add-host", "one.test:two.test", "one.test:192.0.2.10"),
        ("--dns", "two.test", "[2001:db8::10]:53"),
        ("--host-port", "65536", "65535"),
        ("-p", "0.0.0.0:8000:80", "127.0.0.1:8000:80"),
        ("-p", "8000:x", "8000:80"),
        ("--secret", "TOKEN", "TOKEN@one.test"),
        ("--tls-exempt", "one..test", "one.test"),
        ("--audit-log", &in_no_directory, &log),
    ] {
        run(option, bad).gets_refused(&[bad]);
        run(option, good).command(&["true"]).works();
    }
    run("--secret", "UNSET@one.test").gets_refused(&["UNSET"]);
}

fn contradictions_are_refused(world: &World) {
    let host = Namespace::new(world);
    let run = |exempt, options: &[&str]| {
        let exempting = world.exec(&["--network", "proxy", "--tls-exempt", exempt]);
        host.around(exempting).options(options).env("TOKEN", CANARY)
    };
    for options in
        [["--secret", "TOKEN@one.test"], ["--allow", "GET one.test"], ["--deny", "one.test/a"]]
    {
        run("one.test", &options).gets_refused(&["one.test", "exempt"]);
        run("two.test", &options).command(&["true"]).works();
    }
}

fn rules_are_bounded(world: &World) {
    let host = Namespace::new(world);
    let run = |count| {
        let rules: Vec<_> = (0..count).map(|number| format!("n{number}.test")).collect();
        let policy = serde_json::json!({"version": 1, "network": {"allow": rules}});
        host.around(world.exec(&["--policy", &world.write("policy.json", policy.to_string())]))
    };
    run(10_001).gets_refused(&["rules"]);
    run(10_000).command(&["true"]).works();
}
