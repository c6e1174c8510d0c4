//! What the targets in `fuzz/` call: each parser, with what must hold of its result.

use std::{ffi::OsStr, fmt::Display, os::unix::ffi::OsStrExt, str::FromStr};

use hickory_proto::op::{Message, ResponseCode};

use crate::{
    net::{
        sniff::{HelloReader, Protocol, classify},
        stub::Question,
    },
    plan::{Cpus, Period, Seccomp, Size, peer::Name},
    policy::{
        file,
        network_values::{PinnedHost, PortMapping, Resolver, Rules, SecretFor},
        values::{Capability, Count, EnvVar, FromOs, Scratch, Syscall, Ulimit, User, Volume},
    },
    seccomp, text,
};

/// A policy that parses can be written out and read back unchanged.
pub fn policy(bytes: &[u8]) {
    let Ok(settings) = text::decode(bytes).and_then(|text| file::parse(&text)) else { return };
    let written = serde_json::to_string(&settings).expect("settings serialise");
    let again = file::parse(&written).expect("written settings parse");
    assert_eq!(serde_json::to_string(&again).expect("settings serialise"), written);
}

/// The value of an option prints as text that means the same.
pub fn option_value(bytes: &[u8]) {
    fn text<T: FromStr + Display>(text: &str) {
        if let Ok(printed) = text.parse::<T>().map(|value| value.to_string()) {
            assert_eq!(printed.parse::<T>().ok().map(|value| value.to_string()), Some(printed));
        }
    }

    fn os<T: FromOs>(bytes: &[u8]) {
        if let Ok(printed) = T::from_os(OsStr::from_bytes(bytes)).map(|value| value.to_os()) {
            assert_eq!(T::from_os(&printed).ok().map(|value| value.to_os()), Some(printed));
        }
    }

    let lossy = String::from_utf8_lossy(bytes);
    let from_text = [
        text::<Size>,
        text::<Period>,
        text::<Cpus>,
        text::<Count>,
        text::<Ulimit>,
        text::<User>,
        text::<Capability>,
        text::<Syscall>,
        text::<Rules>,
        text::<PinnedHost>,
        text::<Resolver>,
        text::<PortMapping>,
        text::<SecretFor>,
    ];
    from_text.iter().for_each(|check| check(&lossy));
    [os::<Volume>, os::<Scratch>, os::<EnvVar>].iter().for_each(|check| check(bytes));
}

/// A seccomp profile compiles or is refused, and never panics.
pub fn seccomp_profile(bytes: &[u8]) {
    let context = seccomp::profile::Context { capabilities: &[], kernel: (6, 1) };
    let parsed = text::decode(bytes)
        .and_then(|text| seccomp::profile::parse(&text, &context, &mut Vec::new()));
    if let Ok(profile) = parsed {
        let _ = seccomp::for_command(
            &Seccomp { profile: Some(profile), allow: Vec::new() },
            &seccomp::Extras::default(),
        );
    }
}

/// However a client's first bytes are cut, the first decision is the one that the whole would get.
pub fn opening(bytes: &[u8]) {
    let bytes = &bytes[..bytes.len().min(1024)];
    for port in [80, 7] {
        let whole = classify(bytes, port);
        for length in 0..bytes.len() {
            let early = classify(&bytes[..length], port);
            assert!(early == Protocol::Undecided || early == whole, "{early:?}, then {whole:?}");
        }
    }
}

/// A TLS hello names the same server whether it comes at once or in pieces.
pub fn tls_hello(bytes: &[u8]) {
    let mut reader = HelloReader::default();
    let mut cuts = (0..bytes.len()).step_by(13).chain([bytes.len()]);
    let slowly = cuts.find_map(|length| reader.read(&bytes[..length]).transpose());
    if let Ok(Some(hello)) = HelloReader::default().read(bytes) {
        let slowly = slowly.expect("the hello is complete").expect("the hello is valid");
        assert_eq!((slowly.server_name, slowly.protocols), (hello.server_name, hello.protocols));
    }
}

/// The name that is judged is the one asked for, and the reply repeats the question.
pub fn dns_query(bytes: &[u8]) {
    let Some(question) = Question::parse(bytes) else { return };
    let asked = Message::from_vec(bytes).expect("the query parses");
    if let Some(name) = &question.name {
        assert_eq!(name.as_str().parse::<Name>().ok().as_ref(), Some(name));
        assert_eq!(name.as_str().split('.').count(), asked.queries[0].name.iter().count());
    }
    let reply = question.fail(ResponseCode::NXDomain);
    assert_eq!((reply.metadata.id, reply.queries), (asked.metadata.id, asked.queries));
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::{HelloReader, Question};

    const QUERY: &[u8] = b"\0\x07\x01\0\0\x01\0\0\0\0\0\0\x03one\x04test\0\0\x01\0\x01";

    /// With one cipher suite, then extensions for a server name and for signature algorithms.
    fn hello() -> Vec<u8> {
        let rest = b"\0\0\x02\xc0\x2b\x01\0\0\x19\0\0\0\x0d\0\x0b\0\0\x08one.test\0\x0d\0\x04\0\x02\x04\x03";
        [&b"\x16\x03\x01\0\x48\x01\0\0\x44\x03\x03"[..], &[7; 32], rest].concat()
    }

    #[test]
    fn the_samples_are_valid_before_they_are_damaged() {
        let name = "one.test".parse().ok();
        assert_eq!(HelloReader::default().read(&hello()).unwrap().unwrap().server_name, name);
        assert_eq!(Question::parse(QUERY).unwrap().name, name);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn option_values_survive_printing(value in "(/a|~|\\.\\.|/|nofile=|socket|[0-9]{1,20}|\\.|:|,|=| |size=|mode=|ro|exec|m|ms|GiB|h|é){1,6}") {
            super::option_value(value.as_bytes());
        }

        #[test]
        fn network_rules_survive_printing(value in "(GET |,|https://|ssh://|@|npm|\\*|\\.|a|É|-|0x|10\\.0\\.0\\.1|::|ffff:|\\[|\\]|:|/|8|80|%2e| ){1,7}") {
            super::option_value(value.as_bytes());
        }

        #[test]
        fn openings_keep_their_protocol(text in "(GET|x|http|://|/| |\t|\r|\n|HTTP/|1\\.1|\\x16|\\x03|\\x01|\\x00|é){1,9}") {
            super::opening(text.as_bytes());
        }

        #[test]
        fn a_damaged_hello_or_query_is_read_or_refused(at in any::<prop::sample::Index>(), byte in any::<u8>()) {
            let (mut hello, mut query) = (hello(), QUERY.to_vec());
            (*at.get_mut(&mut hello), *at.get_mut(&mut query)) = (byte, byte);
            super::tls_hello(&hello);
            super::dns_query(&query);
        }

        #[test]
        fn a_damaged_policy_is_read_or_refused(at in any::<prop::sample::Index>(), byte in any::<u8>()) {
            for (_, text) in crate::policy::file::BUILT_IN {
                let mut bytes = text.as_bytes().to_vec();
                *at.get_mut(&mut bytes) = byte;
                super::policy(&bytes);
            }
        }
    }
}
