//! The legacy hierarchies, one for each controller, through cgroups-rs.

use std::{
    fs::{self, File},
    io,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
    path::{Path, PathBuf},
};

use agentbox_core::{
    error::{Result, Step},
    plan::{Cpus, Limits},
    sys::fs::{field, open_beneath, read_from_start, write_beneath},
};
use cgroups_rs::fs::{
    MaxValue, cpu::CpuController, hierarchies, memory::MemController, pid::PidController,
};
use rustix::{
    event::{EventfdFlags, eventfd},
    fs::OFlags,
};

use super::{Controller, Counters, MOUNT_POINT, OutOfMemory, warn_of_unlimited_swap};
use crate::{dirs::is_writable, paths};

/// The caller's own cgroup, if it may create one there. Nested limits then still hold.
pub(super) fn parent(controller: Controller, own: &Path) -> Option<PathBuf> {
    let usual = Path::new(MOUNT_POINT).join(controller.name()).join(own.strip_prefix("/").ok()?);
    let dir = paths::real(&usual).ok().or_else(|| {
        // A container mounts only its own part of the hierarchy.
        hierarchies::mountinfo_self().into_iter().find_map(|mount| {
            let holds = mount.super_opts.iter().any(|option| option == controller.name());
            Some(
                mount.mount_point.join(own.strip_prefix(&mount.mount_root).ok().filter(|_| holds)?),
            )
        })
    })?;
    (is_writable(&dir) && dir.join("tasks").exists()).then_some(dir)
}

#[derive(Default)]
pub(super) struct Groups {
    dirs: Vec<(Controller, PathBuf)>,
    /// Opened by the caller, whose credentials the kernel checks.
    pub task_files: Vec<File>,
    oom: Option<OomWatch>,
}

struct OomWatch {
    control: File,
    event: OwnedFd,
}

impl Groups {
    pub(super) fn create(
        dirs: &[(Controller, PathBuf)],
        limits: &Limits,
        warnings: &mut Vec<String>,
    ) -> Result<Self> {
        let mut groups = Self { dirs: dirs.to_vec(), ..Self::default() };
        for (controller, dir) in dirs {
            groups.add(*controller, dir, limits, warnings).step(format_args!(
                "set the {} limit in {}",
                controller.name(),
                dir.display()
            ))?;
        }
        Ok(groups)
    }

    fn add(
        &mut self,
        controller: Controller,
        dir: &Path,
        limits: &Limits,
        warnings: &mut Vec<String>,
    ) -> io::Result<()> {
        // Controllers that are mounted together share the directory.
        fs::create_dir_all(dir)?;
        let handle = File::open(dir)?;
        self.task_files.push(open_beneath(&handle, "tasks", OFlags::WRONLY)?);
        match controller {
            Controller::Cpu => limit_cpu(dir, limits.cpus),
            Controller::Pids => {
                let pids = PidController::new(dir.into(), dir.into(), false);
                pids.set_pid_max(MaxValue::Value(limits.pids.into())).map_err(io::Error::other)?;
                expect(dir, "pids.max", limits.pids.into())
            }
            Controller::Memory => {
                limit_memory(dir, limits.memory.bytes(), warnings)?;
                self.oom = Some(OomWatch::register(&handle)?);
                Ok(())
            }
        }
    }

    pub(super) fn dir(&self, wanted: Controller) -> Option<&Path> {
        self.dirs.iter().find(|(controller, _)| *controller == wanted).map(|(_, dir)| dir.as_path())
    }

    pub(super) fn has(&self, controller: Controller) -> bool {
        self.dir(controller).is_some()
    }

