//! Completes rows with the large values that Postgres left out as unchanged, many rows to a query.
//!
//! Rows are queued ahead of their turn, by their keys alone. When a row's turn comes, it is read
//! together with the later rows of its table, as far as a fixed number of bytes allows. The rows
//! have already lost their excluded columns, so those are never asked for.
//!
//! The values are the present ones. So under `--rows`, the columns that the expression reads are
//! read with them, and a row that no longer matches gives no value. Its delete is still to come.

use std::collections::VecDeque;

use postgres::error::SqlState;

use super::lookups::Lookups;
use super::matching_rows::MatchingRows;
use crate::error::{Error, Result};
use crate::format::value;
use crate::model::id::Mark;
use crate::model::table::{Column, ValueType};
use crate::model::unchanged::{IncompleteRow, PresentValue};
use crate::model::{Cell, Change, Event, Tuple, filled};
use crate::protocol::Cursor;

const MOST_QUEUED: usize = 500;
const MOST_KEY_BYTES: usize = 256 << 10;
/// The values that wait for their turn take about this much at most, beside the largest row.
const MOST_VALUE_BYTES: usize = 2 << 20;

const FORBIDDEN: &str = "the role may not read it";
const NO_MATCH: &str = "the row no longer matches --rows";
const OTHER_TYPE: &str = "a migration has changed the column's type";

/// The incomplete rows whose turn has yet to come, in the order of their events.
#[derive(Default)]
pub struct RowQueue {
    rows: VecDeque<QueuedRow>,
    key_bytes: usize,
    value_bytes: usize,
}

struct QueuedRow {
    mark: Mark,
    row: IncompleteRow,
    /// Once they have been read: one for each unchanged column, and then one for each other column
    /// that `--rows` reads.
    values: Option<Vec<PresentValue>>,
}

/// A change with the values that could be read.
pub struct Completed<'a> {
    pub change: Change<'a>,
    /// The first column that is still unchanged, and why.
    pub missing: Option<(&'a str, &'static str)>,
}

