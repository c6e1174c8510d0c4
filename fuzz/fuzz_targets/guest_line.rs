//! Feeds arbitrary bytes to the supervisor's end of a guest's line.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    agentbox::fuzzing::guest_line(bytes);
});
