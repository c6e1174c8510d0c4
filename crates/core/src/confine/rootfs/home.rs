//! Mounts a home that lasts, beneath the grants that lie in it.
//!
//! Another sandbox may be renaming directories in that home. It could move a workspace aside just
//! after that is mounted, and the guards would then land on a decoy. So all is first built on a
//! tmpfs, and only finished trees are put on the home.

use std::{
    os::fd::{AsFd, OwnedFd},
    path::Path,
};

use rustix::io::Errno;

use super::Builder;
use crate::{
    confine::{
        landlock::Grant,
        mount::{self, NOSUID_NODEV},
    },
    error::{Result, Step},
};

impl Builder<'_> {
    pub(super) fn hold_home(&mut self, target: &Path, tree: OwnedFd) -> Result<()> {
        let stand_in = self.own_tmpfs(&[("mode", "700")], NOSUID_NODEV).step("prepare the home")?;
        self.attach(&stand_in, target)?;
        self.rules.allow(tree.as_fd(), Grant::Write)?;
        self.built.home = Some((target.to_owned(), tree));
        Ok(())
    }

    /// The mount points are there already.
    pub(super) fn mount_home(&mut self) -> Result<()> {
        let Some((home, tree)) = self.built.home.take() else { return Ok(()) };
        let mut finished = vec![(home.as_path(), tree)];
        for mount in self.plan.mounts_on(&home).into_iter().filter(|mount| mount.is_attached()) {
            match self.open(&mount.target) {
                // A writable root needs no mount for a volume of its image.
                Err(Errno::NOENT) => {}
                place => {
                    let copy = place.map_err(Into::into).and_then(mount::clone_tree);
                    finished.push((&mount.target, copy.step("move a mount into the home")?));
                }
            }
        }
        for (target, tree) in finished {
            let place = self.open(target).map_err(Into::into);
            place
                .and_then(|place| mount::attach(&tree, place))
                .step(format_args!("mount {}", target.display()))?;
        }
        Ok(())
    }
}
