//! The sequence by which a sandbox's first process is forked with its plan, on any tier.

use std::{convert::Infallible, os::fd::BorrowedFd};

use agentbox_core::{
    error::{Result, Step},
    init::{Init, Stdio, confined, tracer::Tracer},
    plan::{Ids, Plan},
    report::Enforced,
    sys::{channel::Channel, process::Forked},
};
use agentbox_host::{Host, cgroup::Cgroups};
use agentbox_policy::private_home::PrivateHome;
use rustix::{
    fs::fchown,
    process::{Gid, Uid},
};

use super::{Running, limits::Limiter};

/// What a tier settles before `init` is forked.
pub(crate) struct Prepared<'a> {
    pub plan: &'a Plan,
    pub limiter: Limiter,
    /// Who the command is to the host, if not the caller.
    pub other_user: Option<Ids>,
    pub enforced: Enforced,
    pub warnings: Vec<String>,
}

/// The two sides of the fork.
#[expect(clippy::large_enum_variant, reason = "it is taken apart as soon as it is returned")]
pub(crate) enum Side<'a> {
    Supervisor(Running<'a>),
    Sandbox(Child),
}

pub(crate) struct Child {
    init: Init,
    limiter: Limiter,
    channel: Channel,
}

impl<'a> Prepared<'a> {
    /// `fork` gets the cgroup in which the process is to be born, if there is one.
    pub(crate) fn start(
        self,
        init: Init,
        fork: impl FnOnce(Option<BorrowedFd>) -> Result<Forked>,
    ) -> Result<Side<'a>> {
        give_pipes(&init.stdio, self.other_user)?;
        let (channel, inits_channel) = Channel::pair().step("create a socket pair")?;
        // The child drops the supervisor's end too, or would never see that one close.
        Ok(match fork(self.limiter.cgroups.clone_target())? {
            Forked::Child => {
                Side::Sandbox(Child { init, limiter: self.limiter, channel: inits_channel })
            }
            Forked::Parent(child) => {
                Side::Supervisor(Running::new(self, init.command.filter(), child, channel))
            }
        })
    }
}

impl Child {
    /// Tells the supervisor if `work` fails, and exits.
    pub(crate) fn run(
        self,
        work: impl FnOnce(Init, &Cgroups, &Channel) -> Result<Infallible>,
    ) -> ! {
        let Self { init, limiter, channel } = self;
        confined::serve(&channel, || work(init, &limiter.cgroups, &channel))
    }
}

/// One for a plan with `--explain`.
pub(crate) fn tracer(plan: &Plan) -> Option<Tracer> {
    plan.explain.then(|| {
        let home = PrivateHome::new(plan, &Host::observe());
        Tracer::new(plan, move |path| home.place_of(path).is_some())
    })
}

/// Opening /dev/stdout is checked against the pipe's owner.
pub(crate) fn give_pipes(stdio: &Stdio, to: Option<Ids>) -> Result<()> {
    let (Stdio::Pipes(pipes), Some(Ids { uid, gid })) = (stdio, to) else { return Ok(()) };
    let (uid, gid) = (Some(Uid::from_raw(uid)), Some(Gid::from_raw(gid)));
    pipes.iter().try_for_each(|pipe| fchown(pipe, uid, gid)).step("hand over the command's pipes")
}
