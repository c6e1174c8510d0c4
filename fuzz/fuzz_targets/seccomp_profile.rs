//! Feeds arbitrary bytes to the compiler of seccomp profiles.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    agentbox::fuzzing::seccomp_profile(bytes);
});
