//! A thread for what must go on while the reader and the worker are busy or stuck: the status
//! file, the summary in the log, the warning about lag, and the dead man's switch.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::Shared;
use crate::error::Result;
use crate::pg::client::Client;
use crate::sink::SinkKind;
use crate::source::slot;
use crate::{shutdown, units, watchdog};

const TICK: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_secs(60);
const MINUTES_BETWEEN_SUMMARIES: u64 = 10;
const MINUTES_BETWEEN_WARNINGS: u64 = 60;

pub fn spawn(shared: Arc<Shared>) -> Result<()> {
    watchdog::spawn("monitor", move || {
        let mut monitor = Monitor { shared, sql: None, lagging_for: 0, ping_failed: false };
        let (mut minutes, mut due) = (0, Instant::now() + MINUTE);
        while shutdown::sleep(TICK).is_ok() {
            let failing = monitor.shared.status.update(|_| ()).last_error().is_some();
            if Instant::now() < due {
                continue;
            }
            (minutes, due) = (minutes + 1, Instant::now() + MINUTE);
            if minutes == 1 || minutes % MINUTES_BETWEEN_SUMMARIES == 0 {
                summarize(&monitor.shared);
            }
            if monitor.lag_is_healthy() && !failing {
                monitor.ping_failed = !ping_quietly(&monitor.shared, monitor.ping_failed);
            }
        }
    })
}

struct Monitor {
    shared: Arc<Shared>,
    sql: Option<Client>,
    /// In minutes.
    lagging_for: u64,
    ping_failed: bool,
}

impl Monitor {
    /// An unreachable source is unhealthy too, but that is the session's to report.
    fn lag_is_healthy(&mut self) -> bool {
        // The connection may have been closed during the minute, so a failure gets a second try.
        let Ok(lag) = self.lag().or_else(|_| self.lag()) else { return false };
        let limit = self.shared.options.max_lag;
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
        let source = &self.shared.options.source;
        let mut sql = self.sql.take().map_or_else(|| source.sql(), Ok)?;
        let lag = slot::require(&mut sql, &source.slot)?.lag_bytes;
        self.sql = Some(sql);
        Ok(lag)
    }
}

/// ntfy logs each event instead.
pub fn summarize(shared: &Shared) {
    let count = shared.unreported.swap(0, Ordering::Relaxed);
    if let Some(position) =
        shared.position.get().filter(|_| count > 0 && shared.options.sink != SinkKind::Ntfy)
    {
        log::info!(
            "delivered {}, through {}",
            units::count(count, "transaction"),
            position.delivered
        );
    }
}

pub fn ping(shared: &Shared) {
    ping_quietly(shared, false);
}

/// Gives whether it worked.
fn ping_quietly(shared: &Shared, already_warned: bool) -> bool {
    let Some(Err(error)) = shared.options.ping.as_ref().map(|endpoint| endpoint.get()) else {
        return true;
    };
    if !already_warned {
        log::warn!("cannot ping {}", error.cause());
    }
    false
}
