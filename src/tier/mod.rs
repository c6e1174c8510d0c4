//! The tiers. Each launches a plan, and tells the supervisor what becomes of it.
//!
//! A plan with a lifetime has no command. Its sandbox stays, and runs one for each call.

mod container;
mod firecracker;
mod gvisor;
pub(crate) mod native;
mod process;
pub(crate) mod remote;
mod running;

use std::{
    os::fd::OwnedFd,
    time::{Duration, Instant},
};

use agentbox_core::{
    error::{Error, Result},
    init::{End, Stdio, Usage},
    network::ListenSocket,
    plan::{Invocation, Plan, Tier},
    report::{Denial, Enforced},
};
use serde::{Deserialize, Serialize};

pub(crate) use self::{
    container::Prefork,
    firecracker::kvm_problem,
    running::{Running, Source},
};

/// How much longer a guest that has been told to end may go on delivering its changes.
pub(crate) const TIME_TO_DELIVER: Duration = Duration::from_secs(30);

/// How long a guest gets to kill what is in it.
const GUESTS_PATIENCE: Duration = Duration::from_secs(3);

/// One command in a sandbox that stays.
pub(crate) struct Call {
    pub invocation: Invocation,
    pub stdio: Stdio,
    /// Whatever becomes of the supervisor, the call ends itself after this long.
    pub expiry: Duration,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct CallId(pub u64);

/// What happens to a sandbox, or to one call.
pub(crate) enum Event {
    Started {
        terminal: Option<OwnedFd>,
        listen_sockets: Vec<(ListenSocket, OwnedFd)>,
    },
    /// The command's own process was stopped.
    Stopped,
    Ended(End),
    OutOfMemory,
    /// A mount has gone, as when the host replaces a guarded file.
    Unmounted,
    /// It ended itself, because the supervisor slept through the time limit.
    Expired,
    /// No process is left, or of a call none for which its result has to wait.
    Gone,
}

/// An event or a failure, and the call that it concerns, if not the whole sandbox.
pub(crate) type Notification = (Option<CallId>, Result<Event>);

/// What a finished sandbox or call used, and what held it.
pub(crate) struct Summary {
    pub out_of_memory: bool,
    /// Of a call: whether it was the runtime around the guest that ran out, which ends the sandbox.
    pub is_fatal: bool,
    /// Whether the command was seen to want a network that it does not have.
    pub has_tried_network: bool,
    pub usage: Usage,
    pub enforced: Enforced,
    pub denials: Vec<Denial>,
    pub warnings: Vec<String>,
    /// How the runtime around a guest failed, if it did.
    pub failure: Option<Error>,
    /// Whether it was ended before all its output and changes had reached the host.
    pub is_cut_off: bool,
}

/// Starts `plan`. Whatever becomes of the supervisor, the sandbox ends itself by `expiry`.
pub(crate) fn launch(
    prefork: Prefork,
    plan: &Plan,
    stdio: Stdio,
    expiry: Instant,
) -> Result<Running<'_>> {
    match plan.tier {
        Tier::Process => process::launch(plan, stdio, expiry).map(Running::from),
        Tier::Container => container::launch_with(prefork, plan, stdio, expiry).map(Running::from),
        Tier::Gvisor => gvisor::launch(plan, stdio, expiry).map(Running::from),
        Tier::Firecracker => firecracker::launch(plan, stdio, expiry).map(Running::from),
    }
}

/// Never returns in a process that has been started as a guest's agent.
pub(crate) fn serve_if_guest(name: &std::ffi::OsStr) {
    gvisor::guest::serve_if_asked(name);
    if name == agentbox_image::GUEST_INIT {
        firecracker::guest::serve_if_init();
    }
}

/// How long a sandbox of this tier gets to kill what is in it, before it is given up on.
pub(crate) fn patience(tier: Tier) -> Duration {
    match tier {
        Tier::Process | Tier::Container => Duration::from_millis(200),
        Tier::Gvisor | Tier::Firecracker => GUESTS_PATIENCE,
    }
}
