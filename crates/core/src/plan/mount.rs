//! The operations that build a root file system.

use std::{
    os::unix::fs::MetadataExt,
    path::{Component, Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use super::{Ids, Label, Size};
use crate::text;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mount {
    /// An absolute path inside the sandbox.
    #[serde(with = "text::os")]
    pub target: PathBuf,
    #[serde(flatten)]
    pub kind: MountKind,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum MountKind {
    /// The root itself, in place of an empty one. It comes first, and ends up read-only unless the
    /// plan has a writable layer for it.
    Image(Bind),
    /// A directory of the image that stays writable, in a layer that ends with the sandbox. If it
    /// is missing, it is made for the command's user.
    Unsealed,
    Bind(Bind),
    Tmpfs(Tmpfs),
    /// The host's device of the same path, once it is known to have these numbers.
    Device {
        major: u32,
        minor: u32,
    },
    /// A new procfs, with the parts that reach the kernel masked or read-only.
    Proc,
    /// A new set of pseudo-terminals.
    Devpts,
    Directory,
    /// An empty file that cannot be opened.
    Closed,
    File {
        content: String,
    },
    /// A file that is not text.
    BinaryFile {
        base64: String,
    },
    /// A link, unless something is at the target already.
    Symlink {
        #[serde(with = "text::os")]
        to: PathBuf,
    },
    /// Covers what is at the target with an empty, read-only file or directory.
    Mask,
    /// Covers the file at the target with a link. Git follows it, also to replace the file.
    Redirect {
        #[serde(with = "text::os")]
        to: PathBuf,
    },
    /// Puts a layer that ends with the sandbox over the directory at the target.
    Layer {
        /// A program to add to it, by name and content.
        program: Option<(String, String)>,
        is_writable: bool,
    },
}

/// A host path, with everything mounted beneath it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bind {
    /// Free of symbolic links.
    #[serde(with = "text::os")]
    pub source: PathBuf,
    pub access: Access,
    /// The file that was checked. Mounting any other is an error.
    #[serde(skip)]
    pub checked: Option<FileId>,
    /// The owner whose files a root caller's command sees as its own. System directories have none.
    pub owner: Option<Ids>,
    /// Whether the command cannot do its job unless it acts as `owner`.
    #[serde(skip)]
    pub needs_owner: bool,
    /// Whether it keeps the command from changing something that the host would run or load. A guard is
    /// made of whatever is at its target by then, so the host may replace the file meanwhile.
    #[serde(rename = "guard", default, skip_serializing_if = "std::ops::Not::not")]
    pub is_guard: bool,
    /// Whether it is a home that lasts, in which other sandboxes may be at work.
    #[serde(rename = "home", default, skip_serializing_if = "std::ops::Not::not")]
    pub is_home: bool,
    /// Paths beneath the source that can be neither renamed nor removed, parents first.
    #[serde(with = "text::os::list", default, skip_serializing_if = "Vec::is_empty")]
    pub pins: Vec<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Access {
    #[serde(rename = "ro")]
    ReadOnly,
    #[serde(rename = "rw")]
    ReadWrite,
    /// Writable, but the changes go to a layer that ends with the sandbox.
    Private,
    /// Writable, but the changes go to the plan's [`ChangeSet`].
    #[serde(rename = "cow")]
    CopyOnWrite,
}

/// The change set that takes what the command writes to its workspace.
#[derive(Clone, Debug, Serialize)]
pub struct ChangeSet {
    pub name: Label,
    /// The source of a bind whose access is [`Access::CopyOnWrite`].
    #[serde(with = "text::os")]
    pub workspace: PathBuf,
    /// The set's directory, which holds [`Self::UPPER`] and [`Self::WORK`] once it has been made.
    pub directory: Bind,
    /// Whether it is applied when the sandbox ends, as on a tier that cannot write to the host.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub applies: bool,
    /// Host files that shape this run, and so could shape the next.
    #[serde(skip)]
    pub guarded: Vec<PathBuf>,
    /// The repository's metadata, if that lies outside the workspace and is copy-on-write too.
    #[serde(skip)]
    pub metadata: Option<PathBuf>,
}

impl ChangeSet {
    /// The directory of the set that takes the changes to [`Self::metadata`].
    pub const METADATA: &str = "git";
    /// The overlay's upper layer.
    pub const UPPER: &str = "upper";
    /// The overlay's scratch space.
    pub const WORK: &str = "work";

    pub fn new(name: Label, workspace: PathBuf, directory: Bind) -> Self {
        Self { name, workspace, directory, applies: false, guarded: Vec::new(), metadata: None }
    }

    pub fn upper(&self) -> PathBuf {
        self.directory.source.join(Self::UPPER)
    }

    /// The directory at which the paths of `metadata` start in their set. They keep the `.git` in
    /// them, by which a set knows git's files.
    pub fn base_of(metadata: &Path) -> &Path {
        let dot_git = metadata.ancestors().find(|dir| dir.ends_with(".git"));
        dot_git.unwrap_or(metadata).parent().unwrap_or(metadata)
    }

    /// For a host path that is copy-on-write: its set's directory within [`Self::directory`], and its
    /// path in that set.
    pub fn locate<'a>(&self, path: &'a Path) -> Option<(&'static Path, &'a Path)> {
        match self.metadata.as_ref().filter(|metadata| path.starts_with(metadata)) {
            Some(metadata) => {
                Some((Self::METADATA.as_ref(), path.strip_prefix(Self::base_of(metadata)).ok()?))
            }
            None => Some(("".as_ref(), path.strip_prefix(&self.workspace).ok()?)),
        }
    }

    /// Where the command's version of a host file is, if it has one.
    pub fn in_layer(&self, path: &Path) -> Option<PathBuf> {
        let (set, within) = self.locate(path)?;
        Some(self.directory.source.join(set).join(Self::UPPER).join(within))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct FileId {
    pub device: u64,
    pub inode: u64,
}

impl From<&rustix::fs::Stat> for FileId {
    fn from(stat: &rustix::fs::Stat) -> Self {
        Self { device: stat.st_dev, inode: stat.st_ino }
    }
}

impl From<&std::fs::Metadata> for FileId {
    fn from(meta: &std::fs::Metadata) -> Self {
        Self { device: meta.dev(), inode: meta.ino() }
    }
}

/// Scratch space that ends with the sandbox.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tmpfs {
    pub size: Size,
    pub mode: u32,
    pub exec: bool,
    pub access: Access,
}

impl Tmpfs {
    /// Scratch space that only the memory limit bounds.
    pub fn private_layer(memory: Size) -> Self {
        Self { size: memory, mode: 0o700, exec: true, access: Access::ReadWrite }
    }
}

impl Mount {
    pub fn new(target: impl Into<PathBuf>, kind: MountKind) -> Self {
        Self { target: target.into(), kind }
    }

    pub fn as_bind(&self) -> Option<&Bind> {
        match &self.kind {
            MountKind::Bind(bind) => Some(bind),
            _ => None,
        }
    }

    /// Whether it is a mount of its own, rather than something that is made on another.
    pub fn is_attached(&self) -> bool {
        !matches!(
            self.kind,
            MountKind::Directory
                | MountKind::Closed
                | MountKind::File { .. }
                | MountKind::BinaryFile { .. }
                | MountKind::Symlink { .. }
        )
    }

    /// What it takes from the host: a bind's path, or an image's.
    pub fn source(&self) -> Option<&Bind> {
        match &self.kind {
            MountKind::Bind(bind) | MountKind::Image(bind) => Some(bind),
            _ => None,
        }
    }
}

impl Bind {
    /// A read-only part of the host's system, seen as any unprivileged user sees it.
    pub fn system(source: impl Into<PathBuf>) -> Self {
        Self {
            source: source.into(),
            access: Access::ReadOnly,
            checked: None,
            owner: None,
            needs_owner: false,
            is_guard: false,
            is_home: false,
            pins: Vec::new(),
        }
    }

    pub fn is_writable(&self) -> bool {
        self.access == Access::ReadWrite
    }

    pub fn is_copy_on_write(&self) -> bool {
        self.access == Access::CopyOnWrite
    }
}

/// The directory on the host that takes the place of a private home and `/tmp` on the process tier.
#[derive(Debug)]
pub struct Scratch {
    pub dir: PathBuf,
    /// The caller's own home, beneath which the plan's mounts have their targets.
    pub hosts_home: PathBuf,
}

impl Scratch {
    pub fn home(&self) -> PathBuf {
        self.dir.join("home")
    }

    pub fn tmp(&self) -> PathBuf {
        self.dir.join("tmp")
    }
}

/// Removes `.` and `..` without looking at the file system.
pub fn normalise(path: &Path) -> PathBuf {
    let mut normal = PathBuf::new();
    for component in path.components() {
        match component {
            Component::CurDir => {}
            Component::ParentDir => drop(normal.pop()),
            other => normal.push(other),
        }
    }
    normal
}
