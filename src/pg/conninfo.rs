//! Where and how to connect, from a connection string and libpq's variables.
//!
//! Every connection, for replication or for SQL, to the source or to a target, goes through
//! [`ConnInfo::connect`], so they all agree on hosts, passwords and `sslmode`.

use std::collections::HashMap;
use std::fmt;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use super::keywords::{self, one_of};
use super::passfile;
use super::session_attrs::SessionAttrs;
use super::tls::{SslMode, Tls};
use crate::error::{Error, Kind, Result, SqlState};
use crate::runtime::env::Env;
use crate::runtime::secret::Secret;

/// The keywords that we act on, each with the environment variable that gives its default.
const KEYWORDS: [(&str, &str); 17] = [
    ("host", "PGHOST"),
    ("hostaddr", "PGHOSTADDR"),
    ("port", "PGPORT"),
    ("dbname", "PGDATABASE"),
    ("user", "PGUSER"),
    ("password", "PGPASSWORD"),
    ("passfile", "PGPASSFILE"),
    ("options", "PGOPTIONS"),
    ("application_name", "PGAPPNAME"),
    ("channel_binding", "PGCHANNELBINDING"),
    ("target_session_attrs", "PGTARGETSESSIONATTRS"),
    ("sslmode", "PGSSLMODE"),
    ("sslrootcert", "PGSSLROOTCERT"),
    ("sslcert", "PGSSLCERT"),
    ("sslkey", "PGSSLKEY"),
    ("sslsni", "PGSSLSNI"),
    ("ssl_min_protocol_version", "PGSSLMINPROTOCOLVERSION"),
];

/// Keywords that ask for a check or a choice of server that we lack. Ignoring them would mislead.
const UNSUPPORTED: [(&str, &str); 9] = [
    ("service", "PGSERVICE"),
    ("require_auth", "PGREQUIREAUTH"),
    ("requirepeer", "PGREQUIREPEER"),
    ("sslcrl", "PGSSLCRL"),
    ("sslcrldir", "PGSSLCRLDIR"),
    ("requiressl", "PGREQUIRESSL"),
    ("sslcertmode", "PGSSLCERTMODE"),
    ("ssl_max_protocol_version", "PGSSLMAXPROTOCOLVERSION"),
    ("sslpassword", ""),
];

/// Keywords that walstep decides for itself, or that providers' consoles add for other drivers.
const IGNORED: &str = "connect_timeout keepalives keepalives_idle keepalives_interval \
    keepalives_count tcp_user_timeout client_encoding replication fallback_application_name \
    gssencmode sslcompression sslnegotiation load_balance_hosts pgbouncer supa schema \
    connection_limit pool_timeout uselibpqcompat";

/// The variables of libpq that change how walstep connects.
pub fn variables() -> impl Iterator<Item = &'static str> {
    KEYWORDS.into_iter().map(|(_, variable)| variable)
}

#[derive(Clone, Debug)]
pub struct ConnInfo {
    pub servers: Vec<Server>,
    pub user: String,
    pub dbname: String,
    pub options: Option<String>,
    pub application_name: String,
    pub channel_binding: Requirement,
    pub target_session_attrs: SessionAttrs,
    pub tls: Tls,
    password: Option<Secret>,
    passfile: Option<PathBuf>,
    /// The settings from the connection string or the environment, by variable name (`PGHOST`).
    given: Vec<(&'static str, Secret)>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Server {
    /// A name, an address, or the folder of a Unix socket.
    pub host: String,
    pub address: Option<IpAddr>,
    pub port: u16,
}

/// Whether a connection uses TLS, or channel binding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Requirement {
    Disable,
    Prefer,
    Require,
}

impl ConnInfo {
    pub fn parse(text: &str, env: &Env) -> Result<Self> {
        let given: HashMap<_, _> =
            keywords::parse(text).map_err(Error::usage)?.into_iter().collect();
        refuse_unsupported(&given, env)?;
        let get = |key: &str| {
            let variable = KEYWORDS.iter().find(|(name, _)| *name == key).map(|pair| pair.1);
            let given = given.get(key).map(String::as_str).filter(|value| !value.is_empty());
            given.or_else(|| env.get(variable?))
        };
        let in_home = |name: &str| env.home().map(|home| home.join(name));
        let user = get("user").or(env.get("USER")).ok_or_else(|| {
            Error::usage("it names no user").fix("Add a user, as in postgres://user@host/database")
        })?;
        Ok(ConnInfo {
            servers: servers(get("host"), get("hostaddr"), get("port"))?,
            user: user.to_owned(),
            dbname: get("dbname").unwrap_or(user).to_owned(),
            options: get("options").map(str::to_owned),
            application_name: get("application_name").unwrap_or("walstep").to_owned(),
            channel_binding: match get("channel_binding") {
                Some("disable") => Requirement::Disable,
                Some("prefer") | None => Requirement::Prefer,
                Some("require") => Requirement::Require,
                Some(_) => return Err(one_of("channel_binding", "disable, prefer or require")),
            },
            target_session_attrs: SessionAttrs::parse(get("target_session_attrs"))?,
            tls: Tls::from_keywords(get, in_home(".postgresql"))?,
            password: get("password").map(Secret::new),
            passfile: get("passfile").map(PathBuf::from).or_else(|| in_home(".pgpass")),
            given: KEYWORDS
                .iter()
                .filter_map(|&(key, variable)| Some((variable, Secret::new(get(key)?))))
                .collect(),
        })
    }

