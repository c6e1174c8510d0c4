//! Tries each way to install agentbox, outside the checkout. The checks are in `xtask/install`.

use std::env;
use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt as _;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context as _, Result, ensure};
use tempfile::TempDir;

use crate::dist::{PROGRAMS, Packer};
use crate::process::{Run as _, is_root};
use crate::python;
use crate::side_build::SideBuild;
use crate::stage::{Stage, Unavailable};
use crate::workspace::Workspace;

type Test = fn(&Trial) -> Result<()>;

const TESTS: [(&str, Test); 6] = [
    ("install::tarball", tarball),
    ("install::deb", deb),
    ("install::wheel", wheel),
    ("install::reproducible", reproducible),
    ("install::cargo", cargo_install),
    ("install::library", library),
];

/// Without debug information, as the workspace builds its dependencies, so that those fit.
const DEPENDENT_MANIFEST: &str = r#"
[package]
name = "dependent"
edition = "2024"

[dependencies]
agentbox = { git = "URL" }

[profile.dev]
debug = false
"#;

/// Runs the tests whose names contain `filter`.
pub fn test(workspace: &Workspace, agentbox: &Path, filter: &str) -> Vec<Stage> {
    let chosen = TESTS.into_iter().filter(|(name, _)| name.contains(filter));
    let run =
        |(name, test): (_, Test)| Stage::run(name, || test(&Trial::new(workspace, agentbox)?));
    chosen.map(run).collect()
}

fn tarball(trial: &Trial) -> Result<()> {
    let tarball = trial.packer("packages")?.tarball()?;
    Command::new("tar")
        .args(["-x", "--strip-components=1", "--no-overwrite-dir", "-f"])
        .arg(tarball)
        .current_dir(&trial.place)
        .run()?;
    trial.script("installed").arg(trial.place.path()).arg("site-functions").run()
}

fn deb(trial: &Trial) -> Result<()> {
    let package = trial.packer("packages")?.deb()?;
    ensure!(is_root(), Unavailable("dpkg and its throwaway mounts need root".into()));
    let layers = trial.path("layers");
    fs::create_dir(&layers)?;
    trial.script("deb").args([package, layers]).run()
}

fn wheel(trial: &Trial) -> Result<()> {
    let venv = trial.path("venv");
    python::install(trial.workspace, &trial.packer("packages")?.wheel()?, &venv)?;
    let agentbox = venv.join("bin/agentbox");
    trial.script("programs").arg(&agentbox).run()?;
    trial.confines(&agentbox, &["exec", "-c"])?;
    let call = "import agentbox, sys; agentbox.run(['sh', '-c', sys.argv[1]])";
    trial.confines(&venv.join("bin/python"), &["-c", call])
}

fn reproducible(trial: &Trial) -> Result<()> {
    let (first, second) = (trial.packer("first")?, trial.packer("second")?);
    // All of one and then all of the other, so that the clock moves on between the two of a pair.
    let [first, second] = [first, second].map(|packer| Packer::FORMATS.map(|pack| pack(&packer)));
    for (first, second) in first.into_iter().zip(second) {
        let (first, second) = (first?, second?);
        ensure!(fs::read(&first)? == fs::read(second)?, "{} differs each time", first.display());
    }
    Ok(())
}

fn cargo_install(trial: &Trial) -> Result<()> {
    let repository = Repository::snapshot(trial)?;
    SideBuild::new(trial.workspace)?
        .cargo()
        .args(["install", "--debug", "--locked", "--git", &repository.url, "agentbox", "--root"])
        .arg(trial.place.path())
        .current_dir(&trial.place)
        .run()?;
    let programs = PROGRAMS.map(|name| trial.path("bin").join(name));
    trial.script("programs").args(&programs).run()?;
    trial.confines(&programs[0], &["exec", "-c"])
}

