//! Opens a view of some tables exactly as they stood at one point of the stream.
//!
//! The slot comes first and the locks second: the other order deadlocks, through our process, with
//! an ALTER that the slot's creation waits for. DDL can therefore slip in between, and a table that
//! was rewritten there would read as empty. So once we hold the locks, we compare the catalog of
//! the snapshot with that of the present, and start again if they differ.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::catalog::Catalog;
use super::{Source, publication, slot};
use crate::error::{Error, Kind, Result, SqlState};
use crate::id::Origin;
use crate::lsn::Lsn;
use crate::model::definition::Definition;
use crate::model::table::Name;
use crate::model::transaction::{Snapshot, TableReader};
use crate::pg::client::{Client, Pipe};
use crate::pg::quote;
use crate::{shutdown, units};

/// The log target of lines that each replace the one before.
pub const LIVE: &str = "walstep::live";

/// Takes the published tables that `wanted` chooses.
pub fn take(source: &Source, wanted: impl Fn(&Name) -> bool) -> Result<(Origin, Lsn, Snapshot)> {
    let (mut link, mut present) = source.connect()?;
    let mut past = Source { info: source.info.only(&link.server), ..source.clone() }.sql()?;
    let (point, name) = slot::export_snapshot(source, &mut link, &mut present)?;
    past.execute(&format!(
        "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET TRANSACTION SNAPSHOT {}",
        quote::literal(&name)
    ))?;
    let origin = link.origin.clone();
    drop(link);

    let describe = |sql: &mut Client| -> Result<Vec<Definition>> {
        let mut tables = publication::tables(sql, &source.publication)?;
        tables.retain(|table| wanted(&table.name));
        Ok(tables)
    };
    let changed = || Error::temporary("a table was altered while its snapshot was being taken");
    let definitions = describe(&mut past)?;
    for definition in &definitions {
        shutdown::check()?;
        lock(source, &mut past, definition).map_err(|error| match error.sqlstate() {
            Some(&SqlState::UNDEFINED_TABLE) | Some(&SqlState::UNDEFINED_COLUMN) => changed(),
            _ => error,
        })?;
    }
    let oids: Vec<_> = definitions.iter().map(|definition| definition.oid).collect();
    let rewritten = past.value(include_str!("../../sql/rewritten_since_snapshot.sql"), &[&oids])?;
    if rewritten || describe(&mut present)? != definitions {
        return Err(changed());
    }

    let mut catalog = Catalog::new(present);
    let shape = |definition| Ok((Arc::new(catalog.table_of_definition(&definition)?), definition));
    let tables: Vec<_> = definitions.into_iter().map(shape).collect::<Result<_>>()?;
    let tables = tables.into_iter().map(|(table, definition)| (definition, table)).collect();
    past.set_limit(source.patience())?;
    Ok((origin, point, Snapshot::new(tables, Box::new(Reader(past)))))
}

/// Planning the query takes its locks, on partitions too, and checks that we may read every row.
pub fn lock(source: &Source, sql: &mut Client, table: &Definition) -> Result<()> {
    let locked = sql.execute(&format!("{} LIMIT 0", query(table)));
    locked.map_err(|error| unreadable(error, &table.name, &source.info.user))
}

/// Reads what the stream would: the published columns, the row filter, and no inheritance children.
fn query(table: &Definition) -> String {
    format!(
        "SELECT {} FROM {}{} WHERE {}",
        quote::identifiers(table.columns.iter().map(|column| &column.name)),
        if table.partitions.is_some() { "" } else { "ONLY " },
        table.name.sql(),
        table.row_filter.as_deref().unwrap_or("true"),
    )
}

fn unreadable(error: Error, table: &Name, user: &str) -> Error {
    let error = error.context(format!("cannot read {table}"));
    let user = quote::identifier(user);
    match error.sqlstate() {
        Some(&SqlState::INSUFFICIENT_PRIVILEGE) if error.cause().contains("row-level") => {
            error.fix(format!("As a superuser: ALTER ROLE {user} BYPASSRLS;"))
        }
        Some(&SqlState::INSUFFICIENT_PRIVILEGE) => error.fix(format!(
            "As its owner: GRANT USAGE ON SCHEMA {} TO {user}; GRANT SELECT ON {table} TO {user};",
            quote::identifier(&table.schema)
        )),
        Some(&SqlState::QUERY_CANCELED) => {
            error.fix("Another session may hold an exclusive lock on it")
        }
        _ => error,
    }
}

struct Reader(Client);

impl TableReader for Reader {
    fn read(&mut self, table: &Definition, consume: Pipe<'_>) -> Result<()> {
        shutdown::check()?;
        let started = Instant::now();
        let mut rows = 0;
        let mut shown = started;
        let mut consumer_failed = false;
        let mut each = |line: &[u8]| {
            shutdown::check()?;
            consume(line).inspect_err(|_| consumer_failed = true)?;
            rows += 1;
            // Past the first rows, look at the clock only now and then.
            if (rows < 10_000 || rows % 256 == 0) && shown.elapsed() > Duration::from_millis(250) {
                shown = Instant::now();
                let rows = units::count(rows, "row");
                log::info!(target: LIVE, "reading {}: {rows} so far", table.name);
            }
            Ok(())
        };
        match self.0.without_statement_timeout(|sql| sql.copy_out(&query(table), &mut each)) {
            // Without its SQLSTATE, so that a copy does not take it for an error of the target's.
            Err(error) if !consumer_failed && error.kind() != Kind::Stopped => Err(Error::new(
                error.kind(),
                format!("cannot read {} from the source: {error}", table.name),
            )),
            Err(error) => Err(error),
            Ok(()) => {
                let rows = units::count(rows, "row");
                let took = units::duration(started.elapsed());
                log::info!("read {rows} of {} in {took}", table.name);
                Ok(())
            }
        }
    }
}
