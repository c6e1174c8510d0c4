//! Finds and reads policies, and follows `extends`.

use std::{
    collections::BTreeSet,
    env,
    ffi::{OsStr, OsString},
    path::{Path, PathBuf},
    sync::LazyLock,
};

use agentbox_core::{
    error::{Error, Result},
    plan::Access,
};
use agentbox_host::{Host, dirs, lookup, text};

use crate::{Settings, resolve::grant, values::UserPath};

/// The files in `policies/`, the default first.
pub const BUILT_IN: &[(&str, &str)] = &[
    ("default", include_str!("../../../policies/default.toml")),
    ("dev", include_str!("../../../policies/dev.toml")),
    ("build", include_str!("../../../policies/build.toml")),
    ("analysis", include_str!("../../../policies/analysis.toml")),
    ("python", include_str!("../../../policies/python.toml")),
    ("node", include_str!("../../../policies/node.toml")),
    ("c", include_str!("../../../policies/c.toml")),
    ("deploy", include_str!("../../../policies/deploy.toml")),
    ("environment", include_str!("../../../policies/environment.toml")),
    ("agent", include_str!("../../../policies/agent.toml")),
    ("untrusted", include_str!("../../../policies/untrusted.toml")),
];

/// The files in `policies/agents`.
pub const AGENTS: &[(&str, &str)] = &[
    ("aider", include_str!("../../../policies/agents/aider.toml")),
    ("claude", include_str!("../../../policies/agents/claude.toml")),
    ("codex", include_str!("../../../policies/agents/codex.toml")),
    ("copilot", include_str!("../../../policies/agents/copilot.toml")),
    ("gemini", include_str!("../../../policies/agents/gemini.toml")),
    ("opencode", include_str!("../../../policies/agents/opencode.toml")),
];

/// What stands before the name of a built-in agent, where a policy is named.
const AGENT_PREFIX: &str = "agent:";

/// A user's policy of one of these names is older than the built-in one, and so goes first.
const YIELDING: [&str; 2] = ["agent", "environment"];

const MAX_EXTENDS_DEPTH: usize = 16;

/// A policy with everything that it extends beneath it.
#[derive(Debug, Default)]
pub struct Loaded {
    pub settings: Settings,
    /// The files that it came from.
    pub files: Vec<Source>,
}

/// One file of a policy. Its text is kept because a pipe can be read only once.
#[derive(Debug)]
pub struct Source {
    pub path: PathBuf,
    text: String,
}

impl Source {
    /// Fails, with the file and line, if this file names a path that cannot be used here.
    pub fn check_paths(&self, host: &Host) -> Result<()> {
        let Settings { filesystem, process, .. } = parse(&self.text)?;
        let at = |key: &str, written: &UserPath, error: Error| {
            let line = line_of(&self.text, key, &written.0.to_string_lossy());
            error.within(format_args!("{}: line {line}", self.path.display()))
        };
        let reads = filesystem.read.iter().map(|path| ("read", path, Access::ReadOnly));
        let writes = filesystem.write.iter().map(|path| ("write", path, Access::ReadWrite));
        let volumes =
            filesystem.volumes.iter().map(|volume| ("volumes", &volume.source, volume.access));
        for (key, written, access) in reads.chain(writes).chain(volumes) {
            grant::find_source(&written.expand(&host.home, &current_dir(host)), access)
                .map_err(|error| at(key, written, error))?;
        }
        let env_files = process.env_files.iter().map(|path| ("env_files", path));
        for (key, written) in env_files.chain(process.seccomp.iter().map(|path| ("seccomp", path)))
        {
            let file = written.expand(&host.home, self.path.parent().unwrap_or(&self.path));
            file.metadata().map_err(|cause| {
                let error = Error::input(format!("cannot read {}", file.display()));
                at(key, written, error.caused_by(cause).with_remedy("name a readable file"))
            })?;
        }
        Ok(())
    }
}

