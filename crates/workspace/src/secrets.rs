//! Decides which of a workspace's files are secrets: those that are named like one, and untracked.
//!
//! A command can add any path to git's index, and could so unmask a secret for the next run. So the
//! secrets that a command may have known of are remembered, out of its reach. They count as tracked
//! only once a git that could see them has added them. One that the index does not list is forgotten
//! again, as soon as no sandbox or change set is left that could add it.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    io,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use agentbox_host::{
    Host, dirs, files, lookup, paths, read_untrusted,
    secrets::{holds_private_key, is_credential, is_secret_name, without_credentials},
    text::{self, hexadecimal},
};
use ring::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};

use crate::git::{
    Repository,
    index::{Entry, Index},
};

const FORMAT_VERSION: u32 = 1;
const MAX_FILE_BYTES: u64 = 1 << 20;

/// Of files of variables, of keys, of stores of keys, and Terraform's.
const EXTENSIONS: [&str; 11] =
    ["env", "pem", "key", "p12", "pfx", "jks", "keystore", "kdbx", "ppk", "tfvars", "tfstate"];

/// Whether a file of this name may be a secret.
pub(super) fn is_candidate(name: &str) -> bool {
    is_secret_name(name)
        || name.rsplit_once('.').is_some_and(|(stem, extension)| {
            EXTENSIONS.contains(&extension) && !["go", "example", "sample"].contains(&stem)
        })
}

/// Whether it is a store in PKCS #12 or JKS that has no private key, as one of authorities.
fn holds_only_certificates(file: &Path) -> bool {
    /// The object identifiers of a plain and a shrouded key in PKCS #12, and of a key in JKS.
    const KEYS: [&[u8]; 3] = [
        b"\x2a\x86\x48\x86\xf7\x0d\x01\x0c\x0a\x01\x01",
        b"\x2a\x86\x48\x86\xf7\x0d\x01\x0c\x0a\x01\x02",
        b"\x2b\x06\x01\x04\x01\x2a\x02\x11\x01\x01",
    ];
    read_untrusted(file, MAX_FILE_BYTES).is_some_and(|store| {
        let is_pkcs12 = store.starts_with(b"\x30\x82") && store.get(4..7) == Some(b"\x02\x01\x03");
        (is_pkcs12 || store.starts_with(b"\xfe\xed\xfe\xed"))
            && KEYS.iter().all(|key| memchr::memmem::find(&store, key).is_none())
    })
}

/// Some names say too little: most such files are certificates, or only choose a toolchain.
fn has_secret_content(file: &Path) -> bool {
    let assigns_credential = |line: &str| {
        line.split_once('=').is_some_and(|(name, value)| is_credential(name.trim(), value))
    };
    if file.ends_with(".envrc") {
        let content = read_untrusted(file, MAX_FILE_BYTES).unwrap_or_default();
        let content = String::from_utf8_lossy(&content);
        return content.lines().any(assigns_credential) || without_credentials(&content) != content;
    }
    match file.extension().and_then(|extension| extension.to_str()) {
        Some("pem") => holds_private_key(file),
        Some("p12" | "pfx" | "jks" | "keystore") => !holds_only_certificates(file),
        _ => true,
    }
}

pub(super) fn looks_like_one(file: &Path) -> bool {
    is_candidate(&file.file_name().unwrap_or_default().to_string_lossy())
        && has_secret_content(file)
}

/// The secrets in `workspace`, among `candidates` and those that earlier runs have masked.
pub fn find(workspace: &Path, candidates: &[PathBuf], host: &Host) -> BTreeSet<PathBuf> {
    let has_records = lookup::exists(&records(host));
    let recorded = workspace.ancestors().filter(|_| has_records);
    let remembered: BTreeSet<_> = recorded.flat_map(|dir| read(&record_of(dir, host))).collect();
    let named = candidates.iter().filter(|file| has_secret_content(file));
    let secrets: BTreeSet<_> = named
        .chain(&remembered)
        .filter_map(|file| paths::real(file).ok())
        .filter(|file| file.starts_with(workspace) && lookup::is_file(file))
        .collect();

    let was_seen = |file: &Path, entry: &Entry| {
        lookup::metadata(file).is_some_and(|meta| entry.has_stamp_of(&meta))
            || read_untrusted(file, MAX_FILE_BYTES).is_some_and(|it| entry.stages(&it))
    };
    // `git add -N` stages an empty file.
    let is_tracked = |file: &Path, entry: &Entry| {
        !remembered.contains(file) && !entry.stages(b"") || was_seen(file, entry)
    };
    &secrets - &in_index(&secrets, is_tracked)
}

