//! An exact copy in another Postgres database.
//!
//! Each batch is one transaction there, which also moves the copy's position. So a reader never
//! sees part of a transaction, and after any crash the copy itself says where to go on.
//!
//! Any error ends the connection, and with it the transaction and all that we believed about the
//! copy. The next attempt reads the truth anew; that also settles a commit whose answer was lost.

mod apply;
mod load;
mod reconcile;
mod script;
pub mod source_tables;
mod state;
mod statement;
mod target_table;
pub mod verify;

use std::collections::HashMap;
use std::time::Duration;

use crate::error::{Error, Kind, Result, SqlState};
use crate::id::Origin;
use crate::lsn::Lsn;
use crate::model::table::Name;
use crate::model::transaction::{Body, Snapshot, Transaction};
use crate::pg::client::{Client, millis};
use crate::pg::conninfo::ConnInfo;
use crate::pg::quote;
use crate::sink::{Stored, Stream};
use crate::watchdog::LONG;
use apply::Failure;
use script::Prepared;
use source_tables::SourceTables;
use state::CopyState;
use target_table::TargetTable;
use verify::Comparison;

pub struct PgCopy {
    info: ConnInfo,
    /// For the commands that our errors suggest.
    source_url: String,
    timeout: Duration,
    /// How often in a row the server has ended a statement, or a pause between two, for taking too
    /// long. Each time doubles the limit: slow work must get through in the end.
    overruns: u32,
    stream: Option<Stream>,
    published: Vec<Name>,
    /// The position that we know to be committed.
    committed: Option<Lsn>,
    target: Option<Target>,
}

/// A connection to the copy, and what we have read through it.
struct Target {
    sql: Client,
    ledger: CopyState,
    shapes: HashMap<Name, TargetTable>,
    prepared: Prepared,
    /// Whether we may turn off triggers and foreign keys.
    replica_role: bool,
    limit: Duration,
}

impl PgCopy {
    pub fn new(info: ConnInfo, source_url: String, timeout: Duration) -> Self {
        let (stream, published, committed, target) = (None, Vec::new(), None, None);
        PgCopy { info, source_url, timeout, overruns: 0, stream, published, committed, target }
    }

    fn connect(&self, settle: bool) -> Result<Target> {
        let mut sql = Client::connect(&self.info, self.timeout, "a statement on the copy")?;
        let Stream { origin, slot, .. } = self.stream()?;
        let is_source = include_str!("../../sql/copy_is_source.sql");
        if sql.value(is_source, &[&(origin.system_id as i64), &origin.database, slot])? {
            return Err(
                Error::fatal("it is the source itself").fix("Name another database in --sink")
            );
        }
        let replica_role = match sql.execute("SET session_replication_role = replica") {
            Err(error) if error.sqlstate() != Some(&SqlState::INSUFFICIENT_PRIVILEGE) => {
                return Err(error);
            }
            outcome => outcome.is_ok(),
        };
        let limit = self.timeout * LONG * (1 << self.overruns.min(10));
        sql.execute(&format!(
            "{} SET lock_timeout = {}; SET idle_in_transaction_session_timeout = {}",
            include_str!("../../sql/copy_settings.sql"),
            millis(self.timeout),
            millis(limit * 2),
        ))?;
        sql.set_limit(limit)?;
        let ledger = CopyState::read(&mut sql, state::stream_name(origin, slot), settle)?;
        let shapes = target_table::read(&mut sql, ledger.tables.keys())?;
        Ok(Target { sql, ledger, shapes, prepared: Prepared::default(), replica_role, limit })
    }

