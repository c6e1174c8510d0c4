//! New namespaces, and why a host may refuse them.

use std::{io, os::fd::BorrowedFd};

use super::procfs::Procfs;
use crate::{
    error::{Error, Result},
    plan::Namespace,
    sys::process::{Forked, fork_into},
};

fn clone_flag(namespace: Namespace) -> libc::c_int {
    match namespace {
        Namespace::User => libc::CLONE_NEWUSER,
        Namespace::Mount => libc::CLONE_NEWNS,
        Namespace::Pid => libc::CLONE_NEWPID,
        Namespace::Ipc => libc::CLONE_NEWIPC,
        Namespace::Uts => libc::CLONE_NEWUTS,
        // It is rooted where its first process is, and that one has yet to join its v1 cgroups.
        Namespace::Cgroup => 0,
        // The slowest by far, so it is made on another core meanwhile.
        Namespace::Network => 0,
    }
}

/// Forks into all of `namespaces` but the cgroup and network ones, which the child enters later.
pub(crate) fn fork(
    namespaces: &[Namespace],
    cgroup: Option<BorrowedFd>,
    procfs: &Procfs,
) -> Result<Forked> {
    let flags = namespaces.iter().copied().map(clone_flag).fold(0, |all, flag| all | flag);
    fork_into(flags, cgroup)
        .map_err(|cause| refusal("create the sandbox's namespaces", cause, procfs))
}

/// A failure of the first steps in a user namespace, with the host's setting that explains it.
pub(crate) fn refusal(step: &str, cause: io::Error, procfs: &Procfs) -> Error {
    let is = |setting: &str, value: &str| {
        procfs.read(&format!("sys/{setting}")).is_ok_and(|text| text.trim() == value)
    };
    let remedy = match cause.raw_os_error() {
        Some(libc::ENOSPC) => {
            "raise the sysctls user.max_user_namespaces and user.max_*_namespaces"
        }
        Some(libc::EAGAIN | libc::ENOMEM) => {
            "the caller is at its limit of processes or memory; end some"
        }
        _ if is("kernel/apparmor_restrict_unprivileged_userns", "1") => {
            "AppArmor restricts user namespaces here; give agentbox a profile with the `userns` permission"
        }
        _ if is("kernel/unprivileged_userns_clone", "0") => {
            "set the sysctl kernel.unprivileged_userns_clone to 1"
        }
        _ => "this host, or the container or chroot around the caller, must allow user namespaces",
    };
    Error::setup(format!("cannot {step}")).caused_by(cause).with_remedy(remedy)
}
