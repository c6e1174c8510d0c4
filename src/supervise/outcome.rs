//! Decides a run's outcome from how the command ended and why.

use std::{io, time::Duration};

use crate::{
    error::{Error, ErrorKind, describe},
    plan::Plan,
    report::{Denial, Outcome, Report},
    text::{inert, shell_word},
    tier::{End, Summary},
};

/// Why the supervisor ended a run. The first cause stands, however the command then ends.
pub(super) enum Cause {
    TimedOut,
    OutOfMemory,
    Cancelled,
    /// A signal came when only the output was left to pass on.
    Signaled(i32),
    Failed(Error),
}

#[derive(Default)]
pub(super) struct Ending {
    pub cause: Option<Cause>,
    pub end: Option<End>,
}

impl Ending {
    pub(super) fn into_report(self, plan: &Plan, summary: Summary, wall_time: Duration) -> Report {
        let limits = &plan.limits;
        let over = |outcome, status, denial| Report {
            denials: vec![denial],
            ..Report::new(outcome, status)
        };
        let mut report = match (self.cause, self.end) {
            (Some(Cause::TimedOut), _) => {
                let fixed = limits.timeout.doubled().map(|longer| {
                    Denial::limit("timeout").fixed_by("--timeout", longer.to_string())
                });
                over(Outcome::TimedOut, 124, fixed.unwrap_or_else(|| Denial::limit("timeout")))
            }
            (Some(Cause::OutOfMemory), _) => {
                let more = limits.memory.doubled().to_string();
                over(Outcome::OutOfMemory, 137, Denial::limit("memory").fixed_by("--memory", more))
            }
            (Some(Cause::Cancelled), _) => Report::new(Outcome::Cancelled, 143),
            (Some(Cause::Failed(error)), _) => error.with_kind(ErrorKind::Runtime).into(),
            (Some(Cause::Signaled(signal)), _) | (None, Some(End::Signaled(signal))) => {
                Report { signal: Some(signal), ..Report::new(Outcome::Signaled, 128 + signal) }
            }
            (None, Some(End::Exited(status))) => Report::new(Outcome::Exited, status),
            (None, Some(End::NotExecuted { errno, program_exists })) => {
                not_executed(plan, errno, program_exists)
            }
            (None, None) => {
                Error::runtime("the sandbox's first process was killed from outside").into()
            }
        };
        if let Some(End::Signaled(signal)) = self.end {
            report.signal = Some(signal);
        }
        report.tier = plan.tier.to_string();
        report.wall_ms = milliseconds(wall_time);
        report.cpu_ms = milliseconds(summary.cpu_time);
        report.peak_memory_bytes = summary.peak_memory;
        report.enforced = Some(summary.enforced);
        report.denials.extend(summary.denials);
        report.warnings = plan.warnings.iter().cloned().chain(summary.warnings).collect();
        report
    }
}

fn milliseconds(duration: Duration) -> f64 {
    (duration.as_secs_f64() * 1e6).round() / 1e3
}

fn not_executed(plan: &Plan, errno: i32, program_exists: bool) -> Report {
    let program = plan.process.args.first().map(shell_word).unwrap_or_default();
    let cause = describe(&io::Error::from_raw_os_error(errno));
    let (outcome, status, message) = match errno {
        libc::ENOENT if let Some(image) = &plan.image => {
            let what = if program_exists { "its interpreter is not" } else { "not" };
            let place = if image.is_tools { "among the tools; add it with --tools" } else { "in the image; give its full path, or choose another image" };
            (Outcome::NotFound, 127, format!("{what} found {place}"))
        }
        libc::ENOENT if program_exists => (
            Outcome::NotFound,
            127,
            "its interpreter is not in the sandbox; share that with --ro".to_owned(),
        ),
        libc::ENOENT if plan.has_toolchains => (
            Outcome::NotFound,
            127,
            "not found in the sandbox; try --explain to see what is missing, --ro to share it, or -c for shell text"
                .to_owned(),
        ),
        libc::ENOENT => (
            Outcome::NotFound,
            127,
            "not found in the sandbox; try --policy dev for your own tools, --ro to share it, or -c for shell text"
                .to_owned(),
        ),
        libc::EACCES => (
            Outcome::NotExecutable,
            126,
            format!(
                "{cause}; it must be an executable file, and not on a noexec mount such as the default /tmp"
            ),
        ),
        libc::ENOEXEC => {
            (Outcome::NotExecutable, 126, format!("{cause}; a script needs a #! line"))
        }
        _ => (Outcome::NotExecutable, 126, cause),
    };
    Report {
        error: Some(format!("cannot run {}: {message}", inert(&program))),
        ..Report::new(outcome, status)
    }
}
