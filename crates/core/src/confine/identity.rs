//! Who the command is to the host.
//!
//! An ordinary caller can map only its own ids. Root's command runs as a user that owns nothing,
//! and each grant is ID-mapped so that its owner's files appear to be that user's.

use std::{
    io,
    ops::Range,
    os::fd::{AsFd, OwnedFd},
};

use rustix::{
    fs::{AtFlags, chownat},
    process::{Gid, Pid, Uid, getegid, geteuid},
    thread::set_thread_groups,
};

use super::{mount, privileges, procfs::Procfs};
use crate::{
    error::{Error, Result, Step},
    plan::{Access, Bind, Ids, Mount, Plan},
    sys,
};

/// Above the ranges that `useradd` and systemd hand out. In a container, which has only 65536
/// ids, `nobody` has to do.
const UNPRIVILEGED_IDS: [u32; 2] = [2_000_000_000, 65534];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Caller,
    Unprivileged,
    WorkspaceOwner,
}

impl Role {
    pub fn name(self) -> &'static str {
        match self {
            Self::Caller => "caller",
            Self::Unprivileged => "unprivileged",
            Self::WorkspaceOwner => "workspace-owner",
        }
    }
}

pub struct HostUser {
    pub role: Role,
    pub ids: Ids,
    /// Whether that is the kernel's own root, to whom `RLIMIT_NPROC` does not apply.
    pub is_real_root: bool,
    /// Whether the sandbox has a range of ids, of which `ids` are its root's.
    pub has_range: bool,
    pub opened: Opened,
}

/// The sources that only the caller can open. `init` opens those that are absent.
#[derive(Default)]
pub struct Opened {
    /// In the order of the plan's, as are the root's lower layers.
    pub mounts: Vec<Option<OwnedFd>>,
    pub change_set: Option<OwnedFd>,
    pub lower: Vec<Option<OwnedFd>>,
    pub writable: Option<OwnedFd>,
}

pub fn choose(plan: &Plan, procfs: &Procfs, warnings: &mut Vec<String>) -> Result<HostUser> {
    let mut user = choose_ids(plan, procfs, warnings)?;
    let Some(writable) = &plan.root_layers.writable else { return Ok(user) };
    let range = plan.root_layers.users.as_ref();
    if user.is_real_root || range.is_some_and(|range| range.root != user.ids) {
        return Err(Error::setup("--root cow cannot map the owner of the image or of a grant")
            .with_remedy("call as an ordinary user, or move them to a file system with ID-mapped mounts; XDG_DATA_HOME moves the images"));
    }
    user.has_range = range.is_some();
    if user.role != Role::Caller {
        // It is not ID-mapped, so that a set-id file in it is never root's.
        let tree = mount::clone_source(writable)?;
        let (uid, gid) = (Uid::from_raw(user.ids.uid), Gid::from_raw(user.ids.gid));
        chownat(&tree, "", Some(uid), Some(gid), AtFlags::EMPTY_PATH)
            .step("hand over the root's layer")?;
        user.opened.writable = Some(tree);
    }
    Ok(user)
}

/// What [`choose`] gives for a plan whose grants can all be mapped, less their trees.
pub fn expected(procfs: &Procfs) -> Result<HostUser> {
    Ok(match Caller::find(procfs)?.stand_in {
        Some((ids, _)) => HostUser::new(Role::Unprivileged, ids),
        None => HostUser::new(Role::Caller, Caller::ids()),
    })
}

struct Caller {
    is_real_root: bool,
    /// For root, the user that owns nothing, if its namespace has one.
    stand_in: Option<(Ids, Available)>,
}

impl Caller {
    fn ids() -> Ids {
        Ids { uid: geteuid().as_raw(), gid: getegid().as_raw() }
    }

    fn find(procfs: &Procfs) -> Result<Self> {
        if !geteuid().is_root() {
            return Ok(Self { is_real_root: false, stand_in: None });
        }
        let available = Available::read(procfs).step("read the caller's id maps")?;
        // The kernel's root owns /proc, and is the overflow id wherever it is not mapped.
        let is_real_root = rustix::fs::stat("/proc").step("inspect /proc")?.st_uid == 0;
        let id = UNPRIVILEGED_IDS.into_iter().find(|&id| available.has(id));
        Ok(Self { is_real_root, stand_in: id.map(|id| (Ids { uid: id, gid: id }, available)) })
    }
}

