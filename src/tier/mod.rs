//! The tiers. Each launches a plan, and tells the supervisor what becomes of it.

mod container;
pub(crate) mod gated;

use std::{
    os::fd::OwnedFd,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};

pub(crate) use self::container::{Running, Source};
pub(crate) use crate::confine::terminal::Settings as TerminalSettings;
use crate::{
    error::Result,
    net::Door,
    plan::{Plan, Tier},
    report::{Denial, Enforced},
};

/// What the command gets as stdin, stdout and stderr. Never the caller's own descriptors.
pub(crate) enum Stdio {
    Pipes([OwnedFd; 3]),
    Terminal(TerminalSettings),
}

/// What the supervisor asks of a running sandbox.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum Order {
    Signal(i32, Recipient),
    /// SIGTERM to every process, all of which may then outlive the command.
    Terminate,
    Kill,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum Recipient {
    Command,
    CommandGroup,
    Everyone,
}

/// How the command's own process ended.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum End {
    Exited(i32),
    Signaled(i32),
    NotExecuted { errno: i32, program_exists: bool },
}

pub(crate) enum Event {
    Started {
        terminal: Option<OwnedFd>,
        doors: Vec<(Door, OwnedFd)>,
    },
    /// The command's own process was stopped.
    Stopped,
    Ended(End),
    OutOfMemory,
    /// The sandbox ended itself, because the supervisor slept through the time limit.
    Expired,
    /// No process is left.
    Gone,
}

/// What a finished sandbox used, and what held it.
pub(crate) struct Summary {
    pub out_of_memory: bool,
    pub cpu_time: Duration,
    pub peak_memory: u64,
    pub enforced: Enforced,
    pub denials: Vec<Denial>,
    pub warnings: Vec<String>,
}

/// Starts `plan`. Whatever becomes of the supervisor, the sandbox ends itself by `expiry`.
pub(crate) fn launch(plan: &Plan, stdio: Stdio, expiry: Instant) -> Result<Running<'_>> {
    match plan.tier {
        Tier::Container => container::launch(plan, stdio, expiry),
    }
}
