//! Reads one link (replication connection): read, hand to the worker, await its reply, acknowledge.
//!
//! While the worker has a job, at most the next batch is gathered, so a slow sink slows the server's
//! sending and no queue can grow here. A crash anywhere loses nothing, since only the worker's reply moves the
//! position that is acknowledged.
//!
//! A snapshot is one more transaction in the stream. We catch up, export a snapshot at an LSN (its
//! point), stream up to that point, and deliver its rows with that point as their position.

use std::mem::replace;
use std::thread;
use std::time::{Duration, Instant};

use super::batch::Batch;
use super::connection::{Connection, lost};
use super::worker::{Channels, Job, Need, Outcome};
use super::{Goal, StreamOptions};
use crate::error::{Error, Kind, Result};
use crate::model::transaction::{Body, Changes, Snapshot, Transaction};
use crate::model::wanted_tables::WantedTables;
use crate::protocol::lsn::Lsn;
use crate::protocol::replication::Replication;
use crate::route::delivery::Delivery;
use crate::runtime::{memory, shutdown, units, watchdog};
use crate::source::assembler::{Assembler, Step};
use crate::source::snapshot;

/// How soon an idle reader notices a request to stop, and how often it gives the routes a turn.
const TICK: Duration = Duration::from_millis(500);
/// The tick while a route is busy: it has work, such as a copy's load, that needs the stream.
const BUSY_TICK: Duration = Duration::from_millis(25);

/// A walsender with a backlog makes a system call for each message, and wakes us for each message
/// if we are waiting. A pause after a short read lets our TCP window fill, so messages travel in a
/// few large packets, which doubles the rate. With no backlog, it would only add latency.
const PAUSE: Duration = Duration::from_millis(15);
const SHORT_READ: usize = 32 << 10;
const BEHIND_MICROS: i64 = 100_000;
/// The next batch is gathered for this long beside a job. After that, the reader only keeps the link.
const LONGEST_GATHERING: Duration = Duration::from_millis(100);

/// All of the reader's state. A [`Need`] is the one in the worker's latest reply.
pub enum Phase {
    /// Lasts until a stop is requested. In a run that has an end, lasts until no route is busy.
    Following(Need),
    /// Delivers every transaction that committed before the first connect.
    CatchingUp(Need),
    /// Delivers up to the point of a snapshot, whose rows then go to `route`.
    Joining {
        point: Lsn,
        snapshot: Snapshot,
        route: usize,
    },
    Ended(End),
}

pub enum End {
    GoalMet,
    /// A route has missed transactions, so the WAL must be read again.
    ReadAgain,
}

/// The part of the reader's state that outlasts a link.
pub struct SessionState {
    /// The end of the WAL at the first connect.
    pub backlog_end: Lsn,
    /// How many links were given up for the source's silence since the last progress.
    pub silences: u32,
}

pub struct Reader<'a> {
    pub connection: Connection,
    worker: &'a Channels,
    session: &'a mut SessionState,
    /// Tells the session's retry loop that its outage is over.
    recovered: &'a mut dyn FnMut(),
    phase: Phase,
    assembler: Assembler,
    batch: Batch<Transaction>,
    /// Where and when the latest transaction was committed, and whether the server sent that
    /// transaction long after its commit.
    commit_lsn: Lsn,
    committed_at: i64,
    is_behind: bool,
    /// How many bytes the latest read of the socket brought.
    last_read: usize,
    /// The position in a keepalive that asks for a reply, until the server has that reply.
    asked_at: Option<Lsn>,
    handed_over_at: Instant,
    /// The worker has yet to reply to its job.
    awaits_reply: bool,
}

impl<'a> Reader<'a> {
    pub fn new(
        connection: Connection,
        assembler: Assembler,
        batch: Batch<Transaction>,
        worker: &'a Channels,
        session: &'a mut SessionState,
        recovered: &'a mut dyn FnMut(),
        phase: Phase,
    ) -> Self {
        Reader {
            connection,
            worker,
            session,
            recovered,
            phase,
            assembler,
            batch,
            commit_lsn: Lsn(0),
            committed_at: 0,
            is_behind: false,
            last_read: 0,
            asked_at: None,
            handed_over_at: Instant::now(),
            awaits_reply: false,
        }
    }

