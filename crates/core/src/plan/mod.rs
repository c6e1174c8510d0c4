//! A sandbox as plain data: validated, in order, and with no defaults left.

pub mod filter;
pub mod image;
mod label;
mod mount;
mod network;
pub mod peer;
mod protection;
pub mod reference;
mod remainder;
pub mod rule;
pub mod trust;
mod units;
mod updates;

use std::{
    collections::BTreeMap,
    ffi::{OsStr, OsString},
    path::{Path, PathBuf},
    sync::Arc,
};

use serde::{Deserialize, Serialize};

pub use self::{
    label::Label,
    mount::{Access, Bind, ChangeSet, FileId, Mount, MountKind, Scratch, Tmpfs, normalise},
    network::{AuditLog, Network, NetworkLevel, Pin, Published, Secret},
    protection::{Autoloaded, ConfigCopy, Git, Reader, WatchedPaths, Workspace},
    remainder::Remainder,
    units::{Cpus, Period, Size},
    updates::{ReplacedSecret, Updates},
};
use crate::text;

/// Defines an enum whose variants are words that users write, in any letter case.
#[macro_export]
macro_rules! keywords {
    (
        $(#[$meta:meta])* $name:ident as $noun:literal {
            $($(#[$variant_meta:meta])* $variant:ident = $word:literal,)+
        }
    ) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $name {
            $($(#[$variant_meta])* $variant,)+
        }

        impl $name {
            pub const WORDS: &[&str] = &[$($word),+];
        }

        impl std::str::FromStr for $name {
            type Err = $crate::error::Error;

            fn from_str(text: &str) -> $crate::error::Result<Self> {
                match text.trim().to_ascii_lowercase().as_str() {
                    $($word => Ok(Self::$variant),)+
                    _ => Err($crate::error::Error::input(format!("`{text}` is not {}", $noun))
                        .with_remedy(format!("use {}", $crate::text::alternatives(Self::WORDS)))),
                }
            }
        }

        $crate::plan::serde_as_text!($name, |it| $name::WORDS[*it as usize]);
    };
}

/// Implements serde for a type through its `Display` and `FromStr`, and `Display` too if it is told
/// what to show.
#[macro_export]
macro_rules! serde_as_text {
    ($name:ident, |$value:pat_param| $shown:expr) => {
        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                let $value = self;
                write!(f, "{}", $shown)
            }
        }

        $crate::plan::serde_as_text!($name);
    };
    ($name:ident) => {
        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                $crate::plan::parse_scalar(from)
            }
        }
    };
}

pub use keywords;
pub use serde_as_text;

/// Parses a string or a number, so that `timeout = 90` means what `timeout = "90"` does.
pub fn parse_scalar<'de, D, T>(deserializer: D) -> Result<T, D::Error>
where
    D: serde::Deserializer<'de>,
    T: std::str::FromStr<Err = crate::error::Error>,
{
    use serde::de::Error;

    struct Scalar<T>(std::marker::PhantomData<T>);

    impl<T: std::str::FromStr<Err = crate::error::Error>> serde::de::Visitor<'_> for Scalar<T> {
        type Value = T;

        fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            f.write_str("a string or a number")
        }

        fn visit_str<E: Error>(self, text: &str) -> Result<T, E> {
            text.parse().map_err(E::custom)
        }

        fn visit_i64<E: Error>(self, number: i64) -> Result<T, E> {
            self.visit_str(&number.to_string())
        }

        fn visit_u64<E: Error>(self, number: u64) -> Result<T, E> {
            self.visit_str(&number.to_string())
        }

        fn visit_f64<E: Error>(self, number: f64) -> Result<T, E> {
            self.visit_str(&number.to_string())
        }
    }

    deserializer.deserialize_any(Scalar(std::marker::PhantomData))
}

keywords! {
    /// The kind of boundary around the command.
    #[derive(Default)]
    Tier as "a tier" {
        Process = "process",
        #[default]
        Container = "container",
        Gvisor = "gvisor",
        Firecracker = "firecracker",
    }
}

