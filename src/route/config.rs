//! The settings of a stream and of its routes, as `config/` hands them down.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use super::continuity::AcceptedGaps;
use super::message_numbers::MessageNumbers;
use crate::content::matching_rows::MatchingRows;
use crate::content::references::References;
use crate::copy::PgCopy;
use crate::error::{Error, Result};
use crate::format::lines::Format;
use crate::model::id::Tag;
use crate::protocol::lsn::Lsn;
use crate::sink::Sink;
use crate::sink::kinds::SinkKind;
use crate::source::Source;
use crate::state::limit::Limit;
use crate::state::paths::RelativePaths;
use crate::state::position::Choice;
use crate::state::{Storage, routes};
use crate::template::Template;

#[derive(Clone)]
pub struct StreamOptions {
    pub source: Source,
    /// The stream's own state folder.
    pub folder: Arc<Path>,
    pub storage: Storage,
    /// How long an outage is retried. `None` is forever.
    pub retry_for: Option<Duration>,
    /// For `walstep tail`: a route to a Postgres copy takes events too, instead of rows.
    pub preview: bool,
}

pub struct RouteConfig {
    pub name: String,
    /// The route's own state folder.
    pub folder: PathBuf,
    pub kind: &'static SinkKind,
    /// The settings name a sink. If they do not, `kind` is the default.
    pub sink_is_named: bool,
    pub target: Target,
    pub batch: usize,
    pub skip: Option<Lsn>,
    pub accept_gap: AcceptedGaps,
    /// `--when`, `--rows` and `--outbox`, in the form that the position record keeps.
    pub choice: Choice,
}

pub enum Target {
    Events(Box<EventsConfig>),
    Copy(Box<PgCopy>),
}

/// Takes rejected events as JSON lines, in place of the dead-letter file. The route goes on.
pub type OnRejection = Box<dyn Fn(&[u8], &Error) -> Result<()> + Send>;

pub struct EventsConfig {
    pub sink: Box<dyn Sink>,
    pub format: Format,
    pub when: Option<Arc<Template>>,
    pub rows: Option<MatchingRows>,
    /// `--whole-rows`, or `--rows`, which implies it.
    pub whole_rows: bool,
    pub outbox: Option<String>,
    pub dead_letter: Option<PathBuf>,
    pub paths: Arc<RelativePaths>,
    pub on_rejection: Option<OnRejection>,
    pub message_numbers: Option<Arc<MessageNumbers>>,
    pub limit: Option<Limit>,
    pub references: References,
}

impl Target {
    /// A backfill is meant to keep a receiver in step, and a receiver that gets no deletes falls out of step.
    pub fn backfill_warning(&self) -> Option<Error> {
        let Target::Events(events) = self else { return None };
        events.when.as_ref()?.never_holds_for_a_delete().then(|| {
            Error::usage(
                "--when reads `after`, which a delete lacks, so this route gets no deletes",
            )
            .fix("To have rows removed when they go or stop matching, use --rows 'row.…' instead")
        })
    }

    pub fn describe(&self) -> String {
        match self {
            Target::Events(events) => events.sink.describe(),
            Target::Copy(copy) => copy.describe(),
        }
    }
}

/// The tag (id prefix) that a route starts with. Each route has its own tag, or a receiver fed by
/// several routes would mistake a lagging route's events for repeats.
pub fn first_tag(system_id: u64, slot: &str, route: &str) -> Tag {
    match route {
        routes::DEFAULT => Tag::of(system_id, slot),
        _ => Tag::of(system_id, &format!("{slot}/{route}")),
    }
}
