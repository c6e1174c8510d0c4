//! The capability bounding set, key rings, Landlock, `unshare` and randomness.

use std::{
    io,
    os::fd::{AsRawFd, BorrowedFd},
    ptr,
};

use super::check;

/// Drops from the bounding set every capability whose bit `keep` lacks.
///
/// Goes by number until the kernel knows no more, so one newer than this program is dropped too.
pub fn narrow_bounding_set(keep: u64) -> io::Result<()> {
    // Asking costs a tenth of what dropping does, except on gVisor.
    let is_gone = |number| !super::kernel::is_gvisor() && is_in_bounding_set(number) == Some(false);
    for number in (0..64u64).filter(|&number| keep & (1 << number) == 0 && !is_gone(number)) {
        // SAFETY: the call takes no pointer.
        match check(unsafe { libc::prctl(libc::PR_CAPBSET_DROP, number, 0usize, 0usize, 0usize) }) {
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) && number > 0 => break,
            other => other?,
        };
    }
    Ok(())
}

/// Swaps the caller's session key ring for a new, empty one.
pub(crate) fn join_new_keyring() -> io::Result<()> {
    // SAFETY: a null name asks for an anonymous key ring.
    check(unsafe {
        libc::syscall(libc::SYS_keyctl, libc::KEYCTL_JOIN_SESSION_KEYRING, ptr::null::<u8>())
    })
    .map(drop)
}

/// The kernel's Landlock ABI, or 0 where it is missing or switched off.
pub fn landlock_abi() -> u32 {
    const ASK_VERSION: u32 = 1;
    // SAFETY: with this flag the kernel reads no attributes.
    let version = unsafe {
        libc::syscall(libc::SYS_landlock_create_ruleset, ptr::null::<u8>(), 0usize, ASK_VERSION)
    };
    version.try_into().unwrap_or(0)
}

/// Adds a rule for what lies beneath `place` to a Landlock ruleset.
pub(crate) fn landlock_allow(
    ruleset: BorrowedFd,
    place: BorrowedFd,
    access: u64,
) -> io::Result<()> {
    const PATH_BENEATH: u32 = 1;
    #[repr(C, packed)]
    struct Rule(u64, libc::c_int);
    let rule = Rule(access, place.as_raw_fd());
    // SAFETY: the kernel reads one `landlock_path_beneath_attr`, which is how `rule` is laid out.
    check(unsafe {
        libc::syscall(
            libc::SYS_landlock_add_rule,
            ruleset.as_raw_fd(),
            PATH_BENEATH,
            &raw const rule,
            0,
        )
    })
    .map(drop)
}

pub fn landlock_enforce(ruleset: BorrowedFd) -> io::Result<()> {
    // SAFETY: the call takes no pointer.
    check(unsafe { libc::syscall(libc::SYS_landlock_restrict_self, ruleset.as_raw_fd(), 0) })
        .map(drop)
}

/// Makes new cgroup, time, user or mount namespaces. The first is rooted where this process now is.
pub fn unshare(namespaces: libc::c_int) -> io::Result<()> {
    let known =
        libc::CLONE_NEWCGROUP | libc::CLONE_NEWTIME | libc::CLONE_NEWUSER | libc::CLONE_NEWNS;
    // SAFETY: unlike CLONE_FILES, these flags change nothing that Rust relies on.
    check(unsafe { libc::unshare(namespaces & known) }).map(drop)
}

/// `None` for a capability that the kernel does not know.
fn is_in_bounding_set(number: u64) -> Option<bool> {
    // SAFETY: the call takes no pointer.
    let answer = unsafe { libc::prctl(libc::PR_CAPBSET_READ, number, 0usize, 0usize, 0usize) };
    check(answer).ok().map(|is_held| is_held == 1)
}

/// The capabilities that the kernel knows, and those of them in our bounding set.
pub fn bounding_set() -> (u64, u64) {
    let answers = (0..64).map_while(|number| Some((1 << number, is_in_bounding_set(number)?)));
    answers.fold((0, 0), |(known, held), (bit, is_held)| {
        (known | bit, if is_held { held | bit } else { held })
    })
}

/// A secret by which a filter tells the launcher's own calls from the command's.
pub fn token() -> io::Result<[u64; 2]> {
    Ok([u64::from_ne_bytes(random()?), u64::from_ne_bytes(random()?)])
}

/// Up to 256 bytes, which the kernel never cuts short.
pub fn random<const COUNT: usize>() -> io::Result<[u8; COUNT]> {
    let mut bytes = [0; COUNT];
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())?;
    Ok(bytes)
}
