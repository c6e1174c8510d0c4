//! Feeds arbitrary bytes to the importer of images.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    agentbox::fuzzing::image(bytes);
});
