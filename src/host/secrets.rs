//! Where credentials are known to live.

use std::{
    collections::BTreeSet,
    ffi::OsStr,
    fs,
    path::{Path, PathBuf},
};

use super::{Host, dirs, paths};

/// Relative to a home directory.
#[rustfmt::skip]
const IN_HOME: &[&str] = &[
    // Keys and password stores
    ".ssh", ".gnupg", ".pki", ".password-store", ".local/share/keyrings", ".local/share/kwalletd",
    ".netrc", ".authinfo", ".Xauthority", ".config/op", ".config/sops", ".config/age",
    // Clouds and clusters
    ".aws", ".azure", ".config/gcloud", ".boto", ".s3cfg", ".oci", ".config/doctl", ".fly",
    ".kube", ".docker", ".config/containers/auth.json", ".config/helm", ".config/rclone",
    ".terraform.d", ".terraformrc", ".vault-token", ".pulumi", ".wrangler", ".config/.wrangler",
    // Forges
    ".git-credentials", ".config/git/credentials", ".config/gh", ".config/glab-cli", ".config/hub",
    // Package registries
    ".cargo/credentials", ".cargo/credentials.toml", ".npmrc", ".yarnrc", ".yarnrc.yml", ".bunfig.toml",
    ".pypirc", ".pip", ".config/pip", ".config/pypoetry", ".config/uv", ".local/share/uv/credentials",
    ".condarc", ".conda/tokens", ".continuum", ".mamba/auth", ".gem/credentials", ".local/share/gem/credentials",
    ".bundle/config", ".composer/auth.json", ".config/composer/auth.json", ".nuget/NuGet",
    ".m2/settings.xml", ".m2/settings-security.xml", ".gradle/gradle.properties",
    // Databases
    ".pgpass", ".my.cnf", ".mylogin.cnf",
    // Model providers and agents
    ".huggingface", ".cache/huggingface/token", ".cache/huggingface/stored_tokens", ".kaggle",
    ".claude.json", ".claude/.credentials.json", ".codex/auth.json", ".gemini/oauth_creds.json",
    ".config/github-copilot",
    // Browsers, mail, and what was typed into a shell
    ".mozilla", ".thunderbird", ".config/google-chrome", ".config/chromium", ".config/BraveSoftware",
    ".config/microsoft-edge", ".bash_history", ".zsh_history", ".local/share/fish/fish_history",
    ".python_history", ".psql_history", ".mysql_history", ".node_repl_history",
];

#[rustfmt::skip]
const IN_SYSTEM: &[&str] = &[
    "/etc/shadow", "/etc/shadow-", "/etc/gshadow", "/etc/gshadow-", "/etc/sudoers", "/etc/sudoers.d",
    "/etc/ssh", "/etc/ssl/private", "/etc/pki/tls/private", "/etc/krb5.keytab", "/etc/kubernetes",
    "/etc/letsencrypt", "/etc/wireguard", "/run/secrets", "/run/credentials",
];

/// Variables that move part of a home directory elsewhere, and the part that each moves.
const RELOCATIONS: [(&str, &str); 4] = [
    ("XDG_CONFIG_HOME", ".config/"),
    ("XDG_DATA_HOME", ".local/share/"),
    ("XDG_CACHE_HOME", ".cache/"),
    ("CARGO_HOME", ".cargo/"),
];

/// The known secret locations of one caller.
pub(crate) struct Secrets {
    /// A directory, and the part of a home that it stands for.
    roots: Vec<(PathBuf, &'static str)>,
    /// The locations that exist, as the lists spell them.
    present: Vec<PathBuf>,
    /// Where those really are.
    real: BTreeSet<PathBuf>,
}

impl Secrets {
    pub(crate) fn find(host: &Host) -> Self {
        let homes = host.homes.iter().map(|home| (home.clone(), ""));
        let moved =
            RELOCATIONS.iter().filter_map(|&(name, part)| Some((dirs::from_env(name)?, part)));
        let roots: Vec<_> = homes.chain(moved).collect();
        let present: Vec<PathBuf> = IN_SYSTEM.iter().map(PathBuf::from).collect();
        let mut secrets =
            Self { roots: roots.clone(), real: present.iter().cloned().collect(), present };
        for (root, part) in &roots {
            // One listing spares a look-up for each of the many that a home lacks.
            let Ok(entries) = fs::read_dir(root) else { continue };
            let names: BTreeSet<_> = entries.flatten().map(|entry| entry.file_name()).collect();
            let may_exist = |secret: &&str| {
                secret.split('/').next().is_some_and(|top| names.contains(OsStr::new(top)))
            };
            secrets.add(beneath(part).filter(may_exist).map(|secret| root.join(secret)));
        }
        secrets
    }

    /// Adds those of `locations` that exist.
    pub(crate) fn add(&mut self, locations: impl Iterator<Item = PathBuf>) {
        for path in locations {
            if let Ok(real) = paths::real(&path) {
                self.real.insert(real);
                self.present.push(path);
            }
        }
    }

    pub(crate) fn any_beneath(&self, dir: &Path) -> bool {
        self.real.iter().any(|secret| secret.starts_with(dir))
    }

    /// The locations that may exist on this host.
    pub(crate) fn present(&self) -> &[PathBuf] {
        &self.present
    }

    /// Whether `path` is a secret location or lies in one, whether or not it exists.
    pub(crate) fn contains(&self, path: &Path) -> bool {
        path.ancestors().any(|ancestor| self.real.contains(ancestor))
            || self.roots.iter().any(|(root, part)| {
                path.strip_prefix(root).is_ok_and(|rest| {
                    // Comparing bytes first is much quicker than comparing components.
                    let bytes = rest.as_os_str().as_encoded_bytes();
                    beneath(part).any(|secret| {
                        bytes.starts_with(secret.as_bytes()) && rest.starts_with(secret)
                    })
                })
            })
    }
}

fn beneath(part: &str) -> impl Iterator<Item = &'static str> {
    IN_HOME.iter().filter_map(move |secret| secret.strip_prefix(part))
}
