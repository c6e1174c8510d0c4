//! What every sandbox has before any grant: the system, `/proc`, `/dev`, `/etc` and a home.

use std::fmt::Write;

use agentbox_core::plan::{Mount, MountKind, Network, Size, Tmpfs};
use agentbox_host::{Host, system};

use super::{image::Image, process::Identity};

/// The id that the kernel shows for every owner outside the sandbox.
const OVERFLOW_ID: u32 = 65534;

/// Ours stand in for these only where an image lacks them.
const IMAGES_OWN: [&str; 3] = ["/etc/passwd", "/etc/group", "/etc/nsswitch.conf"];

const APT_SETTINGS: &str = "/etc/apt/apt.conf.d";

pub(super) fn mounts(
    image: Option<&Image>,
    host: &Host,
    user: &Identity,
    hostname: &str,
    memory: Size,
    network: &Network,
) -> Vec<Mount> {
    let mut mounts = match image {
        Some(_) => system::topology().into_iter().collect(),
        None => host.system_mounts().to_vec(),
    };
    let has_tools_in_home = image.is_some_and(|image| image.has(&host.real_home));
    let image = image.and_then(Image::foreign);
    mounts.push(Mount::new("/proc", MountKind::Proc));
    mounts.push(Mount::new("/dev/pts", MountKind::Devpts));
    mounts.extend(
        system::DEVICES
            .map(|(path, major, minor)| Mount::new(path, MountKind::Device { major, minor })),
    );
    let links = system::DEVICE_LINKS.into_iter().chain([("/etc/mtab", "/proc/self/mounts")]);
    mounts.extend(links.map(|(path, to)| Mount::new(path, MountKind::Symlink { to: to.into() })));

    let (passwd, group) = accounts(user);
    let files = [
        ("/etc/passwd", passwd),
        ("/etc/group", group),
        ("/etc/hostname", format!("{hostname}\n")),
    ];
    let files = files.into_iter().chain(name_service(network, hostname)).filter(|(path, _)| {
        !IMAGES_OWN.contains(path) || image.is_none_or(|image| image.text(path).is_empty())
    });
    mounts.extend(files.map(|(path, content)| Mount::new(path, MountKind::File { content })));

    match image {
        Some(image) => {
            let has_one_user = image.is_writable() && image.root.users.is_none();
            if has_one_user && image.has(APT_SETTINGS.as_ref()) {
                // apt checks that it has become another user.
                let content = "APT::Sandbox::User \"root\";\n".into();
                mounts.push(Mount::new(
                    format!("{APT_SETTINGS}/00agentbox"),
                    MountKind::File { content },
                ));
            }
            let writable = image.volumes().chain([user.home.clone()]);
            mounts.extend(writable.map(|dir| Mount::new(dir, MountKind::Unsealed)));
        }
        None => {
            // The first counts. Beneath a grant, only the second keeps the home private.
            mounts.extend(
                has_tools_in_home.then(|| Mount::new(&host.real_home, MountKind::Unsealed)),
            );
            mounts.push(Mount::new(&host.real_home, MountKind::Tmpfs(Tmpfs::private_layer(memory))))
        }
    }
    mounts
}

/// With a network, the gateway answers for every other name, the pinned ones too.
fn name_service(network: &Network, hostname: &str) -> Vec<(&'static str, String)> {
    let mut hosts = format!("127.0.0.1 localhost\n::1 localhost\n127.0.1.1 {hostname}\n");
    // With no network, glibc's query fails at once at a closed port of the loopback. That is
    // counted, and so the hint can say that the command tried to use the network.
    let sources = "passwd: files\ngroup: files\nhosts: files dns\n".to_owned();
    let mut files = Vec::new();
    if network.is_on() {
        files.push(("/etc/resolv.conf", "nameserver 127.0.0.1\n".to_owned()));
    } else {
        hosts.extend(network.hosts.iter().map(|pin| format!("{} {}\n", pin.address, pin.name)));
    }
    files.extend([("/etc/hosts", hosts), ("/etc/nsswitch.conf", sources)]);
    files
}

/// A `passwd` and a `group` that name the command's ids and none of the host's users.
fn accounts(user: &Identity) -> (String, String) {
    let (name, uid, gid) = (&user.name, user.ids.uid, user.ids.gid);
    let home = user.home.to_string_lossy().replace([':', '\n'], "_");
    let mut passwd = format!("{name}:x:{uid}:{gid}::{home}:/bin/sh\n");
    let mut group = String::new();
    for (user_name, group_name, id) in [("root", "root", 0), ("nobody", "nogroup", OVERFLOW_ID)] {
        if id != uid {
            let _ = writeln!(passwd, "{user_name}:x:{id}:{id}::/:/bin/false");
        }
        let _ = writeln!(group, "{group_name}:x:{id}:");
    }
    if gid != 0 && gid != OVERFLOW_ID {
        let _ = writeln!(group, "{name}:x:{gid}:");
    }
    (passwd, group)
}
