//! Compares the source's catalog with the copy's record, to find the tables that need a load.
//!
//! All that would stop a load is found here, before anything is written.

use std::collections::HashSet;

use super::source_tables::{Reload, SourceTables};
use super::state::{self, Entry, State};
use super::target_table::{self, TargetTable};
use super::{PgCopy, Target};
use crate::error::{Error, Result};
use crate::model::definition::Definition;
use crate::model::table::Name;
use crate::pg::client::Client;
use crate::pg::quote;

/// The entries that must change.
pub type Marks = Vec<(Name, Entry)>;

pub fn find_marks(copy: &PgCopy, target: &mut Target, survey: &SourceTables) -> Result<Marks> {
    if !survey.all_operations {
        let cause = "the publication leaves out some of insert, update, delete and truncate";
        return Err(Error::fatal(cause).fix(
            "On the source, give each table a primary key or REPLICA IDENTITY FULL, without \
             which your UPDATE and DELETE would fail. Then: ALTER PUBLICATION … \
             SET (publish = 'insert, update, delete, truncate');",
        ));
    }
    let published = survey.tables.iter().filter(|table| !state::is_own_table(&table.name));
    let names: HashSet<_> = published.clone().map(|table| &table.name).collect();
    let known = target.ledger.tables.keys().filter(|name| !names.contains(name));
    target.shapes = target_table::read(&mut target.sql, known.chain(names.iter().copied()))?;

    let absent = names.iter().filter(|name| !target.shapes.contains_key(name));
    let schemas = absent.map(|name| name.schema.as_str());
    let schemas = schemas.chain((!target.ledger.exists).then_some("walstep"));
    check_grants(&mut target.sql, &schemas.collect::<Vec<_>>())?;

    // After a gap, all that was ours is owed, also if the stream was then known by another name.
    let (stream, slot) = (&target.ledger.stream, &copy.stream()?.slot);
    let former = survey.gap.as_ref().map(|origin| state::stream_name(origin, slot));
    let mut entries = target.ledger.tables.clone();
    if let Some(former) = former {
        for entry in entries.values_mut().filter(|entry| [stream, &former].contains(&&entry.stream))
        {
            entry.stream.clone_from(stream);
            entry.state = if entry.state == State::New { State::New } else { State::Stale };
        }
    }
    // A table that is published no longer stays loaded, as its backlog may still arrive, unless the
    // copy could not take that. Without its membership, it will count as outdated if it returns.
    for (name, entry) in &mut entries {
        if let Some(loaded) = &mut entry.definition
            && entry.stream == *stream
            && !names.contains(name)
        {
            loaded.membership.clear();
            let fits = target.shapes.get(name).is_some_and(|shape| shape.has_columns_of(loaded));
            if entry.state == State::Loaded && !fits {
                entry.state = State::Stale;
            }
        }
    }
    for table in published {
        let entry = assess(target, table, entries.remove(&table.name), &survey.reload)?;
        check_triggers(copy, target, &table.name)?;
        if entry.state == State::New {
            check_empty(target, &table.name)?;
        }
        if entry.state != State::Loaded {
            check_types(copy, target, table, entry.definition.as_ref())?;
        }
        entries.insert(table.name.clone(), entry);
    }
    let changed = |(name, entry): &(Name, Entry)| target.ledger.tables.get(name) != Some(entry);
    Ok(entries.into_iter().filter(changed).collect())
}

/// The entry that a published table should have.
fn assess(
    target: &mut Target,
    table: &Definition,
    entry: Option<Entry>,
    reload: &Reload,
) -> Result<Entry> {
    let (name, stream) = (&table.name, target.ledger.stream.clone());
    let blank = Entry {
        stream: stream.clone(),
        state: State::New,
        created: false,
        copy_oid: None,
        definition: None,
    };
    let (entry, shape) = (entry.unwrap_or(blank), target.shapes.get(name));
    let copy_oid = shape.map(|shape| shape.oid);
    let state = match (entry.state, shape, &entry.definition) {
        _ if reload.names(name) => State::Stale,
        (State::Stale | State::Loaded, Some(_), _) if entry.stream != stream => {
            return Err(Error::fatal(format!("{name} is fed by another stream, {}", entry.stream))
                .fix(format!(
                    "Check --source and --slot. To replace its rows with this source's, run \
                     `walstep snapshot {}`",
                    name.flag()
                )));
        }
        (State::New, ..) | (_, None, _) => State::New,
        (State::Loaded, Some(shape), Some(loaded))
            if !reload.includes(name)
                && !table.outdates(loaded)
                && shape.has_columns_of(table)
                // Dumping and restoring the copy also gives a new OID, but keeps the rows.
                && (entry.copy_oid == copy_oid || shape.has_rows(&mut target.sql)?) =>
        {
            State::Loaded
        }
        (State::Stale | State::Loaded, ..) => State::Stale,
    };
    Ok(Entry { stream, state, copy_oid, ..entry })
}

/// Writes nothing if nothing has changed.
pub fn commit_marks(
    copy: &PgCopy,
    target: &mut Target,
    survey: &SourceTables,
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

fn check_grants(sql: &mut Client, schemas: &[&str]) -> Result<()> {
    if schemas.is_empty() {
        return Ok(());
    }
    let query = include_str!("../../sql/copy_missing_grants.sql");
    match sql.column::<String>(query, &[&schemas])?.join(" ") {
        grants if grants.is_empty() => Ok(()),
        grants => Err(Error::fatal("this role may not create its tables")
            .fix(format!("As the database's owner: {grants}"))),
    }
}

pub fn check_empty(target: &mut Target, name: &Name) -> Result<()> {
    match target.shapes.get(name) {
        Some(shape) if shape.has_rows(&mut target.sql)? => {
            Err(Error::fatal(format!("{name} holds rows that walstep did not load"))
                .fix(format!("To replace them, run `walstep snapshot {}`", name.flag())))
        }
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
    let needed = TargetTable::outdated_columns(target.shapes.get(&table.name), table, loaded);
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
