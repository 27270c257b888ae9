//! Keeps a new column's values out of a copy with exclusions, until the column is known to be harmless.
//!
//! The catalog is ahead of the stream, and shows only a column's last name. In the backlog, that column
//! may have an excluded name. So what takes values from the catalog's side, a load or a new column's
//! default, waits until the exclusions have examined the stream up to the look that found the column.
//! After a crash, every column counts as new.

use std::collections::HashMap;
use std::sync::Arc;

use crate::model::definition::Definition;
use crate::model::transaction::Transaction;
use crate::protocol::lsn::Lsn;
use crate::protocol::pgoutput::Oid;

/// It stays empty in a copy with no exclusions.
#[derive(Default)]
pub struct NewColumns {
    tables: HashMap<Oid, Sighting>,
    /// The exclusions have examined the stream up to here.
    examined: Option<Lsn>,
}

/// When a table was first seen with its newest column.
#[derive(Clone, Copy)]
struct Sighting {
    last_number: i16,
    flushed: Lsn,
    /// The stream has shown a row with the table's present columns.
    has_row: bool,
}

impl NewColumns {
    /// The source had flushed its WAL up to `flushed` after the look. `batch` has been examined.
    pub fn note_look(&mut self, tables: &[Arc<Definition>], flushed: Lsn, batch: &[Transaction]) {
        let sighting = |table: &Arc<Definition>| {
            let last_number = table.last_number;
            let known = self.tables.get(&table.oid).filter(|it| it.last_number == last_number);
            let first = || Sighting { last_number, flushed, has_row: has_row_of(batch, table) };
            (table.oid, known.copied().unwrap_or_else(first))
        };
        self.tables = tables.iter().map(sighting).collect();
    }

    /// Gives whether a table's wait has ended. A new look must then show what the exclusions have learned.
    pub fn note_examined(&mut self, through: Lsn) -> bool {
        let before = self.examined;
        self.examined = before.max(Some(through));
        self.tables.values().any(|it| before < Some(it.flushed) && it.flushed <= through)
    }

    /// The position that the stream must pass before the table is loaded, if it has yet to.
    pub fn load_waits_for(&self, table: &Definition) -> Option<Lsn> {
        Some(self.tables.get(&table.oid)?.flushed).filter(|flushed| self.examined < Some(*flushed))
    }

    /// The position that the stream must pass before the columns that are new since `loaded` are added.
    pub fn default_waits_for(&self, loaded: &Definition, table: &Definition) -> Option<Lsn> {
        let mut new = table.columns.iter().filter(|column| column.number > loaded.highest_number());
        let is_unproven = !self.tables.get(&table.oid)?.has_row && new.any(|it| it.has_missing);
        self.load_waits_for(table).filter(|_| is_unproven)
    }
}

/// Whether the batch has a row with these columns, which is no older than their last alteration.
fn has_row_of(batch: &[Transaction], table: &Definition) -> bool {
    let columns = table.streamed();
    let is_current = |xid: u32| {
        let mut altered_by = columns.iter().filter_map(|it| it.version.parse::<u32>().ok());
        altered_by.all(|altered_by| xid.wrapping_sub(altered_by).cast_signed() >= 0)
    };
    let described =
        batch.iter().filter_map(|it| it.commit.zip(it.changes().filter(|it| it.described)));
    let mut rows =
        described.filter(|(commit, _)| is_current(commit.xid)).flat_map(|it| &it.1.tables);
    rows.any(|row| {
        row.oid == table.oid
            && row.columns.iter().map(|it| &it.name).eq(columns.iter().map(|it| &it.name))
    })
}
