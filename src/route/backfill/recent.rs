//! Brings a chunk's rows up to the stream's position, with the changes that its snapshot has not seen.
//!
//! Those changes have gone to the route already, so the rows as they were read would be stale. A row with
//! a unique key may safely get a change that the snapshot has seen, as long as all later changes follow.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use super::matching::{ask_for_rereading, keep_matching};
use super::unmatched::Unmatched;
use crate::error::{Error, Kind, Result};
use crate::model::id::Tag;
use crate::model::spill::Spill;
use crate::model::table::Table;
use crate::model::transaction::{Changes, Transaction};
use crate::model::{Cell, Change, Old, Tuple, WalRecord, filled};
use crate::pg::client::Client;
use crate::protocol::Cursor;
use crate::runtime::digest::digest;
use crate::runtime::memory;
use crate::source::backfill::{BackfillChunk, for_each_row};
use crate::source::chunks::was_altered;
use crate::source::row_snapshot::{CommitRecord, RowSnapshot};

/// A chunk is read again if its changes would take more memory than this.
const MOST_BYTES: usize = 4 << 20;
const BYTES_FOR_AN_ENTRY: usize = 64;

/// The changes to a backfill's tables that were delivered, and that some snapshot may not see.
pub struct Recent {
    /// Each change stores its [`CommitRecord`] in the fields for its own number and LSN.
    changes: Changes,
    /// How many of the changes have been applied to the present chunk's rows.
    applied: u64,
    spill_folder: Arc<Path>,
}

impl Recent {
    pub fn new(spill_folder: Arc<Path>) -> Self {
        Recent { changes: Changes::new(spill_folder.clone()), applied: 0, spill_folder }
    }

    /// `known` is the snapshot of the present chunk. Later snapshots see at least as much.
    pub fn note(
        &mut self,
        transaction: &Transaction,
        known: Option<&RowSnapshot>,
        is_wanted: impl Fn(&Table) -> bool,
    ) -> Result<()> {
        let (Some(commit), Some(changes)) = (transaction.commit, transaction.changes()) else {
            return Ok(());
        };
        let commit = CommitRecord { xid: commit.xid, lsn: changes.commit_lsn };
        let wanted = Vec::from_iter(changes.tables.iter().filter(|table| is_wanted(table)));
        if wanted.is_empty() || known.is_some_and(|snapshot| snapshot.surely_sees(commit)) {
            return Ok(());
        }
        transaction.events(Tag(0), |event| match event.change.table() {
            Some(table) if wanted.iter().any(|it| it.oid == table.oid) => {
                self.push(commit, event.change)
            }
            _ => Ok(()),
        })
    }

    /// For a new chunk: forgets the changes that its snapshot sees.
    pub fn start_over(&mut self, snapshot: &RowSnapshot) -> Result<()> {
        let earlier = std::mem::replace(self, Recent::new(self.spill_folder.clone()));
        earlier.for_each(|commit, change| {
            if snapshot.surely_sees(commit) { Ok(()) } else { self.push(commit, change) }
        })
    }

    /// Fails with `Busy` if the chunk has to be read again.
    pub fn apply_to(&mut self, chunk: &mut BackfillChunk, sql: &mut Client) -> Result<()> {
        if self.applied == self.changes.count() {
            return Ok(());
        }
        if let Some(types) = &chunk.types {
            types.require_unaltered(sql, &chunk.table)?;
        }
        let naming = chunk.types.as_ref().map_or(&[][..], |types| &types.naming_columns);
        let mut unmatched = Unmatched::new(&chunk.table, naming);
        let mut patch = Patch::new(&chunk.table, Spill::small(self.spill_folder.clone()));
        let mut index = 0;
        self.for_each(|commit, change| {
            index += 1;
            let is_ours = change.table().is_some_and(|table| table.oid == chunk.table.oid);
            if !is_ours || index <= self.applied {
                return Ok(());
            }
            let is_deferrable = change.table().is_some_and(|table| table.deferrable_key);
            if (!patch.has_key || is_deferrable) && chunk.snapshot.may_see(commit) {
                return Err(patch.outdated());
            }
            unmatched.add(change);
            patch.add(change)
        })?;
        if let Some(condition) = &chunk.condition {
            let mut matching = Spill::small(self.spill_folder.clone());
            keep_matching(sql, condition, &patch.added, &mut matching)
                .map_err(|error| ask_for_rereading(error, &chunk.table.name))?;
            patch.added = matching;
        }
        let mut rows = Changes::for_backfill(self.spill_folder.clone());
        patch.apply(&chunk.rows, &mut unmatched, |row| chunk.push_to(&mut rows, row))?;
        if unmatched.resembles_any(&rows)? {
            return Err(patch.outdated());
        }
        (chunk.rows, self.applied) = (rows, index);
        Ok(())
    }

