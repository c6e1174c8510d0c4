//! Text at the edges: files as people save them, and strings that are safe to print.

pub(crate) mod os;

use std::{
    borrow::{Borrow, Cow},
    ffi::OsStr,
    fs::File,
    io::Read,
    os::unix::ffi::OsStrExt,
    path::Path,
};

use serde::{Deserialize, Deserializer, de::DeserializeOwned};

use crate::error::{Error, Result};

/// The largest policy, seccomp profile or env file that is read.
pub(crate) const MAX_FILE_BYTES: u64 = 1 << 20;

/// Reads a file that a person wrote. `what` names it in errors.
pub(crate) fn read_file(path: &Path, what: &str) -> Result<String> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|cause| {
            Error::input(format!("cannot read the {what} {}", path.display()))
                .caused_by(cause)
                .with_remedy("name a readable file")
        })?;
    decode(&bytes).map_err(|error| error.within(path.display()))
}

/// Decodes UTF-8 or UTF-16, and drops the byte-order mark and carriage returns.
pub(crate) fn decode(bytes: &[u8]) -> Result<String> {
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(Error::input("the file is larger than the limit of 1 MiB")
            .with_remedy("check that it is the right file"));
    }
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes)?,
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes)?,
        _ => std::str::from_utf8(bytes)
            .map_err(|error| not_unicode(&bytes[..error.valid_up_to()]))?
            .to_owned(),
    };
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String> {
    let (pairs, rest) = bytes.as_chunks();
    let text = char::decode_utf16(pairs.iter().copied().map(unit)).collect::<Result<String, _>>();
    text.ok()
        .filter(|_| rest.is_empty())
        .ok_or_else(|| Error::input("the file is not valid UTF-16").with_remedy("save it as UTF-8"))
}

fn not_unicode(valid_part: &[u8]) -> Error {
    let line = valid_part.split(|&byte| byte == b'\n').count();
    Error::input(format!("line {line} is not valid UTF-8")).with_remedy("save the file as UTF-8")
}

/// Parses JSON that a person wrote.
pub(crate) fn from_json<T: DeserializeOwned>(text: &str) -> Result<T> {
    serde_json::from_str(text).map_err(|error| {
        let position = format!(" at line {} column {}", error.line(), error.column());
        let mut message = error.to_string().replace(&position, "");
        let lines: Vec<_> = text.lines().take(error.line()).collect();
        let last = lines.last().copied().unwrap_or_default();
        let (read, unread) =
            last.split_at(last.floor_char_boundary(error.column().saturating_sub(1)));
        let mut line = error.line().max(1);
        if error.is_syntax() && unread.starts_with(['/', '#']) {
            message = "JSON has no comments; remove this one".to_owned();
        } else if error.is_data() && read.trim().is_empty() && unread.starts_with(['}', ']']) {
            // The parser has gone on to the bracket that follows the value.
            let before = lines.iter().take(line - 1).rposition(|line| !line.trim().is_empty());
            line = before.map_or(line, |index| index + 1);
        }
        mistake(text, line, &message)
    })
}

/// Go writes what is empty as `null`.
pub(crate) fn or_default<'de, D: Deserializer<'de>, T: Default + Deserialize<'de>>(
    from: D,
) -> Result<T, D::Error> {
    Option::deserialize(from).map(Option::unwrap_or_default)
}

/// Parses TOML that a person wrote.
pub(crate) fn from_toml<T: DeserializeOwned>(text: &str) -> Result<T> {
    toml::from_str(text).map_err(|error| {
        let before = &text.as_bytes()[..error.span().map_or(0, |span| span.start).min(text.len())];
        mistake(text, before.split(|&byte| byte == b'\n').count(), error.message())
    })
}

/// A parser's complaint about a line, in the user's terms. Text that was pasted from a web page or
/// a chat has faults of its own, which no parser names.
fn mistake(text: &str, number: usize, complaint: &str) -> Error {
    let line = text.lines().nth(number - 1).unwrap_or_default();
    let is_odd_space = |c: char| {
        c.is_whitespace() && !c.is_ascii() || matches!(c, '\u{200b}' | '\u{2060}' | '\u{feff}')
    };
    let complaint = plain_types(complaint);
    let message = match line.char_indices().find(|&(_, c)| is_odd_space(c)) {
        _ if line.trim_start().starts_with("```") => {
            "this is a Markdown fence; remove it".to_owned()
        }
        Some((at, space)) if !line[..at].contains('#') => {
            let advice = format!(
                "column {} has a no-break or other special space (U+{:04X}); type a plain one",
                line[..at].chars().count() + 1,
                u32::from(space)
            );
            // In a string it may be meant, and the fault another.
            let is_quoted = line[..at].matches(['"', '\'']).count() % 2 == 1;
            if is_quoted { format!("{complaint}; {advice}") } else { advice }
        }
        _ => complaint,
    };
    Error::input(format!("line {number}: {message}"))
}

