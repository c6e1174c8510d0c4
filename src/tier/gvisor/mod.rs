//! The gvisor tier: the command runs on gVisor's kernel, and runsc in a sandbox of the host's.
//!
//! ```text
//! supervisor -> init -> runsc | agent -> init -> command
//!               `jail`        | `guest`
//! ```

mod bundle;
pub(super) mod guest;
mod jail;
mod runsc;
mod stage;

use std::time::Instant;

use rustix::{
    io::ioctl_fionbio,
    pipe::{PipeFlags, pipe_with},
    thread::CapabilitySet,
};

use self::{bundle::Bundle, runsc::Runsc};
use super::{
    Stdio,
    remote::{self, Boundary, Line, Machine, protocol::Blueprint},
};
use crate::{
    error::{Error, Result, Step},
    host::{Host, own_program},
    net::Door,
    plan::{Capabilities, Plan, filter::Verdict},
    report::Enforced,
};

/// On gVisor, the first two lift the limit on processes, and the others reach the reaper.
const REFUSED_CAPABILITIES: CapabilitySet = CapabilitySet::SYS_ADMIN
    .union(CapabilitySet::SYS_RESOURCE)
    .union(CapabilitySet::SYS_PTRACE)
    .union(CapabilitySet::KILL);

pub(super) fn launch(plan: &Plan, stdio: Stdio, expiry: Instant) -> Result<remote::Running<'_>> {
    let warnings = check(plan)?;
    let runsc = Runsc::find(&Host::observe())?;
    let program = own_program::files()?;
    let bundle = Bundle::new(plan, &runsc, &program)?;
    let has_own_stack = !bundle.reach.network;
    let needs_variables = has_own_stack && plan.network.is_on();
    if needs_variables && plan.strict {
        return Err(Error::setup(
            "--strict: this runsc reaches the gateway only by proxy variables",
        )
        .with_remedy("install a newer runsc, or drop --strict"));
    }
    let mut blueprint = Blueprint::of(plan);
    blueprint.mounts = bundle.scratch.clone();
    if has_own_stack {
        blueprint.lured_ports = remote::lures::ports_of(&plan.network);
    } else {
        blueprint.leave_doors_to_the_host();
    }
    let gvisor = Gvisor {
        gateway: Door::Proxy.mechanism().filter(|_| needs_variables),
        runtime: runsc.describe(bundle.reach),
        seccomp: plan.seccomp.name(),
        host_sockets: if bundle.reach.sockets { "mounts" } else { "gvisor" },
    };

    let pipe = || pipe_with(PipeFlags::CLOEXEC).step("create the pipes to runsc");
    let ((input, to_guest), (from_guest, output), (log, errors)) = (pipe()?, pipe()?, pipe()?);
    ioctl_fionbio(&log, true).step("create the pipes to runsc")?;
    let runtime = jail::launch(plan, &runsc, &program, &bundle, [input, output, errors], expiry)?;
    let (machine, line) = (Machine::new(runtime, gvisor, log), Line::Open([from_guest, to_guest]));
    let running =
        remote::Running::new(machine, line, blueprint, stdio, expiry)?.warning_of(warnings);
    if has_own_stack { running.carrying_connections(plan) } else { Ok(running) }
}

/// Refuses what gVisor cannot hold, and warns of what it does otherwise.
fn check(plan: &Plan) -> Result<Vec<String>> {
    let refused = plan.process.capabilities.bounding & REFUSED_CAPABILITIES.bits();
    if refused != 0 {
        let names = Capabilities::uniform(refused).names().join(", ");
        return Err(Error::setup(format!(
            "the gvisor tier cannot hold a command that has {names}"
        ))
        .with_remedy("leave that out of --cap-add, or use another tier"));
    }
    let mut warnings = Vec::new();
    if plan.explain {
        warnings.push("--explain observes nothing on the gvisor tier".to_owned());
    }
    let kills_process = plan.seccomp.profile.iter().any(|profile| {
        let mut verdicts = profile.rules.iter().map(|rule| rule.verdict).chain([profile.default]);
        verdicts.any(|verdict| verdict == Verdict::KillProcess)
    });
    if kills_process {
        const WEAKER: &str =
            "gVisor kills only the thread where the profile says to kill the process";
        if plan.strict {
            return Err(Error::setup(format!("--strict: {WEAKER}"))
                .with_remedy("use SCMP_ACT_ERRNO or SCMP_ACT_KILL_THREAD, or drop --strict"));
        }
        warnings.push(WEAKER.to_owned());
    }
    Ok(warnings)
}

struct Gvisor {
    runtime: String,
    gateway: Option<&'static str>,
    seccomp: &'static str,
    host_sockets: &'static str,
}

impl Boundary for Gvisor {
    fn name(&self) -> &'static str {
        "runsc"
    }

    fn diagnose(&self, _log: &str) -> Option<Error> {
        None
    }

    fn is_measured_from_outside(&self) -> bool {
        true
    }

    fn enforced(&self, outer: Enforced, _inner: Option<&Enforced>) -> Enforced {
        Enforced {
            pids: "rlimit".to_owned(),
            seccomp: self.seccomp.to_owned(),
            host_sockets: self.host_sockets.to_owned(),
            runtime: Some(self.runtime.clone()),
            gateway: self.gateway.map(str::to_owned).or(outer.gateway),
            ..outer
        }
    }
}
