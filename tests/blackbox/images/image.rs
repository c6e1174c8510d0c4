//! Puts layers and a configuration together, as an OCI layout or as `docker save` does.

use std::collections::BTreeMap;

use ring::digest::{SHA256, digest};
use serde_json::{Value, json};

use super::layer::{Compression, Layer};
use crate::harness::World;

pub const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
pub const INDEX: &str = "application/vnd.oci.image.index.v1+json";
const CONFIG: &str = "application/vnd.oci.image.config.v1+json";

/// The specification's name for this architecture.
pub const ARCH: &str = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };

pub fn digest_of(bytes: &[u8]) -> String {
    let sum = digest(&SHA256, bytes);
    sum.as_ref().iter().fold("sha256:".into(), |text, byte| format!("{text}{byte:02x}"))
}

/// As much of a digest as any message shows.
pub fn short(digest: &str) -> &str {
    &digest["sha256:".len()..][..12]
}

#[derive(Clone)]
pub struct Image {
    pub config: Value,
    /// The media type and the bytes of each.
    pub layers: Vec<(&'static str, Vec<u8>)>,
}

impl Image {
    pub fn empty() -> Self {
        let config = json!({
            "architecture": ARCH,
            "os": "linux",
            "config": {},
            "rootfs": {"type": "layers", "diff_ids": []},
        });
        Self { config, layers: Vec::new() }
    }

    pub fn busybox() -> Self {
        Self::empty().layer(Layer::busybox())
    }

    /// BusyBox, and a second layer in which `/mark` holds `text`.
    pub fn marked(text: &str) -> Self {
        Self::busybox().layer(Layer::new().file("mark", text))
    }

    pub fn layer(self, layer: Layer) -> Self {
        self.packed(&layer.tar(), Compression::Plain)
    }

    pub fn packed(mut self, tar: &[u8], compression: Compression) -> Self {
        let diff_ids = self.config["rootfs"]["diff_ids"].as_array_mut().unwrap();
        diff_ids.push(digest_of(tar).into());
        self.layers.push((compression.media_type(), compression.apply(tar)));
        self
    }

    /// Sets `Entrypoint`, `Env`, `User` and their like.
    pub fn configured(mut self, settings: Value) -> Self {
        self.config["config"] = settings;
        self
    }

    pub fn built_for(mut self, architecture: &str) -> Self {
        self.config["architecture"] = architecture.into();
        self
    }

    pub fn config_digest(&self) -> String {
        digest_of(self.config.to_string().as_bytes())
    }

    pub fn layer_digest(&self, index: usize) -> String {
        digest_of(&self.layers[index].1)
    }

    pub fn layout(&self) -> Files {
        let mut files = Files::default();
        let manifest = files.add_image(self);
        files.tagging(&[("latest", manifest)])
    }
}

/// The content of a layout or an archive, by name.
#[derive(Clone, Default)]
pub struct Files(pub BTreeMap<String, Vec<u8>>);

impl Files {
    /// As Docker wrote them before version 25, with no OCI index.
    pub fn docker_save(images: &[(&str, &Image)]) -> Self {
        let mut files = Self::default();
        let mut add = |bytes: &[u8], suffix: &str| {
            let name = digest_of(bytes).replace("sha256:", "") + suffix;
            files.0.insert(name.clone(), bytes.to_vec());
            name
        };
        let describe = |(name, image): &(&str, &Image)| {
            let config = add(image.config.to_string().as_bytes(), ".json");
            let layers = Vec::from_iter(image.layers.iter().map(|(_, tar)| add(tar, "/layer.tar")));
            json!({"Config": config, "RepoTags": [name], "Layers": layers})
        };
        let manifest = Value::from_iter(images.iter().map(describe));
        files.with("manifest.json", manifest.to_string())
    }

    /// Returns the blob's descriptor, as the other `add` methods do.
    pub fn add(&mut self, media_type: &str, bytes: &[u8]) -> Value {
        let digest = digest_of(bytes);
        self.0.insert(blob_path(&digest), bytes.to_vec());
        json!({"mediaType": media_type, "digest": digest, "size": bytes.len()})
    }

    pub fn add_image(&mut self, image: &Image) -> Value {
        let config = self.add(CONFIG, image.config.to_string().as_bytes());
        let layers = Vec::from_iter(image.layers.iter().map(|(kind, bytes)| self.add(kind, bytes)));
        let manifest =
            json!({"schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": layers});
        self.add(MANIFEST, manifest.to_string().as_bytes())
    }

    /// An index of one image for each platform.
    pub fn add_index(&mut self, images: &[Image]) -> Value {
        let describe = |image: &Image| {
            let mut descriptor = self.add_image(image);
            descriptor["platform"] =
                json!({"os": image.config["os"], "architecture": image.config["architecture"]});
            descriptor
        };
        let manifests = Vec::from_iter(images.iter().map(describe));
        let index = json!({"schemaVersion": 2, "mediaType": INDEX, "manifests": manifests});
        self.add(INDEX, index.to_string().as_bytes())
    }

    /// Makes these files an OCI layout.
    pub fn tagging(self, tags: &[(&str, Value)]) -> Self {
        let tagged = |(tag, mut descriptor): (&str, Value)| {
            descriptor["annotations"] = json!({"org.opencontainers.image.ref.name": tag});
            descriptor
        };
        let manifests = Vec::from_iter(tags.iter().cloned().map(tagged));
        self.with("index.json", json!({"schemaVersion": 2, "manifests": manifests}).to_string())
            .with("oci-layout", r#"{"imageLayoutVersion": "1.0.0"}"#)
    }

    pub fn with(mut self, name: &str, content: impl Into<Vec<u8>>) -> Self {
        self.0.insert(name.into(), content.into());
        self
    }

    /// The digest of what a layout's first tag names.
    pub fn top_digest(&self) -> String {
        let index: Value = serde_json::from_slice(&self.0["index.json"]).unwrap();
        index["manifests"][0]["digest"].as_str().unwrap().into()
    }

    /// Changes a blob, and not its name.
    pub fn damaged(mut self, digest: &str, damage: impl FnOnce(&mut Vec<u8>)) -> Self {
        damage(self.0.get_mut(&blob_path(digest)).unwrap());
        self
    }

    pub fn entries(&self) -> Layer {
        self.0.iter().fold(Layer::new(), |layer, (name, content)| layer.file(name, content))
    }

    pub fn tar(&self) -> Vec<u8> {
        self.entries().tar()
    }

    pub fn write(&self, world: &World, directory: &str) -> String {
        for (name, content) in &self.0 {
            world.write(&format!("{directory}/{name}"), content);
        }
        world.path(directory)
    }
}

pub fn blob_path(digest: &str) -> String {
    format!("blobs/{}", digest.replace(':', "/"))
}

/// Replaces a word by one of the same length, so that only a digest can tell.
pub fn swap(bytes: &mut [u8], old: &str, new: &str) {
    let start = memchr::memmem::find(bytes, old.as_bytes()).expect(old);
    bytes[start..][..old.len()].copy_from_slice(new.as_bytes());
}
