//! Undoes what a command writes to a guarded file while the host is replacing it.
//!
//! Editors and git save by a rename, and the kernel then detaches the guard until the supervisor has
//! mounted it again. The rename itself is the host's, since the command cannot replace a mount point.
//! Any further change in that moment may be the command's, unless the command was not running.

use std::{
    collections::HashMap,
    ffi::OsStr,
    mem::MaybeUninit,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use agentbox_core::{
    plan::{Autoloaded, FileId, Reader},
    sys::{self, close::SlowToClose},
};
use agentbox_host::{lookup, read_exact};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};

use crate::{
    git::{config, edit, settings},
    set_aside::Findings,
    window::Stamp,
};

const MAX_KEPT_BYTES: u64 = 1 << 20;

/// A file that stays away for longer was deleted, and not saved. Its content must not come back.
const TIME_TO_SAVE: Duration = Duration::from_secs(1);

/// A command that writes without pause must not keep us reading.
const MAX_EVENTS: usize = 20_000;

struct Guarded {
    file: Autoloaded,
    /// What was there at the last look, and since when nothing has been.
    seen: Option<(FileId, Stamp)>,
    gone_since: Option<Instant>,
    /// Its content at that look, and the last that is known to be the host's.
    content: Option<Vec<u8>>,
    trusted: Option<Vec<u8>>,
    /// Whether it may be without its guard, and whether that began since the mounts were checked.
    is_exposed: bool,
    is_newly_exposed: bool,
    /// Whether it has changed while exposed, since the last verdict.
    has_changed: bool,
    is_suspect: bool,
    /// Whether a running command has had the chance to open it, and so could write it at any time.
    may_be_held: bool,
}

pub(super) struct Replacements {
    /// Absent at the user's limit. Every replacement then counts as a change.
    inotify: Option<SlowToClose>,
    dirs: HashMap<i32, PathBuf>,
    files: Vec<Guarded>,
}

impl Replacements {
    pub(super) fn watch(guarded: &[(Autoloaded, FileId)]) -> Self {
        let flags = CreateFlags::CLOEXEC | CreateFlags::NONBLOCK;
        let inotify = (!guarded.is_empty()).then(|| inotify::init(flags).ok()).flatten();
        let inotify = inotify.map(SlowToClose::new);
        let mut replacements = Self { inotify, dirs: HashMap::new(), files: Vec::new() };
        guarded.iter().for_each(|(file, _)| replacements.add(file.clone()));
        replacements
    }

    pub(super) fn add(&mut self, file: Autoloaded) {
        let events = WatchFlags::MOVE
            | WatchFlags::DELETE
            | WatchFlags::MODIFY
            | WatchFlags::CLOSE_WRITE
            | WatchFlags::EXCL_UNLINK;
        if let Some((inotify, dir)) = self.inotify.as_ref().zip(file.path.parent())
            && !self.dirs.values().any(|watched| watched == dir)
            && let Ok(watch) = inotify::add_watch(inotify, dir, events)
        {
            self.dirs.insert(watch, dir.to_owned());
        }
        let mut guarded = Guarded {
            file,
            seen: None,
            gone_since: None,
            content: None,
            trusted: None,
            is_exposed: false,
            is_newly_exposed: false,
            has_changed: false,
            is_suspect: false,
            may_be_held: false,
        };
        guarded.look();
        guarded.trusted.clone_from(&guarded.content);
        self.files.push(guarded);
    }

    /// Call it before the mounts are checked.
    pub(super) fn before_check(&mut self) {
        self.read_events();
        self.files.iter_mut().for_each(|guarded| guarded.is_newly_exposed = false);
    }

    /// Call it once they have been. Every change that this sees is then among the events.
    pub(super) fn after_check(&mut self) {
        let replaced: Vec<_> = self.files.iter_mut().map(Guarded::look).collect();
        self.read_events();
        for (guarded, was_replaced) in self.files.iter_mut().zip(replaced) {
            if was_replaced && !guarded.is_exposed {
                (guarded.is_exposed, guarded.is_newly_exposed, guarded.has_changed) =
                    (true, true, true);
            }
        }
    }

