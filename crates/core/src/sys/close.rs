//! Descriptors whose last close is slow, and that a result should not wait for.

use std::{
    ffi::{c_int, c_void},
    mem::MaybeUninit,
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
        unix::net::UnixStream,
    },
};

use nix::sys::signal::SigSet;
use rustix::pipe::{PipeFlags, pipe_with};

use super::{channel::send_descriptors, signal::Mask};

/// A descriptor whose last close takes a while. Dropping this leaves that to the kernel, which
/// collects sockets that hold only each other. Before Linux 6.8 it does so at once.
pub struct ClosedByKernel(pub OwnedFd);

impl Drop for ClosedByKernel {
    fn drop(&mut self) {
        // After a failure the close is merely slow.
        if let Ok((sender, receiver)) = UnixStream::pair() {
            let _ = send_descriptors(&sender, &[0], &[self.0.as_fd(), receiver.as_fd()]);
            // Our own copy must go before the sockets do, or it would be the last.
            self.0 = sender.into();
        }
    }
}

/// A descriptor whose last close blocks: inotify's waits for a grace period, and an overlay's syncs
/// a whole file system. Dropping it leaves that close to a child for which nobody waits.
pub struct SlowToClose(Option<OwnedFd>);

impl SlowToClose {
    pub fn new(fd: OwnedFd) -> Self {
        Self(Some(fd))
    }
}

impl AsFd for SlowToClose {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_ref().expect("only dropping it takes the descriptor").as_fd()
    }
}

/// What that child uses of our memory, which it shares because a copy takes long to make.
struct Closer {
    kept: c_int,
    /// A pipe that ends once we have closed our copy of `kept`.
    signal: c_int,
    stack: [MaybeUninit<u128>; 512],
}

impl Drop for SlowToClose {
    /// After a failure here the close is merely slow.
    fn drop(&mut self) {
        let Ok((pipe, _alive)) = pipe_with(PipeFlags::CLOEXEC) else { return };
        let Some(fd) = self.0.take() else { return };
        // The child must run none of our handlers.
        let Ok(mask) = SigSet::all().set_as_mask() else { return };
        let (kept, signal) = (fd.as_raw_fd(), pipe.as_raw_fd());
        let closer =
            Box::leak(Box::new(Closer { kept, signal, stack: [MaybeUninit::uninit(); _] }));
        let top = closer.stack.as_mut_ptr_range().end.cast();
        let flags = libc::CLONE_VM | libc::SIGCHLD;
        // SAFETY: the child has an aligned stack of its own, which is never freed, and reads nothing
        // else of ours but two integers.
        unsafe { libc::clone(hold, top, flags, (&raw mut *closer).cast()) };
        let _ = mask.set_as_mask();
    }
}

/// Closes all else, waits for the end of the pipe, and exits. It does not allocate.
extern "C" fn hold(closer: *mut c_void) -> c_int {
    let closer = closer.cast::<Closer>();
    // SAFETY: this is the pointer made above, and nothing writes to these fields any more.
    let (kept, signal) = unsafe { ((*closer).kept, (*closer).signal) };
    let (low, high) = (kept.min(signal), kept.max(signal));
    for (first, last) in [(0, low - 1), (low + 1, high - 1), (high + 1, c_int::MAX)] {
        if first <= last {
            // SAFETY: the call takes no pointer, and this process has its own table of descriptors.
            unsafe { libc::syscall(libc::SYS_close_range, first, last, 0) };
        }
    }
    let _ = rustix::process::chdir(c"/");
    // SAFETY: it has just been left open.
    let _ = rustix::io::read(unsafe { BorrowedFd::borrow_raw(signal) }, &mut [0; 1]);
    0
}
