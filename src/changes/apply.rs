//! Writes a set's changes to its workspace.
//!
//! Each file is made under another name and then renamed, and what the host has already is no
//! change. So a killed `apply` tears nothing, and the next one goes on from where it was.

use std::{
    ffi::{CStr, CString},
    fs::File,
    io::{self, Read, Seek},
    path::{Path, PathBuf},
};

use rustix::{
    fs::{self, AtFlags, FileType, Gid, Mode, OFlags, SeekFrom, Uid},
    io::Errno,
    process::geteuid,
};
use serde::Serialize;

use super::{
    baseline::{Base, Baseline, State},
    obeyed::Obeyed,
    scan::{Entry, Scan, worth_listing},
    selection::{Chosen, Fate, select},
    store::Set,
    tree::{Dir, Node, c_path, unless_gone},
};
use crate::{
    error::{Error, Result, Step},
    host::Host,
    plan::Label,
    sys::owner::as_owner,
};

/// Beyond this many changes, syncing the whole file system is quicker than syncing each file.
const MAX_SYNCED_SINGLY: usize = 64;

/// What becomes of a path that the user has changed too.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Conflicts {
    Refuse,
    Overwrite,
}

/// What an `apply` did.
#[derive(Serialize)]
pub(crate) struct Applied {
    pub name: Label,
    pub applied: Vec<String>,
    /// The paths that the user has changed too. If there are any, nothing was written.
    pub conflicts: Vec<String>,
    /// What the host would obey, and so is applied only by name.
    pub withheld: Vec<String>,
    /// FIFOs, sockets and devices.
    pub skipped: Vec<String>,
    /// How many changes are still in the set. With none, it has been removed.
    pub remaining: usize,
}

impl Set {
    /// Applies the changes at and beneath `paths`, or with no paths all of them.
    pub(crate) fn apply(
        self,
        paths: &[PathBuf],
        conflicts: Conflicts,
        host: &Host,
    ) -> Result<Applied> {
        let lock = self.lock()?;
        let scan = self.scan()?;
        let chosen = Chosen::new(paths, &self, &scan)?;
        let obeyed = crate::host::lookup::conclusive(|| Ok(Obeyed::in_set(&self, &scan, host)))?;
        let fates = select(&scan, &chosen, &obeyed);
        let judged = || scan.entries.iter().zip(fates.iter().copied());
        let with =
            |wanted| judged().filter(move |(_, fate)| *fate == wanted).map(|(entry, _)| entry);
        let taken: Vec<_> = with(Fate::Taken).collect();
        let left = judged().filter(|(entry, fate)| entry.is_pending() && *fate != Fate::Taken);
        let skipped = scan.skipped.iter().filter(|path| chosen.includes(path));
        let is_conflict = |entry: &&&Entry| {
            conflicts == Conflicts::Refuse && (entry.has_user_changed() || !entry.is_pending())
        };
        let mut outcome = Applied {
            name: self.name.clone(),
            applied: Vec::new(),
            conflicts: taken.iter().filter(is_conflict).map(|entry| entry.label()).collect(),
            withheld: worth_listing(with(Fate::Obeyed)).map(Entry::label).collect(),
            skipped: skipped.map(|path| path.to_string_lossy().into_owned()).collect(),
            remaining: worth_listing(scan.pending()).count(),
        };
        if !outcome.conflicts.is_empty() {
            return Ok(outcome);
        }

        // Our own writes move the times by which an unnoted path would be judged.
        let mut baseline = Baseline { is_applying: true, ..scan.baseline(true) };
        self.save(&baseline, &lock)?;
        Writer::new(&self, &scan, taken.len()).step("inspect the workspace")?.write(&taken)?;
        outcome.applied = worth_listing(taken.iter().copied()).map(Entry::label).collect();
        outcome.remaining = worth_listing(left.map(|(entry, _)| entry)).count();
        if outcome.remaining == 0 {
            return self.remove(&lock).map(|()| outcome);
        }
        // What has been applied is no longer a change, whatever the user does to it next.
        let after = self.scan()?;
        for entry in after.entries.iter().filter(|entry| entry.now == entry.new) {
            baseline.paths.insert(entry.path.clone(), Base::of(entry.now.clone()));
        }
        for entry in taken.iter().filter(|entry| entry.new.is_absent()) {
            baseline.paths.insert(entry.path.clone(), Base::of(State::Absent));
        }
        self.save(&baseline, &lock).map(|()| outcome)
    }

