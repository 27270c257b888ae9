//! Keeps a copy in step, on its route's thread. Each call is one attempt, and safe to repeat.
//!
//! A delivery collects the loads that have ended, gives the schema its turn, applies the changes, and
//! starts the loads and the comparison that are due. A table goes through these states:
//!
//! ```text
//!                  ordered           committed at its point          level with the stream
//! New or Stale ──────────▶ loading ─────────────────────────▶ Loaded ──────────────────────▶ Loaded
//!      ▲                                                  (own position) ◀── left behind ──── │
//!      └───────────────────────── its rows may have changed with no event ────────────────────┘
//! ```

mod batches;
mod catch_up;
mod rounds;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::apply::missed::Missed;
use super::background::Background;
use super::connection::Connection;
use super::hiding::{Hiding, Purpose};
use super::load::Loads;
use super::pg_copy::{self, PgCopy};
use super::record;
use super::schema::{Hints, SchemaFollower, Start, Turn};
use super::search::Search;
use super::target::Target;
use super::verify::{Share, Verifier};
use crate::content::exclusions::Rules;
use crate::error::{Error, Kind, Result};
use crate::model::id::Origin;
use crate::model::table::Name;
use crate::model::transaction::Transaction;
use crate::model::wanted_tables::WantedTables;
use crate::protocol::lsn::Lsn;
use crate::runtime::retry::lease::Lease;
use crate::runtime::{shutdown, together};
use crate::sink::{SinkPosition, Stream};
use crate::source::Source;
use crate::source::restriction_guard::RestrictionGuard;
use crate::state::Storage;
use crate::state::last_commit::LastCommit;
use crate::state::requests::Inbox;
use crate::state::status::{self, Load, Stage};
use batches::blocked_positions;

/// How often a longer wait looks for a request to stop.
const TICK: Duration = Duration::from_millis(100);

/// What a destination still needs before a run may end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pending {
    Nothing,
    /// The stream must go on.
    Stream,
    /// The stream must start again, from where the destination then says.
    ReadAgain,
}

/// Where a route's requests and records are.
pub struct Folders {
    pub stream: Arc<Path>,
    pub route: PathBuf,
    pub route_name: Arc<str>,
}

pub struct Follower {
    connection: Connection,
    hints: Hints,
    source: Source,
    rules: Rules,
    /// Known once the stream has resumed.
    hiding: Option<Hiding>,
    search: Option<Search>,
    /// The stream's state folder.
    folder: Arc<Path>,
    /// Known once the copy has been opened.
    stream: Option<Stream>,
    lease: Arc<Lease>,
    retry_for: Option<Duration>,
    schema: SchemaFollower,
    loads: Loads,
    verifier: Verifier,
    inbox: Inbox,
    /// The request to catch up for which the source's catalog has been looked at.
    looked_for: Option<PathBuf>,
    /// No published table has changed after this, as far as the stream has got.
    last_change: Lsn,
    missed: Missed,
    /// What the next move of the position is stored with.
    last_commit: Option<LastCommit>,
    /// How far this reading of the WAL has got.
    cursor: Lsn,
    /// When this reading began, until it has got as far as the one before.
    rereading_since: Option<Instant>,
    /// Reading again holds up the other tables, so it gets half of the time at most.
    may_reread_at: Instant,
}

impl Follower {
    pub fn new(
        copy: PgCopy,
        source: Source,
        folders: Folders,
        lease: Arc<Lease>,
        retry_for: Option<Duration>,
    ) -> Self {
        Follower {
            schema: SchemaFollower::new(copy.hints.clone()),
            connection: Connection::new(copy.connector),
            hints: copy.hints,
            rules: copy.rules,
            hiding: None,
            search: None,
            source,
            folder: folders.stream.clone(),
            verifier: Verifier::new(copy.verify, folders.route),
            inbox: Inbox::new(folders.stream, folders.route_name),
            looked_for: None,
            last_change: Lsn(0),
            stream: None,
            lease,
            retry_for,
            loads: Loads::default(),
            missed: Missed::since(Lsn(0)),
            last_commit: None,
            cursor: Lsn(0),
            rereading_since: None,
            may_reread_at: Instant::now(),
        }
    }

    /// Also connects to the catalog of `source`, the host that the link has reached.
    pub fn open(&mut self, stream: &Stream, source: &Source) -> Result<SinkPosition> {
        if self.stream.replace(stream.clone()).is_some_and(|former| former.origin != stream.origin)
        {
            self.start_afresh();
        }
        // Another process may have had the slot since the last link, and moved the copy on.
        self.connection.target = None;
        match self.read_position(stream, source) {
            Err(_) if self.connection.has_copy_moved => {
                self.start_afresh();
                self.read_position(stream, source)
            }
            position => position,
        }
    }

    fn read_position(&mut self, stream: &Stream, source: &Source) -> Result<SinkPosition> {
        self.schema.source = None;
        let read_position = || {
            self.connection.attempt(stream, &mut self.loads, None, |target, loads| {
                Ok(pg_copy::stored(&target.record, &stream.origin, loads.needs_wal_from()))
            })
        };
        let (position, catalog) = together::run(read_position, || source.sql())?;
        // If the source has refused, the first look tries again and reports why.
        self.schema.source = catalog.ok().filter(|_| position.is_ok());
        position
    }

