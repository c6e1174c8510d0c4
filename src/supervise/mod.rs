//! Runs one plan to its end: the time limit, signals, stdio, and the result.
//!
//! One thread and one `poll` loop. Nothing in the loop blocks for long, so neither a stalled reader
//! nor a silent writer can hold up the time limit.

mod caller_relay;
mod disk;
mod instance;
pub(crate) mod named;
mod outcome;
mod time_limit;

use std::{
    os::fd::BorrowedFd,
    time::{Duration, Instant},
};

use agentbox_core::{
    error::{Error, Result, Step},
    plan::Plan,
    report::Report,
    sys::{self, channel::Channel, process::Forked},
};
use agentbox_host::stdio::{Io, streams::Stream};
use rustix::event::PollFlags;

use self::{
    caller_relay::{CallerRelay, CallerRequest},
    instance::Instance,
    outcome::Cause,
    time_limit::TimeLimit,
};
use crate::tier::{Event, Prefork};
pub(crate) use agentbox_host::stdio::signals::pass_on;

/// How often a run in the background looks whether its shell has given it the terminal.
const FOREGROUND_INTERVAL: Duration = Duration::from_millis(250);

enum Source {
    CallerRelay(caller_relay::Source),
    Instance(instance::Source),
}

/// Must be called in a process with one thread, whose signals and timers it takes over.
/// That process can start no sandbox or program afterwards.
pub(crate) fn run(
    prefork: Prefork,
    plan: &mut Plan,
    io: Io,
    caller: Option<&Channel>,
) -> Result<Report> {
    let tier = plan.tier;
    agentbox_core::sabotage::weaken(plan);
    supervise(prefork, plan, io, caller).map_err(|error| error.on_tier(tier))
}

/// As [`run`], for a process that has further sandboxes to start.
pub(crate) fn run_in_child(plan: &mut Plan, io: Io) -> Result<Report> {
    let pair = || Channel::pair().step("create a socket pair");
    let ((results, childs_results), (lifeline, childs_lifeline)) = (pair()?, pair()?);
    let forked = sys::process::fork_into(0, None).step("start the sandbox's supervisor")?;
    let Forked::Parent(_supervisor) = forked else {
        sys::process::exit_on_panic();
        drop((results, lifeline));
        // A report's JSON leaves out the options of its denials, and where stderr stands.
        let result = run(Prefork::default(), plan, io, Some(&childs_lifeline)).map(|report| {
            let options = Vec::from_iter(report.denials.iter().map(|it| it.options.clone()));
            (options, report.is_stderr_mid_line, report)
        });
        sys::process::exit(childs_results.send(&result).is_err().into())
    };
    drop(childs_results);
    let result: Option<Result<(Vec<_>, bool, Report)>> =
        results.receive().step("hear the sandbox's supervisor")?;
    let (options, is_mid_line, mut report) =
        result.ok_or_else(|| Error::runtime("the sandbox's supervisor was killed"))??;
    report.is_stderr_mid_line = is_mid_line;
    report.denials.iter_mut().zip(options).for_each(|(denial, options)| denial.options = options);
    Ok(report)
}

fn supervise(
    prefork: Prefork,
    plan: &mut Plan,
    io: Io,
    caller: Option<&Channel>,
) -> Result<Report> {
    let mut time_limit =
        TimeLimit::begin(plan.tier, plan.limits.timeout, plan.limits.stop_timeout, Cause::TimedOut);
    (time_limit.ending.args, time_limit.ending.cwd) =
        (plan.process.args.clone(), plan.process.cwd.clone());
    let (last_moment, overrun) = (time_limit.last_moment, time_limit.overrun.clone());
    let (mut caller_relay, stdio) = CallerRelay::new(io, plan.limits.max_output, caller)?;
    let mut instance = Instance::launch(prefork, plan, stdio, time_limit)?;
    while !instance.is_gone {
        turn(&mut instance, &mut caller_relay).or_else(|error| instance.fail(error))?;
    }
    caller_relay.streams.close_input();
    let mut report = instance.conclude(|gateway| caller_relay.await_flush(gateway, last_moment))?;
    let concluded = caller_relay.conclude(&mut report, last_moment, overrun);
    concluded.map(|_| report).map_err(Error::after_launch)
}

fn turn(instance: &mut Instance, caller_relay: &mut CallerRelay) -> Result<()> {
    let own = caller_relay
        .interests()
        .map(|(source, fd, flags)| (Source::CallerRelay(source), fd, flags));
    let sandbox =
        instance.interests().map(|(source, fd, flags)| (Source::Instance(source), fd, flags));
    let is_in_background = caller_relay.streams.is_in_background();
    let next_look = is_in_background.then(|| Instant::now() + FOREGROUND_INTERVAL);
    let due = instance.due().into_iter().chain(next_look).min();
    for (source, ready) in wait(own.chain(sandbox), due)? {
        match source {
            Source::CallerRelay(source) => {
                if matches!(source, caller_relay::Source::Stream(Stream::Output(_))) {
                    instance.restrict()?;
                }
                match caller_relay
                    .handle(source, &mut |order| instance.running.order(None, order))?
                {
                    Some(CallerRequest::Cancel) => instance.terminate(Cause::Cancelled)?,
                    Some(CallerRequest::Kill) => instance.kill(Cause::Cancelled)?,
                    None => {}
                }
            }
            Source::Instance(source) => {
                for (_, event) in instance.handle(source, ready)? {
                    match event? {
                        Event::Started { terminal, .. } => caller_relay.on_started(terminal)?,
                        _ => caller_relay
                            .on_stopped(&mut |order| instance.running.order(None, order))?,
                    }
                }
            }
        }
    }
    if instance.keep_time().map_err(Error::after_launch)? || is_in_background {
        caller_relay.streams.follow_foreground();
    }
    Ok(())
}

fn wait<'a, T>(
    interests: impl Iterator<Item = (T, BorrowedFd<'a>, PollFlags)>,
    until: Option<Instant>,
) -> Result<Vec<(T, PollFlags)>> {
    sys::poll::wait(interests, until).step("wait for the sandbox").map_err(Error::after_launch)
}
