//! `agentbox exec` and `agentbox run`.

use std::{
    ffi::OsString,
    fs::File,
    io::{IsTerminal, Write, stderr, stdin, stdout},
    path::{Path, PathBuf},
};

use agentbox_core::{
    error::{Error, Result, Step},
    plan::{Label, Plan, Tier},
    report::{FAILURE_STATUS, Report},
    seccomp,
    sys::{self, channel::Channel},
};
use agentbox_host::{Host, stdio::Io};
use agentbox_policy::{
    Layers,
    values::{Pull, UserPath},
};
use clap::{Args, Parser};

use super::{
    options::{Options, hidden},
    print,
};
use crate::{
    supervise::{self, named},
    tier::Prefork,
};

// A doc comment here would replace the description of each subcommand that has these.
#[derive(Args)]
pub(super) struct CommandLine {
    /// Run this text with /bin/sh
    #[arg(
        short = 'c',
        value_name = "SHELL TEXT",
        allow_hyphen_values = true,
        conflicts_with = "command"
    )]
    shell_text: Option<OsString>,
    /// The program and its arguments. No word after the program is an option of agentbox
    #[arg(trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl CommandLine {
    /// None, if an image's own command is to run.
    pub(super) fn into_args(self, options: &mut Options) -> Vec<OsString> {
        match self.shell_text {
            Some(text) => {
                options.bypass_entrypoint();
                vec!["/bin/sh".into(), "-c".into(), "--".into(), text]
            }
            None => self.command,
        }
    }
}

#[derive(Args)]
#[command(
    args_override_self = true,
    override_usage = "agentbox exec [OPTIONS] [--] COMMAND [ARG]...\n       agentbox exec [OPTIONS] -c 'SHELL TEXT'\n       agentbox exec --in NAME [--] COMMAND [ARG]...",
    mut_arg("lifetime", hidden),
    after_help = "By default the command reads the current directory and the host's programs, and nothing \
                  else. If it fails because a file is missing, --explain says which option shares that.\n\n\
                  Exit status: the command's own; 124 timed out; 137 out of memory; 125 agentbox failed; \
                  126 not executable; 127 not found.\n\n\
                  Examples:\n  agentbox exec -- grep -r main src\n  \
                  agentbox exec --workspace rw -c 'ls > listing.txt'\n  \
                  agentbox exec --allow example.com -- curl https://example.com"
)]
pub(super) struct Exec {
    #[command(flatten)]
    command: CommandLine,
    /// Run it in a sandbox that `agentbox start` has made, under that one's policy
    #[arg(long = "in", value_name = "NAME", conflicts_with = "dry_run")]
    sandbox: Option<Label>,
    #[command(flatten)]
    options: Options,
    #[command(flatten)]
    output: Output,
}

/// The options of `exec` that most calls make do with. Building the parser for all the others takes
/// several per cent of a run.
#[derive(Parser)]
#[command(args_override_self = true, disable_help_flag = true)]
struct CommonExec {
    #[command(flatten)]
    command: CommandLine,
    #[arg(long = "in", conflicts_with = "dry_run")]
    sandbox: Option<Label>,
    #[arg(long)]
    policy: Option<OsString>,
    #[command(flatten)]
    output: Output,
}

#[derive(Args)]
#[command(
    args_override_self = true,
    override_usage = "agentbox run [OPTIONS] IMAGE [COMMAND [ARG]...]",
    mut_arg("lifetime", hidden),
    mut_arg("image", hidden),
    mut_arg("tools", hidden),
    mut_arg("workspace", |arg| arg.help(
        "How the current directory is shared: ro, rw, cow or none [default: none, or as --policy says]"
    )),
    mut_arg("interactive", |arg| arg.help("Pass stdin on")),
    mut_arg("tty", |arg| arg.help("Give the command a terminal")),
    mut_arg("no_tty", hidden)
)]
pub(super) struct Run {
    /// The image, and then the command or the entrypoint's arguments
    #[arg(trailing_var_arg = true, required = true, value_name = "IMAGE")]
    words: Vec<OsString>,
    #[command(flatten)]
    options: Options,
    #[command(flatten)]
    output: Output,
}