    /// The environment variables that make a libpq program connect as walstep does, including those
    /// that walstep inherited. A later entry overrides an earlier entry of the same name.
    pub fn libpq_variables(&self) -> Vec<(&'static str, String)> {
        let list = |part: fn(&Server) -> String| {
            self.servers.iter().map(part).collect::<Vec<_>>().join(",")
        };
        let given = self.given.iter().map(|(name, value)| (*name, value.expose().to_owned()));
        let resolved = [
            ("PGHOST", list(|server| server.host.clone())),
            ("PGHOSTADDR", list(|it| it.address.map(|ip| ip.to_string()).unwrap_or_default())),
            ("PGPORT", list(|server| server.port.to_string())),
            ("PGUSER", self.user.clone()),
            ("PGDATABASE", self.dbname.clone()),
            ("PGAPPNAME", self.application_name.clone()),
        ];
        let options = self.options.clone().map(|options| ("PGOPTIONS", options));
        let passfile = self.passfile.as_ref().map(|it| ("PGPASSFILE", it.display().to_string()));
        given.chain(resolved).chain(options).chain(passfile).collect()
    }

    /// Tries each server in turn, with and without TLS as `sslmode` orders.
    pub fn connect<T>(
        &self,
        mut attempt: impl FnMut(&Server, Requirement) -> Result<T>,
    ) -> Result<T> {
        let mut failure: Option<Error> = None;
        for server in &self.servers {
            let plan: &[Requirement] = match self.tls.mode {
                _ if server.is_socket() => &[Requirement::Disable],
                SslMode::Disable => &[Requirement::Disable],
                SslMode::Allow => &[Requirement::Disable, Requirement::Require],
                SslMode::Prefer => &[Requirement::Prefer, Requirement::Disable],
                SslMode::Require | SslMode::VerifyCa | SslMode::VerifyFull => {
                    &[Requirement::Require]
                }
            };
            let mut outcome = attempt(server, plan[0]);
            if let (Err(first), Some(&fallback)) = (&outcome, plan.get(1))
                && may_depend_on_tls(first)
            {
                outcome = attempt(server, fallback).map_err(|second| {
                    if may_depend_on_tls(&second) { first.clone() } else { second }
                });
            }
            match outcome.map_err(|error| error.context(format!("cannot connect to {server}"))) {
                Err(error) if error.kind() == Kind::Temporary => {
                    failure = Some(match failure {
                        Some(earlier) => error.context(format!("{}; next", earlier.cause())),
                        None => error,
                    });
                }
                done => return done,
            }
        }
        Err(match failure {
            Some(error) if error.advice().is_some() || error.sqlstate().is_some() => error,
            Some(error) if self.servers.iter().all(Server::is_socket) => error.fix(
                "That is a Unix socket: check that the server is up, or name it as \
                 postgres://user@host/database",
            ),
            Some(error) => error.fix("Check the host and the port, and that the server is up"),
            None => Error::usage("the connection string names no server"),
        })
    }

    /// These settings with only one server, so that several connections all reach that server.
    pub fn only(&self, server: &Server) -> Self {
        ConnInfo { servers: vec![server.clone()], ..self.clone() }
    }

    /// The password for a server. The password file is read at each login, so that a rotated
    /// password takes effect without a restart.
    pub fn password(&self, server: &Server) -> Result<Option<Secret>> {
        let find = |host: &str| {
            let wanted = [host, &server.port.to_string(), &self.dbname, &self.user];
            self.passfile.as_deref().map_or(Ok(None), |path| passfile::lookup(path, wanted))
        };
        if self.password.is_some() {
            return Ok(self.password.clone());
        }
        match find(&server.host)? {
            None if server.is_socket() => find("localhost"),
            found => Ok(found),
        }
    }

