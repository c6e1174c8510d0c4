//! A running sandbox with all that serves it from outside, whether it runs one command or stays.

use std::{os::fd::BorrowedFd, time::Instant};

use agentbox_core::{
    confine::supervisor,
    error::{Error, Result},
    init::Stdio,
    plan::{Period, Plan},
    report::{Denial, Outcome, Report},
};
use agentbox_gateway::Gateway;
use agentbox_workspace::{
    Protection,
    changes::{self, Recorder},
};
use rustix::event::PollFlags;

use super::{
    disk::DiskWatch,
    outcome::Cause,
    time_limit::{Measure, TimeLimit},
};
use crate::tier::{self, CallId, Event, Notification, Prefork, Running, Summary};

#[derive(Clone, Copy)]
pub(super) enum Source {
    Gateway,
    Sandbox(tier::Source),
}

pub(super) struct Instance<'a> {
    pub plan: &'a Plan,
    pub running: Running<'a>,
    pub time_limit: TimeLimit,
    pub is_gone: bool,
    /// In a sandbox that stays, the limit on disk space that its calls have just hit.
    pub out_of_disk: Option<Denial>,
    is_restricted: bool,
    disks: Option<DiskWatch>,
    pub gateway: Option<Gateway>,
    protection: Protection<'a>,
    /// Dropped after the sandbox, which writes to its set.
    recorder: Option<Recorder>,
}

impl<'a> Instance<'a> {
    /// Leaves this process unable to start another sandbox, or any program.
    pub(super) fn launch(
        prefork: Prefork,
        plan: &'a mut Plan,
        stdio: Stdio,
        time_limit: TimeLimit,
    ) -> Result<Self> {
        let gateway = Gateway::start(plan).map_err(Error::before_start)?;
        let recorder = Recorder::start(plan)?;
        let plan = &*plan;
        let disks = DiskWatch::of(plan)?;
        let protection = Protection::start(plan)?;
        let mut running = match tier::launch(prefork, plan, stdio, time_limit.expiry()) {
            Ok(running) => running,
            Err(error) => {
                protection.abandon();
                return Err(error);
            }
        };
        let first_process = running.on_host().first_process();
        recorder.iter().try_for_each(|recorder| recorder.note_writer(first_process))?;
        let mut instance = Self {
            plan,
            running,
            time_limit,
            is_gone: false,
            is_restricted: false,
            out_of_disk: None,
            disks,
            gateway,
            protection,
            recorder,
        };
        if !plan.audit.roots.is_empty() {
            instance.restrict()?;
            instance.protection.look_around();
        }
        Ok(instance)
    }

    /// Call it before reading anything of the sandbox's. It must follow the fork, since the sandbox
    /// would inherit it. It waits until it is needed, because set-up keeps two cores busy.
    pub(super) fn restrict(&mut self) -> Result<()> {
        if !self.is_restricted {
            supervisor::restrict().map_err(Error::after_launch)?;
            self.is_restricted = true;
        }
        Ok(())
    }

    pub(super) fn interests(&self) -> impl Iterator<Item = (Source, BorrowedFd<'_>, PollFlags)> {
        let sandbox = self
            .running
            .sources()
            .into_iter()
            .map(|(source, fd, flags)| (Source::Sandbox(source), fd, flags));
        let gateway =
            self.gateway.iter().map(|gateway| (Source::Gateway, gateway.alarm(), PollFlags::IN));
        sandbox.chain(gateway)
    }

    pub(super) fn due(&self) -> Option<Instant> {
        let recorder = self.recorder.as_ref().and_then(Recorder::due);
        let disks = self.running.next_tick().and(self.disks.as_ref().map(DiskWatch::due));
        [self.time_limit.due(), self.running.next_tick(), recorder, disks]
            .into_iter()
            .flatten()
            .min()
    }

    /// Returns what is left for the caller to act on: the start, a stop by job control, and all
    /// that concerns a call.
    pub(super) fn handle(&mut self, source: Source, ready: PollFlags) -> Result<Vec<Notification>> {
        self.restrict()?;
        let Source::Sandbox(source) = source else {
            let failure = self.gateway.as_ref().map(|gateway| gateway.failure().after_launch());
            return failure.map_or(Ok(Vec::new()), Err);
        };
        let mut left = Vec::new();
        for (call, event) in self.running.handle(source, ready) {
            let event =
                if call.is_some() { Some(event) } else { self.on_event(Some(event?))?.map(Ok) };
            left.extend(event.map(|event| (call, event)));
        }
        Ok(left)
    }

