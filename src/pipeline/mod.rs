//! From the slot to the sink.
//!
//! ```text
//! Postgres ──pgoutput──▶ reader ──bounded(0)──▶ worker ──▶ sink
//!     ▲                  │    ▲                   │
//!     └─────── ACK ──────┘    └────── reply ──────┘
//! ```
//!
//! The calling thread runs a [`session`], which connects, streams and takes snapshots until its
//! goal is met. Two more threads only watch: the [`monitor`] and the watchdog.

mod clerk;
pub mod continuity;
mod dead_letter;
mod feedback;
mod monitor;
pub mod progress;
mod reader;
mod session;
mod worker;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use crate::copy::verify::Comparison;
use crate::error::{Error, Kind, Result};
use crate::format::template::Template;
use crate::lsn::Lsn;
use crate::net::http::Endpoint;
use crate::sink::{Sink, SinkKind};
use crate::source::{Source, slot};
use crate::state::position::PositionFile;
use crate::state::status::{self, Status, StatusFile};
use crate::{shutdown, units, watchdog};
use session::Session;

pub struct Options {
    pub source: Source,
    /// The stream's own state folder. The caller holds its lock.
    pub folder: Arc<Path>,
    pub sink: SinkKind,
    pub batch: usize,
    pub when: Option<Template>,
    pub outbox: Option<String>,
    pub skip: Option<Lsn>,
    pub accept_gap: Option<Lsn>,
    pub dead_letter: Option<PathBuf>,
    pub retry_for: Option<Duration>,
    pub ping: Option<Endpoint>,
    pub max_lag: u64,
}

#[derive(Clone, PartialEq, Eq)]
pub enum Goal {
    Follow,
    /// Deliver what was committed before the start.
    CatchUp,
    /// Of these tables, as the user typed them, or of all.
    Snapshot(Vec<String>),
    Verify,
}

/// What the threads have in common.
struct Shared {
    options: Options,
    position: PositionFile,
    status: StatusFile,
    /// Transactions delivered since the last summary.
    unreported: AtomicU64,
}

impl Shared {
    fn count_delivered(&self, transactions: u64) {
        self.unreported.fetch_add(transactions, Ordering::Relaxed);
    }

    fn note_failure(&self, error: &Error) {
        self.status.update(|status| status.run_error = Some(status::summary(error)));
    }
}

/// Gives the comparisons if the goal is to verify. A stop on request is an error of kind `Stopped`.
pub fn run(options: Options, sink: Box<dyn Sink>, goal: &Goal) -> Result<Vec<Comparison>> {
    let (position, status) =
        (PositionFile::open(&options.folder)?, StatusFile::new(&options.folder));
    let shared = Arc::new(Shared { options, position, status, unreported: AtomicU64::new(0) });
    shared.status.update(|_| ());
    let on_expiry = shared.clone();
    watchdog::on_expiry(move |error| on_expiry.note_failure(error));
    monitor::spawn(shared.clone())?;

    let outcome = Session::new(shared.clone(), sink, goal.clone()).and_then(Session::run);
    monitor::summarize(&shared);
    match &outcome {
        Ok(_) => {
            let completed = *goal == Goal::CatchUp;
            shared.status.update(|status| *status = Status { completed, ..Status::default() });
            if completed {
                monitor::ping(&shared);
            }
        }
        Err(error) if error.kind() == Kind::Stopped => {
            shared.status.update(|status| (status.run_error, status.sink_error) = (None, None));
            if shutdown::requested() {
                log::info!("stopped{}", pinned_wal(&shared.options.source));
            }
        }
        Err(error) => shared.note_failure(error),
    }
    outcome.map_err(|error| match (error.kind(), error.advice()) {
        (Kind::Stopped | Kind::Usage, _) => error,
        (_, advice) => {
            let advice = advice
                .unwrap_or("Nothing undelivered was acknowledged, so it is safe to run again");
            let fix = format!("{advice}{}", pinned_wal(&shared.options.source));
            error.fix(fix)
        }
    })
}

/// A slot that nobody reads keeps WAL until the source's disk is full, so every stop says how much.
fn pinned_wal(source: &Source) -> String {
    let (asked, patience) = (source.clone(), source.timeout.min(watchdog::GRACE));
    match watchdog::abandon_after(patience, move || slot::find(&mut asked.sql()?, &asked.slot)) {
        Ok(Some(slot)) if !slot.lost => {
            format!(
                " (the slot {} pins {} of WAL until a run resumes)",
                source.slot,
                units::size(slot.retained_bytes)
            )
        }
        _ => String::new(),
    }
}
