//! A connection to one Redis server, with timeouts. Classifies each failure as temporary or fatal.
//!
//! The `redis` crate reads the URL and speaks the protocol. This module opens the socket, so that
//! TLS trusts exactly what HTTPS does. Any failure closes the socket, so a late reply is never
//! taken for the reply to the next command.

use std::io::{self, Read, Write};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fmt, slice};

use redis::{Cmd, ConnectionAddr, ConnectionInfo, FromRedisValue, Parser, RedisError, Value};
use rustls::pki_types::ServerName;
use rustls::{AlertDescription, ClientConfig, ClientConnection, StreamOwned};

use crate::error::{Error, Result};
use crate::net::http::trust;
use crate::net::tcp;
use crate::runtime::secret::Secret;
use crate::runtime::watchdog::{self, GRACE, timed_out};
use crate::sink::options::SinkOptions;

const PERMISSIONS: &str = "The user needs +eval +get +set +type +xadd +xdel +xtrim, on the \
                           streams and on the keys walstep:*";
/// The largest reply that walstep expects is the reply to `INFO`.
const LARGEST_REPLY: u64 = 1 << 20;

#[derive(Clone)]
struct Node {
    host: String,
    port: u16,
}

trait Socket: Read + Write + Send {}

impl<T: Read + Write + Send> Socket for T {}

pub struct Client {
    /// The server that the URL names. A cluster may redirect the client to another node.
    home: Node,
    tls: Option<Arc<ClientConfig>>,
    /// The commands that are sent on each new connection.
    login: Vec<Cmd>,
    password: Secret,
    timeout: Duration,
    socket: Option<Box<dyn Socket>>,
    /// The last command ended with the server closing the connection.
    pub was_dropped: bool,
}

impl Client {
    pub fn new(options: &SinkOptions) -> Result<Self> {
        let rest = options.after_scheme();
        // A ? or # would end a password early, and walstep takes no query or fragment here.
        let url = Some(format!("redis:{rest}")).filter(|url| !url.contains(['?', '#']));
        let given: ConnectionInfo = url.and_then(|url| url.parse().ok()).ok_or_else(malformed)?;
        let ConnectionAddr::Tcp(host, port) = given.addr().clone() else { return Err(malformed()) };
        let settings = given.redis_settings();
        let password = settings.password().unwrap_or_default();
        let mut login = Vec::new();
        if settings.username().is_some() || !password.is_empty() {
            login.push(redis::cmd("AUTH").arg(settings.username()).arg(password).clone());
        }
        if settings.db() != 0 {
            login.push(redis::cmd("SELECT").arg(settings.db()).clone());
        }
        let is_secure = options.address.expose().to_ascii_lowercase().starts_with("rediss:");
        let tls = is_secure.then(|| trust::client_config(options.ca_file.as_deref(), true));
        Ok(Client {
            home: Node { host, port },
            tls: tls.transpose()?.map(Arc::new),
            login,
            password: Secret::new(password),
            timeout: options.timeout,
            socket: None,
            was_dropped: false,
        })
    }

    /// Runs a command. On a cluster, follows a MOVED redirect and stays there until a failure.
    pub fn call<T: FromRedisValue>(&mut self, command: &Cmd) -> Result<T> {
        let packed = command.get_packed_command();
        // Redis, or a balancer in front of it, may have closed a connection that was idle.
        let started = Instant::now();
        let mut reply = match self.exchange(&packed) {
            Err(_) if started.elapsed() < self.timeout / 2 => {
                self.connect().and_then(|()| self.exchange(&packed))?
            }
            reply => reply?,
        };
        if let Err(error) = &reply
            && error.code() == Some("MOVED")
            && let Some((address, _)) = error.redirect_node()
            && let Some((host, port)) = address.rsplit_once(':')
            && let Ok(port) = port.parse()
        {
            // A node that does not know its own name leaves the host empty.
            let host = if host.is_empty() { &self.home.host } else { host };
            let node = Node { host: host.to_owned(), port };
            self.connect_to(node).map_err(|error| error.context(format!("moved to {address}")))?;
            reply = self.exchange(&packed)?;
        }
        reply
            .and_then(|value| Ok(T::from_redis_value(value)?))
            .map_err(|error| self.refused(&error))
    }