fn choose_ids(plan: &Plan, procfs: &Procfs, warnings: &mut Vec<String>) -> Result<HostUser> {
    let (caller, Caller { is_real_root, stand_in }) = (Caller::ids(), Caller::find(procfs)?);
    let Some((unprivileged, available)) = stand_in else {
        return Ok(HostUser { is_real_root, ..HostUser::new(Role::Caller, caller) });
    };
    let (bind, error) = match open_grants(plan, unprivileged, &available, procfs, warnings)? {
        Ok(opened) => {
            return Ok(HostUser { opened, ..HostUser::new(Role::Unprivileged, unprivileged) });
        }
        Err(unmappable) => unmappable,
    };
    let cannot_map = |bind: &Bind, error| {
        Error::setup(format!("cannot map the owner of {}", bind.source.display())).caused_by(error)
    };
    if plan.strict {
        return Err(cannot_map(bind, error).with_remedy(
            "--strict needs a file system with ID-mapped mounts for root; call as an ordinary user, or drop --strict",
        ));
    }
    let owner = bind.owner.unwrap_or(caller);
    let opened =
        open_grants(plan, owner, &available, procfs, warnings)?.map_err(|(other, error)| {
            cannot_map(other, error)
                .with_remedy(format!("give it the owner of {}", bind.source.display()))
        })?;
    if owner.uid == 0 {
        let source = bind.source.display();
        warnings.push(format!("the owner of {source} cannot be mapped, so the command runs as root, with no capabilities"));
    }
    let is_real_root = is_real_root && owner.uid == 0;
    Ok(HostUser { is_real_root, opened, ..HostUser::new(Role::WorkspaceOwner, owner) })
}

/// Whether the caller's user namespace has a user and a group of this number.
pub fn exists(id: u32, procfs: &Procfs) -> Result<bool> {
    Ok(Available::read(procfs).step("read the caller's id maps")?.has(id))
}

/// Running as root is too high a price for the few files in such a grant that only root can read.
fn is_readable_without_root(bind: &Bind) -> bool {
    bind.access == Access::ReadOnly
        && bind.owner.is_some_and(|owner| owner.uid == 0)
        && rustix::fs::stat(&bind.source).is_ok_and(|stat| stat.st_mode & 0o005 == 0o005)
}

/// A grant that the command needs to own, and why it cannot be mapped.
type Unmappable<'a> = (&'a Bind, io::Error);

/// Opens each grant, mapped from its owner to `user`.
fn open_grants<'a>(
    plan: &'a Plan,
    user: Ids,
    available: &Available,
    procfs: &Procfs,
    warnings: &mut Vec<String>,
) -> Result<Result<Opened, Unmappable<'a>>> {
    let mut maps: Vec<(Ids, OwnedFd)> = Vec::new();
    let mut trees = Vec::new();
    let mut unmapped = Vec::new();
    let change_set = plan.recording.as_ref().map(|recording| &recording.directory);
    let lower = plan.root_layers.lower.iter().map(Some);
    for bind in plan.mounts.iter().map(Mount::source).chain(lower).chain([change_set]) {
        // A guard is made from the grant around it, and so has that one's mapping.
        let bind = bind.filter(|bind| !bind.is_guard);
        let Some((bind, owner)) = bind.and_then(|bind| Some((bind, bind.owner?))) else {
            trees.push(None);
            continue;
        };
        let tree = match mount::clone_source(bind) {
            // Root without CAP_SYS_ADMIN. The sandbox's first process can still do it.
            Err(error) if error.raw_os_error() == Some(libc::EPERM) => None,
            tree => Some(tree?),
        };
        let mapped = match &tree {
            _ if owner.uid == user.uid => Ok(()),
            None => Err(io::ErrorKind::PermissionDenied.into()),
            Some(tree) => {
                if !maps.iter().any(|(mapped, _)| *mapped == owner) {
                    maps.push((owner, available.swap(owner, user, procfs).step("make an id map")?));
                }
                let map =
                    maps.iter().find(|(mapped, _)| *mapped == owner).map(|(_, map)| map.as_fd());
                mount::restrict(tree.as_fd(), bind.access, map)
            }
        };
        match mapped {
            Err(error) if bind.needs_owner && (plan.strict || !is_readable_without_root(bind)) => return Ok(Err((bind, error))),
            Err(_) => unmapped.push(format!(
                "the owner of {} cannot be mapped, so the command reads only what anyone may read there",
                bind.source.display()
            )),
            Ok(()) => {}
        }
        trees.push(tree);
    }
    warnings.append(&mut unmapped);
    let change_set = trees.pop().flatten();
    let lower = trees.split_off(plan.mounts.len());
    Ok(Ok(Opened { mounts: trees, change_set, lower, writable: None }))
}

/// The ids that exist in the caller's user namespace.
struct Available {
    uids: Vec<Range<u32>>,
    gids: Vec<Range<u32>>,
}