keywords! {
    /// A kind of namespace that the sandbox gets for itself.
    Namespace as "a namespace" {
        User = "user",
        Mount = "mount",
        Network = "network",
        Pid = "pid",
        Ipc = "ipc",
        Uts = "uts",
        Cgroup = "cgroup",
        Time = "time",
    }
}

impl Namespace {
    pub const ALL: [Self; 8] = [
        Self::User,
        Self::Mount,
        Self::Network,
        Self::Pid,
        Self::Ipc,
        Self::Uts,
        Self::Cgroup,
        Self::Time,
    ];

    pub const OF_A_SANDBOX: [Self; 7] =
        [Self::User, Self::Mount, Self::Network, Self::Pid, Self::Ipc, Self::Uts, Self::Cgroup];

    /// Its name in `/proc/PID/ns`.
    pub fn file_name(self) -> String {
        match self {
            Self::Mount => "mnt".to_owned(),
            Self::Network => "net".to_owned(),
            other => other.to_string(),
        }
    }
}

keywords! {
    /// A resource that `setrlimit` limits, by Docker's name for it.
    Resource as "a resource limit" {
        AddressSpace = "as",
        Core = "core",
        Cpu = "cpu",
        Data = "data",
        FileSize = "fsize",
        Locks = "locks",
        MemoryLock = "memlock",
        MessageQueue = "msgqueue",
        Nice = "nice",
        OpenFiles = "nofile",
        Processes = "nproc",
        Resident = "rss",
        RealtimePriority = "rtprio",
        RealtimeTime = "rttime",
        PendingSignals = "sigpending",
        Stack = "stack",
    }
}

impl Resource {
    pub fn kernel_name(self) -> rustix::process::Resource {
        use rustix::process::Resource as Kernel;
        match self {
            Self::AddressSpace => Kernel::As,
            Self::Core => Kernel::Core,
            Self::Cpu => Kernel::Cpu,
            Self::Data => Kernel::Data,
            Self::FileSize => Kernel::Fsize,
            Self::Locks => Kernel::Locks,
            Self::MemoryLock => Kernel::Memlock,
            Self::MessageQueue => Kernel::Msgqueue,
            Self::Nice => Kernel::Nice,
            Self::OpenFiles => Kernel::Nofile,
            Self::Processes => Kernel::Nproc,
            Self::Resident => Kernel::Rss,
            Self::RealtimePriority => Kernel::Rtprio,
            Self::RealtimeTime => Kernel::Rttime,
            Self::PendingSignals => Kernel::Sigpending,
            Self::Stack => Kernel::Stack,
        }
    }
}

/// The version of the JSON that `--dry-run` prints.
pub const FORMAT_VERSION: u32 = 1;

/// Everything that a tier needs to start a sandbox, whatever front end asked for it.
///
/// Each tier's `check` names every field, so a new one does not compile until all four have said
/// whether they hold it.
#[derive(Debug, Serialize)]
pub struct Plan {
    pub version: u32,
    pub tier: Tier,
    /// Refuse to run unless every layer has its first-choice mechanism.
    pub strict: bool,
    /// Observe refused accesses to files too.
    pub explain: bool,
    /// For a sandbox that stays and takes calls, how long. Its process then has no arguments.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lifetime: Option<Period>,
    pub process: Process,
    pub namespaces: Vec<Namespace>,
    pub hostname: String,
    /// The root file system, in the order in which it is built. Landlock's rules follow from it.
    pub mounts: Vec<Mount>,
    #[serde(rename = "change_set", skip_serializing_if = "Option::is_none")]
    pub recording: Option<ChangeSet>,
    #[serde(skip_serializing_if = "image::RootLayers::is_empty")]
    pub root_layers: image::RootLayers,
    /// What the first mount shows, if that is an image. Held so that nobody removes it.
    #[serde(skip)]
    pub image: Option<Arc<image::ImageRoot>>,
    /// The lock on a home that lasts, held for the same reason.
    #[serde(skip)]
    pub home_lock: Option<std::fs::File>,
    #[serde(skip)]
    pub workspace: Option<Workspace>,
    #[serde(skip)]
    pub audit: WatchedPaths,
    #[serde(skip)]
    pub git: Git,
    /// Whether the toolchains on the caller's `PATH` are among the mounts.
    #[serde(skip)]
    pub has_toolchains: bool,
    /// The paths that the policy hides, also those that no grant would show.
    #[serde(skip)]
    pub hidden: Vec<PathBuf>,
    pub limits: Limits,
    /// Only on the process tier.
    #[serde(skip)]
    pub scratch: Option<Scratch>,
    pub seccomp: Seccomp,
    pub network: Network,
    /// Where the plan differs from what the caller may expect.
    pub warnings: Vec<String>,
}

