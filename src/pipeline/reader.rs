//! One stream on one link: read, hand over, wait for the reply, acknowledge.
//!
//! While the worker has a job the socket is not read, so a slow sink slows the server's sending and
//! no queue can grow here. A crash anywhere loses nothing, since only the worker's reply moves the
//! position that is acknowledged.

use std::mem::take;
use std::thread;
use std::time::{Duration, Instant};

use super::feedback::Feedback;
use super::progress::Progress;
use super::session::{Connection, Session};
use super::worker::Task;
use crate::error::{Error, Kind, Result};
use crate::id::Tag;
use crate::lsn::Lsn;
use crate::model::Commit;
use crate::model::transaction::{Body, Changes, Transaction};
use crate::protocol::replication::Replication;
use crate::sink::{Reload, SinkKind};
use crate::source::assembler::{Assembler, Step};
use crate::source::catalog::Catalog;
use crate::source::link::Link;
use crate::source::slot;
use crate::{shutdown, units, watchdog};

/// How soon an idle reader notices a request to stop.
const TICK: Duration = Duration::from_millis(250);
const LARGEST_BATCH: u64 = 2 << 20;
/// Transactions that trickle in must not keep the first of their batch waiting.
const OLDEST_BATCH: Duration = Duration::from_millis(100);
/// A server that shuts down waits for its clients, so after this long we leave.
const LONGEST_HAND_OVER: Duration = Duration::from_secs(10);
const BETWEEN_CHECKS: Duration = Duration::from_secs(3);
const BETWEEN_SURVEYS: Duration = Duration::from_secs(60);

/// A walsender with a backlog makes a system call for each message, and wakes us for each if we
/// are waiting. Staying away for a moment after a short read saves it most of that work, and
/// doubles the rate. When we are not behind, it would only add latency.
const PAUSE: Duration = Duration::from_millis(1);
const SHORT_READ: usize = 32 << 10;
const BEHIND_MICROS: i64 = 100_000;

#[derive(Clone, Copy)]
pub enum Until {
    Stopped,
    /// Every transaction that committed before this is delivered.
    Past(Lsn),
    /// Likewise, but the position stays below it: this point is the snapshot's to deliver.
    Snapshot(Lsn),
}

impl Until {
    fn end(self) -> Option<Lsn> {
        match self {
            Until::Stopped => None,
            Until::Past(end) | Until::Snapshot(end) => Some(end),
        }
    }
}

#[derive(PartialEq, Eq)]
pub enum End {
    Reached,
    /// The link was closed, or a copy needs a snapshot.
    Interrupted,
}

pub struct Reader<'a> {
    session: &'a mut Session,
    until: Until,
    /// Gone once a hand-over has lasted too long.
    link: Option<Link>,
    catalog: Catalog,
    assembler: Assembler,
    progress: Progress,
    feedback: Feedback,
    tag: Tag,
    batch: Vec<Transaction>,
    batch_size: u64,
    batch_since: Instant,
    /// The server has begun to send a transaction that lies past `until`.
    beyond: bool,
    /// It has described a table since the last survey.
    described: bool,
    /// When the latest transaction was committed, and whether it was sent long after that.
    committed_at: i64,
    behind: bool,
    heard_at: Instant,
    advanced_at: Option<Instant>,
    checked_at: Instant,
    surveyed_at: Instant,
}

impl<'a> Reader<'a> {
    pub fn stream(session: &'a mut Session, connection: Connection, until: Until) -> Result<End> {
        let Connection { mut link, mut catalog, from, tag } = connection;
        let shared = session.shared.clone();
        let (options, source) = (&shared.options, &shared.options.source);
        link.start(&source.slot, &source.publication, from, options.outbox.is_some())?;
        // Only now is the slot ours, so only now is it sure that nobody has moved it.
        if slot::require(&mut catalog.sql, &source.slot)?.confirmed > Some(from) {
            return Err(Error::temporary("the slot moved while we were connecting"));
        }
        let now = Instant::now();
        let mut reader = Reader {
            feedback: Feedback::open(&mut link, &shared.position, from)?,
            assembler: Assembler::new(options.folder.clone(), options.outbox.clone()),
            progress: Progress::starting_at(from),
            link: Some(link),
            batch: Vec::new(),
            batch_size: 0,
            batch_since: now,
            beyond: false,
            described: false,
            committed_at: 0,
            behind: false,
            heard_at: now,
            advanced_at: None,
            checked_at: now,
            surveyed_at: now,
            session,
            until,
            catalog,
            tag,
        };
        match reader.run() {
            Ok(end) => reader
                .close(reader.silence_limit())
                .map(|closed| if closed { end } else { End::Interrupted }),
            // A source that has failed will not answer a goodbye. In all other cases, what was
            // delivered is worth acknowledging, though the position record has it anyway.
            Err(error) if error.kind() == Kind::Temporary => Err(error),
            Err(error) => {
                let _ = reader.close(source.timeout.min(watchdog::GRACE));
                Err(error)
            }
        }
    }

