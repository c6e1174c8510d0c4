//! The last steps, which only the command's own process takes: limits, the filter, and `execve`.

use std::{
    ffi::{CString, OsStr, OsString},
    io,
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::Path,
};

use nix::sys::signal::SigSet;
use rustix::{
    fs::{Access, AtFlags, CWD, FileType, accessat, stat},
    io::Errno,
    process::{self, Pid, setrlimit},
    thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity},
    time::{ClockId, clock_gettime},
};

use super::{landlock::Ruleset, users::Credentials};
use crate::{
    error::{Error, Result, Step, describe},
    plan::{Attributes, Capabilities, Invocation, Rlimit, variable_name},
    report::FAILURE_STATUS,
    sabotage::omits,
    seccomp::{self, Extras},
    sys::{
        self,
        process::{Forked, StringArray, execute},
        signal::Mask,
    },
};

const NO_ROOM: &str = "the sandbox or its caller is at a limit of processes or memory; end some";

/// What is to be executed, made beforehand because the last steps must not allocate.
pub struct Program {
    name: OsString,
    /// Where it may be, in the order of `PATH`.
    candidates: Vec<CString>,
    args: StringArray,
    env: StringArray,
    rlimits: Vec<Rlimit>,
    token: [u64; 2],
    credentials: Option<Credentials>,
}

/// How a sandbox's reaper starts a program.
pub struct Command {
    rlimits: Vec<Rlimit>,
    token: [u64; 2],
    /// The number of cores to bind it to.
    cores: Option<u64>,
    /// The filter that hands refusals to a listener, and the one that answers them itself.
    notifying_filter: Vec<u8>,
    plain_filter: Vec<u8>,
    is_traced: bool,
    /// Set if the supervisor performs some system calls, which a signal must then not restart.
    waits_killably: bool,
    /// Where the reaper must stay outside the command's Landlock domain.
    ruleset: Option<Ruleset>,
    real_user: Option<process::Uid>,
    /// Set where the reaper is root over a range of ids, to what a command may have.
    capabilities: Option<Capabilities>,
    /// Whether it has an AppArmor profile or an SELinux label.
    is_labelled: bool,
}

pub enum Spawned {
    Running {
        pid: Pid,
        /// Absent under an outer filter that has one, since the kernel allows no second.
        listener: Option<OwnedFd>,
    },
    NotExecuted {
        errno: i32,
        /// With `ENOENT`, this means that its interpreter is what is missing.
        program_exists: bool,
    },
}

enum Failure {
    Step(&'static str, io::Error),
    Execute(io::Error),
}

fn failed<E: Into<io::Error>>(step: &'static str) -> impl FnOnce(E) -> Failure {
    move |cause| Failure::Step(step, cause.into())
}

fn c_string(text: impl AsRef<OsStr>) -> Result<CString> {
    CString::new(text.as_ref().as_bytes()).map_err(|_| {
        Error::input("an argument or variable contains a NUL byte").with_remedy("remove it")
    })
}

fn candidates(program: &OsStr, env: &[OsString]) -> Result<Vec<CString>> {
    if program.is_empty() || program.as_bytes().contains(&b'/') {
        return Ok(vec![c_string(program)?]);
    }
    let path =
        env.iter().find_map(|entry| entry.as_bytes().strip_prefix(b"PATH=")).unwrap_or_default();
    std::env::split_paths(OsStr::from_bytes(path)).map(|dir| c_string(dir.join(program))).collect()
}

/// Starts from the core that the scheduler has just found idlest, which also spares a migration.
/// On an idle machine that can be the same one each time, so one run in three starts from the next.
fn bind_to_cores(count: u64) -> rustix::io::Result<()> {
    let allowed = sched_getaffinity(None)?;
    let moves_on = (clock_gettime(ClockId::Monotonic).tv_nsec / 1000) % 3 == 0;
    let first = sched_getcpu() + usize::from(moves_on);
    let in_turn = (first..CpuSet::MAX_CPU).chain(0..first).filter(|&core| allowed.is_set(core));
    let mut chosen = CpuSet::new();
    in_turn.zip(0..count).for_each(|(core, _)| chosen.set(core));
    sched_setaffinity(None, &chosen)
}

impl Program {
    pub fn new(process: &Invocation, rlimits: Vec<Rlimit>, token: [u64; 2]) -> Result<Self> {
        let name =
            process.args.first().ok_or_else(|| Error::input("there is no command to run"))?;
        Ok(Self {
            name: name.clone(),
            candidates: candidates(name, &process.env)?,
            args: process.args.iter().map(c_string).collect::<Result<_>>()?,
            env: process.env.iter().map(c_string).collect::<Result<_>>()?,
            rlimits,
            token,
            credentials: None,
        })
    }

    /// Sets each `NAME=VALUE`, in place of the plan's.
    pub fn with_variables(self, variables: &[String]) -> Result<Self> {
        let is_replaced = |old: &CString| {
            let name = variable_name(OsStr::from_bytes(old.as_bytes()));
            variables.iter().any(|new| variable_name(new.as_ref()) == name)
        };
        let kept = self.env.into_strings().into_iter().filter(|old| !is_replaced(old)).map(Ok);
        Ok(Self { env: kept.chain(variables.iter().map(c_string)).collect::<Result<_>>()?, ..self })
    }

