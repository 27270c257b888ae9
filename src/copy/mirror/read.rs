//! Reads both schemas in the same terms, and gives way to a migration that is under way.
//!
//! Where pg_dump would have to wait, or the source's schema changes under it, the error is `Busy`,
//! and the caller comes back later.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::schema::{Schema, TargetFacts};
use super::script::Entry;
use super::{dump, script};
use crate::copy::target::Connector;
use crate::error::{Error, Kind, Result, SqlState};
use crate::pg::client::{Client, field};
use crate::pg::conninfo::ConnInfo;
use crate::pg::quote;
use crate::protocol::pgoutput::Oid;
use crate::runtime::watchdog::LONG;
use crate::source::Source;

/// The OID of the catalog `pg_class`.
const RELATIONS: Oid = 1259;

/// Changes when a database's schema does. It is only a hint, which saves reading the schema.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Fingerprint {
    /// Of all but the details of tables.
    pub objects: String,
    details: String,
    /// The oldest transaction whose changes it may not show.
    horizon: String,
}

impl PartialEq for Fingerprint {
    fn eq(&self, other: &Self) -> bool {
        self.objects == other.objects && self.details == other.details
    }
}

impl Fingerprint {
    pub fn read(sql: &mut Client) -> Result<Self> {
        let row = sql.row(include_str!("../../../sql/copy/mirror/fingerprint.sql"), &[])?;
        let [objects, details, horizon] =
            ["objects", "details", "horizon"].map(|name| field(&row, name));
        Ok(Fingerprint { objects: objects?, details: details?, horizon: horizon? })
    }

    /// The tables whose details may have changed since, each named as in SQL.
    pub fn tables_changed_since(&self, sql: &mut Client) -> Result<Vec<String>> {
        sql.column(include_str!("../../../sql/copy/mirror/changed_tables.sql"), &[&self.horizon])
    }
}

/// One of the two databases.
pub struct Database<'a> {
    pub sql: &'a mut Client,
    pub info: &'a ConnInfo,
    /// What messages call it.
    title: &'static str,
    pub timeout: Duration,
}

impl<'a> Database<'a> {
    pub fn source(sql: &'a mut Client, source: &'a Source) -> Self {
        Database { sql, info: &source.info, title: "the source", timeout: source.timeout }
    }

    pub fn target(sql: &'a mut Client, connector: &'a Connector) -> Self {
        Database { sql, info: &connector.info, title: "the mirror", timeout: connector.timeout }
    }

    /// Reads the details of `only` these tables, or else the whole schema. `like` is a schema that
    /// has much in common with this one, or an empty one.
    pub fn schema(
        &mut self,
        only: Option<&[String]>,
        target: &TargetFacts,
        like: &Schema,
    ) -> Result<Schema> {
        let schema = match only {
            Some(tables) => {
                self.table_entries(tables).and_then(|it| self.describe(&it, false, target, like))
            }
            None => {
                self.require_readable()?;
                self.require_unlocked()?;
                let dump = dump::schema(self.info, self.timeout);
                dump.and_then(|dump| self.describe(&script::entries(&dump), true, target, like))
            }
        };
        schema.or_else(|error| match error.sqlstate() {
            Some(&SqlState::LOCK_NOT_AVAILABLE) => {
                Err(busy(format!("a table of {} is locked", self.title)))
            }
            _ => self
                .require_unlocked()
                .and(Err(error.context(format!("cannot read {}'s schema", self.title)))),
        })
    }

    fn table_entries(&mut self, tables: &[String]) -> Result<Vec<Entry<'static>>> {
        let query = "SELECT DISTINCT oid FROM pg_class \
                     WHERE oid IN (SELECT to_regclass(name) FROM unnest($1::text[]) name)";
        let entry = |oid| Entry { class: RELATIONS, oid, kind: "TABLE", ..Entry::default() };
        Ok(self.sql.column(query, &[&tables])?.into_iter().map(entry).collect())
    }

    fn describe(
        &mut self,
        entries: &[Entry<'_>],
        all: bool,
        target: &TargetFacts,
        like: &Schema,
    ) -> Result<Schema> {
        let read = |sql: &mut Client| {
            sql.execute(&format!("SET LOCAL lock_timeout = {}", dump::LOCK_WAIT_MILLIS))?;
            Schema::read(sql, entries, all, target, like)
        };
        self.sql.with_limit(self.timeout * LONG, |sql| Ok(sql.transaction(read)))?
    }

    /// Fails unless the schema still has this fingerprint.
    pub fn require_unchanged(&mut self, fingerprint: &Fingerprint) -> Result<()> {
        if Fingerprint::read(self.sql)? == *fingerprint {
            return Ok(());
        }
        Err(busy(format!("{}'s schema changed while it was being read", self.title)))
    }

    pub fn require_readable(&mut self) -> Result<()> {
        let query = include_str!("../../../sql/copy/mirror/unreadable.sql");
        let Some(table) = self.sql.column::<String>(query, &[])?.pop() else { return Ok(()) };
        let role = quote::identifier(&self.info.user);
        Err(Error::fatal(format!(
            "this role may not read {}'s {table}, as pg_dump must",
            self.title
        ))
        .fix(format!("To let it read every table there, run: GRANT pg_read_all_data TO {role};")))
    }

    pub fn require_unlocked(&mut self) -> Result<()> {
        let query = include_str!("../../../sql/copy/mirror/locked.sql");
        match self.sql.column::<String>(query, &[])?.pop() {
            Some(table) => Err(busy(format!("{}'s {table} is locked", self.title))),
            None => Ok(()),
        }
    }
}

fn busy(cause: String) -> Error {
    Error::new(Kind::Busy, cause)
}
