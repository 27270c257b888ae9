//! Compares the source's catalog with the copy's record, to find the tables that need a load.
//!
//! All that would stop a load is found here, before anything is written.

use std::collections::HashSet;

use super::ledger::{self, Entry, State};
use super::shape::{self, Shape};
use super::{PgCopy, Target};
use crate::error::{Error, Result};
use crate::event::definition::Definition;
use crate::event::table::Name;
use crate::pg::quote;
use crate::sink::Survey;

/// The entries that must change.
pub type Marks = Vec<(Name, Entry)>;

pub fn find_marks(copy: &PgCopy, target: &mut Target, survey: &Survey) -> Result<Marks> {
    if !survey.all_operations {
        return Err(Error::fatal("the publication leaves out some of insert, update, delete and truncate")
            .fix("On the source: ALTER PUBLICATION … SET (publish = 'insert, update, delete, truncate');"));
    }
    let published = survey.tables.iter().filter(|table| !ledger::is_own_table(&table.name));
    let names: HashSet<_> = published.clone().map(|table| &table.name).collect();
    let known = target.ledger.tables.keys().filter(|name| !names.contains(name));
    target.shapes = shape::read(&mut target.sql, known.chain(names.iter().copied()))?;

    let stream = target.ledger.stream.clone();
    let slot = &copy.stream()?.slot;
    let former = survey.gap.as_ref().map(|origin| ledger::stream_name(origin, slot));
    let is_ours = |entry: &Entry| entry.stream == stream || Some(&entry.stream) == former.as_ref();
    let mark = |entry: &Entry, state| Entry { stream: stream.clone(), state, ..entry.clone() };

    let mut marks = Marks::new();
    // A table that is published no longer keeps its state, as its backlog may still arrive. But one
    // that has missed changes, in a gap or under another name, must not return as if it had not.
    for (name, entry) in target.ledger.tables.iter().filter(|(name, _)| !names.contains(name)) {
        let renamed =
            |loaded: &Definition| survey.tables.iter().any(|table| table.oid == loaded.oid);
        if is_ours(entry)
            && entry.state != State::New
            && (former.is_some() || entry.definition.iter().any(renamed))
        {
            marks.push((name.clone(), mark(entry, State::Owed)));
        }
    }
    for table in published {
        let blank =
            Entry { stream: String::new(), state: State::New, created: false, definition: None };
        let entry = target.ledger.tables.get(&table.name).cloned().unwrap_or(blank);
        let shape = target.shapes.get(&table.name);
        let current = entry.definition.as_ref().is_some_and(|loaded| !table.outdates(loaded))
            && shape
                .is_some_and(|shape| table.columns.iter().all(|c| shape.column(&c.name).is_some()));
        let state = match entry.state {
            _ if survey.reload.names(&table.name) => State::Owed,
            State::Owed | State::Loaded if !is_ours(&entry) && shape.is_some() => {
                return Err(Error::fatal(format!(
                    "{} is fed by another stream, {}",
                    table.name, entry.stream
                ))
                .fix(format!(
                    "To replace its rows with this source's: walstep snapshot {}",
                    table.name.flag()
                )));
            }
            _ if !is_ours(&entry) => State::New,
            State::Loaded
                if !current || former.is_some() || survey.reload.includes(&table.name) =>
            {
                State::Owed
            }
            state => state,
        };
        check_triggers(copy, target, &table.name)?;
        if state == State::New {
            check_empty(target, &table.name)?;
        }
        if state != State::Loaded {
            check_types(copy, target, table, entry.definition.as_ref())?;
        }
        marks.push((table.name.clone(), mark(&entry, state)));
    }
    marks.retain(|(name, entry)| target.ledger.tables.get(name) != Some(entry));
    Ok(marks)
}

/// Writes nothing if nothing has changed.
pub fn commit_marks(
    copy: &PgCopy,
    target: &mut Target,
    survey: &Survey,
    marks: Marks,
) -> Result<()> {
    let Target { sql, ledger, .. } = target;
    let timeline = copy.stream()?.origin.timeline;
    let lsn =
        ledger.position.filter(|_| survey.gap.is_none()).map_or(survey.position, |(_, lsn)| lsn);
    if marks.is_empty() && ledger.position == Some((timeline, lsn)) {
        return Ok(());
    }
    ledger.begin_at(sql, timeline, lsn)?;
    for (name, entry) in marks {
        ledger.record(sql, &name, entry)?;
    }
    sql.execute("COMMIT")
}

pub fn check_empty(target: &mut Target, name: &Name) -> Result<()> {
    match target.shapes.get(name) {
        Some(shape) if shape.has_rows(&mut target.sql)? => Err(Error::fatal(format!(
            "{name} holds rows that walstep did not load"
        ))
        .fix(format!("To replace them with the source's: walstep snapshot {}", name.flag()))),
        _ => Ok(()),
    }
}

/// The source's triggers and cascades have fired already, and their effects are in the stream.
fn check_triggers(copy: &PgCopy, target: &Target, name: &Name) -> Result<()> {
    if target.replica_role || !target.shapes.get(name).is_some_and(|shape| shape.fires_usually) {
        return Ok(());
    }
    let role = quote::identifier(&copy.info.user);
    let grant = match target.sql.version {
        150_000.. => format!("GRANT SET ON PARAMETER session_replication_role TO {role};"),
        _ => {
            format!("ALTER ROLE {role} SUPERUSER; (before PostgreSQL 15, no lesser grant will do)")
        }
    };
    Err(Error::fatal(format!(
        "{name} has triggers or foreign keys, which would fire a second time, and this role may \
         not turn them off with session_replication_role"
    ))
    .fix(format!("As a superuser there: {grant}")))
}

fn check_types(
    copy: &PgCopy,
    target: &mut Target,
    table: &Definition,
    loaded: Option<&Definition>,
) -> Result<()> {
    let needed = Shape::outdated_columns(target.shapes.get(&table.name), table, loaded);
    let needed: Vec<_> = needed.map(|column| &column.type_name).collect();
    let query = "SELECT DISTINCT name FROM unnest($1::text[]) name WHERE to_regtype(name) IS NULL";
    let missing: Vec<String> = target.sql.column(query, &[&needed])?;
    if missing.is_empty() {
        return Ok(());
    }
    Err(Error::fatal(format!(
        "it lacks the type {}, which {} needs",
        missing.join(", "),
        table.name
    ))
    .fix(format!(
        "Create it there, or bring the whole schema over: pg_dump --schema-only --no-owner \
         --no-privileges --no-publications {} | psql {}",
        quote::shell_word(&copy.source_url),
        quote::shell_word(&copy.info.url()),
    )))
}
