//! Roots made on demand from the host's programs: what they can do, what they lack, and their cache.

use serde_json::json;

use super::BOTH;
use crate::harness::Caller::User;
use crate::harness::{AUTHOR, CANARY, PATH, Run, Test, World};

pub fn tests() -> Vec<Test> {
    vec![
        user_test!(python_has_its_library_and_no_other_program).needs(&["python3"]).locally(BOTH),
        user_test!(git_commits).needs(&["git"]),
        user_test!(root_holds_only_what_is_named).locally(BOTH).in_guests(&[User]),
        user_test!(script_brings_its_interpreter),
        user_test!(program_brings_the_libraries_beside_it).needs(&["gcc"]),
        user_test!(root_is_cached_until_a_tool_changes),
        user_test!(concurrent_runs_share_one_root),
        user_test!(tool_may_be_installed_in_the_home_directory).locally(BOTH),
        user_test!(workspace_and_shims_are_passed_over),
        user_test!(missing_tools_are_refused_unless_optional),
        user_test!(built_image_has_a_name),
        user_test!(policy_names_tools),
    ]
}

fn with<'a>(world: &'a World, tools: &str) -> Run<'a> {
    world.exec(&["--tools", tools])
}

fn path_with(directory: &str) -> String {
    format!("{directory}:{PATH}")
}

const PYTHON: &str = r#"
import json, os, sqlite3, ssl
names = {name for top in ("/bin", "/usr/bin") if os.path.isdir(top) for name in os.listdir(top)}
print(json.dumps({
    "sum": sqlite3.connect(":memory:").execute("select 1 + 2").fetchone()[0],
    "trusts": ssl.create_default_context().cert_store_stats()["x509_ca"] > 0,
    "programs": sorted(names & {"sh", "dash", "bash", "curl", "git"}),
}))"#;

fn python_has_its_library_and_no_other_program(world: &World) {
    world.write("check.py", PYTHON);
    let check = |run: Run<'_>| run.command(&["python3", "check.py"]).json();
    assert_eq!(check(with(world, "python3")), json!({"sum": 3, "trusts": true, "programs": []}));
    assert_ne!(check(world.exec(&[]))["programs"], json!([]));
    for program in ["sh", "/bin/sh", "curl", "git"] {
        with(world, "python3").command(&[program]).report().ended("not_found", 127);
    }
}

fn git_commits(world: &World) {
    let git = |words: &[&str]| {
        let run = with(world, "git").options(&["--workspace", "rw"]);
        let identity = ["-c", "user.name=Ada Example", "-c", "user.email=ada@example.org"];
        let output = run.command(&["git"]).command(&identity).command(words).run().exited(0);
        assert!(!output.stderr.contains("warning"), "{output}");
    };
    world.write("file", "content");
    git(&["init", "-qb", "main"]);
    git(&["add", "file"]);
    git(&["commit", "-qm", "Inside"]);
    assert_eq!(
        world.on_host("git log --format='%s by %an <%ae>'"),
        format!("Inside by {AUTHOR}\n")
    );
    // This starts helpers.
    git(&["gc", "-q"]);
}

fn root_holds_only_what_is_named(world: &World) {
    world.write("note", "note\n");
    let run = || with(world, "sh,find,cat,id");
    let found = run().sh("find /usr/bin/ /bin/ /sbin/ /usr/sbin/ -type f -printf '%f\\n' || :");
    let found = found.succeeds();
    let named = |name: &str| ["find", "cat", "id"].contains(&name) || name.ends_with("sh");
    assert!(found.contains("find") && found.lines().all(named), "{found}");

    let surroundings = "id -u; id -g; echo $HOME $PWD; cat note; : > ~/scratch";
    assert_eq!(run().sh(surroundings).works(), world.exec(&[]).sh(surroundings).works());
    run().sh(": > /usr/bin/planted").fails_with("Read-only");
}

fn script_brings_its_interpreter(world: &World) {
    let bin = world.outside("bin");
    let direct = world.script(&format!("{bin}/direct"), "echo direct");
    world.write(&format!("{bin}/beside"), CANARY);
    let indirect = world.script(&format!("{bin}/indirect"), "");
    world.on_host(&format!("printf '#!/usr/bin/env bash\\necho ${{BASH:+bash}}' > {indirect}"));

    assert_eq!(with(world, &direct).command(&[&direct]).works(), "direct\n");
    let on_path = |tool| with(world, tool).env("PATH", &path_with(&bin));
    assert_eq!(on_path("indirect").command(&["indirect"]).works(), "bash\n");
    on_path("direct").sh(&format!("direct; test ! -e {bin}/beside")).works();
}

