//! A sandbox's first process, from its birth to the command, and as its reaper afterwards.

pub mod confined;
pub mod container;
mod control;
mod descendants;
pub mod monitor;
pub mod prefork;
pub mod process;
pub mod processes;
pub mod protocol;
mod reaper;
pub mod tracer;

use std::{convert::Infallible, ffi::CStr, os::fd::OwnedFd, time::Instant};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    process::{Signal, set_parent_process_death_signal},
};

pub use self::control::{End, Order, Recipient, Stdio, Usage};
use self::{
    confined::{Confined, install_stdio},
    protocol::{Handle, hand_over},
    tracer::Tracer,
};
pub use crate::confine::terminal::Settings as TerminalSettings;
use crate::{
    confine::{
        command::Command,
        entry::{self, Keyring, Launcher},
    },
    error::{Result, Step},
    network::inside::ListenSockets,
    plan::Invocation,
    sys::{self, channel::Channel},
};

/// What `ps` shows in place of the caller's command line.
const TITLE: &CStr = c"agentbox-init";

/// What `init` needs on every tier.
pub struct Init {
    /// Absent for a sandbox that stays and takes calls.
    pub invocation: Option<Invocation>,
    pub command: Command,
    pub tracer: Option<Tracer>,
    pub keyring: Keyring,
    pub stdio: Stdio,
    /// Whatever becomes of the supervisor, the sandbox ends itself by then.
    pub expiry: Instant,
}

/// A tier's part in [`entry::confine`]. The channel leads to the supervisor.
pub trait Steps {
    fn join_cgroups_and_set_ids(&mut self, channel: &Channel) -> Result<()>;
    fn enter_root(&mut self, channel: &Channel) -> Result<Entered>;
    fn drop_privileges(self) -> Result<()>;
}

/// What a tier has made inside its root.
#[derive(Default)]
pub struct Entered {
    /// For the supervisor. `init` keeps none of them.
    pub handles: Vec<(Handle, OwnedFd)>,
    pub listen_sockets: ListenSockets,
    pub warnings: Vec<String>,
}

impl Init {
    /// Confines this process, starts the command, and stays as its reaper.
    pub fn run(self, steps: impl Steps, channel: &Channel) -> Result<Infallible> {
        let begun = Supervised::begin(steps, self.keyring, channel)?;
        self.finish(begun)
    }

    fn finish(self, begun: Supervised<impl Steps>) -> Result<Infallible> {
        let Self { invocation, command, tracer, keyring: _, stdio, expiry } = self;
        let channel = begun.channel;
        let (Entered { listen_sockets, warnings, .. }, terminal) =
            entry::finish(Supervised { stdio: Some(stdio), ..begun })?;
        let ListenSockets { variables, requests: socket_requests, .. } = listen_sockets;
        let confined =
            Confined { command, variables, socket_requests, tracer, terminal, warnings, expiry };
        confined.carry_out(invocation, channel)
    }
}

/// Adds to a tier's steps what every process does that has a supervisor.
struct Supervised<'a, S> {
    steps: S,
    channel: &'a Channel,
    stdio: Option<Stdio>,
    entered: Entered,
    terminal: Option<OwnedFd>,
    warning: Option<String>,
}

impl<'a, S: Steps> Supervised<'a, S> {
    fn begin(steps: S, keyring: Keyring, channel: &'a Channel) -> Result<Self> {
        let entered = Entered::default();
        let mut this = Self { steps, channel, stdio: None, entered, terminal: None, warning: None };
        this.warning = entry::begin(&mut this, keyring)?;
        Ok(this)
    }
}

// A change of ids disarms the parent-death signal, so it is armed again after the first step and the last.
impl<S: Steps> Launcher for Supervised<'_, S> {
    type Output = (Entered, Option<OwnedFd>);

    fn join_cgroups_and_set_ids(&mut self) -> Result<()> {
        die_with_supervisor(self.channel)?;
        self.steps.join_cgroups_and_set_ids(self.channel)?;
        sys::process::scrub_argv_and_environ(TITLE);
        die_with_supervisor(self.channel)
    }

    fn enter_root(&mut self) -> Result<()> {
        self.entered = self.steps.enter_root(self.channel)?;
        self.entered.warnings.extend(self.warning.take());
        let mut handles = std::mem::take(&mut self.entered.handles);
        let sockets = self.entered.listen_sockets.sockets.drain(..);
        handles
            .extend(sockets.map(|(listen_socket, fd)| (Handle::ListenSocket(listen_socket), fd)));
        let installed = self.stdio.take().map(|stdio| install_stdio(stdio, &mut handles));
        self.terminal = installed.transpose()?.flatten();
        hand_over(self.channel, handles)
    }

    fn drop_privileges(self) -> Result<Self::Output> {
        self.steps.drop_privileges()?;
        die_with_supervisor(self.channel).map(|()| (self.entered, self.terminal))
    }
}

/// Arms the parent-death signal, and then looks whether it came too late.
fn die_with_supervisor(channel: &Channel) -> Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL)).step("arm the parent-death signal")?;
    let mut lifeline = [PollFd::new(channel, PollFlags::RDHUP)];
    if poll(&mut lifeline, Some(&Timespec::default())).step("check the lifeline")? > 0 {
        sys::process::exit(1);
    }
    Ok(())
}