    /// Forgets all that was known of the source, and cancels the work that rests on it.
    fn start_afresh(&mut self) {
        self.loads = Loads::default();
        self.verifier.round = None;
        self.hiding = None;
        self.search = None;
        self.schema = SchemaFollower::new(self.hints.clone());
        self.connection.forget_record();
    }

    /// The stream starts at `from`. `gap` is the history in which changes were lost, and `forks` says
    /// where each earlier timeline ended.
    pub fn resume(
        &mut self,
        source: &Source,
        from: Lsn,
        gap: Option<&Origin>,
        forks: &[(u32, Lsn)],
        requested: WantedTables,
        purpose: Purpose,
    ) -> Result<()> {
        self.source = source.clone();
        if gap.is_some() {
            self.start_afresh();
        }
        self.rules.queries.reconnect_to(source);
        if let (None, Some(stream)) = (&self.hiding, &self.stream) {
            self.hiding = Some(Hiding::open(&self.rules, source, &stream.origin, purpose)?);
        }
        self.poll_verifier(true);
        self.missed = Missed::since(from);
        // Up to the furthest position that this process has seen, no change has gone unnoticed.
        if from > self.cursor {
            self.last_change = from;
        }
        self.cursor = from;
        self.rereading_since = Some(Instant::now());
        let Stream { origin, slot, .. } = self.background()?.stream;
        let gap = gap.map(|former| record::stream_name(former, &slot));
        let start = Start { timeline: origin.timeline, from, gap, forks, requested: &requested };
        self.with_turn(from, Some(from), |schema, turn| schema.start(turn, &start))
    }

    /// Gives the position up to which the copy needs no WAL any more. With `move_if_idle`, the
    /// stream's position moves even if there is nothing to apply.
    pub fn deliver(
        &mut self,
        batch: &[Transaction],
        through: Lsn,
        move_if_idle: bool,
    ) -> Result<Lsn> {
        if shutdown::requested() && batch.is_empty() {
            self.loads.await_end();
        } else if !self.loads.is_any_running() || !self.schema.has_just_looked() {
            self.verifier.note_loaded(self.loads.collect());
            self.answer_refused_load()?;
        }
        self.poll_verifier(false);
        let rest = self.meet_round(batch, through)?;
        self.apply_and_note(rest, through, move_if_idle)?;
        if !shutdown::requested() {
            self.advance_search()?;
            if self.schema.needs_plan(self.target()?, through) {
                self.take_turn(&[])?;
            }
            self.start_loads()?;
            self.advance_verifier()?;
            self.answer_catch_up()?;
        }
        let record = &self.target()?.record;
        let finished = record
            .least_lsn()
            .into_iter()
            .chain(self.loads.needs_wal_from())
            .fold(through, Lsn::min);
        if Some(through) >= record.lsn()
            && let Some(since) = self.rereading_since.take()
        {
            self.may_reread_at = Instant::now() + since.elapsed();
        }
        Ok(finished)
    }

    /// The run is about to end. So nothing waits for the stream any longer, and this waits for a
    /// mirror's work on its schema.
    pub fn settle(&mut self) -> Result<()> {
        self.look_again();
        loop {
            self.with_turn(Lsn(u64::MAX), None, |schema, turn| schema.take_turn(turn, &[]))?;
            let Some(mirror) = self.schema.mirror().filter(|_| self.loads.is_empty()) else {
                return self.start_loads();
            };
            if !mirror.is_working() {
                let Some(obstacle) = mirror.obstacle() else { return Ok(()) };
                if !obstacle.is_brief() {
                    let error = obstacle.error;
                    log::warn!("the mirror's schema may be behind until the next run: {error}");
                    return Ok(());
                }
                shutdown::sleep(TICK)?;
                continue;
            }
            while !mirror.await_job(Instant::now() + TICK) {
                shutdown::check()?;
                self.lease.check()?;
                if let Some(obstacle) =
                    mirror.obstacle().filter(|it| it.error.kind() == Kind::Temporary)
                {
                    return Err(obstacle.error);
                }
            }
        }
    }

    pub fn pending(&self) -> Pending {
        let Ok(target) = self.target() else { return Pending::Stream };
        let record = &target.record;
        let may_reread = self.rereading_since.is_none() && Instant::now() >= self.may_reread_at;
        if may_reread
            && !self.missed.waiting(record).is_subset(&blocked_positions(record, &self.schema))
        {
            return Pending::ReadAgain;
        }
        let is_level = self.loads.is_empty() && record.positions.is_empty();
        let is_planned = !target.needs_look && !record.has_changed && !self.schema.is_working();
        let is_asked = self.verifier.is_busy() || !self.inbox.requests().is_empty();
        let is_searched = self.hiding.as_ref().is_none_or(|hiding| !hiding.owes_search);
        if is_level && is_planned && is_searched && !is_asked {
            Pending::Nothing
        } else {
            Pending::Stream
        }
    }

