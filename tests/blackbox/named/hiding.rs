//! Hidden files that the host makes or moves while a sandbox lives.

use crate::harness::{Test, World, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(file_stays_hidden_when_the_host_renames_it),
        test!(path_is_hidden_once_the_host_makes_it),
        test!(running_command_loses_sight_of_a_new_hidden_file),
    ]
}

fn file_stays_hidden_when_the_host_renames_it(world: &World) {
    for mode in ["cow", "ro", "rw"] {
        world.on_host("rm -rf .env* app* plain*; mkdir -p app/keys; echo secret | tee .env app/keys/a; echo plain > plain");
        let options = ["--workspace", mode, "--hide", ".env", "--hide", "app/keys"];
        let sandbox = world.start(mode, &options).started();
        world.on_host("mv .env .env~; mv app app~; mv plain plain~; echo second > .env");
        let read = |files: &str| sandbox.exec(&[]).sh(&format!("cat {files} || true")).succeeds();
        assert_eq!(read(".env .env~ app~/keys/a plain~"), "plain\n", "{mode}");
        world.on_host("mv .env .env.2; mv .env~ .env.1");
        assert_eq!(read(".env.1 .env.2 plain~"), "plain\n", "{mode}");
    }
}

fn path_is_hidden_once_the_host_makes_it(world: &World) {
    for mode in ["cow", "ro", "rw"] {
        world.on_host("rm -rf .env keys link target plain");
        let volume = format!("{}:/mnt/also:ro", world.workspace);
        let hidden = ["--hide", ".env", "--hide", "keys", "--hide", "link"];
        let sandbox =
            world.start(mode, &["--workspace", mode, "-v", &volume]).options(&hidden).started();
        world.on_host("mkdir keys; echo secret | tee .env keys/a target; ln -s target link; echo plain > plain");
        let report = sandbox.exec(&[]).sh("cat .env keys/a link /mnt/also/.env plain").report();
        assert_eq!(report.stdout(), "plain\n", "{report}");
        report.warned_of(".env appeared");
    }
}

fn running_command_loses_sight_of_a_new_hidden_file(world: &World) {
    let script = "echo ready; cat; while [ -s .env ]; do sleep 0.02; done; [ -e .env ]";
    let running = world.exec(&["--hide", ".env"]).spawn_until_ready(script);
    world.write(".env", "secret");
    running.release().exited(0);
}
