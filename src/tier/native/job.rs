//! The supervisor's hold on one reaper and its command: those of a whole run, or of one call.

use std::{
    cell::Cell,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::PathBuf,
    time::Instant,
};

use agentbox_core::{
    confine::builtin,
    error::{Error, Result, Step},
    init::{
        End, Usage,
        protocol::{FromInit, Handle},
        tracer::{Attempt, Intent},
    },
    plan::{Invocation, Plan},
    report::Denial,
    sys::channel::Channel,
};
use agentbox_policy::explain::Explainer;
use rustix::event::PollFlags;
use serde::Serialize;

use super::refusals::{Filtering, Refusals};
use crate::tier::Event;

/// What a reaper has said.
pub(super) enum Heard {
    Event(Option<Event>),
    /// These concern the sandbox as a whole.
    Handles(Vec<(Handle, OwnedFd)>),
    GuardWatcher(Vec<OwnedFd>),
    Idle {
        calls: u64,
    },
}

/// How far the supervisor has gone towards ending a job. It never goes back.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum State {
    Running,
    Terminating,
    /// The reaper has been told to kill the command, which runs on until the reaper gets a core.
    BeingKilled,
}

pub(super) struct Job<'a> {
    /// Until the reaper has gone.
    channel: Option<Channel>,
    pub refusals: Refusals,
    explainer: Option<Explainer<'a>>,
    /// None for the `init` of a sandbox that stays, and for a built-in command.
    program: Option<PathBuf>,
    terminal: Option<OwnedFd>,
    is_mediated: bool,
    /// Of the reaper and of its command, as the sandbox knows them.
    pub pids: Option<[u32; 2]>,
    /// When it was ordered to end for want of memory.
    pub out_of_memory_since: Option<Instant>,
    /// How many processes the kernel had killed for memory when it started, while it has been the only call.
    pub kills_if_alone: Option<u64>,
    pub usage: Usage,
    pub end: Option<End>,
    pub state: Cell<State>,
    pub warnings: Vec<String>,
    /// Whether the result has been given, so that what is left runs in the background.
    pub is_concluded: bool,
}

impl<'a> Job<'a> {
    pub(super) fn new(plan: &'a Plan, what: &Invocation, channel: Channel) -> Self {
        Self {
            channel: Some(channel),
            refusals: Refusals::new(plan),
            pids: None,
            out_of_memory_since: None,
            kills_if_alone: None,
            is_mediated: plan.scratch.is_some(),
            explainer: plan.explain.then(|| Explainer::new(plan, &what.args)),
            program: what
                .args
                .first()
                .filter(|&it| it != builtin::NAME)
                .map(|it| what.cwd.join(it)),
            terminal: None,
            usage: Usage::default(),
            end: None,
            state: Cell::new(State::Running),
            warnings: Vec::new(),
            is_concluded: false,
        }
    }

    pub(super) fn tell(&self, message: &impl Serialize, fds: &[OwnedFd]) -> Result<()> {
        let fds: Vec<_> = fds.iter().map(AsFd::as_fd).collect();
        let send = |channel: &Channel| channel.send_unless_gone(message, &fds);
        self.channel.as_ref().map_or(Ok(()), send).step("reach the sandbox's reaper")
    }

    pub(super) fn channel(&self) -> Option<BorrowedFd<'_>> {
        self.channel.as_ref().map(AsFd::as_fd)
    }

    /// Whether nothing more can come of it.
    pub(super) fn is_spent(&self) -> bool {
        self.is_concluded
            && self.channel.is_none()
            && self.refusals.listener().is_none()
            && self.refusals.renamer().is_none()
    }

    pub(super) fn answer(&mut self, ready: PollFlags, filtering: &Filtering) -> Result<()> {
        self.refusals
            .answer(ready, filtering, self.state.get() == State::BeingKilled)
            .step("answer a refused system call")
            .map_err(Error::after_launch)
    }

    pub(super) fn continue_renames(&mut self) -> Result<()> {
        self.refusals.continue_renames().step("answer a rename").map_err(Error::after_launch)
    }

    pub(super) fn hear(&mut self) -> Result<Heard> {
        let Some(channel) = self.channel.take() else { return Ok(Heard::Event(None)) };
        let heard = channel.receive_with().step("hear the sandbox's reaper");
        let Some((message, fds)) = heard.map_err(Error::after_launch)? else {
            return Ok(Heard::Event(Some(Event::Gone)));
        };
        self.channel = Some(channel);
        Ok(Heard::Event(match message {
            FromInit::Handles(kinds) => {
                let handles = kinds.into_iter().zip(fds);
                return Ok(Heard::Handles(
                    handles.filter_map(|handle| self.keep(handle)).collect(),
                ));
            }
            FromInit::GuardWatcher => return Ok(Heard::GuardWatcher(fds)),
            FromInit::Idle { calls } => return Ok(Heard::Idle { calls }),
            FromInit::Attempted(attempt) => {
                self.explain(&attempt);
                None
            }
            FromInit::Started { mut warnings, pids } => {
                self.pids = pids;
                self.warnings.append(&mut warnings);
                let has_listeners = !agentbox_core::sys::kernel::is_gvisor();
                if self.program.is_some() && has_listeners && !self.refusals.are_observed() {
                    self.warnings.push(
                        "refused system calls go unreported: the filter could get no listener"
                            .to_owned(),
                    );
                    self.warnings.extend(self.is_mediated.then(|| {
                        "with no listener, the process tier refuses every change to a file's mode, owner or times".to_owned()
                    }));
                }
                Some(Event::Started { terminal: self.terminal.take(), listen_sockets: Vec::new() })
            }
            FromInit::Failed(error) => return Err(error),
            FromInit::Stopped => Some(Event::Stopped),
            FromInit::Ended(end) => {
                if let (End::NotExecuted { errno, .. }, Some(path)) = (end, self.program.clone()) {
                    self.explain(&Attempt { path, intent: Intent::Execute, errno });
                }
                self.end = Some(end);
                Some(Event::Ended(end))
            }
            FromInit::Expired => Some(Event::Expired),
            FromInit::Over(usage) => {
                self.usage = usage;
                Some(Event::Gone)
            }
        }))
    }

    /// Gives back a handle that is not the command's own.
    fn keep(&mut self, (kind, fd): (Handle, OwnedFd)) -> Option<(Handle, OwnedFd)> {
        match kind {
            Handle::Terminal => self.terminal = Some(fd),
            Handle::Listener => self.refusals.listen(fd),
            _ => return Some((kind, fd)),
        }
        None
    }

    fn explain(&mut self, attempt: &Attempt) {
        self.explainer.iter_mut().for_each(|explainer| explainer.consider(attempt));
    }

    /// The refused accesses to files, if they were observed.
    pub(super) fn take_explained(&mut self, command_failed: bool) -> Option<Vec<Denial>> {
        self.explainer.take().map(|explainer| explainer.into_denials(command_failed))
    }
}
