//! Takes back from the grants: hides what must not be read, and guards what must not be changed.

use std::{
    collections::BTreeSet,
    io::ErrorKind::{NotADirectory, NotFound, PermissionDenied},
    path::{Path, PathBuf},
};

use agentbox_core::{
    error::{Error, Result, Step},
    plan::{Access, Autoloaded, ChangeSet, FileId, Mount, MountKind, Reader, WatchedPaths},
};
use agentbox_host::{dirs, lookup, paths};
use agentbox_workspace::{
    Found, Search,
    autoloaded::{self, Survey},
    git::{self, index::Index},
    secrets,
};

use super::filesystem::Builder;
use crate::values::UserPath;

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
        for path in &hidden {
            self.layout.mask(path);
        }
        self.hidden = hidden;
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

    /// Masks the workspace's secrets, guards what the host would run or load and `own_files`, and says what
    /// to look for later. `hooks` is where git will look for its hooks.
    pub(super) fn protect(
        &mut self,
        own_files: &[UserPath],
        set: Option<&ChangeSet>,
        hooks: Option<&Path>,
    ) -> Result<WatchedPaths> {
        let (search, mut found) = self.search_grants()?;
        if let Some(path) = self.workspace.as_ref().map(|workspace| workspace.path.clone()) {
            let secrets = secrets::find(&path, &found.secrets, self.host);
            secrets.iter().try_for_each(|secret| self.mask_secret(secret))?;
            self.workspace.iter_mut().for_each(|workspace| workspace.secrets.clone_from(&secrets));
        }
        found.checkouts.extend(self.repository.as_ref().map(|repository| repository.top.clone()));
        found.checkouts.sort();
        found.checkouts.dedup();
        let writable = self.layout.binds().filter(|(_, bind)| bind.is_writable());
        let roots: BTreeSet<_> = writable.map(|(_, bind)| bind.source.clone()).collect();
        let roots: Vec<_> = roots.into_iter().filter(|root| lookup::is_dir(root)).collect();
        let Search { listed, unlisted, hidden } = search;
        let mut audit =
            WatchedPaths { listed, unlisted: unlisted.into(), hidden, ..WatchedPaths::default() };

        // The survey must see the files themselves, before any is covered by its copy.
        let nested = found.checkouts.iter().filter(|dir| self.layout.is_writable(dir));
        let projects = Vec::from_iter(BTreeSet::from_iter(roots.iter().chain(nested).cloned()));
        let Survey { mut files, worktrees, .. } = Survey::of(&projects, self.host);
        self.copy_configs(Survey::git_configs(&found.checkouts, self.host), set)?;
        if self.layout.writes_to_host() {
            // It may be a link, whose target is all that is guarded below.
            projects.iter().for_each(|dir| self.pin_links(&dir.join(".git")));
            let own_files =
                own_files.iter().map(|file| self.absolute(file)).collect::<Result<Vec<_>>>()?;
            own_files.iter().for_each(|file| self.guard(file, Reader::Tools, &mut audit));
            files.extend(
                found.settings.into_iter().map(|path| Autoloaded { path, reader: Reader::Tools }),
            );
            files.sort();
            files.into_iter().for_each(|file| self.guard_or_expect(file, &mut audit));
            for (metadata, dot_git) in &worktrees {
                self.keep_from_pruning(metadata, dot_git);
            }
            audit.sealed = self.layout.sealed();
        }
        // Through a read-only mount, a FIFO can still be written, and drained.
        for fifo in &found.fifos {
            if self.layout.appearances(fifo).iter().any(|(_, bind)| bind.access == Access::ReadOnly)
            {
                self.layout.mask(fifo);
            }
        }
        hooks.into_iter().for_each(|hooks| self.add_hook_layers(hooks));

        audit.roots = roots;
        audit.unguarded = self.unguarded.take().unwrap_or_default();
        audit.settled.extend(self.layout.binds().map(|(_, bind)| bind.source.clone()));
        let mut absent = std::mem::take(&mut audit.absent);
        // Bytes compare much faster than paths.
        absent.sort_by_cached_key(|Autoloaded { path, reader }| {
            ([path.parent().unwrap_or(path), path].map(|it| it.as_os_str().to_owned()), *reader)
        });
        // What is absent is no link, so its directory decides where it would be.
        let is_writable = |siblings: &&[Autoloaded]| {
            let dir = siblings[0].path.parent();
            dir.is_some_and(|dir| audit.is_writable(&paths::destination(dir).0))
        };
        let siblings = absent.chunk_by(|a, b| a.path.parent() == b.path.parent());
        let mut absent = siblings.filter(is_writable).collect::<Vec<_>>().concat();
        absent.dedup();
        Ok(WatchedPaths { absent, ..audit })
    }

    /// Searches the workspace, and the directories that the policy names.
    fn search_grants(&self) -> Result<(Search, Found)> {
        let mut search = Search { hidden: self.hidden.clone(), ..Search::default() };
        let mut found = Found::default();
        if let Some(workspace) = &self.workspace {
            let mut packages = self.packages()?;
            packages
                .extend(self.host.cwd.iter().flat_map(|cwd| cwd.ancestors()).map(Path::to_owned));
            packages.retain(|dir| dir.starts_with(&workspace.path));
            search.add_tree(&workspace.path, packages, &mut found);
        }
        let secrets = std::mem::take(&mut found.secrets);
        self.granted.iter().for_each(|dir| search.add_tree(dir, Vec::new(), &mut found));
        Ok((search, Found { secrets, ..found }))
    }

    fn packages(&self) -> Result<Vec<PathBuf>> {
        let Some(repository) = &self.repository else { return Ok(Vec::new()) };
        match Index::read(repository).and_then(|index| index.packages(&repository.top)) {
            Err(cause) if self.layout.shows_host_path(&repository.git_dir) => {
                let index = repository.git_dir.join("index");
                Err(Error::input(format!("cannot read git's index {}", index.display()))
                    .caused_by(cause)
                    .with_remedy("repair it, as by removing it and running `git reset`, or pass --workspace none"))
            }
            packages => Ok(packages.unwrap_or_default()),
        }
    }

    pub(super) fn mask_secret(&mut self, file: &Path) -> Result<()> {
        let appearances = self.layout.appearances(file);
        let is_in_writable =
            appearances.iter().any(|(_, it)| it.is_writable() && it.source != file);
        if self.unguarded.is_some() && is_in_writable {
            let fault =
                format!("the process tier cannot mask {} in a writable workspace", file.display());
            if self.settings.strict == Some(true) {
                return Err(Error::setup(format!("--strict: {fault}"))
                    .with_remedy("use --tier container, or --workspace ro"));
            }
            self.warnings
                .push(format!("{fault}, so the command can read it; use --tier container"));
        } else if self.layout.mask(file) {
            self.note_masked(file);
        }
        Ok(())
    }

    pub(super) fn note_masked(&mut self, file: &Path) {
        if let Some(workspace) = &mut self.workspace {
            workspace.masked.insert(file.to_owned());
        }
    }

    /// Guards a file that exists, and has the audit look out for one that does not.
    fn guard_or_expect(
        &mut self,
        Autoloaded { path, reader }: Autoloaded,
        audit: &mut WatchedPaths,
    ) {
        match lookup::link_metadata(&path) {
            None => audit.absent.push(Autoloaded { path, reader }),
            Some(meta) if meta.is_file() => self.guard(&path, reader, audit),
            Some(_) => {
                for path in autoloaded::links_in(&path).into_iter().chain([path]) {
                    self.guard(&path, reader, audit);
                    let (destination, links) = paths::destination(&path);
                    if lookup::link_metadata(&destination).is_none() {
                        audit.absent.push(Autoloaded { path: destination, reader });
                    }
                    // They are pinned, so the command cannot have put others in their place.
                    audit.settled.extend(links.into_iter().filter(|_| self.unguarded.is_none()));
                }
            }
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
        if !is_found
            && self.unguarded.is_none()
            && let Ok(found) = paths::resolve(metadata)
        {
            self.layout.guard(&found);
        }
    }

    pub(super) fn stand_in_for(&mut self, metadata: &Path, dot_git: &Path) {
        // The metadata may be forged, and must not choose where a file appears.
        if git::follow(dot_git).as_deref() == Some(metadata) {
            self.layout.add_beneath(Mount::new(dot_git, MountKind::Closed));
        }
    }

    /// Makes `path` read-only under each of its names, unless a grant names it.
    fn guard(&mut self, path: &Path, reader: Reader, audit: &mut WatchedPaths) {
        if let Some(unguarded) = &mut self.unguarded {
            let is_open = |path: &PathBuf| {
                let mut binds = self.layout.appearances(path).into_iter();
                binds.any(|(_, bind)| bind.is_writable() && bind.source != *path)
            };
            let Ok(found) = paths::resolve(path) else { return };
            let names = found.links.into_iter().chain([found.path]).filter(is_open);
            return unguarded.extend(names.map(|path| Autoloaded { path, reader }));
        }
        match paths::resolve(path) {
            Ok(found) => {
                found.links.iter().for_each(|link| self.layout.pin(link));
                // What is masked, or covered by its copy, is as exposed when the host replaces it.
                let is_covered = self.layout.is_masked(&found.path)
                    && found.path.parent().is_some_and(|dir| self.layout.is_writable(dir));
                if (self.layout.guard(&found) || is_covered)
                    && audit.settled.insert(found.path.clone())
                {
                    audit
                        .guarded
                        .push((Autoloaded { path: found.path, reader }, FileId::from(&found.stat)));
                }
            }
            Err(_) => self.pin_links(path),
        }
    }

    fn pin_links(&mut self, path: &Path) {
        paths::links_on(path).iter().for_each(|link| self.layout.pin(link));
    }
}
