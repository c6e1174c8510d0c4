//! The resolver inside, the `dns` level, and whom the gateway asks.

use std::fs;

use serde_json::{Value, json};

use super::Internet;
use super::audit::Log;
use super::internet::{FROM_ONE, FROM_TWO};
use crate::harness::Test;

pub fn tests() -> Vec<Test> {
    vec![
        online!(refused_name_causes_no_query),
        online!(dns_level_answers_over_udp_and_tcp),
        online!(dns_level_is_narrowed_by_rules),
        online!(dns_level_limits_the_rate),
        online!(names_in_one_run_are_bounded),
        online!(chosen_resolver_replaces_the_hosts),
        online!(resolv_conf_may_be_a_link_or_dangle),
        online!(lookups_for_connections_are_limited_too),
        online!(name_that_does_not_resolve_is_logged_and_remembered),
        online!(search_list_gets_past_no_rule),
        online!(stand_in_that_was_never_given_out_has_no_fix),
    ]
}

fn refused_name_causes_no_query(net: &Internet) {
    let script = "node client.js ask udp TXT $0; node client.js ask tcp A $0
                  curl -sk http://$0 https://$0 || true";
    let allowing = || net.allowing(&["one.test"]);
    let denying = || net.at("proxy").options(&["--deny", "*.two.test:*"]);
    for run in [allowing(), denying()] {
        let printed = run.sh(script).command(&["data.two.test"]).succeeds();
        assert!(printed.contains("\n240.240."), "{printed}");
        net.seen().nothing();
    }
    for run in [allowing(), denying()] {
        run.gets(&[("http://one.test", 200)]);
        assert_eq!(net.seen().list("query"), ["one.test"]);
    }
}

fn dns_level_answers_over_udp_and_tcp(net: &Internet) {
    let ask = |args: &[&str]| net.at("dns").client(&["ask"]).command(args).works();
    for transport in ["udp", "tcp"] {
        assert_eq!(ask(&[transport, "A", "one.test", "unknown.test"]), "192.0.2.10\nNXDOMAIN\n");
    }
    assert_eq!(ask(&["udp", "TXT", "one.test", "large.test"]), "some text\ntruncated\n");
    assert_eq!(ask(&["tcp", "TXT", "large.test"]), "ttttttttt\n");
    let found = net.at("dns").command(&["getent", "hosts", "six.test"]).works();
    assert!(found.starts_with("2001:db8::10 "), "{found}");
}

fn dns_level_is_narrowed_by_rules(net: &Internet) {
    for transport in ["udp", "tcp"] {
        let run = |rule: &[&str]| {
            net.at("dns").options(rule).client(&["ask", transport, "A", "one.test", "two.test"])
        };
        for rule in [["--allow", "one.test"], ["--deny", "two.test"]] {
            let report = run(&rule).report();
            let answers = report.stdout();
            assert!(answers.starts_with("192.0.2.10\n") && !answers.contains(".20"), "{report}");
            assert_eq!(net.seen().list("query"), ["one.test"]);
            if rule[0] == "--allow" {
                let fixed = run(&rule).fixed_by(&report.denials()[0]);
                assert_eq!(fixed.works(), "192.0.2.10\n192.0.2.20\n");
                net.seen();
            }
        }
    }
    net.at("dns").options(&["--allow", "one.test"]).curl(&["-f", "http://one.test"]).run();
    let seen = net.seen();
    assert_eq!(seen.list("query"), ["one.test"]);
    seen.no("connection");
}

fn dns_level_limits_the_rate(net: &Internet) {
    let printed = net.at("dns").client(&["askUntil", "REFUSED", "5000"]).succeeds();
    let answered: usize = printed.trim().parse().unwrap();
    assert!((500..5000).contains(&answered), "{answered}");
    assert_eq!(net.seen().list("query").len(), answered);
}

fn names_in_one_run_are_bounded(net: &Internet) {
    let ask = net.allowing(&["one.test"]).client(&["askUntil", "SERVFAIL", "10100"]);
    assert_eq!(ask.succeeds(), "10000\n");
    net.seen().nothing();
}

