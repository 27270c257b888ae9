//! A thread for what must go on while the reader and the worker are busy or stuck: the status
//! file, the summary in the log, the warning about lag, and the dead man's switch.

use std::sync::Arc;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use super::Options;
use crate::error::Result;
use crate::pg::client::Client;
use crate::pipeline::Shared;
use crate::source::slot;
use crate::{shutdown, units, watchdog};

const TICK: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_secs(60);
const MINUTES_BETWEEN_SUMMARIES: u64 = 10;
const MINUTES_BETWEEN_WARNINGS: u64 = 60;

pub struct Monitor {
    shared: Arc<Shared>,
    options: Options,
    /// How many of each route's transactions the log has told of.
    summarized: Mutex<Vec<u64>>,
}

impl Monitor {
    pub fn start(shared: Arc<Shared>, options: Options) -> Result<Arc<Self>> {
        let summarized = Mutex::new(vec![0; shared.routes.len()]);
        let monitor = Arc::new(Monitor { shared, options, summarized });
        let watching = monitor.clone();
        watchdog::spawn("monitor", move || watching.watch())?;
        Ok(monitor)
    }

    /// `completed` says that a `--once` has ended well.
    pub fn finish(&self, completed: bool) {
        self.summarize();
        if completed {
            self.ping(false);
        }
    }

    fn watch(&self) {
        let mut lag = Lag { monitor: self, sql: None, lagging_for: 0 };
        let mut ping_failed = false;
        let mut minutes = 0;
        let mut due = Instant::now() + MINUTE;
        while shutdown::sleep(TICK).is_ok() {
            let failing = self.shared.status.update(|_| ()).last_error().is_some();
            if Instant::now() < due {
                continue;
            }
            minutes += 1;
            due = Instant::now() + MINUTE;
            if minutes == 1 || minutes % MINUTES_BETWEEN_SUMMARIES == 0 {
                self.summarize();
            }
            if lag.is_healthy() && !failing {
                ping_failed = !self.ping(ping_failed);
            }
        }
    }

    fn summarize(&self) {
        let mut summarized = self.summarized.lock().unwrap_or_else(PoisonError::into_inner);
        for (route, known) in self.shared.routes.iter().zip(summarized.iter_mut()) {
            let total = route.counts.transactions.get();
            let count = total - std::mem::replace(known, total);
            if let Some(position) = route.position.get()
                && count > 0
                && !route.kind.logs_events
            {
                let _scope = route.log_scope();
                let count = units::count(count, "transaction");
                log::info!("delivered {count}, through {}", position.delivered);
            }
        }
    }

    /// Gives whether it worked.
    fn ping(&self, already_warned: bool) -> bool {
        let Some(Err(error)) = self.options.ping.as_ref().map(|endpoint| endpoint.get()) else {
            return true;
        };
        if !already_warned {
            log::warn!("cannot ping {}", error.cause());
        }
        false
    }
}

struct Lag<'a> {
    monitor: &'a Monitor,
    sql: Option<Client>,
    /// In minutes.
    lagging_for: u64,
}

impl Lag<'_> {
    /// An unreachable source is unhealthy too, but that is the session's to report.
    fn is_healthy(&mut self) -> bool {
        // The connection may have been closed during the minute, so a failure gets a second try.
        let Ok(lag) = self.lag().or_else(|_| self.lag()) else { return false };
        let limit = self.monitor.options.max_lag;
        if lag > limit && self.lagging_for.is_multiple_of(MINUTES_BETWEEN_WARNINGS) {
            let (lag, limit) = (units::size(lag), units::size(limit));
            log::warn!(
                "{lag} of WAL is unacknowledged, more than --max-lag ({limit}); the source must \
                 keep it all"
            );
        } else if lag <= limit && self.lagging_for > 0 {
            log::info!("the lag is back under --max-lag");
        }
        self.lagging_for = if lag > limit { self.lagging_for + 1 } else { 0 };
        lag <= limit
    }

    fn lag(&mut self) -> Result<u64> {
        let source = &self.monitor.shared.options.source;
        let mut sql = self.sql.take().map_or_else(|| source.sql(), Ok)?;
        let lag = slot::require(&mut sql, &source.slot)?.lag_bytes;
        self.sql = Some(sql);
        Ok(lag)
    }
}
