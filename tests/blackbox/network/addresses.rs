//! The address that was checked is the one dialled, and private ones must be stated.

use super::Internet;
use super::internet::FROM_TWO;
use crate::harness::Test;

pub fn tests() -> Vec<Test> {
    vec![
        online!(private_addresses_are_refused_whatever_leads_there),
        online!(own_addresses_are_refused),
        online!(rule_within_a_private_range_opens_it),
        online!(name_that_turns_private_is_refused_from_then_on),
        online!(only_the_public_addresses_of_a_name_are_dialled),
        online!(names_are_dialled_over_either_family),
        online!(added_host_is_pinned_and_allows_nothing),
        online!(invented_stand_in_leads_nowhere),
    ]
}

const PRIVATE: [&str; 7] = [
    "http://private.test",
    "http://private6.test",
    "http://carrier.test",
    "http://mapped.test",
    "http://10.1.0.10",
    "http://[fd00::10]",
    "http://[::ffff:10.1.0.10]",
];

fn private_addresses_are_refused_whatever_leads_there(net: &Internet) {
    for run in [net.allowing(&["*.test", "0.0.0.0/0", "::/0"]), net.at("proxy")] {
        run.gets(&PRIVATE.map(|url| (url, 403))).denial("network", "private.test:80");
        net.seen().no("connection");
    }
    net.unconfined().curl(&["--fail"]).command(&PRIVATE).succeeds();
    assert_eq!(net.seen().all("request").len(), PRIVATE.len());
}

fn own_addresses_are_refused(net: &Internet) {
    let service = net.host.serve("[::]:80");
    let urls = ["http://loopback.test", "http://own.test", "http://own6.test", "http://192.0.2.1"];
    for run in [net.allowing(&["*.test", "0.0.0.0/0"]), net.at("proxy")] {
        run.gets(&urls.map(|url| (url, 403)));
    }
    assert_eq!(service.visits(), 0);
    net.unconfined().curl(&["--fail"]).command(&urls).succeeds();
    assert_eq!(service.visits(), urls.len());
    net.allowing(&["192.0.2.1"]).gets(&[("http://192.0.2.1", 200)]);
}

fn rule_within_a_private_range_opens_it(net: &Internet) {
    net.allowing(&["private.test", "carrier.test", "10.1.0.0/16:80"]).gets(&[
        ("http://private.test", 200),
        ("http://10.1.0.10", 200),
        ("http://10.1.0.10:8080", 403),
        ("http://carrier.test", 403),
    ]);
    for level in ["allowlist", "proxy"] {
        let run = || net.at(level).options(&["--allow", "private6.test"]);
        let report = run().gets(&[("http://private6.test", 403)]);
        let denial = report.denial("network", "private6.test:80");
        run().fixed_by(denial).gets(&[("http://private6.test", 200)]);
    }
}

/// The resolver answers with a public address once, and with a private one ever after.
fn name_that_turns_private_is_refused_from_then_on(net: &Internet) {
    net.allowing(&["rebind.test:*"]).gets(&[("http://rebind.test", 200)]);
    let seen = net.seen();
    assert_eq!(seen.all("query").iter().filter(|query| query["type"] == "A").count(), 1);
    assert_eq!(seen.list("connection"), ["192.0.2.10:80"]);

    net.allowing(&["rebind.test"]).gets(&[("http://rebind.test", 403)]);
    net.seen().no("connection");
}

fn only_the_public_addresses_of_a_name_are_dialled(net: &Internet) {
    net.allowing(&["mixed.test"]).gets(&[("http://mixed.test", 200)]);
    assert_eq!(net.seen().list("connection"), ["192.0.2.10:80"]);
}

fn names_are_dialled_over_either_family(net: &Internet) {
    let run = net.allowing(&["six.test", "half-routed.test"]);
    run.gets(&[("https://six.test", 200), ("http://half-routed.test", 200)]);
    assert_eq!(net.seen().list("connection"), ["2001:db8::10:443", "192.0.2.10:80"]);
}

fn added_host_is_pinned_and_allows_nothing(net: &Internet) {
    let pins = ["--add-host", "one.test:192.0.2.20", "--add-host", "db.test:10.1.0.10"];
    let run = |rules| net.allowing(rules).options(&pins);
    run(&["two.test"]).gets(&[("http://one.test", 403), ("http://db.test", 403)]);
    net.seen().nothing();

    assert_eq!(run(&["one.test"]).curl(&["http://one.test"]).works(), FROM_TWO);
    net.seen().no("query");
    for run in [run(&["*.test"]), net.at("proxy").options(&pins)] {
        run.gets(&[
            ("http://db.test", 200),
            ("http://private.test", 403),
            ("http://10.1.0.10", 403),
        ]);
    }
}

fn invented_stand_in_leads_nowhere(net: &Internet) {
    let script = "stand_in=$(getent ahostsv4 one.test | awk 'NR == 1 { print $1 }'); echo $stand_in
                  curl -sf --resolve one.test:80:240.240.200.200 http://one.test/invented || true
                  curl -sf --resolve one.test:80:$stand_in http://one.test/given";
    assert!(net.allowing(&["one.test"]).sh(script).succeeds().starts_with("240.240."));
    assert_eq!(net.seen().list("request"), ["GET one.test/given"]);
}
