//! Binds that the command can write while the host's files stay as they are.

use std::{
    fs::File,
    io::{self, Write},
    os::fd::{AsFd, OwnedFd},
    path::Path,
};

use rustix::{
    fs::{self, Mode, OFlags},
    process::fchdir,
};

use super::Builder;
use crate::{
    confine::{
        landlock::Grant,
        mount::{self, NOSUID_NODEV},
    },
    error::{Error, Result, Step},
    plan::{Access, Bind, ChangeSet},
};

/// `opened` is the set's directory, if the parent has opened it.
pub(super) fn open_set(recording: &ChangeSet, opened: Option<OwnedFd>) -> Result<OwnedFd> {
    let tree = opened.map_or_else(|| mount::clone_source(&recording.directory), Ok)?;
    mount::restrict(tree.as_fd(), Access::ReadWrite, None).step("restrict the change set")?;
    Ok(tree)
}

impl Builder<'_> {
    pub(super) fn private(
        &mut self,
        index: usize,
        target: &Path,
        bind: &Bind,
        tree: &OwnedFd,
    ) -> Result<()> {
        let step = format_args!("give {} a private layer", bind.source.display());
        let layer = self.sized_tmpfs(self.plan.limits.private_layer()).step(step)?;
        self.attach_backstage(&layer, &index.to_string()).step(step)?;
        match mount::private_view(tree, &layer).step(step) {
            Ok(view) => {
                self.attach(&view, target)?;
                self.rules.allow(view.as_fd(), Grant::Write)?;
                self.built.scratch.push((index, layer));
                Ok(())
            }
            Err(error) if bind.needs_owner => Err(error),
            // A cache is only a convenience. overlayfs refuses one with a mount beneath it.
            Err(error) => {
                self.built.warnings.push(format!("{error}, so it starts empty"));
                self.tmpfs(index, target, self.plan.limits.private_layer())
            }
        }
    }

    /// Puts a private layer over the directory that is at `target` already.
    pub(super) fn layer_in_place(
        &mut self,
        index: usize,
        target: &Path,
        program: Option<&(String, String)>,
        is_writable: bool,
    ) -> Result<()> {
        let mut make = || -> io::Result<_> {
            let (place, layer) =
                (self.open(target)?, self.sized_tmpfs(self.plan.limits.private_layer())?);
            self.attach_backstage(&layer, &index.to_string())?;
            let view = mount::private_view(&mount::clone_tree(&place)?, &layer)?;
            if let Some((name, content)) = program {
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                File::from(fs::openat(&view, name, flags, Mode::from(0o755))?)
                    .write_all(content.as_bytes())?;
            }
            if !is_writable {
                mount::restrict(view.as_fd(), Access::ReadOnly, None)?;
            }
            mount::attach(&view, place).map(|()| (view, layer))
        };
        match make().step(format_args!("give {} a private layer", target.display())) {
            Ok((view, layer)) if is_writable => {
                self.rules.allow(view.as_fd(), Grant::Write)?;
                self.built.scratch.push((index, layer));
            }
            Ok(_) => {}
            // What is there stays as it was planned, which is read-only.
            Err(error) => self.built.warnings.push(error.to_string()),
        }
        Ok(())
    }

    pub(super) fn copy_on_write(
        &mut self,
        target: &Path,
        bind: &Bind,
        tree: &OwnedFd,
    ) -> Result<()> {
        let unplanned = || Error::setup("the plan has no change set for its workspace");
        let (recording, set) = self.change_set.as_ref().ok_or_else(unplanned)?;
        let (part, within) = recording.locate(&bind.source).ok_or_else(unplanned)?;
        let mount = || {
            // Old kernels take only attached mounts as layers. A link keeps the path's own characters
            // out of the options.
            let [lower, upper] =
                ["lower", "upper"].map(|it| format!("{it}-{}", self.built.recorded.len()));
            self.attach_backstage(tree, &lower)?;
            if self.built.recorded.is_empty() {
                self.attach_backstage(set, "set")?;
            }
            fchdir(&self.built.backstage)?;
            let part = Path::new("set").join(part);
            fs::symlinkat(part.join(ChangeSet::UPPER).join(within), &self.built.backstage, &upper)?;
            let work = part.join(ChangeSet::WORK).to_string_lossy().into_owned();
            let options = [
                ("lowerdir", &*lower),
                ("upperdir", &upper),
                ("workdir", &work),
                ("userxattr", ""),
            ];
            mount::create("overlay", &options, NOSUID_NODEV)
        };
        let view = mount().step(format_args!("mount {} copy-on-write", bind.source.display()));
        let view = view.map_err(|error| {
            error.with_remedy("it takes overlayfs, and a store on a local file system; set XDG_STATE_HOME to move the store")
        })?;
        self.attach(&view, target)?;
        self.rules.allow(view.as_fd(), Grant::Write)?;
        self.built.recorded.push(view);
        Ok(())
    }

    /// Out of sight, beneath where /proc is or will be.
    fn attach_backstage(&self, tree: &OwnedFd, name: &str) -> io::Result<()> {
        fs::mkdirat(&self.built.backstage, name, Mode::RWXU)?;
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        mount::attach(tree, fs::openat(&self.built.backstage, name, flags, Mode::empty())?)
    }
}
