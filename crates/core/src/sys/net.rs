//! Makes a network namespace, if need be on another core.
//!
//! That takes the kernel about as long as building the whole root does, and the two do not depend
//! on each other.

use std::{
    ffi::{c_int, c_void},
    io,
    mem::{ManuallyDrop, MaybeUninit},
    os::fd::{AsFd, AsRawFd, FromRawFd, IntoRawFd, OwnedFd},
    sync::atomic::{AtomicI32, Ordering},
};

use rustix::{
    io::Errno,
    ioctl::{Opcode, Setter, ioctl},
    net::{AddressFamily, SocketFlags, SocketType, socket_with},
    process::Pid,
    thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe},
};

use super::{check, process};

const SET_FLAGS: Opcode = 0x8914;
const GET_NAMESPACE: libc::Ioctl = 0x894c;
const INTERFACE_UP: libc::c_short = 0x1;

/// What the helper uses of our memory.
struct Shared {
    /// A socket in the new namespace, or a negated `errno`.
    result: AtomicI32,
    stack: [MaybeUninit<u128>; 2048],
}

/// A network namespace that a helper process is making.
pub struct PendingNetwork {
    helper: Pid,
    /// Leaked unless the helper is known to be gone.
    shared: ManuallyDrop<Box<Shared>>,
}

impl PendingNetwork {
    pub fn start() -> io::Result<Self> {
        extern "C" fn helper(result: *mut c_void) -> c_int {
            // SAFETY: this is the pointer made below, whose target is not freed while we live.
            let result = unsafe { &*result.cast::<AtomicI32>() };
            result.store(
                enter_new_network()
                    .map_or_else(|errno| -errno.raw_os_error(), IntoRawFd::into_raw_fd),
                Ordering::Release,
            );
            0
        }

        let result = AtomicI32::new(-libc::ECHILD);
        let mut shared =
            ManuallyDrop::new(Box::new(Shared { result, stack: [MaybeUninit::uninit(); _] }));
        let top = shared.stack.as_mut_ptr_range().end.cast();
        let flags = libc::CLONE_VM | libc::CLONE_FILES | libc::SIGCHLD;
        // SAFETY: the helper runs beside us, on an aligned stack of its own. It touches no memory
        // but that and one atomic: it does not allocate, and rustix uses no `errno`.
        let pid =
            check(unsafe { libc::clone(helper, top, flags, (&raw mut shared.result).cast()) })?;
        let helper = Pid::from_raw(pid).ok_or(Errno::INVAL)?;
        process::keep_off_our_core(helper);
        Ok(Self { helper, shared })
    }

    /// Moves this process into the namespace, whose loopback interface is up.
    pub fn enter(self) -> io::Result<()> {
        process::reap(self.helper)?;
        let socket = match ManuallyDrop::into_inner(self.shared).result.load(Ordering::Acquire) {
            errno @ ..0 => return Err(io::Error::from_raw_os_error(-errno)),
            // SAFETY: the helper made it in the table that we shared, and gave it up.
            fd => unsafe { OwnedFd::from_raw_fd(fd) },
        };
        // SAFETY: the request takes no argument, and returns a new descriptor.
        let namespace =
            unsafe { OwnedFd::from_raw_fd(check(libc::ioctl(socket.as_raw_fd(), GET_NAMESPACE))?) };
        Ok(move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?)
    }
}

/// Moves this process into a new namespace, whose loopback interface is up. Returns a socket in it.
pub fn enter_new_network() -> Result<OwnedFd, Errno> {
    // SAFETY: unlike CLONE_FILES, this flag changes nothing that Rust relies on.
    unsafe { unshare_unsafe(UnshareFlags::NEWNET) }?;
    raise_loopback()
}

/// Returns the socket that it took.
pub fn raise_loopback() -> Result<OwnedFd, Errno> {
    let socket = socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    let mut ifr_name = [0; libc::IFNAMSIZ];
    ifr_name[..2].copy_from_slice(&b"lo".map(|byte| libc::c_char::from_ne_bytes([byte])));
    let request = libc::ifreq {
        ifr_name,
        ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_flags: INTERFACE_UP },
    };
    // SAFETY: SIOCSIFFLAGS reads one `ifreq`, and uses only its name and flags.
    unsafe { ioctl(&socket, Setter::<SET_FLAGS, _>::new(request)) }?;
    Ok(socket)
}

/// Has the C library resolve names from files and DNS alone. A static program that loaded the
/// host's other name services, such as mDNS, could crash in them.
pub fn resolve_without_modules() {
    #[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
    {
        unsafe extern "C" {
            fn __nss_configure_lookup(
                database: *const libc::c_char,
                services: *const libc::c_char,
            ) -> c_int;
        }
        // SAFETY: both arguments are C strings. On failure the host's configuration stays in force.
        unsafe { __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr()) };
    }
}

/// The bytes that a socket's buffers take.
pub struct SocketMemory {
    pub received: u64,
    /// Sent, and not yet freed by the device or the peer.
    pub sent: u64,
    /// Kept until the peer acknowledges them.
    pub queued: u64,
}

pub fn socket_memory(socket: impl std::os::fd::AsFd) -> io::Result<SocketMemory> {
    const SO_MEMINFO: libc::c_int = 55;
    let (mut counts, mut size) = ([0u32; 6], 24);
    let fd = std::os::fd::AsRawFd::as_raw_fd(&socket.as_fd());
    // SAFETY: the kernel writes no more than `size` bytes, which `counts` has.
    super::check(unsafe {
        libc::getsockopt(
            fd,
            libc::SOL_SOCKET,
            SO_MEMINFO,
            counts.as_mut_ptr().cast(),
            &raw mut size,
        )
    })?;
    let [received, _, sent, _, _, queued] = counts.map(u64::from);
    Ok(SocketMemory { received, sent, queued })
}