impl Available {
    fn read(procfs: &Procfs) -> io::Result<Self> {
        let ranges = |map: String| {
            let range = |line: &str| {
                let mut numbers = line.split_whitespace().map(str::parse::<u32>);
                let (first, count) = (numbers.next()?.ok()?, numbers.nth(1)?.ok()?);
                Some(first..first.saturating_add(count))
            };
            map.lines().filter_map(range).collect()
        };
        Ok(Self {
            uids: ranges(procfs.read("self/uid_map")?),
            gids: ranges(procfs.read("self/gid_map")?),
        })
    }

    fn has(&self, id: u32) -> bool {
        [&self.uids, &self.gids].iter().all(|ranges| ranges.iter().any(|range| range.contains(&id)))
    }

    /// A user namespace that, on a mount, shows the files of `owner` as those of `user`.
    fn swap(&self, owner: Ids, user: Ids, procfs: &Procfs) -> io::Result<OwnedFd> {
        let uids = map_with(&self.uids, owner.uid, user.uid);
        empty_namespace(procfs, &uids, &map_with(&self.gids, owner.gid, user.gid))
    }
}

/// A user namespace that has these maps and no process.
pub fn empty_namespace(procfs: &Procfs, uids: &str, gids: &str) -> io::Result<OwnedFd> {
    // A process that has exited keeps its namespace until it is reaped.
    let pid = sys::process::vfork(libc::CLONE_NEWUSER, &mut || {})?;
    let namespace = write_maps(procfs, &pid.to_string(), uids, gids)
        .and_then(|()| procfs.open_namespace(&pid.to_string(), "user"));
    sys::process::reap(pid)?;
    Ok(namespace?.into())
}

/// Maps `from` to `to`, and every other id to itself: the kernel lets nobody write a file whose
/// owner or group is unmapped.
fn map_with(available: &[Range<u32>], from: u32, to: u32) -> String {
    let mut lines = vec![format!("{from} {to} 1")];
    for range in available {
        let mut start = range.start;
        for end in [from.min(to), from.max(to)]
            .into_iter()
            .filter(|id| range.contains(id))
            .chain([range.end])
        {
            if start < end {
                lines.push(format!("{start} {start} {}", end - start));
            }
            start = end.saturating_add(1);
        }
    }
    lines.join("\n")
}

pub fn write_maps(procfs: &Procfs, process: &str, uids: &str, gids: &str) -> io::Result<()> {
    procfs.write(&format!("{process}/uid_map"), uids)?;
    procfs.write(&format!("{process}/gid_map"), gids)
}

impl HostUser {
    pub fn new(role: Role, ids: Ids) -> Self {
        Self { role, ids, is_real_root: false, has_range: false, opened: Opened::default() }
    }

    /// For the kernel's own root, who can become any user.
    pub fn unprivileged() -> Self {
        Self::new(Role::Unprivileged, Ids { uid: UNPRIVILEGED_IDS[0], gid: UNPRIVILEGED_IDS[0] })
    }

    /// Only a privileged parent can map ids other than the caller's own.
    pub fn is_mapped_by_parent(&self) -> bool {
        self.role != Role::Caller || self.has_range
    }

    /// Maps `inside` to this user: in `child`'s namespace, or with none, in the current one.
    pub fn map(&self, inside: Ids, child: Option<Pid>, procfs: &Procfs) -> io::Result<()> {
        let process = child.map_or_else(|| "self".to_owned(), |pid| pid.to_string());
        if child.is_none() {
            procfs.write("self/setgroups", "deny")?;
        }
        let uids = format!("{} {} 1", inside.uid, self.ids.uid);
        write_maps(procfs, &process, &uids, &format!("{} {} 1", inside.gid, self.ids.gid))
    }

    /// Takes on the mapped ids. Capabilities stay, since the old uid was not the namespace's root.
    pub fn set_ids(&self, inside: Ids) -> Result<()> {
        // A caller has them already, and the kernel does not let it drop its groups.
        if !self.is_mapped_by_parent() {
            return Ok(());
        }
        set_thread_groups(&[]).step("drop the caller's groups")?;
        // With a range, each command takes its own ids.
        privileges::change_ids(if self.has_range { Ids::default() } else { inside })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mount_map_moves_one_id_and_keeps_the_rest() {
        assert_eq!(map_with(&[0..10, 20..30], 0, 25), "0 25 1\n1 1 9\n20 20 5\n26 26 4");
        assert_eq!(map_with(&[0..5, 5..10], 7, 7), "7 7 1\n0 0 5\n5 5 2\n8 8 2");
    }
}
