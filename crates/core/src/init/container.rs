//! The steps of an `init` that has namespaces and a root of its own.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
};

use rustix::fs::{Mode, OFlags, openat};

use super::{
    Entered, Steps,
    protocol::{FromInit, Handle, ToInit},
};
use crate::{
    confine::{
        entry,
        identity::HostUser,
        landlock::{Abi, Restriction, Rules},
        namespaces,
        procfs::Procfs,
        rootfs::{self, Rootfs, Unfinished},
        users,
    },
    error::{Error, Result, Step, unless_missing},
    network::inside,
    plan::{Namespace, Plan},
    sys::{self, channel::Channel, net::PendingNetwork},
};

const NETWORK_STEP: &str = "create a network namespace";

/// When the process that has taken these steps exits, the kernel kills every other in the sandbox.
pub struct Container<'a> {
    plan: &'a Plan,
    pub procfs: Procfs,
    pub user: HostUser,
    join_cgroups: &'a dyn Fn() -> Result<()>,
    rules: Rules,
    network: Option<PendingNetwork>,
    /// What a preforked `init` has built, and the indices of those mounts in the plan.
    begun: Option<(Unfinished, Vec<usize>)>,
}

impl<'a> Container<'a> {
    /// For a process that [`namespaces::fork`] has just made.
    pub fn new(
        plan: &'a Plan,
        procfs: Procfs,
        user: HostUser,
        landlock: Abi,
        join_cgroups: &'a dyn Fn() -> Result<()>,
    ) -> Result<Self> {
        let mut container = Self::without_network(plan, procfs, user, landlock, join_cgroups)?;
        if plan.namespaces.contains(&Namespace::Network) {
            container.start_network()?;
        }
        Ok(container)
    }

    /// As [`Self::new`], for a process that goes on to [`Self::build_base`].
    pub(super) fn without_network(
        plan: &'a Plan,
        procfs: Procfs,
        user: HostUser,
        landlock: Abi,
        join_cgroups: &'a dyn Fn() -> Result<()>,
    ) -> Result<Self> {
        let rules = Rules::new(landlock, Restriction::Everything)?;
        Ok(Self { plan, procfs, user, join_cgroups, rules, network: None, begun: None })
    }

    fn start_network(&mut self) -> Result<()> {
        let refusal = |cause| namespaces::refusal(NETWORK_STEP, cause, &self.procfs);
        self.network = Some(PendingNetwork::start().map_err(refusal)?);
        Ok(())
    }

    /// For a plan that is only a base: does what need not wait for the rest of it.
    ///
    /// The network namespace is made on the first core that falls idle: the supervisor's once it has
    /// sent the plan, or else ours at the end. Any sooner, it would hold up one of the two.
    pub(super) fn build_base(&mut self, channel: &Channel) -> Result<Unfinished> {
        const MOUNTS_BETWEEN_LOOKS: usize = 8;
        // This takes nothing from the capabilities that set-up holds.
        sys::security::narrow_bounding_set(self.plan.process.capabilities.bounding)
            .map_err(|cause| namespaces::refusal("clear the bounding set", cause, &self.procfs))?;
        let mut root = rootfs::begin(self.plan, &mut self.rules)?;
        let mut lacks_network = self.plan.namespaces.contains(&Namespace::Network);
        let count = self.plan.mounts.len();
        for first in (0..count).step_by(MOUNTS_BETWEEN_LOOKS) {
            let indices = first..count.min(first + MOUNTS_BETWEEN_LOOKS);
            root = rootfs::extend(root, self.plan, indices, &mut self.rules)?;
            if lacks_network && channel.is_readable() {
                self.start_network()?;
                lacks_network = false;
            }
        }
        if lacks_network {
            sys::net::enter_new_network()
                .map_err(|errno| namespaces::refusal(NETWORK_STEP, errno.into(), &self.procfs))?;
        }
        Ok(root)
    }

    /// Goes on with the whole plan, in which the mounts of `root` have the indices `of_base`.
    pub(super) fn resume(&mut self, plan: &'a Plan, root: Unfinished, of_base: Vec<usize>) {
        (self.plan, self.begun) = (plan, Some((root, of_base)));
    }

