//! Notices when git fails to change a guarded configuration file.
//!
//! Git's own message is only "Device or resource busy". It writes `config.lock` and renames that
//! over `config`, and when the rename is refused it deletes the lock, which inotify reports.

use std::{collections::BTreeMap, mem::MaybeUninit, os::fd::OwnedFd, path::Path};

use rustix::fs::inotify::{self, CreateFlags, Reader, WatchFlags};

use crate::{plan::Plan, policy::explain, report::Denial};

pub(super) struct ConfigLocks<'a> {
    inotify: OwnedFd,
    /// The guarded file in each watched directory.
    configs: BTreeMap<i32, &'a Path>,
}

impl<'a> ConfigLocks<'a> {
    /// `None` if there is nothing to watch, or the user has no inotify instance to spare.
    pub(super) fn watch(plan: &'a Plan) -> Option<Self> {
        let guards =
            plan.mounts.iter().filter_map(|mount| mount.as_bind()).filter(|bind| bind.is_guard);
        let mut guarded = guards
            .map(|bind| bind.source.as_path())
            .filter(|path| path.ends_with("config"))
            .peekable();
        guarded.peek()?;
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok()?;
        let watch = |config: &'a Path| {
            Some((inotify::add_watch(&inotify, config.parent()?, WatchFlags::DELETE).ok()?, config))
        };
        let configs = guarded.filter_map(watch).collect();
        Some(Self { inotify, configs })
    }

    pub(super) fn into_denials(self) -> Vec<Denial> {
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut events = Reader::new(&self.inotify, &mut buffer);
        let mut counts = BTreeMap::<&Path, u64>::new();
        while let Ok(event) = events.next() {
            if let Some(config) =
                self.configs.get(&event.wd()).filter(|_| event.file_name() == Some(c"config.lock"))
            {
                *counts.entry(config).or_default() += 1;
            }
        }
        counts
            .into_iter()
            .map(|(config, count)| Denial { count, ..explain::guarded(config, config) })
            .collect()
    }
}
