//! Ordinary SQL on the `postgres` crate, with a bound on every call.
//!
//! The crate has no deadlines. A living server enforces `statement_timeout`, which gives an error
//! that can be retried; the watchdog covers a server that has stopped answering.

use std::io::{BufRead, Write};
use std::time::Duration;

use postgres::config::{ChannelBinding, SslMode};
use postgres::fallible_iterator::FallibleIterator;
use postgres::types::{FromSqlOwned, ToSql};
use postgres::{CancelToken, Config, NoTls, Row, SimpleQueryMessage};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::conninfo::{ConnInfo, Demand, Server};
use super::failure;
use crate::error::{Error, Result};
use crate::watchdog::{self, GRACE, Watch};

pub const PIN_SETTINGS: &str = include_str!("../../sql/pin_settings.sql");

pub type Params<'a> = &'a [&'a (dyn ToSql + Sync)];

/// Receives the bytes of a COPY.
pub type Pipe<'a> = &'a mut dyn FnMut(&[u8]) -> Result<()>;

pub struct Client {
    /// Taken only by `drop`.
    inner: Option<postgres::Client>,
    tls: Option<MakeRustlsConnect>,
    /// How the watchdog names a call, such as "a query on the source".
    what: &'static str,
    limit: Duration,
    /// As in `server_version_num`.
    pub version: i32,
    /// Whether the database stores bytes of no declared encoding.
    pub sql_ascii: bool,
}

impl Client {
    pub fn connect(info: &ConnInfo, timeout: Duration, what: &'static str) -> Result<Self> {
        info.connect(|server, demand| {
            let tls = (demand != Demand::Disable).then(|| info.tls.client_config()).transpose()?;
            let tls = tls.map(MakeRustlsConnect::new);
            let (config, connector) = (configure(info, server, demand, timeout), tls.clone());
            let (inner, facts) = watchdog::abandon_after(timeout, move || {
                log_in(&config, connector).map_err(|error| failure::from_client(&error))
            })?;
            let (version, sql_ascii) = (field(&facts, "version")?, field(&facts, "sql_ascii")?);
            let mut client =
                Client { inner: Some(inner), tls, what, limit: timeout, version, sql_ascii };
            if info.primary_only && field(&facts, "standby")? {
                return Err(failure::standby());
            }
            client.set_limit(timeout)?;
            Ok(client)
        })
    }

    /// Bounds each later statement. A rollback would undo this, so one that follows it must be
    /// the end of the connection.
    pub fn set_limit(&mut self, limit: Duration) -> Result<()> {
        self.execute(&format!("SET statement_timeout = {}", millis(limit)))?;
        self.limit = limit;
        Ok(())
    }

    /// Runs work that is long by nature, under a longer limit.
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

    /// Runs a COPY that is bounded by its progress alone, however long it takes as a whole.
    pub fn without_statement_timeout<T>(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        self.execute("SET statement_timeout = 0")?;
        let result = work(self)?;
        self.set_limit(self.limit)?;
        Ok(result)
    }

    /// Fails if the server has ended the session. It sends nothing, and listens for a moment.
    pub fn check_open(&mut self) -> Result<()> {
        let moment = Duration::from_millis(1);
        self.call(|client| client.notifications().timeout_iter(moment).next().map(drop))?;
        if self.inner()?.is_closed() { Err(failure::closed()) } else { Ok(()) }
    }

    pub fn execute(&mut self, script: &str) -> Result<()> {
        self.call(|client| client.batch_execute(script))
    }

    /// Runs several statements in one round trip, and gives the rows that each one touched.
    pub fn counts(&mut self, script: &str) -> Result<Vec<u64>> {
        let messages = self.call(|client| client.simple_query(script))?;
        let count = |message| match message {
            SimpleQueryMessage::CommandComplete(rows) => Some(rows),
            _ => None,
        };
        Ok(messages.into_iter().filter_map(count).collect())
    }

    pub fn query(&mut self, sql: &str, params: Params<'_>) -> Result<Vec<Row>> {
        self.call(|client| client.query(sql, params))
    }

    pub fn row(&mut self, sql: &str, params: Params<'_>) -> Result<Row> {
        self.call(|client| client.query_one(sql, params))
    }

    pub fn optional_row(&mut self, sql: &str, params: Params<'_>) -> Result<Option<Row>> {
        self.call(|client| client.query_opt(sql, params))
    }

    /// The first column of every row.
    pub fn column<T: FromSqlOwned>(&mut self, sql: &str, params: Params<'_>) -> Result<Vec<T>> {
        self.call(|client| client.query(sql, params)?.iter().map(|row| row.try_get(0)).collect())
    }

    pub fn value<T: FromSqlOwned>(&mut self, sql: &str, params: Params<'_>) -> Result<T> {
        self.call(|client| client.query_one(sql, params)?.try_get(0))
    }

    /// Runs `COPY table FROM STDIN` on the lines that `produce` writes. Gives their count.
    pub fn copy_in(
        &mut self,
        table: &str,
        produce: impl FnOnce(Pipe<'_>) -> Result<()>,
    ) -> Result<u64> {
        let (sql, watch) =
            (format!("COPY {table} FROM STDIN{}", self.copy_options()), self.watch());
        let mut writer =
            self.inner()?.copy_in(&sql).map_err(|error| failure::from_client(&error))?;
        // The writer keeps whatever it is given, so a large value goes in pieces.
        produce(&mut |bytes| {
            bytes.chunks(64 << 10).try_for_each(|piece| {
                watch.progress();
                writer.write_all(piece).map_err(|error| failure::from_socket(&error))
            })
        })?;
        writer.finish().map_err(|error| failure::from_client(&error))
    }

    /// Gives each line of `COPY (query) TO STDOUT` to `consume`, whose own time is not counted.
    pub fn copy_out(&mut self, query: &str, consume: Pipe<'_>) -> Result<()> {
        let sql = format!("COPY ({query}) TO STDOUT{}", self.copy_options());
        let (what, limit, cancel) = (self.what, self.limit + GRACE, self.inner()?.cancel_token());
        let (tls, watch) = (self.tls.clone(), self.watch());
        let mut reader =
            self.inner()?.copy_out(&sql).map_err(|error| failure::from_client(&error))?;
        drop(watch);
        loop {
            let watch = watchdog::watch(what, limit);
            // The server sends one row in each message, and the reader gives one message at a time.
            let line = reader.fill_buf().map_err(|error| failure::from_socket(&error))?;
            drop(watch);
            let length = line.len();
            if length == 0 {
                return Ok(());
            }
            if let Err(error) = consume(line) {
                // Left alone, the crate would read the rest of the table before it closes.
                cancel_query(cancel, tls);
                return Err(error);
            }
            reader.consume(length);
        }
    }

    fn copy_options(&self) -> &'static str {
        if self.sql_ascii { " (ENCODING 'SQL_ASCII')" } else { "" }
    }

    fn call<T>(
        &mut self,
        call: impl FnOnce(&mut postgres::Client) -> std::result::Result<T, postgres::Error>,
    ) -> Result<T> {
        let _watch = self.watch();
        call(self.inner()?).map_err(|error| failure::from_client(&error))
    }

    fn watch(&self) -> Watch {
        watchdog::watch(self.what, self.limit + GRACE)
    }

    fn inner(&mut self) -> Result<&mut postgres::Client> {
        self.inner.as_mut().ok_or_else(failure::closed)
    }
}

impl Drop for Client {
    /// Closing waits for the server's outstanding answers, and nothing depends on them.
    fn drop(&mut self) {
        let inner = self.inner.take();
        let _ = watchdog::abandon_after(GRACE, move || Ok(inner.map(postgres::Client::close)));
    }
}

pub fn field<T: FromSqlOwned>(row: &Row, name: &str) -> Result<T> {
    row.try_get(name).map_err(|error| failure::from_client(&error))
}

/// A field that the query cast to text, read as another type.
pub fn parsed<T: std::str::FromStr>(row: &Row, name: &str) -> Result<Option<T>> {
    let parse =
        |text: String| text.parse().map_err(|_| Error::fatal(format!("unreadable {name}: {text}")));
    field::<Option<String>>(row, name)?.map(parse).transpose()
}

/// A duration as the server's timeouts take it.
pub fn millis(span: Duration) -> u128 {
    span.as_millis().clamp(1, i32::MAX as u128)
}

fn log_in(
    config: &Config,
    tls: Option<MakeRustlsConnect>,
) -> std::result::Result<(postgres::Client, Row), postgres::Error> {
    let mut client = match tls {
        Some(tls) => config.connect(tls)?,
        None => config.connect(NoTls)?,
    };
    client.batch_execute(PIN_SETTINGS)?;
    let facts = client.query_one(include_str!("../../sql/server_facts.sql"), &[])?;
    Ok((client, facts))
}

fn cancel_query(token: CancelToken, tls: Option<MakeRustlsConnect>) {
    let _ = watchdog::abandon_after(GRACE, move || {
        Ok(match tls {
            Some(tls) => token.cancel_query(tls),
            None => token.cancel_query(NoTls),
        })
    });
}

fn configure(info: &ConnInfo, server: &Server, tls: Demand, timeout: Duration) -> Config {
    let mut config = Config::new();
    config
        .host(&server.host)
        .port(server.port)
        .user(&info.user)
        .dbname(&info.dbname)
        .application_name(&info.application_name)
        // For each address, so that one that never answers leaves time for the next.
        .connect_timeout(timeout / 2)
        .keepalives_idle(Duration::from_secs(30))
        .keepalives_interval(Duration::from_secs(10))
        .keepalives_retries(3)
        .notice_callback(|notice| log::debug!("the server notes: {}", notice.message()))
        .ssl_mode(match tls {
            Demand::Disable => SslMode::Disable,
            Demand::Prefer => SslMode::Prefer,
            Demand::Require => SslMode::Require,
        })
        .channel_binding(match info.channel_binding {
            Demand::Disable => ChannelBinding::Disable,
            Demand::Prefer => ChannelBinding::Prefer,
            Demand::Require => ChannelBinding::Require,
        });
    if let Some(address) = server.address {
        config.hostaddr(address);
    }
    if let Some(options) = &info.options {
        config.options(options);
    }
    if let Some(password) = info.password(server) {
        config.password(password.expose());
    }
    config
}
