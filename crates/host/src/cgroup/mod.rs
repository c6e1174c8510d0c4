//! Limits by cgroup, on whichever hierarchy holds each controller.

mod record;
pub mod scope;
mod v1;
mod v2;

use std::{
    fs::File,
    io,
    os::fd::{BorrowedFd, OwnedFd},
    path::{Path, PathBuf},
    time::Duration,
};

use agentbox_core::{
    confine::procfs::Procfs,
    error::Result,
    init::prefork::join_cgroups,
    plan::Limits,
    sys::fs::{open_exact, read_beneath, write_beneath},
};
use rustix::event::PollFlags;

use self::record::Record;
pub use self::record::sweep;

pub const MOUNT_POINT: &str = "/sys/fs/cgroup";

/// Whether the host has only the v2 hierarchy, in which a process should be born in its cgroup.
/// Moving one there takes the kernel some milliseconds.
pub fn is_unified() -> bool {
    rustix::fs::statfs(MOUNT_POINT).is_ok_and(|fs| fs.f_type == libc::CGROUP2_SUPER_MAGIC)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Controller {
    Memory,
    Cpu,
    Pids,
}

impl Controller {
    pub const ALL: [Self; 3] = [Self::Memory, Self::Cpu, Self::Pids];

    pub fn name(self) -> &'static str {
        match self {
            Self::Memory => "memory",
            Self::Cpu => "cpu",
            Self::Pids => "pids",
        }
    }
}

/// What the cgroups counted over a run.
#[derive(Default)]
pub struct Counters {
    pub peak_memory: Option<u64>,
    pub cpu_time: Option<Duration>,
    pub refused_forks: u64,
}

#[derive(Default)]
pub struct OutOfMemory {
    /// Whether the kernel has set out to kill since this was last read.
    pub has_begun: bool,
    /// How many processes it has killed in all.
    pub kills: u64,
}

/// The cgroups of one sandbox. There are none where the caller can write none.
#[derive(Default)]
pub struct Cgroups {
    v1: v1::Groups,
    v2: Option<v2::Group>,
    /// Removes the directories when dropped, so it comes after what holds them open.
    record: Option<Record>,
}

/// Where the caller can create cgroups.
struct Parents {
    v1: Vec<(Controller, PathBuf)>,
    v2: Option<v2::Parent>,
}

impl Parents {
    fn find(procfs: &Procfs) -> Result<Self> {
        let membership = procfs.cgroups_of("self")?;
        let mut parents = Self { v1: Vec::new(), v2: None };
        let mut on_v2 = Controller::ALL.to_vec();
        let entries = membership.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
        for (names, path) in entries.clone() {
            for controller in Controller::ALL
                .into_iter()
                .filter(|c| names.split(',').any(|name| name == c.name()))
            {
                on_v2.retain(|&other| other != controller);
                parents
                    .v1
                    .extend(v1::parent(controller, Path::new(path)).map(|dir| (controller, dir)));
            }
        }
        if let Some((_, path)) =
            entries.clone().find(|(names, _)| names.is_empty() && !on_v2.is_empty())
        {
            parents.v2 = v2::Parent::find(Path::new(path), &on_v2);
        }
        Ok(parents)
    }

    fn is_empty(&self) -> bool {
        self.v1.is_empty() && self.v2.is_none()
    }
}

impl Cgroups {
    /// Creates the cgroups and sets their limits. Unless the sandbox `stays`, the kernel kills all of
    /// it when it runs out of memory.
    pub fn create(
        limits: &Limits,
        stays: bool,
        procfs: &Procfs,
        warnings: &mut Vec<String>,
    ) -> Result<Self> {
        let mut parents = Parents::find(procfs)?;
        if parents.is_empty() && scope::enter(procfs, warnings) {
            parents = Parents::find(procfs)?;
        }
        if parents.is_empty() {
            return Ok(Self::default());
        }
        let mut record = Record::create()?;
        let name = record.name().to_owned();
        let v1_dirs: Vec<_> = parents
            .v1
            .iter()
            .map(|(controller, parent)| (*controller, parent.join(&name)))
            .collect();
        let v2_dirs = parents.v2.iter().flat_map(|parent| parent.dirs(&name));
        record.intend(v1_dirs.iter().map(|(_, dir)| dir.clone()).chain(v2_dirs).collect())?;

        // The reaper is in the cgroup too.
        let limits = Limits { pids: limits.pids + 1, ..*limits };
        let v1 = v1::Groups::create(&v1_dirs, &limits, warnings)?;
        let v2 = parents
            .v2
            .map(|parent| v2::Group::create(&parent, &name, &limits, stays, warnings))
            .transpose()?;
        Ok(Self { v1, v2, record: Some(record) })
    }

