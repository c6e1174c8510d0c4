//! Measures the memory that a sandbox really holds, from its own `/proc`.
//!
//! Resident sizes count a page once for each process that maps it, and miss shared memory that
//! none maps. They are cheap though, so exact sizes are read only when the sandbox may be over.
//!
//! Shared pages that no process has mapped are estimated, from what the command has touched and the
//! host has gained. Pipe buffers, connections that have not been accepted, and a file that only a
//! message in a socket keeps open are missed.

use std::{
    collections::{HashMap, HashSet},
    fs::File,
    io,
    os::fd::OwnedFd,
};

use agentbox_core::{
    init::processes::{Stat, numbered_entries},
    sys::fs::{field, read_beneath, read_from_start},
};

use super::descriptors::Descriptors;

/// What the kernel's default settings let the buffers of one socket grow to, and what is usual.
const MOST_PER_SOCKET: u64 = 10 << 20;
const USUAL_PER_SOCKET: u64 = 256 << 10;

pub(super) fn kibibytes(content: &str, keys: &[&str]) -> u64 {
    keys.iter().filter_map(|key| field(content, key)).sum::<u64>() * 1024
}

/// The bytes that a process and its reaped children have passed to `write` and its like.
pub(super) fn written(proc: &OwnedFd, pid: u32) -> u64 {
    read_beneath(proc, format!("{pid}/io")).ok().and_then(|it| field(&it, "wchar:")).unwrap_or(0)
}

/// The bytes that a process and its reaped children have ever faulted in.
pub(super) fn faulted(proc: &OwnedFd, pid: u32) -> u64 {
    let Some(stat) = Stat::read(proc, pid) else { return 0 };
    let minor_faults: u64 = [7, 8].into_iter().filter_map(|at| stat.field::<u64>(at)).sum();
    minor_faults * rustix::param::page_size() as u64
}

struct Process {
    pid: u32,
    /// Its directory in `/proc`, or that of a live thread if the first has exited.
    dir: String,
    /// An upper bound on its private memory.
    resident: u64,
}

pub(super) struct Reading {
    /// Exact if it may be over the limit, and otherwise an estimate below it.
    pub used: u64,
    /// As `used`, with what is not yet worth measuring but may be the sandbox's.
    pub suspected: u64,
}

/// What lasts from one sample to the next.
pub(super) struct Meter {
    descriptors: Descriptors,
    /// The host's shared memory that is known not to be the sandbox's.
    others_shared: u64,
    /// The most that each memfd and shared mapping has been seen able to hold, by inode.
    extents: HashMap<u64, u64>,
    /// What those held at the last exact reading, and how much the processes had touched by then.
    last: (u64, u64),
}

/// The shared memory of the whole host, in RAM or in swap.
fn all_shared() -> u64 {
    let host = rustix::system::sysinfo();
    (host.sharedram + host.totalswap - host.freeswap) * u64::from(host.mem_unit)
}

impl Meter {
    pub(super) fn new(descriptors: Descriptors) -> Self {
        Self { descriptors, others_shared: all_shared(), extents: HashMap::new(), last: (0, 0) }
    }

    pub(super) fn measure(&mut self, sample: &Sample, limit: u64) -> io::Result<Reading> {
        let all_shared = all_shared();
        self.others_shared = self.others_shared.min(all_shared);
        let processes: Vec<_> = sample.pids.iter().filter_map(|&pid| sample.process(pid)).collect();
        let resident: u64 = processes.iter().map(|process| process.resident).sum();
        let sockets = sample.sockets();
        if resident + sample.in_scratch + all_shared + sockets * MOST_PER_SOCKET <= limit {
            let shared = sample.in_scratch.max(all_shared - self.others_shared);
            let suspected = resident + shared + sockets * USUAL_PER_SOCKET;
            return Ok(Reading { used: resident + sample.in_scratch, suspected });
        }
        let held =
            self.descriptors.measure(sample.proc, processes.iter().map(|it| (it.pid, &*it.dir)));
        let mut extents = HashMap::new();
        let mapped: u64 =
            processes.iter().map(|it| sample.only_mapped(it, &held.memfds, &mut extents)).sum();
        let seen = sample.in_scratch
            + in_segments(sample.segments)?
            + held.memfds.values().sum::<u64>()
            + mapped;

        // Nothing shows the pages of a mapping that no process has in its page tables. They are no
        // more than the mapping can hold, and no more than the host's shared memory has grown by.
        // Since others make that grow too, they are also no more than the sandbox has touched.
        for (inode, extent) in &mut extents {
            *extent = self.extents.get(inode).map_or(*extent, |known| *known.max(extent));
        }
        let room = extents.values().sum::<u64>().saturating_sub(mapped);
        let touched: u64 = sample
            .pids
            .iter()
            .map(|&pid| faulted(sample.proc, pid) + written(sample.proc, pid))
            .sum();
        let visible = mapped + held.memfds.values().sum::<u64>();
        let possible = (self.last.0 + touched.saturating_sub(self.last.1)).saturating_sub(visible);
        let unmapped = room.min(possible).min(all_shared.saturating_sub(self.others_shared + seen));
        self.last = (visible + unmapped, touched);
        self.others_shared = all_shared.saturating_sub(seen + unmapped);
        self.extents = extents.into_iter().chain(held.memfds.clone()).collect();

        let mut used = seen + unmapped + held.in_sockets();
        used += if resident + used <= limit {
            resident
        } else {
            let alive: HashSet<_> = sample.pids.iter().collect();
            processes.iter().map(|process| sample.private(process, &alive)).sum()
        };
        Ok(Reading { used, suspected: used })
    }
}

