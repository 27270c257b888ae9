//! Searches the tables that a copy already holds, once after each change of its exclusions.
//!
//! Only its values show that a column holds whole rows of an excluded column's table, as an audit
//! trail's does. The stream and the loads examine the rows that they bring, but nothing would bring an
//! old row again. So a thread scans the source's tables, and the next plan drops what it has found.
//!
//! The search is recorded as done only after its suspects are. After a crash it starts again.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use crossbeam_channel::{Receiver, bounded};

use super::background::{Background, check_wanted};
use super::record::CopyRecord;
use crate::error::{Error, Kind, Result};
use crate::protocol::pgoutput::Oid;
use crate::runtime::retry::Retry;
use crate::source::chunks::{self, MOST_TABLES};
use crate::source::publication;
use crate::source::rows::Rows;

/// The route's end. Dropping it cancels the search.
pub struct Search {
    cancelled: Arc<AtomicBool>,
    outcome: Receiver<Result<()>>,
}

impl Search {
    /// Gives `None` if the copy holds no table yet.
    pub fn start(background: &Background, record: &CopyRecord) -> Result<Option<Self>> {
        let held = record.tables.keys().filter_map(|name| record.own(name)?.definition.as_ref());
        let tables = Vec::from_iter(held.map(|table| table.oid));
        if tables.is_empty() {
            return Ok(None);
        }
        log::info!("searching the copied tables for whole rows that have an excluded column");
        let (tell, outcome) = bounded(1);
        let search = Search { cancelled: Arc::default(), outcome };
        let cancelled = search.cancelled.clone();
        background.spawn("search", move |background| {
            let mut retry = Retry::new(background.retry_for);
            let outcome = tables.chunks(MOST_TABLES).try_for_each(|tables| {
                retry.run_long(|_| attempt(&background, tables, &cancelled).map_err(failed))
            });
            drop(tell.send(outcome));
        })?;
        Ok(Some(search))
    }

    /// Gives the outcome, once it has come.
    pub fn poll(&self) -> Option<Result<()>> {
        self.outcome.try_recv().ok()
    }
}

impl Drop for Search {
    fn drop(&mut self) {
        self.cancelled.store(true, SeqCst);
    }
}

/// Any present snapshot will do, and so the search needs no slot: the stream examines all later rows.
fn attempt(background: &Background, tables: &[Oid], cancelled: &AtomicBool) -> Result<()> {
    check_wanted(cancelled)?;
    let Background { source, spill_folder, hiding, .. } = background;
    let mut tables =
        publication::tables_among(&mut source.sql()?, &source.publication, Some(tables))?;
    let mut rows = Rows::connect(source, spill_folder.clone())?;
    rows.begin_own_snapshot()?;
    rows.check_readable(&tables)?;
    hiding.search_and_hide(&mut tables, &mut rows, &mut || check_wanted(cancelled))?;
    rows.end()
}

fn failed(error: Error) -> Error {
    let kind = match error.kind() {
        Kind::Stopped => return error,
        // A migration has passed.
        kind if kind == Kind::Busy || chunks::is_missing_name(&error) => Kind::Temporary,
        // No transaction is to blame, and none could be skipped.
        Kind::Rejected => Kind::Fatal,
        kind => kind,
    };
    error.with_kind(kind).context("cannot search for excluded values")
}
