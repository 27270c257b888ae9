//! One destination of the stream, with its own filter, position, retries and dead letters.
//!
//! A route gets whole transactions in commit order, and passes over the transactions that it has
//! delivered. So the same work can be offered again after any failure, and the WAL can be read
//! again for another route. A route calls its destination, and the destination never calls back.

mod backfill;
pub mod config;
pub mod continuity;
mod copy;
mod dead_letter;
pub mod delivery;
mod destination;
mod events;
pub mod files;
mod filter;
mod limit;
pub mod message_numbers;
mod open;
pub mod opening;
mod pace;
mod parts;
mod rejections;
mod requests;
mod sending;
mod trace;
pub mod view;

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::copy::{Folders, Follower, Pending};
use crate::error::{Error, Kind, Result};
use crate::model::transaction::Transaction;
use crate::model::wanted_tables::WantedTables;
use crate::protocol::lsn::Lsn;
use crate::runtime::retry::Retry;
use crate::runtime::retry::lease::Lease;
use crate::state::comparisons::Comparisons;
use crate::state::position::{Choice, PositionStore};
use crate::state::status::StatusFile;
use crate::state::{self, Storage};
use backfill::Backfill;
use config::{RouteConfig, StreamOptions, Target};
use continuity::AcceptedGaps;
use copy::CopyDestination;
use delivery::Delivery;
use destination::Destination;
use events::EventsDestination;
use pace::{Pace, PaceVerdict, TimedDelivery};
use view::RouteView;

/// What the routes of a stream have in common.
pub struct RouteContext {
    options: StreamOptions,
    pub status: Arc<StatusFile>,
    pub lease: Arc<Lease>,
    has_several_routes: bool,
}

impl RouteContext {
    pub fn new(options: &StreamOptions, lease: Lease, has_several_routes: bool) -> Self {
        let status = Arc::new(StatusFile::new(&options.folder, options.storage));
        RouteContext {
            options: options.clone(),
            status,
            lease: Arc::new(lease),
            has_several_routes,
        }
    }
}

pub struct Route {
    pub view: Arc<RouteView>,
    destination: Destination,
    backfill: Backfill,
    retry: Retry,
    /// The most transactions that one call of the destination gets.
    pub batch: usize,
    /// The transaction that `--skip` names.
    skip: Option<Lsn>,
    accept_gap: AcceptedGaps,
    choice: Choice,
    /// When the position last moved with nothing to deliver.
    moved_idly_at: Option<Instant>,
    pace: Pace,
    /// The log warns only once that the route is too slow, while `doctor` reports that each time.
    has_warned_of_pace: bool,
}

impl Route {
    pub fn new(config: RouteConfig, context: &RouteContext) -> Result<Self> {
        let RouteConfig { name, folder, kind, target, batch, skip, accept_gap, choice, .. } =
            config;
        let RouteContext { options, status, lease, has_several_routes } = context;
        let StreamOptions { source, storage, retry_for, .. } = options;
        if *storage == Storage::Disk {
            state::create_folder(&folder)?;
        }
        let view = Arc::new(RouteView {
            name: name.into(),
            one_of_several: *has_several_routes,
            kind,
            destination: target.describe(),
            position: PositionStore::open(&folder, *storage)?,
            counts: Default::default(),
            lease: lease.clone(),
            status: status.clone(),
            awaits_recheck: Default::default(),
            attempted: Default::default(),
            verified_at: Default::default(),
        });
        let backfill =
            Backfill::new(view.clone(), options, folder.clone(), target.backfill_warning());
        let destination = match target {
            Target::Events(events) => {
                if *storage == Storage::Disk {
                    // The route may have gone to a copy before.
                    state::record::remove::<Comparisons>(&folder)?;
                }
                let events =
                    EventsDestination::new(*events, view.clone(), storage.spill_folder(&folder));
                Destination::Events(Box::new(events))
            }
            Target::Copy(copy) => {
                let route_name = view.name.clone();
                let folders = Folders { stream: options.folder.clone(), route: folder, route_name };
                let copy = Follower::new(*copy, source.clone(), folders, lease.clone(), *retry_for);
                let copy = CopyDestination::new(copy, view.clone(), lease.clone(), status.clone());
                Destination::Copy(Box::new(copy))
            }
        };
        let observer = view.clone();
        Ok(Route {
            view,
            destination,
            backfill,
            retry: Retry::new(*retry_for).observed_by(move |error| observer.show(error)),
            batch,
            skip,
            accept_gap,
            choice,
            moved_idly_at: None,
            pace: Pace::default(),
            has_warned_of_pace: false,
        })
    }