    /// The stream's position, which tables that are catching up have yet to reach.
    pub fn position(&self) -> Option<Lsn> {
        self.target().ok()?.record.lsn()
    }

    /// The last commit that is stored with the position. Valid after `resume`.
    pub fn stored_last_commit(&self) -> Option<LastCommit> {
        self.target().ok()?.record.last_commit
    }

    pub fn note_last_commit(&mut self, last_commit: Option<LastCommit>) {
        self.last_commit = last_commit;
    }

    /// The tables that are not level with the stream.
    pub fn loads(&self, route: &str) -> Vec<Load> {
        let load = |name: &Name| Load {
            route: route.to_owned(),
            table: name.to_string(),
            ..Load::default()
        };
        let mut loads = self.loads.report(route);
        let own_positions = self.target().into_iter().flat_map(|it| it.record.positions.keys());
        loads.extend(own_positions.map(|name| Load { stage: Stage::CatchingUp, ..load(name) }));
        let error = self.schema.obstacle().map(|error| status::summary(&error));
        // A loaded table that is blocked for a moment is no news.
        let is_stale = |name: &Name| {
            let record = self.target().map(|target| &target.record);
            record.is_ok_and(|it| it.own(name).is_some() && it.following(name).is_none())
        };
        let blocked = self.schema.blocked().iter().filter(|it| error.is_some() || is_stale(it));
        let waiting = self.schema.due().iter().chain(blocked);
        loads.extend(waiting.map(|name| Load { error: error.clone(), ..load(name) }));
        if let Some((table, error)) = self.search.as_ref().and_then(Search::trouble) {
            let error = Some(status::summary(&error));
            loads.push(Load { stage: Stage::Searching, error, ..load(&table) });
        }
        loads
    }

    /// What a mirror cannot follow, if there is anything.
    pub fn unfollowed(&self) -> Option<Error> {
        self.schema.mirror()?.unfollowed()
    }

    /// The stream's state folder.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn open_schedule(&mut self, share: Share) -> Result<()> {
        self.verifier.open(share)
    }

    /// Every table has been compared or loaded since this time.
    pub fn verified_at(&self) -> Option<i64> {
        self.verifier.verified_at()
    }

    /// Makes the next turn look at the source's catalog.
    fn look_again(&mut self) {
        self.connection.target.iter_mut().for_each(|target| target.needs_look = true);
    }

    fn target(&self) -> Result<&Target> {
        self.connection.target.as_ref().ok_or_else(|| Error::temporary("the copy is not connected"))
    }

    fn hiding(&self) -> Result<&Hiding> {
        self.hiding.as_ref().ok_or_else(|| Error::fatal("the copy was not opened"))
    }

    fn background(&self) -> Result<Background> {
        Ok(Background {
            source: self.source.clone(),
            connector: self.connection.connector.clone(),
            stream: self.stream.clone().ok_or_else(|| Error::fatal("the copy was not opened"))?,
            hiding: self.hiding()?.clone(),
            spill_folder: self.folder.clone(),
            lease: self.lease.clone(),
            retry_for: self.retry_for,
            kept: self.kept_by_repairs(),
        })
    }

    /// One attempt, with the stream at `position`. The work may take the copy to `destination`.
    fn with_turn<T>(
        &mut self,
        position: Lsn,
        destination: Option<Lsn>,
        work: impl FnOnce(&mut SchemaFollower, &mut Turn<'_>) -> Result<T>,
    ) -> Result<T> {
        let background = &self.background()?;
        self.connection.attempt(
            &background.stream,
            &mut self.loads,
            destination,
            |target, loads| {
                work(&mut self.schema, &mut Turn { target, loads, background, position })
            },
        )
    }

    fn take_turn(&mut self, batch: &[Transaction]) -> Result<()> {
        self.with_turn(self.cursor, None, |schema, turn| schema.take_turn(turn, batch))
    }

    /// Starts the search that new exclusions call for, or drops what it has found.
    fn advance_search(&mut self) -> Result<()> {
        if !self.hiding()?.owes_search {
            return Ok(());
        }
        if self.search.is_none() {
            self.search = Some(Search::start(&self.background()?, &self.target()?.record)?);
        }
        let Some(outcome) = self.search.as_ref().and_then(Search::poll) else { return Ok(()) };
        self.search = None;
        self.look_again();
        self.take_turn(&[])?;
        outcome?;
        self.rules.save_as_searched()?;
        self.hiding.iter_mut().for_each(|hiding| hiding.owes_search = false);
        Ok(())
    }

    fn start_loads(&mut self) -> Result<()> {
        if self.loads.is_empty() {
            return Ok(());
        }
        // A migration may have published a table without the column list or row filter of its name.
        let check = || {
            RestrictionGuard::new(
                &mut self.source.sql()?,
                &self.source,
                &self.folder,
                Storage::Disk,
            )
        };
        self.loads.admit(|| check().map(drop))?;
        let Target { record, shares_cluster, .. } = self.target()?;
        let position = record.lsn().unwrap_or(self.cursor);
        self.loads.start(&self.background()?, position, *shares_cluster)
    }
}
