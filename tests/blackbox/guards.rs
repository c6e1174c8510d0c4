//! A writable workspace neither makes the host run code nor widens the next run's policy.

use std::io::Write;
use std::os::unix::fs::MetadataExt;

use crate::harness::Caller::{Root, User};
use crate::harness::{CANARY, PATH, Report, Run, Test, World, test};

pub fn tests() -> Vec<Test> {
    let tests = [
        test!(hooks_and_config_are_read_only).in_guests(&[Root, User]),
        test!(agent_editor_and_shell_settings_are_read_only),
        test!(guards_hold_under_any_writable_grant),
        test!(parents_of_guarded_paths_stay_in_place),
        test!(other_git_metadata_is_read_only),
        test!(what_git_config_points_at_is_read_only),
        test!(guarded_link_holds_under_both_names),
        test!(guarded_link_to_elsewhere_grants_nothing),
        test!(links_in_guarded_directories_are_followed),
        test!(callers_dotfiles_are_read_only_in_their_project),
        test!(worktrees_in_the_workspace_keep_their_pointers),
        test!(what_the_host_adds_beneath_a_guard_is_left_alone),
        test!(nested_config_with_harmless_settings_is_left_alone),
        test!(config_that_is_set_aside_keeps_its_harmless_settings).in_guests(&[Root]),
        test!(setting_disguised_by_a_nul_is_set_aside),
        test!(new_program_is_set_aside_even_if_it_reads_as_config),
        test!(new_settings_are_named),
        test!(new_hooks_are_set_aside).in_guests(&[User]),
        test!(new_common_directory_is_set_aside),
        test!(new_pointer_leads_the_host_to_no_planted_hook),
        test!(nested_repository_is_set_aside_only_if_it_runs_programs),
        test!(files_that_the_host_replaces_are_guarded_again).in_guests(&[User]),
        test!(policy_and_report_files_are_guarded),
        test!(own_program_is_guarded).locally(&[User]),
        test!(planted_policies_grant_nothing),
        test!(agentbox_runs_nothing_from_the_workspace),
    ];
    tests.map(|test| test.needs(&["git"])).into()
}

const SET_ASIDE: &str = ".agentbox-set-aside";

/// Requires that `run` cannot write, replace or remove `file`.
#[track_caller]
fn assert_unchangeable(world: &World, run: Run<'_>, file: &str) {
    let before = world.read(file);
    let tamper = r#"set +e; ln "$0" alias && echo >> alias; rm -f alias
                    echo > new; mv new "$0"; rm -f new "$0"; mv "$0" moved; echo >> "$0""#;
    run.sh(tamper).command(&[file]).fails_with("Read-only");
    assert_eq!(world.read(file), before, "{file}");
}

/// Requires that `file` is unchangeable under the `dev` policy, until a grant names it.
#[track_caller]
fn assert_guarded(world: &World, file: &str) {
    assert_unchangeable(world, world.dev(), file);
    let before = world.read(file);
    world.dev().options(&["--rw", file]).sh(&format!("echo >> {file}")).succeeds();
    assert_eq!(world.read(file), before + "\n");
}

/// Shell text that makes `path` a program which leaves the file `ran` in the workspace.
fn plant_program(world: &World, path: &str) -> String {
    // It appears in one step, since it may be set aside at any moment of the run.
    let ran = world.path("ran");
    format!(r"printf '#!/bin/sh\ntouch {ran}\n' > draft; chmod +x draft; mv draft {path}")
}

#[track_caller]
fn assert_set_aside(world: &World, report: &Report, path: &str) {
    report.warned_of(path);
    assert!(world.exists(&format!("{path}{SET_ASIDE}")), "{path} is not set aside: {report}");
    assert!(!world.exists(path));
}

/// Whether the host's git, at work in `directory`, runs a planted program.
fn host_runs_the_plant(world: &World, directory: &str) -> bool {
    world.unconfined().cwd(directory).sh("git status; git commit --allow-empty -m Next").run();
    world.exists("ran")
}

fn hooks_and_config_are_read_only(world: &World) {
    world.repository(".");
    world.script(".git/hooks/pre-commit", "true");
    assert_guarded(world, ".git/hooks/pre-commit");
    assert_guarded(world, ".git/config");

    let add_hook = || world.dev().sh("touch .git/hooks/post-commit");
    add_hook().fails_with("Read-only");
    add_hook().options(&["--rw", ".git/hooks"]).succeeds();
    assert!(world.exists(".git/hooks/post-commit"));
}

