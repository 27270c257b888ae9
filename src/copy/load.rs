//! Loads tables from a snapshot: makes each like the source's, empties it, and fills it.
//!
//! All of it is one transaction, which also records them as loaded. A crash leaves the old rows and
//! states, and readers see the old rows until the commit. For their sake the emptying is a DELETE:
//! a TRUNCATE would lock them out, and would refuse a table that a foreign key points to.

use std::time::{Duration, Instant};

use super::state::{self, Entry, State};
use super::target::{Target, refusal};
use super::target_table::{self, TargetTable};
use super::{diff, statement};
use crate::error::{Error, Result};
use crate::lsn::Lsn;
use crate::model::definition::Definition;
use crate::model::transaction::Snapshot;
use crate::pg::client::Client;
use crate::pg::quote;
use crate::protocol::copy_text;
use crate::shutdown;

/// A statement over a whole table gets a second more for each of these bytes.
const BYTES_PER_SECOND: u64 = 1 << 20;

impl Target {
    pub(super) fn load(&mut self, snapshot: &Snapshot, point: Lsn) -> Result<()> {
        let started = Instant::now();
        self.state.begin(&mut self.sql, point, "SET CONSTRAINTS ALL DEFERRED;")?;
        for (table, _) in &snapshot.tables {
            shutdown::check()?;
            let loaded = self.load_table(snapshot, table);
            loaded.map_err(|error| {
                refusal(error, &table.name).context(format!("cannot load {}", table.name))
            })?;
        }
        // Deferred constraints are checked now, and take time in proportion to the load.
        self.sql.with_limit(self.limit + started.elapsed() * 4, |sql| {
            sql.commit_after("SET LOCAL search_path TO DEFAULT;")
        })
    }

    fn load_table(&mut self, snapshot: &Snapshot, table: &Definition) -> Result<()> {
        let name = &table.name;
        let entry = self.state.own(name).cloned();
        let entry = entry.ok_or_else(|| Error::temporary("another stream has taken it over"))?;
        let existed = self.reread(table)?;
        let loaded = entry.definition.as_ref();
        let unproven = Vec::from_iter(existed.iter().filter(|_| entry.state == State::New));
        if !target_table::with_rows(&mut self.sql, &unproven)?.is_empty() {
            return Err(diff::foreign_rows(name));
        }
        let created = entry.created || existed.is_none();
        let rekey = existed.is_none()
            || (created && loaded.is_some_and(|loaded| !table.has_keys_of(loaded)));
        match &existed {
            Some(existing) => {
                let size = include_str!("../../sql/copy_table_size.sql");
                let size = self.sql.value::<i64>(size, &[&name.sql()])?.unsigned_abs();
                let script = format!(
                    "DELETE FROM {};{}",
                    existing.rows(),
                    alterations(existing, table, loaded, rekey)
                );
                let limit = self.limit + Duration::from_secs(size / BYTES_PER_SECOND);
                self.sql.with_limit(limit, |sql| {
                    sql.with_own_search_path(|sql| sql.execute(&script))
                })?;
            }
            None => {
                let columns = table
                    .columns
                    .iter()
                    .map(|c| format!("{} {}", quote::identifier(&c.name), c.type_name));
                state::create_schema(&mut self.sql, &name.schema)?;
                self.sql.execute(&format!(
                    "CREATE TABLE {} ({})",
                    name.sql(),
                    columns.collect::<Vec<_>>().join(", ")
                ))?;
            }
        }
        let started = Instant::now();
        let altered = if existed.is_some() { self.reread(table)? } else { None };
        self.fill(snapshot, table, altered.as_ref())?;
        if rekey {
            // Building an index afterwards is faster than keeping it up row by row.
            self.sql.with_limit(self.limit + started.elapsed() * 10, |sql| {
                sql.execute(&add_keys(table))
            })?;
        }
        let copy_oid = self.reread(table)?.map(|existing| existing.oid);
        let entry = Entry {
            state: State::Loaded,
            created,
            copy_oid,
            definition: Some(table.clone()),
            ..entry
        };
        self.state.record(&mut self.sql, name, entry)
    }

