//! Limits how often the reader goes back in the WAL for a route that was left behind. The other
//! routes get nothing new during such a reread.
//!
//! A route's first reread may start at once. After each reread, the route waits four times as long
//! as that reread took, but from 1 to 60 seconds. So quick rereads can be frequent, and slow ones
//! are rare. The caller passes the current time.

use std::time::{Duration, Instant};

const SHORTEST_WAIT: Duration = Duration::from_secs(1);
const LONGEST_WAIT: Duration = Duration::from_secs(60);
const WAIT_MULTIPLIER: u32 = 4;

#[derive(Clone, Copy, Default)]
pub enum RereadBackoff {
    #[default]
    Unused,
    /// The reader has gone back, and has yet to reach the furthest position that it had handed
    /// over.
    Rereading {
        since: Instant,
    },
    Waiting {
        until: Instant,
    },
}

impl RereadBackoff {
    pub fn allows(self, now: Instant) -> bool {
        match self {
            RereadBackoff::Unused => true,
            RereadBackoff::Rereading { .. } => false,
            RereadBackoff::Waiting { until } => now >= until,
        }
    }

    pub fn begin(&mut self, now: Instant) {
        *self = RereadBackoff::Rereading { since: now };
    }

    /// Ends any reread, and starts the wait. Called when the reader regains its furthest position.
    pub fn end(&mut self, now: Instant) {
        if let RereadBackoff::Rereading { since } = *self {
            let wait = ((now - since) * WAIT_MULTIPLIER).clamp(SHORTEST_WAIT, LONGEST_WAIT);
            *self = RereadBackoff::Waiting { until: now + wait };
        }
    }
}