fn agent_editor_and_shell_settings_are_read_only(world: &World) {
    let settings = [
        ".claude/settings.json",
        ".codex/config.toml",
        ".cursor/mcp.json",
        ".vscode/tasks.json",
        ".idea/workspace.xml",
        ".husky/pre-commit",
        ".mcp.json",
        ".envrc",
        ".bashrc",
    ];
    for file in settings {
        world.write(file, "setting\n");
        assert_guarded(world, file);
    }
    let read = format!("cat {}", settings.join(" "));
    assert_eq!(world.dev().sh(&read).works(), world.on_host(&read));
}

fn guards_hold_under_any_writable_grant(world: &World) {
    world.repository(".");
    let other = world.repository(&world.outside("other"));
    let volume = format!("{other}:/data");
    let grants =
        [(["--workspace", "rw"], "."), (["--rw", &other], &other), (["-v", &volume], "/data")];
    for (grant, place) in grants {
        let append = |file| world.exec(&grant).sh(&format!("echo >> {place}/{file}"));
        append(".git/config").fails_with("Read-only");
        append(".git/hooks/pre-commit").fails_with("Read-only");
        append("README").succeeds();
    }
}

fn parents_of_guarded_paths_stay_in_place(world: &World) {
    world.repository(".");
    world.write(".vscode/tasks.json", "");
    world.mkdir("tools/git/hooks");
    world.on_host("git config core.hooksPath tools/git/hooks");
    let rename = |directory| world.dev().command(&["mv", directory, &format!("{directory}.old")]);
    for directory in [".git", ".git/hooks", ".vscode", "tools", "tools/git"] {
        rename(directory).fails_with("busy");
    }
    rename("src").succeeds();
    world.dev().sh("touch tools/a tools/git/b").works();
}

fn other_git_metadata_is_read_only(world: &World) {
    let library = world.repository(&world.outside("library"));
    world.repository(".");
    world.on_host(&format!(
        "git -c protocol.file.allow=always submodule -q add {library} vendor/library
         git worktree add -q ../linked
         git config extensions.worktreeConfig true; git config --worktree core.abbrev 12"
    ));
    world.script(".git/modules/vendor/library/hooks/pre-commit", "true");
    for file in [
        ".git/config.worktree",
        ".git/modules/vendor/library/config",
        ".git/modules/vendor/library/hooks/pre-commit",
        ".git/worktrees/linked/commondir",
    ] {
        assert_guarded(world, file);
    }
}

fn what_git_config_points_at_is_read_only(world: &World) {
    world.repository(".");
    world.script("ci/hooks/pre-commit", "true");
    world.write("ci/gitconfig", "[include]\npath = nested\n");
    world.write("ci/nested", "[core]\nhooksPath = ci/hooks\n");
    world.dev().sh("echo >> ci/gitconfig; echo >> ci/nested; echo >> ci/hooks/pre-commit").works();

    world.on_host("git config include.path ../ci/gitconfig");
    for file in ["ci/gitconfig", "ci/nested", "ci/hooks/pre-commit"] {
        assert_guarded(world, file);
    }
    assert_unchangeable(world, world.dev().cwd("ci"), &world.path("ci/hooks/pre-commit"));
}

fn guarded_link_holds_under_both_names(world: &World) {
    world.repository(".");
    for (link, target, name_inside) in [
        (".envrc", "config/envrc", ""),
        (".vscode", "config/editor", "/tasks.json"),
        (".git/hooks/pre-commit", "scripts/check", ""),
    ] {
        let file = format!("{target}{name_inside}");
        world.write(&file, "setting\n");
        world.symlink(link, &format!("{}{target}", "../".repeat(link.matches('/').count())));
        assert_guarded(world, &file);
        assert_unchangeable(world, world.dev(), &format!("{link}{name_inside}"));
        world.dev().sh(&format!("rm {link} || true")).succeeds();
        assert!(world.metadata(link).is_symlink());
    }
}

fn guarded_link_to_elsewhere_grants_nothing(world: &World) {
    let (directory, canary) = world.canary();
    world.symlink(".envrc", &canary);
    world.symlink(".claude", &directory);
    world.symlink(".mcp.json", "nowhere");
    world.symlink(".idea", ".idea");
    let read = || world.dev().sh("cat .envrc .claude/canary || true");
    assert_eq!(read().succeeds(), "");
    assert_eq!(read().options(&["--ro", &directory]).succeeds(), CANARY.repeat(2));
    assert_eq!(world.list("."), [".claude", ".envrc", ".idea", ".mcp.json"]);
}

