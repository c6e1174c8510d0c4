//! The options that shape a sandbox. Most are declared with a policy's keys, and all go on top of one.

use std::{
    ffi::{OsStr, OsString},
    fs::File,
    io::Read,
    os::unix::ffi::OsStrExt,
    path::Path,
    str::FromStr,
};

use agentbox_core::{
    error::{Error, Result},
    plan::{Label, Tier, reference::Reference},
};
use agentbox_host::{
    Host,
    text::{MAX_FILE_BYTES, byte_count},
};
use agentbox_policy::{
    CallOptions, Layers, Settings, file,
    values::{EnvVar, FromOs, UserPath, Workspace},
};
use clap::{Arg, ArgAction, Args};

use super::docker;

/// Keeps an option out of the help of a subcommand that has no use for it.
pub(super) fn hidden(option: Arg) -> Arg {
    option.hide(true)
}

#[derive(Args, Clone, Default)]
pub(super) struct Options {
    /// A name from `agentbox policy list`, such as dev, or a file [default: $AGENTBOX_POLICY, else ~/.config/agentbox/policy.toml, else `default`]
    #[arg(long, value_name = "NAME|FILE")]
    policy: Option<OsString>,
    /// As in Docker: runsc is the gvisor tier, and runc or crun the container tier
    #[arg(long, value_name = "NAME", hide_short_help = true, conflicts_with = "tier")]
    #[arg(value_parser = docker::runtime)]
    runtime: Option<Tier>,
    #[command(flatten)]
    settings: Settings,
    /// Name or continue the change set of a cow workspace [default: a random name]
    #[arg(help_heading = "Files", long, value_name = "NAME")]
    name: Option<String>,
    /// As --env, for each NUL-terminated entry in this inherited descriptor, out of sight of `ps`
    #[arg(help_heading = "Process", long, value_name = "FD", hide_short_help = true)]
    env_fd: Vec<Inherited>,
    /// seccomp=FILE (a profile in Docker's format), apparmor=PROFILE, or label=type:TYPE and its like
    #[arg(help_heading = "Process", long, value_name = "OPTION", action = ArgAction::Append)]
    security_opt: Vec<SecurityOption>,
    #[command(flatten)]
    docker: docker::Flags,
}

/// The variables that a descriptor held.
#[derive(Clone)]
struct Inherited(Vec<EnvVar>);

impl FromStr for Inherited {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let fd: u32 = text.parse().map_err(|_| Error::input(format!("`{text}` is no number")))?;
        let mut bytes = Vec::new();
        File::open(format!("/dev/fd/{fd}"))
            .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
            .map_err(|cause| {
                Error::input(format!("cannot read descriptor {fd}")).caused_by(cause)
            })?;
        if bytes.len() as u64 > MAX_FILE_BYTES {
            return Err(Error::input(format!(
                "the variables exceed {}",
                byte_count(MAX_FILE_BYTES)
            ))
            .with_remedy("pass large values in files"));
        }
        let entries = bytes.split(|&byte| byte == 0).filter(|entry| !entry.is_empty());
        entries
            .map(|entry| EnvVar::from_os(OsStr::from_bytes(entry)))
            .collect::<Result<_>>()
            .map(Self)
    }
}

#[derive(Clone)]
enum SecurityOption {
    Seccomp(UserPath),
    AppArmor(String),
    Label(String),
    /// It asks for what is always so.
    Redundant,
}

impl FromStr for SecurityOption {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let refuse = |reason: &str, remedy: &str| {
            Err(Error::input(format!("`{text}` {reason}")).with_remedy(remedy))
        };
        match text.split_once(['=', ':']).unwrap_or((text, "")) {
            ("no-new-privileges", "" | "true") | ("seccomp", "builtin") => Ok(Self::Redundant),
            ("seccomp", "unconfined") | ("no-new-privileges", _) => refuse(
                "would undo the sandbox",
                "allow single calls with --allow-syscall, or give seccomp=FILE",
            ),
            ("seccomp", file) => UserPath::from_os(file.as_ref()).map(Self::Seccomp),
            ("apparmor", profile) => Ok(Self::AppArmor(profile.to_owned())),
            ("label", part) => Ok(Self::Label(part.to_owned())),
            _ => refuse(
                "is not a security option",
                "use seccomp=FILE, apparmor=PROFILE, label=PART or no-new-privileges",
            ),
        }
    }
}

impl Options {
    pub(super) fn of_policy(policy: Option<OsString>) -> Self {
        Self { policy, ..Self::default() }
    }

