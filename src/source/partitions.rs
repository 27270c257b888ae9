//! Whether an old row of a partitioned table is whole.
//!
//! Rows arrive under their root's name, marked whole if the root has REPLICA IDENTITY FULL. But
//! what was logged depends on the partition, and the rest arrives as null. The catalog cannot tell,
//! since the partition may have been altered or dropped meanwhile. The stream can: before a
//! partition's first row, and after any DDL, it describes the root and then that partition.

use std::collections::{HashMap, HashSet};

use crate::model::table::Table;
use crate::model::{Cell, Old};
use crate::protocol::pgoutput::{Oid, Relation};

#[derive(Default)]
pub struct Partitions {
    /// The tables that were described since the last change, in order. Each has the columns of its
    /// replica identity, unless that is FULL.
    described: Vec<(Oid, Option<Vec<String>>)>,
    roots: HashMap<Oid, Root>,
    /// See [`Changes::partitions`](crate::model::transaction::Changes::partitions).
    pub written: Vec<(Oid, Oid)>,
}

/// What is known of a root's partitions.
#[derive(Default)]
struct Root {
    /// The partitions that log only some columns of an old row.
    partial: HashSet<Oid>,
    /// The columns that any partition in `partial` has logged.
    logged: HashSet<String>,
}

impl Partitions {
    pub fn note_relation(&mut self, relation: &Relation) {
        let columns = relation.attributes.iter().filter(|attribute| attribute.identity);
        let names = columns.map(|column| column.name.clone());
        self.described.push((relation.oid, (!relation.identity_full).then(|| names.collect())));
    }

    /// Call this for each row. If the last two descriptions were of its table and then of another
    /// table, the second is the row's partition.
    #[inline]
    pub fn note_row(&mut self, table: Oid) {
        if let Some((partition, identity)) = self.described.pop() {
            if self.described.last().is_some_and(|(root, _)| *root == table) && partition != table {
                let root = self.roots.entry(table).or_default();
                match identity {
                    None => root.partial.remove(&partition),
                    Some(_) => root.partial.insert(partition),
                };
                root.logged.extend(identity.into_iter().flatten());
                self.written.push((table, partition));
            }
            self.described.clear();
        }
    }

    /// A truncation describes tables that have nothing to do with each other.
    pub fn note_truncation(&mut self) {
        self.described.clear();
    }

    /// A row does not name its partition. So if some partitions are partial, an old row is whole
    /// only if it has a value in a column that none of them logs.
    pub fn mark_whole<'a>(&self, table: &Table, old: Old<'a>) -> Old<'a> {
        let Some(root) = self.roots.get(&table.oid) else { return old };
        let mut cells = table.columns.iter().zip(old.tuple.cells());
        let whole = root.partial.is_empty()
            || cells
                .any(|(column, cell)| cell != Cell::Null && !root.logged.contains(&column.name));
        Old { whole, ..old }
    }
}
