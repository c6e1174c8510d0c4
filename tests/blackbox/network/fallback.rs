//! Without nftables, the same rules hold through proxy variables.
//!
//! The guests load neither nftables nor veth, so the servers here are on the host's loopback.

use super::clients::NO_REPLY;
use super::namespace::{Namespace, Service};
use crate::harness::Caller::{Root, User};
use crate::harness::{Host, Run, Test, World, test};

pub fn tests() -> Vec<Test> {
    let tests = [
        test!(rules_hold_through_proxy_variables).in_guests(&[Root, User]),
        test!(strict_refuses_the_fallback).in_guests(&[Root]).locally(&[Root]),
        test!(host_port_needs_no_nftables).in_guests(&[User]).locally(&[User]),
    ];
    let mut tests = Vec::from(tests.map(|test| test.needs_root().needs(&["curl", "ip"])));
    tests.push(online!(tls_is_checked_and_terminated_in_a_tunnel));
    tests
}

/// Elsewhere than in a guest, a filter stands in for the missing modules.
fn without_nftables(run: Run<'_>) -> Run<'_> {
    if Host::current() == Host::Local { run.through_probe(&["without-netfilter"]) } else { run }
}

fn rules_hold_through_proxy_variables(world: &World) {
    let host = Namespace::new(world);
    let [allowed, other] = ["127.0.0.1:80", "127.0.0.1:8080"].map(|address| host.serve(address));
    let run = || {
        let pinned = world.exec(&["--add-host", "one.test:127.0.0.1", "--allow", "one.test"]);
        without_nftables(host.around(pinned))
    };
    let script = "curl -sS http://one.test; curl -sS --proxytunnel http://one.test
                  curl -sf --noproxy '*' http://one.test || echo ignored
                  curl -sf --proxytunnel http://one.test:8080 || echo refused";
    let report = run().sh(script).report().ended("exited", 0);
    assert_eq!(report["enforced"]["gateway"], "proxy-variables");
    assert_eq!(report.stdout(), Service::PAGE.repeat(2) + "ignored\nrefused\n");
    assert_eq!((allowed.visits(), other.visits()), (2, 0));

    let fixed = run().fixed_by(report.denial("network", "one.test:8080"));
    fixed.gets(&[("http://one.test:8080", 200), ("http://two.test", 403)]);
}

fn strict_refuses_the_fallback(world: &World) {
    let host = Namespace::new(world);
    let run = || without_nftables(host.around(world.exec(&["--strict", "--workspace", "none"])));
    run().options(&["--allow", "one.test"]).command(&["true"]).run().refused(&["nftables"]);
    run().command(&["true"]).works();
}

fn host_port_needs_no_nftables(world: &World) {
    let host = Namespace::new(world);
    let _services = ["127.0.0.1:5432", "127.0.0.1:5433"].map(|address| host.serve(address));
    let run = world.exec(&["--host-port", "5432", "--allow", "one.test"]);
    without_nftables(host.around(run))
        .gets(&[("http://localhost:5432", 200), ("http://localhost:5433", NO_REPLY)]);
}

fn tls_is_checked_and_terminated_in_a_tunnel(net: &super::Internet) {
    let run = || without_nftables(net.allowing(&["one.test", "GET two.test", "private.test"]));
    run().gets(&[
        ("https://one.test", 200),
        ("https://two.test", 200),
        ("POST https://two.test", 403),
        ("https://api.one.test", NO_REPLY),
        ("http://private.test", 403),
    ]);
    assert_eq!(net.seen().list("request"), ["GET one.test/", "GET two.test/"]);
    run().curl(&["-k", "--connect-to", "::one.test:", "https://two.test"]).run().exited(35);
    net.seen().no("hello");
}