impl RowQueue {
    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.rows.len() >= MOST_QUEUED || self.key_bytes >= MOST_KEY_BYTES
    }

    pub fn push(&mut self, mark: Mark, row: IncompleteRow) {
        self.key_bytes += key_size(&row);
        self.rows.push_back(QueuedRow { mark, row, values: None });
    }

    /// Completes the event's row, if that row is the next in the queue. `buffer` holds the new row.
    /// If `is_optional`, a row that the role may not read stays as it is, and is no rejection.
    pub fn complete<'a>(
        &mut self,
        event: &Event<'a>,
        lookups: &Lookups,
        matching: Option<&MatchingRows>,
        is_optional: bool,
        buffer: &'a mut Vec<u8>,
    ) -> Result<Completed<'a>> {
        let change = event.change;
        let is_next = self.rows.front().is_some_and(|next| next.mark == event.id.mark);
        let next = if is_next { self.rows.pop_front() } else { None };
        let (Some(next), Some(table), (old, Some(new))) = (next, change.table(), change.rows())
        else {
            return Ok(Completed { change, missing: None });
        };
        self.key_bytes -= key_size(&next.row);
        let unchanged = &next.row.unchanged;
        let mut indexes = unchanged.clone();
        if let Some(matching) = matching {
            indexes.extend(matching.columns_read(table).filter(|index| !unchanged.contains(index)));
        }
        let values = match next.values {
            Some(values) => {
                self.value_bytes -= size(&values);
                values
            }
            None => self.read(&next.row, &indexes, lookups, is_optional)?,
        };
        let text = |(&index, value): (&usize, _)| (index, text_for(&table.columns[index], value));
        let texts: Vec<_> = indexes.iter().zip(values).map(text).collect();
        let mut completed: Vec<_> = filled(new, old).collect();
        let mut present = completed.clone();
        let mut missing = None;
        for (index, text) in &texts {
            let is_unchanged = completed[*index] == Cell::Unchanged;
            match text {
                Ok(text) => present[*index] = text.as_deref().map_or(Cell::Null, Cell::Text),
                Err(cause) if is_unchanged => missing = missing.or(Some((*index, *cause))),
                Err(_) => {}
            }
            if is_unchanged {
                completed[*index] = present[*index];
            }
        }
        let named = |(index, cause): (usize, _)| (&*table.columns[index].name, cause);
        if let Some(matching) = matching.filter(|_| present != completed) {
            let present = Change::Read { table, new: write_row(&present, buffer)? };
            if !matching.surely_holds(event, present)? {
                let missing = unchanged.first().map(|&index| named((index, NO_MATCH)));
                return Ok(Completed { change, missing });
            }
        }
        let missing = missing.map(named);
        let new = write_row(&completed, buffer)?;
        let change = match change {
            Change::Update { .. } => Change::Update { table, old, new },
            Change::Read { .. } => Change::Read { table, new },
            _ => Change::Insert { table, new },
        };
        Ok(Completed { change, missing })
    }

    /// Gives the values of `first`, and keeps those of the queued rows that were read with it.
    fn read(
        &mut self,
        first: &IncompleteRow,
        indexes: &[usize],
        lookups: &Lookups,
        is_optional: bool,
    ) -> Result<Vec<PresentValue>> {
        let is_alike = |queued: &&mut QueuedRow| {
            let QueuedRow { row, values, .. } = queued;
            values.is_none() && row.unchanged == first.unchanged && row.table == first.table
        };
        let alike: Vec<_> = self.rows.iter_mut().filter(is_alike).collect();
        let rows: Vec<_> = [first].into_iter().chain(alike.iter().map(|it| &it.row)).collect();
        // Half of what is free, so that the rows of other tables find room too.
        let budget = MOST_VALUE_BYTES.saturating_sub(self.value_bytes) / 2;
        let is_forbidden = |it: &Error| it.sqlstate() == Some(&SqlState::INSUFFICIENT_PRIVILEGE);
        let mut read = match lookups.read_rows(&rows, indexes, budget) {
            Err(error) if is_optional && is_forbidden(&error) => {
                vec![vec![PresentValue::Unknown(FORBIDDEN); indexes.len()]; rows.len()]
            }
            read => read?,
        }
        .into_iter();
        let own = read.next().unwrap_or_default();
        for (queued, values) in alike.into_iter().zip(read) {
            self.value_bytes += size(&values);
            queued.values = Some(values);
        }
        Ok(own)
    }
}

fn write_row<'a>(cells: &[Cell<'_>], buffer: &'a mut Vec<u8>) -> Result<Tuple<'a>> {
    buffer.clear();
    Tuple::write(cells.len(), cells.iter().copied(), buffer);
    Tuple::parse(&mut Cursor(buffer))
}

/// The value as text of the event's own column, whose type may not be the present one. A column
/// from a replayed file holds JSON.
fn text_for(column: &Column, present: PresentValue) -> Result<Option<Vec<u8>>, &'static str> {
    match present {
        PresentValue::Null => Ok(None),
        PresentValue::Unknown(cause) => Err(cause),
        PresentValue::Text(format, text) => match &column.format {
            ValueType::Text => Ok(Some(text)),
            same if *same == format => Ok(Some(text)),
            ValueType::Json => {
                let mut json = Vec::new();
                value::write(&format, &text, &mut json);
                Ok(Some(json))
            }
            _ => Err(OTHER_TYPE),
        },
    }
}

fn key_size(row: &IncompleteRow) -> usize {
    row.key.iter().map(|(_, text)| text.len()).sum()
}

fn size(values: &[PresentValue]) -> usize {
    let size = |value: &PresentValue| match value {
        PresentValue::Text(_, text) => text.len(),
        PresentValue::Null | PresentValue::Unknown(_) => 0,
    };
    values.iter().map(size).sum()
}
