//! Mounts a sandbox's `/proc`, without the parts that reach the kernel or tell of the host.

use std::{
    os::fd::{AsFd, OwnedFd},
    path::Path,
};

use rustix::{
    fs::{self, Mode},
    io::Errno,
    mount::mount_bind,
    process::fchdir,
};

use super::Builder;
use crate::{
    confine::{
        landlock::Grant,
        mount::{self, NO_EXEC, NOSUID_NODEV, READ_ONLY},
    },
    error::{Result, Step},
    sabotage::omits,
    sys::{
        self,
        fs::{Depth, restrict_mount},
    },
};

/// Parts of `/proc` that act on the whole kernel.
const PROC_READ_ONLY: [&str; 5] = ["bus", "fs", "irq", "sys", "sysrq-trigger"];

/// Parts of `/proc` that tell of the host, each with the directory or file that covers it.
const PROC_MASKED: [(&str, &str); 10] = [
    ("acpi", "void"),
    ("asound", "void"),
    ("interrupts", "empty"),
    ("kcore", "empty"),
    ("keys", "empty"),
    ("latency_stats", "empty"),
    ("sched_debug", "empty"),
    ("scsi", "void"),
    ("timer_list", "empty"),
    ("timer_stats", "empty"),
];

impl Builder<'_> {
    pub(super) fn proc(&mut self, target: &Path) -> Result<()> {
        let proc = mount::create("proc", &[], NOSUID_NODEV | NO_EXEC).step("mount a private /proc").map_err(|error| {
            error.with_remedy("the kernel refuses where parts of the caller's /proc are masked, as they are in Docker; start the container with --security-opt systempaths=unconfined, or use --tier process")
        })?;
        self.attach(&proc, target)?;
        // The filter refuses nested namespaces already. This holds should it ever miss a way.
        if !omits("namespace-cap") {
            sys::fs::write_beneath(&proc, "sys/user/max_user_namespaces", "0")
                .step("forbid nested user namespaces")?;
        }
        if !omits("proc-masks") {
            self.protect_proc(&proc, target)?;
        }
        self.rules.allow(proc.as_fd(), Grant::Device)?;
        self.built.proc = Some(proc);
        Ok(())
    }

    /// By name, which takes one call for each where descriptors take seven. That is safe here
    /// alone: the procfs is new, and nobody else has been in this root.
    fn protect_proc(&self, proc: &OwnedFd, target: &Path) -> Result<()> {
        fs::mkdirat(&self.built.backstage, "void", Mode::from(0o555))
            .and_then(|()| fchdir(&self.built.backstage))
            .step("prepare the masks of /proc")?;
        let sealed = PROC_READ_ONLY.map(|name| (name, None));
        let masked = PROC_MASKED.map(|(name, cover)| (name, Some(cover)));
        for (name, cover) in sealed.into_iter().chain(masked) {
            let place = format!("..{}/{name}", target.display());
            match mount_bind(cover.unwrap_or(&place), &place) {
                Err(Errno::NOENT) => {}
                other => other.step(format_args!("protect /proc/{name}"))?,
            }
        }
        restrict_mount(proc.as_fd(), READ_ONLY | NO_EXEC, Depth::Recursive, None)
            .and_then(|()| sys::fs::unseal_mount(proc.as_fd()))
            .step("make parts of /proc read-only")
    }
}