    fn push(&mut self, commit: CommitRecord, change: Change<'_>) -> Result<()> {
        self.changes.push_as(commit.xid.into(), WalRecord::at(commit.lsn), change)
    }

    fn for_each(
        &self,
        mut visit: impl FnMut(CommitRecord, Change<'_>) -> Result<()>,
    ) -> Result<()> {
        self.changes.for_each(memory::AS_TEXT, |xid, _, record, change| {
            visit(CommitRecord { xid: xid as u32, lsn: record.lsn }, change)
        })
    }
}

/// What some changes do to the rows of a chunk. A row is known by the digest of its key, or in a table
/// with no key by that of all its values.
struct Patch<'a> {
    table: &'a Table,
    has_key: bool,
    edits: HashMap<u64, Edit>,
    /// The rows that a table with no key has gained. Its one part must be the whole table, while a
    /// receiver can tell a new row with a key by that row's own event.
    added: Spill,
    /// Under a deferrable key, which rows may share for a moment: by the digest of each whole row, how
    /// many more such rows have gone than come. A new one comes whole by its own event.
    departures: HashMap<u64, i64>,
    bytes: usize,
}

enum Edit {
    /// The row's new values, of which large ones may be unchanged.
    Update(Vec<u8>),
    /// How many such rows have been deleted.
    Remove(u64),
}

impl<'a> Patch<'a> {
    fn new(table: &'a Table, added: Spill) -> Self {
        Patch {
            table,
            has_key: table.has_whole_key(),
            edits: HashMap::new(),
            added,
            departures: HashMap::new(),
            bytes: 0,
        }
    }

    fn add(&mut self, change: Change<'_>) -> Result<()> {
        if !change.table().is_some_and(|table| has_same_shape(table, self.table)) {
            return Err(was_altered(&self.table.name));
        }
        match change {
            Change::Insert { table, new } if self.has_key && table.deferrable_key => {
                self.count(new.cells(), -1);
            }
            Change::Delete { table, old } | Change::Update { table, old: Some(old), .. }
                if self.has_key && table.deferrable_key && old.whole =>
            {
                self.count(old.tuple.cells(), 1);
                if let Change::Update { new, .. } = change {
                    self.count(filled(new, Some(old)), -1);
                }
            }
            Change::Insert { new, .. } => self.insert(encode(new.width(), new.cells()))?,
            Change::Delete { old, .. } => self.remove(old)?,
            // Under another replica identity, our key may have changed with no old row to show it.
            Change::Update { table, old: None, .. } if !has_same_key(table, self.table) => {
                return Err(was_altered(&self.table.name));
            }
            Change::Update { old, new, .. } => self.update(old, new)?,
            _ => return Err(self.outdated()),
        }
        if self.bytes > MOST_BYTES { Err(self.outdated()) } else { Ok(()) }
    }

