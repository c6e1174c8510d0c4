//! Resolves host paths, and remembers the symbolic links on the way.

use std::{
    ffi::OsString,
    fs, io,
    path::{Component, Path, PathBuf},
};

pub use agentbox_core::plan::normalise;
use agentbox_core::sys;
use rustix::{
    fs::{FileType, Stat},
    io::Errno,
};

use crate::lookup::noted;

/// The kernel's own limit.
const MAX_LINKS: usize = 40;

pub struct Resolved {
    /// Absolute, and free of links.
    pub path: PathBuf,
    pub stat: Stat,
    /// Where each link that was followed lies.
    pub links: Vec<PathBuf>,
}

impl Resolved {
    pub fn file_type(&self) -> FileType {
        FileType::from_raw_mode(self.stat.st_mode)
    }
}

/// Resolves an absolute path that exists.
pub fn resolve(path: &Path) -> io::Result<Resolved> {
    let mut links = Vec::new();
    // One look-up shows that most paths have no link in them.
    if let Ok(stat) = sys::fs::open_exact(path).and_then(rustix::fs::fstat) {
        return Ok(Resolved { path: normalise(path), stat, links });
    }
    let (path, stat) = noted(path, walk(path, &mut links))?;
    Ok(Resolved { path, stat, links })
}

/// As `canonicalize`, for an absolute path, but with one look-up where there is no link in it.
pub fn real(path: &Path) -> io::Result<PathBuf> {
    let found = match sys::fs::open_exact(path) {
        // Most such paths are one link, and `canonicalize` would ask about every component.
        Err(Errno::LOOP) => match (path.parent(), fs::read_link(path)) {
            (Some(dir), Ok(target)) if sys::fs::open_exact(&dir.join(&target)).is_ok() => {
                Ok(normalise(&dir.join(target)))
            }
            _ => path.canonicalize(),
        },
        other => other.map(|_| normalise(path)).map_err(Into::into),
    };
    noted(path, found)
}

/// The links that `path` leads through, also if it leads nowhere.
pub fn links_on(path: &Path) -> Vec<PathBuf> {
    let mut links = Vec::new();
    // Failing to reach the end is an answer here.
    let _ = noted(path, walk(path, &mut links));
    links
}

/// Where `path` leads or, once what is missing has been made, would lead. With the links on the way.
pub fn destination(path: &Path) -> (PathBuf, Vec<PathBuf>) {
    // One look-up shows that most paths have no link in them.
    if !path.components().any(|part| part == Component::ParentDir)
        && matches!(sys::fs::open_exact(path), Ok(_) | Err(Errno::NOENT))
    {
        return (normalise(path), Vec::new());
    }
    let mut pending: Vec<OsString> = path.iter().rev().map(Into::into).collect();
    let (mut reached, mut links) = (PathBuf::from("/"), Vec::new());
    while let Some(part) = pending.pop() {
        reached = normalise(&reached.join(part));
        if links.len() < MAX_LINKS
            && let Ok(target) = noted(&reached, fs::read_link(&reached))
        {
            pending.extend(target.iter().rev().map(Into::into));
            links.push(reached.clone());
            reached.pop();
        }
    }
    (reached, links)
}

fn walk(path: &Path, links: &mut Vec<PathBuf>) -> io::Result<(PathBuf, Stat)> {
    let reversed = |path: &Path| -> Vec<OsString> { path.iter().rev().map(Into::into).collect() };
    let mut pending = reversed(path);
    let mut reached = PathBuf::from("/");
    let mut last_stat = None;
    while let Some(part) = pending.pop() {
        last_stat = None;
        if part == ".." {
            reached.pop();
        } else if part == "/" {
            reached = part.into();
        } else if part != "." {
            reached.push(part);
            let stat = rustix::fs::lstat(&reached)?;
            if FileType::from_raw_mode(stat.st_mode) != FileType::Symlink {
                last_stat = Some(stat);
                continue;
            }
            if links.len() == MAX_LINKS {
                return Err(Errno::LOOP.into());
            }
            pending.extend(reversed(&fs::read_link(&reached)?));
            links.push(reached.clone());
            reached.pop();
        }
    }
    let stat = last_stat.map_or_else(|| rustix::fs::lstat(&reached), Ok)?;
    Ok((reached, stat))
}

/// `path`, which lies at or beneath `from`, as it would lie beneath `to`.
pub fn rebase(path: &Path, from: &Path, to: &Path) -> PathBuf {
    to.components().chain(path.components().skip(from.components().count())).collect()
}

pub fn is_under_any(path: &Path, dirs: &[&str]) -> bool {
    dirs.iter().any(|dir| path.starts_with(dir))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn resolving_agrees_with_the_kernel_and_lists_links() {
        let dir = tempfile::tempdir().unwrap();
        let root = dir.path().canonicalize().unwrap();
        fs::create_dir_all(root.join("a/b")).unwrap();
        symlink("a/b", root.join("first")).unwrap();
        symlink(root.join("first/.."), root.join("second")).unwrap();

        let resolved = resolve(&root.join("second/./b")).unwrap();
        assert_eq!(resolved.path, root.join("second/b").canonicalize().unwrap());
        assert_eq!(resolved.links, [root.join("second"), root.join("first")]);
    }

    #[test]
    fn a_loop_of_links_ends() {
        let dir = tempfile::tempdir().unwrap();
        symlink("self", dir.path().join("self")).unwrap();
        let error = resolve(&dir.path().join("self")).err().unwrap();
        assert_eq!(error.raw_os_error(), Some(libc::ELOOP));
    }
}
