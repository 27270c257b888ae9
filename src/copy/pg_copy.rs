//! The copy as its route sees it: each call is one attempt, on a connection that is kept until one
//! fails.

use std::time::Duration;

use super::apply::Failure;
use super::reconcile;
use super::source_tables::SourceTables;
use super::state;
use super::target::{Connector, Target};
use super::verify::Comparison;
use crate::error::{Error, Kind, Result};
use crate::id::Origin;
use crate::lsn::Lsn;
use crate::model::table::Name;
use crate::model::transaction::{Body, Snapshot, Transaction};
use crate::pg::conninfo::ConnInfo;
use crate::sink::{Stored, Stream};

pub struct PgCopy {
    connector: Connector,
    /// For the commands that our errors suggest.
    source_url: String,
    mirror: bool,
    stream: Option<Stream>,
    published: Vec<Name>,
    /// The position that we know to be committed.
    committed: Option<Lsn>,
    target: Option<Target>,
}

impl PgCopy {
    pub fn new(info: ConnInfo, source_url: String, timeout: Duration) -> Self {
        PgCopy {
            connector: Connector::new(info, timeout),
            source_url,
            mirror: false,
            stream: None,
            published: Vec::new(),
            committed: None,
            target: None,
        }
    }

    pub fn mirrored(self, mirror: bool) -> Self {
        PgCopy { mirror, ..self }
    }

    /// Where the copy is, if it is a mirror.
    pub fn mirror(&self) -> Option<&ConnInfo> {
        self.mirror.then_some(&self.connector.info)
    }

    fn connect(&self, settle: bool) -> Result<Target> {
        let Stream { origin, slot, .. } = self.stream()?;
        self.connector.connect(origin, slot, settle)
    }

    fn context(&self) -> Result<reconcile::Context<'_>> {
        let Stream { origin, slot, .. } = self.stream()?;
        let info = &self.connector.info;
        Ok(reconcile::Context { origin, slot, info, source_url: &self.source_url })
    }

    /// Runs one attempt at some work, which leaves the copy at `committed` or at `destination`.
    fn attempt<T>(
        &mut self,
        destination: Option<Lsn>,
        work: impl FnOnce(&Self, &mut Target) -> Result<T>,
    ) -> Result<T> {
        let target = self.target.take().map_or_else(|| self.connect(true), Ok);
        let outcome = target.and_then(|mut target| {
            let found = target.state.position.map(|(_, lsn)| lsn);
            let arrived = found.is_some() && found == destination;
            if self.committed.is_some() && found != self.committed && !arrived {
                return Err(Error::new(Kind::GaveUp, "its position is not where we left it").fix(
                    "It may have been restored from a backup. The next run goes on from its \
                     position, or reports the gap",
                ));
            }
            let result = work(self, &mut target)?;
            self.committed = target.state.position.map(|(_, lsn)| lsn);
            self.target = Some(target);
            Ok(result)
        });
        self.connector.conclude(outcome)
    }

    fn stream(&self) -> Result<&Stream> {
        self.stream.as_ref().ok_or_else(|| Error::fatal("it was not opened"))
    }

    fn held(&self, target: &Target) -> Result<Stored> {
        let origin = &self.stream()?.origin;
        let held = |(timeline, lsn)| Stored::Exactly(Origin { timeline, ..origin.clone() }, lsn);
        Ok(target.state.position.map_or(Stored::Nothing, held))
    }

    /// Applies in bulk. If a lone transaction is rejected, goes through the part that failed row by
    /// row, which finds the row to blame.
    fn apply(&mut self, batch: &[Transaction], through: Lsn) -> Result<()> {
        let mut failure = Failure::default();
        match self.attempt(Some(through), |_, target| target.apply(batch, through, &mut failure)) {
            Err(error) if error.kind() == Kind::Rejected && batch.len() == 1 => {
                failure.row_by_row = true;
                self.attempt(Some(through), |_, target| target.apply(batch, through, &mut failure))
            }
            outcome => outcome,
        }
    }
}

impl PgCopy {
    pub fn describe(&self) -> String {
        format!("the copy at {}", self.connector.info)
    }

    pub fn open(&mut self, stream: &Stream) -> Result<Stored> {
        if self.stream.replace(stream.clone()).is_none_or(|former| former.origin != stream.origin) {
            self.target = None;
        }
        self.committed = None;
        self.attempt(None, |copy, target| copy.held(target))
    }

    pub fn reconcile(&mut self, source: &SourceTables) -> Result<()> {
        self.published = source.tables.iter().map(|table| table.name.clone()).collect();
        self.attempt(Some(source.position), |copy, target| {
            let context = copy.context()?;
            let changes = reconcile::plan(&context, target, source)?;
            reconcile::commit(&context, target, source, changes)
        })
    }

    pub fn stale_tables(&self) -> Vec<Name> {
        let Some(Target { state, .. }) = &self.target else { return Vec::new() };
        let is_stale = |name: &&Name| state.own(name).is_some() && state.following(name).is_none();
        self.published.iter().filter(is_stale).cloned().collect()
    }

    pub fn deliver(&mut self, batch: &[Transaction], through: Lsn) -> Result<()> {
        match batch {
            [Transaction { body: Body::Snapshot(snapshot), .. }] => {
                self.attempt(Some(through), |_, target| target.load(snapshot, through))
            }
            _ => self.apply(batch, through),
        }
    }

    pub fn compare(&mut self, snapshot: &Snapshot) -> Result<Vec<Comparison>> {
        self.attempt(None, |_, target| {
            let tables =
                snapshot.tables.iter().filter(|(table, _)| !state::is_own_table(&table.name));
            tables.map(|(definition, table)| target.compare(snapshot, definition, table)).collect()
        })
    }

    pub fn check(&mut self, source: Option<(&Stream, &SourceTables)>) -> Result<Stored> {
        let Some((stream, source)) = source else {
            return self.connector.log_in().map(|_| Stored::Nothing);
        };
        self.stream = Some(stream.clone());
        let checked = self.connect(false).and_then(|mut target| {
            reconcile::plan(&self.context()?, &mut target, source)?;
            self.held(&target)
        });
        self.connector.conclude(checked)
    }
}
