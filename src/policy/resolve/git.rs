//! Gives git what it needs beyond the workspace: the caller's identity, and the metadata of a
//! linked worktree or an enclosing repository.

use std::{
    collections::BTreeSet,
    fs,
    path::{Component, Path, PathBuf},
};

use super::{filesystem::Builder, grant};
use crate::{
    host::{
        git::{Repository, config, identity, index},
        paths, read_untrusted,
    },
    plan::{Access, Mount, MountKind, Size, Tmpfs},
};

/// Files that the configuration names, and where git looks for each if it names none.
const LISTS: [(&str, &str); 2] = [("excludesfile", "ignore"), ("attributesfile", "attributes")];

impl Builder<'_> {
    pub(super) fn add_git(&mut self, workspace: Option<(&Path, Access)>) {
        let repository = workspace.and_then(|(dir, access)| {
            let repository = self.find_repository(dir)?;
            self.share_repository(&repository, dir, access);
            Some(repository)
        });
        self.add_git_identity(repository.as_ref().map(|repository| repository.git_dir.as_path()));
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

    fn share_repository(&mut self, repository: &Repository, workspace: &Path, access: Access) {
        if repository.top != workspace {
            self.share_rest_of_checkout(repository, workspace);
        }
        if !repository.common_dir.starts_with(workspace) {
            self.share_exactly(&repository.common_dir, access);
        }
    }

    /// Git takes a file that it cannot see for deleted, and `git add -A` would record that. So the
    /// tracked entries beside the workspace are shared, read-only. Untracked ones, `.env` among
    /// them, are not.
    fn share_rest_of_checkout(&mut self, repository: &Repository, workspace: &Path) {
        let top = &repository.top;
        if self.layout.shows_host_path(top) {
            return;
        }
        let way_down: Vec<_> = workspace.components().skip(top.components().count()).collect();
        let mut entries = BTreeSet::from([PathBuf::from(".git")]);
        let listed = index::for_each(&repository.git_dir, &repository.common_dir, |path, _| {
            let shared_depth =
                path.components().zip(&way_down).take_while(|(part, step)| part == *step).count();
            if shared_depth < way_down.len()
                && path.components().all(|part| matches!(part, Component::Normal(_)))
            {
                entries.insert(path.components().take(shared_depth + 1).collect());
            }
        });
        if listed.is_none() && repository.git_dir.join("index").exists() {
            self.warnings.push(format!(
                "git will take the files outside the workspace for deleted; run from {}",
                top.display()
            ));
        }
        // Otherwise a file written up there would land in the private home, and be lost unnoticed.
        let frame =
            Tmpfs { size: Size::mebibytes(1), mode: 0o755, exec: false, access: Access::ReadOnly };
        self.layout.add_beneath(Mount::new(top, MountKind::Tmpfs(frame)));
        for path in entries
            .iter()
            .map(|entry| top.join(entry))
            .filter(|path| *path != repository.common_dir)
        {
            match fs::read_link(&path) {
                Ok(to) => self.layout.add_beneath(Mount::new(path, MountKind::Symlink { to })),
                Err(_) => self.share_exactly(&path, Access::ReadOnly),
            }
        }
    }

    /// Shares a path in which there is no link, unless the policy says otherwise of it.
    fn share_exactly(&mut self, path: &Path, access: Access) {
        if let Ok(found) = paths::resolve(path)
            && found.links.is_empty()
            && !self.secrets.contains(path)
            && self.layout.provider(path).is_none_or(|(target, _)| target != path)
        {
            self.layout.add(Mount::new(path, MountKind::Bind(grant::bind(&found, access))));
        }
    }

    fn add_git_identity(&mut self, git_dir: Option<&Path>) {
        let home = &self.host.real_home;
        let callers = identity::callers_config(self.host, git_dir).entries;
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
            if looks_the_part
                && paths::real(&file).is_ok_and(|real| !self.secrets.contains(&real))
                && let Some(content) = read_untrusted(&file, 1 << 20)
            {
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
