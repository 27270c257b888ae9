//! The link (replication connection) that holds the slot: sends ACKs, and keeps it while we wait.
//!
//! Whoever holds the slot delivers, so the link is kept through a wait of any length, and the
//! routes' lease (right to deliver) ends with the link. A server that shuts down waits until we
//! have taken its whole backlog, and says nothing of that on the link. But the server ends ordinary
//! sessions at once, so the catalog's connection tells us when to release the slot.

use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError};

use super::Shared;
use super::liveness::Liveness;
use super::progress::Progress;
use crate::error::{Error, Result};
use crate::protocol::lsn::Lsn;
use crate::runtime::wait::poll_until;
use crate::runtime::{shutdown, watchdog};
use crate::source::catalog::Catalog;
use crate::source::link::Link;
use crate::source::slot::{self, SlotLink};

const TICK: Duration = Duration::from_millis(100);
const BETWEEN_CHECKS: Duration = Duration::from_secs(1);
/// While we wait, this much is read ahead, which may show that the server has closed the link.
const READ_AHEAD: usize = 64 << 10;

pub struct Connection {
    pub shared: Arc<Shared>,
    pub link: Link,
    /// The name of the slot that the link holds.
    slot: String,
    pub catalog: Catalog,
    pub progress: Progress,
    pub liveness: Liveness,
    checked_at: Instant,
    /// On a standby: a second link, and the LSN up to which it has confirmed our timeline.
    standby: Option<(Link, Lsn)>,
    /// Bytes that were read while waiting, and since the reader last ran out of messages.
    pub read_ahead: usize,
}

impl Connection {
    /// Takes over a stream that has just started where `progress` stands.
    pub fn new(
        shared: Arc<Shared>,
        reading: SlotLink,
        progress: Progress,
        silences: u32,
    ) -> Result<Self> {
        let SlotLink { link, sql, slot, .. } = reading;
        let source = &shared.options.source;
        let second_link = || Link::connect(&source.info.only(&link.server), source.timeout);
        let standby = if link.standby { Some((second_link()?, Lsn(0))) } else { None };
        let now = Instant::now();
        let liveness = Liveness::new(link.sender_timeout, source.timeout, silences, now);
        shared.lease.grant(link.sender_timeout);
        let mut connection = Connection {
            shared,
            link,
            slot,
            catalog: Catalog::new(sql),
            progress,
            liveness,
            checked_at: now,
            standby,
            read_ahead: 0,
        };
        // The slot may have forgotten our last ACK in a crash.
        connection.report(false)?;
        Ok(connection)
    }

    pub fn report_in(&self, now: Instant) -> Duration {
        self.liveness.report_in(self.progress.confirmable(), now)
    }

    pub fn report_if_due(&mut self, now: Instant, ask: bool) -> Result<()> {
        if self.report_in(now).is_zero() { self.report(ask) } else { Ok(()) }
    }

    pub fn report(&mut self, ask: bool) -> Result<()> {
        let confirmable = self.progress.confirmable();
        let started = Instant::now();
        if self.liveness.is_news(confirmable) {
            self.shared.sync_positions()?;
        }
        // A write would succeed even if the server has dropped us for our silence.
        if !self.shared.lease.is_held() {
            return Err(lost(Error::temporary(
                "we were silent for longer than wal_sender_timeout",
            )));
        }
        self.link.report(confirmable, ask).map_err(lost)?;
        self.shared.lease.grant(self.link.sender_timeout);
        let now = Instant::now();
        self.liveness.reported(confirmable, now - started, now);
        Ok(())
    }

    /// Asks whether the link still holds the slot, once a second at most. Only a query notices a
    /// shutdown after a firewall has dropped the catalog's connection without a word.
    pub fn check_slot(&mut self, now: Instant) -> Result<()> {
        if now - self.checked_at < BETWEEN_CHECKS {
            return Ok(());
        }
        self.checked_at = now;
        let slot = slot::find(&mut self.catalog.sql, &self.slot);
        match slot.map_err(|error| error.context("the source"))?.and_then(|slot| slot.active_pid) {
            Some(pid) if pid == self.link.pid => Ok(()),
            _ => Err(lost(Error::temporary("the server has closed it"))),
        }
    }

