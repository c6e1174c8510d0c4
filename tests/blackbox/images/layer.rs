//! Writes tar streams entry by entry, also those that no archiver would write.

use std::fs;
use std::io::Write;
use std::process::{Command, Stdio};
use std::sync::LazyLock;
use std::thread;

use tar::{EntryType, Header};

use crate::harness::PATH;

pub const BLOCK: usize = 512;

/// The length of a header's fields for a name and for a link's target.
const NAME_FIELD: usize = 100;

const APPLETS: &str = "sh cat chmod cp echo env find grep hostname id ls mkdir pwd readlink rm \
                       sha256sum sleep stat test touch true tty wc";

static BUSYBOX: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let found = PATH.split(':').find_map(|directory| fs::read(format!("{directory}/busybox")).ok());
    found.expect("BusyBox is installed")
});

#[derive(Clone, Default)]
pub struct Layer(Vec<u8>);

impl Layer {
    pub fn new() -> Self {
        Self::default()
    }

    /// A root that can run shell scripts.
    pub fn busybox() -> Self {
        let layer = Self::new().dir("bin").file_with_mode("bin/busybox", 0o755, &*BUSYBOX);
        APPLETS
            .split(' ')
            .fold(layer, |layer, name| layer.symlink(&format!("bin/{name}"), "busybox"))
    }

    pub fn file(self, name: &str, content: impl AsRef<[u8]>) -> Self {
        self.file_with_mode(name, 0o644, content)
    }

    pub fn file_with_mode(self, name: &str, mode: u32, content: impl AsRef<[u8]>) -> Self {
        self.entry(EntryType::Regular, name, content.as_ref(), |header| header.set_mode(mode))
    }

    pub fn dir(self, name: &str) -> Self {
        self.dir_with_mode(name, 0o755)
    }

    pub fn dir_with_mode(self, name: &str, mode: u32) -> Self {
        self.entry(EntryType::Directory, name, b"", |header| header.set_mode(mode))
    }

    pub fn symlink(self, name: &str, target: &str) -> Self {
        self.link(EntryType::Symlink, name, target, 0o777)
    }

    pub fn hard_link(self, name: &str, target: &str) -> Self {
        self.link(EntryType::Link, name, target, 0o644)
    }

    pub fn link(self, kind: EntryType, name: &str, target: &str, mode: u32) -> Self {
        let layer = if target.len() > NAME_FIELD { self.pax("linkpath", target) } else { self };
        layer.entry(kind, name, b"", |header| {
            header.set_mode(mode);
            fill(&mut header.as_old_mut().linkname, target);
        })
    }

    /// A PAX record for the next entry.
    pub fn pax(self, key: &str, value: &str) -> Self {
        let rest = format!(" {key}={value}\n");
        // The length counts its own digits.
        let length = (rest.len()..).find(|n| n.to_string().len() + rest.len() == *n).unwrap();
        self.entry(EntryType::XHeader, "pax", format!("{length}{rest}").as_bytes(), |_| ())
    }

    /// Any entry. `edit` has the last word on the header, so it can make the header lie.
    pub fn entry(
        self,
        kind: EntryType,
        name: &str,
        content: &[u8],
        edit: impl FnOnce(&mut Header),
    ) -> Self {
        let mut layer = if name.len() > NAME_FIELD { self.pax("path", name) } else { self };
        let mut header = if kind.is_gnu_sparse() { Header::new_gnu() } else { Header::new_ustar() };
        fill(&mut header.as_old_mut().name, name);
        header.set_entry_type(kind);
        header.set_size(content.len() as u64);
        header.set_mode(0o644);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(1_700_000_000);
        header.set_device_major(0).unwrap();
        header.set_device_minor(0).unwrap();
        edit(&mut header);
        header.set_cksum();
        layer.0.extend_from_slice(header.as_bytes());
        layer.0.extend_from_slice(content);
        layer.0.resize(layer.0.len().next_multiple_of(BLOCK), 0);
        layer
    }

    /// The entries, without the blocks that end an archive.
    pub fn entries(&self) -> &[u8] {
        &self.0
    }

    pub fn tar(&self) -> Vec<u8> {
        [&self.0[..], &[0; 2 * BLOCK]].concat()
    }
}

fn fill(field: &mut [u8; NAME_FIELD], text: &str) {
    let length = text.len().min(NAME_FIELD);
    field[..length].copy_from_slice(&text.as_bytes()[..length]);
}

#[derive(Clone, Copy, Debug)]
pub enum Compression {
    Plain,
    Gzip,
    Zstd,
}

impl Compression {
    pub const ALL: [Self; 3] = [Self::Plain, Self::Gzip, Self::Zstd];

    /// By the reference programs, which share no code with what agentbox reads with.
    pub fn apply(self, bytes: &[u8]) -> Vec<u8> {
        let program = match self {
            Self::Plain => return bytes.to_vec(),
            Self::Gzip => "gzip",
            Self::Zstd => "zstd",
        };
        let mut command = Command::new(program);
        command.arg("-1").env("PATH", PATH).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn().expect(program);
        let mut stdin = child.stdin.take().unwrap();
        let output = thread::scope(|scope| {
            scope.spawn(move || stdin.write_all(bytes).unwrap());
            child.wait_with_output().unwrap()
        });
        assert!(output.status.success(), "{program} failed");
        output.stdout
    }

    pub fn media_type(self) -> &'static str {
        match self {
            Self::Plain => "application/vnd.oci.image.layer.v1.tar",
            Self::Gzip => "application/vnd.oci.image.layer.v1.tar+gzip",
            Self::Zstd => "application/vnd.oci.image.layer.v1.tar+zstd",
        }
    }
}

/// Bytes that do not compress, the same each time.
pub fn noise(length: usize) -> Vec<u8> {
    let next = |state: &u32| Some(state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223));
    std::iter::successors(Some(1), next).map(|state| state.to_be_bytes()[0]).take(length).collect()
}
