//! Feeds arbitrary bytes to the parsers of options' values.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    agentbox::fuzzing::option_value(bytes);
});
