//! Writes the manual's reference pages from the definitions that parse options and policies.
//!
//! It is compiled only as a test, which fails when a page is stale.

mod options;
mod policy_keys;

use std::{env, fs, path::Path};

const REGENERATE: &str = "UPDATE_DOCS=1 cargo test --workspace --lib cli::reference";

#[track_caller]
fn assert_current(page: &str, body: &str) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("docs").join(page);
    let text = format!("<!-- Generated from the code by `{REGENERATE}`. -->\n\n{body}");
    if env::var_os("UPDATE_DOCS").is_some() {
        fs::write(&path, &text).unwrap();
    }
    let is_current = fs::read_to_string(&path).is_ok_and(|written| written == text);
    assert!(is_current, "docs/{page} is stale; run `{REGENERATE}`, and commit it");
}

/// Help text as Markdown that reads the same. Its backquotes already mean code.
fn prose(text: &str) -> String {
    let escaped = text.split('`').enumerate().map(|(index, part)| match index % 2 {
        0 => part.replace('*', r"\*").replace('~', r"\~").replace('$', r"\$"),
        _ => part.to_owned(),
    });
    escaped.collect::<Vec<_>>().join("`")
}

fn table<const COLUMNS: usize>(heading: [&str; COLUMNS], rows: &[[String; COLUMNS]]) -> String {
    let line = |cells: [String; COLUMNS]| format!("| {} |\n", cells.join(" | "));
    let body = rows.iter().map(|row| line(row.each_ref().map(|cell| cell.replace('|', r"\|"))));
    let rule = format!("{}|\n", "|---".repeat(COLUMNS));
    format!("\n{}{rule}{}", line(heading.map(Into::into)), body.collect::<String>())
}

#[test]
fn options_are_current() {
    assert_current("options.md", &options::of_agentbox());
}

#[test]
fn options_of_the_oci_runtime_are_current() {
    assert_current("oci-options.md", &options::of_oci_runtime());
}

#[test]
fn policy_keys_are_current() {
    assert_current("policy-keys.md", &policy_keys::page());
}
