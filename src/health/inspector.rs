//! What a running instance knows of its own health, and how it finds out.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

use super::check::Frequency;
use super::delay::{Delay, StreamProgress};
use super::evidence::{Evidence, Limits};
use super::findings::Findings;
use super::owner;
use crate::error::{Error, Result};
use crate::pg::client::Client;
use crate::pipeline::{self, Goal, Shared};
use crate::protocol::lsn::Lsn;
use crate::runtime::clock::{self, Moment};
use crate::runtime::watchdog;
use crate::source::slot::Slot;
use crate::state::health::{self, HealthRecord, RunFlags};
use crate::state::record::Writer;

/// The pause between two runs of `--once` that is assumed at first, in microseconds. A run is
/// overdue after three pauses, so a daily run is not.
const FIRST_PAUSE: i64 = 12 * 3600 * 1_000_000;

/// How the settings' files differ from the settings in force, as another thread last found.
pub type PendingChanges = Arc<Mutex<Option<Error>>>;

pub struct Inspector {
    pub shared: Arc<Shared>,
    pub findings: Findings,
    limits: Limits,
    pending_changes: PendingChanges,
    /// The connection that the checks last used. Its mutex lets one thread check at a time.
    sql: Mutex<Option<Client>>,
    /// The slot as the last poll found it.
    slot: Mutex<Option<Arc<Slot>>>,
    delay: Mutex<Delay>,
    /// The source's clock minus this machine's uptime, which turns a commit's time into an uptime.
    source_offset: Mutex<i64>,
    caught_up: Mutex<Moment>,
    record: Mutex<(HealthRecord, Writer)>,
    /// How long no process had run before this one, in microseconds.
    idle_before: i64,
    has_checked_all: AtomicBool,
}

impl Inspector {
    pub fn new(
        shared: Arc<Shared>,
        limits: Limits,
        flags: RunFlags,
        pending_changes: PendingChanges,
    ) -> Result<Self> {
        let mut record: HealthRecord = health::read(&shared.options.folder)?;
        if shared.goal.is_run() {
            record.run_flags = flags;
        }
        let idle_before = record.idle_for().unwrap_or(0);
        let now = Moment::now();
        let caught_up = record.moment().unwrap_or(now);
        let record = HealthRecord { boot_id: clock::boot_id(), ..record };
        Ok(Inspector {
            idle_before,
            findings: Findings::default(),
            sql: Mutex::default(),
            slot: Mutex::default(),
            delay: Mutex::default(),
            source_offset: Mutex::new(now.wall - now.uptime),
            caught_up: Mutex::new(caught_up),
            record: Mutex::new((record, Writer::new(&shared.options.folder))),
            has_checked_all: AtomicBool::new(false),
            shared,
            limits,
            pending_changes,
        })
    }

    pub fn slot(&self) -> Option<Arc<Slot>> {
        self.slot.lock().clone()
    }

    pub fn caught_up_at(&self) -> i64 {
        self.caught_up.lock().corrected().wall
    }

    /// Until all checks have run, an earlier run's problems may remain although none is found.
    pub fn has_checked_all(&self) -> bool {
        self.has_checked_all.load(Ordering::Acquire)
    }

    fn note_caught_up(&self, uptime: i64) {
        let mut known = self.caught_up.lock();
        let now = Moment::now();
        *known = now.earlier_by(known.age_at(now).min(now.uptime - uptime));
    }

    /// Runs the checks that need no answer from the source, and saves the heartbeat.
    pub fn tick(&self) {
        if self.shared.lease.is_held() {
            let committed_at = self.shared.status.update(|_| ()).waiting_since;
            let offset = *self.source_offset.lock();
            self.advance(committed_at.map(|time| time.saturating_sub(offset)));
        } else {
            self.delay.lock().interrupt();
        }
        self.findings.refresh(&mut self.evidence(None), Frequency::Tick);
        self.save();
    }

    /// Runs the checks of [`Self::tick`] after the run has ended, as `status` will see the stream.
    pub fn last_tick(&self) {
        let mut evidence = self.evidence(None);
        evidence.holder = Ok(None);
        self.findings.refresh(&mut evidence, Frequency::Tick);
        self.save();
    }

    /// Runs the `Poll` checks, and `Minute`'s if `slowest` says so. True if the source answered.
    pub fn poll(self: &Arc<Self>, slowest: Frequency) -> bool {
        let asked_at = clock::uptime();
        let slot = self.check_source(Frequency::Poll);
        self.slot.lock().clone_from(&slot);
        let Some(wal_end) = slot.and_then(|slot| slot.wal_end()) else {
            self.delay.lock().interrupt();
            return false;
        };
        if slowest == Frequency::Minute && self.check_source(Frequency::Minute).is_some() {
            self.has_checked_all.store(true, Ordering::Release);
        }
        self.delay.lock().note_wal_end(asked_at, wal_end);
        true
    }

