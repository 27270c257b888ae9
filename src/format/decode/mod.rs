//! An event's JSON, read back: the inverse of [`json`](super::json).
//!
//! A line does not give its columns' types, so each value stays JSON text, in a column of type
//! JSON. Sinks and templates then see the same values as in the original event.

mod record;

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::de::{self, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use crate::error::{Error, Result};
use crate::model::id::Id;
use crate::model::table::{Column, Name, Table, ValueType};
use crate::model::{Cell, Change, Commit, Old, ReplicationOrigin, Tuple, WalRecord};
use crate::protocol::Cursor;
use crate::protocol::lsn::Lsn;
use crate::protocol::pgoutput::Attribute;
pub use record::is_debezium_record;

/// Postgres's own limit.
const MOST_COLUMNS: usize = 1600;
/// The parser's error may quote a value, so it is cut to this length.
const LONGEST_CAUSE: usize = 200;

#[derive(Deserialize)]
pub struct Line<'a> {
    pub id: Id,
    pub replay_of: Option<Id>,
    pub op: Op,
    pub schema: Option<String>,
    pub table: Option<String>,
    #[serde(borrow)]
    pub key: Option<JsonRow<'a>>,
    /// A Debezium record that came without its key.
    #[serde(skip)]
    is_key_unknown: bool,
    #[serde(borrow)]
    pub before: Option<JsonRow<'a>>,
    #[serde(borrow)]
    pub after: Option<JsonRow<'a>>,
    #[serde(default)]
    pub unchanged: Vec<String>,
    pub prefix: Option<String>,
    pub content: Option<String>,
    pub content_base64: Option<String>,
    xid: Option<u32>,
    pub committed_at: Option<String>,
    pub last: bool,
    /// In a dead letter (a rejected event that was set aside), its route, if the line names it.
    pub route: Option<String>,
    /// Only Debezium's format reads and writes `change_lsn` and `origin`.
    #[serde(skip)]
    change_lsn: u64,
    #[serde(skip)]
    origin: Option<ReplicationOrigin>,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Op {
    Insert,
    Update,
    Delete,
    Truncate,
    Read,
    Message,
}

/// Each column's name and value, in their order.
pub struct JsonRow<'a>(pub Vec<(Cow<'a, str>, &'a RawValue)>);

impl<'a> Line<'a> {
    pub fn parse(text: &'a [u8]) -> Result<Self> {
        if is_debezium_record(text) { record::parse(text) } else { from_json(text) }
    }

    /// The id under which the event was first sent, before any replay.
    pub fn first_id(&self) -> Id {
        self.replay_of.unwrap_or(self.id)
    }

    pub fn wal_record(&self) -> WalRecord<'_> {
        WalRecord { origin: self.origin.as_ref(), ..WalRecord::at(Lsn(self.change_lsn)) }
    }

    pub fn commit(&self) -> Result<Option<Commit>> {
        let time = self.committed_at.as_deref().map(str::parse::<jiff::Timestamp>);
        match (self.xid, time) {
            (Some(xid), Some(Ok(time))) => Ok(Some(Commit { xid, time: time.as_microsecond() })),
            (None, None) => Ok(None),
            _ => Err(Error::fatal("its xid and committed_at are not a number and a time")),
        }
    }

    /// Each column's name, and its place in the key: first the row's columns, then `unchanged`.
    fn columns(&self) -> impl Iterator<Item = (&str, Option<usize>)> + Clone {
        let row = self.after.as_ref().or(self.before.as_ref());
        let names = row.into_iter().flat_map(JsonRow::names);
        let place = |name| self.key.as_ref()?.names().position(|known| known == name);
        names.chain(self.unchanged.iter().map(String::as_str)).map(move |name| (name, place(name)))
    }

    /// Refuses a column that is in `key` or `before` but not in the row, since it would be lost.
    fn refuse_stray_columns(&self) -> Result<()> {
        if self.unchanged.len() > MOST_COLUMNS {
            return Err(Error::fatal(format!("it has over {MOST_COLUMNS} columns")));
        }
        let Some(row) = self.after.as_ref().or(self.before.as_ref()) else { return Ok(()) };
        let mut names = [&self.key, &self.before].into_iter().flatten().flat_map(JsonRow::names);
        names.find(|name| row.get(name).is_none()).map_or(Ok(()), |name| {
            Err(Error::fatal(format!(
                "the column {name:.64} is in its key or before, but not in its row"
            )))
        })
    }
}

fn from_json<'a, T: Deserialize<'a>>(text: &'a [u8]) -> Result<T> {
    if !text.trim_ascii_start().starts_with(b"{") {
        return Err(Error::fatal("it is no JSON object"));
    }
    serde_json::from_slice(text).map_err(|error| {
        let cause = error.to_string();
        let cause = cause.rsplit_once(" at line ").map_or(&*cause, |(cause, _)| cause);
        Error::fatal(if error.is_eof() {
            "it ends too soon".to_owned()
        } else {
            format!("{cause:.LONGEST_CAUSE$}, at byte {}", error.column())
        })
    })
}

