//! Builds the static binaries.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context as _, Result, ensure};
use tempfile::NamedTempFile;

use crate::process::Run as _;
use crate::setup::{self, Set};
use crate::workspace::{Workspace, executables};

/// Names a target directory for quick builds, and makes every build a quick one, as in CI.
const QUICK_BUILD: &str = "AGENTBOX_QUICK_BUILD";

/// These make a release build of the `dev` profile, and leave macros and build scripts as they are.
/// Under any other profile, Cargo would not use those that Clippy and the tests have compiled.
const QUICK_OPTIONS: [&str; 2] =
    ["--config=profile.dev.opt-level=1", "--config=profile.dev.panic='abort'"];
const QUICK_FLAGS: &str = " -Cdebug-assertions=off -Coverflow-checks=off -Clto=off -Cstrip=symbols";

/// The linker script that `cargo xtask order` writes. It names functions as v0 mangling does.
pub const ORDER: &str = "xtask/order.ld";

/// Builds every binary of the root package into `target/dist`, and returns the path of `agentbox`.
/// It optimises little, since the rest takes three times as long and saves a millisecond a run.
pub fn build(workspace: &Workspace) -> Result<PathBuf> {
    let directory = env::var_os(QUICK_BUILD).map_or(workspace.target.clone(), PathBuf::from);
    build_in(workspace, Some(&directory))
}

/// As [`build`], with full optimisation: for packages and the benchmark.
pub fn build_optimised(workspace: &Workspace) -> Result<PathBuf> {
    build_in(workspace, env::var_os(QUICK_BUILD).as_ref().map(Path::new))
}

/// An optimised `agentbox`, with its link map beside it as `agentbox.map`.
#[cfg(target_arch = "x86_64")]
pub fn build_with_map(workspace: &Workspace) -> Result<PathBuf> {
    setup::ensure(&[Set::Build])?;
    let binary = workspace.target.join(target()).join("release/agentbox");
    let mut cargo = static_build(workspace, None, &["rustc", "--bin", "agentbox"])?;
    let map = format!("-Clink-arg=-Wl,--no-demangle,-Map={}.map", binary.display());
    cargo.args(["--", &map]).run().map(|()| binary)
}

fn build_in(workspace: &Workspace, quick: Option<&Path>) -> Result<PathBuf> {
    setup::ensure(&[Set::Build])?;
    let built = executables(&mut static_build(workspace, quick, &["build", "--bins"])?)?;
    ensure!(built.iter().any(|binary| binary.name == "agentbox"), "Cargo built no `agentbox`");

    let dist = workspace.target.join("dist");
    for binary in built {
        check_linking(&binary.path)?;
        publish(&binary.path, &dist, &binary.name)
            .with_context(|| format!("cannot copy {} to {}", binary.name, dist.display()))?;
    }
    Ok(dist.join("agentbox"))
}

/// The target that the static binaries are built for.
pub fn target() -> String {
    format!("{}-unknown-linux-gnu", env::consts::ARCH)
}

/// Fails unless `binary` is static and position-independent.
pub fn check_linking(binary: &Path) -> Result<()> {
    let dynamic = Command::new("readelf").arg("--dynamic").arg(binary).read()?;
    check_static_pie(&dynamic).with_context(|| {
        format!("{} is mislinked; check that nothing overrides RUSTFLAGS", binary.display())
    })
}

/// With the usual linker, a static binary for aarch64 is not position-independent.
pub fn choose_linker(workspace: &Workspace, cargo: &mut Command) {
    let linker = workspace.root.join("xtask/static-pie-gcc");
    cargo.env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", linker);
}

fn static_build(workspace: &Workspace, quick: Option<&Path>, task: &[&str]) -> Result<Command> {
    let archive = setup::library("libseccomp.a").context("cannot find libseccomp.a")?;
    let mut flags = env::var("RUSTFLAGS").unwrap_or_default();
    let mut cargo = workspace.cargo();
    choose_linker(workspace, &mut cargo);
    cargo.args(task).args(["--package", "agentbox"]);
    if let Some(directory) = quick {
        cargo.args(QUICK_OPTIONS).arg("--target-dir").arg(directory);
        flags += QUICK_FLAGS;
    } else {
        cargo.arg("--release");
        // Cargo links in the workspace's root, so the path can be relative, and has no blank.
        if cfg!(target_arch = "x86_64") {
            flags += &format!(" -Csymbol-mangling-version=v0 -Clink-arg=-Wl,-T,{ORDER}");
        }
    }
    cargo
        // An explicit target keeps `crt-static` away from procedural macros, which cannot have it.
        .args(["--target", &target()])
        .env("RUSTFLAGS", format!("{flags} -C target-feature=+crt-static"))
        // Without these two the link succeeds, and the program crashes before `main`.
        .env("LIBSECCOMP_LINK_TYPE", "static")
        .env("LIBSECCOMP_LIB_PATH", archive.parent().unwrap_or(&archive));
    Ok(cargo)
}

/// Judges the output of `readelf --dynamic`.
fn check_static_pie(dynamic: &str) -> Result<()> {
    let entries = |tag| dynamic.lines().filter(move |line| line.contains(tag));
    let needed: Vec<_> = entries("(NEEDED)").filter_map(|line| line.rsplit(' ').next()).collect();
    ensure!(needed.is_empty(), "it needs the shared libraries {}", needed.join(" "));
    ensure!(
        entries("(FLAGS_1)").any(|line| line.contains("PIE")),
        "it is not position-independent"
    );
    Ok(())
}

/// Replaces by renaming, since the old binary may be running.
pub fn publish(binary: &Path, directory: &Path, name: &str) -> Result<()> {
    fs::create_dir_all(directory)?;
    let copy = NamedTempFile::new_in(directory)?.into_temp_path();
    fs::copy(binary, &copy)?;
    Ok(copy.persist(directory.join(name))?)
}

#[cfg(test)]
mod tests {
    use super::*;

    const PIE: &str = " 0x000000006ffffffb (FLAGS_1)   Flags: NOW PIE\n";

    #[test]
    fn only_a_static_pie_passes() {
        assert!(check_static_pie(PIE).is_ok());
        assert!(check_static_pie("There is no dynamic section in this file.\n").is_err());

        let linked =
            format!(" 0x0000000000000001 (NEEDED)  Shared library: [libseccomp.so.2]\n{PIE}");
        assert!(check_static_pie(&linked).unwrap_err().to_string().contains("libseccomp.so.2"));
    }
}
