//! The library's API. Each sandbox gets a supervisor process of its own, the launcher.
//!
//! Namespaces cannot safely be cloned from a program that has threads, and the supervisor takes
//! over its process's signals. So the embedding program only starts the launcher and talks to it.

mod child;
mod command;
pub(crate) mod launcher;
mod named;
mod pending;
mod stdio;

pub use self::{child::Child, command::Command, launcher::init, named::Sandbox, stdio::Stdio};