    pub fn run(&mut self) -> Result<End> {
        loop {
            while self.wants_more() && self.accept_message()? {}
            if let Some(wal_end) = self.asked_at.take() {
                self.answer_server(wal_end)?;
            } else if self.batch.is_full() {
                self.deliver_batch()?;
            } else if self.has_reached_its_end() {
                self.deliver_batch()?;
                match replace(&mut self.phase, Phase::Following(Need::Nothing)) {
                    Phase::Ended(end) => return Ok(end),
                    phase => self.phase = self.phase_after(phase)?,
                }
            } else {
                shutdown::check()?;
                if self.batch.is_empty() {
                    self.attend_to_timers()?;
                }
                self.read()?;
            }
        }
    }

    /// Lets the routes record how far they have got, after a stop.
    pub fn stop(&mut self) {
        if !self.awaits_reply {
            let _stopping_anyway = self.hand_over(Job::Stop);
        }
    }

    fn wants_more(&self) -> bool {
        self.asked_at.is_none() && !self.batch.is_full() && !self.has_reached_its_end()
    }

    fn has_reached_its_end(&self) -> bool {
        let progress = &self.connection.progress;
        let has_reached = |end| {
            progress.received() >= end || (progress.is_in_transaction() && self.commit_lsn >= end)
        };
        match &self.phase {
            Phase::Following(need) => {
                self.connection.shared.goal != Goal::Follow && !matches!(need, Need::Stream { .. })
            }
            Phase::CatchingUp(_) => has_reached(self.session.backlog_end),
            Phase::Joining { point, .. } => has_reached(*point),
            Phase::Ended(_) => true,
        }
    }

    fn phase_after(&mut self, phase: Phase) -> Result<Phase> {
        match phase {
            Phase::Ended(end) => Ok(Phase::Ended(end)),
            Phase::Following(need) => Ok(Phase::CatchingUp(need)),
            Phase::CatchingUp(need) => self.phase_after_catching_up(need),
            Phase::Joining { point, snapshot, route } => {
                self.connection.shared.status.note_waiting(None);
                let (_, need) = self.hand_over(Job::Rows { route, point, snapshot })?;
                (self.recovered)();
                Ok(Phase::CatchingUp(need))
            }
        }
    }

    fn phase_after_catching_up(&mut self, need: Need) -> Result<Phase> {
        match (need, &self.connection.shared.goal) {
            (Need::Rows { route, tables }, _) => self.take_snapshot(tables, route),
            (need @ Need::Stream { .. }, _) | (need, Goal::Follow) => Ok(Phase::Following(need)),
            (Need::Nothing, Goal::CatchUp | Goal::Snapshot { .. } | Goal::Serve) => {
                let through = self.connection.progress.received();
                Ok(match self.hand_over(Job::Finish { through })? {
                    (Outcome::ReadAgain, _) => Phase::Ended(End::ReadAgain),
                    (_, Need::Nothing) => Phase::Ended(End::GoalMet),
                    (_, need) => Phase::CatchingUp(need),
                })
            }
        }
    }

    /// Taking a snapshot may wait for other transactions to end, so a thread takes it while the
    /// reader keeps the link.
    fn take_snapshot(&mut self, tables: WantedTables, route: usize) -> Result<Phase> {
        let shared = self.connection.shared.clone();
        let take = move || {
            let StreamOptions { source, folder, .. } = &shared.options;
            snapshot::take(source, folder.clone(), &tables, shared.goal.condition())
        };
        let answered = watchdog::spawn_for_answer("snapshot", take)?;
        let (taken, kept) = self.connection.await_answer(&answered)?;
        let (origin, point, snapshot) = kept.and(taken)?;
        if origin != self.connection.link.origin || self.connection.progress.received() >= point {
            return Err(Error::temporary("the source changed while a snapshot was being taken"));
        }
        Ok(Phase::Joining { point, snapshot, route })
    }

    /// How long the routes may go without a turn.
    fn tick(&self) -> Duration {
        let (Phase::Following(Need::Stream { awaited })
        | Phase::CatchingUp(Need::Stream { awaited })) = self.phase
        else {
            return TICK;
        };
        let has_come = awaited.is_some_and(|lsn| self.connection.progress.received() >= lsn);
        if has_come { Duration::ZERO } else { BUSY_TICK }
    }