    fn run(&mut self) -> Result<End> {
        let mut last_read = usize::MAX;
        loop {
            while !self.has_reached() && self.accept_message()? {}
            if self.has_reached() {
                self.deliver_batch()?;
                self.advance_when_idle(true)?;
                return Ok(End::Reached);
            }
            shutdown::check()?;
            let now = Instant::now();
            if self.batch.is_empty() {
                self.attend_to_timers(now)?;
            }
            let needs_snapshot =
                matches!(self.until, Until::Stopped) && !self.session.owed.is_empty();
            let patience = match self.batch.is_empty() {
                true => self.feedback.due_in(self.progress.confirmable(), now).min(TICK),
                false => Duration::ZERO,
            };
            let Some(link) = self.link.as_mut().filter(|_| !needs_snapshot) else {
                return Ok(End::Interrupted);
            };
            if self.behind && (1..SHORT_READ).contains(&last_read) {
                thread::sleep(PAUSE);
            }
            last_read = link.fill(patience).map_err(lost)?;
            if last_read > 0 {
                self.heard_at = Instant::now();
            }
            let full = self.batch_size + self.assembler.size() > LARGEST_BATCH;
            if last_read == 0 || full || now - self.batch_since > OLDEST_BATCH {
                self.deliver_batch()?;
            }
        }
    }

    fn has_reached(&self) -> bool {
        self.beyond || self.until.end().is_some_and(|end| self.progress.received() >= end)
    }

    /// Gives false when there is no whole message left to take.
    fn accept_message(&mut self) -> Result<bool> {
        let Some(message) = self.link.as_mut().map_or(Ok(None), Link::pop).map_err(lost)? else {
            return Ok(false);
        };
        let (sent_at, step) = match message {
            Replication::Data { sent_at, payload } => {
                (sent_at, self.assembler.accept(payload, &mut self.catalog)?)
            }
            Replication::Keepalive { wal_end, reply_requested } => {
                self.progress.keepalive(wal_end);
                if reply_requested {
                    self.deliver_batch()?;
                    self.advance_when_idle(true)?;
                    self.report(false)?;
                }
                return Ok(true);
            }
        };
        match step {
            Step::Began { commit_lsn, committed_at } => {
                self.beyond = self.until.end().is_some_and(|end| commit_lsn >= end);
                self.committed_at = committed_at;
                if !self.beyond {
                    self.progress.begin();
                }
                if self.batch.is_empty() {
                    self.session.shared.status.note_waiting(Some(committed_at));
                }
            }
            Step::Described => self.described = true,
            Step::Continued => {}
            Step::Committed { end_lsn, commit, changes } => {
                self.progress.commit(end_lsn, !changes.is_empty());
                if !changes.is_empty() {
                    self.add_to_batch(end_lsn, commit, changes)?;
                }
            }
        }
        self.behind = sent_at.saturating_sub(self.committed_at) > BEHIND_MICROS;
        Ok(true)
    }

    fn add_to_batch(&mut self, lsn: Lsn, commit: Commit, changes: Changes) -> Result<()> {
        if self.batch.is_empty() {
            self.batch_since = Instant::now();
        }
        self.batch_size += changes.size();
        let body = Body::Changes(changes);
        self.batch.push(Transaction { tag: self.tag, lsn, commit: Some(commit), body });
        let full = self.batch.len() >= self.session.shared.options.batch
            || self.batch_size > LARGEST_BATCH;
        if full { self.deliver_batch() } else { Ok(()) }
    }

    fn deliver_batch(&mut self) -> Result<()> {
        let Some(through) = self.batch.last().map(|transaction| transaction.lsn) else {
            return Ok(());
        };
        shutdown::check()?;
        self.link.iter_mut().for_each(Link::release_memory);
        self.survey_if_due(self.described)?;
        self.batch_size = 0;
        let batch = take(&mut self.batch);
        self.hand_over(Task::Deliver { batch, through })?;
        self.session.note_progress(self.until);
        self.heard_at = Instant::now();
        self.report_if_due(self.heard_at, false)?;
        self.notice_shutdown(self.heard_at)
    }

    /// With no batch waiting: idle positions, surveys, reports, and the limit on silence.
    fn attend_to_timers(&mut self, now: Instant) -> Result<()> {
        self.advance_when_idle(false)?;
        if !self.progress.is_pending() {
            self.session.shared.status.note_waiting(None);
            if self.link.as_ref().is_some_and(|link| self.progress.received() >= link.flushed) {
                self.session.note_progress(self.until);
            }
        }
        self.survey_if_due(false)?;
        let silence = now.saturating_duration_since(self.heard_at);
        if silence > self.silence_limit() {
            self.session.silences += 1;
            return Err(Error::temporary(format!(
                "the source has been silent for {}",
                units::duration(silence)
            )));
        }
        // An idle server says nothing to a client that reports in time, unless it is asked.
        self.report_if_due(now, silence >= self.feedback.interval / 2)
    }

