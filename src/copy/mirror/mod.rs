//! `--mirror`: keeps the target's whole schema equal to the source's.
//!
//! pg_dump prints both schemas, and what differs is made or dropped by its own statements. The slow
//! steps run beside the stream, one at a time:
//!
//! ```text
//! Unknown ──▶ comparing ──▶ Compared ──▶ writing ──▶ Unknown
//!    ▲                         │
//!    └─ either schema changes ─┘
//! ```
//!
//! From `Compared`, [`plan`] decides what to write. A drop may take other objects along, so the
//! rounds go on until a plan has nothing left. A crash loses nothing: each round starts from the
//! two catalogs.

pub mod compare;
mod dump;
mod job;
pub mod object;
pub mod plan;
mod read;
pub mod record;
pub mod schema;
pub mod script;
pub mod trial;
mod write;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Select};
use parking_lot::Mutex;

use super::background::Background;
use super::record::LoadedAs;
use super::target::Target;
use crate::error::{Error, Kind, Result, SqlState};
use crate::model::table::Name;
use crate::pg::client::Client;
use crate::runtime::memory;
use crate::runtime::retry::Retry;
use job::Cache;
pub use job::{Comparison, limit};
use object::Key;
use plan::{Action, ObjectChange, Refusals};
pub use read::{Database, Fingerprint};
use record::Problem;
use write::Written;

/// How soon a change in the mirror itself is noticed, and what it has refused is tried again.
const BETWEEN_COMPARISONS: Duration = Duration::from_secs(60);
/// On a large schema, comparing gets no more than one part in this of the time.
const SHARE_OF_TIME: u32 = 20;
/// How soon work that has met a lock or a migration is tried again.
const AFTER_A_LOCK: Duration = Duration::from_secs(1);
/// Any migration may keep a table waiting this long, and that is no trouble to report.
const BRIEF_WAIT: Duration = Duration::from_secs(10);
/// An object that differs after this many changes to it will always differ.
const MOST_CHANGES: u32 = 8;

/// What a plan can know of the two schemas.
#[derive(Clone, Copy)]
pub enum Knowledge<'a> {
    /// A job is running, or is not yet to be tried again.
    Awaited,
    /// With `has_early_work`, the source has a schema whose early changes may not all have been made.
    Unknown {
        has_early_work: bool,
    },
    Compared(&'a Compared),
}

pub struct Compared {
    pub comparison: Comparison,
    /// The tables that loads had in hand, and may have changed since.
    pub loading: HashSet<Name>,
    /// The kinds of object that we have dropped or replaced, and which may now have other OIDs.
    pub replaced: HashSet<Arc<str>>,
    /// The plan that found nothing left to do has been recorded.
    pub is_concluded: bool,
    expires_at: Instant,
}

/// Why the schemas cannot be compared.
#[derive(Clone)]
pub struct Obstacle {
    pub error: Error,
    since: Instant,
}

impl Obstacle {
    /// Whether it is a lock or a migration that may well end by itself.
    pub fn is_brief(&self) -> bool {
        self.error.kind() == Kind::Busy && self.since.elapsed() < BRIEF_WAIT
    }
}

enum Outcome {
    Compared(Result<Box<Comparison>>),
    Written(Vec<ObjectChange>, Written, Result<()>),
}

struct Job {
    outcome: Receiver<Outcome>,
    started: Instant,
    /// For a comparison, the tables that are being loaded. For writing, those that it locks.
    tables: HashSet<Name>,
    writes: bool,
    /// We have changed the target since the job began.
    is_outdated: bool,
}

pub struct Mirror {
    job: Option<Job>,
    compared: Option<Compared>,
    /// The source's schema of which all early changes have been made, or refused.
    early_work_done: Option<Fingerprint>,
    resting_until: Instant,
    /// The source's schema that `refused` and `changes_made` are about.
    attempted: Fingerprint,
    refused: Refusals,
    changes_made: HashMap<Key, u32>,
    /// The kinds of object that have been dropped or replaced since the tables were last reviewed.
    replaced: HashSet<Arc<str>>,
    /// As recorded in the target.
    problems: Vec<Problem>,
    obstacle: Arc<Mutex<Option<Obstacle>>>,
    cache: Arc<Mutex<Cache>>,
    cancelled: Arc<AtomicBool>,
}

