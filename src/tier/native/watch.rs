//! Samples what no kernel counter reports: scratch space, and without cgroups memory and processes.
//!
//! The nearer the sandbox is to a limit, the sooner the next sample comes. While it is idle, only
//! its processes' CPU clocks are read.

use std::{
    fs::File,
    io,
    os::fd::OwnedFd,
    path::Path,
    time::{Duration, Instant},
};

use agentbox_core::{
    init::processes,
    plan::{MountKind, Plan, Tmpfs},
    report::{Denial, DenialKind},
};
use agentbox_host::cgroup::Controller;
use agentbox_policy::values::{Count, FromOs, Scratch, UserPath};
use rustix::fs::{AtFlags, fstatfs, statat};

use super::{
    descriptors::Descriptors,
    disk_usage::disk_usage,
    idle::{Idle, shared_wake_up},
    limits::Limiter,
    memory::{Meter, Reading, Sample},
    process_tree::ProcessTree,
};

const FIRST_INTERVAL: Duration = Duration::from_millis(4);
/// That sample looks at each of the host's processes, which a short run should not wait for.
const FIRST_INTERVAL_ON_HOST: Duration = Duration::from_millis(10);
const LONGEST_INTERVAL: Duration = Duration::from_millis(50);
const INTERVAL_WHEN_IDLE: Duration = Duration::from_millis(250);
/// Where a cgroup holds the memory limit, samples serve only to say that scratch space was full.
const INTERVAL_WHEN_IDLE_IN_CGROUP: Duration = Duration::from_secs(1);
/// A sandbox that has just started, or has turned out not to be idle, is not asked for this long.
const IDLE_RETRY: Duration = Duration::from_millis(500);
/// The longest time between two ticks of the kernel's.
const KERNEL_TICK: Duration = Duration::from_millis(10);
const SHORTEST_INTERVAL: Duration = Duration::from_micros(250);

/// About as fast as a few cores can fill fresh pages.
const BYTES_PER_MILLISECOND: u64 = 4 << 20;

/// About as fast as a shell can start another.
const TIME_PER_PROCESS: Duration = Duration::from_micros(250);

/// What the kernel spends on a file in a tmpfs, which its size limit does not count.
const BYTES_PER_INODE: u64 = 1024;

struct ScratchGauge<'a> {
    target: &'a Path,
    tmpfs: Tmpfs,
    is_layer: bool,
    mount: OwnedFd,
    used: Gauge,
}

/// The last and the highest sample of something that has a limit.
#[derive(Clone, Copy)]
struct Gauge {
    limit: u64,
    last: u64,
    peak: u64,
}

impl Gauge {
    fn new(limit: u64) -> Self {
        Self { limit, last: 0, peak: 0 }
    }

    /// Returns the room that is left, if the value is moving.
    fn record(&mut self, value: u64) -> Option<u64> {
        self.peak = self.peak.max(value);
        (std::mem::replace(&mut self.last, value) != value)
            .then(|| self.limit.saturating_sub(value))
    }

    /// Samples can miss a peak. So if the command failed, and the value has fallen since, nine tenths
    /// of the limit count as reaching it.
    fn reached_limit(self, command_failed: bool) -> bool {
        self.peak >= self.limit
            || command_failed && self.last < self.peak && self.peak >= self.limit - self.limit / 10
    }
}

/// A sandbox that has no namespaces. Nothing stops it at a limit, so it is ended once past one.
struct OnHost {
    process_tree: ProcessTree,
    /// The bytes in its home and in its `TMPDIR`.
    used: [u64; 2],
    tmp: Option<Tmpfs>,
    /// Whether `TMPDIR` has grown past its size since the last summary. A later call may clear it out.
    has_overfilled: bool,
    next_walk: Instant,
}

impl OnHost {
    fn walk(&mut self, plan: &Plan) {
        /// A large tree takes long to measure, and gets this much more time in between.
        const REST: u32 = 20;
        let began = Instant::now();
        if let Some(scratch) = plan.scratch.as_ref().filter(|_| self.next_walk <= began) {
            let most = plan.limits.memory.bytes().saturating_mul(2);
            let used = [scratch.home(), scratch.tmp()].map(|dir| disk_usage(&dir, most).0);
            self.has_overfilled |=
                self.tmp.is_some_and(|tmp| used[1] > tmp.size.bytes().max(self.used[1]));
            self.used = used;
            self.next_walk = Instant::now() + began.elapsed() * REST;
        }
    }

