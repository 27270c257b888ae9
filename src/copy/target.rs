//! A connection to the copy, and what we have read through it.
//!
//! Any error ends the connection, and with it the transaction and all that we believed about the
//! copy. The next attempt reads the truth anew; that also settles a commit whose answer was lost.

use std::collections::HashMap;
use std::time::Duration;

use super::state::{self, CopyState};
use super::target_table::{self, TargetTable};
use crate::error::{Error, Kind, Result, SqlState};
use crate::id::Origin;
use crate::model::table::Name;
use crate::pg::client::{Client, millis};
use crate::pg::conninfo::ConnInfo;
use crate::pg::quote;
use crate::watchdog::LONG;

/// How to reach the copy.
#[derive(Clone)]
pub struct Connector {
    pub info: ConnInfo,
    timeout: Duration,
    /// How often in a row the server has ended a statement, or a pause between two, for taking too
    /// long. Each time doubles the limit: slow work must get through in the end.
    overruns: u32,
}

pub struct Target {
    pub sql: Client,
    pub state: CopyState,
    pub tables: HashMap<Name, TargetTable>,
    /// Whether we may turn off triggers and foreign keys.
    pub replica_role: bool,
    /// The limit on an ordinary statement.
    pub limit: Duration,
}

impl Connector {
    pub fn new(info: ConnInfo, timeout: Duration) -> Self {
        Connector { info, timeout, overruns: 0 }
    }

    pub fn log_in(&self) -> Result<Client> {
        Client::connect_pooled(&self.info, self.timeout, "a statement on the copy")
    }

    /// With `settle`, first waits for any write transaction of this stream to end.
    pub fn connect(&self, origin: &Origin, slot: &str, settle: bool) -> Result<Target> {
        let mut sql = self.log_in()?;
        let is_source = include_str!("../../sql/copy_is_source.sql");
        if sql.value(is_source, &[&(origin.system_id as i64), &origin.database, &slot])? {
            return Err(
                Error::fatal("it is the source itself").fix("Name another database in --sink")
            );
        }
        let replica_role = sql.try_setting("SET LOCAL session_replication_role = replica;")?;
        let limit = self.timeout * LONG * (1 << self.overruns.min(10));
        sql.add_settings(&format!(
            "{} SET LOCAL lock_timeout = {}; SET LOCAL idle_in_transaction_session_timeout = {};",
            include_str!("../../sql/copy_settings.sql"),
            millis(self.timeout),
            millis(limit * 2),
        ));
        sql.set_limit(limit)?;
        sql.begin()?;
        let state = CopyState::read(&mut sql, state::stream_name(origin, slot), settle)?;
        let tables = target_table::read(&mut sql, state.tables.keys())?;
        sql.commit()?;
        Ok(Target { sql, state, tables, replica_role, limit })
    }

    /// Takes note of how an attempt ended, and words its error for the user.
    pub fn conclude<T>(&mut self, outcome: Result<T>) -> Result<T> {
        match outcome.as_ref().map_err(Error::sqlstate) {
            Ok(_) => self.overruns = 0,
            Err(Some(
                &SqlState::QUERY_CANCELED | &SqlState::IDLE_IN_TRANSACTION_SESSION_TIMEOUT,
            )) => self.overruns += 1,
            Err(_) => {}
        }
        outcome.map_err(|error| self.explain(error))
    }

    fn explain(&self, error: Error) -> Error {
        let role = quote::identifier(&self.info.user);
        let database = quote::identifier(&self.info.dbname);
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
}

/// Tells a row or a table that the copy will not take from a failure of the copy as a whole.
pub fn refusal(error: Error, table: &Name) -> Error {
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