    fn read(&mut self) -> Result<()> {
        let now = Instant::now();
        let is_idle = self.batch.is_empty() && self.connection.read_ahead == 0;
        let patience =
            if is_idle { self.connection.report_in(now).min(self.tick()) } else { Duration::ZERO };
        if self.is_behind && (1..SHORT_READ).contains(&self.last_read) {
            thread::sleep(PAUSE);
        }
        self.fill(patience)?;
        if self.batch.is_due(self.last_read, self.assembler.size(), now) {
            self.deliver_batch()?;
        }
        Ok(())
    }

    fn fill(&mut self, patience: Duration) -> Result<()> {
        let Connection { link, liveness, read_ahead, .. } = &mut self.connection;
        self.last_read = link.fill(patience).map_err(lost)?;
        if self.last_read + std::mem::take(read_ahead) > 0 {
            liveness.heard(Instant::now());
        }
        Ok(())
    }

    /// While the worker has its job, gathers the next batch of a backlog.
    fn gather_next_batch(&mut self) -> Result<()> {
        let started = Instant::now();
        loop {
            while self.wants_more() && self.accept_message()? {}
            let is_over = !self.wants_more() || started.elapsed() > LONGEST_GATHERING;
            let pause = if self.last_read < SHORT_READ { PAUSE } else { Duration::ZERO };
            if is_over || self.worker.has_reply_within(pause) {
                return Ok(());
            }
            self.fill(Duration::ZERO)?;
        }
    }

    /// Gives false when there is no whole message left to take.
    fn accept_message(&mut self) -> Result<bool> {
        let Connection { link, catalog, progress, .. } = &mut self.connection;
        let (sent_at, step) = match link.pop().map_err(lost)? {
            None => return Ok(false),
            Some(Replication::Data { lsn, sent_at, payload }) => {
                (sent_at, self.assembler.accept(lsn, payload, catalog)?)
            }
            Some(Replication::TooLarge { start, size }) => {
                return self
                    .assembler
                    .accept_too_large(start, size, self.commit_lsn)
                    .map(|()| true);
            }
            Some(Replication::Keepalive { wal_end, reply_requested }) => {
                progress.keepalive(wal_end);
                self.is_behind = false;
                self.asked_at = reply_requested.then_some(wal_end);
                return Ok(true);
            }
        };
        match step {
            Step::Began { commit_lsn, committed_at } => {
                progress.begin();
                self.commit_lsn = commit_lsn;
                self.committed_at = committed_at;
                if self.batch.is_empty() && !self.awaits_reply {
                    self.connection.shared.status.note_waiting(Some(committed_at));
                }
            }
            Step::Continued => {}
            // One read can describe hundreds of tables, whose catalog queries together outlast
            // `wal_sender_timeout`.
            Step::Described => self.connection.report_if_due(Instant::now(), false)?,
            Step::Committed { end_lsn: lsn, commit, changes } => {
                progress.commit(lsn);
                for table in self.assembler.guard.incomplete.drain() {
                    self.connection.shared.require_snapshot(&table, lsn)?;
                }
                if !changes.is_empty() {
                    log::debug!(
                        "the transaction {lsn}: received, with xid {} and {}",
                        commit.xid,
                        units::count(changes.count(), "change")
                    );
                    let bytes = changes.size();
                    let body = Body::Changes(*changes);
                    self.batch.push(Transaction { lsn, commit: Some(commit), body }, bytes);
                }
            }
        }
        self.is_behind = sent_at.saturating_sub(self.committed_at) > BEHIND_MICROS;
        Ok(true)
    }

    fn answer_server(&mut self, wal_end: Lsn) -> Result<()> {
        self.deliver_batch()?;
        self.give_idle_turn(true)?;
        self.connection.report(false)?;
        // A server that shuts down asks until it has the ACK, which a route, or a copy's load of a
        // table, may be holding back.
        if self.connection.progress.confirmable() != wal_end {
            self.connection.check_slot(Instant::now())?;
        }
        Ok(())
    }

