//! The command's reaper: gives up what privilege it has, then starts the command.

use std::time::Instant;

use rustix::process::{getpid, set_child_subreaper, setsid};

use crate::{
    confine::{
        attributes, cgroup::Cgroups, command::Command, landlock::Rules, privileges, procfs::Procfs,
        rootfs,
    },
    error::{Result, Step},
    plan::{Ids, Plan},
    sys::channel::Channel,
    tier::{
        Stdio,
        native::{
            confined::{self, Confined, install_stdio},
            die_with_supervisor,
            protocol::hand_over,
            tracer::Tracer,
        },
    },
};

pub(super) struct Init<'a> {
    pub plan: &'a Plan,
    pub procfs: Procfs,
    /// Who the command is, if not the caller.
    pub stranger: Option<Ids>,
    pub cgroups: &'a Cgroups,
    /// The domain that the calls of a sandbox that stays have in common.
    pub calls: Option<Rules>,
    pub command: Command,
    pub tracer: Option<Tracer>,
    pub stdio: Stdio,
    pub expiry: Instant,
}

impl Init<'_> {
    pub(super) fn run(self, channel: &Channel) -> ! {
        confined::serve(channel, || {
            let plan = self.plan;
            self.confine(channel)?.carry_out(plan, channel)
        })
    }

    fn confine(self, channel: &Channel) -> Result<Confined> {
        let Self { plan, procfs, stranger, cgroups, calls, command, tracer, stdio, expiry } = self;
        cgroups.join()?;
        // Not the warden's, whose process group the command could otherwise join.
        setsid().step("start a session")?;
        set_child_subreaper(Some(getpid())).step("become the command's reaper")?;
        attributes::apply(&plan.process.attributes, &procfs)?;
        drop(procfs);
        // The new user may be unable to get there, as `nobody` is to a project in /root.
        let is_there = rootfs::change_directory(&plan.process.cwd).is_ok();
        privileges::renounce(stranger)?;
        die_with_supervisor(channel)?;
        if !is_there {
            rootfs::change_directory(&plan.process.cwd)?;
        }
        let mut handles = Vec::new();
        let terminal = install_stdio(stdio, &mut handles)?;
        hand_over(channel, handles)?;
        calls.map_or(Ok(()), Rules::enforce)?;
        Ok(Confined {
            command,
            variables: Vec::new(),
            socket_requests: None,
            tracer,
            terminal,
            warnings: Vec::new(),
            expiry,
        })
    }
}
