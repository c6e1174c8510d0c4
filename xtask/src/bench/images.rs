//! The images suite: start-up on a stored root beside the host's, and importing beside umoci.

use std::fs::{self, File};
use std::io::{self, Read as _};
use std::path::Path;
use std::time::Instant;

use anyhow::{Context as _, Result};

use super::account::{Account, Role};
use super::timing::{Quartiles, interleave, order, print_target};
use super::verdict;
use crate::process::{Run as _, system_program};

/// Names and command lines. The first is what the others are compared with.
const STARTS: [(&str, &str); 4] = [
    ("plain exec", "agentbox exec -- /usr/bin/true"),
    ("small image", "agentbox exec --pull never --image small -- /usr/bin/true"),
    ("large image", "agentbox exec --pull never --image large -- /usr/bin/true"),
    ("--tools python3,git,true", "agentbox exec --tools python3,git,true -- /usr/bin/true"),
];
const MOST_TIMES_PLAIN: f64 = 1.3;

/// Names, command lines, and the command lines that undo them.
const IMPORTS: [(&str, &str, &str); 2] = [
    ("agentbox image import", "agentbox image import ../large large", "agentbox image rm large"),
    ("umoci unpack", "umoci unpack --rootless --image ../large ../bundle", "rm -r ../bundle"),
];
const IMPORT_ROUNDS: usize = 3;
const MEMORY_BOUND_MIB: f64 = 100.0;

const LAYERS: usize = 5;
/// The files of each layer, as counts and sizes: 100 MB, mostly in a few of them, as in real images.
const FILES: [(usize, usize); 3] = [(4000, 5000), (200, 200_000), (4, 10_000_000)];

pub fn run(agentbox: &Path, rounds: usize) -> Result<()> {
    let account = Account::create(Role::Ordinary, agentbox)?.context("no ordinary user")?;
    make_layout(&account)?;
    compare_imports(&account)?;
    compare_starts(&account, rounds)
}

/// Makes the OCI layout `large` in the home directory. Its lowest layer is the image `small`.
fn make_layout(account: &Account) -> Result<()> {
    let run = |line: &str| account.command(line).run();
    run("umoci init --layout ../large")?;
    run("umoci new --image ../large")?;
    let add_layer = |tarball: &str| run(&format!("umoci raw add-layer --image ../large {tarball}"));

    // The same program and libraries as the host's, so that only the root differs.
    let libraries = account.command("ldd /usr/bin/true").read()?;
    let libraries: Vec<_> = libraries.split_whitespace().filter(|it| it.starts_with('/')).collect();
    run(&format!("tar -chPf ../small.tar /usr/bin/true {}", libraries.join(" ")))?;
    run("agentbox image import ../small.tar small")?;
    add_layer("../small.tar")?;

    let tree = account.home().join("tree");
    for layer in 0..LAYERS {
        fill(&tree.join(format!("opt/{layer}")))?;
        run("tar -cf ../layer.tar -C ../tree opt")?;
        add_layer("../layer.tar")?;
        fs::remove_dir_all(&tree)?;
    }
    Ok(())
}

/// The content is pieces of a real program, so that it compresses as an image's does.
fn fill(directory: &Path) -> Result<()> {
    let program = system_program("umoci").context("no umoci")?;
    let mut source = File::open(&program)?;
    let sizes = FILES.into_iter().flat_map(|(count, size)| std::iter::repeat_n(size as u64, count));
    for (number, mut missing) in sizes.enumerate() {
        let parent = directory.join((number / 20).to_string());
        fs::create_dir_all(&parent)?;
        let mut file = File::create(parent.join(number.to_string()))?;
        loop {
            missing -= io::copy(&mut source.by_ref().take(missing), &mut file)?;
            if missing == 0 {
                break;
            }
            source = File::open(&program)?;
        }
    }
    Ok(())
}

fn compare_imports(account: &Account) -> Result<()> {
    let mut seconds: [Vec<f64>; 2] = Default::default();
    let mut peaks = [0.0_f64; 2];
    for index in (0..IMPORT_ROUNDS).flat_map(|round| order(round, IMPORTS.len())) {
        let (_, line, undo) = IMPORTS[index];
        let (time, peak) = measure(account, line)?;
        seconds[index].push(time);
        peaks[index] = peaks[index].max(peak);
        account.command(undo).read()?;
    }
    let seconds = seconds.map(Quartiles::of);

    let megabytes =
        LAYERS * FILES.iter().map(|(count, size)| count * size).sum::<usize>() / 1_000_000;
    let peer = account.command("umoci --version").read()?;
    println!("\nImport of {megabytes} MB, in s ({IMPORT_ROUNDS} rounds, {})", peer.trim());
    println!("  {:<28}{:>8}{:>18}{:>15}", "", "median", "quartiles", "peak MiB");
    for (((name, ..), times), peak) in IMPORTS.iter().zip(&seconds).zip(peaks) {
        print_row(name, times, peak);
    }
    let ratio = seconds[0].median / seconds[1].median;
    println!("  target: faster than umoci: {} ({ratio:.2})", verdict(ratio < 1.0));
    let met = verdict(peaks[0] < MEMORY_BOUND_MIB);
    println!("  target: under {MEMORY_BOUND_MIB} MiB: {met} ({:.1})", peaks[0]);
    Ok(())
}

/// Returns the seconds that a command line takes, and its peak resident set in MiB.
fn measure(account: &Account, line: &str) -> Result<(f64, f64)> {
    // Neither contender is to pay for writing out what the one before it left.
    rustix::fs::syncfs(File::open(account.home())?)?;
    let start = Instant::now();
    let peak = account.peak_mebibytes(line)?;
    Ok((start.elapsed().as_secs_f64(), peak))
}

fn compare_starts(account: &Account, rounds: usize) -> Result<()> {
    account.command(IMPORTS[0].1).read()?;
    // The first warm-up round builds the root of tools.
    let results = interleave(&mut STARTS.map(|(_, line)| account.command(line)), rounds)?;
    let ratios = Vec::from_iter(results.iter().map(|times| times.median / results[0].median));

    println!("\nStart-up as {}, in ms ({rounds} rounds)", Role::Ordinary.name());
    println!("  {:<28}{:>8}{:>18}{:>15}", "", "median", "quartiles", "x plain exec");
    for (((name, _), times), ratio) in STARTS.iter().zip(&results).zip(&ratios) {
        print_row(name, times, *ratio);
    }
    for ((name, _), ratio) in STARTS.iter().zip(ratios).skip(1) {
        print_target(name, MOST_TIMES_PLAIN, "plain exec", ratio);
    }
    Ok(())
}

fn print_row(name: &str, Quartiles { lower, median, upper }: &Quartiles, last: f64) {
    let spread = format!("{lower:.2} to {upper:.2}");
    println!("  {name:<28}{median:>8.2}{spread:>18}{last:>15.2}");
}