    fn read_events(&mut self) {
        let Some(inotify) = &self.inotify else { return };
        let mut buffer = [MaybeUninit::uninit(); 4 << 10];
        let mut reader = inotify::Reader::new(inotify, &mut buffer);
        let mut count = 0;
        while (count < MAX_EVENTS || !reader.is_buffer_empty())
            && let Ok(event) = reader.next()
        {
            count += 1;
            let name = event.file_name().map(|name| OsStr::from_bytes(name.to_bytes()));
            let is_meant = |guarded: &&mut Guarded| {
                let path = &guarded.file.path;
                path.file_name() == name
                    && path.parent() == self.dirs.get(&event.wd()).map(|it| &**it)
            };
            let (flags, is_lost) =
                (event.events(), event.events().contains(ReadFlags::QUEUE_OVERFLOW));
            for guarded in self.files.iter_mut().filter(|it| is_lost || is_meant(it)) {
                let is_removal = flags.intersects(ReadFlags::DELETE | ReadFlags::MOVED_FROM);
                guarded.has_changed |= guarded.is_exposed || is_removal;
                if is_removal || flags.contains(ReadFlags::MOVED_TO) {
                    (guarded.is_exposed, guarded.is_newly_exposed) = (true, true);
                }
            }
        }
    }

    /// `was_idle` says that the command has not run since before the last verdict.
    pub(super) fn judge(&mut self, was_idle: bool, findings: &mut Findings) {
        self.files.iter_mut().for_each(|guarded| guarded.judge(was_idle, findings));
    }

    /// Whether the host's file can be relied on, or is yet to be judged.
    pub(super) fn is_settled(&self, path: &Path) -> bool {
        !self.files.iter().any(|guarded| guarded.is_exposed && guarded.file.path == path)
    }
}

impl Guarded {
    /// Returns whether another file has taken its place.
    fn look(&mut self) -> bool {
        let path = &self.file.path;
        let found = lookup::noted(path, path.symlink_metadata());
        // The events still tell of a replacement, and the next look will too.
        if found.as_ref().is_err_and(|error| lookup::hosts_failure(error).is_some()) {
            return false;
        }
        let seen = found.ok().map(|it| (FileId::from(&it), Stamp::from(&it)));
        // A write through a mapping need not move a file's times.
        if seen != self.seen || self.may_be_held || self.is_exposed {
            self.content = read_exact(path, MAX_KEPT_BYTES).map(|(content, _)| content);
        }
        self.has_changed |= self.is_exposed && sys::fs::has_writers(path);
        let id = |seen: Option<(FileId, Stamp)>| seen.map(|(id, _)| id);
        id(std::mem::replace(&mut self.seen, seen)) != id(seen)
    }

    fn judge(&mut self, was_idle: bool, findings: &mut Findings) {
        let has_changed = std::mem::take(&mut self.has_changed);
        if self.seen.is_none() {
            let since = self.gone_since.get_or_insert_with(Instant::now);
            self.trusted.take_if(|_| since.elapsed() > TIME_TO_SAVE);
            return;
        }
        let has_returned = self.gone_since.take().is_some();
        if !was_idle {
            let is_rewritten = self.may_be_held && !self.is_exposed && self.content != self.trusted;
            self.is_suspect |= has_changed || has_returned || is_rewritten;
            // A directory that the host has swapped in is open to writes of which no event tells.
            self.is_suspect |= self.is_exposed && self.content.is_none();
        }
        if self.is_newly_exposed {
            return;
        }
        if std::mem::take(&mut self.is_exposed) {
            self.may_be_held = !was_idle;
        }
        if !std::mem::take(&mut self.is_suspect) || self.is_harmless() {
            return self.trusted.clone_from(&self.content);
        }
        match self.content.as_ref().zip(self.trusted.as_ref()) {
            Some((content, trusted)) => findings.revert(&self.file.path, content, trusted),
            None => findings.rename(&self.file.path, self.file.reader),
        }
        self.look();
    }

    /// Whether it has only changed as the command might have changed it anyway.
    fn is_harmless(&self) -> bool {
        let Some((old, new)) = self.trusted.as_ref().zip(self.content.as_ref()) else {
            return false;
        };
        let has_allowed_changes = || {
            let (old, new) = (config::from_bytes(old)?, config::from_bytes(new)?);
            Some(settings::sort(edit::changes(&old, &new), &old).1.is_empty())
        };
        old == new || self.file.reader == Reader::GitConfig && has_allowed_changes() == Some(true)
    }
}
