//! The Cargo workspace: where it is, and what Cargo builds in it.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context as _, Result};
use serde::Deserialize;
use tempfile::TempDir;

use crate::process::Run as _;

/// The workspace's directories, as Cargo resolves them from its configuration and environment.
#[derive(Deserialize)]
pub struct Workspace {
    #[serde(rename = "workspace_root")]
    pub root: PathBuf,
    #[serde(rename = "target_directory")]
    pub target: PathBuf,
}

/// A program that Cargo built.
pub struct Executable {
    /// The name of its Cargo target.
    pub name: String,
    pub path: PathBuf,
}

/// The parts of a line of `--message-format=json` that matter here.
#[derive(Deserialize)]
struct Message {
    target: Option<Target>,
    executable: Option<PathBuf>,
}

#[derive(Deserialize)]
struct Target {
    name: String,
}

impl Workspace {
    /// Finds the workspace around the current directory.
    pub fn locate() -> Result<Self> {
        let metadata =
            Command::new(cargo()).args(["metadata", "--no-deps", "--format-version=1"]).read()?;
        serde_json::from_str(&metadata).context("cannot parse the output of `cargo metadata`")
    }

    /// A Cargo command that runs at the root.
    pub fn cargo(&self) -> Command {
        self.at_root(Command::new(cargo()))
    }

    /// The same at the lowest priority, for a build that should take only idle time.
    pub fn idle_cargo(&self) -> Command {
        let mut nice = Command::new("nice");
        nice.arg("-n19").arg(cargo());
        self.at_root(nice)
    }

    /// The line that the compiler answers to `option`.
    pub fn rustc(&self, option: &str) -> Result<String> {
        let rustc = env::var_os("RUSTC").unwrap_or_else(|| "rustc".into());
        Ok(self.at_root(Command::new(rustc)).arg(option).read()?.trim_end().to_owned())
    }

    fn at_root(&self, mut command: Command) -> Command {
        command.current_dir(&self.root);
        // Cargo set these for xtask, and a build script that watches one would run again.
        let own =
            |name: &str| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_");
        for (name, _) in env::vars_os().filter(|(name, _)| name.to_str().is_some_and(own)) {
            command.env_remove(name);
        }
        command
    }

    /// A temporary directory under `target`, where `cargo clean` finds what an interrupt leaves.
    pub fn scratch(&self) -> Result<TempDir> {
        let parent = self.target.join("tmp");
        fs::create_dir_all(&parent)
            .and_then(|()| TempDir::with_prefix_in("xtask-", &parent))
            .with_context(|| format!("cannot make a directory in {}", parent.display()))
    }
}

/// Runs a Cargo command that compiles, and returns the programs that it built or found fresh.
pub fn executables(cargo: &mut Command) -> Result<Vec<Executable>> {
    let messages = cargo.arg("--message-format=json-render-diagnostics").read()?;
    let mut found = Vec::new();
    for line in messages.lines().filter(|line| line.starts_with('{')) {
        let message: Message = serde_json::from_str(line).context("cannot parse Cargo's output")?;
        if let (Some(Target { name }), Some(path)) = (message.target, message.executable) {
            found.push(Executable { name, path });
        }
    }
    Ok(found)
}

fn cargo() -> OsString {
    env::var_os("CARGO").unwrap_or_else(|| "cargo".into())
}
