//! Lists the entries of a git index, versions 2 to 4, as `gitformat-index(5)` describes it.

use std::{
    ffi::OsStr,
    fs::Metadata,
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{Component, Path},
};

use super::config;
use crate::host::read_untrusted;

const MAX_BYTES: u64 = 256 << 20;

const HEADER_BYTES: usize = 12;

/// The extensions that git can work out again.
const CACHES: [&str; 5] = ["TREE", "UNTR", "FSMN", "EOIE", "IEOT"];

/// Two times, device, inode, mode, owner, group and size.
const STAT_BYTES: usize = 40;
const INODE_OFFSET: usize = 20;
const MODE_OFFSET: usize = 24;
const HAS_EXTENDED_FLAGS: u16 = 0x4000;

/// The mode of an entry that is another repository.
const GITLINK: u32 = 0o160_000;

pub(crate) struct Entry<'a> {
    /// Relative to the checkout, and never leading out of it.
    pub path: &'a Path,
    pub is_submodule: bool,
    /// Whether it is outside a sparse checkout, or only announced by `git add -N`.
    pub is_deferred: bool,
    /// Absent if git has not seen this content in the checkout.
    pub stamp: Option<Stamp>,
}

/// The change time and inode of a file when git last stored or compared it. Only who can see the
/// file knows them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Stamp([u64; 3]);

impl From<&Metadata> for Stamp {
    fn from(meta: &Metadata) -> Self {
        // The index keeps the low 32 bits.
        let whole = [meta.ctime().cast_unsigned(), meta.ctime_nsec().cast_unsigned(), meta.ino()];
        Self(whole.map(|number| number & u64::from(u32::MAX)))
    }
}

/// Calls `visit` with each entry. Returns `None` if the index is not readable.
pub(crate) fn for_each(git_dir: &Path, common_dir: &Path, visit: impl FnMut(Entry)) -> Option<()> {
    let settings = config::read(&common_dir.join("config")).unwrap_or_default();
    let is_sha256 = settings
        .iter()
        .any(|entry| entry.is("extensions", "objectformat") && entry.value == "sha256");
    parse(
        &read_untrusted(&git_dir.join("index"), MAX_BYTES)?,
        if is_sha256 { 32 } else { 20 },
        visit,
    )
}

fn word(bytes: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_be_bytes(*bytes.get(at..)?.first_chunk()?))
}

pub(crate) fn parse(index: &[u8], hash_bytes: usize, mut visit: impl FnMut(Entry)) -> Option<()> {
    let each = |entry: &[u8], flags: u16, path: &Path| {
        let stamp = [word(entry, 0)?, word(entry, 4)?, word(entry, INODE_OFFSET)?];
        if path.components().all(|part| matches!(part, Component::Normal(_))) {
            visit(Entry {
                path,
                is_submodule: word(entry, MODE_OFFSET)? == GITLINK,
                is_deferred: flags & HAS_EXTENDED_FLAGS != 0,
                stamp: (stamp != [0; 3]).then_some(Stamp(stamp.map(u64::from))),
            });
        }
        Some(())
    };
    split(index, hash_bytes, each).map(drop)
}

/// An index less all that git only caches there, and refreshes whenever it looks at the checkout.
pub(crate) fn staged(index: &[u8]) -> Option<Vec<u8>> {
    // With the wrong length of hash, the parts do not add up.
    [20, 32].into_iter().find_map(|hash_bytes| {
        let mut kept = index.get(..HEADER_BYTES)?.to_vec();
        let mut rest = split(index, hash_bytes, |entry, _, _| {
            kept.extend(word(entry, MODE_OFFSET)?.to_be_bytes());
            kept.extend(entry.get(STAT_BYTES..)?);
            Some(())
        })?;
        while rest.len() != hash_bytes {
            let length = usize::try_from(word(rest, 4)?).ok()?.checked_add(8)?;
            let extension;
            (extension, rest) = rest.split_at_checked(length)?;
            if !CACHES.iter().any(|name| extension.starts_with(name.as_bytes())) {
                kept.extend(extension);
            }
        }
        Some(kept)
    })
}

/// Calls `visit` with the bytes, flags and path of each entry, and returns what follows the last.
fn split(
    index: &[u8],
    hash_bytes: usize,
    mut visit: impl FnMut(&[u8], u16, &Path) -> Option<()>,
) -> Option<&[u8]> {
    let version =
        word(index, 4).filter(|version| index.starts_with(b"DIRC") && (2..=4).contains(version))?;
    let mut entry = index.get(HEADER_BYTES..)?;
    let mut path = Vec::new();
    for _ in 0..word(index, 8)? {
        let flags = u16::from_be_bytes(*entry.get(STAT_BYTES + hash_bytes..)?.first_chunk()?);
        let mut at = STAT_BYTES + hash_bytes + if flags & HAS_EXTENDED_FLAGS == 0 { 2 } else { 4 };
        // Version 4 says how much of the previous path to drop, and stores only the rest.
        let dropped = if version == 4 { varint(entry, &mut at)? } else { path.len() };
        path.truncate(path.len().checked_sub(dropped)?);
        let rest = entry.get(at..)?;
        let length = rest.iter().position(|&byte| byte == 0)?;
        path.extend_from_slice(&rest[..length]);
        // A split index leaves out the names of the entries that it replaces.
        if path.is_empty() {
            return None;
        }
        let end = at + length + 1;
        visit(&entry[..end], flags, Path::new(OsStr::from_bytes(&path)))?;
        entry = entry.get(if version == 4 { end } else { end.next_multiple_of(8) }..)?;
    }
    Some(entry)
}

fn varint(bytes: &[u8], at: &mut usize) -> Option<usize> {
    let mut value = 0usize;
    loop {
        let byte = *bytes.get(*at)?;
        *at += 1;
        value = value.checked_add(usize::from(byte & 0x7f))?;
        if byte & 0x80 == 0 {
            return Some(value);
        }
        value = value.checked_add(1)?.checked_mul(0x80)?;
    }
}

#[cfg(test)]
mod tests {
    use std::{fs, process::Command};

    use super::*;

    #[test]
    fn every_version_lists_what_git_wrote() {
        let dir = tempfile::tempdir().unwrap();
        let git = |args: &str| {
            assert!(
                Command::new("git")
                    .args(args.split(' '))
                    .current_dir(&dir)
                    .output()
                    .unwrap()
                    .status
                    .success()
            )
        };
        let long = format!("a/{}", "x".repeat(200));
        fs::create_dir(dir.path().join("a")).unwrap();
        let files = [long.as_str(), "a/é", "b"];
        files.iter().for_each(|file| fs::write(dir.path().join(file), "").unwrap());
        git("init");
        git("add a");
        git("add --intent-to-add b");
        for version in [3, 4] {
            git(&format!("update-index --index-version {version}"));
            let mut listed = Vec::new();
            let git_dir = dir.path().join(".git");
            for_each(&git_dir, &git_dir, |entry| {
                listed.push(entry.path.to_str().unwrap().to_owned())
            })
            .unwrap();
            assert_eq!(listed, files);
            let whole = fs::read(git_dir.join("index")).unwrap();
            assert_eq!(parse(&whole[..100], 20, |_| {}), None);
        }
    }
}