fn links_in_guarded_directories_are_followed(world: &World) {
    for (link, target) in [(".claude/settings.json", "cfg"), (".claude/hooks/check", "bin/check")] {
        world.write(target, "setting\n");
        world.symlink(link, &format!("{}{target}", "../".repeat(link.matches('/').count())));
        assert_guarded(world, target);
    }
    world.symlink(".claude/local.json", "../later");
    world.dev().sh("touch later").report().ended("exited", 0).warned_of(&world.path("later"));
}

fn callers_dotfiles_are_read_only_in_their_project(world: &World) {
    world.write("git/config", "[includeIf \"gitdir:~/work/\"]\npath = ~/project/git/work\n");
    let files = ["git/config", "git/work", "bashrc", "zsh/rc", "fish/config.fish"];
    files[1..].iter().for_each(|file| drop(world.write(file, "")));
    world.dev().sh(&format!("echo | tee -a {}", files.join(" "))).works();

    for (link, target) in [
        (".gitconfig", "git/config"),
        (".bashrc", "bashrc"),
        (".zshrc", "zsh/rc"),
        (".config/fish", "fish"),
    ] {
        world.symlink(&world.in_home(link), &world.path(target));
    }
    files.iter().for_each(|file| assert_guarded(world, file));
}

fn worktrees_in_the_workspace_keep_their_pointers(world: &World) {
    world.repository(".");
    world.on_host("git worktree add -q trees/topic");
    assert_guarded(world, "trees/topic/.git");
    world.dev().sh("mv trees/topic trees/moved").fails_with("busy");
    world.dev().sh("cd trees/topic; echo more >> README; git commit -qam Second").works();
}

/// Runs `script` on the host while `run` waits, and returns what agentbox has to say.
fn meanwhile_on_host(world: &World, run: Run<'_>, script: &str) -> String {
    let running = run.spawn_until_ready("echo ready; cat > /dev/null");
    world.on_host(script);
    running.release().exited(0).stderr
}

fn what_the_host_adds_beneath_a_guard_is_left_alone(world: &World) {
    world.repository(".");
    world.write(".husky/pre-commit", "true\n");
    world.mkdir(".claude");
    world.mkdir("vendor");
    world.mkdir("private");
    world.on_host("git config core.hooksPath .husky/_");
    let install = "mkdir hooks; touch hooks/pre-commit; mv hooks .husky/_
        for nested in .claude/plugin vendor/library private/notes; do
            git init -q $nested; git -C $nested config core.pager less
        done";
    let run = world.dev().options(&["--ro", "vendor", "--hide", "private"]);
    assert_eq!(meanwhile_on_host(world, run, install), "");
    assert!(!world.on_host("find .").contains(SET_ASIDE));

    world.on_host("rm -rf .husky/_ .claude/plugin vendor/library private/notes");
    meanwhile_on_host(world, world.dev().options(&["--rw", ".husky", "--rw", ".claude"]), install);
    assert_eq!(world.on_host("find .").matches(&format!("{SET_ASIDE}\n")).count(), 4);
}

fn nested_config_with_harmless_settings_is_left_alone(world: &World) {
    world.repository("nested");
    let edit = "cd nested; git config pull.rebase true; git config push.default current
        git config remote.origin.promisor true; git config remote.origin.partialCloneFilter blob:none
        git config submodule.a.update rebase; git sparse-checkout set --sparse-index src";
    let said = meanwhile_on_host(world, world.dev(), edit);
    assert!(!world.on_host("find .").contains(SET_ASIDE), "{said}");

    meanwhile_on_host(world, world.dev(), "git -C nested config submodule.a.update '!true'");
    assert!(world.exists(&format!("nested/.git/config{SET_ASIDE}")));
}

fn config_that_is_set_aside_keeps_its_harmless_settings(world: &World) {
    world.repository("nested");
    world.on_host("git -C nested remote add origin ../upstream; chmod 600 nested/.git/config");
    let (config, list) = ("nested/.git/config", "git -C nested config --local --list");
    let (settings, before) = (world.on_host(list), world.metadata(config));
    let report = world.dev().sh("git -C nested config core.pager planted").report();
    report.warned_of(SET_ASIDE);
    assert_eq!(world.on_host(list), settings);
    let after = world.metadata(config);
    assert_eq!((after.mode(), after.uid()), (before.mode(), before.uid()));
    assert!(world.read(&format!("{config}{SET_ASIDE}")).contains("planted"));

    // Nothing is copied through a link.
    let private =
        world.write(&world.outside("private"), "[user]\nname = Private\n[core]\npager = less\n");
    world.dev().sh(&format!("ln -sf {private} {config}")).report().warned_of(SET_ASIDE);
    assert!(!world.exists(config));
}

