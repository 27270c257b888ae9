//! An updated row that lacks TOASTed values, which Postgres omits when they are unchanged.

use std::sync::Arc;

use super::table::{Table, ValueType};
use super::{Cell, Event, filled};

/// What is needed to read a row's unsent values from the source.
#[derive(Debug)]
pub struct IncompleteRow {
    pub table: Arc<Table>,
    /// The transaction that wrote the row.
    pub xid: Option<u32>,
    /// Each key column's index in the table, and its text. Empty if the event lacks a whole key.
    pub key: Vec<(usize, Vec<u8>)>,
    /// The indexes of the columns that were not sent.
    pub unchanged: Vec<usize>,
}

/// What the source has now for one unchanged column.
#[derive(Clone)]
pub enum PresentValue {
    Null,
    /// The column's present type, and the text that the stream would give.
    Text(ValueType, Vec<u8>),
    /// Why the value cannot be read, as a clause such as "the row has gone".
    Unknown(&'static str),
}

impl IncompleteRow {
    /// `None` if the event lacks no value.
    pub fn of(event: &Event<'_>) -> Option<Self> {
        let (old, new) = event.change.rows();
        let new = new.filter(|new| new.has_unchanged())?;
        let table = event.change.table()?;
        let mut key = Vec::new();
        let mut has_whole_key = !table.partial_key;
        let mut unchanged = Vec::new();
        for (index, (column, cell)) in table.columns.iter().zip(filled(new, old)).enumerate() {
            match cell {
                Cell::Text(text) if column.key => key.push((index, text.to_vec())),
                Cell::Null | Cell::Unchanged if column.key => has_whole_key = false,
                _ => {}
            }
            if cell == Cell::Unchanged {
                unchanged.push(index);
            }
        }
        if !has_whole_key {
            key.clear();
        }
        let xid = event.commit.map(|commit| commit.xid);
        (!unchanged.is_empty()).then(|| IncompleteRow { table: table.clone(), xid, key, unchanged })
    }
}
