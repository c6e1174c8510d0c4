//! What a container has on the host, found without asking the runtime.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::container::Container;
use crate::harness::eventually;

const CGROUPS: &str = "/sys/fs/cgroup";

impl Container<'_> {
    /// The live processes that have the container's root, or its id among their arguments.
    pub fn processes(&self) -> Vec<u64> {
        let identity = |path: &Path| fs::metadata(path).ok().map(|meta| (meta.dev(), meta.ino()));
        let rootfs = identity(self.rootfs.as_ref());
        let belongs = |process: &fs::DirEntry| {
            let arguments = fs::read_to_string(process.path().join("cmdline")).unwrap_or_default();
            arguments.split('\0').any(|word| word == self.id)
                || (rootfs.is_some() && identity(&process.path().join("root")) == rootfs)
        };
        let found = fs::read_dir("/proc").unwrap().flatten().filter(belongs);
        let mut pids: Vec<_> = found.filter_map(|e| e.file_name().to_str()?.parse().ok()).collect();
        pids.sort_unstable();
        pids
    }

    /// The cgroups that are named after the container, in every hierarchy.
    pub fn cgroups(&self) -> Vec<PathBuf> {
        let (mut found, mut pending) = (Vec::new(), vec![PathBuf::from(CGROUPS)]);
        while let Some(directory) = pending.pop() {
            for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
                if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    let named = entry.file_name().to_string_lossy().contains(&self.id);
                    (if named { &mut found } else { &mut pending }).push(entry.path());
                }
            }
        }
        found
    }

    /// Requires that no state, cgroup, mount or process is left.
    #[track_caller]
    pub fn assert_gone(&self) {
        let entries = fs::read_dir(&self.root).into_iter().flatten().flatten();
        let mut state = entries.map(|entry| entry.file_name().to_string_lossy().into_owned());
        assert_eq!(state.find(|name| name.contains(&self.id)), None, "state is left");
        assert_eq!(self.cgroups(), [] as [PathBuf; 0], "cgroups are left");
        let mounts = fs::read_to_string("/proc/self/mountinfo").unwrap();
        let mut mounts = mounts.lines();
        assert_eq!(mounts.find(|m| m.contains(&self.id) || m.contains(&self.root)), None);
        eventually("the container's processes are gone", || self.processes().is_empty());
    }
}

pub fn is_cgroup_v2() -> bool {
    Path::new(CGROUPS).join("cgroup.controllers").exists()
}

/// The directory of a process's cgroup for `controller`, which is how engines find it.
#[track_caller]
pub fn cgroup_of(pid: u64, controller: &str) -> String {
    let wanted = if is_cgroup_v2() { "" } else { controller };
    let memberships = fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap();
    let mut entries =
        memberships.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
    let found = entries.find(|(controllers, _)| controllers.split(',').any(|name| name == wanted));
    format!("{}{}", Path::new(CGROUPS).join(wanted).display(), found.expect(controller).1)
}
