//! Takes a column out of the copy when it becomes hidden, or when the user's own table has it.
//!
//! The column is dropped. If something of the user's depends on it, such as a view, it is emptied
//! instead: the values must go, and the view is not ours to drop. The record's definition hides the
//! column in the same transaction, so a column that comes back is always resynced.

use std::sync::Arc;

use super::{Alteration, Note, PlanInput, Step};
use crate::copy::record::{TableRecord, TableState};
use crate::copy::table::{MOST_LOCKED, TargetTable, ddl};
use crate::error::{Error, Result};
use crate::model::definition::{ColumnDefinition, Definition};
use crate::pg::quote::identifier;
use crate::protocol::lsn::Lsn;

/// One column of each table at a time, since each changes the table's record. A table with rows
/// that the user has yet to give up never gets here, since [`super::tables`] refuses it.
pub fn plan(input: &PlanInput<'_>) -> Result<Vec<Step>> {
    let PlanInput { record, target, .. } = input;
    let mut alterations = Vec::new();
    for table in input.published().filter(|table| !table.hidden.is_empty()) {
        let (Some(entry), Some(existing)) =
            (record.own(&table.name), target.tables.get(&table.name))
        else {
            continue;
        };
        let mut names =
            table.hidden.iter().filter_map(|column| name_in_copy(entry, existing, table, column));
        let is_left =
            |name: &&String| existing.column(name).is_some() && !entry.emptied.contains(name);
        if let Some(name) = names.find(is_left) {
            alterations.push(removal(input, table, entry, existing, name)?);
        }
    }
    alterations.truncate(MOST_LOCKED);
    Ok(Vec::from_iter((!alterations.is_empty()).then_some(Step::Now(alterations))))
}

/// The tables whose [new columns](crate::copy::schema::new_columns) cannot be added yet, each with the
/// position that it waits for.
pub fn with_unproven_defaults<'a>(input: &'a PlanInput<'_>) -> Vec<(&'a Definition, Lsn)> {
    let waiting = |table: &'a Arc<Definition>| {
        let loaded = input.record.following(&table.name)?;
        Some((&**table, input.new_columns.default_waits_for(loaded, table)?))
    };
    input.published().filter_map(waiting).collect()
}

/// The name under which the copy may have a column that `table` hides.
fn name_in_copy<'a>(
    entry: &'a TableRecord,
    existing: &TargetTable,
    table: &Definition,
    column: &'a ColumnDefinition,
) -> Option<&'a String> {
    let Some(loaded) = entry.definition.as_deref().filter(|loaded| loaded.oid == table.oid) else {
        return Some(&column.name);
    };
    if let Some(old) = loaded.numbered(column.number) {
        return Some(&old.name);
    }
    // If the column was taken out of this very table before, a column with its name is the user's own.
    let is_settled = entry.copy_oid == Some(existing.oid) && loaded.hides(column.number);
    let is_anothers =
        loaded.column(&column.name).is_some_and(|old| table.numbered(old.number).is_some());
    (!is_settled && !is_anothers).then_some(&column.name)
}

fn removal(
    input: &PlanInput<'_>,
    table: &Definition,
    entry: &TableRecord,
    existing: &TargetTable,
    name: &str,
) -> Result<Alteration> {
    let column = format!("{}.{}", table.name, identifier(name));
    let mut after = entry.clone();
    if let Some(loaded) = after.definition.as_mut().map(Arc::make_mut) {
        let mut numbers = loaded.hidden_numbers();
        numbers.extend(loaded.column(name).map(|old| old.number));
        loaded.hide(&numbers);
    }
    let vacuum = format!(
        "Its old values stay in the table's files until: VACUUM FULL {};",
        table.name.sql()
    );
    let drop = ddl::drop_column(existing, name);
    let (script, told) = match input.refusal_of(&drop) {
        None => {
            let was_loaded = entry.state != TableState::New;
            let told = format!("{column} is excluded, and was dropped from the copy");
            (drop, (log::Level::Info, if was_loaded { format!("{told}. {vacuum}") } else { told }))
        }
        Some(refusal) => {
            let empty = ddl::empty_column(existing, name);
            let cascade = format!("{} CASCADE;", drop.trim_end_matches(';'));
            // That refusal is not quoted, since it may show a row.
            if input.refusal_of(&empty).is_some() {
                let what = format!("{column} is excluded, and can be neither dropped nor emptied");
                return Err(Error::fatal(what).quoting(refusal).fix(format!(
                    "Drop it in the copy. This also drops all that depends on it: {cascade}"
                )));
            }
            after.emptied.push(name.to_owned());
            let told = format!(
                "{column} is excluded, and was set to null, since it cannot be dropped: {refusal}. \
                 Refresh any materialized view that shows it. {vacuum}"
            );
            (empty, (log::Level::Warn, told))
        }
    };
    let notes = vec![Note::Table(table.name.clone(), after)];
    Ok(Alteration { script, notes, on_success: Some(told), on_refusal: None })
}
