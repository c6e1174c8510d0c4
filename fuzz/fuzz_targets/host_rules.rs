//! Feeds arbitrary bytes to the network's rules and their judge.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    agentbox::fuzzing::host_rules(bytes);
});