    pub fn connect(&mut self) -> Result<()> {
        self.connect_to(self.home.clone())
    }

    fn connect_to(&mut self, node: Node) -> Result<()> {
        let tls = self.tls.clone();
        let timeout = self.timeout;
        // The name lookup has no timeout of its own.
        let reached = watchdog::abandon_after(timeout, move || Ok(node.reach(tls, timeout)));
        let reached = reached.map_err(|error| error.context(&*self))?;
        self.socket = Some(reached.map_err(|error| self.broken(&error))?);

        // A server at its client limit answers any command with a plain ERR, which would look like
        // a refused login. So PING goes first, since PING gets an ERR for no other reason.
        let ping = redis::cmd("PING");
        let commands = [slice::from_ref(&ping), &self.login].concat();
        for (index, command) in commands.iter().enumerate() {
            let Err(error) = self.exchange(&command.get_packed_command())? else { continue };
            match error.code() {
                Some("NOAUTH" | "NOPERM") if index == 0 => {}
                Some("ERR") if index == 0 => {
                    self.socket = None;
                    return Err(Error::temporary(self.quote(&error)).context(&*self));
                }
                _ => return Err(self.refused(&error)),
            }
        }
        Ok(())
    }

    /// The inner error is the server's answer. The socket's timeouts bound each write and each
    /// read, so a large command may take its time.
    fn exchange(&mut self, packed: &[u8]) -> Result<Result<Value, RedisError>> {
        self.was_dropped = false;
        let closed = || Error::temporary("the connection is closed");
        let mut socket = self.socket.take().ok_or_else(closed)?;
        let written = socket.write_all(packed).and_then(|()| socket.flush());
        written.map_err(|error| self.broken(&error))?;

        let _watch = watchdog::watch("a reply from Redis", self.timeout * watchdog::LONG + GRACE);
        let mut reader = Reader { socket: (&mut socket).take(LARGEST_REPLY), failure: None };
        let reply = Parser::new().parse_value(&mut reader);
        match (reply, reader.failure) {
            (Ok(value), _) => {
                self.socket = Some(socket);
                Ok(value.extract_error())
            }
            (Err(_), Some(error)) => Err(self.broken(&error)),
            (Err(_), None) => Err(Error::fatal("the server at that address is not Redis")
                .context(&*self)
                .fix("Check the port, and that rediss:// is used only for TLS")),
        }
    }

