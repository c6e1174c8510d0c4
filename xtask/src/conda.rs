//! Takes from conda-forge what Debian does not have.

use std::path::Path;
use std::process::Command;

use anyhow::Result;

use crate::process::Run as _;

/// Installs `packages` under `prefix`, with the `micromamba` on `PATH`.
pub fn install(packages: &[&str], options: &[&str], prefix: &Path) -> Result<()> {
    Command::new("micromamba")
        .args(["create", "--quiet", "--yes", "--channel", "conda-forge", "--prefix"])
        .arg(prefix)
        .args(options)
        .args(packages)
        .run()
}
