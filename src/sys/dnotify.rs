//! `F_NOTIFY`: a signal when something changes in a directory. For a process with one thread.

use std::{
    fs::File,
    io,
    mem::MaybeUninit,
    os::fd::{AsRawFd, RawFd},
    path::Path,
};

use nix::sys::{
    signal::{SigSet, Signal},
    signalfd::{SfdFlags, SignalFd},
};

use super::{check, signal::Mask};

const F_SETSIG: libc::c_int = 10;

#[derive(Clone, Copy)]
pub(crate) enum Change {
    Deletion = 0x8,
    Attributes = 0x20,
}

/// A real-time signal queues, and says which descriptor it is for. If the queue is full, SIGIO comes.
fn signals() -> SigSet {
    let mut set = MaybeUninit::uninit();
    // SAFETY: `sigemptyset` initialises the set, and the signal is a valid one.
    let set = unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        libc::sigaddset(set.as_mut_ptr(), libc::SIGRTMIN());
        SigSet::from_sigset_t_unchecked(set.assume_init())
    };
    set | Signal::SIGIO
}

/// Watches `dir` for the first such change, for as long as the returned handle is open.
pub(crate) fn watch_once(dir: &Path, change: Change) -> io::Result<File> {
    signals().block()?;
    let handle = File::open(dir)?;
    for (command, argument) in
        [(F_SETSIG, libc::SIGRTMIN()), (libc::F_NOTIFY, change as libc::c_int)]
    {
        // SAFETY: both commands take a number.
        check(unsafe { libc::fcntl(handle.as_raw_fd(), command, argument) })?;
    }
    Ok(handle)
}

/// The handles whose change has happened since the last call.
pub(crate) fn take_fired() -> impl Iterator<Item = RawFd> {
    let pending =
        SignalFd::with_flags(&signals(), SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK).ok();
    std::iter::from_fn(move || Some(pending.as_ref()?.read_signal().ok()??.ssi_fd))
}
