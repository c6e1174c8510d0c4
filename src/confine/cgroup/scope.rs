//! Asks the user's systemd to move us under its delegated cgroup.
//!
//! A login session's cgroup belongs to root, so only systemd can move a process out of it. The
//! round trip costs several times a whole start-up, which is why only `--strict` makes it.

use std::{
    process::{Command, Stdio},
    thread::sleep,
    time::Duration,
};

use crate::confine::procfs::Procfs;

/// By its full path, since the caller's `PATH` may lead into the workspace.
const BUSCTL: &str = "/usr/bin/busctl";

const PATIENCE: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_millis(2);

/// Returns whether this process is now in a scope of its own, which ends with it.
pub(super) fn enter(procfs: &Procfs) -> bool {
    let pid = std::process::id().to_string();
    let unit = format!("agentbox-supervisor-{pid}.scope");
    let status = Command::new(BUSCTL)
        .args(["--user", "--timeout", &PATIENCE.as_secs().to_string(), "call"])
        .args([
            "org.freedesktop.systemd1",
            "/org/freedesktop/systemd1",
            "org.freedesktop.systemd1.Manager",
        ])
        .args(["StartTransientUnit", "ssa(sv)a(sa(sv))", &unit, "fail"])
        .args(["2", "PIDs", "au", "1", &pid, "CollectMode", "s", "inactive-or-failed", "0"])
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .status();
    // The call only queues a job.
    let has_moved = |_| {
        sleep(POLL_INTERVAL);
        procfs.read("self/cgroup").is_ok_and(|membership| membership.contains(&unit))
    };
    status.is_ok_and(|status| status.success())
        && (0..PATIENCE.as_millis() / POLL_INTERVAL.as_millis()).any(has_moved)
}
