//! Truncated, corrupt and oversized images: each is refused by name, and the store stays as it was.

use serde_json::json;
use tar::EntryType;

use super::commands::Snapshot;
use super::image::{Files, Image, MANIFEST, blob_path, digest_of, short, swap};
use super::layer::{BLOCK, Compression, Layer, noise};
use crate::harness::{Test, World};

pub fn tests() -> Vec<Test> {
    vec![
        user_test!(what_is_no_archive_is_refused),
        user_test!(truncated_archives_are_refused).needs(&["zstd"]),
        user_test!(corrupt_archives_are_refused).needs(&["zstd"]),
        user_test!(wrong_digests_are_refused),
        user_test!(layer_cannot_pass_for_another),
        user_test!(malformed_images_are_refused),
        user_test!(oversized_files_are_refused_unread),
        user_test!(oversized_headers_and_documents_are_refused),
        user_test!(too_many_layers_are_refused),
        user_test!(bad_names_are_refused),
    ]
}

/// A store with an image in it, under the very name that the bad input is to take.
struct Store<'a>(&'a World, Snapshot);

impl<'a> Store<'a> {
    fn new(world: &'a World) -> Self {
        Self(world, world.seeded_store())
    }

    #[track_caller]
    fn refuses(&self, archive: &[u8], words: &[&str]) {
        self.0.importing(archive, "seed").run().refused(words);
        self.1.assert_unchanged();
    }

    /// Both as an archive and as a directory.
    #[track_caller]
    fn refuses_layout(&self, files: &Files, words: &[&str]) {
        self.refuses(&files.tar(), words);
        let directory = files.write(self.0, "layout");
        self.0.image(&["import", &directory, "seed"]).run().refused(words);
        self.1.assert_unchanged();
        std::fs::remove_dir_all(directory).unwrap();
    }

    #[track_caller]
    fn takes(self, archive: &[u8]) {
        self.0.importing(archive, "seed").succeeds();
    }
}

fn sample() -> Layer {
    Layer::new().file("first", "genuine").file("noise", noise(20_000)).file("last", "")
}

/// A sound layer below the one under test, which a failure must not leave behind either.
fn lower() -> Image {
    Image::empty().layer(Layer::new().file("lower", ""))
}

fn what_is_no_archive_is_refused(world: &World) {
    let store = Store::new(world);
    for content in [&b""[..], b"FROM scratch\n", &noise(5000), &Compression::Gzip.apply(b"text")] {
        store.refuses(content, &["input.tar"]);
    }
    world.image(&["import", "absent.tar", "app"]).run().refused(&["absent.tar"]);
    store.takes(&sample().tar());
}

fn truncated_archives_are_refused(world: &World) {
    let store = Store::new(world);
    let (root, archive) = (sample().tar(), lower().layer(sample()).layout().tar());
    // In a header, in the padding, between two entries and in a file.
    for length in [100, BLOCK + 100, 2 * BLOCK, 10_000] {
        store.refuses(&root[..length], &["input.tar"]);
    }
    store.refuses(&archive[..archive.len() / 2], &["input.tar"]);
    for compression in [Compression::Gzip, Compression::Zstd] {
        let packed = compression.apply(&root);
        for length in [packed.len() / 2, packed.len() - 2] {
            store.refuses(&packed[..length], &["input.tar"]);
        }
    }
    // The digests are those of the stump, so only reading it can tell.
    let stump = lower().packed(&root[..10_000], Compression::Gzip);
    store.refuses_layout(&stump.layout(), &["noise"]);
    store.takes(&archive);
}

fn corrupt_archives_are_refused(world: &World) {
    let store = Store::new(world);
    let mut header = sample().tar();
    swap(&mut header, "last", "lost");
    store.refuses(&header, &["input.tar"]);
    for compression in [Compression::Gzip, Compression::Zstd] {
        // Noise is stored as it is, so only the stream's checksum can tell.
        let mut packed = compression.apply(&sample().tar());
        packed[10_000] ^= 1;
        store.refuses(&packed, &["input.tar"]);
    }
    // Readers differ on where the entry after each of these starts.
    let ambiguous = [
        ("13 size=many\n", "malformed"),
        ("10 size=0\n12 size=512\n", "contradict"),
        ("8 a=b\nc\n12 size=512\n", "size"),
    ];
    for (records, reason) in ambiguous {
        let layer = Layer::new().entry(EntryType::XHeader, "pax", records.as_bytes(), |_| ());
        store.refuses(&layer.file("carrier", "").file("next", "").tar(), &["carrier", reason]);
    }
    let looping = Layer::new().symlink("a", "b").symlink("b", "a").file("a/file", "");
    store.refuses(&looping.tar(), &["a/file"]);
    store.takes(&sample().tar());
}

