//! Runs loads beside the stream, each on a thread and with a snapshot of its own.
//!
//! ```text
//! ordered ──▶ queued ──▶ running ──▶ ended ──▶ collected: the copy's record says what became of it
//! ```
//!
//! From the start of a load until its record has been read, the slot is held where it stood, since
//! the table will need the WAL that follows its point.

mod fill;
mod matching;
mod order;
mod parts;
mod tables;

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use parking_lot::Mutex;

use super::background::{Background, check_wanted};
use super::table::{MOST_LOCKED, Size};
use crate::error::{Error, Kind, Result};
use crate::model::comparison::Comparison;
use crate::model::definition::Definition;
use crate::model::table::Name;
use crate::model::wanted_tables::WantedTables;
use crate::protocol::lsn::Lsn;
use crate::protocol::pgoutput::Oid;
use crate::runtime::retry::Retry;
use crate::runtime::wait::wait_until;
use crate::runtime::watchdog;
use crate::source::snapshot::{self, Exported};
use crate::state::status::{self, Load, Stage};
pub use order::Order;
use order::{LoadSnapshot, Progress};
use tables::may_be_one_tables_fault;

const MOST_AT_ONCE: usize = 4;
/// Tables share a snapshot up to this many bytes. Such a job may also run as one more than the
/// most, so that it need not wait for hours.
const SMALL: u64 = 16 << 20;
/// Tables of up to this many bytes each also share a transaction, until one of them fails. A few are
/// better committed one by one, since none then waits for another's lock.
const TINY: u64 = 256 << 10;
const FEW: usize = 10;

/// Tables that are loaded in one transaction.
pub type Unit = Vec<Order>;

#[derive(Default)]
pub struct Loads {
    tables: HashMap<Name, Loading>,
    /// The jobs that have been ordered, and not yet admitted to the queue.
    ordered: Vec<Job>,
    queue: VecDeque<Job>,
    /// The loads that have ended, each with the LSN that the slot must keep until the table's
    /// position has been read from the copy.
    collected: HashMap<Name, Option<Lsn>>,
    threads: Arc<Threads>,
}

pub struct FinishedLoad {
    /// At the source.
    pub oid: Oid,
    pub name: Name,
    /// How the table differed, if it held rows.
    pub mended: Option<Comparison>,
}

/// A load that has been given up, or needs a person.
pub struct FailedLoad {
    /// The first of its tables, and that table's [`Order::version`].
    pub table: Arc<Definition>,
    pub version: u64,
    pub error: Error,
}

struct Loading {
    oid: Oid,
    hidden: bool,
    estimated_rows: u64,
    /// Where the stream stood when the load started. The load's snapshot is later than this.
    needs_wal_from: Option<Lsn>,
    progress: Arc<Progress>,
}

/// The units that share a snapshot.
#[derive(Default)]
struct Job {
    units: VecDeque<Unit>,
    bytes: u64,
}

#[derive(Default)]
struct Threads {
    running: AtomicUsize,
    cancelled: AtomicBool,
    failure: Mutex<Option<FailedLoad>>,
}

impl Loads {
    pub fn is_empty(&self) -> bool {
        self.tables.is_empty()
    }

    pub fn names(&self) -> Vec<Name> {
        self.tables.keys().cloned().collect()
    }

    /// Each with its OID at the source.
    pub fn tables(&self) -> HashMap<Name, Oid> {
        self.tables.iter().map(|(name, table)| (name.clone(), table.oid)).collect()
    }

    pub fn has(&self, table: &Name) -> bool {
        self.tables.contains_key(table)
    }

    pub fn has_hidden(&self) -> bool {
        self.tables.values().any(|table| table.hidden)
    }

    /// The slot must not pass this.
    pub fn needs_wal_from(&self) -> Option<Lsn> {
        let running = self.tables.values().map(|table| &table.needs_wal_from);
        running.chain(self.collected.values()).flatten().min().copied()
    }

