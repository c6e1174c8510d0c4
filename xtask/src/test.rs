//! Runs the tests: all of them on this machine, then the black-box tests in each guest.

use std::panic::resume_unwind;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context as _, Result, ensure};

use crate::guest::{self, Guest, Job, Unavailable};
use crate::process::is_root;
use crate::setup::{self, Set};
use crate::workspace::{Workspace, executables};
use crate::{apt, binaries, engines, firecracker, kubernetes, python};

const GUEST_TIME_LIMIT: Duration = Duration::from_secs(15 * 60);

#[derive(clap::Args)]
pub struct Options {
    /// Test on this machine only
    #[arg(long, conflicts_with = "guest")]
    host: bool,
    /// Test in the guests only
    #[arg(long)]
    guest: bool,
    /// Instead, have a Kubernetes cluster in a guest complete the example Job
    #[arg(long, conflicts_with_all = ["host", "guest", "filter"])]
    kubernetes: bool,
    /// Test only on real Firecracker, which $AGENTBOX_FIRECRACKER names, in a guest
    #[arg(long, conflicts_with_all = ["host", "guest", "kubernetes"])]
    firecracker: bool,
    /// Run only the tests whose names contain this
    filter: Option<String>,
}

/// So that the downloads can overlap a build.
pub fn fetch(workspace: &Workspace) -> Result<()> {
    setup::ensure(&[Set::Build, Set::Test, Set::Python, Set::Guest])?;
    python::tools(workspace)?;
    is_root().then(engines::obtain).transpose()?;
    guest::fetch()
}

/// Runs every stage even after one has failed, and ends with a line for each.
pub fn run(workspace: &Workspace, options: &Options) -> Result<()> {
    if options.kubernetes {
        return kubernetes::test(workspace);
    }
    setup::ensure(&[Set::Build, Set::Test])?;
    let agentbox = binaries::build(workspace)?;
    let blackbox = build_tests(workspace)?;
    let filter = options.filter.as_deref();

    if options.firecracker {
        return on_firecracker(workspace, &agentbox, &blackbox, filter);
    }

    let mut stages = Vec::new();
    if !options.guest {
        stages.push(Stage::run("host".into(), || on_host(workspace, &agentbox, filter)));
        stages.push(Stage::run("python".into(), || {
            python::test(workspace, &python::wheel(workspace, &agentbox)?, filter)
        }));
    }
    if !options.host {
        // Before they part, since two would each try to install it.
        if apt::is_available() {
            setup::ensure(&[Set::Guest])?;
        }
        // Each runs one test at a time, which keeps about one core busy.
        let test = |guest: &Guest| {
            Stage::run(guest.to_string(), || {
                in_guest(workspace, guest, &agentbox, &blackbox, filter)
            })
        };
        thread::scope(|scope| {
            let running = guest::GUESTS.each_ref().map(|guest| scope.spawn(move || test(guest)));
            stages.extend(
                running.map(|guest| guest.join().unwrap_or_else(|panic| resume_unwind(panic))),
            );
        });
    }

    let may_skip = !options.guest && env::var_os("CI").is_none_or(|value| value.is_empty());
    let mut failures = 0;
    for Stage { name, result, seconds } in stages {
        match result {
            Ok(()) => eprintln!("xtask: {name}: passed in {seconds} s"),
            Err(error) if may_skip && error.is::<Unavailable>() => {
                eprintln!("xtask: {name}: SKIPPED: {error:#}");
            }
            Err(error) => {
                failures += 1;
                eprintln!("xtask: {name}: FAILED after {seconds} s: {error:#}");
            }
        }
    }
    eprintln!("xtask: real Firecracker: SKIPPED: it takes --firecracker, and a binary of your own");
    ensure!(failures == 0, "the tests failed");
    Ok(())
}

/// The tests of one machine, and how they went.
struct Stage {
    name: String,
    result: Result<()>,
    seconds: u64,
}

impl Stage {
    fn run(name: String, test: impl FnOnce() -> Result<()>) -> Self {
        eprintln!("xtask: testing: {name}");
        let start = Instant::now();
        let result = test();
        Self { name, result, seconds: start.elapsed().as_secs() }
    }
}

/// Builds all the tests, and returns the black-box one. Selecting that target alone would resolve
/// features differently, and compile the dependencies a second time.
fn build_tests(workspace: &Workspace) -> Result<PathBuf> {
    let built = executables(workspace.cargo().args(["test", "--workspace", "--no-run"]))?;
    let blackbox = built.into_iter().find(|test| test.name == "blackbox");
    Ok(blackbox.context("Cargo built no test named `blackbox`")?.path)
}

fn on_host(workspace: &Workspace, agentbox: &Path, filter: Option<&str>) -> Result<()> {
    // The engine tests need root, and without apt they look for the system's own engines.
    let engines = (is_root() && apt::is_available()).then(engines::obtain).transpose()?;
    // The tests that need these say so when they are skipped.
    let microvm = match guest::microvm_variables() {
        Err(error) if error.is::<Unavailable>() => Vec::new(),
        other => other?,
    };
    let status = workspace
        .cargo()
        .args(["test", "--workspace", "--no-fail-fast", "--"])
        .args(filter)
        .env("AGENTBOX_BIN", agentbox)
        .envs(microvm)
        .envs(engines.map(|tree| ("AGENTBOX_TEST_ENGINES", tree)))
        .status()
        .context("cannot start Cargo")?;
    ensure!(status.success(), "`cargo test` failed ({status})");
    Ok(())
}

fn in_guest(
    workspace: &Workspace,
    guest: &Guest,
    agentbox: &Path,
    blackbox: &Path,
    filter: Option<&str>,
) -> Result<()> {
    let mut command = vec!["blackbox", "--test-threads=1", "--color=never"];
    command.extend(filter);
    let oci = agentbox.with_file_name("agentbox-oci");
    let label = guest.to_string();
    let job = Job {
        label: Some(&label),
        programs: &[("agentbox", agentbox), ("agentbox-oci", &oci), ("blackbox", blackbox)],
        command: &command,
        time_limit: GUEST_TIME_LIMIT,
    };
    let status = guest.run(workspace, &job)?;
    ensure!(status == 0, "the black-box tests exited with status {status}");
    Ok(())
}

fn on_firecracker(
    workspace: &Workspace,
    agentbox: &Path,
    blackbox: &Path,
    filter: Option<&str>,
) -> Result<()> {
    let mut command = vec!["blackbox", "--test-threads=2", "--color=never"];
    command.extend(filter);
    let oci = agentbox.with_file_name("agentbox-oci");
    firecracker::run(
        workspace,
        &[("agentbox", agentbox), ("agentbox-oci", &oci), ("blackbox", blackbox)],
        &command,
    )
}
