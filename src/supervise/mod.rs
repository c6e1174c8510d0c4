//! Runs one plan to its end: the time limit, signals, stdio, and the result.
//!
//! One thread and one `poll` loop. Nothing in the loop blocks for long, so neither a stalled reader
//! nor a silent writer can hold up the time limit.

mod audit;
mod capture;
pub(crate) mod foreground;
mod input;
mod outcome;
pub(crate) mod output;
mod signals;
mod streams;
mod terminal;

use std::{
    os::fd::{AsFd, BorrowedFd},
    time::{Duration, Instant},
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::Errno,
};
use serde::{Deserialize, Serialize};

use self::{
    audit::Auditor,
    outcome::{Cause, Ending},
    signals::{Received, Signals},
    streams::{Stream, Streams},
};
use crate::{
    changes::Recorder,
    error::{Error, ErrorKind, Result, Step},
    net::Gateway,
    plan::Plan,
    report::Report,
    sys::channel::Channel,
    tier::{self, End, Event, Order, Recipient, Running},
};

/// How long the reaper gets to kill the rest, before it is killed itself.
const REAPER_PATIENCE: Duration = Duration::from_millis(200);

/// How long after the supervisor should have ended it a sandbox ends itself.
const EXPIRY_MARGIN: Duration = Duration::from_secs(1);

/// What becomes of the command's stdio.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Io {
    /// Keep the output for the report, rather than passing it on.
    pub capture: bool,
    pub terminal: bool,
}

/// What a program that embeds the library asks of its launcher. Closing the channel kills.
#[derive(Serialize, Deserialize)]
pub(crate) enum Control {
    Signal(i32),
    Cancel,
}

/// What the launcher tells that program.
#[derive(Serialize, Deserialize)]
pub(crate) enum Notice {
    Started,
    Finished(Box<Report>),
    Failed(Error),
}

#[derive(Clone, Copy)]
enum Source {
    Signals,
    Caller,
    Gateway,
    Sandbox(tier::Source),
    Stream(Stream),
}

/// What happens when the alarm goes off.
#[derive(Clone, Copy)]
enum Stage {
    Terminate,
    Kill,
    Destroy,
}

struct Supervisor<'a> {
    plan: &'a Plan,
    running: Running<'a>,
    gateway: Option<Gateway>,
    auditor: Auditor<'a>,
    streams: Streams,
    signals: Signals,
    caller: Option<&'a Channel>,
    alarm: Option<(Instant, Stage)>,
    has_started: bool,
    is_gone: bool,
    ending: Ending,
}

/// Must be called in a process with one thread, whose signals and timers it takes over.
pub(crate) fn run(plan: &mut Plan, io: Io, caller: Option<&Channel>) -> Result<Report> {
    let recorder = Recorder::start(plan)?;
    let mut report = supervise(plan, io, caller)?;
    recorder.into_iter().for_each(|recorder| recorder.finish(&mut report));
    Ok(report)
}

fn supervise(plan: &mut Plan, io: Io, caller: Option<&Channel>) -> Result<Report> {
    let began = Instant::now();
    let deadline = began + plan.limits.timeout.duration();
    let last_moment = deadline + plan.limits.stop_timeout.duration();
    let signals = Signals::take_over().step("take over signals")?;
    let gateway = Gateway::start(plan).map_err(Error::before_start)?;
    let plan = &*plan;
    let (streams, stdio) = Streams::open(io, plan.limits.max_output)?;
    let auditor = Auditor::new(&plan.audit);
    let running = tier::launch(plan, stdio, last_moment + EXPIRY_MARGIN)?;
    let alarm = Some((deadline, Stage::Terminate));
    let mut supervisor = Supervisor {
        plan,
        running,
        gateway,
        auditor,
        streams,
        signals,
        caller,
        alarm,
        has_started: false,
        is_gone: false,
        ending: Ending::default(),
    };

    while !supervisor.is_gone {
        match supervisor.turn() {
            Err(error) if supervisor.has_started => supervisor.fail(error),
            other => other?,
        }
    }
    supervisor.conclude(began, last_moment).map_err(|error| error.with_kind(ErrorKind::Runtime))
}

/// Waits until something is ready or `until` has come, and returns what is ready.
fn wait<'a, T>(
    interests: impl Iterator<Item = (T, BorrowedFd<'a>, PollFlags)>,
    until: Option<Instant>,
) -> Result<Vec<(T, PollFlags)>> {
    let (sources, mut fds): (Vec<_>, Vec<_>) =
        interests.map(|(source, fd, flags)| (source, PollFd::from_borrowed_fd(fd, flags))).unzip();
    let timeout = until
        .and_then(|until| Timespec::try_from(until.saturating_duration_since(Instant::now())).ok());
    match poll(&mut fds, timeout.as_ref()) {
        Err(Errno::INTR) => return Ok(Vec::new()),
        other => other.step("wait for the sandbox")?,
    };
    Ok(sources
        .into_iter()
        .zip(fds.iter().map(PollFd::revents))
        .filter(|(_, ready)| !ready.is_empty())
        .collect())
}

