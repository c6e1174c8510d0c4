//! The supervisor's care of the workspace, from before a sandbox starts until after it has ended.

use std::{
    cell::LazyCell,
    collections::BTreeSet,
    fs,
    io::{self, Read},
    os::{fd::OwnedFd, unix::fs::lchown},
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use agentbox_core::{
    error::{Error, Result, Step, describe},
    plan::{Access, Autoloaded, FileId, Git, Plan, Reader, WatchedPaths},
    report::{Denial, DenialKind, Report},
    sys::fs::open_beneath,
};
use agentbox_host::{Host, lookup, paths, text::shell_word};
use rustix::fs::{AtFlags, OFlags, unlinkat};

use crate::{
    audit::Auditor,
    autoloaded::Survey,
    config_copy::Mirror,
    git::{self, Repository, config},
    journal::Journal,
    pre_commit::Patches,
    replacements::Replacements,
    scratch,
    search::{Found, Search},
    secrets::{self, Remembered},
    set_aside::Findings,
    set_id::SetIdFiles,
    window::Window,
};

/// How long a result waits for git's lock on a configuration.
const LOCK_ATTEMPTS: u32 = 100;
const LOCK_PAUSE: Duration = Duration::from_millis(10);

const MAX_NAMED: usize = 10;

#[derive(Clone, Copy)]
pub enum Cover {
    Mask,
    Guard,
}

/// What the protection needs of a running sandbox.
pub trait Sandbox {
    /// Puts back the guards and masks that the host has displaced.
    fn restore_mounts(&mut self) -> Result<()>;
    /// Covers a host path from now on, wherever it appears. Returns whether this tier can.
    fn cover(&mut self, path: &Path, cover: Cover) -> Result<bool>;
    /// A number that stays the same only while none of its processes runs.
    fn activity(&self) -> Option<u64>;
    /// The tmpfs at `target`.
    fn scratch(&self, target: &Path) -> Option<OwnedFd>;
}

pub struct Protection<'a> {
    plan: &'a Plan,
    /// Most runs never need it.
    host: LazyCell<Host>,
    auditor: Auditor<'a>,
    search: Search,
    replacements: Replacements,
    set_id: SetIdFiles,
    mirrors: Vec<Mirror<'a>>,
    journal: Option<Journal>,
    /// The sandbox's scratch space for git, and that around the workspace.
    git_scratch: Option<OwnedFd>,
    outer_scratch: Option<OwnedFd>,
    /// The sandbox's activity at the last two patrols.
    activity: [Option<u64>; 2],
    /// What was there when the last command ended. Anything else at the next start is the user's.
    seen: BTreeSet<PathBuf>,
    secrets: BTreeSet<PathBuf>,
    masked: BTreeSet<PathBuf>,
    remembered: Option<Remembered>,
    patches: Option<Patches>,
    /// Where git keeps the metadata of linked worktrees, and those of them that need no more care.
    worktrees: Option<(PathBuf, BTreeSet<PathBuf>)>,
    /// The warnings that earlier calls have been given.
    told: BTreeSet<String>,
}

impl<'a> Protection<'a> {
    /// Call it before the sandbox starts.
    pub fn start(plan: &'a Plan) -> Result<Self> {
        let Plan { audit, git, workspace, .. } = plan;
        let findings = Findings::new(audit, plan.process.user);
        let is_cow =
            |file: &Path| plan.recording.as_ref().is_some_and(|it| it.locate(file).is_some());
        let mirrors =
            git.copies.iter().map(|it| Mirror::new(it, &git.callers_files, is_cow(&it.file)));
        let mut protection = Self {
            plan,
            host: LazyCell::new(Host::observe),
            auditor: Auditor::new(findings, Window::from_now()),
            search: Search {
                listed: audit.listed.clone(),
                unlisted: audit.unlisted.clone().into(),
                hidden: audit.hidden.clone(),
            },
            // A file that could not be read now would later pass for one that was replaced.
            replacements: lookup::conclusive(|| Ok(Replacements::watch(&audit.guarded)))?,
            set_id: SetIdFiles::beneath(&audit.roots),
            mirrors: mirrors.collect(),
            journal: None,
            git_scratch: None,
            outer_scratch: None,
            activity: [None; 2],
            seen: BTreeSet::new(),
            secrets: workspace.iter().flat_map(|it| it.secrets.clone()).collect(),
            masked: workspace.iter().flat_map(|it| it.masked.clone()).collect(),
            remembered: None,
            patches: Patches::of(plan),
            worktrees: workspace.as_ref().and_then(|it| known_worktrees(&it.path, audit)),
            told: BTreeSet::new(),
        };
        protection.remember_secrets();
        protection.keep_masks_out_of_git();
        protection.write_journal();
        protection.map_owner();
        if let Some(dir) = &git.mount_point {
            make_mount_point(dir).step(format_args!("create {}", dir.display()))?;
        }
        Ok(protection)
    }

