//! Opens the files that agentbox itself reads or writes, where an earlier command may have left a
//! link to a secret, or a FIFO that would hold us before any time limit runs.

use std::{
    fs::File,
    io,
    os::unix::fs::FileTypeExt,
    path::{Path, PathBuf},
};

use agentbox_core::{
    error::{Error, Result},
    plan::Access,
    sys,
};
use agentbox_host::{
    Host,
    paths::{self, is_under_any},
    text,
};
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, fcntl_setfl, openat2};

use super::grant;

/// A shell's `<(…)` and `>(…)`, and the caller's own streams.
pub(super) fn is_callers_descriptor(path: &Path) -> bool {
    is_under_any(
        &paths::normalise(path),
        &["/dev/fd", "/proc/self/fd", "/dev/stdin", "/dev/stdout", "/dev/stderr"],
    )
}

/// A number that the caller has forgotten to pass can be one of our own descriptors.
fn check_passed(path: &Path) -> Result<()> {
    let number = path.file_name().and_then(|name| name.to_str()?.parse().ok());
    if is_callers_descriptor(path) && number.is_some_and(|fd| !sys::process::is_inherited(fd)) {
        return Err(Error::input(format!("{} names no open descriptor", path.display()))
            .with_remedy("pass it to agentbox, or name a file"));
    }
    Ok(())
}

fn check_links(found: &paths::Resolved, access: Access, host: &Host) -> Result<()> {
    let workspace: Vec<PathBuf> =
        host.cwd.iter().filter(|cwd| !host.real_home.starts_with(cwd)).cloned().collect();
    grant::check_links(found, access, &workspace, host)
}

pub fn refuse_fifo(path: &Path, what: &str) -> Result<()> {
    if !is_callers_descriptor(path) && path.metadata().is_ok_and(|meta| meta.file_type().is_fifo())
    {
        return Err(Error::input(format!("the {what} {} is a FIFO", path.display()))
            .with_remedy("use a regular file, or <(…)"));
    }
    Ok(())
}

/// Reads an env file or a profile. `what` names it in errors.
pub(super) fn read_input(path: &Path, what: &str, host: &Host) -> Result<String> {
    if let Some(found) = paths::resolve(path).ok().filter(|_| !is_callers_descriptor(path)) {
        check_links(&found, Access::ReadOnly, host)?;
    }
    check_passed(path)?;
    refuse_fifo(path, what)?;
    text::read_file(path, what)
}

/// What becomes of a file that is there already.
#[derive(Clone, Copy)]
pub(super) enum Existing {
    Empty,
    Append,
}

/// Creates or empties `path`.
pub fn create_output(path: &Path, host: &Host) -> Result<File> {
    open_output(path, Existing::Empty, host)
}

pub(super) fn open_output(path: &Path, existing: Existing, host: &Host) -> Result<File> {
    let failed = |cause: io::Error| match cause.raw_os_error() {
        Some(libc::ELOOP) => Error::input(format!("{} is a symbolic link", path.display()))
            .with_remedy("name the file itself"),
        _ => Error::input(format!("cannot write {}", path.display()))
            .caused_by(cause)
            .with_remedy("name a file in a writable directory"),
    };
    let absolute = host.cwd.as_deref().unwrap_or(Path::new("")).join(path);
    if is_callers_descriptor(&absolute) {
        check_passed(&absolute)?;
        return File::options().append(true).open(path).map_err(failed);
    }
    let (dir, name) = absolute
        .parent()
        .zip(absolute.file_name())
        .ok_or_else(|| failed(io::ErrorKind::IsADirectory.into()))?;
    let dir = paths::resolve(dir).map_err(failed)?;
    check_links(&dir, Access::ReadWrite, host)?;
    let placement = match existing {
        Existing::Empty => OFlags::TRUNC,
        Existing::Append => OFlags::APPEND,
    };
    let flags = OFlags::WRONLY
        | OFlags::CREATE
        | placement
        | OFlags::NONBLOCK
        | OFlags::NOCTTY
        | OFlags::CLOEXEC;
    openat2(CWD, dir.path.join(name), flags, Mode::from(0o666), ResolveFlags::NO_SYMLINKS)
        .and_then(|file| fcntl_setfl(&file, placement).map(|()| file.into()))
        .map_err(|errno| failed(errno.into()))
}
