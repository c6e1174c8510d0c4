//! Tells cheaply that nothing in a sandbox has run, and so that nothing in it has grown.

use std::{
    fs,
    time::{Duration, Instant},
};

use agentbox_core::sys::process::cpu_time;
use rustix::time::{ClockId, clock_gettime};

/// Others can fill a sleeping sandbox's sockets, and the kernel can round its memory up to huge
/// pages. So it is measured at this interval anyway.
const LONGEST: Duration = Duration::from_secs(10);

/// A sandbox's processes, by their PIDs on the host, and the CPU time that they had used.
pub(super) struct Idle {
    pids: Vec<u32>,
    cpu_time: Duration,
    until: Instant,
}

impl Idle {
    /// Takes note of `first` and its descendants. `None` if they cannot all be found.
    pub(super) fn begin(first: u32) -> Option<Self> {
        let (mut pids, mut total) = (vec![first], Duration::ZERO);
        let mut visited = 0;
        while let Some(&pid) = pids.get(visited) {
            visited += 1;
            // The clock is read first, so that it shows a fork which the list has missed.
            total += cpu_time(pid).ok()?;
            for thread in fs::read_dir(format!("/proc/{pid}/task")).ok()? {
                let children = fs::read_to_string(thread.ok()?.path().join("children")).ok()?;
                pids.extend(children.split_whitespace().filter_map(|pid| pid.parse::<u32>().ok()));
            }
        }
        Some(Self { pids, cpu_time: total, until: Instant::now() + LONGEST })
    }

    /// How many descendants were found. One that changed its parent meanwhile may be missing.
    pub(super) fn descendants(&self) -> usize {
        self.pids.len() - 1
    }

    /// The kernel brings the clock of a running process up to date at each tick, so this can be
    /// that much behind.
    pub(super) fn lasts(&self) -> bool {
        let total: Option<Duration> = self.pids.iter().map(|&pid| cpu_time(pid).ok()).sum();
        total == Some(self.cpu_time)
    }

    /// Whether it is time for a measurement all the same. Says so once in each interval.
    pub(super) fn take_due(&mut self) -> bool {
        let is_due = self.until <= Instant::now();
        if is_due {
            self.until = Instant::now() + LONGEST;
        }
        is_due
    }
}

/// The last moment within `interval` at which the machine's clock is a multiple of `step`. The
/// supervisors of idle sandboxes then wake together, which costs far less than waking one by one.
pub(super) fn shared_wake_up(interval: Duration, step: Duration) -> Instant {
    let clock = Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default();
    let past_step = (clock + interval).as_nanos() % step.as_nanos();
    Instant::now() + interval.saturating_sub(Duration::from_nanos_u128(past_step))
}
