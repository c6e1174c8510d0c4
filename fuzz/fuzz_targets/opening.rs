//! Feeds arbitrary bytes to the classifier of a client's first bytes.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| agentbox::fuzzing::opening(bytes));