    fn count<'c>(&mut self, row: impl Iterator<Item = Cell<'c>>, departures: i64) {
        *self.departures.entry(whole_id(row)).or_default() += departures;
        self.bytes += BYTES_FOR_AN_ENTRY / 2;
    }

    fn insert(&mut self, row: Vec<u8>) -> Result<()> {
        if self.has_key { Ok(()) } else { self.added.push(&[&row]) }
    }

    fn remove(&mut self, old: Old<'_>) -> Result<()> {
        let id = self.id_of_old(old)?;
        let earlier = if let Some(Edit::Remove(count)) = self.edits.get(&id) { *count } else { 0 };
        self.set(id, Edit::Remove(earlier + 1));
        Ok(())
    }

    fn update(&mut self, old: Option<Old<'_>>, new: Tuple<'_>) -> Result<()> {
        let id = self.id(filled(new, old));
        let row = encode(new.width(), filled(new, old));
        match old {
            Some(old) if !self.has_key || self.id_of_old(old)? != id => {
                self.remove(old).and_then(|()| self.insert(row))
            }
            None if !self.has_key => Err(self.outdated()),
            _ => {
                match self.edits.get(&id) {
                    // The row that was read has gone, and another has its key.
                    Some(Edit::Remove(_)) => {}
                    Some(Edit::Update(earlier)) => {
                        self.set(id, Edit::Update(merge(parse(earlier)?, parse(&row)?)))
                    }
                    None => self.set(id, Edit::Update(row)),
                }
                Ok(())
            }
        }
    }

    fn set(&mut self, id: u64, edit: Edit) {
        let size = |edit: &Edit| match edit {
            Edit::Update(row) => BYTES_FOR_AN_ENTRY + row.len(),
            Edit::Remove(_) => BYTES_FOR_AN_ENTRY,
        };
        self.bytes += size(&edit);
        self.bytes -= self.edits.insert(id, edit).as_ref().map_or(0, size);
    }

    fn apply(
        &mut self,
        rows: &Changes,
        unmatched: &mut Unmatched,
        mut keep: impl FnMut(Tuple<'_>) -> Result<()>,
    ) -> Result<()> {
        let mut edits = std::mem::take(&mut self.edits);
        let mut keep = |row: Tuple<'_>| {
            let has_gone = !self.departures.is_empty()
                && self.departures.get(&whole_id(row.cells())) > Some(&0);
            if has_gone { Ok(()) } else { keep(row) }
        };
        let mut patch = |row: Tuple<'_>| {
            unmatched.remove(row);
            if edits.is_empty() {
                return keep(row);
            }
            match edits.get_mut(&self.id(row.cells())) {
                None | Some(Edit::Remove(0)) => keep(row),
                Some(Edit::Update(new)) => keep(parse(&merge(row, parse(new)?))?),
                Some(Edit::Remove(count)) => {
                    *count -= 1;
                    Ok(())
                }
            }
        };
        for_each_row(rows, &mut patch)?;
        self.added.for_each(|row| patch(parse(row)?))
    }

    fn id_of_old(&self, old: Old<'_>) -> Result<u64> {
        let mut cells = old.tuple.cells().zip(&self.table.columns);
        let has_whole_key = cells.all(|(cell, column)| !column.key || cell != Cell::Null);
        let is_known = if self.has_key { has_whole_key } else { old.whole };
        if is_known { Ok(self.id(old.tuple.cells())) } else { Err(self.outdated()) }
    }

    fn id<'c>(&self, cells: impl Iterator<Item = Cell<'c>>) -> u64 {
        let cells = cells.zip(&self.table.columns).filter(|(_, it)| it.key || !self.has_key);
        digest(encode(0, cells.map(|(cell, _)| cell)))
    }

    fn outdated(&self) -> Error {
        Error::new(Kind::Busy, format!("{} changed too much while it was read", self.table.name))
    }
}

fn has_same_shape(one: &Table, other: &Table) -> bool {
    let [ours, theirs] = [one, other]
        .map(|table| table.columns.iter().map(|it| (&it.name, it.type_oid, it.type_modifier)));
    one.name == other.name && ours.eq(theirs)
}

fn has_same_key(one: &Table, other: &Table) -> bool {
    one.columns.iter().zip(&other.columns).all(|(ours, theirs)| ours.key == theirs.key)
}

/// The `later` row, with each unchanged value taken from the `earlier`.
fn merge(earlier: Tuple<'_>, later: Tuple<'_>) -> Vec<u8> {
    encode(later.width(), filled(later, Some(Old { tuple: earlier, whole: true })))
}

fn whole_id<'a>(row: impl Iterator<Item = Cell<'a>>) -> u64 {
    digest(encode(0, row))
}

fn parse(row: &[u8]) -> Result<Tuple<'_>> {
    Tuple::parse(&mut Cursor(row))
}

fn encode<'a>(width: usize, cells: impl Iterator<Item = Cell<'a>>) -> Vec<u8> {
    let mut row = Vec::new();
    Tuple::write(width, cells, &mut row);
    row
}