    /// A URL without the password, for commands that we print. It leads to the same server, under
    /// the same checks.
    pub fn url(&self) -> String {
        let encode = |text: &str| {
            const KEEP: &percent_encoding::AsciiSet =
                &percent_encoding::NON_ALPHANUMERIC.remove(b'_').remove(b'-').remove(b'.');
            percent_encoding::utf8_percent_encode(text, KEEP).to_string()
        };
        let servers: Vec<_> = self
            .servers
            .iter()
            .map(|server| format!("{}:{}", encode(&server.host), server.port))
            .collect();
        let mut url = format!(
            "postgres://{}@{}/{}",
            encode(&self.user),
            servers.join(","),
            encode(&self.dbname)
        );
        let mut separator = '?';
        for (key, variable) in KEYWORDS.iter().filter(|(key, _)| chooses_or_checks_server(key)) {
            if let Some((_, value)) = self.given.iter().find(|(name, _)| name == variable) {
                url += &format!("{separator}{key}={}", encode(value.expose()));
                separator = '&';
            }
        }
        url
    }
}

/// Names the database and says nothing of the login.
impl fmt::Display for ConnInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let servers: Vec<_> = self.servers.iter().map(Server::to_string).collect();
        write!(f, "{}/{}", servers.join(","), self.dbname)
    }
}

impl Server {
    pub fn is_socket(&self) -> bool {
        self.address.is_none() && self.host.starts_with('/')
    }
}

impl fmt::Display for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Server { host, port, .. } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

/// Whether the handshake or pg_hba.conf was the obstacle. Only then can switching TLS help.
fn may_depend_on_tls(error: &Error) -> bool {
    error.kind() == Kind::Fatal
        && matches!(error.sqlstate(), None | Some(&SqlState::INVALID_AUTHORIZATION_SPECIFICATION))
}

fn chooses_or_checks_server(keyword: &str) -> bool {
    keyword.starts_with("ssl")
        || matches!(keyword, "hostaddr" | "target_session_attrs" | "channel_binding")
}

fn refuse_unsupported(given: &HashMap<String, String>, env: &Env) -> Result<()> {
    for (key, variable) in UNSUPPORTED {
        let name =
            if given.contains_key(key) { Some(key) } else { env.get(variable).map(|_| variable) };
        if let Some(name) = name {
            return Err(Error::usage(format!("walstep does not support {name}"))
                .fix(format!("Remove {name}")));
        }
    }
    if given.get("gssencmode").map(String::as_str).or(env.get("PGGSSENCMODE")) == Some("require") {
        return Err(Error::usage("walstep does not support GSSAPI").fix("Use sslmode instead"));
    }
    let known = |key: &str| {
        KEYWORDS.iter().any(|(name, _)| *name == key) || IGNORED.split(' ').any(|name| name == key)
    };
    match given.keys().find(|key| !known(key)) {
        Some(key) => {
            Err(Error::usage(format!("{key:?} is not a connection parameter that walstep knows"))
                .fix("Check its spelling, or leave it out"))
        }
        None => Ok(()),
    }
}

fn servers(
    hosts: Option<&str>,
    addresses: Option<&str>,
    ports: Option<&str>,
) -> Result<Vec<Server>> {
    let [hosts, addresses, ports] = [hosts, addresses, ports]
        .map(|list| list.map_or(Vec::new(), |list| list.split(',').map(str::trim).collect()));
    let count = hosts.len().max(addresses.len()).max(1);
    let fits = |list: &[&str]| list.is_empty() || list.len() == count;
    if !fits(&hosts) || !fits(&addresses) || !(fits(&ports) || ports.len() == 1) {
        return Err(Error::usage("its lists of hosts, addresses and ports differ in length")
            .fix("Give one for each host; a single port serves all"));
    }
    (0..count)
        .map(|index| {
            let [host, address, port] =
                [hosts.get(index), addresses.get(index), ports.get(index).or(ports.first())]
                    .map(|item| item.copied().filter(|item| !item.is_empty()));
            let port = port.map_or(Some(5432), |port| port.parse().ok().filter(|&port| port > 0));
            Ok(Server {
                host: host.or(address).unwrap_or_else(|| default_socket_folder()).to_owned(),
                address: (address.map(str::parse).transpose())
                    .map_err(|_| one_of("hostaddr", "an IP address"))?,
                port: port.ok_or_else(|| one_of("port", "a number from 1 to 65535"))?,
            })
        })
        .collect()
}

/// Guesses libpq's socket folder: `/var/run/postgresql` in distributions, `/tmp` upstream.
fn default_socket_folder() -> &'static str {
    if Path::new("/var/run/postgresql").is_dir() { "/var/run/postgresql" } else { "/tmp" }
}
