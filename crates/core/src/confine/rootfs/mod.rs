//! Builds the sandbox's root from a plan's mounts, and moves into it.
//!
//! Every path is resolved once, inside the new root, and used by descriptor from then on. Nothing
//! is created but on the sandbox's own file systems.

mod covers;
mod home;
mod overlays;
mod pivot;
mod proc;

use std::{
    ffi::OsStr,
    fs::File,
    io::{self, Write},
    ops::Range,
    os::fd::{AsFd, OwnedFd},
    path::{Path, PathBuf},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use rustix::{
    fs::{self, FileType, Mode, OFlags, ResolveFlags},
    io::Errno,
    mount::{MountPropagationFlags, mount_change},
    process::umask,
};

pub use self::pivot::{change_directory, pivot_into};
use super::{
    base_root::BaseRoot,
    identity::Opened,
    landlock::{Grant, Rules},
    mount::{self, NO_EXEC, NO_SUID, NOSUID_NODEV, READ_ONLY},
};
use crate::{
    error::{Error, Result, Step},
    plan::{Access, Bind, ChangeSet, FileId, Ids, Mount, MountKind, Plan, Tmpfs},
    sys::{
        self,
        fs::{Depth, restrict_mount},
    },
};

/// What the supervisor needs of the finished root.
pub struct Rootfs {
    pub proc: OwnedFd,
    /// The directory that holds what files are [covered](mount::cover) with.
    pub covers: OwnedFd,
    pub warnings: Vec<String>,
    /// Each writable tmpfs, with its index among the plan's mounts.
    pub scratch: Vec<(usize, OwnedFd)>,
    /// The overlays that write to a change set.
    pub recorded: Vec<OwnedFd>,
}

/// A root that is being built.
pub struct Unfinished {
    root: OwnedFd,
    /// Until a writable part of the image has it watched as scratch space.
    images_layer: Option<OwnedFd>,
    /// The directory that /proc covers.
    backstage: OwnedFd,
    /// The file systems that we made, on which alone mount points may be created.
    own_devices: Vec<u64>,
    /// Mounts that become read-only once all that lies beneath them is in place.
    to_seal: Vec<OwnedFd>,
    /// Siblings come one after another, so this spares most look-ups.
    last_parent: Option<(PathBuf, OwnedFd)>,
    warnings: Vec<String>,
    proc: Option<OwnedFd>,
    scratch: Vec<(usize, OwnedFd)>,
    recorded: Vec<OwnedFd>,
    /// A home that lasts, until it is mounted.
    home: Option<(PathBuf, OwnedFd)>,
    callers_umask: Mode,
}

/// Builds the whole root, and moves into it.
pub fn enter(plan: &Plan, opened: Opened, rules: &mut Rules) -> Result<Rootfs> {
    make_private()?;
    let callers_umask = umask(Mode::empty());
    let change_set =
        plan.recording.as_ref().map(|set| Ok((set, overlays::open_set(set, opened.change_set)?)));
    let open = |(bind, tree): (_, Option<_>)| tree.map_or_else(|| mount::clone_source(bind), Ok);
    let mut mounts = plan.mounts.iter().zip(or_unopened(opened.mounts)).enumerate().peekable();
    let base_root =
        match mounts.next_if(|(_, (mount, _))| matches!(mount.kind, MountKind::Image(_))) {
            Some((_, (Mount { kind: MountKind::Image(image), .. }, tree))) => {
                let layers = &plan.root_layers;
                let lower = layers.lower.iter().zip(or_unopened(opened.lower));
                let lower = lower.chain([(image, tree)]).map(open).collect::<Result<Vec<_>>>()?;
                let writable = layers.writable.as_ref().map(|it| open((it, opened.writable)));
                BaseRoot::image(&lower, writable.transpose()?, plan.limits.private_layer())?
            }
            _ => BaseRoot::empty().step("create the sandbox's root")?,
        };
    let built = Unfinished::new(plan, base_root, rules, callers_umask)?;
    let mut builder = Builder { plan, built, rules, change_set: change_set.transpose()? };
    let mut mounts: Vec<_> = mounts.collect();
    // Now, before another mount can cover the image there.
    for (_, (mount, tree)) in &mut mounts {
        if matches!(mount.kind, MountKind::Unsealed) {
            let step = format_args!("make {} writable", mount.target.display());
            *tree = builder.clone_writable(&mount.target).step(step)?;
        }
    }
    for (index, (mount, tree)) in mounts {
        builder.add(index, mount, tree)?;
    }
    builder.pivot()
}

/// An empty root, for a `base` that has no image and no grant.
pub fn begin(base: &Plan, rules: &mut Rules) -> Result<Unfinished> {
    make_private()?;
    let callers_umask = umask(Mode::empty());
    let base_root = BaseRoot::empty().step("create the sandbox's root")?;
    Unfinished::new(base, base_root, rules, callers_umask)
}

/// Adds those mounts of `base` that have these indices.
pub fn extend(
    built: Unfinished,
    base: &Plan,
    mut indices: Range<usize>,
    rules: &mut Rules,
) -> Result<Unfinished> {
    let mut builder = Builder { plan: base, built, rules, change_set: None };
    indices.try_for_each(|index| builder.add(index, &base.mounts[index], None))?;
    Ok(builder.built)
}

/// Adds the other mounts of `plan` to those of its base, and moves into the root. `of_base`
/// are the indices that the mounts of the base have in `plan`, in ascending order.
pub fn finish(
    mut built: Unfinished,
    of_base: &[usize],
    plan: &Plan,
    opened: Opened,
    rules: &mut Rules,
) -> Result<Rootfs> {
    built.scratch.iter_mut().for_each(|(index, _)| *index = of_base[*index]);
    let mut builder = Builder { plan, built, rules, change_set: None };
    for (index, (mount, tree)) in plan.mounts.iter().zip(or_unopened(opened.mounts)).enumerate() {
        if of_base.binary_search(&index).is_err() {
            builder.add(index, mount, tree)?;
        }
    }
    builder.pivot()
}

fn make_private() -> Result<()> {
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)
        .step("keep the sandbox's mounts from the host")
}