    /// Removes what a killed `apply` was writing, as far as the workspace is still there.
    pub(super) fn remove_drafts(&self) {
        let Ok(scan) = self.scan() else { return };
        let Ok(writer) = Writer::new(self, &scan, 0) else { return };
        let directories = scan.entries.iter().filter(|entry| entry.now.is_dir());
        for path in directories.map(|entry| &*entry.path).chain([Path::new("")]) {
            let _ = scan.workspace.dir(path).and_then(|dir| remove(&dir, &writer.draft));
        }
    }
}

struct Writer<'a> {
    scan: &'a Scan,
    draft: CString,
    /// The workspace's, where that is not who we are.
    owner: Option<(Uid, Gid)>,
    syncs_singly: bool,
}

impl<'a> Writer<'a> {
    fn new(set: &Set, scan: &'a Scan, changes: usize) -> io::Result<Self> {
        let Node { uid, gid, .. } = scan.workspace.node()?;
        Ok(Self {
            scan,
            draft: c_path(set.draft_name())?,
            owner: geteuid().is_root().then(|| (Uid::from_raw(uid), Gid::from_raw(gid))),
            syncs_singly: changes <= MAX_SYNCED_SINGLY,
        })
    }

    fn write(&self, taken: &[&Entry]) -> Result<()> {
        let is_in_the_way = |entry: &Entry| {
            !entry.now.is_absent()
                && (entry.new.is_absent() || entry.now.is_dir() != entry.new.is_dir())
        };
        for entry in taken.iter().rev().filter(|entry| is_in_the_way(entry)) {
            self.at(entry, |dir, name| self.clear(entry, dir, name))?;
        }
        for entry in taken.iter().filter(|entry| entry.new.is_dir()) {
            self.at(entry, |dir, name| self.directory(entry, dir, name))?;
        }
        // In the order in which they were written, which is what `make` goes by.
        let mut files: Vec<_> = taken.iter().filter(|entry| entry.new.size().is_some()).collect();
        files.sort_by_key(|entry| entry.in_layer.map(|node| node.modified));
        for entry in files {
            self.at(entry, |dir, name| self.file(entry, dir, name))?;
        }
        if !self.syncs_singly {
            fs::syncfs(&self.scan.workspace.0).step("sync the workspace")?;
        }
        Ok(())
    }

    /// Calls `change` with the directory that holds `entry` on the host, and its name there.
    fn at(&self, entry: &Entry, change: impl FnOnce(&Dir, &CStr) -> io::Result<()>) -> Result<()> {
        let attempt = || {
            let (parent, name) =
                entry.path.parent().zip(entry.path.file_name()).ok_or(Errno::INVAL)?;
            let dir = self.scan.workspace.dir(parent)?;
            change(&dir, &c_path(name)?).inspect_err(|_| drop(remove(&dir, &self.draft)))
        };
        attempt().map_err(|cause| {
            Error::runtime(format!("cannot apply {}", entry.path.display()))
                .caused_by(cause)
                .with_remedy("the set is intact, and another `apply` goes on from here")
        })
    }

    fn clear(&self, entry: &Entry, dir: &Dir, name: &CStr) -> io::Result<()> {
        check_unchanged(entry, dir)?;
        if entry.now.is_dir() {
            remove(&dir.dir(entry.path.file_name().unwrap_or_default().as_ref())?, &self.draft)?;
        }
        remove(dir, name)
    }

