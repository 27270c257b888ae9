//! Decides which table of the copy a change is written to, if any. Nothing here talks to a server.
//!
//! A change is skipped if its table awaits a load, has the change already, or is left behind.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use crate::copy::hiding::HiddenInBatch;
use crate::copy::record::CopyRecord;
use crate::copy::record::history::{self, Columns};
use crate::model::definition::Definition;
use crate::model::table::{Name, Table};
use crate::model::transaction::Transaction;
use crate::protocol::lsn::Lsn;
use crate::protocol::pgoutput::Oid;

const FOREVER: Lsn = Lsn(u64::MAX);

pub struct TableResolver<'a> {
    pub record: &'a CopyRecord,
    /// The stream's position before the batch.
    pub before: Lsn,
    /// The tables at these positions are left behind.
    pub waiting: &'a HashSet<Lsn>,
    pub hidden: &'a HiddenInBatch,
}

/// The table that a change is written to.
pub struct Destination<'a> {
    pub name: &'a Name,
    pub present: &'a Definition,
    /// `None` if it is not sure which of the row's columns is which.
    pub columns: Option<Columns<'a>>,
    /// The row may be older than the table's present definition.
    pub is_migrated: bool,
}

pub enum Resolution<'a> {
    /// The same as for the table's previous change.
    Unchanged,
    Skip,
    Write(Destination<'a>),
}

impl<'a> TableResolver<'a> {
    /// Also gives the last transaction for which the answer holds, while the table keeps its shape.
    pub fn resolve(&self, table: &Table, transaction: Lsn) -> (Option<Destination<'a>>, Lsn) {
        let followed = self.record.present_name(table).and_then(|name| {
            let entry = self.record.own(name)?;
            Some((name, entry, entry.definition.as_deref()?))
        });
        let Some((name, entry, present)) = followed else { return (None, FOREVER) };
        let own = self.record.positions.get(name);
        if own.is_some_and(|own| self.waiting.contains(own)) {
            return (None, FOREVER);
        }
        let position = own.copied().unwrap_or(self.before);
        if transaction <= position {
            return (None, position);
        }
        let since = entry.columns_before(transaction);
        // A value that events would hide is never written, whatever the catalog makes of its column.
        let hides = |now: &Columns<'_>| self.hidden.places(table).all(|place| now[place].is_none());
        let columns = history::align(table, since, present).filter(hides);
        let destination = Destination { name, present, columns, is_migrated: since.is_some() };
        (Some(destination), since.map_or(FOREVER, |earlier| earlier.until))
    }

    /// The tables that cannot take their changes in this batch, each with the reason.
    pub fn tables_to_resync(&self, batch: &[Transaction]) -> Vec<(Name, &'static str)> {
        let mut resolved = Resolved::default();
        let mut resyncs = Vec::new();
        for transaction in batch {
            let Some(changes) = transaction.changes() else { continue };
            for table in &changes.tables {
                if let Resolution::Write(Destination { name, columns: None, .. }) =
                    resolved.next(self, table, transaction.lsn)
                {
                    resyncs.push((name.clone(), "it is not sure which columns a row belongs in"));
                }
            }
            let incomplete =
                changes.incomplete.iter().filter_map(|it| self.resolve(it, transaction.lsn).0);
            resyncs
                .extend(incomplete.map(|it| (it.name.clone(), "a row came without a large value")));
            for &(root, partition) in &changes.partitions {
                let table = changes.tables.iter().find(|table| table.oid == root);
                let destination = table.and_then(|table| self.resolve(table, transaction.lsn).0);
                let strayed = destination
                    .filter(|it| it.present.parts.iter().all(|part| part.oid != partition));
                let Some(Destination { name, .. }) = strayed else { continue };
                resyncs.push((name.clone(), "a row went to a partition that it no longer has"));
                resyncs.extend(
                    self.detached(partition)
                        .map(|it| (it.clone(), "it was a partition for a while")),
                );
            }
        }
        resyncs
    }

    /// The table that was once this partition, if it is followed under its own name.
    fn detached(&self, partition: Oid) -> Option<&'a Name> {
        let is_it =
            |name: &&Name| self.record.following(name).is_some_and(|it| it.oid == partition);
        self.record.tables.keys().find(is_it)
    }
}

/// Each table's latest shape, and the last transaction for which its resolution holds.
#[derive(Default)]
pub struct Resolved(HashMap<Oid, (Arc<Table>, Lsn)>);

impl Resolved {
    pub fn next<'a>(
        &mut self,
        resolver: &TableResolver<'a>,
        table: &Arc<Table>,
        transaction: Lsn,
    ) -> Resolution<'a> {
        let holds = |(shape, until): &(_, Lsn)| Arc::ptr_eq(shape, table) && transaction <= *until;
        if self.0.get(&table.oid).is_some_and(holds) {
            return Resolution::Unchanged;
        }
        let (destination, until) = resolver.resolve(table, transaction);
        self.0.insert(table.oid, (table.clone(), until));
        destination.map_or(Resolution::Skip, Resolution::Write)
    }
}
