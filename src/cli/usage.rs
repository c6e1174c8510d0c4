//! Answers a command line that does not parse: with help, or with one line that says why.

use std::ffi::OsString;

use clap::error::{ContextKind, ErrorKind};

use super::print;
use crate::{
    error::{Error, Result},
    report::{FAILURE_STATUS, Report},
};

pub(super) fn answer(error: &clap::Error, args: &[OsString]) -> Result<u8> {
    let is_help = matches!(error.kind(), ErrorKind::DisplayHelp | ErrorKind::DisplayVersion);
    if is_help || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand {
        // Help that cannot be printed has no other place to go.
        let _ = error.print();
        return Ok(if is_help { 0 } else { FAILURE_STATUS });
    }
    let error = one_line(error, args);
    // A caller who asked for JSON parses stdout, whatever went wrong.
    if args.iter().take_while(|arg| *arg != "--").any(|arg| arg == "--json") {
        return print::json(&Report::from(error)).map(|()| FAILURE_STATUS);
    }
    Err(error)
}

fn one_line(error: &clap::Error, args: &[OsString]) -> Error {
    let context = |kind| error.get(kind).map(ToString::to_string).filter(|text| !text.is_empty());
    let own = std::error::Error::source(error).and_then(|source| source.downcast_ref::<Error>());
    if let (Some(own), Some(option)) = (own, context(ContextKind::InvalidArg)) {
        return own.clone().within(option.split(' ').next().unwrap_or_default());
    }
    let rendered = error.render().to_string();
    let summary = rendered.split("\n\n").next().unwrap_or_default().trim_start_matches("error: ");
    let suggestion =
        [ContextKind::SuggestedArg, ContextKind::SuggestedSubcommand, ContextKind::SuggestedValue]
            .into_iter()
            .find_map(context);
    let remedy =
        match (suggestion, args.get(1).filter(|_| error.kind() != ErrorKind::InvalidSubcommand)) {
            (Some(suggestion), _) => format!("did you mean {suggestion}?"),
            (None, Some(command)) if !command.as_encoded_bytes().starts_with(b"-") => {
                format!("see `agentbox {} --help`", command.display())
            }
            (None, _) => "see `agentbox --help`".to_owned(),
        };
    Error::input(summary.split_whitespace().collect::<Vec<_>>().join(" ")).with_remedy(remedy)
}