fn or_unopened(trees: Vec<Option<OwnedFd>>) -> impl Iterator<Item = Option<OwnedFd>> {
    trees.into_iter().chain(std::iter::repeat_with(|| None))
}

impl Unfinished {
    fn new(
        plan: &Plan,
        base_root: BaseRoot,
        rules: &mut Rules,
        callers_umask: Mode,
    ) -> Result<Self> {
        let root = base_root.root;
        let make = || -> io::Result<_> {
            let flags = OFlags::NOFOLLOW | OFlags::CLOEXEC;
            let backstage =
                fs::openat(&root, "proc", flags | OFlags::PATH | OFlags::DIRECTORY, Mode::empty())?;
            // The procfs will cover it. It needs a name, because an unlinked file cannot be bound.
            fs::openat(
                &backstage,
                mount::EMPTY,
                flags | OFlags::CREATE | OFlags::EXCL,
                Mode::from(0o444),
            )?;
            match plan.has_writable_root().then(|| fs::mkdirat(&root, "tmp", Mode::from(0o1777))) {
                None | Some(Err(Errno::EXIST)) => {}
                Some(made) => made?,
            }
            Ok((fs::fstat(&root)?.st_dev, backstage))
        };
        let (device, backstage) = make().step("create the sandbox's root")?;
        rules.allow(
            root.as_fd(),
            if plan.has_writable_root() { Grant::Write } else { Grant::Read },
        )?;
        Ok(Self {
            root,
            images_layer: base_root.layer,
            backstage,
            own_devices: vec![device],
            to_seal: Vec::new(),
            last_parent: None,
            warnings: Vec::new(),
            proc: None,
            scratch: Vec::new(),
            recorded: Vec::new(),
            home: None,
            callers_umask,
        })
    }
}

struct Builder<'a> {
    plan: &'a Plan,
    built: Unfinished,
    rules: &'a mut Rules,
    /// The directory that takes the changes to a copy-on-write bind.
    change_set: Option<(&'a ChangeSet, OwnedFd)>,
}

