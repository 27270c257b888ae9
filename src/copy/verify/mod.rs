//! Compares a copy with its source beside the stream: for `walstep verify`, and in the background.
//!
//! The work goes in [rounds](round), one at a time, each at a point of its own. A [`job`] serves a
//! request, and the [`schedule`] fills the time in which nothing else is to be done. This runs on the
//! route's thread, and only the follower talks to the copy from there.

mod job;
pub mod round;
mod schedule;
pub mod work;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::background::Background;
use super::load::FinishedLoad;
use super::target::Connector;
use crate::error::Result;
use crate::model::comparison::Exception;
use crate::model::definition::Definition;
use crate::model::table::Name;
use crate::state::requests::{self, Ask, Request, VerifyOrder};
use job::Job;
use round::{Ended, Round, RoundOrder};
use schedule::Schedule;
pub use schedule::Share;
use work::Outcome;

const BETWEEN_POLLS: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// After this many rounds in a row that got nowhere, the compared tables are left behind meanwhile.
const MOST_SETBACKS: u32 = 3;

#[derive(Clone, Default)]
pub struct VerifyOptions {
    /// `None` turns the background check off.
    pub every: Option<Duration>,
    pub except: Vec<Exception>,
}

/// Where a route's requests and records are.
#[derive(Clone)]
pub struct Folders {
    pub stream: Arc<Path>,
    pub route: PathBuf,
    pub route_name: Arc<str>,
}

/// How the copy's tables stand.
pub struct Standing<'a> {
    pub published: &'a [Arc<Definition>],
    /// Whether the table is level with the stream, and awaits no other work.
    pub is_ready: &'a dyn Fn(&Name) -> bool,
    pub has_loads: bool,
}

pub struct Verifier {
    folders: Folders,
    requests: Vec<Request>,
    next_poll: Instant,
    /// For the oldest request.
    job: Option<Job>,
    schedule: Schedule,
    pub round: Option<Round>,
    next_round: Instant,
    /// The rounds in a row that have failed, and those that the stream has passed or pushed aside.
    failures: u32,
    setbacks: u32,
    /// The target's pool has had no connection to spare.
    is_crowded: bool,
    /// As the last round has left it, since it learns how long statements take.
    connector: Option<Connector>,
}

impl Verifier {
    pub fn new(options: VerifyOptions, folders: Folders) -> Self {
        Verifier {
            schedule: Schedule::new(options, folders.route.clone()),
            folders,
            requests: Vec::new(),
            next_poll: Instant::now(),
            job: None,
            round: None,
            next_round: Instant::now(),
            failures: 0,
            setbacks: 0,
            is_crowded: false,
            connector: None,
        }
    }

    /// For each new link.
    pub fn open(&mut self, share: Share) -> Result<()> {
        self.schedule.open(share)
    }

    /// Hears from the askers and from the round. Gives true for a new job, whose tables must come from
    /// a new look at the source.
    pub fn poll(&mut self, at_once: bool) -> bool {
        if let Some(ended) = self.round.as_mut().and_then(Round::poll) {
            self.round = None;
            self.take_ended(ended);
        }
        if !at_once && Instant::now() < self.next_poll {
            return false;
        }
        self.next_poll = Instant::now() + BETWEEN_POLLS;
        self.requests = requests::pending(&self.folders.stream, &self.folders.route_name);
        let oldest = self.orders().next();
        if oldest.map(|(request, _)| &request.path)
            == self.job.as_ref().map(|job| &job.request.path)
        {
            self.job.iter_mut().for_each(|job| job.report(self.round.as_ref()));
            return false;
        }
        self.job = oldest.map(|(request, order)| Job::new(request.clone(), order.clone()));
        self.round = None;
        (self.failures, self.setbacks, self.next_round) = (0, 0, Instant::now());
        self.job.is_some()
    }

    fn orders(&self) -> impl Iterator<Item = (&Request, &VerifyOrder)> {
        self.requests.iter().map(|request| match &request.ask {
            Ask::Verify(order) => (request, order),
        })
    }

    pub fn takes_over(&self) -> Vec<Name> {
        self.orders().flat_map(|(_, order)| order.takes_over.clone()).collect()
    }

    /// Whether someone has asked for this table to be made equal. If the stream has stopped at it, no
    /// exception can keep it out.
    pub fn is_to_repair(&self, table: &Name) -> bool {
        self.orders().any(|(_, it)| it.repair && (it.tables.is_empty() || it.covers(table)))
    }

    pub fn note_loaded(&mut self, loads: Vec<FinishedLoad>) {
        for FinishedLoad { oid, name, mended } in loads {
            self.schedule.note(oid, &name, 0);
            if let Some(job) = &mut self.job {
                job.note_loaded(oid, mended);
            }
        }
        self.schedule.save();
    }

    /// Gives the next round, if one is due. A job that has none left is answered.
    pub fn next_round(&mut self, standing: &Standing<'_>) -> Option<RoundOrder> {
        // A load needs the spare slot and the connections.
        if standing.has_loads && self.job.is_none() {
            self.round = None;
        }
        if self.round.is_some() || Instant::now() < self.next_round {
            return None;
        }
        let leaves_behind = self.setbacks >= MOST_SETBACKS;
        let order = match &mut self.job {
            Some(job) => job.next_round(standing),
            None => self.schedule.next_round(standing, self.failures, leaves_behind),
        };
        let Some(order) = order else {
            if let Some(job) = self.job.take_if(|job| job.answer_if_done(standing)) {
                self.forget(&job);
            } else if self.job.is_some() {
                self.next_round = Instant::now() + BETWEEN_POLLS;
            }
            return None;
        };
        let workers = if self.is_crowded { 1 } else { order.workers };
        Some(RoundOrder { leaves_behind, workers, ..order })
    }

    pub fn start_round(&mut self, mut background: Background, order: RoundOrder) -> Result<()> {
        background.connector = self.connector.take().unwrap_or(background.connector);
        self.round = Some(Round::start(&background, order)?);
        Ok(())
    }

    fn take_ended(&mut self, mut ended: Ended) {
        for task in &ended.tasks {
            if let Some(Outcome { comparison, .. }) = &task.outcome {
                self.schedule.note(task.oid, &task.name, comparison.differing());
            }
        }
        let has_advanced = ended.tasks.iter().any(|task| task.has_advanced);
        let error = ended.outcome.as_ref().err();
        self.is_crowded |= ended.has_yielded;
        self.failures = if error.is_some() && !has_advanced { self.failures + 1 } else { 0 };
        self.setbacks = match has_advanced {
            true => 0,
            false => self.setbacks + u32::from(error.is_none() || ended.has_yielded),
        };
        let pause = (BETWEEN_POLLS * (1 << self.failures.min(8))).min(LONGEST_PAUSE);
        self.next_round = Instant::now() + if has_advanced { Duration::ZERO } else { pause };
        self.connector = ended.connector.take();
        match &mut self.job {
            Some(job) => {
                if let Err(error) = job.take_ended(ended) {
                    job.fail(&error);
                    self.job.take().iter().for_each(|job| self.forget(job));
                }
            }
            None => self.schedule.take_ended(&ended),
        }
        self.schedule.save();
    }

    fn forget(&mut self, answered: &Job) {
        self.requests.retain(|request| request.path != answered.request.path);
    }

    /// Whether the stream must go on for this work.
    pub fn is_busy(&self) -> bool {
        self.round.is_some() || !self.requests.is_empty() || self.schedule.wants_more()
    }

    pub fn verified_at(&self) -> Option<i64> {
        self.schedule.verified_at
    }
}
