//! A committed transaction, or a snapshot standing in for one, as a sequence of events.

use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use parking_lot::Mutex;

use super::id::{Id, Mark, Tag};
use super::spill::Spill;
use super::table::Table;
use super::wanted_tables::WantedTables;
use super::{Change, Commit, Event, Old, ReplicationOrigin, Tuple, WalRecord};
use crate::error::{Error, Result};
use crate::protocol::lsn::Lsn;
use crate::protocol::pgoutput::Oid;
use crate::protocol::{Cursor, copy_text, malformed};
use crate::runtime::memory;

pub struct Transaction {
    /// The commit record's end, a snapshot's or a backfill's place in the stream, or a replay's
    /// non-blank line number.
    pub lsn: Lsn,
    pub commit: Option<Commit>,
    pub body: Body,
}

pub enum Body {
    Changes(Changes),
    Snapshot(Snapshot),
}

impl Transaction {
    pub fn changes(&self) -> Option<&Changes> {
        match &self.body {
            Body::Changes(changes) => Some(changes),
            Body::Snapshot(_) => None,
        }
    }

    pub fn is_backfill(&self) -> bool {
        self.changes().is_some_and(|changes| changes.is_backfill)
    }

    pub fn replay_of(&self) -> Option<Original> {
        self.changes()?.replay_of
    }

    /// The position that the transaction's events show, and that `--skip` takes.
    pub fn source_lsn(&self) -> Lsn {
        self.replay_of().map_or(self.lsn, |original| original.lsn)
    }

    /// Visits the events for a sink that writes to Postgres tables. The ids have a dummy tag, and
    /// each change except an insert must fit in memory as an SQL statement.
    pub fn for_each(&self, visit: impl FnMut(Event<'_>) -> Result<()>) -> Result<()> {
        self.visit(Tag(0), memory::AS_STATEMENT, visit)
    }

    /// Visits the events in order. Changes can be visited again; a snapshot must be taken again.
    pub fn events(&self, tag: Tag, visit: impl FnMut(Event<'_>) -> Result<()>) -> Result<()> {
        self.visit(tag, memory::AS_TEXT, visit)
    }

    /// Rejects a change, other than an insert, unless memory has room for `copies` times its size.
    fn visit(
        &self,
        tag: Tag,
        copies: usize,
        mut visit: impl FnMut(Event<'_>) -> Result<()>,
    ) -> Result<()> {
        let visit = |seq: u64, last: bool, wal_record: WalRecord<'_>, change: Change<'_>| {
            let id = Id { tag, mark: Mark { lsn: self.lsn, seq } };
            let replay_of = self.replay_of().map(|original| original.id(seq));
            visit(Event { id, replay_of, last, commit: self.commit, wal_record, change })
        };
        match &self.body {
            Body::Changes(changes) => changes.for_each(copies, visit),
            Body::Snapshot(snapshot) => snapshot.for_each(visit),
        }
    }
}

impl fmt::Display for Transaction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let what = if self.is_backfill() { "backfill's part" } else { "transaction" };
        write!(f, "the {what} {}", self.source_lsn())?;
        self.replay_of().map_or(Ok(()), |original| write!(f, " at line {}", original.line))
    }
}

/// A replayed transaction's original tag and LSN, and the number of its first line in the file.
#[derive(Clone, Copy)]
pub struct Original {
    pub tag: Tag,
    pub lsn: Lsn,
    pub line: u64,
}

impl Original {
    pub fn id(self, seq: u64) -> Id {
        Id { tag: self.tag, mark: Mark { lsn: self.lsn, seq } }
    }
}

/// The changes of a transaction, in bounded memory.
pub struct Changes {
    /// The tables that the changes touch. A table appears again if its definition changed.
    pub tables: Vec<Arc<Table>>,
    /// The tables with an inserted row that lacks a TOASTed value. Postgres sends such a row when
    /// an update brings the row into the publication's row filter.
    pub incomplete: Vec<Arc<Table>>,
    /// The transaction had a Relation message, as at a table's first change and after DDL.
    pub described: bool,
    /// Each partition that the stream described here ahead of a row, after the OID of its root.
    pub partitions: Vec<(Oid, Oid)>,
    pub has_messages: bool,
    /// The changes are the rows of one part of a backfill.
    pub is_backfill: bool,
    /// Where the commit record starts, in a transaction as the stream gave it.
    pub commit_lsn: Lsn,
    /// Postgres has left an unchanged TOASTed value out of some new row.
    pub has_unchanged: bool,
    pub replay_of: Option<Original>,
    pub origin: Option<Box<ReplicationOrigin>>,
    /// One record per change: its seq, operation, kind of old row, table index, LSN, and rows.
    spill: Spill,
    /// Why the transaction cannot be delivered, if one of its changes could not be kept.
    rejection: Option<Error>,
    count: u64,
    pub first_seq: u64,
    pub last_seq: u64,
}

impl Changes {
    pub fn new(spill_folder: Arc<Path>) -> Self {
        Changes {
            tables: Vec::new(),
            incomplete: Vec::new(),
            described: false,
            partitions: Vec::new(),
            has_messages: false,
            is_backfill: false,
            commit_lsn: Lsn(0),
            has_unchanged: false,
            replay_of: None,
            origin: None,
            spill: Spill::new(spill_folder),
            rejection: None,
            count: 0,
            first_seq: 0,
            last_seq: 0,
        }
    }

