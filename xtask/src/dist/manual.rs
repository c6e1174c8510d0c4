//! Writes a man page for each command, from the help that clap prints for it.
//!
//! Asking the binary keeps a page writer out of it, and agentbox out of xtask's own build.

use std::path::Path;
use std::process::Command;

use anyhow::{Context as _, Result};

use super::Release;
use crate::process::Run as _;

pub struct Page {
    /// Such as `agentbox-image-pull`.
    pub name: String,
    pub roff: String,
}

/// The output of `--help`, with its wrapping undone.
struct Help<'a> {
    about: &'a str,
    usages: Vec<&'a str>,
    sections: Vec<Section<'a>>,
}

struct Section<'a> {
    title: &'a str,
    entries: Vec<Entry<'a>>,
}

struct Entry<'a> {
    /// An option, an argument, a command or an example. Empty for prose.
    term: &'a str,
    /// An empty one parts two paragraphs.
    lines: Vec<&'a str>,
}

/// The pages of `program` and of all its subcommands.
pub fn pages(program: &Path, name: &str, release: &Release) -> Result<Vec<Page>> {
    let footer = format!("{} \"agentbox {}\"", release.date("+%F")?, release.version);
    let mut pages = Vec::new();
    let mut pending = vec![(vec![name.to_owned()], None)];
    while let Some((words, summary)) = pending.pop() {
        let text = Command::new(program).args(&words[1..]).arg("--help").env_clear().read()?;
        let help = Help::parse(&text)
            .with_context(|| format!("`{} --help` has no usage line", words.join(" ")))?;
        for command in help.commands() {
            let words = [&words[..], &[command.term.to_owned()]].concat();
            pending.push((words, Some(command.lines.join(" "))));
        }
        let roff = help.render(&words, summary.as_deref(), &footer);
        pages.push(Page { name: words.join("-"), roff });
    }
    Ok(pages)
}

impl<'a> Help<'a> {
    fn parse(text: &'a str) -> Option<Self> {
        let (about, rest) = text.split_once("Usage: ")?;
        let (usages, rest) = rest.split_once("\n\n")?;
        let mut sections: Vec<Section> = Vec::new();
        let mut follows_gap = true;
        for line in rest.lines() {
            let text = line.trim();
            let indent = line.len() - line.trim_start().len();
            if indent == 0 && follows_gap && !text.is_empty() {
                let (title, prose) = text.split_once(':').unwrap_or(("Notes", text));
                let prose = Some(prose.trim()).filter(|prose| !prose.is_empty());
                let entry = prose.map(|prose| Entry { term: "", lines: vec![prose] });
                sections.push(Section { title, entries: entry.into_iter().collect() });
            } else if indent == 2 || indent == 6 && text.starts_with("--") {
                let (term, rest) = text.split_once("  ").unwrap_or((text, ""));
                sections.last_mut()?.entries.push(Entry { term, lines: vec![rest.trim()] });
            } else if let Some(entry) = sections.last_mut()?.entries.last_mut() {
                entry.lines.push(text);
            }
            follows_gap = text.is_empty();
        }
        Some(Self {
            about: about.trim(),
            usages: usages.lines().map(str::trim).collect(),
            sections,
        })
    }

    fn commands(&self) -> impl Iterator<Item = &Entry<'a>> {
        let listed = self.sections.iter().filter(|section| section.title == "Commands");
        listed.flat_map(|section| &section.entries).filter(|entry| entry.term != "help")
    }

    /// `summary` is what the parent's help says of this command.
    fn render(&self, words: &[String], summary: Option<&str>, footer: &str) -> String {
        let name = words.join("-");
        let summary = summary.or(self.about.split("\n\n").next()).unwrap_or_default();
        // Lines are not justified or hyphenated, which would break up options.
        let mut roff = format!(".TH {} 1 {footer}\n.ad l\n.nh\n", escape(&name.to_uppercase()));
        let summary = escape(&summary.replace('`', "").replace('\n', " "));
        roff += &format!(".SH NAME\n{} \\- {}\n.SH SYNOPSIS\n", escape(&name), summary.trim_end());
        let usages: Vec<_> = self.usages.iter().map(|usage| escape(usage) + "\n").collect();
        roff += &usages.join(".br\n");
        roff += ".SH DESCRIPTION\n";
        roff += &paragraphs(&self.about.lines().collect::<Vec<_>>(), ".PP");
        for Section { title, entries } in &self.sections {
            roff += &format!(".SH \"{}\"\n", escape(&title.to_uppercase()));
            for Entry { term, lines } in entries {
                if !term.is_empty() {
                    roff += &format!(".TP\n\\fB{}\\fR\n", escape(term));
                }
                roff += &paragraphs(lines, ".IP");
            }
        }
        let parent = (words.len() > 1).then(|| words[..words.len() - 1].join("-"));
        let children = self.commands().map(|command| format!("{name}-{}", command.term));
        let link = |page: String| format!("\\fB{}\\fR(1)", escape(&page));
        let related: Vec<_> = parent.into_iter().chain(children).map(link).collect();
        roff + &format!(".SH \"SEE ALSO\"\n{}\n", related.join(",\n"))
    }
}

