//! Takes each table of the copy to the source's columns: in place, or else by a resync.
//!
//! A table is followed in place only if each difference between two looks at the source is
//! [harmless](super::harmless). Any other is a reason to resync, which writes only the rows that differ.

use std::collections::HashSet;
use std::sync::Arc;

use super::{Alteration, Note, PlanInput, Step, TableResync, harmless};
use crate::copy::record::history::Earlier;
use crate::copy::record::{CopyRecord, TableRecord, TableState};
use crate::copy::schema::catalog::TargetCatalog;
use crate::copy::table::ddl::{self, Dialect, Reason};
use crate::copy::table::{MOST_LOCKED, TargetTable, foreign_rows};
use crate::error::{Error, Result};
use crate::model::definition::Definition;
use crate::model::table::Name;
use crate::protocol::lsn::Lsn;
use crate::protocol::pgoutput::Oid;

/// What becomes of one table.
enum Decision {
    /// Its record stays as it is.
    Keep,
    /// The script takes it to the definition in this record.
    Follow(TableRecord, String),
    /// It awaits a load. The reason is told if it was being followed.
    Load(TableState, Option<Reason>),
}

/// The tables in `postponed`, by their OIDs at the source, are not migrated for now.
pub fn plan(input: &PlanInput<'_>, postponed: &HashSet<Oid>) -> Result<Vec<Step>> {
    let PlanInput { record, target, .. } = input;
    let mut resyncs = Vec::new();
    let mut notes = unpublished(input);
    let mut migrations = Vec::new();
    for table in input.published() {
        let name = table.name.clone();
        let new = TableRecord::new(&record.stream);
        let entry = record.tables.get(&name).unwrap_or(&new);
        match decide(input, table, entry, postponed.contains(&table.oid))? {
            Decision::Keep => {}
            Decision::Follow(after, script) if script.is_empty() => {
                notes.extend((after != *entry).then_some(Note::Table(name, after)));
            }
            Decision::Follow(after, script) => migrations.push(Alteration {
                script,
                on_success: Some((log::Level::Info, format!("{name} was altered in place"))),
                on_refusal: None,
                notes: vec![Note::Table(name, after)],
            }),
            Decision::Load(state, reason) => {
                let copy_oid = target.tables.get(&name).map(|existing| existing.oid);
                let after =
                    TableRecord { stream: record.stream.clone(), state, copy_oid, ..entry.clone() };
                match reason.filter(|_| entry.state == TableState::Loaded) {
                    Some(reason) => resyncs.push(TableResync { name, record: after, reason }),
                    None if record.tables.get(&name) == Some(&after) => {}
                    None => notes.push(Note::Table(name, after)),
                }
            }
        }
    }
    let mut steps = Vec::from_iter(Step::resync(resyncs));
    steps.extend((!notes.is_empty()).then(|| Step::Now(vec![Alteration::of_notes(notes)])));
    while !migrations.is_empty() {
        steps.push(Step::Now(migrations.drain(..migrations.len().min(MOST_LOCKED)).collect()));
    }
    Ok(steps)
}

fn decide(
    input: &PlanInput<'_>,
    table: &Arc<Definition>,
    entry: &TableRecord,
    is_postponed: bool,
) -> Result<Decision> {
    use TableState::{Loaded, New, Stale};
    let PlanInput { look, record, target, requested, .. } = input;
    let name = &table.name;
    let existing = target.tables.get(name);
    let is_occupied = target.facts.occupied.contains(name);
    let stale = |reason: &str| Decision::Load(Stale, Some(reason.to_owned()));
    Ok(match (entry.state, existing, &entry.definition) {
        _ if requested.names(name) => Decision::Load(Stale, None),
        _ if has_foreign_rows(record, target, name)? && !input.takes_over.contains(name) => {
            return Err(foreign_rows(name));
        }
        (New, ..) if is_occupied => Decision::Load(Stale, None),
        (New, ..) | (_, None, _) => Decision::Load(New, Some("the copy lacks it".into())),
        _ if requested.includes(table) => Decision::Load(Stale, None),
        // Dumping and restoring the copy also gives a new OID, but keeps the rows.
        (_, Some(existing), _) if entry.copy_oid != Some(existing.oid) && !is_occupied => {
            stale("it was made anew in the copy")
        }
        (Loaded, ..) if look.unseen.contains(&table.oid) => {
            stale("the catalog does not show yet how it was altered")
        }
        (Loaded, Some(existing), Some(loaded)) => {
            let is_as_recorded = entry.copy_oid == Some(existing.oid) && entry.history.is_empty();
            match harmless::check(loaded, table).err() {
                Some(reason) => stale(reason),
                None if is_postponed => Decision::Keep,
                None if is_as_recorded && loaded == table && existing.has_columns_of(table) => {
                    Decision::Keep
                }
                None => migrate(input, entry, existing, loaded, table)
                    .unwrap_or_else(|reason| stale(&reason)),
            }
        }
        (Stale | Loaded, ..) => Decision::Load(Stale, None),
    })
}

