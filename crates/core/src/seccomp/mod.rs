//! System call filters: the built-in ones, users' profiles, and how they combine.

pub mod bpf;
pub mod compile;
pub mod interpreter;
pub mod names;
pub mod proofread;
mod shared_host;

use libseccomp::ScmpArch;
use serde::{Deserialize, Serialize};

pub use self::{bpf::Program, shared_host::Gaps};
use crate::{
    error::{Error, Result},
    plan::{Plan, Seccomp, filter::Verdict},
};

pub const FLOOR: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/floor.bpf"));
const FLOOR_WITH_SET_ID: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/floor_with_set_id.bpf"));
pub const DEFAULT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/default.bpf"));
const REAPER: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/reaper.bpf"));
pub const GATEWAY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/gateway.bpf"));
pub const RUNSC: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/runsc.bpf"));
const RUNSC_WITH_SET_ID: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/runsc_with_set_id.bpf"));
const SUPERVISOR: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/supervisor.bpf"));

/// `ENODATA`
const NO_SUCH_XATTR: Verdict = Verdict::Errno(61);

/// The kernel's `BPF_MAXINSNS`.
pub const MAX_INSTRUCTIONS: usize = 4096;

/// What the way in which a sandbox is launched adds to its filter.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Extras {
    /// The launcher's own `execve` and `exit_group` carry this secret in their unused arguments,
    /// so a profile need not list them. The command cannot read its filter, and so cannot copy it.
    pub token: [u64; 2],
    /// CPU affinity is the CPU limit, so the command must not widen it.
    pub fixed_affinity: bool,
    /// Calls at which a tracer stops, if the filter allows them.
    pub traced: Vec<u32>,
    /// The listener hears of each rename that the filter allows, and a tracer of none.
    pub notifies_renames: bool,
    /// The listener hears of each `fallocate`, which can fill a disk far faster than writes can.
    pub notifies_allocations: bool,
    pub openat2: Openat2,
    /// The root is writable and nothing else of the host's is, so set-id bits and `chroot` are harmless.
    pub owns_root: bool,
    /// Changes of owner and user succeed, and do nothing.
    pub fakes_users: bool,
}

/// What package managers and archivers call, and cannot do without.
#[rustfmt::skip]
const CHANGES_OF_USER: [&str; 11] = [
    "chown", "fchown", "lchown", "fchownat",
    "setuid", "setreuid", "setresuid", "setgid", "setregid", "setresgid", "setgroups",
];

/// A filter cannot read the mode of `openat2`, and so cannot keep it from making a set-id file.
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Openat2 {
    #[default]
    Unsupported,
    /// Nothing that the command writes reaches the host.
    Allowed,
    /// It is unsupported to the filter, and the listener carries it out.
    Emulated,
}

impl Extras {
    /// For a command on the host's kernel, whose supervisor listens.
    pub fn supervised(plan: &Plan, token: [u64; 2]) -> Self {
        let writes_to_host = plan.writes_to_host();
        Self {
            token,
            notifies_renames: plan.recording.is_some(),
            notifies_allocations: writes_to_host || plan.has_writable_root(),
            owns_root: plan.has_writable_root() && !writes_to_host,
            fakes_users: plan.has_writable_root() && plan.root_layers.users.is_none(),
            openat2: if writes_to_host { Openat2::Emulated } else { Openat2::Allowed },
            ..Self::default()
        }
    }
}

/// The calls that rename a file.
pub const RENAMES: [&str; 3] = ["rename", "renameat", "renameat2"];

fn renames() -> impl Iterator<Item = u32> {
    RENAMES.into_iter().filter_map(names::number)
}

/// Joins the floor and what the plan puts after it into one program, which loads faster than two.
///
/// The floor comes first, so nothing later can allow what it refuses, or see a foreign ABI.
pub fn for_command(seccomp: &Seccomp, extras: &Extras) -> Result<Program> {
    for_command_on(seccomp, extras, None)
}