    fn overfull_tmp(&self) -> Option<Tmpfs> {
        self.tmp.filter(|_| self.has_overfilled)
    }
}

pub(super) struct Watch<'a> {
    on_host: Option<OnHost>,
    plan: &'a Plan,
    proc: Option<OwnedFd>,
    segments: Option<File>,
    scratch: Vec<ScratchGauge<'a>>,
    memory: Option<(Gauge, Meter)>,
    /// The most memory that the sandbox may use.
    pub allowance: u64,
    suspected: u64,
    tasks: Option<Gauge>,
    interval: Duration,
    /// The PID on the host of the ancestor of all its processes.
    first: u32,
    /// Noted before the last sample, which therefore holds for as long as this lasts.
    idle: Option<Idle>,
    next_idle_check: Instant,
    next: Option<Instant>,
}

impl<'a> Watch<'a> {
    pub(super) fn new(plan: &'a Plan, limiter: &Limiter, init: u32) -> Self {
        let descriptors = || Descriptors::new(plan.scratch.is_none().then_some(init));
        Self {
            plan,
            on_host: None,
            proc: None,
            segments: None,
            scratch: Vec::new(),
            memory: limiter
                .is_weak(Controller::Memory)
                .then(|| (Gauge::new(plan.limits.memory.bytes()), Meter::new(descriptors()))),
            allowance: plan.limits.memory.bytes(),
            suspected: 0,
            tasks: limiter.is_weak(Controller::Pids).then(|| Gauge::new(limiter.pids().into())),
            interval: FIRST_INTERVAL,
            first: init,
            idle: None,
            next_idle_check: Instant::now() + IDLE_RETRY,
            next: None,
        }
    }

    pub(super) fn add_scratch(&mut self, index: usize, mount: OwnedFd) {
        if let Some(planned) = self.plan.mounts.get(index) {
            let tmpfs = match planned.kind {
                MountKind::Tmpfs(tmpfs) => tmpfs,
                _ => self.plan.limits.private_layer(),
            };
            self.scratch.push(ScratchGauge {
                target: &planned.target,
                tmpfs,
                is_layer: !matches!(planned.kind, MountKind::Tmpfs(_)),
                mount,
                used: Gauge::new(tmpfs.size.bytes()),
            });
        }
    }

    pub(super) fn scratch_at(&self, target: &Path) -> Option<&OwnedFd> {
        self.scratch.iter().find(|scratch| scratch.target == target).map(|scratch| &scratch.mount)
    }

    /// The sandbox's procfs, if it has one of its own.
    pub(super) fn own_proc(&self) -> Option<&OwnedFd> {
        self.proc.as_ref().filter(|_| self.on_host.is_none())
    }

    /// The procfs in which the sandbox's PIDs count.
    pub(super) fn proc(&self) -> Option<&OwnedFd> {
        self.proc.as_ref()
    }

    pub(super) fn processes(&mut self) -> io::Result<Vec<u32>> {
        match (&self.proc, &mut self.on_host) {
            (None, _) => Ok(Vec::new()),
            // The first is `init`.
            (Some(proc), Some(host)) => {
                Ok(host.process_tree.take(proc)?.into_iter().skip(1).collect())
            }
            (Some(proc), None) => processes::processes(proc),
        }
    }

    /// The memory that the sandbox's files take now.
    pub(super) fn in_scratch(&mut self) -> io::Result<u64> {
        self.on_host.iter_mut().for_each(|host| host.walk(self.plan));
        Ok(self.sample_scratch()? + self.on_host.iter().flat_map(|host| host.used).sum::<u64>())
    }

    /// The memory that stays when its processes have gone: files, and System V segments.
    pub(super) fn lasting(&mut self) -> io::Result<[u64; 2]> {
        Ok([self.in_scratch()?, super::memory::in_segments(self.segments.as_ref())?])
    }

    pub(super) fn add_segments(&mut self, segments: File) {
        self.segments = Some(segments);
    }

    pub(super) fn start(&mut self, proc: OwnedFd) {
        self.proc = Some(proc);
        self.resume();
    }

