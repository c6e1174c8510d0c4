//! The supervisor's hold on the change set of its sandbox.

use std::{
    collections::BTreeSet,
    fs::{self, DirBuilder, Permissions},
    io,
    os::unix::fs::{DirBuilderExt, PermissionsExt, chown},
    path::{Path, PathBuf},
};

use rustix::{process::geteuid, time::ClockId};

use super::{
    baseline::{AnyPath, Baseline},
    digests::Digests,
    fitness, layer,
    outset::{self, Index},
    scan::Scan,
    store::{self, FORMAT_VERSION, Lock, Record, Set, Store},
    tree::{Dir, MODE_BITS, Time},
};
use crate::{
    error::{Error, Result, Step},
    host::{files, paths},
    plan::{Ids, MountKind, Plan, Recording},
    report::{Changes, Report},
};

/// Dropped without [`Self::finish`], it leaves the set only if something has been written to it.
pub(crate) struct Recorder {
    set: Set,
    lock: Lock,
    baseline: Baseline,
    digests: Digests,
    /// Until the command has changed it.
    index: Option<Index>,
    has_sought_foreign: bool,
    is_removed: bool,
}

impl Recorder {
    /// Makes and locks the set that `plan` will mount, if it has one.
    pub(crate) fn start(plan: &mut Plan) -> Result<Option<Self>> {
        let Some(recording) = &plan.recording else { return Ok(None) };
        let Recording { name, workspace, directory, .. } = recording;
        fitness::check_mounts(workspace)?;
        let path = &directory.source;
        let store = Store(path.parent().unwrap_or(path).to_owned());
        store.sweep();
        let (set, lock) = match store.find(name)? {
            None => {
                let lock = store.claim(name)?;
                let record = Record {
                    version: FORMAT_VERSION,
                    workspace: workspace.clone(),
                    began: now(path),
                    hidden: Vec::new(),
                    guarded: Vec::new(),
                    inodes: outset::inodes(workspace),
                };
                (Set { name: name.clone(), path: path.clone(), record }, lock)
            }
            Some(set) if recording.resumes && set.record.workspace == *workspace => {
                let lock = set.lock()?;
                (set, lock)
            }
            Some(_) => return Err(store::taken(name)),
        };
        let mut recorder = Self {
            baseline: set.baseline()?,
            index: Index::hold(workspace, set.record.began),
            set,
            lock,
            digests: Digests::default(),
            has_sought_foreign: false,
            is_removed: false,
        };
        recorder.note_protected(plan, recording);
        recorder.prepare(directory.owner)?;
        let made = rustix::fs::stat(path).step(format_args!("inspect {}", path.display()))?;
        plan.recording.iter_mut().for_each(|set| set.directory.checked = Some((&made).into()));
        Ok(Some(recorder))
    }

    fn note_protected(&mut self, plan: &Plan, recording: &Recording) {
        let Record { workspace, hidden, guarded, .. } = &mut self.set.record;
        let add = |known: &mut Vec<AnyPath>, new: Vec<PathBuf>| {
            let within = new.iter().filter_map(|path| path.strip_prefix(&workspace).ok());
            let all: BTreeSet<_> =
                known.drain(..).map(|path| path.0).chain(within.map(Path::to_owned)).collect();
            known.extend(all.into_iter().map(AnyPath));
        };
        let real = |path: &PathBuf| paths::destination(path).0;
        let inside = plan.mounts.iter().find_map(|mount| {
            mount.as_bind().filter(|bind| bind.is_copy_on_write()).map(|_| &mount.target)
        });
        let masks = plan.mounts.iter().filter(|mount| matches!(mount.kind, MountKind::Mask));
        let masked =
            masks.filter_map(|mask| Some(workspace.join(mask.target.strip_prefix(inside?).ok()?)));
        add(hidden, plan.hidden.iter().map(real).chain(masked).collect());
        add(
            guarded,
            recording
                .guarded
                .iter()
                .flat_map(|file| [paths::normalise(file), real(file)])
                .collect(),
        );
    }

