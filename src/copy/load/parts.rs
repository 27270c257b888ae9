//! Commits the first load of a table in parts, so that a crash keeps the rows that have arrived.
//!
//! Until its last part the table is recorded as awaiting a load, and the stream passes over its changes.
//! The next load then finds rows in it, and mends it like any other table, at a new point. Outside a
//! mirror the table is hidden: it has its own name only within a load's transaction.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::copy::record::{CopyRecord, TableRecord, TableState};
use crate::copy::table::ddl;
use crate::error::{Error, Result};
use crate::model::definition::Definition;
use crate::model::table::Name;
use crate::pg::client::Client;
use crate::pg::search_path;
use crate::protocol::lsn::Lsn;
use crate::protocol::pgoutput::Oid;

const BETWEEN_COMMITS: Duration = Duration::from_secs(1);

pub fn hidden_name(table: Oid) -> String {
    format!("walstep_loading_{table}")
}

/// Begins a load's transaction: locks and reads the tables' records, and gives hidden tables their own
/// names. Gives false if the tables are to be left to the stream's next look. The caller then commits.
pub fn begin(sql: &mut Client, record: &mut CopyRecord, names: &[Name]) -> Result<bool> {
    sql.begin_with("SET CONSTRAINTS ALL DEFERRED;")?;
    if !record.claim(sql, names)? {
        return Ok(false);
    }
    let hidden =
        Vec::from_iter(names.iter().filter(|name| record.location(name) != **name).cloned());
    let locations = Vec::from_iter(hidden.iter().map(|name| record.location(name)));
    let renames = locations.iter().zip(&hidden).map(|(from, to)| ddl::rename(from, &to.table));
    if hidden.is_empty() || sql.attempt(&renames.collect::<String>())?.is_ok() {
        return Ok(true);
    }
    // Someone has dropped a hidden table, or has taken its name.
    let locations = Vec::from_iter(locations.iter().map(Name::sql));
    sql.execute(&format!("DROP TABLE IF EXISTS {}", locations.join(", ")))?;
    record.forget(sql, &hidden).map(|()| false)
}

pub struct Parts<'a> {
    record: &'a mut CopyRecord,
    table: &'a Definition,
    is_mirror: bool,
    point: Lsn,
    committed_at: Instant,
}

impl<'a> Parts<'a> {
    pub fn new(
        record: &'a mut CopyRecord,
        table: &'a Definition,
        is_mirror: bool,
        point: Lsn,
    ) -> Self {
        Parts { record, table, is_mirror, point, committed_at: Instant::now() }
    }

    /// `between` comes while no transaction is open, and fails if the load is to end.
    pub fn commit_if_due(
        &mut self,
        sql: &mut Client,
        between: &dyn Fn() -> Result<()>,
    ) -> Result<()> {
        if self.committed_at.elapsed() < BETWEEN_COMMITS {
            return Ok(());
        }
        let name = &self.table.name;
        let oid = sql.value("SELECT $1::regclass::oid", &[&name.sql()])?;
        let hidden_as = (!self.is_mirror).then(|| hidden_name(oid));
        let hide =
            hidden_as.as_ref().map(|hidden_as| ddl::rename(name, hidden_as)).unwrap_or_default();
        let entry = TableRecord {
            state: TableState::Stale,
            partial: Some(self.point),
            created: !self.is_mirror,
            copy_oid: Some(oid),
            definition: Some(Arc::new(self.table.clone())),
            hidden_as,
            ..TableRecord::new(&self.record.stream)
        };
        self.record.write_tables(sql, vec![(name.clone(), entry)])?;
        sql.commit_after(&format!("{hide} {}", search_path::OWN))?;
        between()?;
        let is_claimed = begin(sql, self.record, std::slice::from_ref(name))?;
        if !is_claimed || self.record.own(name).and_then(|entry| entry.partial) != Some(self.point)
        {
            return Err(Error::temporary("another connection has taken the load over"));
        }
        self.committed_at = Instant::now();
        Ok(())
    }
}
