//! Gathers pgoutput's messages into whole transactions.
//!
//! Each row is stored with the shape that its table had at that row, since a table can change
//! inside a transaction. An assembler lives as long as one link: the server describes every table
//! anew after a reconnect, and sends an unfinished transaction again from its start.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use super::catalog::Catalog;
use crate::error::Result;
use crate::lsn::Lsn;
use crate::model::table::Table;
use crate::model::transaction::Changes;
use crate::model::{Change, Commit, Old};
use crate::protocol::malformed;
use crate::protocol::pgoutput::{Message, Oid};

pub struct Assembler {
    tables: HashMap<Oid, Arc<Table>>,
    /// The xid and the changes so far, between Begin and Commit.
    open: Option<(u32, Changes)>,
    spill_folder: Arc<Path>,
    /// The prefixes of the messages that any route wants.
    outboxes: Vec<String>,
}

/// What a message meant for the reader.
pub enum Step {
    Began { commit_lsn: Lsn, committed_at: i64 },
    Continued,
    Committed { end_lsn: Lsn, commit: Commit, changes: Changes },
}

impl Assembler {
    pub fn new(spill_folder: Arc<Path>, outboxes: Vec<String>) -> Self {
        Assembler { tables: HashMap::new(), open: None, spill_folder, outboxes }
    }

    /// The size of the unfinished transaction.
    pub fn size(&self) -> u64 {
        self.open.as_ref().map_or(0, |(_, changes)| changes.size())
    }

    pub fn accept(&mut self, payload: &[u8], catalog: &mut Catalog) -> Result<Step> {
        let outside = || malformed("a change outside any transaction");
        let table =
            |oid| self.tables.get(&oid).ok_or_else(|| malformed("a row of an unknown table"));
        // Whether an old row is whole depends on the partition that it came from; see the catalog.
        let shaped = |old, table: &Table| Old { whole: table.identity_full, ..old };
        let mut push = |change| self.open.as_mut().ok_or_else(outside)?.1.push(change);
        match Message::parse(payload)? {
            Message::Begin { commit_lsn, committed_at, xid } => {
                if self.open.replace((xid, Changes::new(self.spill_folder.clone()))).is_some() {
                    return Err(malformed("a transaction inside another"));
                }
                return Ok(Step::Began { commit_lsn, committed_at });
            }
            Message::Commit { end_lsn, committed_at } => {
                let (xid, changes) = self.open.take().ok_or_else(outside)?;
                return Ok(Step::Committed {
                    end_lsn,
                    commit: Commit { xid, time: committed_at },
                    changes,
                });
            }
            Message::Relation(relation) => {
                let (xid, changes) = self.open.as_mut().ok_or_else(outside)?;
                changes.described = true;
                catalog.await_visibility(*xid)?;
                let table = catalog.table_of_relation(relation)?;
                if self.tables.get(&table.oid).is_none_or(|known| **known != table) {
                    self.tables.insert(table.oid, Arc::new(table));
                }
            }
            Message::Type { oid, schema, name } => catalog.note_type(oid, schema, name),
            Message::Insert { relation, new } => {
                push(Change::Insert { table: table(relation)?, new })?
            }
            Message::Update { relation, old, new } => {
                let table = table(relation)?;
                push(Change::Update { table, old: old.map(|old| shaped(old, table)), new })?;
            }
            Message::Delete { relation, old } => {
                let table = table(relation)?;
                push(Change::Delete { table, old: shaped(old, table) })?;
            }
            Message::Truncate { relations } => {
                relations
                    .into_iter()
                    .try_for_each(|oid| push(Change::Truncate { table: table(oid)? }))?;
            }
            // One that is not transactional may come from work that rolls back.
            Message::Emitted { transactional: true, prefix, content }
                if self.outboxes.iter().any(|wanted| wanted.as_bytes() == prefix) =>
            {
                push(Change::Message { prefix, content })?;
            }
            Message::Emitted { .. } | Message::Origin => {}
        }
        Ok(Step::Continued)
    }
}
