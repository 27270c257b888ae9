//! Cuts the chunks that are read into parts, and finds each part its place in the stream.
//!
//! ```text
//! Reading ── a chunk comes ──▶ Marked ── the stream passes the mark ──▶ delivered
//!    ▲                           ▲─────────── the chunk has more rows ───────┤
//!    └───────────────────────────────────────── it has none ─────────────────┘
//! ```
//!
//! The mark is an LSN later than every commit that the chunk's snapshot sees. A part takes the first
//! position, at or after the mark, that no transaction has, and carries its rows as they stand at that
//! position. Each part has a fresh mark, so what was committed during one part is delivered before the
//! next part, or after it if the sink is so quick that the two come within [`FRESH`].

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::{Receiver, RecvTimeoutError};

use super::recent::Recent;
use super::size::PartSize;
use crate::error::{Error, Result};
use crate::model::Cell;
use crate::model::range::Key;
use crate::model::table::Table;
use crate::model::transaction::{Body, Changes, Transaction};
use crate::pg::client::Client;
use crate::protocol::lsn::Lsn;
use crate::route::delivery::Delivery;
use crate::runtime::units;
use crate::source::Source;
use crate::source::backfill::{self, BackfillChunk, for_each_row};
use crate::state::backfill::BackfillCursor;
use crate::state::requests::BackfillOrder;

/// For this long, the mark that came with a chunk is good, which saves the route the wait for another.
const FRESH: Duration = Duration::from_millis(100);

/// One reading of the source. After any error, a new one starts at the cursor.
pub struct BackfillParts {
    chunks: Receiver<Result<Option<BackfillChunk>>>,
    /// The rows that have yet to be delivered.
    chunk: Option<BackfillChunk>,
    /// The part that has been given all of the chunk's rows, which saves copying them.
    borrower: Option<Delivery>,
    mark: Option<Lsn>,
    recent: Recent,
    /// The route has been offered the stream up to here, though it may not have finished.
    noted: Lsn,
    sql: Client,
    spill_folder: Arc<Path>,
}

impl BackfillParts {
    pub fn start(
        source: &Source,
        stream_folder: Arc<Path>,
        order: &BackfillOrder,
        cursor: &BackfillCursor,
    ) -> Result<Self> {
        let sql = source.sql()?;
        let chunks =
            backfill::spawn(source.clone(), stream_folder.clone(), order.clone(), cursor.clone())?;
        let spill_folder = stream_folder;
        let recent = Recent::new(spill_folder.clone());
        Ok(BackfillParts {
            chunks,
            chunk: None,
            borrower: None,
            mark: None,
            recent,
            noted: Lsn(0),
            sql,
            spill_folder,
        })
    }

    /// Gets the next part's rows and mark ready, waiting up to `patience` for a chunk. Gives false once
    /// every row has been delivered.
    pub fn prepare(&mut self, patience: Duration) -> Result<bool> {
        if self.chunk.is_none() {
            let chunk = match self.chunks.recv_timeout(patience) {
                Ok(chunk) => chunk?,
                Err(RecvTimeoutError::Timeout) => return Ok(true),
                Err(RecvTimeoutError::Disconnected) => {
                    return Err(Error::temporary("the thread that reads the rows has ended"));
                }
            };
            let Some(chunk) = chunk else { return Ok(false) };
            self.recent.start_over(&chunk.snapshot)?;
            self.mark = chunk.mark.filter(|(_, at)| at.elapsed() < FRESH).map(|(lsn, _)| lsn);
            self.chunk = Some(chunk);
        }
        // If the stream has passed the mark, a part still needs a later position, which a quiet source
        // would not give. A new mark in place of the old one could be passed again and again.
        if self.mark.is_none_or(|mark| mark <= self.noted) {
            let mark = backfill::mark(&mut self.sql)?;
            self.mark.get_or_insert(mark);
        }
        Ok(true)
    }

    /// The earliest position that the next part can take. `None` while its rows are being read.
    pub fn earliest(&self) -> Option<Lsn> {
        Some(self.mark?.max(Lsn(self.noted.0 + 1)))
    }

    /// Whether the next part is a whole table that is larger than a part should be.
    pub fn is_oversized(&self, size: &PartSize) -> bool {
        self.chunk.as_ref().is_some_and(|it| it.key.is_empty()) && self.rows_left() > size.rows()
    }

