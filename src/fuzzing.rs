//! What the targets in `fuzz/` call: each parser, with what must hold of its result.

use std::{ffi::OsStr, fmt::Display, os::unix::ffi::OsStrExt, str::FromStr};

use crate::{
    plan::{Cpus, Period, Seccomp, Size},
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

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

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
        fn a_damaged_policy_is_read_or_refused(at in any::<prop::sample::Index>(), byte in any::<u8>()) {
            for (_, text) in crate::policy::file::BUILT_IN {
                let mut bytes = text.as_bytes().to_vec();
                *at.get_mut(&mut bytes) = byte;
                super::policy(&bytes);
            }
        }
    }
}
