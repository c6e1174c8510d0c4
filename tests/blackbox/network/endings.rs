//! What becomes of data and requests when the command or the server leaves first.

use super::Internet;
use super::internet::FROM_ONE;
use crate::harness::{Run, Test};

pub fn tests() -> Vec<Test> {
    vec![
        online!(what_is_sent_last_still_arrives),
        online!(what_cannot_be_delivered_is_a_warning),
        online!(unanswered_request_is_not_undelivered),
        online!(client_retries_when_a_reused_connection_dies),
        online!(only_the_server_says_continue),
    ]
}

/// Requires success with no warning, and returns stdout.
#[track_caller]
fn quietly(run: Run<'_>) -> String {
    let report = run.report().ended("exited", 0);
    assert_eq!(report["warnings"], serde_json::json!([]), "{report}");
    report.stdout().into()
}

/// How many bytes the last connection to a sink brought.
fn sunk(net: &Internet) -> usize {
    net.unconfined().curl(&["http://one.test/sunk"]).succeeds().parse().unwrap()
}

/// One has a slow reader, and the other a slow resolver.
fn what_is_sent_last_still_arrives(net: &Internet) {
    for (host, size) in [("one.test", 12 << 20), ("slow.test", 100)] {
        let request = format!("PUT / HTTP/1.1\r\nHost: {host}\r\nContent-Length: {size}\r\n\r\n");
        for head in ["", &request] {
            let dump = ["dump", &format!("{host}:9"), head, &size.to_string()];
            quietly(net.allowing(&["*.test:9"]).client(&dump));
            assert_eq!(sunk(net), head.len() + size, "{host}, {head:?}");
        }
    }
}

fn what_cannot_be_delivered_is_a_warning(net: &Internet) {
    let dump = |size| {
        let run = net.allowing(&["one.test:10"]).options(&["--timeout", "3s"]);
        run.client(&["dump", "one.test:10", "", size])
    };
    dump("100000000").report().warned_of("delivered");
    quietly(dump("100"));
}

fn unanswered_request_is_not_undelivered(net: &Internet) {
    let request = "PUT / HTTP/1.1\r\nHost: one.test\r\nContent-Length: 100\r\n\r\n";
    quietly(net.allowing(&["one.test:10"]).client(&["dump", "one.test:10", request, "100"]));
    assert_eq!(sunk(net), request.len() + 100);
}

fn client_retries_when_a_reused_connection_dies(net: &Internet) {
    for (version, scheme) in [("--http1.1", "http"), ("--http1.1", "https"), ("--http2", "https")] {
        let url = |path| format!("{scheme}://one.test/{path}");
        let run = net.at("proxy").curl(&["-f", version, &url("first"), &url("fresh")]);
        assert_eq!(quietly(run), FROM_ONE, "{version} {scheme}");
        assert_eq!(net.seen().all("request").len(), 3, "{version} {scheme}");
    }
    net.at("proxy").gets(&[("http://one.test/drop", 502)]).warned_of("one.test");
}

fn only_the_server_says_continue(net: &Internet) {
    let send = |path: &str, steps: &[&str]| {
        let headers =
            "Host: one.test\r\nContent-Length: 4\r\nExpect: 100-continue\r\nConnection: close";
        let head = format!("send:PUT {path} HTTP/1.1\r\n{headers}\r\n\r\n");
        net.allowing(&["one.test"]).talk("one.test:80", &[&[head.as_str()], steps].concat())
    };
    let refused = send("/missing", &["until:no such page", "end"]);
    assert!(refused.starts_with("HTTP/1.1 404"), "{refused}");
    let accepted = send("/", &["until:Continue", "send:body"]);
    assert!(accepted.starts_with("HTTP/1.1 100") && accepted.contains(FROM_ONE), "{accepted}");
}
