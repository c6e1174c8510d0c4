//! Learns from inotify which paths of a layer have changed, so that a call need not scan the rest.

use std::{
    collections::{BTreeMap, HashMap},
    ffi::{OsStr, OsString},
    mem::MaybeUninit,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use agentbox_core::sys::{self, close::SlowToClose, owner::as_owner};
use rustix::{
    fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags},
    io::Errno,
};

use super::tree::Dir;

/// How much of a path a scan looks at.
pub(super) enum Scope {
    /// The path and all beneath it.
    Whole,
    /// The path, and these entries of it.
    Only(BTreeMap<OsString, Scope>),
}

impl Scope {
    const ITSELF: Self = Self::Only(BTreeMap::new());

    /// Takes in `path` and the directories above it, and returns the scope of `path`.
    pub(super) fn include(&mut self, path: &Path) -> &mut Self {
        path.iter().fold(self, |scope, name| match scope {
            Self::Whole => scope,
            Self::Only(entries) => entries.entry(name.to_owned()).or_insert(Self::ITSELF),
        })
    }
}

pub(super) struct Watcher {
    inotify: SlowToClose,
    dirs: HashMap<i32, PathBuf>,
    /// Whether a directory went without a watch, as happens at the user's limit.
    has_gaps: bool,
}

impl Watcher {
    /// `None` at the user's limit. Every scan is then a whole one.
    pub(super) fn new() -> Option<Self> {
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok()?;
        Some(Self { inotify: SlowToClose::new(inotify), dirs: HashMap::new(), has_gaps: true })
    }

    /// Call it before listing `dir`, so that no entry falls between the two.
    pub(super) fn watch(&mut self, dir: &Dir, path: &Path) {
        let events = WatchFlags::CREATE
            | WatchFlags::DELETE
            | WatchFlags::MOVE
            | WatchFlags::MODIFY
            | WatchFlags::ATTRIB
            | WatchFlags::EXCL_UNLINK;
        let by_descriptor = sys::fs::path_of(&dir.0);
        match as_owner(|| inotify::add_watch(&self.inotify, &by_descriptor, events)) {
            Ok(watch) => drop(self.dirs.insert(watch, path.to_owned())),
            Err(_) => self.has_gaps = true,
        }
    }

    /// For a scan that has failed, and so has used up events to no end.
    pub(super) fn distrust(&mut self) {
        self.has_gaps = true;
    }

    /// What has changed since the last call. The caller must scan it.
    pub(super) fn take(&mut self) -> Scope {
        let mut scope =
            if std::mem::take(&mut self.has_gaps) { Scope::Whole } else { Scope::ITSELF };
        // A command in the background must not keep us reading.
        let Ok(mut left) = rustix::io::ioctl_fionread(&self.inotify) else { return Scope::Whole };
        let mut buffer = [MaybeUninit::uninit(); 16 << 10];
        let mut reader = inotify::Reader::new(&self.inotify, &mut buffer);
        while left > 0 || !reader.is_buffer_empty() {
            let event = match reader.next() {
                Ok(event) => event,
                Err(Errno::AGAIN) => break,
                Err(_) => return Scope::Whole,
            };
            left = left.saturating_sub(size_of::<libc::inotify_event>() as u64);
            let flags = event.events();
            if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
                scope = Scope::Whole;
            } else if flags.contains(ReadFlags::IGNORED) {
                self.dirs.remove(&event.wd());
            } else if let Some((dir, name)) = self.dirs.get(&event.wd()).zip(event.file_name()) {
                let entry = scope.include(&dir.join(OsStr::from_bytes(name.to_bytes())));
                if !flags.intersects(ReadFlags::ATTRIB | ReadFlags::MODIFY) {
                    *entry = Scope::Whole;
                }
            }
        }
        scope
    }
}
