//! What the supervisor and `init` say to each other. The command has no end of this channel.

use serde::{Deserialize, Serialize};

use crate::{
    error::Error,
    net::Door,
    policy::explain::Attempt,
    tier::{End, Order},
};

#[derive(Serialize, Deserialize)]
pub(super) enum ToInit {
    /// The id maps are written.
    Mapped,
    Order(Order),
}

#[derive(Serialize, Deserialize)]
pub(super) enum FromInit {
    /// Comes with one descriptor for each entry.
    Handles(Vec<Handle>),
    /// Comes with the descriptors that the sentry needs.
    Sentry,
    Attempted(Attempt),
    Started {
        warnings: Vec<String>,
    },
    Failed(Error),
    Stopped,
    Ended(End),
    Expired,
}

/// A window into the sandbox that only a process inside can open.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) enum Handle {
    Proc,
    /// `/proc/sysvipc/shm`, which lists the segments of the namespace that opened it.
    SharedSegments,
    /// A tmpfs, by its index among the plan's mounts.
    Scratch(usize),
    Terminal,
    Listener,
    Door(Door),
}
