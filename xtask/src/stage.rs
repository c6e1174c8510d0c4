//! The parts of a test run, and the report that ends it.

use std::time::Instant;
use std::{env, fmt};

use anyhow::{Result, ensure};

/// Some tests, and how they went.
pub struct Stage {
    name: String,
    result: Result<()>,
    seconds: u64,
    is_optional: bool,
}

/// The error for something that this system cannot provide, as opposed to something that broke.
#[derive(Debug)]
pub struct Unavailable(pub String);

impl Stage {
    pub fn run(name: impl Into<String>, test: impl FnOnce() -> Result<()>) -> Self {
        let name = name.into();
        eprintln!("xtask: testing: {name}");
        let start = Instant::now();
        let result = test();
        Self { name, result, seconds: start.elapsed().as_secs(), is_optional: false }
    }

    /// Lets it be unavailable even in CI.
    pub fn optional(self) -> Self {
        Self { is_optional: true, ..self }
    }
}

/// In CI, a stage that is unavailable fails.
pub fn may_skip() -> bool {
    env::var_os("CI").is_none_or(|value| value.is_empty())
}

/// Prints a line for each stage, and fails if one did.
pub fn report(stages: Vec<Stage>, may_skip: bool) -> Result<()> {
    let mut failures = 0;
    for Stage { name, result, seconds, is_optional } in stages {
        match result {
            Ok(()) => eprintln!("xtask: {name}: passed in {seconds} s"),
            Err(error) if (may_skip || is_optional) && error.is::<Unavailable>() => {
                eprintln!("xtask: {name}: SKIPPED: {error:#}");
            }
            Err(error) => {
                failures += 1;
                eprintln!("xtask: {name}: FAILED after {seconds} s: {error:#}");
            }
        }
    }
    ensure!(failures == 0, "the tests failed");
    Ok(())
}

impl fmt::Display for Unavailable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