/// Those of `files` that git's index lists, with an entry that `counts`. An index that cannot be read
/// lists none.
pub(super) fn in_index(
    files: &BTreeSet<PathBuf>,
    counts: impl Fn(&Path, &Entry) -> bool,
) -> BTreeSet<PathBuf> {
    let mut by_checkout = BTreeMap::<_, (Repository, BTreeSet<&[u8]>)>::new();
    for file in files {
        if let Some(repository) = file.parent().and_then(Repository::around)
            && let Ok(name) = file.strip_prefix(&repository.top)
        {
            let entry = by_checkout.entry(repository.top.clone());
            entry.or_insert((repository, BTreeSet::new())).1.insert(name.as_os_str().as_bytes());
        }
    }
    let listed_by = |(repository, names): (Repository, BTreeSet<&[u8]>)| {
        let mut listed = Vec::new();
        let read = Index::read(&repository)?.for_each(|entry| {
            let path = names.contains(entry.name).then(|| entry.path()).flatten();
            listed.extend(path.map(|it| repository.top.join(it)).filter(|it| counts(it, &entry)));
        });
        read.map(|()| listed)
    };
    by_checkout.into_values().flat_map(listed_by).flatten().collect()
}

#[derive(Serialize, Deserialize)]
struct Record {
    version: u32,
    #[serde(with = "text::os::list")]
    secrets: BTreeSet<PathBuf>,
}

fn records(host: &Host) -> PathBuf {
    dirs::state(host).join("secrets")
}

fn record_of(workspace: &Path, host: &Host) -> PathBuf {
    let name = hexadecimal(&digest(&SHA256, workspace.as_os_str().as_bytes()).as_ref()[..16]);
    records(host).join(name).with_extension("json")
}

fn read(record: &Path) -> BTreeSet<PathBuf> {
    let content = read_untrusted(record, MAX_FILE_BYTES);
    let record = content.and_then(|content| serde_json::from_slice::<Record>(&content).ok());
    record.map(|record| record.secrets).unwrap_or_default()
}

/// A workspace's record, for as long as a command can write that workspace or a change set of it.
pub(super) struct Remembered {
    file: PathBuf,
    /// Each such run holds it, shared.
    lock: File,
}

impl Remembered {
    pub(super) fn open(workspace: &Path, host: &Host) -> io::Result<Self> {
        let file = record_of(workspace, host);
        file.parent().map_or(Ok(()), dirs::create_private)?;
        let lock = File::options().append(true).create(true).open(file.with_extension("lock"))?;
        lock.lock_shared().map(|()| Self { file, lock })
    }

    pub(super) fn add(&self, secrets: &BTreeSet<PathBuf>) -> io::Result<()> {
        let known = read(&self.file);
        if secrets.is_subset(&known) { Ok(()) } else { self.write(&known | secrets) }
    }

    fn write(&self, secrets: BTreeSet<PathBuf>) -> io::Result<()> {
        let record = Record { version: FORMAT_VERSION, secrets };
        files::replace(&self.file, &serde_json::to_vec(&record)?)
    }

    /// Call it once the sandbox has ended. Forgets what the index does not list, unless it may yet.
    pub(super) fn release(self, host: &Host) -> io::Result<()> {
        let has_sets = lookup::entries(&dirs::change_sets(host)).any(|it| it.path().is_dir());
        if has_sets || self.lock.try_lock().is_err() {
            return Ok(());
        }
        let known = read(&self.file);
        // A command could also have damaged the index, for the user to repair from its commit.
        let is_sound = |file: &PathBuf| {
            let repository = file.parent().and_then(Repository::around);
            repository.is_none_or(|it| Index::read(&it).and_then(|it| it.for_each(|_| {})).is_ok())
        };
        match in_index(&known, |_, _| true) {
            _ if !known.first().is_some_and(is_sound) => Ok(()),
            listed if listed.is_empty() => std::fs::remove_file(&self.file),
            listed => self.write(listed),
        }
    }
}
