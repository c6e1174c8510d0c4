//! The settings with which a configuration cannot make git run a program of its choice.

use std::path::Path;

use super::config::{self, Entry};

/// An allow-list, since any release of git may add a setting that names a program or a file.
#[rustfmt::skip]
const KEYS: &[(&str, &[&str])] = &[
    ("core", &["repositoryformatversion", "filemode", "bare", "logallrefupdates", "ignorecase", "symlinks",
               "precomposeunicode", "autocrlf", "safecrlf", "eol", "worktree", "sparsecheckout",
               "sparsecheckoutcone", "abbrev", "quotepath", "whitespace", "longpaths", "compression",
               "untrackedcache", "preloadindex", "commitgraph", "multipackindex", "splitindex", "trustctime",
               "checkstat", "commentchar"]),
    ("extensions", &["objectformat", "refstorage", "worktreeconfig", "relativeworktrees", "partialclone",
                     "preciousobjects"]),
    ("user", &["name", "email", "signingkey", "useconfigonly"]),
    ("author", &["name", "email"]),
    ("committer", &["name", "email"]),
    ("remote", &["fetch", "push", "tagopt", "mirror", "prune", "prunetags", "promisor", "partialclonefilter",
                 "pushdefault", "skipdefaultupdate", "skipfetchall", "followremotehead", "gh-resolved",
                 "glab-resolved"]),
    ("branch", &["remote", "pushremote", "merge", "rebase", "description", "sort", "autosetupmerge",
                 "autosetuprebase", "vscode-merge-base", "gh-merge-base", "github-pr-base-branch",
                 "github-pr-owner-number"]),
    ("submodule", &["active", "branch", "ignore", "shallow", "recurse", "fetchjobs", "fetchrecursesubmodules"]),
    ("init", &["defaultbranch"]),
    ("commit", &["gpgsign", "verbose", "cleanup", "status"]),
    ("tag", &["gpgsign", "sort"]),
    ("pull", &["rebase", "ff", "autostash"]),
    ("push", &["default", "autosetupremote", "followtags", "recursesubmodules"]),
    ("fetch", &["prune", "prunetags", "parallel", "recursesubmodules", "writecommitgraph", "fsckobjects"]),
    ("merge", &["ff", "conflictstyle", "log", "renames", "renamelimit", "autostash"]),
    ("rebase", &["autosquash", "autostash", "updaterefs"]),
    ("rerere", &["enabled", "autoupdate"]),
    ("diff", &["algorithm", "renames", "renamelimit", "colormoved", "mnemonicprefix", "submodule",
               "ignoresubmodules"]),
    ("status", &["showuntrackedfiles", "short", "branch", "submodulesummary"]),
    ("log", &["date", "decorate", "follow", "excludedecoration"]),
    ("index", &["sparse", "version", "threads", "skiphash"]),
    ("feature", &["manyfiles"]),
    ("gc", &["auto", "autodetach"]),
    ("maintenance", &["auto", "strategy"]),
    ("lfs", &["repositoryformatversion", "access", "locksverify", "fetchinclude", "fetchexclude"]),
];

pub(crate) fn is_inert(entry: &Entry) -> bool {
    let value = entry.value.as_str();
    match (entry.section.as_str(), entry.key.as_str()) {
        ("advice" | "color", _) => true,
        // These take a command too.
        ("core", "fsmonitor") => ["true", "false"].contains(&value),
        ("submodule", "update") => ["checkout", "rebase", "merge", "none"].contains(&value),
        ("remote", "url" | "pushurl") | ("submodule", "url") => !value.starts_with("ext::"),
        (section, key) => KEYS.iter().any(|(name, keys)| section == *name && keys.contains(&key)),
    }
}

pub(crate) fn is_inert_file(file: &Path) -> bool {
    config::read(file).is_some_and(|entries| entries.iter().all(is_inert))
}
