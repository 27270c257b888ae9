//! What a pipeline is to do, and what its threads have in common.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use crate::error::{Error, Result};
use crate::retry::lease::Lease;
use crate::route::destination::Purpose;
use crate::route::view::View;
use crate::source::link::Link;
use crate::source::{Source, slot};
use crate::state::status::StatusFile;

/// The settings of the stream as a whole.
#[derive(Clone)]
pub struct Options {
    pub source: Source,
    /// The stream's own state folder.
    pub folder: Arc<Path>,
    /// `None` is forever.
    pub retry_for: Option<Duration>,
    /// Each link reads a temporary copy of the slot, so nothing is consumed.
    pub preview: bool,
}

impl Options {
    /// The slot that this link reads.
    pub fn slot_of(&self, link: &Link) -> String {
        if self.preview { slot::name_of_copy(link) } else { self.source.slot.clone() }
    }
}

#[derive(Clone, PartialEq, Eq)]
pub enum Goal {
    Follow,
    /// Deliver what was committed before the start.
    CatchUp,
    /// Of these tables, as the user typed them, or of all. The condition is `--where`.
    Snapshot {
        tables: Vec<String>,
        condition: Option<String>,
    },
    Verify,
}

impl Goal {
    pub fn purpose(&self) -> Purpose {
        match self {
            Goal::Follow | Goal::CatchUp => Purpose::Run,
            Goal::Snapshot { .. } => Purpose::Snapshot,
            Goal::Verify => Purpose::Verify,
        }
    }
}

pub struct Shared {
    pub options: Options,
    pub goal: Goal,
    pub status: Arc<StatusFile>,
    pub routes: Vec<Arc<View>>,
    pub lease: Arc<Lease>,
}

impl Shared {
    /// Tells `status` why the stream is being started again or has ended, or that it runs.
    pub fn show(&self, error: Option<&Error>) {
        self.status.update(|status| status.set_run_error(error));
    }

    /// Comes before each ACK, or a power cut would leave the slot ahead of a record: a false gap.
    pub fn sync_positions(&self) -> Result<()> {
        self.routes.iter().try_for_each(|route| route.position.sync())
    }
}
