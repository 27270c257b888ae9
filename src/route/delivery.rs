//! A batch of transactions that the replication reader passes to the routes.

use std::ops::Range;
use std::sync::Arc;

use crate::error::{Error, Kind};
use crate::model::transaction::{Changes, Transaction};
use crate::protocol::lsn::Lsn;

/// Consecutive transactions, or none. A clone shares the transactions.
#[derive(Clone)]
pub struct Delivery {
    batch: Arc<Vec<Transaction>>,
    range: Range<usize>,
    /// The stream has no further transaction up to this position.
    pub through: Lsn,
    /// A route's position must move now, even if the route has nothing to deliver.
    pub urgent: bool,
}

/// A destination's report on a finished delivery.
pub struct Delivered {
    /// The destination has everything up to here, which may trail the delivery's own end.
    pub through: Lsn,
    pub transactions: u64,
    /// The destination has taken events that the position record does not know of yet.
    pub accepted: bool,
}

impl Delivery {
    pub fn new(batch: Vec<Transaction>, through: Lsn, urgent: bool) -> Self {
        Delivery { range: 0..batch.len(), batch: Arc::new(batch), through, urgent }
    }

    /// A delivery of no transactions, which only lets a position move.
    pub fn idle(through: Lsn, urgent: bool) -> Self {
        Delivery::new(Vec::new(), through, urgent)
    }

    pub fn transactions(&self) -> &[Transaction] {
        &self.batch[self.range.clone()]
    }

    /// Leaves out the transactions that end at or before `lsn`.
    pub fn after(&self, lsn: Lsn) -> Self {
        let passed = self.transactions().partition_point(|transaction| transaction.lsn <= lsn);
        let range = self.range.start + passed..self.range.end;
        Delivery { range, through: self.through.max(lsn), ..self.clone() }
    }

    /// The first `count` transactions. If any are left out, `through` is the last kept one's end.
    pub fn first(&self, count: usize) -> Self {
        let mut first = self.clone();
        if (1..self.range.len()).contains(&count) {
            first.range.end = self.range.start + count;
            first.through = self.transactions()[count - 1].lsn;
        }
        first
    }

    /// How many changes the transactions have.
    pub fn count(&self) -> u64 {
        self.transactions().iter().filter_map(Transaction::changes).map(Changes::count).sum()
    }

    pub fn is_snapshot(&self) -> bool {
        self.transactions().iter().any(|transaction| transaction.changes().is_none())
    }

    /// Names the transaction in a temporary error. A receiver may fail on one transaction for
    /// ever, and `--skip` needs that transaction's position.
    pub fn name_in(&self, error: Error) -> Error {
        match self.transactions() {
            [only] if error.kind() == Kind::Temporary => error.context(only),
            _ => error,
        }
    }

    /// Adjusts the error of a step that has read the transactions. A snapshot's rows can be read
    /// only once, so for a snapshot a temporary error becomes `Reopen`, which starts over.
    pub fn reopen_if_snapshot(&self, error: Error) -> Error {
        if error.kind() == Kind::Temporary && self.is_snapshot() {
            return error.with_kind(Kind::Reopen);
        }
        self.name_in(error)
    }
}
