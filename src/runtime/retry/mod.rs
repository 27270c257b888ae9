//! The one loop that retries temporary failures. It logs when an outage starts and ends.
//!
//! Retries do not nest: a step that is retried is given no `Retry` of its own.
//!
//! An outage is a run of failures. It is remembered when [`Retry::run`] returns early, so the
//! pauses keep growing and `--retry-for` keeps counting when the work resumes, on any thread.

pub mod backoff;
pub mod lease;
pub mod outage;

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{RwLock, RwLockWriteGuard};

use super::{shutdown, units};
use crate::error::{Error, Kind, Result};
use lease::Lease;
use outage::Outage;

/// How often a pause checks the lease.
const TICK: Duration = Duration::from_millis(250);

/// Each attempt that follows a failure holds this lock for reading.
static RETRYING: RwLock<()> = RwLock::new(());

/// Waits up to `patience` for the attempts that follow a failure to end. No other such attempt starts
/// while the guard lives. Work that is not failing goes on.
pub fn hold_retries(patience: Duration) -> Option<RwLockWriteGuard<'static, ()>> {
    RETRYING.try_write_for(patience)
}

/// Called with each failure, and with `None` on recovery.
type Observer = Box<dyn Fn(Option<&Error>) + Send>;

pub struct Retry {
    limit: Option<Duration>,
    outage: Option<Outage>,
    observer: Observer,
    /// How long one call may keep retrying, and when that limit was set.
    patience: Option<(Duration, Instant)>,
    lease: Option<Arc<Lease>>,
    /// Once this holds, the loop returns the last error rather than try again.
    pub is_called_off: Option<Box<dyn Fn() -> bool + Send>>,
}

impl Retry {
    /// With no `limit`, the retries go on for ever.
    pub fn new(limit: Option<Duration>) -> Self {
        Retry {
            limit,
            outage: None,
            observer: Box::new(|_| ()),
            patience: None,
            lease: None,
            is_called_off: None,
        }
    }

    pub fn observed_by(self, observer: impl Fn(Option<&Error>) + Send + 'static) -> Self {
        Retry { observer: Box::new(observer), ..self }
    }

    /// From now on, the loop returns the last error rather than pause for longer than `patience`,
    /// and returns `LinkLost` if `lease` (the right to deliver) lapses during a pause.
    pub fn limit_waits(&mut self, patience: Option<Duration>, lease: Option<Arc<Lease>>) {
        self.patience = patience.map(|patience| (patience, Instant::now()));
        self.lease = lease;
    }

    /// Repeats the attempt while it fails with a temporary error. Success ends the outage.
    pub fn run<T>(&mut self, attempt: impl FnMut() -> Result<T>) -> Result<T> {
        self.run_step(attempt).inspect(|_| self.recovered())
    }

    /// Like `run`, for a long attempt. The attempt gets a function to call once it has recovered.
    pub fn run_long<T>(&mut self, attempt: impl FnMut(&mut dyn FnMut()) -> Result<T>) -> Result<T> {
        self.until_it_passes(attempt).inspect(|_| self.recovered())
    }

    /// Like `run`, for one step of several. Success does not end the outage: a later step may fail.
    pub fn run_step<T>(&mut self, mut step: impl FnMut() -> Result<T>) -> Result<T> {
        let mut is_retry = self.outage.is_some();
        self.until_it_passes(|_| {
            if !std::mem::replace(&mut is_retry, true) {
                return step();
            }
            let _in_flight = RETRYING.read();
            if shutdown::is_for_reload() { Err(Error::stopped()) } else { step() }
        })
    }

    fn until_it_passes<T>(
        &mut self,
        mut attempt: impl FnMut(&mut dyn FnMut()) -> Result<T>,
    ) -> Result<T> {
        loop {
            self.pause()?;
            match attempt(&mut || self.recovered()) {
                Err(error) if error.kind() == Kind::Temporary => self.note_failure(error)?,
                outcome => return outcome,
            }
        }
    }

    pub fn recovered(&mut self) {
        let Some(outage) = self.outage.take() else { return };
        let took = units::duration(outage.since.elapsed());
        let failures = units::count(outage.failures().into(), "failed attempt");
        log::info!("recovered after {took} and {failures}");
        (self.observer)(None);
    }

    /// Plans the next attempt, or gives the error back as `GaveUp` once the limit is reached.
    pub fn note_failure(&mut self, error: Error) -> Result<()> {
        shutdown::check()?;
        (self.observer)(Some(&error));
        let mut outage = Outage::after(self.outage.take(), error, self.limit);
        let Some(next_attempt) = outage.next_attempt else {
            return Err(outage.error.with_kind(Kind::GaveUp));
        };
        let level = if outage.take_news() { log::Level::Warn } else { log::Level::Debug };
        let error = &outage.error;
        match outage.failures() {
            1 => log::log!(level, "{error}; retrying"),
            count => log::log!(
                level,
                "{error}; still retrying, after {count} attempts in {}",
                units::duration(outage.since.elapsed())
            ),
        }
        let delay = next_attempt.saturating_duration_since(Instant::now());
        log::debug!("the next attempt is in {} ms", delay.as_millis());
        self.outage = Some(outage);
        Ok(())
    }

    fn pause(&self) -> Result<()> {
        let Some(Outage { since, error, next_attempt: Some(next_attempt), .. }) = &self.outage
        else {
            return Ok(());
        };
        if self.patience.is_some_and(|(patience, from)| *next_attempt > from.max(*since) + patience)
        {
            return Err(error.clone());
        }
        while let Some(left) = next_attempt.checked_duration_since(Instant::now()) {
            self.lease.as_deref().map_or(Ok(()), Lease::check)?;
            if self.is_called_off.as_ref().is_some_and(|is_called_off| is_called_off()) {
                return Err(error.clone());
            }
            shutdown::sleep(left.min(TICK))?;
        }
        Ok(())
    }
}
