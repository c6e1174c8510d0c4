//! Where toolchains and package caches live, and which parts of them hold no secret.

use std::{
    env,
    path::{Path, PathBuf},
};

use toml::{Table, Value};

use super::{Host, dirs, paths};

/// A place that a variable can move: the variable, and the default beneath the home directory.
type Base = (&'static str, &'static str);

const HOME: Base = ("", "");
const CACHE: Base = ("XDG_CACHE_HOME", ".cache");
const DATA: Base = ("XDG_DATA_HOME", ".local/share");
const CARGO: Base = ("CARGO_HOME", ".cargo");
const PYENV: Base = ("PYENV_ROOT", ".pyenv");

/// Installed programs that shims and links elsewhere lead to, and the files that pick among them.
const STORES: &[(Base, &[&str])] = &[
    (("RUSTUP_HOME", ".rustup"), &[""]),
    (PYENV, &["versions"]),
    (DATA, &["uv/python", "uv/tools", "pipx/venvs"]),
    (HOME, &[".local/pipx/venvs", ".tool-versions"]),
];

/// Version managers whose shims need the whole tree, once `PATH` leads into it.
const MANAGERS: &[(Base, &[&str])] = &[
    (PYENV, &[""]),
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
             ".gradle/caches/modules-2", ".gradle/wrapper", ".nuget/packages", ".pub-cache/hosted",
             ".pub-cache/hosted-hashes"]),
];

/// What the programs in a `bin` directory need of its siblings. Not `etc`, where tokens go.
const PREFIX_PARTS: [&str; 7] =
    ["bin", "lib", "lib64", "libexec", "include", "share", "pyvenv.cfg"];

/// Files that mark a prefix as one product's own, and so needed whole: conda, Go, a JDK, Flutter.
const PREFIX_MARKERS: [&str; 4] = ["conda-meta", "go.env", "jmods", "packages/flutter_tools"];

/// Where in such a prefix Flutter takes a lock and writes stamps, on every run.
pub(crate) const PREFIX_CACHE: &str = "bin/cache";

/// What a login puts on `PATH` once it exists, and what a session starts.
const STARTED_BY_HOST: &[(Base, &[&str])] = &[
    (HOME, &["bin", ".local/bin"]),
    (("XDG_CONFIG_HOME", ".config"), &["autostart", "systemd", "environment.d"]),
];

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

/// The absolute entries of the caller's `PATH`, each once.
pub(crate) fn search_path() -> Vec<PathBuf> {
    let mut dirs = Vec::new();
    for dir in env::split_paths(&env::var_os("PATH").unwrap_or_default()) {
        if dir.is_absolute() && !dirs.contains(&dir) {
            dirs.push(dir);
        }
    }
    dirs
}

/// Where the host finds the programs that it runs, and what those load. The paths need not exist.
pub(crate) fn run_by_host(host: &Host) -> Vec<PathBuf> {
    let real = |path: PathBuf| paths::real(&path).unwrap_or_else(|_| paths::normalise(&path));
    let on_path = search_path().into_iter().flat_map(|dir| needed_by(&real(dir), host));
    let known =
        [STORES, MANAGERS, STARTED_BY_HOST].into_iter().flat_map(|table| expand(host, table));
    on_path.chain(known).map(real).filter(|dir| !host.real_home.starts_with(dir)).collect()
}

/// The installation of a Python interpreter, which does not start without its library.
pub(crate) fn python_prefix<'a>(program: &'a Path, host: &Host) -> Option<&'a Path> {
    let prefix = program.parent().filter(|dir| dir.ends_with("bin"))?.parent()?;
    let is_python = program.file_name()?.as_encoded_bytes().starts_with(b"python");
    (is_python && prefix != host.real_home.join(".local") && prefix.join("lib").is_dir())
        .then_some(prefix)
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
pub(crate) fn cleaned_settings(
    host: &Host,
    read: impl Fn(&Path) -> Option<Vec<u8>>,
) -> Vec<(PathBuf, String)> {
    let cargo =
        ["source", "registries", "registry", "build", "target", "profile", "patch", "alias", "net"];
    let files = [
        (locate(host, CARGO).join("config.toml"), cargo.to_vec()),
        (host.real_home.join(".config/mise/config.toml"), vec!["tools"]),
    ];
    files
        .into_iter()
        .filter_map(|(path, wanted)| {
            let mut table: Table = toml::from_slice(&read(&path)?).ok()?;
            table.retain(|key, _| wanted.contains(&key));
            clean(&mut table);
            Some((path, table.to_string()))
        })
        .collect()
}

fn clean(table: &mut Table) {
    // A shared target directory would be out of sight.
    let unwanted = ["token", "secret", "password", "credential", "target-dir"];
    // A table's key is the name of a registry or a crate, such as `tokenizers`.
    table.retain(|key, value| {
        value.is_table()
            || !unwanted.iter().any(|word| key.contains(word))
                && !value.to_string().contains("--token")
    });
    table.iter_mut().for_each(|(_, value)| clean_value(value));
}

fn clean_value(value: &mut Value) {
    match value {
        Value::Table(inner) => clean(inner),
        Value::Array(items) => items.iter_mut().for_each(clean_value),
        Value::String(text) => *text = without_credentials(text),
        _ => {}
    }
}

/// Over HTTP the user's name is often the token. Elsewhere, as in `ssh://git@…`, it is part of the
/// address by which Cargo finds its cache.
fn without_credentials(text: &str) -> String {
    let mut pieces = text.split("://");
    let mut cleaned = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let is_http =
            ["http", "https"].iter().any(|end| cleaned.to_ascii_lowercase().ends_with(end));
        cleaned += "://";
        let authority = piece.split(['/', ' ']).next().unwrap_or_default();
        match authority.rfind('@') {
            Some(at) if is_http => cleaned += &piece[at + 1..],
            Some(at) => cleaned.extend(piece[..at].split(':').take(1).chain([&piece[at..]])),
            None => cleaned += piece,
        }
    }
    cleaned
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn urls_lose_their_credentials_and_nothing_else() {
        for (written, cleaned) in [
            ("sparse+https://token@example.org/index/", "sparse+https://example.org/index/"),
            ("HTTP://ada@example.org:p@ss@example.org:81", "HTTP://example.org:81"),
            ("ssh://git:password@example.org/index", "ssh://git@example.org/index"),
            ("a https://b:c@d e@f https://g@h/", "a https://d e@f https://h/"),
        ] {
            assert_eq!(without_credentials(written), cleaned);
        }
        for kept in ["ssh://git@example.org/index", "https://example.org/@scope/a", "a@b"] {
            assert_eq!(without_credentials(kept), kept);
        }
    }
}
