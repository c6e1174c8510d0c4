//! Many runs at once, and kills at random moments. `cargo xtask stress` runs these at full size.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::{fs, thread};

use agentbox::{Command, Outcome, Policy};

use crate::harness::{Leftovers, Test, World, is_stress_run, status_field, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(every_outcome_is_right_under_load).alone(),
        test!(kills_of_exec_leave_nothing),
        test!(kills_of_a_named_sandbox_leave_nothing),
    ]
}

const CONCURRENCY: usize = 64;
const ROUNDS: usize = 4;

fn every_outcome_is_right_under_load(world: &World) {
    let leftovers = Leftovers::from_now();
    let runs = if is_stress_run() { "10000" } else { "256" };
    let run = world.unconfined().env("AGENTBOX_BIN", &world.agentbox).patiently();
    tell(&run.command(&[&world.probe, "embed-stress", runs]).succeeds());
    leftovers.assert_swept(world);
}

fn tell(figures: &str) {
    if is_stress_run() {
        print!("{figures}");
    }
}

/// The program that embeds the library. A failure is a panic.
pub fn embed(runs: usize) {
    let mut uses = Vec::new();
    for round in 0..ROUNDS {
        let next = AtomicUsize::new(runs * round / ROUNDS);
        let take = || Some(next.fetch_add(1, Ordering::Relaxed));
        let work = || {
            let numbers = std::iter::from_fn(take);
            numbers.take_while(|&number| number < runs * (round + 1) / ROUNDS).for_each(run_one)
        };
        thread::scope(|scope| (0..CONCURRENCY).for_each(|_| drop(scope.spawn(work))));
        let status = fs::read_to_string("/proc/self/status").unwrap();
        let kibibytes = status_field(&status, "RssAnon").trim_end_matches(" kB").parse().unwrap();
        uses.push((fs::read_dir("/proc/self/fd").unwrap().count(), kibibytes));
    }
    println!("{runs} runs; descriptors and KiB of memory after each quarter: {uses:?}");
    let (descriptors, memory): (_, u64) = uses[0];
    assert!(uses.iter().all(|it| it.0 == descriptors && it.1 <= memory + 2048), "{uses:?}");
}

fn run_one(number: usize) {
    let policy = |limits: &str| Policy::from_toml(&format!("[limits]\n{limits}")).unwrap();
    let patient = policy("timeout = '10m'");
    let shell = |script: &str, policy: &Policy| {
        Command::new("sh").args(["-c", script]).policy(policy).output().unwrap()
    };
    let program = |name: &str| Command::new(name).policy(&patient).output().unwrap();
    let (report, outcome, status) = match number % 16 {
        0 => (shell("kill -USR1 $$", &patient), Outcome::Signaled, 128 + libc::SIGUSR1),
        1 => (program("absent"), Outcome::NotFound, 127),
        2 => (program("/dev/null"), Outcome::NotExecutable, 126),
        3 => {
            let brief = policy("timeout = '200ms'\nstop_timeout = '50ms'");
            (shell("trap '' TERM; setsid sleep 600 & sleep 600", &brief), Outcome::TimedOut, 124)
        }
        4 => {
            let small = policy("timeout = '10m'\nmemory = '8m'");
            let hog = "dd if=/dev/zero bs=16M count=1 | sleep 600";
            (shell(hog, &small), Outcome::OutOfMemory, 137)
        }
        5 => {
            let mut child = Command::new("sleep").arg("600").policy(&patient).spawn().unwrap();
            child.cancel();
            (child.wait().unwrap(), Outcome::Cancelled, 143)
        }
        6 => {
            let failed = Command::new("true").policy(&patient.clone().read("/absent")).output();
            (failed.unwrap_err().into(), Outcome::SetupFailed, 125)
        }
        _ => {
            // Among them are the statuses that the other outcomes have.
            let status = i32::try_from(number % 256).unwrap();
            let report = shell(&format!("sleep 600 & echo {number}; exit {status}"), &patient);
            assert_eq!(report.stdout, format!("{number}\n"), "{report:?}");
            (report, Outcome::Exited, status)
        }
    };
    assert_eq!((report.outcome, report.exit_code), (outcome, status), "{report:?}");
}

/// Runs `script` again and again, and each time kills one of agentbox's processes at a random
/// moment, and then runs `tidy`. Requires that no process survives. `$0` is `program` in both.
#[track_caller]
pub fn kill_at_random(world: &World, program: &str, script: &str, tidy: &str) {
    let kills = if is_stress_run() { "1000" } else { "25" };
    let run = world.unconfined().patiently().command(&[&world.probe, "probe", "kill-at-random"]);
    let printed = run.command(&[kills, program, script, tidy]).succeeds();
    assert_eq!(printed, format!("{kills} kills, 0 survivors\n"));
    tell(&printed);
}

const DAEMON: &str = "setsid env --ignore-signal=TERM sleep 600 &";

fn kills_of_exec_leave_nothing(world: &World) {
    let leftovers = Leftovers::from_now();
    let kinds = ["", "--tier process", "--workspace cow --allow one.test"];
    let script = kinds.map(|options| format!("\"$0\" exec {options} -c '{DAEMON}'")).join("\n");
    kill_at_random(world, &world.agentbox, &script, "true");
    leftovers.assert_swept(world);
}

fn kills_of_a_named_sandbox_leave_nothing(world: &World) {
    let leftovers = Leftovers::from_now();
    let script = format!(
        r#""$0" start box --stop-timeout 1ms && "$0" exec --in box -c '{DAEMON}'; "$0" stop box"#
    );
    kill_at_random(world, &world.agentbox, &script, r#""$0" stop box"#);
    assert_eq!(world.subcommand("ps").options(&["--json"]).succeeds(), "[]\n");
    leftovers.assert_swept(world);
}