    /// Small tables go first.
    pub fn add(&mut self, mut units: Vec<Unit>, sizes: &HashMap<Oid, Size>) {
        let size = |order: &Order| sizes.get(&order.table.oid).copied().unwrap_or_default();
        let bytes = |unit: &Unit| unit.iter().map(|order| size(order).bytes).sum::<u64>();
        units.sort_by_cached_key(bytes);
        let is_tiny = |order: &Order| size(order).bytes <= TINY;
        let are_many = units.iter().flatten().filter(|order| is_tiny(order)).count() > FEW;
        let mut jobs: Vec<Job> = Vec::new();
        for mut unit in units {
            unit.sort_by_key(|order| size(order).bytes);
            for order in &mut unit {
                order.is_tiny = are_many && is_tiny(order);
                let loading = Loading {
                    oid: order.table.oid,
                    hidden: order.hidden,
                    estimated_rows: size(order).rows,
                    needs_wal_from: None,
                    progress: order.progress.clone(),
                };
                self.tables.insert(order.table.name.clone(), loading);
            }
            let bytes = bytes(&unit);
            let has_room = |job: &&mut Job| {
                job.bytes + bytes <= SMALL && job.orders().count() + unit.len() <= MOST_LOCKED
            };
            match jobs.last_mut().filter(has_room) {
                Some(job) => {
                    job.bytes += bytes;
                    job.units.push_back(unit);
                }
                None => jobs.push(Job { units: [unit].into(), bytes }),
            }
        }
        self.ordered.extend(jobs);
    }

    /// Queues the loads that have been ordered, if there are any and `check` passes.
    pub fn admit(&mut self, check: impl FnOnce() -> Result<()>) -> Result<()> {
        if !self.ordered.is_empty() {
            check()?;
            self.queue.extend(self.ordered.drain(..));
            self.queue.make_contiguous().sort_by_key(|job| job.bytes);
        }
        Ok(())
    }

    /// Starts what there is room for. The stream stands at `position`. In the source's own cluster,
    /// a snapshot would only wait for the load before it, so there they go `in_turn`.
    pub fn start(&mut self, background: &Background, position: Lsn, in_turn: bool) -> Result<()> {
        let has_room = |job: &mut Job| {
            let most = if in_turn { 1 } else { MOST_AT_ONCE + usize::from(job.bytes <= SMALL) };
            self.threads.running.load(SeqCst) < most
        };
        while self.queue.front_mut().is_some_and(has_room)
            && let Some(job) = self.queue.pop_front()
        {
            for order in job.orders() {
                self.tables
                    .entry(order.table.name.clone())
                    .and_modify(|it| it.needs_wal_from = Some(position));
            }
            self.threads.running.fetch_add(1, SeqCst);
            let thread = Thread { job, threads: self.threads.clone() };
            background.spawn("load", move |background| thread.run(background))?;
        }
        Ok(())
    }

    pub fn is_any_running(&self) -> bool {
        self.threads.running.load(SeqCst) > 0
    }

    /// Sets aside the loads that have ended. They hold the slot until [`Self::release`]. Gives those that
    /// have succeeded.
    pub fn collect(&mut self) -> Vec<FinishedLoad> {
        let mut finished = Vec::new();
        for (name, table) in self.tables.extract_if(|_, table| table.progress.ended.load(SeqCst)) {
            if table.progress.is_loaded.load(SeqCst) {
                let mended = table.progress.mended.lock().take();
                finished.push(FinishedLoad { oid: table.oid, name: name.clone(), mended });
            }
            self.collected.insert(name, table.needs_wal_from);
        }
        finished
    }

    /// The tables whose loads have ended, and whose records must be read again.
    pub fn collected(&self) -> Vec<Name> {
        self.collected.keys().cloned().collect()
    }

    /// The records of the collected tables have been read.
    pub fn release(&mut self) {
        self.collected.clear();
    }

    pub fn take_failure(&self) -> Option<FailedLoad> {
        self.threads.failure.lock().take()
    }

    /// After a request to stop, a thread may have a waiting slot to call off.
    pub fn await_end(&self) {
        let _ = wait_until(watchdog::GRACE / 4, || Ok::<_, ()>(!self.is_any_running()));
    }

    pub fn report(&self, route: &str) -> Vec<Load> {
        let load = |(name, table): (&Name, &Loading)| Load {
            route: route.to_owned(),
            table: name.to_string(),
            stage: *table.progress.stage.lock(),
            rows: table.progress.rows.load(SeqCst),
            estimated_rows: table.estimated_rows,
            error: table.progress.error.lock().clone(),
        };
        self.tables.iter().map(load).collect()
    }
}

/// A thread looks at this while it holds its tables' locks, so whoever has waited for those knows
/// that no load will commit later.
impl Drop for Loads {
    fn drop(&mut self) {
        self.threads.cancelled.store(true, SeqCst);
    }
}