    fn on_event(&mut self, event: Option<Event>) -> Result<Option<Event>> {
        match event {
            Some(Event::Started { terminal, listen_sockets }) => {
                self.time_limit.has_started = true;
                self.gateway.iter().try_for_each(|gateway| gateway.serve(&listen_sockets))?;
                return Ok(Some(Event::Started { terminal, listen_sockets: Vec::new() }));
            }
            Some(Event::Stopped) | None => return Ok(event),
            Some(Event::Ended(end)) => self.time_limit.ending.end = Some(end),
            Some(Event::OutOfMemory) => self.kill(Cause::OutOfMemory(self.plan.limits.memory))?,
            Some(Event::Expired) => self.kill(self.time_limit.overrun.clone())?,
            Some(Event::Unmounted) => self.protection.restore(self.running.on_host())?,
            Some(Event::Gone) => self.is_gone = true,
        }
        Ok(None)
    }

    /// Does what is due. Returns whether that included the regular look at the sandbox.
    pub(super) fn keep_time(&mut self) -> Result<bool> {
        let now = Instant::now();
        let is_tick = self.running.next_tick().is_some_and(|due| due <= now);
        if is_tick {
            self.restrict()?;
            // Moving a file away, and making another in its place, detaches no mount.
            self.protection.patrol(self.running.on_host())?;
            let event = self.running.tick()?;
            self.on_event(event)?;
        }
        // The interval between samples allows for the speed of writes, and `fallocate` is faster.
        let has_allocated = self.running.on_host().take_allocated();
        let is_due = |disks: &DiskWatch| {
            (has_allocated || disks.due() <= now) && self.running.next_tick().is_some()
        };
        if self.disks.as_ref().is_some_and(is_due) {
            match (self.sample_disks()?, self.plan.lifetime) {
                (Some(denial), None) => self.kill(Cause::OutOfDisk(denial))?,
                (denial, _) => self.out_of_disk = denial,
            }
        }
        self.recorder.iter_mut().for_each(|recorder| recorder.keep_time(now));
        let measure = self.time_limit.keep_time(now, self.running.is_delivering());
        self.take(measure).map(|()| is_tick)
    }

    fn sample_disks(&mut self) -> Result<Option<Denial>> {
        self.disks.as_mut().map_or(Ok(None), |disks| disks.sample(Some(self.running.on_host())))
    }

    /// The sandbox keeps the deadline too.
    pub(super) fn set_lifetime(&mut self, lifetime: Period) -> Result<()> {
        self.time_limit.reset(lifetime, Cause::Outlived);
        let left = self.time_limit.expiry().saturating_duration_since(Instant::now());
        self.running.expire_in(left)
    }

    pub(super) fn terminate(&mut self, cause: Cause) -> Result<()> {
        let measure = self.time_limit.terminate(cause);
        self.take(measure)
    }

    pub(super) fn kill(&mut self, cause: Cause) -> Result<()> {
        let measure = self.time_limit.kill(Some(cause));
        self.take(measure)
    }

    fn take(&mut self, measure: Option<Measure>) -> Result<()> {
        match measure {
            Some(Measure::Order(order)) => return self.running.order(None, order),
            Some(Measure::Destroy) => self.running.destroy(),
            None => {}
        }
        Ok(())
    }

    /// A sandbox that can no longer be supervised must not go on. Gives back a failure to set up.
    pub(super) fn fail(&mut self, error: Error) -> Result<()> {
        if !self.time_limit.has_started {
            return Err(error);
        }
        self.running.destroy();
        self.time_limit.ending.cause.get_or_insert(Cause::Failed(error));
        self.is_gone = true;
        Ok(())
    }

