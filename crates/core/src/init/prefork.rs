//! An `init` that is forked before its plan is made, and builds the base of the root meanwhile.
//!
//! It takes the same steps as any other, and gets the rest of the plan in one message on the way.

use std::{
    convert::Infallible,
    fs::File,
    io::{self, Write},
    os::fd::OwnedFd,
    time::{Duration, Instant},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use rustix::thread::CpuSet;
use serde::{Deserialize, Serialize};

use super::{Init, Stdio, Supervised, TerminalSettings, container::Container};
use crate::{
    confine::{
        command::Command, entry::Keyring, identity::HostUser, landlock::Abi, procfs::Procfs,
    },
    error::{Result, Step},
    plan::{Plan, Remainder, Rlimit},
    seccomp::{Extras, Program},
    sys::{self, channel::Channel},
};

/// What another `init` inherits from the supervisor. It comes with the trees that only the caller
/// can open, then the `tasks` file of each v1 cgroup, and last the pipes, if there is no terminal.
#[derive(Serialize, Deserialize)]
pub struct Launch {
    pub plan: Remainder,
    /// For each of the plan's mounts, whether its tree comes with this.
    pub is_opened: Vec<bool>,
    pub cgroups: usize,
    pub terminal: Option<TerminalSettings>,
    pub rlimits: Vec<Rlimit>,
    pub cores: Option<u64>,
    /// From [`Launch::encode`].
    pub filter: String,
    pub extras: Extras,
    /// The sandbox ends itself after this long.
    pub expiry: Duration,
}

impl Launch {
    pub fn encode(filter: &Program) -> String {
        BASE64_STANDARD.encode(filter.to_bytes())
    }
}

/// What the supervisor knows at the fork.
pub struct Preforked<'a> {
    pub base: &'a Plan,
    pub procfs: Procfs,
    pub user: HostUser,
    pub landlock: Abi,
    /// The cores that the caller may use. The first message says whether the supervisor has moved
    /// us off one of them, which it does only if they are known.
    pub cores: Option<CpuSet>,
}

impl Preforked<'_> {
    pub fn run(self, channel: &Channel) -> Result<Infallible> {
        let Self { base, procfs, user, landlock, cores } = self;
        if let ((true, _), Some(cores)) = (hear(channel)?, cores) {
            sys::process::take_back(&cores).step("take the caller's CPU affinity")?;
        }
        let keyring = Keyring::under(&base.seccomp);
        // It was born in its v2 cgroup, and the v1 cgroups are yet to be made.
        let container = Container::without_network(base, procfs, user, landlock, &|| Ok(()))?;
        let mut begun = Supervised::begin(container, keyring, channel)?;
        let root = begun.steps.build_base(channel)?;

        let (launch, fds): (Launch, _) = hear(channel)?;
        let mut fds = fds.into_iter();
        let trees = launch.is_opened.iter().map(|&is_opened| is_opened.then(|| fds.next())?);
        begun.steps.user.opened.mounts = trees.collect();
        join_cgroups(&Vec::from_iter(fds.by_ref().take(launch.cgroups).map(File::from)))?;
        let stdio = Stdio::from_parts(launch.terminal, fds.collect())?;
        let filter = BASE64_STANDARD.decode(launch.filter).map_err(io::Error::other);
        let filter = Program::from_bytes(&filter.step("read the system call filter")?);
        let of_base = launch.plan.of_base.clone();
        let plan = launch.plan.add_to(base);

        let command = Command::new(launch.rlimits, launch.cores, filter, &launch.extras);
        let init = Init {
            invocation: plan.invocation(),
            command: command.labelled_as(&plan.process.attributes),
            tracer: None,
            keyring,
            stdio,
            expiry: Instant::now() + launch.expiry,
        };
        begun.steps.resume(&plan, root, of_base);
        init.finish(begun)
    }
}

/// Exits if the supervisor has gone.
fn hear<T: serde::de::DeserializeOwned>(channel: &Channel) -> Result<(T, Vec<OwnedFd>)> {
    Ok(channel.receive_with().step("hear the supervisor")?.unwrap_or_else(|| sys::process::exit(1)))
}

/// Moves the calling process, which has one thread, into the v1 cgroups of these `tasks` files.
///
/// A thread that moves itself spares the kernel a global lock, and its wait of some milliseconds.
pub fn join_cgroups(tasks: &[File]) -> Result<()> {
    tasks.iter().try_for_each(|mut tasks| tasks.write_all(b"0")).step("join the sandbox's cgroups")
}
