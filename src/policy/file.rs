//! Finds and reads policies, and follows `extends`.

use std::{
    env,
    ffi::{OsStr, OsString},
    path::{Path, PathBuf},
};

use super::{Settings, values::UserPath};
use crate::{
    error::{Error, Result},
    host::{Host, dirs},
    text,
};

/// The files in `policies/`, the default first.
pub(crate) const BUILT_IN: &[(&str, &str)] = &[
    ("default", include_str!("../../policies/default.toml")),
    ("dev", include_str!("../../policies/dev.toml")),
    ("build", include_str!("../../policies/build.toml")),
    ("analysis", include_str!("../../policies/analysis.toml")),
    ("untrusted", include_str!("../../policies/untrusted.toml")),
];

const MAX_EXTENDS_DEPTH: usize = 16;

/// A policy with everything that it extends beneath it.
#[derive(Debug, Default)]
pub(crate) struct Loaded {
    pub settings: Settings,
    /// The files that it came from.
    pub files: Vec<PathBuf>,
}

/// The settings that fill what nothing else has set.
pub(super) fn defaults() -> Result<Settings> {
    parse(BUILT_IN[0].1).map_err(|error| error.within("the built-in policy `default`"))
}

const VARIABLE: &str = "AGENTBOX_POLICY";

fn from_env() -> Option<OsString> {
    env::var_os(VARIABLE).filter(|name| !name.is_empty())
}

/// The policy that `--policy` names, else the environment's, else the user's default.
fn chosen(flag: Option<&OsStr>, host: &Host) -> OsString {
    let user_default = || user_default(host).map(Into::into);
    flag.map(Into::into)
        .or_else(from_env)
        .or_else(user_default)
        .unwrap_or_else(|| BUILT_IN[0].0.into())
}

pub(crate) fn choose(flag: Option<&OsStr>, host: &Host) -> Result<Loaded> {
    let is_from_env = flag.is_none() && from_env().is_some();
    load(&chosen(flag, host), host)
        .map_err(|error| if is_from_env { error.within(VARIABLE) } else { error })
}

/// The chosen policy, as `extends` would name it from anywhere.
pub(crate) fn chosen_name(flag: Option<&OsStr>, host: &Host) -> String {
    let name = PathBuf::from(chosen(flag, host));
    if names_file(&name) { current_dir(host).join(name) } else { name }
        .to_string_lossy()
        .into_owned()
}

fn names_file(reference: &Path) -> bool {
    reference.to_string_lossy().contains(['/', '.'])
}

pub(crate) fn user_default(host: &Host) -> Option<PathBuf> {
    existing(&dirs::config(host), "policy")
}

pub(crate) fn user_policies(host: &Host) -> PathBuf {
    dirs::config(host).join("policies")
}

/// A dangling link counts, so that it is an error rather than a silent change of policy.
fn existing(dir: &Path, stem: &str) -> Option<PathBuf> {
    let candidates = ["toml", "json"].map(|extension| dir.join(format!("{stem}.{extension}")));
    candidates.into_iter().find(|file| file.symlink_metadata().is_ok())
}

/// Loads a policy by name, or from a file if `name` has a `/` or an extension.
pub(crate) fn load(name: &OsStr, host: &Host) -> Result<Loaded> {
    let mut loader = Loader { host, files: Vec::new() };
    let settings = loader.load(Path::new(name), &current_dir(host))?;
    Ok(Loaded { settings, files: loader.files })
}

/// Loads a policy that is in no file. Its files are relative to the current directory.
pub(super) fn load_text(text: &str, host: &Host) -> Result<Loaded> {
    let mut loader = Loader { host, files: Vec::new() };
    let settings = loader.complete(parse(&text::decode(text.as_bytes())?)?, &current_dir(host))?;
    Ok(Loaded { settings, files: loader.files })
}

fn current_dir(host: &Host) -> PathBuf {
    host.cwd.clone().unwrap_or_else(|| ".".into())
}