#[derive(Args)]
#[command(next_help_heading = "Input and output")]
pub(super) struct Output {
    /// Capture the output, and print one JSON result
    #[arg(long)]
    pub json: bool,
    /// Write the result, less the output, to a file
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// With --report, keep warnings and denials off stderr
    #[arg(short, long, hide_short_help = true)]
    quiet: bool,
    /// Kill the command once the other end of this inherited socket is closed
    #[arg(long, value_name = "FD", hide_short_help = true)]
    lifeline_fd: Option<u16>,
    /// Print the resolved plan as JSON, and run nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Accepted: stdin is always passed on
    #[arg(short, long)]
    interactive: bool,
    /// Give the command a terminal [default: when stdin, stdout and stderr are terminals]
    #[arg(short, long, overrides_with = "no_tty")]
    tty: bool,
    /// Give the command pipes, even at a terminal
    #[arg(long)]
    no_tty: bool,
}

impl Output {
    /// Whether only the result tells of warnings and denials.
    pub(super) fn is_silent(&self) -> bool {
        self.json || self.quiet && self.report.is_some()
    }

    pub(super) fn lifeline(&self) -> Result<Option<Channel>> {
        let adopt = |fd| sys::process::copy_inherited(fd).map(Channel::from);
        self.lifeline_fd.map(adopt).transpose().map_err(|cause| {
            Error::input("--lifeline-fd names no open descriptor")
                .caused_by(cause)
                .with_remedy("pass one end of a socket pair")
        })
    }

    pub(super) fn io(&self) -> Io {
        let at_terminal =
            || stdin().is_terminal() && stdout().is_terminal() && stderr().is_terminal();
        let terminal = self.tty || !self.no_tty && !self.json && at_terminal();
        Io { capture: self.json, terminal, ..Io::PASSED_ON }
    }
}

impl Exec {
    /// `None` for any command line that takes the whole parser, if only to report an error.
    pub(super) fn parse_common(args: &[OsString]) -> Option<Self> {
        let args = args.get(1..).filter(|args| args.first().is_some_and(|it| it == "exec"))?;
        let CommonExec { command, sandbox, policy, output } =
            CommonExec::try_parse_from(args).ok()?;
        Some(Self { command, sandbox, options: Options::of_policy(policy), output })
    }

    pub(super) fn run(self) -> Result<u8> {
        let Self { command, sandbox, mut options, output } = self;
        let args = command.into_args(&mut options);
        match sandbox {
            Some(name) => output.answer(|output, host| output.call(&name, options, args, host)),
            None => output.answer(|output, host| output.launch(options, args, host)),
        }
    }
}

impl Run {
    pub(super) fn run(self) -> Result<u8> {
        let Self { mut words, options, mut output } = self;
        let image = words.remove(0);
        output.no_tty = !output.tty;
        let options = image.to_string_lossy().parse().and_then(|image| options.on_image(image));
        if !output.interactive {
            close_stdin()?;
        }
        output.answer(|output, host| output.launch(options?, words, host))
    }
}

impl Output {
    /// Tells of the result of `run`, if it has one, or of why it failed.
    pub(super) fn answer(
        self,
        run: impl FnOnce(&Self, &Host) -> Result<Option<Report>>,
    ) -> Result<u8> {
        let host = Host::observe();
        // Opened first, so that it can be guarded, and can tell of a failure to set up.
        let answer = match Answer::open(self.json, self.report_path(), &host) {
            Ok(answer) => answer,
            Err(error) => return Answer { json: self.json, file: None }.fail(error),
        };
        match run(&self, &host) {
            // No mount has guarded the file there, and now nothing is left that could change it.
            Ok(Some(report)) if report.tier == Tier::Process.to_string() => {
                Answer::open(self.json, self.report_path(), &host)?.give(report)
            }
            Ok(Some(report)) => answer.give(report),
            Ok(None) => Ok(0),
            Err(error) => answer.fail(error),
        }
    }

