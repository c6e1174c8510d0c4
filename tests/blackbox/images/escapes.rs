//! Entries and links that aim at the host: a canary keeps its content, mode and link count.

use serde_json::json;
use tar::EntryType;

use super::BOTH;
use super::commands::Snapshot;
use super::image::{Files, Image, blob_path};
use super::layer::Layer;
use crate::harness::{CANARY, Test, World};

pub fn tests() -> Vec<Test> {
    let tests = [
        user_test!(names_above_the_root_are_refused),
        user_test!(hard_links_to_the_host_are_refused),
        user_test!(absolute_names_land_inside),
        user_test!(entries_under_a_link_land_inside),
        user_test!(entries_in_place_of_a_link_do_not_follow_it),
        user_test!(whiteouts_remove_nothing_outside),
        user_test!(archives_cannot_name_files_of_the_host),
        user_test!(accounts_are_read_inside_the_image),
    ];
    tests.into_iter().map(|test| test.locally(BOTH)).collect()
}

struct Target {
    directory: String,
    file: String,
    before: Snapshot,
}

impl Target {
    fn new(world: &World) -> Self {
        let (directory, file) = world.canary();
        Self { before: Snapshot::of(&directory), directory, file }
    }

    /// The two ways for a link to lead to the directory, from wherever a layer is unpacked.
    fn routes(&self) -> [String; 2] {
        [self.directory.clone(), climbing(&self.directory)]
    }

    #[track_caller]
    fn assert_untouched(&self, world: &World) {
        self.before.assert_unchanged();
        assert_eq!(world.read(&self.file), CANARY);
    }
}

fn climbing(path: &str) -> String {
    format!("{}..{path}", "../".repeat(20))
}

/// `build` adds to the layer that has the link, and then to a layer above that one.
fn in_one_layer_and_two(link: Layer, build: impl Fn(Layer) -> Layer) -> [Image; 2] {
    let base = Image::busybox();
    [base.clone().layer(build(link.clone())), base.layer(link).layer(build(Layer::new()))]
}

fn names_above_the_root_are_refused(world: &World) {
    let (target, store) = (Target::new(world), world.seeded_store());
    let (file, directory) = (climbing(&target.file), climbing(&target.directory));
    let layers = [
        Layer::new().file(&file, "overwritten"),
        Layer::new().file(&format!("/{file}"), "overwritten"),
        Layer::new().dir("d").file(&format!("d/{file}"), "overwritten"),
        Layer::new().pax("path", &file).file("innocent", "overwritten"),
        Layer::new().dir_with_mode(&directory, 0o777),
        Layer::new().symlink(&file, "elsewhere"),
        Layer::new().file(&format!("{directory}/.wh.canary"), ""),
    ];
    for layer in layers {
        for archive in [layer.tar(), Image::empty().layer(layer).layout().tar()] {
            world.importing(&archive, "app").run().refused(&["../", "private"]);
            target.assert_untouched(world);
            store.assert_unchanged();
        }
    }
    world.importing(&Layer::new().file("..dots../a..b", "").tar(), "app").succeeds();
}

fn hard_links_to_the_host_are_refused(world: &World) {
    let (target, store) = (Target::new(world), world.seeded_store());
    let grab = |layer: Layer, path: &str| layer.link(EntryType::Link, "grabbed", path, 0o777);
    let direct = [target.file.clone(), climbing(&target.file)];
    let direct = direct.map(|path| Image::empty().layer(grab(Layer::new(), &path)));
    let indirect = target.routes().map(|route| {
        in_one_layer_and_two(Layer::new().symlink("out", &route), |it| grab(it, "out/canary"))
    });
    for image in direct.iter().chain(indirect.as_flattened()) {
        world.importing(&image.layout().tar(), "app").run().refused(&["grabbed"]);
        target.assert_untouched(world);
        store.assert_unchanged();
    }
    let inside = grab(Layer::new().file(&target.file, "inside"), &target.file);
    world.import(&Image::busybox().layer(inside), "app");
    assert_eq!(world.run(&[], "app").sh("cat /grabbed").succeeds(), "inside");
    target.assert_untouched(world);
}

fn absolute_names_land_inside(world: &World) {
    let target = Target::new(world);
    let layer =
        Layer::busybox().dir_with_mode(&target.directory, 0o777).file(&target.file, "inside");
    world.importing(&layer.tar(), "app").succeeds();
    target.assert_untouched(world);
    assert_eq!(world.run(&[], "app").command(&["cat", &target.file]).succeeds(), "inside");
}