impl Builder<'_> {
    fn add(&mut self, index: usize, mount: &Mount, tree: Option<OwnedFd>) -> Result<()> {
        let target = mount.target.as_path();
        let shown = target.display();
        match &mount.kind {
            MountKind::Image(_) => Err(Error::setup("an image must be the first of the mounts")),
            MountKind::Unsealed => tree.map_or(Ok(()), |tree| self.unseal(index, target, &tree)),
            MountKind::Bind(bind) if bind.is_guard => {
                self.guard(target).step(format_args!("protect {shown}"))
            }
            MountKind::Bind(bind) => self.bind(index, target, bind, tree),
            MountKind::Tmpfs(tmpfs) => self.tmpfs(index, target, *tmpfs),
            MountKind::Device { major, minor } => self.device(target, fs::makedev(*major, *minor)),
            MountKind::Proc => self.proc(target),
            MountKind::Devpts => {
                let options = [("ptmxmode", "666"), ("mode", "620"), ("max", "256")];
                let devpts =
                    mount::create("devpts", &options, NO_SUID | NO_EXEC).step("create /dev/pts")?;
                self.attach(&devpts, target)?;
                self.rules.allow(devpts.as_fd(), Grant::Device)
            }
            MountKind::Directory => {
                self.open_or_create(target).map(drop).step(format_args!("create {shown}"))
            }
            MountKind::Closed => self
                .in_own_parent(target, |dir, name| {
                    fs::mknodat(dir, name, FileType::RegularFile, Mode::empty(), 0)
                })
                .step(format_args!("create {shown}")),
            MountKind::File { content } => {
                self.file(target, content.as_bytes()).step(format_args!("write {shown}"))
            }
            MountKind::BinaryFile { base64 } => {
                let content = BASE64_STANDARD.decode(base64).map_err(io::Error::other);
                content.and_then(|it| self.file(target, &it)).step(format_args!("write {shown}"))
            }
            MountKind::Symlink { to } => {
                self.symlink(target, to).step(format_args!("link {shown}"))
            }
            MountKind::Mask => self.mask(target).step(format_args!("hide {shown}")),
            MountKind::Redirect { to } => {
                self.redirect(target, to).step(format_args!("cover {shown} with its copy"))
            }
            MountKind::Layer { program, is_writable } => {
                self.layer_in_place(index, target, program.as_ref(), *is_writable)
            }
        }
    }

    fn bind(
        &mut self,
        index: usize,
        target: &Path,
        bind: &Bind,
        tree: Option<OwnedFd>,
    ) -> Result<()> {
        let source = bind.source.display();
        let mut tree = tree.map_or_else(|| mount::clone_source(bind), Ok)?;
        mount::restrict(tree.as_fd(), bind.access, None).step(format_args!("restrict {source}"))?;
        match bind.access {
            Access::Private => return self.private(index, target, bind, &tree),
            Access::CopyOnWrite => return self.copy_on_write(target, bind, &tree),
            _ if bind.is_home => return self.hold_home(target, tree),
            Access::ReadOnly | Access::ReadWrite => {}
        }
        self.attach(&tree, target)?;
        if !bind.pins.is_empty() {
            tree = covers::pin_beneath(&tree, &bind.pins)
                .step(format_args!("protect the paths in {source}"))?;
        }
        if bind.is_writable() {
            self.rules.allow(tree.as_fd(), Grant::Write)?;
        }
        Ok(())
    }

    /// As a mount of its own, it stays writable when the root is made read-only. A writable root needs none.
    fn clone_writable(&mut self, target: &Path) -> io::Result<Option<OwnedFd>> {
        let is_missing = self.open(target).is_err();
        let place = self.open_or_create(target)?;
        if self.plan.has_writable_root() {
            let Ids { uid, gid } = self.plan.process.user;
            let (uid, gid) = (Some(fs::Uid::from_raw(uid)), Some(fs::Gid::from_raw(gid)));
            // The one user of any other sandbox has just made it.
            if is_missing && self.plan.root_layers.users.is_some() {
                fs::chownat(&place, "", uid, gid, fs::AtFlags::EMPTY_PATH)?;
            }
            return Ok(None);
        }
        let mode = Mode::from(fs::fstat(&place)?.st_mode);
        // Some images count on root's capabilities to write its own home.
        if !mode.contains(Mode::RWXU) && mount::is_directory(&place)? {
            fs::chmodat(&place, ".", mode | Mode::RWXU, fs::AtFlags::empty())?;
        }
        self.built.last_parent = None;
        mount::clone_tree(place).map(Some)
    }

    fn unseal(&mut self, index: usize, target: &Path, tree: &OwnedFd) -> Result<()> {
        self.attach(tree, target)?;
        self.built.scratch.extend(self.built.images_layer.take().map(|layer| (index, layer)));
        self.rules.allow(tree.as_fd(), Grant::Write)
    }

    fn sized_tmpfs(&mut self, tmpfs: Tmpfs) -> io::Result<OwnedFd> {
        let (size, mode) = (tmpfs.size.bytes().to_string(), format!("{:o}", tmpfs.mode));
        self.own_tmpfs(
            &[("size", &size), ("mode", &mode)],
            if tmpfs.exec { NOSUID_NODEV } else { NOSUID_NODEV | NO_EXEC },
        )
    }

    fn tmpfs(&mut self, index: usize, target: &Path, tmpfs: Tmpfs) -> Result<()> {
        let mount = self.sized_tmpfs(tmpfs).step(format_args!("create {}", target.display()))?;
        self.attach(&mount, target)?;
        if tmpfs.access == Access::ReadOnly {
            self.built.to_seal.push(mount);
        } else {
            self.rules.allow(mount.as_fd(), Grant::Write)?;
            self.built.scratch.push((index, mount));
        }
        Ok(())
    }

    fn own_tmpfs(
        &mut self,
        options: &[(&str, &str)],
        attributes: rustix::mount::MountAttrFlags,
    ) -> io::Result<OwnedFd> {
        let mount = mount::create("tmpfs", options, attributes)?;
        self.built.own_devices.push(fs::fstat(&mount)?.st_dev);
        Ok(mount)
    }

    fn device(&mut self, path: &Path, numbers: u64) -> Result<()> {
        let clone = || -> io::Result<_> {
            let tree =
                mount::clone_tree(mount::open_device(path, FileType::CharacterDevice, numbers)?)?;
            // A device can be written on a read-only mount. Its mode and owner cannot.
            restrict_mount(tree.as_fd(), NO_SUID | NO_EXEC | READ_ONLY, Depth::Top, None)?;
            Ok(tree)
        };
        let tree = clone()
            .step(format_args!("share {}", path.display()))
            .map_err(|error| error.with_remedy("restore the host's device node"))?;
        self.attach(&tree, path)?;
        self.rules.allow(tree.as_fd(), Grant::Device)
    }

    fn file(&mut self, target: &Path, content: &[u8]) -> io::Result<()> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let may_exist =
            self.plan.mounts.first().is_some_and(|it| matches!(it.kind, MountKind::Image(_)));
        let file = self.in_own_parent(target, |dir, name| {
            match may_exist.then(|| fs::unlinkat(dir, name, fs::AtFlags::empty())) {
                None | Some(Ok(()) | Err(Errno::NOENT)) => {
                    fs::openat(dir, name, flags, Mode::from(0o644))
                }
                Some(Err(errno)) => Err(errno),
            }
        })?;
        File::from(file).write_all(content)
    }

    fn symlink(&mut self, target: &Path, to: &Path) -> io::Result<()> {
        match self.in_own_parent(target, |dir, name| fs::symlinkat(to, dir, name)) {
            // In a host directory the host's own link is there, and beneath a link that one leads on.
            Err(error)
                if matches!(
                    error.raw_os_error(),
                    Some(libc::EEXIST | libc::EROFS | libc::ELOOP)
                ) =>
            {
                Ok(())
            }
            other => other,
        }
    }

    fn attach(&mut self, tree: &OwnedFd, target: &Path) -> Result<()> {
        let mut attach = || {
            let is_directory = mount::is_directory(tree)?;
            // What has just been made is no link, so it need not be opened first.
            let on_new = self.in_own_parent(target, |dir, name| {
                create(dir, name, is_directory).map(|()| mount::attach_at(tree, dir, name))
            });
            on_new.or_else(|not_created| {
                self.open_existing(target, not_created).map(|place| mount::attach(tree, place))
            })?
        };
        attach().step(format_args!("mount {}", target.display())).map_err(|error| {
            match error.raw_os_error() {
                Some(libc::EROFS) => Error::input(format!(
                    "{} does not exist, and lies in a directory of the host",
                    target.display()
                ))
                .with_remedy("create it there first, or choose another destination"),
                Some(libc::ELOOP) => Error::input(format!(
                    "the destination {} leads through a symbolic link",
                    target.display()
                ))
                .with_remedy("name the real path"),
                Some(libc::EINVAL | libc::ENOTDIR) => error.with_remedy(
                    "a directory can only be mounted on a directory, and a file on a file",
                ),
                _ => error,
            }
        })
    }

    /// Follows no link: one in a workspace could send a mount over `/proc`, or over the programs.
    fn open(&self, path: &Path) -> rustix::io::Result<OwnedFd> {
        let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_SYMLINKS;
        sys::fs::open_resolving(&self.built.root, path, OFlags::PATH, resolve)
    }

    /// Opens the directory at `path`, which is made if need be.
    fn open_or_create(&mut self, path: &Path) -> io::Result<OwnedFd> {
        let created = self.in_own_parent(path, |dir, name| {
            create(dir, name, true)?;
            sys::fs::open_handle(dir, name, OFlags::NOFOLLOW)
        });
        created.or_else(|not_created| self.open_existing(path, not_created))
    }

    fn open_existing(&self, path: &Path, not_created: io::Error) -> io::Result<OwnedFd> {
        match self.open(path) {
            Err(Errno::NOENT) => Err(not_created),
            existing => Ok(existing?),
        }
    }

    /// Calls `create` with the directory that holds `path`, made if need be, and the name in it.
    /// Fails with `EROFS` if that directory is the host's.
    fn in_own_parent<T>(
        &mut self,
        path: &Path,
        create: impl FnOnce(&OwnedFd, &OsStr) -> rustix::io::Result<T>,
    ) -> io::Result<T> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
        let dir = match self.built.last_parent.take() {
            Some((last, dir)) if last == parent => dir,
            _ => {
                let dir = match self.open(parent) {
                    Err(Errno::NOENT) => self.open_or_create(parent)?,
                    existing => existing?,
                };
                if !self.built.own_devices.contains(&fs::fstat(&dir)?.st_dev) {
                    return Err(Errno::ROFS.into());
                }
                dir
            }
        };
        let (_, dir) = self.built.last_parent.insert((parent.to_owned(), dir));
        Ok(create(dir, name)?)
    }

    fn pivot(mut self) -> Result<Rootfs> {
        // What one user installs in an image is for its others too.
        let is_private = self.plan.has_writable_root() && !self.plan.writes_to_host();
        umask(if is_private { Mode::from(0o022) } else { self.built.callers_umask });
        let root = Some(&self.built.root).filter(|_| !self.plan.has_writable_root());
        for mount in self.built.to_seal.iter().chain(root) {
            restrict_mount(mount.as_fd(), READ_ONLY, Depth::Top, None)
                .step("make the root read-only")?;
        }
        self.mount_home()?;
        pivot_into(&self.built.root, false)?;
        // Whatever is still stacked on the root is what `..` leads to.
        let identify =
            |path| fs::stat(path).map(|stat| FileId::from(&stat)).step("inspect the root");
        if identify("/..")? != identify("/")? {
            return Err(Error::setup("the host's root is still attached to the sandbox's"));
        }
        let Unfinished { proc, backstage: covers, warnings, scratch, recorded, .. } = self.built;
        let proc = proc.ok_or_else(|| Error::setup("the plan mounts no /proc"))?;
        Ok(Rootfs { proc, covers, warnings, scratch, recorded })
    }
}

/// Makes an empty directory or file.
fn create(dir: &OwnedFd, name: &OsStr, is_directory: bool) -> rustix::io::Result<()> {
    if is_directory {
        fs::mkdirat(dir, name, Mode::from(0o755))
    } else {
        fs::mknodat(dir, name, FileType::RegularFile, Mode::from(0o644), 0)
    }
}
