//! What a route is told after each connect to the source.

use super::continuity::History;
use crate::model::wanted_tables::WantedTables;
use crate::source::Source;

pub struct Opening {
    /// The source's settings, limited to the server that the replication connection reached.
    pub source: Source,
    pub history: History,
    /// The tables that `walstep snapshot` asks for.
    pub requested: WantedTables,
    pub goal: Goal,
}

/// What the stream is read for.
#[derive(Clone, PartialEq, Eq)]
pub enum Goal {
    Follow,
    /// Deliver what was committed before the start.
    CatchUp,
    /// Deliver the rows of these tables, which are spelt as the user typed them. An empty list
    /// stands for all tables. The condition is `--where`.
    Snapshot {
        tables: Vec<String>,
        condition: Option<String>,
    },
    /// Deliver until no request of another command, or of this one, is left.
    Serve,
}

impl Goal {
    /// The `--where` of a snapshot.
    pub fn condition(&self) -> Option<&str> {
        match self {
            Goal::Snapshot { condition, .. } => condition.as_deref(),
            Goal::Follow | Goal::CatchUp | Goal::Serve => None,
        }
    }

    /// Whether the command is `walstep run`, with or without `--once`.
    pub fn is_run(&self) -> bool {
        matches!(self, Goal::Follow | Goal::CatchUp)
    }
}
