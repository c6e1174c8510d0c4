//! The supervisor's hold on a running tree of processes.

mod oom;

use std::{
    collections::BTreeMap,
    fs::File,
    mem::take,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::Path,
    time::Instant,
};

use agentbox_core::{
    error::{Error, Result, Step},
    init::{
        Order, Usage,
        protocol::{Assignment, Handle, ToInit},
    },
    network::ListenSocket,
    plan::{MountKind, Plan},
    report::{Denial, Enforced},
    seccomp::Program,
    sys::{
        channel::Channel,
        close::{ClosedByKernel, SlowToClose},
        fs::read_from_start,
        process::Child,
    },
};
use agentbox_host::cgroup::Controller;
use agentbox_workspace::{Cover, Sandbox};
use rustix::{event::PollFlags, process::Pid};

use super::{
    activity, disk_usage,
    guard_watcher::{self, GuardWatcher},
    job::{Heard, Job, State},
    limits::{Limiter, rlimit_denial},
    mediator::Mediator,
    out_of_memory,
    refusals::Filtering,
    reserve::Reserve,
    start::Prepared,
    watch::Watch,
};
use crate::tier::{Call, CallId, Event, Summary};

/// Something of the sandbox's on which the supervisor waits.
#[derive(Clone, Copy)]
pub(crate) enum Source {
    Reaper(Option<CallId>),
    Listener(Option<CallId>),
    /// The process that readies a directory for its rename.
    Renamer(Option<CallId>),
    MemoryAlarm,
    Mounts,
}

impl Source {
    /// The call that its events and failures concern, if not the whole sandbox.
    pub(crate) fn call(self) -> Option<CallId> {
        match self {
            Self::Reaper(call) | Self::Listener(call) | Self::Renamer(call) => call,
            Self::MemoryAlarm | Self::Mounts => None,
        }
    }
}

pub(crate) struct Running<'a> {
    /// The sandbox's first process. Dropped before the cgroups, which cannot be removed while it lives.
    init: Child,
    limiter: Limiter,
    /// That of `init`, and one for each call that has processes left.
    jobs: BTreeMap<Option<CallId>, Job<'a>>,
    calls: u64,
    watch: Watch<'a>,
    guard_watcher: Option<GuardWatcher<'a>>,
    listen_sockets: Vec<(ListenSocket, OwnedFd)>,
    filtering: Filtering<'a>,
    network_counters: Option<File>,
    reported_attempts: u64,
    /// How many of the kernel's kills for want of memory have been put down to a call.
    reported_kills: u64,
    has_run_out: bool,
    reported_forks: u64,
    reserve: Reserve,
    plan: &'a Plan,
    enforced: Enforced,
    /// Dropped after all else that holds the namespace.
    mounts: Option<ClosedByKernel>,
    /// Dropped last, when nothing else holds the mount.
    recorded: Vec<SlowToClose>,
}

impl<'a> Running<'a> {
    /// `filter` is what the command's would answer with no listener.
    pub(crate) fn new(
        prepared: Prepared<'a>,
        filter: Program,
        init: Child,
        channel: Channel,
    ) -> Self {
        let Prepared { plan, limiter, other_user, enforced, warnings } = prepared;
        let mut job = Job::new(plan, &plan.process.invocation(), channel);
        job.warnings = warnings;
        let has_fixed_affinity = limiter.is_weak(Controller::Cpu);
        Self {
            jobs: BTreeMap::from([(None, job)]),
            calls: 0,
            guard_watcher: None,
            watch: Watch::new(plan, &limiter, init.pid.as_raw_pid().cast_unsigned()),
            init,
            limiter,
            listen_sockets: Vec::new(),
            filtering: Filtering {
                plan,
                filter,
                other_user,
                has_fixed_affinity,
                mediator: None,
                opens_under: None,
                root: None,
            },
            network_counters: None,
            reported_attempts: 0,
            reported_kills: 0,
            has_run_out: false,
            reported_forks: 0,
            reserve: Reserve::default(),
            plan,
            enforced,
            mounts: None,
            recorded: Vec::new(),
        }
    }

    /// For a sandbox with no namespaces, whose processes and scratch space lie among the host's.
    pub(crate) fn share_host(&mut self, mediator: Mediator) -> Result<()> {
        self.watch.start_on_host(mediator.monitor).step("open /proc")?;
        self.filtering.mediator = Some(mediator);
        Ok(())
    }

