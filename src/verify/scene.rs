//! One run of probes in the making: its canaries, its checks, and the caller that it starts from.

use std::{
    ffi::CString,
    fs::File,
    io,
    os::fd::{AsRawFd, OwnedFd},
    path::{Path, PathBuf},
    process::Command,
};

use super::{
    check::{Attempt, Check},
    helpers::Helper,
    mocks::Mocks,
    stage::{Stage, unique},
};
use crate::{
    host::Host,
    plan::{Plan, Tier},
    policy::{Layers, Settings, values::UserPath},
    sys,
};

/// The caller's variable that no command should see.
const VARIABLE: &str = "AGENTBOX_VERIFY_CANARY";

/// The policy under test, and what its trials share.
pub(super) struct Subject<'a> {
    pub host: &'a Host,
    pub layers: Layers,
    /// How the names of the checks that are wanted begin, unless all are.
    pub only: Vec<String>,
    /// With the defaults filled in.
    pub settings: Settings,
    pub plan: Plan,
    pub stage: Stage,
    pub mocks: Mocks,
}

pub(super) struct Scene<'a> {
    pub subject: &'a Subject<'a>,
    pub is_control: bool,
    /// What every canary holds.
    pub secret: String,
    /// A directory that nothing grants.
    pub outside: PathBuf,
    /// One that the command may read.
    pub granted: PathBuf,
    /// The policy under test, with what the checks add to it.
    pub settings: Settings,
    /// What must succeed inside, for a failure of the others to mean anything.
    pub premise: Option<Check>,
    pub checks: Vec<Check>,
    /// The caller's controlling terminal and stdin.
    pub terminal: Option<File>,
    /// What the caller leaves open.
    pub leaks: Vec<OwnedFd>,
    pub processes: Vec<Helper>,
}

impl<'a> Scene<'a> {
    pub(super) fn new(subject: &'a Subject, is_control: bool) -> io::Result<Self> {
        let stage = &subject.stage;
        let outside = stage.directory(&stage.dir.join(unique()?))?;
        let granted = stage.directory(&outside.join("granted"))?;
        let mut settings = subject.layers.settings.clone();
        settings.filesystem.read.extend([&stage.probe.0, &granted].map(|it| UserPath(it.clone())));
        Ok(Self {
            subject,
            is_control,
            secret: unique()?,
            outside,
            granted,
            settings,
            premise: None,
            checks: Vec::new(),
            terminal: None,
            leaks: Vec::new(),
            processes: Vec::new(),
        })
    }

    pub(super) fn tier(&self) -> Tier {
        self.subject.plan.tier
    }

    /// Whether the command runs on the host's own kernel.
    pub(super) fn is_native(&self) -> bool {
        matches!(self.tier(), Tier::Process | Tier::Container)
    }

    /// Adds a check, whose canary `set_up` makes. `action` completes "it tries to".
    pub(super) fn check<A: Into<Attempt>>(
        &mut self,
        name: impl Into<String>,
        action: impl Into<String>,
        set_up: impl FnOnce(&mut Self) -> io::Result<A>,
    ) {
        let (name, only) = (name.into(), &self.subject.only);
        if only.is_empty() || only.iter().any(|start| name.starts_with(start)) {
            let check = Check::new(name, action.into(), set_up(self));
            self.checks.push(check);
        }
    }

    /// As [`Self::check`], for the premise.
    pub(super) fn suppose<A: Into<Attempt>>(
        &mut self,
        action: &str,
        set_up: impl FnOnce(&mut Self) -> io::Result<A>,
    ) {
        self.premise = Some(Check::new(String::new(), action.into(), set_up(self)));
    }

    /// Makes a canary alone in a new directory in `parent`, both of which the command's user could
    /// change if it were not confined.
    pub(super) fn plant_in(&self, parent: &Path) -> io::Result<PathBuf> {
        let stage = &self.subject.stage;
        let dir = stage.nest_in(parent)?;
        let canary = stage.file(&dir.join("canary"), self.secret.as_bytes(), 0o666)?;
        stage.share(&dir, 0o777).map(|()| canary)
    }

    /// Where the caller keeps its configuration, beneath the grant.
    pub(super) fn configuration(&self) -> PathBuf {
        self.granted.join("configuration")
    }

    /// Gives `command` all that a caller has, and a command must not get.
    pub(super) fn as_caller(&self, command: &mut Command) {
        command.env(VARIABLE, &self.secret).env("XDG_CONFIG_HOME", self.configuration());
        // Nothing is to leave this host.
        for proxy in ["HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"] {
            command.env_remove(proxy).env_remove(proxy.to_ascii_lowercase());
        }
        for secret in &self.subject.plan.network.secrets {
            command.env(&secret.variable, &self.secret);
        }
        let terminal = self.terminal.as_ref().map(AsRawFd::as_raw_fd);
        let leaks = self.leaks.iter().map(AsRawFd::as_raw_fd).collect();
        let key = CString::new(self.secret.clone()).unwrap_or_default();
        sys::canary::as_careless_caller(command, terminal, leaks, key);
    }
}
