//! Compiles the filters in `policies/seccomp`, so that no run pays for it.

use std::{env, fs, path::PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use libseccomp::ScmpArch;

// The library uses more of these modules than the build does.
#[allow(dead_code)]
#[path = "src/plan"]
mod plan {
    pub mod filter;
}

#[allow(dead_code)]
#[path = "src/seccomp"]
mod seccomp {
    pub mod bpf;
    pub mod compact;
    pub mod compile;
    pub mod names;
    pub mod source;
}

fn main() -> Result<()> {
    println!("cargo::rerun-if-changed=policies/seccomp");
    let arch = match env::var("CARGO_CFG_TARGET_ARCH")?.as_str() {
        "x86_64" => ScmpArch::X8664,
        "aarch64" => ScmpArch::Aarch64,
        other => bail!("agentbox has no system call filter for {other}"),
    };
    let out_dir = PathBuf::from(env::var("OUT_DIR")?);
    for name in ["floor", "default", "process", "reaper", "gateway", "runsc"] {
        let path = format!("policies/seccomp/{name}.toml");
        let program = seccomp::source::parse(&fs::read_to_string(&path)?)
            .and_then(|filter| seccomp::compile::compile(&filter, arch))
            .map_err(|message| anyhow!(message))
            .with_context(|| format!("cannot compile {path}"))?;
        let program = seccomp::compact::compact(&program).unwrap_or(program);
        fs::write(out_dir.join(format!("{name}.bpf")), program.to_bytes())?;
    }
    Ok(())
}
