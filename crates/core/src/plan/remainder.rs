//! What a plan adds to its base, in the form in which a preforked `init` is sent it.
//!
//! A base is the part of a plan that follows from the policy alone: ids, namespaces, limits, and the
//! mounts that are no grants.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{
    Attributes, FileId, Invocation, Mount, MountKind, Network, NetworkLevel, Plan, Process,
    Published, Tier,
};
use crate::text;

#[derive(Serialize, Deserialize)]
pub struct Remainder {
    /// The indices that the mounts of the base have in the plan, in ascending order.
    pub of_base: Vec<usize>,
    mounts: Vec<Added>,
    #[serde(with = "text::os::list")]
    hidden: Vec<PathBuf>,
    strict: bool,
    hostname: String,
    invocation: Invocation,
    apparmor_profile: Option<String>,
    selinux_label: Option<String>,
    level: NetworkLevel,
    host_ports: Vec<u16>,
    publish: Vec<Published>,
}

/// A mount, with those fields of its bind that `--dry-run` does not print.
#[derive(Serialize, Deserialize)]
struct Added(Mount, Option<FileId>, bool);

impl Remainder {
    /// `None` unless a sandbox that is begun from `base`, and finished from the result, is the one
    /// that `plan` describes.
    ///
    /// No pattern here may use `..`, so that a new field does not compile until it has its answer.
    #[rustfmt::skip]
    pub fn of(plan: &Plan, base: &Plan) -> Option<Self> {
        let Plan {
            // Only the supervisor reads these. It makes the command's filter and resource limits too.
            version: _, warnings: _, has_toolchains: _, home_lock: _, workspace: _, audit: _, git: _,
            seccomp: _,
            process: Process {
                args: _, env: _, cwd: _, groups: _, rlimits: _, user, capabilities,
                attributes: Attributes {
                    user_setup: None, may_gain_privileges: false, apparmor_profile, selinux_label,
                },
            },
            network: Network {
                // Only the gateway reads these.
                allow: _, deny: _, hosts: _, dns: _, secrets: _, tls_exempt: _, shared: _, trust: _,
                audit_log: _,
                level, host_ports, publish, updates,
            },
            tier: Tier::Container, explain: false, lifetime: None, recording: None, image: None,
            scratch: None,
            root_layers, namespaces, limits, mounts, hidden, strict, hostname,
        } = plan else {
            return None;
        };
        let is_on_base = root_layers.is_empty()
            && updates.sandbox.is_none()
            && (*user, *capabilities) == (base.process.user, base.process.capabilities)
            && (namespaces, *limits) == (&base.namespaces, base.limits);
        let (of_base, added) = split(mounts, &base.mounts).filter(|_| is_on_base)?;
        Some(Self {
            of_base,
            mounts: added.into_iter().map(Added::new).collect(),
            hidden: hidden.clone(),
            strict: *strict,
            hostname: hostname.clone(),
            invocation: plan.process.invocation(),
            apparmor_profile: apparmor_profile.clone(),
            selinux_label: selinux_label.clone(),
            level: *level,
            host_ports: host_ports.clone(),
            publish: publish.clone(),
        })
    }

    /// The plan again, as far as `init` reads it.
    pub fn add_to(self, base: &Plan) -> Plan {
        let Self { invocation, apparmor_profile, selinux_label, .. } = self;
        let Invocation { args, env, cwd, user, groups } = invocation;
        let capabilities = base.process.capabilities;
        let attributes = Attributes { apparmor_profile, selinux_label, ..Attributes::default() };
        let process =
            Process { args, env, cwd, user, groups, capabilities, attributes, rlimits: Vec::new() };

        let mut mounts = Vec::with_capacity(base.mounts.len() + self.mounts.len());
        let mut added = self.mounts.into_iter().map(Added::into_mount);
        for (index, mount) in self.of_base.into_iter().zip(&base.mounts) {
            mounts.extend(added.by_ref().take(index - mounts.len()));
            mounts.push(mount.clone());
        }
        mounts.extend(added);

        let Self { level, host_ports, publish, .. } = self;
        Plan {
            strict: self.strict,
            namespaces: base.namespaces.clone(),
            hostname: self.hostname,
            mounts,
            hidden: self.hidden,
            network: Network { level, host_ports, publish, ..Network::default() },
            ..Plan::bare(process, base.limits)
        }
    }
}

impl Added {
    fn new(mount: &Mount) -> Self {
        let bind = mount.as_bind();
        let needs_owner = bind.is_some_and(|bind| bind.needs_owner);
        Self(mount.clone(), bind.and_then(|bind| bind.checked), needs_owner)
    }

