//! Ordinary SQL on the `postgres` crate, with a time limit on every call.
//!
//! The crate has no deadlines. A living server enforces `statement_timeout`, which gives an error
//! that can be retried; the watchdog covers a server that has stopped answering.
//!
//! A pooled client leaves nothing in its session, which a pooler may lend to another client after
//! each transaction. So it repeats its settings in each transaction, and uses no named statement.

mod connect;
mod copy;
mod waiting_room;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use bytes::BytesMut;
use postgres::types::{FromSqlOwned, ToSql, Type};
use postgres::{Row, SimpleQueryMessage};
use serde::de::DeserializeOwned;
use tokio_postgres_rustls::MakeRustlsConnect;

use super::{failure, quote};
use crate::error::{Error, Kind, Result};
use crate::runtime::watchdog::{self, GRACE, Watch};
pub use waiting_room::WaitingRoom;

pub type Params<'a> = &'a [&'a (dyn ToSql + Sync)];

/// Receives the bytes of a COPY.
pub type ByteWriter<'a> = &'a mut dyn FnMut(&[u8]) -> Result<()>;

pub struct Client {
    /// `None` only after `close`.
    inner: Option<postgres::Client>,
    tls: Option<MakeRustlsConnect>,
    /// How the watchdog names a call, such as "a query on the source".
    what: &'static str,
    /// The time limit on each statement.
    limit: Duration,
    /// As in `server_version_num`.
    pub version: i32,
    /// Whether the database stores bytes of no declared encoding.
    pub sql_ascii: bool,
    /// The duration of the quickest call so far, as an estimate of the network's round trip.
    pub round_trip: Duration,
    pooled: bool,
    /// `READ WRITE`, unless the server would refuse that.
    access: &'static str,
    /// The statements that follow each BEGIN.
    settings: String,
    /// Where this client shows that it waits for a pooler to lend it a connection.
    pub waiting_room: WaitingRoom,
    /// When the latest call ended.
    idle_since: Instant,
    in_transaction: bool,
    /// The start of the open transaction, if it is yet to go to the server with the next call.
    pending_begin: String,
    /// Settings for the open transaction, which go with the next call to save their round trips.
    pending_settings: BTreeMap<&'static str, String>,
}

impl Client {
    /// Runs these statements at the start of each later transaction.
    pub fn add_settings(&mut self, statements: &str) {
        self.settings.push_str(statements);
    }

    /// Adds a setting unless the server refuses it, and gives whether it was added. Call this
    /// outside a transaction.
    pub fn try_setting(&mut self, statement: &str) -> Result<bool> {
        match self.texts_at_once(statement) {
            Ok(_) => self.add_settings(statement),
            Err(error) if is_refusal(&error) => return Ok(false),
            Err(error) => return Err(error),
        }
        Ok(true)
    }

    pub fn begin(&mut self) -> Result<()> {
        self.begin_with("")
    }

    /// Begins, and runs `script` in the same round trip. Its literals must be
    /// [`quote::escape_literal`]s.
    pub fn begin_with(&mut self, script: &str) -> Result<()> {
        self.begin_later(script);
        self.await_begin()
    }

    /// As [`Self::begin_with`], but in the round trip of the next call, which also gets any error.
    /// If that call runs a script, its literals too must be [`quote::escape_literal`]s.
    pub fn begin_later(&mut self, script: &str) {
        self.begin_later_as(&format!("READ COMMITTED {};", self.access), script);
    }

    /// Begins a transaction that reads in one snapshot: a new one, or one that was `exported`.
    pub fn begin_snapshot(&mut self, exported: Option<&str>) -> Result<()> {
        let import = |name| format!("SET TRANSACTION SNAPSHOT {};", quote::literal(name));
        let import = exported.map(import).unwrap_or_default();
        self.begin_later_as(&format!("REPEATABLE READ READ ONLY; {import}"), "SELECT");
        self.await_begin()
    }

    fn begin_later_as(&mut self, isolation: &str, script: &str) {
        self.in_transaction = true;
        self.pending_settings.clear();
        let Client { settings, limit, .. } = self;
        let limit = millis(*limit);
        self.pending_begin = format!(
            "BEGIN ISOLATION LEVEL {isolation} {settings} SET LOCAL statement_timeout = {limit}; \
             {script}\n;"
        );
    }

    /// Sends what [`Self::begin_later`] has held back. The waiting room shows the wait only then.
    pub fn await_begin(&mut self) -> Result<()> {
        let _waiting = self.waiting_room.enter();
        self.send_pending()
    }

    /// Keeps the open transaction from timing out as idle, while the caller waits for something else.
    pub fn keep_alive(&mut self) -> Result<()> {
        let is_due = self.in_transaction && self.idle_since.elapsed() > self.limit / 2;
        if is_due { self.execute("SELECT") } else { Ok(()) }
    }

    /// Ends the open transaction, if there is one. A failure is reported by the next call.
    pub fn roll_back(&mut self) {
        if self.in_transaction && self.execute("ROLLBACK").is_err() {
            self.close();
        }
        self.in_transaction = false;
    }

    pub fn commit(&mut self) -> Result<()> {
        self.commit_after("")
    }

    pub fn commit_after(&mut self, script: &str) -> Result<()> {
        let committed = self.execute(&format!("{script} COMMIT"));
        self.in_transaction = false;
        committed
    }

    /// Runs `work` in the open transaction, or else in a new transaction.
    pub fn transaction<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if self.in_transaction {
            return work(self);
        }
        let outcome = self.begin().and_then(|()| work(self));
        match &outcome {
            Ok(_) => self.commit()?,
            Err(error) => self.abandon_transaction(error),
        }
        outcome
    }

    /// Rolls back only if the server sent the error. Otherwise the server may not answer, so disconnect.
    fn abandon_transaction(&mut self, error: &Error) {
        if error.sqlstate().is_some() { self.roll_back() } else { self.close() }
    }

    pub fn rolled_back<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let outcome = self.begin().and_then(|()| work(self));
        let undone = self.execute("ROLLBACK");
        self.in_transaction = false;
        outcome.and_then(|answer| undone.map(|()| answer))
    }

    /// Runs a script in the open transaction. If the server refuses the script with a fatal error,
    /// the script is undone, the transaction goes on, and the inner result holds the error.
    pub fn attempt(&mut self, script: &str) -> Result<Result<()>> {
        match self.execute(&format!("SAVEPOINT attempt; {script}\n; RELEASE attempt")) {
            Err(error) if is_refusal(&error) => {
                let undone = self.execute("ROLLBACK TO attempt; RELEASE attempt");
                // A script that does not parse has not even made its savepoint.
                if undone.is_ok() { Ok(Err(error)) } else { Err(error) }
            }
            outcome => outcome.map(Ok),
        }
    }

    /// Runs work in a transaction, under the [`search_path`](super::search_path) that any other
    /// client of this role has.
    pub fn with_own_search_path<T>(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        self.transaction(|sql| {
            sql.pending_settings.insert("search_path", "DEFAULT".to_owned());
            let result = work(sql)?;
            sql.pending_settings.insert("search_path", "''".to_owned());
            Ok(result)
        })
    }

    pub fn limit(&self) -> Duration {
        self.limit
    }

    /// Sets the time limit on later statements. A rollback would undo the limit, so after a
    /// rollback the caller must drop the connection.
    pub fn set_limit(&mut self, limit: Duration) -> Result<()> {
        self.set_statement_timeout(millis(limit))?;
        self.limit = limit;
        Ok(())
    }

    fn set_statement_timeout(&mut self, millis: u128) -> Result<()> {
        match (self.pooled, self.in_transaction) {
            (false, _) => self.execute(&format!("SET statement_timeout = {millis}")),
            (true, true) => {
                self.pending_settings.insert("statement_timeout", millis.to_string());
                Ok(())
            }
            (true, false) => Ok(()),
        }
    }

    /// Runs `work` with `limit` on each statement, and restores the usual limit if `work` succeeds.
    pub fn with_limit<T>(
        &mut self,
        limit: Duration,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let usual = self.limit;
        self.set_limit(limit)?;
        let result = work(self)?;
        self.set_limit(usual)?;
        Ok(result)
    }

    /// Runs a COPY with no limit on its total time. The watchdog still limits a stall.
    pub fn without_statement_timeout<T>(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        self.under_settings(|sql| {
            sql.set_statement_timeout(0)?;
            let result = work(sql)?;
            sql.set_limit(sql.limit)?;
            Ok(result)
        })
    }

    /// Runs a script (one or more SQL statements). An empty script costs no round trip.
    pub fn execute(&mut self, script: &str) -> Result<()> {
        if script.is_empty() {
            return Ok(());
        }
        let script = self.take_pending() + script;
        self.call(|client| client.batch_execute(&script))
    }

    fn take_pending(&mut self) -> String {
        let mut script = std::mem::take(&mut self.pending_begin);
        let settings = std::mem::take(&mut self.pending_settings).into_iter();
        script.extend(settings.map(|(name, value)| format!("SET LOCAL {name} TO {value};")));
        script
    }

    /// Sends the pending statements on their own, before a call that must be a single statement.
    fn send_pending(&mut self) -> Result<()> {
        let script = self.take_pending();
        self.execute(&script)
    }

    /// Runs a script, and gives its answers without those to the pending statements.
    fn answers(&mut self, script: &str) -> Result<Vec<SimpleQueryMessage>> {
        const DIVIDER: &str = "walstep_divider";
        let pending = self.take_pending();
        if pending.is_empty() {
            return self.call(|client| client.simple_query(script));
        }
        let script = format!("{pending} SELECT NULL AS {DIVIDER} WHERE false; {script}");
        let messages = self.call(|client| client.simple_query(&script))?;
        let is_divider = |message: &SimpleQueryMessage| match message {
            SimpleQueryMessage::RowDescription(columns) => {
                columns.iter().any(|column| column.name() == DIVIDER)
            }
            _ => false,
        };
        // The divider answers with its description and its count.
        Ok(messages.into_iter().skip_while(|message| !is_divider(message)).skip(2).collect())
    }

    /// Runs several statements in one round trip, and gives how many rows each touched.
    pub fn counts(&mut self, script: &str) -> Result<Vec<u64>> {
        let count = |message| match message {
            SimpleQueryMessage::CommandComplete(rows) => Some(rows),
            _ => None,
        };
        Ok(self.answers(script)?.into_iter().filter_map(count).collect())
    }

    /// Runs several statements in one round trip, and gives the first column of all their rows.
    pub fn texts(&mut self, script: &str) -> Result<Vec<String>> {
        let text = |message| match message {
            SimpleQueryMessage::Row(row) => Some(row.try_get(0).ok()??.to_owned()),
            _ => None,
        };
        Ok(self.answers(script)?.into_iter().filter_map(text).collect())
    }

    /// As [`Self::texts`], but if no transaction is open, BEGIN and COMMIT share the round trip.
    /// The script's literals must be [`quote::escape_literal`]s.
    pub fn texts_at_once(&mut self, script: &str) -> Result<Vec<String>> {
        if self.in_transaction {
            return self.texts(script);
        }
        let _waiting = self.waiting_room.enter();
        self.begin_later("");
        let outcome = self.texts(&format!("{script}\n; COMMIT"));
        match &outcome {
            Ok(_) => self.in_transaction = false,
            Err(error) => self.abandon_transaction(error),
        }
        outcome
    }

    pub fn query(&mut self, sql: &str, params: Params<'_>) -> Result<Vec<Row>> {
        self.send_pending()?;
        // Given the types, the crate needs no named statement, and only one round trip.
        let typed: Vec<_> = params.iter().map(|&param| (param, type_of(param))).collect();
        self.call(|client| client.query_typed(sql, &typed))
    }

    /// As [`Self::query`], for the user's own SQL, whose arguments' types only the server knows.
    pub fn query_inferring(&mut self, sql: &str, params: Params<'_>) -> Result<Vec<Row>> {
        self.send_pending()?;
        self.call(|client| client.query(sql, params))
    }

    /// How many of `$1`, `$2` and so on a statement takes.
    pub fn parameter_count(&mut self, sql: &str) -> Result<usize> {
        self.call(|client| client.prepare(sql).map(|statement| statement.params().len()))
    }

    pub fn row(&mut self, sql: &str, params: Params<'_>) -> Result<Row> {
        self.optional_row(sql, params)?.ok_or_else(|| Error::fatal("a query gave no row"))
    }

    pub fn optional_row(&mut self, sql: &str, params: Params<'_>) -> Result<Option<Row>> {
        let mut rows = self.query(sql, params)?;
        if rows.len() > 1 { Err(Error::fatal("a query gave several rows")) } else { Ok(rows.pop()) }
    }

    /// The first column of every row.
    pub fn column<T: FromSqlOwned>(&mut self, sql: &str, params: Params<'_>) -> Result<Vec<T>> {
        self.query(sql, params)?.iter().map(first_field).collect()
    }

    /// Runs a catalog query whose rows are each one JSON text.
    pub fn json_rows<T: DeserializeOwned>(
        &mut self,
        sql: &str,
        params: Params<'_>,
    ) -> Result<Vec<T>> {
        let unreadable = |error| Error::fatal(format!("cannot read the catalog: {error}"));
        let parse =
            |row: Row| serde_json::from_str(&first_field::<String>(&row)?).map_err(unreadable);
        self.query(sql, params)?.into_iter().map(parse).collect()
    }

    pub fn value<T: FromSqlOwned>(&mut self, sql: &str, params: Params<'_>) -> Result<T> {
        first_field(&self.row(sql, params)?)
    }

    fn call<T>(
        &mut self,
        call: impl FnOnce(&mut postgres::Client) -> std::result::Result<T, postgres::Error>,
    ) -> Result<T> {
        self.under_settings(|sql| {
            let _watch = sql.watch();
            let started = Instant::now();
            let answer = call(sql.inner()?).map_err(|error| failure::from_client(&error))?;
            sql.idle_since = Instant::now();
            sql.round_trip = sql.round_trip.min(sql.idle_since - started);
            Ok(answer)
        })
    }

    /// Runs `work` under walstep's session settings, which a pooled client sets per transaction.
    fn under_settings<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if self.needs_transaction() { self.transaction(work) } else { work(self) }
    }

    fn needs_transaction(&self) -> bool {
        self.pooled && !self.in_transaction
    }

    fn watch(&self) -> Watch {
        watchdog::watch(self.what, self.limit + GRACE)
    }

    fn inner(&mut self) -> Result<&mut postgres::Client> {
        self.inner.as_mut().ok_or_else(failure::closed)
    }

    /// Closes the connection, waiting only briefly. The crate waits for the server's outstanding
    /// answers, such as to a COPY that was broken off. walstep needs none of those answers, but
    /// until they come the socket stays open, and the session keeps its locks.
    fn close(&mut self) {
        let Some(inner) = self.inner.take() else { return };
        // If no thread can be started, the client is dropped here, while its watch still runs.
        let closing = Box::new((inner, self.watch()));
        let _ = watchdog::abandon_after(GRACE, move || {
            let (inner, _watch) = *closing;
            Ok(inner.close())
        });
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.close();
    }
}

