//! A note on the source that a slot's stream goes to some other sink than stdout.
//!
//! A stream is consumed once. A person with no state folder who types `walstep run` would pour it
//! into a terminal, and only the source can tell that process to refuse. The note is a line of the
//! publication's comment, so only a role that owns the publication can leave one.

use std::collections::BTreeSet;

use super::Source;
use super::publication::{self, Publication};
use crate::error::{Error, Result};
use crate::pg::client::Client;
use crate::pg::quote;

/// Where a process delivers to.
pub enum Sinks {
    /// To stdout, for want of a setting.
    Unnamed,
    /// The kinds besides stdout, if there are any.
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

    /// Comes before the wait for the slot, or a stranger would take it at the owner's next restart.
    pub fn refuse_stranger(&self, sql: &mut Client, source: &Source) -> Result<()> {
        let Sinks::Unnamed = self else { return Ok(()) };
        let Some(found) = publication::find(sql, &source.publication)? else { return Ok(()) };
        let opening = opening(&source.slot);
        match found.comment.lines().find_map(|line| line.strip_prefix(&opening)) {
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
            set(sql, publication, slot, kinds.as_deref());
        }
    }
}

pub fn remove(sql: &mut Client, publication: &Publication, slot: &str) {
    set(sql, publication, slot, None);
}

/// A stored format: this, and then the kinds of sink.
fn opening(slot: &str) -> String {
    format!("walstep delivers slot {slot} to: ")
}

/// The stream works without a note, so a role or a standby that cannot write it is no failure.
fn set(sql: &mut Client, publication: &Publication, slot: &str, sink: Option<&str>) {
    let opening = opening(slot);
    let note = sink.map(|sink| format!("{opening}{sink}"));
    let (old, others): (Vec<&str>, Vec<&str>) =
        publication.comment.lines().partition(|line| line.starts_with(&opening));
    if old == note.as_deref().as_slice() || !publication.alterable {
        return;
    }
    let comment = others.into_iter().chain(note.as_deref()).collect::<Vec<_>>().join("\n");
    // One transaction, which must not wait for a synchronous standby.
    let written = sql.execute(&format!(
        "SET LOCAL synchronous_commit = local; COMMENT ON PUBLICATION {} IS {}",
        quote::identifier(&publication.name),
        quote::literal(&comment)
    ));
    if let Err(error) = written {
        log::debug!("cannot note the sink on the source: {}", error.cause());
    }
}
