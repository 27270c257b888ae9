//! Logs a client in, and learns what kind of server it has reached.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use postgres::config::{ChannelBinding, SslMode};
use postgres::{Config, NoTls, Row};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::{Client, WaitingRoom, field, millis};
use crate::error::{Error, Kind, Result};
use crate::pg::connection::{Connection, PIN_SETTINGS, SERVER_FACTS};
use crate::pg::conninfo::{ConnInfo, Requirement, Server};
use crate::pg::{failure, wire};
use crate::runtime::watchdog;

const PIN_SETTINGS_LOCALLY: &str = concat!(
    "SELECT pg_catalog.count(pg_catalog.set_config(name, value, true)) FROM (",
    include_str!("../../../sql/pg/pin_settings.sql"),
    ") pinned;"
);

impl Client {
    pub fn connect(info: &ConnInfo, timeout: Duration, what: &'static str) -> Result<Self> {
        Client::open(info, timeout, what, false)
    }

    /// For a server that may be behind a pooler. Transactions must go through [`Self::begin`] and
    /// [`Self::commit`]. A call outside a transaction runs in a transaction of its own.
    pub fn connect_pooled(info: &ConnInfo, timeout: Duration, what: &'static str) -> Result<Self> {
        Client::open(info, timeout, what, true)
    }

    /// Makes a pooled client an ordinary one, once its server is known to be no pooler.
    pub fn with_own_session(mut self) -> Result<Self> {
        self.pooled = false;
        self.settings.clear();
        self.execute(&format!("{PIN_SETTINGS} SET statement_timeout = {}", millis(self.limit)))?;
        Ok(self)
    }

    fn open(info: &ConnInfo, timeout: Duration, what: &'static str, pooled: bool) -> Result<Self> {
        info.connect(|server, demand| {
            let tls =
                (demand != Requirement::Disable).then(|| info.tls.client_config()).transpose()?;
            let tls = tls.map(MakeRustlsConnect::new);
            let config = configure(info, server, demand, timeout)?;
            let connector = tls.clone();
            let login = move || log_in(&config, connector);
            let probe = || Connection::probe(info, server, demand, timeout);
            let (inner, facts) =
                watchdog::abandon_after(timeout, login)?.map_err(|error| explain(&error, probe))?;
            let standby = field(&facts, "standby")?;
            info.target_session_attrs.check(standby, field(&facts, "read_only")?)?;
            // A role or a database may default to read-only. A standby refuses READ WRITE.
            let access = if standby { "" } else { "READ WRITE" };
            let client = Client {
                inner: Some(inner),
                tls,
                what,
                limit: timeout,
                version: field(&facts, "version")?,
                sql_ascii: field::<String>(&facts, "encoding")? == "SQL_ASCII",
                round_trip: timeout,
                pooled: true,
                access,
                settings: PIN_SETTINGS_LOCALLY.to_owned(),
                waiting_room: WaitingRoom::default(),
                idle_since: Instant::now(),
                in_transaction: false,
                pending_begin: String::new(),
                pending_settings: BTreeMap::new(),
            };
            if pooled { Ok(client) } else { client.with_own_session() }
        })
    }
}

fn log_in(
    config: &Config,
    tls: Option<MakeRustlsConnect>,
) -> Result<std::result::Result<(postgres::Client, Row), postgres::Error>> {
    // The `postgres` crate panics if it gets no file descriptors for its runtime.
    let connected = watchdog::catch_shortage(|| match tls {
        Some(tls) => config.connect(tls),
        None => config.connect(NoTls),
    })?;
    Ok(connected.and_then(|mut client| {
        let facts = client.query_typed_one(SERVER_FACTS, &[])?;
        Ok((client, facts))
    }))
}

/// Finds the cause of a failed login. The `postgres` crate tells a missing password, missing TLS
/// and an unbound channel apart only in its text. It also drops an error that arrives together with
/// the end of the connection, as a pooler's does. In these cases `probe` repeats the login on our
/// own socket, which gives the cause.
fn explain(error: &postgres::Error, probe: impl FnOnce() -> Result<()>) -> Error {
    let reported = failure::from_client(error);
    let untyped = reported.kind() == Kind::Fatal
        && reported.sqlstate().is_none()
        && reported.advice().is_none();
    if untyped || error.is_closed() { probe().err().unwrap_or(reported) } else { reported }
}

fn configure(
    info: &ConnInfo,
    server: &Server,
    tls: Requirement,
    timeout: Duration,
) -> Result<Config> {
    let mut config = Config::new();
    config
        .port(server.port)
        .user(&info.user)
        .dbname(&info.dbname)
        .application_name(&info.application_name)
        // This bounds each address, so that a silent address leaves time for the next.
        .connect_timeout(timeout / 2)
        .keepalives_idle(Duration::from_secs(30))
        .keepalives_interval(Duration::from_secs(10))
        .keepalives_retries(3)
        .notice_callback(|notice| log::debug!("the server notes: {}", notice.message()))
        .ssl_mode(match tls {
            Requirement::Disable => SslMode::Disable,
            Requirement::Prefer => SslMode::Prefer,
            Requirement::Require => SslMode::Require,
        })
        .channel_binding(match info.channel_binding {
            Requirement::Disable => ChannelBinding::Disable,
            Requirement::Prefer => ChannelBinding::Prefer,
            Requirement::Require => ChannelBinding::Require,
        });
    if server.is_socket() {
        config.host(&server.host);
    } else {
        // The crate would start a thread for the lookup, and panic if it could not.
        for address in wire::addresses(server, timeout)? {
            config.host(&server.host).hostaddr(address.ip());
        }
    }
    if let Some(options) = &info.options {
        config.options(options);
    }
    if let Some(password) = info.password(server)? {
        config.password(password.expose());
    }
    Ok(config)
}
