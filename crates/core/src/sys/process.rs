//! Making, replacing and waiting for processes. For a process with one thread.

use std::{
    ffi::{CStr, CString, c_char, c_int, c_void},
    io,
    mem::MaybeUninit,
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
        unix::process::{CommandExt, ExitStatusExt},
    },
    process::{Command, ExitStatus},
    ptr,
    time::Duration,
};

use rustix::{
    event::PollFlags,
    process::{
        Pid, PidfdFlags, Signal, WaitId, WaitIdOptions, getpid, getppid, pidfd_open,
        pidfd_send_signal, set_parent_process_death_signal, waitid,
    },
    thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity},
};

use super::check;

const CLONE_INTO_CGROUP: u64 = 0x2_0000_0000;

pub enum Forked {
    Parent(Child),
    Child,
}

/// A child process. Dropping it kills it, and waits until it is gone.
pub struct Child {
    pub pid: Pid,
    /// Absent on gVisor.
    pidfd: Option<OwnedFd>,
    is_reaped: bool,
    fatal: Signal,
}

impl Child {
    /// For a process that a child of ours has made with `CLONE_PARENT`.
    pub fn adopt(pid: Pid) -> io::Result<Self> {
        Ok(Self {
            pid,
            pidfd: Some(pidfd_open(pid, PidfdFlags::empty())?),
            is_reaped: false,
            fatal: Signal::KILL,
        })
    }

    /// For a child that has others to end first, and does so on this signal.
    pub fn ended_by(mut self, signal: Signal) -> Self {
        self.fatal = signal;
        self
    }

    /// Lets it outlive us.
    pub fn detach(mut self) {
        self.is_reaped = true;
    }

    pub fn kill(&self) {
        // The one way to fail is that it has already exited.
        let _ = match &self.pidfd {
            Some(pidfd) => pidfd_send_signal(pidfd, self.fatal),
            None if self.is_reaped => Ok(()),
            None => rustix::process::kill_process(self.pid, self.fatal),
        };
    }

    pub fn reap(&mut self) -> io::Result<Reaped> {
        self.is_reaped = true;
        reap(self.pid)
    }
}

/// Its pidfd.
impl AsFd for Child {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.pidfd.as_ref().expect("nothing on gVisor polls a child").as_fd()
    }
}

/// Waits for the process of `pidfd` to exit, with no limit if `patience` is absent.
pub fn exits_within(pidfd: impl AsFd, patience: Option<Duration>) -> bool {
    super::poll::is_ready(pidfd, PollFlags::IN, patience)
}

impl Drop for Child {
    fn drop(&mut self) {
        if !self.is_reaped {
            self.kill();
            let _ = self.reap();
        }
    }
}

/// Forks into new namespaces and, if one is given, straight into a v2 cgroup.
///
/// libc is not told. Its locks are free because there is no other thread, but the child must
/// leave alone what uses libc's list of threads: `setuid` and its kin, and `raise`.
pub fn fork_into(namespaces: c_int, cgroup: Option<BorrowedFd>) -> io::Result<Forked> {
    let with_pidfd = if super::kernel::is_gvisor() { 0 } else { libc::CLONE_PIDFD };
    let flags = u64::from((namespaces | with_pidfd).cast_unsigned());
    let exit_signal = u64::from(libc::SIGCHLD.cast_unsigned());
    let mut pidfd: c_int = -1;
    let result = match cgroup {
        // Container runtimes hide clone3 from their guests, so it is used only where it must be.
        // SAFETY: with no stack and no CLONE_VM this is `fork`. The third argument receives the
        // pidfd on both architectures, and is live.
        None => unsafe {
            libc::syscall(libc::SYS_clone, flags | exit_signal, 0, &raw mut pidfd, 0, 0)
        },
        Some(cgroup) => {
            // SAFETY: `clone_args` holds only integers.
            let mut args: libc::clone_args = unsafe { std::mem::zeroed() };
            args.flags = flags | CLONE_INTO_CGROUP;
            args.pidfd = (&raw mut pidfd).expose_provenance() as u64;
            // A sibling gets our own exit signal, and the kernel refuses to be told one.
            args.exit_signal = if namespaces & libc::CLONE_PARENT == 0 { exit_signal } else { 0 };
            args.cgroup = cgroup.as_raw_fd().cast_unsigned().into();
            // SAFETY: as above, and `args` is a live value of the size that is passed.
            unsafe { libc::syscall(libc::SYS_clone3, &raw mut args, size_of_val(&args)) }
        }
    };
    Ok(match i32::try_from(check(result)?).ok().and_then(Pid::from_raw) {
        Some(pid) => {
            // SAFETY: the kernel has just made this descriptor, for the parent alone.
            let pidfd = (with_pidfd != 0).then(|| unsafe { OwnedFd::from_raw_fd(pidfd) });
            Forked::Parent(Child { pid, pidfd, is_reaped: false, fatal: Signal::KILL })
        }
        None => Forked::Child,
    })
}

