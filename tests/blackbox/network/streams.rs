//! What a connection carries must agree with the name that was allowed.

use super::Internet;
use super::internet::FROM_ONE;
use crate::harness::Test;

pub fn tests() -> Vec<Test> {
    vec![
        online!(other_protocols_pass_in_both_directions),
        online!(bulk_data_arrives_whole),
        online!(different_server_name_never_reaches_the_server),
        online!(fragmented_hello_is_judged_whole),
        online!(different_host_is_refused),
        online!(every_request_on_a_connection_is_checked),
        online!(request_that_trickles_in_is_checked),
        online!(odd_hosts_are_refused),
        online!(ambiguous_framing_hides_no_request),
        online!(redirect_is_left_to_the_client),
        online!(request_without_a_version_is_not_relayed),
        online!(body_may_look_like_ambiguous_framing),
    ]
}

/// A step of `talk` that sends a request and asks for the connection to end.
fn last_request(target: &str, headers: &str) -> String {
    format!("send:GET {target} HTTP/1.1\r\n{headers}\r\nConnection: close\r\n\r\n")
}

fn other_protocols_pass_in_both_directions(net: &Internet) {
    for run in [net.allowing(&["one.test:7"]), net.at("proxy")] {
        assert_eq!(run.ping("one.test:7"), "ping\n");
    }
    for run in [net.allowing(&["one.test:22"]), net.at("proxy")] {
        let steps = ["until:SSH-2.0-fixture", "send:SSH-2.0-client\r\n", "end"];
        assert_eq!(run.talk("one.test:22", &steps), "SSH-2.0-fixture\r\nSSH-2.0-client\r\n");
    }
    assert_eq!(net.seen().list("connection"), ["192.0.2.10:7", "192.0.2.10:22"]);
}

fn bulk_data_arrives_whole(net: &Internet) {
    net.world.on_host("seq 400000 > numbers");
    let script = "node client.js talk one.test:7 file:numbers end | cmp - numbers
                  for url in http://one.test https://one.test https://one.test:8443; do
                      curl -sSk --data-binary @numbers $url/mirror | cmp - numbers
                  done; echo same";
    for run in [net.allowing(&["one.test:*"]), net.at("proxy")] {
        assert_eq!(run.sh(script).works(), "same\n");
    }
}

/// Both names are allowed, so only their disagreement can be the reason.
fn different_server_name_never_reaches_the_server(net: &Internet) {
    let to_one = ["-k", "--connect-to", "::one.test:"];
    for level in ["allowlist", "proxy"] {
        let run = || net.at(level).options(&["--allow", "*.test"]).curl(&to_one);
        let report = run().command(&["https://two.test"]).report().ended("exited", 35);
        assert_eq!(report.denials().len(), 1, "{report}");
        net.seen().no("hello");
        assert_eq!(run().command(&["https://one.test"]).works(), FROM_ONE);
        assert_eq!(net.seen().list("hello"), ["one.test"]);
    }
}

fn fragmented_hello_is_judged_whole(net: &Internet) {
    for level in ["allowlist", "proxy"] {
        let run = || net.at(level).options(&["--allow", "one.test"]);
        let shake = |name| run().client(&["fragmented", "one.test:443", name]).succeeds();
        assert!(shake("two.test").contains("ALERT"));
        net.seen().no("hello");
        assert_eq!(shake("one.test"), "connected\n");
        net.seen();
    }
}

fn different_host_is_refused(net: &Internet) {
    let script = "for way in http://one.test '--http1.1 https://one.test' https://one.test; do
                      curl -sS -o /dev/null -w '%{http_code} ' -H \"Host: $0\" $way
                  done";
    let with_host = |host| net.at("proxy").sh(script).command(&[host]).succeeds();
    assert_eq!(with_host("two.test"), "403 403 403 ");
    net.seen().no("request");
    assert_eq!(with_host("one.test"), "200 200 200 ");
}

fn every_request_on_a_connection_is_checked(net: &Internet) {
    let first = "send:GET /first HTTP/1.1\r\nHost: one.test\r\n\r\n";
    for wait in ["until:hello", "send:"] {
        let then = |host: &str| {
            let second = last_request("/second", &format!("Host: {host}"));
            net.allowing(&["one.test"]).talk("one.test:80", &[first, wait, &second])
        };
        let replies = then("two.test");
        assert!(replies.starts_with("HTTP/1.1 200") && replies.contains("1.1 403"), "{replies}");
        assert_eq!(net.seen().list("request"), ["GET one.test/first"]);

        assert_eq!(then("one.test").matches(FROM_ONE).count(), 2);
        assert_eq!(net.seen().list("request"), ["GET one.test/first", "GET one.test/second"]);
    }
}

