//! Moves a directory of an overlay wholly into the upper layer, where it can be renamed.
//!
//! It works through the overlay, as the command could. First every file is copied up where it is,
//! which is slow, may fail, and shows nothing. Then each directory, deepest first, has its entries
//! moved to a new one that takes its name.

use std::{
    ffi::{CStr, CString},
    io,
    os::fd::OwnedFd,
};

use rustix::{
    fs::{
        self, AtFlags, FileType, Mode, OFlags, RenameFlags, ResolveFlags, Stat, Timespec,
        Timestamps,
    },
    io::Errno,
};

use crate::{host::files::names_in, sys::security::random, text::hexadecimal};

const MAX_DEPTH: usize = 256;

/// Stops between steps once `is_wanted` says no. Whatever happens, the names lead to what they did.
pub(super) fn lift(parent: &OwnedFd, name: &CStr, is_wanted: &dyn Fn() -> bool) -> io::Result<()> {
    let spare = CString::new(format!(".agentbox-rename-{}", hexadecimal(&random::<8>()?)))?;
    let lifter = Lifter { spare, is_wanted };
    if lifter.can_move(parent, name)? {
        return Ok(());
    }
    lifter.copy_up(parent, name, 0)?;
    lifter.rebuild(parent, name, 0)
}

struct Lifter<'a> {
    /// A name that no directory has.
    spare: CString,
    is_wanted: &'a dyn Fn() -> bool,
}

/// Fails at a mount, such as that over a hidden file.
fn open(dir: &OwnedFd, name: &CStr) -> io::Result<(OwnedFd, Stat)> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_XDEV | ResolveFlags::NO_SYMLINKS;
    let file = fs::openat2(dir, name, flags, Mode::empty(), resolve)?;
    let stat = fs::fstat(&file)?;
    Ok((file, stat))
}

fn is_dir(stat: &Stat) -> bool {
    FileType::from_raw_mode(stat.st_mode) == FileType::Directory
}

fn rename(from: (&OwnedFd, &CStr), to: (&OwnedFd, &CStr)) -> rustix::io::Result<()> {
    fs::renameat_with(from.0, from.1, to.0, to.1, RenameFlags::NOREPLACE)
}

fn restore_times(dir: &OwnedFd, name: &CStr, stat: &Stat) -> rustix::io::Result<()> {
    let time = |tv_sec, nanoseconds: u64| Timespec { tv_sec, tv_nsec: nanoseconds.cast_signed() };
    let times = Timestamps {
        last_access: time(stat.st_atime, stat.st_atime_nsec),
        last_modification: time(stat.st_mtime, stat.st_mtime_nsec),
    };
    fs::utimensat(dir, name, &times, AtFlags::SYMLINK_NOFOLLOW)
}

impl Lifter<'_> {
    fn proceed(&self, depth: usize) -> io::Result<()> {
        if depth < MAX_DEPTH && (self.is_wanted)() { Ok(()) } else { Err(Errno::CANCELED.into()) }
    }

    /// Only trying tells.
    fn can_move(&self, parent: &OwnedFd, name: &CStr) -> io::Result<bool> {
        match rename((parent, name), (parent, &self.spare)) {
            Err(Errno::XDEV) => Ok(false),
            moved => Ok(moved
                .and_then(|()| rename((parent, &self.spare), (parent, name)))
                .map(|()| true)?),
        }
    }

    fn copy_up(&self, parent: &OwnedFd, name: &CStr, depth: usize) -> io::Result<()> {
        self.proceed(depth)?;
        let (file, stat) = open(parent, name)?;
        // Any change to a file brings it up, and this one changes nothing.
        restore_times(parent, name, &stat)?;
        if is_dir(&stat) {
            names_in(&file)?.iter().try_for_each(|entry| self.copy_up(&file, entry, depth + 1))?;
        }
        Ok(())
    }

    fn rebuild(&self, parent: &OwnedFd, name: &CStr, depth: usize) -> io::Result<()> {
        let (old, stat) = open(parent, name)?;
        if !is_dir(&stat) || self.can_move(parent, name)? {
            return Ok(());
        }
        let entries = names_in(&old)?;
        entries.iter().try_for_each(|entry| self.rebuild(&old, entry, depth + 1))?;
        self.proceed(depth)?;

        fs::mkdirat(parent, &self.spare, Mode::RWXU)?;
        let (new, _) = open(parent, &self.spare)?;
        let replaced = entries
            .iter()
            .try_for_each(|entry| rename((&old, entry), (&new, entry)))
            .and_then(|()| fs::chmodat(&new, c".", Mode::from(stat.st_mode), AtFlags::empty()))
            .and_then(|()| fs::renameat(parent, &self.spare, parent, name));
        if replaced.is_err() {
            names_in(&new)?.iter().try_for_each(|entry| rename((&new, entry), (&old, entry)))?;
            fs::unlinkat(parent, &self.spare, AtFlags::REMOVEDIR)?;
        }
        Ok(replaced.and_then(|()| restore_times(parent, name, &stat))?)
    }
}
