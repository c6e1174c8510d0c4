//! Look-ups that take a path which they cannot reach for absent, unless the host itself has failed.
//!
//! Most secrets and guarded files do not exist, so those who search for them go on after an error.
//! One that says nothing of the path, such as running out of descriptors, must not leave a file
//! unhidden. It is noted here, and [`conclusive`] then fails the whole search.

use std::{
    cell::Cell,
    fs::{self, DirEntry, Metadata},
    io,
    path::{Path, PathBuf},
};

use agentbox_core::error::{Result, Step};

thread_local! {
    static FAILURE: Cell<Option<(PathBuf, i32)>> = const { Cell::new(None) };
}

/// Runs `search`, and fails if one of its look-ups has not had a real answer.
pub fn conclusive<T>(search: impl FnOnce() -> Result<T>) -> Result<T> {
    let result = search();
    match FAILURE.take() {
        Some((path, errno)) => Err(io::Error::from_raw_os_error(errno))
            .step(format_args!("inspect {}", path.display())),
        None => result,
    }
}

/// Passes on the result of a look-up of `path`.
pub fn noted<T>(path: &Path, result: Result<T, impl Into<io::Error>>) -> io::Result<T> {
    let result = result.map_err(Into::into);
    if let Some(errno) = result.as_ref().err().and_then(hosts_failure) {
        FAILURE.set(Some((path.to_owned(), errno)));
    }
    result
}

/// The number of an error that says nothing of the path.
pub fn hosts_failure(error: &io::Error) -> Option<i32> {
    let says_nothing = [libc::EMFILE, libc::ENFILE, libc::ENOMEM, libc::EIO];
    error.raw_os_error().filter(|errno| says_nothing.contains(errno))
}

pub fn metadata(path: &Path) -> Option<Metadata> {
    noted(path, fs::metadata(path)).ok()
}

pub fn link_metadata(path: &Path) -> Option<Metadata> {
    noted(path, fs::symlink_metadata(path)).ok()
}

pub fn exists(path: &Path) -> bool {
    metadata(path).is_some()
}

pub fn is_dir(path: &Path) -> bool {
    metadata(path).is_some_and(|meta| meta.is_dir())
}

pub fn is_file(path: &Path) -> bool {
    metadata(path).is_some_and(|meta| meta.is_file())
}

/// The entries of a directory, or none if it cannot be listed.
pub fn entries(dir: &Path) -> impl Iterator<Item = DirEntry> + use<> {
    let (listing, dir) = (noted(dir, fs::read_dir(dir)), dir.to_owned());
    listing.into_iter().flatten().map_while(move |entry| noted(&dir, entry).ok())
}
