//! Waits out temporary failures, and tells the log about an outage and its end.

pub mod backoff;

use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};

use crate::error::{Error, Kind, Result};
use crate::{shutdown, units};
use backoff::Backoff;

pub struct Retry {
    limit: Option<Duration>,
    outage: Option<(Instant, Backoff)>,
}

impl Retry {
    /// With no limit, it goes on forever.
    pub fn new(limit: Option<Duration>) -> Self {
        Retry { limit, outage: None }
    }

    pub fn run<T>(&mut self, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
        loop {
            match attempt() {
                Ok(value) => {
                    self.recovered();
                    return Ok(value);
                }
                Err(error) => self.wait_out(error)?,
            }
        }
    }

    /// Returns when it is time for the next attempt, or with the error if there is to be none.
    pub fn wait_out(&mut self, error: Error) -> Result<()> {
        if error.kind() != Kind::Temporary {
            return Err(error);
        }
        shutdown::check()?;
        let (since, backoff) =
            self.outage.get_or_insert_with(|| (Instant::now(), Backoff::default()));
        let (age, jitter) =
            (since.elapsed(), (RandomState::new().hash_one(()) % 1000) as f64 / 1000.0);
        let Some(delay) = backoff.next_delay(age, self.limit, error.retry_after(), jitter) else {
            self.outage = None;
            return Err(error.with_kind(Kind::GaveUp));
        };
        let level =
            if backoff.is_news(age, error.cause()) { log::Level::Warn } else { log::Level::Debug };
        match backoff.failures() {
            1 => log::log!(level, "{error}; retrying"),
            count => log::log!(
                level,
                "{error}; still retrying, after {count} attempts in {}",
                units::duration(age)
            ),
        }
        shutdown::sleep(delay)
    }

    /// Gives whether there was an outage to end.
    pub fn recovered(&mut self) -> bool {
        let Some((since, backoff)) = self.outage.take() else { return false };
        let (took, failures) = (units::duration(since.elapsed()), backoff.failures().into());
        log::info!("recovered after {took} and {}", units::count(failures, "failed attempt"));
        true
    }
}
