//! `agentbox mcp`, spoken to line by line. The Python tests drive it with the official client.

mod bad_input;
mod client;
mod lifetime;
mod tools;

pub use self::client::Client;
use crate::harness::Test;

pub fn tests() -> Vec<Test> {
    [bad_input::tests(), lifetime::tests(), tools::tests()].into_iter().flatten().collect()
}