    /// Moves into the root that `shown` describes, and into the network namespace. Returns the
    /// handles that the supervisor needs of any root, and the sandbox's `/proc`.
    pub fn enter(&mut self, shown: &Plan, channel: &Channel) -> Result<(Entered, OwnedFd)> {
        let opened = std::mem::take(&mut self.user.opened);
        let Rootfs { proc, covers, scratch, recorded, warnings } = match self.begun.take() {
            Some((root, of_base)) => rootfs::finish(root, &of_base, shown, opened, &mut self.rules),
            None => rootfs::enter(shown, opened, &mut self.rules),
        }?;
        let joined = self.network.take().map_or(Ok(()), PendingNetwork::enter);
        joined.map_err(|cause| namespaces::refusal(NETWORK_STEP, cause, &self.procfs))?;
        // In a sandbox that stays, the user can add a secret or a setting between two calls.
        if shown.has_protections() || shown.lifetime.is_some() && shown.workspace.is_some() {
            let fds =
                open_for_guard_watcher(&proc, covers).step("open the sandbox's namespaces")?;
            channel
                .send_with(&FromInit::GuardWatcher, &fds.each_ref().map(AsFd::as_fd))
                .step("reach the supervisor")?;
        }
        let scratch = scratch.into_iter().map(|(index, fd)| (Handle::Scratch(index), fd));
        let handles = scratch.chain(recorded.into_iter().map(|fd| (Handle::Overlay, fd))).collect();
        Ok((Entered { handles, warnings, ..Entered::default() }, proc))
    }

    /// The first steps that need a capability.
    pub fn configure(&self) -> Result<()> {
        namespaces::configure(&self.plan.namespaces, &self.plan.hostname, &self.procfs)
    }
}

impl Steps for Container<'_> {
    fn join_cgroups_and_set_ids(&mut self, channel: &Channel) -> Result<()> {
        let Self { plan, procfs, user, join_cgroups, .. } = self;
        join_cgroups()?;
        if user.is_mapped_by_parent() {
            let Some(ToInit::Mapped) = channel.receive().step("reach the supervisor")? else {
                return Err(Error::setup("the supervisor did not map the sandbox's user"));
            };
        } else {
            let mapped = user.map(plan.process.user, None, procfs);
            mapped.map_err(|cause| namespaces::refusal("map the sandbox's user", cause, procfs))?;
        }
        user.set_ids(plan.process.user)
    }

    fn enter_root(&mut self, channel: &Channel) -> Result<Entered> {
        let plan = self.plan;
        self.configure()?;
        let (mut entered, proc) = self.enter(plan, channel)?;
        entered.listen_sockets = inside::open(&plan.network, plan.strict)?;
        let handles = &mut entered.handles;
        let segments = unless_missing(sys::fs::open_beneath(&proc, "sysvipc/shm", OFlags::RDONLY));
        let segments = segments.step("open /proc/sysvipc/shm")?;
        handles.extend(segments.map(|file| (Handle::SharedSegments, file.into())));
        if !plan.network.is_on() {
            // They serve only for a hint.
            let counters = sys::fs::open_beneath(&proc, "self/net/snmp", OFlags::RDONLY).ok();
            handles.extend(counters.map(|file| (Handle::NetworkCounters, file.into())));
        }
        // An overlay with a layer on the host's disk must be gone before that is used again.
        if plan.recording.is_none() && !plan.has_writable_root() {
            let mounts =
                openat(&proc, "self/ns/mnt", OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty());
            handles.push((Handle::Mounts, mounts.step("open the mount namespace")?));
        }
        handles.push((Handle::Proc, proc));
        if plan.has_writable_root() {
            handles.push((Handle::Root, sys::fs::open_exact("/".as_ref()).step("open the root")?));
        }
        if plan.writes_to_host() {
            handles.extend(self.rules.share()?.map(|rules| (Handle::Rules, rules)));
        }
        Ok(entered)
    }

    fn drop_privileges(self) -> Result<()> {
        let launching = self.user.has_range.then(|| users::launcher_of(&self.plan.process));
        let process = launching.as_ref().unwrap_or(&self.plan.process);
        entry::become_user(process, self.procfs, self.rules, false)
    }
}

/// What the supervisor needs to keep guards and masks in place, in the order in which it takes them.
fn open_for_guard_watcher(proc: &OwnedFd, covers: OwnedFd) -> io::Result<[OwnedFd; 5]> {
    let open = |path: &str| openat(proc, path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty());
    let root = sys::fs::open_exact("/".as_ref())?;
    Ok([root, covers, open("self/ns/user")?, open("self/ns/mnt")?, open("self/mountinfo")?])
}