/// Fails unless pg_dump is there and may read both databases.
pub fn check(source: &mut Database<'_>, target: &mut Database<'_>) -> Result<()> {
    dump::check(source.sql.version.max(target.sql.version), source.timeout)?;
    // pg_dump changes its session's settings, and a pooler would hand them on to its next client.
    // A pooler shows itself by refusing a setting at login.
    let mut info = target.info.clone();
    info.options.get_or_insert_default().push_str(" -c jit=off");
    match Client::connect_pooled(&info, target.timeout, "a statement on the copy") {
        Err(error) if error.sqlstate() == Some(&SqlState::PROTOCOL_VIOLATION) => Err(error
            .context("it seems to be behind a pooler, in which pg_dump would leave settings")
            .fix("Give a mirror's --sink the server's own address")),
        outcome => outcome.map(drop),
    }?;
    source.require_readable()?;
    target.require_readable()
}

impl Mirror {
    pub fn open(target: &mut Target) -> Result<Self> {
        let problems =
            if target.record.is_mirror { record::problems(&mut target.sql)? } else { Vec::new() };
        Ok(Mirror {
            job: None,
            compared: None,
            early_work_done: None,
            resting_until: Instant::now(),
            attempted: Fingerprint::default(),
            refused: HashMap::new(),
            changes_made: HashMap::new(),
            replaced: HashSet::new(),
            problems,
            obstacle: Arc::default(),
            cache: Arc::default(),
            cancelled: Arc::default(),
        })
    }

