//! The density suite: sandboxes a second on all cores, and what idle ones cost.

use std::io::{BufRead as _, BufReader};
use std::path::Path;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context as _, Result, ensure};

use super::account::{Account, Role};
use super::startup::{AGENTBOX, BUBBLEWRAP};
use super::timing::{PACES, Quartiles, interleave_apart, order, print_target};
use super::verdict;
use crate::process::{Run as _, is_root};

const SLICE: Duration = Duration::from_secs(1);
const SLICES: usize = 5;
const TIMES_BUBBLEWRAP: f64 = 1.1;

const IDLE: usize = 500;
const MOST_MEBIBYTES: f64 = 3.0;
const MOST_SLOWDOWN: f64 = 1.2;

/// A name, the sandboxes, their options, the sleepers in each, and the most of a core in per cent.
const SLEEPERS: [(&str, usize, &str, usize, f64); 2] = [
    ("100 sleeping sandboxes", 100, "", 0, 1.0),
    ("1,000 sleeping processes in one", 1, "--pids-limit 1100", 1000, 2.0),
];

pub fn run(agentbox: &Path, rounds: usize) -> Result<()> {
    for role in [Role::Ordinary, Role::Root] {
        let Some(account) = Account::create(role, agentbox)? else { continue };
        println!("\nDensity as {}", role.name());
        compare_rates(&account)?;
        measure_idle(&account, rounds)?;
        measure_sleepers(&account)?;
    }
    Ok(())
}

fn compare_rates(account: &Account) -> Result<()> {
    let lines = [AGENTBOX.1, BUBBLEWRAP.1];
    let mut rates: [Vec<f64>; 2] = Default::default();
    for index in (0..SLICES).flat_map(|round| order(round, lines.len())) {
        rates[index].push(rate(account, lines[index])?);
    }
    let [ours, theirs] = rates.map(|rates| Quartiles::of(rates).median);
    println!("  sandboxes a second: agentbox {ours:.0}, bubblewrap {theirs:.0}");
    let (ratio, least) = (ours / theirs, TIMES_BUBBLEWRAP);
    println!(
        "  target: at least {least:.2} x bubblewrap: {} ({ratio:.2})",
        verdict(ratio >= least)
    );
    Ok(())
}

/// With two callers for each core, so that none idles while a sandbox waits for the kernel.
fn rate(account: &Account, line: &str) -> Result<f64> {
    let start = Instant::now();
    let call = || -> Result<u32> {
        let (mut command, mut runs) = (account.command(line), 0);
        while start.elapsed() < SLICE {
            command.read_bytes()?;
            runs += 1;
        }
        Ok(runs)
    };
    let callers = 2 * thread::available_parallelism()?.get();
    let runs = thread::scope(|scope| {
        let callers: Vec<_> = (0..callers).map(|_| scope.spawn(call)).collect();
        callers.into_iter().map(|it| it.join().expect("it does not panic")).sum::<Result<u32>>()
    })?;
    Ok(f64::from(runs) / start.elapsed().as_secs_f64())
}

/// A sandbox whose command waits for input. Dropping it ends that.
struct Idle(Child);

impl Idle {
    fn start(account: &Account, options: &str, sleepers: usize) -> Result<Self> {
        let mut command = account.command(&format!("agentbox exec --timeout 10m {options} -c"));
        let script = format!("{} echo; exec cat", "sleep 600 & ".repeat(sleepers));
        command.arg(script).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut idle = Self(command.stderr(Stdio::null()).spawn()?);
        let output = idle.0.stdout.take().context("no stdout")?;
        ensure!(
            BufReader::new(output).read_line(&mut String::new())? > 0,
            "a sandbox did not start"
        );
        Ok(idle)
    }
}

impl Drop for Idle {
    fn drop(&mut self) {
        let _ = self.0.wait();
    }
}

