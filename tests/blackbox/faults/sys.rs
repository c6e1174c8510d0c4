//! The raw calls of the tracer.
#![allow(unsafe_code)]

use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;

use libc::{c_int, c_long, c_uint};

/// Has `command` stop for this thread once it is executed.
pub fn trace_from_the_start(command: &mut Command) {
    let ask =
        || request(libc::PTRACE_TRACEME, 0, 0, 0).then_some(()).ok_or(io::ErrorKind::Other.into());
    // SAFETY: that is one system call.
    unsafe { command.pre_exec(ask) };
}

/// For the requests that take no pointer. One fails only if the process has been killed.
fn request(what: c_uint, pid: c_int, address: usize, data: c_long) -> bool {
    // SAFETY: no caller passes a request that writes to this process.
    unsafe { libc::ptrace(what, pid, address, data) == 0 }
}

pub fn follow_descendants(pid: c_int) {
    use libc::{
        PTRACE_O_EXITKILL, PTRACE_O_TRACECLONE, PTRACE_O_TRACEEXEC, PTRACE_O_TRACEFORK,
        PTRACE_O_TRACESYSGOOD, PTRACE_O_TRACEVFORK,
    };
    let births = PTRACE_O_TRACECLONE | PTRACE_O_TRACEFORK | PTRACE_O_TRACEVFORK;
    let options = births | PTRACE_O_TRACEEXEC | PTRACE_O_TRACESYSGOOD | PTRACE_O_EXITKILL;
    request(libc::PTRACE_SETOPTIONS, pid, 0, options.into());
}

pub fn resume(pid: c_int, stops_at_calls: bool, signal: c_int) {
    request(
        if stops_at_calls { libc::PTRACE_SYSCALL } else { libc::PTRACE_CONT },
        pid,
        0,
        signal.into(),
    );
}

/// The next change in a process that this thread traces, or `None` once there is no such process.
pub fn wait() -> Option<(c_int, c_int)> {
    let mut status = 0;
    // SAFETY: the pointer is to a live integer.
    let pid = unsafe { libc::waitpid(-1, &raw mut status, libc::__WALL | libc::__WNOTHREAD) };
    (pid > 0).then_some((pid, status))
}

pub fn new_child(pid: c_int) -> Option<c_int> {
    let mut child: libc::c_ulong = 0;
    // SAFETY: the request writes one such integer.
    unsafe { libc::ptrace(libc::PTRACE_GETEVENTMSG, pid, 0usize, &raw mut child) };
    child.try_into().ok().filter(|&child| child > 0)
}

/// The number and arguments of the call that `pid` is about to make, if it is not returning from one.
pub fn entered_call(pid: c_int) -> Option<(c_long, [u64; 6])> {
    // SAFETY: the structure holds only integers, and the kernel writes no more than its size.
    unsafe {
        let mut info: libc::ptrace_syscall_info = std::mem::zeroed();
        libc::ptrace(libc::PTRACE_GET_SYSCALL_INFO, pid, size_of_val(&info), &raw mut info);
        (info.op == libc::PTRACE_SYSCALL_INFO_ENTRY)
            .then(|| (info.u.entry.nr.cast_signed(), info.u.entry.args))
    }
}

/// Turns the call that is about to be made into one that does nothing.
pub fn skip_call(pid: c_int) {
    set_register(pid, libc::ORIG_RAX, libc::SYS_getpid);
}

pub fn set_errno(pid: c_int, errno: c_int) {
    set_register(pid, libc::RAX, (-errno).into());
}

fn set_register(pid: c_int, register: c_int, value: c_long) {
    request(libc::PTRACE_POKEUSER, pid, usize::try_from(register).unwrap() * 8, value);
}
