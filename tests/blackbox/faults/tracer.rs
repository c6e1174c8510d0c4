//! Follows a run up to the start of its command, and makes one system call of that fail, or kills
//! the program there.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, Seek};
use std::sync::{Mutex, mpsc};
use std::{fmt, thread};

use libc::{c_int, c_long};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Pid, Signal, kill_process};

use super::confinement::Confinement;
use super::sys;
use crate::harness::{PATIENCE, Run};

/// One system call of the set-up, named so that it is the same in each run.
#[derive(Clone, PartialEq)]
pub struct Step {
    /// The place of its process in the family tree.
    process: String,
    pub call: c_long,
    occurrence: u32,
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let call = libseccomp::ScmpSyscall::from(i32::try_from(self.call).unwrap());
        let name = call.get_name().unwrap_or_else(|_| self.call.to_string());
        write!(f, "{name} no. {} of process {}", self.occurrence, self.process)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    Failure,
    Kill,
}

#[derive(Default)]
pub struct Traced {
    pub steps: Vec<Step>,
    pub is_struck: bool,
    /// Absent if the command never started.
    pub confinement: Option<Confinement>,
    /// Absent if a signal ended the program.
    pub status: Option<c_int>,
    pub stdout: String,
    pub stderr: String,
    /// Whether some process had to be killed in the end.
    pub has_survivor: bool,
}

/// Those that cannot fail, or for want of memory alone.
#[rustfmt::skip]
const INFALLIBLE: &[c_long] = &[
    libc::SYS_brk, libc::SYS_mmap, libc::SYS_munmap, libc::SYS_mremap, libc::SYS_mprotect, libc::SYS_madvise,
    libc::SYS_close, libc::SYS_exit, libc::SYS_exit_group, libc::SYS_futex, libc::SYS_rt_sigreturn,
    libc::SYS_getpid, libc::SYS_getppid, libc::SYS_gettid, libc::SYS_getpgid, libc::SYS_getpgrp,
    libc::SYS_getuid, libc::SYS_geteuid, libc::SYS_getgid, libc::SYS_getegid, libc::SYS_getcpu,
    libc::SYS_umask, libc::SYS_uname, libc::SYS_sysinfo, libc::SYS_clock_gettime, libc::SYS_sigaltstack,
];

#[rustfmt::skip]
const SETTINGS: &[c_int] = &[
    libc::PR_SET_PDEATHSIG, libc::PR_SET_DUMPABLE, libc::PR_SET_SECUREBITS, libc::PR_SET_NO_NEW_PRIVS,
    libc::PR_SET_CHILD_SUBREAPER, libc::PR_SET_KEEPCAPS, libc::PR_CAP_AMBIENT,
];

fn can_fail(call: c_long, arguments: [u64; 6]) -> bool {
    match call {
        // Asking for a limit, and for the seed of a hash table.
        libc::SYS_prlimit64 => arguments[2] != 0,
        libc::SYS_getrandom => arguments[2] == 0,
        // For another process, that is only a hint.
        libc::SYS_sched_setaffinity => arguments[0] == 0,
        // A debug build asks whether each descriptor that it closes is open.
        libc::SYS_fcntl => arguments[1] != u64::from(libc::F_GETFD.cast_unsigned()),
        // It drops some forty capabilities alike.
        libc::SYS_prctl => match c_int::try_from(arguments[0]).unwrap_or(0) {
            libc::PR_CAPBSET_DROP => arguments[1] == 0,
            option => SETTINGS.contains(&option),
        },
        _ => !INFALLIBLE.contains(&call),
    }
}

#[derive(Default)]
struct Process {
    place: String,
    children: u32,
    calls: BTreeMap<c_long, u32>,
    /// Whether agentbox's own code has begun, after the wrappers and libc's start.
    has_begun: bool,
    is_failing: bool,
}

struct Tracer<'a> {
    first: c_int,
    command: &'a str,
    strike: Option<(&'a Step, Fault)>,
    processes: BTreeMap<c_int, Process>,
    /// Children that have stopped before their parent has told of them.
    unclaimed: BTreeSet<c_int>,
    traced: Traced,
}

