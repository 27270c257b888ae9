//! Events as the records of Debezium's Postgres connector, with schemas off.
//!
//! A record has Debezium's fields and no others, so walstep keeps its own data in them. An event's
//! id is split: its tag (which names the route's history) is in `source.version`, and its LSN and
//! number are in `source.sequence`. The last digit of `ts_ns` is 1 at the end of a transaction. The
//! id opens a line and `ts_ns` ends it, so both can be read without parsing a large row.
//!
//! In a replayed record, `source.sequence` is a position in the replayed file. So `source.version`
//! also has the LSN of the original commit, by which `--skip` names the record in a further replay.

mod extension;
mod number;
mod primitive;
mod time;
mod unchanged;
pub mod value;

use std::io::Write;

pub use self::number::Decimals;
use self::primitive::{write_base64, write_integer};
use super::json::{escape_controls, write_object};
use super::value::write_string;
use crate::model::id::{Id, Mark, Tag};
use crate::model::table::{Column, Table};
use crate::model::{Cell, Change, Event, filled};
use crate::protocol::lsn::Lsn;
use crate::protocol::pgoutput::Oid;

/// What every record starts with, before its tag.
pub const START: &[u8] = br#"{"source":{"version":"3.6.3.walstep-"#;
const BEFORE_ORIGINAL_COMMIT: char = '+';
const AFTER_TAG: &str = r#"","sequence":"[\""#;
const BETWEEN_NUMBERS: &str = r#"\",\""#;
/// How a transaction's last record ends, and how any other does: the last digits of `ts_ns`.
pub const END_OF_LAST: &[u8] = b"001}";
pub const END_OF_OTHER: &[u8] = b"000}";

/// This many bytes at the start of a line hold all that [`parse_head`] needs.
pub const HEAD: usize = START.len() + 8 + AFTER_TAG.len() + BETWEEN_NUMBERS.len() + 3 * (20 + 1);

/// What Debezium would send as one message.
#[derive(Clone, Copy)]
pub struct DebeziumRecord<'a> {
    event: Event<'a>,
    op: Op,
    /// Twice the event's `seq`. The delete that precedes the create of a changed key has one less.
    number: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
enum Op {
    Create = b'c',
    Update = b'u',
    Delete = b'd',
    Read = b'r',
    Truncate = b't',
    Message = b'm',
}

impl<'a> DebeziumRecord<'a> {
    /// The event's records: one, or a delete and a create if an update changes the key.
    pub fn all_of(event: &Event<'a>) -> impl Iterator<Item = DebeziumRecord<'a>> {
        let is_new_key = event.change.changes_key();
        let op = match event.change {
            Change::Insert { .. } => Op::Create,
            Change::Update { .. } if is_new_key => Op::Create,
            Change::Update { .. } => Op::Update,
            Change::Delete { .. } => Op::Delete,
            Change::Read { .. } => Op::Read,
            Change::Truncate { .. } => Op::Truncate,
            Change::Message { .. } => Op::Message,
        };
        let number = event.id.mark.seq * 2;
        let delete = is_new_key.then(|| DebeziumRecord {
            event: Event { last: false, ..*event },
            op: Op::Delete,
            number: number - 1,
        });
        delete.into_iter().chain([DebeziumRecord { event: *event, op, number }])
    }

    /// Whether Debezium follows this record with a tombstone: the same key, and no value.
    pub fn has_tombstone(&self) -> bool {
        self.op == Op::Delete && self.keyed_table().is_some()
    }

    fn keyed_table(&self) -> Option<&'a Table> {
        // A key that rows may share would pass for a unique key, and its tombstone would erase other rows.
        let table = self.event.change.table().filter(|it| !it.partial_key && !it.deferrable_key)?;
        table.columns.iter().any(|column| column.key).then_some(table)
    }

    fn before(&self) -> Option<impl Iterator<Item = (&'a Column, Cell<'a>)>> {
        let table = self.event.change.table()?;
        let old = self.event.change.rows().0.filter(|_| self.op != Op::Create)?;
        Some(table.columns.iter().zip(old.tuple.cells()))
    }

    fn after(&self) -> Option<impl Iterator<Item = (&'a Column, Cell<'a>)>> {
        let table = self.event.change.table()?;
        let (old, new) = self.event.change.rows();
        let new = new.filter(|_| self.op != Op::Delete)?;
        Some(table.columns.iter().zip(filled(new, old)))
    }
}

