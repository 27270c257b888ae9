//! A note on the source that a slot's stream goes to some other sink than stdout.
//!
//! A stream is consumed once. A person with no state folder who types `walstep run` would consume
//! it in a terminal, and only the source can tell that process to refuse. The note is a line of the
//! publication's comment, so only a role that owns the publication can write it.

use std::collections::BTreeSet;

use super::Source;
use super::publication::{self, Publication, comment};
use crate::error::{Error, Result};
use crate::pg::client::Client;

pub enum Sinks {
    /// To stdout, because no setting names a sink.
    Unnamed,
    /// The named kinds of sink besides stdout, if there are any.
    Named(Option<String>),
}

impl Sinks {
    /// Takes each route's kind of sink, if the settings name it.
    pub fn of<'a>(routes: impl Iterator<Item = Option<&'a str>>) -> Self {
        let mut kinds: BTreeSet<&str> = routes.flatten().collect();
        if kinds.is_empty() {
            return Sinks::Unnamed;
        }
        kinds.remove("stdout");
        Sinks::Named((!kinds.is_empty()).then(|| Vec::from_iter(kinds).join(" and ")))
    }

    /// Refuses to run with no sink named, if the note names a sink. Call this before waiting for
    /// the slot, or this process would take the slot when the rightful consumer next restarts.
    pub fn refuse_forgotten_sink(&self, sql: &mut Client, source: &Source) -> Result<()> {
        let Sinks::Unnamed = self else { return Ok(()) };
        let Some(found) = publication::find(sql, &source.publication)? else { return Ok(()) };
        match comment::note(&found, &comment::sink_prefix(&source.slot)) {
            None => Ok(()),
            Some(sink) => Err(Error::usage(format!(
                "the source notes that this stream last went to a {sink} sink, and now no sink is \
                 named"
            ))
            .fix("Give its --config or --sink, or say --sink stdout to consume the events here")),
        }
    }

    pub fn note(&self, sql: &mut Client, publication: &Publication, slot: &str) {
        if let Sinks::Named(kinds) = self {
            comment::set(sql, publication, &comment::sink_prefix(slot), kinds.as_deref());
        }
    }
}
