//! A handle on the host's `/proc` that is known to be one.

use std::{fs::File, io, os::fd::OwnedFd};

use rustix::fs::{OFlags, PROC_SUPER_MAGIC, fstatfs, readlinkat};

use crate::{
    error::{Result, Step, unless_missing},
    sys,
};

/// Nothing is reached through it across a mount, so a file mounted over one of its own is refused.
pub struct Procfs(OwnedFd);

impl Procfs {
    pub fn open() -> Result<Self> {
        Self::open_checked()
            .step("use /proc")
            .map_err(|error| error.with_remedy("mount a procfs of this PID namespace there"))
    }

    fn open_checked() -> io::Result<Self> {
        let dir = sys::fs::open_exact("/proc".as_ref())?;
        if fstatfs(&dir)?.f_type != PROC_SUPER_MAGIC {
            return Err(io::Error::other("it is not a procfs"));
        }
        // Otherwise a PID of ours would name another process there.
        if readlinkat(&dir, "self", Vec::new())?.as_bytes()
            != std::process::id().to_string().as_bytes()
        {
            return Err(io::Error::other("it belongs to another PID namespace"));
        }
        Ok(Self(dir))
    }

    /// The `cgroup` file of `process`, which a kernel without cgroups does not have.
    pub fn cgroups_of(&self, process: &str) -> Result<String> {
        let file = format!("{process}/cgroup");
        let membership =
            unless_missing(self.read(&file)).step(format_args!("read /proc/{file}"))?;
        Ok(membership.unwrap_or_default())
    }

    pub fn read(&self, path: &str) -> io::Result<String> {
        sys::fs::read_beneath(&self.0, path)
    }

    pub fn open_file(&self, path: &str) -> io::Result<File> {
        sys::fs::open_beneath(&self.0, path, OFlags::RDONLY)
    }

    pub fn write(&self, path: &str, content: &str) -> io::Result<()> {
        sys::fs::write_beneath(&self.0, path, content)
    }

    pub fn open_namespace(&self, process: &str, kind: &str) -> io::Result<File> {
        let dir = sys::fs::open_beneath(&self.0, format!("{process}/ns"), OFlags::PATH)?;
        let flags = OFlags::RDONLY | OFlags::CLOEXEC;
        Ok(rustix::fs::openat(dir, kind, flags, rustix::fs::Mode::empty())?.into())
    }
}