    /// For a backfill's rows, which wait beside the stream's own.
    pub fn for_backfill(spill_folder: Arc<Path>) -> Self {
        let spill = Spill::small(spill_folder.clone());
        Changes { spill, is_backfill: true, ..Changes::new(spill_folder) }
    }

    pub fn is_empty(&self) -> bool {
        self.last_seq == 0 && self.rejection.is_none()
    }

    pub fn count(&self) -> u64 {
        self.count
    }

    pub fn size(&self) -> u64 {
        self.spill.size()
    }

    pub fn push(&mut self, lsn: Lsn, change: Change<'_>) -> Result<()> {
        self.push_as(self.last_seq + 1, WalRecord::at(lsn), change)
    }

    /// Adds a change under `seq`, the number that it had before other changes were left out.
    pub fn push_as(
        &mut self,
        seq: u64,
        wal_record: WalRecord<'_>,
        change: Change<'_>,
    ) -> Result<()> {
        if let (None, Some(origin)) = (&self.origin, wal_record.origin) {
            self.origin = Some(Box::new(origin.clone()));
        }
        if self.count == 0 {
            self.first_seq = seq;
        }
        self.is_backfill |= wal_record.is_backfill;
        self.count += 1;
        self.last_seq = seq;
        let (old, new) = change.rows();
        self.has_unchanged |= new.is_some_and(Tuple::has_unchanged);
        let mut head = [0; 22];
        head[..8].copy_from_slice(&seq.to_be_bytes());
        head[8] = change.op().as_bytes()[0];
        head[9] = old.map_or(b'-', |old| if old.whole { b'O' } else { b'K' });
        head[14..].copy_from_slice(&wal_record.lsn.0.to_be_bytes());
        if let Change::Message { prefix, content } = change {
            self.has_messages = true;
            return self.spill.push(&[&head, prefix, b"\0", content]);
        }
        if let Some(table) = change.table() {
            let rows = old.map(|old| old.tuple).into_iter().chain(new);
            if rows.map(Tuple::width).any(|width| width != table.columns.len()) {
                return Err(malformed(format!("a row that does not fit {}", table.name)));
            }
            head[10..14].copy_from_slice(&self.index_of(table).to_be_bytes());
        }
        if let Change::Insert { table, new } = change
            && new.has_unchanged()
            && !self.incomplete.contains(table)
        {
            self.incomplete.push(table.clone());
        }
        let rows = [old.map(|old| old.tuple.encoded()), new.map(Tuple::encoded)];
        let [old, new] = rows.each_ref().map(|row| match row {
            Some((width, cells)) => [width.as_slice(), cells],
            None => [&[][..]; 2],
        });
        self.spill.push(&[&head, old[0], old[1], new[0], new[1]])
    }

    /// From now on, reading the changes gives only this error.
    pub fn reject(&mut self, why: Error) {
        self.rejection.get_or_insert(why);
    }

    /// Gives each change with its number, and whether it is the last.
    pub fn for_each(
        &self,
        copies: usize,
        mut visit: impl FnMut(u64, bool, WalRecord<'_>, Change<'_>) -> Result<()>,
    ) -> Result<()> {
        self.rejection.clone().map_or(Ok(()), Err)?;
        self.spill.for_each(|record| {
            let (seq, lsn, change) = self.decode(record)?;
            let is_insert = matches!(change, Change::Insert { .. });
            if !memory::can_deliver(record, if is_insert { memory::AS_TEXT } else { copies }) {
                let what = change.table().map(|table| format!("a row of {}", table.name));
                let what = what.as_deref().unwrap_or("an outbox message");
                return Err(memory::too_large(what, record.len()));
            }
            let wal_record =
                WalRecord { lsn, origin: self.origin.as_deref(), is_backfill: self.is_backfill };
            visit(seq, seq == self.last_seq, wal_record, change)
        })
    }

