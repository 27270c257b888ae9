//! How often one route may have the WAL read again, which makes all others wait.
//!
//! The first time is free. A route that keeps falling behind waits twice as long each time.

use std::time::{Duration, Instant};

const FIRST: Duration = Duration::from_secs(1);
const LONGEST: Duration = Duration::from_secs(60);
/// A route that has kept up for this long starts afresh.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(300);

#[derive(Default)]
pub struct Ration {
    /// The last time, and the wait that follows it.
    last: Option<(Instant, Duration)>,
}

impl Ration {
    pub fn allows(&self, now: Instant) -> bool {
        self.last.is_none_or(|(at, wait)| now >= at + wait)
    }

    pub fn spend(&mut self, now: Instant) {
        let recent = self.last.filter(|(at, _)| now - *at < FORGOTTEN_AFTER);
        self.last = Some((now, recent.map_or(FIRST, |(_, wait)| (wait * 2).min(LONGEST))));
    }
}
