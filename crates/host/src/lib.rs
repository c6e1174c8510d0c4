//! Facts about the host and the caller, from which a policy becomes a plan.

pub mod accounts;
pub mod cgroup;
pub mod dirs;
pub mod files;
pub mod lookup;
pub mod modules;
pub mod overlay;
pub mod own_program;
pub mod paths;
pub mod privileges;
pub mod processes;
pub mod programs;
pub mod proxy;
pub mod registries;
pub mod secrets;
pub mod space;
pub mod stdio;
pub mod subordinate_ids;
pub mod subprocess;
pub mod system;
pub mod text;
pub mod tls;
pub mod toolchains;

use std::{
    env, fs,
    io::Read,
    path::{Path, PathBuf},
    sync::OnceLock,
};

use agentbox_core::plan::{Ids, Mount};
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};

use self::accounts::Accounts;

/// The home of a caller who has none, or whose home is part of the system.
pub const FALLBACK_HOME: &str = "/home/sandbox";

/// Who calls, and from where.
pub struct Host {
    pub caller: Ids,
    pub accounts: Accounts,
    /// `$HOME`, as the caller spells it.
    pub home: PathBuf,
    /// The same directory, free of symbolic links.
    pub real_home: PathBuf,
    /// The homes whose secrets matter: that one, the account's own, and the one that holds the
    /// current directory, which is another user's when root calls through `sudo`.
    pub homes: Vec<PathBuf>,
    /// Absent if the directory has been removed.
    pub cwd: Option<PathBuf>,
    /// Filled by [`Self::system_mounts`].
    pub system: OnceLock<Vec<Mount>>,
}

impl Host {
    pub fn observe() -> Self {
        let caller = Ids {
            uid: rustix::process::geteuid().as_raw(),
            gid: rustix::process::getegid().as_raw(),
        };
        let accounts = Accounts::read();
        let usable = |path: &PathBuf| {
            // Service accounts have homes such as /bin and /dev/null.
            let is_system = paths::is_under_any(path, &["/dev/null", "/proc", "/sys"])
                || path == Path::new("/dev")
                || paths::is_under_any(path, system::PROGRAM_DIRS)
                    && (path.components().count() <= 3 || !path.is_dir());
            path.is_absolute() && path.parent().is_some() && !is_system
        };
        let own = accounts.by_uid(caller.uid).map(|account| account.home).filter(usable);
        let home = env::var_os("HOME")
            .map(|home| paths::normalise(Path::new(&home)))
            .filter(usable)
            .or_else(|| own.clone())
            .unwrap_or_else(|| FALLBACK_HOME.into());
        let real_home = paths::real(&home).ok().filter(usable).unwrap_or_else(|| home.clone());
        let cwd = env::current_dir().ok();
        let homes = homes(&real_home, own, cwd.as_deref());
        Self { caller, accounts, home, real_home, homes, cwd, system: OnceLock::new() }
    }

    /// [`system::mounts`], looked up once.
    pub fn system_mounts(&self) -> &[Mount] {
        self.system.get_or_init(system::mounts)
    }

    pub fn is_root(&self) -> bool {
        self.caller.uid == 0
    }
}

fn homes(real_home: &Path, own: Option<PathBuf>, cwd: Option<&Path>) -> Vec<PathBuf> {
    let around_cwd =
        cwd.and_then(|cwd| cwd.ancestors().find(|dir| dir.parent() == Some(Path::new("/home"))));
    let mut homes = vec![real_home.to_owned()];
    for home in own.into_iter().chain(around_cwd.map(Path::to_owned)) {
        if !homes.contains(&home) {
            homes.extend(paths::real(&home));
        }
    }
    homes
}

/// Reads a file that a sandbox may have left: not if it is a FIFO or device, or over `limit` bytes.
pub fn read_untrusted(path: &Path, limit: u64) -> Option<Vec<u8>> {
    let size = lookup::metadata(path).filter(|meta| meta.is_file() && meta.len() <= limit)?.len();
    // A link through `/proc` could lead out of the root, by way of a descriptor of ours.
    let file = open_untrusted(path, ResolveFlags::NO_MAGICLINKS)?;
    let mut content = Vec::with_capacity(size.try_into().unwrap_or(0));
    lookup::noted(path, file.take(limit).read_to_end(&mut content)).ok().map(|_| content)
}

/// As [`read_untrusted`], for a path that has been checked, and must not have gained a link since.
pub fn read_exact(path: &Path, limit: u64) -> Option<(Vec<u8>, fs::Metadata)> {
    let file = open_untrusted(path, ResolveFlags::NO_SYMLINKS)?;
    let meta = lookup::noted(path, file.metadata())
        .ok()
        .filter(|meta| meta.is_file() && meta.len() <= limit)?;
    let mut content = Vec::new();
    lookup::noted(path, file.take(limit).read_to_end(&mut content)).ok().map(|_| (content, meta))
}

fn open_untrusted(path: &Path, resolve: ResolveFlags) -> Option<fs::File> {
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    lookup::noted(path, openat2(CWD, path, flags, Mode::empty(), resolve)).ok().map(Into::into)
}

/// The running kernel's major and minor version.
pub fn kernel_version() -> (u32, u32) {
    let uname = rustix::system::uname();
    let release = uname.release().to_string_lossy();
    let mut numbers =
        release.split(|c: char| !c.is_ascii_digit()).map(|part| part.parse().unwrap_or(0));
    (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0))
}

/// Who the caller is outside its user namespace, by the text of its `uid_map`.
pub(crate) fn outer_uid(map: &str) -> u32 {
    let uid = rustix::process::geteuid().as_raw();
    let through = |line: &str| {
        let [inside, outside, size] =
            line.split_whitespace().map(str::parse::<u32>).collect::<Result<Vec<_>, _>>().ok()?[..]
        else {
            return None;
        };
        uid.checked_sub(inside).filter(|&offset| offset < size).map(|offset| outside + offset)
    };
    map.lines().find_map(through).unwrap_or(uid)
}

/// Whether the caller is root to the kernel, and not only in a user namespace.
pub fn is_real_root() -> bool {
    // The kernel gives its first user namespace this number.
    const INITIAL: u64 = 0xefff_fffd;
    rustix::process::geteuid().is_root()
        && rustix::fs::stat("/proc/self/ns/user")
            .map_or(true, |namespace| namespace.st_ino == INITIAL)
}
