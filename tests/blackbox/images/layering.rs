//! The tree that layers add up to, as a command sees it and beside the one that umoci makes.

use std::collections::HashMap;

use tar::EntryType;

use super::BOTH;
use super::image::Image;
use super::layer::Layer;
use crate::harness::Caller::User;
use crate::harness::{Run, Test, World};

pub fn tests() -> Vec<Test> {
    vec![
        user_test!(whiteouts_remove_what_is_below).locally(BOTH),
        user_test!(opaque_directory_keeps_only_its_own_layer),
        user_test!(hard_links_reach_across_layers),
        user_test!(upper_layer_leaves_a_shared_lower_one_alone),
        user_test!(pax_records_give_names_and_sizes),
        user_test!(files_of_other_owners_are_the_users).locally(BOTH),
        user_test!(closed_directories_take_entries_and_can_be_removed).in_guests(&[User]),
        user_test!(set_id_bits_and_devices_are_dropped).locally(BOTH),
        user_test!(modification_times_are_kept),
        user_test!(image_made_by_umoci_unpacks_alike).needs(&["umoci"]).locally(BOTH),
        user_test!(awkward_layers_unpack_as_with_umoci).needs(&["umoci"]),
    ]
}

fn stack<'a>(world: &'a World, layers: &[Layer]) -> impl Fn(&str) -> String + use<'a> {
    world.import(&layers.iter().cloned().fold(Image::busybox(), Image::layer), "app");
    |script| world.run(&[], "app").sh(script).succeeds()
}

fn paths(listing: &str) -> Vec<&str> {
    let mut paths: Vec<_> = listing.lines().collect();
    paths.sort_unstable();
    paths
}

fn whiteouts_remove_what_is_below(world: &World) {
    let lower = Layer::new()
        .file("d/file", "")
        .file("d/tree/deep/file", "")
        .file("d/kept/file", "")
        .symlink("d/link", "kept")
        .file("d/again", "old");
    let upper = Layer::new()
        .file("d/.wh.file", "")
        .file("d/.wh.tree", "")
        .file("d/.wh.link", "")
        .file("d/.wh.absent", "")
        // A whiteout never applies to its own layer.
        .file("d/again", "new")
        .file("d/.wh.again", "");
    let sh = stack(world, &[lower, upper]);
    assert_eq!(paths(&sh("find /d")), ["/d", "/d/again", "/d/kept", "/d/kept/file"]);
    assert_eq!(sh("cat /d/again"), "new");
}

fn opaque_directory_keeps_only_its_own_layer(world: &World) {
    let lower = Layer::new().file("d/old", "").file("d/sub/old", "").file("e/old", "");
    let middle = Layer::new()
        .file("d/before", "")
        .file("d/sub/new", "")
        .file("d/.wh..wh..opq", "")
        .file("d/later", "");
    let sh = stack(world, &[lower, middle, Layer::new().file("d/top", "")]);
    let expected = ["/d/before", "/d/later", "/d/sub/new", "/d/top", "/e/old"];
    assert_eq!(paths(&sh("find /d /e ! -type d")), expected);
}

fn hard_links_reach_across_layers(world: &World) {
    let lower = Layer::new().file("a", "old").hard_link("b", "a");
    let middle = Layer::new().hard_link("c", "a").hard_link("d/e", "./b");
    let upper = Layer::new().file("a", "new").file(".wh.b", "");
    let sh = stack(world, &[lower, middle, upper]);
    assert_eq!(sh("test /c -ef /d/e; test ! -e /b; cat /a /c /d/e"), "newoldold");
}

fn upper_layer_leaves_a_shared_lower_one_alone(world: &World) {
    let lower =
        Image::busybox().layer(Layer::new().file("d/a", "a").file("d/b", "b").file("c", "c"));
    let upper = Layer::new()
        .dir_with_mode("d", 0o700)
        .file_with_mode("d/a", 0o600, "changed")
        .file("d/.wh.b", "")
        .link(EntryType::Link, "twin", "c", 0o755);
    world.import(&lower, "lower");
    world.import(&lower.layer(upper), "upper");
    let sh = |image, script| world.run(&[], image).sh(script).succeeds();
    assert_eq!(sh("upper", "cat /d/*; stat -c ' %a' /d/a"), "changed 600\n");
    assert_eq!(sh("lower", "cat /d/*; stat -c %a /d /d/a /c"), "ab755\n644\n644\n");
}