    /// Call it while the sandbox is being set up, when the supervisor has time to spare.
    pub fn look_around(&mut self) {
        self.set_id.search();
    }

    fn warn(&mut self, warning: String) {
        self.auditor.findings.warnings.insert(warning);
    }

    fn remember_secrets(&mut self) {
        let Some(workspace) = &self.plan.workspace else { return };
        if workspace.access == Access::ReadOnly || self.secrets.is_empty() {
            return;
        }
        let open = || Remembered::open(&workspace.path, &self.host);
        let record = self.remembered.take().map_or_else(open, Ok);
        if let Err(error) = record.and_then(|it| self.remembered.insert(it).add(&self.secrets)) {
            self.warn(format!(
                "the names of the masked files cannot be kept ({}), so a later run would show one that this command adds to git; set XDG_STATE_HOME to a directory that you can write",
                describe(&error)
            ));
        }
    }

    fn keep_masks_out_of_git(&mut self) {
        if !self.plan.audit.roots.is_empty() {
            self.auditor.findings.checkouts.expect_masked(&self.secrets & &self.masked);
        }
    }

    /// `git worktree prune` would delete the metadata of a worktree that the user has added since the
    /// start, because its checkout is out of sight.
    fn guard_new_worktrees(&mut self, sandbox: &mut dyn Sandbox) -> Result<()> {
        let Some((dir, known)) = &mut self.worktrees else { return Ok(()) };
        for metadata in lookup::entries(dir).map(|entry| entry.path()) {
            let top = (!known.contains(&metadata)).then(|| git::checkout_of(&metadata)).flatten();
            let Some(top) =
                top.filter(|top| git::follow(&top.join(".git")).as_ref() == Some(&metadata))
            else {
                continue;
            };
            if !self.plan.audit.is_writable(&top) {
                sandbox.cover(&metadata, Cover::Guard)?;
            }
            known.insert(metadata);
        }
        Ok(())
    }

    fn map_owner(&mut self) {
        let Some(workspace) = &self.plan.workspace else { return };
        if let Err(error) = self.auditor.findings.checkouts.map_owner(&workspace.path) {
            self.warn(format!(
                "git's index cannot be updated ({}), so run `git status` before `git reset` or `git stash`",
                describe(&error)
            ));
        }
    }

    fn write_journal(&mut self) {
        if self.plan.audit.roots.is_empty() {
            return;
        }
        let journal = self.journal.take().map_or_else(Journal::create, Ok);
        let written = journal.and_then(|journal| {
            self.journal.insert(journal).write(&self.auditor, self.plan.process.user)
        });
        if let Err(error) = written {
            self.warn(format!(
                "the run's audit cannot be recorded ({}), so no later run could finish it after a kill; set XDG_RUNTIME_DIR to a directory that you can write",
                describe(&error)
            ));
        }
    }

    /// Takes hold of the scratch space that must be read even after the sandbox has ended.
    pub fn hold_scratch(&mut self, sandbox: &dyn Sandbox) {
        let outer = || sandbox.scratch(scratch::around_workspace(self.plan)?);
        self.outer_scratch = self.outer_scratch.take().or_else(outer);
        self.git_scratch =
            self.git_scratch.take().or_else(|| sandbox.scratch(Git::DIRECTORY.as_ref()));
        self.patches.iter_mut().for_each(|patches| patches.hold(|target| sandbox.scratch(target)));
    }

    /// The regular look while a command runs. If it fails, the sandbox must end.
    pub fn patrol(&mut self, sandbox: &mut dyn Sandbox) -> Result<()> {
        self.restore(sandbox)?;
        self.auditor.patrol();
        self.guard_new_worktrees(sandbox)?;
        self.auditor.findings.warnings.extend(self.patches.iter_mut().flat_map(Patches::save));
        self.hear_of_checkout();
        // A failure is reported at the end, if it lasts.
        self.sync_configs();
        self.set_id.search();
        self.auditor.findings.warnings.extend(self.set_id.strip(self.auditor.window));
        self.journal.iter().try_for_each(Journal::touch).step("record the run's audit")?;
        self.auditor.findings.check_plantings()
    }