    fn deliver_batch(&mut self) -> Result<()> {
        let batch = self.batch.take();
        let Some(through) = batch.last().map(|transaction| transaction.lsn) else { return Ok(()) };
        shutdown::check()?;
        self.connection.shared.status.note_waiting(batch[0].commit.map(|commit| commit.time));
        self.connection.link.release_memory();
        self.deliver(Delivery::new(batch, through, false))?;
        if self.batch.is_empty() && self.connection.progress.is_in_transaction() {
            self.connection.shared.status.note_waiting(Some(self.committed_at));
        }
        self.note_progress();
        let now = self.handed_over_at;
        self.connection.liveness.heard(now);
        self.connection.report_if_due(now, false)?;
        self.connection.check_slot(now)
    }

    /// While no batch is waiting: moves idle routes, reports, and checks the server's silence.
    fn attend_to_timers(&mut self) -> Result<()> {
        if self.handed_over_at.elapsed() >= self.tick() {
            self.give_idle_turn(false)?;
        }
        let Connection { link, progress, .. } = &self.connection;
        if !progress.is_in_transaction() {
            self.connection.shared.status.note_waiting(None);
            if progress.received() >= link.flushed {
                self.note_progress();
            }
        }
        let now = Instant::now();
        self.connection.liveness.check_silence(now).inspect_err(|_| self.session.silences += 1)?;
        self.connection.report_if_due(now, self.connection.liveness.should_ask(now))
    }

    /// Lets the routes move their positions with nothing to deliver. Without idle turns, a quiet
    /// publication in a busy cluster would pin ever more WAL. But no position may pass a batch, or
    /// the point of a snapshot, that is yet to be delivered.
    fn give_idle_turn(&mut self, urgent: bool) -> Result<()> {
        match self.phase {
            Phase::Following(_) | Phase::CatchingUp(_) if self.batch.is_empty() => {
                self.deliver(Delivery::idle(self.connection.progress.received(), urgent))
            }
            _ => Ok(()),
        }
    }

    fn deliver(&mut self, delivery: Delivery) -> Result<()> {
        let holds_snapshot = matches!(self.phase, Phase::Joining { .. });
        match (self.hand_over(Job::Deliver { delivery, holds_snapshot })?, &mut self.phase) {
            ((Outcome::ReadAgain, _), phase) => {
                *phase = Phase::Ended(End::ReadAgain);
                self.batch.take();
            }
            ((_, latest), Phase::Following(need) | Phase::CatchingUp(need)) => *need = latest,
            _ => {}
        }
        Ok(())
    }

    fn hand_over(&mut self, job: Job) -> Result<(Outcome, Need)> {
        if !matches!(job, Job::Stop) {
            self.connection
                .check_timeline(self.connection.progress.received().max(self.commit_lsn))?;
        }
        let gathers = self.is_behind
            && matches!(&job, Job::Deliver { delivery, .. } if is_small_batch(delivery));
        self.worker.send(job)?;
        self.awaits_reply = true;
        let gathered = if gathers { self.gather_next_batch() } else { Ok(()) };
        if self.is_behind {
            self.worker.linger();
        }
        let (reply, link_kept) = self.connection.await_answer(&self.worker.replies)?;
        let link_kept = link_kept.and(gathered);
        self.awaits_reply = false;
        self.handed_over_at = Instant::now();
        self.connection.progress.finished(reply.recorded);
        match reply.outcome {
            Ok(outcome) => link_kept.map(|()| (outcome, reply.need)),
            // A route could not retry in place. A temporary error makes the session reconnect,
            // and offer the work again.
            Err(error) if error.kind().is_transient() => {
                link_kept.and(Err(error.with_kind(Kind::Temporary)))
            }
            Err(error) => Err(error),
        }
    }

    /// Tells the retry loop that the outage is over, unless a snapshot is still to come.
    fn note_progress(&mut self) {
        self.session.silences = 0;
        if let Phase::Following(need) | Phase::CatchingUp(need) = &self.phase
            && !matches!(need, Need::Rows { .. })
        {
            (self.recovered)();
        }
    }
}

/// A large row may need all the memory that is left, so nothing is gathered beside one.
fn is_small_batch(delivery: &Delivery) -> bool {
    let sizes = delivery.transactions().iter().filter_map(Transaction::changes).map(Changes::size);
    sizes.max().is_some_and(|largest| largest <= memory::LARGE as u64)
}
