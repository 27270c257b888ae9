//! When to report to the server, when to ask for a sign of life, and when to disconnect.
//!
//! The caller passes the current time.

use std::time::{Duration, Instant};

use crate::error::{Error, Result};
use crate::protocol::lsn::Lsn;
use crate::runtime::units;

/// Each ACK costs a sync of the position records, so they are coalesced.
const BETWEEN_ACKS: Duration = Duration::from_millis(100);
const LONGEST_BETWEEN_REPORTS: Duration = Duration::from_secs(10);
const USUAL_SENDER_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Liveness {
    /// The time between two reports. The server drops a client that is silent for four intervals.
    interval: Duration,
    pub silence_limit: Duration,
    heard_at: Instant,
    reported_at: Instant,
    acknowledged: Lsn,
    next_ack: Instant,
}

impl Liveness {
    /// A walsender can be silent for long while it decodes a large transaction. If we have given up
    /// too early, the next attempt must wait longer, or that transaction would never get through.
    /// So the limit doubles with each of the `silences`: connections given up for that reason.
    pub fn new(
        sender_timeout: Option<Duration>,
        timeout: Duration,
        silences: u32,
        now: Instant,
    ) -> Self {
        let usual = sender_timeout.unwrap_or(USUAL_SENDER_TIMEOUT);
        Liveness {
            interval: (usual / 4).min(LONGEST_BETWEEN_REPORTS),
            silence_limit: usual.max(timeout) * (1 << silences.min(10)),
            heard_at: now,
            reported_at: now,
            acknowledged: Lsn(0),
            next_ack: now,
        }
    }

    pub fn heard(&mut self, now: Instant) {
        self.heard_at = now;
    }

    /// Shortens the silence by a span in which we were not listening.
    pub fn excuse(&mut self, span: Duration) {
        self.heard_at += span;
    }

    /// Fails if the server's silence has passed the limit.
    pub fn check_silence(&self, now: Instant) -> Result<()> {
        if self.silence(now) <= self.silence_limit {
            return Ok(());
        }
        let silence = units::duration(self.silence(now));
        Err(Error::temporary(format!("the source has been silent for {silence}")))
    }

    /// Whether to ask for a reply: an idle server otherwise says nothing to a punctual client.
    pub fn should_ask(&self, now: Instant) -> bool {
        self.silence(now) >= self.interval / 2
    }

    /// How long until there is something to report.
    pub fn report_in(&self, confirmable: Lsn, now: Instant) -> Duration {
        let report = self.reported_at + self.interval;
        let due = if self.is_news(confirmable) { report.min(self.next_ack) } else { report };
        due.saturating_duration_since(now)
    }

    pub fn is_news(&self, confirmable: Lsn) -> bool {
        confirmable > self.acknowledged
    }

    /// A report was sent, whose syncs of the position records `took` this long. Slow syncs make
    /// ACKs rarer, so that syncing takes at most a tenth of the time.
    pub fn reported(&mut self, confirmable: Lsn, took: Duration, now: Instant) {
        if self.is_news(confirmable) {
            self.acknowledged = confirmable;
            self.next_ack = now + BETWEEN_ACKS.max(took * 10);
        }
        self.reported_at = now;
    }

    fn silence(&self, now: Instant) -> Duration {
        now.saturating_duration_since(self.heard_at)
    }
}
