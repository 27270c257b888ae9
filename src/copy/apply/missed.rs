//! Decides whether a table that has been loaded can go on from where the stream stands.
//!
//! The stream passes over a table's changes while it loads. If none of them came after the load's
//! point, the table has missed nothing, and joins at once. Otherwise it waits until the WAL is read
//! again. Tables of one load wait together, so that they stay consistent with each other.

use std::collections::{HashMap, HashSet};

use crate::copy::record::CopyRecord;
use crate::model::table::Name;
use crate::protocol::lsn::Lsn;
use crate::protocol::pgoutput::Oid;

/// What has gone by in one reading of the WAL, be it applied or not.
pub struct Missed {
    start: Lsn,
    /// The last transaction that changed each table.
    last: HashMap<Oid, Lsn>,
}

impl Missed {
    pub fn since(start: Lsn) -> Self {
        Missed { start, last: HashMap::new() }
    }

    pub fn note(&mut self, table: Oid, transaction: Lsn) {
        self.last.insert(table, transaction);
    }

    /// The positions at which tables wait for the WAL to be read again.
    pub fn waiting(&self, record: &CopyRecord) -> HashSet<Lsn> {
        let behind =
            record.positions.iter().filter(|(name, own)| self.last_change(record, name) > **own);
        behind.map(|(_, own)| *own).collect()
    }

    /// So far, the table has not changed after this.
    pub fn last_change(&self, record: &CopyRecord, name: &Name) -> Lsn {
        let last = record.following(name).and_then(|table| self.last.get(&table.oid));
        last.map_or(self.start, |last| self.start.max(*last))
    }
}
