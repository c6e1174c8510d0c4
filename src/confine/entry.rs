//! The one routine by which a process enters a container, whoever launched it.
//!
//! The container tier, the jail of runsc and an OCI container's processes all take these steps in
//! this order. The filter follows, with `execve`, in [`super::command`].

use nix::sys::signal::SigSet;
use rustix::process::{DumpableBehavior, set_dumpable_behavior, setsid};

use super::{attributes, landlock::Rules, namespaces, privileges, procfs::Procfs, rootfs};
use crate::{
    error::{Result, Step},
    plan::Plan,
    sabotage::omits,
    sys::{self, signal::Mask},
};

/// The two steps in which launchers differ, since they talk to different parents.
pub(crate) trait Launcher {
    /// Joins the cgroups, and takes the ids with which set-up runs.
    fn settle_in(&mut self, procfs: &Procfs) -> Result<()>;

    /// Moves into the root, adds a rule for what may be written there, and puts stdio in place.
    fn enter_root(&mut self, procfs: &Procfs, rules: &mut Rules) -> Result<()>;
}

/// For a process that has just been forked into the plan's namespaces. Returns a warning, if any.
pub(crate) fn confine<L>(
    plan: &Plan<L>,
    procfs: Procfs,
    mut rules: Rules,
    launcher: &mut impl Launcher,
) -> Result<Option<String>> {
    launcher.settle_in(&procfs)?;
    namespaces::shift_clocks(plan, &procfs)?;
    // Only now: the files in /proc of a process that is not dumpable belong to root.
    if !omits("non-dumpable") {
        set_dumpable_behavior(DumpableBehavior::NotDumpable).step("hide the launcher's memory")?;
    }
    if !omits("session") {
        setsid().step("leave the caller's session")?;
    }
    SigSet::all().set_as_mask().step("block signals")?;
    sys::signal::restore_all_defaults().step("reset signal dispositions")?;
    let warning = if omits("key-ring") { None } else { privileges::leave_keyring(plan)? };
    namespaces::configure(plan, &procfs)?;

    launcher.enter_root(&procfs, &mut rules)?;

    attributes::apply(&plan.process.attributes, &procfs)?;
    drop(procfs);
    // Root may enter a directory that the process's own user could not, and now and then the reverse.
    let is_there = plan.process.attributes.login.is_some()
        && rootfs::change_directory(&plan.process.cwd).is_ok();
    privileges::assume(&plan.process, plan.setup.filter.is_some())?;
    if !is_there {
        rootfs::change_directory(&plan.process.cwd)?;
    }
    if !omits("landlock") {
        rules.enforce()?;
    }
    Ok(warning)
}
