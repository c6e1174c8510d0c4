//! The process tier, and the hosts and options that go with it.

mod files;
mod hosts;
mod labels;
mod limits;
mod reach;
mod refusals;

use crate::harness::{Run, Test, World};

const TIER: [&str; 2] = ["--tier", "process"];

pub fn tests() -> Vec<Test> {
    let topics =
        [files::tests, hosts::tests, labels::tests, limits::tests, reach::tests, refusals::tests];
    topics.into_iter().flat_map(|tests| tests()).collect()
}

fn exec<'a>(world: &'a World, options: &[&str]) -> Run<'a> {
    world.exec(&TIER).options(options)
}
