//! The default system call filter.

use libc::{EBADF, EINVAL, ENOSYS, EPERM};

use crate::harness::Caller::{Root, User};
use crate::harness::{Run, Test, World, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(side_doors_are_refused).in_guests(&[User]),
        test!(namespaces_and_mounts_are_refused).in_guests(&[Root]),
        test!(terminal_injection_gets_refused),
        test!(set_id_modes_are_refused),
        test!(uninspectable_calls_look_unimplemented),
        test!(capabilities_do_not_widen_the_filter),
        #[cfg(target_arch = "x86_64")]
        test!(foreign_abis_are_fatal).in_guests(&[User]),
    ]
}

const SIDE_DOORS: &[&str] = &[
    "ptrace",
    "bpf",
    "perf_event_open",
    "keyctl",
    "add_key",
    "request_key",
    "userfaultfd",
    "socket-vsock",
    "socket-vsock-high",
    "socket-alg",
];
pub const NAMESPACES_AND_MOUNTS: &[&str] = &[
    "clone-user",
    "unshare-user",
    "unshare-mount",
    "setns",
    "mount",
    "umount2",
    "open_tree",
    "fsconfig",
    "mount_setattr",
];
pub const TERMINAL_INJECTION: &[&str] = &["ioctl-tiocsti", "ioctl-tiocsti-high", "ioctl-tioclinux"];
pub const SET_ID_MODES: &[&str] = &[
    "fchmod-setuid",
    "fchmodat-setgid",
    "fchmodat2-setuid",
    "openat-setuid",
    "tmpfile-setuid",
    "mknodat-setuid",
    #[cfg(target_arch = "x86_64")]
    "chmod-setuid",
    #[cfg(target_arch = "x86_64")]
    "open-setuid",
    #[cfg(target_arch = "x86_64")]
    "creat-setuid",
    #[cfg(target_arch = "x86_64")]
    "mknod-setuid",
];
/// Calls whose arguments lie in memory, where a filter cannot read them.
pub const UNINSPECTABLE: &[&str] =
    &["clone3", "openat2", "io_uring_setup", "io_uring_enter", "io_uring_register"];

/// The errno of each of the probe's inert `calls`.
#[track_caller]
pub fn errnos(run: Run<'_>, calls: &[&str]) -> Vec<i32> {
    let printed = run.probe(&["call"]).command(calls).succeeds();
    let errnos: Vec<_> = printed.lines().map(|line| line.parse().unwrap()).collect();
    assert_eq!(errnos.len(), calls.len());
    errnos
}

/// Requires that each call gets `errno`.
#[track_caller]
pub fn assert_all_get(run: Run<'_>, calls: &[&str], errno: i32) {
    let results = calls.iter().zip(errnos(run, calls));
    let others: Vec<_> = results.filter(|&(_, got)| got != errno).collect();
    assert!(others.is_empty(), "expected errno {errno}: {others:?}");
}

/// Requires EPERM inside, and that the kernel would have said something else.
#[track_caller]
fn assert_filtered(world: &World, calls: &[&str]) {
    assert_all_get(world.exec(&[]), calls, EPERM);
    // A host may itself keep some of these from ordinary users, but not all.
    let mut outside = errnos(world.unconfined(), calls).into_iter();
    match world.caller {
        Root => assert!(outside.all(|errno| errno != EPERM)),
        _ => assert!(outside.any(|errno| errno != EPERM)),
    }
}

fn side_doors_are_refused(world: &World) {
    assert_filtered(world, SIDE_DOORS);
    assert_all_get(world.exec(&[]), &["socket-inet"], EINVAL);
}

fn namespaces_and_mounts_are_refused(world: &World) {
    assert_filtered(world, NAMESPACES_AND_MOUNTS);
    // The second line of defence, should a call ever get past the filter.
    let allowed = world.exec(&[]).command(&["cat", "/proc/sys/user/max_user_namespaces"]);
    assert_eq!(allowed.succeeds(), "0\n");
}

fn terminal_injection_gets_refused(world: &World) {
    assert_filtered(world, TERMINAL_INJECTION);
    assert_all_get(world.exec(&[]), &["ioctl-fionread"], EBADF);
}

fn set_id_modes_are_refused(world: &World) {
    assert_filtered(world, SET_ID_MODES);
    assert_all_get(world.exec(&[]), &["fchmod-plain"], EBADF);
}

fn uninspectable_calls_look_unimplemented(world: &World) {
    assert_all_get(world.exec(&[]), &[UNINSPECTABLE, &["unknown"]].concat(), ENOSYS);
    assert_all_get(world.unconfined(), &["clone3", "openat2"], EINVAL);
    // libc falls back from clone3 on ENOSYS, and on no other errno.
    assert_eq!(world.exec(&[]).probe(&["thread"]).succeeds(), "started\n");
}

fn capabilities_do_not_widen_the_filter(world: &World) {
    let run = world.exec(&["-u", "0", "--cap-add", "BPF", "--cap-add", "PERFMON"]);
    assert_all_get(run, SIDE_DOORS, EPERM);
}

#[cfg(target_arch = "x86_64")]
fn foreign_abis_are_fatal(world: &World) {
    use std::os::unix::process::ExitStatusExt;

    for args in [&["call", "getsid-x32"][..], &["getpid-i386"]] {
        let signal = match world.unconfined().probe(args).run() {
            // With no 32-bit entry point, the instruction faults before it is a system call.
            outside if outside.status.signal() == Some(libc::SIGSEGV) => libc::SIGSEGV,
            outside => {
                outside.exited(0);
                libc::SIGSYS
            }
        };
        world.exec(&[]).probe(args).report().ended("signaled", 128 + signal);
    }
}
