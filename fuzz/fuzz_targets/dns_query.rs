//! Feeds arbitrary bytes to the parser of DNS queries.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| agentbox::fuzzing::dns_query(bytes));
