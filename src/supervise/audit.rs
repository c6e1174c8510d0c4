//! Looks for files that appeared during the run and that the host would obey.
//!
//! What existed at the start is read-only. What did not cannot be, short of making a placeholder on
//! the host. So it is named in a warning, and if git would run something for it, set aside.

use std::{
    collections::{BTreeSet, VecDeque},
    fs, io,
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    time::Duration,
};

use rustix::{
    fs::{RenameFlags, renameat_with},
    io::Errno,
    time::{ClockId, clock_gettime},
};

use crate::{
    error::describe,
    host::{git, obeyed, paths},
    plan::{Audit, Obeyed, Reader},
    sys::fs::open_exact,
};

const SUFFIX: &str = "agentbox-set-aside";

/// The search for nested repositories lists this many directories, and more after a long run.
const DIRECTORIES_SEARCHED: u128 = 1000;
const RUN_TIME_PER_DIRECTORY: Duration = Duration::from_micros(200);

/// Large, and where nobody works.
const NOT_SEARCHED: [&str; 4] = ["node_modules", ".venv", "__pycache__", "target"];

pub(super) struct Auditor<'a> {
    audit: &'a Audit,
    /// By the clock that stamps files, in seconds and nanoseconds.
    began: (i64, i64),
    warnings: BTreeSet<String>,
}

impl<'a> Auditor<'a> {
    pub(super) fn new(audit: &'a Audit) -> Self {
        let now = clock_gettime(ClockId::RealtimeCoarse);
        Self { audit, began: (now.tv_sec, now.tv_nsec), warnings: BTreeSet::new() }
    }

    /// Checks the few paths that git is known to look at. Cheap enough to repeat during the run.
    pub(super) fn patrol(&mut self) {
        for Obeyed { path, .. } in self
            .audit
            .absent
            .iter()
            .filter(|obeyed| obeyed.reader == Reader::Git && obeyed.path.exists())
        {
            let Ok(found) = paths::resolve(path) else { continue };
            let is_inert = if found.path.is_dir() {
                git::hooks(path).next().is_none()
            } else {
                !path.ends_with("commondir") && obeyed::is_inert_config(path)
            };
            if is_inert {
                self.name(path);
            } else {
                self.set_aside(
                    found.links.iter().find(|link| self.has_changed(link)).unwrap_or(&found.path),
                );
            }
        }
    }

    pub(super) fn finish(mut self, run_time: Duration) -> Vec<String> {
        self.patrol();
        for obeyed in self
            .audit
            .absent
            .iter()
            .filter(|obeyed| obeyed.reader == Reader::Tools && obeyed.path.exists())
        {
            self.name(&obeyed.path);
        }
        let budget =
            DIRECTORIES_SEARCHED + run_time.as_micros() / RUN_TIME_PER_DIRECTORY.as_micros();
        for root in &self.audit.roots {
            let mut checkouts = search(root, budget);
            checkouts.extend(self.new_submodules(root));
            checkouts.iter().for_each(|checkout| self.check_checkout(checkout));
            if git::is_git_dir(root) {
                self.check_metadata(root, false);
            }
        }
        self.warnings.into_iter().collect()
    }

    /// `git status` enters these by itself, so they are checked however deep they lie.
    fn new_submodules(&self, root: &Path) -> Vec<PathBuf> {
        let mut found = Vec::new();
        if let Ok(Some(repository)) = git::Repository::at(root)
            && self.has_changed(&repository.git_dir.join("index"))
        {
            git::index::for_each(&repository.git_dir, &repository.common_dir, |path, mode| {
                found.extend((mode == git::index::GITLINK).then(|| root.join(path)));
            });
        }
        found
    }

    fn check_checkout(&mut self, checkout: &Path) {
        let dot_git = checkout.join(".git");
        let Some(git_dir) = git::follow(&dot_git) else { return };
        // A command can prepare a directory under another name, in an earlier run, and point to it.
        let was_redirected = git_dir != dot_git
            && self.has_changed(&dot_git)
            && !self.audit.settled.contains(&dot_git);
        let may_have_moved = self.has_changed(checkout) && self.has_changed(&dot_git);
        self.check_metadata(&git_dir, was_redirected || may_have_moved);
    }

