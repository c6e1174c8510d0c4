//! Moves into a finished root, and to a directory in it.

use std::{os::fd::OwnedFd, path::Path};

use rustix::{
    fs::{self, OFlags, ResolveFlags},
    io::Errno,
    mount::{MountPropagationFlags, UnmountFlags, mount_change, unmount},
    process::{fchdir, pivot_root},
};

use crate::{
    error::{Result, Step},
    sys::{self, fs::open_exact},
};

/// Makes `root` the root, and detaches the old one, whose mounts may still be peers of the host's.
pub fn pivot_into(root: &OwnedFd, has_peers: bool) -> Result<()> {
    let old_root =
        has_peers.then(|| open_exact("/".as_ref())).transpose().step("open the host's root")?;
    // With both arguments the same, the old root ends up on top of the new, and needs no directory.
    fchdir(root).and_then(|()| pivot_root(".", ".")).step("pivot into the sandbox's root").map_err(|error| {
        error.with_remedy("the caller's root must be a mount of its own, which an initramfs or a chroot is not")
    })?;
    if let Some(old_root) = old_root {
        // Or the unmount would reach the host too.
        fchdir(old_root)
            .and_then(|()| {
                mount_change(".", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)
            })
            .step("part from the host's mounts")?;
    }
    unmount(".", UnmountFlags::DETACH).step("detach the host's root")
}

/// Changes to `dir`, which no descriptor's link may lead out of the root.
pub fn change_directory(dir: &Path) -> Result<()> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    sys::fs::open_resolving(fs::CWD, dir, flags, ResolveFlags::NO_MAGICLINKS)
        .and_then(fchdir)
        .and_then(|()| rustix::process::getcwd(Vec::new()))
        // The kernel's answer for a directory outside the root starts with "(unreachable)".
        .and_then(|cwd| if cwd.as_bytes().starts_with(b"/") { Ok(()) } else { Err(Errno::XDEV) })
        .step(format_args!("start in {}", dir.display()))
        .map_err(|error| {
            error.with_remedy("give -w, or a bundle's process.cwd, a directory that exists inside")
        })
}