fn migrate(
    input: &PlanInput<'_>,
    entry: &TableRecord,
    existing: &TargetTable,
    loaded: &Definition,
    table: &Arc<Definition>,
) -> std::result::Result<Decision, Reason> {
    let facts = &input.target.facts;
    let dialect = Dialect { mirror: facts.is_mirror, collations: &facts.collations };
    let mut script = ddl::migrate(existing, loaded, table, dialect)?;
    // The source has had to drop these too. Those that it has made again come back with its objects.
    if let Some(drops) = facts.in_the_way.get(&table.name).filter(|_| !script.is_empty()) {
        script.insert_str(0, drops);
    }
    if let Some(cause) = input.refusal_of(&script) {
        return Err(format!("it cannot be altered in place: {cause}"));
    }
    let mut history = entry.history.clone();
    history.retain(|earlier| Some(earlier.until) > input.record.lsn_of(&table.name));
    if loaded.is_altered_in(table) || loaded.partitions != table.partitions {
        history.push(Earlier::of(loaded, input.look.seen_at));
    }
    // A rewrite makes the source forget these defaults, and the backlog may still need them.
    let mut definition = table.clone();
    for (place, column) in table.columns.iter().enumerate() {
        if let Some(old) =
            loaded.numbered(column.number).filter(|old| old.missing != column.missing)
        {
            Arc::make_mut(&mut definition).columns[place].missing.clone_from(&old.missing);
        }
    }
    let filled = entry.filled_parts();
    let parts = table.parts.iter().map(|part| part.oid);
    let new_parts = parts.filter(|oid| !filled.contains(oid));
    let after = TableRecord {
        definition: Some(definition),
        history,
        copy_oid: Some(existing.oid),
        new_parts: if facts.is_mirror { new_parts.collect() } else { Vec::new() },
        ..entry.clone()
    };
    Ok(Decision::Follow(after, script))
}

/// A table that is published no longer stays loaded, as its backlog may still arrive, unless the
/// copy could not take that, or has the table under another name. Without its membership, it will
/// count as outdated if it returns.
fn unpublished(input: &PlanInput<'_>) -> Vec<Note> {
    let PlanInput { look, record, target, busy, .. } = input;
    let names: HashSet<_> = look.tables.iter().map(|table| &table.name).collect();
    let oids: HashSet<_> = look.tables.iter().map(|table| table.oid).collect();
    let note = |(name, entry): (&Name, &TableRecord)| {
        let existing = target.tables.get(name);
        if target.facts.is_mirror && existing.is_none() {
            return Some(Note::Forget(name.clone()));
        }
        let mut after = entry.clone();
        let loaded = Arc::make_mut(after.definition.as_mut()?);
        loaded.membership.clear();
        if oids.contains(&loaded.oid) || !existing.is_some_and(|it| it.has_columns_of(loaded)) {
            after.stop_following();
        }
        (after != *entry).then(|| Note::Table(name.clone(), after))
    };
    let is_unpublished = |name: &Name| !names.contains(name) && !busy.names.contains(name);
    let own = record.tables.iter().filter(|(_, entry)| entry.stream == record.stream);
    own.filter(|(name, _)| is_unpublished(name)).filter_map(note).collect()
}

/// The records that no longer hold when the stream starts. After a `gap`, which comes with the name
/// that the stream had before it, that is all of them. After a `fork` of the source's timeline, it is
/// those of the tables that have got past the fork.
pub fn outdated_at_start(
    record: &CopyRecord,
    gap: Option<&str>,
    fork: Option<Lsn>,
) -> Vec<(Name, TableRecord)> {
    let ours = &record.stream;
    let outdate = |(name, entry): (&Name, &TableRecord)| {
        let mut after = entry.clone();
        if gap.is_some_and(|former| [ours, former].contains(&&*entry.stream)) {
            after.stream.clone_from(ours);
            after.stop_following();
            // In another cluster, the same OID is another table.
            if let Some(loaded) = &mut after.definition {
                Arc::make_mut(loaded).oid = 0;
            }
        }
        let seen = entry.history.last().map(|earlier| earlier.until).max(record.lsn_of(name));
        if after.stream == *ours && fork.is_some_and(|fork| seen > Some(fork)) {
            after.stop_following();
        }
        (after != *entry).then(|| (name.clone(), after))
    };
    record.tables.iter().filter_map(outdate).collect()
}

/// Whether the table holds rows that walstep did not load. Fails if they are another stream's.
pub fn has_foreign_rows(record: &CopyRecord, target: &TargetCatalog, name: &Name) -> Result<bool> {
    match record.tables.get(name).filter(|entry| entry.state != TableState::New) {
        Some(entry) if entry.stream != record.stream && target.tables.contains_key(name) => {
            Err(fed_by_another(name, &entry.stream))
        }
        Some(_) => Ok(false),
        // A mirror makes a partition that was detached, or a table that its extension has filled.
        None => {
            Ok(target.facts.occupied.contains(name) && !target.facts.made_by_mirror.contains(name))
        }
    }
}

fn fed_by_another(name: &Name, stream: &str) -> Error {
    Error::fatal(format!("{name} is fed by another stream, {stream}")).fix(format!(
        "Check --source and --slot. To replace its rows with this source's, run \
         `walstep snapshot {}`",
        name.flag()
    ))
}
