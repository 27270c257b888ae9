//! Pursues a goal across connections: connect, check, stream, snapshot, and start over on failure.
//!
//! A snapshot is one more transaction in the stream. We catch up, export a snapshot at a point,
//! stream up to that point, and deliver its rows with that point as their position. Each stretch of
//! streaming has its own link, so nothing has to be kept alive in between.

use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};

use super::continuity::{self, Resume};
use super::reader::{End, Reader, Until};
use super::worker::{self, Job, Outcome, Reply, Task};
use super::{Goal, Shared};
use crate::copy::verify::Comparison;
use crate::error::{Error, Kind, Result};
use crate::id::Origin;
use crate::id::Tag;
use crate::lsn::Lsn;
use crate::model::table::Name;
use crate::model::transaction::{Body, Transaction};
use crate::pg::client::Client;
use crate::retry::Retry;
use crate::sink::{Reload, Sink, SinkKind, SourceTables, Stored, Stream};
use crate::source::catalog::Catalog;
use crate::source::link::Link;
use crate::source::{publication, slot, snapshot};
use crate::state::position::Position;
use crate::{shutdown, watchdog};

const TICK: Duration = Duration::from_millis(100);
/// A load keeps several locks for each table until it commits, and a server has a few thousand.
const MOST_LOADED: usize = 250;

pub struct Session {
    pub shared: Arc<Shared>,
    /// The tables that a copy needs a snapshot of.
    pub owed: Vec<Name>,
    /// How often the source has outlasted the limit on silence since we last made progress.
    pub silences: u32,
    goal: Goal,
    /// What `snapshot` has asked for and not yet got under way. `None` before the first connect.
    requested: Option<Reload>,
    /// The end of the WAL at the first connect.
    backlog_end: Option<Lsn>,
    holding_locks: bool,
    retry: Retry,
    sink: String,
    jobs: Sender<Job>,
    replies: Receiver<Reply>,
}

/// A link that has passed every check, and is ready to stream.
pub struct Connection {
    pub link: Link,
    pub catalog: Catalog,
    pub from: Lsn,
    pub tag: Tag,
}

impl Session {
    pub fn new(shared: Arc<Shared>, sink: Box<dyn Sink>, goal: Goal) -> Result<Self> {
        let (description, retry) = (sink.describe(), Retry::new(shared.options.retry_for));
        let (jobs, replies) = worker::spawn(sink, shared.clone())?;
        Ok(Session {
            shared,
            owed: Vec::new(),
            silences: 0,
            goal,
            requested: None,
            backlog_end: None,
            holding_locks: false,
            retry,
            sink: description,
            jobs,
            replies,
        })
    }

    pub fn run(mut self) -> Result<Vec<Comparison>> {
        loop {
            shutdown::check()?;
            self.holding_locks = false;
            match self.step() {
                Ok(Some(comparisons)) => {
                    self.recovered();
                    return Ok(comparisons);
                }
                Ok(None) => {}
                Err(error) => {
                    if error.kind() == Kind::Temporary {
                        self.shared.note_failure(&error);
                    }
                    self.retry.wait_out(error)?;
                }
            }
        }
    }

    /// Gives something once the goal is met.
    fn step(&mut self) -> Result<Option<Vec<Comparison>>> {
        let connection = self.connect()?;
        let wanted = match self.requested.clone() {
            _ if !self.owed.is_empty() => {
                Reload::Named(self.owed.iter().take(MOST_LOADED).cloned().collect())
            }
            _ if self.goal == Goal::Verify => Reload::All,
            requested => requested.unwrap_or(Reload::Nothing),
        };
        if wanted != Reload::Nothing {
            return self.snapshot(connection, &wanted);
        }
        let until = self
            .backlog_end
            .filter(|_| self.goal != Goal::Follow)
            .map_or(Until::Stopped, Until::Past);
        let end = Reader::stream(self, connection, until)?;
        Ok((end == End::Reached && self.owed.is_empty()).then(Vec::new))
    }