fn wrong_digests_are_refused(world: &World) {
    let store = Store::new(world);
    let image = lower().layer(sample()).configured(json!({"Cmd": ["genuine"]}));
    let layout = image.layout();
    let forge = |bytes: &mut Vec<u8>| swap(bytes, "genuine", "altered");
    for digest in [image.layer_digest(1), image.config_digest()] {
        store.refuses_layout(&layout.clone().damaged(&digest, forge), &[short(&digest)]);
    }
    for digest in [image.layer_digest(1), layout.top_digest()] {
        let longer = layout.clone().damaged(&digest, |bytes| bytes.push(b' '));
        store.refuses_layout(&longer, &[short(&digest)]);
    }
    let mut saved = Files::docker_save(&[("seed:latest", &image)]);
    forge(saved.0.values_mut().find(|bytes| **bytes == image.layers[1].1).unwrap());
    store.refuses(&saved.tar(), &[short(&image.layer_digest(1))]);
    store.takes(&layout.tar());
}

/// Layers are shared by the digest of their content, so a false claim would poison other images.
fn layer_cannot_pass_for_another(world: &World) {
    let store = Store::new(world);
    let genuine = Image::marked("genuine");
    let mut forged = Image::marked("forged");
    forged.config = genuine.config.clone();
    store.refuses_layout(&forged.layout(), &[short(&genuine.layer_digest(1))]);
    store.takes(&genuine.layout().tar());
    assert_eq!(world.mark_of("seed"), "genuine");
}

fn malformed_images_are_refused(world: &World) {
    let store = Store::new(world);
    let image = lower().layer(sample());
    for index in ["", "{", "[]", r#"{"manifests": []}"#, &"[".repeat(100_000)] {
        store.refuses_layout(&image.layout().with("index.json", index), &[]);
    }
    for digest in ["sha256:../../oci-layout", "md5:d41d8cd98f00b204e9800998ecf8427e"] {
        let descriptor = json!({"mediaType": MANIFEST, "digest": digest, "size": 1});
        store.refuses_layout(&image.layout().tagging(&[("latest", descriptor)]), &[digest]);
    }
    let mut incomplete = image.layout();
    incomplete.0.remove(&blob_path(&image.layer_digest(1)));
    store.refuses_layout(&incomplete, &[short(&image.layer_digest(1))]);

    let mut miscounted = image.clone();
    miscounted.config["rootfs"]["diff_ids"] = json!([image.layer_digest(0)]);
    store.refuses_layout(&miscounted.layout(), &["layer"]);
    store.refuses_layout(&image.clone().built_for("s390x").layout(), &["s390x"]);
    store.takes(&image.layout().tar());
}

fn oversized_files_are_refused_unread(world: &World) {
    let store = Store::new(world);
    let sparse = |size: u64| {
        Layer::new().entry(EntryType::GNUSparse, "big", b"", |header| {
            let gnu = header.as_gnu_mut().unwrap();
            gnu.set_real_size(size);
            gnu.sparse[0].set_offset(size);
            gnu.sparse[0].set_length(0);
        })
    };
    let size: u64 = 33 << 30;
    let claims = [
        Layer::new().entry(EntryType::Regular, "big", b"", |header| header.set_size(size)),
        Layer::new().pax("size", &size.to_string()).file("big", ""),
        sparse(size),
    ];
    for layer in claims {
        store.refuses(&layer.tar(), &["32 GiB"]);
        store.refuses_layout(&lower().layer(layer).layout(), &["32 GiB"]);
    }
    store.takes(&sparse(1 << 20).tar());
}

fn oversized_headers_and_documents_are_refused(world: &World) {
    let store = Store::new(world);
    let commented = |length| Layer::new().pax("comment", &"x".repeat(length)).file("file", "");
    store.refuses(&commented(2 << 20).tar(), &["1 MiB"]);
    let name = Layer::new().entry(EntryType::GNULongName, "long", &vec![b'x'; 2 << 20], |_| ());
    store.refuses(&name.file("file", "").tar(), &["1 MiB"]);

    let labelled = |length| {
        let labels = json!({"Labels": {"text": "x".repeat(length)}});
        lower().layer(commented(1 << 19)).configured(labels).layout()
    };
    store.refuses_layout(&labelled(5 << 20), &["4 MiB"]);
    store.takes(&labelled(1 << 20).tar());
}

fn too_many_layers_are_refused(world: &World) {
    let store = Store::new(world);
    let layer = |number: usize| Layer::new().file("mark", number.to_string());
    let most = (1..256).map(layer).fold(Image::busybox(), Image::layer);
    store.refuses(&most.clone().layer(layer(256)).layout().tar(), &["256"]);
    store.takes(&most.layout().tar());
    assert_eq!(world.mark_of("seed"), "255");
}

fn bad_names_are_refused(world: &World) {
    let store = Store::new(world);
    let archive = sample().tar();
    let pinned = format!("app@{}", &digest_of(b"")[..20]);
    for name in ["", "App", "../app", "a/../b", "/app", "app:", "app:a/b", "a b", &pinned] {
        world.importing(&archive, name).run().refused(&[name]);
        store.1.assert_unchanged();
    }
    world.importing(&archive, "localhost:5000/a-b/c_d.e:V1.0-rc").succeeds();
}
