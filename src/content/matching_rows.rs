//! `--rows`: turns a table's changes into those of the rows for which an expression holds.
//!
//! A receiver that applies them holds exactly the matching rows. Whether the receiver has a row is
//! not known, so every update that does not match is a delete. Only the key is shown of a row
//! that does not match, or may not. A change stays one event or none, so no id shifts.

use crate::error::{Error, Kind, Result};
use crate::format::row;
use crate::model::definition::Definition;
use crate::model::table::{Name, Table};
use crate::model::{Cell, Change, Event, Old, Tuple, filled};
use crate::pg::quote;
use crate::protocol::Cursor;
use crate::source::table_checks;
use crate::template::{Context, Template};

pub struct MatchingRows(pub Template);

impl MatchingRows {
    /// What the receiver must get for the event, if anything. `buffer` holds any rewritten rows.
    pub fn apply<'a>(
        &self,
        event: &Event<'a>,
        buffer: &'a mut Vec<u8>,
    ) -> Result<Option<Change<'a>>> {
        let change = event.change;
        let (old, new) = change.rows();
        let (Some(table), Some(oldest)) = (change.table(), old.map(|old| old.tuple).or(new)) else {
            return Ok(Some(change));
        };
        if table.partial_key || !table.columns.iter().any(|column| column.key) {
            return Err(Error::rejected(no_key(&[&table.name])).fix(advise_key(&table.name)));
        }
        if table.deferrable_key {
            return Err(
                Error::rejected(shared_key(&[&table.name])).fix(advise_immediate(&table.name))
            );
        }
        let new_matches = self.holds(event, change)? == Some(true);
        if matches!(change, Change::Insert { .. } | Change::Read { .. }) {
            return Ok(new_matches.then_some(change));
        }
        let new = new.filter(|_| new_matches);
        if new.is_some() && old.is_none() {
            return Ok(Some(change));
        }
        if let Some(old) = old.filter(|old| old.whole)
            && self.surely_holds(event, Change::Read { table, new: old.tuple })?
        {
            return Ok(Some(if new.is_some() { change } else { Change::Delete { table, old } }));
        }
        buffer.clear();
        write_key(table, oldest, buffer)?;
        if let Some(new) = new {
            // The new row takes its unchanged values from the old row, before that is cut.
            buffer.extend(new.encoded().0);
            filled(new, old).for_each(|cell| cell.append_to(buffer));
        }
        let cursor = &mut Cursor(buffer);
        let old = Old { tuple: Tuple::parse(cursor)?, whole: false };
        Ok(Some(match new {
            Some(_) => Change::Update { table, old: Some(old), new: Tuple::parse(cursor)? },
            None => Change::Delete { table, old },
        }))
    }

    /// Whether the new row fails to match whatever its unchanged values are, so that these need not
    /// be read. A lookup might answer otherwise when it is asked again.
    pub fn rules_out(&self, event: &Event<'_>) -> bool {
        self.0.calls.is_empty() && matches!(self.holds(event, event.change), Ok(Some(false)))
    }

    /// `None` if the change has no new row, or lacks a value that the expression may read.
    fn holds(&self, event: &Event<'_>, change: Change<'_>) -> Result<Option<bool>> {
        let unknown = row::unchanged(change).unwrap_or_default();
        if change.rows().1.is_none() || unknown.iter().any(|it| self.0.uses.may_read_row(&it.name))
        {
            return Ok(None);
        }
        self.0.holds(&Context::Row(Event { change, ..*event })).map(Some)
    }

    /// The indexes of the table's columns that the expression may read.
    pub fn columns_read(&self, table: &Table) -> impl Iterator<Item = usize> {
        (0..table.columns.len())
            .filter(|&index| self.0.uses.may_read_row(&table.columns[index].name))
    }

    /// Judges an earlier or a later version of the event's row. A failure on that version is no
    /// fault of this event, and counts as no match.
    pub fn surely_holds(&self, event: &Event<'_>, version: Change<'_>) -> Result<bool> {
        match self.holds(event, version) {
            Err(error) if error.kind() == Kind::Rejected => Ok(false),
            holds => Ok(holds? == Some(true)),
        }
    }
}

/// Appends the row as Postgres logs an old key: with null in every other column.
fn write_key(table: &Table, row: Tuple<'_>, out: &mut Vec<u8>) -> Result<()> {
    out.extend(row.encoded().0);
    for (column, cell) in table.columns.iter().zip(row.cells()) {
        match cell {
            _ if !column.key => Cell::Null.append_to(out),
            Cell::Text(_) => cell.append_to(out),
            Cell::Null | Cell::Unchanged => {
                let cause = format!("--rows needs the old key of a row of {}", table.name);
                return Err(Error::rejected(format!("{cause}, which Postgres did not log"))
                    .fix("Give each partition the replica identity of its table"));
            }
        }
    }
    Ok(())
}

/// Refuses the published tables whose events would have no key or a deferrable one, unless `--when` drops them all.
pub fn check(published: &[Definition], is_ignored: impl Fn(&Name) -> bool) -> Result<()> {
    let tables = || published.iter().filter(|table| !is_ignored(&table.name));
    // A partitioned table counts as FULL here if any partition is, and its own identity may differ.
    let is_deferrable = |it: &&Definition| it.identity.is_empty() && it.has_deferrable_event_key();
    let deferrable = Vec::from_iter(tables().filter(is_deferrable).map(|table| &table.name));
    if let Some(first) = deferrable.first() {
        return Err(Error::usage(shared_key(&deferrable)).fix(advise_immediate(first)));
    }
    let keyless: Vec<_> = tables().filter(|table| !table.has_whole_event_key()).collect();
    let Some(first) = keyless.first() else { return Ok(()) };
    let names: Vec<_> = keyless.iter().map(|table| &table.name).collect();
    let fix = match first.event_key() {
        [] => advise_key(&first.name),
        key => {
            format!("Publish {} of {}, or {}", key.join(", "), first.name, leave_out(&first.name))
        }
    };
    Err(Error::usage(no_key(&names)).fix(fix))
}

fn no_key(tables: &[&Name]) -> String {
    let tables = table_checks::listed(tables);
    format!("--rows deletes a row by its key, and the events of {tables} have no key")
}

fn advise_key(table: &Name) -> String {
    format!("Give {table} a primary key, or {}", leave_out(table))
}

fn shared_key(tables: &[&Name]) -> String {
    format!(
        "--rows deletes a row by its key, and the key of {} is deferrable, so two rows may share it",
        table_checks::listed(tables)
    )
}

/// The stream may still hold changes from the time when the key was deferrable, hence the backfill.
fn advise_immediate(table: &Name) -> String {
    format!(
        "Give {table} and any partitions a primary key that is not deferrable and run \
         `walstep backfill {}`, or {}",
        table.flag(),
        leave_out(table)
    )
}

fn leave_out(table: &Name) -> String {
    let condition = format!("table != {}", serde_json::Value::from(&*table.table));
    format!("leave the table out of this route with --when {}", quote::shell_word(&condition))
}
