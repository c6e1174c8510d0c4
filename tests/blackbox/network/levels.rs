//! What each level reaches, and that the gateway is the only way out.

use std::fs;

use rustix::process::{Signal, kill_process};

use super::Internet;
use super::clients::NO_REPLY;
use super::internet::FROM_ONE;
use super::namespace::gateway_of;
use crate::harness::Caller::{Root, User};
use crate::harness::{Report, Test, eventually};

pub fn tests() -> Vec<Test> {
    vec![
        online!(each_level_reaches_what_it_says).locally(&[Root, User]),
        online!(empty_list_allows_nothing),
        online!(explicit_level_beats_what_allow_implies),
        online!(policy_file_has_the_same_effect),
        online!(no_level_carries_udp),
        online!(gateway_is_no_open_proxy),
        online!(killed_gateway_stops_traffic_and_fails_the_run).locally(&[Root, User]),
        online!(gateway_ends_with_the_supervisor),
    ]
}

fn each_level_reaches_what_it_says(net: &Internet) {
    let urls = ["http://one.test", "http://two.test:8080", "http://192.0.2.20"];
    let check = |level, options: &[&str], statuses: [u16; 3]| {
        let expected: Vec<_> = urls.into_iter().zip(statuses).collect();
        let report = net.exec(options).gets(&expected);
        assert_eq!(report["enforced"]["network"], level);
        report
    };
    check("none", &[], [NO_REPLY; 3]);
    net.seen().nothing();

    let report = check("allowlist", &["--allow", "one.test"], [200, 403, 403]);
    assert_eq!(report["enforced"]["gateway"], "transparent");
    assert_eq!(net.seen().list("connection"), ["192.0.2.10:80"]);

    check("proxy", &["--network", "proxy"], [200; 3]);
    assert_eq!(net.seen().all("request").len(), 3);

    let report = net.at("dns").curl(&["--fail"]).command(&urls).report();
    assert!(report["enforced"]["network"] == "dns" && report["exit_code"] != 0, "{report}");
    let seen = net.seen();
    assert_eq!(seen.list("query"), ["one.test", "two.test"]);
    seen.no("connection");
}

fn empty_list_allows_nothing(net: &Internet) {
    let level = "version = 1\n[network]\nlevel = \"allowlist\"\n";
    let policy = |name, text: &str| net.exec(&["--policy", &net.world.write(name, text)]);
    let runs = [
        net.at("allowlist"),
        net.at("allowlist").options(&["--deny", "two.test", "--add-host", "one.test:192.0.2.10"]),
        policy("omitted.toml", level),
        policy("empty.toml", &format!("{level}allow = []\n")),
    ];
    for run in runs {
        run.gets(&[("http://one.test", 403), ("http://[2001:db8::10]", 403)]);
    }
    let null = r#"{"version": 1, "network": {"level": "allowlist", "allow": null}}"#;
    let output = policy("null.json", null).curl(&["--fail", "http://one.test"]).run();
    assert!(!output.status.success(), "{output}");
    net.seen().nothing();

    let listed = policy("listed.toml", &format!("{level}allow = [\"one.test\"]\n"));
    listed.gets(&[("http://one.test", 200)]);
}

fn explicit_level_beats_what_allow_implies(net: &Internet) {
    let allowing = || net.allowing(&["one.test"]);
    allowing().options(&["--network", "none"]).gets(&[("http://one.test", NO_REPLY)]);
    net.seen().nothing();
    allowing().gets(&[("http://one.test", 200)]);
}

fn policy_file_has_the_same_effect(net: &Internet) {
    let _service = net.host.serve("127.0.0.1:5432");
    let log = net.world.outside("audit.jsonl");
    let policy = format!(
        r#"version = 1
        [network]
        allow = ["*.test"]
        deny = ["two.test"]
        hosts = ["pinned.test:192.0.2.10"]
        host_ports = [5432]
        audit_log = "{log}""#
    );
    net.exec(&["--policy", &net.world.write("policy.toml", policy)]).gets(&[
        ("http://one.test", 200),
        ("http://two.test", 403),
        ("http://pinned.test", 200),
        ("http://localhost:5432", 200),
    ]);
    assert!(net.world.read(&log).contains("pinned.test"));
}

fn no_level_carries_udp(net: &Internet) {
    let send = ["datagram", "192.0.2.10", "7"];
    for run in [net.at("dns"), net.allowing(&["192.0.2.10:7"]), net.at("proxy")] {
        assert_eq!(run.client(&send).succeeds(), "failed\n");
    }
    net.seen().nothing();
    assert_eq!(net.unconfined().client(&send).succeeds(), "ping\n");
    assert_eq!(net.seen().list("datagram"), ["ping"]);
}

/// The command can find the gateway's listeners, and connect to them directly.
fn gateway_is_no_open_proxy(net: &Internet) {
    let script = r#"
        for port in $(awk '$4 == "0A" { sub(".*:", "", $2); print $2 }' /proc/net/tcp); do
            [ $((0x$port)) != 53 ] || continue
            gateway=http://127.0.0.1:$((0x$port))
            curl -sf -x $gateway http://two.test || curl -sf -px $gateway http://two.test ||
                curl -sf -H 'Host: two.test' $gateway || echo refused
        done | sort -u
        curl -sS http://one.test"#;
    let printed = net.allowing(&["one.test"]).sh(script).succeeds();
    assert_eq!(printed, format!("refused\n{FROM_ONE}"));
    assert_eq!(net.seen().list("connection"), ["192.0.2.10:80"]);
}

const BEFORE_AND_AFTER: &str = "curl -sf -o /dev/null http://one.test; echo ready; read _ || true
                                curl -sf http://192.0.2.10 'http://[2001:db8::10]' || true";

fn has_ended(pid: impl std::fmt::Display) -> bool {
    !fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

fn killed_gateway_stops_traffic_and_fails_the_run(net: &Internet) {
    let path = net.world.outside("report.json");
    let start = || {
        let run = net.allowing(&["one.test", "192.0.2.10", "[2001:db8::10]"]);
        let running = run.options(&["--report", &path]).spawn_until_ready(BEFORE_AND_AFTER);
        net.seen().only("request");
        running
    };
    start().release().exited(0);
    assert_eq!(net.seen().all("request").len(), 2);

    let running = start();
    let gateway = gateway_of(&running);
    kill_process(gateway, Signal::KILL).unwrap();
    eventually("the gateway has ended", || has_ended(gateway));
    running.release().exited(125);
    let report = Report::parse(&net.world.read(&path)).ended("runtime_failed", 125);
    assert!(report["error"].to_string().contains("gateway"), "{report}");
    net.seen().nothing();
}

fn gateway_ends_with_the_supervisor(net: &Internet) {
    let running = net.allowing(&["one.test"]).spawn_until_ready(BEFORE_AND_AFTER);
    let gateway = gateway_of(&running);
    assert!(!has_ended(gateway));
    running.signal(Signal::KILL);
    eventually("the gateway has ended", || has_ended(gateway));
}
