//! A program of someone else's, which runs its argument as shell text with the library.

fn main() -> Result<(), agentbox::Error> {
    agentbox::init();
    let text = std::env::args().nth(1).unwrap_or_default();
    let report = agentbox::Command::new("sh").args(["-c", &text]).output()?;
    print!("{}", report.stdout);
    Ok(())
}
