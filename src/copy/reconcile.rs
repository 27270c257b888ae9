//! Reads the copy's catalog, has [`diff`] compare it with the source's, and records the result.
//!
//! All that would stop a load is found here, before anything is written.

use std::collections::HashSet;

use super::diff::{self, Catalogs, Changes};
use super::source_tables::SourceTables;
use super::state::{self, State};
use super::target::Target;
use super::target_table::{self, TargetTable};
use crate::error::{Error, Result};
use crate::id::Origin;
use crate::model::definition::Definition;
use crate::model::table::Name;
use crate::pg::client::Client;
use crate::pg::conninfo::ConnInfo;
use crate::pg::quote;

pub struct Context<'a> {
    pub origin: &'a Origin,
    pub slot: &'a str,
    /// These two are for the commands that our errors suggest.
    pub info: &'a ConnInfo,
    pub source_url: &'a str,
}

pub fn plan(context: &Context<'_>, target: &mut Target, source: &SourceTables) -> Result<Changes> {
    if !source.all_operations {
        let cause = "the publication leaves out some of insert, update, delete and truncate";
        return Err(Error::fatal(cause).fix(
            "On the source, give each table a primary key or REPLICA IDENTITY FULL, without \
             which your UPDATE and DELETE would fail. Then: ALTER PUBLICATION … \
             SET (publish = 'insert, update, delete, truncate');",
        ));
    }
    let published = source.tables.iter().filter(|table| !state::is_own_table(&table.name));
    let names: HashSet<_> = published.clone().map(|table| &table.name).collect();
    let known = target.state.tables.keys().filter(|name| !names.contains(name));
    target.tables = target_table::read(&mut target.sql, known.chain(names.iter().copied()))?;

    let absent = names.iter().filter(|name| !target.tables.contains_key(name));
    let schemas = absent.map(|name| name.schema.as_str());
    let schemas = schemas.chain((!target.state.exists).then_some("walstep"));
    check_grants(&mut target.sql, &schemas.collect::<Vec<_>>())?;

    let unproven = target.tables.values().filter(|table| {
        names.contains(&table.name) && diff::rows_matter(target.state.own(&table.name), table)
    });
    let occupied = target_table::with_rows(&mut target.sql, &unproven.collect::<Vec<_>>())?;
    let former = source.gap.as_ref().map(|origin| state::stream_name(origin, context.slot));
    let published: Vec<_> = published.collect();
    let changes = diff::compare(&Catalogs {
        stream: &target.state.stream,
        gap: former.as_deref(),
        reload: &source.reload,
        published: &published,
        entries: &target.state.tables,
        target: &target.tables,
        occupied: &occupied,
    })?;
    for table in published {
        check_triggers(context, target, &table.name)?;
        let entry = changes.get(&table.name).or(target.state.own(&table.name)).cloned();
        if let Some(entry) = entry.filter(|entry| entry.state != State::Loaded) {
            check_types(context, target, table, entry.definition.as_ref())?;
        }
    }
    Ok(changes)
}

/// Writes nothing if nothing has changed.
pub fn commit(
    context: &Context<'_>,
    target: &mut Target,
    source: &SourceTables,
    changes: Changes,
) -> Result<()> {
    let Target { sql, state, .. } = target;
    let timeline = context.origin.timeline;
    let lsn =
        state.position.filter(|_| source.gap.is_none()).map_or(source.position, |(_, lsn)| lsn);
    if changes.is_empty() && state.position == Some((timeline, lsn)) {
        return Ok(());
    }
    state.begin_at(sql, timeline, lsn)?;
    for (name, entry) in changes {
        state.record(sql, &name, entry)?;
    }
    sql.commit()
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

/// The source's triggers and cascades have fired already, and their effects are in the stream.
fn check_triggers(context: &Context<'_>, target: &Target, name: &Name) -> Result<()> {
    if target.replica_role || !target.tables.get(name).is_some_and(|table| table.fires_usually) {
        return Ok(());
    }
    let role = quote::identifier(&context.info.user);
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
    context: &Context<'_>,
    target: &mut Target,
    table: &Definition,
    loaded: Option<&Definition>,
) -> Result<()> {
    let needed = TargetTable::outdated_columns(target.tables.get(&table.name), table, loaded);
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
        quote::shell_word(context.source_url),
        quote::shell_word(&context.info.url()),
    )))
}
