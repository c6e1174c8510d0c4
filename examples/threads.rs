//! Runs sandboxes from 16 threads at once, and checks that each gets its own answer.

use std::{process::ExitCode, thread};

use agentbox::{Command, Error};

const THREADS: u32 = 16;
const RUNS_EACH: u32 = 10;

/// Returns how many of its runs gave the right answer.
fn work(thread: u32) -> Result<u32, Error> {
    let mut right = 0;
    for run in 0..RUNS_EACH {
        // Every sandbox writes the same path, and each has a /tmp of its own.
        let report = Command::new("sh")
            .args(["-c", r#"echo "$ID" >> /tmp/id && cat /tmp/id"#])
            .env("ID", format!("{thread}.{run}"))
            .output()?;
        right += u32::from(report.success() && report.stdout == format!("{thread}.{run}\n"));
    }
    Ok(right)
}

fn main() -> Result<ExitCode, Error> {
    agentbox::init();
    let workers: Vec<_> = (0..THREADS).map(|thread| thread::spawn(move || work(thread))).collect();
    let mut right = 0;
    for worker in workers {
        right += worker.join().expect("a worker panicked")?;
    }
    println!("{right} of {} sandboxes gave their own answer", THREADS * RUNS_EACH);
    Ok(if right == THREADS * RUNS_EACH { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
