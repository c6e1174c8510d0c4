//! A terminal from the sandbox's own devpts, so the command never holds the caller's.

use std::{io, os::fd::OwnedFd};

use rustix::{
    process::ioctl_tiocsctty,
    pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt},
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
    let master = openpt(flags)?;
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
