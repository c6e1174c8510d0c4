//! Builds, tests and measures agentbox.

fn main() {}