/// Prose, with `request` between paragraphs and with what stands between backticks in bold.
fn paragraphs(lines: &[&str], request: &str) -> String {
    let paragraph = |lines: &[&str]| {
        // clap lists possible values with dashes, one a line.
        let line = |line: &&str| {
            format!("{}{}\n", if line.starts_with("- ") { ".br\n" } else { "" }, escape(line))
        };
        let text: String = lines.iter().map(line).collect();
        let fonts = ["", "\\fB"].into_iter().chain(["\\fR", "\\fB"].into_iter().cycle());
        fonts.zip(text.split('`')).flat_map(|(font, part)| [font, part]).collect::<String>()
    };
    let parts = lines.split(|line| line.is_empty()).filter(|lines| !lines.is_empty());
    parts.map(paragraph).collect::<Vec<_>>().join(&format!("{request}\n"))
}

/// Makes text stand for itself, so that what a reader copies from the page works in a shell.
fn escape(text: &str) -> String {
    let mut escaped = String::from(if text.starts_with('.') { "\\&" } else { "" });
    for character in text.chars() {
        match character {
            '\\' => escaped += "\\e",
            '-' => escaped += "\\-",
            '\'' => escaped += "\\(aq",
            '"' => escaped += "\\(dq",
            '~' => escaped += "\\(ti",
            ' '..='}' => escaped.push(character),
            _ => escaped += &format!("\\[u{:04X}]", u32::from(character)),
        }
    }
    escaped
}

#[cfg(test)]
mod tests {
    use clap::{Arg, Command};

    use super::*;

    /// Real help, so that a change in clap's layout shows.
    fn help(long: bool) -> String {
        let wordy = "Share `a path` with the command, and do so in more words than fit on one line";
        let volume = Arg::new("volume").short('v').long("volume").help(wordy);
        let mut command = Command::new("box")
            .about("Boxes things")
            .term_width(60)
            .arg(if long { volume.long_help(format!("{wordy}\n\n.hidden too")) } else { volume })
            .arg(Arg::new("cap").long("cap").help("A limit").help_heading("Limits"))
            .subcommand(Command::new("pull").about(wordy))
            .after_help("Exit status: 0 or 1");
        if long { command.render_long_help() } else { command.render_help() }.to_string()
    }

    #[test]
    fn both_layouts_give_the_same_entries() {
        for text in [help(false), help(true)] {
            let help = Help::parse(&text).unwrap();
            let titles: Vec<_> = help.sections.iter().map(|section| section.title).collect();
            assert_eq!(titles, ["Commands", "Options", "Limits", "Exit status"]);
            assert_eq!(help.commands().map(|entry| entry.term).collect::<Vec<_>>(), ["pull"]);
            let volume = &help.sections[1].entries[0];
            assert_eq!(volume.term, "-v, --volume <volume>");
            assert!(volume.lines.join(" ").contains("in more words than fit on one line"));
            assert_eq!(help.sections[2].entries[0].term, "--cap <cap>");
        }
    }

    #[test]
    fn a_page_is_roff_in_which_text_is_no_request() {
        let roff = Help::parse(&help(true)).unwrap().render(&["box".into()], None, "");
        for part in [
            ".SH NAME\nbox \\- Boxes things\n",
            ".TP\n\\fB\\-v, \\-\\-volume <volume>\\fR\nShare \\fBa path\\fR with",
            ".IP\n\\&.hidden too\n",
            ".SH \"EXIT STATUS\"\n0 or 1\n",
            "\\fBbox\\-pull\\fR(1)",
        ] {
            assert!(roff.contains(part), "{part} is not in {roff}");
        }
        assert_eq!(escape("'a\\n…"), "\\(aqa\\en\\[u2026]");
    }
}
