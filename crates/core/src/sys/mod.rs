//! Thin wrappers of the system calls that no crate wraps safely. The only unsafe code.
//!
//! Several of them are sound only in a process with one thread, and say so. The CLI and the
//! library's launcher are such processes, and nothing else calls them.

#![allow(unsafe_code)]

pub mod attributes;
pub mod bpf;
pub mod canary;
pub mod channel;
pub mod close;
pub mod fs;
pub mod in_root;
pub mod interrupt;
pub mod invalid_calls;
pub mod kernel;
pub mod kvm;
pub mod linker;
pub mod net;
pub mod owner;
pub mod past_filter;
pub mod poll;
pub mod process;
pub mod seccomp;
pub mod security;
pub mod signal;
pub mod trace;
pub mod vsock;

use std::io;

/// Turns the `-1` of a libc call into its `errno`.
fn check<T: Default + PartialOrd>(result: T) -> io::Result<T> {
    if result < T::default() { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// As [`check`], for a call whose target may have exited, which is not an error.
fn check_unless_gone<T: Default + PartialOrd>(result: T) -> io::Result<()> {
    match check(result) {
        Err(error) if error.raw_os_error() != Some(libc::ESRCH) => Err(error),
        _ => Ok(()),
    }
}
