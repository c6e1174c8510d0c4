//! Faults at each system call of the set-up, on the binary that ships.
//!
//! `cargo xtask stress` strikes at every call. Otherwise a failure strikes each call that confines
//! and a sample of the others, and a kill a sample of all.

mod confinement;
pub mod supervisor;
mod sys;
mod tracer;

use serde_json::Value;

use self::tracer::{Fault, Step, Traced, trace};
use crate::harness::Caller::{Root, User};
use crate::harness::{Leftovers, Run, Test, World, is_stress_run, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(each_step_fails_closed).needs(&["git"]),
        test!(each_step_of_the_process_tier_fails_closed),
        test!(each_step_of_a_change_set_and_a_gateway_fails_closed).locally(&[User]),
        test!(a_kill_at_each_step_leaves_nothing).locally(&[Root, User]),
        test!(a_kill_at_each_step_of_a_prefork_leaves_nothing).locally(&[Root]),
        test!(a_kill_at_each_step_of_the_process_tier_leaves_nothing).locally(&[User]),
    ]
}

/// If one of these fails, the command starts only with a weaker layer that the result names.
#[rustfmt::skip]
const CONFINING: &[libc::c_long] = &[
    libc::SYS_unshare, libc::SYS_setns, libc::SYS_mount, libc::SYS_umount2, libc::SYS_pivot_root,
    libc::SYS_move_mount, libc::SYS_mount_setattr,
    libc::SYS_setresuid, libc::SYS_setresgid, libc::SYS_setgroups, libc::SYS_capset, libc::SYS_setsid,
    libc::SYS_landlock_create_ruleset, libc::SYS_landlock_add_rule, libc::SYS_landlock_restrict_self,
    libc::SYS_seccomp, libc::SYS_close_range, libc::SYS_sched_setaffinity, libc::SYS_keyctl, libc::SYS_prctl,
];

fn sample(steps: &[Step], always: &[libc::c_long]) -> Vec<Step> {
    assert!(steps.len() > 100, "only {} steps were seen", steps.len());
    let stride = if is_stress_run() { 1 } else { 8 };
    let is_chosen = |(at, step): &(usize, &Step)| at % stride == 0 || always.contains(&step.call);
    steps.iter().enumerate().filter(is_chosen).map(|(_, step)| step.clone()).collect()
}

/// Strikes at each step of `run`, and requires that `judge` finds no problem with any.
fn strike_each<'a>(
    run: impl Fn() -> Run<'a>,
    (command, fault): (&str, Fault),
    steps: &[Step],
    judge: impl Fn(&Step, &Traced) -> Option<String>,
) {
    let (mut struck, mut problems) = (0, Vec::new());
    for step in steps {
        let traced = trace(run(), command, Some((step, fault)));
        struck += usize::from(traced.is_struck);
        let problem = match traced.has_survivor {
            true => Some("a process survived".to_owned()),
            false => judge(step, &traced).filter(|_| traced.is_struck),
        };
        problems.extend(problem.map(|it| format!("{step}: {it}; {:.300}", traced.stderr)));
    }
    assert!(problems.is_empty(), "{} problems:\n{}", problems.len(), problems.join("\n"));
    assert!(struck * 10 >= steps.len() * 9, "only {struck} of {} steps came again", steps.len());
    if is_stress_run() {
        println!("{struck} steps struck");
    }
}

/// Fails each step of a run of `true`. `claims` is what its output says of the layers, if the output
/// is as it should be for a command that did, or did not, start.
pub fn fail_each_step<'a>(
    world: &World,
    run: impl Fn() -> Run<'a>,
    claims: impl Fn(&Traced) -> Result<Value, String>,
) {
    // The first run makes directories that the others find.
    trace(run(), "true", None);
    // A run that is held up takes more samples, and those steps would not come again.
    let usual = (0..3).map(|_| trace(run(), "true", None)).min_by_key(|it| it.steps.len()).unwrap();
    assert_eq!(usual.status, Some(0), "{}{}", usual.stdout, usual.stderr);
    let (usual_claims, confinement) =
        (claims(&usual).unwrap(), usual.confinement.as_ref().unwrap());
    strike_each(run, ("true", Fault::Failure), &sample(&usual.steps, CONFINING), |step, traced| {
        let claims = match claims(traced) {
            Ok(claims) => claims,
            Err(problem) => return Some(problem),
        };
        let departures = traced.confinement.as_ref()?.departures_from(confinement, &world.home);
        let is_weaker = !departures.is_empty() || CONFINING.contains(&step.call);
        // A failure of the supervisor's can come too late to stop the start.
        (is_weaker && claims == usual_claims || !departures.is_empty() && claims.is_null())
            .then(|| format!("the command started all the same, {departures:?}"))
    });
}

fn claims_of_exec(traced: &Traced) -> Result<Value, String> {
    let Ok(report) = serde_json::from_str::<Value>(&traced.stdout) else {
        let is_told = traced.status == Some(125) && traced.stderr.starts_with("agentbox: ");
        return if is_told { Ok(Value::Null) } else { Err(format!("status {:?}", traced.status)) };
    };
    match (report["outcome"].as_str().unwrap(), traced.confinement.is_some()) {
        ("exited", true) => Ok([report["enforced"].clone(), report["warnings"].clone()].into()),
        ("setup_failed" | "not_executable", false) | ("runtime_failed", _) => Ok(Value::Null),
        (outcome, has_started) => {
            Err(format!("{outcome}, started: {has_started}, {}", report["error"]))
        }
    }
}

fn fail_each_step_of_exec(world: &World, options: &[&str]) {
    let leftovers = Leftovers::from_now();
    let run = || world.exec(&["--json"]).options(options).command(&["/usr/bin/true"]);
    fail_each_step(world, run, claims_of_exec);
    leftovers.assert_swept(world);
}

fn each_step_fails_closed(world: &World) {
    world.unconfined().sh("git init -q --template=; mkdir .git/hooks").succeeds();
    world.write(".env", "");
    world.write(&world.in_home(".config/gh/hosts.yml"), "");
    let config = world.in_home(".config");
    fail_each_step_of_exec(world, &["--workspace", "rw", "--hide", ".env", "--ro", &config]);
    assert!(world.exists(".git/hooks"), "a failure has had the hooks set aside");
}

fn each_step_of_the_process_tier_fails_closed(world: &World) {
    fail_each_step_of_exec(world, &["--tier", "process"]);
}

fn each_step_of_a_change_set_and_a_gateway_fails_closed(world: &World) {
    fail_each_step_of_exec(world, &["--workspace", "cow", "--allow", "one.test"]);
}

fn kill_at_each_step(world: &World, options: &[&str]) {
    let leftovers = Leftovers::from_now();
    let run = |command| world.exec(&["--timeout", "10m"]).options(options).command(command);
    trace(run(&["/usr/bin/sleep", "0"]), "sleep", None);
    let steps = sample(&trace(run(&["/usr/bin/sleep", "0"]), "sleep", None).steps, &[]);
    strike_each(|| run(&["/usr/bin/sleep", "600"]), ("sleep", Fault::Kill), &steps, |_, _| None);
    leftovers.assert_swept(world);
}

fn a_kill_at_each_step_leaves_nothing(world: &World) {
    kill_at_each_step(world, &["--workspace", "cow", "--allow", "one.test"]);
}

fn a_kill_at_each_step_of_a_prefork_leaves_nothing(world: &World) {
    kill_at_each_step(world, &[]);
}

fn a_kill_at_each_step_of_the_process_tier_leaves_nothing(world: &World) {
    kill_at_each_step(world, &["--tier", "process"]);
}