    fn index_of(&mut self, table: &Arc<Table>) -> u32 {
        let known = self.tables.iter().rposition(|known| Arc::ptr_eq(known, table));
        known.unwrap_or_else(|| {
            self.tables.push(table.clone());
            self.tables.len() - 1
        }) as u32
    }

    fn decode<'a>(&'a self, record: &'a [u8]) -> Result<(u64, Lsn, Change<'a>)> {
        let cursor = &mut Cursor(record);
        let seq = cursor.u64()?;
        let kind = cursor.u8()?;
        let old = cursor.u8()?;
        let index = cursor.u32()?;
        let lsn = cursor.lsn()?;
        let old = match old {
            b'-' => None,
            _ => Some(Old { tuple: Tuple::parse(cursor)?, whole: old == b'O' }),
        };
        let change = match (kind, self.tables.get(index as usize), old) {
            (b'i', Some(table), _) => Change::Insert { table, new: Tuple::parse(cursor)? },
            (b'u', Some(table), _) => Change::Update { table, old, new: Tuple::parse(cursor)? },
            (b'd', Some(table), Some(old)) => Change::Delete { table, old },
            (b't', Some(table), _) => Change::Truncate { table },
            (b'r', Some(table), _) => Change::Read { table, new: Tuple::parse(cursor)? },
            (b'm', ..) => Change::Message { prefix: cursor.terminated()?, content: cursor.0 },
            _ => return Err(Error::temporary("the spill file is damaged")),
        };
        Ok((seq, lsn, change))
    }
}

/// Takes a row as a line of COPY text, with the index of its table.
pub type RowVisitor<'a> = &'a mut dyn FnMut(usize, &[u8]) -> Result<()>;

/// The source's side of a snapshot.
pub trait TableReader: Send {
    /// Reads the tables in turn, and gives how many it has read to their end. The reading ends early
    /// at a table that a migration has made unreadable at this point.
    fn read(&mut self, visit: RowVisitor<'_>) -> Result<usize>;
}

/// The rows of some tables at one point. They are read as they are delivered.
pub struct Snapshot {
    pub tables: Vec<Arc<Table>>,
    /// Serves as each row's LSN. A transaction that commits after the snapshot may have written
    /// changes before the snapshot's LSN, but never before the slot's `restart_lsn`.
    restart_lsn: Lsn,
    reader: Mutex<Box<dyn TableReader>>,
    /// How many of the tables have been read to their end.
    finished: AtomicUsize,
}

impl Snapshot {
    pub fn new(tables: Vec<Arc<Table>>, restart_lsn: Lsn, reader: Box<dyn TableReader>) -> Self {
        Snapshot { tables, restart_lsn, reader: Mutex::new(reader), finished: AtomicUsize::new(0) }
    }

    /// After the rows were delivered: the tables that need a snapshot at a later point.
    pub fn unfinished(&self) -> WantedTables {
        WantedTables::of(&self.tables[self.finished.load(SeqCst)..])
    }

    /// Holds each row back until the next row arrives, so that the final row can be marked `last`.
    fn for_each(
        &self,
        mut visit: impl FnMut(u64, bool, WalRecord<'_>, Change<'_>) -> Result<()>,
    ) -> Result<()> {
        let mut pending = None;
        let mut row = Vec::new();
        let mut seq = 0;
        let wal_record = WalRecord::at(self.restart_lsn);
        let mut release = |pending: Option<&Arc<Table>>, row: &[u8], last: bool| {
            let Some(table) = pending else { return Ok(()) };
            seq += 1;
            let new = Tuple::parse(&mut Cursor(row))?;
            visit(seq, last, wal_record, Change::Read { table, new })
        };
        let finished = self.reader.lock().read(&mut |index, line| {
            let table = &self.tables[index];
            release(pending.replace(table), &row, false)?;
            row.clear();
            copy_text::to_tuple(line, table.columns.len() as u16, &mut row);
            Ok(())
        })?;
        self.finished.store(finished, SeqCst);
        release(pending, &row, true)
    }
}
