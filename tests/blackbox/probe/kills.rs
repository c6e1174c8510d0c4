//! Kills agentbox, during its start-up or at random, and counts the processes that outlive it.
//!
//! The probe is a subreaper, so every survivor becomes its child, however the survivor is named.

use std::io::Read;
use std::iter::successors;
use std::os::fd::OwnedFd;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use proptest::prelude::RngExt;
use proptest::test_runner::{RngAlgorithm, TestRng};
use rustix::process::{
    Pid, PidfdFlags, Signal, WaitOptions, getpid, kill_process, pidfd_open, pidfd_send_signal,
    set_child_subreaper, wait,
};

use crate::harness::status_field;

/// How long orphans get to notice and exit. The command under test must sleep for longer.
const GRACE: Duration = Duration::from_secs(20);

/// Kills `launcher` `times` times. Its command must print something once it has started.
pub fn during_start(times: u32, launcher: &mut Command) -> Result<()> {
    set_child_subreaper(Some(getpid()))?;
    launcher.stdout(Stdio::piped());

    let mut samples =
        [start_up_time(launcher)?, start_up_time(launcher)?, start_up_time(launcher)?];
    samples.sort();
    let span = samples[1].mul_f32(1.2);
    for step in 0..times {
        let mut child = launcher.spawn()?;
        thread::sleep(span * step / times);
        child.kill()?;
        child.wait()?;
    }

    println!("{} survivors", end_survivors()?);
    Ok(())
}

/// Runs `script` until `times` of agentbox's own processes have been killed, one in each run, and
/// `tidy` after each. Both get `program` as `$0`.
pub fn at_random(times: u32, program: &str, script: &str, tidy: &str) -> Result<()> {
    set_child_subreaper(Some(getpid()))?;
    let shell = |text| {
        let mut shell = Command::new("sh");
        shell.args(["-c", text, program]).stdout(Stdio::null()).stderr(Stdio::null()).spawn()
    };
    let mut random = TestRng::deterministic_rng(RngAlgorithm::ChaCha);
    let (mut kills, mut survivors, mut span) = (0, 0, Duration::ZERO);
    while kills < times && survivors == 0 {
        let (start, run) = (Instant::now(), shell(script)?);
        thread::sleep(span.mul_f64(random.random()));
        let targets = if span.is_zero() { Vec::new() } else { supervisors_since(run.id()) };
        let target = targets.get(random.random_range(..targets.len().max(1)));
        let is_hit = target.is_some_and(|it| pidfd_send_signal(it, Signal::KILL).is_ok());
        let has_succeeded = reap_until(&run)?;
        if is_hit {
            kills += 1;
        } else {
            ensure!(has_succeeded, "after {kills} kills, the script failed with none");
            // A whole run is as long as the load makes it.
            span = start.elapsed();
        }
        reap_until(&shell(tidy)?)?;
        survivors += end_survivors()?;
    }
    println!("{kills} kills, {survivors} survivors");
    Ok(())
}

/// Reaps orphans too, as `init` would: a PID namespace cannot end while a zombie of its own is left.
/// Returns whether `child` has succeeded.
fn reap_until(child: &Child) -> Result<bool> {
    loop {
        let (pid, status) = wait(WaitOptions::empty())?.context("nothing has ended")?;
        if pid == Pid::from_child(child) {
            return Ok(status.exit_status() == Some(0));
        }
    }
}

/// Those of our descendants from this id on that are agentbox's, and outside a sandbox.
fn supervisors_since(first: u32) -> Vec<OwnedFd> {
    let load = fs::read_to_string("/proc/loadavg").unwrap();
    let last: u32 = load.split_whitespace().last().unwrap().parse().unwrap();
    let read = |pid: &str, file| fs::read_to_string(format!("/proc/{pid}/{file}")).ok();
    let parent = |pid: &String| Some(status_field(&read(pid, "status")?, "PPid").to_owned());
    let open = |pid: u32| {
        let pidfd = pidfd_open(Pid::from_raw(pid.cast_signed())?, PidfdFlags::empty()).ok()?;
        let (pid, me) = (pid.to_string(), getpid().to_string());
        let name = read(&pid, "cmdline")?.split('\0').next()?.to_owned();
        let is_ours = successors(Some(pid), parent).any(|ancestor| ancestor == me);
        (is_ours && name.contains("agentbox") && name != "agentbox-init").then_some(pidfd)
    };
    (first..=last).filter_map(open).collect()
}

/// Gives orphans their time to exit, kills those that have not, and returns their number.
fn end_survivors() -> Result<usize> {
    let deadline = Instant::now() + GRACE;
    while Instant::now() < deadline {
        if !has_children() {
            return Ok(0);
        }
        thread::sleep(Duration::from_millis(2));
    }
    let survivors = children()?;
    survivors.iter().try_for_each(|&pid| kill_process(pid, Signal::KILL))?;
    Ok(survivors.len())
}

fn start_up_time(launcher: &mut Command) -> Result<Duration> {
    let mut child = launcher.spawn()?;
    let start = Instant::now();
    let started = child.stdout.as_mut().unwrap().read_exact(&mut [0]);
    let elapsed = start.elapsed();
    child.kill()?;
    child.wait()?;
    started.map(|()| elapsed).context("the command did not start")
}

/// Reaps the children that have exited, and says whether any is left.
fn has_children() -> bool {
    loop {
        match wait(WaitOptions::NOHANG) {
            Ok(Some(_)) => {}
            Ok(None) => return true,
            Err(_) => return false,
        }
    }
}

fn children() -> Result<Vec<Pid>> {
    let me = getpid().to_string();
    let child = |entry: fs::DirEntry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        let status = fs::read_to_string(entry.path().join("status")).ok()?;
        (status_field(&status, "PPid") == me).then_some(pid)
    };
    Ok(fs::read_dir("/proc")?.flatten().filter_map(child).collect())
}