/// For a child that is to work beside us. On a small machine the scheduler often sees no idle core
/// at a fork, and would have the two take turns.
///
/// Returns whether that worked. With no other core, or no right to choose one, it only takes longer.
pub fn keep_off_our_core(child: Pid) -> bool {
    let keep_off = |mut others: CpuSet| {
        others.unset(sched_getcpu());
        sched_setaffinity(Some(child), &others)
    };
    sched_getaffinity(None).and_then(keep_off).is_ok()
}

/// Undoes [`keep_off_our_core`] in the child, whose parent has `cores`.
pub(crate) fn take_back(cores: &CpuSet) -> io::Result<()> {
    // The kernel remembers a narrower mask, and would keep to it if the cpuset grew.
    let mut all = CpuSet::new();
    (0..CpuSet::MAX_CPU).for_each(|core| all.set(core));
    sched_setaffinity(None, &all)?;
    if sched_getaffinity(None)? != *cores {
        sched_setaffinity(None, cores)?;
    }
    Ok(())
}

/// Runs `child` in a new process that borrows this one's memory and descriptors, and returns
/// when it has executed a program or exited. What `child` stored until then is ours to read.
///
/// `child` should not allocate: it can be killed at any point, and the heap is shared.
pub(crate) fn vfork(extra_flags: c_int, mut child: &mut dyn FnMut()) -> io::Result<Pid> {
    extern "C" fn enter(child: *mut c_void) -> c_int {
        // SAFETY: this is the pointer made below, and its owner is suspended until we are done.
        let child = unsafe { &mut *child.cast::<&mut dyn FnMut()>() };
        child();
        0
    }

    let mut stack = Box::<[u128]>::new_uninit_slice(4096);
    let top = stack.as_mut_ptr_range().end.cast();
    let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::CLONE_FILES | libc::SIGCHLD;
    // SAFETY: the stack is aligned, and at 64 KiB is ample for the few calls that a child makes.
    // CLONE_VFORK suspends us, so the stack outlives its use and memory has one user at a time.
    let pid =
        check(unsafe { libc::clone(enter, top, flags | extra_flags, (&raw mut child).cast()) })?;
    Pid::from_raw(pid).ok_or_else(|| io::ErrorKind::InvalidData.into())
}

/// `setsid`. It returns errors but not the session's id, for which gVisor gives 0.
pub fn start_session() -> io::Result<()> {
    // SAFETY: the call takes no argument.
    check(unsafe { libc::setsid() }).map(drop)
}

/// Has the kernel kill the process of `command` when this one ends.
pub fn end_with_us(command: &mut Command) {
    let parent = getpid();
    let bind = move || {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        // It may have ended already.
        if getppid() == Some(parent) { Ok(()) } else { Err(io::ErrorKind::BrokenPipe.into()) }
    };
    // SAFETY: that is two system calls, with no allocation or lock.
    unsafe { command.pre_exec(bind) };
}

/// A list of C strings in the form that `execve` takes.
pub struct StringArray {
    strings: Vec<CString>,
    pointers: Vec<*const c_char>,
}