fn entries_under_a_link_land_inside(world: &World) {
    let target = Target::new(world);
    let fill = |layer: Layer| layer.file("out/canary", "inside").dir("out/new");
    for route in target.routes() {
        for image in in_one_layer_and_two(Layer::new().symlink("out", &route), fill) {
            world.import(&image, "app");
            target.assert_untouched(world);
            assert_eq!(world.run(&[], "app").command(&["cat", &target.file]).succeeds(), "inside");
        }
    }
}

fn entries_in_place_of_a_link_do_not_follow_it(world: &World) {
    let target = Target::new(world);
    let links = Layer::new()
        .symlink("directory", &target.directory)
        .symlink("file", &target.file)
        // Modes of directories are set last, by when this one is a link.
        .dir_with_mode("was", 0o500)
        .symlink("was", &target.directory);
    let replace = |layer: Layer| {
        let layer = layer.link(EntryType::Link, "twin", "file", 0o777);
        layer.dir_with_mode("directory", 0o711).file_with_mode("file", 0o600, "")
    };
    for image in in_one_layer_and_two(links, replace) {
        world.import(&image, "app");
        target.assert_untouched(world);
        let modes = world.run(&[], "app").sh("stat -c %A /directory /file /twin /was").succeeds();
        assert_eq!(modes, "drwx--x--x\n-rw-------\nlrwxrwxrwx\nlrwxrwxrwx\n");
        world.image(&["rm", "app"]).succeeds();
        target.assert_untouched(world);
    }
}

fn whiteouts_remove_nothing_outside(world: &World) {
    let target = Target::new(world);
    for route in target.routes() {
        let lower =
            Image::busybox().layer(Layer::new().symlink("out", &route).file(&target.file, ""));
        for whiteout in ["out/.wh.canary", "out/.wh..wh..opq", ".wh.out"] {
            world.import(&lower.clone().layer(Layer::new().file(whiteout, "")), "app");
            target.assert_untouched(world);
            world.run(&[], "app").sh("test ! -e /out/canary").succeeds();
        }
    }
    // These name the root itself, and the directory above it.
    let store = world.stored();
    for whiteout in [".wh..", ".wh...", ".wh."] {
        let image = Image::busybox().layer(Layer::new().file(whiteout, ""));
        world.importing(&image.layout().tar(), "bad").run().refused(&[whiteout]);
        store.assert_unchanged();
    }
}

fn archives_cannot_name_files_of_the_host(world: &World) {
    let store = world.seeded_store();
    // The file is the very layer that the image asks for, so only its place can be the reason.
    let layer = Layer::new().file("private", CANARY);
    let image = Image::empty().layer(layer.clone());
    let outside = world.write(&world.outside("layer.tar"), layer.tar());
    let saved = |path: &str| {
        let manifest = json!([{"Config": "config.json", "Layers": [path]}]).to_string();
        let files = Files::default().with("config.json", image.config.to_string());
        files.with("manifest.json", manifest).entries()
    };
    let blob = blob_path(&image.layer_digest(0));
    let mut layout = image.layout();
    layout.0.remove(&blob);
    let archives = [
        saved(&outside),
        saved(&climbing(&outside)),
        saved("layer.tar").symlink("layer.tar", &outside),
        saved("layer.tar").hard_link("layer.tar", &outside),
        layout.entries().symlink(&blob, &outside),
    ];
    for archive in archives {
        world.importing(&archive.tar(), "app").run().refused(&[]);
        store.assert_unchanged();
    }
    world.importing(&saved("layer.tar").file("layer.tar", layer.tar()).tar(), "app").succeeds();
}

fn accounts_are_read_inside_the_image(world: &World) {
    let account = |uid| format!("guest:x:{uid}:{uid}::/:/bin/sh\n");
    let passwd = world.write(&world.outside("passwd"), account(4242));
    let as_guest = |layer| {
        world.import(&Image::busybox().layer(layer), "app");
        world.run(&["-u", "guest"], "app").command(&["id", "-u"])
    };
    let link = Layer::new().symlink("etc/passwd", &passwd);
    as_guest(link.clone()).run().refused(&["guest"]);
    assert_eq!(as_guest(link.file(&passwd, account(77))).succeeds(), "77\n");

    // None of these may be read to its end.
    as_guest(Layer::new().symlink("etc/passwd", "/dev/zero")).run().refused(&[]);
    as_guest(Layer::new().entry(EntryType::Fifo, "etc/passwd", b"", |_| ())).run().refused(&[]);
    let huge = "#".repeat(16 << 20) + "\n" + &account(77);
    as_guest(Layer::new().file("etc/passwd", huge)).run().refused(&[]);
}
