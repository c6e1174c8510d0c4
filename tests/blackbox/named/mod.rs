//! Named sandboxes: `start`, `exec --in`, `ps` and `stop`.

mod calls;
mod endings;
mod refusals;

use crate::harness::Test;

pub fn tests() -> Vec<Test> {
    [calls::tests(), endings::tests(), refusals::tests()].into_iter().flatten().collect()
}
