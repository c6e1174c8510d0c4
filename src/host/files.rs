//! Replacing and deleting files of our own, where others may have had a hand in them.

use std::{
    ffi::{CString, OsString},
    fs::{self, File},
    io::{self, Write},
    os::fd::{AsFd, OwnedFd},
    path::Path,
};

use rustix::{
    fs::{AtFlags, CWD, Dir, Mode, OFlags, ResolveFlags, chmodat, openat, openat2, unlinkat},
    io::Errno,
    path::Arg,
};

use crate::{sys::security::random, text::hexadecimal};

/// A reader sees the old content or the new, and never a part.
pub(crate) fn replace(path: &Path, content: &[u8]) -> io::Result<()> {
    let mut name = OsString::from(format!(".{}-", hexadecimal(&random::<4>()?)));
    name.push(path.file_name().ok_or(io::ErrorKind::IsADirectory)?);
    let draft = path.with_file_name(name);
    let written = File::create_new(&draft).and_then(|mut file| file.write_all(content));
    written.and_then(|()| fs::rename(&draft, path)).inspect_err(|_| drop(fs::remove_file(&draft)))
}

/// Whether [`replace`] is writing it, or was when it was killed.
pub(crate) fn is_draft(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
}

pub(crate) fn remove_tree(path: &Path) -> io::Result<()> {
    remove_at(CWD, path)
}

pub(crate) fn names_in(dir: impl AsFd) -> io::Result<Vec<CString>> {
    let dir =
        openat(dir, c".", OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
    let names = Dir::new(dir)?.map(|entry| Ok(entry?.file_name().to_owned()));
    names
        .filter(|name| {
            !name.as_ref().is_ok_and(|name: &CString| [c".", c".."].contains(&name.as_c_str()))
        })
        .collect()
}

/// Deletes `name` and all beneath it, whatever their modes and however deep. It follows no link and
/// enters no mount.
pub(crate) fn remove_at(parent: impl AsFd, name: impl Arg + Copy) -> io::Result<()> {
    let Some(mut dir) = unlink_or_enter(&parent, name, ResolveFlags::empty())? else {
        return Ok(());
    };
    // What is left to do at each level, last of which is the directory that we are in. Going back
    // by `..` takes one descriptor at any depth.
    let mut levels = vec![names_in(&dir)?];
    while let Some(left) = levels.last_mut() {
        match left
            .last()
            .map(|name| unlink_or_enter(&dir, name.as_c_str(), ResolveFlags::NO_XDEV))
            .transpose()?
        {
            Some(Some(child)) => {
                levels.push(names_in(&child)?);
                dir = child;
            }
            Some(None) => drop(left.pop()),
            None => {
                levels.pop();
                if let Some(emptied) = levels.last_mut().and_then(Vec::pop) {
                    dir = openat(&dir, c"..", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
                    unlinkat(&dir, &emptied, AtFlags::REMOVEDIR)?;
                }
            }
        }
    }
    Ok(unlinkat(parent, name, AtFlags::REMOVEDIR)?)
}

fn unlink_or_enter(
    parent: impl AsFd,
    name: impl Arg + Copy,
    resolve: ResolveFlags,
) -> io::Result<Option<OwnedFd>> {
    match unlinkat(&parent, name, AtFlags::empty()) {
        Ok(()) | Err(Errno::NOENT) => Ok(None),
        Err(Errno::ISDIR) => {
            let dir = openat2(
                &parent,
                name,
                OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC,
                Mode::empty(),
                resolve,
            )?;
            chmodat(&parent, name, Mode::RWXU, AtFlags::empty())?;
            Ok(Some(dir))
        }
        Err(errno) => Err(errno.into()),
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::*;

    #[test]
    fn a_tree_goes_whatever_its_modes_and_spares_what_it_links_to() {
        let dir = tempfile::tempdir().unwrap();
        let (tree, spared) = (dir.path().join("tree"), dir.path().join("spared"));
        for path in [tree.join("a/b/c"), tree.join("d"), spared.join("canary")] {
            fs::create_dir_all(path).unwrap();
        }
        symlink(&spared, tree.join("a/b/link")).unwrap();
        fs::set_permissions(tree.join("a/b"), fs::Permissions::from_mode(0o0)).unwrap();
        remove_tree(&tree).unwrap();
        assert!(!tree.exists() && spared.join("canary").exists());
    }
}