/// As [`for_command`]. With `shared_host`, for a command that has no namespaces.
pub fn for_command_on(
    seccomp: &Seccomp,
    extras: &Extras,
    shared_host: Option<Gaps>,
) -> Result<Program> {
    let mut program = Program::from_bytes(if extras.owns_root { FLOOR_WITH_SET_ID } else { FLOOR });
    program.defer_allowed();
    if extras.fakes_users {
        let calls = CHANGES_OF_USER.into_iter().filter_map(names::number);
        calls.for_each(|number| program.decide(number, Verdict::Errno(0)));
    }
    if extras.owns_root && seccomp.profile.is_none() {
        program.decide(native(libc::SYS_chroot), Verdict::Allow);
    }
    if extras.openat2 != Openat2::Allowed {
        program.decide(native(libc::SYS_openat2), Verdict::UNSUPPORTED);
    }
    if let Some(gaps) = shared_host {
        shared_host::append(&mut program, gaps);
    }
    if extras.fixed_affinity {
        program.decide(native(libc::SYS_sched_setaffinity), Verdict::REFUSE);
    }
    for call in &seccomp.allow {
        match (names::number(&call.name), call.first_argument) {
            (Some(number), Some(argument)) => program.allow_with_first_argument(number, argument),
            (Some(number), None) => program.decide(number, Verdict::Allow),
            (None, _) => {}
        }
    }
    let admit_launcher = |program: &mut Program| {
        program.allow_with_token(native(libc::SYS_execve), extras.token);
        program.allow_with_token(native(libc::SYS_exit_group), extras.token);
    };
    match &seccomp.profile {
        None => program.append(&Program::from_bytes(DEFAULT)),
        Some(profile) => {
            admit_launcher(&mut program);
            let compiled = compile::compile(profile, ScmpArch::native())
                .and_then(|compiled| proofread::proofread(compiled, profile));
            program.append(&compiled.map_err(|message| {
                Error::input(format!("the seccomp profile does not compile: {message}"))
                    .with_remedy("remove the rules that contradict each other")
            })?);
        }
    }
    if !extras.traced.is_empty() {
        // Last, because a call that a tracer lets go on is allowed.
        program.defer_allowed();
        admit_launcher(&mut program);
        let is_notified = |number| extras.notifies_renames && renames().any(|call| call == number);
        let traced = extras.traced.iter().filter(|&&number| !is_notified(number));
        traced.for_each(|&number| program.decide(number, Verdict::Trace(0)));
        program.decide_rest(Verdict::Allow);
    }
    let length = program.instructions().len();
    if length > MAX_INSTRUCTIONS {
        return Err(Error::input(format!(
            "the seccomp profile needs {length} instructions, and the kernel takes {MAX_INSTRUCTIONS}"
        ))
        .with_remedy("use fewer conditions on arguments"));
    }
    Ok(program)
}

/// Turns what [`for_command`] made into the filter for a command that has a listener.
///
/// It refuses to make another listener. The kernel refuses that only while ours is open, and with one
/// of its own the command could let refused system calls go on.
pub fn with_listener(mut program: Program, extras: &Extras) -> Program {
    program.notify_refusals();
    program.defer_allowed();
    if extras.notifies_renames {
        renames().for_each(|number| program.decide(number, Verdict::Notify));
    }
    if extras.notifies_allocations {
        program.decide(native(libc::SYS_fallocate), Verdict::Notify);
    }
    if extras.openat2 == Openat2::Emulated {
        // A call that is carried out would escape the rules that a command lays on itself.
        program.decide(native(libc::SYS_landlock_restrict_self), Verdict::Notify);
    }
    program.decide_rest(Verdict::Allow);
    let arch = interpreter::NATIVE_ARCH;
    let mut whole = Program::no_further_listener(arch, native(libc::SYS_seccomp));
    // libc tries it for every thread and process, and always falls back.
    whole.decide_on(arch, native(libc::SYS_clone3), Verdict::UNSUPPORTED);
    whole.append(&program);
    whole
}

/// The filter for runsc. With `hides_xattrs`, no file seems to it to have an extended attribute.
pub fn for_runsc(extras: &Extras, hides_xattrs: bool) -> Program {
    let mut program = Program::from_bytes(if extras.owns_root { RUNSC_WITH_SET_ID } else { RUNSC });
    if hides_xattrs {
        program.defer_allowed();
        program.decide(native(libc::SYS_fgetxattr), NO_SUCH_XATTR);
        program.decide_rest(Verdict::Allow);
    }
    if extras.openat2 == Openat2::Allowed {
        program.allow_first([native(libc::SYS_openat2)].into_iter());
    }
    program
}

