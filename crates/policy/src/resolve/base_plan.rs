//! The part of a plan that follows from the policy at once, before any grant has been looked at.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use agentbox_core::plan::{Mount, MountKind, Namespace, Network, Plan, Process, Seccomp, Tier};
use agentbox_host::{Host, paths};

use super::{base, limits, process};
use crate::{
    Layers,
    values::{UserPath, Workspace},
};

const SCRATCH: [&str; 2] = ["/tmp", "/dev/shm"];

/// What a container's `init` can build while the rest is planned. It is only a forecast: the tier
/// compares it with the finished plan. `None` where that would be of no use, or will fail.
pub fn base_plan(layers: &Layers, host: &Host) -> Option<Plan> {
    let settings = layers.settings.clone().with_defaults().ok()?;
    let filesystem = &settings.filesystem;
    if layers.root.is_some()
        || layers.stays
        || settings.tier != Some(Tier::Container)
        || settings.explain == Some(true)
        || settings.process.seccomp.is_some()
        || !settings.process.cap_add.is_empty()
        || filesystem.workspace == Some(Workspace::CopyOnWrite)
    {
        return None;
    }
    let limits = limits(&settings).ok()?;
    let user = process::user(settings.process.user.as_ref(), None, host).ok()?;
    let hostname = process::hostname(&settings).ok()?;
    let mounts = base::mounts(None, host, &user, hostname, limits.memory, &Network::default());

    let absolute = |path: &UserPath| {
        paths::normalise(&path.expand(&host.home, host.cwd.as_deref().unwrap_or("/".as_ref())))
    };
    // Other scratch space may lie in the workspace, which has to be mounted first.
    let (scratch, elsewhere): (Vec<_>, Vec<_>) = filesystem
        .tmpfs
        .iter()
        .partition(|it| SCRATCH.iter().any(|dir| it.target.0 == Path::new(dir)));
    let scratch =
        scratch.into_iter().map(|it| Mount::new(&it.target.0, MountKind::Tmpfs(it.tmpfs)));
    let mounts: BTreeMap<_, _> =
        mounts.into_iter().chain(scratch).map(|mount| (mount.target, mount.kind)).collect();

    // What the policy names takes the place of the base there.
    let volumes = filesystem.volumes.iter().map(|volume| &volume.target);
    let named = [&filesystem.read, &filesystem.write, &filesystem.hide].into_iter().flatten();
    let mut named: BTreeSet<_> =
        named.chain(volumes).chain(elsewhere.iter().map(|it| &it.target)).map(absolute).collect();
    named.extend(filesystem.home.as_ref().map(|_| host.real_home.clone()));
    named.extend(settings.network.hosts.first().map(|_| "/etc/hosts".into()));
    let is_named =
        |target: &Path| !named.is_empty() && target.ancestors().any(|it| named.contains(it));
    let mounts = mounts.into_iter().filter(|(target, _)| !is_named(target));

    let allow = settings.process.allow_syscalls.iter().map(|call| call.0.clone()).collect();
    Some(Plan {
        namespaces: Namespace::OF_A_SANDBOX.into(),
        mounts: mounts.map(|(target, kind)| Mount { target, kind }).collect(),
        seccomp: Seccomp { profile: None, allow },
        ..Plan::bare(Process { user: user.ids, ..Process::default() }, limits)
    })
}
