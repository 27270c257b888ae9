//! How a table in the copy (the database that walstep replicates into) differs from the source.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::range::Key;
use super::table::Name;
use crate::pg::quote;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Comparison {
    pub name: Name,
    pub source_rows: u64,
    pub copy_rows: u64,
    /// The names of the key columns, whose values identify the rows in [`Rows::examples`].
    pub key: Vec<String>,
    /// The rows that only the source has.
    pub missing: Rows,
    /// The rows that only the copy has.
    pub extra: Rows,
    /// The rows that both have under the same key, but with different values.
    pub changed: Rows,
    /// The published columns that the copy lacks, and that the counts leave out.
    #[serde(default)]
    pub lacking: Vec<String>,
}

impl Comparison {
    pub fn of_equal(name: &Name, rows: u64) -> Self {
        let (missing, extra, changed) = Default::default();
        let name = name.clone();
        Comparison {
            name,
            source_rows: rows,
            copy_rows: rows,
            key: Vec::new(),
            missing,
            extra,
            changed,
            lacking: Vec::new(),
        }
    }

    pub fn differing(&self) -> u64 {
        self.missing.count + self.extra.count + self.changed.count
    }

    pub fn is_equal(&self) -> bool {
        self.differing() == 0 && self.lacking.is_empty()
    }

    /// What it takes to make the copy equal, such as "2 added, 0 changed and 1 deleted".
    pub fn writes(&self) -> String {
        let Comparison { missing, changed, extra, .. } = self;
        format!("{} added, {} changed and {} deleted", missing.count, changed.count, extra.count)
    }
}

/// How far a table has been found equal, so that its comparison can go on at a later point.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bookmark {
    /// Changes with the table's key, after which `after` means nothing.
    pub key_digest: u64,
    pub after: Option<Key>,
    pub rows: u64,
}

/// What `--verify-except` names: a table or a column, with or without its schema.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exception(Vec<String>);

impl Exception {
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        let names = quote::split_dotted(text).filter(|names| names.len() <= 3);
        names.map(Exception).ok_or("expected one [SCHEMA.]TABLE or [SCHEMA.]TABLE.COLUMN")
    }

    /// Whether this names the whole table, or with `column`, that column of it.
    pub fn names(&self, table: &Name, column: Option<&str>) -> bool {
        let full = Vec::from_iter([table.schema.as_str(), &table.table].into_iter().chain(column));
        self.0 == full || self.0 == full[1..]
    }
}

impl fmt::Display for Exception {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.join("."))
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Rows {
    pub count: u64,
    pub examples: Vec<String>,
}
