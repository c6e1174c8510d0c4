//! Checks that Markdown links to local files lead somewhere.

use std::path::Path;

use super::Finding;

/// Checks the page at `path`, which is relative to `root`.
pub(super) fn check(root: &Path, path: &Path, text: &str) -> Vec<Finding> {
    let directory = root.join(path.parent().unwrap_or(path));
    let exists = |target: &str| match target.strip_prefix('/') {
        Some(from_root) => root.join(from_root).exists(),
        None => directory.join(target).exists(),
    };
    let broken = local_targets(text).into_iter().filter(|(_, target)| !exists(target));
    broken
        .map(|(line, target)| Finding::new(line, format!("the link to {target} is broken")))
        .collect()
}

/// The line and file of each link outside code that has no URL scheme.
fn local_targets(text: &str) -> Vec<(usize, &str)> {
    let mut targets = Vec::new();
    let mut in_fence = false;
    for (line, number) in text.lines().zip(1..) {
        in_fence ^= line.trim_start().starts_with("```");
        if in_fence {
            continue;
        }
        let outside_code = line.split('`').step_by(2);
        let inline = outside_code.flat_map(|prose| prose.split("](").skip(1));
        let files = inline.chain(definition(line)).filter_map(local_file);
        targets.extend(files.map(|file| (number, file)));
    }
    targets
}

/// What follows the label in `[label]: target`, unless it is a footnote.
fn definition(line: &str) -> Option<&str> {
    let (label, target) = line.strip_prefix('[')?.split_once("]: ")?;
    (!label.starts_with('^') && !label.contains(']')).then_some(target)
}

fn local_file(destination: &str) -> Option<&str> {
    let file = destination.trim_start().split([')', '#', ' ']).next()?;
    (!file.is_empty() && !file.contains(':')).then_some(file)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_of_link_is_found() {
        let page = "[`a`](a.md#top) and ![b](b.svg \"title\")\n[c]: docs/c.md\n";
        assert_eq!(local_targets(page), [(1, "a.md"), (1, "b.svg"), (2, "docs/c.md")]);
    }

    #[test]
    fn code_and_urls_are_not_local_links() {
        let page = "`f[0](x)` [a](https://example.org)\n```\ng[1](y)\n```\n[^1]: A note.\n";
        assert_eq!(local_targets(page), []);
    }
}
