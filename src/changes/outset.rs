//! The little that is noted of a workspace before a run, where times alone would later mislead.

use std::{
    collections::VecDeque,
    ffi::OsStr,
    fs::File,
    io::Read,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use rustix::fs::{self, AtFlags, FileType, StatxFlags};

use super::{
    baseline::{AnyPath, Base, State},
    digests,
    tree::{Dir, Node, Time},
};

/// These keep the start from growing with the project.
const MAX_LISTED: usize = 64;
const MAX_ENTRIES: usize = 4096;

/// A directory with more subdirectories holds packages or objects, which nobody edits.
const MAX_BRANCHES: usize = 50;

/// The inodes of what is in the shallowest directories.
pub(super) fn inodes(workspace: &Path) -> Vec<(AnyPath, u64)> {
    let Ok(top) = Dir::at(workspace) else { return Vec::new() };
    let (mut found, mut pending) = (Vec::new(), VecDeque::from([PathBuf::new()]));
    let mut entries_left = MAX_ENTRIES;
    for _ in 0..MAX_LISTED {
        let Some(path) = pending.pop_front().filter(|_| entries_left > 0) else { break };
        let Ok(entries) = top.dir(&path).and_then(|dir| Ok(fs::Dir::new(dir.0)?)) else { continue };
        let mut branches = Vec::new();
        for entry in entries.map_while(Result::ok).take(entries_left.min(MAX_ENTRIES / 4)) {
            entries_left -= 1;
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            if name != "." && name != ".." {
                let is_dir = entry.file_type() == FileType::Directory;
                let list = if is_dir { &mut branches } else { &mut found };
                list.push((AnyPath(path.join(name)), entry.ino()));
            }
        }
        if branches.len() <= MAX_BRANCHES {
            pending.extend(branches.iter().map(|(path, _)| path.0.clone()));
        }
        found.append(&mut branches);
    }
    found
}

/// The workspace's git index. Git replaces it by a rename, so an open one stays as it was.
pub(super) struct Index {
    file: File,
    node: Node,
}

impl Index {
    pub(super) const PATH: &str = ".git/index";

    /// `None` unless there is one that has not changed since `began`.
    pub(super) fn hold(workspace: &Path, began: Time) -> Option<Self> {
        let file = Dir::at(workspace).ok()?.file(Self::PATH.as_ref()).ok()?;
        let node = look(&file)?;
        (!node.changed.is_since(began) && node.size <= digests::MAX_BYTES)
            .then_some(Self { file, node })
    }

    pub(super) fn into_base(self) -> Option<Base> {
        let mut content = Vec::new();
        (&self.file).take(self.node.size).read_to_end(&mut content).ok()?;
        look(&self.file).filter(|now| now.modified == self.node.modified)?;
        Some(Base::of(State::of(Some(&self.node), Some(digests::of_index(&content)?))))
    }
}

fn look(file: &File) -> Option<Node> {
    fs::statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::BASIC_STATS).ok().map(Node::from)
}
