//! What the host had at each path of a set, as noted when the path was first seen there.

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
};

use rustix::fs::FileType;
use serde::{Deserialize, Serialize};

use super::{
    digests::STAGED,
    tree::{MODE_BITS, Node, Stamp},
};
use crate::{host::files, text};

pub(super) const FILE: &str = "baseline.json";

/// All that counts of a path. Times and owners do not.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum State {
    Absent,
    Directory {
        mode: u32,
    },
    /// The digest is left out where nothing depends on it, or the file cannot be read.
    File {
        mode: u32,
        size: u64,
        digest: Option<String>,
    },
    Link {
        size: u64,
        digest: Option<String>,
    },
    /// A FIFO, a socket or a device.
    Special,
}

impl State {
    pub(super) fn of(node: Option<&Node>, digest: Option<String>) -> Self {
        let Some(&Node { kind, mode, size, .. }) = node else { return Self::Absent };
        // The caches in a git index grow and shrink while it stages the same.
        let size = if digest.as_ref().is_some_and(|it| it.starts_with(STAGED)) { 0 } else { size };
        match kind {
            FileType::Directory => Self::Directory { mode: mode & MODE_BITS },
            FileType::RegularFile => Self::File { mode: mode & MODE_BITS, size, digest },
            FileType::Symlink => Self::Link { size, digest },
            _ => Self::Special,
        }
    }

    pub(super) fn is_dir(&self) -> bool {
        matches!(self, Self::Directory { .. })
    }

    pub(super) fn is_absent(&self) -> bool {
        *self == Self::Absent
    }

    /// The length of its content, if it has any.
    pub(super) fn size(&self) -> Option<u64> {
        match self {
            Self::File { size, .. } | Self::Link { size, .. } => Some(*size),
            _ => None,
        }
    }

    pub(super) fn digest(&self) -> Option<&String> {
        match self {
            Self::File { digest, .. } | Self::Link { digest, .. } => digest.as_ref(),
            _ => None,
        }
    }
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Base {
    /// `None` if the user had changed it before it could be noted.
    pub state: Option<State>,
    /// Of a file that had this state, which so need not be read again.
    pub stamp: Option<Stamp>,
    /// Of a directory that has been at this path since the run began.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub inode: Option<u64>,
    /// Whether all that the host had in this directory has been noted, as for one that is deleted.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_listed: bool,
}

impl Base {
    pub(super) fn of(state: State) -> Self {
        Self { state: Some(state), ..Self::default() }
    }
}

#[derive(Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Baseline {
    /// Whether the run has ended, so that any other path is the user's doing.
    pub is_complete: bool,
    /// Whether an `apply` has begun, and so may have left a draft in the workspace.
    pub is_applying: bool,
    #[serde(with = "by_path")]
    pub paths: BTreeMap<PathBuf, Base>,
}

impl Baseline {
    pub(super) fn load(set: &Path) -> io::Result<Self> {
        match fs::read(set.join(FILE)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Self::default()),
            // What a power cut leaves. The files' times still tell what the user has changed.
            Ok(content) if content.is_empty() => Ok(Self::default()),
            content => Ok(serde_json::from_slice(&content?)?),
        }
    }

    pub(super) fn save(&self, set: &Path) -> io::Result<()> {
        files::replace(&set.join(FILE), &serde_json::to_vec(self)?)
    }
}

/// A path that need not be UTF-8, in JSON.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct AnyPath(#[serde(with = "text::os")] pub PathBuf);

/// As a list of pairs, since a key in JSON can only be a string.
mod by_path {
    use serde::{Deserializer, Serializer};

    use super::{AnyPath, BTreeMap, Base, Deserialize, PathBuf};

    type Paths = BTreeMap<PathBuf, Base>;

    pub(super) fn serialize<S: Serializer>(paths: &Paths, to: S) -> Result<S::Ok, S::Error> {
        to.collect_seq(paths.iter().map(|(path, base)| (AnyPath(path.clone()), base)))
    }

    pub(super) fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Paths, D::Error> {
        let pairs = Vec::<(AnyPath, Base)>::deserialize(from)?;
        Ok(pairs.into_iter().map(|(path, base)| (path.0, base)).collect())
    }
}