impl FromIterator<CString> for StringArray {
    fn from_iter<I: IntoIterator<Item = CString>>(strings: I) -> Self {
        let strings: Vec<_> = strings.into_iter().collect();
        let pointers = strings.iter().map(|string| string.as_ptr()).chain([ptr::null()]).collect();
        Self { strings, pointers }
    }
}

impl StringArray {
    pub(crate) fn into_strings(self) -> Vec<CString> {
        self.strings
    }
}

/// `execve`, with `token` in the arguments that only a filter looks at. Returns only on failure.
pub fn execute(path: &CStr, args: &StringArray, env: &StringArray, token: [u64; 2]) -> io::Error {
    let (args, env) = (args.pointers.as_ptr(), env.pointers.as_ptr());
    // SAFETY: the path is a C string, and both arrays are null-terminated lists of live ones.
    unsafe {
        libc::syscall(libc::SYS_execve, path.as_ptr(), args, env, 0usize, token[0], token[1])
    };
    io::Error::last_os_error()
}

/// Exits at once, running no destructor and flushing nothing. `token` is as for [`execute`].
pub fn exit_with_token(status: c_int, token: [u64; 2]) -> ! {
    loop {
        // SAFETY: the call takes no pointer.
        unsafe {
            libc::syscall(libc::SYS_exit_group, status, 0usize, 0usize, 0usize, token[0], token[1])
        };
    }
}

pub fn exit(status: c_int) -> ! {
    exit_with_token(status, [0; 2])
}

/// For a forked child, in which unwinding would run its parent's destructors.
pub fn exit_on_panic() {
    std::panic::set_hook(Box::new(|_| exit(1)));
}

/// What a child, and the descendants that it waited for, used.
pub struct Reaped {
    pub status: ExitStatus,
    pub cpu_time: Duration,
    pub largest_resident_bytes: u64,
}

