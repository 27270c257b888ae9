//! The settings for monitoring: limits, the ping, alerts and `--listen`.

use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::time::Duration;

use super::gather::Settings;
use crate::error::Result;
use crate::health::alert;
use crate::health::evidence::Limits;
use crate::health::monitor::MonitorOptions;
use crate::net::http::address::Address;
use crate::net::http::{self, Endpoint};
use crate::runtime::units;

impl Settings {
    pub(super) fn health(&self) -> Result<MonitorOptions> {
        let ping =
            |url: &str, http: &http::HttpOptions<'_>| Endpoint::new(Address::parse(url)?, http);
        Ok(MonitorOptions {
            ping: self.endpoint("ping-url", ping)?,
            limits: self.limits()?,
            alert: self.alert()?,
            listen: self.top.parse("listen", listening_address)?,
            flags: self.run_flags(),
            pending_changes: Default::default(),
        })
    }

    pub fn limits(&self) -> Result<Limits> {
        Ok(Limits {
            max_lag: self.top.parse("max-lag", units::parse_size)?.unwrap_or(1_000_000_000),
            max_delay: self.top.parse("max-delay", |text| match units::parse_duration(text)? {
                delay if delay < Duration::from_secs(1) => Err("expected at least 1s"),
                delay => Ok(delay),
            })?,
        })
    }

    /// The alert's options. An invalid `--timeout` or `--ca-file` is replaced by its default.
    pub fn alert_despite_mistakes(&self) -> Option<alert::AlertOptions> {
        let mut rest = self.clone();
        for name in ["timeout", "ca-file"] {
            if rest.alert().is_err() {
                rest.top.all.remove(name);
            }
        }
        rest.alert().ok()?
    }

    /// The stream's folder. If the slot's name is invalid, a fallback folder for the alert's state.
    pub fn folder_despite_mistakes(&self) -> Result<PathBuf> {
        self.folder().or_else(|_| Ok(self.state_dir()?.join("invalid-slot")))
    }

    pub fn alert(&self) -> Result<Option<alert::AlertOptions>> {
        self.top.check_file_readable("alert")?;
        let Some(receiver) = self.endpoint("alert", alert::Receiver::new)? else { return Ok(None) };
        let name = match self.slot().as_deref() {
            Ok("walstep") | Err(_) => "walstep".to_owned(),
            Ok(slot) => format!("walstep (slot {slot})"),
        };
        let source = self.source().map(|source| format!(" on {}", source.info));
        Ok(Some(alert::AlertOptions {
            receiver,
            stream: name + &source.unwrap_or_default(),
            folder: self.folder_despite_mistakes()?,
            max_delay: self.limits().ok().and_then(|limits| limits.max_delay),
            reminder: self.reminder(),
        }))
    }

    fn endpoint<T>(
        &self,
        name: &str,
        make: impl Fn(&str, &http::HttpOptions<'_>) -> Result<T>,
    ) -> Result<Option<T>> {
        let Some(url) = self.top.text(name) else { return Ok(None) };
        let ca_file = self.top.path("ca-file");
        let timeout = self.timeout()?;
        let http = http::HttpOptions { timeout, ca_file: ca_file.as_deref(), env: &self.top.env };
        make(url, &http).map(Some).map_err(|error| self.top.blame(name, error))
    }
}

/// A bare port is loopback. `:PORT` is every interface, as with Prometheus's exporters.
fn listening_address(text: &str) -> Result<SocketAddr, &'static str> {
    let address = match (text.parse(), text.strip_prefix(':').map(str::parse)) {
        (Ok(port), _) => Some((Ipv4Addr::LOCALHOST, port).into()),
        (_, Some(Ok(port))) => Some((Ipv4Addr::UNSPECIFIED, port).into()),
        _ => text.to_socket_addrs().ok().and_then(|all| all.min_by_key(SocketAddr::is_ipv6)),
    };
    address.ok_or("expected HOST:PORT, such as 127.0.0.1:9431, or a port")
}

#[cfg(test)]
mod tests {
    use super::listening_address;

    #[test]
    fn an_address_is_open_to_other_machines_only_if_it_says_so() {
        for (typed, meant) in [
            ("9431", "127.0.0.1:9431"),
            (":9431", "0.0.0.0:9431"),
            ("localhost:9431", "127.0.0.1:9431"),
            ("[::1]:9431", "[::1]:9431"),
        ] {
            assert_eq!(listening_address(typed).unwrap().to_string(), meant);
        }
        for typed in ["127.0.0.1", "99999", ":", "127.0.0.1:9431/metrics"] {
            assert!(listening_address(typed).is_err(), "{typed}");
        }
    }
}
