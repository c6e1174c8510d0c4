//! Shares the caller's toolchains and package caches.
//!
//! Nobody named these paths, so one that is missing, secret or suspect is passed over, not an error.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use super::{filesystem::Builder, grant};
use crate::{
    host::{
        paths::{self, Resolved, is_under_any},
        system::PROGRAM_DIRS,
        toolchains,
    },
    plan::{Access, Mount, MountKind},
};

/// Besides the home directory, where an unknown `PATH` entry counts as a toolchain.
const SHARED_PREFIXES: &[&str] = &["/opt"];

/// A `bin` full of links is looked at no further than this.
const MAX_LINKS_FOLLOWED: usize = 200;

impl Builder<'_> {
    /// Finds `path`, unless it is secret, or the workspace has any say in where it leads.
    pub(super) fn find_implied(&self, path: &Path) -> Option<Resolved> {
        // Most of these do not exist, and one look-up says so.
        let found = path.exists().then(|| grant::find_source(path, Access::ReadOnly).ok())??;
        let is_controlled =
            |path: &PathBuf| self.controlled.iter().any(|dir| path.starts_with(dir));
        let is_refused = is_controlled(&found.path)
            || found.links.iter().any(is_controlled)
            || self.controlled.iter().any(|dir| dir.starts_with(&found.path))
            || grant::check_links(&found, Access::ReadOnly, &[], self.host).is_err()
            || grant::unfit_as_workspace(&found.path, self.host, &self.secrets).is_some();
        (!is_refused).then_some(found)
    }

    fn share_implied(&mut self, path: &Path, access: Access) {
        let Some(found) = self.find_implied(path) else { return };
        self.layout.alias(path.to_owned(), &found.path);
        self.layout
            .add_beneath(Mount::new(&found.path, MountKind::Bind(grant::bind(&found, access))));
    }

    pub(super) fn add_caches(&mut self) {
        for cache in toolchains::caches(self.host).iter().filter(|cache| cache.is_dir()) {
            self.share_implied(cache, Access::Private);
        }
    }

    pub(super) fn add_toolchains(&mut self) {
        for store in toolchains::stores(self.host) {
            self.share_implied(&store, Access::ReadOnly);
        }
        let managers = toolchains::managers(self.host);
        let search_path = env::var_os("PATH").unwrap_or_default();
        for entry in env::split_paths(&search_path)
            .filter(|dir| dir.is_absolute() && !is_under_any(dir, PROGRAM_DIRS))
        {
            let Some(found) = self.find_implied(&entry) else { continue };
            if let Some(manager) =
                managers.iter().find(|root| entry.starts_with(root) || found.path.starts_with(root))
            {
                self.share_implied(manager, Access::ReadOnly);
            } else if self.share_programs(&found.path) {
                self.follow_links(&found.path);
            }
            if self.layout.shows_host_path(&found.path) {
                self.layout.alias(paths::normalise(&entry), &found.path);
            }
        }
        for (path, content) in toolchains::cleaned_settings(self.host) {
            self.layout.add_beneath(Mount::new(path, MountKind::File { content }));
        }
    }

    /// Shares a directory of programs with what they need. Returns whether it is a toolchain's.
    fn share_programs(&mut self, dir: &Path) -> bool {
        let is_toolchain =
            dir.starts_with(&self.host.real_home) || is_under_any(dir, SHARED_PREFIXES);
        if is_toolchain {
            for part in toolchains::needed_by(dir, self.host) {
                self.share_implied(&part, Access::ReadOnly);
                if dir.parent() == Some(&part) {
                    self.secrets.add(toolchains::PREFIX_SECRETS.iter().map(|name| part.join(name)));
                }
            }
        }
        is_toolchain
    }

    /// Installers such as pipx and uv put only a link on `PATH`, and a virtual environment's
    /// interpreter is one too.
    fn follow_links(&mut self, dir: &Path) {
        let links = fs::read_dir(dir)
            .into_iter()
            .flatten()
            .flatten()
            .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_symlink()));
        for link in links.take(MAX_LINKS_FOLLOWED) {
            let Ok(target) =
                fs::read_link(link.path()).map(|target| paths::normalise(&dir.join(target)))
            else {
                continue;
            };
            if self.layout.shows_host_path(&target) {
                continue;
            }
            let Some(found) = self
                .find_implied(&link.path())
                .filter(|found| found.stat.st_mode & 0o111 != 0 && !found.path.is_dir())
            else {
                continue;
            };
            let is_in_bin = found
                .path
                .parent()
                .filter(|dir| dir.ends_with("bin"))
                .is_some_and(|dir| self.share_programs(dir));
            if !is_in_bin {
                self.share_implied(&found.path, Access::ReadOnly);
            }
            self.layout.alias(target, &found.path);
        }
    }
}
