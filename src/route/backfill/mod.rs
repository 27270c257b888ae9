//! A backfill: a route gets the rows that exist, in parts between the stream's transactions.
//!
//! The source is read on another thread, and the stream never waits for that thread. A failed read
//! concerns only the backfill: it is shown and retried, while the route's changes go on. A crash leaves the
//! request and the cursor of the last whole part.

mod matching;
mod parts;
mod recent;
mod size;
mod unmatched;

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::config::StreamOptions;
use super::delivery::Delivery;
use super::opening::{Goal, Opening};
use super::view::RouteView;
use crate::error::{Error, Kind, Result};
use crate::model::table::Table;
use crate::protocol::lsn::Lsn;
use crate::runtime::retry::outage::Outage;
use crate::runtime::shutdown;
use crate::source::Source;
use crate::state::Storage;
use crate::state::backfill::BackfillCursor;
use crate::state::record::{Record, Writer};
use crate::state::requests::{self, Answer, BackfillOrder, Request};
use crate::state::status::{self, Load};
use parts::BackfillParts;
use size::PartSize;

const BETWEEN_LOOKS: Duration = Duration::from_millis(100);
/// How long to wait for the next chunk after a part, when that chunk is usually about to arrive.
const CHUNK_PATIENCE: Duration = Duration::from_millis(50);
/// A migration or a large update makes a reading start over. So many failures are not yet a fault.
const QUIET_FAILURES: u32 = 4;

pub struct Backfill {
    view: Arc<RouteView>,
    options: StreamOptions,
    /// The route's state folder.
    folder: Arc<Path>,
    writer: Writer,
    /// The source that the stream is connected to. `None` unless the command is `run`.
    source: Option<Source>,
    has_an_end: bool,
    looked_at: Option<Instant>,
    job: Option<Job>,
    /// A warning about the route's settings, logged when a backfill begins.
    warning: Option<Error>,
    /// A backfill has been begun for this route, now or earlier. A row whose key changes may since have
    /// passed the cursor unread.
    pub has_begun: bool,
}

/// The work on one request.
struct Job {
    request: Request,
    order: BackfillOrder,
    /// How far the sink has been given the rows.
    cursor: BackfillCursor,
    /// The cursors whose parts the position does not cover yet, as while a pipe's reader lags.
    unsaved: VecDeque<BackfillCursor>,
    parts: Option<BackfillParts>,
    size: PartSize,
    outage: Option<Outage>,
}

impl Backfill {
    pub fn new(
        view: Arc<RouteView>,
        options: &StreamOptions,
        folder: PathBuf,
        warning: Option<Error>,
    ) -> Self {
        Backfill {
            view,
            options: options.clone(),
            writer: Writer::new(&folder),
            has_begun: folder.join(BackfillCursor::FILE).exists(),
            folder: folder.into(),
            source: None,
            has_an_end: false,
            looked_at: None,
            job: None,
            warning,
        }
    }

    /// Call once the route's position has been opened on a new link.
    pub fn open(&mut self, opening: &Opening, after_gap: bool) -> Result<()> {
        let is_run = opening.goal.is_run() && self.options.storage == Storage::Disk;
        self.source = is_run.then(|| opening.source.clone());
        self.has_an_end = opening.goal != Goal::Follow;
        self.looked_at = None;
        let offered = self.view.position.lsns().offered;
        self.job.take_if(|job| job.cursor.lsn > offered);
        self.look_for_requests()?;
        let Some(job) = &mut self.job else { return Ok(()) };
        job.parts = None;
        if job.cursor.lsn > offered || (after_gap && job.cursor.lsn > Lsn(0)) {
            log::warn!("the backfill starts over, since the sink may lack some of its rows");
            job.cursor = BackfillCursor::at_start(job.request.id());
            job.unsaved.clear();
            self.writer.write(&job.cursor)?;
        }
        Ok(())
    }

    /// Whether rows are still to be given to the sink in this run.
    pub fn is_busy(&self) -> bool {
        self.job.as_ref().is_some_and(|job| {
            let has_given_up = job.outage.as_ref().is_some_and(|it| it.next_attempt.is_none());
            !job.cursor.has_finished(&job.order) && !has_given_up
        })
    }

