//! Looks for files that appeared during the run and that the host would obey.
//!
//! What existed at the start is read-only. What did not cannot be, short of making a placeholder on
//! the host. So it is named in a warning, and if git would run something for it, set aside.
//!
//! Nothing tells the command's changes from the user's, except that the command cannot write beneath
//! a guard. So nothing is ever deleted, and a configuration keeps its harmless settings.

use std::{
    collections::{BTreeSet, VecDeque},
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::{MetadataExt, PermissionsExt, fchown},
    path::{Path, PathBuf},
    time::Duration,
};

use rustix::{
    fs::{Mode, OFlags, RenameFlags, openat, renameat_with},
    io::Errno,
    time::{ClockId, clock_gettime},
};

use crate::{
    error::describe,
    host::{
        git::{self, Repository, config, inert},
        lookup, obeyed, paths, read_exact,
    },
    plan::{Audit, Obeyed, Reader},
    sys::fs::open_exact,
    text::shell_word,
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
    /// The warnings that earlier calls have been given.
    told: BTreeSet<String>,
}

fn now() -> (i64, i64) {
    let now = clock_gettime(ClockId::RealtimeCoarse);
    (now.tv_sec, now.tv_nsec)
}

impl<'a> Auditor<'a> {
    pub(super) fn new(audit: &'a Audit) -> Self {
        Self { audit, began: now(), warnings: BTreeSet::new(), told: BTreeSet::new() }
    }

    /// What has changed up to now, while no command ran, is the user's doing.
    pub(super) fn begin(&mut self) {
        self.began = now();
    }

    /// Checks the few paths that git is known to look at. Cheap enough to repeat during the run.
    pub(super) fn patrol(&mut self) {
        self.check_absent(|reader| reader != Reader::Tools);
    }

    fn check_absent(&mut self, is_wanted: impl Fn(Reader) -> bool) {
        for Obeyed { path, reader } in &self.audit.absent {
            if !is_wanted(*reader) || !path.exists() {
                continue;
            }
            let Ok(found) = paths::resolve(path) else { continue };
            let culprit = found
                .links
                .iter()
                .find(|link| self.has_changed(link) && self.audit.is_writable(link))
                .unwrap_or(&found.path);
            let is_active = match reader {
                Reader::Tools => false,
                Reader::Git => !found.path.is_dir() || git::hooks(path).next().is_some(),
                Reader::GitConfig => !inert::is_inert_file(path),
            };
            if is_active {
                self.set_aside(culprit, *reader);
            } else {
                self.name(culprit);
            }
        }
    }

    /// On the process tier nothing is read-only beneath a writable grant, so a change to what
    /// existed counts as much as a new file.
    fn check_unguarded(&mut self) {
        for Obeyed { path, reader } in &self.audit.unguarded {
            let Ok(meta) = path.symlink_metadata() else {
                self.warnings
                    .insert(format!("{} was moved or removed during the run", path.display()));
                continue;
            };
            let files = match reader {
                _ if !meta.is_dir() => vec![path.clone()],
                Reader::Tools => files_beneath(path),
                _ => git::hooks(path).map(|hook| hook.path()).collect(),
            };
            // A directory that has been swapped in brings files with old stamps.
            if meta.is_dir() && self.has_changed(path) {
                self.name(path);
            }
            for file in files {
                match reader {
                    _ if !self.has_changed(&file) => {}
                    Reader::Tools => self.name(&file),
                    Reader::GitConfig if inert::is_inert_file(&file) => self.name(&file),
                    _ => self.set_aside(&file, *reader),
                }
            }
        }
    }

    /// Checks everything, after a run or a call, and returns what is new.
    pub(super) fn check(&mut self, run_time: Duration) -> Vec<String> {
        let searched = lookup::conclusive(|| {
            self.search_all(run_time);
            Ok(())
        });
        let doubt =
            |error| format!("a file that the host would obey may have been missed: {error}");
        self.warnings.extend(searched.err().map(doubt));
        let warnings = std::mem::take(&mut self.warnings).into_iter();
        warnings.filter(|warning| self.told.insert(warning.clone())).collect()
    }

    fn search_all(&mut self, run_time: Duration) {
        self.check_absent(|_| true);
        self.check_unguarded();
        let budget =
            DIRECTORIES_SEARCHED + run_time.as_micros() / RUN_TIME_PER_DIRECTORY.as_micros();
        let mut indexes = BTreeSet::new();
        for root in &self.audit.roots {
            let mut checkouts = search(root, budget);
            if let Some(Ok(repository)) =
                root.ancestors().find_map(|dir| Repository::at(dir).transpose())
                && indexes.insert(repository.git_dir.clone())
            {
                checkouts.extend(self.check_index(&repository));
            }
            checkouts.iter().for_each(|checkout| self.check_checkout(checkout));
            if git::is_git_dir(root) {
                self.check_metadata(root, false);
            }
        }
    }