    /// The name of the hierarchy that holds this controller's limit, if one does.
    pub fn mechanism(&self, controller: Controller) -> Option<&'static str> {
        if self.v2.as_ref().is_some_and(|group| group.has(controller)) {
            Some("cgroup-v2")
        } else {
            self.v1.has(controller).then_some("cgroup-v1")
        }
    }

    /// The v2 cgroup in which the first process is to be born.
    pub fn clone_target(&self) -> Option<BorrowedFd<'_>> {
        self.v2.as_ref().map(v2::Group::dir)
    }

    /// Moves the calling process, which has one thread, into the v1 cgroups.
    pub fn join(&self) -> Result<()> {
        join_cgroups(self.task_files())
    }

    /// The `tasks` file of each v1 cgroup.
    pub fn task_files(&self) -> &[File] {
        &self.v1.task_files
    }

    /// Becomes ready when [`Self::out_of_memory`] may have changed.
    pub fn memory_alarm(&self) -> Option<(BorrowedFd<'_>, PollFlags)> {
        let v2 = self.v2.as_ref().and_then(v2::Group::memory_events).map(|fd| (fd, PollFlags::PRI));
        v2.or_else(|| self.v1.oom_event().map(|fd| (fd, PollFlags::IN)))
    }

    pub fn out_of_memory(&self) -> io::Result<OutOfMemory> {
        match self.v2.as_ref().filter(|group| group.has(Controller::Memory)) {
            Some(group) => group.out_of_memory(),
            None => self.v1.out_of_memory(),
        }
    }

    /// Changes the limit on memory from `old` bytes. Returns `false` if more than that is in use.
    pub fn limit_memory(&self, bytes: u64, old: u64) -> io::Result<bool> {
        let Some(dir) = self.dir_of(Controller::Memory)? else { return Ok(true) };
        // The limit with swap can never be the lower of the two.
        let files = match self.v1.has(Controller::Memory) {
            false => &["memory.max"][..],
            true if bytes > old => &["memory.memsw.limit_in_bytes", "memory.limit_in_bytes"],
            true => &["memory.limit_in_bytes", "memory.memsw.limit_in_bytes"],
        };
        for file in files {
            match write_beneath(&dir, *file, &bytes.to_string()) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) if error.kind() == io::ErrorKind::ResourceBusy => return Ok(false),
                written => written?,
            }
        }
        Ok(true)
    }

    pub fn counters(&self) -> io::Result<Counters> {
        let mut counters = Counters::default();
        self.v1.count(&mut counters)?;
        self.v2.iter().try_for_each(|group| group.count(&mut counters))?;
        Ok(counters)
    }

    /// How many processes and threads there are, with the reaper. `None` if no cgroup counts them.
    pub fn tasks(&self) -> io::Result<Option<u32>> {
        let count =
            |dir| read_beneath(dir, "pids.current")?.trim().parse().map_err(io::Error::other);
        self.dir_of(Controller::Pids)?.map(count).transpose()
    }

    /// Changes the limit on processes, which does not count the reaper.
    pub fn limit_pids(&self, pids: u32) -> io::Result<()> {
        self.dir_of(Controller::Pids)?
            .map_or(Ok(()), |dir| write_beneath(dir, "pids.max", &(pids + 1).to_string()))
    }

    fn dir_of(&self, controller: Controller) -> io::Result<Option<OwnedFd>> {
        match self.v2.as_ref().filter(|group| group.has(controller)) {
            Some(group) => group.dir().try_clone_to_owned().map(Some),
            None => Ok(self.v1.dir(controller).map(open_exact).transpose()?),
        }
    }

    /// Removes the cgroups, which must be empty by now.
    pub fn remove(&mut self) -> io::Result<()> {
        self.record.take().map_or(Ok(()), Record::remove)
    }
}

/// For a kernel that does not account swap.
fn warn_of_unlimited_swap(warnings: &mut Vec<String>) {
    if rustix::system::sysinfo().totalswap > 0 {
        warnings.push(
            "the kernel does not account swap, so --memory limits only what is resident".to_owned(),
        );
    }
}
