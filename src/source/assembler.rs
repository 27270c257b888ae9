//! Gathers pgoutput's messages into whole transactions.
//!
//! Each row is stored with the shape that its table had at that row, since a table can change
//! inside a transaction. An assembler lives as long as one link: the server describes every table
//! anew after a reconnect, and sends an unfinished transaction again from its start.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use super::catalog::Catalog;
use super::partitions::Partitions;
use super::restriction_guard::RestrictionGuard;
use crate::error::{Error, Result};
use crate::model::table::Table;
use crate::model::transaction::Changes;
use crate::model::{Change, Commit, ReplicationOrigin};
use crate::protocol::lsn::Lsn;
use crate::protocol::malformed;
use crate::protocol::pgoutput::{Message, MessageSubject, Oid};
use crate::runtime::memory;
use crate::state::selection::Selection;

pub struct Assembler {
    tables: HashMap<Oid, Arc<Table>>,
    partitions: Partitions,
    pub guard: RestrictionGuard,
    /// The xid and the changes so far, between Begin and Commit.
    open: Option<(u32, Changes)>,
    spill_folder: Arc<Path>,
    selection: Selection,
}

/// What a message means for the caller, which reads the stream.
pub enum Step {
    /// `commit_lsn` is where the commit record will start.
    Began { commit_lsn: Lsn, committed_at: i64 },
    /// The caller has nothing to do.
    Continued,
    /// The message described a table, which may have taken a round trip to the catalog.
    Described,
    /// The transaction is whole, and `end_lsn` is its position.
    Committed { end_lsn: Lsn, commit: Commit, changes: Box<Changes> },
}

impl Assembler {
    pub fn new(spill_folder: Arc<Path>, selection: Selection, guard: RestrictionGuard) -> Self {
        let partitions = Partitions::default();
        Assembler { tables: HashMap::new(), partitions, guard, open: None, spill_folder, selection }
    }

    /// The size of the unfinished transaction.
    pub fn size(&self) -> u64 {
        self.open.as_ref().map_or(0, |(_, changes)| changes.size())
    }

    /// `lsn` is the position that the server gave with the message.
    pub fn accept(&mut self, lsn: Lsn, payload: &[u8], catalog: &mut Catalog) -> Result<Step> {
        let table = |oid| self.tables.get(&oid).ok_or_else(unknown_table);
        let mut push = |change: Change<'_>| {
            self.guard.push(&mut self.open.as_mut().ok_or_else(outside_transaction)?.1, lsn, change)
        };
        match Message::parse(payload)? {
            Message::Begin { commit_lsn, committed_at, xid } => {
                let mut changes = Changes::new(self.spill_folder.clone());
                changes.commit_lsn = commit_lsn;
                if self.open.replace((xid, changes)).is_some() {
                    return Err(malformed("a transaction inside another"));
                }
                return Ok(Step::Began { commit_lsn, committed_at });
            }
            Message::Commit { end_lsn, committed_at } => {
                let (xid, mut changes) = self.open.take().ok_or_else(outside_transaction)?;
                changes.partitions = std::mem::take(&mut self.partitions.written);
                let commit = Commit { xid, time: committed_at };
                return Ok(Step::Committed { end_lsn, commit, changes: Box::new(changes) });
            }
            Message::Relation(relation) => {
                let (xid, changes) = self.open.as_mut().ok_or_else(outside_transaction)?;
                changes.described = true;
                self.partitions.note_relation(&relation);
                let table = catalog.table_of_relation(relation, *xid)?;
                self.guard.admit(&mut catalog.sql, &table, *xid)?;
                if self.tables.get(&table.oid).is_none_or(|known| **known != table) {
                    self.tables.insert(table.oid, Arc::new(table));
                }
                return Ok(Step::Described);
            }
            Message::Type { oid, schema, name } => {
                catalog.type_names.insert(oid, (schema, name));
            }
            Message::Insert { relation, new } => {
                self.partitions.note_row(relation);
                push(Change::Insert { table: table(relation)?, new })?
            }
            Message::Update { relation, old, new } => {
                let table = table(relation)?;
                self.partitions.note_row(relation);
                let old = old.map(|old| self.partitions.mark_whole(table, old));
                push(Change::Update { table, old, new })?;
            }
            Message::Delete { relation, old } => {
                let table = table(relation)?;
                self.partitions.note_row(relation);
                push(Change::Delete { table, old: self.partitions.mark_whole(table, old) })?;
            }
            Message::Truncate { relations } => {
                self.partitions.note_truncation();
                for oid in relations {
                    push(Change::Truncate { table: table(oid)? })?;
                }
            }
            // A message that is not transactional may come from work that rolls back.
            Message::Emitted { transactional: true, prefix, content }
                if self.selection.wants(prefix) =>
            {
                push(Change::Message { prefix, content })?;
            }
            Message::Emitted { .. } => {}
            Message::Origin { commit_lsn, name } => {
                let name = String::from_utf8_lossy(name).into_owned();
                let (_, changes) = self.open.as_mut().ok_or_else(outside_transaction)?;
                changes.origin = Some(Box::new(ReplicationOrigin { name, commit_lsn }));
            }
        }
        Ok(Step::Continued)
    }

    /// Takes a message of which only the start could be kept, and rejects its transaction. The
    /// transaction is still read to its commit, which gives the position that `--skip` needs.
    pub fn accept_too_large(&mut self, start: &[u8], size: usize, commit_lsn: Lsn) -> Result<()> {
        let what = match MessageSubject::parse(start)? {
            MessageSubject::Row { relation } => {
                self.partitions.note_row(relation);
                let table = self.tables.get(&relation).ok_or_else(unknown_table)?;
                if self.guard.withholds(table, commit_lsn) {
                    return Ok(());
                }
                format!("a row of {}", table.name)
            }
            MessageSubject::Emitted { transactional: true, prefix }
                if self.selection.wants(prefix) =>
            {
                "an outbox message".to_owned()
            }
            MessageSubject::Emitted { .. } => return Ok(()),
        };
        self.open.as_mut().ok_or_else(outside_transaction)?.1.reject(memory::too_large(what, size));
        Ok(())
    }
}

fn outside_transaction() -> Error {
    malformed("a change outside any transaction")
}

fn unknown_table() -> Error {
    malformed("a row of an unknown table")
}
