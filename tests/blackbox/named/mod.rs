//! Named sandboxes: `start`, `exec --in`, `ps` and `stop`.

mod calls;
mod endings;
mod hiding;
mod refusals;

use crate::harness::Test;

pub fn tests() -> Vec<Test> {
    [calls::tests(), endings::tests(), hiding::tests(), refusals::tests()]
        .into_iter()
        .flatten()
        .collect()
}
