//! What every test is built from: a [`World`] to act in, a [`Run`] to start, and what came of it.

mod host;
mod output;
mod run;
mod suite;
mod world;

pub use host::{Caller, Host, confined_processes_in, eventually, processes_in};
pub use output::{Report, status_field};
pub use run::Run;
pub(crate) use suite::test;
pub use suite::{Test, run};
pub use world::{CANARY, World};
