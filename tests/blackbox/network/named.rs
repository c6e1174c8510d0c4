//! The gateway of a named sandbox, which lasts from call to call.

use super::Internet;
use crate::harness::{CANARY, Test};

pub fn tests() -> Vec<Test> {
    vec![online!(gateway_serves_every_call_and_tells_each_its_own_denials)]
}

fn gateway_serves_every_call_and_tells_each_its_own_denials(net: &Internet) {
    let options = ["--allow", "one.test", "--secret", "TOKEN@one.test"];
    let sandbox = net.start("box", &options).env("TOKEN", CANARY).started();
    let refused = sandbox.exec(&[]).sh("curl -sS http://two.test").report();
    assert_eq!(refused.denial("network", "two.test:80")["fix"], "--allow two.test");
    net.seen().no("request");

    // Not even a call that asks for the variable gets its value.
    let script = "echo $TOKEN; curl -sSf -H \"Authorization: $TOKEN\" https://one.test";
    let printed = sandbox.exec(&["-e", "TOKEN"]).env("TOKEN", CANARY).sh(script).works();
    assert!(!printed.starts_with(CANARY), "{printed}");
    assert_eq!(net.seen().only("request")["headers"]["authorization"], CANARY);
}