    /// The LSN up to which the route has been given every transaction. Zero until the source's last
    /// commit, as the destination stored it, is found in the WAL, so that the WAL is read again.
    pub fn offered(&self) -> Lsn {
        if self.view.awaits_recheck() { Lsn(0) } else { self.view.position.lsns().offered }
    }

    /// Whether the next delivery can take any time, with no timeout to end it.
    pub fn may_stall(&self, has_transactions: bool) -> bool {
        let Destination::Events(events) = &self.destination else { return false };
        let has_events = has_transactions || self.backfill.awaited().is_some();
        (has_events && events.sink.may_stall()) || self.backfill.has_oversized_part()
    }

    /// The position at which a backfill's next part can be delivered.
    pub fn awaited(&self) -> Option<Lsn> {
        self.backfill.awaited()
    }

    /// The prefixes of the outbox messages that the route may need.
    pub fn outboxes(&self) -> impl Iterator<Item = String> {
        let begun = self.view.position.get().and_then(|position| position.begun?.outbox);
        self.choice.outbox.clone().into_iter().chain(begun)
    }

    /// The tables whose snapshot rows the route still needs as events.
    pub fn wanted_snapshot(&self) -> WantedTables {
        match &self.destination {
            Destination::Events(events) => events.wanted.clone().unwrap_or_default(),
            Destination::Copy(_) => WantedTables::Nothing,
        }
    }

    /// The work to finish before the run may end, such as a copy's load or a backfill.
    pub fn pending(&self) -> Pending {
        match &self.destination {
            Destination::Events(_) if self.backfill.is_busy() => Pending::Stream,
            Destination::Events(_) => Pending::Nothing,
            Destination::Copy(copy) => copy.follower.pending(),
        }
    }

    /// Delivers the transactions that the route lacks. Retries for up to `patience`, then fails.
    pub fn deliver(&mut self, delivery: &Delivery, patience: Option<Duration>) -> Result<()> {
        let _scope = self.view.log_scope();
        self.retry.limit_waits(patience, Some(self.view.lease.clone()));
        let part = self.backfill.part_before(&delivery.after(self.offered()));
        if let Destination::Events(events) = &mut self.destination {
            events.filter.completes_key_changes = self.backfill.has_begun;
        }
        if let Some(part) = &part {
            self.deliver_backfill_part(part)?;
        }
        let rest = delivery.after(self.offered());
        let had = delivery.transactions().len() - rest.transactions().len();
        trace::transactions(&delivery.transactions()[..had], "passed over: the route has had it");
        self.backfill.note_changes(&rest);
        self.deliver_changes(rest)?;
        self.backfill.end_turn(part.is_some());
        Ok(())
    }

    fn deliver_backfill_part(&mut self, part: &Delivery) -> Result<()> {
        let started = Instant::now();
        let Some(request) = self.backfill.request().cloned() else { return Ok(()) };
        let watched = request.clone();
        self.retry.is_called_off = Some(Box::new(move || watched.is_withdrawn()));
        let outcome = if part.count() == 0 { Ok(()) } else { self.call_destination(part.clone()) };
        self.retry.is_called_off = None;
        let may_split =
            matches!(&self.destination, Destination::Events(it) if it.splits_if_rejected(part));
        match outcome {
            Ok(()) => self.backfill.note_delivered(part, started.elapsed()),
            Err(error) if error.kind() == Kind::Rejected && may_split => {
                log::debug!("{}; trying half of its rows", error.redacted());
                let sent = self.view.position.read(|position| position.partial).flatten();
                let sent = sent.filter(|mark| mark.lsn == part.through);
                self.backfill.note_rejected(part, sent.map_or(0, |mark| mark.seq));
            }
            Err(error) if error.kind() == Kind::Temporary && request.is_withdrawn() => {
                self.backfill.note_cancelled();
                self.retry.recovered();
            }
            Err(error) => return Err(error),
        }
        // The position must cover the part before its cursor can be saved, even if nothing was sent.
        self.call_destination(Delivery::idle(part.through, true))
    }

