//! Shows how long some clients have been waiting to log in or to begin a transaction. Behind a pooler
//! that has no connection to spare, that is how one client learns that it keeps the others out.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// Holds the time at which each client began to wait. A clone is the same room.
#[derive(Clone, Default)]
pub struct WaitingRoom(Arc<Mutex<Vec<Instant>>>);

/// A client waits for as long as this guard lives.
#[must_use]
pub struct Waiting(WaitingRoom, Instant);

impl WaitingRoom {
    pub fn enter(&self) -> Waiting {
        let now = Instant::now();
        self.0.lock().push(now);
        Waiting(self.clone(), now)
    }

    pub fn longest_wait(&self) -> Duration {
        self.0.lock().first().map_or(Duration::ZERO, Instant::elapsed)
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        let mut times = self.0.0.lock();
        if let Some(place) = times.iter().position(|since| *since == self.1) {
            times.remove(place);
        }
    }
}
