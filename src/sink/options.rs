//! The settings that sinks are made from. Making a sink contacts no server.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::contract::Unit;
use crate::format::lines::Format;
use crate::net::http;
use crate::runtime::env::Env;
use crate::runtime::secret::Secret;
use crate::state::paths::RelativePaths;
use crate::template::Template;

pub struct SinkOptions {
    /// The value of `--sink`.
    pub address: Secret,
    pub route: String,
    /// The names of all routes of the stream.
    pub routes: Vec<String>,
    /// A hash of the settings that decide which events the route sends, and to which stream.
    pub settings_hash: u64,
    /// The route's own state folder.
    pub folder: PathBuf,
    pub paths: Arc<RelativePaths>,
    /// How long the sink may make no progress.
    pub timeout: Duration,
    /// How long a call in flight may go on after a request to stop.
    pub stop_within: Duration,
    /// The environment, without walstep's own settings and secrets.
    pub env: Env,
    pub ca_file: Option<PathBuf>,
    pub token: Option<Secret>,
    pub headers: Vec<Secret>,
    pub secret: Option<Secret>,
    pub max_body: u64,
    pub format: Format,
    pub stream: Option<Template>,
    pub max_entries: Option<u64>,
    pub title: Option<Template>,
    pub message: Option<Template>,
    pub tags: Option<Template>,
    pub priority: Option<Template>,
    pub click: Option<Template>,
    pub topic: Option<Template>,
    pub body: Option<Template>,
    /// Whether one notification or templated request covers an event or a transaction (`--per`).
    pub per: Unit,
    pub digest: Digest,
}

/// The template of the message that sums up the notifications that `--limit` has held back.
pub enum Digest {
    Text(Template),
    /// The template gives a webhook's whole body, not only the message's text.
    Body(Template),
}

impl SinkOptions {
    pub fn http(&self) -> http::HttpOptions<'_> {
        http::HttpOptions {
            timeout: self.timeout,
            ca_file: self.ca_file.as_deref(),
            env: &self.env,
        }
    }

    /// What follows the address's scheme and colon.
    pub fn after_scheme(&self) -> &str {
        self.address.expose().split_once(':').unwrap_or_default().1
    }
}