    fn deliver_changes(&mut self, mut rest: Delivery) -> Result<()> {
        loop {
            let is_kept = |transaction: &&Transaction| Some(transaction.lsn) != self.skip;
            let kept = rest.transactions().iter().take(self.batch).take_while(is_kept).count();
            let part = rest.first(kept.max(1));
            match part.transactions() {
                [skipped] if kept == 0 => {
                    log::warn!("passing over the transaction {}, as --skip says", skipped.lsn);
                    self.call_destination(Delivery::idle(part.through, true))?;
                }
                _ => self.deliver_or_split(&part)?,
            }
            if part.through == rest.through {
                return Ok(());
            }
            rest = rest.after(part.through);
        }
    }

    /// Counts a failure of a whole delivery as an outage, so that the next delivery pauses first.
    pub fn plan_retry(&mut self, error: Error) -> Result<()> {
        let _scope = self.view.log_scope();
        self.retry.note_failure(error)
    }

    /// Tells a Postgres copy that the run is ending, so that the copy looks for work once more.
    pub fn settle(&mut self, patience: Option<Duration>) -> Result<()> {
        let _scope = self.view.log_scope();
        let Route { destination: Destination::Copy(copy), retry, view, .. } = self else {
            return Ok(());
        };
        if copy.follower.pending() != Pending::Nothing {
            return Ok(());
        }
        retry.limit_waits(patience, Some(view.lease.clone()));
        retry.run(|| view.lease.check().and_then(|()| copy.settle()))
    }

    /// Ends a successful run. Call after a delivery that had `urgent` set.
    pub fn close(&mut self) -> Result<()> {
        let _scope = self.view.log_scope();
        // No other route is waiting for this route any more, so retry with no `patience` limit.
        self.retry.limit_waits(None, Some(self.view.lease.clone()));
        let offered = self.offered();
        if let Err(error) = self.retry.run(|| self.destination.close()) {
            // A pipe's reader may have read some of the events, so record how far it got.
            if self.view.position.lsns().recorded < Some(offered) {
                self.stop();
            }
            return Err(error);
        }
        self.view.record(false, |position| position.finish(offered))?;
        self.backfill.close()
    }

    /// Ends a run that was stopped: moves the position as far as it can go, and delivers nothing.
    pub fn stop(&mut self) {
        let _ = self.deliver(&Delivery::idle(self.offered(), true), Some(Duration::ZERO));
    }

    /// Lets a handler exit, and a pipe's reader take what is written, which a new start would repeat.
    /// This needs no link to the source.
    pub fn close_for_reload(&mut self) {
        let _scope = self.view.log_scope();
        let offered = self.offered();
        let is_unrecorded = self.view.position.lsns().recorded.is_some_and(|lsn| lsn < offered);
        let Destination::Events(events) = &mut self.destination else { return };
        let mut closed = events.sink.close();
        if events.sink.may_stall() && is_unrecorded {
            closed = closed.and_then(|()| self.view.record(false, |it| it.finish(offered)));
        }
        closed.unwrap_or_else(|error| log::warn!("{error}"));
    }

    /// Delivers a batch. After a rejection, tries each transaction alone to find the culprit.
    fn deliver_or_split(&mut self, delivery: &Delivery) -> Result<()> {
        match self.call_destination(delivery.clone()) {
            Err(error) if error.kind() == Kind::Rejected && delivery.transactions().len() > 1 => {
                log::debug!("{}; trying the batch one transaction at a time", error.redacted());
                let mut rest = delivery.clone();
                for transaction in delivery.transactions() {
                    let mut single = rest.first(1);
                    single.through = transaction.lsn;
                    single.urgent = false;
                    self.call_destination(single)?;
                    rest = rest.after(transaction.lsn);
                }
                self.call_destination(rest)
            }
            outcome => outcome,
        }
    }