pub(super) struct Sample<'a> {
    pub proc: &'a OwnedFd,
    pub segments: Option<&'a File>,
    pub pids: &'a [u32],
    pub in_scratch: u64,
}

// Any process can exit while it is being read, so a failed read counts as nothing.
impl Sample<'_> {
    /// How many the command's network namespace has.
    fn sockets(&self) -> u64 {
        let counts = self.pids.iter().find_map(|pid| self.read(&pid.to_string(), "net/sockstat"));
        let used = |counts: &str| counts.lines().next()?.rsplit(' ').next()?.parse().ok();
        counts.as_deref().and_then(used).unwrap_or(0)
    }

    fn read(&self, dir: &str, file: &str) -> Option<String> {
        read_beneath(self.proc, format!("{dir}/{file}")).ok()
    }

    fn process(&self, pid: u32) -> Option<Process> {
        let at = |dir: String| {
            let status =
                self.read(&dir, "status").filter(|status| status.contains("\nRssAnon:"))?;
            Some(Process {
                pid,
                dir,
                resident: kibibytes(&status, &["RssAnon:", "VmSwap:", "VmPTE:"]),
            })
        };
        at(pid.to_string()).or_else(|| {
            let threads = numbered_entries(self.proc, &format!("{pid}/task")).ok()?;
            threads.iter().find_map(|thread| at(format!("{pid}/task/{thread}")))
        })
    }

    /// The process's fair share of anonymous memory, which forks hold in common.
    fn private(&self, process: &Process, alive: &HashSet<&u32>) -> u64 {
        let Some(rollup) = self.read(&process.dir, "smaps_rollup") else {
            return self.process(process.pid).map_or(0, |still_there| still_there.resident);
        };
        let mostly_unshared =
            kibibytes(&rollup, &["Private_Dirty:"]) * 2 > kibibytes(&rollup, &["Anonymous:"]);
        if mostly_unshared && self.borrows_parents_memory(process.pid, alive) == Some(true) {
            return 0;
        }
        kibibytes(&rollup, &["Pss_Anon:", "SwapPss:"])
    }

    /// Between `vfork` and `execve` a child shows all of its parent's memory as its own, although
    /// it has touched next to none.
    fn borrows_parents_memory(&self, pid: u32, alive: &HashSet<&u32>) -> Option<bool> {
        const FEW_FAULTS: u64 = 64;
        let stat = |pid: u32| {
            let stat = Stat::parse(&self.read(&pid.to_string(), "stat")?);
            Some((stat.field::<u32>(1)?, stat.field::<u64>(7)?, stat.field::<u64>(20)?))
        };
        let (parent, minor_faults, virtual_size) = stat(pid)?;
        // It may have executed since its memory was read, and then too that reading is not its own.
        let has_executed = || self.process(pid).is_some_and(|now| now.resident < 1 << 20);
        Some(
            alive.contains(&parent)
                && (minor_faults < FEW_FAULTS && stat(parent)?.2 == virtual_size || has_executed()),
        )
    }

    /// The process's share of shared anonymous mappings, and of memfds that nobody holds open. Adds
    /// how far into each it reaches to `extents`.
    fn only_mapped(
        &self,
        process: &Process,
        open_memfds: &HashMap<u64, u64>,
        extents: &mut HashMap<u64, u64>,
    ) -> u64 {
        let has_pages =
            self.read(&process.dir, "status").is_some_and(|it| kibibytes(&it, &["RssShmem:"]) > 0);
        let mappings = self.read(&process.dir, if has_pages { "smaps" } else { "maps" });
        let (mut counts, mut total) = (false, 0);
        for line in mappings.unwrap_or_default().lines() {
            let words: Vec<_> = line.split_whitespace().take(6).collect();
            match words[..] {
                [key, ..] if key.ends_with(':') => {
                    total += if counts { kibibytes(line, &["Pss:"]) } else { 0 }
                }
                [range, access, offset, _, inode, name] => {
                    let is_anonymous = name == "/dev/zero" && access.ends_with('s')
                        || name.starts_with("[anon_shmem:");
                    let inode = inode.parse().unwrap_or_default();
                    counts = is_anonymous
                        || name.starts_with("/memfd:") && !open_memfds.contains_key(&inode);
                    if counts {
                        let number = |hex| u64::from_str_radix(hex, 16).unwrap_or(0);
                        let (start, end) = range.split_once('-').unwrap_or_default();
                        let reach = number(offset)
                            .saturating_add(number(end).saturating_sub(number(start)));
                        // No machine has more, and the sum must not overflow.
                        let extent = extents.entry(inode).or_default();
                        *extent = reach.min(1 << 44).max(*extent);
                    }
                }
                _ => counts = false,
            }
        }
        total
    }
}

/// System V segments, whose last two columns are their resident and swapped bytes.
pub(super) fn in_segments(segments: Option<&File>) -> io::Result<u64> {
    let table = segments.map(read_from_start).transpose()?.unwrap_or_default();
    let sizes = table.lines().flat_map(|line| line.split_whitespace().rev().take(2));
    Ok(sizes.filter_map(|size| size.parse::<u64>().ok()).sum())
}
