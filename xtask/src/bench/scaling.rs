//! The scaling suite: how a start grows with the number of mounts, rules and hidden paths.

use std::fs;
use std::path::Path;

use anyhow::{Context as _, Result};

use super::account::{Account, Role};
use super::timing::{interleave_briefly, print_target};

/// Each option, with `#` for a number.
const OPTIONS: [&str; 3] = ["--ro ../many/#", "--allow host#.example", "--hide many/#"];
const COUNTS: [usize; 2] = [100, 1000];
const ROUNDS: usize = 15;

pub fn run(agentbox: &Path) -> Result<()> {
    let account = Account::create(Role::Ordinary, agentbox)?.context("no ordinary user")?;
    for parent in [account.home(), account.project()] {
        (0..COUNTS[1]).try_for_each(|n| fs::create_dir_all(parent.join(format!("many/{n}"))))?;
    }
    println!(
        "\nStart-up as {} with {COUNTS:?} of an option ({ROUNDS} rounds)",
        Role::Ordinary.name()
    );
    for option in OPTIONS {
        let lines = COUNTS.map(|count| {
            let options: Vec<_> = (0..count).map(|n| option.replace('#', &n.to_string())).collect();
            format!("agentbox exec {} -- /usr/bin/true", options.join(" "))
        });
        let times =
            interleave_briefly(&mut lines.each_ref().map(|it| account.command(it)), ROUNDS)?;
        let [few, many] = [0, 1].map(|at| times[at].median);
        let [small, large] =
            [account.peak_mebibytes(&lines[0])?, account.peak_mebibytes(&lines[1])?];
        let name = option.split(' ').next().unwrap_or_default();
        println!("  {name:<10}{few:>8.2} and{many:>8.2} ms{small:>8.1} and{large:>6.1} MiB");
        let linear = (COUNTS[1] / COUNTS[0]) as f64;
        print_target("time", linear, "that of fewer", many / few);
        print_target("memory", linear, "that of fewer", large / small);
    }
    Ok(())
}
