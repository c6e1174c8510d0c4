//! Forks a container's `init` before its plan is made, so that the two work side by side.
//!
//! That `init` is used only if the finished plan gives the same sandbox through it. Otherwise it is
//! killed, and another is forked as on any tier.

use std::{
    fs::File,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    time::{Duration, Instant},
};

use agentbox_core::{
    confine::{
        entry::Keyring,
        identity::{self, HostUser},
        landlock::Abi,
        namespaces,
        procfs::Procfs,
    },
    error::{Result, Step},
    init::{
        Stdio, confined,
        prefork::{Launch, Preforked},
        protocol::ToInit,
    },
    plan::{Plan, Remainder},
    seccomp::{Extras, Program},
    sys::{
        self,
        channel::{Channel, MAX_DESCRIPTORS},
        process::{Child, Forked},
    },
};
use agentbox_host::{
    Host,
    cgroup::{self, Cgroups},
};
use agentbox_policy::Layers;
use rustix::{event::PollFlags, thread::sched_getaffinity};

use crate::tier::native::{
    Running,
    limits::Limiter,
    start::{Prepared, give_pipes},
};

/// The pipes, and a `tasks` file for each controller.
const OTHER_DESCRIPTORS: usize = 6;

/// By default, no `init` has been forked. A failure is kept for the launch, since an error in the
/// plan is the one that the caller should hear of first.
#[derive(Default)]
pub(crate) struct Prefork(pub(super) Option<Result<Waiting>>);

/// An `init` that waits for the rest of its plan. Dropping it kills it.
pub(super) struct Waiting {
    init: Child,
    channel: Channel,
    base: Plan,
    user: HostUser,
    landlock: Abi,
    /// The host's table of mounts, of which `init` has a copy.
    mountinfo: File,
    /// Made before the fork where `init` has to be born in them, with their warnings.
    cgroups: Option<(Cgroups, Vec<String>)>,
}

impl Prefork {
    /// Must be called in a process with one thread, which goes on to supervise the sandbox.
    pub(crate) fn start(layers: &Layers, host: &Host) -> Self {
        Self(agentbox_policy::base_plan(layers, host).map(Waiting::fork))
    }
}

impl Waiting {
    fn fork(mut base: Plan) -> Result<Self> {
        agentbox_core::sabotage::weaken(&mut base);
        let procfs = Procfs::open()?;
        let (user, landlock) = (identity::expected(&procfs)?, Abi::best());
        let mut warnings = Vec::new();
        let create = || Limiter::create_cgroups(&base, &procfs, &mut warnings);
        let cgroups = cgroup::is_unified().then(create).transpose()?;
        let mountinfo = procfs.open_file("self/mountinfo").step("open /proc/self/mountinfo")?;
        let cores = sched_getaffinity(None).ok();
        // If the caller ignores it, the kernel throws our children's statuses away.
        sys::signal::restore_default(libc::SIGCHLD).step("take over signals")?;
        let (channel, inits_channel) = Channel::pair().step("create a socket pair")?;
        let born_in = cgroups.as_ref().and_then(Cgroups::clone_target);
        let Forked::Parent(init) = namespaces::fork(&base.namespaces, born_in, &procfs)? else {
            // Or the child would never see the supervisor's end close.
            drop(channel);
            let preforked = Preforked { base: &base, procfs, user, landlock, cores };
            confined::serve(&inits_channel, || preforked.run(&inits_channel))
        };
        let is_moved = cores.is_some() && sys::process::keep_off_our_core(init.pid);
        let cgroups = cgroups.map(|cgroups| (cgroups, warnings));
        let waiting = Self { init, channel, base, user, landlock, mountinfo, cgroups };
        waiting.send(&is_moved, &[])?;
        if waiting.user.is_mapped_by_parent() {
            let Self { init, base, user, .. } = &waiting;
            user.map(base.process.user, Some(init.pid), &procfs).step("map the sandbox's user")?;
            waiting.send(&ToInit::Mapped, &[])?;
        }
        Ok(waiting)
    }

    /// The ABI under which it makes its rules, and which the result must therefore name.
    pub(super) fn landlock(&self) -> Abi {
        self.landlock
    }

    /// Returns the cgroups for `plan`. With them comes this `init` and what it has to be sent, if it
    /// can become that sandbox.
    pub(super) fn fit(
        mut self,
        plan: &Plan,
        user: &HostUser,
        procfs: &Procfs,
        warnings: &mut Vec<String>,
    ) -> Result<(Cgroups, Option<(Self, Remainder)>)> {
        let (cgroups, is_in_reach) = match self.cgroups.take_if(|_| self.base.limits == plan.limits)
        {
            Some((cgroups, mut earlier)) => {
                warnings.append(&mut earlier);
                (cgroups, true)
            }
            None => {
                let cgroups = Limiter::create_cgroups(plan, procfs, warnings)?;
                let is_joinable = cgroups.clone_target().is_none();
                (cgroups, is_joinable)
            }
        };
        // Looking at a grant can set off an automount, which `init` would not have.
        let have_mounts_changed =
            sys::poll::is_ready(&self.mountinfo, PollFlags::PRI, Some(Duration::ZERO));
        let fits = is_in_reach
            && !have_mounts_changed
            && Keyring::under(&plan.seccomp) == Keyring::under(&self.base.seccomp)
            && (user.role, user.ids) == (self.user.role, self.user.ids)
            && user.opened.mounts.iter().flatten().count() + OTHER_DESCRIPTORS <= MAX_DESCRIPTORS;
        let remainder = Remainder::of(plan, &self.base).filter(|_| fits);
        Ok((cgroups, remainder.map(|remainder| (self, remainder))))
    }

    /// Sends `init` all that it lacks.
    pub(super) fn launch<'a>(
        self,
        prepared: Prepared<'a>,
        (remainder, trees): (Remainder, &[Option<OwnedFd>]),
        (filter, extras): (Program, Extras),
        stdio: Stdio,
        expiry: Instant,
    ) -> Result<Running<'a>> {
        // As a local, it is dropped before the cgroups.
        let this = self;
        let Prepared { plan, limiter, .. } = &prepared;
        give_pipes(&stdio, prepared.other_user)?;
        let (terminal, pipes) = stdio.into_parts();
        let tasks = limiter.cgroups.task_files();
        let launch = Launch {
            plan: remainder,
            is_opened: trees.iter().map(Option::is_some).collect(),
            cgroups: tasks.len(),
            terminal,
            rlimits: limiter.rlimits(plan),
            cores: limiter.cores(),
            filter: Launch::encode(&filter),
            extras,
            expiry: expiry.saturating_duration_since(Instant::now()),
        };
        let fds = trees.iter().flatten().map(AsFd::as_fd).chain(tasks.iter().map(AsFd::as_fd));
        this.send(&launch, &Vec::from_iter(fds.chain(pipes.iter().map(AsFd::as_fd))))?;
        Ok(Running::new(prepared, filter, this.init, this.channel))
    }

    fn send(&self, message: &impl serde::Serialize, fds: &[BorrowedFd]) -> Result<()> {
        self.channel.send_unless_gone(message, fds).step("reach the sandbox's init")
    }
}