    pub(super) fn start_on_host(&mut self, monitor: u32) -> io::Result<()> {
        let tmp = self.plan.mounts.iter().find_map(|mount| match mount.kind {
            MountKind::Tmpfs(tmpfs) if mount.target == Path::new("/tmp") => Some(tmpfs),
            _ => None,
        });
        let process_tree = ProcessTree::new(monitor);
        self.on_host = Some(OnHost {
            process_tree,
            used: [0; 2],
            tmp,
            has_overfilled: false,
            next_walk: Instant::now(),
        });
        self.proc = Some(agentbox_core::sys::fs::open_exact("/proc".as_ref())?);
        self.next = Some(Instant::now() + FIRST_INTERVAL_ON_HOST);
        Ok(())
    }

    /// Whether it has more processes or temporary files than it may, where the kernel refuses none.
    pub(super) fn has_overrun(&self) -> bool {
        let is_crowded = self.tasks.is_some_and(|tasks| tasks.last > tasks.limit);
        self.on_host.as_ref().is_some_and(|host| is_crowded || host.has_overfilled)
    }

    pub(super) fn pause(&mut self) {
        self.next = None;
    }

    pub(super) fn resume(&mut self) {
        self.idle = None;
        self.interval = self.interval.min(FIRST_INTERVAL);
        let soon = Instant::now() + self.interval;
        self.next = Some(self.next.map_or(soon, |next| next.min(soon)));
    }

    /// So that the next call is not told of a limit that the last one hit.
    pub(super) fn forget_peaks(&mut self) {
        let scratch = self.scratch.iter_mut().map(|scratch| &mut scratch.used);
        scratch.chain(&mut self.tasks).for_each(|gauge| gauge.peak = 0);
        self.on_host.iter_mut().for_each(|host| host.has_overfilled = false);
    }

    pub(super) fn next_sample(&self) -> Option<Instant> {
        self.next
    }

    /// Returns whether the sandbox is over a memory limit that only this watch holds.
    pub(super) fn sample(&mut self) -> io::Result<bool> {
        let began = Instant::now();
        match self.idle.as_mut().filter(|idle| idle.lasts()).map(Idle::take_due) {
            None => self.check_for_idleness()?,
            Some(true) => {}
            Some(false) => {
                self.next = Some(shared_wake_up(self.interval_when_idle(), LONGEST_INTERVAL));
                return Ok(false);
            }
        }
        // With nothing moving, the samples thin out.
        self.interval = (self.interval * 2).min(LONGEST_INTERVAL);
        let in_scratch = self.in_scratch()?;
        let mut is_over = self.on_host.is_some() && in_scratch > self.allowance;
        let holds_a_limit = self.memory.is_some() || self.tasks.is_some();
        let pids = if holds_a_limit { self.processes()? } else { Vec::new() };
        let Some(proc) = &self.proc else { return Ok(false) };
        if let Some(tasks) = &mut self.tasks {
            // A `task` directory has two links, and one more for each thread.
            #[allow(clippy::useless_conversion, reason = "the count has 32 bits on aarch64")]
            let threads = |pid| {
                statat(proc, format!("{pid}/task"), AtFlags::empty())
                    .map_or(0, |stat| u64::from(stat.st_nlink).saturating_sub(2))
            };
            if let Some(room) = tasks.record(pids.iter().map(threads).sum()) {
                self.interval = self
                    .interval
                    .min(TIME_PER_PROCESS.saturating_mul(room.try_into().unwrap_or(u32::MAX)));
            }
        }
        if let Some((gauge, meter)) = &mut self.memory {
            let sample = Sample { proc, segments: self.segments.as_ref(), pids: &pids, in_scratch };
            let Reading { used, suspected } = meter.measure(&sample, self.allowance)?;
            is_over |= used > self.allowance;
            gauge.record(used);
            if std::mem::replace(&mut self.suspected, suspected) != suspected {
                let room = self.allowance.saturating_sub(suspected);
                self.interval = self.interval.min(time_to_fill(room));
            }
        }
        // It must be found over its limit again, until it has been ended.
        self.idle.take_if(|_| is_over);
        // Measuring a large sandbox must not take a core to itself.
        let now = Instant::now();
        self.next = Some(
            now + self.interval.max(SHORTEST_INTERVAL).max((now - began).min(LONGEST_INTERVAL)),
        );
        self.interval = self.interval.max(SHORTEST_INTERVAL);
        Ok(is_over)
    }

