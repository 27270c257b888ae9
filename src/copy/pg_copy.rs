//! The connection that the stream writes through. It is kept until an attempt fails.

use std::collections::HashMap;
use std::time::Duration;

use super::loads::Loads;
use super::mirror;
use super::reconcile::{self, Occasion};
use super::schema::{SchemaFollower, Sides};
use super::source_tables::SourceTables;
use super::state::Lock;
use super::target::{Connector, Target};
use crate::error::{Error, Kind, Result};
use crate::model::id::Origin;
use crate::pg::client::Client;
use crate::pg::conninfo::ConnInfo;
use crate::protocol::lsn::Lsn;
use crate::sink::{Stored, Stream};
use crate::source::Source;

pub struct PgCopy {
    pub(super) connector: Connector,
    /// For the commands that our errors suggest.
    source_url: String,
    stream: Option<Stream>,
    /// The position that we know to be committed, and one whose commit may have gone unanswered.
    committed: Option<Lsn>,
    attempted: Option<Lsn>,
    pub(super) target: Option<Target>,
    /// What the latest check found, and would not stop a run.
    warnings: Vec<Error>,
    /// The last commit that the latest check found in the copy.
    pub checked_last_commit: Option<crate::state::last_commit::LastCommit>,
}

impl PgCopy {
    pub fn new(info: ConnInfo, source_url: String, timeout: Duration) -> Self {
        PgCopy {
            connector: Connector::new(info, timeout),
            source_url,
            stream: None,
            committed: None,
            attempted: None,
            target: None,
            warnings: Vec::new(),
            checked_last_commit: None,
        }
    }

    pub fn mirrored(mut self, mirror: bool) -> Self {
        self.connector.mirror = mirror;
        self
    }

    /// Where the copy is, if it is a mirror.
    pub fn mirror(&self) -> Option<&ConnInfo> {
        self.connector.mirror.then_some(&self.connector.info)
    }

    pub fn describe(&self) -> String {
        format!("the copy at {}", self.connector.info)
    }

    /// Finds what would stop a run, and writes nothing.
    pub fn check(&mut self, source: Option<(&Stream, &Source, &mut Client)>) -> Result<Stored> {
        let Some((stream, source, sql)) = source else {
            return self.connector.log_in().map(|_| Stored::Nothing);
        };
        let tables = SourceTables::of(sql, &source.publication)?;
        let schema = SchemaFollower::new(source, self.mirror());
        self.stream = Some(stream.clone());
        let connected = self.connector.connect(&stream.origin, &stream.slot);
        let checked = connected.and_then(|mut target| {
            target.read_state(Lock::Nothing)?;
            let sides = &mut Sides { source: sql, target: &mut target, loading: &HashMap::new() };
            let coming_types = schema.rehearse(sides, &tables.tables)?;
            let occasion = Occasion { coming_types, ..Occasion::default() };
            reconcile::check(&self.context()?, &mut target, &tables, &occasion)?;
            if target.mirror {
                self.warnings = mirror::problems(&mut target.sql)?;
            }
            let same_timeline = target.state.position.filter(|it| it.0 == stream.origin.timeline);
            self.checked_last_commit = same_timeline.and(target.state.last_commit);
            self.stored(&target, None)
        });
        self.connector.conclude(checked)
    }

    pub fn warnings(&mut self) -> Vec<Error> {
        std::mem::take(&mut self.warnings)
    }

    /// Forgets where the copy stood, since the stream will go on from wherever it does.
    pub(super) fn open(&mut self, stream: &Stream) {
        if self.stream.replace(stream.clone()).is_none_or(|former| former.origin != stream.origin) {
            self.target = None;
        }
        self.committed = None;
    }

    pub(super) fn stream(&self) -> Result<&Stream> {
        self.stream.as_ref().ok_or_else(|| Error::fatal("it was not opened"))
    }

    pub(super) fn context(&self) -> Result<reconcile::Context<'_>> {
        let Stream { origin, slot, .. } = self.stream()?;
        let info = &self.connector.info;
        Ok(reconcile::Context { origin, slot, info, source_url: &self.source_url })
    }

    /// The position from which the copy needs the WAL, if its loads need it from `hold`.
    pub(super) fn stored(&self, target: &Target, hold: Option<Lsn>) -> Result<Stored> {
        let Some(((timeline, _), least)) = target.state.position.zip(target.state.least_lsn())
        else {
            return Ok(Stored::Nothing);
        };
        let origin = Origin { timeline, ..self.stream()?.origin.clone() };
        Ok(Stored::Exactly(origin, hold.map_or(least, |hold| hold.min(least))))
    }

    /// Runs one attempt at some work, which may take the stream's position to `destination`.
    pub(super) fn attempt<T>(
        &mut self,
        loads: &Loads,
        destination: Option<Lsn>,
        work: impl FnOnce(&Self, &mut Target) -> Result<T>,
    ) -> Result<T> {
        let outcome = self.current_target(loads).and_then(|mut target| {
            self.committed = target.state.lsn();
            self.attempted = destination;
            let result = work(self, &mut target)?;
            self.committed = target.state.lsn();
            self.target = Some(target);
            Ok(result)
        });
        self.connector.conclude(outcome)
    }

    fn current_target(&mut self, loads: &Loads) -> Result<Target> {
        let kept = self.target.take();
        let Stream { origin, slot, .. } = self.stream()?;
        let mut target = kept.map_or_else(|| self.connector.connect(origin, slot), Ok)?;
        if !target.is_current {
            target.read_state(Lock::Stream(&loads.names()))?;
        }
        let found = target.state.lsn();
        let arrived = found.is_some() && found == self.attempted;
        if self.committed.is_some() && found != self.committed && !arrived {
            return Err(Error::new(Kind::GaveUp, "its position is not where we left it").fix(
                "It may have been restored from a backup. The next run goes on from its position, \
                 or reports the gap",
            ));
        }
        Ok(target)
    }
}
