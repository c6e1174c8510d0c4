//! Feeds arbitrary bytes to the reader of TLS hellos.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    agentbox::fuzzing::tls_hello(bytes);
});
