//! The supervisor's hold on a running container.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    time::Instant,
};

use rustix::event::PollFlags;

use super::{
    config_locks::ConfigLocks,
    limits::Limiter,
    protocol::{FromInit, Handle, ToInit},
    refusals::Refusals,
    sentry::{self, Sentry},
    watch::Watch,
};
use crate::{
    confine::cgroup::Controller,
    error::{Result, Step},
    net::Door,
    plan::Plan,
    policy::explain::{Attempt, Explainer, Intent},
    report::Enforced,
    sys::{channel::Channel, process::Child},
    tier::{End, Event, Order, Summary},
};

/// Something of the sandbox's on which the supervisor waits.
#[derive(Clone, Copy)]
pub(crate) enum Source {
    Init,
    MemoryAlarm,
    Listener,
    Mounts,
}

pub(crate) struct Running<'a> {
    /// The sandbox's PID 1. Dropped before the cgroups, which cannot be removed while it lives.
    init: Child,
    limiter: Limiter,
    channel: Channel,
    watch: Watch<'a>,
    refusals: Refusals,
    sentry: Option<Sentry<'a>>,
    config_locks: ConfigLocks<'a>,
    explainer: Option<Explainer<'a>>,
    terminal: Option<OwnedFd>,
    doors: Vec<(Door, OwnedFd)>,
    plan: &'a Plan,
    enforced: Enforced,
    warnings: Vec<String>,
}

impl<'a> Running<'a> {
    pub(super) fn new(
        plan: &'a Plan,
        init: Child,
        channel: Channel,
        limiter: Limiter,
        config_locks: ConfigLocks<'a>,
        enforced: Enforced,
        warnings: Vec<String>,
    ) -> Self {
        Self {
            init,
            sentry: None,
            config_locks,
            explainer: plan.explain.then(|| Explainer::new(plan)),
            watch: Watch::new(plan, &limiter),
            refusals: Refusals::new(limiter.is_weak(Controller::Cpu)),
            limiter,
            channel,
            terminal: None,
            doors: Vec::new(),
            plan,
            enforced,
            warnings,
        }
    }

    pub(super) fn tell(&self, message: ToInit) -> Result<()> {
        match self.channel.send(&message) {
            // It has ended, and its last words are still to be read.
            Err(error)
                if matches!(
                    error.kind(),
                    io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset
                ) =>
            {
                Ok(())
            }
            other => other.step("reach the sandbox's reaper"),
        }
    }

    pub(crate) fn order(&self, order: Order) -> Result<()> {
        self.tell(ToInit::Order(order))
    }

    /// Ends the sandbox without the reaper's help, at the cost of its account of CPU time.
    pub(crate) fn destroy(&self) {
        self.init.kill();
    }

    pub(crate) fn sources(&self) -> impl Iterator<Item = (Source, BorrowedFd<'_>, PollFlags)> {
        let alarm =
            self.limiter.cgroups.memory_alarm().map(|(fd, flags)| (Source::MemoryAlarm, fd, flags));
        let listener = self.refusals.listener().map(|fd| (Source::Listener, fd, PollFlags::IN));
        let mounts =
            self.sentry.as_ref().map(|sentry| (Source::Mounts, sentry.alarm(), PollFlags::PRI));
        alarm.into_iter().chain(listener).chain(mounts).chain([(
            Source::Init,
            self.channel.as_fd(),
            PollFlags::IN,
        )])
    }

    pub(crate) fn handle(&mut self, source: Source, ready: PollFlags) -> Result<Option<Event>> {
        match source {
            Source::Init => self.hear_init(),
            Source::Mounts => self.check_mounts().map(|()| None),
            Source::MemoryAlarm => {
                Ok(self.cgroup_is_out_of_memory()?.then_some(Event::OutOfMemory))
            }
            Source::Listener => {
                self.refusals.answer(ready).map(|()| None).step("answer a refused system call")
            }
        }
    }

    fn check_mounts(&mut self) -> Result<()> {
        self.sentry.as_mut().map_or(Ok(()), Sentry::check)
    }

    fn explain(&mut self, attempt: &Attempt) {
        self.explainer.iter_mut().for_each(|explainer| explainer.consider(attempt));
    }

    fn cgroup_is_out_of_memory(&self) -> Result<bool> {
        self.limiter.cgroups.is_out_of_memory().step("read the cgroup's memory events")
    }

