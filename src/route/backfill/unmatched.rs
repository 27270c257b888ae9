//! Notices a change that shows a chunk's row with another name than the one that was read.
//!
//! A `regclass` prints the name that its object has at the time. If that name has changed and changed back,
//! or the object has come and gone, the catalog keeps no trace, and the change just matches no row.

use std::collections::{HashMap, HashSet};

use crate::error::Result;
use crate::model::table::Table;
use crate::model::transaction::Changes;
use crate::model::{Change, Tuple};
use crate::runtime::digest::digest;
use crate::source::backfill::for_each_row;

/// The rows that were updated or deleted, and that have not been found.
pub struct Unmatched {
    /// For each column, whether it tells a row from all others.
    identifying: Vec<bool>,
    /// The same, without the columns that name objects.
    nameless: Vec<bool>,
    /// Each row's digest of the former columns, and its digest of the latter.
    rows: HashMap<u64, u64>,
}

impl Unmatched {
    pub fn new(table: &Table, naming_columns: &[String]) -> Self {
        let names = HashSet::<&String>::from_iter(table.identifying_columns().map(|it| &it.name));
        let columns = || table.columns.iter().map(|column| &column.name);
        let is_nameless = |name| names.contains(name) && !naming_columns.contains(name);
        Unmatched {
            identifying: columns().map(|name| names.contains(name)).collect(),
            nameless: columns().map(is_nameless).collect(),
            rows: HashMap::new(),
        }
    }

    pub fn add(&mut self, change: Change<'_>) {
        let row = match change {
            _ if self.identifying == self.nameless => return,
            Change::Delete { old, .. } | Change::Update { old: Some(old), .. } => old.tuple,
            Change::Update { new, .. } => new,
            _ => return,
        };
        self.rows.insert(digest_of(row, &self.identifying), digest_of(row, &self.nameless));
    }

    pub fn remove(&mut self, row: Tuple<'_>) {
        if !self.rows.is_empty() {
            self.rows.remove(&digest_of(row, &self.identifying));
        }
    }

    /// Whether one of `rows` differs from an unmatched row only in names.
    pub fn resembles_any(&self, rows: &Changes) -> Result<bool> {
        let unmatched = HashSet::<&u64>::from_iter(self.rows.values());
        let mut resembles = false;
        if !unmatched.is_empty() {
            for_each_row(rows, |row| {
                resembles |= unmatched.contains(&digest_of(row, &self.nameless));
                Ok(())
            })?;
        }
        Ok(resembles)
    }
}

fn digest_of(row: Tuple<'_>, chosen: &[bool]) -> u64 {
    let cells = row.cells().zip(chosen).filter_map(|(cell, is_chosen)| is_chosen.then_some(cell));
    let mut encoded = Vec::new();
    Tuple::write(0, cells, &mut encoded);
    digest(encoded)
}
