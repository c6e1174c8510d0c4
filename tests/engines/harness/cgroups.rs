//! A cgroup in each hierarchy, to hold a node and every cgroup that its engine makes.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};
use std::{fs, process};

const MOUNT_POINT: &str = "/sys/fs/cgroup";

/// Whether the controllers are on cgroup v2.
fn is_unified() -> bool {
    Path::new(MOUNT_POINT).join("cgroup.controllers").exists()
}

/// A controller that engines need, and that a node on cgroup v2 would not be given.
pub fn missing_controller() -> Option<&'static str> {
    let parent = parents().pop().filter(|_| is_unified())?;
    let given = fs::read_to_string(parent.join("cgroup.subtree_control")).unwrap();
    ["cpu", "memory", "pids"].into_iter().find(|name| !given.split_whitespace().any(|n| n == *name))
}

/// Makes the cgroups, and returns their directories.
pub fn create() -> Vec<PathBuf> {
    static COUNT: AtomicU32 = AtomicU32::new(0);
    let serial = COUNT.fetch_add(1, Ordering::Relaxed);
    let name = format!("agentbox-engines-{}-{serial}", process::id());

    let create = |parent: PathBuf| {
        let cgroup = parent.join(&name);
        fs::create_dir(&cgroup).unwrap_or_else(|error| panic!("{}: {error}", cgroup.display()));
        // A v1 cpuset takes no process until it has both.
        for file in ["cpuset.cpus", "cpuset.mems"] {
            if !is_unified() && cgroup.join(file).exists() {
                fs::write(cgroup.join(file), fs::read(parent.join(file)).unwrap()).unwrap();
            }
        }
        cgroup
    };
    parents().into_iter().map(create).collect()
}

/// Returns the cgroups in which the node's own processes belong. On v2 those move to a leaf, since
/// a cgroup with processes in it cannot pass controllers down.
pub fn delegate(cgroups: &[PathBuf]) -> Vec<PathBuf> {
    if !is_unified() {
        return cgroups.to_vec();
    }
    let read = |file| fs::read_to_string(cgroups[0].join(file)).unwrap();
    let leaf = cgroups[0].join("node");
    fs::create_dir(&leaf).unwrap();
    // The node's init may fork while it is being moved.
    while let Some(pid) = read("cgroup.procs").lines().next() {
        fs::write(leaf.join("cgroup.procs"), pid).unwrap();
    }
    for controller in read("cgroup.controllers").split_whitespace() {
        fs::write(cgroups[0].join("cgroup.subtree_control"), format!("+{controller}")).unwrap();
    }
    vec![leaf]
}

fn parents() -> Vec<PathBuf> {
    fs::read_to_string("/proc/self/cgroup").unwrap().lines().filter_map(parent).collect()
}

/// Where the cgroup goes, given a line of `/proc/self/cgroup`: beneath the caller's own, or on v2,
/// where that has no controllers to give, beside it.
fn parent(membership: &str) -> Option<PathBuf> {
    let (controllers, own) = membership.split_once(':')?.1.split_once(":/")?;
    let (root, own) = (Path::new(MOUNT_POINT), Path::new(own));
    match controllers.trim_start_matches("name=") {
        "" if is_unified() => Some(root.join(own.parent().unwrap_or(own))),
        "" => Some(root.join("unified").join(own)),
        hierarchy => Some(root.join(hierarchy).join(own)),
    }
    .filter(|directory| directory.exists())
}