    /// `source` is the fingerprint in the latest look.
    pub fn knowledge(&self, source: &Fingerprint) -> Knowledge<'_> {
        match &self.compared {
            _ if self.job.is_some() => Knowledge::Awaited,
            Some(compared) if compared.comparison.agreement.source == *source => {
                Knowledge::Compared(compared)
            }
            _ if Instant::now() < self.resting_until => Knowledge::Awaited,
            _ => {
                Knowledge::Unknown { has_early_work: self.early_work_done.as_ref() != Some(source) }
            }
        }
    }

    /// The changes that are not worth another try for now.
    pub fn refused(&self) -> &Refusals {
        &self.refused
    }

    pub fn problems(&self) -> &[Problem] {
        &self.problems
    }

    /// Names the first of the problems. Its cause is left out, since that may quote a row.
    pub fn unfollowed(&self) -> Option<Error> {
        let first = &self.problems.first()?.key;
        let more = match self.problems.len() - 1 {
            0 => String::new(),
            more => format!(", and {more} more"),
        };
        let cause = format!("the mirror cannot follow the {first}{more}");
        Some(Error::fatal(cause).fix("`walstep doctor` says why"))
    }

    pub fn obstacle(&self) -> Option<Obstacle> {
        self.obstacle.lock().clone()
    }

    /// Whether the latest comparison has left nothing that can be done now.
    pub fn is_concluded(&self) -> bool {
        self.compared.as_ref().is_some_and(|compared| compared.is_concluded)
    }

    pub fn is_working(&self) -> bool {
        self.job.is_some()
    }

    /// The tables that the running job may keep locked.
    pub fn locked_tables(&self) -> impl Iterator<Item = &Name> {
        self.job.iter().filter(|job| job.writes).flat_map(|job| &job.tables)
    }

    /// Waits for the running job. Gives false if there is none, or it has not ended by the deadline.
    pub fn await_job(&self, deadline: Instant) -> bool {
        let Some(job) = &self.job else { return false };
        let mut select = Select::new();
        select.recv(&job.outcome);
        select.ready_deadline(deadline).is_ok()
    }

    /// Whether a job has ended, or a comparison or a rest has run out.
    pub fn needs_plan(&self, last_plan: Instant) -> bool {
        let now = Instant::now();
        match (&self.job, &self.compared) {
            (Some(job), _) => !job.outcome.is_empty(),
            (None, Some(compared)) if now >= compared.expires_at => true,
            (None, _) => (last_plan..=now).contains(&self.resting_until),
        }
    }

    /// Takes in the outcome of a job that has ended. Gives true if the source may be ahead of the
    /// look that has the fingerprint `source`.
    pub fn collect(&mut self, source: &Fingerprint) -> Result<bool> {
        if self.compared.take_if(|compared| Instant::now() >= compared.expires_at).is_some() {
            self.early_work_done = None;
            self.forget_refusals();
        }
        let Some(job) = self.job.take_if(|job| !job.outcome.is_empty()) else { return Ok(false) };
        let ended = match job.outcome.try_recv() {
            Ok(Outcome::Compared(Ok(comparison))) => {
                let is_ahead = comparison.agreement.source != *source;
                self.take_comparison(*comparison, job);
                return Ok(is_ahead);
            }
            Ok(Outcome::Compared(Err(error))) => Err(error),
            Ok(Outcome::Written(changes, written, ended)) => {
                self.take_written(&changes, written);
                ended
            }
            Err(_) => Ok(()),
        };
        match ended {
            Err(error) if error.kind().is_transient() => {
                log::debug!("the mirror's schema has to wait: {error}");
                note_obstacle(&self.obstacle, &error.with_kind(Kind::Busy));
                self.resting_until = Instant::now() + AFTER_A_LOCK;
                Ok(true)
            }
            ended => ended.map(|()| false),
        }
    }

    fn take_comparison(&mut self, comparison: Comparison, job: Job) {
        *self.obstacle.lock() = None;
        if self.attempted != comparison.agreement.source {
            self.attempted = comparison.agreement.source.clone();
            self.refused.clear();
            self.changes_made.clear();
        }
        if job.is_outdated {
            return;
        }
        let has_met_a_lock = self.refused.values().any(|it| it.error.kind() == Kind::Temporary);
        let lasts = if has_met_a_lock { AFTER_A_LOCK * 5 } else { BETWEEN_COMPARISONS };
        self.early_work_done = Some(comparison.agreement.source.clone());
        self.compared = Some(Compared {
            is_concluded: comparison.is_recorded,
            expires_at: Instant::now() + lasts.max(job.started.elapsed() * SHARE_OF_TIME),
            loading: job.tables,
            replaced: self.replaced.clone(),
            comparison,
        });
    }

    fn take_written(&mut self, changes: &[ObjectChange], Written { done, refused }: Written) {
        self.refused.extend(refused);
        // What was refused may have lacked what has now been made.
        if !done.is_empty() {
            self.refused
                .retain(|_, it| write::is_costly(&it.error) || it.error.sqlstate().is_none());
        }
        let made = changes.iter().filter(|it| done.contains(&it.object.key));
        let replacing =
            made.clone().filter(|it| it.action != Action::Create && it.object.parent.is_none());
        self.replaced.extend(replacing.map(|it| it.object.key.kind.clone()));
        // Dropping a table and making it again counts once.
        let counts = |it: &&ObjectChange| it.action == Action::Create || !it.object.is(&["TABLE"]);
        for change in made.filter(counts) {
            let key = &change.object.key;
            let count = self.changes_made.entry(key.clone()).or_default();
            *count += 1;
            if *count >= MOST_CHANGES {
                let cause = "it still differs after the source's own statement has made it";
                self.refused.insert(key.clone(), change.refused(Error::fatal(cause)));
            }
        }
    }

    /// Lets the next plan try again what the target has refused.
    fn forget_refusals(&mut self) {
        self.refused.retain(|key, _| self.changes_made.get(key) >= Some(&MOST_CHANGES));
    }

    /// Whether the target's schema is no longer the one that was compared.
    pub fn has_target_changed(&self, target: &mut Client) -> Result<bool> {
        let now = Fingerprint::read(target)?;
        Ok(self.compared.as_ref().is_none_or(|it| it.comparison.agreement.target != now))
    }

    /// The target has been altered, so early changes that had to wait may now be possible.
    pub fn note_alteration(&mut self) {
        self.early_work_done = None;
        self.outdate();
    }

    /// Loads are about to change the target, and to read every name in their rows anew.
    pub fn note_loads(&mut self) {
        // The loads need the memory, and may outlast the schema.
        self.cache.lock().source = None;
        self.replaced.clear();
        self.outdate();
    }

    fn outdate(&mut self) {
        self.compared = None;
        self.forget_refusals();
        if let Some(job) = &mut self.job {
            job.is_outdated = true;
        }
    }

    /// Drops a comparison that was made beside loads, once one of those has ended.
    pub fn outdate_if_loaded(&mut self, is_loading: impl Fn(&Name) -> bool) -> bool {
        let has_ended = self.compared.as_ref().is_some_and(|it| !it.loading.iter().all(is_loading));
        if has_ended {
            self.outdate();
        }
        has_ended
    }

    pub fn start_comparing(
        &mut self,
        background: &Background,
        loading: HashSet<Name>,
    ) -> Result<()> {
        let (cache, cancelled, obstacle) =
            (self.cache.clone(), self.cancelled.clone(), self.obstacle.clone());
        self.start(background, loading, false, move |mut background| {
            let mut retry = Retry::new(background.retry_for).observed_by(move |error| {
                error.into_iter().for_each(|it| note_obstacle(&obstacle, it))
            });
            let compared = retry.run(|| job::compare(&mut background, &cache, &cancelled));
            Outcome::Compared(compared.map(Box::new))
        })
    }

    pub fn start_writing(
        &mut self,
        background: &Background,
        changes: Vec<ObjectChange>,
        at_stake: LoadedAs,
    ) -> Result<()> {
        let locked = changes
            .iter()
            .flat_map(|it| it.tables().chain(&it.object.extras().refers_to))
            .cloned()
            .collect();
        let cancelled = self.cancelled.clone();
        self.early_work_done = None;
        self.start(background, locked, true, move |mut background| {
            let mut written = Written::default();
            let ended = job::write(&mut background, &changes, &at_stake, &cancelled, &mut written);
            Outcome::Written(changes, written, ended)
        })
    }

    fn start(
        &mut self,
        background: &Background,
        tables: HashSet<Name>,
        writes: bool,
        work: impl FnOnce(Background) -> Outcome + Send + 'static,
    ) -> Result<()> {
        let (answer, outcome) = crossbeam_channel::bounded(1);
        background.spawn("schema", move |background| {
            memory::return_freed();
            let outcome = work(background);
            memory::return_freed();
            drop(answer.send(outcome));
        })?;
        self.compared = None;
        self.job =
            Some(Job { outcome, started: Instant::now(), tables, writes, is_outdated: false });
        Ok(())
    }

    /// Records that nothing is left to do. With `is_complete`, nothing is left to try again either.
    pub fn conclude(
        &mut self,
        target: &mut Target,
        problems: Vec<Problem>,
        is_complete: bool,
    ) -> Result<()> {
        let Some(compared) = &mut self.compared else { return Ok(()) };
        let Comparison { agreement, is_whole, .. } = &compared.comparison;
        // A comparison of some tables says nothing of the other problems.
        let kept = self.problems.iter().filter(|_| !is_whole);
        let problems: Vec<_> = kept.cloned().chain(problems).collect();
        let stream = &target.record.stream;
        target.sql.transaction(|sql| {
            record::write_problems(sql, &problems)?;
            if is_complete {
                record::write_agreement(sql, stream, agreement)
            } else {
                record::forget_agreement(sql)
            }
        })?;
        for problem in problems.iter().filter(|problem| !self.problems.contains(problem)) {
            log::warn!("{}", problem.to_error().cause());
        }
        compared.is_concluded = true;
        self.replaced.clear();
        self.problems = problems;
        self.changes_made.retain(|key, _| self.refused.contains_key(key));
        self.cache.lock().source = None;
        Ok(())
    }
}

/// A job that is writing stops before its next transaction.
impl Drop for Mirror {
    fn drop(&mut self) {
        self.cancelled.store(true, SeqCst);
    }
}

fn note_obstacle(obstacle: &Mutex<Option<Obstacle>>, error: &Error) {
    let obstacle = &mut *obstacle.lock();
    let since = obstacle.take().map_or_else(Instant::now, |it| it.since);
    *obstacle = Some(Obstacle { error: error.clone(), since });
}