/// Replaces the names that serde takes from Rust.
fn plain_types(complaint: &str) -> String {
    let Some((found, expected)) = complaint.rsplit_once(", expected ") else {
        return complaint.to_owned();
    };
    let expected = match expected {
        "i64" => "a whole number",
        "u8" => "a whole number from 0 to 255",
        "u16" => "a whole number from 0 to 65535",
        "u32" | "u64" => "a whole number that is not negative",
        "a sequence" => "a list",
        other => other,
    };
    let found = match found {
        "invalid type: sequence" => "invalid type: list",
        "invalid type: map" => "invalid type: table",
        other => other,
    };
    format!("{found}, expected {expected}")
}

/// Whether a terminal would act on `c`, or reorder the text around it.
fn is_active(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Escapes whatever could move a cursor, forge a line or reorder one.
pub(crate) fn inert(text: &str) -> Cow<'_, str> {
    if !text.contains(is_active) {
        return text.into();
    }
    let mut escaped = String::new();
    for c in text.chars() {
        if is_active(c) {
            escaped.extend(c.escape_default());
        } else {
            escaped.push(c);
        }
    }
    escaped.into()
}

/// Quotes `word` so that a shell reads it back as one argument.
pub(crate) fn shell_word(word: impl AsRef<OsStr>) -> String {
    let bytes = word.as_ref().as_bytes();
    let plain = |c: char| c.is_alphanumeric() || "/._-+:=,@%".contains(c);
    match std::str::from_utf8(bytes) {
        Ok(text) if !text.is_empty() && text.chars().all(plain) => text.to_owned(),
        Ok(text) if !text.contains(is_active) => format!("'{}'", text.replace('\'', r"'\''")),
        _ => format!("$'{}'", bytes.escape_ascii()),
    }
}

/// `a, b or c`.
pub(crate) fn alternatives<T: Borrow<str>>(words: &[T]) -> String {
    match words {
        [most @ .., last] if !most.is_empty() => {
            format!("{} or {}", most.join(", "), last.borrow())
        }
        _ => words.concat(),
    }
}

pub(crate) fn hexadecimal(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Whether `text` is `pattern`, in which each `*` stands for anything.
pub(crate) fn matches_glob(text: &[u8], pattern: &[u8]) -> bool {
    let mut pieces = pattern.split(|&byte| byte == b'*');
    let Some(mut rest) = text.strip_prefix(pieces.next().unwrap_or_default()) else { return false };
    let Some(last) = pieces.next_back() else { return rest.is_empty() };
    for piece in pieces.filter(|piece| !piece.is_empty()) {
        match rest.windows(piece.len()).position(|window| window == piece) {
            Some(at) => rest = &rest[at + piece.len()..],
            None => return false,
        }
    }
    rest.ends_with(last)
}

/// A size to three figures or so, for people.
pub(crate) fn byte_count(bytes: u64) -> String {
    let units = [(30, "GiB"), (20, "MiB"), (10, "KiB")];
    match units.into_iter().find(|(shift, _)| bytes >> shift > 0) {
        Some((shift, unit)) => {
            let tenths = (u128::from(bytes) * 10) >> shift;
            format!("{}.{} {unit}", tenths / 10, tenths % 10)
        }
        None => format!("{bytes} B"),
    }
}

/// Lines up the cells of each column.
pub(crate) fn table<const COLUMNS: usize>(
    rows: impl IntoIterator<Item = [String; COLUMNS]>,
) -> String {
    let rows: Vec<_> = rows.into_iter().collect();
    let widths: [usize; COLUMNS] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0)
    });
    let line = |row: &[String; COLUMNS]| {
        let cells: String =
            row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
        format!("{}\n", cells.trim_end())
    };
    rows.iter().map(line).collect()
}

/// The candidate that `word` is most likely a misspelling of.
pub(crate) fn nearest<'a>(
    word: &str,
    candidates: impl IntoIterator<Item = &'a str>,
) -> Option<&'a str> {
    let word: String = word.chars().take(64).flat_map(char::to_lowercase).collect();
    candidates
        .into_iter()
        .map(|candidate| (likeness(&word, &candidate.to_lowercase()), candidate))
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, candidate)| candidate)
}

/// Jaro-Winkler alone misses swapped letters in a short word, so a single slip outranks it.
fn likeness(a: &str, b: &str) -> f64 {
    strsim::jaro_winkler(a, b) + f64::from(strsim::osa_distance(a, b) <= 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn saved_forms_of_a_file_decode_alike() {
        let clean = "a = \"é\"\nb = 2\n";
        let windows = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
        let wide: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert_eq!(decode(windows.as_bytes()).unwrap(), clean);
        assert_eq!(decode(&wide).unwrap(), clean);
    }

    #[test]
    fn other_encodings_are_refused_by_line() {
        let error = decode(b"one\ncaf\xe9\n").unwrap_err().to_string();
        assert!(error.contains("line 2") && error.contains("UTF-8"), "{error}");
    }

    #[test]
    fn escapes_and_newlines_become_text() {
        assert_eq!(inert("a\n\x1b[2Jé\u{202e}"), r"a\n\u{1b}[2Jé\u{202e}");
    }

    #[test]
    fn shell_words_are_quoted_only_as_needed() {
        assert_eq!(shell_word("/a/é.txt"), "/a/é.txt");
        assert_eq!(shell_word("it's $HOME"), r"'it'\''s $HOME'");
        assert_eq!(shell_word("a\n'b"), r"$'a\n\'b'");
    }
}
