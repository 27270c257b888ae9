//! An HTTP URL, whose login, path and query are secrets, and the proxy that leads to it.

use std::fmt;
use std::net::IpAddr;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};
use ureq::Proxy;
use ureq::http::Uri;

use super::discord::Discord;
use crate::error::{Error, Result};
use crate::runtime::env::Env;
use crate::runtime::secret::Secret;

#[derive(Clone)]
pub struct Address {
    pub secure: bool,
    /// Host and port, as written.
    authority: String,
    /// With no brackets around an IPv6 address.
    pub host: String,
    pub port: u16,
    /// The path and the query.
    pub path: Secret,
    /// `user:password`, decoded.
    login: Option<Secret>,
}

impl Address {
    pub fn parse(url: &str) -> Result<Self> {
        const UNSAFE: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'`');
        let malformed = || {
            Error::usage("the URL is malformed").fix(
                "It should look like https://host/path; in a password, write / as %2F, ? as %3F \
                 and # as %23",
            )
        };
        let (scheme, rest) = url.split_once("://").ok_or_else(malformed)?;
        let secure = scheme.eq_ignore_ascii_case("https");
        let (authority, path) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
        let (login, authority) = authority.rsplit_once('@').unwrap_or(("", authority));
        let path = path.split('#').next().unwrap_or_default();
        let path =
            format!("/{}", utf8_percent_encode(path.strip_prefix('/').unwrap_or(path), UNSAFE));
        let uri: Uri = format!("http://{authority}{path}").parse().map_err(|_| malformed())?;
        let host = uri.host().filter(|host| !host.is_empty()).ok_or_else(malformed)?;
        let is_http = secure || scheme.eq_ignore_ascii_case("http");
        let has_bad_port = authority != host && uri.port().is_none();
        if !is_http || has_bad_port {
            return Err(malformed());
        }
        let login = if login.contains(':') || login.is_empty() {
            login.to_owned()
        } else {
            format!("{login}:")
        };
        Ok(Address {
            secure,
            authority: authority.to_owned(),
            host: host.trim_matches(['[', ']']).to_owned(),
            port: uri.port_u16().unwrap_or(if secure { 443 } else { 80 }),
            path: Secret::new(path),
            login: (!login.is_empty())
                .then(|| Secret::new(percent_decode_str(&login).decode_utf8_lossy())),
        })
    }

    pub(super) fn discord(&self) -> Option<Discord> {
        Discord::at(self.path.expose(), self.is_local())
    }

    pub fn uri(&self) -> Result<Uri> {
        let path = self.path.expose();
        let path = if self.discord().is_some() { Discord::with_wait(path) } else { path.into() };
        format!("{self}{path}").parse().map_err(|_| Error::usage("the URL is malformed"))
    }

    pub fn basic_authorization(&self) -> Option<Secret> {
        self.login
            .as_ref()
            .map(|login| Secret::new(format!("Basic {}", STANDARD.encode(login.expose()))))
    }

    /// The parts of the URL to redact from a server's reply, both as written and percent-decoded.
    pub fn secrets(&self) -> Vec<Secret> {
        let path = self.path.expose();
        let login = self.login.as_ref().map_or("", Secret::expose);
        let parts = path.split(['/', '?', '&', '=']).filter(|part| part.len() >= 3);
        let parts = [path]
            .into_iter()
            .filter(|path| *path != "/")
            .chain(parts)
            .chain(login.split(':').skip(1));
        let spellings = |part: &str| {
            [Secret::new(part), Secret::new(percent_decode_str(part).decode_utf8_lossy())]
        };
        parts.flat_map(spellings).collect()
    }

    pub fn is_local(&self) -> bool {
        let host = self.host.to_lowercase();
        host.rsplit('.').next() == Some("localhost")
            || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    }

    /// The proxy that curl would choose, except that this machine is always reached directly.
    pub fn proxy(&self, env: &Env) -> Result<Option<Proxy>> {
        let variable = |name: &str| env.get(name).or_else(|| env.get(&name.to_uppercase()));
        let host = self.host.to_lowercase();
        let covers = |entry: &str| {
            let domain = entry.trim().trim_start_matches(['*', '.']).to_lowercase();
            entry.trim() == "*"
                || [&host, &self.authority].contains(&&domain)
                || (!domain.is_empty() && host.ends_with(&format!(".{domain}")))
        };
        if self.is_local() || variable("no_proxy").is_some_and(|list| list.split(',').any(covers)) {
            return Ok(None);
        }
        let name = if self.secure { "https_proxy" } else { "http_proxy" };
        let proxy = variable(name).or_else(|| variable("all_proxy")).map(Proxy::new).transpose();
        let is_http =
            |proxy: &Proxy| proxy.uri().scheme_str().is_none_or(|it| it.starts_with("http"));
        match proxy {
            Ok(proxy) if proxy.iter().all(is_http) => Ok(proxy),
            _ => Err(Error::usage(format!("{name} or all_proxy does not name an HTTP proxy"))
                .fix("Write it as http://host:port, or list this host in no_proxy")),
        }
    }
}

/// The scheme, host and port alone.
impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}", if self.secure { "https" } else { "http" }, self.authority)
    }
}