fn library(trial: &Trial) -> Result<()> {
    let repository = Repository::snapshot(trial)?;
    let root = &trial.workspace.root;
    fs::write(trial.path("Cargo.toml"), DEPENDENT_MANIFEST.replace("URL", &repository.url))?;
    // The newest versions of the dependencies would make this test change from day to day.
    fs::copy(root.join("Cargo.lock"), trial.path("Cargo.lock"))?;
    fs::create_dir(trial.path("src"))?;
    fs::copy(root.join("xtask/install/dependent.rs"), trial.path("src/main.rs"))?;

    let build = SideBuild::new(trial.workspace)?;
    build.cargo().arg("build").current_dir(&trial.place).run()?;
    let program = trial.path("dependent");
    fs::copy(build.target().join("debug/dependent"), &program)?;
    trial.script("programs").arg(&program).run()?;
    trial.confines(&program, &[])
}

/// What one test works with.
struct Trial<'a> {
    workspace: &'a Workspace,
    agentbox: &'a Path,
    /// Outside the checkout, and open to other users.
    place: TempDir,
}

impl<'a> Trial<'a> {
    fn new(workspace: &'a Workspace, agentbox: &'a Path) -> Result<Self> {
        let place = TempDir::with_prefix_in("agentbox-install-", "/var/tmp")
            .context("cannot make a directory in /var/tmp")?;
        fs::set_permissions(&place, Permissions::from_mode(0o755))?;
        Ok(Self { workspace, agentbox, place })
    }

    fn path(&self, name: &str) -> PathBuf {
        self.place.path().join(name)
    }

    fn packer(&self, directory: &str) -> Result<Packer<'a>> {
        Packer::new(self.workspace, self.agentbox, &self.path(directory))
    }

    fn script(&self, name: &str) -> Command {
        let mut script = Command::new("sh");
        script.arg(self.workspace.root.join("xtask/install").join(name)).current_dir(&self.place);
        script
    }

    /// `program` takes shell text after `args`.
    fn confines(&self, program: &Path, args: &[&str]) -> Result<()> {
        // The caller's umask may have closed what was installed to the user who runs it.
        Command::new("chmod").args(["-R", "go+rX"]).arg(self.place.path()).run()?;
        self.script("confined").arg(program).args(args).run()
    }
}

/// The working tree as it is, committed to a new repository. So nothing depends on the checkout's
/// own history, or on what has been committed there.
struct Repository {
    url: String,
    /// Unique, and the start of the names that Cargo gives its copies.
    name: String,
}

impl Repository {
    fn snapshot(trial: &Trial) -> Result<Self> {
        let Workspace { root, target } = trial.workspace;
        let name = trial.place.path().file_name().unwrap_or_default().to_string_lossy();
        let name = name.to_lowercase();
        let directory = trial.path(&name);
        let git = || {
            let mut git = Command::new("git");
            git.env_clear().envs(env::var_os("PATH").map(|path| ("PATH", path)));
            git.args(["-c", "user.name=test", "-c", "user.email=test@localhost", "--git-dir"]);
            git.arg(&directory).current_dir(root);
            git
        };
        git().args(["init", "--quiet", "--bare", "--initial-branch=main"]).run()?;
        if let Ok(inside) = target.strip_prefix(root) {
            fs::create_dir_all(directory.join("info"))?;
            fs::write(directory.join("info/exclude"), format!("/{}\n", inside.display()))?;
        }
        git().args(["--work-tree=.", "add", "--all"]).run()?;
        git().args(["--work-tree=.", "commit", "--quiet", "--message=Snapshot"]).run()?;
        Ok(Self { url: format!("file://{}", directory.display()), name })
    }
}

/// Cargo would keep its copies for months.
impl Drop for Repository {
    fn drop(&mut self) {
        let default = || Some(env::home_dir()?.join(".cargo"));
        let Some(home) = env::var_os("CARGO_HOME").map(PathBuf::from).or_else(default) else {
            return;
        };
        let prefix = format!("{}-", self.name);
        let is_ours = |name: &OsStr| name.to_string_lossy().starts_with(&prefix);
        for store in ["git/db", "git/checkouts"] {
            let copies = fs::read_dir(home.join(store)).into_iter().flatten().flatten();
            for copy in copies.filter(|copy| is_ours(&copy.file_name())) {
                if let Err(error) = fs::remove_dir_all(copy.path()) {
                    eprintln!("xtask: warning: cannot remove {}: {error}", copy.path().display());
                }
            }
        }
    }
}