    fn check_for_idleness(&mut self) -> io::Result<()> {
        self.idle = None;
        if self.interval == LONGEST_INTERVAL && self.next_idle_check <= Instant::now() {
            self.next_idle_check = Instant::now() + IDLE_RETRY;
            let Some(idle) = Idle::begin(self.first) else { return Ok(()) };
            // With no namespace, the first process is the monitor, and `init` descends from it.
            let count = self.processes()?.len() + usize::from(self.on_host.is_some());
            self.idle = Some(idle).filter(|idle| idle.descendants() == count);
        }
        Ok(())
    }

    /// Too short for it to wake and fill its memory, unless the usual interval is no shorter.
    fn interval_when_idle(&self) -> Duration {
        // Guards, masks and the audit of what is writable are looked after at each sample. So is
        // the number of processes, where the kernel refuses none.
        if self.plan.has_protections()
            || !self.plan.audit.roots.is_empty()
            || self.on_host.is_some()
        {
            return LONGEST_INTERVAL;
        }
        if self.memory.is_none() {
            return INTERVAL_WHEN_IDLE_IN_CGROUP;
        }
        let room = self.allowance.saturating_sub(self.suspected);
        time_to_fill(room).saturating_sub(KERNEL_TICK).clamp(LONGEST_INTERVAL, INTERVAL_WHEN_IDLE)
    }

    /// For when the command has gone, and may have filled scratch space since the last sample.
    pub(super) fn sample_scratch_alone(&mut self) -> io::Result<bool> {
        let used = self.sample_scratch()?;
        self.tasks.iter_mut().for_each(|tasks| tasks.last = 0);
        if let Some((gauge, _)) = &mut self.memory {
            gauge.record(used);
        }
        Ok(self.memory.is_some() && used > self.allowance)
    }

    /// Returns the memory that scratch space takes.
    fn sample_scratch(&mut self) -> io::Result<u64> {
        let mut total = 0;
        for scratch in &mut self.scratch {
            let stat = fstatfs(&scratch.mount)?;
            let used = (stat.f_blocks - stat.f_bfree) * stat.f_bsize.cast_unsigned();
            if let Some(room) = scratch.used.record(used) {
                self.interval = self.interval.min(time_to_fill(room));
            }
            total += used + (stat.f_files - stat.f_ffree) * BYTES_PER_INODE;
        }
        Ok(total)
    }

    pub(super) fn peak_memory(&self) -> u64 {
        self.memory.as_ref().map_or(0, |(gauge, _)| gauge.peak)
    }

    /// The kernel keeps no count of the forks that `RLIMIT_NPROC` refuses.
    pub(super) fn reached_process_cap(&self, command_failed: bool) -> bool {
        if self.on_host.is_some() {
            return self.tasks.is_some_and(|tasks| tasks.peak > tasks.limit);
        }
        // A shell and its child fill the smallest caps without being refused anything.
        self.tasks.is_some_and(|tasks| tasks.reached_limit(command_failed) && tasks.peak > 2)
    }

    pub(super) fn full_scratch(&self, command_failed: bool) -> impl Iterator<Item = Denial> {
        // One as large as the memory limit runs into that first.
        let is_full = move |scratch: &&ScratchGauge| {
            scratch.used.reached_limit(command_failed)
                && scratch.tmpfs.size != self.plan.limits.memory
        };
        let overfull = self.on_host.as_ref().and_then(OnHost::overfull_tmp);
        self.scratch
            .iter()
            .filter(is_full)
            .map(|scratch| match scratch.is_layer {
                true => Denial::disk(self.plan.limits.disk),
                false => scratch_denial(scratch.target, scratch.tmpfs),
            })
            .chain(overfull.map(|tmpfs| scratch_denial("/tmp".as_ref(), tmpfs)))
    }
}

pub(crate) fn time_to_fill(bytes: u64) -> Duration {
    Duration::from_millis((bytes / BYTES_PER_MILLISECOND).max(1))
}

fn scratch_denial(target: &Path, tmpfs: Tmpfs) -> Denial {
    let larger = Scratch {
        target: UserPath(target.into()),
        tmpfs: Tmpfs { size: tmpfs.size.doubled(), ..tmpfs },
    };
    Denial::new(DenialKind::Limit, target.to_string_lossy(), "filesystem.tmpfs")
        .fixed_by("--tmpfs", larger.to_os())
}

pub(super) fn process_denial(plan: &Plan, count: u64) -> Denial {
    let more = (plan.limits.pids * 2).min(Count::MAX).to_string();
    Denial::limit("pids").fixed_by("--pids-limit", more).times(count)
}
