//! Feeds arbitrary bytes to the control channels and the MCP transport.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    agentbox::fuzzing::control_message(bytes);
});