    /// Fails now if executing it would, in the words that container engines look for.
    pub fn found(self) -> Result<Self> {
        let check = |path: &CString| match FileType::from_raw_mode(stat(path)?.st_mode) {
            FileType::RegularFile => accessat(CWD, path, Access::EXEC_OK, AtFlags::EACCESS)
                .or_else(|errno| match errno {
                    // A filter around the runtime may not know the call.
                    Errno::NOSYS | Errno::PERM => Ok(()),
                    errno => Err(errno),
                }),
            _ => Err(Errno::ACCESS),
        };
        let results: Vec<_> = self.candidates.iter().map(check).collect();
        let problem = match results[..] {
            _ if results.contains(&Ok(())) => return Ok(self),
            [Err(errno)] if self.name.as_bytes().contains(&b'/') => describe(&errno.into()),
            _ => "executable file not found in $PATH: no such file or directory".to_owned(),
        };
        Err(Error::setup(format!("exec: \"{}\": {problem}", self.name.display())))
    }

    fn set_limits(&self) -> rustix::io::Result<()> {
        self.rlimits.iter().try_for_each(|&Rlimit { resource, soft, hard }| {
            setrlimit(
                resource.kernel_name(),
                process::Rlimit { current: Some(soft), maximum: Some(hard) },
            )
        })
    }

    /// Searches as a shell does: a file that cannot be executed counts only if none can.
    pub fn execute(&self) -> io::Error {
        let mut most_telling = io::Error::from_raw_os_error(libc::ENOENT);
        for path in &self.candidates {
            let error = execute(path, &self.args, &self.env, self.token);
            match error.raw_os_error() {
                Some(libc::ENOENT | libc::ENOTDIR) => {}
                Some(libc::EACCES) => most_telling = error,
                _ => return error,
            }
        }
        most_telling
    }
}

impl Command {
    pub fn new(
        rlimits: Vec<Rlimit>,
        cores: Option<u64>,
        filter: seccomp::Program,
        extras: &Extras,
    ) -> Self {
        let plain_filter = filter.to_bytes();
        Self {
            rlimits,
            token: extras.token,
            cores,
            notifying_filter: seccomp::with_listener(filter, extras).to_bytes(),
            plain_filter,
            is_traced: !extras.traced.is_empty(),
            waits_killably: extras.notifies_renames || extras.openat2 == seccomp::Openat2::Emulated,
            ruleset: None,
            real_user: None,
            capabilities: None,
            is_labelled: false,
        }
    }

    /// What its filter would answer with no listener.
    pub fn filter(&self) -> seccomp::Program {
        seccomp::Program::from_bytes(&self.plain_filter)
    }

    /// For a reaper that has the command's `uid` only as its effective one.
    pub fn with_real_user(self, uid: u32) -> Self {
        Self { real_user: Some(process::Uid::from_raw(uid)), ..self }
    }

    /// For a reaper that is root over a range of ids.
    pub fn changing_user(self, capabilities: Capabilities) -> Self {
        Self { capabilities: Some(capabilities), ..self }
    }

    pub(crate) fn changes_user(&self) -> bool {
        self.capabilities.is_some()
    }

    pub fn labelled_as(self, attributes: &Attributes) -> Self {
        Self { is_labelled: attributes.is_labelled(), ..self }
    }

    pub fn restricted_by(self, rules: Ruleset) -> Self {
        Self { ruleset: Some(rules), ..self }
    }

    /// The descriptor that must stay open until the command has started, if any.
    pub fn ruleset(&self) -> Option<BorrowedFd<'_>> {
        self.ruleset.as_ref().map(AsFd::as_fd)
    }

    pub fn program(&self, invocation: &Invocation) -> Result<Program> {
        let credentials = self.capabilities.map(|it| Credentials::new(invocation, it));
        Ok(Program { credentials, ..Program::new(invocation, self.rlimits.clone(), self.token)? })
    }

    /// For a parent of many commands, which would otherwise each get cores of their own.
    pub(crate) fn bind_us_to_cores(&mut self) -> Result<()> {
        self.cores.take().map_or(Ok(()), bind_to_cores).step("bind the sandbox to its cores")
    }

