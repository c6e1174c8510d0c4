//! Where toolchains and package caches live, and which parts of them hold no secret.

use std::path::{Path, PathBuf};

use toml::{Table, Value};

use super::{Host, dirs, read_untrusted};

/// A place that a variable can move: the variable, and the default beneath the home directory.
type Base = (&'static str, &'static str);

const HOME: Base = ("", "");
const CACHE: Base = ("XDG_CACHE_HOME", ".cache");
const DATA: Base = ("XDG_DATA_HOME", ".local/share");
const CARGO: Base = ("CARGO_HOME", ".cargo");

/// Installed programs that shims and links elsewhere lead to, and the files that pick among them.
const STORES: &[(Base, &[&str])] = &[
    (("RUSTUP_HOME", ".rustup"), &[""]),
    (DATA, &["uv/python", "uv/tools", "pipx/venvs"]),
    (HOME, &[".local/pipx/venvs", ".tool-versions"]),
];

/// Version managers whose shims need the whole tree, once `PATH` leads into it.
const MANAGERS: &[(Base, &[&str])] = &[
    (("PYENV_ROOT", ".pyenv"), &[""]),
    (("ASDF_DATA_DIR", ".asdf"), &[""]),
    (("VOLTA_HOME", ".volta"), &[""]),
    (("MISE_DATA_DIR", ".local/share/mise"), &[""]),
    (DATA, &["mise"]),
    (
        HOME,
        &[
            ".rbenv",
            ".nodenv",
            ".goenv",
            ".jenv",
            ".rvm",
            ".ghcup",
            ".opam",
            ".elan",
            ".sdkman/candidates",
            "/home/linuxbrew/.linuxbrew",
        ],
    ),
];

/// By name, because the rest of `~/.cache` holds tokens.
#[rustfmt::skip]
const CACHES: &[(Base, &[&str])] = &[
    (CARGO, &["registry", "git"]),
    (CACHE, &["pip", "uv", "pypoetry/artifacts", "pypoetry/cache", "go-build", "yarn", "pnpm", "node/corepack",
              "node-gyp", "ccache", "composer/files", "deno/npm", "zig"]),
    (DATA, &["pnpm/store"]),
    (("GOPATH", "go"), &["pkg/mod"]),
    (HOME, &[".npm/_cacache", ".yarn/berry/cache", ".bun/install/cache", ".m2/repository",
             ".gradle/caches/modules-2", ".gradle/wrapper", ".nuget/packages"]),
];

/// What the programs in a `bin` directory need of its siblings. Not `etc`, where tokens go.
const PREFIX_PARTS: [&str; 7] =
    ["bin", "lib", "lib64", "libexec", "include", "share", "pyvenv.cfg"];

/// Files that mark a prefix as one product's own, and so needed whole: conda, Go, a JDK.
const PREFIX_MARKERS: [&str; 3] = ["conda-meta", "go.env", "jmods"];

/// What holds tokens even in such a prefix.
pub(crate) const PREFIX_SECRETS: [&str; 4] =
    [".condarc", "condarc", "conda-meta/state", "etc/npmrc"];

fn locate(host: &Host, (variable, default): Base) -> PathBuf {
    (!variable.is_empty())
        .then(|| dirs::from_env(variable))
        .flatten()
        .unwrap_or_else(|| host.real_home.join(default))
}

fn expand(host: &Host, table: &[(Base, &[&str])]) -> Vec<PathBuf> {
    let in_base = |&(base, parts): &(Base, &[&str])| {
        let base = locate(host, base);
        parts
            .iter()
            .map(|part| if part.is_empty() { base.clone() } else { base.join(part) })
            .collect::<Vec<_>>()
    };
    table.iter().flat_map(in_base).collect()
}

pub(crate) fn stores(host: &Host) -> Vec<PathBuf> {
    expand(host, STORES)
}

pub(crate) fn managers(host: &Host) -> Vec<PathBuf> {
    expand(host, MANAGERS)
}

pub(crate) fn caches(host: &Host) -> Vec<PathBuf> {
    expand(host, CACHES)
}

/// What the programs in `dir` need, `dir` included. The paths need not exist.
pub(crate) fn needed_by(dir: &Path, host: &Host) -> Vec<PathBuf> {
    let is_bin = ["bin", "sbin", "condabin"].iter().any(|name| dir.ends_with(name));
    let Some(prefix) = dir.parent().filter(|prefix| is_bin && *prefix != host.real_home) else {
        return vec![dir.to_owned()];
    };
    if prefix == host.real_home.join(".local") {
        // Its `share` is every application's private data.
        return vec![dir.to_owned(), prefix.join("lib")];
    }
    if PREFIX_MARKERS.iter().any(|marker| prefix.join(marker).exists()) {
        return vec![prefix.to_owned()];
    }
    [dir.to_owned()].into_iter().chain(PREFIX_PARTS.map(|part| prefix.join(part))).collect()
}

/// Configuration that an offline build depends on, each as a path and a copy without its secrets.
pub(crate) fn cleaned_settings(host: &Host) -> impl Iterator<Item = (PathBuf, String)> {
    let cargo = ["source", "registries", "registry", "build", "target", "profile", "alias", "net"];
    let files = [
        (locate(host, CARGO).join("config.toml"), cargo.to_vec()),
        (host.real_home.join(".config/mise/config.toml"), vec!["tools"]),
    ];
    files.into_iter().filter_map(|(path, wanted)| {
        let mut table: Table = toml::from_slice(&read_untrusted(&path, 1 << 20)?).ok()?;
        table.retain(|key, _| wanted.contains(&key));
        clean(&mut table);
        Some((path, table.to_string()))
    })
}

fn clean(table: &mut Table) {
    // A shared target directory would be out of sight.
    table.retain(|key, _| {
        !["token", "secret", "credential", "target-dir"].iter().any(|word| key.contains(word))
    });
    for (_, value) in table.iter_mut() {
        match value {
            Value::Table(inner) => clean(inner),
            Value::String(text) => {
                if let Some((scheme, rest)) = text.split_once("://")
                    && let Some((_, address)) =
                        rest.split_once('@').filter(|(user, _)| !user.contains('/'))
                {
                    *text = format!("{scheme}://{address}");
                }
            }
            _ => {}
        }
    }
}