impl Plan {
    /// One that has nothing but its process and limits yet.
    pub fn bare(process: Process, limits: Limits) -> Self {
        Self {
            version: FORMAT_VERSION,
            tier: Tier::Container,
            strict: false,
            explain: false,
            has_toolchains: false,
            lifetime: None,
            process,
            namespaces: Vec::new(),
            hostname: String::new(),
            mounts: Vec::new(),
            recording: None,
            root_layers: image::RootLayers::default(),
            image: None,
            home_lock: None,
            hidden: Vec::new(),
            workspace: None,
            audit: WatchedPaths::default(),
            git: Git::default(),
            limits,
            scratch: None,
            seccomp: Seccomp::default(),
            network: Network::default(),
            warnings: Vec::new(),
        }
    }

    /// What `init` is to run, unless the sandbox stays and takes calls.
    pub fn invocation(&self) -> Option<Invocation> {
        self.lifetime.is_none().then(|| self.process.invocation())
    }

    /// The mounts that take something back from a grant.
    pub fn protections(&self) -> impl Iterator<Item = &Mount> {
        self.mounts.iter().filter(|mount| {
            matches!(mount.kind, MountKind::Mask | MountKind::Redirect { .. })
                || mount.as_bind().is_some_and(|bind| bind.is_guard)
        })
    }

    /// Where a home that lasts is mounted, if there is one.
    pub fn lasting_home(&self) -> Option<&Mount> {
        self.mounts.iter().find(|mount| mount.as_bind().is_some_and(|bind| bind.is_home))
    }

    /// What lies on the file system at `dir` itself, with no other mount in between.
    pub fn mounts_on<'a>(&'a self, dir: &Path) -> Vec<&'a Mount> {
        let beneath =
            || self.mounts.iter().filter(|it| it.target.starts_with(dir) && it.target != dir);
        let mut attached = BTreeMap::new();
        for mount in beneath().filter(|mount| mount.is_attached()) {
            attached.entry(mount.target.as_path()).or_insert(mount);
        }
        let is_outermost = |mount: &&Mount| {
            let mut around = mount.target.ancestors().filter_map(|dir| attached.get(dir));
            around.all(|other| std::ptr::eq(*other, *mount))
        };
        beneath().filter(is_outermost).collect()
    }

    pub fn has_protections(&self) -> bool {
        !self.hidden.is_empty() || self.protections().next().is_some()
    }

    pub fn has_writable_root(&self) -> bool {
        self.root_layers.writable.is_some()
    }

    /// Whether anything that the command writes is for the host to use. A writable root is not.
    pub fn writes_to_host(&self) -> bool {
        self.recording.is_some()
            || self.scratch.is_some()
            || self.mounts.iter().filter_map(Mount::as_bind).any(Bind::is_writable)
    }
}

/// The five sets of `capabilities(7)`, as masks. Serialises as the names in the bounding set.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Capabilities {
    pub bounding: u64,
    pub effective: u64,
    pub permitted: u64,
    pub inheritable: u64,
    pub ambient: u64,
}

impl Capabilities {
    /// The same in every set, so that they survive `execve` and nothing can add to them.
    pub fn uniform(mask: u64) -> Self {
        Self { bounding: mask, effective: mask, permitted: mask, inheritable: mask, ambient: mask }
    }

    pub fn names(self) -> Vec<String> {
        if self.bounding == 0 {
            return Vec::new();
        }
        let held =
            caps::all().into_iter().filter(|capability| self.bounding & capability.bitmask() != 0);
        let mut names: Vec<_> = held.map(|capability| capability.to_string()).collect();
        names.sort();
        names
    }
}

impl Serialize for Capabilities {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.names().serialize(serializer)
    }
}

