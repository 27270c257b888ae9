//! One change to the workload's tables, read either from walstep's JSON or from `test_decoding`.
//!
//! The second reading is the truth. It shares no code with walstep, and not even its plugin.

use postgres::fallible_iterator::FallibleIterator;
use serde_json::Value;

use crate::support::{Db, lsn};

#[derive(Clone, Debug, PartialEq)]
pub struct Event {
    pub lsn: u64,
    pub seq: u64,
    pub last: bool,
    pub xid: u64,
    pub op: String,
    pub table: String,
    /// The old key, of a delete or of an update that changes it.
    pub before: Option<i64>,
    pub after: Option<Row>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Row {
    pub id: i64,
    pub token: i64,
    /// Folded. `None` if it is a large value that an update left unchanged.
    pub note: Option<String>,
}

/// Renders a notification that [`Event::from_json`] can read, and that fits in ntfy's limit.
/// It leaves an unchanged note unread, since the judge knows only what the WAL holds.
pub const TEMPLATE: &str = "{{ {'id': id, 'lsn': lsn, 'seq': seq, 'last': last, 'xid': xid, \
    'op': op, 'table': table, 'before': before, 'after': after and {'id': after.id, \
    'token': after.token, 'note': after.note[:8] ~ '*' ~ (after.note | length) \
    if 'note' not in unchanged else none}} | tojson }}";

/// The workload's notes are eight characters over and over. Such a one becomes `0123abcd*8000`.
pub fn fold(note: &str) -> String {
    match note.get(..8) {
        Some(unit) if note == unit.repeat(note.len() / 8) => format!("{unit}*{}", note.len()),
        _ => note.into(),
    }
}

impl Event {
    pub fn from_json(json: &Value) -> Option<Self> {
        let after = match &json["after"] {
            Value::Null => None,
            row => Some(Row {
                id: row["id"].as_i64()?,
                token: row["token"].as_i64()?,
                note: row["note"].as_str().map(fold),
            }),
        };
        Some(Self {
            lsn: lsn(json["lsn"].as_str()?),
            seq: json["seq"].as_u64()?,
            last: json["last"].as_bool()?,
            xid: json["xid"].as_u64().unwrap_or_default(),
            op: json["op"].as_str()?.into(),
            table: json["table"].as_str()?.into(),
            before: json["before"]["id"].as_i64(),
            after,
        })
    }

    /// Reads a line such as `table public.stock: DELETE: id[bigint]:7`, short of its commit.
    fn from_test_decoding(line: &str) -> Option<Self> {
        let (table, rest) = line.strip_prefix("table public.")?.split_once(": ")?;
        let (op, columns) = rest.split_once(": ")?;
        let values = columns.split(' ').filter_map(|word| Some(word.split_once("]:")?.1));
        let values: Vec<_> = values.collect();
        let (before, after) = values.split_at(values.len() % 3);
        let after = match after {
            [id, token, note] => Some(Row {
                id: id.parse().ok()?,
                token: token.parse().ok()?,
                note: (*note != "unchanged-toast-datum").then(|| fold(note.trim_matches('\''))),
            }),
            _ => None,
        };
        let before = before.first().map(|id| id.parse()).transpose().ok()?;
        let op = op.to_lowercase();
        let table = table.into();
        Some(Self { lsn: 0, seq: 0, last: false, xid: 0, op, table, before, after })
    }
}

pub fn start_recording(source: &Db) {
    source.sql("SELECT pg_create_logical_replication_slot('judge', 'test_decoding')");
}

/// All that was committed since [`start_recording`], in commit order, but for the copies' own tables.
pub fn truth(source: &Db) -> Vec<Event> {
    const PASSED_OVER: [&str; 4] =
        ["BEGIN ", "message: ", "table public.parts:", "table public.shelf:"];
    let query = "SELECT lsn::text, data FROM pg_logical_slot_peek_changes('judge', NULL, NULL)";
    let mut session = source.session();
    let mut lines = session.0.query_raw(query, [0; 0]).unwrap();
    let mut committed = Vec::new();
    let mut open = Vec::<Event>::new();
    while let Some(row) = lines.next().unwrap() {
        let line: &str = row.get(1);
        if let Some(xid) = line.strip_prefix("COMMIT ") {
            // A COMMIT line's position is the end of the commit record.
            let lsn = lsn(row.get(0));
            let xid = xid.parse().unwrap();
            let count = open.len() as u64;
            let place = |(seq, event)| Event { lsn, xid, seq, last: seq == count, ..event };
            committed.extend((1..).zip(open.drain(..)).map(place));
        } else if !PASSED_OVER.iter().any(|start| line.starts_with(start)) {
            open.push(Event::from_test_decoding(line).unwrap_or_else(|| panic!("{line:.200}")));
        }
    }
    committed
}
