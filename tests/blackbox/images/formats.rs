//! What `image import` takes: each kind of archive and directory, in each compression.

use std::fs::File;

use serde_json::json;

use super::BOTH;
use super::image::{Files, Image, digest_of};
use super::layer::{Compression, Layer};
use crate::harness::{Test, World};

pub fn tests() -> Vec<Test> {
    vec![
        user_test!(root_tarball_in_each_compression).needs(&["zstd"]),
        user_test!(root_directory_is_copied).locally(BOTH),
        user_test!(layout_with_layers_in_each_compression).needs(&["zstd"]).locally(BOTH),
        user_test!(archives_in_each_compression).needs(&["zstd"]),
        user_test!(layers_in_several_frames).needs(&["zstd"]),
        user_test!(archives_that_skopeo_writes).needs(&["skopeo"]),
        user_test!(docker_save_may_link_a_repeated_layer),
        user_test!(archive_on_stdin),
        user_test!(name_picks_one_of_several_images),
        user_test!(index_yields_this_platform),
    ]
}

/// A file of an image that has no programs, read by a BusyBox from outside.
fn read_from(world: &World, image: &str, path: &str) -> String {
    if !world.exists("cat") {
        world.on_host(r#"cp "$(command -v busybox)" cat"#);
    }
    world.exec_on(image).command(&[&world.path("cat"), path]).succeeds()
}

fn root_tarball_in_each_compression(world: &World) {
    for compression in Compression::ALL {
        let text = format!("{compression:?}");
        let tar = Layer::new().dir("./").file("./mark", &text).tar();
        world.importing(&compression.apply(&tar), "app").succeeds();
        assert_eq!(read_from(world, "app", "/mark"), text);
    }
}

fn root_directory_is_copied(world: &World) {
    world.write("root.tar", Layer::busybox().file("mark", "first").hard_link("twin", "mark").tar());
    world.on_host("mkdir root; tar -xf root.tar -C root");
    world.symlink("root/out", &world.canary().0);
    world.image(&["import", "root", "app"]).succeeds();

    world.write("root/mark", "second");
    assert_eq!(world.mark_of("app"), "first");
    world.run(&[], "app").sh("test /mark -ef /twin; test -L /out; test ! -e /out").succeeds();
    assert_eq!(world.stored().copies_of("canary"), 0);
}

fn layout_with_layers_in_each_compression(world: &World) {
    let image = Compression::ALL.into_iter().fold(Image::busybox(), |image, compression| {
        let name = format!("{compression:?}");
        image.packed(&Layer::new().file(&name, &name).tar(), compression)
    });
    world.image(&["import", &image.layout().write(world, "layout"), "app"]).succeeds();
    assert_eq!(world.run(&[], "app").sh("cat /Plain /Gzip /Zstd").works(), "PlainGzipZstd");
}

fn archives_in_each_compression(world: &World) {
    for compression in Compression::ALL {
        for format in ["oci", "docker"] {
            let text = format!("{format} {compression:?}");
            let image = Image::empty().layer(Layer::new().file("mark", &text));
            let saved = Files::docker_save(&[("other:1", &image)]);
            let files = if format == "oci" { image.layout() } else { saved };
            world.importing(&compression.apply(&files.tar()), "app").succeeds();
            assert_eq!(read_from(world, "app", "/mark"), text);
        }
    }
}

/// As eStargz and zstd:chunked layers are. The latter also have frames to skip.
fn layers_in_several_frames(world: &World) {
    let skippable = [0x50, 0x2a, 0x4d, 0x18, 2, 0, 0, 0, 7, 7];
    for (compression, gap) in [(Compression::Gzip, &[][..]), (Compression::Zstd, &skippable)] {
        let text = format!("{compression:?}");
        let tar = Layer::new().file("first", "1").file("mark", &text).tar();
        let frames = tar.chunks(700).map(|part| [&compression.apply(part), gap].concat());
        let mut image = Image::empty().packed(&tar, compression);
        image.layers[0].1 = frames.flatten().collect();
        world.import(&image, "app");
        assert_eq!(read_from(world, "app", "/mark"), text);
    }
}

fn archives_that_skopeo_writes(world: &World) {
    for format in ["docker-archive", "oci-archive"] {
        let image = Image::empty().layer(Layer::new().file("mark", "lower"));
        image.layer(Layer::new().file("mark", format)).layout().write(world, "layout");
        let copy = format!("skopeo --insecure-policy copy -q oci:layout {format}:{format}.tar:app");
        world.on_host(&copy);
        world.image(&["import", &format!("{format}.tar"), "app"]).succeeds();
        assert_eq!(read_from(world, "app", "/mark"), format);
    }
}

fn docker_save_may_link_a_repeated_layer(world: &World) {
    let layer = |text| Layer::new().file("mark", text);
    let image = Image::empty().layer(layer("again")).layer(layer("between")).layer(layer("again"));
    let config = image.config.to_string();
    let config_name = digest_of(config.as_bytes()).replace("sha256:", "") + ".json";
    let layers = ["a/layer.tar", "b/layer.tar", "c/layer.tar"];
    let archive = Layer::new()
        .symlink(layers[2], "../a/layer.tar")
        .file(layers[0], layer("again").tar())
        .file(layers[1], layer("between").tar())
        .file(&config_name, config)
        .file("manifest.json", json!([{"Config": config_name, "Layers": layers}]).to_string());
    world.importing(&archive.tar(), "app").succeeds();
    assert_eq!(read_from(world, "app", "/mark"), "again");
}

fn archive_on_stdin(world: &World) {
    let file = world.write("image.tar", Image::marked("file").layout().tar());
    world.image(&["import", "-", "app"]).stdin(File::open(file).unwrap()).succeeds();
    assert_eq!(world.mark_of("app"), "file");

    world.write("root.tar", Layer::busybox().file("mark", "pipe").tar());
    let piped = ["sh", "-c", r#"cat root.tar | "$@""#, "sh"];
    world.image(&["import", "-", "app"]).through(&piped).succeeds();
    assert_eq!(world.mark_of("app"), "pipe");
}

fn name_picks_one_of_several_images(world: &World) {
    let (one, two) = (Image::marked("one"), Image::marked("two"));
    let saved = Files::docker_save(&[("first:1", &one), ("second:1", &two)]).tar();
    world.importing(&saved, "second:1").succeeds();
    assert_eq!(world.mark_of("second:1"), "two");
    world.importing(&saved, "third:7").run().refused(&["first:1", "second:1"]);

    let mut files = Files::default();
    let tags = [("v1", files.add_image(&one)), ("v2", files.add_image(&two))];
    let layout = files.tagging(&tags).tar();
    world.importing(&layout, "app:v2").succeeds();
    assert_eq!(world.mark_of("app:v2"), "two");
    world.importing(&layout, "app:v3").run().refused(&["v1", "v2"]);
}

fn index_yields_this_platform(world: &World) {
    let archive = |images: &[Image]| {
        let mut files = Files::default();
        let index = files.add_index(images);
        files.tagging(&[("latest", index)]).tar()
    };
    let foreign = |name| Image::marked("foreign").built_for(name);
    let images = [foreign("s390x"), foreign("unknown"), Image::marked("native")];
    world.importing(&archive(&images[..2]), "app").run().refused(&["s390x"]);
    world.importing(&archive(&images), "app").succeeds();
    assert_eq!(world.mark_of("app"), "native");
}