/// The line of the string that starts with `value`, among those of `key`, or else that of the key.
fn line_of(text: &str, key: &str, value: &str) -> usize {
    let sets_key = |line: &str| {
        let line = line.to_ascii_lowercase().replace('-', "_");
        line.match_indices(key).any(|(at, _)| {
            line[at + key.len()..]
                .trim_start_matches(['"', '\'', ' ', '\t'])
                .starts_with(['=', ':'])
        })
    };
    let has_value = |line: &str| {
        line.split(['"', '\'']).any(|string| {
            string.strip_prefix(value).is_some_and(|rest| rest.is_empty() || rest.starts_with(':'))
        })
    };
    let lines = text.lines().zip(1..).filter(|(line, _)| !line.trim_start().starts_with('#'));
    let mut from_key = lines.skip_while(|(line, _)| !sets_key(line)).peekable();
    let of_key = from_key.peek().copied();
    from_key.find(|(line, _)| has_value(line)).or(of_key).map_or(1, |(_, number)| number)
}

pub fn is_json(file: &Path) -> bool {
    file.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json"))
}

/// The settings that fill what nothing else has set.
pub(super) fn defaults() -> Result<Settings> {
    static DEFAULTS: LazyLock<Result<Settings>> = LazyLock::new(|| parse(BUILT_IN[0].1));
    DEFAULTS.clone().map_err(|error| error.within("the built-in policy `default`"))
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

pub fn choose(flag: Option<&OsStr>, host: &Host) -> Result<Loaded> {
    let is_from_env = flag.is_none() && from_env().is_some();
    load(&chosen(flag, host), host)
        .map_err(|error| if is_from_env { error.within(VARIABLE) } else { error })
}

/// The chosen policy, as `extends` would name it from anywhere.
pub fn chosen_name(flag: Option<&OsStr>, host: &Host) -> String {
    let name = PathBuf::from(chosen(flag, host));
    if names_file(&name) { current_dir(host).join(name) } else { name }
        .to_string_lossy()
        .into_owned()
}

fn names_file(reference: &Path) -> bool {
    reference.to_string_lossy().contains(['/', '.'])
}

pub fn user_default(host: &Host) -> Option<PathBuf> {
    existing(&dirs::config(host), "policy")
}

pub fn user_policies(host: &Host) -> PathBuf {
    dirs::config(host).join("policies")
}

/// A dangling link counts, so that it is an error rather than a silent change of policy.
fn existing(dir: &Path, stem: &str) -> Option<PathBuf> {
    let candidates = ["toml", "json"].map(|extension| dir.join(format!("{stem}.{extension}")));
    candidates.into_iter().find(|file| file.symlink_metadata().is_ok())
}

/// Loads a policy by name, or from a file if `name` has a `/` or an extension.
pub fn load(name: &OsStr, host: &Host) -> Result<Loaded> {
    let mut loader = Loader { host, files: Vec::new(), is_in_built_in: false };
    let settings = loader.load(Path::new(name), &current_dir(host))?;
    Ok(Loaded { settings, files: loader.files })
}

pub fn user_agents(host: &Host) -> PathBuf {
    dirs::config(host).join("agents")
}

/// The names of the built-in agents, and of the user's.
pub fn agents(host: &Host) -> BTreeSet<String> {
    let stem = |file: PathBuf| {
        let is_policy = is_json(&file) || file.extension().is_some_and(|it| it == "toml");
        Some(file.file_stem().filter(|_| is_policy)?.to_str()?.to_owned())
    };
    let own = lookup::entries(&user_agents(host)).filter_map(|entry| stem(entry.path()));
    AGENTS.iter().map(|(name, _)| (*name).to_owned()).chain(own).collect()
}

/// Loads the user's agent of that name, or else the built-in one, or the file that it names.
pub fn load_agent(name: &str, host: &Host) -> Result<Loaded> {
    let reference = match existing(&user_agents(host), name).filter(|_| !name.contains('/')) {
        Some(file) => file.into(),
        None if names_file(name.as_ref()) => name.into(),
        None => OsString::from(format!("{AGENT_PREFIX}{name}")),
    };
    load(&reference, host)
}

fn unknown_agent(name: &str, host: &Host) -> Error {
    let known = agents(host);
    let nearest = text::nearest(name, known.iter().map(String::as_str)).unwrap_or_default();
    Error::input(format!("there is no agent named `{name}`")).with_remedy(format!(
        "the nearest is `{nearest}`, and `agentbox agent --list` names them all"
    ))
}

/// Loads a policy that is in no file. Its files are relative to the current directory.
pub fn load_text(text: &str, host: &Host) -> Result<Loaded> {
    let mut loader = Loader { host, files: Vec::new(), is_in_built_in: false };
    let settings = loader.complete(parse(&text::decode(text.as_bytes())?)?, &current_dir(host))?;
    Ok(Loaded { settings, files: loader.files })
}

fn current_dir(host: &Host) -> PathBuf {
    host.cwd.clone().unwrap_or_else(|| ".".into())
}

struct Loader<'a> {
    host: &'a Host,
    /// The chain of `extends` so far.
    files: Vec<Source>,
    /// Whether the chain has reached a built-in policy, which extends no file of the user's.
    is_in_built_in: bool,
}

