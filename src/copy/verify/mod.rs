//! Compares a copy with its source beside the stream: for `walstep verify`, and in the background.
//!
//! The work goes in [rounds](round), one at a time, each at a point of its own. A [`job`] serves a
//! request, and the [`schedule`] fills the time in which nothing else is to be done. This runs on the
//! route's thread, and only the follower talks to the copy from there.

mod job;
pub mod round;
mod schedule;
pub mod work;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use super::background::Background;
use super::load::FinishedLoad;
use super::target::Connector;
use crate::error::{Kind, Result};
use crate::model::comparison::Exception;
use crate::model::table::Name;
use crate::state::requests::{Answer, Inbox};
use job::Job;
pub use round::Standing;
use round::{Ended, MOST_SETBACKS, Round, RoundOrder};
use schedule::Schedule;
pub use schedule::{Share, VerifyOptions};
use work::Outcome;

const BETWEEN_POLLS: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

pub struct Verifier {
    /// For the oldest request.
    job: Option<Job>,
    /// The tables at which the stream has stopped, and which are therefore resynced for that job.
    pub stopped_at: Vec<Name>,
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
    pub fn new(options: VerifyOptions, route_folder: PathBuf) -> Self {
        Verifier {
            schedule: Schedule::new(options, route_folder),
            job: None,
            stopped_at: Vec::new(),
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

    /// Hears from the round. This comes before the stream applies anything.
    pub fn poll(&mut self, inbox: &mut Inbox) {
        if let Some(ended) = self.round.as_mut().and_then(Round::poll) {
            self.round = None;
            self.take_ended(ended, inbox);
        }
    }

    /// Takes up the oldest request, or tells its asker how it goes. Gives true for a new job, whose
    /// tables must come from a new look at the source.
    pub fn serve(&mut self, inbox: &mut Inbox) -> bool {
        let oldest = inbox.orders().next();
        if oldest.map(|(request, _)| &request.path)
            == self.job.as_ref().map(|job| &job.request.path)
        {
            self.job.iter_mut().for_each(|job| job.report(self.round.as_ref(), inbox));
            return false;
        }
        self.job = oldest.map(|(request, order)| Job::new(request.clone(), order.clone()));
        self.round = None;
        self.stopped_at.clear();
        (self.failures, self.setbacks, self.next_round) = (0, 0, Instant::now());
        self.job.is_some()
    }

    pub fn note_loaded(&mut self, loads: Vec<FinishedLoad>) {
        for FinishedLoad { oid, name, mended } in loads {
            self.schedule.note(oid, &name, 0, None);
            if let Some(job) = &mut self.job {
                job.note_loaded(oid, mended);
            }
        }
        self.schedule.save();
    }

    /// Gives the next round, if one is due. A job that has none left is answered.
    pub fn next_round(&mut self, standing: &Standing<'_>, inbox: &mut Inbox) -> Option<RoundOrder> {
        // The background check leaves the spare slot and the connections to all other work.
        let has_other_work = standing.has_loads || !inbox.requests().is_empty();
        if has_other_work && self.job.is_none() {
            self.round = None;
        }
        if self.round.is_some() || Instant::now() < self.next_round {
            return None;
        }
        let leaves_behind = self.setbacks >= MOST_SETBACKS;
        let order = match &mut self.job {
            Some(job) => job.next_round(standing),
            None if !inbox.requests().is_empty() => None,
            None => self.schedule.next_round(standing, self.failures, self.setbacks),
        };
        let Some(order) = order else {
            if let Some(job) = self.job.take_if(|job| job.is_done(standing)) {
                inbox.answer(&job.request.clone(), job.into_answer());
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

    fn take_ended(&mut self, mut ended: Ended, inbox: &mut Inbox) {
        for task in &ended.tasks {
            if let Some(Outcome { comparison, .. }) = &task.outcome {
                let except = self.job.as_ref().map(|job| &job.order.except[..]);
                self.schedule.note(task.oid, &task.name, comparison.differing(), except);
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
                // If the process is to end, the next holder of the stream takes the request.
                if let Err(error) = job.take_ended(ended, self.setbacks >= MOST_SETBACKS)
                    && error.kind() != Kind::Stopped
                {
                    inbox.answer(&job.request, Answer::failed(&error));
                    self.job = None;
                }
            }
            None => self.schedule.take_ended(&ended),
        }
        self.schedule.save();
    }

    /// Whether the stream must go on for this work.
    pub fn is_busy(&self) -> bool {
        self.round.is_some() || self.schedule.wants_more()
    }

    /// The exceptions of this process's own settings.
    pub fn except(&self) -> &[Exception] {
        &self.schedule.options.except
    }

    pub fn verified_at(&self) -> Option<i64> {
        self.schedule.verified_at
    }
}