    /// Calls the destination once, and moves the route's positions.
    fn call_destination(&mut self, mut delivery: Delivery) -> Result<()> {
        let Route { view, destination, retry, .. } = self;
        let through = delivery.through;
        let is_unrecorded = |lsn| Some(lsn) > view.position.lsns().recorded;
        let is_due = || self.moved_idly_at.is_none_or(|at| at.elapsed() >= view.kind.idle_interval);
        delivery.urgent = is_unrecorded(through) && (delivery.urgent || is_due());
        let batch = delivery.transactions();
        let started = Instant::now();
        let events_before = view.counts.events.get();
        let failures_before = view.counts.failures.get();

        *view.attempted.lock() = Some(through);
        let outcome = destination.deliver(&delivery, retry);
        let delivered = outcome.map_err(|error| advise_skip(view, error, batch))?;
        retry.recovered();
        view.status.note_progress(&view.name, |failed_at| failed_at <= through);
        view.position.offer(through, delivered.as_ref().map(|delivered| delivered.through));
        let Some(delivered) = delivered else { return Ok(()) };
        let transactions = delivered.transactions;
        if transactions == 0 {
            self.moved_idly_at = Some(Instant::now());
        } else {
            view.counts.transactions.add(transactions);
            view.counts.delays.observe_since(batch.iter().filter_map(|it| Some(it.commit?.time)));
        }
        if is_unrecorded(delivered.through) || delivered.accepted {
            retry.run(|| view.record(delivered.accepted, |it| it.finish(delivered.through)))?;
        }

        if view.counts.failures.get() > failures_before {
            self.pace = Pace::default();
        } else if let Some(commit) = batch.last().and_then(|last| last.commit) {
            let events = view.counts.events.get() - events_before;
            let (ended, committed_at) = (Instant::now(), commit.time);
            self.note_pace(&TimedDelivery { started, ended, transactions, events, committed_at });
        }
        Ok(())
    }

    fn note_pace(&mut self, call: &TimedDelivery) {
        let Some(verdict) = self.pace.note(call) else { return };
        let fix = if matches!(&self.destination, Destination::Events(it) if !it.shares_calls()) {
            "Make fewer calls, with --per transaction, --when or --limit"
        } else if self.batch < 100 {
            "Let waiting transactions share a call, with --batch 100"
        } else {
            "Make the sink answer sooner"
        };
        let name = self.view.name.to_string();
        let PaceVerdict::FallsBehind(why) = verdict else {
            self.view.status.update(|status| drop(status.slow.remove(&name)));
            return;
        };
        let hint = Error::temporary(why).fix(fix).context("falling behind");
        if !std::mem::replace(&mut self.has_warned_of_pace, true) {
            log::warn!("{hint}");
        }
        let hint = self.view.name_in(hint).to_string();
        self.view.status.update(|status| drop(status.slow.insert(name, hint)));
    }
}

/// Adds to a rejection which transaction was rejected, and the `--skip` that passes over it.
fn advise_skip(view: &RouteView, error: Error, batch: &[Transaction]) -> Error {
    let ([transaction], Kind::Rejected) = (batch, error.kind()) else {
        return error;
    };
    if transaction.changes().is_none() {
        return error.context("the snapshot was rejected");
    }
    let advice = error.advice().unwrap_or("Fix the cause and run again");
    if transaction.is_backfill() {
        let route =
            if view.one_of_several { format!(" --route {}", view.name) } else { String::new() };
        let fix = format!(
            "{advice}. Or set such rows aside with --dead-letter, or run `walstep backfill{route} --cancel`"
        );
        return error.context("a row of the backfill was rejected").fix(fix);
    }
    let route = if view.one_of_several { format!("{}:", view.name) } else { String::new() };
    let lsn = transaction.source_lsn();
    let fix = format!("{advice}. Or pass over this transaction with --skip {route}{lsn}");
    error.context(format!("{transaction} was rejected")).fix(fix)
}