impl Loader<'_> {
    fn load(&mut self, reference: &Path, base: &Path) -> Result<Settings> {
        let name = reference.to_string_lossy();
        if names_file(reference) {
            return self.load_file(&UserPath(reference.into()).expand(&self.host.home, base));
        }
        // The defaults go beneath every policy later, and must not count as chosen.
        let name = name.trim();
        if let Some(agent) = name.strip_prefix(AGENT_PREFIX) {
            let found = AGENTS.iter().find(|(known, _)| known.eq_ignore_ascii_case(agent));
            let (_, text) = found.ok_or_else(|| unknown_agent(agent, self.host))?;
            return self.complete_built_in(text, base);
        }
        match BUILT_IN.iter().position(|(known, _)| known.eq_ignore_ascii_case(name)) {
            Some(0) => Ok(Settings::default()),
            Some(_) if let Some(file) = self.users_own(name) => self.load_file(&file),
            Some(index) => self.complete_built_in(BUILT_IN[index].1, base),
            None if name.is_empty() => Err(Error::input("the policy's name is empty")
                .with_remedy("name a policy such as `default`, or leave the setting out")),
            None => match existing(&user_policies(self.host), name) {
                Some(file) => self.load_file(&file),
                None => Err(unknown_policy(name)),
            },
        }
    }

    fn users_own(&self, name: &str) -> Option<PathBuf> {
        let is_open = |file: &PathBuf| {
            file.canonicalize().is_ok_and(|real| self.files.iter().any(|it| it.path == real))
        };
        (YIELDING.contains(&name) && !self.is_in_built_in).then_some(())?;
        existing(&user_policies(self.host), name).filter(|file| !is_open(file))
    }

    fn complete_built_in(&mut self, text: &str, base: &Path) -> Result<Settings> {
        self.is_in_built_in = true;
        self.complete(parse(text)?, base)
    }

    fn load_file(&mut self, file: &Path) -> Result<Settings> {
        crate::resolve::refuse_fifo(file, "policy")?;
        let text = text::read_file(file, "policy")?;
        // A pipe, as from `<(…)`, has no real path.
        let real = file.canonicalize().unwrap_or_else(|_| file.to_owned());
        if self.files.iter().any(|source| source.path == real) {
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
        let parsed = if is_json(file) { text::from_json(&text) } else { parse(&text) };
        let settings: Settings = parsed.map_err(|error| error.within(file.display()))?;
        let line = line_of(&text, "extends", settings.extends.as_deref().unwrap_or_default());
        self.files.push(Source { path: real.clone(), text });
        self.complete(settings, real.parent().unwrap_or(&real))
            .map_err(|error| error.within(format_args!("{}: line {line}", file.display())))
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
pub fn parse(text: &str) -> Result<Settings> {
    if text.trim_start().starts_with('{') { text::from_json(text) } else { text::from_toml(text) }
}
