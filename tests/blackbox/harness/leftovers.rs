//! What killed runs have left on the host.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use super::host::{eventually, processes_in};
use super::world::World;

/// Every cgroup of any agentbox on the machine.
pub fn cgroups() -> BTreeSet<PathBuf> {
    let mut found = BTreeSet::new();
    let mut pending = vec![PathBuf::from("/sys/fs/cgroup")];
    while let Some(directory) = pending.pop() {
        // Cgroups come and go during the walk.
        for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
            if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                pending.push(entry.path());
                if entry.file_name().as_encoded_bytes().starts_with(b"agentbox-") {
                    found.insert(entry.path());
                }
            }
        }
    }
    found
}

pub struct Leftovers {
    cgroups_before: BTreeSet<PathBuf>,
}

impl Leftovers {
    pub fn from_now() -> Self {
        Self { cgroups_before: cgroups() }
    }

    /// Requires that after one more run no process, record, change set, mount or cgroup is left.
    #[track_caller]
    pub fn assert_swept(&self, world: &World) {
        assert_eq!(processes_in(&world.workspace), []);
        world.exec(&["--workspace", "cow"]).command(&["true"]).succeeds();
        let runtime = format!("{}/agentbox", world.runtime_directory());
        let mut dirs = vec![runtime, world.in_home(".local/state/agentbox/changes")];
        dirs.retain(|dir| world.exists(dir));
        assert!(!dirs.is_empty());
        let files =
            world.unconfined().command(&["find"]).command(&dirs).command(&["!", "-type", "d"]);
        assert_eq!(files.succeeds(), "");
        assert!(!fs::read_to_string("/proc/self/mountinfo").unwrap().contains(&world.home));
        // A new cgroup may belong to a run beside this test. That one has processes, or soon goes.
        let is_abandoned =
            |path: &Path| fs::read(path.join("cgroup.procs")).is_ok_and(|p| p.is_empty());
        for path in cgroups().difference(&self.cgroups_before) {
            eventually(&format!("{} is removed", path.display()), || !is_abandoned(path));
        }
    }
}
