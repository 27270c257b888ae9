//! What the stream is made of: transactions, their changes, and the changed tables.

pub mod comparison;
pub mod definition;
pub mod id;
pub mod projection;
pub mod range;
pub mod spill;
pub mod summary;
pub mod table;
pub mod transaction;
pub mod unchanged;
pub mod wanted_tables;

use std::fmt;
use std::sync::Arc;

use crate::protocol::lsn::Lsn;
pub use crate::protocol::pgoutput::Old;
pub use crate::protocol::tuple::{Cell, Tuple};
use id::Id;
use table::Table;

#[derive(Clone, Copy)]
pub struct Event<'a> {
    pub id: Id,
    /// In a replay, the id under which the event was first delivered.
    pub replay_of: Option<Id>,
    /// Whether no later event of this transaction will be delivered.
    pub last: bool,
    /// `None` for a row of a snapshot.
    pub commit: Option<Commit>,
    pub wal_record: WalRecord<'a>,
    pub change: Change<'a>,
}

impl Event<'_> {
    /// The source's LSN for the event's transaction. In a replay, `id` has a line number instead.
    pub fn lsn(&self) -> Lsn {
        self.replay_of.unwrap_or(self.id).mark.lsn
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Commit {
    pub xid: u32,
    pub time: i64,
}

/// A change's position in the WAL, and the server that the change first came from.
#[derive(Clone, Copy)]
pub struct WalRecord<'a> {
    /// Rises through the versions of one row, but is neither an id nor the stream's order: the rows
    /// of a COPY share an LSN, and it can go backwards between transactions.
    pub lsn: Lsn,
    pub origin: Option<&'a ReplicationOrigin>,
    /// The change is a row that a backfill has read.
    pub is_backfill: bool,
}

impl WalRecord<'_> {
    pub fn at(lsn: Lsn) -> Self {
        WalRecord { lsn, origin: None, is_backfill: false }
    }
}

/// The server that the source replicated a transaction from, as a subscription does.
#[derive(Clone)]
pub struct ReplicationOrigin {
    pub name: String,
    /// The position of the commit on that server.
    pub commit_lsn: Lsn,
}

#[derive(Clone, Copy)]
pub enum Change<'a> {
    Insert { table: &'a Arc<Table>, new: Tuple<'a> },
    Update { table: &'a Arc<Table>, old: Option<Old<'a>>, new: Tuple<'a> },
    Delete { table: &'a Arc<Table>, old: Old<'a> },
    Truncate { table: &'a Arc<Table> },
    Read { table: &'a Arc<Table>, new: Tuple<'a> },
    Message { prefix: &'a [u8], content: &'a [u8] },
}

impl<'a> Change<'a> {
    pub fn op(self) -> &'static str {
        match self {
            Change::Insert { .. } => "insert",
            Change::Update { .. } => "update",
            Change::Delete { .. } => "delete",
            Change::Truncate { .. } => "truncate",
            Change::Read { .. } => "read",
            Change::Message { .. } => "message",
        }
    }

    pub fn table(self) -> Option<&'a Arc<Table>> {
        match self {
            Change::Insert { table, .. }
            | Change::Update { table, .. }
            | Change::Delete { table, .. }
            | Change::Truncate { table }
            | Change::Read { table, .. } => Some(table),
            Change::Message { .. } => None,
        }
    }

    /// Whether this is an update that gives its row another key.
    pub fn changes_key(self) -> bool {
        let Change::Update { table, old: Some(old), new } = self else { return false };
        let cells = old.tuple.cells().zip(filled(new, Some(old)));
        table
            .columns
            .iter()
            .zip(cells)
            .any(|(column, (before, after))| column.key && before != after)
    }

    pub fn rows(self) -> (Option<Old<'a>>, Option<Tuple<'a>>) {
        match self {
            Change::Insert { new, .. } | Change::Read { new, .. } => (None, Some(new)),
            Change::Update { old, new, .. } => (old, Some(new)),
            Change::Delete { old, .. } => (Some(old), None),
            Change::Truncate { .. } | Change::Message { .. } => (None, None),
        }
    }
}

/// The new row's cells, with each unchanged value taken from the old row if that row has it.
pub fn filled<'a>(new: Tuple<'a>, old: Option<Old<'a>>) -> impl Iterator<Item = Cell<'a>> + Clone {
    let mut old = old.map(|old| old.tuple.cells());
    new.cells().map(move |cell| match (cell, old.as_mut().and_then(Iterator::next)) {
        (Cell::Unchanged, Some(earlier @ Cell::Text(_))) => earlier,
        _ => cell,
    })
}

/// For logs: the id, the operation and the table, and no value.
impl fmt::Display for Event<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.id, self.change.op())?;
        self.change.table().map_or(Ok(()), |table| write!(f, " {}", table.name))
    }
}