    fn directory(&self, entry: &Entry, dir: &Dir, name: &CStr) -> io::Result<()> {
        let State::Directory { mode } = entry.new else { return Ok(()) };
        let set_mode = |made: &Dir| {
            // A directory of a shared project hands this bit down by itself.
            let inherited = made.node()?.mode & Mode::SGID.bits();
            io::Result::Ok(fs::fchmod(&made.0, Mode::from(mode | inherited))?)
        };
        if entry.now.is_dir() {
            return set_mode(&self.scan.workspace.dir(&entry.path)?);
        }
        remove(dir, &self.draft)?;
        as_owner(|| fs::mkdirat(&dir.0, &self.draft, Mode::RWXU))?;
        let made = dir.dir(self.draft.to_string_lossy().as_ref().as_ref())?;
        self.owner.iter().try_for_each(|&(uid, gid)| fs::fchown(&made.0, Some(uid), Some(gid)))?;
        set_mode(&made)?;
        self.put_in_place(dir, name)
    }

    fn file(&self, entry: &Entry, dir: &Dir, name: &CStr) -> io::Result<()> {
        remove(dir, &self.draft)?;
        if let State::File { mode, .. } = entry.new {
            let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
            let draft = as_owner(|| fs::openat(&dir.0, &self.draft, flags, Mode::RUSR))?;
            let mut draft = File::from(draft);
            copy(&self.scan.layer.file(&entry.path)?, &mut draft)?;
            self.owner
                .iter()
                .try_for_each(|&(uid, gid)| fs::fchown(&draft, Some(uid), Some(gid)))?;
            fs::fchmod(&draft, Mode::from(mode))?;
            if self.syncs_singly {
                draft.sync_all()?;
            }
        } else {
            let target = self.scan.layer.link(&entry.path)?;
            as_owner(|| fs::symlinkat(&target, &dir.0, &self.draft))?;
            if let Some((uid, gid)) = self.owner {
                fs::chownat(&dir.0, &self.draft, Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW)?;
            }
        }
        check_unchanged(entry, dir)?;
        self.put_in_place(dir, name)
    }

    fn put_in_place(&self, dir: &Dir, name: &CStr) -> io::Result<()> {
        Ok(as_owner(|| fs::renameat(&dir.0, &self.draft, &dir.0, name))?)
    }
}

/// A large set takes a while, and the user's editor does not wait.
fn check_unchanged(entry: &Entry, dir: &Dir) -> io::Result<()> {
    // Not the ctime, which moves when we replace another name of the same file.
    let likeness = |node: Option<Node>| {
        let file = node.filter(|node| node.kind != FileType::Directory);
        file.map(|node| (node.inode, node.size, node.modified))
    };
    if likeness(dir.look(entry.path.file_name().unwrap_or_default())?) != likeness(entry.on_host) {
        return Err(io::Error::other("it was changed just now"));
    }
    Ok(())
}

/// Removes a file or an empty directory, if it is there.
fn remove(dir: &Dir, name: &CStr) -> io::Result<()> {
    let removed = as_owner(|| match fs::unlinkat(&dir.0, name, AtFlags::empty()) {
        Err(Errno::ISDIR) => fs::unlinkat(&dir.0, name, AtFlags::REMOVEDIR),
        other => other,
    });
    unless_gone(removed.map_err(Into::into)).map(drop)
}

/// Keeps holes, with which a command can make a file of any size for nothing.
fn copy(mut from: &File, to: &mut File) -> io::Result<()> {
    let mut offset = 0;
    loop {
        let start = match fs::seek(from, SeekFrom::Data(offset)) {
            Err(Errno::NXIO) => return to.set_len(from.metadata()?.len()),
            start => start?,
        };
        offset = fs::seek(from, SeekFrom::Hole(start))?;
        from.seek(io::SeekFrom::Start(start))?;
        to.seek(io::SeekFrom::Start(start))?;
        io::copy(&mut from.take(offset - start), to)?;
    }
}
