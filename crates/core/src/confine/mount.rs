//! Single mounts, made and attached by descriptor.

use std::{
    ffi::OsStr,
    fs::File,
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::Path,
};

use rustix::{
    fs::{FileType, Mode, OFlags, fstat, mkdirat, openat},
    mount::{
        FsMountFlags, FsOpenFlags, MountAttrFlags, MoveMountFlags, OpenTreeFlags, fsconfig_create,
        fsconfig_set_flag, fsconfig_set_string, fsmount, fsopen, move_mount, open_tree,
    },
    process::fchdir,
};

use crate::{
    error::{Error, Result, Step},
    plan::{Access, Bind, FileId},
    sys::fs::{Depth, open_exact, open_handle, path_of, restrict_mount},
};

pub const READ_ONLY: MountAttrFlags = MountAttrFlags::MOUNT_ATTR_RDONLY;
pub const NO_EXEC: MountAttrFlags = MountAttrFlags::MOUNT_ATTR_NOEXEC;
pub(super) const NO_SUID: MountAttrFlags = MountAttrFlags::MOUNT_ATTR_NOSUID;
/// On every mount but those of devices.
pub const NOSUID_NODEV: MountAttrFlags = NO_SUID.union(MountAttrFlags::MOUNT_ATTR_NODEV);

/// A detached mount of a new file system. An option with an empty value is a flag.
pub fn create(
    kind: &str,
    options: &[(&str, &str)],
    attributes: MountAttrFlags,
) -> io::Result<OwnedFd> {
    let context = fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
    for (key, value) in options {
        if value.is_empty() {
            fsconfig_set_flag(&context, *key)
        } else {
            fsconfig_set_string(&context, *key, *value)
        }?;
    }
    fsconfig_create(&context)?;
    Ok(fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, attributes)?)
}

/// A detached copy of what `place` refers to, with all that is mounted beneath it.
pub fn clone_tree(place: impl AsFd) -> io::Result<OwnedFd> {
    clone_to_depth(place, Depth::Recursive)
}

pub fn clone_to_depth(place: impl AsFd, depth: Depth) -> io::Result<OwnedFd> {
    let mut flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_EMPTY_PATH;
    flags.set(OpenTreeFlags::AT_RECURSIVE, matches!(depth, Depth::Recursive));
    Ok(open_tree(place, c"", flags)?)
}

/// The host's node at `path`, if it is the device that it should be.
pub fn open_device(path: &Path, kind: FileType, numbers: u64) -> io::Result<OwnedFd> {
    let node = open_exact(path)?;
    let stat = fstat(&node)?;
    if FileType::from_raw_mode(stat.st_mode) != kind || stat.st_rdev != numbers {
        return Err(io::Error::other("it is not the device that it should be"));
    }
    Ok(node)
}

/// A detached copy of a node of the host's. The device can be written, but not its mode or owner.
pub fn clone_device(node: impl AsFd) -> io::Result<OwnedFd> {
    let copy = clone_tree(node)?;
    restrict_mount(copy.as_fd(), READ_ONLY, Depth::Top, None)?;
    Ok(copy)
}

/// A detached copy of a bind's source, if that is still the file that the plan checked.
pub fn clone_source(bind: &Bind) -> Result<OwnedFd> {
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

/// Makes a tree `nosuid`, `nodev`, private and perhaps read-only, to its last submount.
pub fn restrict(tree: BorrowedFd, access: Access, id_map: Option<BorrowedFd>) -> io::Result<()> {
    let attributes =
        if access == Access::ReadWrite { NOSUID_NODEV } else { NOSUID_NODEV | READ_ONLY };
    restrict_mount(tree, attributes, Depth::Recursive, id_map)
}

pub fn attach(tree: impl AsFd, place: impl AsFd) -> io::Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    Ok(move_mount(tree, c"", place, c"", flags)?)
}

/// As [`attach`], on the entry `name` of `dir`.
pub(super) fn attach_at(tree: impl AsFd, dir: impl AsFd, name: &OsStr) -> io::Result<()> {
    Ok(move_mount(tree, c"", dir, name, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?)
}

pub fn is_directory(fd: impl AsFd) -> io::Result<bool> {
    Ok(FileType::from_raw_mode(fstat(fd)?.st_mode) == FileType::Directory)
}

/// Mounts `place` over itself, read-only.
pub fn seal_in_place(place: impl AsFd) -> io::Result<()> {
    let tree = clone_tree(&place)?;
    restrict(tree.as_fd(), Access::ReadOnly, None)?;
    attach(tree, place)
}

/// The name of the empty file among a root's covers.
pub const EMPTY: &str = "empty";

/// Covers a directory with an empty, read-only one, and a file with the entry `name` of `covers`.
pub fn cover(place: impl AsFd, covers: impl AsFd, name: &OsStr) -> io::Result<()> {
    let cover = if is_directory(&place)? {
        create("tmpfs", &[("mode", "555")], NOSUID_NODEV | NO_EXEC | READ_ONLY)?
    } else {
        let file = clone_tree(open_handle(covers, name, OFlags::NOFOLLOW)?)?;
        restrict(file.as_fd(), Access::ReadOnly, None)?;
        file
    };
    attach(cover, place)
}

/// A writable view of `tree`, whose changes go to the attached tmpfs `layer`.
///
/// Old kernels take only attached mounts as layers, so `tree` is attached inside `layer`, where the
/// view will cover it.
pub(super) fn private_view(tree: &OwnedFd, layer: &OwnedFd) -> io::Result<OwnedFd> {
    let mode = Mode::from(fstat(tree)?.st_mode & 0o777);
    if !is_directory(tree)? {
        let mut copy = File::from(openat(
            layer,
            "copy",
            OFlags::CREATE | OFlags::WRONLY | OFlags::CLOEXEC,
            mode,
        )?);
        io::copy(&mut File::open(path_of(tree))?, &mut copy)?;
        return clone_tree(copy);
    }
    for name in ["lower", "upper", "work"] {
        mkdirat(layer, name, mode | Mode::RWXU)?;
    }
    attach(tree, open_handle(layer, "lower", OFlags::empty())?)?;
    // Relative names need no escaping, whatever the real paths contain.
    fchdir(layer)?;
    let options =
        [("lowerdir", "lower"), ("upperdir", "upper"), ("workdir", "work"), ("userxattr", "")];
    create("overlay", &options, NOSUID_NODEV)
}
