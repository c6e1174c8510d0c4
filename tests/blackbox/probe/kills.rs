//! Kills a launcher at instants spread over its start-up, and counts the processes that outlive it.
//!
//! The probe is a subreaper, so every survivor becomes its child, however the survivor is named.

use std::io::Read;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, set_child_subreaper, wait};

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

    let deadline = Instant::now() + GRACE;
    while has_children() && Instant::now() < deadline {
        thread::sleep(Duration::from_millis(10));
    }
    let survivors = children()?;
    println!("{} survivors", survivors.len());
    for pid in survivors {
        kill_process(pid, Signal::KILL)?;
    }
    Ok(())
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