impl Job {
    fn orders(&self) -> impl Iterator<Item = &Order> {
        self.units.iter().flatten()
    }
}

struct Thread {
    job: Job,
    threads: Arc<Threads>,
}

impl Thread {
    fn run(mut self, mut background: Background) {
        let outcome = Retry::new(background.retry_for).run_long(|recovered| {
            let mut outcome = Ok(());
            while outcome.is_ok() && !self.job.units.is_empty() {
                outcome = self.attempt(&mut background, recovered);
            }
            outcome.map_err(|error| {
                // A migration that passes between two chunks is no trouble to report.
                let is_migration = error.kind() == Kind::Busy;
                for Order { progress, .. } in self.job.orders() {
                    *progress.stage.lock() = Stage::Waiting;
                    *progress.error.lock() = (!is_migration).then(|| status::summary(&error));
                    progress.rows.store(0, SeqCst);
                }
                if is_migration { error.with_kind(Kind::Temporary) } else { error }
            })
        });
        let Err(error) = outcome else { return };
        let error = match error.kind() {
            Kind::Stopped => return,
            // No transaction is to blame, and none could be skipped.
            Kind::Rejected => error.with_kind(Kind::Fatal),
            _ => error,
        };
        let first = self.job.orders().next();
        *self.threads.failure.lock() = first.map(|order| FailedLoad {
            table: order.table.clone(),
            version: order.version,
            error,
        });
    }

    /// Returns early, with tables left, if the tables must be loaded one at a time.
    fn attempt(&mut self, background: &mut Background, recovered: &mut dyn FnMut()) -> Result<()> {
        let cancelled = &self.threads.cancelled;
        check_wanted(cancelled)?;
        let mut target = background.connect()?;
        let oids: Vec<_> = self.job.orders().map(|order| order.table.oid).collect();
        let Background { source, spill_folder, .. } = &*background;
        let still_wanted = |_: snapshot::Step<'_>| check_wanted(cancelled);
        let (exported, _) = snapshot::export(
            source,
            spill_folder.clone(),
            Some(&oids),
            &WantedTables::All,
            still_wanted,
        )?;
        let Exported { origin, point, mut tables, mut rows, .. } = exported.require_all()?;
        background.check_origin(&origin)?;
        background
            .hiding
            .search_and_hide(&mut tables, &mut rows, &mut || check_wanted(cancelled))?;
        let progress = Vec::from_iter(self.job.orders().map(|order| order.progress.clone()));
        let (recovered, lease) = (RefCell::new(recovered), background.clone());
        let on_part = &|| {
            progress.iter().for_each(|progress| *progress.error.lock() = None);
            recovered.borrow_mut()();
            lease.await_lease(cancelled)
        };
        let kept = &lease.kept;
        let has_exclusions = lease.hiding.is_active();
        let mut snapshot =
            LoadSnapshot { tables: &tables, rows, point, has_exclusions, kept, cancelled, on_part };
        background.await_lease(cancelled)?;
        while !self.job.units.is_empty() {
            let is_tiny = |unit: &&Unit| unit.iter().all(|order| order.is_tiny);
            let count = self.job.units.iter().take_while(is_tiny).count().max(1);
            let orders: Vec<_> = self.job.units.range(..count).flatten().collect();
            let loaded = target.load(&mut snapshot, &orders, count == self.job.units.len());
            let shared_statements = orders.iter().filter(|order| order.is_tiny).count() > 1;
            let must_split =
                shared_statements && loaded.as_ref().is_err_and(may_be_one_tables_fault);
            let is_loaded = match background.connector.conclude(loaded) {
                Err(error) if must_split => {
                    log::debug!("{error}; loading the tables one at a time");
                    self.job.units.iter_mut().flatten().for_each(|order| order.is_tiny = false);
                    return Ok(());
                }
                outcome => outcome?,
            };
            for Order { progress, .. } in orders {
                progress.is_loaded.store(is_loaded, SeqCst);
                progress.ended.store(true, SeqCst);
            }
            self.job.units.drain(..count);
            if !self.job.units.is_empty() {
                on_part()?;
            }
        }
        Ok(())
    }
}

/// Also if the thread could not be started.
impl Drop for Thread {
    fn drop(&mut self) {
        self.job.orders().for_each(|order| order.progress.ended.store(true, SeqCst));
        self.threads.running.fetch_sub(1, SeqCst);
    }
}
