//! The image commands as methods of a [`World`], and a view of the store from outside.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::image::Image;
use super::layer::Layer;
use crate::harness::{Run, World};

impl World {
    /// `agentbox image WORDS`.
    pub fn image(&self, words: &[&str]) -> Run<'_> {
        self.subcommand("image").options(words)
    }

    /// `agentbox run OPTIONS IMAGE`, of a stored image.
    pub fn run(&self, options: &[&str], image: &str) -> Run<'_> {
        self.subcommand("run").options(&["--pull", "never"]).options(options).command(&[image])
    }

    /// `agentbox exec --image IMAGE`, of a stored image.
    pub fn exec_on(&self, image: &str) -> Run<'_> {
        self.exec(&["--pull", "never", "--image", image])
    }

    /// `agentbox image import` of a file, `input.tar`, that holds `bytes`.
    pub fn importing(&self, bytes: &[u8], name: &str) -> Run<'_> {
        self.image(&["import", &self.write(&self.outside("input.tar"), bytes), name])
    }

    #[track_caller]
    pub fn import(&self, image: &Image, name: &str) {
        self.importing(&image.layout().tar(), name).succeeds();
    }

    /// What `/mark` holds in an image.
    #[track_caller]
    pub fn mark_of(&self, image: &str) -> String {
        self.run(&[], image).command(&["cat", "/mark"]).succeeds()
    }

    #[track_caller]
    pub fn images(&self) -> Vec<Value> {
        serde_json::from_value(self.image(&["list", "--json"]).json()).unwrap()
    }

    #[track_caller]
    pub fn image_names(&self) -> Vec<String> {
        self.images().iter().filter_map(|image| Some(image["name"].as_str()?.into())).collect()
    }

    pub fn store(&self) -> String {
        self.in_home(".local/share/agentbox/images")
    }

    pub fn stored(&self) -> Snapshot {
        Snapshot::of(&self.store())
    }

    /// Gives the store an image, so that it has something to lose, and returns its state.
    #[track_caller]
    pub fn seeded_store(&self) -> Snapshot {
        self.import(&Image::empty().layer(Layer::new().file("seed", "seed")), "seed");
        self.stored()
    }
}

/// Everything under a directory, by path.
pub struct Snapshot {
    directory: PathBuf,
    pub entries: BTreeMap<PathBuf, Entry>,
}

/// A directory has only its mode, since work that is undone still changes the rest.
#[derive(Debug, Default, PartialEq)]
pub struct Entry {
    pub mode: u32,
    pub inode: u64,
    pub links: u64,
    pub size: u64,
    pub modified: (i64, i64),
}

impl Snapshot {
    pub fn of(directory: &str) -> Self {
        let mut snapshot = Self { directory: directory.into(), entries: BTreeMap::new() };
        snapshot.add(directory.as_ref());
        snapshot
    }

    /// Passes over what vanishes, since an import may be at work.
    fn add(&mut self, path: &Path) {
        let Ok(meta) = fs::symlink_metadata(path) else { return };
        let mut entry = Entry { mode: meta.mode(), ..Entry::default() };
        if meta.is_dir() {
            fs::read_dir(path).into_iter().flatten().flatten().for_each(|it| self.add(&it.path()));
        } else {
            (entry.inode, entry.links, entry.size) = (meta.ino(), meta.nlink(), meta.size());
            entry.modified = (meta.mtime(), meta.mtime_nsec());
        }
        self.entries.insert(path.into(), entry);
    }

    #[track_caller]
    pub fn assert_unchanged(&self) {
        let now = Self::of(self.directory.to_str().unwrap());
        let paths = self.entries.keys().chain(now.entries.keys());
        let changed = paths.filter(|path| self.entries.get(*path) != now.entries.get(*path));
        let changed: Vec<_> = changed.take(20).collect();
        assert!(changed.is_empty(), "these have changed: {changed:#?}");
    }

    /// How many separate files have this name, however many links lead to each.
    pub fn copies_of(&self, name: &str) -> usize {
        let named = self.entries.iter().filter(|(path, _)| path.ends_with(name));
        named.map(|(_, entry)| entry.inode).collect::<BTreeSet<_>>().len()
    }
}
