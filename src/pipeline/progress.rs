//! The one place that decides which position may be acknowledged.
//!
//! Only [`Progress::delivered`] moves it. What the server has merely sent, even a keepalive that
//! carries no data, first goes to the worker like any transaction, so that the position record
//! and a copy hold every position before the server hears of it.

use crate::lsn::Lsn;

#[derive(Debug)]
pub struct Progress {
    /// Every transaction that ends at or before this has been received whole.
    received: Lsn,
    /// The end of the last one among them that has events.
    last_commit: Lsn,
    in_transaction: bool,
    delivered: Lsn,
}

impl Progress {
    pub fn starting_at(delivered: Lsn) -> Self {
        Progress { received: delivered, last_commit: delivered, in_transaction: false, delivered }
    }

    pub fn begin(&mut self) {
        self.in_transaction = true;
    }

    pub fn commit(&mut self, end_lsn: Lsn, has_events: bool) {
        self.in_transaction = false;
        self.received = self.received.max(end_lsn);
        if has_events {
            self.last_commit = self.last_commit.max(end_lsn);
        }
    }

    pub fn keepalive(&mut self, wal_end: Lsn) {
        if !self.in_transaction {
            self.received = self.received.max(wal_end);
        }
    }

    /// The worker has finished with everything up to here.
    pub fn delivered(&mut self, through: Lsn) {
        self.delivered = self.delivered.max(through);
    }

    pub fn received(&self) -> Lsn {
        self.received
    }

    pub fn is_pending(&self) -> bool {
        self.in_transaction || self.last_commit > self.delivered
    }

    /// A position that we can move to with nothing to deliver on the way.
    pub fn idle_position(&self) -> Option<Lsn> {
        (!self.is_pending() && self.received > self.delivered).then_some(self.received)
    }

    pub fn confirmable(&self) -> Lsn {
        self.delivered
    }
}