fn program_brings_the_libraries_beside_it(world: &World) {
    let prefix = world.mkdir(&world.outside("prefix"));
    let build = |status: i32| {
        let script = format!(
            r#"mkdir -p bin lib; export LIBRARY_PATH=lib
            echo 'int deep(void) {{ return {status}; }}' | gcc -shared -xc - -o lib/libdeep.so
            test -e bin/tool && exit
            echo 'int deep(void); int near(void) {{ return deep(); }}' |
                gcc -shared -fPIC -xc - -o lib/libnear.so -ldeep '-Wl,-rpath,$ORIGIN'
            echo 'int near(void); int main(void) {{ return near(); }}' |
                gcc -xc - -o bin/tool -lnear '-Wl,-rpath,$ORIGIN/../lib'"#
        );
        world.unconfined().cwd(&prefix).sh(&script).succeeds();
    };
    let link = world.symlink(&world.outside("links/tool"), "../prefix/bin/tool");
    let run = || with(world, &link).command(&[&link]).run();
    for status in [41, 42] {
        build(status);
        run().exited(status);
    }
    world.on_host(&format!("rm {prefix}/lib/libdeep.so"));
    run().refused(&["libdeep.so"]);
}

fn root_is_cached_until_a_tool_changes(world: &World) {
    let tool = world.script(&world.outside("bin/tool"), "echo one");
    let run = || with(world, &tool).command(&[&tool]).works();
    assert_eq!(run(), "one\n");
    let store = world.stored();
    assert_eq!(run(), "one\n");
    store.assert_unchanged();

    // In place, with the same size and modification time.
    let edit = format!("cp -p {tool} old; sed s/one/two/ old > {tool}; touch -r old {tool}");
    let hold = format!("echo ready; read _ || {tool}");
    let running = with(world, &tool).spawn_until_ready(&hold);
    world.on_host(&edit);
    assert_eq!(run(), "two\n");
    assert_eq!(running.release().exited(0).stdout, "one\n");

    // Another program of the name comes first on the path.
    let by_name = |bin| with(world, "tool").env("PATH", &path_with(bin)).command(&["tool"]).works();
    let bins = format!("{}:{}", world.mkdir(&world.outside("first")), world.outside("bin"));
    assert_eq!(by_name(&bins), "two\n");
    world.script(&world.outside("first/tool"), "echo three");
    assert_eq!(by_name(&bins), "three\n");
}

fn concurrent_runs_share_one_root(world: &World) {
    let runs = [(); 4].map(|()| with(world, "echo").command(&["echo", "ran"]).spawn());
    for run in runs {
        assert_eq!(run.finish().exited(0).stdout, "ran\n");
    }
    assert_eq!(world.stored().copies_of("echo"), 1);
}

fn tool_may_be_installed_in_the_home_directory(world: &World) {
    let tool = world.script(&world.in_home(".local/bin/tool"), "echo ran");
    world.write(&world.in_home(".local/bin/private"), CANARY);
    let script = format!("test ! -e ~/.local/bin/private; test ! -e ~/new; : > ~/new; {tool}");
    for _ in 0..2 {
        assert_eq!(with(world, &tool).sh(&script).works(), "ran\n");
    }
}

/// An earlier command may have written the workspace, and a shim is useless without its manager.
fn workspace_and_shims_are_passed_over(world: &World) {
    let run = |directory: &str| {
        world.script(&format!("{directory}/uname"), "echo impostor");
        with(world, "uname").env("PATH", &path_with(directory)).command(&["uname"]).works()
    };
    for directory in [&world.path("bin"), "bin", &world.in_home(".pyenv/shims")] {
        assert_eq!(run(directory), "Linux\n", "from {directory}");
    }
    assert_eq!(run(&world.in_home(".local/bin")), "impostor\n");
}

fn missing_tools_are_refused_unless_optional(world: &World) {
    let store = world.seeded_store();
    let (directory, canary) = world.canary();
    for tool in ["no-such-tool", "/no/such/tool", &directory, &canary] {
        with(world, &format!("true,{tool}")).command(&["true"]).run().refused(&[tool]);
        store.assert_unchanged();
    }
    let run = with(world, "sh,no-such-tool?,find?,coreutils");
    assert_eq!(run.sh("touch /tmp/a; find /tmp/a | sort | wc -l").works(), "1\n");
}

fn built_image_has_a_name(world: &World) {
    world.image(&["build", "kit", "--tools", "echo,no-such-tool"]).run().refused(&["no-such-tool"]);
    world.image(&["build", "kit", "--tools", "echo,cat"]).succeeds();
    let [listed] = &world.images()[..] else { panic!("expected one image") };
    assert_eq!(listed["name"], "kit:latest");
    assert!(listed["tools"].as_array().unwrap().contains(&json!("echo")), "{listed}");

    assert_eq!(world.run(&[], "kit").command(&["echo", "built"]).works(), "built\n");
    world.write("note", "note");
    assert_eq!(world.exec_on("kit").command(&["cat", "note"]).works(), "note");
    world.run(&[], "kit").command(&["sh"]).report().ended("not_found", 127);
    world.image(&["rm", "kit"]).succeeds();
    world.run(&[], "kit").command(&["echo"]).run().refused(&["kit"]);
}

fn policy_names_tools(world: &World) {
    let policy = world.write("policy.toml", "version = 1\ntools = [\"echo\"]\n");
    let exec = |command| world.exec(&["--policy", &policy]).command(&[command]);
    assert_eq!(exec("echo").works(), "\n");
    exec("uname").report().ended("not_found", 127);
    // Lists append.
    for command in ["uname", "echo"] {
        exec(command).options(&["--tools", "uname"]).works();
    }
}
