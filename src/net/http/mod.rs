//! One HTTP endpoint (ntfy, a webhook or a monitor's ping URL): requests with timeouts, and what
//! each reply means.

pub mod address;
pub mod discord;
mod resolver;
mod transport;
pub mod trust;

use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use rustls::ClientConfig;
use rustls::Error::{InvalidCertificate, InvalidMessage, PeerIncompatible};
use rustls::pki_types::ServerName;
use ureq::http::{
    HeaderMap, HeaderName, HeaderValue, Method, Request, Response, StatusCode, Uri, header,
};
use ureq::unversioned::transport::{ConnectProxyConnector, Connector};
use ureq::{Agent, AsSendBody, Body};

use crate::error::{Error, Result};
use crate::net::tcp;
use crate::runtime::clock;
use crate::runtime::env::Env;
use crate::runtime::secret::Secret;
use crate::runtime::watchdog::{self, timed_out};
use address::Address;
use resolver::CachingResolver;
use transport::Dialer;

/// The most bytes read of a reply's body. Reading the body lets the connection be reused.
const LONGEST_REPLY: u64 = 64 << 10;
/// A body above this size is more than a socket accepts in one write.
const LARGE_BODY: usize = 128 << 10;
const LONGEST_QUOTE: usize = 200;
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(3600);

pub struct HttpOptions<'a> {
    /// How long a request may make no progress, and how long its answer may take.
    pub timeout: Duration,
    pub ca_file: Option<&'a Path>,
    pub env: &'a Env,
}

pub struct HttpResponse {
    pub status: StatusCode,
    pub body: Vec<u8>,
    retry_after: Option<Duration>,
}

pub struct Endpoint {
    pub address: Address,
    uri: Uri,
    headers: HeaderMap,
    /// The texts to redact from any reply that an error quotes.
    pub secrets: Vec<Secret>,
    agent: Agent,
    tls: Arc<ClientConfig>,
    resolver: CachingResolver,
    timeout: Duration,
    /// The last request got no answer.
    unanswered: AtomicBool,
}

impl Endpoint {
    pub fn new(address: Address, options: &HttpOptions<'_>) -> Result<Self> {
        let proxy = address.proxy(options.env)?;
        let tls =
            Arc::new(trust::client_config(options.ca_file, address.secure || proxy.is_some())?);
        let dialer = Dialer { tls: tls.clone(), timeout: options.timeout };
        let connector = ().chain(ConnectProxyConnector::default()).chain(dialer);
        let config = Agent::config_builder()
            .timeout_resolve(Some(options.timeout))
            .timeout_connect(Some(options.timeout))
            .timeout_await_100(Some(options.timeout / 5))
            // A redirect would turn the POST into a GET, whose 200 would pass for a delivery.
            .max_redirects(0)
            .http_status_as_error(false)
            .proxy(proxy)
            .user_agent(concat!("walstep/", env!("CARGO_PKG_VERSION")));
        let resolver = CachingResolver::default();
        let mut endpoint = Endpoint {
            uri: address.uri()?,
            headers: HeaderMap::new(),
            secrets: address.secrets(),
            agent: Agent::with_parts(config.build(), connector, resolver.clone()),
            tls,
            resolver,
            timeout: options.timeout,
            unanswered: AtomicBool::new(false),
            address,
        };
        if let Some(login) = endpoint.address.basic_authorization() {
            endpoint.add_header("authorization", &login)?;
        }
        Ok(endpoint)
    }

    pub fn add_header(&mut self, name: &str, value: &Secret) -> Result<()> {
        let parsed =
            HeaderName::try_from(name).ok().zip(HeaderValue::try_from(value.expose()).ok());
        let (name, text) = parsed.filter(|_| value.expose().is_ascii()).ok_or_else(|| {
            Error::usage("it has a character that HTTP does not allow there")
                .fix("Use printable ASCII, and no space in a header's name")
        })?;
        if name == header::AUTHORIZATION {
            self.headers.remove(&name);
        }
        self.headers.append(name, text);
        let words = value.expose().split(' ').filter(|word| word.len() >= 4);
        self.secrets.extend(words.map(Secret::new));
        Ok(())
    }

    pub fn is_discord(&self) -> bool {
        self.address.discord().is_some()
    }

    /// A chat message, such as `{"text":…}`, in the form that this server takes.
    pub fn adapt_message(&self, json: String) -> String {
        self.address.discord().and_then(|discord| discord.adapt(&json)).unwrap_or(json)
    }

