//! The mounts that take something back from a grant: masks, guards and pins.

use std::{io, os::fd::OwnedFd, path::Path};

use rustix::{
    fs::{self, OFlags, ResolveFlags},
    io::Errno,
};

use super::Builder;
use crate::{
    confine::mount::{self, NO_EXEC, NOSUID_NODEV},
    sys::fs::open_resolving,
};

/// How often the host may replace a file between our opening it and mounting on it.
const MAX_RACES: usize = 100;

impl Builder<'_> {
    /// Calls `cover` with what is at `target`. The host may be at work on it, and may have removed it.
    fn cover(
        &mut self,
        target: &Path,
        mut cover: impl FnMut(&mut Self, OwnedFd) -> io::Result<()>,
    ) -> io::Result<()> {
        for _ in 0..MAX_RACES {
            let place = match self.open(target) {
                Err(Errno::NOENT) => return Ok(()),
                place => place?,
            };
            match cover(self, place) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                covered => return covered,
            }
        }
        Err(Errno::BUSY.into())
    }

    pub(super) fn guard(&mut self, target: &Path) -> io::Result<()> {
        self.cover(target, |_, place| mount::seal_in_place(place))
    }

    pub(super) fn mask(&mut self, target: &Path) -> io::Result<()> {
        self.cover(target, |builder, place| {
            if !mount::is_directory(&place)? {
                return mount::cover(place, &builder.built.backstage, mount::EMPTY.as_ref());
            }
            // Sealed later, because a grant may name one file in a secret directory.
            let cover = builder.own_tmpfs(&[("mode", "755")], NOSUID_NODEV | NO_EXEC)?;
            mount::attach(&cover, place)?;
            builder.built.to_seal.push(cover);
            Ok(())
        })
    }

    /// The link is kept under the last name in `to`, so that it can be mounted again.
    pub(super) fn redirect(&mut self, target: &Path, to: &Path) -> io::Result<()> {
        let name = to.file_name().ok_or(Errno::INVAL)?;
        match fs::symlinkat(to, &self.built.backstage, name) {
            // The file appears in more than one place.
            Ok(()) | Err(Errno::EXIST) => {}
            Err(errno) => return Err(errno.into()),
        }
        self.cover(target, |builder, place| mount::cover(place, &builder.built.backstage, name))
    }
}

/// Keeps `pins` from being renamed or removed, and returns the mount that the command will see.
///
/// The kernel refuses to rename what is a mount point anywhere in the namespace. The pins go on a
/// copy of the tree that a second copy then covers, so the command crosses no mount at them, and
/// can still move files in and out.
pub(super) fn pin_beneath(tree: &OwnedFd, pins: &[impl AsRef<Path>]) -> io::Result<OwnedFd> {
    let visible = mount::clone_tree(tree)?;
    for pin in pins {
        let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
        match open_resolving(tree, pin.as_ref(), OFlags::PATH | OFlags::NOFOLLOW, resolve) {
            Err(Errno::NOENT) => {}
            Err(errno) => return Err(errno.into()),
            Ok(place) => mount::attach(mount::clone_tree(&place)?, place)?,
        }
    }
    mount::attach(&visible, tree)?;
    Ok(visible)
}
