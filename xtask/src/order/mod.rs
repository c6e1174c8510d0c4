//! Records which functions a start runs, in a linker script that puts those side by side.
//!
//! They are about a sixth of its code. Scattered through it, they cost a page fault for each 64 KiB,
//! in the supervisor and again in `init`. A stale script is harmless, and only gains less.

mod link_map;
mod tracer;

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use anyhow::{Context as _, Result, ensure};

use self::link_map::LinkMap;
use crate::bench::account::{Account, Role};
use crate::binaries::{self, ORDER};
use crate::process::{Run as _, is_root};
use crate::workspace::Workspace;

/// The most common first. Each adds only what those before it have not run.
const STARTS: [&str; 7] = [
    "exec -- true",
    "exec --json --policy dev -- true",
    "exec --in order -- true",
    "exec --workspace rw --memory 1g --env A=B -- true",
    "exec --tier process -- true",
    "exec --tools true -- true",
    "exec --allow example.com -- true",
];

#[derive(clap::Args)]
pub struct Options {
    /// Trace this binary, whose link map is FILE.map, instead of building one
    #[arg(long, value_name = "FILE")]
    binary: Option<PathBuf>,
}

pub fn run(workspace: &Workspace, options: Options) -> Result<()> {
    ensure!(is_root(), "only root can trace a sandbox's init; run this with sudo");
    let binary = options.binary.map_or_else(|| binaries::build_with_map(workspace), Ok)?;
    let map = binary.with_added_extension("map");
    let map = fs::read_to_string(&map).with_context(|| format!("cannot read {}", map.display()))?;
    let map = LinkMap::parse(&map);
    ensure!(!map.functions().is_empty(), "the link map lists no function; it must be LLD's");

    let mut groups = STARTS.map(|_| BTreeSet::new());
    for role in [Role::Ordinary, Role::Root] {
        let account = Account::create(role, &binary)?.context("no such user")?;
        account.command("agentbox start order").read()?;
        let traced = STARTS.iter().zip(&mut groups).try_for_each(|(start, group)| {
            let command = account.command(&format!("agentbox {start}"));
            let reached = tracer::trace(account.command("sh"), &command, &map.functions())?;
            group.extend(reached.into_iter().filter_map(|address| map.pattern_of(address)));
            anyhow::Ok(())
        });
        account.command("agentbox stop order").read()?;
        traced?;
    }

    let mut script =
        "/* Written by `cargo xtask order`. */\nSECTIONS {\n.text.start : {\n".to_owned();
    let mut seen = BTreeSet::new();
    for (start, group) in STARTS.iter().zip(groups) {
        script += &format!("/* agentbox {start} */\n");
        script.extend(group.into_iter().filter(|it| seen.insert(it.clone())).map(|it| it + "\n"));
    }
    script += "}\n} INSERT BEFORE .text;\n";
    eprintln!("xtask: {} sections are listed in {ORDER}", seen.len());
    Ok(fs::write(workspace.root.join(ORDER), script)?)
}