    /// Call it whenever a mount has gone.
    pub fn restore(&mut self, sandbox: &mut dyn Sandbox) -> Result<()> {
        self.hold_scratch(sandbox);
        self.replacements.before_check();
        sandbox.restore_mounts()?;
        self.replacements.after_check();
        if !self.plan.audit.roots.is_empty() {
            // An event may have come just before the last sample, so one more is compared.
            let now = sandbox.activity();
            let was_idle = now.is_some() && self.activity == [now; 2];
            self.activity = [self.activity[1], now];
            self.replacements.judge(was_idle, &mut self.auditor.findings);
        }
        Ok(())
    }

    fn hear_of_checkout(&mut self) {
        let checkouts = &mut self.auditor.findings.checkouts;
        let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK;
        let signal = self.git_scratch.iter().find_map(|dir| {
            let (file, mut message) =
                (open_beneath(dir, Git::CHECKOUT_SIGNAL, flags).ok()?, Vec::new());
            file.take(config::MAX_FILE_BYTES).read_to_end(&mut message).ok().map(|_| (dir, message))
        });
        let Some((dir, message)) = signal else {
            checkouts.catch_up();
            return;
        };
        checkouts.hear(&message);
        // The checkout may have made a new setting since the last look.
        self.auditor.patrol();
        if self.auditor.findings.checkouts.catch_up() {
            // If it stays, the hook goes on by itself after a while.
            let _ = unlinkat(dir, Git::CHECKOUT_SIGNAL, AtFlags::empty());
        }
    }