    pub(super) fn oom_event(&self) -> Option<BorrowedFd<'_>> {
        self.oom.as_ref().map(|oom| oom.event.as_fd())
    }

    pub(super) fn out_of_memory(&self) -> io::Result<OutOfMemory> {
        let Some((oom, dir)) = self.oom.as_ref().zip(self.dir(Controller::Memory)) else {
            return Ok(OutOfMemory::default());
        };
        let signalled = rustix::io::read(&oom.event, &mut [0; 8]).is_ok();
        // The event comes before the kill, and also when an ancestor is the one that is full.
        let hit_own_limit = || {
            ["memory.failcnt", "memory.memsw.failcnt"]
                .iter()
                .any(|file| read(dir, file).is_ok_and(|count| count > 0))
        };
        let kills = field(&read_from_start(&oom.control)?, "oom_kill").unwrap_or(0);
        Ok(OutOfMemory { has_begun: signalled && hit_own_limit(), kills })
    }

    pub(super) fn count(&self, counters: &mut Counters) -> io::Result<()> {
        if let Some(dir) = self.dir(Controller::Memory) {
            counters.peak_memory = Some(read(dir, "memory.max_usage_in_bytes")?);
        }
        if let Some(dir) = self.dir(Controller::Pids) {
            let pids = PidController::new(dir.into(), dir.into(), false);
            counters.refused_forks = pids.get_pid_events().map_err(io::Error::other)?;
        }
        Ok(())
    }
}

impl OomWatch {
    fn register(dir: &File) -> io::Result<Self> {
        // A parent may have switched the killer off, which would leave the sandbox hanging.
        write_beneath(dir, "memory.oom_control", "0")?;
        let control = open_beneath(dir, "memory.oom_control", OFlags::RDONLY)?;
        let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        write_beneath(
            dir,
            "cgroup.event_control",
            &format!("{} {}", event.as_raw_fd(), control.as_raw_fd()),
        )?;
        Ok(Self { control, event })
    }
}

fn limit_memory(dir: &Path, bytes: u64, warnings: &mut Vec<String>) -> io::Result<()> {
    const WITH_SWAP: &str = "memory.memsw.limit_in_bytes";
    let bytes = bytes - bytes % rustix::param::page_size() as u64;
    let memory = MemController::new(dir.into(), dir.into(), false);
    memory.set_limit(bytes.cast_signed()).map_err(io::Error::other)?;
    expect(dir, "memory.limit_in_bytes", bytes)?;
    if !dir.join(WITH_SWAP).exists() {
        warn_of_unlimited_swap(warnings);
        return Ok(());
    }
    memory.set_memswap_limit(bytes.cast_signed()).map_err(io::Error::other)?;
    expect(dir, WITH_SWAP, bytes)
}

fn limit_cpu(dir: &Path, cpus: Cpus) -> io::Result<()> {
    // A new cgroup has the period that we want, whatever its parent's is.
    expect(dir, "cpu.cfs_period_us", Cpus::PERIOD)?;
    let cpu = CpuController::new(dir.into(), dir.into(), false);
    let Err(error) = cpu.set_cfs_quota(cpus.quota().cast_signed()) else {
        return expect(dir, "cpu.cfs_quota_us", cpus.quota());
    };
    // The kernel refuses a share above an ancestor's, and then that one is the tighter limit.
    let is_tighter = |ancestor: &Path| match (
        read(ancestor, "cpu.cfs_quota_us"),
        read(ancestor, "cpu.cfs_period_us"),
    ) {
        (Ok(quota), Ok(period)) => quota.saturating_mul(Cpus::PERIOD) <= cpus.quota() * period,
        _ => false,
    };
    if dir.ancestors().any(is_tighter) { Ok(()) } else { Err(io::Error::other(error)) }
}

fn read(dir: &Path, file: &str) -> io::Result<u64> {
    fs::read_to_string(dir.join(file))?.trim().parse().map_err(io::Error::other)
}

/// Reads a limit back, with our own code: the crate's getters turn a failure into zero.
fn expect(dir: &Path, file: &str, written: u64) -> io::Result<()> {
    match read(dir, file)? {
        found if found == written => Ok(()),
        found => Err(io::Error::other(format!("{file} reads {found}, not {written}"))),
    }
}