    fn snapshot(
        &mut self,
        connection: Connection,
        wanted: &Reload,
    ) -> Result<Option<Vec<Comparison>>> {
        let (comparing, now) =
            (self.goal == Goal::Verify && self.owed.is_empty(), connection.link.flushed);
        self.stream_all(connection, Until::Snapshot(now))?;
        let (origin, point, snapshot) =
            snapshot::take(&self.shared.options.source, |name| wanted.includes(name))?;
        self.holding_locks = true;
        let connection = self.connect()?;
        let tag = connection.tag;
        if connection.link.origin != origin || connection.from >= point {
            return Err(Error::temporary("the source changed while a snapshot was being taken"));
        }
        self.stream_all(connection, Until::Snapshot(point))?;

        let task = match comparing {
            true if !self.owed.is_empty() => return Ok(None),
            true => Task::Compare(snapshot),
            false => {
                let rows =
                    Transaction { tag, lsn: point, commit: None, body: Body::Snapshot(snapshot) };
                Task::Deliver { batch: vec![rows], through: point }
            }
        };
        self.shared.status.note_waiting(None);
        let outcome = self.ask(task)?;
        self.requested = Some(Reload::Nothing);
        self.recovered();
        Ok(match outcome {
            Outcome::Compared(comparisons) => Some(comparisons),
            Outcome::Done | Outcome::Opened(_) => None,
        })
    }

    fn stream_all(&mut self, mut connection: Connection, until: Until) -> Result<()> {
        while Reader::stream(self, connection, until)? != End::Reached {
            connection = self.connect()?;
        }
        Ok(())
    }

    fn connect(&mut self) -> Result<Connection> {
        let shared = self.shared.clone();
        let (options, source) = (&shared.options, &shared.options.source);
        let (mut link, mut sql) = source.connect()?;
        let confirmed = slot::await_free(&mut sql, &source.slot)?;
        publication::require(&mut sql, &source.publication)?;
        link.complete_last_record(&mut sql);
        let requested =
            self.requested.clone().map_or_else(|| self.resolve_request(&mut sql), Ok)?;

        let (origin, saved) = (link.origin.clone(), shared.position.get());
        let stream =
            |tag| Task::Open(Stream { origin: origin.clone(), slot: source.slot.clone(), tag });
        let tag = saved
            .as_ref()
            .map_or_else(|| Tag::of(origin.system_id, &source.slot), |saved| saved.tag);
        let held = match self.ask(stream(tag))? {
            Outcome::Opened(held) => held,
            Outcome::Done | Outcome::Compared(_) => Stored::Nothing,
        };
        let Resume { from, tag, gap } = continuity::resume(
            &mut link,
            confirmed,
            tag,
            saved.as_ref(),
            &held,
            options.accept_gap,
        )?;
        if gap.is_some() {
            self.ask(stream(tag))?;
        } else if let Some(saved) = &saved {
            self.notice_new_sink(saved, &held)?;
        }
        // A copy takes note of a gap before we forget it, and of a request by marking its tables.
        self.requested = Some(match self.look(&mut sql, from, gap.clone(), requested.clone())? {
            Some(survey) => self.ask(Task::Survey(survey)).map(|_| Reload::Nothing)?,
            None => requested,
        });
        let sink = options.sink.name().to_owned();
        let partial = saved
            .as_ref()
            .filter(|saved| saved.sink == sink && gap.is_none())
            .and_then(|saved| saved.partial);
        let tally = saved.map(|saved| saved.tally).unwrap_or_default();
        shared.position.set(Position { origin, tag, sink, delivered: from, partial, tally })?;

        if self.backlog_end.is_none() {
            self.backlog_end = Some(link.flushed);
            log::info!(
                "delivering from {} (slot {}, at {from}) to {}",
                source.info,
                source.slot,
                self.sink
            );
        }
        Ok(Connection { link, catalog: Catalog::new(sql), from, tag })
    }

