//! The one routine through which every process goes that is confined from its birth.
//!
//! The `init` of each tier, runsc, the VMM and an OCI container's processes all take these steps in
//! this order. The filter follows, with `execve`, in [`super::command`].
//! The gateway and the opener execute nothing, and come through [`confine_helper`].

use std::{ffi::CStr, os::fd::BorrowedFd};

use nix::sys::signal::SigSet;
use rustix::{
    process::{DumpableBehavior, set_dumpable_behavior},
    thread::set_no_new_privs,
};

use super::{label, landlock::Rules, privileges, procfs::Procfs, rootfs};
use crate::{
    error::{Result, Step, describe},
    plan::{Process, Seccomp},
    sabotage::omits,
    sys::{self, signal::Mask},
};

/// The steps in which one kind of confined process differs from another.
pub trait Launcher {
    type Output;

    /// What a warning calls the process.
    const NAME: &str = "the command";

    /// Joins the cgroups, and takes the ids with which set-up runs.
    fn join_cgroups_and_set_ids(&mut self) -> Result<()> {
        Ok(())
    }

    /// Moves into the root, and puts stdio in place.
    fn enter_root(&mut self) -> Result<()> {
        Ok(())
    }

    /// Gives up whatever only set-up needed.
    fn drop_privileges(self) -> Result<Self::Output>;
}

/// What becomes of the caller's session key ring.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Keyring {
    /// It is not the caller's, or the engine has asked to keep it.
    Keep,
    Leave,
    /// The filter refuses the calls that use keys, so a failure is only a warning. A user may have no
    /// more than 200 keys, and a container around us may refuse the call.
    LeaveOrWarn,
    /// As [`Self::LeaveOrWarn`], but with no warning for `EPERM`. The process tier and its helpers are
    /// meant for use in containers, which usually refuse `keyctl`.
    LeaveUnlessRefused,
}

impl Keyring {
    pub fn under(seccomp: &Seccomp) -> Self {
        if seccomp.profile.is_none() && seccomp.allow.is_empty() {
            Self::LeaveOrWarn
        } else {
            Self::Leave
        }
    }

    /// Returns a warning if the caller's has to stay.
    fn apply(self, name: &str) -> Result<Option<String>> {
        if self == Self::Keep || omits("key-ring") {
            return Ok(None);
        }
        let Err(error) = sys::security::join_new_keyring() else { return Ok(None) };
        match (self, error.raw_os_error()) {
            (_, Some(libc::ENOSYS)) | (Self::LeaveUnlessRefused, Some(libc::EPERM)) => Ok(None),
            (Self::Leave, _) => Err(error).step("leave the caller's key ring"),
            _ => Ok(Some(format!(
                "{name} keeps the caller's key ring, behind the system call filter: {}",
                describe(&error)
            ))),
        }
    }
}

/// For a process that has just been forked. Also returns a warning, if there is one.
pub fn confine<L: Launcher>(
    mut launcher: L,
    keyring: Keyring,
) -> Result<(L::Output, Option<String>)> {
    let warning = begin(&mut launcher, keyring)?;
    Ok((finish(launcher)?, warning))
}

/// The first half of [`confine`]. A preforked `init` gets its plan between the two.
pub(crate) fn begin<L: Launcher>(launcher: &mut L, keyring: Keyring) -> Result<Option<String>> {
    launcher.join_cgroups_and_set_ids()?;
    // Only now, because the id maps of a process that is not dumpable can be written only by root.
    leave_caller()?;
    keyring.apply(L::NAME)
}

pub(crate) fn finish<L: Launcher>(mut launcher: L) -> Result<L::Output> {
    launcher.enter_root()?;
    launcher.drop_privileges()
}

/// For a forked process that serves a sandbox and executes nothing. `prepare` takes what it needs of
/// the host and then drops its privileges. After that it has no environment, and no descriptor but `keep`.
pub fn confine_helper<T>(
    title: &CStr,
    keep: &[BorrowedFd],
    prepare: impl FnOnce() -> Result<T>,
) -> Result<(T, Option<String>)> {
    confine(Helper { title, keep, prepare }, Keyring::LeaveUnlessRefused)
}

struct Helper<'a, F> {
    title: &'a CStr,
    keep: &'a [BorrowedFd<'a>],
    prepare: F,
}

// It stays in the supervisor's cgroups, and has no root of its own.
impl<T, F: FnOnce() -> Result<T>> Launcher for Helper<'_, F> {
    type Output = T;

    const NAME: &'static str = "a helper of the sandbox";

    fn drop_privileges(self) -> Result<T> {
        let prepared = (self.prepare)()?;
        sys::process::scrub_argv_and_environ(self.title);
        sys::process::close_all_from(0, self.keep).step("close the caller's descriptors")?;
        set_no_new_privs(true).step("set no_new_privs").map(|()| prepared)
    }
}

/// Hides this process's memory, and leaves the caller's session and signal state.
pub fn leave_caller() -> Result<()> {
    if !omits("non-dumpable") {
        set_dumpable_behavior(DumpableBehavior::NotDumpable).step("hide the launcher's memory")?;
    }
    if !omits("session") {
        sys::process::start_session().step("leave the caller's session")?;
    }
    SigSet::all().set_as_mask().step("block signals")?;
    sys::signal::restore_all_defaults().step("reset signal dispositions")
}

/// The last step in a root of one's own: the label, the working directory, ids, capabilities and
/// Landlock. With `loads_filter` and no `no_new_privs`, it keeps the `CAP_SYS_ADMIN` that seccomp needs.
pub fn become_user(
    process: &Process,
    procfs: Procfs,
    rules: Rules,
    loads_filter: bool,
) -> Result<()> {
    label::apply(&process.attributes, &procfs)?;
    // A working directory could otherwise lead through this descriptor to the host's `/proc`.
    drop(procfs);
    // Either root or the process's own user may be the only one who can enter it, so both try.
    let is_there =
        process.attributes.user_setup.is_some() && rootfs::change_directory(&process.cwd).is_ok();
    privileges::set_ids_and_capabilities(process, loads_filter)?;
    if !is_there {
        rootfs::change_directory(&process.cwd)?;
    }
    if omits("landlock") { Ok(()) } else { rules.enforce() }
}