    /// The part that goes before `next`, if one does. Until [`Self::pass`], the same `next` gives the
    /// same part.
    pub fn part_before(&mut self, next: &Delivery, size: &PartSize) -> Result<Option<Delivery>> {
        // To acknowledge the start of a commit record does not pass that commit.
        let first = next.transactions().first().and_then(Transaction::changes);
        let lsn = first.map_or(next.through, |changes| changes.commit_lsn);
        let is_due = self.earliest().is_some_and(|earliest| lsn >= earliest);
        if !is_due {
            return Ok(None);
        }
        self.take_back_rows()?;
        let Some(chunk) = &mut self.chunk else { return Ok(None) };
        self.recent.apply_to(chunk, &mut self.sql)?;
        let usual = if chunk.key.is_empty() { u64::MAX } else { size.rows() };
        let most = size.after_rejection().unwrap_or(usual);
        let mut rows = Changes::for_backfill(self.spill_folder.clone());
        let takes_all = chunk.rows.count() <= most;
        if takes_all {
            std::mem::swap(&mut rows, &mut chunk.rows);
        } else {
            for_each_row(&chunk.rows, |row| {
                if rows.count() < most { chunk.push_to(&mut rows, row) } else { Ok(()) }
            })?;
        }
        let part = Transaction { lsn, commit: None, body: Body::Changes(rows) };
        let part = Delivery::new(vec![part], lsn, true);
        self.borrower = takes_all.then(|| part.clone());
        Ok(Some(part))
    }

    fn rows_left(&self) -> u64 {
        let kept = self.chunk.as_ref().map_or(0, |chunk| chunk.rows.count());
        self.borrower.as_ref().map_or(kept, Delivery::count)
    }

    /// For a part that the sink has not taken whole.
    fn take_back_rows(&mut self) -> Result<()> {
        let (Some(part), Some(chunk)) = (self.borrower.take(), &mut self.chunk) else {
            return Ok(());
        };
        let mut rows = Changes::for_backfill(self.spill_folder.clone());
        for lent in part.transactions().iter().filter_map(Transaction::changes) {
            for_each_row(lent, |row| chunk.push_to(&mut rows, row))?;
        }
        chunk.rows = rows;
        Ok(())
    }

    /// The sink has finished with the first `count` rows of the part at `lsn`. Gives the cursor after
    /// those rows.
    pub fn pass(
        &mut self,
        count: u64,
        lsn: Lsn,
        cursor: &BackfillCursor,
    ) -> Result<BackfillCursor> {
        self.mark = None;
        let has_more = count < self.rows_left();
        if has_more {
            self.take_back_rows()?;
        }
        self.borrower = None;
        let Some(mut chunk) = self.chunk.take() else { return Ok(cursor.clone()) };
        let BackfillChunk { table_index, key_digest, .. } = chunk;
        let mut cursor = if (cursor.table, cursor.key_digest) == (table_index, key_digest) {
            cursor.clone()
        } else {
            BackfillCursor { key_digest, ..cursor.at_table(table_index) }
        };
        cursor.rows += count;
        cursor.estimated_rows = chunk.estimated_rows;
        cursor.lsn = lsn;
        if has_more {
            cursor.after = self.remove_first(count, &mut chunk)?.or(cursor.after);
            self.chunk = Some(chunk);
        } else if chunk.through.is_some() {
            cursor.after = chunk.through;
        } else {
            let rows = units::count(cursor.rows, "row");
            log::info!("backfilled {rows} of {}", chunk.table.name);
            cursor = cursor.at_table(chunk.table_index + 1);
        }
        Ok(cursor)
    }

    /// Gives the key of the last row that was removed, if the rows are in the order of a key.
    fn remove_first(&self, count: u64, chunk: &mut BackfillChunk) -> Result<Option<Key>> {
        let mut rest = Changes::for_backfill(self.spill_folder.clone());
        let (mut index, mut last_key) = (0, None);
        for_each_row(&chunk.rows, |row| {
            index += 1;
            if index == count && !chunk.key.is_empty() {
                let cells = Vec::from_iter(row.cells());
                let text = |&place: &usize| match cells.get(place) {
                    Some(Cell::Text(text)) => String::from_utf8(text.to_vec()).ok(),
                    _ => None,
                };
                last_key = chunk.key.iter().map(text).collect();
            }
            if index > count { chunk.push_to(&mut rest, row) } else { Ok(()) }
        })?;
        chunk.rows = rest;
        Ok(last_key)
    }

    /// Call before the route gets `next`. From then on, no part can go before `next`.
    pub fn note(&mut self, next: &Delivery, is_wanted: impl Fn(&Table) -> bool) -> Result<()> {
        let known = self.chunk.as_ref().map(|chunk| &chunk.snapshot);
        for transaction in next.after(self.noted).transactions() {
            self.recent.note(transaction, known, &is_wanted)?;
        }
        self.noted = self.noted.max(next.through);
        Ok(())
    }
}
