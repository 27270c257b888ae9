//! A connection to the copy, and what we have read through it.
//!
//! Any error ends the connection, and with it the transaction and all that we believed about the
//! copy. The next attempt reads the truth anew; that also settles a commit whose answer was lost.

use std::time::Duration;

use super::record::{self, CopyRecord, Lock};
use super::table::{self, TargetTable};
use crate::error::{Error, Kind, Result, SqlState};
use crate::model::id::Origin;
use crate::model::table::Name;
use crate::pg::client::{Client, WaitingRoom, millis};
use crate::pg::conninfo::ConnInfo;
use crate::pg::quote;
use crate::runtime::watchdog::LONG;

/// A statement over a whole table gets a second more for each of these bytes.
pub const BYTES_PER_SECOND: u64 = 1 << 20;
/// Keeps triggers, event triggers, rules and foreign keys from acting on what we do.
pub const AS_REPLICA: &str = "SET LOCAL session_replication_role = replica;";

/// How to reach the copy.
#[derive(Clone)]
pub struct Connector {
    pub info: ConnInfo,
    pub mirror: bool,
    pub timeout: Duration,
    /// Shows how long this process's connections wait to be let in.
    pub waiting_room: WaitingRoom,
    /// How often in a row the server has ended a statement, or a pause between two, for taking too
    /// long. Each time doubles the limit: slow work must get through in the end.
    overruns: u32,
}

pub struct Target {
    pub sql: Client,
    pub record: CopyRecord,
    /// The record was read after the last look at the source, and so may be newer than that look.
    pub needs_look: bool,
    pub mirror: bool,
    /// It is another database in the source's cluster.
    pub shares_cluster: bool,
    /// Whether we may turn off triggers and foreign keys.
    pub replica_role: bool,
    /// The limit on an ordinary statement.
    pub limit: Duration,
}

impl Connector {
    pub fn new(info: ConnInfo, timeout: Duration) -> Self {
        Connector {
            info,
            mirror: false,
            timeout,
            waiting_room: WaitingRoom::default(),
            overruns: 0,
        }
    }

    pub fn log_in(&self) -> Result<Client> {
        let _waiting = self.waiting_room.enter();
        let mut sql = Client::connect_pooled(&self.info, self.timeout, "a statement on the copy")?;
        sql.waiting_room = self.waiting_room.clone();
        Ok(sql)
    }

    /// Reads nothing of the record yet.
    pub fn connect(&self, origin: &Origin, slot: &str) -> Result<Target> {
        let mut sql = self.log_in()?;
        let kinship = kinship(&mut sql, origin.system_id, &origin.database, slot)?;
        if kinship == Kinship::Same {
            return Err(
                Error::fatal("it is the source itself").fix("Name another database in --sink")
            );
        }
        let replica_role = sql.try_setting(AS_REPLICA)?;
        let limit = self.timeout * LONG * (1 << self.overruns.min(10));
        sql.add_settings(&format!(
            "{} SET LOCAL lock_timeout = {}; SET LOCAL idle_in_transaction_session_timeout = {};",
            include_str!("../../sql/copy/settings.sql"),
            millis(self.timeout),
            millis(limit * 2),
        ));
        sql.set_limit(limit)?;
        Ok(Target {
            sql,
            record: CopyRecord::unread(record::stream_name(origin, slot)),
            needs_look: true,
            mirror: self.mirror,
            shares_cluster: kinship == Kinship::SameCluster,
            replica_role,
            limit,
        })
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
        outcome.map_err(|error| self.explain(record::cutover::explain(error)))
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
            Some(&SqlState::LOCK_NOT_AVAILABLE) => error.fix(
                "Another session there holds a lock. To wait longer for it, raise --sink-timeout",
            ),
            _ => error,
        }
        .context("the copy")
    }
}

impl Target {
    pub fn read_record(&mut self, lock: Lock<'_>) -> Result<()> {
        let stream = self.record.stream.clone();
        self.record = self.sql.transaction(|sql| CopyRecord::read(sql, stream, lock))?;
        self.mirror |= self.record.is_mirror;
        Ok(())
    }

    /// The limit on a statement that goes through all rows of these tables.
    pub fn limit_for<'a>(
        &mut self,
        tables: impl Iterator<Item = &'a TargetTable>,
    ) -> Result<Duration> {
        let oids: Vec<_> = tables.map(|table| table.oid).collect();
        let sizes = table::sizes(&mut self.sql, &oids)?;
        let bytes: u64 = sizes.values().map(|size| size.bytes).sum();
        Ok(self.limit + Duration::from_secs(bytes / BYTES_PER_SECOND))
    }
}

/// How the database at the other end of `sql` stands to the source of a stream.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kinship {
    Same,
    SameCluster,
    Unrelated,
}

pub fn kinship(sql: &mut Client, system_id: u64, database: &str, slot: &str) -> Result<Kinship> {
    let query = format!(
        include_str!("../../sql/copy/is_source.sql"),
        system_id = system_id as i64,
        database = quote::escape_literal(database),
        slot = quote::escape_literal(slot),
    );
    Ok(match sql.texts_at_once(&query)?.concat().as_str() {
        "unrelated" => Kinship::Unrelated,
        "same cluster" => Kinship::SameCluster,
        _ => Kinship::Same,
    })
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
         run `{}`",
        table.repair_command()
    ))
}
