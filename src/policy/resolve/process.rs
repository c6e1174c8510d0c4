//! The command's ids, capabilities and resource limits.

use std::env;

use caps::Capability::{CAP_NET_ADMIN, CAP_SETFCAP, CAP_SYS_ADMIN, CAP_SYS_PTRACE};
use rustix::process::getrlimit;

use super::layout::Layout;
use crate::{
    error::{Error, Result},
    host::{Host, accounts},
    plan::{Capabilities, Ids, Resource, Rlimit},
    policy::values::{Capability, Ulimit, User},
};

/// Who root is inside, so that tools do not take the command for an administrator.
const ROOT_STAND_IN: Ids = Ids { uid: 1000, gid: 1000 };

const FALLBACK_NAME: &str = "sandbox";

pub(super) struct Identity {
    pub name: String,
    pub ids: Ids,
}

pub(super) fn user(chosen: Option<&User>, host: &Host) -> Result<Identity> {
    let name_of = |uid| host.accounts.by_uid(uid).map(|account| account.name);
    let (name, ids) = match chosen {
        Some(user) => {
            let ids = chosen_ids(user, host)?;
            (name_of(ids.uid), ids)
        }
        None if host.is_root() => (None, ROOT_STAND_IN),
        // Users of a directory service are not in /etc/passwd.
        None => (name_of(host.caller.uid).or_else(|| env::var("USER").ok()), host.caller),
    };
    let usable = |name: &String| {
        !name.is_empty() && !name.contains([':', '\n']) && (name == "root") == (ids.uid == 0)
    };
    Ok(Identity { name: name.filter(usable).unwrap_or_else(|| FALLBACK_NAME.to_owned()), ids })
}

fn chosen_ids(chosen: &User, host: &Host) -> Result<Ids> {
    let number = |text: &str| text.parse::<u32>().ok().filter(|&id| i32::try_from(id).is_ok());
    let unknown = |what: &str, name: &str| {
        Error::input(format!("--user: there is no {what} `{name}`"))
            .with_remedy("use a name that the host knows, or a number up to 2147483647")
    };
    let mut ids = match number(&chosen.user) {
        Some(uid) => host.accounts.by_uid(uid).map_or(Ids { uid, gid: uid }, |account| account.ids),
        None => {
            host.accounts.by_name(&chosen.user).ok_or_else(|| unknown("user", &chosen.user))?.ids
        }
    };
    if let Some(group) = &chosen.group {
        ids.gid = number(group)
            .or_else(|| accounts::group_id(group))
            .ok_or_else(|| unknown("group", group))?;
    }
    Ok(ids)
}

pub(super) fn capabilities(
    added: &[Capability],
    layout: &Layout,
    host: &Host,
) -> Result<Capabilities> {
    let mut mask = 0;
    for capability in added {
        match capability {
            Capability::All | Capability::One(CAP_SYS_ADMIN | CAP_NET_ADMIN | CAP_SYS_PTRACE) => {
                return Err(Error::input(format!(
                    "--cap-add {capability} would let the command undo its sandbox"
                ))
                .with_remedy("add single, narrower capabilities such as NET_BIND_SERVICE"));
            }
            // Through an ID-mapped mount, they would be real capabilities on the host.
            Capability::One(CAP_SETFCAP) if host.is_root() && layout.writes_to_host() => {
                return Err(Error::input(
                    "--cap-add SETFCAP would let root's command leave privileged files on the host",
                )
                .with_remedy("drop it, or make every grant read-only"));
            }
            Capability::One(one) => mask |= one.bitmask(),
        }
    }
    Ok(Capabilities::uniform(mask))
}

pub(super) fn rlimits(ulimits: &[Ulimit]) -> Result<Vec<Rlimit>> {
    let ceiling =
        |resource: Resource| getrlimit(resource.kernel_name()).maximum.unwrap_or(u64::MAX);
    // A limit of one byte, unlike zero, also keeps the kernel from starting the host's crash handler.
    let no_core = ceiling(Resource::Core).min(1);
    let mut rlimits = vec![Rlimit { resource: Resource::Core, soft: no_core, hard: no_core }];
    for ulimit @ Ulimit(rlimit) in ulimits {
        let most = ceiling(rlimit.resource);
        if rlimit.hard > most {
            return Err(Error::input(format!(
                "--ulimit {ulimit} is above the caller's own hard limit"
            ))
            .with_remedy(format!("use at most {most}, or raise the caller's limit")));
        }
        rlimits.retain(|earlier| earlier.resource != rlimit.resource);
        rlimits.push(*rlimit);
    }
    Ok(rlimits)
}
