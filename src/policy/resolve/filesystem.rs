//! Lays out what the command sees: grants over the base system, and what is hidden over both.

use std::{
    collections::BTreeSet,
    env,
    path::{Path, PathBuf},
};

use super::{defaulted, grant, layout::Layout};
use crate::{
    error::{Error, Result, Step},
    host::{
        Host, dirs,
        paths::{self, Resolved},
        secrets::Secrets,
    },
    plan::{Access, Bind, Mount, MountKind, Size, Tmpfs},
    policy::{
        Settings,
        values::{UserPath, Workspace},
    },
};

/// Where a command with no workspace starts.
const SCRATCH_DIR: &str = "/scratch";

pub(super) struct View {
    pub layout: Layout,
    pub cwd: PathBuf,
}

struct Builder<'a> {
    host: &'a Host,
    secrets: Secrets,
    layout: Layout,
    warnings: &'a mut Vec<String>,
}

/// A host path that the policy shares.
struct Grant {
    /// As the policy spells it.
    written: PathBuf,
    found: Resolved,
    /// Where it goes, if not at its own path.
    target: Option<PathBuf>,
    access: Access,
}

pub(super) fn view(
    settings: &Settings,
    guarded: &[UserPath],
    base: Vec<Mount>,
    host: &Host,
    warnings: &mut Vec<String>,
) -> Result<View> {
    let filesystem = &settings.filesystem;
    let mut builder =
        Builder { host, secrets: Secrets::find(host), layout: Layout::default(), warnings };
    // Of two mounts at one target the later wins, so this is the order of precedence.
    for scratch in &filesystem.tmpfs {
        builder.add_scratch(builder.target(&scratch.target)?, scratch.tmpfs);
    }
    let workspace =
        builder.add_workspace(defaulted(filesystem.workspace, "filesystem.workspace")?)?;
    builder.add_grants(settings, workspace.as_deref())?;
    base.into_iter().for_each(|mount| builder.layout.add_beneath(mount));
    builder.layout.link_if_vacant("/var/tmp", "/tmp");
    builder.layout.alias(host.home.clone(), &host.real_home);
    builder.hide(&filesystem.hide)?;
    for file in guarded {
        builder.guard(&builder.absolute(file)?);
    }
    let cwd = builder.starting_dir(settings.process.workdir.as_ref(), workspace)?;
    Ok(View { layout: builder.layout, cwd })
}

