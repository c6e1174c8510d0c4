//! Feeds arbitrary bytes to the gateway's readers of plain streams.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    agentbox::fuzzing::http_stream(bytes);
});
