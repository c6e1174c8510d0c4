//! Feeds arbitrary bytes to the planner of OCI containers.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    agentbox::fuzzing::oci_config(bytes);
});
