//! A table as the copy's catalog describes it (`sql/copy/target_tables.sql`). It may have more columns,
//! keys and triggers than the source's, since users may create it themselves.

pub mod ddl;
pub mod widening;

use std::collections::{HashMap, HashSet};

use serde::Deserialize;

use crate::error::{Error, Result};
use crate::model::definition::{ColumnDefinition, Definition};
use crate::model::table::Name;
use crate::pg::client::{Client, field};
use crate::pg::quote;
use crate::protocol::pgoutput::Oid;
use crate::runtime::shutdown;
use crate::source::chunks;

/// A transaction keeps several locks for each table that it touches, and a server has a few thousand.
pub const MOST_LOCKED: usize = 250;

/// Begins the name of a type that has made way for another, until nothing uses it any more.
pub const SET_ASIDE: &str = "walstep_old_";

#[derive(Clone, Deserialize)]
pub struct TargetTable {
    pub oid: u32,
    #[serde(flatten)]
    pub name: Name,
    pub partitioned: bool,
    /// It is a partition, or a parent or child by inheritance, so it shares its columns.
    pub inherits: bool,
    /// A partition of it is a foreign table, and this statement detaches one such partition.
    pub foreign_partition: Option<String>,
    /// In bytes, as of its last vacuum or analyze.
    pub size: u64,
    pub columns: Vec<TargetColumn>,
    pub keys: Vec<Key>,
    /// The tables whose foreign keys point to it.
    pub referrers: Vec<u32>,
    /// Our changes to it can leave checks or triggers waiting for the commit.
    pub defers: bool,
    /// It has triggers, foreign keys or rules that `session_replication_role` turns off.
    pub fires_usually: bool,
    /// It has some that are meant to fire for us.
    pub fires_on_replicas: bool,
}

#[derive(Clone, Default, Deserialize)]
pub struct TargetColumn {
    pub name: String,
    pub type_name: String,
    /// Without its modifier. A cast to `varchar(5)` would cut text; assigning to it refuses.
    pub bare_type: String,
    /// For a domain, the type that it comes down to.
    pub base_type: Option<String>,
    /// Unless it is the type's.
    pub collation: Option<String>,
    pub has_default: bool,
    /// Dropping it would lose an index, a constraint, a view, a grant or the like.
    pub has_dependents: bool,
    pub not_null: bool,
    pub generated: bool,
    pub always_identity: bool,
    /// Present if the column is indexed.
    pub equals: Option<String>,
}

#[derive(Clone, Deserialize)]
pub struct Key {
    pub constraint: Option<String>,
    /// At every moment, at most one row has given values in these columns.
    pub identifies: bool,
    pub columns: Vec<String>,
}

impl TargetTable {
    pub fn column(&self, name: &str) -> Option<&TargetColumn> {
        self.columns.iter().find(|column| column.name == name)
    }

    pub fn has_columns_of(&self, table: &Definition) -> bool {
        table.columns.iter().all(|column| self.column(&column.name).is_some())
    }

    /// The table's own rows: those of its partitions, but not those of inheritance children.
    pub fn rows(&self) -> String {
        format!("{}{}", if self.partitioned { "" } else { "ONLY " }, self.name.sql())
    }

    /// The source's columns that this table lacks, or that the source has retyped since `loaded`.
    pub fn outdated_columns<'a>(
        existing: Option<&'a TargetTable>,
        source: &'a Definition,
        loaded: Option<&'a Definition>,
    ) -> impl Iterator<Item = &'a ColumnDefinition> {
        source.columns.iter().filter(move |column| {
            let Some(own) = existing.and_then(|existing| existing.column(&column.name)) else {
                return true;
            };
            if own.type_name.contains(SET_ASIDE) {
                return true;
            }
            let before =
                |loaded: &'a Definition| loaded.column(&column.name).map(|old| &old.type_name);
            own.type_name != column.type_name
                && loaded.is_some_and(|loaded| before(loaded) != Some(&column.type_name))
        })
    }
}

/// Those of the `wanted` collations that the copy has.
pub fn collations<'a>(
    sql: &mut Client,
    wanted: impl Iterator<Item = &'a String>,
) -> Result<HashSet<String>> {
    const KNOWN: &str =
        "SELECT DISTINCT name FROM unnest($1) name WHERE to_regcollation(name) IS NOT NULL";
    let wanted: Vec<_> = wanted.collect();
    let known = if wanted.is_empty() { Vec::new() } else { sql.column(KNOWN, &[&wanted])? };
    Ok(known.into_iter().collect())
}

#[derive(Clone, Copy, Default)]
pub struct Size {
    pub bytes: u64,
    /// An estimate.
    pub rows: u64,
}

/// Of tables on either server.
pub fn sizes(sql: &mut Client, tables: &[Oid]) -> Result<HashMap<Oid, Size>> {
    if tables.is_empty() {
        return Ok(HashMap::new());
    }
    let rows = sql.query(include_str!("../../../sql/copy/table_sizes.sql"), &[&tables])?;
    let size = |row| {
        let number = |name| field::<i64>(row, name).map(i64::unsigned_abs);
        Ok((field(row, "root")?, Size { bytes: number("bytes")?, rows: number("rows")? }))
    };
    rows.iter().map(size).collect()
}

/// Those of the tables that are not empty.
pub fn with_rows(sql: &mut Client, tables: &[&TargetTable]) -> Result<HashSet<Name>> {
    let mut occupied = HashSet::new();
    for some in tables.chunks(MOST_LOCKED) {
        shutdown::check()?;
        let probe = |table: &&TargetTable| format!("SELECT FROM {} LIMIT 1;", table.rows());
        let script: String = some.iter().map(probe).collect();
        let counts = sql.with_own_search_path(|sql| sql.counts(&script));
        let counts = counts.map_err(chunks::blame_migration)?;
        let found = some.iter().zip(counts).filter(|(_, count)| *count > 0);
        occupied.extend(found.map(|(table, _)| table.name.clone()));
    }
    Ok(occupied)
}

/// Those of the named tables that exist.
pub fn read<'a>(
    sql: &mut Client,
    names: impl Iterator<Item = &'a Name>,
) -> Result<HashMap<Name, TargetTable>> {
    let (schemas, tables): (Vec<_>, Vec<_>) = names.map(|name| (&name.schema, &name.table)).unzip();
    let query = include_str!("../../../sql/copy/target_tables.sql");
    let existing: Vec<TargetTable> = sql.json_rows(query, &[&schemas, &tables])?;
    Ok(existing.into_iter().map(|table| (table.name.clone(), table)).collect())
}

/// The error for a table that is to be filled, and is not empty.
pub fn foreign_rows(name: &Name) -> Error {
    Error::fatal(format!("{name} holds rows that walstep did not load")).fix(
        "To take over all such tables, run `walstep verify --repair`. It says what would change",
    )
}

/// `table (a, b)`, as INSERT and COPY take it.
pub fn with_columns<'a>(table: &Name, columns: impl Iterator<Item = &'a String>) -> String {
    match quote::identifiers(columns) {
        list if list.is_empty() => table.sql(),
        list => format!("{} ({list})", table.sql()),
    }
}