    fn hear_init(&mut self) -> Result<Option<Event>> {
        let Some((message, fds)) = self.channel.receive_with().step("hear the sandbox's reaper")?
        else {
            return Ok(Some(Event::Gone));
        };
        Ok(Some(match message {
            FromInit::Handles(kinds) => {
                kinds.into_iter().zip(fds).for_each(|(kind, fd)| self.keep(kind, fd));
                return Ok(None);
            }
            FromInit::Sentry => {
                self.sentry =
                    Some(Sentry::new(self.plan, fds.try_into().map_err(sentry::miscounted)?));
                return Ok(None);
            }
            FromInit::Attempted(attempt) => {
                self.explain(&attempt);
                return Ok(None);
            }
            FromInit::Started { mut warnings } => {
                self.warnings.append(&mut warnings);
                if !self.refusals.are_observed() {
                    self.warnings.push(
                        "refused system calls go unreported: the filter could get no listener"
                            .to_owned(),
                    );
                }
                Event::Started {
                    terminal: self.terminal.take(),
                    doors: std::mem::take(&mut self.doors),
                }
            }
            FromInit::Failed(error) => return Err(error),
            FromInit::Stopped => Event::Stopped,
            FromInit::Ended(end) => {
                if let (End::NotExecuted { errno, .. }, Some(program)) =
                    (end, self.plan.process.args.first())
                {
                    self.explain(&Attempt {
                        path: self.plan.process.cwd.join(program),
                        intent: Intent::Execute,
                        errno,
                    });
                }
                Event::Ended(end)
            }
            FromInit::Expired => Event::Expired,
        }))
    }

    fn keep(&mut self, kind: Handle, fd: OwnedFd) {
        match kind {
            Handle::Proc => self.watch.start(fd),
            Handle::SharedSegments => self.watch.add_segments(fd.into()),
            Handle::Scratch(index) => self.watch.add_scratch(index, fd),
            Handle::Terminal => self.terminal = Some(fd),
            Handle::Listener => self.refusals.listen(fd),
            Handle::Door(door) => {
                self.enforced.gateway =
                    door.mechanism().map(Into::into).or(self.enforced.gateway.take());
                self.doors.push((door, fd));
            }
        }
    }

    /// When [`Self::tick`] is next due.
    pub(crate) fn next_tick(&self) -> Option<Instant> {
        self.watch.next_sample()
    }

    pub(crate) fn tick(&mut self) -> Result<Option<Event>> {
        // Moving a file away, and making another in its place, detaches nothing and sounds no alarm.
        self.check_mounts()?;
        let is_over = self.watch.sample().step("measure the sandbox")?;
        Ok(is_over.then_some(Event::OutOfMemory))
    }

    /// Waits for the last process, and removes what the run has made on the host.
    pub(crate) fn finish(mut self, command_failed: bool) -> Result<Summary> {
        let reaped = self.init.reap().step("wait for the sandbox")?;
        let is_over = self.watch.last_sample().step("measure the sandbox")?;
        let out_of_memory = is_over || self.cgroup_is_out_of_memory()?;
        let counters = self.limiter.cgroups.counters().step("read the cgroup's counters")?;
        if let Err(error) = self.limiter.cgroups.remove() {
            self.warnings.push(format!(
                "the sandbox's cgroup is left for the next run to remove: {}",
                crate::error::describe(&error)
            ));
        }
        let mut denials = self.refusals.into_denials();
        let refused_forks =
            counters.refused_forks.max(self.watch.reached_process_cap(command_failed).into());
        denials.extend(
            (refused_forks > 0).then(|| super::watch::process_denial(self.plan, refused_forks)),
        );
        denials.extend(self.watch.full_scratch(command_failed));
        let explained = self.explainer.map(|explainer| explainer.into_denials(command_failed));
        let was_replaced =
            |path: &_| self.sentry.as_ref().is_some_and(|sentry| sentry.has_restored(path));
        denials.extend(explained.unwrap_or_else(|| self.config_locks.into_denials(was_replaced)));
        self.warnings.extend(self.sentry.into_iter().flat_map(Sentry::into_warnings));
        Ok(Summary {
            out_of_memory,
            cpu_time: counters.cpu_time.unwrap_or(reaped.cpu_time),
            peak_memory: counters
                .peak_memory
                .unwrap_or(self.watch.peak_memory().max(reaped.largest_resident_bytes)),
            enforced: self.enforced,
            denials,
            warnings: self.warnings,
        })
    }
}
