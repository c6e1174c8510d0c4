//! Notices when git fails to change a guarded configuration file.
//!
//! Git's own message is only "Device or resource busy". It makes `config.lock`, gives it the mode
//! of `config`, and when the rename is refused deletes it. Nothing else that git does both changes a
//! mode and deletes a file in that directory.
//!
//! inotify would give the name, but closing an inotify descriptor takes longer than a whole run.

use std::{collections::BTreeSet, fs::File, os::fd::AsRawFd, path::Path};

use crate::{
    plan::Plan,
    policy::explain,
    report::Denial,
    sys::dnotify::{self, Change},
};

/// Each guarded configuration, with a watch on its directory for each of the two changes.
pub(crate) struct ConfigLocks<'a>(Vec<(&'a Path, [File; 2])>);

impl<'a> ConfigLocks<'a> {
    /// Watches what it can. Without a watch the guard still holds, and only goes unexplained.
    pub(crate) fn watch(plan: &'a Plan) -> Self {
        let guards =
            plan.mounts.iter().filter_map(|mount| mount.as_bind()).filter(|bind| bind.is_guard);
        let watch = |config: &'a Path| {
            let once = |change| dnotify::watch_once(config.parent()?, change).ok();
            Some((config, [once(Change::Attributes)?, once(Change::Deletion)?]))
        };
        Self(
            guards
                .map(|bind| bind.source.as_path())
                .filter(|path| path.ends_with("config"))
                .filter_map(watch)
                .collect(),
        )
    }

    /// `was_replaced` tells of a configuration that git changed from outside, with success.
    pub(crate) fn denials(&self, was_replaced: impl Fn(&Path) -> bool) -> Vec<Denial> {
        let fired: BTreeSet<_> =
            if self.0.is_empty() { BTreeSet::new() } else { dnotify::take_fired().collect() };
        let refused = self.0.iter().filter(|(config, watches)| {
            watches.iter().all(|watch| fired.contains(&watch.as_raw_fd())) && !was_replaced(config)
        });
        refused.map(|(config, _)| explain::guarded(config, config)).collect()
    }
}
