//! A terminal from the sandbox's own devpts, so the command never holds the caller's.

use std::{io, os::fd::OwnedFd};

use rustix::{
    fs::{CWD, Mode, OFlags, ResolveFlags, fstatfs, openat2},
    process::ioctl_tiocsctty,
    pty::{OpenptFlags, ioctl_tiocgptpeer, unlockpt},
    stdio::{dup2_stderr, dup2_stdin, dup2_stdout},
    termios::{OptionalActions, Termios, Winsize, tcsetattr, tcsetwinsize},
};

/// The state in which the terminal starts.
#[derive(Clone)]
pub(crate) struct Settings {
    pub modes: Option<Termios>,
    pub size: Winsize,
}

pub(crate) struct Pty {
    pub master: OwnedFd,
    pub slave: OwnedFd,
}

/// Opens a terminal and makes it the session's. Call it after the pivot, as the session's leader.
pub(crate) fn open(settings: &Settings) -> io::Result<Pty> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    // An image decides what /dev/ptmx is, and could make it any device.
    let multiplexer = openat2(
        CWD,
        "/dev/pts/ptmx",
        OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC,
        Mode::empty(),
        ResolveFlags::NO_SYMLINKS,
    );
    let master = multiplexer
        .ok()
        .filter(|fd| fstatfs(fd).is_ok_and(|fs| fs.f_type == libc::DEVPTS_SUPER_MAGIC));
    let master = master
        .ok_or_else(|| io::Error::other("no terminal can be had from a devpts at /dev/pts"))?;
    unlockpt(&master)?;
    // From the master, not by a path that something else could occupy.
    let slave = ioctl_tiocgptpeer(&master, flags)?;
    if let Some(modes) = &settings.modes {
        tcsetattr(&slave, OptionalActions::Now, modes)?;
    }
    tcsetwinsize(&slave, settings.size)?;
    ioctl_tiocsctty(&slave)?;
    Ok(Pty { master, slave })
}

/// Puts these on descriptors 0 to 2.
pub(crate) fn install([input, output, errors]: [&OwnedFd; 3]) -> rustix::io::Result<()> {
    dup2_stdin(input).and(dup2_stdout(output)).and(dup2_stderr(errors))
}