impl Builder<'_> {
    fn absolute(&self, path: &UserPath) -> Result<PathBuf> {
        let expanded =
            path.expand(&self.host.home, self.host.cwd.as_deref().unwrap_or(Path::new("")));
        if expanded.is_relative() {
            return Err(no_current_dir());
        }
        Ok(expanded)
    }

    /// A path inside, spelt as mounts are: with the real path of a home that is a link.
    fn target(&self, path: &UserPath) -> Result<PathBuf> {
        let mut target = paths::normalise(&self.absolute(path)?);
        if target.starts_with(&self.host.home) {
            target = paths::rebase(&target, &self.host.home, &self.host.real_home);
        }
        grant::check_target(&target)?;
        Ok(target)
    }

    fn add_scratch(&mut self, target: PathBuf, tmpfs: Tmpfs) {
        self.layout.add(Mount::new(target, MountKind::Tmpfs(tmpfs)));
    }

    fn add_workspace(&mut self, mode: Workspace) -> Result<Option<PathBuf>> {
        let access = match mode {
            Workspace::None => return Ok(None),
            Workspace::ReadOnly => Access::ReadOnly,
            Workspace::ReadWrite => Access::ReadWrite,
        };
        let dir = self.host.cwd.as_ref().ok_or_else(no_current_dir)?;
        if let Some(reason) = grant::unfit_as_workspace(dir, self.host, &self.secrets) {
            self.warnings.push(format!(
                "{} {reason}, so it is not shared and the command starts in an empty directory; run it from a project's directory",
                dir.display()
            ));
            return Ok(None);
        }
        let found =
            grant::find_source(dir, access).map_err(|error| error.within("the workspace"))?;
        if !found.links.is_empty() {
            return Err(Error::setup(format!("{} was replaced by a link just now", dir.display())));
        }
        let bind = Bind { needs_owner: true, ..grant::bind(&found, access) };
        self.layout.add(Mount::new(dir, MountKind::Bind(bind)));
        // Paths that the caller built from `$PWD` should work inside too.
        if let Some(spelling) = dirs::from_env("PWD")
            .filter(|pwd| pwd != dir && pwd.canonicalize().is_ok_and(|real| real == *dir))
        {
            self.layout.alias(paths::normalise(&spelling), dir);
        }
        Ok(Some(dir.clone()))
    }

    fn add_grants(&mut self, settings: &Settings, workspace: Option<&Path>) -> Result<()> {
        let filesystem = &settings.filesystem;
        let reads = filesystem.read.iter().map(|path| (path, None, Access::ReadOnly));
        let writes = filesystem.write.iter().map(|path| (path, None, Access::ReadWrite));
        let volumes = filesystem
            .volumes
            .iter()
            .map(|volume| (&volume.source, Some(&volume.target), volume.access));
        let mut grants = Vec::new();
        for (source, target, access) in reads.chain(writes).chain(volumes) {
            let written = self.absolute(source)?;
            let target = target.map(|target| self.target(target)).transpose()?;
            grants.push(Grant {
                found: grant::find_source(&written, access)?,
                written,
                target,
                access,
            });
        }

        let writable = grants.iter().filter(|grant| grant.access == Access::ReadWrite);
        let controlled: Vec<_> = writable
            .map(|grant| grant.found.path.clone())
            .chain(workspace.map(Path::to_owned))
            .collect();
        for Grant { written, found, target, access } in grants {
            grant::check_links(&found, access, &controlled, self.host)?;
            let target = target.unwrap_or_else(|| {
                self.layout.alias(paths::normalise(&written), &found.path);
                found.path.clone()
            });
            grant::check_target(&target)?;
            self.layout.add(Mount::new(target, MountKind::Bind(grant::bind(&found, access))));
        }
        Ok(())
    }

    /// Hides what the policy names and agentbox's own files, whatever grants them, and the known
    /// secrets that no grant names.
    fn hide(&mut self, named: &[UserPath]) -> Result<()> {
        self.reserve_own_dirs()?;
        let mut hidden = BTreeSet::new();
        for path in named {
            let path = self.absolute(path)?;
            let through_volume = self.host_path_of(&paths::normalise(&path));
            for path in [Some(path), through_volume].into_iter().flatten() {
                hidden.extend(self.locate(&path)?);
            }
        }
        for dir in dirs::all(self.host).iter().filter(|dir| dir.exists()) {
            hidden.extend(self.locate(dir)?);
        }
        if let Some(root) = hidden.iter().find(|path| path.parent().is_none()) {
            return Err(Error::input(format!("cannot hide {}", root.display()))
                .with_remedy("name what lies beneath it"));
        }
        for source in self.layout.revoke(&hidden) {
            self.warnings.push(format!("{} is not shared, because it is hidden", source.display()));
        }
        for secret in self.secrets.present().to_vec() {
            // Most are nowhere near a grant, and need no look-up.
            if secret.starts_with(&self.host.real_home)
                || !self.layout.appearances(&secret).is_empty()
            {
                hidden.extend(self.locate(&secret)?);
            }
        }
        hidden.iter().for_each(|path| self.layout.mask(path));
        Ok(())
    }

    /// Where a path to be hidden really is. The links on the way must keep leading there.
    fn locate(&mut self, path: &Path) -> Result<Option<PathBuf>> {
        use std::io::ErrorKind::{NotADirectory, NotFound, PermissionDenied};
        match paths::resolve(path) {
            Ok(found) => {
                found.links.iter().for_each(|link| self.layout.pin(link));
                Ok(Some(found.path))
            }
            Err(error) if matches!(error.kind(), NotFound | NotADirectory) => Ok(None),
            // The command could make its own directory searchable again, but nobody else's.
            Err(error) if error.kind() == PermissionDenied && !self.layout.is_writable(path) => {
                Ok(None)
            }
            Err(error) => Err(Error::input(format!("cannot hide {}", path.display()))
                .caused_by(error)
                .with_remedy("hide its parent directory")),
        }
    }

    /// The host path that a volume shows at `inside`.
    fn host_path_of(&self, inside: &Path) -> Option<PathBuf> {
        match self.layout.provider(inside)? {
            (target, MountKind::Bind(bind)) if bind.source != target => {
                Some(paths::rebase(inside, target, &bind.source))
            }
            _ => None,
        }
    }

    /// A command that could create these could plant the policy, or the records, of the next run.
    fn reserve_own_dirs(&self) -> Result<()> {
        if !self.layout.writes_to_host() {
            return Ok(());
        }
        for dir in [dirs::config(self.host), dirs::runtime()] {
            let nearest = dir.ancestors().find_map(|ancestor| ancestor.canonicalize().ok());
            if !dir.exists() && nearest.is_some_and(|nearest| self.layout.is_writable(&nearest)) {
                dirs::create_private(&dir)
                    .step(format_args!("create {}, in order to hide it", dir.display()))?;
            }
        }
        Ok(())
    }

    fn guard(&mut self, path: &Path) {
        match paths::resolve(path) {
            Ok(found) => {
                found.links.iter().for_each(|link| self.layout.pin(link));
                self.layout.guard(&found);
            }
            Err(_) => paths::links_on(path).iter().for_each(|link| self.layout.pin(link)),
        }
    }

    fn starting_dir(
        &mut self,
        workdir: Option<&UserPath>,
        workspace: Option<PathBuf>,
    ) -> Result<PathBuf> {
        let shared = workspace.filter(|dir| self.layout.shows_host_path(dir));
        let dir = match (workdir, shared) {
            (Some(workdir), _) => paths::normalise(&self.absolute(workdir)?),
            (None, Some(workspace)) => return Ok(workspace),
            (None, None) => {
                let empty = Tmpfs {
                    size: Size::mebibytes(64),
                    mode: 0o755,
                    exec: false,
                    access: Access::ReadWrite,
                };
                self.layout.add_beneath(Mount::new(SCRATCH_DIR, MountKind::Tmpfs(empty)));
                return Ok(SCRATCH_DIR.into());
            }
        };
        // As in Docker it is made if need be, but never on the host.
        let is_ours = match self.layout.provider(&dir) {
            Some((target, MountKind::Tmpfs(_))) => target != dir,
            other => other.is_none() && dir.parent().is_some(),
        };
        if is_ours && !self.layout.shows_host_path(&dir) {
            self.layout.add(Mount::new(&dir, MountKind::Directory));
        }
        Ok(dir)
    }
}

fn no_current_dir() -> Error {
    let error = Error::input("cannot find the current directory");
    match env::current_dir() {
        Err(cause) => error.caused_by(cause),
        Ok(_) => error,
    }
    .with_remedy("change to one that exists")
}
