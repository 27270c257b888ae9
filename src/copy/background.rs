//! What work beside the stream needs: a load, a comparison, a search, or a mirror's schema.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use super::hiding::Hiding;
use super::target::{Connector, Target};
use crate::error::{Error, Result};
use crate::model::comparison::Exception;
use crate::model::id::Origin;
use crate::model::table::Name;
use crate::runtime::retry::lease::Lease;
use crate::runtime::wait::wait_until;
use crate::runtime::{log_scope, shutdown, watchdog};
use crate::sink::Stream;
use crate::source::Source;

/// Each thread opens connections of its own.
#[derive(Clone)]
pub struct Background {
    pub source: Source,
    pub connector: Connector,
    pub stream: Stream,
    pub hiding: Hiding,
    pub spill_folder: Arc<Path>,
    pub lease: Arc<Lease>,
    pub retry_for: Option<Duration>,
    /// The tables that are loaded for a repair's sake, each with what that repair leaves out.
    pub kept: Vec<(Name, Vec<Exception>)>,
}

impl Background {
    /// Starts a thread whose log lines name the caller's route.
    pub fn spawn(&self, name: &str, work: impl FnOnce(Self) + Send + 'static) -> Result<()> {
        let (background, route) = (self.clone(), log_scope::current());
        watchdog::spawn(name, move || {
            let _scope = log_scope::enter(route);
            work(background);
        })
    }

    pub fn connect(&mut self) -> Result<Target> {
        let target = self.connector.connect(&self.stream.origin, &self.stream.slot);
        target.or_else(|error| self.connector.conclude(Err(error)))
    }

    /// Fails unless a snapshot comes from the history that the stream follows.
    pub fn check_origin(&self, origin: &Origin) -> Result<()> {
        if *origin == self.stream.origin {
            return Ok(());
        }
        Err(Error::temporary("the source changed while a snapshot was being taken"))
    }

    /// Only whoever holds the slot may write. The reader lets go of the slot for a moment when it
    /// reads the WAL again.
    pub fn await_lease(&self, cancelled: &AtomicBool) -> Result<()> {
        let is_held = || check_wanted(cancelled).map(|()| self.lease.is_held());
        if wait_until(self.source.stall_limit(), is_held)? {
            return Ok(());
        }
        Err(Error::temporary("work on the copy waits for the replication link"))
    }
}

/// Fails with `Stopped` once the stream has cancelled the work, or the process is to end.
pub fn check_wanted(cancelled: &AtomicBool) -> Result<()> {
    if cancelled.load(SeqCst) { Err(Error::stopped()) } else { shutdown::check() }
}