/// Writes records, and caches the text that all records of one transaction share.
pub struct RecordEncoder {
    decimals: Decimals,
    /// The fields of `source` that never change.
    constant: Vec<u8>,
    /// Gives microseconds since the epoch. It is called once for each transaction.
    clock: fn() -> i64,
    transaction: Option<(Tag, Lsn)>,
    /// The text up to the record's number.
    head: Vec<u8>,
    /// The fields of `source` that depend on the transaction alone, before `lsn` and after it.
    before_lsn: Vec<u8>,
    after_lsn: Vec<u8>,
    /// The record's closing `ts_ms`, `ts_us` and `ts_ns`, without the last three digits of `ts_ns`.
    tail: Vec<u8>,
    /// The table of a snapshot's previous row.
    snapshot_table: Option<Oid>,
}

impl RecordEncoder {
    /// `name` stands where Debezium has its `topic.prefix`.
    pub fn new(decimals: Decimals, name: &str, database: &str, clock: fn() -> i64) -> Self {
        let mut constant = br#"\"]","connector":"postgresql","name":"#.to_vec();
        write_string(name.as_bytes(), &mut constant);
        constant.extend_from_slice(br#","db":"#);
        write_string(database.as_bytes(), &mut constant);
        RecordEncoder {
            decimals,
            constant,
            clock,
            transaction: None,
            head: Vec::new(),
            before_lsn: Vec::new(),
            after_lsn: Vec::new(),
            tail: Vec::new(),
            snapshot_table: None,
        }
    }

    pub fn write_value(&mut self, record: &DebeziumRecord<'_>, out: &mut Vec<u8>) {
        let event = &record.event;
        self.begin(event);
        let start = out.len();
        out.extend_from_slice(&self.head);
        write_integer(record.number, out);
        out.extend_from_slice(&self.constant);
        out.extend_from_slice(&self.before_lsn);
        write_integer(event.wal_record.lsn.0, out);
        out.extend_from_slice(&self.after_lsn);
        out.extend_from_slice(br#","snapshot":""#);
        out.extend_from_slice(self.place_in_snapshot(event).as_bytes());
        let name = event.change.table().map(|table| &table.name);
        out.extend_from_slice(br#"","schema":"#);
        write_string(name.map_or("", |name| &name.schema).as_bytes(), out);
        out.extend_from_slice(br#","table":"#);
        write_string(name.map_or("", |name| &name.table).as_bytes(), out);

        if let Change::Message { prefix, content } = event.change {
            out.extend_from_slice(br#"},"message":{"prefix":"#);
            write_string(prefix, out);
            out.extend_from_slice(br#","content":"#);
            write_base64(content, out);
            out.extend_from_slice(br#"},"op":""#);
        } else {
            out.extend_from_slice(br#"},"before":"#);
            self.write_row(record.before(), out);
            out.extend_from_slice(br#","after":"#);
            self.write_row(record.after(), out);
            out.extend_from_slice(br#","transaction":null,"op":""#);
        }
        out.push(record.op as u8);
        escape_controls(out, start);
        out.extend_from_slice(&self.tail);
        out.extend_from_slice(if event.last { END_OF_LAST } else { END_OF_OTHER });
    }

    /// The key is null for a truncate, and for a table with no key. Nothing is written for a replayed
    /// record whose key is unknown.
    ///
    /// A broker picks a partition by the key's bytes, so the fields are in Debezium's order, which is
    /// the primary key's.
    pub fn write_key(&self, record: &DebeziumRecord<'_>, out: &mut Vec<u8>) {
        fn key_of<'a>(
            row: impl Iterator<Item = (&'a Column, Cell<'a>)>,
        ) -> impl Iterator<Item = (&'a Column, Cell<'a>)> {
            let mut key: Vec<_> = row.filter(|(column, _)| column.key).collect();
            key.sort_by_key(|(column, _)| column.place_in_key);
            key.into_iter()
        }
        let change = record.event.change;
        match (change, record.after()) {
            (Change::Message { prefix, .. }, _) => {
                out.extend_from_slice(br#"{"prefix":"#);
                write_string(prefix, out);
                out.push(b'}');
            }
            _ if change.table().is_some_and(|table| table.is_key_unknown()) => {}
            _ if record.keyed_table().is_none() => out.extend_from_slice(b"null"),
            (_, Some(after)) => self.write_row(Some(key_of(after)), out),
            (_, None) => self.write_row(record.before().map(key_of), out),
        }
    }

    /// Rebuilds the text that a transaction's records share, if `event` is in a new transaction.
    fn begin(&mut self, event: &Event<'_>) {
        let Id { tag, mark: Mark { lsn, .. } } = event.id;
        if self.transaction.replace((tag, lsn)) == Some((tag, lsn)) {
            return;
        }
        let now = (self.clock)();
        self.head.clear();
        self.head.extend_from_slice(START);
        let _cannot_fail = write!(self.head, "{:08x}", tag.0);
        if let Some(original) = event.replay_of {
            let _cannot_fail = write!(self.head, "{BEFORE_ORIGINAL_COMMIT}{}", original.mark.lsn.0);
        }
        let _cannot_fail = write!(self.head, "{AFTER_TAG}{}{BETWEEN_NUMBERS}", lsn.0);

        let out = &mut self.before_lsn;
        out.clear();
        write_times(event.commit.map_or(now, |commit| commit.time), out);
        out.extend_from_slice(br#"000,"txId":"#);
        let _cannot_fail = serde_json::to_writer(&mut *out, &event.commit.map(|it| it.xid));
        out.extend_from_slice(br#","lsn":"#);

        let out = &mut self.after_lsn;
        out.clear();
        out.extend_from_slice(br#","xmin":null,"origin":"#);
        match event.wal_record.origin {
            None => out.extend_from_slice(br#"null,"origin_lsn":null"#),
            Some(origin) => {
                write_string(origin.name.as_bytes(), out);
                out.extend_from_slice(br#","origin_lsn":"#);
                write_integer(origin.commit_lsn.0, out);
            }
        }

        self.tail.clear();
        self.tail.push(b'"');
        write_times(now, &mut self.tail);
        self.snapshot_table = None;
    }

    fn place_in_snapshot(&mut self, event: &Event<'_>) -> &'static str {
        let Change::Read { table, .. } = event.change else { return "false" };
        match self.snapshot_table.replace(table.oid) {
            _ if event.wal_record.is_backfill => "incremental",
            _ if event.last => "last",
            None => "first",
            Some(previous) if previous != table.oid => "first_in_data_collection",
            Some(_) => "true",
        }
    }

    fn write_row<'a>(
        &self,
        row: Option<impl Iterator<Item = (&'a Column, Cell<'a>)>>,
        out: &mut Vec<u8>,
    ) {
        write_object(row, out, |column, cell, out| value::write(column, cell, self.decimals, out));
    }
}

/// Writes `ts_ms`, `ts_us` and `ts_ns`. The caller must append the last three digits of `ts_ns`.
fn write_times(microseconds: i64, out: &mut Vec<u8>) {
    // Zero would give a `ts_ns` of `0000`, which is not a JSON number.
    let microseconds = microseconds.max(1);
    out.extend_from_slice(br#","ts_ms":"#);
    write_integer(microseconds / 1000, out);
    out.extend_from_slice(br#","ts_us":"#);
    write_integer(microseconds, out);
    out.extend_from_slice(br#","ts_ns":"#);
    write_integer(microseconds, out);
}

/// Reads the text that follows [`START`]. Gives the id of the record's event, and for a replayed
/// record the LSN of the original commit.
pub fn parse_head(text: &[u8]) -> Option<(Id, Option<Lsn>)> {
    let text = text.utf8_chunks().next()?.valid();
    let (version, rest) = text.split_once(AFTER_TAG)?;
    let (tag, original_commit) = match version.split_once(BEFORE_ORIGINAL_COMMIT) {
        Some((tag, commit)) => (tag, Some(Lsn(commit.parse().ok()?))),
        None => (version, None),
    };
    let (lsn, rest) = rest.split_once(BETWEEN_NUMBERS)?;
    let number: u64 = rest.split_once('\\')?.0.parse().ok()?;
    let mark = Mark { lsn: Lsn(lsn.parse().ok()?), seq: number.div_ceil(2) };
    Some((Id { tag: Tag(u32::from_str_radix(tag, 16).ok()?), mark }, original_commit))
}
