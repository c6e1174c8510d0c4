//! The directories that `verify` makes, and the copy of this program that runs inside.

use std::{
    ffi::OsString,
    fs::{self, File, Permissions},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt},
    path::{Path, PathBuf},
};

use rustix::fs::{StatVfsMountFlags, statvfs};

use super::helpers::{Helper, PROBE};
use crate::{
    error::{Error, Result, Step},
    host::{Host, dirs, own_program, paths},
    sys::security::random,
    text::hexadecimal,
};

/// A word that nothing else on the host has.
pub(super) fn unique() -> io::Result<String> {
    Ok(hexadecimal(&random::<8>()?))
}

pub(super) struct Stage {
    pub dir: PathBuf,
    /// The directory of the probe, and the words that start it.
    pub probe: (PathBuf, Vec<OsString>),
    /// Root's command is another user, whom no file's mode should be what stops.
    is_for_anyone: bool,
    janitor: Helper,
}

impl Stage {
    pub(super) fn new(host: &Host) -> Result<Self> {
        let mut stage = Self {
            dir: PathBuf::new(),
            probe: Default::default(),
            is_for_anyone: host.is_root(),
            janitor: Helper::start("janitor").step("start a process")?,
        };
        let can_execute = |dir: &PathBuf| {
            statvfs(dir).is_ok_and(|it| !it.f_flag.contains(StatVfsMountFlags::NOEXEC))
        };
        let places = ["/var/tmp".into(), "/tmp".into()].into_iter().chain(dirs::from_env("TMPDIR"));
        stage.dir =
            places.filter(can_execute).find_map(|it| stage.nest_in(&it).ok()).ok_or_else(|| {
                Error::setup("there is no place for the probe in /var/tmp or /tmp")
                    .with_remedy("set TMPDIR to a writable directory that allows execution")
            })?;
        let program = own_program::files()?;
        let step = format_args!("copy the probe to {}", stage.dir.display());
        stage.probe = stage.install(&program).step(step)?;
        Ok(stage)
    }

    /// A copy, so that no sandbox ever has the binary that makes the next one.
    fn install(&self, program: &own_program::OwnProgram) -> io::Result<(PathBuf, Vec<OsString>)> {
        let dir = self.directory(&self.dir.join("probe"))?;
        let copy = |from: &Path, name: &Path| {
            let to = dir.join(name);
            fs::copy(from, &to)?;
            fs::set_permissions(&to, Permissions::from_mode(0o555)).map(|()| OsString::from(to))
        };
        let mut words = Vec::new();
        // The root may have another libc, or none.
        if let Some(loader) = &program.loader {
            words = vec![copy(loader, "loader".as_ref())?, "--library-path".into(), (&dir).into()];
        }
        for library in &program.libraries {
            copy(library, library.file_name().unwrap_or_default().as_ref())?;
        }
        words.push(copy("/proc/self/exe".as_ref(), PROBE.as_ref())?);
        Ok((dir, words))
    }

    /// Makes a directory in `parent`, which is removed when `verify` ends.
    pub(super) fn nest_in(&self, parent: &Path) -> io::Result<PathBuf> {
        let dir = paths::real(parent)?.join(format!(".agentbox-verify-{}", unique()?));
        self.janitor.remove_later(&dir)?;
        self.directory(&dir)
    }

    pub(super) fn directory(&self, path: &Path) -> io::Result<PathBuf> {
        fs::DirBuilder::new().mode(0o700).create(path)?;
        self.share(path, 0o755).map(|()| path.to_owned())
    }

    pub(super) fn file(&self, path: &Path, content: &[u8], mode: u32) -> io::Result<PathBuf> {
        File::options().write(true).create_new(true).mode(0o600).open(path)?.write_all(content)?;
        self.share(path, mode).map(|()| path.to_owned())
    }

    /// Gives `path` this mode for root's command, and only its owner's part for another's. Nothing
    /// may be made in a directory once anyone can write it.
    pub(super) fn share(&self, path: &Path, mode: u32) -> io::Result<()> {
        let mode = if self.is_for_anyone { mode } else { mode & 0o700 };
        fs::set_permissions(path, Permissions::from_mode(mode))
    }
}
