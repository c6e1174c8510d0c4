//! `policy learn` writes the smallest policy under which a command works, and changes nothing.

use serde_json::{Value, json};

use crate::harness::{CANARY, Run, Test, World, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(learned_policy_reruns_with_no_denial),
        test!(rehearsals_never_change_the_host),
        test!(files_of_one_directory_merge),
        test!(command_that_works_learns_no_grant),
        test!(options_are_part_of_the_learned_policy),
        test!(risky_call_is_written_down_but_not_tried),
        test!(secrets_are_never_learned),
        test!(likely_secrets_are_not_learned_nor_merged_in),
        test!(writes_that_land_in_the_private_home_are_learned),
        test!(directory_that_the_host_lacks_is_a_finding),
        test!(output_file_gets_the_format_of_its_extension),
        test!(guards_are_never_lifted).needs(&["git"]),
        test!(command_that_fails_anyway_is_a_finding),
    ]
}

fn learn<'a>(world: &'a World, script: &str) -> Run<'a> {
    world.policy(&["learn"]).sh(script)
}

fn under<'a>(world: &'a World, policy: &str) -> Run<'a> {
    world.exec(&["--explain", "--policy", &world.write(&world.outside("learned.toml"), policy)])
}

/// The paths that a policy grants, for `read` or `write`.
fn grants(policy: &str, access: &str) -> Value {
    let policy: Value = toml::from_str(policy).expect(policy);
    policy["filesystem"].get(access).cloned().unwrap_or(json!([]))
}

fn learned_policy_reruns_with_no_denial(world: &World) {
    // Each step is reached only once the one before it is allowed.
    let (_, canary) = world.canary();
    let input = world.write(&world.outside("data/the input"), "data\n");
    let results = world.mkdir(&world.outside("results"));
    let script = format!(
        "cat '{input}' > /tmp/copy; cp /tmp/copy {results}/copy; touch made
         cp /bin/true /tmp; /tmp/true; [ $({} probe call ptrace) != {} ]",
        world.probe,
        libc::EPERM
    );
    let file = world.outside("policy.toml");
    assert_eq!(learn(world, &script).options(&["-o", &file]).succeeds(), "");
    world.policy(&["check", &file]).succeeds();

    let policy = world.read(&file);
    under(world, &policy).sh(&script).works();
    assert_eq!(world.read(&format!("{results}/copy")), "data\n");
    under(world, &policy).command(&["cat", &canary]).fails_with("No such file");
    under(world, &policy).command(&["touch", &input]).fails_with("Read-only");
}

fn rehearsals_never_change_the_host(world: &World) {
    let (directory, canary) = world.canary();
    world.write("kept", "kept");
    // This fails if it meets what an earlier rehearsal did.
    let script = format!("mkdir made; rm kept; echo more >> {canary}; mkdir {directory}/new");
    let policy = learn(world, &script).succeeds();
    learn(world, &script).options(&["--policy", "dev", "--rw", &directory]).succeeds();
    assert_eq!([world.list("."), world.list(&directory)], [["kept"], ["canary"]]);
    assert_eq!(world.read(&canary), CANARY);

    under(world, &policy).sh(&script).works();
    assert_eq!(world.list("."), ["made"]);
}

fn files_of_one_directory_merge(world: &World) {
    let files = ["many/a", "many/b", "many/c", "single/a"];
    let files = files.map(|file| world.write(&world.outside(file), ""));
    world.write(&world.outside("single/unread"), "");
    let policy = learn(world, &format!("cat {}", files.join(" "))).succeeds();
    assert_eq!(grants(&policy, "read"), json!([world.outside("many"), files[3]]));
    assert_eq!(grants(&policy, "write"), json!([]));
}

fn command_that_works_learns_no_grant(world: &World) {
    let policy = learn(world, "echo '[not a policy'; ls; touch /tmp/a ~/b").succeeds();
    assert_eq!([grants(&policy, "read"), grants(&policy, "write")], [json!([]), json!([])]);
    under(world, &policy).sh("touch new").fails_with("Read-only");
}

