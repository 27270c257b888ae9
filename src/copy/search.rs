//! Searches the tables that a copy already holds, once after each change of its exclusions.
//!
//! Only its values show that a column holds whole rows of an excluded column's table, as an audit
//! trail's does. The stream and the loads examine the rows that they bring, but nothing would bring an
//! old row again. So a thread scans the source's tables, and the next plan drops what it has found.
//!
//! The search is recorded as done only after its suspects have been dropped. After a crash it starts again.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use crossbeam_channel::{Receiver, bounded};
use parking_lot::Mutex;

use super::background::{Background, check_wanted};
use super::record::CopyRecord;
use super::table;
use crate::error::{Error, Kind, Result};
use crate::model::definition::Definition;
use crate::model::table::Name;
use crate::protocol::pgoutput::Oid;
use crate::runtime::retry::Retry;
use crate::source::chunks::{self, MOST_TABLES};
use crate::source::publication;
use crate::source::rows::Rows;

/// A snapshot holds back vacuum, so only tables of less than this many bytes share one.
const SMALL: u64 = 16 << 20;

/// The route's end. Dropping it cancels the search.
pub struct Search {
    cancelled: Arc<AtomicBool>,
    outcome: Receiver<Result<()>>,
    /// The first of the tables whose scan has failed last, and why.
    trouble: Arc<Mutex<Option<(Name, Error)>>>,
}

impl Search {
    /// If the copy holds no table yet, the search has ended at once.
    pub fn start(background: &Background, record: &CopyRecord) -> Result<Self> {
        let held = record.tables.keys().filter_map(|name| record.own(name)?.definition.as_ref());
        let tables = Vec::from_iter(held.map(|table| (table.oid, table.name.clone())));
        let (tell, outcome) = bounded(1);
        let search = Search { cancelled: Arc::default(), outcome, trouble: Arc::default() };
        if tables.is_empty() {
            drop(tell.send(Ok(())));
            return Ok(search);
        }
        log::info!("searching the copied tables for whole rows that have an excluded column");
        let (cancelled, trouble) = (search.cancelled.clone(), search.trouble.clone());
        background.spawn("search", move |background| {
            drop(tell.send(scan_all(&background, &tables, &cancelled, &trouble)));
        })?;
        Ok(search)
    }

    /// Gives the outcome, once it has come.
    pub fn poll(&self) -> Option<Result<()>> {
        self.outcome.try_recv().ok()
    }

    pub fn trouble(&self) -> Option<(Name, Error)> {
        self.trouble.lock().clone()
    }
}

impl Drop for Search {
    fn drop(&mut self) {
        self.cancelled.store(true, SeqCst);
    }
}

/// Tables that fail together are tried again in halves, after the others. So one table holds up no other.
fn scan_all(
    background: &Background,
    tables: &[(Oid, Name)],
    cancelled: &AtomicBool,
    trouble: &Mutex<Option<(Name, Error)>>,
) -> Result<()> {
    let mut left = VecDeque::from_iter(tables.chunks(MOST_TABLES));
    let mut retry = Retry::new(background.retry_for);
    while !left.is_empty() {
        retry.run(|| {
            let Some(some) = left.pop_front() else { return Ok(()) };
            let outcome = scan(background, some, cancelled).map_err(failed);
            if let Err(error) = &outcome {
                *trouble.lock() = Some((some[0].1.clone(), error.clone()));
                left.extend(some.chunks(some.len().div_ceil(2)));
            }
            outcome
        })?;
        *trouble.lock() = None;
    }
    Ok(())
}

/// Any present snapshot will do, and so the scan needs no slot: the stream examines all later values.
fn scan(background: &Background, tables: &[(Oid, Name)], cancelled: &AtomicBool) -> Result<()> {
    check_wanted(cancelled)?;
    let Background { source, spill_folder, hiding, .. } = background;
    let oids = Vec::from_iter(tables.iter().map(|(oid, _)| *oid));
    let mut sql = source.sql()?;
    let before = publication::tables_among(&mut sql, &source.publication, Some(&oids))?;
    let sizes = table::sizes(&mut sql, &oids)?;
    // It would be idle for as long as the scan takes.
    drop(sql);
    let is_small = |table: &Definition| sizes.get(&table.oid).is_none_or(|it| it.bytes < SMALL);
    let mut rows = Rows::connect(source, spill_folder.clone())?;
    for some in before.chunk_by(|one, next| is_small(one) && is_small(next)) {
        rows.begin_own_snapshot()?;
        rows.check_readable(some)?;
        hiding.search_and_hide(&mut some.to_vec(), &mut rows, &mut || check_wanted(cancelled))?;
        rows.end()?;
    }
    let after = publication::tables_among(&mut source.sql()?, &source.publication, Some(&oids))?;
    // The scan went by the columns' names.
    let is_altered =
        |now: &Definition| before.iter().any(|it| it.oid == now.oid && it.is_altered_in(now));
    after.into_iter().find(is_altered).map_or(Ok(()), |it| Err(chunks::was_altered(&it.name)))
}

fn failed(error: Error) -> Error {
    let error = chunks::blame_migration(error);
    let kind = match error.kind() {
        Kind::Stopped => return error,
        // A migration has passed.
        Kind::Busy => Kind::Temporary,
        // No transaction is to blame, and none could be skipped.
        Kind::Rejected => Kind::Fatal,
        kind => kind,
    };
    error.with_kind(kind).context("cannot search for excluded values")
}