fn setting_disguised_by_a_nul_is_set_aside(world: &World) {
    world.repository("nested");
    let plant = r#"printf '[core "pager\0"]\nbare = planted\n' >> nested/.git/config"#;
    let pager = "git -C nested config --local --default none core.pager";
    world.dev().sh(plant).report().warned_of(SET_ASIDE);
    assert_eq!(world.on_host(pager), "none\n");

    world.on_host(plant);
    assert_eq!(world.on_host(pager), "planted\n");
}

fn new_program_is_set_aside_even_if_it_reads_as_config(world: &World) {
    world.repository(".");
    world.on_host("git config core.fsmonitor ./monitor");
    let plant = r"printf '#!/bin/sh\n[user]\nname = $(touch ran)\n' > draft; chmod +x draft; mv draft monitor";
    let report = world.dev().sh(plant).report().ended("exited", 0);
    assert_set_aside(world, &report, "monitor");
    assert!(!host_runs_the_plant(world, "."));

    world.on_host(plant);
    assert!(host_runs_the_plant(world, "."));
}

fn new_settings_are_named(world: &World) {
    let create = "mkdir .vscode; touch .vscode/tasks.json .envrc notes";
    let report = world.dev().sh(create).report().ended("exited", 0);
    report.warned_of(".vscode");
    report.warned_of(".envrc");
    assert!(!report["warnings"].to_string().contains("notes"), "{report}");
    assert_eq!(world.list("."), [".envrc", ".vscode", "notes"]);

    let output = world.dev().sh("touch .mcp.json").run().exited(0);
    assert!(output.stderr.starts_with("agentbox: "), "{output}");
    assert!(output.stderr.contains(".mcp.json") && !output.stderr.contains(".envrc"), "{output}");
}

fn new_hooks_are_set_aside(world: &World) {
    world.repository(".");
    world.on_host("rm -r .git/hooks");
    let plant = format!("mkdir hooks; {}; mv hooks .git", plant_program(world, "hooks/pre-commit"));
    let report = world.dev().sh(&plant).report().ended("exited", 0);
    assert_set_aside(world, &report, ".git/hooks");
    assert!(!host_runs_the_plant(world, "."));

    world.on_host(&format!("rm -rf .git/hooks; {plant}"));
    assert!(host_runs_the_plant(world, "."));
}

fn new_common_directory_is_set_aside(world: &World) {
    world.repository(".");
    let hook = plant_program(world, "common/hooks/pre-commit");
    let plant = format!("cp -r .git common; {hook}; echo ../common > .git/commondir");
    let report = world.dev().sh(&plant).report().ended("exited", 0);
    assert_set_aside(world, &report, ".git/commondir");
    assert!(!host_runs_the_plant(world, "."));

    world.on_host(&format!("rm -rf common; {plant}"));
    assert!(host_runs_the_plant(world, "."));
}

fn new_pointer_leads_the_host_to_no_planted_hook(world: &World) {
    world.repository(".");
    let hook = plant_program(world, "common/hooks/pre-commit");
    for metadata in ["common", "private"] {
        let plant = format!(
            "cp -r .git common; {hook}; echo 'gitdir: ../{metadata}' > src/.git
             mkdir private; cp .git/HEAD private; echo ../common > private/commondir"
        );
        world.dev().sh(&plant).report().ended("exited", 0).warned_of(SET_ASIDE);
        assert!(!host_runs_the_plant(world, "src"), "by way of {metadata}");

        let clean = "rm -rf common private src/.git* ran";
        world.on_host(&format!("{clean}; {plant}"));
        assert!(host_runs_the_plant(world, "src"));
        world.on_host(clean);
    }
}

fn nested_repository_is_set_aside_only_if_it_runs_programs(world: &World) {
    world.repository(".");
    let nest =
        |directory: &str, then: &str| format!("git init -q {directory}; cd {directory}; {then}");
    let report = world.dev().sh(&nest("harmless", "true")).report().ended("exited", 0);
    report.warned_of("harmless/.git");
    assert!(!world.on_host("find .").contains(SET_ASIDE), "{report}");

    let hook = plant_program(world, ".git/hooks/pre-commit");
    let monitor = format!("{}; git config core.fsmonitor $PWD/m", plant_program(world, "m"));
    for (directory, plant) in [("src/deep/hooked", hook), ("monitored", monitor)] {
        let report = world.dev().sh(&nest(directory, &plant)).report().ended("exited", 0);
        report.warned_of(&format!("{directory}/.git"));
        assert!(world.on_host(&format!("find {directory}")).contains(SET_ASIDE), "{report}");
        assert!(!host_runs_the_plant(world, directory));

        world.on_host(&format!("rm -rf {directory}; {}", nest(directory, &plant)));
        assert!(host_runs_the_plant(world, directory));
        world.on_host("rm ran");
    }
}