    /// Readies the directory for a mount.
    fn prepare(&mut self, owner: Option<Ids>) -> Result<()> {
        let Set { path, record, .. } = &self.set;
        Dir::at(path).and_then(|dir| layer::check_support(&dir)).map_err(|cause| {
            Error::setup(format!(
                "{} is on a file system that cannot keep a change set's extended attributes",
                path.display()
            ))
            .caused_by(cause)
            .with_remedy("set XDG_STATE_HOME to a directory on ext4, XFS or Btrfs")
        })?;
        let [upper, work] = [Recording::UPPER, Recording::WORK].map(|name| path.join(name));
        let make = || -> io::Result<()> {
            let mut builder = DirBuilder::new();
            builder.mode(0o700);
            if upper.exists() {
                // Overlayfs refuses what a volatile mount has used before.
                files::remove_tree(&work)?;
            } else {
                builder.create(&upper)?;
                let mode = fs::metadata(&record.workspace)?.permissions().mode() & MODE_BITS;
                fs::set_permissions(&upper, Permissions::from_mode(mode))?;
            }
            builder.create(&work)?;
            if let Some(Ids { uid, gid }) = owner.filter(|_| geteuid().is_root()) {
                [path, &upper, &work]
                    .iter()
                    .try_for_each(|dir| chown(dir, Some(uid), Some(gid)))?;
            }
            self.set.save_record(&self.lock)
        };
        make().step(format_args!("create {}", path.display()))?;
        if std::mem::take(&mut self.baseline.is_complete) {
            self.set.save(&self.baseline, &self.lock)?;
        }
        Ok(())
    }

    /// Says in `report` what has changed so far. The sandbox may be running.
    pub(crate) fn survey(&mut self, report: &mut Report) {
        self.digests.hurry();
        let changes = self.take_stock(false);
        self.tell(changes, report);
    }

    /// As [`Self::survey`], once the sandbox has ended. A set with no changes is removed.
    pub(crate) fn finish(mut self, report: &mut Report) {
        // A write through a shared mapping need not have moved a file's times.
        self.digests = Digests::default();
        let changes = self.take_stock(true);
        let cleaned = if matches!(changes, Ok(None)) {
            self.is_removed = true;
            self.set.remove(&self.lock)
        } else {
            files::remove_tree(&self.set.path.join(Recording::WORK)).step("tidy the change set")
        };
        report.warnings.extend(cleaned.err().map(|error| error.to_string()));
        self.tell(changes, report);
    }

    fn take_stock(&mut self, is_complete: bool) -> Result<Option<Changes>> {
        self.note_index();
        let scan = Scan::of(&self.set, &self.baseline, &mut self.digests)?;
        let changes = Some(scan.summary(&self.set.name)).filter(|changes| changes.count > 0);
        let baseline =
            Baseline { is_applying: self.baseline.is_applying, ..scan.baseline(is_complete) };
        if baseline != self.baseline && (changes.is_some() || !is_complete) {
            self.set.save(&baseline, &self.lock)?;
            self.baseline = baseline;
        }
        Ok(changes)
    }

    /// The user's `git status` may have rewritten the index by the time that the command does.
    fn note_index(&mut self) {
        let is_in_layer = |_: &mut Index| {
            let layer = Dir::at(&self.set.path.join(Recording::UPPER));
            layer.and_then(|layer| layer.file(Index::PATH.as_ref())).is_ok()
        };
        if let Some(base) = self.index.take_if(is_in_layer).and_then(Index::into_base) {
            self.baseline.paths.entry(Index::PATH.into()).or_insert(base);
        }
    }

    fn tell(&mut self, changes: Result<Option<Changes>>, report: &mut Report) {
        match changes {
            Ok(changes) => report.changes = changes,
            Err(error) => report.warnings.push(format!(
                "{error}; what the command wrote is in {}",
                self.set.path.join(Recording::UPPER).display()
            )),
        }
        // The kernel's own word for it is "Value too large for defined data type".
        if !report.success() && !std::mem::replace(&mut self.has_sought_foreign, true) {
            report.warnings.extend(fitness::find_foreign(&self.set.record.workspace).map(|path| {
                format!(
                    "{} has another owner or group than the workspace, so it cannot be changed under cow; if the command tried to, give it the workspace's",
                    path.display()
                )
            }));
        }
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        let is_bare = || match fs::read_dir(self.set.path.join(Recording::UPPER)) {
            Ok(mut entries) => entries.next().is_none(),
            Err(error) => error.kind() == io::ErrorKind::NotFound,
        };
        if !self.is_removed && is_bare() {
            // The next sweep tries again.
            let _ = self.set.remove(&self.lock);
        }
    }
}

/// The moment from which a change on the host is the user's.
///
/// Files are stamped by a clock that lags by up to a tick. Going by that one would blame the user
/// for a file written just before the run. Since Linux 6.13, changing a file whose times have just
/// been read, as `set` is about to be changed, brings that clock up to date.
fn now(set: &Path) -> Time {
    let now = Time::of(ClockId::Realtime);
    let _ = fs::metadata(set);
    now
}
