//! Remembers that a route has hung, so that its next hang does not cost the other routes a timeout.
//!
//! The caller passes the current time.

use std::time::{Duration, Instant};

/// The other routes wait this long for a failure to pass, which is cheaper than reading the WAL
/// again. A call that takes longer than this to fail counts as a hang.
pub const GRACE: Duration = Duration::from_millis(500);
const FORGOTTEN_AFTER: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct Hangs {
    last_hang: Option<Instant>,
    /// How long the route's recent deliveries took when they succeeded. A long delivery raises this
    /// at once, and quick ones lower it slowly.
    recent_delivery_time: Duration,
}

impl Hangs {
    /// Gives whether the call has hung.
    pub fn note_failure(&mut self, took: Duration, now: Instant) -> bool {
        let has_hung = took > GRACE;
        if has_hung {
            self.last_hang = Some(now);
        }
        has_hung
    }

    pub fn note_success(&mut self, took: Duration) {
        self.recent_delivery_time = took.max(self.recent_delivery_time * 3 / 4);
    }

    /// How long the other routes wait for a call of this route, if it has hung lately or the call
    /// has no timeout. A sink that is merely slow must not be left behind at each call, so its usual
    /// time is allowed for.
    pub fn patience(&self, may_stall: bool, now: Instant) -> Option<Duration> {
        let has_hung = self.last_hang.is_some_and(|at| now - at < FORGOTTEN_AFTER);
        (may_stall || has_hung).then(|| GRACE + self.recent_delivery_time * 2)
    }
}