    /// Call it before a call starts, since nothing is watched while a sandbox is idle.
    pub(super) fn wake(&mut self) -> Result<()> {
        let was_idle = self.running.next_tick().is_none();
        self.disks.iter_mut().try_for_each(DiskWatch::renew)?;
        self.protection.wake(self.running.on_host(), was_idle)
    }

    pub(super) fn check_workspace(&self) -> Result<()> {
        self.protection.check_workspace()
    }

    /// The result of a call that is over, less its output. `None` if the sandbox is ending with it.
    pub(super) fn conclude_call(
        &mut self,
        call: CallId,
        time_limit: &mut TimeLimit,
    ) -> Result<Option<Report>> {
        let mut summary = self.running.finish_call(call, time_limit.ending.has_failed())?;
        if summary.is_fatal {
            return self.kill(Cause::OutOfMemory(self.plan.limits.memory)).map(|()| None);
        }
        time_limit.note(&mut summary, self.plan.limits.memory);
        note_disks(self.disks.as_mut(), time_limit, &mut summary)?;
        let wall_time = time_limit.began.elapsed();
        let mut report = time_limit.ending.report(self.plan, summary, wall_time);
        self.protection.restore(self.running.on_host())?;
        self.protection.conclude(wall_time, &mut report);
        self.gateway.iter().try_for_each(|gateway| gateway.report(&mut report))?;
        self.recorder.iter_mut().for_each(|recorder| recorder.survey(&mut report));
        Ok(Some(report))
    }

    /// The result of a sandbox that is gone, less its output. `await_flush` lets the gateway
    /// deliver what was sent last.
    pub(super) fn conclude(
        self,
        await_flush: impl FnOnce(&Gateway) -> Result<()>,
    ) -> Result<Report> {
        let Self {
            plan,
            mut running,
            mut time_limit,
            gateway,
            mut protection,
            recorder,
            mut disks,
            ..
        } = self;
        gateway.iter().for_each(Gateway::wind_down);
        protection.hold_scratch(running.on_host());
        let summary = running.finish(time_limit.ending.has_failed());
        let wall_time = time_limit.began.elapsed();
        // Also after a failure of ours, since the command has run.
        let mut audited = Report::new(Outcome::Exited, 0);
        let configs = protection.finish(wall_time, &mut audited);
        let mut summary = summary.map_err(Error::after_launch)?;
        time_limit.note(&mut summary, plan.limits.memory);
        note_disks(disks.as_mut(), &mut time_limit, &mut summary).map_err(Error::after_launch)?;
        if let (Some(Cause::Failed(error)), false) =
            (&time_limit.ending.cause, time_limit.has_started)
        {
            return Err(error.clone());
        }
        let is_whole =
            !summary.is_cut_off && !matches!(time_limit.ending.cause, Some(Cause::Failed(_)));
        let mut report = time_limit.ending.report(plan, summary, wall_time);
        report.warnings.splice(..0, plan.warnings.iter().cloned());
        report.warnings.append(&mut audited.warnings);
        report.denials.append(&mut audited.denials);
        (report.workspace, report.masked) = (audited.workspace, audited.masked);
        if let Some(recorder) = recorder {
            recorder.finish(&configs, &mut report);
            if is_whole && let Err(error) = changes::write_back(plan, &mut report) {
                // The command's own status would pass for that of its work.
                report.warnings.push(error.to_string());
                Cause::Failed(Error::runtime("the changes were not written")).overrule(&mut report);
            }
        }
        if let Some(gateway) = gateway {
            if time_limit.ending.cause.is_none() {
                await_flush(&gateway).map_err(Error::after_launch)?;
            }
            if let Err(error) = gateway.conclude(&mut report) {
                Cause::Failed(error).overrule(&mut report);
            }
        }
        Ok(report)
    }
}

/// A command can pass a limit and end between two samples.
fn note_disks(
    disks: Option<&mut DiskWatch>,
    time_limit: &mut TimeLimit,
    summary: &mut Summary,
) -> Result<()> {
    let Some(disks) = disks else { return Ok(()) };
    summary.enforced.disk.get_or_insert_with(|| "watch".into());
    if time_limit.ending.cause.is_none() && !time_limit.ending.args.is_empty() {
        time_limit.ending.cause = disks.sample(None)?.map(Cause::OutOfDisk);
    }
    Ok(())
}
