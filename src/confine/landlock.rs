//! Landlock: a second opinion on what the mounts allow, and the fence around the host's sockets.

use std::os::fd::BorrowedFd;

use landlock::{
    ABI, Access, AccessFs, BitFlags, CompatLevel, Compatible, PathBeneath, Ruleset, RulesetAttr,
    RulesetCreated, RulesetCreatedAttr, RulesetError, RulesetStatus, Scope,
};
use rustix::fs::FileType;

use crate::{
    error::{Error, Result, Step},
    sys,
};

/// Version 1 cannot allow a rename between directories, which every build tool needs.
const OLDEST_USABLE: u32 = 2;

/// The first version that controls connections to Unix sockets by path.
const GUARDS_SOCKET_PATHS: u32 = 9;

/// The newest ABI that both the kernel and this program know, or 0 for none.
#[derive(Clone, Copy)]
pub(crate) struct Abi(pub u32);

impl Abi {
    pub(crate) fn best() -> Self {
        match sys::security::landlock_abi() {
            ..OLDEST_USABLE => Self(0),
            kernel => Self(ABI::from(kernel.cast_signed()) as u32),
        }
    }

    pub(crate) fn guards_socket_paths(self) -> bool {
        self.0 >= GUARDS_SOCKET_PATHS
    }
}

/// What a rule allows beneath a path.
#[derive(Clone, Copy)]
pub(crate) enum Grant {
    Read,
    Write,
    /// Writing what exists, and `ioctl`.
    Device,
}

/// Rules that gather as the root is built. With no Landlock, they gather nothing.
pub(crate) struct Rules(Option<(RulesetCreated, ABI)>, Fence);

/// What the rules are about.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Fence {
    /// Signals and Unix sockets too, which then reach only what the same process has started.
    Everything,
    /// For a container, whose processes are started one by one and must reach each other.
    Files,
}

impl Fence {
    fn handled(self, abi: ABI) -> BitFlags<AccessFs> {
        match self {
            Self::Everything => AccessFs::from_all(abi),
            Self::Files => AccessFs::from_all(abi) & !AccessFs::ResolveUnix,
        }
    }
}

fn failed(error: RulesetError) -> Error {
    Error::setup(format!("cannot apply Landlock: {error}"))
}

impl Rules {
    pub(crate) fn new(abi: Abi, fence: Fence) -> Result<Self> {
        if abi.0 == 0 {
            return Ok(Self(None, fence));
        }
        let abi = ABI::from(abi.0.cast_signed());
        // By default the crate drops in silence whatever the kernel lacks.
        let mut ruleset = Ruleset::default()
            .set_compatibility(CompatLevel::HardRequirement)
            .handle_access(fence.handled(abi))
            .map_err(failed)?;
        let scopes = Scope::from_all(abi);
        if fence == Fence::Everything && !scopes.is_empty() {
            ruleset = ruleset.scope(scopes).map_err(failed)?;
        }
        Ok(Self(Some((ruleset.create().map_err(failed)?, abi)), fence))
    }

    pub(crate) fn allow(&mut self, place: BorrowedFd, grant: Grant) -> Result<()> {
        let Some((ruleset, abi)) = &mut self.0 else { return Ok(()) };
        let file_type =
            FileType::from_raw_mode(rustix::fs::fstat(place).step("inspect a grant")?.st_mode);
        let mut access: BitFlags<AccessFs> = match grant {
            Grant::Read => AccessFs::from_read(*abi),
            Grant::Device => AccessFs::WriteFile | AccessFs::Truncate | AccessFs::IoctlDev,
            // A socket of the host is reachable only if a grant names it. The sandbox's own
            // sockets need no rule.
            Grant::Write if file_type == FileType::Socket => BitFlags::all(),
            Grant::Write => !(AccessFs::MakeChar | AccessFs::MakeBlock | AccessFs::ResolveUnix),
        };
        access &= self.1.handled(*abi);
        if file_type != FileType::Directory {
            access &= AccessFs::from_file(*abi);
        }
        ruleset.add_rule(PathBeneath::new(place, access)).map(drop).map_err(failed)
    }

    pub(crate) fn enforce(self) -> Result<()> {
        let Some((ruleset, _)) = self.0 else { return Ok(()) };
        match ruleset.restrict_self().map_err(failed)?.ruleset {
            RulesetStatus::FullyEnforced => Ok(()),
            _ => Err(Error::setup("the kernel enforced only part of the Landlock rules")),
        }
    }
}
