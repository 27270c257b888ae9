//! Which columns an event shows as its `key`, `before`, `after` and `unchanged`.
//!
//! The JSON and the templates both use these functions, so they cannot disagree.

use crate::model::table::Column;
use crate::model::{Cell, Change, filled};

/// The columns that a row shows, each with its text, or `None` for null.
pub trait Row<'a>: Iterator<Item = (&'a Column, Option<&'a [u8]>)> {}

impl<'a, T: Iterator<Item = (&'a Column, Option<&'a [u8]>)>> Row<'a> for T {}

/// The key of the new row, or else of the deleted row. `None` if a column of the key is missing.
pub fn key(change: Change<'_>) -> Option<impl Row<'_>> {
    let columns = &change.table().filter(|table| !table.partial_key)?.columns;
    let (old, new) = change.rows();
    let cells = filled(new.or(old.map(|old| old.tuple))?, old);
    let key = columns.iter().zip(cells).filter(|(column, _)| column.key);
    columns.iter().any(|column| column.key).then(|| key.filter_map(shown))
}

pub fn before(change: Change<'_>) -> Option<impl Row<'_>> {
    let columns = &change.table()?.columns;
    let old = change.rows().0?;
    // Postgres sends null for a column that it did not log, and a logged key column is never null.
    // `Column::key` would be wrong here: a partition may log other columns than its root's key.
    let sent = move |(_, cell): &(&Column, Cell<'_>)| old.whole || *cell != Cell::Null;
    Some(columns.iter().zip(old.tuple.cells()).filter(sent).filter_map(shown))
}

pub fn after(change: Change<'_>) -> Option<impl Row<'_>> {
    let (old, new) = change.rows();
    Some(change.table()?.columns.iter().zip(filled(new?, old)).filter_map(shown))
}

/// The columns that `after` lacks, if any: TOAST values that the update did not change.
pub fn unchanged(change: Change<'_>) -> Option<Vec<&Column>> {
    let (old, new) = change.rows();
    let new = new.filter(|new| new.has_unchanged())?;
    let cells = change.table()?.columns.iter().zip(filled(new, old));
    let columns: Vec<_> =
        cells.filter_map(|(column, cell)| (cell == Cell::Unchanged).then_some(column)).collect();
    (!columns.is_empty()).then_some(columns)
}

fn shown<'a>((column, cell): (&'a Column, Cell<'a>)) -> Option<(&'a Column, Option<&'a [u8]>)> {
    match cell {
        Cell::Text(text) => Some((column, Some(text))),
        Cell::Null => Some((column, None)),
        Cell::Unchanged => None,
    }
}
