//! Shows git the rest of the checkout, when the workspace is one of its subdirectories.
//!
//! Git takes a file that it cannot find for deleted, and `git add -A` would record that. But a
//! shared directory would bring its untracked files along, and a command can list any path in the
//! index. So a file is shared only if git has stored it as it is, in which case the command could
//! read it from the repository anyway. The rest is closed: git complains of it, and leaves it alone.

use std::{
    collections::BTreeMap,
    fs::{self, Metadata},
    io::ErrorKind::{NotADirectory, NotFound},
    path::{Path, PathBuf},
};

use super::filesystem::Builder;
use crate::{
    host::git::{
        Repository,
        index::{self, Stamp},
    },
    plan::{Access, Mount, MountKind, Size, Tmpfs},
    text::shell_word,
};

/// Each file takes a mount, so directories are shared only while their files come to no more.
const MAX_FILES_IN_DIRS: usize = 48;

struct Tracked {
    path: PathBuf,
    is_submodule: bool,
    stamp: Option<Stamp>,
}

impl Tracked {
    fn is_stored(&self, meta: &Metadata) -> bool {
        if self.is_submodule {
            meta.is_dir()
        } else {
            !meta.is_dir() && self.stamp == Some(meta.into())
        }
    }
}

impl Builder<'_> {
    /// Returns whether the top of the checkout is now a file system of the sandbox's own.
    pub(super) fn frame_checkout(&mut self, repository: &Repository) -> bool {
        let top = &repository.top;
        if self.layout.shows_host_path(top) {
            return false;
        }
        // Otherwise a file written up there would land in the private home, and be lost unnoticed.
        let frame =
            Tmpfs { size: Size::mebibytes(1), mode: 0o755, exec: false, access: Access::ReadOnly };
        self.layout.add_beneath(Mount::new(top, MountKind::Tmpfs(frame)));
        let dot_git = top.join(".git");
        if dot_git != repository.common_dir {
            self.mirror(&dot_git);
        }

        let mut branches: Vec<_> = self.branches(repository).into_iter().collect();
        branches.sort_by_key(|(_, files)| files.len());
        let mut allowance = MAX_FILES_IN_DIRS;
        let mut closed = Vec::new();
        for (branch, files) in branches {
            let cost = files.iter().filter(|file| file.path != branch).count();
            if cost <= allowance && self.share_if_stored(&files) {
                allowance -= cost;
            } else if let Ok(meta) = branch.symlink_metadata() {
                let kind = MountKind::Closed { is_directory: meta.is_dir() };
                self.layout.add_beneath(Mount::new(&branch, kind));
                closed.push(branch);
            }
        }
        if let Some(first) = closed.first() {
            let others = match closed.len() - 1 {
                0 => String::new(),
                count => format!(" and {count} more"),
            };
            let top = shell_word(top);
            self.warnings.push(format!(
                "git cannot read {}{others} outside the workspace; limit its commands to `.`, run from {top}, or share all that is there with --ro {top}",
                first.display()
            ));
        }
        true
    }

    /// The tracked files that no grant shows, by the highest path above each that leads to no grant.
    fn branches(&mut self, repository: &Repository) -> BTreeMap<PathBuf, Vec<Tracked>> {
        let top = &repository.top;
        let mut branches = BTreeMap::<_, Vec<_>>::new();
        // The index is sorted, so nearly every entry lies under the same path as the one before.
        let mut settled: Option<PathBuf> = None;
        let listed = index::for_each(&repository.git_dir, &repository.common_dir, |entry| {
            if settled.as_ref().is_some_and(|dir| entry.path.starts_with(dir)) {
                return;
            }
            let path = top.join(entry.path);
            let mut reached = PathBuf::new();
            for part in entry.path {
                reached.push(part);
                let branch = top.join(&reached);
                if self.layout.provider(&branch).is_some_and(|(target, _)| target != top) {
                    settled = Some(reached);
                    return;
                }
                if !self.layout.has_mount_within(&branch) {
                    let files = branches.entry(branch).or_default();
                    files.push(Tracked {
                        path,
                        is_submodule: entry.is_submodule,
                        stamp: entry.stamp,
                    });
                    if files.len() > MAX_FILES_IN_DIRS {
                        settled = Some(reached);
                    }
                    return;
                }
            }
        });
        if listed.is_none() && repository.git_dir.join("index").exists() {
            self.warnings.push(format!(
                "git will take the files outside the workspace for deleted; run from {}",
                top.display()
            ));
        }
        branches
    }

    /// Shares all of `files` that exist, or none of them.
    fn share_if_stored(&mut self, files: &[Tracked]) -> bool {
        let mut present = Vec::new();
        for file in files {
            match file.path.symlink_metadata() {
                Ok(meta) if file.is_stored(&meta) => present.push(file),
                Err(error) if matches!(error.kind(), NotFound | NotADirectory) => {}
                _ => return false,
            }
        }
        for file in present {
            if file.is_submodule {
                // To git, an empty directory is a submodule that is not checked out.
                self.layout.add_beneath(Mount::new(&file.path, MountKind::Directory));
            } else {
                self.mirror(&file.path);
            }
        }
        true
    }

    fn mirror(&mut self, path: &Path) {
        match fs::read_link(path) {
            Ok(to) => self.layout.add_beneath(Mount::new(path, MountKind::Symlink { to })),
            Err(_) => self.share_exactly(path, Access::ReadOnly),
        }
    }
}
