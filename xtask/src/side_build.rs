//! A place to compile in while the tests run, on the time that they leave idle.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context as _, Result};
use tempfile::TempDir;

use crate::process::Run as _;
use crate::workspace::Workspace;

/// A throwaway target directory. In the workspace's own, Cargo would keep the tests waiting for its
/// lock, and replace the binaries that they run.
pub struct SideBuild<'a> {
    workspace: &'a Workspace,
    target: TempDir,
}

impl<'a> SideBuild<'a> {
    /// Starts with the dependencies that the workspace has compiled, and with nothing of agentbox.
    /// Cargo still judges whether each one fits.
    pub fn new(workspace: &'a Workspace) -> Result<Self> {
        let target = workspace.scratch()?;
        borrow_dependencies(&workspace.target.join("debug"), &target.path().join("debug"))
            .context("cannot copy the compiled dependencies")?;
        Ok(Self { workspace, target })
    }

    pub fn target(&self) -> &Path {
        self.target.path()
    }

    /// Cargo, at the lowest priority.
    pub fn cargo(&self) -> Command {
        let mut cargo = self.workspace.idle_cargo();
        cargo.env("CARGO_TARGET_DIR", self.target()).env("CARGO_INCREMENTAL", "0");
        cargo
    }
}

fn borrow_dependencies(from: &Path, to: &Path) -> Result<()> {
    // Cargo can be configured to keep them elsewhere.
    if !from.join(".fingerprint").is_dir() {
        return Ok(());
    }
    let entries = |directory: &str| -> Result<Vec<_>> {
        fs::create_dir_all(to.join(directory))?;
        let all = fs::read_dir(from.join(directory))?.collect::<Result<Vec<_>, _>>()?;
        let is_foreign = |entry: &fs::DirEntry| {
            !entry.file_name().to_string_lossy().trim_start_matches("lib").starts_with("agentbox")
        };
        Ok(all.into_iter().filter(is_foreign).collect())
    };
    // Cargo rewrites these in place, so they are copied.
    for directory in [".fingerprint", "build"] {
        let paths = entries(directory)?.into_iter().map(|entry| entry.path());
        Command::new("cp").arg("--archive").args(paths).arg(to.join(directory)).run()?;
    }
    // The compiler replaces a library with a new file, so links are safe.
    for entry in entries("deps")? {
        if entry.file_name().as_encoded_bytes().starts_with(b"lib") {
            fs::hard_link(entry.path(), to.join("deps").join(entry.file_name()))?;
        }
    }
    Ok(())
}
