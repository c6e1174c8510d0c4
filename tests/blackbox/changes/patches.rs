//! `changes diff`, judged by `git apply`.

use super::{SET, apply, changes, record, snapshot};
use crate::harness::{Terminal, Test, World, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(git_apply_gives_what_apply_gives).needs(&["git"]),
        test!(metadata_of_git_is_shown_only_by_name).needs(&["git"]),
        test!(names_that_git_refuses_are_left_out).needs(&["git"]),
        test!(control_characters_are_inert_at_a_terminal),
    ]
}

const BEFORE: &str = r#"
seq 100 > long; printf 'no newline' | tee unended gains-end; printf 'a\r\nb\r\n' > dos
printf '\0\1\2' | tee binary binary-gone; touch empty-gone filled; echo x | tee emptied mode both
ln -s a link; ln -s a link-to-file; ln -s a link-gone; echo x | tee file-to-link file-to-dir
mkdir dir-to-file moved; echo x | tee dir-to-file/a moved/a 'with space' 'gone too'
"#;

const COMMAND: &str = r#"
sed -i -e 1d -e 's/^50$/fifty/' -e '$a end' long; printf ' yet' >> unended; echo >> gains-end
printf 'c\r\n' >> dos; head -c 1000 /dev/urandom >> binary; printf 'caf\351\n' > latin
rm binary-gone empty-gone link-gone 'gone too'; echo x > filled; : > emptied; touch empty 'empty too'
chmod +x mode both; echo y >> both; ln -sf b link; ln -s "$(printf '\377')" odd-link
rm -r link-to-file file-to-link file-to-dir dir-to-file; echo x | tee link-to-file dir-to-file
ln -s b file-to-link; mkdir file-to-dir; echo x > file-to-dir/a; mv moved arrived
echo '-- y' | tee -a 'with space' 'quo"te' 'back\slash' "$(printf 'tab\tline\nend')" é ./-dash
echo x > "$(printf 'bytes\377')"
"#;

fn git_apply_gives_what_apply_gives(world: &World) {
    let copy = world.in_home("copy");
    world.on_host(&format!("{BEFORE}\ncp -a . {copy}"));
    record(world, COMMAND);
    let patch = changes(world, &["diff", SET]).succeeds();
    assert_eq!(changes(world, &["diff", SET, "--json"]).json()["patch"], patch);
    assert!(patch.contains("@@ -47,7 +46,7 @@\n 47\n 48\n 49\n-50\n+fifty\n"), "{patch}");
    let file = world.write(&world.outside("patch"), patch);
    world.unconfined().cwd(&copy).command(&["git", "apply", &file]).succeeds();
    apply(world, &[]);
    assert_eq!(snapshot(copy), snapshot(&world.workspace));
}

fn metadata_of_git_is_shown_only_by_name(world: &World) {
    world.repository(".");
    record(world, "echo more >> README; git add README; echo 'exit 1' > .git/hooks/pre-commit");
    let patch = changes(world, &["diff", SET]).succeeds();
    assert!(
        patch.starts_with("# Left out: what lies in .git") && !patch.contains("exit 1"),
        "{patch}"
    );
    world.on_host(&format!("git apply --check {}", world.write(&world.outside("patch"), patch)));
    let named = changes(world, &["diff", SET, ".git/hooks"]).succeeds();
    assert!(named.ends_with("+exit 1\n") && !named.contains("README"), "{named}");
}

fn control_characters_are_inert_at_a_terminal(world: &World) {
    record(world, r#"printf '\tred\033[31m\nend\n' > "$(printf 'name\033[2J')""#);
    assert!(changes(world, &["diff", SET]).succeeds().contains("+\tred\x1b[31m\n"));
    let mut terminal = Terminal::open();
    terminal.start(changes(world, &["diff", SET])).finish().exited(0);
    let shown = terminal.expect("+end");
    assert!(!shown.contains('\x1b') && shown.contains("+\tred\\u{1b}[31m\n"), "{shown}");
    assert_eq!(changes(world, &["apply", SET]).succeeds(), "applied name\\u{1b}[2J\n");
}

fn names_that_git_refuses_are_left_out(world: &World) {
    record(
        world,
        r"mkdir GIT~1 links; echo x | tee git~1 GIT~1/a '.git. ' .git:x 'a\.git' git~2 .gitmodules
        for name in .gitmodules gitmod~1 gi7eb~12 gitmod~5; do ln -s a links/$name; done",
    );
    let patch = changes(world, &["diff", SET]).succeeds();
    assert_eq!(patch.matches("whose name git refuses").count(), 8, "{patch}");
    world.on_host(&format!("git apply {}", world.write(&world.outside("patch"), patch)));
    assert_eq!(world.list("."), [".gitmodules", "git~2", "links"]);
    assert_eq!(world.list("links"), ["gitmod~5"]);
}
