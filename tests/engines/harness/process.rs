//! A program that a test started: what it has printed, and how it ended.

use std::io::Write as _;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{fmt, fs, thread};

use tempfile::NamedTempFile;

/// How long anything may take before it counts as hung. This is no claim about speed.
pub(super) const PATIENCE: Duration = Duration::from_secs(90);

/// Displays as everything that a failure message needs.
pub struct Process {
    label: String,
    child: Child,
    /// Files, because a daemon that inherits a pipe keeps it from ending.
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

impl Process {
    pub(super) fn spawn(label: String, command: &mut Command) -> Self {
        let [stdout, stderr] = [(); 2].map(|()| NamedTempFile::new().unwrap());
        command.stdout(stdout.reopen().unwrap()).stderr(stderr.reopen().unwrap());
        let child = command.stdin(Stdio::piped()).spawn().expect(&label);
        Self { label, child, stdout, stderr }
    }

    pub fn stdout(&self) -> String {
        text(&self.stdout)
    }

    pub fn stderr(&self) -> String {
        text(&self.stderr)
    }

    pub fn send(&mut self, input: &str) {
        self.child.stdin.as_mut().unwrap().write_all(input.as_bytes()).unwrap();
    }

    pub fn close_stdin(&mut self) {
        self.child.stdin = None;
    }

    /// Waits until stdout has `wanted` in it.
    #[track_caller]
    pub fn expect(&mut self, wanted: &str) {
        within_patience(|| self.has_ended() || self.stdout().contains(wanted));
        assert!(self.stdout().contains(wanted), "expected {wanted:?}: {self}");
    }

    /// Waits for the end. There is no status after a signal, or if the end never comes.
    pub fn status(&mut self) -> Option<i32> {
        within_patience(|| self.has_ended());
        self.child.try_wait().unwrap()?.code()
    }

    #[track_caller]
    pub fn exited(mut self, code: i32) -> Self {
        assert_eq!(self.status(), Some(code), "{self}");
        self
    }

    /// Requires success, and returns stdout without its last newline.
    #[track_caller]
    pub fn output(self) -> String {
        self.exited(0).stdout().trim_end().to_owned()
    }

    fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}\n--- stdout\n{}\n--- stderr\n{}", self.label, self.stdout(), self.stderr())
    }
}

/// Waits until `condition` holds, and fails the test if it never does.
#[track_caller]
pub fn eventually(what: &str, condition: impl FnMut() -> bool) {
    assert!(within_patience(condition), "gave up waiting until {what}");
}

fn within_patience(mut condition: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !condition() {
        if start.elapsed() > PATIENCE {
            return false;
        }
        thread::sleep(Duration::from_millis(10));
    }
    true
}

fn text(file: &NamedTempFile) -> String {
    String::from_utf8_lossy(&fs::read(file).unwrap()).replace('\r', "")
}