fn options_are_part_of_the_learned_policy(world: &World) {
    let (_, canary) = world.canary();
    let script = format!("[ $MODE = fast ]; touch made; cat {canary}");
    let policy = learn(world, &script).options(&["--policy", "dev", "-e", "MODE=fast"]).succeeds();
    assert_eq!(under(world, &policy).sh(&script).works(), CANARY);
}

fn risky_call_is_written_down_but_not_tried(world: &World) {
    let script = format!("[ $({} probe call keyctl) != {} ]", world.probe, libc::EPERM);
    let policy = learn(world, &script).run().exited(1).stdout;
    under(world, &policy).sh(&script).works();
}

fn secrets_are_never_learned(world: &World) {
    world.plant_secrets();
    // Two files of the home directory, which must not merge into it.
    world.on_host("echo a > ~/a; echo b > ~/b");
    world.write(&world.in_home("diary"), CANARY);
    let output = learn(world, "cat ~/a ~/b ~/.ssh/id_ed25519 ~/.npmrc").run().exited(1);
    assert!(!output.stderr.contains(CANARY), "{output}");
    assert_eq!(under(world, &output.stdout).sh("cat ~/a ~/b").works(), "a\nb\n");
    assert_eq!(under(world, &output.stdout).canaries_in_reach(), [""; 0], "{output}");
}

fn likely_secrets_are_not_learned_nor_merged_in(world: &World) {
    for file in [".env", "app/.env", "keys/id_rsa"] {
        world.write(&world.in_home(file), CANARY);
    }
    world.on_host("echo a > ~/app/a; echo b > ~/app/b");
    let policy = learn(world, "cat ~/app/a ~/app/b ~/.env ~/keys/id_rsa").run().exited(1).stdout;
    assert_eq!(grants(&policy, "read"), json!(["~/app/a", "~/app/b"]));
    assert_eq!(under(world, &policy).canaries_in_reach(), [""; 0]);
}

fn writes_that_land_in_the_private_home_are_learned(world: &World) {
    for directory in ["out", "documents/reports", ".cache/tool"] {
        world.mkdir(&world.in_home(directory));
    }
    let script = "for dir in out/new/deep documents/reports .cache/tool; do
                      mkdir -p ~/$dir; echo done > ~/$dir/result
                  done";
    let policy = learn(world, script).succeeds();
    assert_eq!(grants(&policy, "write"), json!(["~/documents/reports", "~/out"]));
    assert!(!world.exists(&world.in_home("out/new")));
    under(world, &policy).sh(script).works();
    assert_eq!(world.read(&world.in_home("out/new/deep/result")), "done\n");
}

fn directory_that_the_host_lacks_is_a_finding(world: &World) {
    let script = "mkdir -p ~/out/new; echo done > ~/out/new/result";
    let output = learn(world, script).run().exited(1);
    let advice = format!("{} is not on the host", world.in_home("out"));
    assert!(output.stderr.contains(&advice), "{output}");
    world.mkdir(&world.in_home("out"));
    assert_eq!(grants(&learn(world, script).succeeds(), "write"), json!(["~/out"]));
}

fn output_file_gets_the_format_of_its_extension(world: &World) {
    for (name, start) in [("policy.json", '{'), ("policy.toml", '#')] {
        let file = world.outside(name);
        learn(world, "true").options(&["-o", &file]).succeeds();
        assert!(world.read(&file).starts_with(start));
        world.policy(&["check", &file]).succeeds();
    }
}

fn guards_are_never_lifted(world: &World) {
    world.repository(".");
    let before = world.read(".git/config");
    let script = "git config core.abbrev 12; touch .git/hooks/pre-commit";
    let policy = learn(world, script).options(&["--policy", "dev"]).run().exited(1).stdout;
    assert_eq!(grants(&policy, "write"), json!([]));
    assert_eq!(world.read(".git/config"), before);
    assert!(!world.exists(".git/hooks/pre-commit"));
}

fn command_that_fails_anyway_is_a_finding(world: &World) {
    let (_, canary) = world.canary();
    let policy = learn(world, &format!("cat {canary}; exit 7")).run().exited(1).stdout;
    assert_eq!(grants(&policy, "read"), json!([canary]));
    world.policy(&["learn"]).run().refused(&[]);
}
