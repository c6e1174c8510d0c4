//! The parts of the host's system that every sandbox sees.

use std::{
    fs,
    path::{Path, PathBuf},
};

use super::paths;
use crate::plan::{Bind, Mount, MountKind};

/// Programs and libraries. On most systems all but the first are links into it.
pub(crate) const PROGRAM_DIRS: &[&str] =
    &["/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/nix/store"];

/// What tools need of `/etc`. The rest of it describes the host, or holds its credentials.
#[rustfmt::skip]
const ETC: &[&str] = &[
    // Finding programs and libraries
    "alternatives", "ld.so.cache",
    // Tables
    "localtime", "mime.types", "os-release", "protocols", "services", "fonts",
    // Public certificates, without the private keys that lie beside them
    "ssl/certs", "ssl/cert.pem", "ssl/openssl.cnf", "ca-certificates/extracted", "crypto-policies",
    "pki/ca-trust", "pki/tls/certs", "pki/tls/cert.pem", "pki/tls/openssl.cnf",
    // Runtimes that distributions split between /usr and /etc
    "java", "maven/m2.conf", "maven/logging", "mono", "php", "R",
];

/// Debian's Java runtimes keep their configuration in `/etc/java-VERSION-openjdk`.
const ETC_JAVA_PREFIX: &str = "java-";

/// Runtimes read the CPU topology to size their thread pools.
const CPU_TOPOLOGY: &str = "/sys/devices/system/cpu";

/// A read-only view of the host's programs, and of the configuration that they need.
pub(crate) fn mounts() -> Vec<Mount> {
    let mut paths: Vec<PathBuf> =
        PROGRAM_DIRS.iter().chain([&CPU_TOPOLOGY]).map(Into::into).collect();
    for entry in fs::read_dir("/etc").into_iter().flatten().flatten() {
        let name = entry.file_name();
        let Some(name) = name.to_str() else { continue };
        let is_in_entry = |path: &&str| {
            path.strip_prefix(name).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
        };
        let listed = ETC.iter().copied().filter(is_in_entry);
        let wanted = listed.chain(name.starts_with(ETC_JAVA_PREFIX).then_some(name));
        paths.extend(wanted.map(|path| Path::new("/etc").join(path)));
    }
    paths.into_iter().filter_map(mirror).collect()
}

fn mirror(path: PathBuf) -> Option<Mount> {
    let real = paths::real(&path).ok()?;
    // A link costs less than a mount, and some programs read where `localtime` points.
    let kind = if real != path && real.starts_with("/usr") {
        MountKind::Symlink { to: real }
    } else {
        MountKind::Bind(Bind::system(real))
    };
    Some(Mount::new(path, kind))
}
