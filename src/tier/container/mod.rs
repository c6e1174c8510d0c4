//! The container tier: namespaces, a private root, cgroups, Landlock and seccomp on the host's kernel.

mod prefork;
mod support;

use std::{os::fd::BorrowedFd, time::Instant};

use agentbox_core::{
    confine::{
        command::Command,
        entry::Keyring,
        identity::{self, HostUser},
        landlock::Abi,
        namespaces,
        procfs::Procfs,
        users,
    },
    error::{Error, Result, Step},
    init::{Init, Stdio, container::Container, protocol::ToInit, tracer::Tracer},
    plan::{Ids, Plan},
    report::Enforced,
    seccomp::{self, Extras, Program},
    sys::{process::Forked, security::token},
};
use agentbox_host::cgroup;
use agentbox_policy::root::Users;

pub(crate) use self::prefork::Prefork;
use super::native::{
    Running,
    limits::Limiter,
    start::{self, Prepared, Side},
};

pub(super) fn launch(plan: &Plan, stdio: Stdio, expiry: Instant) -> Result<Running<'_>> {
    launch_with(Prefork::default(), plan, stdio, expiry)
}

pub(super) fn launch_with(
    Prefork(waiting): Prefork,
    plan: &Plan,
    stdio: Stdio,
    expiry: Instant,
) -> Result<Running<'_>> {
    support::check(plan)?;
    let mut warnings = Vec::new();
    let procfs = Procfs::open()?;
    let waiting = waiting.transpose()?;
    let landlock = waiting.as_ref().map_or_else(Abi::best, |waiting| waiting.landlock());
    check_landlock(landlock, plan, &mut warnings)?;
    let user = identity::choose(plan, &procfs, &mut warnings)?;
    let (cgroups, waiting) = match waiting {
        Some(waiting) => waiting.fit(plan, &user, &procfs, &mut warnings)?,
        None => (Limiter::create_cgroups(plan, &procfs, &mut warnings)?, None),
    };
    // After an error, `init` is dropped first, since its cgroup cannot be removed while it lives.
    let (limiter, waiting) = (Limiter::with(cgroups, plan), waiting);
    limiter.check(plan, &user, &mut warnings)?;
    let tracer = start::tracer(plan);
    let (filter, extras) = filter(plan, &limiter, tracer.as_ref())?;
    let enforced = enforced(plan, &limiter, landlock, user.role);
    let other_user = (user.role != identity::Role::Caller).then_some(user.ids);
    let prepared = Prepared { plan, limiter, other_user, enforced, warnings };

    let mut running = match waiting {
        Some((waiting, remainder)) => {
            let mounts = (remainder, &user.opened.mounts[..]);
            let running = waiting.launch(prepared, mounts, (filter, extras), stdio, expiry)?;
            cgroup::sweep();
            running
        }
        None => {
            let command = command(plan, &prepared.limiter, filter, &extras);
            let (invocation, keyring) = (plan.invocation(), Keyring::under(&plan.seccomp));
            let init = Init { invocation, command, tracer, keyring, stdio, expiry };
            let most_processes = prepared.limiter.most_processes();
            let fork = |cgroup: Option<BorrowedFd>| fork(plan, most_processes, cgroup, &procfs);
            match prepared.start(init, fork)? {
                Side::Sandbox(child) => child.run(|init, cgroups, channel| {
                    let join = || cgroups.join();
                    init.run(Container::new(plan, procfs, user, landlock, &join)?, channel)
                }),
                Side::Supervisor(running) => map_user(running, &user, plan.process.user, &procfs)?,
            }
        }
    };
    // With Landlock, `init` sends its rules first.
    if plan.writes_to_host() && landlock.0 == 0 {
        running.open_under(None);
    }
    Ok(running)
}

/// Forks `init` into the plan's namespaces, which lie inside its range of ids if it has one.
pub(super) fn fork(
    plan: &Plan,
    most_processes: Option<u64>,
    cgroup: Option<BorrowedFd>,
    procfs: &Procfs,
) -> Result<Forked> {
    match &plan.root_layers.users {
        Some(range) => users::fork(range, most_processes, &plan.namespaces, cgroup, procfs),
        None => namespaces::fork(&plan.namespaces, cgroup, procfs),
    }
}

/// Writes the id maps that `init` cannot write itself.
pub(super) fn map_user<'a>(
    running: Running<'a>,
    user: &HostUser,
    inside: Ids,
    procfs: &Procfs,
) -> Result<Running<'a>> {
    if user.is_mapped_by_parent() {
        // A range has been mapped as `init` was forked.
        if !user.has_range {
            user.map(inside, Some(running.pid()), procfs).step("map the sandbox's user")?;
        }
        running.tell(None, &ToInit::Mapped, &[])?;
    }
    // `init` is busy for a while now, so this costs the run nothing.
    cgroup::sweep();
    Ok(running)
}

fn check_landlock(abi: Abi, plan: &Plan, warnings: &mut Vec<String>) -> Result<()> {
    const MISSING: &str = "the kernel has no usable Landlock";
    if abi.0 == 0 {
        if plan.strict {
            return Err(Error::setup(format!("--strict: {MISSING}")).with_remedy(
                "use Linux 5.19 or later with `landlock` in its lsm= list, or drop --strict",
            ));
        }
        warnings.push(format!("{MISSING}, so mounts alone confine files"));
    }
    Ok(())
}

fn filter(plan: &Plan, limiter: &Limiter, tracer: Option<&Tracer>) -> Result<(Program, Extras)> {
    let token = token().step("get random bytes")?;
    let extras = Extras {
        fixed_affinity: limiter.cores().is_some(),
        traced: tracer.map(Tracer::calls).unwrap_or_default(),
        ..Extras::supervised(plan, token)
    };
    Ok((seccomp::for_command(&plan.seccomp, &extras)?, extras))
}

fn command(plan: &Plan, limiter: &Limiter, filter: Program, extras: &Extras) -> Command {
    let command = Command::new(limiter.rlimits(plan), limiter.cores(), filter, extras)
        .labelled_as(&plan.process.attributes);
    let has_range = plan.root_layers.users.is_some();
    if has_range { command.changing_user(plan.process.capabilities) } else { command }
}

pub(super) fn enforced(
    plan: &Plan,
    limiter: &Limiter,
    landlock: Abi,
    role: identity::Role,
) -> Enforced {
    let mut enforced = Enforced::default();
    [enforced.memory, enforced.cpu, enforced.pids] =
        cgroup::Controller::ALL.map(|controller| limiter.mechanism(controller).to_owned());
    enforced.seccomp = plan.seccomp.name().into();
    enforced.landlock_abi = landlock.0;
    enforced.network = plan.network.level.to_string();
    enforced.user = role.name().into();
    enforced.users = Users::of(plan).map(|users| users.to_string());
    enforced.host_sockets =
        if landlock.guards_socket_paths() { "landlock" } else { "mounts" }.into();
    enforced
}
