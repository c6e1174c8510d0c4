//! Makes the Debian package.

use std::env;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt as _;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

use super::{Packer, fill, licenses, normalise_modes, write, write_compressed};
use crate::files;
use crate::process::{Run as _, system_program};
use crate::stage::Unavailable;

const SCRIPTS: [(&str, &str); 2] = [
    ("postinst", include_str!("../../dist/postinst")),
    ("prerm", include_str!("../../dist/prerm")),
];

pub(super) fn pack(packer: &Packer) -> Result<PathBuf> {
    ensure!(
        system_program("dpkg-deb").is_some(),
        Unavailable("the Debian package needs dpkg-deb; install dpkg".into())
    );
    let release = &packer.release;
    // Debian sorts a pre-release before its release only if it has a tilde.
    let version = release.version.replace('-', "~");
    let architecture = if env::consts::ARCH == "aarch64" { "arm64" } else { "amd64" };
    let maintainer = maintainer();
    let notice = packer.licenses.iter().find(|file| file.name == licenses::NOTICE);
    let values = [
        ("version", version.as_str()),
        ("architecture", architecture),
        ("maintainer", &maintainer),
        ("date", &release.date("--rfc-email")?),
        ("year", &release.date("+%Y")?),
        ("notice", notice.map_or("", |file| file.text.trim_end())),
    ];

    let scratch = packer.workspace.scratch()?;
    let root = scratch.path();
    packer.lay_out(&root.join("usr"), "vendor-completions")?;
    let doc = root.join("usr/share/doc/agentbox");
    write(&doc.join("copyright"), &fill(include_str!("../../dist/copyright"), &values))?;
    write_compressed(&doc.join("changelog"), &fill(include_str!("../../dist/changelog"), &values))?;
    let overrides = include_str!("../../dist/lintian-overrides");
    write(&root.join("usr/share/lintian/overrides/agentbox"), overrides)?;
    write_control(root, &fill(include_str!("../../dist/control"), &values))?;
    normalise_modes(root)?;

    let deb = packer.output.join(format!("agentbox_{version}_{architecture}.deb"));
    Command::new("dpkg-deb")
        // xz would take ten times as long.
        .args(["--root-owner-group", "-Zgzip", "-z6", "--build"])
        .args([root, &deb])
        .env("SOURCE_DATE_EPOCH", release.epoch.to_string())
        .read()?;
    Ok(deb)
}

/// Writes the directory that describes the rest of `root` to dpkg.
fn write_control(root: &Path, control: &str) -> Result<()> {
    let paths = files::below(root)?;
    let sums = Command::new("md5sum").args(&paths).current_dir(root).read()?;
    let kibibytes = |path| Ok(fs::metadata(root.join(path))?.len().div_ceil(1024));
    let size = paths.iter().map(kibibytes).sum::<Result<u64>>()?;

    let directory = root.join("DEBIAN");
    write(&directory.join("control"), &fill(control, &[("size", &size.to_string())]))?;
    write(&directory.join("md5sums"), &sums)?;
    write(&directory.join("triggers"), include_str!("../../dist/triggers"))?;
    for (name, script) in SCRIPTS {
        write(&directory.join(name), script)?;
        fs::set_permissions(directory.join(name), Permissions::from_mode(0o755))?;
    }
    Ok(())
}

/// The field is required, and the project has no address. Debian's own tools read these variables.
fn maintainer() -> String {
    let name = env::var("DEBFULLNAME").unwrap_or_else(|_| "The agentbox developers".into());
    let address = env::var("DEBEMAIL").unwrap_or_else(|_| "nobody@agentbox.invalid".into());
    format!("{name} <{address}>")
}
