//! Matches HTTP requests against the methods and paths of rules.
//!
//! Servers differ in how they read a path. So a rule that allows takes the narrowest reading, and
//! one that denies takes the widest.

use percent_encoding::percent_decode;

use crate::plan::rule::Rule;

/// What stands for the method of a request that turns its connection into a two-way stream.
pub(super) const UPGRADE: &str = "UPGRADE";

pub(super) struct Request<'a> {
    /// The method, then any that it asks to be taken for.
    pub methods: Vec<String>,
    pub path: &'a str,
}

impl Request<'_> {
    pub(super) fn is_allowed_by(&self, rule: &Rule) -> bool {
        self.methods.iter().all(|method| has_method(rule, method))
            && (rule.path.is_empty()
                || self.is_plain() && is_beneath(self.path, &rule.path, |raw| raw))
    }

    pub(super) fn is_denied_by(&self, rule: &Rule) -> bool {
        let loosely = |raw: Vec<u8>| without_parameters(&raw).to_ascii_lowercase();
        self.methods.iter().any(|method| has_method(rule, &method.to_ascii_uppercase()))
            && (rule.path.is_empty()
                || !self.is_plain()
                || is_beneath(self.path, &rule.path, loosely))
    }

    /// Whether no server could take it for a path somewhere else.
    pub(super) fn is_plain(&self) -> bool {
        let is_plain = |segment: Vec<u8>| {
            let decoded_twice = percent_decode(&segment).collect::<Vec<_>>();
            !matches!(without_parameters(&decoded_twice).trim_ascii(), b"." | b"..")
                && (decoded_twice == segment || !decoded_twice.contains(&b'/'))
                && !decoded_twice.iter().any(|byte| *byte == b'\\' || byte.is_ascii_control())
        };
        self.path.starts_with('/') && segments(self.path).into_iter().all(is_plain)
    }
}

fn has_method(rule: &Rule, method: &str) -> bool {
    rule.methods.is_empty()
        || rule.methods.iter().any(|own| own == method || own == "GET" && method == "HEAD")
}

/// Java's servers ignore what follows a semicolon.
fn without_parameters(segment: &[u8]) -> &[u8] {
    segment.split(|&byte| byte == b';').next().unwrap_or_default()
}

fn segments(path: &str) -> Vec<Vec<u8>> {
    let decoded: Vec<_> = percent_decode(path.as_bytes()).collect();
    decoded
        .split(|&byte| byte == b'/')
        .filter(|segment| !segment.is_empty())
        .map(Vec::from)
        .collect()
}

fn is_beneath(path: &str, pattern: &str, read: impl Fn(Vec<u8>) -> Vec<u8>) -> bool {
    let mut segments = segments(path).into_iter().map(&read).filter(|segment| !segment.is_empty());
    self::segments(pattern).into_iter().map(&read).all(|wanted| {
        segments.next().is_some_and(|segment| crate::text::matches_glob(&segment, &wanted))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether the rule allows the request, and whether it denies it.
    fn verdicts(rule: &str, methods: &str, path: &str) -> (bool, bool) {
        let request = Request { methods: methods.split(',').map(Into::into).collect(), path };
        let rule = rule.parse().unwrap();
        (request.is_allowed_by(&rule), request.is_denied_by(&rule))
    }

    #[test]
    fn paths_match_by_whole_segments() {
        for path in ["/api/v1/items", "/api/v22/items/7", "//api/v1/%69tems/"] {
            assert_eq!(verdicts("a.com/api/v*/items", "PUT", path), (true, true), "{path}");
        }
        for path in ["/", "/api/v1", "/api/v1/items2", "/api/x1/items", "/x/api/v1/items"] {
            assert_eq!(verdicts("a.com/api/v*/items", "PUT", path), (false, false), "{path}");
        }
    }

    #[test]
    fn a_doubtful_path_is_never_allowed_and_always_denied() {
        #[rustfmt::skip]
        let paths = [
            "/api/../x", "/api/%2e%2E/x", "/api/..;/x", "/api%2f..%2fx", "/api/%252e%252e/x", "/api/..%252fx",
            "/api\\..\\x", "/api/%00", "/API", "/api;x=1", "/;x/api", "*",
        ];
        for path in paths {
            assert_eq!(verdicts("a.com/api", "GET", path), (false, true), "{path}");
        }
    }

    #[test]
    fn every_claimed_method_counts() {
        assert_eq!(verdicts("GET a.com", "HEAD", "/"), (true, true));
        assert_eq!(verdicts("GET a.com", "GET,DELETE", "/"), (false, true));
        assert_eq!(verdicts("GET a.com", UPGRADE, "/"), (false, false));
        assert_eq!(verdicts("DELETE a.com", "delete", "/"), (false, true));
    }
}
