//! The part of a route that other threads may look at while the route works.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;

use crate::error::{Error, Result};
use crate::protocol::lsn::Lsn;
use crate::runtime::clock;
use crate::runtime::log_scope::{self, LogScope};
use crate::runtime::retry::Retry;
use crate::runtime::retry::lease::Lease;
use crate::sink::kinds::SinkKind;
use crate::state::position::{Position, PositionStore};
use crate::state::status::{StatusFile, StoredError};

pub struct RouteView {
    pub name: Arc<str>,
    /// The stream has other routes, so logs and errors must name this route.
    pub one_of_several: bool,
    pub kind: &'static SinkKind,
    /// Where the route delivers to, for logs.
    pub destination: String,
    pub position: PositionStore,
    pub counts: Counts,
    pub lease: Arc<Lease>,
    pub status: Arc<StatusFile>,
    /// The destination's record of the source's last commit must still be found in the WAL, to rule
    /// out a restored source. Until then, the route gets nothing and its position is ignored.
    pub awaits_recheck: AtomicBool,
    /// The end LSN of the latest delivery that the route has begun.
    pub attempted: Mutex<Option<Lsn>>,
    /// For a copy: every table has been compared or loaded since this time.
    pub verified_at: Mutex<Option<i64>>,
}

/// What a route has done since the start of the process.
#[derive(Default)]
pub struct Counts {
    pub transactions: Counter,
    pub events: Counter,
    /// Events that were not sent, since the sink already had them.
    pub passed_over: Counter,
    pub failures: Counter,
    /// The time from each commit to its delivery.
    pub delays: Histogram,
}

#[derive(Default)]
pub struct Counter(AtomicU64);

impl Counter {
    pub fn add(&self, amount: u64) {
        self.0.fetch_add(amount, Ordering::Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

const BOUNDS_IN_MILLIS: [u64; 12] =
    [1, 5, 25, 100, 250, 1000, 5000, 15_000, 60_000, 300_000, 1_800_000, 10_800_000];

#[derive(Default)]
pub struct Histogram {
    buckets: [Counter; BOUNDS_IN_MILLIS.len() + 1],
    micros: Counter,
}

impl Histogram {
    /// Records the time elapsed since each of `times`, which are Unix microseconds.
    pub fn observe_since(&self, times: impl Iterator<Item = i64>) {
        let now = clock::now();
        for micros in times.map(|time| now.saturating_sub(time).max(0).unsigned_abs()) {
            self.buckets[BOUNDS_IN_MILLIS.partition_point(|bound| bound * 1000 < micros)].add(1);
            self.micros.add(micros);
        }
    }

    /// Each bucket's upper bound (`None` for the last) and its count, which is not cumulative.
    pub fn buckets(&self) -> impl Iterator<Item = (Option<Duration>, u64)> {
        let bounds = BOUNDS_IN_MILLIS.map(|millis| Some(Duration::from_millis(millis)));
        bounds.into_iter().chain([None]).zip(self.buckets.iter().map(Counter::get))
    }

    pub fn sum(&self) -> Duration {
        Duration::from_micros(self.micros.get())
    }
}

impl RouteView {
    pub fn awaits_recheck(&self) -> bool {
        self.awaits_recheck.load(Ordering::SeqCst)
    }

    pub fn dead_letters(&self) -> u64 {
        self.position.read(|position| position.tally.dead_lettered).unwrap_or(0)
    }

    pub fn log_scope(&self) -> LogScope {
        log_scope::enter(self.one_of_several.then(|| self.name.clone()))
    }

    pub fn name_in(&self, error: Error) -> Error {
        if self.one_of_several { error.context(format!("route {}", self.name)) } else { error }
    }

    /// Applies `change` to the position and saves it. `accepted`: the destination just took events.
    pub fn record(&self, accepted: bool, change: impl FnOnce(&mut Position)) -> Result<()> {
        self.position.update(|position| {
            change(position);
            if accepted {
                position.tally.last_delivery_at = Some(clock::now());
                position.tally.rejections_in_a_row = 0;
            }
        })
    }

    /// Like [`Self::record`], but retries the write. `change` is applied only once.
    pub fn record_with_retry(
        &self,
        retry: &mut Retry,
        accepted: bool,
        change: impl FnOnce(&mut Position),
    ) -> Result<()> {
        let mut change = Some(change);
        retry.run_step(|| self.record(accepted, |it| change.take().map_or((), |change| change(it))))
    }

    /// Records the route's error for `walstep status`. `None` clears the error.
    pub fn show(&self, error: Option<&Error>) {
        self.counts.failures.add(error.is_some().into());
        let stored =
            |error: &Error| StoredError::of(&self.name_in(error.clone()), *self.attempted.lock());
        self.status.set_route_error(&self.name, error.map(stored));
    }
}
