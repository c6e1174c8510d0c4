//! Takes back from the grants: hides what must not be read, and guards what must not be changed.

use std::{
    collections::BTreeSet,
    io::ErrorKind::{NotADirectory, NotFound, PermissionDenied},
    path::{Path, PathBuf},
};

use super::filesystem::Builder;
use crate::{
    error::{Error, Result, Step},
    host::{
        dirs, git, lookup,
        obeyed::{self, Survey},
        paths,
    },
    plan::{Audit, Mount, MountKind, Obeyed, Reader},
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
        for dir in dirs::all(self.host).iter().filter(|dir| lookup::exists(dir)) {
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
            let nearest = dir.ancestors().find_map(|ancestor| paths::real(ancestor).ok());
            if !dir.exists() && nearest.is_some_and(|nearest| self.layout.is_writable(&nearest)) {
                dirs::create_private(&dir)
                    .step(format_args!("create {}, in order to hide it", dir.display()))?;
            }
        }
        Ok(())
    }

    /// Guards what the host would obey in each writable directory, and says what to look for later.
    pub(super) fn guard_obeyed(&mut self) -> Audit {
        let writable = self
            .layout
            .binds()
            .filter(|(_, bind)| bind.is_writable() && lookup::is_dir(&bind.source));
        let roots: Vec<_> = writable
            .map(|(_, bind)| bind.source.clone())
            .collect::<BTreeSet<_>>()
            .into_iter()
            .collect();
        // It may be a link, whose target is all that is guarded below.
        roots.iter().for_each(|dir| self.pin_links(&dir.join(".git")));
        let survey = Survey::of(&roots, self.host);
        let mut absent = Vec::new();
        for Obeyed { path, reader } in survey.files {
            let mut missing = Vec::new();
            match lookup::link_metadata(&path) {
                Some(meta) if meta.is_file() => self.guard_from(&path, reader),
                Some(_) => {
                    for path in obeyed::links_in(&path).into_iter().chain([path]) {
                        self.guard_from(&path, reader);
                        missing.extend((!path.exists()).then_some(path));
                    }
                }
                None => missing.push(path),
            }
            absent.extend(missing.into_iter().map(|path| Obeyed { path, reader }));
        }
        for (metadata, dot_git) in &survey.worktrees {
            self.keep_from_pruning(metadata, dot_git);
        }
        Audit {
            absent,
            unguarded: self.unguarded.take().unwrap_or_default(),
            sealed: if roots.is_empty() { BTreeSet::new() } else { self.layout.sealed() },
            settled: self.layout.binds().map(|(_, bind)| bind.source.clone()).collect(),
            roots,
        }
    }

    /// `git gc` and `git worktree prune` delete the metadata of a worktree whose `.git` they cannot
    /// find, and `git gc` fails if that metadata is read-only. So a stand-in takes its place.
    fn keep_from_pruning(&mut self, metadata: &Path, dot_git: &Path) {
        if !self.layout.is_writable(metadata) {
            return;
        }
        self.stand_in_for(metadata, dot_git);
        let is_found = self
            .layout
            .provider(dot_git)
            .is_some_and(|(target, kind)| target == dot_git || matches!(kind, MountKind::Bind(_)));
        if !is_found {
            self.guard(metadata);
        }
    }

    pub(super) fn stand_in_for(&mut self, metadata: &Path, dot_git: &Path) {
        // The metadata may be forged, and must not choose where a file appears.
        if git::follow(dot_git).as_deref() == Some(metadata) {
            self.layout.add_beneath(Mount::new(dot_git, MountKind::Closed { is_directory: false }));
        }
    }

    /// Makes `path` read-only under each of its names, unless a grant names it.
    pub(super) fn guard(&mut self, path: &Path) {
        self.guard_from(path, Reader::Tools);
    }

    fn guard_from(&mut self, path: &Path, reader: Reader) {
        if let Some(unguarded) = &mut self.unguarded {
            let is_open = |path: &PathBuf| {
                let mut binds = self.layout.appearances(path).into_iter();
                binds.any(|(_, bind)| bind.is_writable() && bind.source != *path)
            };
            let Ok(found) = paths::resolve(path) else { return };
            let names = found.links.into_iter().chain([found.path]).filter(is_open);
            return unguarded.extend(names.map(|path| Obeyed { path, reader }));
        }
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