    pub fn request(&self) -> Option<&Request> {
        self.job.as_ref().map(|job| &job.request)
    }

    /// The position that the stream must reach for the next part.
    pub fn awaited(&self) -> Option<Lsn> {
        self.job.as_ref()?.parts.as_ref()?.earliest()
    }

    /// Whether the next part may take long.
    pub fn has_oversized_part(&self) -> bool {
        let is_oversized =
            |job: &Job| job.parts.as_ref().is_some_and(|it| it.is_oversized(&job.size));
        self.job.as_ref().is_some_and(is_oversized)
    }

    /// The part that the route must deliver before `next`, if there is one.
    pub fn part_before(&mut self, next: &Delivery) -> Option<Delivery> {
        if let Err(error) = self.look_for_requests() {
            log::debug!("{error}");
        }
        self.with_parts(|parts, job| parts.part_before(next, &job.size))?
    }

    pub fn note_delivered(&mut self, part: &Delivery, took: Duration) {
        self.pass(part, part.count());
        let Some(job) = &mut self.job else { return };
        job.size.note_delivery(part.count(), took);
        if job.parts.is_some() && job.outage.take().is_some() {
            self.show(None);
        }
    }

    /// The sink has rejected a part, after taking its first `taken` rows. The rest will come in halves.
    pub fn note_rejected(&mut self, part: &Delivery, taken: u64) {
        self.pass(part, taken);
        if let Some(job) = &mut self.job {
            job.size.note_rejection(part.count() - taken);
        }
    }

    pub fn note_cancelled(&mut self) {
        log::info!("the backfill was cancelled");
        self.job = None;
        self.show(None);
    }

    /// Call before the route gets `next`.
    pub fn note_changes(&mut self, next: &Delivery) {
        self.with_parts(|parts, job| {
            let is_wanted = |table: &Table| {
                let mut unfinished = job.order.tables.iter().skip(job.cursor.table);
                unfinished.any(|(oid, name)| *oid == table.oid || *name == table.name)
            };
            parts.note(next, is_wanted)
        });
    }

    /// Ends the route's turn: prepares the next part, and saves the cursor.
    pub fn end_turn(&mut self, has_delivered_a_part: bool) {
        if self.job.is_none() {
            return;
        }
        if self.is_busy() && !shutdown::requested() {
            self.start_reading();
            let patience = if has_delivered_a_part { CHUNK_PATIENCE } else { Duration::ZERO };
            if self.with_parts(|parts, _| parts.prepare(patience)) == Some(false)
                && let Some(job) = &mut self.job
            {
                job.parts = None;
                job.move_to(job.cursor.at_table(job.order.tables.len()));
            }
        }
        if let Err(error) = self.save() {
            self.note_failure(error);
        }
    }

    /// Ends a run that has an end. Fails if the backfill was given up.
    pub fn close(&mut self) -> Result<()> {
        self.save()?;
        let Some(Job { outage: Some(Outage { error, .. }), .. }) = &self.job else { return Ok(()) };
        let kind = if error.kind().is_transient() { Kind::GaveUp } else { Kind::Fatal };
        Err(error.clone().with_kind(kind).context("the backfill"))
    }

    /// Follows the oldest request. A request that has gone was cancelled.
    fn look_for_requests(&mut self) -> Result<()> {
        if self.source.is_none() || self.looked_at.is_some_and(|at| at.elapsed() < BETWEEN_LOOKS) {
            return Ok(());
        }
        self.looked_at = Some(Instant::now());
        if self.request().is_some_and(Request::is_withdrawn) {
            self.note_cancelled();
        }
        if self.job.is_some() {
            return Ok(());
        }
        let oldest = requests::backfills(&self.options.folder, &self.view.name).into_iter().next();
        let Some((request, order)) = oldest else { return Ok(()) };
        let cursor = BackfillCursor::read(&self.folder, request.id())?;
        if let Some((_, name)) = order.tables.get(cursor.table) {
            log::info!("backfilling, {} {name}", if cursor.rows > 0 { "still in" } else { "from" });
        }
        if let Some(warning) = &self.warning {
            log::warn!("{warning}");
        }
        self.has_begun = true;
        let (unsaved, size) = (VecDeque::from([cursor.clone()]), PartSize::default());
        self.job = Some(Job { request, order, cursor, unsaved, parts: None, size, outage: None });
        Ok(())
    }