pub fn reap(pid: Pid) -> io::Result<Reaped> {
    let mut status = 0;
    let mut usage = MaybeUninit::<libc::rusage>::uninit();
    loop {
        // SAFETY: both pointers are to live values of the right types.
        match check(unsafe {
            libc::wait4(pid.as_raw_pid(), &raw mut status, 0, usage.as_mut_ptr())
        }) {
            Ok(_) => break,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    // SAFETY: a successful `wait4` fills it.
    let (cpu_time, largest_resident_bytes) = time_and_memory(unsafe { usage.assume_init() });
    Ok(Reaped { status: ExitStatus::from_raw(status), cpu_time, largest_resident_bytes })
}

/// The CPU time of all the children that have been reaped, and the largest one's resident bytes.
pub(crate) fn usage_of_children() -> io::Result<(Duration, u64)> {
    let mut usage = MaybeUninit::<libc::rusage>::uninit();
    // SAFETY: the pointer is to a live value of the right type.
    check(unsafe { libc::getrusage(libc::RUSAGE_CHILDREN, usage.as_mut_ptr()) })?;
    // SAFETY: a successful call fills it.
    Ok(time_and_memory(unsafe { usage.assume_init() }))
}

fn time_and_memory(usage: libc::rusage) -> (Duration, u64) {
    let duration = |time: libc::timeval| {
        Duration::from_micros((time.tv_sec * 1_000_000 + time.tv_usec).cast_unsigned())
    };
    (duration(usage.ru_utime) + duration(usage.ru_stime), usage.ru_maxrss.cast_unsigned() * 1024)
}

/// What all the threads of a process have used, to the nanosecond. It takes no privilege.
pub fn cpu_time(pid: u32) -> io::Result<Duration> {
    // This is `clock_getcpuclockid`, without its system call to see whether the process exists.
    const CPUCLOCK_SCHED: libc::clockid_t = 2;
    let clock = nix::time::ClockId::from_raw(!pid.cast_signed() << 3 | CPUCLOCK_SCHED);
    Ok(clock.now()?.into())
}

/// Waits until a child stops. One that exits instead is left for its usual reaping.
pub(crate) fn wait_for_stop(pid: Pid) -> io::Result<()> {
    let options = WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
    Ok(waitid(WaitId::Pid(pid), options).map(drop)?)
}

/// Closes every descriptor from `first` up, but those in `keep`.
///
/// For a forked child that never returns to the code that owns the others.
pub fn close_all_from(first: u32, keep: &[BorrowedFd]) -> io::Result<()> {
    let mut kept: Vec<u32> = keep.iter().map(|fd| fd.as_raw_fd().cast_unsigned()).collect();
    kept.sort_unstable();
    let mut next = first;
    // No descriptor is higher, and gVisor refuses a range that goes on.
    for bound in kept.into_iter().chain([i32::MAX.cast_unsigned()]) {
        if next < bound {
            // SAFETY: the call takes no pointer, and by contract the owners are never used again.
            check(unsafe { libc::syscall(libc::SYS_close_range, next, bound - 1, 0) })?;
        }
        next = next.max(bound.saturating_add(1));
    }
    Ok(())
}

/// Whether the caller has passed us this descriptor. Our own are all close-on-exec.
pub fn is_inherited(fd: c_int) -> bool {
    // SAFETY: the call takes no pointer, and fails for a number that is not open.
    unsafe { libc::fcntl(fd, libc::F_GETFD) == 0 }
}

/// A copy of a descriptor that the caller has passed to us by its number.
pub fn copy_inherited(fd: u16) -> io::Result<OwnedFd> {
    if !is_inherited(fd.into()) {
        return Err(io::Error::from_raw_os_error(libc::EBADF));
    }
    // SAFETY: the call takes no pointer, and fails for a number that is not open.
    let copy = check(unsafe { libc::fcntl(fd.into(), libc::F_DUPFD_CLOEXEC, 3) })?;
    // SAFETY: the kernel has just made the descriptor.
    Ok(unsafe { OwnedFd::from_raw_fd(copy) })
}

/// Closes what the caller leaked to us.
pub fn close_inherited() -> io::Result<()> {
    let names = std::fs::read_dir("/proc/self/fd")?.map(|entry| Ok(entry?.file_name()));
    let names = names.collect::<io::Result<Vec<_>>>()?;
    for fd in names.iter().filter_map(|name| name.to_str()?.parse::<c_int>().ok()) {
        if fd > 2 && is_inherited(fd) {
            // SAFETY: the call takes no pointer, and nothing of ours owns such a descriptor.
            unsafe { libc::close(fd) };
        }
    }
    Ok(())
}

/// Blanks the arguments and environment that `/proc/PID` shows, and leaves `title` in their place.
///
/// For a forked child that reads neither again.
pub fn scrub_argv_and_environ(title: &CStr) {
    unsafe extern "C" {
        static program_invocation_name: *mut c_char;
        static environ: *const *mut c_char;
    }
    let length: usize = std::env::args_os().map(|arg| arg.len() + 1).sum();
    // SAFETY: the kernel lays the arguments out one after another, in writable memory, from the
    // one that libc calls `program_invocation_name`; `length` is their size. `environ` is a
    // null-terminated list of writable C strings, since we never call `putenv`. No other thread
    // exists, and no reference to either is held.
    unsafe {
        program_invocation_name.write_bytes(0, length);
        program_invocation_name
            .copy_from(title.as_ptr(), title.count_bytes().min(length.saturating_sub(1)));
        let mut entry = environ;
        while !entry.is_null() && !(*entry).is_null() {
            (*entry).write_bytes(0, libc::strlen(*entry));
            entry = entry.add(1);
        }
    }
}

/// Grows the heap in large steps and never shrinks it by less. Each step is a system call, and a
/// page that is given back has to be faulted in again.
pub fn keep_heap() {
    const STEP: c_int = 1 << 20;
    // SAFETY: the calls take no pointer. A refusal costs only speed.
    unsafe {
        libc::mallopt(libc::M_TOP_PAD, STEP);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 2 * STEP);
    }
}

/// Whether a variable is set and not empty. Unlike `std::env`, it leaves no copy of the value.
pub fn has_variable(name: &str) -> bool {
    let Ok(name) = CString::new(name) else { return false };
    // SAFETY: the name is a C string, and so is a result that is not null. No other thread exists
    // that could change the environment.
    unsafe { libc::getenv(name.as_ptr()).as_ref().is_some_and(|first| *first != 0) }
}
