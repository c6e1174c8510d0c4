//! Mounts in an image: their places are made, through its links, and nothing is made anywhere else.

use serde_json::json;

use super::BOTH;
use super::commands::Snapshot;
use super::image::Image;
use super::layer::Layer;
use crate::harness::{CANARY, Test, World};

pub fn tests() -> Vec<Test> {
    vec![
        user_test!(mount_points_are_made_for_one_run).locally(BOTH),
        user_test!(destinations_follow_the_images_links).locally(BOTH),
        user_test!(links_to_the_host_lead_nowhere).locally(BOTH),
        user_test!(image_cannot_move_what_agentbox_mounts).locally(BOTH),
        user_test!(image_cannot_open_up_a_read_only_grant),
        user_test!(network_files_replace_the_images),
    ]
}

fn mount_points_are_made_for_one_run(world: &World) {
    let layer = Layer::new().dir_with_mode("shut", 0o555).file("shut/old", "old ").file("file", "");
    world.import(&Image::busybox().layer(layer), "app");
    let (store, file) = (world.stored(), world.write("shared/file", "shared "));
    let volumes = [
        format!("{}:/new/deep", world.path("shared")),
        format!("{file}:/shut/file:ro"),
        format!("{file}:/file:ro"),
    ];
    let run = world.run(&["--tmpfs", "/shut/scratch"], "app");
    let run = volumes.iter().fold(run, |run, volume| run.options(&["-v", volume]));
    let script = "touch /shut/scratch/x /new/deep/x; cat /new/deep/file /shut/file /file /shut/old";
    assert_eq!(run.sh(script).works(), "shared shared shared old ");
    assert_eq!(world.list("shared"), ["file", "x"]);
    store.assert_unchanged();
    assert_eq!(world.run(&[], "app").sh("test ! -e /new; ls /shut").works(), "old\n");
}

fn destinations_follow_the_images_links(world: &World) {
    let layer = Layer::new()
        .dir("run")
        .symlink("var/run", "/run")
        .symlink("var/up", "../../../srv/absent")
        .symlink("loop", "loop");
    world.import(&Image::busybox().layer(layer), "app");
    let (store, file) = (world.stored(), world.write("shared/file", "shared"));
    let mounted = |destination| world.run(&["-v", &format!("{file}:{destination}")], "app");
    assert_eq!(mounted("/var/run/a").sh("cat /run/a /var/run/a").works(), "sharedshared");
    assert_eq!(mounted("/var/up/b").sh("cat /srv/absent/b /var/up/b").works(), "sharedshared");
    mounted("/loop/c").sh("true").run().refused(&["/loop"]);
    store.assert_unchanged();
}

fn links_to_the_host_lead_nowhere(world: &World) {
    let (directory, canary) = world.canary();
    let layer = Layer::new()
        .symlink("out", &directory)
        .symlink("volume", &directory)
        .symlink("root", &directory)
        .symlink("etc/hosts", &canary)
        .symlink("etc/hostname", &canary)
        .symlink("etc/resolv.conf", &format!("{directory}/resolv.conf"));
    let settings = json!({"Volumes": {"/volume": {}}, "WorkingDir": "/out/work"});
    world.import(&Image::busybox().layer(layer).configured(settings), "app");
    let before = Snapshot::of(&directory);
    let volume = format!("{}:/out/mounted", world.mkdir("shared"));
    let script = format!("touch /out/mounted/x /volume/y ~/z; ! grep -rs {CANARY} /out/ /volume/");
    world.run(&["-v", &volume], "app").sh(&script).succeeds();
    assert_eq!(world.list("shared"), ["x"]);
    before.assert_unchanged();
}

fn image_cannot_move_what_agentbox_mounts(world: &World) {
    let check = "test -c /dev/null; grep -q 'NoNewPrivs:.1' /proc/self/status; touch /tmp/x
        ! touch /proc/sys/kernel/hostname";
    let places = ["proc", "dev", "sys", "tmp"];
    let links =
        places.iter().fold(Layer::new().dir("away"), |layer, place| layer.symlink(place, "/away"));
    let volumes = json!({"Volumes": {"/": {}, "/proc": {}, "/proc/sys": {}, "/dev": {}}});
    let decoys = Layer::new().file("proc/self/status", "").file("dev/null", "");
    let sound = Image::busybox().layer(decoys);
    world.import(&sound, "app");
    world.run(&[], "app").sh(check).succeeds();

    // Refusing such an image is as good as running it with the real things in place.
    for image in [Image::busybox().layer(links), sound.configured(volumes)] {
        world.import(&image, "app");
        let store = world.stored();
        let report = world.run(&[], "app").sh(check).report();
        assert!(report["exit_code"] == 0 || report["outcome"] == "setup_failed", "{report}");
        store.assert_unchanged();
    }
}

fn image_cannot_open_up_a_read_only_grant(world: &World) {
    let inner = world.mkdir("inner");
    world.write("inner/file", "host");
    let settings = json!({"Volumes": {&inner: {}}, "Env": [format!("HOME={inner}")]});
    world.import(&Image::busybox().configured(settings), "app");
    assert_eq!(world.exec_on("app").sh("cat inner/file").works(), "host");
    world.exec_on("app").sh("echo x > inner/file").fails_with("Read-only");
    world.exec_on("app").options(&["--workspace", "rw"]).sh("echo x > inner/file").works();
    assert_eq!(world.read("inner/file"), "x\n");
}

fn network_files_replace_the_images(world: &World) {
    let stale = "nameserver 192.0.2.99\n";
    let layer = Layer::new()
        .file("etc/hosts", "")
        .symlink("etc/resolv.conf", "../run/resolv.conf")
        .file("run/resolv.conf", stale)
        .file("etc/own", "own");
    world.import(&Image::busybox().layer(layer), "app");
    let run = world.run(&["--allow", "one.test", "--dns", "127.0.0.1:9"], "app");
    let seen = run.sh("cat /etc/hosts /etc/resolv.conf /etc/own").works();
    assert!(["localhost", "nameserver", "own"].iter().all(|word| seen.contains(word)), "{seen}");
    assert!(!seen.contains(stale), "{seen}");
}