    /// Fails unless the WAL that was received up to `lsn` is of the link's timeline. A standby's
    /// walsender follows a new timeline without a word, and a position beyond the fork that was
    /// saved under the old timeline would look like a gap.
    pub fn check_timeline(&mut self, lsn: Lsn) -> Result<()> {
        let Some((second_link, checked)) = self.standby.as_mut().filter(|it| it.1 < lsn) else {
            return Ok(());
        };
        let (replayed, timeline) = second_link.replay_position().map_err(lost)?;
        if timeline != self.link.origin.timeline {
            return Err(Error::temporary(format!("the source has moved to timeline {timeline}")));
        }
        *checked = replayed.max(lsn);
        Ok(())
    }

    /// Gives another thread's answer, and whether the link could be kept during the wait. The wait
    /// goes on if the link is lost, since no two calls of a sink may overlap.
    pub fn await_answer<T>(&mut self, answers: &Receiver<T>) -> Result<(T, Result<()>)> {
        let started = Instant::now();
        let timeout = self.shared.options.source.timeout;
        let mut kept = Ok(());
        loop {
            let patience = self.report_in(Instant::now()).clamp(Duration::from_millis(1), TICK);
            if let Some(answer) =
                receive(answers, if kept.is_ok() { patience } else { TICK }, timeout)?
            {
                self.liveness.excuse(started.elapsed());
                return Ok((answer, kept));
            }
            kept = kept.and_then(|()| self.keep_link(started).inspect_err(|_| self.release_slot()));
        }
    }

    fn keep_link(&mut self, waiting_since: Instant) -> Result<()> {
        let now = Instant::now();
        self.report_if_due(now, false)?;
        if self.read_ahead < READ_AHEAD {
            self.read_ahead += self.link.fill(Duration::ZERO).map_err(lost)?;
        }
        if now - waiting_since < BETWEEN_CHECKS { Ok(()) } else { self.check_slot(now) }
    }

    fn release_slot(&mut self) {
        self.shared.lease.revoke();
        let _may_be_gone_already = self.link.say_goodbye();
    }

    /// Sends the last ACK, and waits until the slot is free. Gives whether the slot shows that ACK.
    pub fn close(&mut self, patience: Duration) -> Result<bool> {
        self.report(false)?;
        self.shared.lease.revoke();
        self.link.say_goodbye().map_err(lost)?;
        let unanswered = || Error::temporary("the source has not taken the last acknowledgement");
        let acknowledged = poll_until(patience, || {
            match slot::find(&mut self.catalog.sql, &self.slot)? {
                Some(slot) if slot.active_pid == Some(self.link.pid) => {}
                Some(slot) => return Ok(Some(slot.confirmed >= Some(self.progress.confirmable()))),
                // A temporary copy of the slot ends with its link.
                None => return Ok(Some(self.slot != self.shared.options.source.slot)),
            }
            if shutdown::overdue(watchdog::GRACE * 2) { Err(unanswered()) } else { Ok(None) }
        })?;
        acknowledged.ok_or_else(unanswered)
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.shared.lease.revoke();
    }
}

/// Waits for another thread's answer while there is no link to keep.
pub fn await_without_link<T>(answers: &Receiver<T>, timeout: Duration) -> Result<T> {
    loop {
        if let Some(answer) = receive(answers, TICK, timeout)? {
            return Ok(answer);
        }
    }
}

/// Waits up to `patience` for another thread's answer. After a request to stop, the wait ends once
/// a call would have timed out, so that a full pipe or a long transaction cannot block the stop.
fn receive<T>(answers: &Receiver<T>, patience: Duration, timeout: Duration) -> Result<Option<T>> {
    static SAID: Once = Once::new();
    match answers.recv_timeout(patience) {
        Ok(answer) => return Ok(Some(answer)),
        Err(RecvTimeoutError::Disconnected) => return Err(Error::fatal("a thread has ended")),
        Err(RecvTimeoutError::Timeout) => {}
    }
    if shutdown::overdue(timeout + watchdog::GRACE / 2) {
        return Err(Error::stopped());
    }
    if shutdown::requested() && !shutdown::is_for_reload() {
        SAID.call_once(|| {
            log::info!("stopping after the call in flight; signal again to exit at once")
        });
    }
    Ok(None)
}

pub fn lost(error: Error) -> Error {
    error.context("the replication link")
}