/// For a runtime that confines itself, and needs what the floor refuses in order to.
pub fn none() -> Program {
    let mut program = Program::from_bytes(&[]);
    program.decide_rest(Verdict::Allow);
    program
}

/// What a reaper does besides reaping.
#[derive(Clone, Copy, Default)]
pub struct Duties {
    pub traces: bool,
    pub lends_sockets: bool,
    /// It searches `/proc` for its descendants, and accounts for them.
    pub is_subreaper: bool,
    pub is_on_gvisor: bool,
}

/// The filter under which the reaper runs once the command has started.
pub fn for_reaper(duties: Duties) -> Program {
    let Duties { traces, lends_sockets, is_subreaper, is_on_gvisor } = duties;
    let mut program = Program::from_bytes(REAPER);
    if is_subreaper {
        use libc::{
            SYS_fcntl, SYS_getdents64, SYS_getpid, SYS_getrusage, SYS_openat2, SYS_pread64,
        };
        let calls =
            [SYS_fcntl, SYS_getdents64, SYS_getpid, SYS_getrusage, SYS_openat2, SYS_pread64];
        program.allow_first(calls.into_iter().map(native));
    }
    if is_on_gvisor {
        // In place of openat2, and to ask which group has the terminal.
        program.allow_first([libc::SYS_openat, libc::SYS_ioctl].into_iter().map(native));
    }
    if lends_sockets {
        // A debug build checks each descriptor that it closes.
        program.allow_first([libc::SYS_socket, libc::SYS_fcntl].into_iter().map(native));
    }
    if traces {
        program.allow_first(
            ["ptrace", "process_vm_readv", "readlink", "readlinkat"]
                .into_iter()
                .filter_map(names::number),
        );
    }
    program
}

/// The filter for a process on the host that reads what a command has written. If it `serves_sandbox`,
/// it may also look into other processes, and its children may enter a sandbox and mount there.
pub fn for_supervisor(serves_sandbox: bool) -> Program {
    let mut program = Program::from_bytes(SUPERVISOR);
    program.defer_allowed();
    if serves_sandbox {
        let calls = "process_vm_readv pidfd_getfd setns open_tree move_mount mount_setattr fsopen fsconfig fsmount";
        let numbers = calls.split(' ').filter_map(names::number);
        numbers.for_each(|number| program.decide(number, Verdict::Allow));
        program
            .allow_with_first_argument(native(libc::SYS_keyctl), libc::KEYCTL_JOIN_SESSION_KEYRING);
    }
    program.append(&Program::from_bytes(DEFAULT));
    program
}

/// Whether the floor stops this call, in which case no option can allow it.
pub fn floor_stops(number: u32, arguments: [u64; 6]) -> bool {
    !allows(&Program::from_bytes(FLOOR), number, arguments)
}

fn answer(program: &Program, number: u32, arguments: [u64; 6]) -> Option<u32> {
    interpreter::run(
        program,
        &interpreter::Call { arch: interpreter::NATIVE_ARCH, number, arguments },
    )
}

pub fn allows(program: &Program, number: u32, arguments: [u64; 6]) -> bool {
    answer(program, number, arguments) == Some(bpf::action(Verdict::Allow))
}

/// The error with which the filter answers a call, if it does.
pub fn error_of(program: &Program, number: u32, arguments: [u64; 6]) -> Option<i32> {
    match answer(program, number, arguments).map(|it| (it & libc::SECCOMP_RET_ACTION_FULL, it)) {
        Some((libc::SECCOMP_RET_ALLOW | libc::SECCOMP_RET_LOG, _)) => None,
        // With no data, it is ours, for `--explain`. A profile's always has data.
        Some((_, libc::SECCOMP_RET_TRACE)) => None,
        Some((libc::SECCOMP_RET_ERRNO, it)) => Some((it & libc::SECCOMP_RET_DATA).cast_signed()),
        _ => Some(libc::EPERM),
    }
}

/// As [`allows`], but a call that is only logged counts too.
pub fn lets_through(program: &Program, number: u32, arguments: [u64; 6]) -> bool {
    allows(program, number, arguments)
        || answer(program, number, arguments) == Some(bpf::action(Verdict::Log))
}

pub fn native(number: libc::c_long) -> u32 {
    u32::try_from(number).expect("libc's system call numbers are small and positive")
}
