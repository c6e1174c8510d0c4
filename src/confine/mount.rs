//! Single mounts, made and attached by descriptor.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
};

use rustix::{
    fs::{FileType, fstat},
    mount::{
        FsMountFlags, FsOpenFlags, MountAttrFlags, MoveMountFlags, OpenTreeFlags, fsconfig_create,
        fsconfig_set_string, fsmount, fsopen, move_mount, open_tree,
    },
};

use crate::{
    error::{Error, Result, Step},
    plan::{Access, Bind, FileId},
    sys::fs::{Depth, open_exact, restrict_mount},
};

pub(super) const READ_ONLY: MountAttrFlags = MountAttrFlags::MOUNT_ATTR_RDONLY;
pub(super) const NO_EXEC: MountAttrFlags = MountAttrFlags::MOUNT_ATTR_NOEXEC;
pub(super) const NO_SUID: MountAttrFlags = MountAttrFlags::MOUNT_ATTR_NOSUID;
/// On every mount but those of devices.
pub(super) const INERT: MountAttrFlags = NO_SUID.union(MountAttrFlags::MOUNT_ATTR_NODEV);

/// A detached mount of a new file system.
pub(super) fn create(
    kind: &str,
    options: &[(&str, &str)],
    attributes: MountAttrFlags,
) -> io::Result<OwnedFd> {
    let context = fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
    for (key, value) in options {
        fsconfig_set_string(&context, *key, *value)?;
    }
    fsconfig_create(&context)?;
    Ok(fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, attributes)?)
}

/// A detached copy of what `place` refers to, with all that is mounted beneath it.
pub(super) fn clone_tree(place: impl AsFd) -> io::Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_EMPTY_PATH
        | OpenTreeFlags::AT_RECURSIVE;
    Ok(open_tree(place, c"", flags)?)
}

/// A detached copy of a bind's source, if that is still the file that the plan checked.
pub(super) fn clone_source(bind: &Bind) -> Result<OwnedFd> {
    let path = bind.source.display();
    let source = open_exact(&bind.source).step(format_args!("open {path}"))?;
    if let Some(checked) = bind.checked
        && FileId::from(&fstat(&source).step(format_args!("inspect {path}"))?) != checked
    {
        return Err(Error::setup(format!(
            "{path} was replaced while the sandbox was being set up"
        ))
        .with_remedy("run the command again"));
    }
    clone_tree(source).step(format_args!("share {path}"))
}

/// Makes a tree inert, private and perhaps read-only, to its last submount.
pub(super) fn restrict(
    tree: BorrowedFd,
    access: Access,
    id_map: Option<BorrowedFd>,
) -> io::Result<()> {
    let attributes = if access == Access::ReadOnly { INERT | READ_ONLY } else { INERT };
    restrict_mount(tree, attributes, Depth::Recursive, id_map)
}

pub(super) fn attach(tree: impl AsFd, place: impl AsFd) -> io::Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    Ok(move_mount(tree, c"", place, c"", flags)?)
}

pub(super) fn is_directory(fd: impl AsFd) -> io::Result<bool> {
    Ok(FileType::from_raw_mode(fstat(fd)?.st_mode) == FileType::Directory)
}

/// Mounts `place` over itself, read-only.
pub(super) fn seal_in_place(place: impl AsFd) -> io::Result<()> {
    let tree = clone_tree(&place)?;
    restrict(tree.as_fd(), Access::ReadOnly, None)?;
    attach(tree, place)
}

/// Covers `place` with an empty, read-only directory, or with the file `empty`.
pub(super) fn cover(place: impl AsFd, empty: impl AsFd) -> io::Result<()> {
    let cover = if is_directory(&place)? {
        create("tmpfs", &[("mode", "555")], INERT | NO_EXEC | READ_ONLY)?
    } else {
        let file = clone_tree(empty)?;
        restrict(file.as_fd(), Access::ReadOnly, None)?;
        file
    };
    attach(cover, place)
}
