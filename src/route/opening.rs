//! What a route is told after each connect to the source.

use super::continuity::History;
use crate::model::id::Tag;
use crate::model::reload::Reload;
use crate::sink::Stream;
use crate::source::Source;

pub struct Opening {
    /// Narrowed to the server that the link has reached.
    pub source: Source,
    pub history: History,
    /// The tables that `snapshot` asks for.
    pub requested: Reload,
    pub purpose: Purpose,
}

/// The command that reads the stream.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Run,
    Snapshot,
    Verify,
}

impl Opening {
    /// What the sink of a route is told, if that route has a saved position.
    pub fn stream(&self, tag: Tag) -> Stream {
        Stream {
            origin: self.history.origin.clone(),
            slot: self.source.slot.clone(),
            tag,
            replay: false,
            is_new_route: false,
        }
    }
}