    /// Returns the configurations that are not in step, each with the error, or with none if it may
    /// be at the next attempt.
    fn sync_configs(&mut self) -> Vec<(&'a Path, Option<io::Error>)> {
        let Some(scratch) = &self.git_scratch else { return Vec::new() };
        let sync = |mirror: &mut Mirror<'a>| {
            let file = mirror.planned.file.as_path();
            match self.replacements.is_settled(file).then(|| mirror.sync(scratch, &self.host)) {
                Some(Ok(true)) => None,
                Some(Ok(false)) | None => Some((file, None)),
                Some(Err(error)) => Some((file, Some(error))),
            }
        };
        self.mirrors.iter_mut().filter_map(sync).collect()
    }

    /// Refuses a call whose workspace is no longer the directory that the sandbox has.
    pub fn check_workspace(&self) -> Result<()> {
        let Some(workspace) = &self.plan.workspace else { return Ok(()) };
        if workspace.path.metadata().is_ok_and(|meta| FileId::from(&meta) == workspace.id) {
            return Ok(());
        }
        Err(Error::input(format!(
            "{} has been moved or replaced since the sandbox started",
            workspace.path.display()
        ))
        .with_remedy("move it back, or stop the sandbox and start another"))
    }

    /// Call it before a call starts. `was_idle` says that the sandbox has had no process since the
    /// last result. What has appeared meanwhile is then the user's, and is protected as at a start.
    pub fn wake(&mut self, sandbox: &mut dyn Sandbox, was_idle: bool) -> Result<()> {
        self.restore(sandbox)?;
        self.guard_new_worktrees(sandbox)?;
        self.auditor.findings.plantings.clear();
        if was_idle || self.plan.audit.roots.is_empty() {
            let earlier = std::mem::replace(&mut self.auditor.window, Window::from_now());
            let (in_old, in_new) = self.search.revisit(earlier);
            lookup::conclusive(|| {
                [in_old, in_new].into_iter().try_for_each(|it| self.adopt(it, sandbox))
            })?;
            self.write_journal();
            self.keep_masks_out_of_git();
            self.map_owner();
        }
        self.sync_configs();
        Ok(())
    }

    fn adopt(&mut self, mut found: Found, sandbox: &mut dyn Sandbox) -> Result<()> {
        let audit = &self.plan.audit;
        for list in
            [&mut found.settings, &mut found.checkouts, &mut found.secrets, &mut found.fifos]
        {
            list.retain(|path| self.seen.insert(path.clone()) && !audit.settled.contains(path));
        }
        let workspace = self.plan.workspace.as_ref().filter(|_| !found.secrets.is_empty());
        for secret in workspace
            .into_iter()
            .flat_map(|it| secrets::find(&it.path, &found.secrets, &self.host))
            .collect::<Vec<_>>()
        {
            if self.secrets.insert(secret.clone()) && sandbox.cover(&secret, Cover::Mask)? {
                self.masked.insert(secret);
                self.remember_secrets();
            }
        }
        for fifo in found.fifos.iter().filter(|fifo| !audit.is_writable(fifo)) {
            sandbox.cover(fifo, Cover::Mask)?;
        }
        found.checkouts.retain(|checkout| audit.is_writable(checkout));
        let in_checkouts =
            (!found.checkouts.is_empty()).then(|| Survey::of(&found.checkouts, &self.host).files);
        let settings =
            found.settings.into_iter().map(|path| Autoloaded { path, reader: Reader::Tools });
        for file in
            in_checkouts.into_iter().flatten().chain(settings).chain(audit.absent.iter().cloned())
        {
            let is_new =
                !self.auditor.adopted.contains(&file.path) && !audit.settled.contains(&file.path);
            let Some(real) = is_new.then(|| paths::real(&file.path).ok()).flatten() else {
                continue;
            };
            self.auditor.adopted.insert(file.path);
            if audit.is_writable(&real) && sandbox.cover(&real, Cover::Guard)? {
                self.auditor.adopted.insert(real.clone());
                self.replacements.add(Autoloaded { path: real, ..file });
            }
        }
        Ok(())
    }

    /// Checks everything after a run or a call, and adds what is new to its result.
    pub fn conclude(&mut self, run_time: Duration, report: &mut Report) {
        if !self.plan.audit.roots.is_empty() {
            self.audit(run_time);
        }
        self.keep_masks_out_of_git();
        self.auditor.findings.warnings.extend(self.patches.iter_mut().flat_map(Patches::conclude));
        self.conclude_configs(report);
        self.warn_of_lost_writes();
        self.warn_of_unsigned_commits();
        let warnings = std::mem::take(&mut self.auditor.findings.warnings);
        report.warnings.extend(warnings.into_iter().filter(|it| self.told.insert(it.clone())));
        report.warnings.extend(self.auditor.findings.checkouts.take_warnings());
        let shown = |path: &Path| path.to_string_lossy().into_owned();
        report.workspace = self.plan.workspace.as_ref().map(|workspace| shown(&workspace.path));
        report.masked = self.masked.iter().map(|path| shown(path)).collect();
    }

    fn audit(&mut self, run_time: Duration) {
        self.hear_of_checkout();
        match lookup::conclusive(|| Ok(self.auditor.check(&mut self.search, run_time))) {
            Ok(all) => {
                for Found { checkouts, secrets, fifos, .. } in all {
                    self.warn_of_new_secrets(&secrets);
                    self.seen.extend([checkouts, secrets, fifos].into_iter().flatten());
                }
            }
            Err(error) => self.warn(format!(
                "a file that the host would run or load may have been missed: {error}"
            )),
        }
        self.set_id.search();
        self.auditor.findings.warnings.extend(self.set_id.strip(self.auditor.window));
    }

    /// A later command would leave them out of its commit without a word.
    fn warn_of_new_secrets(&mut self, candidates: &[PathBuf]) {
        let is_new = |file: &&PathBuf| {
            !self.secrets.contains(*file) && self.auditor.window.has_changed(file)
        };
        let new: Vec<_> = candidates.iter().filter(is_new).cloned().collect();
        let workspace = self.plan.workspace.as_ref().filter(|_| !new.is_empty());
        let Some(workspace) = workspace.filter(|it| Repository::around(&it.path).is_some()) else {
            return;
        };
        let new = &secrets::find(&workspace.path, &new, &self.host) - &self.secrets;
        if !new.is_empty() {
            self.warn(format!(
                "later runs will mask {} as secret, and their git will ignore that; `git add` what is no secret",
                some_of(new.iter().map(shell_word).collect())
            ));
        }
    }

    fn conclude_configs(&mut self, report: &mut Report) {
        let mut behind = self.sync_configs();
        for _ in 0..LOCK_ATTEMPTS {
            if behind
                .iter()
                .any(|(file, error)| error.is_none() && self.replacements.is_settled(file))
            {
                thread::sleep(LOCK_PAUSE);
                behind = self.sync_configs();
            }
        }
        for (file, error) in behind {
            let obstacle = if file.exists() { "it is in use" } else { "it is no longer there" };
            let reason = error.map_or_else(|| obstacle.into(), |error| describe(&error));
            self.warn(format!(
                "changes to {} may not have reached the host: {reason}",
                file.display()
            ));
        }
        for mirror in &mut self.mirrors {
            let (file, names) = (&mirror.planned.file, mirror.take_refused());
            if !names.is_empty() {
                let settings = some_of(names);
                report
                    .warnings
                    .push(format!("these git settings did not reach the host: {settings}"));
                let denial = Denial::new(DenialKind::File, file.to_string_lossy(), "guard");
                report.denials.push(denial.fixed_by("--rw", file));
            }
        }
    }

    fn warn_of_lost_writes(&mut self) {
        let Some(scratch) = &self.outer_scratch else { return };
        let written = scratch::beside_workspace(self.plan, scratch, &self.host);
        if !written.is_empty() {
            self.warn(format!(
                "what was written to {} lies outside the workspace, and ends with the sandbox; write it in the workspace, or make the directory first and pass --rw",
                some_of(written.iter().map(shell_word).collect())
            ));
        }
    }

    fn warn_of_unsigned_commits(&mut self) {
        let Some(log) = &self.plan.git.unsigned_log else { return };
        let in_layer = self.plan.recording.as_ref().and_then(|set| set.in_layer(log));
        if self.auditor.window.has_changed(in_layer.as_ref().unwrap_or(log)) {
            self.warn("you sign your commits, and the sandbox has no key, so any that it made are unsigned; to sign the last, run `git commit --amend --no-edit` outside".into());
        }
    }

    /// As [`Self::conclude`], once the sandbox has ended. Returns the configurations that its change
    /// set is to hold, each with its content.
    pub fn finish(mut self, run_time: Duration, report: &mut Report) -> Vec<(PathBuf, Vec<u8>)> {
        // With no process left, no guard needs to be put back first.
        for _ in 0..2 {
            self.replacements.before_check();
            self.replacements.after_check();
            self.replacements.judge(false, &mut self.auditor.findings);
        }
        self.conclude(run_time, report);
        if let Some(remembered) = self.remembered.take().filter(|_| self.plan.recording.is_none()) {
            // What stays on record only stays masked.
            let _ = remembered.release(&self.host);
        }
        self.journal.take().into_iter().for_each(Journal::remove);
        let recorded = |mirror: Mirror| {
            let content = mirror.recorded.filter(|content| *content != mirror.planned.original)?;
            Some((mirror.planned.file.clone(), content))
        };
        std::mem::take(&mut self.mirrors).into_iter().filter_map(recorded).collect()
    }

    /// For a sandbox whose command never started, so that there is nothing to audit.
    pub fn abandon(mut self) {
        self.journal.take().into_iter().for_each(Journal::remove);
    }
}