impl Supervisor<'_> {
    fn turn(&mut self) -> Result<()> {
        let due =
            [self.alarm.map(|(at, _)| at), self.running.next_tick()].into_iter().flatten().min();
        let sandbox =
            self.running.sources().map(|(source, fd, flags)| (Source::Sandbox(source), fd, flags));
        let gateway =
            self.gateway.iter().map(|gateway| (Source::Gateway, gateway.alarm(), PollFlags::IN));
        let own = own_interests(&self.signals, self.caller, &self.streams);
        for (source, ready) in wait(own.chain(sandbox).chain(gateway), due)? {
            match source {
                Source::Signals => self.on_signal()?,
                Source::Caller => self.on_caller()?,
                Source::Gateway => {
                    self.gateway.iter().try_for_each(|gateway| Err(gateway.failure()))?
                }
                Source::Stream(stream) => self.streams.handle(stream),
                Source::Sandbox(source) => {
                    let event = self.running.handle(source, ready)?;
                    self.on_event(event)?;
                }
            }
        }
        let now = Instant::now();
        if self.running.next_tick().is_some_and(|due| due <= now) {
            self.streams.follow_foreground();
            self.auditor.patrol();
            let event = self.running.tick()?;
            self.on_event(event)?;
        }
        match self.alarm.take_if(|(at, _)| *at <= now) {
            // The command has ended in time, and only the clean-up is left.
            Some((_, Stage::Terminate)) if self.ending.end.is_some() => self.kill(None),
            Some((_, Stage::Terminate)) => self.terminate(Cause::TimedOut),
            Some((_, Stage::Kill)) => self.kill(None),
            Some((_, Stage::Destroy)) => {
                self.running.destroy();
                Ok(())
            }
            None => Ok(()),
        }
    }

    fn terminate(&mut self, cause: Cause) -> Result<()> {
        if self.ending.cause.is_some() {
            return Ok(());
        }
        // Nothing has run yet that could use a grace period.
        if !self.has_started {
            return self.kill(Some(cause));
        }
        self.ending.cause = Some(cause);
        self.alarm = Some((Instant::now() + self.plan.limits.stop_timeout.duration(), Stage::Kill));
        self.running.order(Order::Terminate)
    }

    fn kill(&mut self, cause: Option<Cause>) -> Result<()> {
        self.ending.cause = self.ending.cause.take().or(cause);
        if matches!(self.alarm, Some((_, Stage::Destroy))) {
            return Ok(());
        }
        self.alarm = Some((Instant::now() + REAPER_PATIENCE, Stage::Destroy));
        self.running.order(Order::Kill)
    }

    /// A sandbox that can no longer be supervised must not go on.
    fn fail(&mut self, error: Error) {
        self.running.destroy();
        self.ending.cause.get_or_insert(Cause::Failed(error));
        self.is_gone = true;
    }

    fn on_event(&mut self, event: Option<Event>) -> Result<()> {
        match event {
            None => {}
            Some(Event::Started { terminal, doors }) => {
                self.has_started = true;
                self.gateway.iter().try_for_each(|gateway| gateway.serve(&doors))?;
                terminal
                    .map(|master| self.streams.attach_terminal(master))
                    .transpose()
                    .step("attach the terminal")?;
                // If the caller has gone, its end of the channel says so next.
                let _ = self.caller.map(|caller| caller.send(&Notice::Started));
            }
            Some(Event::Stopped) => self.on_command_stopped()?,
            Some(Event::Ended(end)) => self.ending.end = Some(end),
            Some(Event::OutOfMemory) => self.kill(Some(Cause::OutOfMemory))?,
            Some(Event::Expired) => self.kill(Some(Cause::TimedOut))?,
            Some(Event::Gone) => self.is_gone = true,
        }
        Ok(())
    }

    fn on_signal(&mut self) -> Result<()> {
        match self.signals.next().step("read a signal")? {
            Some(Received::Forward(signal, recipient)) => {
                self.running.order(Order::Signal(signal, recipient))?
            }
            Some(Received::Resize) => self.streams.resize_terminal(),
            Some(Received::Suspend) => self.suspend(signals::Scope::Process)?,
            None => {}
        }
        Ok(())
    }

    /// Ctrl-Z stops the command inside, and then has to stop us for the caller's shell to notice.
    /// A command cannot do that by itself, since a stopped supervisor watches nothing.
    fn on_command_stopped(&mut self) -> Result<()> {
        match self.streams.take_suspend_request() {
            Some(true) => self.suspend(signals::Scope::Job),
            Some(false) => {
                self.running.order(Order::Signal(libc::SIGCONT, Recipient::CommandGroup))
            }
            None => Ok(()),
        }
    }

    fn suspend(&mut self, scope: signals::Scope) -> Result<()> {
        self.running.order(Order::Signal(libc::SIGSTOP, Recipient::Everyone))?;
        self.streams.release_terminal();
        self.signals.suspend(scope).step("suspend")?;
        self.streams.follow_foreground();
        self.running.order(Order::Signal(libc::SIGCONT, Recipient::Everyone))
    }

    fn on_caller(&mut self) -> Result<()> {
        match self.caller.and_then(|caller| caller.receive().ok().flatten()) {
            Some(Control::Signal(signal)) => {
                self.running.order(Order::Signal(signal, Recipient::Command))
            }
            Some(Control::Cancel) if self.ending.end.is_some() => Ok(()),
            Some(Control::Cancel) => self.terminate(Cause::Cancelled),
            None => {
                self.caller = None;
                self.streams.abandon();
                self.kill(Some(Cause::Cancelled))
            }
        }
    }

    fn conclude(self, began: Instant, last_moment: Instant) -> Result<Report> {
        let Self {
            plan, running, gateway, auditor, mut streams, signals, caller, mut ending, ..
        } = self;
        gateway.iter().for_each(Gateway::wind_down);
        let summary = running.finish(!matches!(ending.end, Some(End::Exited(0))));
        let wall_time = began.elapsed();
        // Also after a failure of ours, since the command has run.
        let findings = auditor.finish(wall_time);
        let mut summary = summary?;
        summary.warnings.extend(findings);
        if summary.out_of_memory {
            ending.cause.get_or_insert(Cause::OutOfMemory);
        }
        streams.close_input();
        if let (Some(gateway), None) = (&gateway, &ending.cause) {
            await_flush(gateway, &mut streams, &signals, caller, last_moment)?;
        }
        let (network, add_network) = gateway.map(Gateway::conclude).unzip();
        ending.cause = ending.cause.or(network.and_then(Result::err).map(Cause::Failed));
        if let Some(cause) = drain(
            &mut streams,
            &signals,
            caller,
            last_moment.max(Instant::now() + REAPER_PATIENCE),
        )? {
            summary
                .warnings
                .push("the end of the output was dropped, because nothing read it".to_owned());
            ending.cause.get_or_insert(cause);
        }
        ending.cause = ending.cause.or(streams.take_error().map(Cause::Failed));
        let mut report = ending.into_report(plan, summary, wall_time);
        streams.fill(&mut report);
        add_network.into_iter().for_each(|add| add(&mut report));
        Ok(report)
    }
}

