//! What `tail` has to show, whether in a pipe or on a terminal.

use crate::error::Error;
use crate::model::id::Id;
use crate::route::config::{RouteConfig, Target};
use crate::sink::{Subject, Unit};

pub struct RouteLabel {
    /// `None` if the stream has only the default route.
    pub name: Option<String>,
    /// The route has one result for a whole transaction, and none for each row.
    pub is_per_transaction: bool,
}

impl RouteLabel {
    pub fn of(route: &RouteConfig, is_named: bool) -> Self {
        let is_per_transaction =
            matches!(&route.target, Target::Events(it) if it.sink.unit() == Unit::Transaction);
        RouteLabel { name: is_named.then(|| route.name.clone()), is_per_transaction }
    }
}

/// Some events to show, and what `run` would do with them.
pub struct Item<'a> {
    pub route: usize,
    pub events: Events<'a>,
    pub outcome: Outcome,
}

pub enum Events<'a> {
    /// JSON, each line with its newline.
    Lines(&'a [u8]),
    /// One notification for a whole transaction, or the digest of what `--limit` held back.
    Counted { first: Id, count: u64, subject: &'a Subject<'a> },
}

#[derive(Clone)]
pub enum Outcome {
    /// The events would be sent unchanged, with no template.
    AsItIs,
    /// The JSON that the sink's templates give.
    Rendered(Vec<u8>),
    Rejected(Error),
}

impl Outcome {
    pub fn size(&self) -> usize {
        match self {
            Outcome::AsItIs => 0,
            Outcome::Rendered(json) => json.len(),
            Outcome::Rejected(error) => error.cause().len(),
        }
    }
}

pub fn each_line(lines: &[u8]) -> impl Iterator<Item = &[u8]> {
    lines.split(|&byte| byte == b'\n').filter(|line| !line.is_empty())
}
