//! Has a real cluster of one node, in a guest, complete the example Job.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context as _, Result, ensure};

use crate::cache::Cache;
use crate::guest::{GUESTS, Job};
use crate::setup::{self, Set};
use crate::workspace::Workspace;
use crate::{binaries, conda, engines};

const TIME_LIMIT: Duration = Duration::from_secs(12 * 60);

/// Pinned, because Kubernetes is dropping support for containerd 1.x, which is what Debian 12 has.
const CONDA_PACKAGES: [&str; 4] =
    ["kubernetes-client=1.34", "kubernetes-node=1.34", "kubernetes-server=1.34", "etcd"];

const CLUSTER_PROGRAMS: [&str; 6] =
    ["etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubectl", "kubelet"];

const ENGINE_PROGRAMS: [&str; 6] = [
    "usr/bin/containerd",
    "usr/bin/containerd-shim-runc-v2",
    "usr/bin/ctr",
    "usr/lib/cni/host-local",
    "usr/lib/cni/loopback",
    "usr/lib/cni/ptp",
];

/// The files that the guest's script gets, each as the value of a variable.
const FILES: [(&str, &str); 5] = [
    ("CONTAINERD_CONFIG", "deploy/containerd-1.toml"),
    ("RUNTIME_CLASS", "deploy/runtime-class.yaml"),
    ("JOB", "deploy/job.yaml"),
    ("MAKE_IMAGE", "tests/engines/fixtures/image.sh"),
    ("POD_NETWORK", "tests/engines/fixtures/pods.conflist"),
];

pub fn test(workspace: &Workspace) -> Result<()> {
    setup::ensure(&[Set::Test])?;
    let (cluster, engines) = (obtain_cluster()?, engines::obtain()?);
    let runtime = match env::var_os("AGENTBOX_OCI_BIN") {
        Some(runtime) => runtime.into(),
        None => binaries::build(workspace)?.with_file_name("agentbox-oci"),
    };
    let mut paths = Vec::from(CLUSTER_PROGRAMS.map(|name| cluster.join(name)));
    paths.extend(ENGINE_PROGRAMS.map(|path| engines.join(path)));
    let mut programs = vec![("agentbox-oci", runtime.as_path())];
    programs.extend(paths.iter().filter_map(|path| Some((path.file_name()?.to_str()?, &**path))));

    let mut variables = Vec::new();
    for (name, file) in FILES {
        variables.push(format!("{name}={}", fs::read_to_string(workspace.root.join(file))?));
    }
    let mut command = vec!["env"];
    command.extend(variables.iter().map(String::as_str));
    command.extend(["sh", "-c", include_str!("../guest/kubernetes")]);

    // The guest with systemd, whose cgroup driver the shipped configuration asks for.
    let job = Job { label: None, programs: &programs, command: &command, time_limit: TIME_LIMIT };
    let status = GUESTS[0].run(workspace, &job)?;
    ensure!(status == 0, "the cluster's script exited with status {status}");
    Ok(())
}

/// Debian has no Kubernetes servers, so they come from conda-forge.
fn obtain_cluster() -> Result<PathBuf> {
    let is_usable =
        |directory: &Path| CLUSTER_PROGRAMS.iter().all(|name| directory.join(name).exists());
    Cache::open()?.entry("kubernetes", is_usable, |directory| {
        let prefix = directory.join("prefix");
        conda::install(&CONDA_PACKAGES, &[], &prefix)
            .context("this test takes Kubernetes from conda-forge, with micromamba")?;
        for name in CLUSTER_PROGRAMS {
            fs::rename(prefix.join("bin").join(name), directory.join(name))?;
        }
        Ok(fs::remove_dir_all(prefix)?)
    })
}