/// A reader that believes the plain header finds an entry in the content of `carrier`.
fn smuggling() -> (Layer, usize) {
    let hidden = Layer::new().file("data/smuggled", "boo");
    let size = hidden.entries().len();
    let layer = Layer::new().pax("size", &size.to_string());
    let lie = |header: &mut tar::Header| header.set_size(0);
    (layer.entry(EntryType::Regular, "data/carrier", hidden.entries(), lie), size)
}

fn long_name() -> String {
    format!("data/{}/naïve {}", "d".repeat(200), "f".repeat(200))
}

fn pax_records_give_names_and_sizes(world: &World) {
    let (layer, size) = smuggling();
    let long = long_name();
    let layer = layer
        .entry(EntryType::XGlobalHeader, "data/global", b"13 comment=x\n", |_| ())
        .file(&long, "long")
        .symlink("soft", &long)
        .hard_link("hard", &long)
        .pax("path", "data/real")
        .file("data/decoy", "")
        .entry(EntryType::GNULongName, "././@LongLink", b"data/gnu\0", |_| ())
        .file("data/decoy", "");
    let sh = stack(world, &[layer]);
    let expected = ["/data/carrier", &format!("/{long}"), "/data/gnu", "/data/real"];
    assert_eq!(paths(&sh("find /data -type f")), expected);
    assert_eq!(sh("cat /soft /hard; stat -c %s /data/carrier"), format!("longlong{size}\n"));
}

fn files_of_other_owners_are_the_users(world: &World) {
    let foreign = |mode| {
        move |header: &mut tar::Header| {
            header.set_uid(4242);
            header.set_gid(70_000);
            header.set_mode(mode);
        }
    };
    let layer = Layer::busybox().entry(EntryType::Directory, "private", b"", foreign(0o700)).entry(
        EntryType::Regular,
        "private/file",
        b"read ",
        foreign(0o600),
    );
    world.import(&Image::empty().layer(layer), "app");
    for ids in ["0:0", "77:88"] {
        let run = world.run(&["-u", ids], "app");
        let seen = run.sh("cat /private/file; stat -c %u:%g /private/file").works();
        assert_eq!(seen, format!("read {ids}\n"));
    }
}

fn closed_directories_take_entries_and_can_be_removed(world: &World) {
    let before = world.seeded_store();
    let lower = Layer::new()
        .dir_with_mode("d", 0o555)
        .file_with_mode("d/old", 0o444, "")
        .dir_with_mode("d/shut", 0o000)
        .file_with_mode("d/shut/in", 0o000, "")
        .dir_with_mode("d/gone", 0o500)
        .file("d/gone/in", "");
    let upper = Layer::new().file("d/.wh.old", "").file("d/.wh.gone", "").file("d/new", "").link(
        EntryType::Link,
        "d/shut/twin",
        "d/shut/in",
        0o000,
    );
    world.import(&Image::busybox().layer(lower).layer(upper), "app");
    let run = world.run(&["--cap-add", "DAC_OVERRIDE"], "app");
    let listing = run.sh("find /d ! -type d; stat -c %a /d").succeeds();
    assert_eq!(paths(&listing), ["/d/new", "/d/shut/in", "/d/shut/twin", "555"]);
    world.image(&["rm", "app"]).succeeds();
    before.assert_unchanged();
}

fn set_id_bits_and_devices_are_dropped(world: &World) {
    let null = |header: &mut tar::Header| {
        header.set_device_major(1).unwrap();
        header.set_device_minor(3).unwrap();
    };
    let layer = Layer::new()
        .file_with_mode("d/program", 0o6755, "")
        .entry(EntryType::Char, "d/character", b"", null)
        .entry(EntryType::Block, "d/block", b"", null);
    let sh = stack(world, &[layer]);
    assert_eq!(sh("stat -c '%n %a' /d/*"), "/d/program 755\n");
    for (path, entry) in world.stored().entries {
        let device = matches!(entry.mode & libc::S_IFMT, libc::S_IFCHR | libc::S_IFBLK);
        assert!(!device && entry.mode & 0o6000 == 0, "{path:?} has the mode {:o}", entry.mode);
    }
}

/// Python discards a compiled module whose source has another time.
fn modification_times_are_kept(world: &World) {
    let old = |header: &mut tar::Header| header.set_mtime(1_234_567_890);
    let sh = stack(world, &[Layer::new().entry(EntryType::Regular, "file", b"", old)]);
    assert_eq!(sh("stat -c %Y /file"), "1234567890\n");
}

