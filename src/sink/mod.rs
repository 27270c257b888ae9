//! Where events go.
//!
//! A sink makes one attempt and classifies its failure. Retrying, skipping and dead letters are
//! the worker's, and no sink knows of pgoutput or the slot's state.

pub mod copy;
pub mod file;
pub mod file_tail;
pub mod http;
mod lines;
pub mod ntfy;
pub mod stdout;
pub mod webhook;

use crate::error::{Error, Result};
use crate::event::Event;
use crate::event::definition::Definition;
use crate::event::json::Encoder;
use crate::event::table::Name;
use crate::event::transaction::{Snapshot, Transaction};
use crate::id::{Id, Mark, Tag};
use crate::lsn::Lsn;
use crate::pg::client::Client;
use crate::source::publication;
use crate::state::position::Origin;
use copy::compare::Comparison;

pub trait Sink: Send {
    /// For logs. It holds nothing secret.
    fn describe(&self) -> String;

    /// Called on every connect to the source, before anything is delivered.
    fn open(&mut self, _stream: &Stream) -> Result<Held> {
        Ok(Held::Nothing)
    }

    /// Delivers whole transactions, in order. Nothing else lies between them and `through`.
    fn deliver(
        &mut self,
        batch: &[Transaction],
        through: Lsn,
        courier: &mut dyn Courier,
    ) -> Result<()>;

    /// For `doctor`: finds what would stop a run, and neither changes nor delivers anything.
    /// The source's facts are missing if it could not be reached.
    fn check(&mut self, _source: Option<(&Stream, &Survey)>) -> Result<Held> {
        Ok(Held::Nothing)
    }

    /// Tells a copy what the source's catalog shows now, so that it can find what to load.
    fn survey(&mut self, _survey: &Survey) -> Result<()> {
        Ok(())
    }

    /// The published tables that a copy needs a snapshot of.
    fn owed(&self) -> Vec<Name> {
        Vec::new()
    }

    fn compare(&mut self, _snapshot: &Snapshot) -> Result<Vec<Comparison>> {
        Err(Error::usage("only a Postgres copy can be compared with its source"))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SinkKind {
    Stdout,
    File,
    Ntfy,
    Webhook,
    Copy,
}

impl SinkKind {
    /// As the position record stores it.
    pub fn name(self) -> &'static str {
        match self {
            SinkKind::Stdout => "stdout",
            SinkKind::File => "file",
            SinkKind::Ntfy => "ntfy",
            SinkKind::Webhook => "webhook",
            SinkKind::Copy => "postgres",
        }
    }
}

/// Which stream a sink is about to receive.
#[derive(Clone, Debug)]
pub struct Stream {
    pub origin: Origin,
    pub slot: String,
    pub tag: Tag,
}

/// What a sink itself knows of its place in the stream.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Held {
    Nothing,
    /// It has the transactions up to here, and the stream may rightly be further on.
    AtLeast(Lsn),
    /// It has recorded every position that was acknowledged for it, and this is the last.
    Exactly(Origin, Lsn),
}

pub struct Survey {
    pub tables: Vec<Definition>,
    pub all_operations: bool,
    /// Where the stream stands, for a copy that has no position yet.
    pub position: Lsn,
    /// Changes were lost in this history, and the user has accepted that.
    pub gap: Option<Origin>,
    pub reload: Reload,
}

impl Survey {
    pub fn of(
        sql: &mut Client,
        publication: &str,
        position: Lsn,
        gap: Option<Origin>,
        reload: Reload,
    ) -> Result<Self> {
        let all_operations = publication::require(sql, publication)?.all_operations;
        Ok(Survey {
            tables: publication::tables(sql, publication)?,
            all_operations,
            position,
            gap,
            reload,
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reload {
    Nothing,
    All,
    /// Naming a table also allows replacing rows that we did not load.
    Named(Vec<Name>),
}

impl Reload {
    pub fn includes(&self, table: &Name) -> bool {
        *self == Reload::All || self.names(table)
    }

    pub fn names(&self, table: &Name) -> bool {
        matches!(self, Reload::Named(names) if names.contains(table))
    }
}

/// The worker's service to a sink that delivers in several requests, each of which is final.
pub trait Courier {
    /// Whether this event went out before a restart or a rejection.
    fn has_sent(&self, event: Mark) -> bool;

    /// Repeats `attempt` until the parcel is delivered or dead-lettered, and records that.
    fn send(&mut self, parcel: &Parcel, attempt: &mut dyn FnMut() -> Result<()>) -> Result<()>;
}

/// The events of one request.
#[derive(Default)]
pub struct Parcel {
    /// JSON, each line with its newline.
    pub lines: Vec<u8>,
    pub count: u64,
    /// The first id and the last.
    pub span: Option<(Id, Id)>,
    /// Its last event is the last of a transaction.
    pub complete: bool,
}

impl Parcel {
    pub fn of(event: &Event<'_>, encoder: &mut Encoder) -> Self {
        let mut lines = Vec::with_capacity(512);
        encoder.write(event, &mut lines);
        lines.push(b'\n');
        Parcel { lines, count: 1, span: Some((event.id, event.id)), complete: event.last }
    }

    pub fn append(&mut self, later: Parcel) {
        match (&mut self.span, later.span) {
            (Some((_, last)), Some((_, new_last))) => {
                *last = new_last;
                self.lines.extend_from_slice(&later.lines);
                self.count += later.count;
                self.complete = later.complete;
            }
            (None, _) => *self = later,
            (Some(_), None) => {}
        }
    }
}
