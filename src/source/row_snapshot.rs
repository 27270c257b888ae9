//! Which of the stream's commits are in the rows that a transaction reads.
//!
//! On a primary, `pg_current_snapshot()` says so. On a standby it lists no running transaction.
//! But there commits become visible in the order of the WAL, so the replay's
//! positions before and after the snapshot decide. The commits between the two stay in doubt.

use std::ops::Range;

use super::xid_snapshot::XidSnapshot;
use crate::protocol::lsn::Lsn;

/// The record that is being replayed starts at the replay's position, or after a page's header.
const LONGEST_PAGE_HEADER: u64 = 40;

pub struct RowSnapshot {
    pub xids: XidSnapshot,
    /// How far a standby had replayed just before the snapshot, and just after. `None` on a primary.
    pub replayed: Option<Range<Lsn>>,
}

#[derive(Clone, Copy)]
pub struct CommitRecord {
    pub xid: u32,
    /// Where the record starts.
    pub lsn: Lsn,
}

impl RowSnapshot {
    /// If this holds for a commit that has changed a row, it holds for each earlier commit to that row.
    pub fn surely_sees(&self, commit: CommitRecord) -> bool {
        match &self.replayed {
            None => self.xids.sees(commit.xid),
            Some(replayed) => commit.lsn < replayed.start,
        }
    }

    pub fn may_see(&self, commit: CommitRecord) -> bool {
        let was_replayed = |it: &Range<Lsn>| commit.lsn.0 <= it.end.0 + LONGEST_PAGE_HEADER;
        self.xids.may_see(commit.xid) && self.replayed.as_ref().is_none_or(was_replayed)
    }
}