/// The type, mode, target and content of all under `data`, and the first path to each inode.
fn describe(run: Run<'_>, root: &str) -> Vec<String> {
    let script = "cd $0; find data -exec busybox stat -c '%N %A|%i' {} +
        find data -type f -exec sha256sum {} +";
    let listing = run.sh(script).command(&[root]).succeeds();
    let mut first_paths = HashMap::new();
    let describe = |line: &str| match line.split_once('|') {
        Some((file, inode)) => {
            format!("{file} = {}", first_paths.entry(inode.to_owned()).or_insert(file.to_owned()))
        }
        None => line.into(),
    };
    paths(&listing).into_iter().map(describe).collect()
}

#[track_caller]
fn assert_same_as_umoci(world: &World, layout: &str, at_least: usize) {
    world.on_host(&format!("umoci unpack --rootless --image {layout} theirs"));
    world.image(&["import", layout, "app"]).succeeds();
    let theirs = describe(world.unconfined(), "theirs/rootfs");
    let ours = describe(world.run(&[], "app"), "/");
    let only = |these: &[String], those: &[String]| {
        Vec::from_iter(these.iter().filter(|line| !those.contains(line)).cloned())
    };
    assert_eq!(only(&ours, &theirs), only(&theirs, &ours), "agentbox's alone, and umoci's alone");
    assert!(theirs.len() >= at_least, "too little was compared: {theirs:#?}");
}

fn image_made_by_umoci_unpacks_alike(world: &World) {
    world.write("base.tar", Layer::busybox().tar());
    let script = r#"
        umoci init --layout layout; umoci new --image layout
        umoci unpack --rootless --image layout bundle
        commit() {
            (cd bundle/rootfs; eval "$1")
            umoci repack --refresh-bundle --image layout bundle
        }
        commit 'tar -xf ../../base.tar; mkdir -p data/gone/deep data/to-file data/shut "${0%/*}"
            echo long > "$0"; ln -s "/$0" data/far
            cd data; for f in a b to-dir gone/deep/c to-file/d shut/e; do echo $f > $f; done
            ln a twin; ln -s b soft; ln -s nowhere dangling; : > empty; chmod 555 shut'
        commit 'cd data; rm -r gone to-dir b; mkdir to-dir; echo in > to-dir/f; chmod 1777 to-dir
            ln -sf a soft; chmod 751 shut/e; echo same > one; echo same > two'
        commit 'cd data; mkdir gone; echo back > gone/g; ln gone/g third; rm twin; echo new > twin'
    "#;
    world.unconfined().sh(script).command(&[long_name()]).succeeds();
    assert_same_as_umoci(world, "layout", 30);
    assert_eq!(world.images()[0]["layers"], 3);
}

fn awkward_layers_unpack_as_with_umoci(world: &World) {
    let lower = Layer::new()
        .dir("data")
        .dir("data/usr")
        .dir("data/usr/lib")
        .file("data/usr/lib/doomed", "")
        .symlink("data/lib", "usr/lib")
        .symlink("data/absolute", "/data/usr")
        .symlink("data/to-dir", "usr")
        .file("data/to-link", "file")
        .dir("data/to-file")
        .file("data/to-file/in", "")
        .dir_with_mode("data/merged", 0o700)
        .file("data/merged/old", "")
        .dir("data/opaque")
        .file("data/opaque/old", "")
        .file("data/twice", "first")
        .hard_link("data/first", "data/twice")
        .file("data/twice", "second");
    let upper = smuggling()
        .0
        .file("data/lib/through", "relative")
        .file("data/absolute/through", "absolute")
        .file("data/lib/.wh.doomed", "")
        .hard_link("data/linked", "data/lib/through")
        .link(EntryType::Link, "data/lib-twin", "data/lib", 0o777)
        .dir("data/to-dir")
        .file("data/to-dir/in", "")
        .symlink("data/to-link", "twice")
        .file("data/to-file", "file")
        .dir_with_mode("data/merged", 0o750)
        .file("data/merged/new", "")
        .file("data/opaque/new", "")
        .file("data/opaque/.wh..wh..opq", "")
        .file("/data/rooted", "")
        .file("./data//usr/./odd", "")
        .file(&long_name(), "long");
    let layout = Image::busybox().layer(lower).layer(upper).layout().write(world, "layout");
    assert_same_as_umoci(world, &layout, 35);
}
