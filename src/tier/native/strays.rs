//! Finds hidden files where no mask was planned: those that the host has made or moved since.

use std::{
    fs,
    os::fd::{AsRawFd, OwnedFd},
    path::{Path, PathBuf},
};

use crate::{
    host::paths::{self, rebase},
    plan::{Access, Bind, Mount, MountKind, Plan},
    sys,
};

pub(super) struct Strays<'a> {
    plan: &'a Plan,
    /// The host paths that are to be hidden, whether or not they exist.
    names: Vec<PathBuf>,
    /// What has been seen at those beneath an overlay. A mask there is on the overlay's own entry,
    /// and does not move with the host's file.
    held: Vec<OwnedFd>,
}

impl<'a> Strays<'a> {
    pub(super) fn new(plan: &'a Plan) -> Self {
        let masks = plan.mounts.iter().filter(|mount| matches!(mount.kind, MountKind::Mask));
        let masked = masks.filter_map(|mask| {
            let above = provider(plan, mask.target.parent()?)?;
            let bind = above.as_bind().filter(|bind| is_overlay(bind))?;
            Some(rebase(&mask.target, &above.target, &bind.source))
        });
        let through_volumes = plan.hidden.iter().filter_map(|path| {
            let inside = paths::normalise(path);
            let above = provider(plan, inside.parent()?)?;
            Some(rebase(&inside, &above.target, &above.as_bind()?.source))
        });
        let mut names: Vec<_> =
            masked.chain(through_volumes).chain(plan.hidden.iter().cloned()).collect();
        names.sort();
        names.dedup();
        let mut strays = Self { plan, names, held: Vec::new() };
        strays.find();
        strays
    }

    /// The paths inside at which hidden files lie now, apart from the plan's own masks.
    pub(super) fn find(&mut self) -> Vec<PathBuf> {
        let mut on_host = Vec::new();
        self.held.retain(|file| whereabouts(file).map(|path| on_host.push(path)).is_some());
        for path in self.names.iter().filter_map(|name| paths::real(name).ok()) {
            if on_host.contains(&path) {
                continue;
            }
            if binds_over(self.plan, &path).any(|(_, bind)| is_overlay(bind)) {
                // If it has gone again, there is nothing to follow.
                self.held.extend(sys::fs::open_exact(&path));
            }
            on_host.push(path);
        }
        on_host.iter().flat_map(|path| appearances(self.plan, path)).collect()
    }
}

fn is_overlay(bind: &Bind) -> bool {
    matches!(bind.access, Access::CopyOnWrite | Access::Private)
}

/// `None` once it has been deleted.
fn whereabouts(file: &OwnedFd) -> Option<PathBuf> {
    let path = fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd())).ok()?;
    let is_marked = path.as_os_str().as_encoded_bytes().ends_with(b" (deleted)");
    (!is_marked || path.exists()).then_some(path)
}

/// The mount that decides what is at `inside`.
fn provider<'a>(plan: &'a Plan, inside: &Path) -> Option<&'a Mount> {
    let over = plan.mounts.iter().filter(|mount| {
        inside.starts_with(&mount.target) && !matches!(mount.kind, MountKind::Symlink { .. })
    });
    over.max_by_key(|mount| mount.target.as_os_str().len())
}

fn binds_over<'a>(plan: &'a Plan, path: &'a Path) -> impl Iterator<Item = (&'a Path, &'a Bind)> {
    let binds = plan.mounts.iter().filter_map(|mount| Some((&*mount.target, mount.as_bind()?)));
    binds.filter(move |(_, bind)| path.starts_with(&bind.source))
}

/// Every place inside at which a bind shows the host's `path`.
fn appearances<'a>(plan: &'a Plan, path: &'a Path) -> impl Iterator<Item = PathBuf> {
    binds_over(plan, path).filter_map(move |(target, bind)| {
        let inside = rebase(path, &bind.source, target);
        (provider(plan, &inside)?.target == target).then_some(inside)
    })
}
