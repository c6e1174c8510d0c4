//! Finds the functions that a command and its forks run, with a breakpoint on each.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::os::unix::fs::FileExt as _;
use std::process::{Command, Stdio};

use anyhow::{Context as _, Result, ensure};
use nix::errno::Errno;
use nix::sys::ptrace::{self, Options};
use nix::sys::signal::Signal;
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;

const INT3: u8 = 0xcc;

/// The program as it was loaded.
struct Image {
    base: u64,
    /// From the first function to the first byte of the last.
    text: Vec<u8>,
}

/// Runs `command` by way of `shell`, which waits until it is traced. `functions` are the addresses
/// in its program, in ascending order.
pub fn trace(mut shell: Command, command: &Command, functions: &[u64]) -> Result<BTreeSet<u64>> {
    shell.args(["-c", r#"echo; read _; exec "$@""#, "sh"]);
    shell.arg(command.get_program()).args(command.get_args());
    let mut shell = shell.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let first = Pid::from_raw(shell.id().cast_signed());
    std::io::Read::read_exact(shell.stdout.as_mut().context("no stdout")?, &mut [0])?;
    let forks =
        Options::PTRACE_O_TRACEFORK | Options::PTRACE_O_TRACEVFORK | Options::PTRACE_O_TRACECLONE;
    ptrace::seize(first, forks | Options::PTRACE_O_TRACEEXEC | Options::PTRACE_O_EXITKILL)?;
    drop(shell.stdin.take());

    let (mut image, mut reached) = (None, BTreeSet::new());
    loop {
        let (pid, signal) = match waitpid(None, Some(WaitPidFlag::__WALL)) {
            Err(Errno::ECHILD) => return Ok(reached),
            Ok(WaitStatus::PtraceEvent(pid, _, event)) => {
                if pid == first && event == ptrace::Event::PTRACE_EVENT_EXEC as i32 {
                    image = Some(set_breakpoints(pid, functions)?);
                }
                (pid, None)
            }
            Ok(WaitStatus::Stopped(pid, Signal::SIGTRAP)) => {
                let image = image.as_ref().context("the shell has trapped")?;
                // It may have been killed meanwhile.
                reached.extend(pass_breakpoint(pid, image, functions[0]));
                (pid, None)
            }
            Ok(WaitStatus::Stopped(pid, signal)) => (pid, Some(signal)),
            Ok(status) => {
                let is_good = status.pid() != Some(first) || status == WaitStatus::Exited(first, 0);
                ensure!(is_good, "`{}` failed: {status:?}", crate::process::describe(command));
                continue;
            }
            Err(errno) => return Err(errno.into()),
        };
        // As above.
        let _ = ptrace::cont(pid, signal);
    }
}

fn memory_of(pid: Pid) -> Result<File> {
    Ok(File::options().read(true).write(true).open(format!("/proc/{pid}/mem"))?)
}

fn set_breakpoints(pid: Pid, functions: &[u64]) -> Result<Image> {
    let program = fs::read_link(format!("/proc/{pid}/exe"))?;
    let maps = fs::read_to_string(format!("/proc/{pid}/maps"))?;
    let line = maps.lines().find(|line| line.ends_with(&*program.to_string_lossy()));
    let base = line.and_then(|line| line.split('-').next()).context("the program is not mapped")?;
    let base = u64::from_str_radix(base, 16)?;
    let offset = |address: u64| usize::try_from(address - functions[0]);
    let mut text = vec![0; offset(functions[functions.len() - 1])? + 1];
    let memory = memory_of(pid)?;
    memory.read_exact_at(&mut text, base + functions[0])?;
    let mut patched = text.clone();
    for &function in functions {
        patched[offset(function)?] = INT3;
    }
    memory.write_all_at(&patched, base + functions[0])?;
    Ok(Image { base, text })
}

/// Takes out the breakpoint that `pid` has just hit, and returns its address.
fn pass_breakpoint(pid: Pid, image: &Image, first_function: u64) -> Result<u64> {
    let mut registers = ptrace::getregs(pid)?;
    registers.rip -= 1;
    let function = registers.rip - image.base;
    let original = image.text[usize::try_from(function - first_function)?];
    memory_of(pid)?.write_all_at(&[original], registers.rip)?;
    ptrace::setregs(pid, registers)?;
    Ok(function)
}