    fn start_reading(&mut self) {
        let (Some(source), Some(job)) = (&self.source, &mut self.job) else { return };
        let is_due = |outage: &Outage| outage.next_attempt <= Some(Instant::now());
        if job.parts.is_none() && job.outage.as_ref().is_none_or(is_due) {
            match BackfillParts::start(source, self.options.folder.clone(), &job.order, &job.cursor)
            {
                Ok(parts) => job.parts = Some(parts),
                Err(error) => self.note_failure(error),
            }
        }
    }

    fn pass(&mut self, part: &Delivery, count: u64) {
        self.with_parts(|parts, job| {
            parts.pass(count, part.through, &job.cursor).map(|cursor| job.move_to(cursor))
        });
    }

    /// Gives `None` if nothing is being read, or if `work` fails and so ends the reading.
    fn with_parts<T>(
        &mut self,
        work: impl FnOnce(&mut BackfillParts, &mut Job) -> Result<T>,
    ) -> Option<T> {
        let job = self.job.as_mut()?;
        let mut parts = job.parts.take()?;
        let outcome = work(&mut parts, job).inspect(|_| job.parts = Some(parts));
        outcome.map_err(|error| self.note_failure(error)).ok()
    }

    /// Saves the latest cursor whose rows the position covers, and ends the job if that cursor is the last.
    fn save(&mut self) -> Result<()> {
        let Some(job) = &mut self.job else { return Ok(()) };
        let recorded = self.view.position.lsns().recorded;
        let covered = job.unsaved.partition_point(|cursor| Some(cursor.lsn) <= recorded);
        let Some(cursor) = covered.checked_sub(1).map(|last| &job.unsaved[last]) else {
            return Ok(());
        };
        self.writer.write(cursor)?;
        if !cursor.has_finished(&job.order) {
            job.unsaved.drain(..covered);
            return Ok(());
        }
        job.request.answer(Answer::Backfilled);
        job.request.remove()?;
        log::info!("the backfill is complete");
        (self.job, self.looked_at) = (None, None);
        self.show(None);
        self.look_for_requests()
    }

    fn note_failure(&mut self, error: Error) {
        let Some(job) = self.job.as_mut().filter(|_| error.kind() != Kind::Stopped) else { return };
        let limit = match (self.has_an_end, error.kind().is_transient()) {
            (false, _) => None,
            (true, true) => self.options.retry_for,
            (true, false) => Some(Duration::ZERO),
        };
        let mut outage = Outage::after(job.outage.take(), error, limit);
        let is_fault = outage.error.kind() != Kind::Busy || outage.failures() > QUIET_FAILURES;
        if is_fault && outage.next_attempt.is_some() && outage.take_news() {
            log::warn!("the backfill: {}; retrying", outage.error);
        }
        let shown = is_fault.then(|| status::summary(&outage.error));
        job.outage = Some(outage);
        self.show(shown);
    }

    /// Tells `status` why the backfill is being tried again. `status` reads the progress from the records.
    fn show(&self, error: Option<String>) {
        let table = self.job.as_ref().and_then(|job| job.order.tables.get(job.cursor.table));
        let load = error.zip(table).map(|(error, (_, name))| Load {
            route: self.view.name.to_string(),
            table: name.to_string(),
            error: Some(error),
            ..Load::default()
        });
        self.view.status.update(|status| {
            status.loads.retain(|load| *load.route != *self.view.name);
            status.loads.extend(load);
        });
    }
}

impl Job {
    fn move_to(&mut self, cursor: BackfillCursor) {
        self.unsaved.push_back(cursor.clone());
        self.cursor = cursor;
    }
}
