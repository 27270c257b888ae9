//! Lets a script end itself with an error, so that a check and the COMMIT that depends on it can
//! share a round trip.
//!
//! SQL has no RAISE, and a role may lack PL/pgSQL. But asking for a setting that does not exist
//! fails, and the message quotes the setting's name in every language.

use super::quote;
use crate::error::{Error, SqlState};

/// An expression that fails when it is evaluated for a row. The server's log shows `reason`.
pub fn because(reason: &str) -> String {
    format!("pg_catalog.current_setting({})", quote::escape_literal(&format!("walstep: {reason}")))
}

/// Whether the error comes from [`because`] with this reason.
pub fn was_because(error: &Error, reason: &str) -> bool {
    error.sqlstate() == Some(&SqlState::UNDEFINED_OBJECT)
        && error.cause().contains(&format!("walstep: {reason}"))
}