/// Runs until every process has gone. `command` is the name of the confined program.
pub fn trace(run: Run, command: &str, strike: Option<(&Step, Fault)>) -> Traced {
    let capture = || File::from(memfd_create("output", MemfdFlags::CLOEXEC).unwrap());
    let (mut stdout, mut stderr) = (capture(), capture());
    let run = run.stdout(stdout.try_clone().unwrap()).stderr(stderr.try_clone().unwrap());
    let (mut program, _) = run.into_command();
    sys::trace_from_the_start(&mut program);
    let first = program.spawn().unwrap().id().cast_signed();
    sys::wait();
    sys::follow_descendants(first);
    sys::resume(first, true, 0);

    let processes = [(first, Process { place: "0".into(), ..Process::default() })].into();
    let (unclaimed, traced) = Default::default();
    let mut tracer = Tracer { first, command, strike, processes, unclaimed, traced };
    let living = Mutex::new(BTreeSet::from([first]));
    let (done, is_done) = mpsc::channel::<()>();
    tracer.traced.has_survivor = thread::scope(|scope| {
        let living = &living;
        let watchdog = scope.spawn(move || {
            let is_late = is_done.recv_timeout(PATIENCE) == Err(mpsc::RecvTimeoutError::Timeout);
            living.lock().unwrap().iter().filter(|_| is_late).copied().for_each(kill);
            is_late
        });
        while let Some((pid, status)) = sys::wait() {
            if libc::WIFSTOPPED(status) {
                living.lock().unwrap().insert(pid);
                tracer.on_stop(pid, status);
            } else {
                living.lock().unwrap().remove(&pid);
                tracer.on_exit(pid, status);
            }
        }
        drop(done);
        watchdog.join().unwrap()
    });
    let [stdout, stderr] = [&mut stdout, &mut stderr]
        .map(|file| file.rewind().and_then(|()| io::read_to_string(file)).unwrap());
    Traced { stdout, stderr, ..tracer.traced }
}

fn kill(pid: c_int) {
    // It may have been killed already.
    let _ = kill_process(Pid::from_raw(pid).unwrap(), Signal::KILL);
}

impl Tracer<'_> {
    fn resume(&self, pid: c_int, signal: c_int) {
        let is_failing = self.processes.get(&pid).is_some_and(|process| process.is_failing);
        let is_over = self.traced.is_struck || self.traced.confinement.is_some();
        sys::resume(pid, is_failing || !is_over, signal);
    }

    fn on_exit(&mut self, pid: c_int, status: c_int) {
        if pid == self.first {
            self.traced.status = libc::WIFEXITED(status).then(|| libc::WEXITSTATUS(status));
        }
        self.processes.remove(&pid);
        // Their parent may have been killed before it could tell.
        for orphan in std::mem::take(&mut self.unclaimed) {
            self.processes.entry(orphan).or_default();
            self.resume(orphan, 0);
        }
    }

    fn on_stop(&mut self, pid: c_int, status: c_int) {
        let Some(process) = self.processes.get_mut(&pid) else {
            if self.traced.is_struck {
                self.processes.entry(pid).or_default();
                return self.resume(pid, 0);
            }
            self.unclaimed.insert(pid);
            return;
        };
        let mut signal = 0;
        match (status >> 16, libc::WSTOPSIG(status)) {
            (libc::PTRACE_EVENT_EXEC, _) => {
                process.has_begun = false;
                self.on_exec(pid);
            }
            (1.., _) => {
                process.children += 1;
                let place = format!("{}.{}", process.place, process.children);
                let born = Process { place, has_begun: process.has_begun, ..Process::default() };
                if let Some(child) = sys::new_child(pid) {
                    self.processes.insert(child, born);
                    if self.unclaimed.remove(&child) {
                        self.resume(child, 0);
                    }
                }
            }
            (_, stop) if stop == libc::SIGTRAP | 0x80 => self.on_call(pid),
            // That is how each child starts.
            (_, libc::SIGSTOP) => {}
            (_, other) => signal = other,
        }
        self.resume(pid, signal);
    }

    fn on_exec(&mut self, pid: c_int) {
        let name = fs::read_to_string(format!("/proc/{pid}/comm")).unwrap_or_default();
        if name.trim_end() == self.command {
            self.traced.confinement = Some(Confinement::of(pid));
            // This run has taken another way, on which the step does not lie.
            if !self.traced.is_struck && self.strike.is_some_and(|(_, it)| it == Fault::Kill) {
                kill(self.first);
            }
        }
    }

    fn on_call(&mut self, pid: c_int) {
        let process = self.processes.get_mut(&pid).unwrap();
        let Some((call, arguments)) = sys::entered_call(pid) else {
            if std::mem::take(&mut process.is_failing) {
                sys::set_errno(pid, libc::EIO);
            }
            return;
        };
        process.has_begun |= call == libc::SYS_geteuid && !is_wrapper(pid);
        let is_over = self.traced.is_struck || self.traced.confinement.is_some();
        if is_over || !process.has_begun || !can_fail(call, arguments) {
            return;
        }
        let occurrence = *process.calls.entry(call).and_modify(|count| *count += 1).or_insert(1);
        let step = Step { process: process.place.clone(), call, occurrence };
        match self.strike.filter(|(wanted, _)| **wanted == step) {
            Some((_, Fault::Failure)) => {
                (process.is_failing, self.traced.is_struck) = (true, true);
                sys::skip_call(pid);
            }
            Some((_, Fault::Kill)) => {
                self.traced.is_struck = true;
                kill(self.first);
            }
            None => self.traced.steps.push(step),
        }
    }
}

fn is_wrapper(pid: c_int) -> bool {
    fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|name| name == "setpriv\n")
}
