//! The command line: parses, calls down, and prints the answer.

mod agent;
mod build;
mod changes;
mod cp;
mod docker;
mod doctor;
mod exec;
mod home;
mod image;
mod kernel;
mod learn;
#[cfg(feature = "mcp")]
mod mcp;
mod named;
mod options;
mod policy;
mod print;
#[cfg(all(test, feature = "mcp"))]
mod reference;
mod serve;
mod shell;
mod snapshots;
mod update;
mod usage;
mod verify;

use std::{env, ffi::OsString, process::ExitCode};

use agentbox_core::{error::Result, report::FAILURE_STATUS, sys};
use clap::{CommandFactory, Parser, Subcommand};

pub(crate) use self::serve::serve_if_asked;
use crate::sandbox::launcher;

/// Confines each command that an AI agent runs
#[derive(Parser)]
#[command(
    name = "agentbox",
    version,
    max_term_width = 100,
    after_help = "Examples:\n  agentbox exec -- ls -l\n  agentbox exec --policy dev -- make check\n  agentbox run --rm alpine:3 echo hello"
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

// Deferred, so that a run builds the options of its own subcommand alone.
#[derive(Subcommand)]
#[command(defer = true)]
enum Command {
    /// Run one command in a sandbox, on the host's own tools
    Exec(Box<exec::Exec>),
    /// Run one command on an image, as `docker run` does
    Run(Box<exec::Run>),
    /// Run a coding agent, such as claude or codex, with its keys kept outside
    Agent(Box<agent::Agent>),
    /// List and remove the homes that `--home` and `agent` keep
    #[command(subcommand)]
    Home(home::Command),
    /// Start a named sandbox, in which files and servers last from one `exec --in` to the next
    Start(Box<named::Start>),
    /// End named sandboxes
    Stop(named::Stop),
    /// List the named sandboxes
    Ps(named::Ps),
    /// Change the rules, secrets, published ports or lifetime of a named sandbox, while it runs
    Update(update::Update),
    /// Act as an agent's shell, and run each of its commands in a named sandbox
    Shell(shell::Shell),
    /// Copy files into or out of a named sandbox, as `docker cp` does
    Cp(cp::Cp),
    /// Store the files of a named sandbox as an image, while it keeps running
    Snapshot(snapshots::OfImage),
    /// Start new named sandboxes with the options of one, and a copy of its files
    Fork(snapshots::Fork),
    /// End the processes of a named sandbox, and put its files back to a snapshot
    Rollback(snapshots::OfImage),
    /// List, show, apply and discard what runs with `--workspace cow` have changed
    Changes(changes::Changes),
    /// Serve one sandbox to an agent, as Model Context Protocol tools on stdio
    #[cfg(feature = "mcp")]
    Mcp(Box<mcp::Mcp>),
    /// Answer the requests of an SDK on an inherited socket
    Serve(serve::Serve),
    /// Import, pull, build, export, push, list and remove images
    Image(image::Image),
    /// Prepare, show and remove the kernel that microVMs boot
    Kernel(kernel::Kernel),
    /// List, show, check and learn policies
    #[command(subcommand)]
    Policy(policy::Command),
    /// Say which tier a job calls for, and whether this host can run it
    Recommend(doctor::Recommend),
    /// Try each tier and kernel feature, and say how to get those that do not work
    Doctor(doctor::Doctor),
    /// Probe a sandbox with these options from inside, and say which protections held
    Verify(Box<verify::Verify>),
    /// Print a completion script for a shell
    Completions {
        /// The shell that will load it
        shell: clap_complete::Shell,
    },
}

impl Command {
    /// Whether its caller reads JSON, and so learns of an error from a result.
    fn fails_with_result(&self) -> bool {
        match self {
            Self::Start(it) => it.json,
            Self::Update(it) => it.json,
            Self::Snapshot(it) | Self::Rollback(it) => it.json,
            Self::Fork(it) => it.json,
            _ => false,
        }
    }
}

/// For the man pages.
pub fn command_line() -> clap::Command {
    Cli::command()
}

pub fn main() -> ExitCode {
    sys::process::keep_heap();
    serve_if_asked();
    crate::verify::serve_if_asked();
    launcher::appoint_self();
    let args: Vec<OsString> = env::args_os().collect();
    let result = shell::run_if_called_as_shell(&args)
        .or_else(|| exec::Exec::parse_common(&args).map(exec::Exec::run))
        .unwrap_or_else(|| parse_and_run(&args));
    ExitCode::from(result.unwrap_or_else(|error| {
        print::messages([error.to_string()]);
        FAILURE_STATUS
    }))
}

// Inlined, its large stack frame would cost every `exec` some page faults.
#[inline(never)]
fn parse_and_run(args: &[OsString]) -> Result<u8> {
    match Cli::try_parse_from(args) {
        Ok(Cli { command }) if command.fails_with_result() => {
            run(command).or_else(|error| exec::Answer::JSON.fail(error))
        }
        Ok(Cli { command }) => run(command),
        Err(error) => usage::answer(&error, args),
    }
}

fn run(command: Command) -> Result<u8> {
    match command {
        Command::Exec(exec) => exec.run(),
        Command::Run(run) => run.run(),
        Command::Agent(agent) => agent.run(),
        Command::Home(home) => home.run(),
        Command::Start(start) => start.run(),
        Command::Stop(stop) => stop.run(),
        Command::Ps(ps) => ps.run(),
        Command::Update(update) => update.run(),
        Command::Shell(shell) => shell.run(),
        Command::Cp(cp) => cp.run(),
        Command::Snapshot(snapshot) => snapshot.snapshot(),
        Command::Fork(fork) => fork.run(),
        Command::Rollback(rollback) => rollback.rollback(),
        Command::Changes(changes) => changes.run(),
        #[cfg(feature = "mcp")]
        Command::Mcp(mcp) => mcp.run(),
        Command::Serve(serve) => serve.run(),
        Command::Image(image) => image.run(),
        Command::Kernel(kernel) => kernel.run(),
        Command::Policy(policy) => policy.run(),
        Command::Recommend(recommend) => recommend.run(),
        Command::Doctor(doctor) => doctor.run(),
        Command::Verify(verify) => verify.run(),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "agentbox", &mut script);
            print::stdout(&script).map(|()| 0)
        }
    }
}
