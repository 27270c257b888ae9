//! The thread that owns the sink. It takes one job at a time, and replies when the job is over.
//!
//! Retrying, `--when`, `--skip` and dead letters exist once for all sinks: here and in [`Clerk`].

use std::slice;
use std::sync::Arc;

use crossbeam_channel::{Receiver, Sender, bounded};

use super::Shared;
use super::clerk::Clerk;
use crate::copy::verify::Comparison;
use crate::error::{Error, Kind, Result};
use crate::lsn::Lsn;
use crate::model::table::Name;
use crate::model::transaction::{Body, Snapshot, Transaction};
use crate::sink::{Sink, SourceTables, Stored, Stream};
use crate::{units, watchdog};

pub struct Job {
    pub task: Task,
    /// A snapshot is open, so an outage must not be waited out.
    pub holding_locks: bool,
}

pub enum Task {
    Open(Stream),
    Survey(SourceTables),
    /// With no transactions, this only moves the position.
    Deliver {
        batch: Vec<Transaction>,
        through: Lsn,
    },
    Compare(Snapshot),
}

pub enum Outcome {
    Done,
    Opened(Stored),
    Compared(Vec<Comparison>),
}

pub struct Reply {
    /// How far this job got, which counts even if it then failed.
    pub delivered: Option<Lsn>,
    pub owed: Vec<Name>,
    pub outcome: Result<Outcome>,
}

/// The job channel holds nothing: a job is handed over only when the worker is there to take it.
pub fn spawn(sink: Box<dyn Sink>, shared: Arc<Shared>) -> Result<(Sender<Job>, Receiver<Reply>)> {
    let ((jobs, incoming), (outgoing, replies)) = (bounded::<Job>(0), bounded(1));
    let clerk = Clerk::new(shared);
    let mut worker = Worker { sink, clerk };
    watchdog::spawn("worker", move || {
        never_preempt();
        for job in incoming {
            worker.clerk.begin(job.holding_locks);
            let outcome = worker.perform(job.task);
            let reply =
                Reply { delivered: worker.clerk.delivered, owed: worker.sink.owed(), outcome };
            if outgoing.send(reply).is_err() {
                return;
            }
        }
    })?;
    Ok((jobs, replies))
}

/// The channel wakes its receiver before it writes the job. If the two threads share a core, a
/// worker that took it over at once could only spin, which costs a quarter of the rate.
fn never_preempt() {
    #[cfg(target_os = "linux")]
    // SAFETY: both calls concern only this thread, and the parameter outlives them.
    unsafe {
        if libc::sched_getscheduler(0) == libc::SCHED_OTHER {
            libc::sched_setscheduler(0, libc::SCHED_BATCH, &std::mem::zeroed());
        }
    }
}

struct Worker {
    sink: Box<dyn Sink>,
    clerk: Clerk,
}

impl Worker {
    fn perform(&mut self, task: Task) -> Result<Outcome> {
        let Worker { sink, clerk } = self;
        let outcome = match task {
            Task::Open(stream) => clerk.retry(|| sink.open(&stream)).map(Outcome::Opened),
            Task::Survey(survey) => clerk.retry(|| sink.survey(&survey)).map(|()| Outcome::Done),
            Task::Deliver { batch, through } => {
                self.deliver(batch, through).map(|()| Outcome::Done)
            }
            Task::Compare(snapshot) => sink.compare(&snapshot).map(Outcome::Compared),
        };
        outcome.map_err(|error| match error.kind() {
            Kind::GaveUp if self.clerk.impatient => self.clerk.abandon_snapshot(error),
            _ => error,
        })
    }

    fn deliver(&mut self, mut batch: Vec<Transaction>, through: Lsn) -> Result<()> {
        let skip = self.clerk.shared.options.skip;
        if let Some(lsn) =
            skip.filter(|&lsn| batch.iter().any(|transaction| transaction.lsn == lsn))
        {
            log::warn!("passing over the transaction {lsn}, as --skip says");
            batch.retain(|transaction| transaction.lsn != lsn);
        }
        match self.deliver_together(&batch, through) {
            Err(error) if error.kind() == Kind::Rejected && batch.len() > 1 => {
                log::debug!("{error}; trying the batch one transaction at a time");
                for transaction in &batch {
                    if Some(transaction.lsn) > self.clerk.delivered {
                        self.deliver_together(slice::from_ref(transaction), transaction.lsn)?;
                    }
                }
                self.deliver_together(&[], through)
            }
            outcome => outcome,
        }
    }

    fn deliver_together(&mut self, batch: &[Transaction], through: Lsn) -> Result<()> {
        let Worker { sink, clerk } = self;
        let shared = clerk.shared.clone();
        clerk.alone = if let [only] = batch { Some(only.lsn) } else { None };
        // A snapshot's rows can be read only once. If that fails, it is taken anew.
        let replayable = !matches!(batch, [Transaction { body: Body::Snapshot(_), .. }]);
        let delivered = loop {
            let chosen =
                shared.options.when.as_ref().map(|condition| clerk.choose(batch, condition));
            let attempt = chosen.transpose().and_then(|chosen| {
                let batch = chosen.as_deref().unwrap_or(batch);
                sink.deliver(batch, through, clerk).map(|()| batch.len())
            });
            match attempt {
                Err(error) if replayable && error.kind() == Kind::Temporary => {
                    clerk.wait_out(error)?
                }
                Err(error) => return Err(name_the_way_out(error, batch, replayable)),
                Ok(count) => break count,
            }
        };
        clerk.recovered();
        if delivered > 0 {
            log::debug!(
                "delivered {} through {through}",
                units::count(delivered as u64, "transaction")
            );
            shared.count_delivered(delivered as u64);
        }
        clerk.finish(through, delivered > 0)
    }
}

fn name_the_way_out(error: Error, batch: &[Transaction], replayable: bool) -> Error {
    let [Transaction { lsn, .. }] = batch else { return error };
    match (error.kind(), replayable) {
        (Kind::Rejected, true) => {
            let advice =
                error.advice().map_or("Mend the cause and run again".to_owned(), str::to_owned);
            let fix = format!("{advice}. Or pass over this transaction with --skip {lsn}");
            error.context(format!("the transaction {lsn} was rejected")).fix(fix)
        }
        (Kind::Rejected, false) => error.context("the snapshot was rejected"),
        _ => error,
    }
}
