//! Feeds arbitrary bytes to the policy parser.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    agentbox::fuzzing::policy(bytes);
});
