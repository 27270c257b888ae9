//! The table of sink kinds. Other modules learn a kind's properties only from this table.

use std::time::Duration;

use super::contract::Sink;
use super::handler::{exec, pipe};
use super::options::SinkOptions;
use super::{file, ntfy, redis, stdout, webhook};
use crate::error::Result;

pub struct SinkKind {
    /// The name that the position record stores and `status` shows.
    pub name: &'static str,
    /// How this kind's addresses start. A prefix with no colon must be the whole address.
    pub prefixes: &'static [&'static str],
    pub example: &'static str,
    /// The settings that this kind takes, besides the settings of every route.
    pub settings: &'static [&'static str],
    pub default_batch: usize,
    pub largest_batch: usize,
    /// The default of `--sink-timeout`. With `None`, the default is `--timeout`.
    pub timeout: Option<Duration>,
    /// How often the route's position moves while there is nothing to deliver.
    pub idle_interval: Duration,
    pub position: Place,
    /// Several routes may share one address, although their positions are stored at that address.
    pub shareable: bool,
    /// The sink passes on the events' JSON, so `--format` matters.
    pub takes_json: bool,
    /// The sink logs each event, so the log needs no summary.
    pub logs_events: bool,
    /// The sink changes nothing that a running stream relies on, so a `replay` needs no lock.
    pub only_prints: bool,
    /// `None` for a Postgres copy, which takes rows instead of events and is not a [`Sink`].
    pub make: Option<MakeSink>,
}

/// Where a route's authoritative position is kept.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Place {
    StateFolder,
    /// In one atomic step with the data, which makes delivery exactly once.
    WithTheData,
}

type MakeSink = fn(SinkOptions) -> Result<Box<dyn Sink>>;

const HANDLER_TIMEOUT: Duration = Duration::from_secs(60);

const USUAL: SinkKind = SinkKind {
    name: "stdout",
    prefixes: &["stdout"],
    example: "stdout",
    settings: &[],
    default_batch: 1,
    largest_batch: usize::MAX,
    timeout: None,
    idle_interval: Duration::from_secs(1),
    position: Place::StateFolder,
    shareable: false,
    takes_json: true,
    logs_events: false,
    only_prints: false,
    make: Some(stdout::make),
};

/// The first kind is the default.
pub static KINDS: &[SinkKind] = &[
    SinkKind { only_prints: true, ..USUAL },
    SinkKind {
        name: "file",
        prefixes: &["file:"],
        example: "file:PATH",
        default_batch: 1000,
        position: Place::WithTheData,
        make: Some(file::make),
        ..USUAL
    },
    SinkKind {
        name: "webhook",
        prefixes: &["http:", "https:"],
        example: "https://host/path",
        settings: &["header", "secret", "max-body", "body", "per", "limit", "digest"],
        make: Some(webhook::make),
        ..USUAL
    },
    SinkKind {
        name: "ntfy",
        prefixes: &["ntfy+http:", "ntfy+https:"],
        example: "ntfy+https://host/topic",
        settings: &[
            "title", "message", "tags", "priority", "click", "topic", "token", "per", "limit",
            "digest",
        ],
        largest_batch: 1,
        takes_json: false,
        logs_events: true,
        make: Some(ntfy::make),
        ..USUAL
    },
    SinkKind {
        name: redis::NAME,
        prefixes: &["redis:", "rediss:"],
        example: "redis://host",
        settings: &["stream", "max-entries"],
        default_batch: 1000,
        position: Place::WithTheData,
        shareable: true,
        make: Some(redis::make),
        ..USUAL
    },
    SinkKind {
        name: "exec",
        prefixes: &["exec:"],
        example: "exec:COMMAND",
        timeout: Some(HANDLER_TIMEOUT),
        make: Some(exec::make),
        ..USUAL
    },
    SinkKind {
        name: "pipe",
        prefixes: &["pipe:"],
        example: "pipe:COMMAND",
        settings: &["max-body"],
        timeout: Some(HANDLER_TIMEOUT),
        make: Some(pipe::make),
        ..USUAL
    },
    SinkKind {
        name: "postgres",
        prefixes: &["postgres:", "postgresql:"],
        example: "postgres://user@host/database",
        settings: &["mirror", "verify-every", "verify-except"],
        // Each batch takes a round trip, however far away the copy is.
        default_batch: 5000,
        // Moving the position is a commit. If the copy is in the source's own cluster, that commit
        // makes WAL, which moves the position again.
        idle_interval: Duration::from_secs(10),
        position: Place::WithTheData,
        takes_json: false,
        make: None,
        ..USUAL
    },
];

impl SinkKind {
    pub fn of(address: &str) -> Option<&'static SinkKind> {
        let starts = |prefix: &&str| match address.split_at_checked(prefix.len()) {
            Some((start, rest)) if prefix.ends_with(':') => {
                start.eq_ignore_ascii_case(prefix) && !rest.is_empty()
            }
            _ => address == *prefix,
        };
        KINDS.iter().find(|kind| kind.prefixes.iter().any(starts))
    }

    pub fn takes_events(&self) -> bool {
        self.make.is_some()
    }
}