    fn check_metadata(&mut self, git_dir: &Path, is_suspect: bool) {
        for module in git::with_modules(git_dir) {
            let worktrees: Vec<_> =
                git::entries(&module.join("worktrees")).map(|entry| entry.path()).collect();
            for dir in
                worktrees.iter().filter(|dir| !self.audit.settled.contains(*dir)).chain([&module])
            {
                for path in obeyed::IN_GIT_DIR.map(|name| dir.join(name)) {
                    if path.exists()
                        && !paths::real(&path).is_ok_and(|real| self.audit.settled.contains(&real))
                    {
                        self.check_file(&path, is_suspect);
                    }
                }
            }
        }
    }

    fn check_file(&mut self, path: &Path, is_suspect: bool) {
        let active: Vec<_> = if path.ends_with("hooks") {
            let is_new_link = path.is_symlink() && self.has_changed(path);
            if is_new_link {
                vec![path.into()]
            } else {
                git::hooks(path).map(|hook| hook.path()).collect()
            }
        } else if path.ends_with("commondir") {
            // As `git worktree add` writes it.
            let dir = path.parent().unwrap_or(path);
            let is_usual = dir.parent().is_some_and(|parent| parent.ends_with("worktrees"))
                && git::read_pointer(path, "") == Some(dir.join("../.."));
            (!is_usual).then(|| path.into()).into_iter().collect()
        } else if obeyed::is_inert_config(path) {
            if self.has_changed(path) {
                self.name(path);
            }
            Vec::new()
        } else {
            vec![path.into()]
        };
        for path in active {
            if self.has_changed(&path) {
                self.set_aside(&path);
            } else if is_suspect && self.is_writable(&path) {
                self.warnings.insert(format!("git obeys {}, in a repository that changed during the run; check that it is yours", path.display()));
            }
        }
    }

    fn has_changed(&self, path: &Path) -> bool {
        fs::symlink_metadata(path).is_ok_and(|meta| (meta.ctime(), meta.ctime_nsec()) >= self.began)
    }

    fn is_writable(&self, path: &Path) -> bool {
        self.audit.roots.iter().any(|root| path.starts_with(root))
    }

    fn name(&mut self, path: &Path) {
        if self.is_writable(path) {
            self.warnings.insert(format!(
                "{} appeared or changed during the run; review it, since the host's tools obey it",
                path.display()
            ));
        }
    }

    fn set_aside(&mut self, path: &Path) {
        // A link that the command made must not lead us to rename anything beyond its reach.
        let real_dir =
            path.parent().and_then(|dir| paths::real(dir).ok()).filter(|dir| self.is_writable(dir));
        let (Some(dir), Some(name)) = (real_dir, path.file_name()) else { return };
        let shown = path.display();
        self.warnings.insert(match rename_aside(&dir, name.as_ref()) {
            Ok(new) => format!("{shown} appeared or changed during the run and git would obey it, so it is now {}", new.display()),
            Err(error) => format!("{shown} appeared during the run and cannot be set aside ({}); remove it before you use git there", describe(&error)),
        });
    }
}

fn rename_aside(dir: &Path, name: &Path) -> io::Result<PathBuf> {
    let handle = open_exact(dir)?;
    for attempt in 1..=1000 {
        let new = name.with_added_extension(if attempt == 1 {
            SUFFIX.to_owned()
        } else {
            format!("{SUFFIX}-{attempt}")
        });
        match renameat_with(&handle, name, &handle, &new, RenameFlags::NOREPLACE) {
            Ok(()) => return Ok(new),
            Err(Errno::EXIST) => {}
            // The command owns the directory, and can have made it read-only.
            Err(Errno::ACCESS) if attempt == 1 => {
                let by_handle =
                    format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&handle));
                fs::set_permissions(
                    &by_handle,
                    fs::Permissions::from_mode(fs::metadata(&by_handle)?.mode() | 0o700),
                )?;
            }
            Err(errno) => return Err(errno.into()),
        }
    }
    Err(Errno::EXIST.into())
}

/// The directories at or beneath `root` that have a `.git`, the shallowest first.
fn search(root: &Path, budget: u128) -> BTreeSet<PathBuf> {
    let mut checkouts = BTreeSet::new();
    let mut pending = VecDeque::from([root.to_owned()]);
    for _ in 0..budget {
        let Some(dir) = pending.pop_front() else { break };
        for entry in git::entries(&dir) {
            let name = entry.file_name();
            if name == ".git" {
                checkouts.insert(dir.clone());
            } else if entry.file_type().is_ok_and(|kind| kind.is_dir())
                && !NOT_SEARCHED.iter().any(|skipped| name == *skipped)
            {
                pending.push_back(entry.path());
            }
        }
    }
    checkouts
}