    /// These options as `run` means them: on `image`, with no workspace unless one is asked for.
    pub(super) fn on_image(mut self, image: Reference) -> Result<Self> {
        if self.settings.image.replace(image).is_some() || !self.settings.tools.is_empty() {
            return Err(Error::input(
                "`run` takes its image as an argument, and no --image or --tools",
            )
            .with_remedy("use `agentbox exec` with those"));
        }
        if self.policy.is_none() {
            self.settings.filesystem.workspace.get_or_insert(Workspace::None);
        }
        Ok(self)
    }

    /// Has the command run as it is given, whatever the image's entrypoint.
    pub(super) fn bypass_entrypoint(&mut self) {
        self.settings.process.entrypoint.get_or_insert_default();
    }

    /// The chosen policy, with these options on top.
    pub(super) fn into_layers(self, host: &Host) -> Result<Layers> {
        let policy = file::choose(self.policy.as_deref(), host)?;
        self.on_top_of(policy, host)
    }

    /// The agent's policy, with these options on top, and the name that they give its sandbox.
    pub(super) fn for_agent(self, agent: &str, host: &Host) -> Result<(Layers, Option<Label>)> {
        if self.policy.is_some() {
            return Err(Error::input("an agent has a policy of its own, and takes no --policy")
                .with_remedy(
                    "write a file with `extends = \"agent:NAME\"`, and give that as the agent",
                ));
        }
        let name = self.name.as_deref().map(str::parse).transpose();
        let name = name.map_err(|error: Error| error.within("--name"))?;
        let mut policy = file::load_agent(agent, host)?;
        // What the user keeps from every command is kept from an agent too.
        let file::Loaded { settings: usual, files } = file::choose(None, host)?;
        policy.settings.filesystem.hide.extend(usual.filesystem.hide);
        policy.settings.network.deny.extend(usual.network.deny);
        policy.files.extend(files);
        Ok((self.on_top_of(policy, host)?, name))
    }

    fn on_top_of(self, policy: file::Loaded, host: &Host) -> Result<Layers> {
        let mut layers = Layers::from(policy);
        let name = self.name.clone();
        layers.settings = layers.settings.under(self.into_settings(host));
        // Otherwise it is Docker's name for a container, which may be anything and is not used.
        if layers.settings.filesystem.workspace == Some(Workspace::CopyOnWrite) {
            let name = name.map(|name| name.parse()).transpose();
            layers.change_set = name.map_err(|error: Error| error.within("--name"))?;
        }
        Ok(layers)
    }

    /// Fails if they ask for what only a named sandbox has.
    pub(super) fn for_one_command(self) -> Result<Self> {
        match self.settings.limits.lifetime {
            Some(_) => Err(Error::input("--lifetime is for `start` and `mcp`")
                .with_remedy("limit one command with --timeout")),
            None => Ok(self),
        }
    }

    /// These options for a call into a named sandbox. `None` if one of them shapes a sandbox.
    pub(super) fn into_call(
        mut self,
        args: Vec<OsString>,
        host: &Host,
    ) -> Result<Option<CallOptions>> {
        // A call has no entrypoint anyway.
        self.settings.process.entrypoint.take_if(|entrypoint| entrypoint.is_empty());
        if self.policy.is_some() || self.name.is_some() {
            return Ok(None);
        }
        CallOptions::new(self.into_settings(host), args, host)
    }

    /// What a policy file would extend, and say, to mean the same as these options.
    pub(super) fn into_name_and_settings(self, host: &Host) -> (String, Settings) {
        (file::chosen_name(self.policy.as_deref(), host), self.into_settings(host))
    }

    fn into_settings(self, host: &Host) -> Settings {
        let Self { mut settings, runtime, env_fd, security_opt, docker, .. } = self;
        settings.tier = settings.tier.or(runtime);
        let from_here = |file: &UserPath| {
            UserPath(file.expand(&host.home, host.cwd.as_deref().unwrap_or(Path::new(""))))
        };
        let to = &mut settings.process;
        to.env.extend(env_fd.into_iter().flat_map(|inherited| inherited.0));
        to.env_files = to.env_files.iter().map(from_here).collect();
        for option in security_opt {
            match option {
                SecurityOption::Seccomp(file) => to.seccomp = Some(from_here(&file)),
                SecurityOption::AppArmor(profile) => to.apparmor = Some(profile),
                SecurityOption::Label(part) => to.label.push(part),
                SecurityOption::Redundant => {}
            }
        }
        docker.add_to(&mut settings);
        settings
    }
}
