//! Puts minijinja's errors in our own words.

use crate::error::Error;

/// An error may quote a value, so it is cut to this length.
const LONGEST_CAUSE: usize = 300;

pub fn rejection(setting: &str, error: &minijinja::Error) -> Error {
    Error::rejected(format!("{setting} failed")).quoting(&describe(error))
}

pub fn describe(error: &minijinja::Error) -> String {
    match error.detail() {
        Some(detail) => format!("{}: {detail:.LONGEST_CAUSE$}", error.kind()),
        None => error.kind().to_string(),
    }
}