fn own_interests<'a>(
    signals: &'a Signals,
    caller: Option<&'a Channel>,
    streams: &'a Streams,
) -> impl Iterator<Item = (Source, BorrowedFd<'a>, PollFlags)> {
    [(Source::Signals, signals.as_fd(), PollFlags::IN)]
        .into_iter()
        .chain(caller.map(|caller| (Source::Caller, caller.as_fd(), PollFlags::IN)))
        .chain(streams.interests().map(|(stream, fd, flags)| (Source::Stream(stream), fd, flags)))
}

/// Waits while the gateway delivers what the command sent last, unless somebody wants the run over.
fn await_flush(
    gateway: &Gateway,
    streams: &mut Streams,
    signals: &Signals,
    caller: Option<&Channel>,
    last_moment: Instant,
) -> Result<()> {
    let until = last_moment.min(Instant::now() + Gateway::TIME_TO_FLUSH);
    while Instant::now() < until {
        let done = [(Source::Gateway, gateway.alarm(), PollFlags::IN)];
        for (source, _) in wait(own_interests(signals, caller, streams).chain(done), Some(until))? {
            match source {
                Source::Stream(stream) => streams.handle(stream),
                Source::Signals => {
                    if let Some(Received::Forward(..)) = signals.next().step("read a signal")? {
                        return Ok(());
                    }
                }
                Source::Caller | Source::Gateway | Source::Sandbox(_) => return Ok(()),
            }
        }
    }
    Ok(())
}

/// Passes on the output that the sandbox has left. Returns why not, if some had to be dropped.
fn drain(
    streams: &mut Streams,
    signals: &Signals,
    caller: Option<&Channel>,
    until: Instant,
) -> Result<Option<Cause>> {
    while streams.has_output() {
        if Instant::now() >= until {
            return Ok(Some(Cause::TimedOut));
        }
        for (source, _) in wait(own_interests(signals, caller, streams), Some(until))? {
            match source {
                Source::Stream(stream) => streams.handle(stream),
                Source::Signals => {
                    if let Some(Received::Forward(signal, Recipient::CommandGroup)) =
                        signals.next().step("read a signal")?
                        && streams.is_stalled()
                    {
                        return Ok(Some(Cause::Signaled(signal)));
                    }
                }
                Source::Caller => {
                    let control =
                        caller.and_then(|caller| caller.receive::<Control>().ok().flatten());
                    if control.is_none() || streams.is_stalled() {
                        return Ok(Some(Cause::Cancelled));
                    }
                }
                Source::Sandbox(_) | Source::Gateway => {}
            }
        }
    }
    Ok(None)
}
