//! How far a route has got with a backfill. A [request](super::requests) names the tables.
//!
//! The cursor is written after the position that covers its part, and is never synced. So a crash can
//! only leave it too early, and the rows after it are read again. It stays when the backfill has ended.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::record::{self, Record};
use super::requests::{self, BackfillOrder};
use super::routes;
use super::status::{Load, Stage};
use crate::error::Result;
use crate::model::range::Key;
use crate::protocol::lsn::Lsn;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct BackfillCursor {
    /// The id of the request.
    pub request: String,
    /// How many of the request's tables are finished, which is the index of the current table.
    pub table: usize,
    /// The last key that was delivered of the current table.
    pub after: Option<Key>,
    /// A digest of what decides the order of that table's keys.
    pub key_digest: u64,
    /// The rows that were delivered of that table, and how many it has by the source's statistics.
    pub rows: u64,
    pub estimated_rows: u64,
    /// The position of the last part.
    pub lsn: Lsn,
}

impl Record for BackfillCursor {
    const FILE: &'static str = "backfill";
    const FORMAT: u32 = 1;
}

impl BackfillCursor {
    pub fn at_start(request: &str) -> Self {
        BackfillCursor { request: request.to_owned(), ..BackfillCursor::default() }
    }

    /// The saved cursor of this request, or else its start. `folder` is the route's.
    pub fn read(folder: &Path, request: &str) -> Result<Self> {
        let saved = record::read_if_intact::<BackfillCursor>(folder)?;
        Ok(saved
            .filter(|it| it.request == request)
            .unwrap_or_else(|| BackfillCursor::at_start(request)))
    }

    pub fn at_table(&self, table: usize) -> Self {
        BackfillCursor { table, lsn: self.lsn, ..BackfillCursor::at_start(&self.request) }
    }

    pub fn has_finished(&self, order: &BackfillOrder) -> bool {
        self.table >= order.tables.len()
    }
}

/// The tables that a route's backfills have yet to finish, in their order, whether or not a process runs.
pub fn unfinished(stream: &Path, route: &str) -> Vec<Load> {
    let mut loads = Vec::new();
    for (request, order) in requests::backfills(stream, route) {
        let cursor =
            BackfillCursor::read(&routes::folder(stream, route), request.id()).unwrap_or_default();
        let mut has_begun = cursor.rows > 0;
        for (_, name) in order.tables.iter().skip(cursor.table) {
            let (route, table) = (route.to_owned(), name.to_string());
            let load = Load { route, table, ..Load::default() };
            loads.push(if std::mem::take(&mut has_begun) {
                let BackfillCursor { rows, estimated_rows, .. } = cursor;
                Load { stage: Stage::Reading, rows, estimated_rows, ..load }
            } else {
                load
            });
        }
    }
    loads
}
