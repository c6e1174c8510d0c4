//! Takes back from the grants: hides what must not be read, and guards what must not be changed.

use std::{
    collections::BTreeSet,
    io::ErrorKind::{NotADirectory, NotFound, PermissionDenied},
    path::{Path, PathBuf},
};

use super::filesystem::Builder;
use crate::{
    error::{Error, Result, Step},
    host::{dirs, obeyed, paths},
    plan::{Audit, MountKind},
    policy::values::UserPath,
};

impl Builder<'_> {
    /// Hides what the policy names and agentbox's own files, whatever grants them, and the known
    /// secrets that no grant names.
    pub(super) fn hide(&mut self, named: &[UserPath]) -> Result<()> {
        self.reserve_own_dirs()?;
        let mut hidden = BTreeSet::new();
        for path in named {
            let path = self.absolute(path)?;
            if matches!(
                self.layout.provider(&path),
                Some((_, MountKind::Proc | MountKind::Devpts | MountKind::Device { .. }))
            ) {
                return Err(Error::input(format!(
                    "cannot hide {}, which the sandbox provides",
                    path.display()
                ))
                .with_remedy("hide only paths of the host"));
            }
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

    /// Guards what the host would obey in each writable directory, and says what to look for later.
    pub(super) fn guard_obeyed(&mut self) -> Audit {
        let writable =
            self.layout.binds().filter(|(_, bind)| bind.is_writable() && bind.source.is_dir());
        let roots: Vec<_> = writable
            .map(|(_, bind)| bind.source.clone())
            .collect::<BTreeSet<_>>()
            .into_iter()
            .collect();
        let mut absent = Vec::new();
        for dir in &roots {
            // It may be a link, whose target is all that is guarded below.
            self.pin_links(&dir.join(".git"));
            for obeyed in obeyed::beneath(dir, self.host) {
                if obeyed.path.symlink_metadata().is_ok() {
                    self.guard(&obeyed.path);
                }
                if !obeyed.path.exists() && roots.iter().any(|root| obeyed.path.starts_with(root)) {
                    absent.push(obeyed);
                }
            }
        }
        Audit {
            roots,
            absent,
            settled: self.layout.binds().map(|(_, bind)| bind.source.clone()).collect(),
        }
    }

    /// Makes `path` read-only under each of its names, unless a grant names it.
    pub(super) fn guard(&mut self, path: &Path) {
        match paths::resolve(path) {
            Ok(found) => {
                found.links.iter().for_each(|link| self.layout.pin(link));
                self.layout.guard(&found);
            }
            Err(_) => self.pin_links(path),
        }
    }

    fn pin_links(&mut self, path: &Path) {
        paths::links_on(path).iter().for_each(|link| self.layout.pin(link));
    }
}
