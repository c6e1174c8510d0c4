//! What the targets in `fuzz/` call: each parser, with what must hold of its result.
//!
//! Each function panics if its property does not hold, and returns `None` for input that was
//! refused. Where one serves several parsers, the first byte chooses.

mod files;
mod guest;
mod image;
mod messages;
mod rules;
mod scratch;
mod settings;
mod streams;
#[cfg(test)]
mod tests;

pub use self::{
    files::foreign_file,
    guest::guest_line,
    image::image,
    messages::control_message,
    rules::host_rules,
    settings::{oci_config, option_value, policy, seccomp_profile},
    streams::{dns_query, http_stream, tls_hello},
};
