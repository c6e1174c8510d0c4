//! Feeds arbitrary bytes to the readers of git's files, programs and other small formats.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    agentbox::fuzzing::foreign_file(bytes);
});
