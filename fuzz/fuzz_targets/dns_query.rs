//! Feeds arbitrary bytes to the resolver that a sandbox sees.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    agentbox::fuzzing::dns_query(bytes);
});