impl Drop for Protection<'_> {
    fn drop(&mut self) {
        // It fails if the user has put something there, which is then theirs.
        let _ = self.plan.git.mount_point.as_ref().map(fs::remove_dir);
    }
}

fn known_worktrees(top: &Path, audit: &WatchedPaths) -> Option<(PathBuf, BTreeSet<PathBuf>)> {
    audit.roots.first()?;
    let dir = Repository::at(top).ok()??.common_dir.join("worktrees");
    // The plan has guarded the `gitdir` of each that it has seen to.
    let planned = audit.guarded.iter().filter_map(|(file, _)| file.path.parent());
    let known = planned.filter(|it| it.parent() == Some(&dir)).map(Path::to_owned).collect();
    audit.is_writable(&dir).then_some((dir, known))
}

/// Makes `dir` with the owner of its parent, unless another run has just done so.
fn make_mount_point(dir: &Path) -> io::Result<()> {
    match fs::create_dir(dir) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => return Ok(()),
        made => made?,
    }
    let parent = rustix::fs::stat(dir.join(".."))?;
    let is_root = rustix::process::geteuid().is_root();
    lchown(dir, is_root.then_some(parent.st_uid), is_root.then_some(parent.st_gid))
}

fn some_of(mut names: Vec<String>) -> String {
    let more = names.len().saturating_sub(MAX_NAMED);
    names.truncate(MAX_NAMED);
    names.extend((more > 0).then(|| format!("and {more} more")));
    names.join(", ")
}