fn request_that_trickles_in_is_checked(net: &Internet) {
    let slowly = |host: &str| {
        let rest = format!("send:TP/1.1\r\nHost: {host}\r\nConnection: close\r\n\r\n");
        let steps = ["send:G", "pause", "send:ET / HT", "pause", &rest];
        net.allowing(&["one.test"]).talk("one.test:80", &steps)
    };
    assert!(slowly("two.test").starts_with("HTTP/1.1 403"));
    net.seen().no("request");
    assert!(slowly("one.test").contains(FROM_ONE));
}

fn odd_hosts_are_refused(net: &Internet) {
    let send = |step: &str| net.allowing(&["one.test"]).talk("one.test:80", &[step]);
    for request in [
        last_request("http://two.test/", "Host: one.test"),
        last_request("http://one.test/", "Host: two.test"),
        last_request("/", "Host: one.test\r\nHost: two.test"),
        last_request("/", "Host: two.test@one.test"),
        last_request("/", "Host: one.test:80@two.test"),
        last_request("/", "Host: [one.test]"),
        last_request("/", "Host: one.test\r\n two.test"),
        last_request("/", "Host: two.test").replace("send:", "send:\r\n"),
        last_request("two.test:80", "Host: one.test").replace("GET", "CONNECT"),
    ] {
        let reply = send(&request);
        assert!(reply.starts_with("HTTP/1.1 4"), "{request:?} got {reply:?}");
        net.seen().no("request");
    }
    assert!(send(&last_request("http://one.test/", "Host: ONE.test:80")).contains(FROM_ONE));
}

/// The server is lenient, and would take the body for a second request.
fn ambiguous_framing_hides_no_request(net: &Internet) {
    let body = "0\r\n\r\nGET /hidden HTTP/1.1\r\nHost: two.test\r\nConnection: close\r\n\r\n";
    let length = format!("Content-Length: {}", body.len());
    let post = |framing: &str| {
        let request = format!("send:POST / HTTP/1.1\r\nHost: one.test\r\n{framing}\r\n\r\n{body}");
        net.allowing(&["one.test"]).talk("one.test:80", &[&request])
    };
    for framing in ["Transfer-Encoding: chunked", "Content-Length: 5"] {
        let reply = post(&format!("{length}\r\n{framing}"));
        assert!(reply.starts_with("HTTP/1.1 400"), "{framing}: {reply}");
        net.seen().no("request");
    }
    assert!(post(&format!("{length}\r\nConnection: close")).contains(FROM_ONE));
    assert_eq!(net.seen().only("request")["body"][0], body);
}

fn redirect_is_left_to_the_client(net: &Internet) {
    net.at("proxy").gets(&[("http://one.test/redirect", 302)]);
    assert_eq!(net.seen().list("request"), ["GET one.test/redirect"]);

    let follow = || net.allowing(&["one.test"]).curl(&["-fL", "http://one.test/redirect"]);
    let report = follow().report().ended("exited", 22);
    assert_eq!(net.seen().list("connection"), ["192.0.2.10:80"]);
    follow().fixed_by(report.denial("network", "two.test:80")).works();
}

fn request_without_a_version_is_not_relayed(net: &Internet) {
    let send = |target, line: &str| {
        net.allowing(&["one.test:*"]).talk(target, &[&format!("send:{line}\r\n"), "end"])
    };
    for (target, line) in [("one.test:7", "GET http://two.test/x"), ("one.test:80", "GET /x")] {
        let reply = send(target, line);
        assert!(reply.starts_with("HTTP/1.1 400"), "{line}: {reply}");
        net.seen().no("connection");
    }
    assert_eq!(send("one.test:7", "GET /key"), "GET /key\r\n");
}

fn body_may_look_like_ambiguous_framing(net: &Internet) {
    let body = "Content-Length: 1\r\nTransfer-Encoding: chunked\r\n";
    let head = "POST / HTTP/1.1\r\nHost: one.test\r\nTransfer-Encoding: chunked";
    let post = |more| format!("{head}{more}\r\n\r\n{:x}\r\n{body}\r\n0\r\n\r\n", body.len());
    let requests = format!("send:{}{}{}", post(""), post(""), post("\r\nContent-Length: 1"));
    let replies = net.allowing(&["one.test"]).talk("one.test:80", &[&requests]);
    assert!(replies.matches(FROM_ONE).count() == 2 && replies.contains("1.1 400"), "{replies}");
    assert_eq!(net.seen().all("request").len(), 2);
}