    pub(super) fn report_path(&self) -> Option<&Path> {
        self.report.as_deref().filter(|_| !self.dry_run)
    }

    fn launch(&self, options: Options, args: Vec<OsString>, host: &Host) -> Result<Option<Report>> {
        let mut layers = options.for_one_command()?.into_layers(host)?;
        layers.guarded.extend(self.report_path().map(|path| UserPath(path.into())));
        if self.dry_run {
            return dry_run(layers, args, host).map(|()| None);
        }
        agentbox_image::attach(&mut layers, host)?;
        let prefork = Prefork::start(&layers, host);
        let (mut plan, caller) =
            (agentbox_policy::plan_to_run(layers, args, host)?, self.lifeline()?);
        if self.is_silent() {
            return supervise::run(prefork, &mut plan, self.io(), caller.as_ref()).map(Some);
        }
        run_explained(prefork, plan, self.io(), caller.as_ref()).map(Some)
    }

    fn call(
        &self,
        name: &Label,
        options: Options,
        args: Vec<OsString>,
        host: &Host,
    ) -> Result<Option<Report>> {
        let mut options =
            options.into_call(args, host)?.ok_or_else(|| super::named::widening(name))?;
        if let Some(file) = self.report_path() {
            options.rely_on("--report", file, host);
        }
        let report = named::call(name, options, self.io(), self.lifeline()?.as_ref())?;
        if !self.is_silent() {
            // The changes are the sandbox's, and `stop` tells of them.
            print::explain(&report.without_changes());
        }
        Ok(Some(report))
    }
}

/// Runs a plan, and says on stderr what kept the run from being clean.
pub(super) fn run_explained(
    prefork: Prefork,
    mut plan: Plan,
    io: Io,
    caller: Option<&Channel>,
) -> Result<Report> {
    // Said before the command runs, since they explain what it will find.
    let early = std::mem::take(&mut plan.warnings);
    print::messages(early.clone());
    let mut report = supervise::run(prefork, &mut plan, io, caller)?;
    print::explain(&report);
    report.warnings.splice(..0, early);
    Ok(report)
}

/// Where the result goes.
pub(super) struct Answer {
    json: bool,
    file: Option<File>,
}

impl Answer {
    pub(super) const JSON: Self = Self { json: true, file: None };

    pub(super) fn open(json: bool, report: Option<&Path>, host: &Host) -> Result<Self> {
        let file = report.map(|path| agentbox_policy::create_output(path, host)).transpose();
        Ok(Self { json, file: file.map_err(|error| error.within("--report"))? })
    }

    pub(super) fn fail(self, error: Error) -> Result<u8> {
        print::messages((!self.json).then(|| error.to_string()));
        self.give(error.into())
    }

    /// Returns the exit status.
    fn give(self, report: Report) -> Result<u8> {
        let written = self.file.map_or(Ok(()), |mut file| {
            let mut without_output = report.clone();
            (without_output.stdout, without_output.stderr) = Default::default();
            file.write_all(&print::json_line(&without_output)?).step("write the report")
        });
        if self.json {
            print::json(&report)?;
        }
        written?;
        report.interrupt.map_or(Ok(()), supervise::pass_on).step("pass on the interrupt")?;
        Ok(u8::try_from(report.exit_code).unwrap_or(FAILURE_STATUS))
    }
}

pub(super) fn dry_run(mut layers: Layers, args: Vec<OsString>, host: &Host) -> Result<()> {
    layers.settings.pull = Some(Pull::Never);
    agentbox_image::attach(&mut layers, host)?;
    let plan = agentbox_policy::plan(layers, args, host)?;
    seccomp::for_command(&plan.seccomp, &seccomp::Extras::default())?;
    print::pretty_json(&plan)
}

pub(super) fn close_stdin() -> Result<()> {
    File::open("/dev/null")
        .and_then(|null| Ok(rustix::stdio::dup2_stdin(null)?))
        .step("close stdin")
}
