//! The changes suite: what a copy-on-write workspace adds to a run, in a large project.

use std::path::Path;

use anyhow::Result;

use super::account::{Account, Role};
use super::timing::{Quartiles, interleave, print_target};

const MODES: [&str; 2] = ["ro", "cow"];
const AT_MOST: f64 = 1.5;

pub fn run(agentbox: &Path, rounds: usize) -> Result<()> {
    for role in [Role::Ordinary, Role::Root] {
        let Some(account) = Account::create(role, agentbox)? else {
            println!("\nWorkspaces as {}: not measured; run the benchmark as root", role.name());
            continue;
        };
        account.fill_project()?;
        println!("\nA workspace of 100,000 files as {}, in ms ({rounds} rounds)", role.name());
        let line = |mode| format!("agentbox exec --workspace {mode} -- /usr/bin/true");
        let results = interleave(&mut MODES.map(|mode| account.command(&line(mode))), rounds)?;

        println!("  {:<24}{:>8}{:>18}", "", "median", "quartiles");
        for (mode, Quartiles { lower, median, upper }) in MODES.iter().zip(&results) {
            let spread = format!("{lower:.2} to {upper:.2}");
            println!("  --workspace {mode:<12}{median:>8.2}{spread:>18}");
        }
        print_target("cow", AT_MOST, "ro", results[1].median / results[0].median);
    }
    Ok(())
}
