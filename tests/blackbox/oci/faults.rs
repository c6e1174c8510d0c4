//! Failures at each step of a container's start, and kills at random moments of its life.

use super::container::Container;
use crate::harness::{Test, World, test};
use crate::stress::kill_at_random;

pub fn tests() -> Vec<Test> {
    vec![
        #[cfg(target_arch = "x86_64")]
        test!(each_step_fails_closed).locally(super::ROOT),
        test!(kills_under_stress_leave_nothing),
    ]
}

#[cfg(target_arch = "x86_64")]
fn each_step_fails_closed(world: &World) {
    let mut container = Container::new(world);
    container.set("process.args", ["/bin/true"]).set("process.noNewPrivileges", true);
    container.set("linux.resources.pids.limit", 10).set("linux.maskedPaths", ["/proc/interrupts"]);
    let run = || {
        container.verb(&["delete", "--force"]).succeeds();
        container.run()
    };
    crate::faults::fail_each_step(world, run, |traced| match traced.status {
        Some(0) if traced.confinement.is_some() => Ok(traced.stderr.clone().into()),
        Some(1..100) if !traced.stderr.is_empty() => Ok(serde_json::Value::Null),
        status => Err(format!("status {status:?}")),
    });
    container.verb(&["delete", "--force"]).succeeds();
    container.assert_gone();
}

fn kills_under_stress_leave_nothing(world: &World) {
    let container = Container::new(world);
    container.save();
    let Container { root, bundle, id, .. } = &container;
    let verb = |verb: &str| format!("\"$0\" --root {root} {verb} {id}");
    let delete = verb("delete --force");
    let life = [verb(&format!("create --bundle {bundle}")), verb("start"), verb("exec") + " true"];
    kill_at_random(world, &world.oci, &format!("{}; {delete}", life.join(" && ")), &delete);
    container.assert_gone();
}
