//! Docker's flags that have no option of ours: those that mean something here, and why the rest cannot.

use std::{ffi::OsStr, str::FromStr};

use agentbox_core::{
    error::{Error, Result},
    plan::{Size, Tier},
};
use agentbox_policy::{
    Settings,
    root::Root,
    values::{FromOs, Scratch, Volume},
};
use clap::Args;

/// Flags, why they are refused, and the nearest alternative.
const REFUSED: [(&[&str], &str, &str); 11] = [
    (
        &["--stop-signal"],
        "is always SIGTERM here",
        "leave it out; --stop-timeout sets the time until SIGKILL",
    ),
    (
        &["--privileged"],
        "would undo the sandbox",
        "add what is needed with --cap-add, --allow-syscall or -v",
    ),
    (
        &["--pid", "--ipc", "--uts", "--userns", "--cgroupns"],
        "chooses a namespace, and a sandbox always has its own",
        "leave it out, and share files with -v",
    ),
    (
        &["--device", "--gpus", "--device-cgroup-rule"],
        "would expose a device of the host",
        "pass the data through a file with -v",
    ),
    (
        &["--volumes-from", "--link"],
        "needs another container",
        "share a directory with -v, or a port with --host-port",
    ),
    (
        &["-d", "--detach", "--restart"],
        "is for containers that outlive their caller",
        "run it in the background of your shell, with --timeout, or use `agentbox start`",
    ),
    (
        &["-P", "--publish-all", "--expose"],
        "would open ports that nobody has named",
        "use -p HOST:INNER",
    ),
    (
        &["--oom-kill-disable", "--memory-swappiness", "--cgroup-parent"],
        "would loosen the limits",
        "raise --memory",
    ),
    (
        &["--cpu-shares", "--cpu-quota", "--cpu-period", "--cpuset-cpus"],
        "is not how CPU is limited here",
        "use --cpus",
    ),
    (
        &["--group-add"],
        "is not how groups are chosen here",
        "use -u USER:GROUP, or with --root cow the image's /etc/group",
    ),
    (
        &["--sysctl"],
        "would change the sandbox's kernel settings",
        "for a low port, use --cap-add NET_BIND_SERVICE",
    ),
];

/// The error for a flag that we do not know and Docker does.
pub(super) fn refusal(flag: &str) -> Option<Error> {
    let flag = flag.split('=').next().unwrap_or(flag);
    let (_, reason, remedy) = REFUSED.iter().find(|(flags, ..)| flags.contains(&flag))?;
    Some(Error::input(format!("{flag} {reason}")).with_remedy(*remedy))
}

/// The tier that one of Docker's runtimes stands for.
pub(super) fn runtime(name: &str) -> Result<Tier> {
    match name {
        "runsc" | "io.containerd.runsc.v1" => Ok(Tier::Gvisor),
        "runc" | "crun" | "io.containerd.runc.v2" => Ok(Tier::Container),
        _ => Err(Error::input(format!("`{name}` is not a runtime that a tier stands for"))
            .with_remedy("use runsc or runc, or choose with --tier")),
    }
}

#[derive(Args, Clone, Default)]
#[command(next_help_heading = "As in Docker")]
pub(super) struct Flags {
    /// Add a mount: type=bind,src=PATH,dst=PATH[,ro] or type=tmpfs,dst=PATH[,tmpfs-size=SIZE]
    #[arg(long, value_name = "KEY=VALUE,...", hide_short_help = true)]
    mount: Vec<Mount>,
    /// The size of /dev/shm
    #[arg(long, value_name = "SIZE", hide_short_help = true)]
    shm_size: Option<Size>,
    /// Accepted: --memory includes swap, so this never adds to it
    #[arg(long, value_name = "SIZE", hide_short_help = true, allow_hyphen_values = true)]
    memory_swap: Option<String>,
    /// Accepted if it is this machine's
    #[arg(long, value_name = "OS/ARCH", hide_short_help = true, value_parser = platform)]
    platform: Option<()>,
    /// As --root ro, or with =false as --root cow
    #[arg(long, hide_short_help = true, num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    #[arg(value_name = "BOOL")]
    read_only: Option<bool>,
    /// Accepted: a sandbox never outlives its command
    #[arg(long, hide_short_help = true)]
    rm: bool,
    /// Accepted: a sandbox always has a reaper
    #[arg(long, hide_short_help = true)]
    init: bool,
    /// Accepted, and not used
    #[arg(short, long, value_name = "KEY=VALUE", hide_short_help = true)]
    label: Vec<String>,
}

fn platform(text: &str) -> Result<()> {
    let ours = ["linux", agentbox_image::ARCHITECTURE];
    match text.split('/').zip(ours).all(|(part, ours)| part == ours) || text == ours[1] {
        true => Ok(()),
        false => Err(Error::input(format!("`{text}` is not this machine's platform"))
            .with_remedy(format!("use {}", ours.join("/")))),
    }
}

#[derive(Clone)]
enum Mount {
    Bind(Volume),
    Tmpfs(Scratch),
}

impl FromStr for Mount {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (mut kind, mut source, mut target, mut options) = ("volume", "", "", Vec::new());
        for field in text.split(',') {
            match field.split_once('=').unwrap_or((field, "true")) {
                ("type", value) => kind = value,
                ("src" | "source", value) => source = value,
                ("dst" | "destination" | "target", value) => target = value,
                ("ro" | "readonly", "true" | "1") => options.push("ro".to_owned()),
                ("ro" | "readonly", "false" | "0") | ("consistency", _) => {}
                ("tmpfs-size", value) => options.push(format!("size={value}")),
                ("tmpfs-mode", value) => options.push(format!("mode={value}")),
                _ => {
                    return Err(Error::input(format!("`{field}` is not understood"))
                        .with_remedy("use type, src, dst, ro, tmpfs-size or tmpfs-mode"));
                }
            }
        }
        let options = options.join(",");
        match kind {
            "bind" => {
                let rest = Volume::from_os(format!(".:{target}:{options}").as_ref())?;
                Ok(Self::Bind(Volume { source: FromOs::from_os(OsStr::new(source))?, ..rest }))
            }
            "tmpfs" => Scratch::from_os(format!("{target}:{options}").as_ref()).map(Self::Tmpfs),
            _ => Err(Error::input(format!("there are no mounts of the type `{kind}`"))
                .with_remedy("use type=bind or type=tmpfs")),
        }
    }
}

impl Flags {
    pub(super) fn add_to(self, settings: &mut Settings) {
        let files = &mut settings.filesystem;
        let root = self.read_only.map(|it| if it { Root::ReadOnly } else { Root::CopyOnWrite });
        files.root = files.root.or(root);
        let shared_memory = self
            .shm_size
            .and_then(|size| Scratch::from_os(format!("/dev/shm:size={size}").as_ref()).ok());
        for mount in self.mount.into_iter().chain(shared_memory.map(Mount::Tmpfs)) {
            match mount {
                Mount::Bind(volume) => files.volumes.push(volume),
                Mount::Tmpfs(scratch) => files.tmpfs.push(scratch),
            }
        }
    }
}
