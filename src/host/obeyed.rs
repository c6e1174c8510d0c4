//! The files in a project that the host obeys without being asked to run them.

use std::path::{Path, PathBuf};

use super::{
    Host,
    git::{
        self,
        config::{Entry, Expanded},
        identity,
    },
};
use crate::plan::{Obeyed, Reader};

/// At the top of a project.
#[rustfmt::skip]
const SETTINGS: &[&str] = &[
    // Agents
    ".claude", ".codex", ".cursor", ".gemini", ".windsurf", ".continue", ".mcp.json", ".aider.conf.yml",
    ".opencode", "opencode.json",
    // Editors
    ".vscode", ".idea", ".zed", ".devcontainer", ".exrc", ".nvim.lua", ".vimrc", ".dir-locals.el",
    // Shells, and what they load on entering a directory
    ".envrc", ".mise.toml", "mise.toml", ".bashrc", ".bash_profile", ".profile", ".zshrc", ".zprofile", ".zshenv",
    // What common git hooks hand over to
    ".husky", ".pre-commit-config.yaml", "lefthook.yml", ".gitconfig",
];

/// In the metadata of a repository, a submodule or a linked worktree.
pub(crate) const IN_GIT_DIR: [&str; 4] = ["hooks", "config", "config.worktree", "commondir"];

/// Every such path for a directory that the command can write, whether or not it exists.
pub(crate) fn beneath(dir: &Path, host: &Host) -> Vec<Obeyed> {
    let settings =
        SETTINGS.iter().map(|name| Obeyed { path: dir.join(name), reader: Reader::Tools });
    let dot_git = dir.join(".git");
    let mut for_git = Vec::new();
    if let Some(git_dir) =
        git::follow(&dot_git).or_else(|| git::is_git_dir(dir).then(|| dir.to_owned()))
    {
        let common_dir =
            git::read_pointer(&git_dir.join("commondir"), "").unwrap_or_else(|| git_dir.clone());
        let callers = identity::callers_config(host, Some(&git_dir));
        for_git.extend(callers.entries.iter().filter_map(|entry| program(entry, dir, host)));
        for_git.extend(callers.includes);
        for metadata in git::with_modules(&super::paths::normalise(&common_dir)) {
            in_metadata(&metadata, dir, host, &mut for_git);
        }
        // As a file, it decides which configuration git reads.
        for_git.extend(dot_git.is_file().then_some(dot_git));
    }
    settings.chain(for_git.into_iter().map(|path| Obeyed { path, reader: Reader::Git })).collect()
}

fn in_metadata(git_dir: &Path, checkout: &Path, host: &Host, found: &mut Vec<PathBuf>) {
    found.extend(IN_GIT_DIR.map(|name| git_dir.join(name)));
    let mut config = Expanded::default();
    // A condition that fails today may hold on another branch.
    for name in ["config", "config.worktree"] {
        config.add(&git_dir.join(name), &host.real_home, &|_, _| true);
    }
    let own_checkout = config
        .entries
        .iter()
        .find(|entry| entry.is("core", "worktree"))
        .map(|entry| git_dir.join(&entry.value));
    found.extend(
        own_checkout
            .iter()
            .map(|checkout| checkout.join(".git"))
            .filter(|pointer| pointer.is_file()),
    );
    let programs: Vec<_> = config
        .entries
        .iter()
        .filter_map(|entry| program(entry, own_checkout.as_deref().unwrap_or(checkout), host))
        .collect();
    for dir in programs.iter().chain([&git_dir.join("hooks")]) {
        // A hook is often a link to a script in the project.
        found.extend(
            git::hooks(dir)
                .filter(|hook| hook.file_type().is_ok_and(|kind| kind.is_symlink()))
                .map(|hook| hook.path()),
        );
    }
    found.extend(programs.into_iter().chain(config.includes));

    for worktree in git::entries(&git_dir.join("worktrees")).map(|entry| entry.path()) {
        let in_workspace = git::checkout_of(&worktree)
            .zip(host.cwd.as_ref())
            .is_some_and(|(top, cwd)| top.starts_with(cwd) || cwd.starts_with(top));
        if in_workspace {
            found
                .extend(["commondir", "config.worktree", "gitdir"].map(|name| worktree.join(name)));
            for module in &git::with_modules(&worktree)[1..] {
                found.extend(IN_GIT_DIR.map(|name| module.join(name)));
            }
        } else {
            // Its checkout is out of sight, so `git worktree prune` would delete all this.
            found.push(worktree);
        }
    }
}

/// The hooks or program that `entry` names by path, if it does.
fn program(entry: &Entry, checkout: &Path, host: &Host) -> Option<PathBuf> {
    (entry.is("core", "hookspath") || entry.is("core", "fsmonitor") && entry.value.contains('/'))
        .then(|| entry.path(&host.real_home, checkout))
}

/// Settings that `git init`, `clone` and `config user.…` write, none of which runs a program.
#[rustfmt::skip]
const INERT_SETTINGS: &[(&str, &[&str])] = &[
    ("core", &["repositoryformatversion", "filemode", "bare", "logallrefupdates", "ignorecase", "symlinks",
               "precomposeunicode", "autocrlf", "eol", "worktree", "sparsecheckout", "sparsecheckoutcone"]),
    ("extensions", &["objectformat", "refstorage", "worktreeconfig", "relativeworktrees"]),
    ("user", &["name", "email"]),
    ("remote", &["url", "fetch", "tagopt", "mirror"]),
    ("branch", &["remote", "merge", "rebase"]),
    ("submodule", &["url", "active"]),
    ("init", &["defaultbranch"]),
    ("commit", &["gpgsign"]),
];

/// Whether git can read this configuration file without running anything that it chose.
pub(crate) fn is_inert_config(file: &Path) -> bool {
    let is_inert = |entry: &Entry| {
        INERT_SETTINGS
            .iter()
            .any(|(section, keys)| entry.section == *section && keys.contains(&entry.key.as_str()))
    };
    git::config::read(file).is_some_and(|entries| entries.iter().all(is_inert))
}
