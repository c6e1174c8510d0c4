//! Runs the hooks of an OCI container.

use std::{
    fs::File,
    io::{self, Read, Seek, Write},
    os::unix::process::CommandExt,
    process::Command,
    time::Duration,
};

use rustix::{
    fs::{MemfdFlags, memfd_create},
    process::{Pid, PidfdFlags, Signal, kill_process_group, pidfd_open},
};
use serde_json::Value;

use crate::{
    error::{Error, Result, Step, describe},
    plan::setup::Hook,
    seccomp::container::Loadable,
    sys::{self, process::exits_within},
};

/// How much of a failed hook's output goes into the error.
const MAX_OUTPUT_SHOWN: u64 = 2048;

/// Stops at the first that fails. Each gets `state` on stdin.
pub(crate) fn run(stage: &str, hooks: &[Hook], state: &str) -> Result<()> {
    hooks.iter().enumerate().try_for_each(|(index, hook)| run_one(stage, index, hook, state))
}

/// As [`run`], for the container's own process: its hooks are told its PID as they see it.
pub(crate) fn run_inside(
    stage: &str,
    hooks: &[Hook],
    state: &str,
    filters: &[Loadable],
) -> Result<()> {
    hooks.iter().enumerate().try_for_each(|(index, hook)| {
        let mut state: Value = serde_json::from_str(state).step("read the container's state")?;
        state["pid"] = std::process::id().into();
        run_filtered(stage, index, hook, &state.to_string(), filters)
    })
}

pub(crate) fn run_one(stage: &str, index: usize, hook: &Hook, state: &str) -> Result<()> {
    run_filtered(stage, index, hook, state, &[])
}

fn run_filtered(
    stage: &str,
    index: usize,
    hook: &Hook,
    state: &str,
    filters: &[Loadable],
) -> Result<()> {
    execute(hook, state, filters).map_err(|error| {
        Error::setup(format!(
            "hooks.{stage}[{index}]: {} failed: {}",
            hook.path.display(),
            describe(&error)
        ))
    })
}

fn execute(hook: &Hook, state: &str, filters: &[Loadable]) -> io::Result<()> {
    // Files rather than pipes: a hook may leave a daemon behind that holds them, or read nothing.
    let file = |name| memfd_create(name, MemfdFlags::CLOEXEC).map(File::from);
    let (mut input, mut output) = (file("state")?, file("output")?);
    input.write_all(state.as_bytes()).and_then(|()| input.rewind())?;

    let mut command = Command::new(&hook.path);
    if let Some((name, args)) = hook.args.split_first() {
        command.arg0(name).args(args);
    }
    if let Some(env) = &hook.env {
        command.env_clear().envs(env.iter().filter_map(|variable| variable.split_once('=')));
    }
    for filter in filters {
        sys::security::filter_child(&mut command, filter.bytes.clone());
    }
    let mut child = command
        .stdin(input)
        .stdout(output.try_clone()?)
        .stderr(output.try_clone()?)
        .process_group(0)
        .spawn()?;
    let pid = Pid::from_child(&child);
    if let Some(seconds) = hook.timeout
        && !exits_within(
            &pidfd_open(pid, PidfdFlags::empty())?,
            Some(Duration::from_secs(seconds.get().into())),
        )
    {
        kill_process_group(pid, Signal::KILL)?;
        child.wait()?;
        return Err(io::Error::other(format!("it ran past its timeout of {seconds} s")));
    }
    let status = child.wait()?;
    if status.success() {
        return Ok(());
    }
    let mut said = Vec::new();
    output.rewind().and_then(|()| output.take(MAX_OUTPUT_SHOWN).read_to_end(&mut said))?;
    let said = String::from_utf8_lossy(&said);
    Err(io::Error::other(if said.trim().is_empty() {
        status.to_string()
    } else {
        format!("{status}: {}", said.trim())
    }))
}
