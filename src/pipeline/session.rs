//! Pursues a goal across links (replication connections): connect, open the routes, read, retry.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use super::batch::Batch;
use super::connection::{Connection, await_without_link};
use super::outcome::conclude;
use super::progress::Progress;
use super::reader::{End, Phase, Reader, SessionState};
use super::recheck::Rechecks;
use super::routes::Routes;
use super::worker::{self, Channels, Job, Outcome, Reply};
use super::{Goal, Shared};
use crate::error::{Kind, Result};
use crate::model::id::Origin;
use crate::model::wanted_tables::WantedTables;
use crate::pg::client::Client;
use crate::protocol::lsn::Lsn;
use crate::route::config::{RouteConfig, StreamOptions};
use crate::route::continuity::History;
use crate::route::opening::Opening;
use crate::route::{Route, RouteContext};
use crate::runtime::retry::Retry;
use crate::runtime::retry::lease::Lease;
use crate::runtime::{shutdown, watchdog};
use crate::source::assembler::Assembler;
use crate::source::restriction_guard::RestrictionGuard;
use crate::source::sink_note::Sinks;
use crate::source::slot::{self, SlotLink};
use crate::source::{Source, publication};
use crate::state::Storage;
use crate::state::selection::Selection;

pub struct Pipeline {
    pub shared: Arc<Shared>,
    worker: Channels,
    /// The most transactions that any route takes at once.
    batch: usize,
    selection: Selection,
    /// Where the routes that take part deliver to, for the log.
    destinations: String,
    /// The tables that `snapshot` asks for. This field and the next two are `None` at first.
    requested: Option<WantedTables>,
    session: Option<SessionState>,
    /// The furthest that this process may have moved the slot.
    left_slot_at: Option<(Origin, Lsn)>,
    rechecks: Rechecks,
    /// The verb, such as "delivering", to log when streaming first starts. `None` afterwards.
    to_announce: Option<&'static str>,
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
        let context = RouteContext::new(&options, Lease::default(), routes.len() > 1);
        let sinks = Sinks::of(routes.iter().map(|it| it.sink_is_named.then_some(it.kind.name)));
        let routes = routes.into_iter().map(|config| Route::new(config, &context));
        let routes: Vec<Route> = routes.collect::<Result<_>>()?;
        let RouteContext { status, lease, .. } = context;
        status.inherit(&Vec::from_iter(routes.iter().map(|route| &*route.view.name)), only)?;
        let views = routes.iter().map(|route| route.view.clone()).collect();
        let shared = Arc::new(Shared { options, goal, status, routes: views, lease, sinks });
        let active = || routes.iter().filter(|it| only.is_none_or(|only| only == &*it.view.name));
        let describe = |route: &Route| match &*route.view {
            view if view.one_of_several => format!("{} (route {})", view.destination, view.name),
            view => view.destination.clone(),
        };
        // All routes' outbox prefixes, so that the stream is the same whichever routes take part.
        let outboxes = routes.iter().flat_map(Route::outboxes).collect();
        let selection =
            Selection { publication: shared.options.source.publication.clone(), outboxes };
        Ok(Pipeline {
            batch: active().map(|route| route.batch).max().unwrap_or(1),
            destinations: active().map(describe).collect::<Vec<_>>().join(", "),
            worker: worker::spawn(Routes::new(shared.clone(), routes, only, selection.hash()))?,
            shared,
            requested: None,
            session: None,
            left_slot_at: None,
            selection,
            rechecks: Rechecks::default(),
            to_announce: None,
        })
    }

    /// Consumes the slot, and leaves the outcome for `status`. A stop on request is an error of kind
    /// `Stopped`.
    pub fn run(self) -> Result<()> {
        let shared = self.shared.clone();
        shared.status.update(|_| ());
        let on_expiry = self.shared.clone();
        watchdog::on_expiry(move |error| on_expiry.show(Some(error)));
        conclude(&shared, self.pursue_goal("delivering", take_slot))
    }

    /// Reads the slot that `connect` gives for each link, until the goal is met. `doing` names that
    /// work in the log.
    pub fn pursue_goal(
        mut self,
        doing: &'static str,
        connect: fn(&Shared) -> Result<SlotLink>,
    ) -> Result<()> {
        let shared = self.shared.clone();
        let observer = self.shared.clone();
        let mut retry =
            Retry::new(shared.options.retry_for).observed_by(move |error| observer.show(error));
        self.to_announce = Some(doing);
        let outcome = retry.run_long(|recovered| {
            loop {
                shutdown::check()?;
                let end = connect(&shared).and_then(|reading| self.stream(reading, recovered));
                if let End::GoalMet = end.inspect_err(|_| self.rechecks.reset())? {
                    return Ok(());
                }
            }
        });
        // A reload may come between two links, when no reader tells the routes of it.
        let timeout = shared.options.source.timeout;
        if shutdown::is_for_reload() && !shutdown::overdue(timeout) {
            self.worker.send(Job::Stop)?;
            await_without_link(&self.worker.replies, timeout)?;
        }
        outcome
    }

    /// Uses one link to its end: checks the source, opens the routes, reads, and disconnects.
    fn stream(&mut self, mut reading: SlotLink, recovered: &mut dyn FnMut()) -> Result<End> {
        let shared = self.shared.clone();
        let StreamOptions { source, folder, storage, .. } = &shared.options;
        let slot = reading.confirmed;
        let SlotLink { link, sql, .. } = &mut reading;
        let publication = publication::require(sql, &source.publication)?;
        link.complete_last_record(sql);
        let mut history = History::read(link, slot)?;
        let saved = Vec::from_iter(shared.routes.iter().filter_map(|route| route.position.get()));
        for saved in &saved {
            history.check_replayed(&saved.origin, saved.delivered)?;
        }
        for route in &shared.routes {
            if route.awaits_recheck.swap(false, Ordering::SeqCst) {
                self.rechecks.reset();
            }
        }
        if let Some(check) = self.rechecks.next(&saved, &history, &self.selection, folder)? {
            return self.rechecks.run(check, source, folder, reading).map(|()| End::ReadAgain);
        }
        history.contradicted.clone_from(&self.rechecks.contradicted);
        let moved = |(origin, lsn): &(Origin, Lsn)| *origin != link.origin || slot > *lsn;
        let moved = self.left_slot_at.as_ref().is_some_and(moved);
        let opening = Arc::new(Opening {
            source: Source { info: source.info.only(&link.server), ..source.clone() },
            history,
            requested: self.requested(sql)?,
            goal: shared.goal.clone(),
        });
        self.worker.send(Job::Open { opening, moved })?;
        let Reply { recorded, need, outcome } =
            await_without_link(&self.worker.replies, source.timeout)?;
        let Outcome::Opened(from) = outcome? else { return Ok(End::ReadAgain) };
        if shared.routes.iter().any(|route| route.awaits_recheck()) {
            return Ok(End::ReadAgain);
        }
        self.selection.remember(folder, *storage)?;
        shared.begin_snapshot(&self.requested(sql)?, sql)?;
        if *storage == Storage::Disk {
            shared.sinks.note(sql, &publication, &source.slot);
        }
        if let Some(doing) = self.to_announce.take() {
            shared.show(None);
            let Source { info, slot, .. } = source;
            log::info!("{doing} from {info} (slot {slot}, at {from}) to {}", self.destinations);
        }
        let phase = match shared.goal {
            Goal::Follow => Phase::Following(need),
            _ => Phase::CatchingUp(need),
        };

        let mut progress = Progress::new(slot, from);
        progress.finished(recorded);
        let origin = link.origin.clone();
        let outcome = self.read(reading, &mut progress, phase, recovered);
        self.left_slot_at = Some((origin, progress.confirmable()));
        outcome
    }

    /// Reads the stream from where `progress` stands, and updates `progress` when the link ends.
    fn read(
        &mut self,
        mut reading: SlotLink,
        progress: &mut Progress,
        phase: Phase,
        recovered: &mut dyn FnMut(),
    ) -> Result<End> {
        let shared = self.shared.clone();
        let StreamOptions { source, folder, storage, .. } = &shared.options;
        let first = SessionState { backlog_end: reading.link.flushed, silences: 0 };
        let session = self.session.get_or_insert(first);
        let guard = RestrictionGuard::new(&mut reading.sql, source, folder, *storage)?;
        reading.start(&self.selection, progress.received())?;
        let connection = Connection::new(shared.clone(), reading, *progress, session.silences)?;
        let assembler = Assembler::new(storage.spill_folder(folder), self.selection.clone(), guard);
        let batch = Batch::of_at_most(self.batch);
        let mut reader =
            Reader::new(connection, assembler, batch, &self.worker, session, recovered, phase);
        let outcome = reader.run();
        let outcome = say_goodbye(&mut reader, outcome, source.timeout);
        *progress = reader.connection.progress;
        outcome
    }

    fn requested(&mut self, sql: &mut Client) -> Result<WantedTables> {
        let (Goal::Snapshot { tables: typed, .. }, None) = (&self.shared.goal, &self.requested)
        else {
            return Ok(self.requested.clone().unwrap_or(WantedTables::Nothing));
        };
        let published = publication::tables(sql, &self.shared.options.source.publication)?;
        let names = publication::resolve_published(sql, &published, typed)?;
        let requested =
            if names.is_empty() { WantedTables::All } else { WantedTables::Named(names) };
        Ok(self.requested.insert(requested).clone())
    }
}

/// Connects to the stream's own slot, once nobody else is reading it.
fn take_slot(shared: &Shared) -> Result<SlotLink> {
    let source = &shared.options.source;
    let (link, mut sql) = source.connect()?;
    shared.sinks.refuse_forgotten_sink(&mut sql, source)?;
    let confirmed = slot::await_free(&mut sql, &source.slot)?;
    Ok(SlotLink { link, sql, slot: source.slot.clone(), confirmed })
}

/// Sends the last ACK and closes the link, unless the source has failed and would not answer. The
/// ACK is worth sending, though the position records would prevent a repeat anyway.
fn say_goodbye(reader: &mut Reader<'_>, outcome: Result<End>, timeout: Duration) -> Result<End> {
    match outcome {
        Ok(end) => {
            let acknowledged = reader.connection.close(reader.connection.liveness.silence_limit)?;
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