    fn into_mount(self) -> Mount {
        let Self(mut mount, checked, needs_owner) = self;
        if let MountKind::Bind(bind) = &mut mount.kind {
            (bind.checked, bind.needs_owner) = (checked, needs_owner);
        }
        mount
    }
}

/// The indices of `base` in `mounts`, and the other mounts. `None` if one of `base` is missing, or
/// if making them all first could give another root.
fn split<'a>(mounts: &'a [Mount], base: &[Mount]) -> Option<(Vec<usize>, Vec<&'a Mount>)> {
    let (mut of_base, mut added) = (Vec::new(), Vec::new());
    for (index, mount) in mounts.iter().enumerate() {
        let later = &base[of_base.len()..];
        if later.first() == Some(mount) {
            of_base.push(index);
        } else if later.iter().any(|other| overlap(&mount.target, &other.target)) {
            return None;
        } else {
            added.push(mount);
        }
    }
    (of_base.len() == base.len()).then_some((of_base, added))
}

/// Whether one is the other, or lies beneath it. Both are absolute and normalised.
fn overlap(one: &Path, other: &Path) -> bool {
    // Most pairs differ in an early byte, and bytes compare much faster than components.
    let [one_text, other_text] = [one, other].map(|path| path.as_os_str().as_encoded_bytes());
    one_text.iter().zip(other_text).all(|(a, b)| a == b)
        && (one.starts_with(other) || other.starts_with(one))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::{Bind, Limits};

    fn plan(targets: &[&str]) -> Plan {
        let (size, period) = ("64m".parse().unwrap(), "1s".parse().unwrap());
        let limits = Limits {
            memory: size,
            cpus: "1".parse().unwrap(),
            pids: 10,
            timeout: period,
            stop_timeout: period,
            max_output: size,
            disk: size,
        };
        let bind = |target: &&str| Mount::new(target, MountKind::Bind(Bind::system(target)));
        Plan {
            mounts: targets.iter().map(bind).collect(),
            ..Plan::bare(Process::default(), limits)
        }
    }

    #[test]
    fn a_plan_comes_back_whole() {
        let base = plan(&["/etc/fonts", "/usr"]);
        let mut whole =
            plan(&["/a", "/etc/fonts", "/etc/fonts/x", "/us", "/usr", "/usr/src", "/z"]);
        let checked = Some(FileId { device: 1, inode: 2 });
        whole.mounts[0].kind =
            MountKind::Bind(Bind { checked, needs_owner: true, ..Bind::system("/source") });
        whole.process.args = vec!["true".into()];
        whole.process.attributes.apparmor_profile = Some("profile".into());
        whole.network.host_ports = vec![80];
        (whole.strict, whole.hostname, whole.hidden) = (true, "box".into(), vec!["/h".into()]);

        let message = serde_json::to_vec(&Remainder::of(&whole, &base).unwrap()).unwrap();
        let remainder: Remainder = serde_json::from_slice(&message).unwrap();
        assert_eq!(remainder.of_base, [1, 4]);
        assert_eq!(format!("{:?}", remainder.add_to(&base)), format!("{whole:?}"));
    }

    #[test]
    fn a_base_is_refused_where_the_order_would_matter() {
        let base = plan(&["/etc/fonts", "/usr"]);
        assert!(Remainder::of(&plan(&["/etc/fonts", "/usr"]), &base).is_some());
        for targets in [
            &["/usr"][..],
            &["/usr", "/etc/fonts"],
            &["/etc", "/etc/fonts", "/usr"],
            &["/etc/fonts", "/usr/src", "/usr"],
        ] {
            assert!(Remainder::of(&plan(targets), &base).is_none(), "{targets:?}");
        }
        let mut masked = plan(&["/etc/fonts", "/usr"]);
        masked.mounts[0].kind = MountKind::Mask;
        assert!(Remainder::of(&masked, &base).is_none());
    }

    #[test]
    fn a_base_with_other_ids_or_limits_is_refused() {
        let changes: [fn(&mut Plan); 4] = [
            |it| it.process.user.uid = 1,
            |it| it.limits.pids = 1,
            |it| it.process.capabilities.bounding = 1,
            |it| it.explain = true,
        ];
        for change in changes {
            let mut changed = plan(&["/usr"]);
            change(&mut changed);
            assert!(Remainder::of(&changed, &plan(&["/usr"])).is_none());
        }
    }
}
