//! Where events go.
//!
//! A sink makes one attempt and classifies its failure. Retrying, skipping and dead letters are
//! the worker's, and no sink knows of pgoutput or the slot's state.

pub mod file;
pub mod file_tail;
mod lines;
pub mod ntfy;
pub mod stdout;
pub mod webhook;

pub use crate::copy::source_tables::{Reload, SourceTables};
use crate::copy::{PgCopy, verify::Comparison};
use crate::error::{Error, Result};
use crate::format::json::Encoder;
use crate::id::Origin;
use crate::id::{Id, Mark, Tag};
use crate::lsn::Lsn;
use crate::model::Event;
use crate::model::table::Name;
use crate::model::transaction::{Snapshot, Transaction};

pub trait Sink: Send {
    /// For logs. It holds nothing secret.
    fn describe(&self) -> String;

    /// Called on every connect to the source, before anything is delivered.
    fn open(&mut self, _stream: &Stream) -> Result<Stored> {
        Ok(Stored::Nothing)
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
    fn check(&mut self, _source: Option<(&Stream, &SourceTables)>) -> Result<Stored> {
        Ok(Stored::Nothing)
    }

    /// Tells a copy what the source's catalog shows now, so that it can find what to load.
    fn survey(&mut self, _survey: &SourceTables) -> Result<()> {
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
pub enum Stored {
    Nothing,
    /// It has the transactions up to here, and the stream may rightly be further on.
    AtLeast(Lsn),
    /// It has recorded every position that was acknowledged for it, and this is the last.
    Exactly(Origin, Lsn),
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

impl Sink for PgCopy {
    fn describe(&self) -> String {
        self.describe()
    }
    fn open(&mut self, stream: &Stream) -> Result<Stored> {
        self.open(stream)
    }
    fn survey(&mut self, tables: &SourceTables) -> Result<()> {
        self.reconcile(tables)
    }
    fn owed(&self) -> Vec<Name> {
        self.stale_tables()
    }
    fn deliver(&mut self, batch: &[Transaction], through: Lsn, _: &mut dyn Courier) -> Result<()> {
        self.deliver(batch, through)
    }
    fn compare(&mut self, snapshot: &Snapshot) -> Result<Vec<Comparison>> {
        self.compare(snapshot)
    }
    fn check(&mut self, source: Option<(&Stream, &SourceTables)>) -> Result<Stored> {
        self.check(source)
    }
}
