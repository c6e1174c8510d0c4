//! Builds, tests and measures agentbox. `xtask/README.md` describes each command.

mod aarch64;
mod agents;
mod apt;
mod bench;
mod binaries;
mod cache;
mod conda;
mod debian;
mod deny;
mod dist;
mod engines;
mod files;
mod firecracker;
mod frameworks;
mod guest;
mod install;
mod kubernetes;
mod node;
#[cfg(target_arch = "x86_64")]
mod order;
mod process;
mod python;
mod runsc;
mod screenshot;
mod selinux;
mod setup;
mod side_build;
mod signals;
mod stage;
mod stress;
mod test;
mod tidy;
mod typescript;
mod workspace;

use std::ffi::OsString;
use std::os::unix::process::CommandExt as _;
use std::path::PathBuf;
use std::process::{Command, ExitCode};

use anyhow::{Context as _, Result};
use clap::Parser;

use crate::workspace::Workspace;

/// Builds, tests and measures agentbox. Each command installs the packages that it needs.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Install missing system packages with apt
    Setup {
        /// What to prepare for [default: everything]
        sets: Vec<setup::Set>,
    },
    /// Install and download all that `test` needs, and build nothing
    Fetch,
    /// Build the static release binaries into target/dist
    Build,
    /// Build, then pack a tarball, a Debian package, the wheel and the npm package into target/dist
    Dist(dist::Options),
    /// Build, then pack the Python package and the binary into a wheel in target/dist
    Wheel(python::Options),
    /// Build, then pack the TypeScript package and the binary into a tarball in target/dist
    Npm(typescript::Options),
    /// Build quickly, then run agentbox with the given arguments
    #[command(disable_help_flag = true)]
    Run {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        args: Vec<OsString>,
    },
    /// Run every test, on this machine and in the QEMU guests
    Test(test::Options),
    /// Run thousands of sandboxes at once, kill them at random, and fail each step of their set-up
    Stress,
    /// Run shell text as root in a QEMU guest, with agentbox on its PATH
    Guest(guest::Options),
    /// Fetch the kernel and QEMU for the microVM tests, and print the variables that name them
    MicrovmEnv,
    /// Check unsafe code, file headers and lengths, and the docs
    Tidy,
    /// Check the dependencies' licences, sources and duplicates
    Deny,
    /// Check that the source compiles for aarch64
    CheckAarch64,
    /// Build for aarch64, and run `agentbox verify` in an emulated guest
    TestAarch64(Prebuilt),
    /// Test SELinux labels in a guest that enforces a policy
    TestSelinux(Prebuilt),
    /// Check the Python code with ruff and mypy
    LintPython,
    /// Check the TypeScript code with Prettier, tsc and ESLint
    LintTypescript,
    /// Measure agentbox beside its peers
    Bench(bench::Options),
    /// Record which functions a start runs, for the linker to put side by side
    #[cfg(target_arch = "x86_64")]
    Order(order::Options),
    /// Run a short session at a terminal, and draw it for the README
    Screenshot(screenshot::Options),
    #[command(hide = true)]
    BenchClient(bench::Client),
    #[command(hide = true)]
    BenchOci(bench::Contest),
    #[command(hide = true)]
    BenchEnvironments { agentbox: PathBuf, rounds: usize },
}

#[derive(clap::Args)]
struct Prebuilt {
    /// Test this binary and the agentbox-oci beside it, instead of building them
    #[arg(long, value_name = "FILE")]
    binary: Option<PathBuf>,
}

fn main() -> ExitCode {
    perform(Task::parse()).unwrap_or_else(|error| {
        eprintln!("xtask: error: {error:#}");
        ExitCode::FAILURE
    })
}

fn perform(task: Task) -> Result<ExitCode> {
    // Not for every task: the benchmark's client runs in a sandbox, far from any checkout.
    let workspace = Workspace::locate;
    match task {
        Task::Setup { sets } if sets.is_empty() => {
            setup::ensure(clap::ValueEnum::value_variants())?
        }
        Task::Setup { sets } => setup::ensure(&sets)?,
        Task::Fetch => test::fetch(&workspace()?)?,
        Task::Build => {
            eprintln!("xtask: built {}", binaries::build_optimised(&workspace()?)?.display())
        }
        Task::Dist(options) => options.run(&workspace()?)?,
        Task::Wheel(options) => options.run(&workspace()?)?,
        Task::Npm(options) => options.run(&workspace()?)?,
        Task::Run { args } => {
            let agentbox = binaries::build(&workspace()?)?;
            let error = Command::new(&agentbox).args(args).exec();
            return Err(error).with_context(|| format!("cannot run {}", agentbox.display()));
        }
        Task::Test(options) => {
            signals::restore().and_then(|()| test::run(&workspace()?, &options))?
        }
        Task::Stress => signals::restore().and_then(|()| stress::run(&workspace()?))?,
        Task::Guest(options) => return guest::shell(&workspace()?, &options).map(ExitCode::from),
        Task::MicrovmEnv => {
            for (name, path) in guest::microvm_variables()? {
                println!("export {name}='{}'", path.display().to_string().replace('\'', r"'\''"));
            }
        }
        Task::Tidy => tidy::run(&workspace()?.root)?,
        Task::Deny => deny::check(&workspace()?)?,
        Task::CheckAarch64 => {
            let workspace = workspace()?;
            aarch64::check(&workspace, aarch64::prepare(&workspace)?)?;
        }
        Task::TestAarch64(Prebuilt { binary }) => aarch64::test(&workspace()?, binary)?,
        Task::TestSelinux(Prebuilt { binary }) => selinux::test(&workspace()?, binary)?,
        Task::LintPython => python::lint(&workspace()?)?,
        Task::LintTypescript => typescript::lint(&workspace()?)?,
        Task::Bench(options) => bench::run(&workspace()?, &options)?,
        #[cfg(target_arch = "x86_64")]
        Task::Order(options) => order::run(&workspace()?, options)?,
        Task::Screenshot(options) => screenshot::run(&workspace()?, &options)?,
        Task::BenchClient(client) => client.run()?,
        Task::BenchEnvironments { agentbox, rounds } => {
            bench::environments::run(&agentbox, rounds)?
        }
        Task::BenchOci(contest) => contest.run()?,
    }
    Ok(ExitCode::SUCCESS)
}
