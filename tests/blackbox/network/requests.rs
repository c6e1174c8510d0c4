//! Rules by method and path.

use super::Internet;
use super::clients::NO_REPLY;
use crate::harness::Test;

pub fn tests() -> Vec<Test> {
    vec![
        online!(methods_are_limited_with_and_without_tls),
        online!(paths_match_whole_segments),
        online!(pasted_url_is_a_rule),
        online!(dot_segments_and_escapes_get_past_no_rule),
        online!(request_rule_narrows_a_host_at_proxy),
        online!(fix_allows_the_refused_request),
        online!(other_protocols_are_refused_on_a_narrowed_host),
        online!(websocket_needs_its_own_method),
        online!(offer_to_upgrade_hides_no_method),
        online!(slashes_get_past_no_rule_however_they_are_read),
        online!(narrowed_host_has_no_other_ports_at_proxy),
    ]
}

fn methods_are_limited_with_and_without_tls(net: &Internet) {
    net.allowing(&["GET one.test", "PUT,POST two.test"]).gets(&[
        ("http://one.test/a", 200),
        ("POST http://one.test/b", 403),
        ("HEAD https://one.test/c", 200),
        ("DELETE https://one.test/d", 403),
        ("POST https://two.test/e", 200),
        ("https://two.test/f", 403),
    ]);
    assert_eq!(
        net.seen().list("request"),
        ["GET one.test/a", "HEAD one.test/c", "POST two.test/e"]
    );
}

fn paths_match_whole_segments(net: &Internet) {
    net.allowing(&["one.test/api/*/items"]).gets(&[
        ("https://one.test/api/v1/items", 200),
        ("POST https://one.test/api/v2/items/7?all=1", 200),
        ("https://one.test/api/v1/items-private", 403),
        ("https://one.test/api/v1/v2/items", 403),
        ("https://one.test/api/v1", 403),
        ("https://one.test/?/api/v1/items", 403),
    ]);
    assert_eq!(net.seen().all("request").len(), 2);
}

fn pasted_url_is_a_rule(net: &Internet) {
    net.allowing(&["https://one.test/simple/", "http://two.test:8080/"]).gets(&[
        ("https://one.test/simple/a", 200),
        ("https://one.test/other", 403),
        ("http://one.test/simple/a", 403),
        ("http://two.test:8080/any", 200),
        ("https://two.test", NO_REPLY),
    ]);
}

fn dot_segments_and_escapes_get_past_no_rule(net: &Internet) {
    let climbs = [
        "http://one.test/public/../admin",
        "http://one.test/public/%2e%2E/admin",
        "http://one.test/public/..%2fadmin",
        "http://one.test/public/..\\admin",
        "http://one.test/public/./a",
    ];
    let disguises =
        ["http://one.test/admin/a", "http://one.test/%61dmin", "http://one.test//admin"];
    let allowing = || net.allowing(&["one.test/public"]);
    let denying = || net.allowing(&["one.test"]).options(&["--deny", "one.test/admin"]);
    allowing().gets(&climbs.map(|url| (url, 403)));
    denying().gets(&climbs.map(|url| (url, 403)));
    denying().gets(&disguises.map(|url| (url, 403)));
    net.seen().no("request");
    allowing().gets(&[("http://one.test/public/a..b", 200)]);
    denying().gets(&[("http://one.test/administrator", 200)]);
}

fn request_rule_narrows_a_host_at_proxy(net: &Internet) {
    net.at("proxy").options(&["--allow", "GET one.test", "--deny", "DELETE two.test"]).gets(&[
        ("https://one.test", 200),
        ("POST https://one.test", 403),
        ("POST https://two.test", 200),
        ("DELETE https://two.test", 403),
    ]);
    assert_eq!(net.seen().list("request"), ["GET one.test/", "POST two.test/"]);
}

fn fix_allows_the_refused_request(net: &Internet) {
    for url in ["https://one.test/api/items?key=1", "http://one.test:8080/a%20b"] {
        let run = || net.allowing(&["GET one.test:*"]);
        let (post, delete) = (format!("POST {url}"), format!("DELETE {url}"));
        let report = run().gets(&[(&post, 403)]);
        let [denial] = report.denials() else { panic!("expected one denial: {report}") };
        assert!(!denial.to_string().contains("key=1"), "{denial}");
        run().fixed_by(denial).gets(&[(&post, 200), (&delete, 403)]);
    }
}

fn other_protocols_are_refused_on_a_narrowed_host(net: &Internet) {
    let send = |rule| net.allowing(&[rule]).talk("one.test:7", &["send:\x01ping\n", "end"]);
    assert!(!send("GET one.test:7").contains("ping"));
    assert_eq!(send("one.test:7"), "\x01ping\n");
}

fn websocket_needs_its_own_method(net: &Internet) {
    let open = |rule| net.allowing(&[rule]).client(&["websocket", "https://one.test"]).succeeds();
    assert_eq!(open("GET one.test"), "403\n");
    net.seen().no("request");
    assert_eq!(open("UPGRADE one.test"), "PING\n");
}

fn offer_to_upgrade_hides_no_method(net: &Internet) {
    let status = |rule| {
        let run = net.allowing(&["one.test"]).options(&["--deny", rule]);
        run.curl(&["-o/dev/null", "-w%{http_code}", "-HUpgrade: x", "http://one.test"]).succeeds()
    };
    assert_eq!(status("GET one.test"), "403");
    net.seen().no("request");
    assert_eq!(status("PUT one.test"), "200");
}

fn slashes_get_past_no_rule_however_they_are_read(net: &Internet) {
    let denying = net.allowing(&["one.test"]).options(&["--deny", "one.test/p/*/vars"]);
    denying.gets(&[("http://one.test/p/g%2Fx/vars", 403), ("http://one.test/p/g%2Fx/jobs", 200)]);
    net.allowing(&["one.test/api/*/items", "one.test/public", "one.test/@scope"]).gets(&[
        ("http://one.test/api/x%2Fitems/delete", 403),
        ("http://one.test//public/admin", 403),
        ("http://one.test/@scope%2fname", 200),
    ]);
    assert_eq!(
        net.seen().list("request"),
        ["GET one.test/p/g%2Fx/jobs", "GET one.test/@scope%2fname"]
    );
}

fn narrowed_host_has_no_other_ports_at_proxy(net: &Internet) {
    let run = || net.at("proxy").options(&["--allow", "GET https://one.test"]);
    let report = run().gets(&[
        ("POST http://one.test", 403),
        ("POST http://one.test:8080", 403),
        ("POST http://two.test:8080", 200),
    ]);
    assert_eq!(net.seen().list("connection"), ["192.0.2.20:8080"]);
    run().fixed_by(report.denial("network", "one.test:80")).gets(&[
        ("POST http://one.test", 200),
        ("POST https://one.test", 403),
        ("POST http://one.test:8080", 403),
    ]);
}
