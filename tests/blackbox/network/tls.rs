//! When the gateway terminates TLS, whom it trusts, and what still works through it.

use serde_json::json;

use super::Internet;
use super::audit::Log;
use super::internet::FROM_ONE;
use crate::harness::Caller::{Root, User};
use crate::harness::{Run, Test};

pub fn tests() -> Vec<Test> {
    vec![
        online!(tls_is_terminated_only_where_needed),
        online!(authority_is_new_and_its_key_stays_outside).locally(&[Root, User]),
        online!(untrusted_server_gets_no_request),
        online!(authorities_may_come_from_a_directory),
        online!(exempt_host_is_passed_through),
        online!(either_side_may_speak_either_version_of_http),
        online!(websockets_work),
        online!(replies_are_streamed),
        online!(without_alpn_the_first_to_speak_decides),
        online!(http2_windows_are_small),
    ]
}

/// Whether a client that trusts only the real server's authority accepts what it is shown.
#[track_caller]
fn is_untouched(run: Run<'_>, url: &str) -> bool {
    let output = run.curl(&["--cacert", "ca.pem", "--fail", url]).run();
    let untouched = output.status.success();
    output.exited(if untouched { 0 } else { 60 });
    untouched
}

fn tls_is_terminated_only_where_needed(net: &Internet) {
    let run = || {
        let run = net.allowing(&["one.test", "GET two.test", "api.one.test"]);
        run.env("TOKEN", "a-made-up-token").options(&["--secret", "TOKEN@api.one.test"])
    };
    assert!(is_untouched(run(), "https://one.test"));
    assert!(!is_untouched(run(), "https://two.test"));
    assert!(!is_untouched(run(), "https://api.one.test"));
    assert!(!is_untouched(net.at("proxy"), "https://one.test"));

    let all = ["https://one.test", "https://two.test", "https://api.one.test"];
    run().curl(&["--fail"]).command(&all).works();
    assert_eq!(net.at("proxy").curl(&["https://192.0.2.10"]).works(), FROM_ONE);
}

fn authority_is_new_and_its_key_stays_outside(net: &Internet) {
    let script = "cat /.agentbox/* /proc/[0-9]*/environ 2> /dev/null || true
                  test $SSL_CERT_FILE = /.agentbox/ca-bundle.pem";
    let visible = net.at("proxy").sh(script).succeeds();
    assert!(visible.contains(&net.world.read("ca.pem")) && !visible.contains("PRIVATE KEY"));

    let bundle = net.at("proxy").sh("cat $SSL_CERT_FILE").succeeds();
    net.world.write("earlier.pem", bundle);
    let trusting = |bundle| net.at("proxy").curl(&["--cacert", bundle, "https://one.test"]);
    trusting("earlier.pem").run().exited(60);
    trusting("/.agentbox/ca-bundle.pem").works();
}

fn untrusted_server_gets_no_request(net: &Internet) {
    // One is signed by nobody, and the other is for other names.
    for (url, host) in [("https://one.test:9443", "one.test"), ("https://unnamed.test", "unnamed")]
    {
        let report = net.at("proxy").gets(&[(url, 502)]);
        report.warned_of(host);
        report.warned_of("certificate");
        net.seen().no("request");
        net.unconfined().curl(&["-fk", url]).succeeds();
        net.seen().only("request");
    }
    let with_the_systems_store = net.host.around(net.world.exec(&["--network", "proxy"]));
    with_the_systems_store.gets(&[("https://one.test", 502)]);
    net.seen().no("request");
}

fn authorities_may_come_from_a_directory(net: &Internet) {
    let directory = net.world.mkdir(&net.world.outside("authorities"));
    net.world.on_host(&format!("cp ca.pem {directory}; openssl rehash {directory}"));
    let run = net.host.around(net.world.exec(&["--network", "proxy"]));
    assert_eq!(run.env("SSL_CERT_DIR", &directory).curl(&["https://one.test"]).works(), FROM_ONE);
}

fn exempt_host_is_passed_through(net: &Internet) {
    let log = net.world.outside("audit.jsonl");
    let run = || net.at("proxy").options(&["--tls-exempt", "one.test", "--audit-log", &log]);
    assert!(is_untouched(run(), "https://one.test/page"));
    let records = net.world.read(&log);
    assert!(records.contains(r#""kind":"connect""#) && !records.contains("/page"), "{records}");
    assert!(!is_untouched(run(), "https://two.test"));
    assert_eq!(run().curl(&["https://one.test"]).works(), FROM_ONE);
}

/// The server on port 8443 has only HTTP/1.1.
fn either_side_may_speak_either_version_of_http(net: &Internet) {
    let version = |option, url| {
        net.at("proxy").curl(&["-f", "-o/dev/null", "-w%{http_version}", option, url]).works()
    };
    assert_eq!(version("--http2", "https://one.test"), "2");
    assert_eq!(net.seen().only("request")["version"], "2.0");
    assert_eq!(version("--http1.1", "https://one.test"), "1.1");
    net.seen().only("request");
    version("--http2", "https://one.test:8443");
    let seen = net.seen();
    assert_eq!(seen.only("request")["version"], "1.1");
    assert_eq!(seen.list("request"), ["GET one.test:8443/"]);

    let many = ["-f", "--parallel", "--no-globoff", "https://one.test/[1-50]"];
    assert_eq!(net.at("proxy").curl(&many).works(), FROM_ONE.repeat(50));
}

fn websockets_work(net: &Internet) {
    for (level, url) in [
        ("proxy", "https://one.test"),
        ("proxy", "http://one.test"),
        ("allowlist", "http://one.test"),
    ] {
        let run = net.at(level).options(&["--allow", "one.test"]);
        assert_eq!(run.client(&["websocket", url]).works(), "PING\n", "{level}, {url}");
    }
}

/// The server holds back the second line until the client has seen the first.
fn replies_are_streamed(net: &Internet) {
    let script = "for way in http://one.test '--http1.1 https://one.test' https://one.test; do
                      curl -sSN $way/stream | { read line; echo $line; curl -sS $way/release; cat; }
                  done";
    let masking = ["--secret", "TOKEN@one.test"];
    for options in [&[][..], &masking] {
        let run = net.at("proxy").env("TOKEN", "a-made-up-token").options(options);
        assert_eq!(run.sh(script).works(), "first\nsecond\n".repeat(3));
    }
}

fn without_alpn_the_first_to_speak_decides(net: &Internet) {
    let log = Log::new(net);
    let talk = |target, steps: &[&str]| log.of(net.at("proxy")).talk(target, steps);
    let request = "send:GET /late HTTP/1.1\r\nHost: one.test\r\nConnection: close\r\n\r\n";
    assert!(talk("tls:one.test:8443", &["pause:800", request]).contains(FROM_ONE));
    log.has(json!({"kind": "request", "port": 8443, "path": "/late"}));

    assert!(talk("tls:one.test:993", &[]).starts_with("greeting\n"));
    talk("tls:one.test:443", &["send:\x01ping\n"]);
    log.has(json!({"kind": "close", "port": 443, "bytes_sent": 6}));
}

fn http2_windows_are_small(net: &Internet) {
    assert_eq!(net.at("proxy").client(&["window", "https://one.test"]).succeeds(), "262144\n");
    net.at("proxy").curl(&["https://one.test"]).works();
    assert_eq!(net.seen().only("request")["window"], 262_144);
}
