//! Measures scratch space that lies on a file system of the host's.

use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, Dir, FileType, OFlags, statat};

use crate::sys::fs::{open_beneath, open_exact};

/// The bytes that a directory's tree takes on disk, counted until they pass `limit`.
pub(super) fn disk_usage(root: &Path, limit: u64) -> u64 {
    /// So that empty files are not free.
    const BYTES_PER_ENTRY: u64 = 512;
    let Ok(root) = open_exact(root) else { return 0 };
    let mut total = 0;
    let mut pending = vec![PathBuf::from(".")];
    // The command is at work in there, so whatever cannot be read counts as nothing.
    while let Some(path) = pending.pop().filter(|_| total <= limit) {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW;
        let Ok(dir) = open_beneath(&root, &path, flags) else { continue };
        for entry in Dir::read_from(&dir).into_iter().flatten().flatten() {
            let name = entry.file_name();
            if [c".", c".."].contains(&name) {
                continue;
            }
            let Ok(stat) = statat(&dir, name, AtFlags::SYMLINK_NOFOLLOW) else { continue };
            total += BYTES_PER_ENTRY + stat.st_blocks.cast_unsigned() * 512;
            if FileType::from_raw_mode(stat.st_mode) == FileType::Directory {
                let name = std::os::unix::ffi::OsStrExt::from_bytes(name.to_bytes());
                pending.push(path.join::<&std::ffi::OsStr>(name));
            }
        }
    }
    total
}