    pub fn post_json(&self, body: &[u8], extra: &[(&'static str, String)]) -> Result<()> {
        self.check_status(&self.answer_to_post(body, extra)?)
    }

    /// Posts JSON and gives the reply, whatever its status.
    pub fn answer_to_post(
        &self,
        body: &[u8],
        extra: &[(&'static str, String)],
    ) -> Result<HttpResponse> {
        let mut request = self.request(Method::POST, body);
        let headers = request.headers_mut();
        headers.entry(header::CONTENT_TYPE).or_insert(HeaderValue::from_static("application/json"));
        // Ask with `Expect` before resending: a server that hangs up on a large body hides its 413.
        if body.len() > LARGE_BODY && self.unanswered.load(Relaxed) {
            headers.insert(header::EXPECT, HeaderValue::from_static("100-continue"));
        }
        for (name, value) in extra {
            headers.extend(
                HeaderValue::try_from(value).map(|value| (HeaderName::from_static(name), value)),
            );
        }
        self.call(request)
    }

    pub fn get(&self) -> Result<()> {
        self.check_status(&self.call(self.request(Method::GET, ()))?)
    }

    pub fn answer_to_get(&self, path: &str) -> Result<HttpResponse> {
        let mut request = self.request(Method::GET, ());
        let uri = format!("{}{path}", self.uri).parse();
        *request.uri_mut() = uri.map_err(|_| Error::usage("the URL is malformed"))?;
        self.call(request)
    }

    fn request<B>(&self, method: Method, body: B) -> Request<B> {
        let mut request = Request::new(body);
        *request.method_mut() = method;
        *request.uri_mut() = self.uri.clone();
        *request.headers_mut() = self.headers.clone();
        request
    }

    /// Sends the request. The reply's status counts even if its body is endless, slow or cut short.
    fn call(&self, request: Request<impl AsSendBody>) -> Result<HttpResponse> {
        let response = self.agent.run(request);
        self.unanswered.store(response.is_err(), Relaxed);
        let mut response = response.map_err(|error| {
            self.resolver.forget();
            self.transport_failure(&error).context(&self.address)
        })?;
        let mut body = Vec::new();
        let _ = response.body_mut().as_reader().take(LONGEST_REPLY).read_to_end(&mut body);
        Ok(HttpResponse { status: response.status(), retry_after: retry_after(&response), body })
    }

    /// Turns a reply into success or an error, by its status alone.
    pub fn check_status(&self, answer: &HttpResponse) -> Result<()> {
        let HttpResponse { status, body, retry_after } = answer;
        if status.is_success() {
            return Ok(());
        }
        let quote = self.redact(&String::from_utf8_lossy(body));
        let quote = quote.split_whitespace().collect::<Vec<_>>().join(" ");
        let quote: String = quote.chars().take(LONGEST_QUOTE).collect();
        let cause = format!("answered {status}");
        let error = match status.as_u16() {
            408 | 425 | 429 | 500.. => Error::temporary(cause).with_retry_after(*retry_after),
            400 | 413 | 422 => Error::rejected(cause),
            300..400 => Error::fatal(cause).fix("walstep follows no redirect: give the final URL"),
            401 | 403 | 407 => Error::fatal(cause)
                .fix("Check the login in the URL, and --token, --secret or --header"),
            _ => Error::fatal(cause).fix("Check the URL"),
        };
        Err(error.quoting(&quote).context(&self.address))
    }

    fn transport_failure(&self, error: &ureq::Error) -> Error {
        let tls_error = match error {
            ureq::Error::Timeout(_) => return timed_out(self.timeout),
            ureq::Error::Io(error) => error.get_ref().and_then(|inner| inner.downcast_ref()),
            _ => None,
        };
        match (tls_error, error) {
            (Some(error @ InvalidCertificate(_)), _) => Error::fatal(error.to_string()).fix(
                "Check the host's name, and name a private CA or a self-signed certificate with \
                 --ca-file",
            ),
            (Some(error @ (InvalidMessage(_) | PeerIncompatible(_))), _) => {
                Error::fatal(format!("no TLS handshake: {error}"))
                    .fix("Check that this port speaks HTTPS")
            }
            (_, ureq::Error::Io(error)) => Error::temporary(self.redact(&error.to_string())),
            _ => Error::temporary(self.redact(&error.to_string())),
        }
    }

    fn redact(&self, text: &str) -> String {
        self.secrets.iter().fold(text.to_owned(), |text, secret| secret.redact(&text))
    }

    /// Connects, and checks the certificate, without making a request. With a proxy, it can only
    /// check that the proxy is there.
    pub fn probe(&self) -> Result<()> {
        let Address { host, port, secure, .. } = self.address.clone();
        let (host, port, secure) = match self.agent.config().proxy() {
            Some(proxy) => (proxy.host().to_owned(), proxy.port(), false),
            None => (host, port, secure),
        };
        let tls = self.tls.clone();
        let timeout = self.timeout;
        let reach = move || -> Result<(), ureq::Error> {
            let mut socket = tcp::connect(&tcp::addresses(&host, port)?, timeout, timeout * 2)?;
            if secure {
                let name = ServerName::try_from(host).map_err(io::Error::other)?;
                rustls::ClientConnection::new(tls, name)?.complete_io(&mut socket)?;
            }
            Ok(())
        };
        watchdog::abandon_after(self.timeout, move || Ok(reach()))
            .and_then(|reached| reached.map_err(|error| self.transport_failure(&error)))
            .map_err(|error| match error.advice() {
                Some(_) => error,
                None => error.fix("Check the URL's host and port, and that its server is up"),
            })
    }
}

/// The delay in the `Retry-After` header, which is either a number of seconds or a date.
fn retry_after(response: &Response<Body>) -> Option<Duration> {
    let text = response.headers().get(header::RETRY_AFTER)?.to_str().ok()?.trim();
    let delay = text.parse().ok().map(Duration::from_secs).or_else(|| {
        let date = jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(text).ok()?;
        Some(Duration::from_micros((date.as_microsecond() - clock::now()).try_into().ok()?))
    });
    delay.map(|delay| delay.min(LONGEST_RETRY_AFTER))
}
