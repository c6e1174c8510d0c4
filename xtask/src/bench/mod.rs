//! Measures agentbox beside its peers.

pub mod account;
mod changes;
mod chart;
mod density;
pub mod environments;
mod gvisor;
mod images;
mod inside;
mod network;
mod oci;
mod scaling;
mod sdks;
mod startup;
mod timing;
mod traffic;

use std::path::PathBuf;
use std::{fs, thread};

use anyhow::Result;

pub use self::account::{Account, Role};
pub use self::oci::Contest;
pub use self::traffic::Client;
use crate::guest::Unavailable;
use crate::setup::{self, Set};
use crate::workspace::Workspace;
use crate::{binaries, firecracker};

#[derive(clap::Args)]
pub struct Options {
    /// What to measure [default: everything]
    suite: Option<Suite>,
    /// How many times each start-up is timed
    #[arg(long, default_value_t = 300, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// Measure this agentbox, and the agentbox-oci beside it, and build none
    #[arg(long, value_name = "FILE")]
    binary: Option<PathBuf>,
    /// Draw the start-up times in this SVG file
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Suite {
    /// The time to start and end a sandbox around `true`
    Startup,
    /// Sandboxes a second on all cores, and what 500 idle ones cost
    Density,
    /// A compile, a computation and a walk, inside and outside
    Inside,
    /// Start-up with 100 and 1,000 mounts, rules and hidden paths
    Scaling,
    /// The gateway's speed, and its memory under a thousand connections
    Network,
    /// The time to run an OCI bundle, beside runc and crun
    Oci,
    /// Start-up on an image or on tools, importing beside umoci, and environments beside Podman
    Images,
    /// What agentbox adds to a bare boot of $AGENTBOX_FIRECRACKER, in an emulated guest
    Firecracker,
    /// Start-up in repositories of 1,000 and 100,000 files, and a call with a large change set
    Changes,
    /// Start-up on the gvisor tier, beside bare runsc
    Gvisor,
    /// Calls, large files and 200 sandboxes from Python and from TypeScript
    Sdks,
}

/// Prints the results. A missed target is reported and is no error, since load can cause one.
pub fn run(workspace: &Workspace, options: &Options) -> Result<()> {
    setup::ensure(&[Set::Build, Set::Bench])?;
    let agentbox =
        options.binary.clone().map_or_else(|| binaries::build_optimised(workspace), Ok)?;
    println!("{}", machine()?);
    let all = clap::ValueEnum::value_variants();
    for suite in if options.suite.is_some() { options.suite.as_slice() } else { all } {
        match suite {
            Suite::Startup => {
                startup::run(&agentbox, options.rounds.into(), options.chart.as_deref())?
            }
            Suite::Density => density::run(&agentbox, options.rounds.into())?,
            Suite::Inside => inside::run(&agentbox)?,
            Suite::Scaling => scaling::run(&agentbox)?,
            Suite::Network => network::run(&agentbox)?,
            Suite::Images => {
                images::run(&agentbox, options.rounds.into())?;
                environments::run_with_range(&agentbox, options.rounds.into())?
            }
            Suite::Changes => changes::run(&agentbox, options.rounds.into())?,
            Suite::Firecracker => {
                let script = workspace.root.join("xtask/guest/bench-firecracker");
                let programs = [("agentbox", &*agentbox), ("bench", &script)];
                match firecracker::run(workspace, &programs, &["bench", "5"]) {
                    Err(error) if error.is::<Unavailable>() => {
                        println!("\nFirecracker: not measured; {error}")
                    }
                    other => other?,
                }
            }
            Suite::Gvisor => gvisor::run(&agentbox, options.rounds.into())?,
            Suite::Sdks => sdks::run(workspace, &agentbox, options.rounds.into())?,
            Suite::Oci => {
                oci::run(&agentbox.with_file_name("agentbox-oci"), options.rounds.into())?
            }
        }
    }
    Ok(())
}

fn verdict(met: bool) -> &'static str {
    if met { "met" } else { "missed" }
}

fn machine() -> Result<String> {
    let cpuinfo = fs::read_to_string("/proc/cpuinfo")?;
    let model = cpuinfo.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    let load = fs::read_to_string("/proc/loadavg")?;
    Ok(format!(
        "{}, {} cores, Linux {}, load {}",
        model.map_or(std::env::consts::ARCH, |(_, name)| name),
        thread::available_parallelism()?,
        fs::read_to_string("/proc/sys/kernel/osrelease")?.trim(),
        load.split(' ').next().unwrap_or_default(),
    ))
}
