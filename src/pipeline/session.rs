//! Pursues a goal across links: connect, open the routes, read, and start over after a failure.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use super::batch::Batch;
use super::connection::{self, Connection};
use super::goal::{Goal, Shared, StreamOptions};
use super::outcome::conclude;
use super::progress::Progress;
use super::reader::{End, Phase, Reader, SessionState};
use super::routes::Routes;
use super::worker::{self, Channels, Job, Outcome, Reply};
use crate::error::{Error, Kind, Result};
use crate::model::comparison::Comparison;
use crate::model::id::Origin;
use crate::model::reload::Reload;
use crate::pg::client::Client;
use crate::protocol::lsn::Lsn;
use crate::route::config::RouteConfig;
use crate::route::continuity::History;
use crate::route::opening::{Opening, Purpose};
use crate::route::{Route, RouteContext};
use crate::runtime::digest::digest;
use crate::runtime::retry::Retry;
use crate::runtime::retry::lease::Lease;
use crate::runtime::{shutdown, watchdog};
use crate::source::assembler::Assembler;
use crate::source::catalog::Catalog;
use crate::source::link::Link;
use crate::source::restriction_guard::RestrictionGuard;
use crate::source::sink_note::Sinks;
use crate::source::{Source, publication, slot};
use crate::state::last_commit::{LastCommit, Recheck};
use crate::state::status::StatusFile;

const TICK: Duration = Duration::from_millis(100);

pub struct Pipeline {
    shared: Arc<Shared>,
    worker: Channels,
    /// The most transactions that any route takes at once.
    batch: usize,
    outboxes: Vec<String>,
    /// Where the routes that take part deliver to, for the log.
    destinations: String,
    sinks: Sinks,
    /// The tables that `snapshot` asks for. This field and the next two are `None` before the first
    /// connect.
    requested: Option<Reload>,
    session: Option<SessionState>,
    /// The furthest that this process may have moved the slot.
    left_slot_at: Option<(Origin, Lsn)>,
    /// A digest of what decides the content of the stream: see [`LastCommit::selection`].
    selection: u32,
    /// The routes' last commits that the source contradicts. `None` until those commits have been
    /// checked against the WAL, and again after a failure, since the source may have been restored
    /// meanwhile.
    contradicted: Option<Vec<LastCommit>>,
    has_announced: bool,
}

impl Pipeline {
    /// The caller holds the stream's lock. With `only`, the other routes get nothing, and hold the
    /// slot where they are.
    pub fn new(
        options: StreamOptions,
        routes: Vec<RouteConfig>,
        only: Option<&str>,
        goal: Goal,
    ) -> Result<Self> {
        let context = RouteContext {
            source: options.source.clone(),
            storage: options.storage,
            retry_for: options.retry_for,
            status: Arc::new(StatusFile::new(&options.folder, options.storage)),
            lease: Arc::new(Lease::default()),
            several: routes.len() > 1,
        };
        let sinks = Sinks::of(routes.iter().map(|it| it.sink_is_named.then_some(it.kind.name)));
        let routes = routes.into_iter().map(|config| Route::new(config, &context));
        let routes: Vec<Route> = routes.collect::<Result<_>>()?;
        let RouteContext { status, lease, .. } = context;
        status.inherit(&Vec::from_iter(routes.iter().map(|route| &*route.view.name)), only)?;
        let views = routes.iter().map(|route| route.view.clone()).collect();
        let shared = Arc::new(Shared { options, goal, status, routes: views, lease });
        let active = || routes.iter().filter(|it| only.is_none_or(|only| only == &*it.view.name));
        let describe = |route: &Route| match &*route.view {
            view if view.one_of_several => format!("{} (route {})", view.destination, view.name),
            view => view.destination.clone(),
        };
        // The prefixes of all routes, so that the stream's content does not depend on which routes
        // take part.
        let outboxes: BTreeSet<String> = routes.iter().flat_map(Route::outboxes).collect();
        let selection = serde_json::json!([shared.options.source.publication, outboxes]);
        let selection = digest(selection.to_string()) as u32;
        Ok(Pipeline {
            batch: active().map(Route::batch).max().unwrap_or(1),
            outboxes: outboxes.into_iter().collect(),
            destinations: active().map(describe).collect::<Vec<_>>().join(", "),
            worker: worker::spawn(Routes::new(shared.clone(), routes, only, selection))?,
            shared,
            sinks,
            requested: None,
            session: None,
            left_slot_at: None,
            selection,
            contradicted: None,
            has_announced: false,
        })
    }