    /// Notes that a `--once` has delivered all that was committed before the uptime `started_at`.
    pub fn note_completed(&self, started_at: i64) {
        self.note_caught_up(started_at);
        self.advance(Some(started_at));
        // The usual pause moves by bounded steps, so that manual runs do not make cron's next seem
        // late, and one outage does not hide the next.
        let pause = &mut self.record.lock().0.pause;
        let usual = pause.unwrap_or(FIRST_PAUSE);
        let longest = usual.saturating_mul(2).max(FIRST_PAUSE);
        *pause = Some(self.idle_before.min(longest).max(usual - usual / 32));
    }

    /// Notes how far the stream is caught up. Only a process that has read the slot calls this.
    fn advance(&self, waiting_since: Option<i64>) {
        self.record.lock().0.source = Some(self.shared.options.source.info.to_string());
        let reached: Vec<Lsn> =
            self.shared.routes.iter().map(|route| route.position.lsns().reached).collect();
        let progress = StreamProgress {
            now: clock::uptime(),
            waiting_since,
            least: reached.iter().copied().min().unwrap_or(Lsn(0)),
            furthest: reached.iter().copied().max().unwrap_or(Lsn(0)),
        };
        let Some(time) = self.delay.lock().advance(&progress) else { return };
        self.note_caught_up(time);
    }

    /// Records whether a process runs. Gives the earlier value, which is true after a kill.
    pub fn note_running(&self, running: bool) -> bool {
        let before = std::mem::replace(&mut self.record.lock().0.running, running);
        self.save();
        before
    }

    fn save(&self) {
        let (record, writer) = &mut *self.record.lock();
        let caught_up = self.caught_up.lock().corrected();
        record.at = Some(caught_up.wall);
        record.uptime = Some(caught_up.uptime);
        record.heartbeat = Some(Moment::now());
        if let Err(error) = writer.write(record) {
            log::debug!("{error}");
        }
    }

    /// Gives the checks' input, and brings the status file up to date.
    fn evidence(&self, sql: Option<Result<Client>>) -> Evidence<'_> {
        let pipeline::StreamOptions { source, folder, .. } = &self.shared.options;
        let status = self.shared.status.update(|_| ());
        let mut evidence = Evidence::own(source, folder, self.limits, status);
        evidence.sql = sql;
        evidence.pending_changes.clone_from(&self.pending_changes.lock());
        evidence.caught_up_at = Some(self.caught_up_at());
        if let Goal::Snapshot { .. } = self.shared.goal {
            evidence.snapshot_route = self.shared.status.only_route();
        }
        evidence
    }

    fn read_source_times(&self, sql: &mut Client) {
        let query = "SELECT (extract(epoch FROM clock_timestamp()) * 1000000)::int8";
        if let Ok(time) = sql.value::<i64>(query, &[]) {
            *self.source_offset.lock() = time.saturating_sub(clock::uptime());
        }
        if let Ok(time) = owner::server_started_at(sql) {
            self.record.lock().0.server_started_at = Some(time);
        }
    }

    /// Runs the checks of one frequency, and gives the slot. The checks are abandoned if the source
    /// hangs: the pipeline deals with that, and the watchdog must not end the process from here.
    fn check_source(self: &Arc<Self>, frequency: Frequency) -> Option<Arc<Slot>> {
        let mut kept = self.sql.lock();
        let sql = kept.take();
        let inspector = self.clone();
        let patience = self.shared.options.source.timeout * 2 + watchdog::GRACE;
        let answer = watchdog::abandon_after(patience, move || {
            let was_open = sql.is_some();
            let mut evidence = inspector.evidence(sql.map(Ok));
            // The connection may have been closed since the last poll.
            if was_open && evidence.slot().is_none() {
                evidence = inspector.evidence(None);
            }
            inspector.findings.refresh(&mut evidence, frequency);
            if frequency == Frequency::Poll
                && let Some(sql) = evidence.sql()
            {
                inspector.read_source_times(sql);
            }
            Ok((evidence.slot(), evidence.sql.and_then(Result::ok)))
        });
        let (slot, sql) = answer.unwrap_or_else(|error| {
            self.findings.refresh(&mut self.evidence(Some(Err(error))), frequency);
            (None, None)
        });
        *kept = sql;
        slot
    }
}
