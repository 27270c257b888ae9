//! libpq's `target_session_attrs`: which of the listed servers will do.

use super::keywords::one_of;
use crate::error::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SessionAttrs {
    Any,
    Primary,
    ReadWrite,
}

impl SessionAttrs {
    pub(super) fn parse(text: Option<&str>) -> Result<Self> {
        match text {
            Some("any") | None => Ok(SessionAttrs::Any),
            Some("primary") => Ok(SessionAttrs::Primary),
            Some("read-write") => Ok(SessionAttrs::ReadWrite),
            Some(_) => Err(one_of("target_session_attrs", "any, primary or read-write")),
        }
    }

    /// Refuses an unsuitable server. The error is temporary, so the next server is tried, and this
    /// server again later. `read_only` is the session's default, before walstep's settings.
    pub fn check(self, standby: bool, read_only: bool) -> Result<()> {
        match self {
            SessionAttrs::Primary | SessionAttrs::ReadWrite if standby => {
                let cause = "the server is a standby, and target_session_attrs asks for a primary";
                Err(Error::temporary(cause).fix("Promote the standby, or list the primary too"))
            }
            SessionAttrs::ReadWrite if read_only => Err(Error::temporary(
                "default_transaction_read_only is on, and target_session_attrs asks for read-write",
            )
            .fix(
                "Name the server that takes writes too. If this is the right server, use \
                 target_session_attrs=primary",
            )),
            SessionAttrs::Any | SessionAttrs::Primary | SessionAttrs::ReadWrite => Ok(()),
        }
    }
}