    fn reread(&mut self, table: &Definition) -> Result<Option<TargetTable>> {
        self.tables.remove(&table.name);
        self.tables.extend(target_table::read(&mut self.sql, [&table.name].into_iter())?);
        Ok(self.tables.get(&table.name).cloned())
    }

    /// The source's lines pass through as they are, unless the copy generates one of the columns.
    fn fill(
        &mut self,
        snapshot: &Snapshot,
        table: &Definition,
        existing: Option<&TargetTable>,
    ) -> Result<()> {
        let generated = |name: &str| {
            existing.and_then(|existing| existing.column(name)).is_some_and(|c| c.generated)
        };
        let written: Vec<bool> =
            table.columns.iter().map(|column| !generated(&column.name)).collect();
        let names = table.columns.iter().map(|column| &column.name).filter(|name| !generated(name));
        let destination = statement::with_columns(&table.name, names);
        let all = !written.contains(&false);
        let copy = |sql: &mut Client| {
            sql.copy_in(&destination, |write| {
                snapshot.read(table, &mut |line| {
                    if all {
                        return write(line);
                    }
                    let fields =
                        copy_text::fields(line).zip(&written).filter(|(_, written)| **written);
                    write(&fields.map(|(field, _)| field).collect::<Vec<_>>().join(&b'\t'))?;
                    write(b"\n")
                })
            })
        };
        self.sql.without_statement_timeout(|sql| sql.with_own_search_path(copy)).map(drop)
    }
}

/// Brings an empty table's columns in line with the source's. No column is ever dropped.
fn alterations(
    existing: &TargetTable,
    table: &Definition,
    loaded: Option<&Definition>,
    rekey: bool,
) -> String {
    let mut actions = Vec::new();
    let old_keys = loaded.filter(|_| rekey).map_or(Vec::new(), Definition::unique_keys);
    for key in existing.keys.iter().filter(|key| old_keys.contains(&key.columns.as_slice())) {
        actions.extend(
            key.constraint
                .iter()
                .map(|name| format!("DROP CONSTRAINT {}", quote::identifier(name))),
        );
    }
    // A generated column that appears in the stream is no longer generated at the source.
    for column in existing.columns.iter().filter(|column| column.generated) {
        let was_absent = loaded.is_some_and(|old| old.column(&column.name).is_none());
        if was_absent && table.column(&column.name).is_some() {
            actions
                .push(format!("ALTER COLUMN {} DROP EXPRESSION", quote::identifier(&column.name)));
        }
    }
    for column in TargetTable::outdated_columns(Some(existing), table, loaded) {
        let name = quote::identifier(&column.name);
        let kind = &column.type_name;
        actions.push(match existing.column(&column.name) {
            None => format!("ADD COLUMN {name} {kind}"),
            Some(own) if own.generated => format!("ALTER COLUMN {name} TYPE {kind}"),
            Some(_) => format!("ALTER COLUMN {name} TYPE {kind} USING NULL"),
        });
    }
    for column in existing.columns.iter().filter(|column| column.not_null) {
        let is = |key: &&[String]| key.contains(&column.name);
        let dropped = table.column(&column.name).is_none()
            && loaded.is_some_and(|old| old.column(&column.name).is_some());
        // A primary key that we gave it leaves its NOT NULL behind.
        if dropped || old_keys.iter().any(is) {
            actions.push(format!("ALTER COLUMN {} DROP NOT NULL", quote::identifier(&column.name)));
        }
    }
    actions.iter().map(|action| format!("ALTER TABLE {} {action};", table.name.sql())).collect()
}

fn add_keys(table: &Definition) -> String {
    let add = |key: &[String]| {
        let (kind, timing) = match (key == table.primary_key, table.primary_key_deferrable) {
            (true, true) => ("PRIMARY KEY", "DEFERRABLE"),
            (true, false) => ("PRIMARY KEY", ""),
            (false, _) => ("UNIQUE", ""),
        };
        format!(
            "ALTER TABLE {} ADD {kind} ({}) {timing};",
            table.name.sql(),
            quote::identifiers(key)
        )
    };
    table.unique_keys().into_iter().map(add).collect()
}