    /// What the command has deleted from the mount at `target`, and still holds open.
    pub(crate) fn in_deleted_files(&mut self, target: &Path) -> u64 {
        let pids = self.watch.processes().unwrap_or_default();
        let is_there = |path: &Path| {
            let mut above = self.plan.mounts.iter().filter(|it| path.starts_with(&it.target));
            let provider =
                above.rfind(|it| it.source().is_some() || matches!(it.kind, MountKind::Tmpfs(_)));
            provider.is_some_and(|it| it.target == target)
        };
        self.watch.proc().map_or(0, |proc| disk_usage::in_deleted_files(proc, &pids, is_there))
    }

    /// Whether a sandbox that stays is known to have no process but `init`.
    pub(crate) fn is_idle(&self) -> bool {
        self.watch.next_sample().is_none()
    }

    /// The sandbox's root, if that is writable.
    pub(crate) fn root(&self) -> Option<BorrowedFd<'_>> {
        self.filtering.root.as_ref().map(AsFd::as_fd)
    }

    /// Of the sandbox's first process.
    pub(crate) fn pid(&self) -> rustix::process::Pid {
        self.init.pid
    }

    /// Has `openat2` carried out, under the command's Landlock rules if it has any.
    pub(crate) fn open_under(&mut self, rules: Option<OwnedFd>) {
        self.filtering.opens_under = Some(rules);
    }

    pub(crate) fn tell(&self, to: Option<CallId>, message: &ToInit, fds: &[OwnedFd]) -> Result<()> {
        self.jobs.get(&to).map_or(Ok(()), |job| job.tell(message, fds))
    }

    pub(crate) fn order(&self, call: Option<CallId>, order: Order) -> Result<()> {
        if let (Order::Terminate | Order::Kill, Some(job)) = (order, self.jobs.get(&call)) {
            let state =
                if matches!(order, Order::Kill) { State::BeingKilled } else { State::Terminating };
            job.state.update(|was| was.max(state));
        }
        match order {
            // The supervisor holds the terminal itself.
            Order::Resize(_) => Ok(()),
            _ => self.tell(call, &ToInit::Order(order), &[]),
        }
    }

    /// It outlives all the sandbox's others.
    pub(crate) fn first_process(&self) -> Pid {
        self.init.pid
    }

    /// Ends the sandbox without the reaper's help, at the cost of its account of CPU time.
    pub(crate) fn destroy(&self) {
        self.init.kill();
    }

    pub(crate) fn start_call(&mut self, call: Call) -> Result<CallId> {
        let Call { invocation, stdio, expiry } = call;
        super::start::give_pipes(&stdio, self.filtering.other_user)?;
        self.make_room().step("make room for the call")?;
        let (channel, call_reapers) = Channel::pair().step("create a socket pair")?;
        self.reserve.open_for(CallId(self.calls + 1), &self.limiter)?;
        self.tell(None, &ToInit::Call, &[call_reapers.into()])?;
        self.calls += 1;
        self.watch.resume();
        let mut job = Job::new(self.plan, &invocation, channel);
        job.kills_if_alone = self.kills_if_alone()?;
        let (terminal, pipes) = stdio.into_parts();
        job.tell(&Assignment { invocation, terminal, expiry }, &pipes)?;
        self.jobs.insert(Some(CallId(self.calls)), job);
        Ok(CallId(self.calls))
    }

    pub(crate) fn discard_output(&self, call: CallId, sources: &[OwnedFd]) -> Result<()> {
        // On gVisor, a call reaper may be gone while the call's orphans still write.
        let reader = (!agentbox_core::sys::kernel::is_gvisor()).then_some(call);
        self.tell(reader, &ToInit::Discard, sources)
    }

    pub(crate) fn sources(&self) -> impl Iterator<Item = (Source, BorrowedFd<'_>, PollFlags)> {
        let alarm =
            self.limiter.cgroups.memory_alarm().map(|(fd, flags)| (Source::MemoryAlarm, fd, flags));
        let mounts = self
            .guard_watcher
            .as_ref()
            .map(|guard_watcher| (Source::Mounts, guard_watcher.alarm(), PollFlags::PRI));
        let jobs = self.jobs.iter().flat_map(|(&call, job)| {
            let listener = job.refusals.listener().map(|fd| (Source::Listener(call), fd));
            let renamer = job.refusals.renamer().map(|fd| (Source::Renamer(call), fd));
            let reaper = job.channel().map(|fd| (Source::Reaper(call), fd));
            [listener, renamer, reaper].into_iter().flatten()
        });
        alarm.into_iter().chain(mounts).chain(jobs.map(|(source, fd)| (source, fd, PollFlags::IN)))
    }

    /// Whether a `fallocate` has gone on since this was last asked.
    pub(crate) fn take_allocated(&mut self) -> bool {
        let flags = self.jobs.values_mut().map(|job| &mut job.refusals.has_allocated);
        flags.fold(false, |any, flag| any | std::mem::take(flag))
    }

    pub(crate) fn handle(&mut self, source: Source, ready: PollFlags) -> Result<Option<Event>> {
        match (source, self.jobs.get_mut(&source.call())) {
            (Source::Mounts, _) => Ok(Some(Event::Unmounted)),
            (Source::MemoryAlarm, _) => self.on_memory_alarm(),
            (Source::Listener(_), Some(job)) => job.answer(ready, &self.filtering).map(|()| None),
            (Source::Renamer(_), Some(job)) => job.continue_renames().map(|()| None),
            (Source::Reaper(call), Some(job)) => {
                let heard = job.hear();
                if let (Ok(Heard::Event(Some(Event::Started { .. }))), Some(_), Some([_, command])) =
                    (&heard, call, job.pids)
                    && let Some(proc) = self.watch.proc()
                    && self.limiter.cgroups.mechanism(Controller::Memory).is_some()
                {
                    out_of_memory::offer(proc, command, self.watch.allowance);
                }
                if !matches!(heard, Ok(Heard::Handles(_))) {
                    self.reserve.close_for(call, &self.limiter)?;
                }
                self.note(heard?)
            }
            (_, None) => Ok(None),
        }
    }

    fn note(&mut self, heard: Heard) -> Result<Option<Event>> {
        match heard {
            Heard::Event(Some(Event::Started { terminal, .. })) => {
                if self.plan.lifetime.is_some() && self.calls == 0 {
                    self.watch.pause();
                }
                return Ok(Some(Event::Started {
                    terminal,
                    listen_sockets: take(&mut self.listen_sockets),
                }));
            }
            Heard::Event(event) => return Ok(event),
            Heard::Handles(handles) => {
                handles.into_iter().for_each(|(kind, fd)| self.keep(kind, fd))
            }
            Heard::GuardWatcher(fds) => {
                self.guard_watcher = Some(GuardWatcher::new(
                    self.plan,
                    fds.try_into().map_err(guard_watcher::miscounted)?,
                ));
            }
            Heard::Idle { calls } if calls == self.calls => self.watch.pause(),
            Heard::Idle { .. } => {}
        }
        Ok(None)
    }

    /// Whether a connection or a query has found no network since this was last asked.
    fn has_tried_network(&mut self) -> bool {
        let Some(Ok(table)) = self.network_counters.as_ref().map(read_from_start) else {
            return false;
        };
        let lines: Vec<_> = table.lines().collect();
        let counters = lines
            .as_chunks()
            .0
            .iter()
            .flat_map(|[names, values]| names.split(' ').zip(values.split(' ')));
        let attempts = counters.filter(|(name, _)| ["OutNoRoutes", "NoPorts"].contains(name));
        let attempts = attempts.filter_map(|(_, count)| count.parse::<u64>().ok()).sum();
        std::mem::replace(&mut self.reported_attempts, attempts) < attempts
    }

    fn keep(&mut self, kind: Handle, fd: OwnedFd) {
        match kind {
            Handle::Proc => self.watch.start(fd),
            Handle::SharedSegments => self.watch.add_segments(fd.into()),
            Handle::Scratch(index) => self.watch.add_scratch(index, fd),
            Handle::Overlay => self.recorded.push(SlowToClose::new(fd)),
            Handle::Mounts => self.mounts = Some(ClosedByKernel(fd)),
            Handle::NetworkCounters => self.network_counters = Some(fd.into()),
            Handle::Root => self.filtering.root = Some(fd),
            Handle::Rules => self.open_under(Some(fd)),
            Handle::Terminal | Handle::Listener => {}
            Handle::ListenSocket(listen_socket) => {
                self.enforced.gateway =
                    listen_socket.mechanism().map(Into::into).or(self.enforced.gateway.take());
                self.listen_sockets.push((listen_socket, fd));
            }
        }
    }

    pub(crate) fn next_tick(&self) -> Option<Instant> {
        self.watch.next_sample()
    }

    pub(crate) fn tick(&mut self) -> Result<Option<Event>> {
        let is_over = self.watch.sample().step("measure the sandbox")?;
        if self.watch.has_overrun() {
            let has_command =
                |call: &&Option<CallId>| call.is_some() || self.plan.lifetime.is_none();
            self.jobs
                .keys()
                .filter(has_command)
                .try_for_each(|&call| self.order(call, Order::Kill))?;
        }
        if is_over { self.on_over_limit() } else { Ok(None) }
    }

    pub(crate) fn take_warnings(&mut self) -> Vec<String> {
        self.jobs.get_mut(&None).map(|job| take(&mut job.warnings)).unwrap_or_default()
    }

    /// With no call, sums up the time since the last summary.
    pub(crate) fn finish_call(
        &mut self,
        call: Option<CallId>,
        command_failed: bool,
    ) -> Result<Summary> {
        let is_over = self.watch.sample_scratch_alone().step("measure the sandbox")?;
        let refused_forks =
            self.limiter.cgroups.counters().step("read the cgroup's counters")?.refused_forks;
        let summary = self.summarise(call, command_failed, refused_forks)?;
        self.jobs.retain(|_, job| !job.is_spent() || job.out_of_memory_since.is_some());
        self.watch.forget_peaks();
        self.has_run_out |= is_over;
        self.make_room().step("make room for the next call")?;
        let out_of_memory = summary.out_of_memory || is_over;
        Ok(Summary { out_of_memory, is_fatal: out_of_memory && call.is_none(), ..summary })
    }

    pub(crate) fn finish(mut self, command_failed: bool) -> Result<Summary> {
        let reaped = self.init.reap().step("wait for the sandbox")?;
        let is_over = self.watch.sample_scratch_alone().step("measure the sandbox")?;
        let counters = self.limiter.cgroups.counters().step("read the cgroup's counters")?;
        self.jobs.values_mut().for_each(|job| job.is_concluded = true);
        self.jobs.entry(None).and_modify(|job| job.usage.cpu_time = reaped.cpu_time);
        let mut summary = self.summarise(None, command_failed, counters.refused_forks)?;
        if let Err(error) = self.limiter.cgroups.remove() {
            summary.warnings.push(format!(
                "the sandbox's cgroup is left for the next run to remove: {}",
                agentbox_core::error::describe(&error)
            ));
        }
        summary.out_of_memory |= is_over && self.plan.lifetime.is_none();
        summary.usage = Usage {
            cpu_time: counters.cpu_time.unwrap_or(reaped.cpu_time),
            peak_memory: counters
                .peak_memory
                .unwrap_or(self.watch.peak_memory().max(reaped.largest_resident_bytes)),
        };
        Ok(summary)
    }

    fn summarise(&mut self, call: Option<CallId>, failed: bool, forks: u64) -> Result<Summary> {
        let job = self.jobs.get_mut(&call).ok_or_else(|| Error::runtime("no such call"))?;
        job.is_concluded = true;
        let (usage, mut warnings) = (job.usage, take(&mut job.warnings));
        let by_rlimit = job
            .end
            .filter(|_| job.state.get() == State::Running)
            .and_then(|end| rlimit_denial(self.plan, end, usage.cpu_time));
        let explained = job.take_explained(failed);
        let concluded = self.jobs.values_mut().filter(|job| job.is_concluded);
        let mut denials: Vec<Denial> =
            concluded.flat_map(|job| job.refusals.take_denials(failed)).chain(by_rlimit).collect();
        let refused_forks =
            forks.saturating_sub(std::mem::replace(&mut self.reported_forks, forks));
        let refused_forks = refused_forks.max(self.watch.reached_process_cap(failed).into());
        let refused_forks = refused_forks.max((self.reserve.take_was_needed() && failed).into());
        denials.extend(
            (refused_forks > 0).then(|| super::watch::process_denial(self.plan, refused_forks)),
        );
        denials.extend(self.watch.full_scratch(failed));
        denials.extend(explained.into_iter().flatten());
        warnings.extend(self.guard_watcher.iter_mut().flat_map(GuardWatcher::take_warnings));
        let out_of_memory = self.blame(call, failed, &mut warnings)?;
        let enforced = self.enforced.clone();
        Ok(Summary {
            out_of_memory,
            is_fatal: false,
            has_tried_network: (failed || call.is_some()) && self.has_tried_network(),
            usage,
            enforced,
            denials,
            warnings,
            failure: None,
            is_cut_off: false,
        })
    }
}

impl Sandbox for Running<'_> {
    fn restore_mounts(&mut self) -> Result<()> {
        self.guard_watcher.as_mut().map_or(Ok(()), GuardWatcher::check)
    }

    fn cover(&mut self, path: &Path, cover: Cover) -> Result<bool> {
        self.guard_watcher
            .as_mut()
            .map_or(Ok(false), |guard_watcher| guard_watcher.add(path, cover))
    }

    fn activity(&self) -> Option<u64> {
        activity::sample(self.watch.own_proc()?, self.calls)
    }

    fn scratch(&self, target: &Path) -> Option<OwnedFd> {
        self.watch.scratch_at(target)?.try_clone().ok()
    }
}