#[derive(Debug, Default, Serialize)]
pub struct Process {
    #[serde(serialize_with = "text::os::serialize_list")]
    pub args: Vec<OsString>,
    /// `NAME=VALUE`, each name once.
    #[serde(serialize_with = "text::os::serialize_list")]
    pub env: Vec<OsString>,
    #[serde(with = "text::os")]
    pub cwd: PathBuf,
    /// The ids inside the sandbox.
    pub user: Ids,
    /// Supplementary groups, which only a sandbox with a range of ids has.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub groups: Vec<u32>,
    pub capabilities: Capabilities,
    pub rlimits: Vec<Rlimit>,
    #[serde(skip)]
    pub attributes: Attributes,
}

/// What a process may be given beyond its ids and limits. The default is a sandbox's.
#[derive(Debug, Default)]
pub struct Attributes {
    /// With this, set-up runs as root and changes to the process's ids last, and uid 0 has its
    /// usual meaning.
    pub user_setup: Option<UserSetup>,
    pub may_gain_privileges: bool,
    pub apparmor_profile: Option<String>,
    pub selinux_label: Option<String>,
}

impl Attributes {
    /// Only `execve` puts a profile or a label into effect. Whatever acts for the command without
    /// one keeps the caller's, and so would reach files that the command cannot.
    pub fn is_labelled(&self) -> bool {
        self.apparmor_profile.is_some() || self.selinux_label.is_some()
    }
}

#[derive(Debug)]
pub struct UserSetup {
    pub groups: Vec<u32>,
    pub umask: u32,
}

/// The part of a process in which calls into one sandbox may differ.
#[derive(Clone, Serialize, Deserialize)]
pub struct Invocation {
    #[serde(with = "text::os::list")]
    pub args: Vec<OsString>,
    #[serde(with = "text::os::list")]
    pub env: Vec<OsString>,
    #[serde(with = "text::os")]
    pub cwd: PathBuf,
    /// These two can differ only in a sandbox that has a range of ids.
    pub user: Ids,
    pub groups: Vec<u32>,
}

impl Process {
    pub fn invocation(&self) -> Invocation {
        Invocation {
            args: self.args.clone(),
            env: self.env.clone(),
            cwd: self.cwd.clone(),
            user: self.user,
            groups: self.groups.clone(),
        }
    }

    /// Adds `NAME=VALUE`, unless the name has a value already.
    pub fn set_default(&mut self, variable: OsString) {
        if !self.env.iter().any(|known| variable_name(known) == variable_name(&variable)) {
            self.env.push(variable);
        }
    }
}

/// The name in `NAME=VALUE`.
pub fn variable_name(variable: &OsStr) -> &[u8] {
    variable.as_encoded_bytes().split(|&byte| byte == b'=').next().unwrap_or_default()
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ids {
    pub uid: u32,
    pub gid: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rlimit {
    pub resource: Resource,
    pub soft: u64,
    pub hard: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    /// Memory and swap together.
    pub memory: Size,
    pub cpus: Cpus,
    /// Processes and threads of the command. The reaper comes on top.
    pub pids: u32,
    pub timeout: Period,
    pub stop_timeout: Period,
    /// How much of each captured stream is kept.
    pub max_output: Size,
    /// The most that the change set may hold, and each private layer.
    pub disk: Size,
}

impl Limits {
    /// A private layer lies in memory, so both limits bound it.
    pub fn private_layer(&self) -> Tmpfs {
        Tmpfs::private_layer(self.memory.min(self.disk))
    }
}

/// What follows the fixed floor in the command's system call filter.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Seccomp {
    /// A user's profile, in place of the default allow-list.
    pub profile: Option<filter::Filter>,
    /// Calls that are allowed whatever the allow-list or profile says.
    pub allow: Vec<AllowedCall>,
}

impl Seccomp {
    /// As a result's `enforced` names it.
    pub fn name(&self) -> &'static str {
        if self.profile.is_some() { "profile" } else { "default" }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AllowedCall {
    pub name: String,
    /// Allows the call only with this first argument, such as one family for `socket`.
    pub first_argument: Option<u32>,
}
