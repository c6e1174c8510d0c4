//! Records of the cgroups that a run is about to create, so that a later run can reclaim them.
//!
//! A record is a file named like its cgroups. Its run holds a lock on it, which the kernel drops
//! however that run ends. The file holds `{"version": 1, "cgroups": [PATH, …]}`, parents first.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
};

use agentbox_core::{
    error::{Result, Step, unless_missing},
    sys::security::random,
};
use rustix::process::{Pid, test_kill_process};
use serde::{Deserialize, Serialize};

use crate::{dirs, files, text::hexadecimal};

const FORMAT_VERSION: u32 = 1;

/// After it, a name has its run's PID in six hexadecimal digits, and then random ones.
const PREFIX: &str = "agentbox-";

/// Beyond so many records, trying each one's lock would slow every start.
const MANY: usize = 32;

#[derive(Serialize, Deserialize)]
struct Content {
    version: u32,
    cgroups: Vec<PathBuf>,
}

pub(super) struct Record {
    name: String,
    path: PathBuf,
    file: File,
    cgroups: Vec<PathBuf>,
    is_removed: bool,
}

fn records_dir() -> io::Result<PathBuf> {
    let runtime = dirs::runtime();
    dirs::check_private(&runtime)?;
    Ok(runtime.join("runs"))
}

impl Record {
    pub(super) fn create() -> Result<Self> {
        Self::create_locked()
            .step(format_args!("record the run in {}", dirs::runtime().display()))
            .map_err(|error| {
                error.with_remedy("set XDG_RUNTIME_DIR to a writable directory of your own")
            })
    }

    fn create_locked() -> io::Result<Self> {
        dirs::create_private(&dirs::runtime())?;
        let dir = records_dir()?;
        dirs::create_private(&dir)?;
        let name = format!("{PREFIX}{:06x}{}", std::process::id(), hexadecimal(&random::<5>()?));
        let path = dir.join(&name);
        let (path, file) =
            files::create_locked(|| Ok((path.clone(), Some(File::create_new(&path)?))))?;
        Ok(Self { name, path, file, cgroups: Vec::new(), is_removed: false })
    }

    pub(super) fn name(&self) -> &str {
        &self.name
    }

    /// Must come before any of `cgroups` exists.
    pub(super) fn intend(&mut self, cgroups: Vec<PathBuf>) -> Result<()> {
        let content = Content { version: FORMAT_VERSION, cgroups };
        serde_json::to_vec(&content)
            .map_err(io::Error::from)
            .and_then(|json| self.file.write_all(&json))
            .step(format_args!("write {}", self.path.display()))?;
        self.cgroups = content.cgroups;
        Ok(())
    }

    pub(super) fn remove(mut self) -> io::Result<()> {
        self.is_removed = true;
        reclaim(&self.path, &self.cgroups)
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        if !self.is_removed {
            // On failure the record stays, and the next sweep tries again.
            let _ = reclaim(&self.path, &self.cgroups);
        }
    }
}

/// The record goes last, so that this can be cut short and repeated.
fn reclaim(record: &Path, cgroups: &[PathBuf]) -> io::Result<()> {
    cgroups.iter().rev().try_for_each(|cgroup| unless_missing(fs::remove_dir(cgroup)).map(drop))?;
    unless_missing(fs::remove_file(record)).map(drop)
}

/// Reclaims what killed runs have left. Whatever resists stays recorded for the next sweep.
pub fn sweep() {
    let Ok(records) = records_dir().and_then(fs::read_dir) else { return };
    let records: Vec<_> = records.flatten().collect();
    // Among many, each run looks at another sample, and at the rest only if that has a dead one.
    let stride = records.len().div_ceil(MANY);
    let is_alive = |first| records.iter().skip(first).step_by(stride).all(has_live_pid);
    if stride > 1 && random().is_ok_and(|it| is_alive(usize::from_ne_bytes(it) % stride)) {
        return;
    }
    // A PID may be another's by now. That record then waits for a sweep among fewer.
    for record in records.iter().filter(|it| records.len() <= MANY || !has_live_pid(it)) {
        let _ = sweep_one(&record.path());
    }
}

fn has_live_pid(record: &fs::DirEntry) -> bool {
    let name = record.file_name();
    let digits = name.to_str().and_then(|name| name.strip_prefix(PREFIX)?.get(..6));
    let pid = digits.and_then(|digits| Pid::from_raw(i32::from_str_radix(digits, 16).ok()?.max(0)));
    pid.is_some_and(|pid| test_kill_process(pid).is_ok())
}

fn sweep_one(path: &Path) -> io::Result<()> {
    let file = File::open(path)?;
    file.try_lock()?;
    // A run that died before its record was whole had created nothing.
    let cgroups = match serde_json::from_str::<Content>(&io::read_to_string(&file)?) {
        Ok(content) if content.version == FORMAT_VERSION => content.cgroups,
        Err(error) if error.is_eof() => Vec::new(),
        _ => return Ok(()),
    };
    let is_its_own = |cgroup: &PathBuf| cgroup.iter().any(|part| Some(part) == path.file_name());
    if cgroups.iter().all(is_its_own) { reclaim(path, &cgroups) } else { Ok(()) }
}
