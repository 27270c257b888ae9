//! What we tell the server, and when: ACKs, signs of life, and requests for one in return.

use std::time::{Duration, Instant};

use crate::error::Result;
use crate::lsn::Lsn;
use crate::source::link::Link;
use crate::state::position::PositionFile;

/// Each ACK costs a sync of the position record, so they are coalesced.
const BETWEEN_ACKS: Duration = Duration::from_millis(100);
const LONGEST_BETWEEN_REPORTS: Duration = Duration::from_secs(10);

pub struct Feedback {
    /// The last position that we acknowledged. The position record is synced up to here.
    confirmed: Lsn,
    acknowledged_at: Option<Instant>,
    reported_at: Instant,
    /// The server drops a client that is silent for three of these.
    pub interval: Duration,
}

impl Feedback {
    /// Opens by acknowledging the start, which the slot may have forgotten in a crash.
    pub fn open(link: &mut Link, position: &PositionFile, start: Lsn) -> Result<Self> {
        position.sync()?;
        link.report(start, false)?;
        let interval = link
            .sender_timeout
            .map_or(Duration::MAX, |limit| limit / 4)
            .min(LONGEST_BETWEEN_REPORTS);
        Ok(Feedback {
            confirmed: start,
            acknowledged_at: None,
            reported_at: Instant::now(),
            interval,
        })
    }

    /// How long until there is something to send.
    pub fn due_in(&self, confirmable: Lsn, now: Instant) -> Duration {
        let report = (self.reported_at + self.interval).saturating_duration_since(now);
        match self.acknowledged_at {
            _ if confirmable <= self.confirmed => report,
            Some(at) => report.min((at + BETWEEN_ACKS).saturating_duration_since(now)),
            None => Duration::ZERO,
        }
    }

    pub fn send(
        &mut self,
        link: &mut Link,
        position: &PositionFile,
        confirmable: Lsn,
        ask: bool,
    ) -> Result<()> {
        if confirmable > self.confirmed {
            // First, or a power cut would leave the slot ahead of the record: a false gap.
            position.sync()?;
            (self.confirmed, self.acknowledged_at) = (confirmable, Some(Instant::now()));
        }
        self.reported_at = Instant::now();
        link.report(self.confirmed, ask)
    }
}
