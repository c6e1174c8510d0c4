//! What a package says of its own origin: the version, the commit and the time.

use std::env;
use std::process::Command;

use anyhow::{Context as _, Result};

use crate::process::Run as _;
use crate::workspace::Workspace;

/// The start of 1980, for a tree with no history. Some tools take an earlier time for an error.
const UNDATED: u64 = 315_532_800;

pub struct Release {
    pub version: String,
    /// In words, to follow "built from".
    pub source: String,
    /// The time of every file: `$SOURCE_DATE_EPOCH`, or else the commit's.
    pub epoch: u64,
}

impl Release {
    pub fn describe(workspace: &Workspace) -> Result<Self> {
        let id = workspace.cargo().args(["pkgid", "--package", "agentbox"]).read()?;
        let version = id.trim_end().rsplit(['#', '@']).next().unwrap_or_default().to_owned();

        // A source archive has no history, and may have been unpacked in another project's.
        let git = |args: &[&str]| {
            let mut git = Command::new("git");
            git.arg("--no-optional-locks").args(args).current_dir(&workspace.root);
            let has_history = workspace.root.join(".git").exists();
            has_history.then(|| git.read().ok()).flatten().map(|text| text.trim().to_owned())
        };
        let is_changed = git(&["status", "--porcelain"]).is_some_and(|list| !list.is_empty());
        let source = match git(&["rev-parse", "HEAD"]) {
            Some(commit) if is_changed => format!("commit {commit}, with changes"),
            Some(commit) => format!("commit {commit}"),
            None => "a source tree with no history".to_owned(),
        };
        let epoch = env::var("SOURCE_DATE_EPOCH")
            .ok()
            .or_else(|| git(&["log", "-1", "--no-show-signature", "--format=%ct"]))
            .map_or(Ok(UNDATED), |seconds| seconds.parse())
            .context("SOURCE_DATE_EPOCH must be a number of seconds")?;
        Ok(Self { version, source, epoch })
    }

    /// The time, in a format of date(1).
    pub fn date(&self, format: &str) -> Result<String> {
        let mut date = Command::new("date");
        date.args(["--utc", &format!("--date=@{}", self.epoch), format]).env("LC_ALL", "C");
        Ok(date.read()?.trim_end().to_owned())
    }
}