fn measure_idle(account: &Account, rounds: usize) -> Result<()> {
    let start = || Idle::start(account, "", 0);
    let next_start = || -> Result<Vec<f64>> {
        let time = |pause| interleave_apart(&mut [account.command(AGENTBOX.1)], rounds, pause);
        PACES.iter().map(|&(_, pause)| Ok(time(pause)?[0].median)).collect()
    };
    let before = next_start()?;
    let mut idle = vec![start()?];
    let alone = mebibytes_each(&idle)?;
    idle.extend((1..IDLE).map(|_| start()).collect::<Result<Vec<_>>>()?);
    thread::sleep(SLICE);
    let (beside, among_many) = (next_start()?, mebibytes_each(&idle)?);
    drop(idle);
    // The kernel frees their namespaces in the background.
    thread::sleep(2 * SLICE);
    let after = next_start()?;

    match alone.zip(among_many) {
        Some((alone, among_many)) => {
            println!(
                "  supervisor and reaper, in MiB: {alone:.2} alone, {among_many:.2} among {IDLE}"
            );
            println!(
                "  target: each under {MOST_MEBIBYTES} MiB: {} among {IDLE}, {} alone",
                verdict(among_many < MOST_MEBIBYTES),
                verdict(alone < MOST_MEBIBYTES)
            );
        }
        None => println!("  memory: not measured; run the benchmark as root"),
    }
    for (at, (pace, _)) in PACES.iter().enumerate() {
        let (before, beside, after) = (before[at], beside[at], after[at]);
        println!(
            "  a start {pace}, in ms: {before:.2} before, {beside:.2} beside {IDLE} idle, {after:.2} after"
        );
        print_target("beside them", MOST_SLOWDOWN, "alone", beside / before.midpoint(after));
    }
    Ok(())
}

fn measure_sleepers(account: &Account) -> Result<()> {
    for (name, sandboxes, options, sleepers, at_most) in SLEEPERS {
        let start = |_| Idle::start(account, options, sleepers);
        let idle = (0..sandboxes).map(start).collect::<Result<Vec<_>>>()?;
        thread::sleep(2 * SLICE);
        let (before, began) = (time_on_cpu(&idle)?, Instant::now());
        // Long enough to take in the full measurement that even an idle sandbox gets now and then.
        thread::sleep(20 * SLICE);
        let share = 100.0 * (time_on_cpu(&idle)? - before).div_duration_f64(began.elapsed());
        let verdict = verdict(share <= at_most);
        println!("  target: {name}: at most {at_most}% of a core: {verdict} ({share:.2}%)");
    }
    Ok(())
}

/// That of the supervisors. Nothing else of these sandboxes wakes.
fn time_on_cpu(idle: &[Idle]) -> Result<Duration> {
    let of_one = |idle: &Idle| {
        let counters = fs::read_to_string(format!("/proc/{}/schedstat", idle.0.id()))?;
        Ok(Duration::from_nanos(counters.split(' ').next().unwrap_or_default().parse()?))
    };
    idle.iter().map(of_one).sum()
}

/// The mean proportional memory of the supervisors and their children. Only root can read a reaper's.
fn mebibytes_each(idle: &[Idle]) -> Result<Option<f64>> {
    if !is_root() {
        return Ok(None);
    }
    let number = |path: &Path, key: &str| -> Option<u32> {
        let text = fs::read_to_string(path).ok()?;
        text.lines()
            .find_map(|line| line.strip_prefix(key))?
            .split_whitespace()
            .next()?
            .parse()
            .ok()
    };
    let is_ours = |dir: &Path| {
        let ids = ["Pid:", "PPid:"].map(|key| number(&dir.join("status"), key));
        idle.iter().any(|idle| ids.contains(&Some(idle.0.id())))
    };
    let ours =
        fs::read_dir("/proc")?.flatten().map(|entry| entry.path()).filter(|dir| is_ours(dir));
    let kibibytes: u32 = ours.filter_map(|dir| number(&dir.join("smaps_rollup"), "Pss:")).sum();
    Ok(Some(f64::from(kibibytes) / 1024.0 / idle.len() as f64))
}
