//! A run of failures of one piece of work, and when to try that work again. Nothing here waits.

use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};

use super::backoff::Backoff;
use crate::error::Error;

pub struct Outage {
    pub since: Instant,
    backoff: Backoff,
    /// The latest failure.
    pub error: Error,
    /// `None` once the outage has lasted for its limit.
    pub next_attempt: Option<Instant>,
}

impl Outage {
    /// Adds a failure to the `earlier` outage, or begins an outage.
    pub fn after(earlier: Option<Outage>, error: Error, limit: Option<Duration>) -> Self {
        let now = Instant::now();
        let (since, mut backoff) = match earlier {
            Some(outage) => (outage.since, outage.backoff),
            None => (now, Backoff::default()),
        };
        let jitter = (RandomState::new().hash_one(()) % 1000) as f64 / 1000.0;
        let delay = backoff.next_delay(now - since, limit, error.retry_after(), jitter);
        let next_attempt = delay.map(|delay| now + delay);
        Outage { since, backoff, error, next_attempt }
    }

    pub fn failures(&self) -> u32 {
        self.backoff.failures
    }

    /// Whether to log the latest failure as a warning. It then counts as logged.
    pub fn take_news(&mut self) -> bool {
        self.backoff.is_news(self.since.elapsed(), self.error.cause())
    }
}