    fn broken(&mut self, error: &io::Error) -> Error {
        let is_timeout =
            matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut);
        self.was_dropped = !is_timeout;
        let cause = error.to_string();
        let error = match error.get_ref().and_then(|inner| inner.downcast_ref()) {
            Some(rustls::Error::InvalidCertificate(_)) => Error::fatal(cause)
                .fix("Check the host's name, and name a private CA with --ca-file"),
            Some(rustls::Error::AlertReceived(AlertDescription::CertificateRequired)) => {
                Error::fatal(cause)
                    .fix("walstep has no client certificate: set tls-auth-clients no")
            }
            Some(rustls::Error::InvalidMessage(_) | rustls::Error::PeerIncompatible(_)) => {
                Error::fatal(cause).fix("Check that this port speaks TLS")
            }
            _ if is_timeout => {
                timed_out(self.timeout).fix("If Redis is only slow, raise --sink-timeout")
            }
            _ => Error::temporary(cause).fix(
                "Check that Redis is up at that port, and that rediss:// is used only for TLS",
            ),
        };
        error.context(&*self)
    }

    /// Classifies an error reply, and closes the socket. So the next call connects again, and may
    /// reach a server that has taken over.
    fn refused(&mut self, error: &RedisError) -> Error {
        self.socket = None;
        let cause = self.quote(error);
        // The reply may quote a stream's name, which may hold a row's values: keep only the code.
        let redacted = format!("answered {}", error.code().unwrap_or("with an error"));
        self.was_dropped = error.detail().is_some_and(|text| text.starts_with("Protocol error"));
        let error = match error.code().unwrap_or_default() {
            "ERR" if self.was_dropped => Error::temporary(cause),
            "OOM" => Error::temporary(cause)
                .fix("Raise Redis's maxmemory, or trim the streams, as --max-entries does"),
            "READONLY" => Error::temporary(cause)
                .fix("This server is a replica. If no failover is under way, name the primary"),
            "LOADING" | "BUSY" | "MISCONF" | "NOREPLICAS" | "MASTERDOWN" | "CLUSTERDOWN"
            | "TRYAGAIN" | "MOVED" | "ASK" => Error::temporary(cause),
            "NOAUTH" | "WRONGPASS" => {
                Error::fatal(cause).fix("Check the login in the URL: redis://USER:PASSWORD@host")
            }
            "NOPERM" => Error::fatal(cause).fix(PERMISSIONS),
            "WRONGTYPE" => {
                Error::fatal(cause).fix("Rename that key, or choose other names with --stream")
            }
            "CROSSSLOT" => Error::fatal(cause).fix(
                "On a cluster, start --stream with the slot's name in braces, such as \
                 '{walstep}.{{ table }}'",
            ),
            _ => Error::fatal(cause)
                .fix(format!("Check the URL, and that this is Redis 7 or later. {PERMISSIONS}")),
        };
        error.with_redacted(redacted).context(&*self)
    }

    fn quote(&self, error: &RedisError) -> String {
        const LONGEST: usize = 300;
        let text = match error.code() {
            Some(code) => format!("answered {code} {}", error.detail().unwrap_or_default()),
            None => error.to_string(),
        };
        let text = self.password.redact(&text);
        text.replace(char::is_control, " ").chars().take(LONGEST).collect()
    }
}

/// Shows only the scheme, host and port.
impl fmt::Display for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Node { host, port } = &self.home;
        let scheme = if self.tls.is_some() { "rediss" } else { "redis" };
        let host = if host.contains(':') { &format!("[{host}]") } else { host };
        write!(f, "{scheme}://{host}:{port}")
    }
}

impl Node {
    fn reach(
        self,
        tls: Option<Arc<ClientConfig>>,
        timeout: Duration,
    ) -> io::Result<Box<dyn Socket>> {
        let addresses = tcp::addresses(&self.host, self.port)?;
        // An address that stays silent must leave time for the others.
        let share = timeout / addresses.len().max(1) as u32;
        let mut socket = tcp::connect(&addresses, share, timeout)?;
        let Some(config) = tls else { return Ok(Box::new(socket)) };
        let name = ServerName::try_from(self.host).map_err(io::Error::other)?;
        let mut session = ClientConnection::new(config, name).map_err(io::Error::other)?;
        session.complete_io(&mut socket)?;
        Ok(Box::new(StreamOwned::new(session, socket)))
    }
}

/// Keeps the socket's `io::Error`, which the parser would otherwise replace with a `RedisError`.
struct Reader<R> {
    socket: R,
    failure: Option<io::Error>,
}

impl<R: Read> Read for Reader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let failure = loop {
            match self.socket.read(buffer) {
                Ok(0) => break io::Error::other("the connection was closed"),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => break error,
                read => return read,
            }
        };
        Err(self.failure.insert(failure).kind().into())
    }
}

fn malformed() -> Error {
    Error::usage("the URL is malformed").with_setting("sink").fix(
        "Write the URL as redis://USER:PASSWORD@host:6379/0; in a password, write / as %2F, \
         ? as %3F and # as %23",
    )
}
