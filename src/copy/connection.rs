//! The connection that the stream writes through. It is kept until an attempt fails, or the link ends.

use super::load::Loads;
use super::record::Lock;
use super::target::{Connector, Target};
use crate::error::{Error, Kind, Result};
use crate::protocol::lsn::Lsn;
use crate::sink::Stream;

pub struct Connection {
    pub connector: Connector,
    pub target: Option<Target>,
    /// The position that we know to be committed, and one whose commit may have gone unanswered.
    committed: Option<Lsn>,
    attempted: Option<Lsn>,
    /// An attempt has failed, since the copy was at neither of those.
    pub has_copy_moved: bool,
}

impl Connection {
    pub fn new(connector: Connector) -> Self {
        Connection {
            connector,
            target: None,
            committed: None,
            attempted: None,
            has_copy_moved: false,
        }
    }

    /// Closes the connection. The next attempt takes the copy's position as it finds it.
    pub fn forget_record(&mut self) {
        self.target = None;
        self.committed = None;
        self.has_copy_moved = false;
    }

    /// Runs one attempt at some work, which may take the stream's position to `destination`.
    pub fn attempt<T>(
        &mut self,
        stream: &Stream,
        loads: &mut Loads,
        destination: Option<Lsn>,
        work: impl FnOnce(&mut Target, &mut Loads) -> Result<T>,
    ) -> Result<T> {
        let outcome = self.current_target(stream, loads).and_then(|mut target| {
            self.committed = target.record.lsn();
            self.attempted = destination;
            let result = work(&mut target, loads)?;
            self.committed = target.record.lsn();
            self.target = Some(target);
            Ok(result)
        });
        self.connector.conclude(outcome)
    }

    /// Connects if need be, and reads what the loads that have ended made of their tables.
    fn current_target(&mut self, stream: &Stream, loads: &mut Loads) -> Result<Target> {
        let collected = loads.collected();
        let target = match self.target.take() {
            Some(target) if collected.is_empty() => target,
            Some(mut target) => {
                target.record.read_loaded(&mut target.sql, &collected)?;
                Target { needs_look: true, ..target }
            }
            None => {
                let mut target = self.connector.connect(&stream.origin, &stream.slot)?;
                target.read_record(Lock::Stream(&loads.names()))?;
                self.connector.mirror = target.mirror;
                target
            }
        };
        loads.release();
        let found = target.record.lsn();
        let arrived = found.is_some() && found == self.attempted;
        self.has_copy_moved = self.committed.is_some() && found != self.committed && !arrived;
        if self.has_copy_moved {
            return Err(Error::new(Kind::GaveUp, "its position is not where we left it").fix(
                "It may have been restored from a backup. The next run goes on from its position, \
                 or reports the gap",
            ));
        }
        Ok(target)
    }
}
