//! Drives a copy: shows it the source's catalog when that may have changed, and then the changes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::continuity::Resume;
use super::destination::{Delivered, Destination, Opening, Step};
use super::view::View;
use crate::copy::PgCopy;
use crate::copy::source_tables::{Reload, SourceTables};
use crate::copy::verify::Comparison;
use crate::error::Result;
use crate::id::Origin;
use crate::lsn::Lsn;
use crate::model::transaction::{Snapshot, Transaction};
use crate::pg::client::Client;
use crate::retry::Retry;
use crate::retry::lease::Lease;
use crate::sink::{Stored, Stream};
use crate::source::Source;

const BETWEEN_LOOKS: Duration = Duration::from_secs(60);
/// A load keeps several locks for each table until it commits, and a server has a few thousand.
const MOST_LOADED: usize = 250;

pub struct CopyDestination {
    copy: Box<PgCopy>,
    view: Arc<View>,
    lease: Arc<Lease>,
    source: Source,
    /// A connection to the source's catalog. Any failure ends it.
    sql: Option<Client>,
    looked_at: Instant,
    /// The copy has marked the tables that `snapshot` asks for, and so will not forget them.
    request_noted: bool,
}

impl CopyDestination {
    pub fn new(copy: Box<PgCopy>, view: Arc<View>, lease: Arc<Lease>, source: Source) -> Self {
        let looked_at = Instant::now();
        CopyDestination { copy, view, lease, source, sql: None, looked_at, request_noted: false }
    }

    fn reconcile(&mut self, position: Lsn, gap: Option<Origin>, reload: Reload) -> Result<()> {
        let mut sql = self.sql.take().map_or_else(|| self.source.sql(), Ok)?;
        let tables = SourceTables::of(&mut sql, &self.source.publication, position, gap, reload)?;
        self.sql = Some(sql);
        self.copy.reconcile(&tables)?;
        self.looked_at = Instant::now();
        Ok(())
    }
}

impl Destination for CopyDestination {
    fn open(&mut self, stream: &Stream) -> Result<Stored> {
        self.copy.open(stream)
    }

    fn resume(&mut self, opening: &Opening, resume: &Resume) -> Result<()> {
        self.source = opening.source.clone();
        self.sql = None;
        let reload = if self.request_noted { Reload::Nothing } else { opening.requested.clone() };
        self.reconcile(resume.from, resume.gap.clone(), reload)?;
        self.request_noted = true;
        Ok(())
    }

    fn deliver(&mut self, step: Step<'_>, _: &mut Retry) -> Result<Option<Delivered>> {
        let Step { batch, through, move_if_idle } = step;
        self.lease.check()?;
        let described = batch.iter().filter_map(Transaction::changes).any(|it| it.described);
        if described || self.looked_at.elapsed() >= BETWEEN_LOOKS {
            let position = self.view.position.read(|position| position.delivered);
            self.reconcile(position.unwrap_or(through), None, Reload::Nothing)?;
        }
        if batch.is_empty() && !move_if_idle {
            return Ok(None);
        }
        self.copy.deliver(batch, through)?;
        let changes = batch.iter().filter_map(Transaction::changes);
        self.view.counts.events.add(changes.map(|changes| changes.count()).sum());
        let transactions = batch.len() as u64;
        Ok(Some(Delivered { through, transactions, accepted: transactions > 0 }))
    }

    fn wanted_snapshot(&self) -> Reload {
        let mut stale = self.copy.stale_tables();
        stale.truncate(MOST_LOADED);
        if stale.is_empty() { Reload::Nothing } else { Reload::Named(stale) }
    }

    fn compare(&mut self, snapshot: &Snapshot) -> Result<Vec<Comparison>> {
        self.copy.compare(snapshot)
    }
}