struct Loader<'a> {
    host: &'a Host,
    /// The chain of `extends` so far.
    files: Vec<PathBuf>,
}

impl Loader<'_> {
    fn load(&mut self, reference: &Path, base: &Path) -> Result<Settings> {
        let name = reference.to_string_lossy();
        if names_file(reference) {
            return self.load_file(&UserPath(reference.into()).expand(&self.host.home, base));
        }
        // The defaults go beneath every policy later, and must not count as chosen.
        let name = name.trim();
        match BUILT_IN.iter().position(|(known, _)| known.eq_ignore_ascii_case(name)) {
            Some(0) => Ok(Settings::default()),
            Some(index) => self.complete(parse(BUILT_IN[index].1)?, base),
            None => match existing(&user_policies(self.host), name) {
                Some(file) => self.load_file(&file),
                None => Err(unknown_policy(name)),
            },
        }
    }

    fn load_file(&mut self, file: &Path) -> Result<Settings> {
        let text = text::read_file(file, "policy")?;
        // A pipe, as from `<(…)`, has no real path.
        let real = file.canonicalize().unwrap_or_else(|_| file.to_owned());
        if self.files.contains(&real) {
            return Err(Error::input(format!(
                "`extends` makes a cycle back to {}",
                file.display()
            ))
            .with_remedy("end the chain at a built-in policy"));
        }
        if self.files.len() == MAX_EXTENDS_DEPTH {
            return Err(Error::input(format!(
                "`extends` is more than {MAX_EXTENDS_DEPTH} files deep"
            ))
            .with_remedy("merge some of them"));
        }
        self.files.push(real.clone());
        let settings = parse(&text).map_err(|error| error.within(file.display()))?;
        let line = text.lines().position(|line| {
            line.trim_start_matches([' ', '\t', '"', '{'])
                .to_ascii_lowercase()
                .starts_with("extends")
        });
        self.complete(settings, real.parent().unwrap_or(&real)).map_err(|error| {
            error.within(format_args!("{}: line {}", file.display(), line.unwrap_or(0) + 1))
        })
    }

    /// Makes the files that `settings` names absolute, and puts what it extends beneath it.
    fn complete(&mut self, mut settings: Settings, base: &Path) -> Result<Settings> {
        let process = &mut settings.process;
        for file in process.env_files.iter_mut().chain(&mut process.seccomp) {
            *file = UserPath(file.expand(&self.host.home, base));
        }
        let mut parent = match settings.extends.take() {
            Some(parent) => self.load(Path::new(&parent), base)?,
            None => Settings::default(),
        };
        parent.description = None;
        Ok(parent.under(settings))
    }
}

fn unknown_policy(name: &str) -> Error {
    let nearest = text::nearest(name, BUILT_IN.iter().map(|(name, _)| *name)).unwrap_or_default();
    Error::input(format!("there is no policy named `{name}`")).with_remedy(format!(
        "the nearest built-in one is `{nearest}`, and a file is written ./{name}"
    ))
}

/// Parses TOML, or the same shape as JSON. No TOML document starts with a brace.
pub(crate) fn parse(text: &str) -> Result<Settings> {
    let (line, message) = if text.trim_start().starts_with('{') {
        match serde_json::from_str(text) {
            Ok(settings) => return Ok(settings),
            Err(error) => {
                let position = format!(" at line {} column {}", error.line(), error.column());
                (error.line(), error.to_string().replace(&position, ""))
            }
        }
    } else {
        match toml::from_str(text) {
            Ok(settings) => return Ok(settings),
            Err(error) => {
                let before =
                    &text.as_bytes()[..error.span().map_or(0, |span| span.start).min(text.len())];
                (before.split(|&byte| byte == b'\n').count(), error.message().to_owned())
            }
        }
    };
    Err(Error::input(format!("line {line}: {}", message.replace("a sequence", "a list"))))
}
