//! Runs other programs, with errors that name the command that failed.

use std::io;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context as _, Result, ensure};

/// Where system programs live, in the order of a root shell's `PATH`.
const SYSTEM_DIRECTORIES: [&str; 4] =
    ["/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin"];

/// Ways to run a command that must succeed.
pub trait Run {
    /// Runs a step on the way to something else. It gets no stdin and writes to stderr, so that
    /// stdin and stdout are left for the command of `cargo xtask run`.
    fn run(&mut self) -> Result<()>;

    /// Returns the bytes that the command wrote to stdout.
    fn read_bytes(&mut self) -> Result<Vec<u8>>;

    /// Returns the text that the command wrote to stdout, untranslated so that it can be parsed.
    fn read(&mut self) -> Result<String>;
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        self.stdout(io::stderr()).read_bytes().map(drop)
    }

    fn read_bytes(&mut self) -> Result<Vec<u8>> {
        let output = self.stderr(Stdio::inherit()).output();
        let output = output.with_context(|| format!("cannot start `{}`", describe(self)))?;
        ensure!(output.status.success(), "`{}` failed ({})", describe(self), output.status);
        Ok(output.stdout)
    }

    fn read(&mut self) -> Result<String> {
        let bytes = self.env("LANGUAGE", "C").read_bytes()?;
        String::from_utf8(bytes).with_context(|| format!("`{}` printed bad UTF-8", describe(self)))
    }
}

/// The command line, for messages.
pub fn describe(command: &Command) -> String {
    let words = std::iter::once(command.get_program()).chain(command.get_args());
    words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ")
}

/// Finds a program under `/usr`. `PATH` is of no use here: sandboxes and guests do not see a
/// toolchain in a home directory, and an ordinary user's `PATH` lacks `sbin`.
pub fn system_program(name: &str) -> Option<PathBuf> {
    SYSTEM_DIRECTORIES
        .iter()
        .map(|directory| PathBuf::from(directory).join(name))
        .find(|path| path.canonicalize().is_ok_and(|real| real.starts_with("/usr")))
}

/// Whether this process runs as root.
pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}
