//! System call filters: the built-in ones, users' profiles, and how they combine.

mod bpf;
mod compile;
mod interpreter;
pub(crate) mod names;
pub(crate) mod profile;
#[cfg(test)]
mod source;
#[cfg(test)]
mod tests;

use libseccomp::ScmpArch;

pub(crate) use self::bpf::Program;
use crate::{
    error::{Error, Result},
    plan::{Seccomp, filter::Verdict},
};

const FLOOR: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/floor.bpf"));
const DEFAULT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/default.bpf"));
const REAPER: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/reaper.bpf"));

/// The kernel's `BPF_MAXINSNS`.
const MAX_INSTRUCTIONS: usize = 4096;

/// What the way in which a sandbox is launched adds to its filter.
#[derive(Clone, Copy, Default)]
pub(crate) struct Extras {
    /// The launcher's own `execve` and `exit_group` carry this secret in their unused arguments,
    /// so a profile need not list them. The command cannot read its filter, and so cannot copy it.
    pub token: [u64; 2],
    /// CPU affinity is the CPU limit, so the command must not widen it.
    pub fixed_affinity: bool,
}

/// Joins the floor and what the plan puts after it into one program, which loads faster than two.
///
/// The floor comes first, so nothing later can allow what it refuses, or see a foreign ABI.
pub(crate) fn for_command(seccomp: &Seccomp, extras: Extras) -> Result<Program> {
    let mut program = Program::from_bytes(FLOOR);
    program.defer_allowed();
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
    let Some(profile) = &seccomp.profile else {
        program.append(&Program::from_bytes(DEFAULT));
        return Ok(program);
    };
    program.allow_with_token(native(libc::SYS_execve), extras.token);
    program.allow_with_token(native(libc::SYS_exit_group), extras.token);
    program.append(&compile::compile(profile, ScmpArch::native()).map_err(|message| {
        Error::input(format!("the seccomp profile does not compile: {message}"))
            .with_remedy("remove the rules that contradict each other")
    })?);
    let length = program.instructions().len();
    if length > MAX_INSTRUCTIONS {
        return Err(Error::input(format!(
            "the seccomp profile needs {length} instructions, and the kernel takes {MAX_INSTRUCTIONS}"
        ))
        .with_remedy("use fewer conditions on arguments"));
    }
    Ok(program)
}

/// The filter under which the reaper runs once the command has started.
pub(crate) fn for_reaper() -> Program {
    Program::from_bytes(REAPER)
}

/// Whether the floor stops this call, in which case no option can allow it.
pub(crate) fn floor_stops(number: u32, arguments: [u64; 6]) -> bool {
    let call = interpreter::Call { arch: interpreter::NATIVE_ARCH, number, arguments };
    interpreter::run(&Program::from_bytes(FLOOR), &call) != Some(bpf::action(Verdict::Allow))
}

fn native(number: libc::c_long) -> u32 {
    u32::try_from(number).expect("libc's system call numbers are small and positive")
}