    /// Starts the command in a process group of its own, in the foreground of a terminal on stdin.
    ///
    /// Until it executes, the child shares our memory and descriptors. So it can hand back the
    /// listener or a failure without a system call, which its filter might refuse.
    pub fn spawn(&self, program: &Program, has_terminal: bool) -> Result<Spawned> {
        let mut listener = None;
        let mut failure = None;
        let pid = sys::process::vfork(0, &mut || {
            failure = Some(match self.confine(program, has_terminal, &mut listener) {
                Ok(()) => Failure::Execute(program.execute()),
                Err(failure) => failure,
            });
            sys::process::exit_with_token(1, self.token)
        })
        .step("start the command's process")
        .map_err(|error| error.with_remedy(NO_ROOM))?;
        match failure {
            None => Ok(Spawned::Running { pid, listener }),
            Some(Failure::Step(step, cause)) => Err(cause).step(step),
            Some(Failure::Execute(cause)) => Ok(Spawned::NotExecuted {
                errno: cause.raw_os_error().unwrap_or(libc::ENOEXEC),
                program_exists: program
                    .candidates
                    .iter()
                    .any(|path| Path::new(OsStr::from_bytes(path.as_bytes())).exists()),
            }),
        }
    }

    /// As [`Self::spawn`], for a [`super::builtin`]. A step that fails is told of on its stderr.
    pub fn spawn_builtin(
        &self,
        program: &Program,
        has_terminal: bool,
        main: impl FnOnce() -> i32,
    ) -> Result<Spawned> {
        // It executes nothing, so it would keep the caller's label.
        if self.is_labelled {
            return Err(Error::setup(
                "agentbox cannot read or write files under the sandbox's AppArmor profile or SELinux label",
            )
            .with_remedy("run a command there, such as cat or tar"));
        }
        let forked = sys::process::fork_into(0, None).step("start the command's process")?;
        if let Forked::Parent(child) = forked {
            let pid = child.pid;
            child.detach();
            return Ok(Spawned::Running { pid, listener: None });
        }
        let mut filter = self.filter();
        filter.allow_traced();
        let confined = self.restrict(program, has_terminal).and_then(|()| {
            // A change of ids resets it to what a sysctl says.
            process::set_dumpable_behavior(process::DumpableBehavior::NotDumpable)
                .map_err(failed("hide the command's memory"))?;
            sys::process::close_all_from(3, &[]).map_err(failed("close descriptors"))?;
            SigSet::empty().set_as_mask().map_err(failed("unblock signals"))?;
            sys::seccomp::load_filter(&filter.to_bytes())
                .map_err(failed("load the system call filter"))
        });
        let status = match confined {
            Ok(()) => main(),
            Err(failure) => {
                if let Failure::Step(step, cause) = failure {
                    eprintln!("cannot {step}: {}", describe(&cause));
                }
                FAILURE_STATUS.into()
            }
        };
        sys::process::exit_with_token(status, self.token)
    }

    /// The steps before the filter.
    fn restrict(&self, program: &Program, has_terminal: bool) -> Result<(), Failure> {
        if let Some(uid) = self.real_user {
            rustix::thread::set_thread_res_uid(uid, uid, uid).map_err(failed("set the user id"))?;
        }
        if let Some(credentials) = &program.credentials {
            credentials.assume(has_terminal).map_err(failed("take the command's ids"))?;
            // A change of ids resets it to what a sysctl says, and this is still the reaper's memory.
            process::set_dumpable_behavior(process::DumpableBehavior::NotDumpable)
                .map_err(failed("hide the reaper's memory"))?;
        }
        // A command can kill its call's reaper, which keeps its time limit, so it must die with that.
        process::set_parent_process_death_signal(Some(process::Signal::KILL))
            .map_err(failed("arm the parent-death signal"))?;
        process::setpgid(None, None).map_err(failed("start a process group"))?;
        if has_terminal {
            // SIGTTOU is still blocked, as this call needs.
            rustix::termios::tcsetpgrp(rustix::stdio::stdin(), process::getpid())
                .map_err(failed("take the terminal"))?;
        }
        if let Some(count) = self.cores {
            bind_to_cores(count).map_err(failed("bind the command to its cores"))?;
        }
        if let Some(ruleset) = self.ruleset.as_ref().filter(|_| !omits("landlock")) {
            let terminal = has_terminal.then(rustix::stdio::stdin);
            ruleset.enforce(terminal).map_err(failed("apply Landlock"))?;
        }
        program.set_limits().map_err(failed("set a resource limit"))
    }

    fn confine(
        &self,
        program: &Program,
        has_terminal: bool,
        listener: &mut Option<OwnedFd>,
    ) -> Result<(), Failure> {
        self.restrict(program, has_terminal)?;
        if self.is_traced {
            sys::trace::trace_me().map_err(failed("trace the command, as --explain must"))?;
        }
        SigSet::empty().set_as_mask().map_err(failed("unblock signals"))?;
        if omits("seccomp") {
            return Ok(());
        }
        if sys::kernel::is_gvisor() {
            return sys::seccomp::load_filter(&self.plain_filter)
                .map_err(failed("load the system call filter"));
        }
        match sys::seccomp::load_filter_with_listener(&self.notifying_filter, self.waits_killably) {
            // Under `--ulimit nofile`, there may be no room for its descriptor either.
            Err(error) if matches!(error.raw_os_error(), Some(libc::EBUSY | libc::EMFILE)) => {
                sys::seccomp::load_filter(&self.plain_filter)
            }
            loaded => loaded.map(|fd| *listener = fd),
        }
        .map_err(failed("load the system call filter"))
    }
}
