//! Decides what to do about two catalogs. Nothing here talks to a server.

use std::collections::{HashMap, HashSet};

use super::source_tables::Reload;
use super::state::{Entry, State};
use super::target_table::TargetTable;
use crate::error::{Error, Result};
use crate::model::definition::Definition;
use crate::model::table::Name;

#[cfg(test)]
mod tests;

pub struct Catalogs<'a> {
    pub stream: &'a str,
    /// Changes were lost, while the stream had this name.
    pub gap: Option<&'a str>,
    pub reload: &'a Reload,
    pub published: &'a [&'a Definition],
    /// What the copy has recorded, for other streams too.
    pub entries: &'a HashMap<Name, Entry>,
    pub target: &'a HashMap<Name, TargetTable>,
    /// The tables that hold rows, among those where [`rows_matter`].
    pub occupied: &'a HashSet<Name>,
}

/// The entries that must change.
pub type Changes = HashMap<Name, Entry>;

/// Whether the decision about a table depends on its being empty.
pub fn rows_matter(entry: Option<&Entry>, table: &TargetTable) -> bool {
    entry.is_none_or(|entry| entry.state == State::New || entry.copy_oid != Some(table.oid))
}

pub fn compare(catalogs: &Catalogs<'_>) -> Result<Changes> {
    let names: HashSet<_> = catalogs.published.iter().map(|table| &table.name).collect();
    let mut entries = catalogs.entries.clone();
    for (name, entry) in &mut entries {
        if catalogs.gap.is_some_and(|former| [catalogs.stream, former].contains(&&*entry.stream)) {
            entry.stream = catalogs.stream.to_owned();
            entry.stop_following();
        }
        if entry.stream == catalogs.stream && !names.contains(name) {
            unpublish(entry, catalogs.target.get(name));
        }
    }
    for table in catalogs.published {
        let entry = assess(catalogs, table, entries.remove(&table.name))?;
        entries.insert(table.name.clone(), entry);
    }
    entries.retain(|name, entry| catalogs.entries.get(name) != Some(entry));
    Ok(entries)
}

/// A table that is published no longer stays loaded, as its backlog may still arrive, unless the
/// copy could not take that. Without its membership, it will count as outdated if it returns.
fn unpublish(entry: &mut Entry, existing: Option<&TargetTable>) {
    let Some(loaded) = &mut entry.definition else { return };
    loaded.membership.clear();
    if !existing.is_some_and(|existing| existing.has_columns_of(loaded)) {
        entry.stop_following();
    }
}

/// The entry that a published table should have.
fn assess(catalogs: &Catalogs<'_>, table: &Definition, entry: Option<Entry>) -> Result<Entry> {
    let name = &table.name;
    let entry = entry.unwrap_or_else(|| Entry::new(catalogs.stream));
    let existing = catalogs.target.get(name);
    let copy_oid = existing.map(|existing| existing.oid);
    let occupied = catalogs.occupied.contains(name);
    let state = match (entry.state, existing, &entry.definition) {
        _ if catalogs.reload.names(name) => State::Stale,
        (State::Stale | State::Loaded, Some(_), _) if entry.stream != catalogs.stream => {
            return Err(fed_by_another(name, &entry.stream));
        }
        (State::New, ..) if occupied => return Err(foreign_rows(name)),
        (State::New, ..) | (_, None, _) => State::New,
        (State::Loaded, Some(existing), Some(loaded))
            if !catalogs.reload.includes(name)
                && !table.outdates(loaded)
                && existing.has_columns_of(table)
                // Dumping and restoring the copy also gives a new OID, but keeps the rows.
                && (entry.copy_oid == copy_oid || occupied) =>
        {
            State::Loaded
        }
        (State::Stale | State::Loaded, ..) => State::Stale,
    };
    Ok(Entry { stream: catalogs.stream.to_owned(), state, copy_oid, ..entry })
}

pub fn foreign_rows(name: &Name) -> Error {
    Error::fatal(format!("{name} holds rows that walstep did not load"))
        .fix(format!("To replace them, run `walstep snapshot {}`", name.flag()))
}

fn fed_by_another(name: &Name, stream: &str) -> Error {
    Error::fatal(format!("{name} is fed by another stream, {stream}")).fix(format!(
        "Check --source and --slot. To replace its rows with this source's, run \
         `walstep snapshot {}`",
        name.flag()
    ))
}