    /// Runs one attempt at some work, which leaves the copy at `committed` or at `destination`.
    fn attempt<T>(
        &mut self,
        destination: Option<Lsn>,
        work: impl FnOnce(&Self, &mut Target) -> Result<T>,
    ) -> Result<T> {
        let target = self.target.take().map_or_else(|| self.connect(true), Ok);
        let outcome = target.and_then(|mut target| {
            let found = target.ledger.position.map(|(_, lsn)| lsn);
            let arrived = found.is_some() && found == destination;
            if self.committed.is_some() && found != self.committed && !arrived {
                return Err(Error::new(Kind::GaveUp, "its position is not where we left it").fix(
                    "It may have been restored from a backup. The next run goes on from its \
                     position, or reports the gap",
                ));
            }
            let result = work(self, &mut target)?;
            self.committed = target.ledger.position.map(|(_, lsn)| lsn);
            self.target = Some(target);
            Ok(result)
        });
        self.overruns = match &outcome {
            Ok(_) => 0,
            Err(error) => {
                self.overruns
                    + u32::from(matches!(
                        error.sqlstate(),
                        Some(&SqlState::QUERY_CANCELED)
                            | Some(&SqlState::IDLE_IN_TRANSACTION_SESSION_TIMEOUT)
                    ))
            }
        };
        outcome.map_err(|error| self.explain(error))
    }

    fn explain(&self, error: Error) -> Error {
        let (role, database) =
            (quote::identifier(&self.info.user), quote::identifier(&self.info.dbname));
        match error.sqlstate() {
            Some(&SqlState::INSUFFICIENT_PRIVILEGE) => error.fix(format!(
                "walstep's role must be able to create schemas and to write these tables: \
                 GRANT CREATE ON DATABASE {database} TO {role}; GRANT ALL ON SCHEMA … TO {role}; \
                 and for a table that exists, ALTER TABLE … OWNER TO {role};"
            )),
            _ => error,
        }
        .context("the copy")
    }

    fn stream(&self) -> Result<&Stream> {
        self.stream.as_ref().ok_or_else(|| Error::fatal("it was not opened"))
    }

    fn held(&self, target: &Target) -> Result<Stored> {
        let origin = &self.stream()?.origin;
        let held = |(timeline, lsn)| Stored::Exactly(Origin { timeline, ..origin.clone() }, lsn);
        Ok(target.ledger.position.map_or(Stored::Nothing, held))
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
        format!("the copy at {}", self.info)
    }

    pub fn open(&mut self, stream: &Stream) -> Result<Stored> {
        if self.stream.replace(stream.clone()).is_none_or(|former| former.origin != stream.origin) {
            self.target = None;
        }
        self.committed = None;
        self.attempt(None, |copy, target| copy.held(target))
    }

    pub fn reconcile(&mut self, survey: &SourceTables) -> Result<()> {
        self.published = survey.tables.iter().map(|table| table.name.clone()).collect();
        self.attempt(Some(survey.position), |copy, target| {
            let marks = reconcile::find_marks(copy, target, survey)?;
            reconcile::commit_marks(copy, target, survey, marks)
        })
    }

    pub fn stale_tables(&self) -> Vec<Name> {
        let Some(Target { ledger, .. }) = &self.target else { return Vec::new() };
        let is_owed = |name: &&Name| ledger.own(name).is_some() && ledger.following(name).is_none();
        self.published.iter().filter(is_owed).cloned().collect()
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
        let Some((stream, survey)) = source else {
            return Client::connect(&self.info, self.timeout, "a query on the copy")
                .map(|_| Stored::Nothing);
        };
        self.stream = Some(stream.clone());
        let checked = self.connect(false).and_then(|mut target| {
            reconcile::find_marks(self, &mut target, survey)?;
            self.held(&target)
        });
        checked.map_err(|error| self.explain(error))
    }
}

/// Tells a row or a table that the copy will not take from a failure of the copy as a whole.
fn refusal(error: Error, table: &Name) -> Error {
    let about_the_data = matches!(
        error.sqlstate().and_then(|state| state.code().get(..2)),
        Some("22" | "23" | "42" | "44" | "0A" | "2B" | "54" | "P0")
    );
    if !about_the_data || error.sqlstate() == Some(&SqlState::INSUFFICIENT_PRIVILEGE) {
        return error;
    }
    error.with_kind(Kind::Rejected).fix(format!(
        "If the copy's types or constraints differ from the source's, alter them. If its rows do, \
         reload the table with `walstep snapshot {}`",
        table.flag()
    ))
}
