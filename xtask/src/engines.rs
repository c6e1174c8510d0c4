//! Unpacks the container engines that the tests run. Installing them would start their services.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::apt;
use crate::cache::Cache;
use crate::process::Run as _;

/// Each package, and a file that shows it was unpacked.
const PACKAGES: [(&str, &str); 5] = [
    ("containerd", "usr/bin/containerd"),
    ("containernetworking-plugins", "usr/lib/cni/ptp"),
    ("docker.io", "usr/bin/docker"),
    ("podman", "usr/bin/podman"),
    ("uidmap", "usr/bin/newuidmap"),
];

/// Returns a tree whose `usr` and `etc` hold the engines, and what they need that the system lacks.
pub fn obtain() -> Result<PathBuf> {
    let is_usable = |tree: &Path| PACKAGES.iter().all(|(_, file)| tree.join(file).exists());
    Cache::open()?.entry("engines", is_usable, |tree| {
        apt::unpack(|| apt::closure(&PACKAGES.map(|(package, _)| package)), tree)?;
        merge_usr(tree)
    })
}

/// Some packages still have files in `/lib` and `/sbin`, which on the system are links into `/usr`.
fn merge_usr(tree: &Path) -> Result<()> {
    for directory in ["bin", "lib", "sbin"].map(|name| tree.join(name)) {
        if directory.exists() {
            Command::new("cp").arg("-alf").arg(&directory).arg(tree.join("usr")).run()?;
            fs::remove_dir_all(directory)?;
        }
    }
    Ok(())
}
