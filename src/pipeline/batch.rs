//! Which transactions go to the routes together. A batch takes those that have already arrived, and
//! never waits for more. The caller passes the current time.

use std::time::{Duration, Instant};

/// A batch is full once it has more than this many bytes.
pub const LARGEST: u64 = 2 << 20;
/// Transactions that trickle in must not keep the first of their batch waiting.
pub const OLDEST: Duration = Duration::from_millis(100);

pub struct Batch<T> {
    most: usize,
    items: Vec<T>,
    bytes: u64,
    /// When a read of the socket first ended while the batch was not empty.
    since: Option<Instant>,
}

impl<T> Batch<T> {
    pub fn of_at_most(most: usize) -> Self {
        Batch { most, items: Vec::new(), bytes: 0, since: None }
    }

    pub fn is_empty(&self) -> bool {
        self.items.is_empty()
    }

    pub fn push(&mut self, item: T, bytes: u64) {
        self.items.push(item);
        self.bytes += bytes;
    }

    pub fn is_full(&self) -> bool {
        self.items.len() >= self.most || self.bytes > LARGEST
    }

    /// Whether to hand the batch over after a read that brought `read` bytes. `unfinished` is the
    /// size so far of the transaction that is still arriving.
    pub fn is_due(&mut self, read: usize, unfinished: u64, now: Instant) -> bool {
        !self.is_empty()
            && (read == 0
                || self.bytes + unfinished > LARGEST
                || now - *self.since.get_or_insert(now) > OLDEST)
    }

    pub fn take(&mut self) -> Vec<T> {
        self.bytes = 0;
        self.since = None;
        std::mem::take(&mut self.items)
    }
}
