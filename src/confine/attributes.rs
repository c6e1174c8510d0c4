//! A process's scheduling, memory policy, personality and security label.

use std::io;

use rustix::thread::{CpuSet, sched_setaffinity};

use super::procfs::Procfs;
use crate::{
    error::{Result, Step},
    plan::setup::{Attributes, Scheduler},
    sys::attributes::{set_io_priority, set_memory_policy, set_personality, set_scheduler},
};

/// Some of these need capabilities that the process is about to lose.
pub(crate) fn apply(attributes: &Attributes, procfs: &Procfs) -> Result<()> {
    let Attributes {
        scheduler,
        io_priority,
        personality,
        memory_policy,
        apparmor_profile,
        selinux_label,
        ..
    } = attributes;
    bind_to(attributes.affinity[1].as_deref())?;
    scheduler.map_or(Ok(()), schedule).step("apply process.scheduler")?;
    io_priority.map_or(Ok(()), set_io_priority).step("apply process.ioPriority")?;
    personality.map_or(Ok(()), set_personality).step("apply linux.personality")?;
    if let Some((mode, nodes)) = memory_policy {
        set_memory_policy(*mode, nodes).step("apply linux.memoryPolicy")?;
    }
    if let Some(profile) = apparmor_profile {
        change_profile(profile, procfs)
            .map_err(|error| match error.kind() {
                // The kernel's own words would have an engine report a missing program.
                io::ErrorKind::NotFound => io::Error::other("it is not loaded"),
                _ => error,
            })
            .step(format_args!("apply the AppArmor profile {profile}"))?;
    }
    if let Some(label) = selinux_label {
        procfs
            .write("thread-self/attr/exec", label)
            .step(format_args!("apply the SELinux label {label}"))?;
    }
    Ok(())
}

/// `process` is a name in `/proc`, and must still be dumpable: its files are root's otherwise.
pub(crate) fn adjust_oom_score(
    attributes: &Attributes,
    process: &str,
    procfs: &Procfs,
) -> Result<()> {
    let Some(adjustment) = attributes.oom_score_adjustment else { return Ok(()) };
    procfs
        .write(&format!("{process}/oom_score_adj"), &adjustment.to_string())
        .step("apply process.oomScoreAdj")
}

pub(crate) fn bind_to(cores: Option<&[usize]>) -> Result<()> {
    let Some(cores) = cores else { return Ok(()) };
    let mut set = CpuSet::new();
    cores.iter().for_each(|&core| set.set(core));
    sched_setaffinity(None, &set).step("apply process.execCPUAffinity")
}

fn schedule(
    Scheduler { policy, flags, nice, priority, runtime, deadline, period }: Scheduler,
) -> io::Result<()> {
    set_scheduler(libc::sched_attr {
        size: 0,
        sched_policy: policy,
        sched_flags: flags,
        sched_nice: nice,
        sched_priority: priority,
        sched_runtime: runtime,
        sched_deadline: deadline,
        sched_period: period,
    })
}

/// It takes effect at the next `execve`.
fn change_profile(profile: &str, procfs: &Procfs) -> io::Result<()> {
    procfs.write("thread-self/attr/apparmor/exec", &format!("exec {profile}"))
}
