//! Finds the call that is to end when a sandbox that stays runs out of memory.
//!
//! Under a cgroup the kernel chooses, by the largest process, which need not be the one that filled
//! `/tmp`. If files hold the memory, the limit is raised a little until they are deleted, so that a
//! call can do that.

use std::{collections::BTreeMap, os::fd::OwnedFd};

use agentbox_core::{
    init::processes::{Stat, ancestors},
    plan::Size,
    sys::fs::{read_beneath, write_beneath},
};

use super::{
    descriptors::Descriptors,
    memory::{faulted, kibibytes, written},
};

/// What a call gets beside files that have filled the memory, so that it can delete them.
const ROOM_TO_CLEAR_UP: u64 = 16 << 20;
/// More than a reaper has resident.
const LARGEST_REAPER: u64 = 16 << 20;

/// The limit for a sandbox that has run out of memory, and has `in_scratch` bytes in files.
pub(super) fn allowance(limit: Size, in_scratch: u64) -> u64 {
    (in_scratch + ROOM_TO_CLEAR_UP).clamp(limit.bytes(), limit.bytes() + 2 * ROOM_TO_CLEAR_UP)
}

/// Has the kernel kill a command before a reaper, which can be the larger when files fill the memory.
///
/// The command runs already, and a child that it has forked keeps the old score. So the score rises
/// only by a reaper's size, or such a child could fill the memory and have all others killed first.
pub(super) fn offer(proc: &OwnedFd, command: u32, limit: u64) {
    // The kernel counts it in thousandths of the limit.
    let rise = (LARGEST_REAPER * 1000).div_ceil(limit).cast_signed();
    let file = format!("{command}/oom_score_adj");
    // It may have exited already.
    if let Some(score) = read_beneath(proc, &file).ok().and_then(|it| it.trim().parse::<i64>().ok())
    {
        let _ = write_beneath(proc, file, &(score + rise).min(1000).to_string());
    }
}

/// The processes of each call, by the PID of its call reaper.
pub(super) struct Calls<'a> {
    proc: &'a OwnedFd,
    members: Vec<(u32, u32)>,
}

impl<'a> Calls<'a> {
    pub(super) fn find(proc: &'a OwnedFd, pids: &[u32], call_reapers: &[u32]) -> Self {
        let call_reaper_of = |pid| ancestors(proc, pid).find(|it| call_reapers.contains(it));
        Self {
            proc,
            members: pids.iter().filter_map(|&pid| Some((call_reaper_of(pid)?, pid))).collect(),
        }
    }

    /// The one with a process that is being killed.
    pub(super) fn dying(&self) -> Option<u32> {
        const PF_SIGNALED: u64 = 0x400;
        const KILL_PENDING: u64 = 1 << (libc::SIGKILL - 1);
        let is_dying = |pid: u32| {
            let stat = Stat::read(self.proc, pid)?;
            // A zombie may have lain there since long before.
            let is_exiting = stat.field::<u64>(6)? & PF_SIGNALED != 0 && stat.field(0) != Some('Z');
            Some(is_exiting || stat.field::<u64>(28)? & KILL_PENDING != 0)
        };
        self.members
            .iter()
            .find(|(_, pid)| is_dying(*pid) == Some(true))
            .map(|&(call_reaper, _)| call_reaper)
    }

    /// The one whose largest process is the largest of all, as the kernel chooses.
    pub(super) fn with_largest_process(&self) -> Option<u32> {
        self.members
            .iter()
            .max_by_key(|(_, pid)| self.resident(*pid))
            .map(|&(call_reaper, _)| call_reaper)
    }

    /// The call that uses most memory. Its share of files is estimated from the bytes that it has written,
    /// and its share of System V segments from its page faults, each capped at the total.
    pub(super) fn largest(
        &self,
        [in_files, in_segments]: [u64; 2],
        mut descriptors: Descriptors,
    ) -> Option<u32> {
        let mut calls = BTreeMap::<_, Vec<_>>::new();
        for &(call_reaper, pid) in &self.members {
            calls.entry(call_reaper).or_default().push((pid, pid.to_string()));
        }
        let mut size = |processes: &[(u32, String)]| {
            let held =
                descriptors.measure(self.proc, processes.iter().map(|(pid, dir)| (*pid, &**dir)));
            let total = |of: &dyn Fn(u32) -> u64| processes.iter().map(|it| of(it.0)).sum::<u64>();
            total(&|pid| self.resident(pid))
                + total(&|pid| written(self.proc, pid)).min(in_files)
                + total(&|pid| faulted(self.proc, pid)).min(in_segments)
                + held.memfds.values().sum::<u64>()
                + held.in_sockets()
        };
        calls
            .into_iter()
            .max_by_key(|(_, processes)| size(processes))
            .map(|(call_reaper, _)| call_reaper)
    }

    fn resident(&self, pid: u32) -> u64 {
        let status = read_beneath(self.proc, format!("{pid}/status")).unwrap_or_default();
        kibibytes(&status, &["RssAnon:", "RssShmem:", "VmSwap:"])
    }
}
