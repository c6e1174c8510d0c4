//! Chooses what holds each limit: a cgroup, or where none is writable a named weaker mechanism.

use std::time::Duration;

use agentbox_core::{
    confine::{identity::HostUser, procfs::Procfs},
    error::{Error, Result},
    init::End,
    plan::{Limits, Plan, Resource, Rlimit},
    report::{Denial, DenialKind},
};
use agentbox_host::cgroup::{Cgroups, Controller};
use rustix::process::getrlimit;

pub(crate) struct Limiter {
    pub cgroups: Cgroups,
    limits: Limits,
    /// Whether the sandbox around a runtime holds memory and CPU.
    is_enclosed: bool,
}

impl Limiter {
    pub(crate) fn new(
        plan: &Plan,
        user: &HostUser,
        procfs: &Procfs,
        warnings: &mut Vec<String>,
    ) -> Result<Self> {
        let limiter = Self::with(Self::create_cgroups(plan, procfs, warnings)?, plan);
        limiter.check(plan, user, warnings).map(|()| limiter)
    }

    pub(crate) fn create_cgroups(
        plan: &Plan,
        procfs: &Procfs,
        warnings: &mut Vec<String>,
    ) -> Result<Cgroups> {
        Cgroups::create(&limits_of(plan), plan.lifetime.is_some(), procfs, warnings)
    }

    /// `cgroups` have been created for the limits of `plan`.
    pub(crate) fn with(cgroups: Cgroups, plan: &Plan) -> Self {
        Self { cgroups, limits: limits_of(plan), is_enclosed: false }
    }

    /// Fails if a weaker mechanism will not do, and warns where one differs from the plan.
    pub(crate) fn check(
        &self,
        plan: &Plan,
        user: &HostUser,
        warnings: &mut Vec<String>,
    ) -> Result<()> {
        let weak: Vec<_> = Controller::ALL
            .into_iter()
            .filter(|&c| self.is_weak(c))
            .map(Controller::name)
            .collect();
        if plan.strict && !weak.is_empty() {
            return Err(Error::setup(format!("--strict: no writable cgroup can limit {}", weak.join(", ")))
                .with_remedy("call as root, or as a user to whom systemd delegates those controllers, or drop --strict"));
        }
        if user.is_real_root && self.is_weak(Controller::Pids) {
            return Err(Error::setup(
                "cannot limit processes: no cgroup is writable, and the command would run as root",
            )
            .with_remedy("call as an ordinary user, or from a workspace that one owns, or use --tier process"));
        }
        let cpus = plan.limits.cpus;
        if self.is_weak(Controller::Cpu) && !cpus.is_whole() {
            warnings.push(format!(
                "with no writable cgroup, --cpus {cpus} is rounded up to {}",
                cpus.whole_cores()
            ));
        }
        if self.is_weak(Controller::Cpu)
            && plan.seccomp.allow.iter().any(|call| call.name == "sched_setaffinity")
        {
            warnings.push(
                "sched_setaffinity stays refused, because affinity is what limits the CPU here"
                    .to_owned(),
            );
        }
        Ok(())
    }

    /// For a guest whose runtime is itself held to the other limits.
    pub(crate) fn of_tasks_alone(plan: &Plan) -> Self {
        Self { cgroups: Cgroups::default(), limits: plan.limits, is_enclosed: true }
    }

    pub(crate) fn pids(&self) -> u32 {
        self.limits.pids
    }

    pub(crate) fn is_weak(&self, controller: Controller) -> bool {
        self.cgroups.mechanism(controller).is_none()
            && (controller == Controller::Pids || !self.is_enclosed)
    }

    pub(crate) fn mechanism(&self, controller: Controller) -> &'static str {
        self.cgroups.mechanism(controller).unwrap_or(match controller {
            Controller::Memory => "watch",
            Controller::Cpu => "affinity",
            Controller::Pids => "rlimit",
        })
    }

    /// The number of cores to which the command is bound, if that is its CPU limit.
    pub(crate) fn cores(&self) -> Option<u64> {
        self.is_weak(Controller::Cpu).then(|| self.limits.cpus.whole_cores())
    }

    /// The cap on all the sandbox's users together, with its reaper, if no cgroup holds that.
    pub(crate) fn most_processes(&self) -> Option<u64> {
        let callers = getrlimit(Resource::Processes.kernel_name()).maximum.unwrap_or(u64::MAX);
        // Set-up takes three for a moment.
        let cap = (u64::from(self.limits.pids) + 1).max(3);
        self.is_weak(Controller::Pids).then(|| callers.min(cap))
    }

    /// The plan's resource limits, and `RLIMIT_NPROC` if that is the limit on processes.
    pub(crate) fn rlimits(&self, plan: &Plan) -> Vec<Rlimit> {
        let mut rlimits = plan.process.rlimits.clone();
        // Beside a cgroup it only guards the reserve for calls, and must not be reached first.
        let margin = u64::from(!self.is_weak(Controller::Pids));
        if self.is_weak(Controller::Pids) || plan.lifetime.is_some() {
            // The kernel counts for each user namespace, in which the reaper is one more.
            let callers = getrlimit(Resource::Processes.kernel_name()).maximum.unwrap_or(u64::MAX);
            let cap = callers.min(u64::from(self.limits.pids) + 1 + margin);
            match rlimits.iter_mut().find(|rlimit| rlimit.resource == Resource::Processes) {
                Some(rlimit) => {
                    (rlimit.soft, rlimit.hard) = (rlimit.soft.min(cap), rlimit.hard.min(cap))
                }
                None => {
                    rlimits.push(Rlimit { resource: Resource::Processes, soft: cap, hard: cap })
                }
            }
        }
        rlimits
    }
}

/// A call's reaper is one more process.
fn limits_of(plan: &Plan) -> Limits {
    Limits { pids: plan.limits.pids + u32::from(plan.lifetime.is_some()), ..plan.limits }
}

/// The limit on CPU time or file size whose signal ended the command, or a shell's last child.
///
/// At the hard limit on CPU time that signal is SIGKILL, which counts if as much has been used.
pub(super) fn rlimit_denial(plan: &Plan, end: End, cpu_time: Duration) -> Option<Denial> {
    let signal = match end {
        End::Signaled(signal) => signal,
        End::Exited(status) => status - 128,
        End::NotExecuted { .. } => return None,
    };
    let (resource, factor, margin) = match signal {
        libc::SIGXCPU | libc::SIGKILL => (Resource::Cpu, 2, 1),
        libc::SIGXFSZ => (Resource::FileSize, 10, 0),
        _ => return None,
    };
    let limit = plan.process.rlimits.iter().find(|limit| limit.resource == resource)?;
    // The kernel counts in ticks, which on a busy core differ from the time that it reports.
    let hard = Duration::from_secs(limit.hard);
    let slack = (hard / 10).max(Duration::from_millis(500));
    if signal == libc::SIGKILL && cpu_time < hard.saturating_sub(slack) {
        return None;
    }
    let more = limit.soft.max(1).saturating_mul(factor);
    let denial = Denial::new(DenialKind::Limit, resource.to_string(), "limits.ulimits");
    Some(denial.fixed_by("--ulimit", format!("{resource}={more}:{}", more.saturating_add(margin))))
}
