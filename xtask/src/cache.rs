//! Keeps unpacked packages in the user's cache directory, where every checkout finds them.

use std::env;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, ensure};
use tempfile::TempDir;

pub struct Cache {
    root: PathBuf,
}

impl Cache {
    pub fn open() -> Result<Self> {
        let configured = env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
        let base = configured
            .filter(|path| path.is_absolute())
            .or_else(|| Some(env::home_dir()?.join(".cache")))
            .context("there is no cache directory; set HOME or XDG_CACHE_HOME")?;
        let root = base.join("agentbox-xtask");
        fs::create_dir_all(&root).with_context(|| format!("cannot create {}", root.display()))?;
        Ok(Self { root })
    }

    /// Returns the directory `name`. Unless it `is_usable`, `fill` makes it anew first, out of
    /// sight, so that an interrupted download never passes for a whole one.
    pub fn entry(
        &self,
        name: &str,
        is_usable: impl Fn(&Path) -> bool,
        fill: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<PathBuf> {
        let lock = File::open(&self.root)?;
        lock.lock().with_context(|| format!("cannot lock {}", self.root.display()))?;

        let entry = self.root.join(name);
        if !is_usable(&entry) {
            let draft = TempDir::with_prefix_in("draft-", &self.root)?;
            fill(draft.path())?;
            ensure!(is_usable(draft.path()), "{name} does not work after unpacking");
            if entry.exists() {
                fs::remove_dir_all(&entry)?;
            }
            fs::rename(draft.keep(), &entry)?;
            eprintln!("xtask: unpacked {}", entry.display());
        }
        Ok(entry)
    }
}