fn chosen_resolver_replaces_the_hosts(net: &Internet) {
    net.world.write(&net.host.etc("hosts"), "192.0.2.20 one.test\n");
    let fetch = |options| net.allowing(&["one.test"]).options(options).curl(&["http://one.test"]);
    assert_eq!(fetch(&[]).works(), FROM_TWO);
    net.seen().no("query");

    let chosen = ["--dns", "192.0.2.54:5353"];
    assert_eq!(fetch(&chosen).works(), FROM_ONE);
    let ask = net.at("dns").options(&chosen).client(&["ask", "udp", "A", "two.test"]);
    assert_eq!(ask.works(), "192.0.2.20\n");
    let seen = net.seen();
    assert_eq!(seen.list("query"), ["one.test", "two.test"]);
    assert!(seen.all("query").iter().all(|query| query["server"] == "192.0.2.54:5353"));
}

fn resolv_conf_may_be_a_link_or_dangle(net: &Internet) {
    let path = net.host.etc("resolv.conf");
    fs::remove_file(&path).unwrap();
    net.world.symlink(&path, "../run/resolver/resolv.conf");
    let empty_run = "mount -t tmpfs -o mode=755 run /run";
    let filled_run = format!(
        "{empty_run}; mkdir /run/resolver; echo nameserver 192.0.2.53 > /run/resolver/resolv.conf"
    );
    let run = |mounts: &str| net.allowing(&["one.test"]).after_mounting(mounts);
    run(&filled_run).gets(&[("http://one.test", 200)]);
    run(empty_run).gets(&[("http://one.test", 502)]).warned_of("one.test");
    run(empty_run).options(&["--dns", "192.0.2.53"]).gets(&[("http://one.test", 200)]);
}

fn lookups_for_connections_are_limited_too(net: &Internet) {
    let report = net.at("proxy").client(&["crawl", "5000"]).report();
    let statuses: Value = serde_json::from_str(report.stdout()).unwrap();
    assert!(statuses["502"].as_u64() >= Some(500) && statuses["403"].is_u64(), "{statuses}");
    assert_eq!(report.denials()[0]["rule"], "query limit");

    let to_one_name = net.allowing(&["one.test:7"]).client(&["flood", "one.test:7", "1000"]);
    assert_eq!(to_one_name.works(), "1000\n");
}

fn name_that_does_not_resolve_is_logged_and_remembered(net: &Internet) {
    let log = Log::new(net);
    let report = log.of(net.at("proxy")).gets(&[("http://unknown.test", 502); 3]);
    report.warned_of("does not resolve");
    assert_eq!(net.seen().all("query").iter().filter(|query| query["type"] == "A").count(), 1);
    let id = &log.has(json!({"kind": "dns", "host": "unknown.test", "type": "A,AAAA"}))["id"];
    log.has(
        json!({"kind": "connect", "id": id, "address": null, "error": "the name does not resolve"}),
    );

    net.at("proxy").gets(&[("http://failing.test", 502)]).warned_of("the resolver fails");
}

fn search_list_gets_past_no_rule(net: &Internet) {
    net.world.write(&net.host.etc("resolv.conf"), "nameserver 192.0.2.53\nsearch one.test\n");
    let denying = |rule| net.at("proxy").options(&["--deny", rule]);
    denying("api.one.test").gets(&[("http://api", 403)]);
    net.seen().nothing();
    denying("api.one.test:80").gets(&[("http://api", 403), ("http://api:8080", 200)]);
    denying("PUT api.one.test").gets(&[("PUT http://api", 403), ("http://api", 200)]);
    denying("*.one.test").gets(&[("http://deep.api", 502), ("http://two.test", 200)]);
    net.allowing(&["api"]).gets(&[("http://api", 200)]);
}

fn stand_in_that_was_never_given_out_has_no_fix(net: &Internet) {
    let refusal = |url| net.allowing(&["one.test"]).curl(&[url]).succeeds();
    let stray = refusal("http://240.240.9.9");
    assert!(stray.contains("refused") && !stray.contains("--allow"), "{stray}");
    assert!(refusal("http://192.0.2.20").contains("--allow"));
}
