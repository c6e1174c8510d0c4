//! Splits Rust source into words and punctuation, leaving out comments and literals.

/// An identifier, a keyword, a number, `::`, or one other character.
#[derive(Clone, Copy)]
pub struct Token<'a> {
    pub text: &'a str,
    pub line: usize,
}

pub fn tokenize(source: &str) -> Vec<Token<'_>> {
    let mut tokens = Vec::new();
    let (mut rest, mut line) = (source, 1);
    while let Some(first) = rest.chars().next() {
        let ignored = comment(rest).or_else(|| raw_string(rest)).or_else(|| quoted(rest));
        let length = match ignored {
            Some(length) => length,
            None if is_word(first) => rest.find(|c| !is_word(c)).unwrap_or(rest.len()),
            None if rest.starts_with("::") => 2,
            None => first.len_utf8(),
        };
        let (text, after) = rest.split_at(length);
        if ignored.is_none() && !first.is_whitespace() {
            tokens.push(Token { text, line });
        }
        line += text.matches('\n').count();
        rest = after;
    }
    tokens
}

fn is_word(c: char) -> bool {
    c.is_alphanumeric() || c == '_'
}

/// The length of the comment that `text` starts with.
fn comment(text: &str) -> Option<usize> {
    if text.starts_with("//") {
        return Some(text.find('\n').unwrap_or(text.len()));
    }
    text.strip_prefix("/*")?;
    let (mut depth, mut at) = (1, 2);
    while depth > 0 {
        match text.as_bytes().get(at..at + 2)? {
            b"/*" => (depth, at) = (depth + 1, at + 2),
            b"*/" => (depth, at) = (depth - 1, at + 2),
            _ => at += 1,
        }
    }
    Some(at)
}

/// The length of the raw string that `text` starts with.
fn raw_string(text: &str) -> Option<usize> {
    let fenced = text.strip_prefix(['b', 'c']).unwrap_or(text).strip_prefix('r')?;
    let opened = fenced.trim_start_matches('#');
    let end = format!("\"{}", &fenced[..fenced.len() - opened.len()]);
    let (_, after) = opened.strip_prefix('"')?.split_once(&end)?;
    Some(text.len() - after.len())
}

/// The length of the string or character literal that `text` starts with.
fn quoted(text: &str) -> Option<usize> {
    let mut chars = text.chars();
    let quote = chars.next().filter(|c| matches!(c, '"' | '\''))?;
    let is_lifetime =
        quote == '\'' && !text.starts_with("'\\") && text.chars().nth(2) != Some('\'');
    if is_lifetime {
        return None;
    }
    loop {
        match chars.next()? {
            '\\' => _ = chars.next(),
            c if c == quote => return Some(text.len() - chars.as_str().len()),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(source: &str) -> String {
        tokenize(source).iter().map(|token| token.text).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn comments_vanish() {
        assert_eq!(words("a // b\nc /* d /* é */ f */ g::h"), "a c g :: h");
    }

    #[test]
    fn literals_vanish() {
        assert_eq!(words(r#"a "b \" // c" d '"' e '\'' f 'é' g"#), "a d e f g");
        assert_eq!(words(r###"a r"\" b br##"c "# d"## e"###), "a b e");
    }

    #[test]
    fn lifetimes_open_no_literal() {
        assert_eq!(words("<'a, 'b> x"), "< ' a , ' b > x");
    }

    #[test]
    fn lines_are_counted_through_what_vanishes() {
        assert_eq!(tokenize("\"\n\" /*\n*/ //\nx")[0].line, 4);
    }
}