    pub fn shared(&self) -> Arc<Shared> {
        self.shared.clone()
    }

    /// Gives the comparisons if the goal is to verify. A stop on request is an error of kind
    /// `Stopped`.
    pub fn run(mut self) -> Result<Vec<Comparison>> {
        let shared = self.shared();
        shared.status.update(|_| ());
        let on_expiry = self.shared();
        watchdog::on_expiry(move |error| on_expiry.show(Some(error)));
        let observer = self.shared();
        let mut retry =
            Retry::new(shared.options.retry_for).observed_by(move |error| observer.show(error));
        let outcome = retry.run_long(|recovered| {
            loop {
                shutdown::check()?;
                match self.stream(recovered).inspect_err(|_| self.contradicted = None)? {
                    End::GoalMet(comparisons) => return Ok(comparisons),
                    End::Rechecked(contradicted) => self.contradicted = Some(contradicted),
                    End::ReadAgain => {}
                }
            }
        });
        conclude(&shared, outcome)
    }

    /// One link, from the connect to the goodbye.
    fn stream(&mut self, recovered: &mut dyn FnMut()) -> Result<End> {
        let shared = self.shared();
        let StreamOptions { source, preview, .. } = &shared.options;
        let (mut link, mut sql) = source.connect()?;
        let slot = if *preview {
            let slot = slot::copy_for(source, &mut link, &mut sql)?;
            // A running instance may have moved it since the link last asked.
            link.flushed = link.flushed.max(slot);
            slot
        } else {
            self.sinks.refuse_forgotten_sink(&mut sql, source)?;
            slot::await_free(&mut sql, &source.slot)?
        };
        let publication = publication::require(&mut sql, &source.publication)?;
        link.complete_last_record(&mut sql);
        let mut history = History::read(&mut link, slot)?;
        for saved in shared.routes.iter().filter_map(|route| route.position.get()) {
            history.check_replayed(&saved.origin, saved.delivered)?;
        }
        for route in &shared.routes {
            if route.awaits_recheck.swap(false, Ordering::SeqCst) {
                self.contradicted = None;
            }
        }
        if let Some(recheck) = self.recheck(&history) {
            log::debug!("checking that the WAL from {slot} to {} is the same", recheck.end());
            let mut progress = Progress::new(slot, slot);
            return self.read(
                (link, sql),
                slot,
                &mut progress,
                Phase::Rechecking(recheck),
                recovered,
            );
        }
        history.contradicted.clone_from(self.contradicted.get_or_insert_default());
        let moved = |(origin, lsn): &(Origin, Lsn)| *origin != link.origin || slot > *lsn;
        let moved = self.left_slot_at.as_ref().is_some_and(moved);
        let opening = Arc::new(Opening {
            source: Source { info: source.info.only(&link.server), ..source.clone() },
            history,
            requested: self.requested(&mut sql)?,
            purpose: if *preview { Purpose::Tail } else { shared.goal.purpose() },
        });
        let Reply { recorded, need, outcome } = self.ask(Job::Open { opening, moved })?;
        let Outcome::Opened(from) = outcome? else { return Ok(End::ReadAgain) };
        if shared.routes.iter().any(|route| route.awaits_recheck()) {
            return Ok(End::ReadAgain);
        }
        shared.begin_snapshot(&self.requested(&mut sql)?)?;
        if !preview {
            self.sinks.note(&mut sql, &publication, &source.slot);
        }
        if !std::mem::replace(&mut self.has_announced, true) {
            shared.show(None);
            let Source { info, slot, .. } = source;
            let doing = if *preview { "showing what would go" } else { "delivering" };
            log::info!("{doing} from {info} (slot {slot}, at {from}) to {}", self.destinations);
        }
        let phase = match shared.goal {
            Goal::Follow => Phase::Following(need),
            _ => Phase::CatchingUp(need),
        };

        let mut progress = Progress::new(slot, from);
        progress.finished(recorded);
        let origin = link.origin.clone();
        let outcome = self.read((link, sql), slot, &mut progress, phase, recovered);
        self.left_slot_at = Some((origin, progress.confirmable()));
        outcome
    }