    /// A stream is consumed once, so what a new sink takes, the former one never gets.
    fn notice_new_sink(&self, saved: &Position, held: &Stored) -> Result<()> {
        if self.goal == Goal::Verify && matches!(held, Stored::Nothing) {
            let cause = format!("this stream has gone to another sink, not to {}", self.sink);
            return Err(Error::usage(cause)
                .fix("Check --sink and --slot. A new copy is started by `walstep run`"));
        }
        if saved.sink != self.shared.options.sink.name() {
            log::warn!(
                "this stream last went to a {} sink, which will not get what is delivered now",
                saved.sink
            );
        }
        Ok(())
    }

    fn resolve_request(&self, sql: &mut Client) -> Result<Reload> {
        let Goal::Snapshot(typed) = &self.goal else { return Ok(Reload::Nothing) };
        let published = publication::tables(sql, &self.shared.options.source.publication)?;
        let resolve = |typed: &String| match publication::resolve(sql, typed)? {
            name if published.iter().any(|table| table.name == name) => Ok(name),
            name => Err(Error::fatal(format!("{name} is not in the publication"))
                .fix(format!("Add it with `walstep init {}`", name.flag()))),
        };
        let names: Vec<_> = typed.iter().map(resolve).collect::<Result<_>>()?;
        Ok(if names.is_empty() { Reload::All } else { Reload::Named(names) })
    }

    /// Reads the source's catalog, if the sink is a copy and so cares.
    pub fn look(
        &self,
        sql: &mut Client,
        position: Lsn,
        gap: Option<Origin>,
        reload: Reload,
    ) -> Result<Option<SourceTables>> {
        let options = &self.shared.options;
        let survey = || SourceTables::of(sql, &options.source.publication, position, gap, reload);
        (options.sink == SinkKind::Copy).then(survey).transpose()
    }

    /// The stream is moving. On the way to a snapshot, that does not yet show that all is well.
    pub fn note_progress(&mut self, until: Until) {
        self.silences = 0;
        if !matches!(until, Until::Snapshot(_)) {
            self.recovered();
        }
    }

    fn recovered(&mut self) {
        if self.retry.recovered() {
            self.shared.status.update(|status| status.run_error = None);
        }
    }

    /// A hand-over with no link to look after.
    fn ask(&mut self, task: Task) -> Result<Outcome> {
        self.hand_over(task, |_| Ok(TICK))?.outcome
    }

    /// Gives the worker a task and waits for its reply. Meanwhile it calls `waiting`, which says
    /// how soon it wants to be called again.
    pub fn hand_over(
        &mut self,
        task: Task,
        mut waiting: impl FnMut(Instant) -> Result<Duration>,
    ) -> Result<Reply> {
        let gone = || Error::fatal("the worker thread has ended");
        self.jobs.send(Job { task, holding_locks: self.holding_locks }).map_err(|_| gone())?;
        // The worker may need this very core, and the channel would spin before it gave way.
        std::thread::yield_now();
        loop {
            let patience = waiting(Instant::now())?.clamp(Duration::from_millis(1), TICK);
            match self.replies.recv_timeout(patience) {
                Ok(mut reply) => {
                    self.owed = std::mem::take(&mut reply.owed);
                    return Ok(reply);
                }
                Err(RecvTimeoutError::Disconnected) => return Err(gone()),
                // Longer than any request: a full pipe or a long transaction must not block a stop.
                Err(RecvTimeoutError::Timeout)
                    if shutdown::overdue(self.shared.options.source.timeout + watchdog::GRACE) =>
                {
                    return Err(Error::stopped());
                }
                Err(RecvTimeoutError::Timeout) if shutdown::requested() => {
                    static SAID: Once = Once::new();
                    SAID.call_once(|| {
                        log::info!(
                            "stopping after the call in flight; signal again to exit at once"
                        )
                    });
                }
                Err(RecvTimeoutError::Timeout) => {}
            }
        }
    }
}