impl<'a> JsonRow<'a> {
    pub fn get(&self, name: &str) -> Option<&'a str> {
        self.0.iter().find(|(known, _)| known == name).map(|(_, value)| value.get())
    }

    fn names(&self) -> impl Iterator<Item = &str> + Clone {
        self.0.iter().map(|(name, _)| &**name)
    }

    /// Writes the row in pgoutput's layout. A column that the row lacks counts as unchanged.
    fn write_tuple<'t>(&self, table: &Table, out: &'t mut Vec<u8>) -> Result<Tuple<'t>> {
        out.clear();
        out.extend((table.columns.len() as u16).to_be_bytes());
        for (place, column) in table.columns.iter().enumerate() {
            let in_place = self.0.get(place).filter(|(name, _)| *name == column.name);
            let cell =
                match in_place.map(|(_, value)| value.get()).or_else(|| self.get(&column.name)) {
                    None => Cell::Unchanged,
                    Some("null") => Cell::Null,
                    Some(json) => Cell::Text(json.as_bytes()),
                };
            cell.write(out, |json, out| out.extend_from_slice(json));
        }
        Tuple::parse(&mut Cursor(out))
    }
}

impl<'de: 'a, 'a> Deserialize<'de> for JsonRow<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(RowVisitor)
    }
}

struct RowVisitor;

impl<'de> Visitor<'de> for RowVisitor {
    type Value = JsonRow<'de>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a row")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<JsonRow<'de>, A::Error> {
        /// Serde lets a `Cow` borrow only as the field of a struct.
        #[derive(Deserialize)]
        struct Borrowed<'a>(#[serde(borrow)] Cow<'a, str>);

        let mut columns = Vec::new();
        while let Some((Borrowed(name), value)) = map.next_entry()? {
            if columns.len() == MOST_COLUMNS {
                return Err(de::Error::custom(format!("it has over {MOST_COLUMNS} columns")));
            }
            columns.push((name, value));
        }
        Ok(JsonRow(columns))
    }
}

/// Turns lines into changes. Lines with the same table and columns share one `Table`, so that a
/// long transaction holds few of them.
#[derive(Default)]
pub struct Decoder {
    /// The most recently used table is last.
    tables: Vec<Arc<Table>>,
    old: Vec<u8>,
    new: Vec<u8>,
}

impl Decoder {
    const MOST_TABLES: usize = 1000;

    pub fn change<'a>(&'a mut self, line: &'a Line<'_>) -> Result<Change<'a>> {
        if line.id.mark.seq == 0 {
            return Err(Error::fatal("its id ends in 0"));
        }
        if line.op == Op::Message {
            return self.message(line);
        }
        line.refuse_stray_columns()?;
        self.find_table(line)?;
        let table = &self.tables[self.tables.len() - 1];
        let old = line.before.as_ref().map(|row| row.write_tuple(table, &mut self.old));
        let old = old.transpose()?.map(|tuple| Old { tuple, whole: true });
        let new = line.after.as_ref().map(|row| row.write_tuple(table, &mut self.new));
        Ok(match (line.op, old, new.transpose()?) {
            (Op::Insert, None, Some(new)) => Change::Insert { table, new },
            (Op::Read, None, Some(new)) => Change::Read { table, new },
            (Op::Update, old, Some(new)) => Change::Update { table, old, new },
            (Op::Delete, Some(old), None) => Change::Delete { table, old },
            (Op::Truncate, None, None) => Change::Truncate { table },
            _ => return Err(Error::fatal("its before and after do not fit its op")),
        })
    }

    fn message<'a>(&'a mut self, line: &'a Line<'_>) -> Result<Change<'a>> {
        let damaged = || Error::fatal("a message needs a prefix and its content");
        let prefix = line.prefix.as_ref().filter(|it| !it.contains('\0')).ok_or_else(damaged)?;
        let content = match (&line.content, &line.content_base64) {
            (Some(text), None) => text.as_bytes(),
            (None, Some(encoded)) => {
                self.new = STANDARD.decode(encoded).map_err(|_| damaged())?;
                &self.new
            }
            _ => return Err(damaged()),
        };
        Ok(Change::Message { prefix: prefix.as_bytes(), content })
    }

    /// Moves the line's table to the end of `tables`, or adds it there.
    fn find_table(&mut self, line: &Line<'_>) -> Result<()> {
        let (Some(schema), Some(table)) = (&line.schema, &line.table) else {
            return Err(Error::fatal("it names no schema and table"));
        };
        let fits = |known: &Arc<Table>| {
            (&known.name.schema, &known.name.table) == (schema, table)
                && known.partial_key == line.is_key_unknown
                && known
                    .columns
                    .iter()
                    .map(|it| (&*it.name, it.key.then_some(it.place_in_key)))
                    .eq(line.columns())
        };
        if let Some(place) = self.tables.iter().rposition(fits) {
            self.tables[place..].rotate_left(1);
            return Ok(());
        }
        if self.tables.len() == Decoder::MOST_TABLES {
            self.tables.remove(0);
        }
        let column = |(name, place): (&str, Option<usize>)| {
            let (name, identity) = (name.to_owned(), place.is_some());
            let attribute = Attribute { name, identity, type_oid: 0, type_modifier: -1 };
            let column = Column::new(attribute, ValueType::Json, Default::default());
            Column { place_in_key: place.unwrap_or_default(), ..column }
        };
        let name = Name { schema: schema.clone(), table: table.clone() };
        let columns = line.columns().map(column).collect();
        self.tables.push(Arc::new(Table {
            oid: 0,
            name,
            identity_full: true,
            partial_key: line.is_key_unknown,
            deferrable_key: false,
            columns,
        }));
        Ok(())
    }
}
