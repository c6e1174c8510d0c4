//! Creates the files that agentbox writes on the caller's behalf.

use std::{
    fs::File,
    path::{Path, PathBuf},
};

use rustix::fs::{
    CWD, FileType, Mode, OFlags, ResolveFlags, fcntl_setfl, fstat, ftruncate, openat2,
};

use super::grant;
use crate::{
    error::{Error, Result},
    host::{
        Host,
        paths::{self, is_under_any},
    },
    plan::Access,
};

/// Creates or empties `path`, but not through a link that an earlier command may have left there.
pub(crate) fn create_output(path: &Path, host: &Host) -> Result<File> {
    let failed = |cause: std::io::Error| {
        Error::input(format!("cannot write {}", path.display()))
            .caused_by(cause)
            .with_remedy("name a file in a writable directory")
    };
    let absolute = host.cwd.as_deref().unwrap_or(Path::new("")).join(path);
    // A shell's `>(…)`, and the caller's own streams.
    if is_under_any(
        &paths::normalise(&absolute),
        &["/dev/fd", "/proc/self/fd", "/dev/stdout", "/dev/stderr"],
    ) {
        return File::options().append(true).open(path).map_err(failed);
    }
    let (dir, name) = absolute
        .parent()
        .zip(absolute.file_name())
        .ok_or_else(|| failed(rustix::io::Errno::ISDIR.into()))?;
    let dir = paths::resolve(dir).map_err(failed)?;
    let workspace: Vec<PathBuf> =
        host.cwd.iter().filter(|cwd| !host.real_home.starts_with(cwd)).cloned().collect();
    grant::check_links(&dir, Access::ReadWrite, &workspace, host)?;

    // Without NONBLOCK, a planted FIFO would hold us here, before any time limit runs.
    let flags =
        OFlags::WRONLY | OFlags::CREATE | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let open = || -> rustix::io::Result<_> {
        let file =
            openat2(CWD, dir.path.join(name), flags, Mode::from(0o666), ResolveFlags::NO_SYMLINKS)?;
        fcntl_setfl(&file, OFlags::empty())?;
        if FileType::from_raw_mode(fstat(&file)?.st_mode) == FileType::RegularFile {
            ftruncate(&file, 0)?;
        }
        Ok(file)
    };
    open().map(File::from).map_err(|errno| match errno {
        rustix::io::Errno::LOOP => Error::input(format!("{} is a symbolic link", path.display()))
            .with_remedy("name the file itself"),
        errno => failed(errno.into()),
    })
}
