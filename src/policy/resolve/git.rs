//! Gives git what it needs beyond the workspace: the caller's identity and hooks, and the metadata
//! of a linked worktree or an enclosing repository.

use std::path::{Path, PathBuf};

use super::{filesystem::Builder, grant};
use crate::{
    host::{
        git::{
            self, Repository,
            config::{self, Entry},
            identity,
        },
        lookup, paths, read_exact,
    },
    plan::{Access, Mount, MountKind},
    text::shell_word,
};

const MAX_COPY_BYTES: u64 = 1 << 20;

/// Files that the configuration names, and where git looks for each if it names none.
const LISTS: [(&str, &str); 2] = [("excludesfile", "ignore"), ("attributesfile", "attributes")];

impl Builder<'_> {
    /// Returns whether the workspace has been given a [frame](Self::frame_checkout).
    pub(super) fn add_git(&mut self, workspace: Option<(&Path, Access)>) -> bool {
        let mut is_framed = false;
        let repository = workspace.and_then(|(dir, access)| {
            let repository = self.find_repository(dir)?;
            match (repository.common_dir.starts_with(dir), access) {
                (true, Access::CopyOnWrite) => self.keep_worktrees(&repository.common_dir),
                (true, _) => {}
                (false, Access::CopyOnWrite) => self.share_for_the_run(&repository.common_dir),
                (false, _) => self.share_exactly(&repository.common_dir, access),
            }
            is_framed = repository.top != dir && self.frame_checkout(&repository);
            Some(repository)
        });
        let git_dir = repository.as_ref().map(|repository| repository.git_dir.as_path());
        let mut files = identity::callers_files(self.host);
        let callers = identity::applying_to(git_dir, &files, self.host);
        files.extend(callers.includes);
        if let Some(repository) = &repository {
            self.add_hooks(repository, &callers.entries, &files);
        }
        self.add_git_identity(callers.entries);
        is_framed
    }

    /// A change set holds only what lies in the workspace, and the host must stay as it is.
    fn share_for_the_run(&mut self, metadata: &Path) {
        self.share_exactly(metadata, Access::Private);
        if self.layout.appearances(metadata).iter().any(|(_, bind)| bind.access == Access::Private)
        {
            self.warnings.push(format!(
                "{} lies outside the workspace, so commits and other changes to it end with the sandbox; commit once you have applied the changes",
                metadata.display()
            ));
        }
    }

    /// Or `git gc` would put the deletion of every linked worktree's metadata in the change set.
    fn keep_worktrees(&mut self, common_dir: &Path) {
        for metadata in lookup::entries(&common_dir.join("worktrees")).map(|entry| entry.path()) {
            if let Some(top) = git::checkout_of(&metadata) {
                self.stand_in_for(&metadata, &top.join(".git"));
            }
        }
    }

    fn find_repository(&mut self, workspace: &Path) -> Option<Repository> {
        // A repository of dotfiles makes the home directory a checkout, but never a shared one.
        let is_fit =
            |dir: &&Path| grant::unfit_as_workspace(dir, self.host, &self.secrets).is_none();
        let (top, found) = workspace
            .ancestors()
            .take_while(is_fit)
            .find_map(|dir| Some((dir, Repository::at(dir).transpose()?)))?;
        match found {
            Ok(repository) => {
                Some(repository).filter(|repository| is_fit(&repository.common_dir.as_path()))
            }
            Err(reason) => {
                self.warnings.push(format!("{} grants nothing, because {reason}; share the repository with --rw if it is yours", top.join(".git").display()));
                None
            }
        }
    }

    /// Git skips in silence the hooks that it cannot find. `callers` are the entries of `files`.
    fn add_hooks(&mut self, repository: &Repository, callers: &[Entry], files: &[PathBuf]) {
        let Repository { top, git_dir, common_dir } = repository;
        let own_files = [common_dir.join("config"), git_dir.join("config.worktree")];
        let own = identity::applying_to(Some(git_dir), &own_files, self.host).entries;
        let named = |entries: &[Entry]| {
            let entry = entries.iter().rfind(|entry| entry.is("core", "hookspath"))?;
            Some(paths::normalise(&entry.path(&self.host.real_home, top)))
        };
        let by_repository = named(&own);
        let Some(dir) = by_repository.clone().or_else(|| named(callers)) else { return };
        // What a command may have written grants nothing, and that includes a checkout's own hooks.
        let is_callers_choice = by_repository.is_none()
            && !dir.starts_with(top)
            && !files.iter().filter_map(|file| paths::resolve(file).ok()).any(|found| {
                found.links.iter().chain([&found.path]).any(|path| self.is_controlled(path))
            });
        if is_callers_choice && dir.is_dir() {
            self.share_implied(&dir, Access::ReadOnly);
        }
        if !self.layout.shows_host_path(&dir)
            && git::hooks(&dir).any(|hook| !self.layout.shows_host_path(&hook.path()))
        {
            let is_fit = paths::real(&dir).is_ok_and(|real| {
                grant::unfit_as_workspace(&real, self.host, &self.secrets).is_none()
            });
            let fix = if is_fit {
                format!("; if they are yours, share them with --ro {}", shell_word(&dir))
            } else {
                String::new()
            };
            self.warnings.push(format!(
                "git will skip the hooks in {}, which is not shared{fix}",
                dir.display()
            ));
        }
    }

    pub(super) fn is_controlled(&self, path: &Path) -> bool {
        self.controlled.iter().any(|dir| path.starts_with(dir))
    }

    /// Reads a file of the caller's that the sandbox gets a copy of, unless it is secret, or a command
    /// may have planted a link on the way to it.
    pub(super) fn read_implied(&self, path: &Path) -> Option<Vec<u8>> {
        // Most of these do not exist, and one look-up says so.
        let found = path.is_file().then(|| paths::resolve(path).ok())??;
        let is_refused = found.links.iter().any(|link| self.is_controlled(link))
            || grant::check_links(&found, Access::ReadOnly, &[], self.host).is_err()
            || self.secrets.contains(&found.path);
        if is_refused {
            return None;
        }
        read_exact(&found.path, MAX_COPY_BYTES).map(|(content, _)| content)
    }

    /// Shares a path in which there is no link, unless the policy says otherwise of it.
    pub(super) fn share_exactly(&mut self, path: &Path, access: Access) {
        if let Ok(found) = paths::resolve(path)
            && found.links.is_empty()
            && !self.secrets.contains(path)
            && self.layout.provider(path).is_none_or(|(target, _)| target != path)
        {
            self.layout.add(Mount::new(path, MountKind::Bind(grant::bind(&found, access))));
        }
    }

    fn add_git_identity(&mut self, callers: Vec<Entry>) {
        let home = &self.host.real_home;
        for (key, name) in LISTS {
            let named = callers
                .iter()
                .rfind(|entry| entry.is("core", key))
                .map(|entry| entry.path(home, home));
            let file = named.unwrap_or_else(|| identity::config_dir(self.host).join(name));
            // If the configuration is in the workspace, so that the command could have chosen the
            // path, only a file that looks the part is read.
            let looks_the_part = file.file_name().is_some_and(|found| {
                ["ignore", "exclude", "attributes"]
                    .iter()
                    .any(|word| found.to_string_lossy().contains(word))
            });
            if looks_the_part && let Some(content) = self.read_implied(&file) {
                let content = String::from_utf8_lossy(&content).into_owned();
                self.layout.add_beneath(Mount::new(
                    home.join(".config/git").join(name),
                    MountKind::File { content },
                ));
            }
        }
        let shared: Vec<_> = callers.into_iter().filter(identity::is_shared).collect();
        if !shared.is_empty() {
            self.layout.add_beneath(Mount::new(
                home.join(".gitconfig"),
                MountKind::File { content: config::write(&shared) },
            ));
        }
    }
}
