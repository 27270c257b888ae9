//! The thread that owns the routes. It takes one job at a time, and replies when the job is over.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Select, Sender, bounded};

use super::routes::Routes;
use crate::error::{Error, Result};
use crate::model::transaction::{Body, Snapshot, Transaction};
use crate::model::wanted_tables::WantedTables;
use crate::protocol::lsn::Lsn;
use crate::route::delivery::Delivery;
use crate::route::opening::Opening;
use crate::runtime::watchdog;

/// How long a failing sink may keep a snapshot waiting, which holds back the source's vacuum.
const SNAPSHOT_PATIENCE: Duration = Duration::from_secs(10);
/// Long enough for a delivery to a file, or to a handler or webhook on this machine.
const QUICK_REPLY: Duration = Duration::from_micros(150);

pub enum Job {
    /// `moved` says that the slot is not where this process left it.
    Open {
        opening: Arc<Opening>,
        moved: bool,
    },
    /// With `holds_snapshot`, a snapshot is waiting, so an outage must not be waited out.
    Deliver {
        delivery: Delivery,
        holds_snapshot: bool,
    },
    Rows {
        route: usize,
        point: Lsn,
        snapshot: Snapshot,
    },
    /// The run has reached its end.
    Finish {
        through: Lsn,
    },
    Stop,
}

pub enum Outcome {
    Done,
    /// The stream must start here.
    Opened(Lsn),
    /// A route is behind, and the WAL must be read again for it.
    ReadAgain,
}

/// What the routes need before a run may end.
#[derive(Clone, PartialEq, Eq)]
pub enum Need {
    Nothing,
    /// A route is busy, as a copy is while it loads a table, and needs the stream to go on. A backfill
    /// wants a turn as soon as the stream has reached `awaited`.
    Stream {
        awaited: Option<Lsn>,
    },
    /// This route waits for the rows of these tables.
    Rows {
        route: usize,
        tables: WantedTables,
    },
}

pub struct Reply {
    /// How far each route has recorded its position, which counts even if the job then failed.
    pub recorded: Vec<Lsn>,
    pub need: Need,
    pub outcome: Result<Outcome>,
}

/// The reader's ends of the two channels.
pub struct Channels {
    jobs: Sender<Job>,
    pub replies: Receiver<Reply>,
}

impl Channels {
    pub fn send(&self, job: Job) -> Result<()> {
        self.jobs.send(job).map_err(|_| Error::fatal("the worker thread has ended"))?;
        // The worker may need this very core, and the channel would spin before yielding it.
        std::thread::yield_now();
        Ok(())
    }

    /// Spins briefly for the reply, since waking this thread can take longer than a small job.
    pub fn linger(&self) {
        let started = Instant::now();
        while self.replies.is_empty() && started.elapsed() < QUICK_REPLY {
            std::thread::yield_now();
        }
    }

    /// Waits up to `patience`, and leaves the reply in its channel.
    pub fn has_reply_within(&self, patience: Duration) -> bool {
        let mut select = Select::new();
        select.recv(&self.replies);
        select.ready_timeout(patience).is_ok()
    }
}

/// The job channel has no buffer: a job is handed over only when the worker is there to take it.
pub fn spawn(routes: Routes) -> Result<Channels> {
    let (jobs, incoming) = bounded::<Job>(0);
    let (outgoing, replies) = bounded(1);
    let mut worker = Worker { routes, snapshot_patience: SNAPSHOT_PATIENCE };
    watchdog::spawn("worker", move || {
        never_preempt();
        for job in incoming {
            if outgoing.send(worker.reply_to(job)).is_err() {
                return;
            }
        }
    })?;
    Ok(Channels { jobs, replies })
}

/// The channel wakes its receiver before it writes the job. If the two threads share a core, a
/// worker that took the core at once could only spin, which costs a quarter of the rate.
fn never_preempt() {
    #[cfg(target_os = "linux")]
    // SAFETY: both calls concern only this thread, and the parameter outlives them.
    unsafe {
        use nix::libc;
        if libc::sched_getscheduler(0) == libc::SCHED_OTHER {
            libc::sched_setscheduler(0, libc::SCHED_BATCH, &std::mem::zeroed());
        }
    }
}

struct Worker {
    routes: Routes,
    snapshot_patience: Duration,
}

impl Worker {
    fn reply_to(&mut self, job: Job) -> Reply {
        let outcome = self.perform(job);
        if matches!(outcome, Ok(Outcome::ReadAgain)) {
            self.routes.note_reading_again();
        }
        Reply { recorded: self.routes.recorded(), need: self.need(), outcome }
    }

    fn need(&self) -> Need {
        if self.routes.is_busy() {
            let awaited = self.routes.keeping_up().filter_map(|(_, route)| route.awaited()).min();
            return Need::Stream { awaited };
        }
        let mut wanted = self.routes.keeping_up().map(|(index, it)| (index, it.wanted_snapshot()));
        let waiting = wanted.find(|(_, tables)| *tables != WantedTables::Nothing);
        waiting.map_or(Need::Nothing, |(route, tables)| Need::Rows { route, tables })
    }

    fn perform(&mut self, job: Job) -> Result<Outcome> {
        match job {
            Job::Open { opening, moved } => self.routes.open(opening, moved).map(Outcome::Opened),
            Job::Deliver { delivery, holds_snapshot } => {
                let patience = holds_snapshot.then_some(self.snapshot_patience);
                self.routes.deliver(delivery, patience)?;
                let is_behind = self.routes.wants_to_read_again();
                Ok(if is_behind { Outcome::ReadAgain } else { Outcome::Done })
            }
            Job::Rows { route, point, snapshot } => self.deliver_rows(route, point, snapshot),
            Job::Finish { through } => {
                Ok(if self.routes.finish(through)? { Outcome::Done } else { Outcome::ReadAgain })
            }
            Job::Stop => {
                self.routes.stop();
                Ok(Outcome::Done)
            }
        }
    }

    fn deliver_rows(&mut self, route: usize, point: Lsn, snapshot: Snapshot) -> Result<Outcome> {
        let rows = Transaction { lsn: point, commit: None, body: Body::Snapshot(snapshot) };
        let mut patience = self.snapshot_patience;
        let last_commit = self.routes.note_idle(point);
        let delivered = self.routes.with_route(route, |route| {
            route.view.position.note_last_commit(last_commit);
            let before = route.view.counts.events.get();
            let delivered = route.deliver(&Delivery::new(vec![rows], point, true), Some(patience));
            delivered.map_err(|error| {
                if !error.kind().is_transient() {
                    return error;
                }
                // A sink that took some of the rows is not down but slow, perhaps by a rate limit,
                // and must get through in the end.
                if route.view.counts.events.get() > before {
                    patience *= 2;
                }
                error.context("the snapshot must be taken again")
            })
        });
        self.snapshot_patience = patience;
        delivered.map(|_| Outcome::Done)
    }
}