    /// A walsender can be silent for long while it decodes a large transaction. If we have given up
    /// on it too early, the next attempt must wait longer, or it would never get through.
    fn silence_limit(&self) -> Duration {
        let usual = self
            .link
            .as_ref()
            .and_then(|link| link.sender_timeout)
            .unwrap_or(Duration::from_secs(60));
        usual.max(self.session.shared.options.source.timeout) * (1 << self.session.silences.min(10))
    }

    /// Without this, a quiet publication in a busy cluster would pin ever more WAL. Each step costs
    /// a sync; for a copy it is a commit, which in the source's own cluster makes the next step.
    fn advance_when_idle(&mut self, urgent: bool) -> Result<()> {
        let interval = Duration::from_secs(if self.session.shared.options.sink == SinkKind::Copy {
            10
        } else {
            1
        });
        let due = urgent || self.advanced_at.is_none_or(|at| at.elapsed() >= interval);
        match self.progress.idle_position() {
            Some(through) if due && !matches!(self.until, Until::Snapshot(_)) => {
                self.advanced_at = Some(Instant::now());
                self.hand_over(Task::Deliver { batch: Vec::new(), through })
            }
            _ => Ok(()),
        }
    }

    /// A server that shuts down waits until we have taken its whole backlog, however slow the sink,
    /// and says nothing of it on the link. But it ends ordinary sessions at once.
    fn notice_shutdown(&mut self, now: Instant) -> Result<()> {
        if now - self.checked_at < BETWEEN_CHECKS {
            return Ok(());
        }
        self.checked_at = now;
        self.catalog.sql.check_open().map_err(|error| error.context("the source"))
    }

    fn survey_if_due(&mut self, urgent: bool) -> Result<()> {
        if !urgent && self.surveyed_at.elapsed() < BETWEEN_SURVEYS {
            return Ok(());
        }
        (self.described, self.surveyed_at) = (false, Instant::now());
        let position = self.progress.confirmable();
        let survey = self.session.look(&mut self.catalog.sql, position, None, Reload::Nothing)?;
        survey.map_or(Ok(()), |survey| self.hand_over(Task::Survey(survey)))
    }

    /// Keeps the link alive while the worker has the task.
    fn hand_over(&mut self, task: Task) -> Result<()> {
        let Reader { session, link, feedback, progress, .. } = self;
        let (shared, started) = (session.shared.clone(), Instant::now());
        let reply = session.hand_over(task, |now| {
            let Some(open) = link else { return Ok(TICK) };
            let confirmable = progress.confirmable();
            let due = feedback.due_in(confirmable, now).is_zero();
            let sent = if due {
                feedback.send(open, &shared.position, confirmable, false)
            } else {
                Ok(())
            };
            match sent {
                Err(error) if error.kind() != Kind::Temporary => return Err(error),
                Ok(()) if now - started < LONGEST_HAND_OVER => {}
                _ => {
                    log::debug!("closing the replication link until the sink has answered");
                    *link = None;
                }
            }
            Ok(feedback.due_in(confirmable, now))
        })?;
        reply.delivered.into_iter().for_each(|through| self.progress.delivered(through));
        // We were not listening meanwhile. But a silence from before still counts.
        self.heard_at += started.elapsed();
        reply.outcome.map(drop)
    }

    fn report_if_due(&mut self, now: Instant, ask: bool) -> Result<()> {
        if self.feedback.due_in(self.progress.confirmable(), now).is_zero() {
            self.report(ask)
        } else {
            Ok(())
        }
    }

    fn report(&mut self, ask: bool) -> Result<()> {
        let Some(link) = &mut self.link else { return Ok(()) };
        self.feedback
            .send(link, &self.session.shared.position, self.progress.confirmable(), ask)
            .map_err(lost)
    }

    /// Sends the last ACK, and waits until the slot shows it and is free. Gives false if the link
    /// was gone already.
    fn close(&mut self, patience: Duration) -> Result<bool> {
        self.report(false)?;
        let Some(link) = &mut self.link else { return Ok(false) };
        link.say_goodbye().map_err(lost)?;
        let (started, mut pause) = (Instant::now(), Duration::from_micros(500));
        loop {
            let slot =
                slot::require(&mut self.catalog.sql, &self.session.shared.options.source.slot)?;
            if slot.active_pid != Some(link.pid) {
                return Ok(slot.confirmed >= Some(self.progress.confirmable()));
            }
            if started.elapsed() > patience || shutdown::overdue(watchdog::GRACE * 2) {
                return Err(Error::temporary("the source has not taken the last acknowledgement"));
            }
            thread::sleep(pause);
            pause = (pause * 2).min(TICK);
        }
    }
}

fn lost(error: Error) -> Error {
    error.context("the replication link")
}
