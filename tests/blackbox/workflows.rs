//! Real projects build and pass their tests under `--policy dev`, offline, with no secret in reach.

use std::process::Command;

use crate::harness::Caller::User;
use crate::harness::{AUTHOR, CANARY, PATH, Run, Test, World, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(cargo_tests_a_crate_with_a_cached_dependency).needs(&["git", "gcc"]).needs_rustup(),
        test!(pytest_runs_in_a_new_venv).needs(&["git", "pytest"]).locally(&[User]),
        test!(npm_installs_from_its_cache_and_tests).needs(&["git", "npm"]).locally(&[User]),
        test!(make_builds_in_parallel).needs(&["git", "make", "gcc"]),
        test!(program_built_in_tmp_runs).needs(&["gcc"]),
    ]
}

/// As started from a developer's shell.
fn from_a_shell<'a>(world: &World, run: Run<'a>) -> Run<'a> {
    run.with_tokens().env("PATH", &format!("{}:{PATH}", world.in_home(".cargo/bin")))
}

/// Runs `script` and commits the result, on a machine full of secrets. Returns its stdout.
#[track_caller]
fn develop(world: &World, script: &str) -> String {
    world.repository(".");
    world.plant_secrets();
    let script = format!("{script}\necho more >> README; git commit -qam Second");
    let printed = from_a_shell(world, world.dev()).sh(&script).works();
    assert_eq!(world.on_host("git log -1 --format='%an <%ae>: %s'"), format!("{AUTHOR}: Second\n"));

    assert_eq!(from_a_shell(world, world.dev()).canaries_in_reach(), [""; 0]);
    assert!(from_a_shell(world, world.unconfined()).canaries_in_reach().len() >= 9);
    printed
}

/// Installs the rustup and the toolchain that run the suite in the made-up home.
pub fn install_rust(world: &World) {
    let toolchain = world.in_home(".rustup/toolchains/borrowed");
    let bin = world.mkdir(&world.in_home(".cargo/bin"));
    for directory in ["bin", "lib"] {
        world.mkdir(&format!("{toolchain}/{directory}"));
    }
    // As the suite's user, who can reach the originals. Links share their owner, which must stay.
    let borrow = r#"share() { cp -RLl "$@" 2>/dev/null || cp -RL --remove-destination "$@"; }
        sysroot=$(rustc --print sysroot)
        share "$(command -v rustup)" "$1"
        share "$sysroot/bin/cargo" "$sysroot/bin/rustc" "$sysroot/bin/rustdoc" "$0/bin"
        share "$sysroot"/lib/* "$0/lib""#;
    assert!(Command::new("sh").args(["-ec", borrow, &toolchain, &bin]).status().unwrap().success());
    for proxy in ["cargo", "rustc", "rustdoc"] {
        world.symlink(&format!("{bin}/{proxy}"), "rustup");
    }
    let settings = "version = \"12\"\ndefault_toolchain = \"borrowed\"\n";
    world.write(&world.in_home(".rustup/settings.toml"), settings);
}

/// Makes a registry that offers the crate `answer`, and names it `local` in Cargo's configuration.
fn publish_crate(world: &World, registry: &str) {
    let manifest = "[package]\nname = \"answer\"\nversion = \"1.0.0\"\nedition = \"2021\"\n";
    world.write(&format!("{registry}/answer-1.0.0/Cargo.toml"), manifest);
    world.write(&format!("{registry}/answer-1.0.0/src/lib.rs"), "pub const ANSWER: u8 = 42;\n");
    let index = format!("{registry}/index");
    let download = format!(r#"{{"dl": "file://{registry}/{{crate}}.crate"}}"#);
    world.write(&format!("{index}/config.json"), download);
    let pack = "tar czf answer.crate answer-1.0.0; sha256sum answer.crate | cut -c -64";
    let checksum = world.unconfined().cwd(registry).sh(pack).succeeds();
    let entry = serde_json::json!({
        "name": "answer", "vers": "1.0.0", "deps": [], "features": {}, "cksum": checksum.trim(),
    });
    world.write(&format!("{index}/an/sw/answer"), entry.to_string());
    world.repository(&index);
    let config = format!("[registries.local]\nindex = \"file://{index}\"\ntoken = \"{CANARY}\"\n");
    world.write(&world.in_home(".cargo/config.toml"), config);
}

fn cargo_tests_a_crate_with_a_cached_dependency(world: &World) {
    install_rust(world);
    publish_crate(world, &world.outside("registry"));
    let manifest = "[package]\nname = \"project\"\nedition = \"2021\"\n\
                    [dependencies]\nanswer = { version = \"1\", registry = \"local\" }\n";
    world.write("Cargo.toml", manifest);
    world.write("src/lib.rs", "#[test]\nfn answers() { assert_eq!(answer::ANSWER, 42); }\n");
    // With only the archive left, Cargo has to unpack it into its cache.
    let fetch = "cargo fetch; rm -rf ~/.cargo/registry/src";
    from_a_shell(world, world.unconfined()).sh(fetch).succeeds();

    let printed = develop(world, "cargo test --offline");
    assert!(printed.contains("test answers ... ok"), "{printed}");
    assert!(!world.exists(&world.in_home(".cargo/registry/src")));
}

fn pytest_runs_in_a_new_venv(world: &World) {
    let suite = "import sys\n\n\
                 def test_in_a_venv(tmp_path):\n    \
                     (tmp_path / 'scratch').write_text('x')\n    \
                     assert sys.prefix.endswith('.venv')\n";
    world.write("test_project.py", suite);
    let script = "/usr/bin/python3 -m venv --system-site-packages .venv; . .venv/bin/activate
                  pip --version; python -m pytest -q";
    let printed = develop(world, script);
    assert!(printed.contains("/.venv/lib/") && printed.contains("1 passed"), "{printed}");
}

fn npm_installs_from_its_cache_and_tests(world: &World) {
    let source = world.outside("answer");
    world.write(&format!("{source}/package.json"), r#"{"name": "answer", "version": "1.0.0"}"#);
    world.write(&format!("{source}/index.js"), "module.exports = 42;\n");
    world.write("package.json", r#"{"scripts": {"test": "node test.js"}}"#);
    world.write("test.js", "console.log('the answer is', require('answer'));\n");
    // The lock file then names an archive that only the cache still has.
    world.on_host(&format!(
        "export npm_config_offline=true npm_config_update_notifier=false
         cd {source}; npm pack; cd -; npm install {source}/answer-1.0.0.tgz
         rm -r {source} node_modules"
    ));
    let printed = develop(world, "npm ci --offline; npm test");
    assert!(printed.contains("the answer is 42"), "{printed}");
}

fn make_builds_in_parallel(world: &World) {
    let parts = 0..8;
    for part in parts.clone() {
        world.write(&format!("part{part}.c"), format!("int part{part} = {part};\n"));
    }
    world.write("threads.c", include_str!("fixtures/threads.c"));
    let objects: String = parts.map(|part| format!(" part{part}.o")).collect();
    world.write("Makefile", format!("LDLIBS = -pthread\nthreads: threads.o{objects}\n"));
    assert_eq!(develop(world, "make -s -j; ./threads"), "42\n");
    assert_eq!(world.on_host("./threads"), "42\n");
}

fn program_built_in_tmp_runs(world: &World) {
    world.write("threads.c", include_str!("fixtures/threads.c"));
    let script = "program=$(mktemp -d)/a; gcc -pthread threads.c -o $program; $program";
    assert_eq!(world.dev().sh(script).works(), "42\n");
    world.exec(&[]).sh(script).fails_with("Permission denied");
}