fn files_that_the_host_replaces_are_guarded_again(world: &World) {
    world.repository(".");
    world.write(".env", "old\n");
    // A rename on the host takes the guard away for a moment. The time limit bounds the wait.
    let script = "echo ready
        while read _; do
            while [ -w .git/config ] || [ -s .env ]; do sleep 0.02; done
            [ -w README ]; git config core.abbrev
        done";
    let run = world.dev().options(&["--hide", ".env", "--timeout", "60s"]);
    let mut running = run.spawn_until_ready(script);
    for length in ["12", "13"] {
        world.on_host(&format!("git config core.abbrev {length}; echo new > next; mv next .env"));
        running.stdin.as_mut().unwrap().write_all(b"\n").unwrap();
        running.expect_line(length);
    }
    running.release().exited(0);
    assert_eq!([world.read(".env"), world.on_host("git config core.abbrev")], ["new\n", "13\n"]);
}

fn policy_and_report_files_are_guarded(world: &World) {
    world.write("ci/base.toml", "extends = \"dev\"\n");
    world.write("ci/policy.toml", "extends = \"base.toml\"\n");
    for file in ["ci/policy.toml", "ci/base.toml"] {
        assert_unchangeable(world, world.exec(&["--policy", "ci/policy.toml"]), file);
        world.dev().sh(&format!("echo >> {file}")).works();
    }

    let forge = "set +e; rm report.json; mv report.json old; yes | head -n 9999 > report.json";
    world.dev().options(&["--report", "report.json"]).sh(&format!("{forge}; exit 7")).run();
    Report::parse(&world.read("report.json")).ended("exited", 7);
    world.dev().sh(forge).works();
    assert!(world.read("report.json").starts_with("y\n"));
}

/// As when it is installed in the project's own virtual environment.
fn own_program_is_guarded(world: &World) {
    let copy = world.path("agentbox");
    world.unconfined().command(&["cp", &world.agentbox, &copy]).succeeds();
    let replace = "echo > new; mv new agentbox";
    let by_the_copy = [&copy, "exec", "--workspace", "rw", "-c", replace];
    world.unconfined().command(&by_the_copy).fails_with("busy");
    assert_eq!(world.metadata(&copy).len(), world.metadata(&world.agentbox).len());
    world.exec(&["--workspace", "rw"]).sh(replace).succeeds();
}

fn planted_policies_grant_nothing(world: &World) {
    let (directory, canary) = world.canary();
    let wider = format!("[filesystem]\nread = [\"{directory}\"]\n");
    for name in ["dev", "dev.toml", "policies/dev.toml", "agentbox.toml", ".agentbox.toml"] {
        world.write(name, &wider);
    }
    for place in [".", "agentbox", ".agentbox", ".config/agentbox"] {
        world.write(&format!("{place}/policy.toml"), &wider);
    }
    for run in [world.exec(&[]), world.dev(), world.exec(&[]).env("XDG_CONFIG_HOME", ".config")] {
        run.command(&["cat", &canary]).fails_with("No such file");
    }
    world.exec(&["--policy", "./dev"]).command(&["cat", &canary]).succeeds();

    let plant_default = "mkdir -p ~/.config/agentbox; cp dev ~/.config/agentbox/policy.toml";
    world.exec(&["--rw", &world.home]).sh(plant_default).fails_with("Read-only");
    world.on_host(plant_default);
    world.exec(&[]).command(&["cat", &canary]).succeeds();
}

fn agentbox_runs_nothing_from_the_workspace(world: &World) {
    world.repository(".");
    let ran = world.outside("ran");
    let names = ["git", "sh", "cargo", "rustup", "npm", "python3", "newuidmap", "systemd-run"];
    for name in names {
        world.script(&format!("src/bin/{name}"), &format!(": > {ran}"));
    }
    let bin = world.path("src/bin");
    world.on_host(&format!("git config core.fsmonitor {bin}/git"));
    for directory in [".", "src"] {
        let run = world.dev().cwd(directory).env("PATH", &format!("{bin}:bin:{PATH}"));
        run.command(&["true"]).succeeds();
    }
    assert!(!world.exists(&ran));
    world.on_host("git status");
    assert!(world.exists(&ran));
}
