//! Runs the black-box tests of load, kills and faults at their full size.

use anyhow::{Context as _, Result, ensure};

use crate::binaries;
use crate::setup::{self, Set};
use crate::workspace::Workspace;

pub fn run(workspace: &Workspace) -> Result<()> {
    setup::ensure(&[Set::Build, Set::Test])?;
    let agentbox = binaries::build(workspace)?;
    for topic in ["stress::", "faults::"] {
        let mut cargo = workspace.cargo();
        cargo.args(["test", "--workspace", "--test", "blackbox", "--", "--test-threads=1", topic]);
        cargo.env("AGENTBOX_BIN", &agentbox).env("AGENTBOX_TEST_STRESS", "1");
        ensure!(cargo.status().context("cannot start Cargo")?.success(), "the tests failed");
    }
    Ok(())
}