    /// Warns of files that git has failed to update, and returns the submodules. `git status` enters
    /// those by itself, so they are checked however deep they lie.
    fn check_index(
        &mut self,
        Repository { top, git_dir, common_dir }: &Repository,
    ) -> Vec<PathBuf> {
        let mut submodules = Vec::new();
        if !self.audit.is_writable(git_dir) || !self.has_changed(&git_dir.join("index")) {
            return submodules;
        }
        let mut stale = Vec::new();
        git::index::for_each(git_dir, common_dir, |entry| {
            if entry.is_submodule {
                submodules.push(top.join(entry.path));
            } else if entry.stamp.is_none() && !entry.is_deferred {
                // Git stamps an entry once it has written the file, and goes on if it cannot.
                stale.extend(
                    Some(top.join(entry.path)).filter(|path| !self.audit.is_writable(path)),
                );
            }
        });
        if let Some(first) = stale.first() {
            let others = match stale.len() - 1 {
                0 => String::new(),
                count => format!(" and {count} more"),
            };
            // A reset that only unstages leaves the same trace, and then the file is right as it is.
            self.warnings.insert(format!(
                "git cannot update {}{others} from inside, and the index now differs; if a checkout left it stale, review `git diff -R` and run `git restore {}` outside",
                first.display(),
                shell_word(first)
            ));
        }
        submodules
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
                lookup::entries(&module.join("worktrees")).map(|entry| entry.path()).collect();
            for dir in
                worktrees.iter().filter(|dir| !self.audit.settled.contains(*dir)).chain([&module])
            {
                for (name, reader) in obeyed::IN_GIT_DIR {
                    let path = dir.join(name);
                    if path.exists()
                        && !paths::real(&path).is_ok_and(|real| self.audit.settled.contains(&real))
                    {
                        self.check_file(&path, reader, is_suspect);
                    }
                }
            }
        }
    }

    fn check_file(&mut self, path: &Path, reader: Reader, is_suspect: bool) {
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
        } else if inert::is_inert_file(path) {
            if self.has_changed(path) {
                self.name(path);
            }
            Vec::new()
        } else {
            vec![path.into()]
        };
        for path in active {
            if self.has_changed(&path) {
                self.set_aside(&path, reader);
            } else if is_suspect && self.audit.is_writable(&path) {
                self.warnings.insert(format!("git obeys {}, in a repository that changed during the run; check that it is yours", path.display()));
            }
        }
    }

    fn has_changed(&self, path: &Path) -> bool {
        fs::symlink_metadata(path).is_ok_and(|meta| (meta.ctime(), meta.ctime_nsec()) >= self.began)
    }

    fn name(&mut self, path: &Path) {
        if self.audit.is_writable(path) {
            self.warnings.insert(format!(
                "{} appeared or changed during the run; review it, since the host's tools obey it",
                path.display()
            ));
        }
    }

    fn set_aside(&mut self, path: &Path, reader: Reader) {
        // A link that the command made must not lead us to rename anything beyond its reach.
        let real_dir = path.parent().and_then(|dir| paths::real(dir).ok());
        let (Some(dir), Some(name)) = (real_dir, path.file_name().map(Path::new)) else { return };
        if !self.audit.is_writable(&dir) || !self.audit.is_writable(&dir.join(name)) {
            return;
        }
        // Git runs no hook of such a name.
        if name.to_string_lossy().contains(SUFFIX) {
            return;
        }
        let shown = path.display();
        self.warnings.insert(match rename_aside(&dir, name) {
            Ok(new) => {
                let rest = match (reader == Reader::GitConfig).then(|| keep_inert(&dir, &new, name)) {
                    Some(Ok(true)) => ", and only its harmless settings remain in force".to_owned(),
                    Some(Err(error)) => format!(", and its harmless settings cannot be written back ({})", describe(&error)),
                    Some(Ok(false)) | None => String::new(),
                };
                format!("{shown} appeared or changed during the run and git would obey it, so it is now {}{rest}; rename it back if it is yours", new.display())
            }
            Err(error) => format!("{shown} appeared during the run and cannot be set aside ({}); remove it before you use git there", describe(&error)),
        });
    }
}

/// Writes the inert entries of the configuration `from` to `to`, so that the repository keeps its
/// format, remotes and branches. Returns whether there were any.
fn keep_inert(dir: &Path, from: &Path, to: &Path) -> io::Result<bool> {
    // Through a link, this would copy another file's settings into the command's reach.
    let Some((content, original)) = read_exact(&dir.join(from), config::MAX_FILE_BYTES) else {
        return Ok(false);
    };
    let mut entries = config::from_bytes(&content).unwrap_or_default();
    entries.retain(inert::is_inert);
    if entries.is_empty() {
        return Ok(false);
    }
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    let mode = Mode::from(original.mode() & 0o666);
    let mut file = File::from(openat(open_exact(dir)?, to, flags, mode)?);
    if rustix::process::geteuid().is_root() {
        fchown(&file, Some(original.uid()), Some(original.gid()))?;
    }
    file.write_all(config::write(&entries).as_bytes()).map(|()| true)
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

/// What lies beneath `root`, the shallowest first and within bounds.
fn files_beneath(root: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    let mut pending = VecDeque::from([root.to_owned()]);
    for _ in 0..DIRECTORIES_SEARCHED {
        let Some(dir) = pending.pop_front() else { break };
        for entry in lookup::entries(&dir) {
            match entry.file_type() {
                Ok(kind) if kind.is_dir() => pending.push_back(entry.path()),
                _ => files.push(entry.path()),
            }
        }
    }
    files
}

/// The directories at or beneath `root` that have a `.git`, the shallowest first.
fn search(root: &Path, budget: u128) -> BTreeSet<PathBuf> {
    let mut checkouts = BTreeSet::new();
    let mut pending = VecDeque::from([root.to_owned()]);
    for _ in 0..budget {
        let Some(dir) = pending.pop_front() else { break };
        for entry in lookup::entries(&dir) {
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