/// Whether the server has refused a statement for good.
fn is_refusal(error: &Error) -> bool {
    error.kind() == Kind::Fatal && error.sqlstate().is_some()
}

fn type_of(param: &(dyn ToSql + Sync)) -> Type {
    let types = [
        Type::TEXT,
        Type::TEXT_ARRAY,
        Type::BOOL,
        Type::INT2,
        Type::INT4,
        Type::INT8,
        Type::INT8_ARRAY,
        Type::OID,
        Type::OID_ARRAY,
    ];
    let fits = |kind: &Type| param.to_sql_checked(kind, &mut BytesMut::new()).is_ok();
    types.into_iter().find(fits).unwrap_or(Type::UNKNOWN)
}

pub fn first_field<T: FromSqlOwned>(row: &Row) -> Result<T> {
    row.try_get(0).map_err(|error| failure::from_client(&error))
}

pub fn field<T: FromSqlOwned>(row: &Row, name: &str) -> Result<T> {
    row.try_get(name).map_err(|error| failure::from_client(&error))
}

/// Parses a field that the query cast to text.
pub fn parsed<T: std::str::FromStr>(row: &Row, name: &str) -> Result<Option<T>> {
    let parse =
        |text: String| text.parse().map_err(|_| Error::fatal(format!("unreadable {name}: {text}")));
    field::<Option<String>>(row, name)?.map(parse).transpose()
}

/// Milliseconds, clamped to the range of a Postgres timeout setting (where 0 would mean none).
pub fn millis(span: Duration) -> u128 {
    span.as_millis().clamp(1, i32::MAX as u128)
}
