//! Random operations under `cow` and then `apply` give the tree that they give directly.

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use super::{SET, changes, cow, snapshot, store, stored};
use crate::harness::{Test, World, test};

pub fn tests() -> Vec<Test> {
    vec![test!(apply_equals_direct_and_discard_changes_nothing).needs(&["python3"])]
}

const CASES: u32 = 16;

/// Takes operations of three words each, and prints how each ended. Modes are put off till last,
/// since root would not feel them outside.
const INTERPRETER: &str = r#"
import ctypes, os, shutil, sys
def write(path, mode, content):
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | mode, 0o644), 'wb') as file:
        file.write(content)
def exchange(a, b):
    if ctypes.CDLL(None).renameat2(-100, os.fsencode(a), -100, os.fsencode(b), 2):
        raise OSError(0, '')
def remove(path):
    shutil.rmtree(path) if os.path.isdir(path) and not os.path.islink(path) else os.unlink(path)
modes = {}
actions = {
    'write': lambda a, b: write(a, os.O_TRUNC, os.fsencode(b)),
    'append': lambda a, b: write(a, os.O_APPEND, b'\0\xff' + os.fsencode(b)),
    'mkdir': lambda a, b: os.makedirs(a),
    'remove': lambda a, b: remove(a),
    'rename': os.rename,
    'exchange': exchange,
    'symlink': lambda a, b: os.symlink(os.path.basename(b), a),
    'touch': lambda a, b: os.utime(a, follow_symlinks=False),
    'chmod': lambda a, b: modes.update({a: [0, 0o500, 0o700, 0o755, 0o644][len(b) % 5]}),
}
words = sys.argv[1:]
for action, a, b in zip(words[::3], words[1::3], words[2::3]):
    try:
        actions[action](a, b)
        print('done')
    except OSError:
        print('failed')
real = {os.path.realpath(path): mode for path, mode in modes.items() if os.path.exists(path)}
for path in sorted(real, reverse=True):
    os.chmod(path, real[path])
"#;

const MAKING: &[&str] = &["mkdir", "mkdir", "write", "write", "append", "symlink"];
const CHANGING: &[&str] = &[
    "write", "append", "mkdir", "remove", "rename", "rename", "exchange", "symlink", "touch",
    "chmod",
];

/// Few names, so that operations meet.
fn operations(actions: &'static [&'static str]) -> impl Strategy<Value = Vec<String>> {
    let name = select(&["a", "b c", "-é\n\""][..]);
    let path = prop::collection::vec(name, 1..=3).prop_map(|names| names.join("/"));
    let operation = (select(actions), path.clone(), path);
    let words = operation.prop_map(|(action, a, b)| [action.to_owned(), a, b]);
    prop::collection::vec(words, 20..50).prop_map(|all| all.concat())
}

fn apply_equals_direct_and_discard_changes_nothing(world: &World) {
    let config = Config {
        cases: CASES,
        rng_seed: RngSeed::Fixed(7 + u64::from(world.caller.ids().0 == 0)),
        max_shrink_iters: 50,
        failure_persistence: None,
        ..Config::default()
    };
    let python = ["python3", "-IS", "-c", INTERPRETER];
    let cases = (operations(MAKING), operations(CHANGING));
    let outcome = TestRunner::new(config).run(&cases, |(making, changing)| {
        world.on_host(&format!(
            "chmod -R u+rwX .; rm -rf copied direct {}; mkdir copied",
            store(world)
        ));
        world.unconfined().cwd("copied").command(&python).command(&making).succeeds();
        world.on_host("cp -a copied direct");
        let before = snapshot(world.path("copied"));
        let direct =
            world.unconfined().cwd("direct").command(&python).command(&changing).succeeds();

        for (action, expected) in [("discard", before), ("apply", snapshot(world.path("direct")))] {
            let inside = cow(world).cwd("copied").command(&python).command(&changing).succeeds();
            prop_assert_eq!(&inside, &direct);
            if !stored(world).is_empty() {
                changes(world, &[action, SET]).succeeds();
            }
            prop_assert_eq!(snapshot(world.path("copied")), expected);
            prop_assert!(stored(world).is_empty());
        }
        Ok(())
    });
    world.on_host("chmod -R u+rwX .");
    outcome.unwrap_or_else(|failure| panic!("{failure}"));
}
