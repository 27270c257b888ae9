//! What a command tells its caller: lines on stdout, and an exit code.

use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::OnceLock;

use super::logging;
use crate::error::{Error, Kind, Result};

static FIRST_FAILURE: OnceLock<Error> = OnceLock::new();

/// Prints one line of a report. A failure ends no work, and is kept for [`require_printed`].
pub fn say(line: impl std::fmt::Display) {
    if let Err(error) = print((logging::one_line(&line.to_string()) + "\n").as_bytes()) {
        FIRST_FAILURE.get_or_init(|| error);
    }
}

/// For a command whose report is all that it gives.
pub fn require_printed() -> Result<()> {
    FIRST_FAILURE.get().cloned().map_or(Ok(()), Err)
}

/// A closed pipe is no error, but a full disk is.
pub fn print(text: &[u8]) -> Result<()> {
    match io::stdout().write_all(text) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Error::disk("write to stdout", &error))
        }
        _ => Ok(()),
    }
}

pub fn exit_code(good: bool) -> ExitCode {
    if good { ExitCode::SUCCESS } else { Kind::Fatal.exit_code().into() }
}
