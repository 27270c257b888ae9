//! The one place that decides which position may be acknowledged: the least that every route has
//! finished. That position never moves back.
//!
//! Every position that the server sends, even in a keepalive, first goes to the routes like any
//! transaction, so that the routes have recorded each position before it is acknowledged.

use crate::protocol::lsn::Lsn;

#[derive(Clone, Copy, Debug)]
pub struct Progress {
    /// Every transaction that ends at or before this has been received whole.
    received: Lsn,
    in_transaction: bool,
    confirmable: Lsn,
}

impl Progress {
    /// The stream starts at `from`, which may be past the slot's own position.
    pub fn new(slot: Lsn, from: Lsn) -> Self {
        Progress { received: from, in_transaction: false, confirmable: slot }
    }

    pub fn begin(&mut self) {
        self.in_transaction = true;
    }

    pub fn commit(&mut self, end_lsn: Lsn) {
        self.in_transaction = false;
        self.received = self.received.max(end_lsn);
    }

    pub fn keepalive(&mut self, wal_end: Lsn) {
        if !self.in_transaction {
            self.received = self.received.max(wal_end);
        }
    }

    /// `positions` say how far each route has finished.
    pub fn finished(&mut self, positions: impl IntoIterator<Item = Lsn>) {
        if let Some(least) = positions.into_iter().min() {
            self.confirmable = self.confirmable.max(least);
        }
    }

    pub fn received(&self) -> Lsn {
        self.received
    }

    pub fn is_in_transaction(&self) -> bool {
        self.in_transaction
    }

    pub fn confirmable(&self) -> Lsn {
        self.confirmable
    }
}
