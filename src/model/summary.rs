//! Counts of events by table and operation. Saved with a route's position, so a stored format.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::Change;
use crate::runtime::units;

/// Limits the (table, operation) pairs, to keep a summary short. Further pairs count as `others`.
const MOST_KINDS: usize = 20;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Summary {
    kinds: Vec<(String, String, u64)>,
    others: u64,
}

impl Summary {
    pub fn add(&mut self, change: Change<'_>) {
        match change.table().map(|table| &table.name) {
            Some(name) if name.schema == "public" => self.add_as(&name.table, change.op(), 1),
            Some(name) => self.add_as(&format!("{}.{}", name.schema, name.table), change.op(), 1),
            None => self.add_as("outbox", change.op(), 1),
        }
    }

    pub fn merge(&mut self, other: &Summary) {
        self.others += other.others;
        for (table, op, count) in &other.kinds {
            self.add_as(table, op, *count);
        }
    }

    pub fn add_as(&mut self, table: &str, op: &str, count: u64) {
        match self.kinds.iter().position(|kind| kind.0 == table && kind.1 == op) {
            Some(known) => self.kinds[known].2 += count,
            None if self.kinds.len() < MOST_KINDS => {
                self.kinds.push((table.into(), op.into(), count))
            }
            None => self.others += count,
        }
    }
}

/// `purchases: 500 inserts, 1 update; stock: 2 updates`.
impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut kinds: Vec<_> = self.kinds.iter().collect();
        kinds.sort();
        let of_table = |kinds: &[&(String, String, u64)]| {
            let counts: Vec<_> =
                kinds.iter().map(|(_, op, count)| units::count(*count, op)).collect();
            format!("{}: {}", kinds[0].0, counts.join(", "))
        };
        let mut parts: Vec<_> = kinds.chunk_by(|a, b| a.0 == b.0).map(of_table).collect();
        parts.extend((self.others > 0).then(|| units::count(self.others, "other event")));
        f.write_str(&parts.join("; "))
    }
}