    /// The last commits that must be checked against the WAL before any route is opened, if the
    /// slot is behind a route.
    fn recheck(&self, history: &History) -> Option<Recheck> {
        if self.contradicted.is_some() || self.shared.options.preview {
            return None;
        }
        let saved = self.shared.routes.iter().filter_map(|route| route.position.get());
        let last_commits = saved.filter_map(|saved| {
            let last = saved.last_commit.filter(|last| last.selection == self.selection)?;
            history.descends_from(&saved.origin, last.through).then_some(last)
        });
        // A standby's WAL may yet grow to any position.
        let wal_end = if history.standby { Lsn(u64::MAX) } else { history.flushed };
        Recheck::of(last_commits, history.slot, wal_end)
    }

    /// Reads the stream from where `progress` stands, and updates `progress` when the link ends.
    fn read(
        &mut self,
        (link, mut sql): (Link, Client),
        slot: Lsn,
        progress: &mut Progress,
        phase: Phase,
        recovered: &mut dyn FnMut(),
    ) -> Result<End> {
        let shared = self.shared();
        let StreamOptions { source, folder, storage, .. } = &shared.options;
        let session =
            self.session.get_or_insert(SessionState { backlog_end: link.flushed, silences: 0 });
        let guard = RestrictionGuard::new(&mut sql, source, folder, *storage)?;
        let messages = !self.outboxes.is_empty();
        let connection = Connection::start(
            shared.clone(),
            link,
            Catalog::new(sql),
            *progress,
            slot,
            messages,
            session.silences,
        )?;
        let assembler = Assembler::new(storage.spill_folder(folder), self.outboxes.clone(), guard);
        let batch = Batch::of_at_most(self.batch);
        let mut reader = Reader::new(
            connection,
            assembler,
            batch,
            (&shared, &self.worker),
            session,
            recovered,
            phase,
        );
        let outcome = reader.run();
        let outcome = say_goodbye(&mut reader, outcome, source.timeout);
        *progress = reader.connection.progress;
        outcome
    }

    /// Hands a job to the worker before the stream has started, so there is no link to keep.
    fn ask(&self, job: Job) -> Result<Reply> {
        self.worker.send(job)?;
        let timeout = self.shared.options.source.timeout;
        loop {
            if let Some(reply) = connection::receive(&self.worker.replies, TICK, timeout)? {
                self.worker.has_job.set(false);
                return Ok(reply);
            }
        }
    }

    fn requested(&mut self, sql: &mut Client) -> Result<Reload> {
        let (Goal::Snapshot { tables: typed, .. }, None) = (&self.shared.goal, &self.requested)
        else {
            return Ok(self.requested.clone().unwrap_or(Reload::Nothing));
        };
        let published = publication::tables(sql, &self.shared.options.source.publication)?;
        let resolve = |typed: &String| match publication::resolve(sql, typed)? {
            name if published.iter().any(|table| table.name == name) => Ok(name),
            name => Err(Error::fatal(format!("{name} is not in the publication"))
                .fix(format!("Add it with `walstep init {}`", name.flag()))),
        };
        let names: Vec<_> = typed.iter().map(resolve).collect::<Result<_>>()?;
        let requested = if names.is_empty() { Reload::All } else { Reload::Named(names) };
        Ok(self.requested.insert(requested).clone())
    }
}

/// A source that has failed will not answer a goodbye. In all other cases, what was delivered is
/// worth acknowledging, though the position records would prevent a repeat anyway.
fn say_goodbye(reader: &mut Reader<'_>, outcome: Result<End>, timeout: Duration) -> Result<End> {
    match outcome {
        Ok(end) => {
            let acknowledged =
                reader.connection.close(reader.connection.liveness.silence_limit())?;
            Ok(if acknowledged { end } else { End::ReadAgain })
        }
        Err(error) if error.kind() == Kind::Temporary => Err(error),
        Err(error) => {
            if error.kind() == Kind::Stopped {
                reader.stop();
            }
            let _ = reader.connection.close(timeout.min(watchdog::GRACE));
            Err(error)
        }
    }
}
