//! Counts rejected events, and writes them to the dead-letter file if the settings allow that.

use std::cell::Cell;
use std::path::PathBuf;
use std::sync::Arc;

use super::config::OnRejection;
use super::dead_letter;
use super::view::RouteView;
use crate::error::{Error, Result};
use crate::model::id::Id;
use crate::pg::client::ByteWriter;
use crate::runtime::units;
use crate::state::position::Position;

/// This many rejections in a row point to a fault of the sink or the settings, not of the events.
const MOST_IN_A_ROW: u32 = 10;

pub struct Rejections {
    pub view: Arc<RouteView>,
    pub file: Option<PathBuf>,
    pub on_rejection: Option<OnRejection>,
    /// Only a delivery of one transaction is dead-lettered. A rejected batch is split first.
    pub is_single_transaction: bool,
    /// The delivery is a backfill's part that is split first, until one row is rejected alone.
    pub will_be_split: bool,
    /// This process has written a new dead letter, so later ones need no check for duplicates.
    pub skips_duplicate_check: Cell<bool>,
}

/// The events that one rejection is about.
pub struct Rejected<'a> {
    pub first: Id,
    pub count: u64,
    /// Writes the events' JSON lines. It may be called more than once.
    pub lines: &'a dyn Fn(ByteWriter<'_>) -> Result<()>,
}

impl Rejections {
    /// Makes one attempt to dead-letter the events, or gives `error` back if that is not allowed.
    /// `pass` moves the position past the events, in the same write that counts them.
    pub fn dead_letter(
        &self,
        events: &Rejected<'_>,
        error: &Error,
        pass: impl FnOnce(&mut Position),
    ) -> Result<()> {
        if let Some(on_rejection) = &self.on_rejection {
            (events.lines)(&mut |lines| on_rejection(lines, error))?;
            return self.view.record(false, pass);
        }
        let Rejections { view, file: Some(path), is_single_transaction: true, .. } = self else {
            return Err(error.clone());
        };
        if self.will_be_split && events.count > 1 {
            return Err(error.clone());
        }
        let in_a_row = view.position.read(|position| position.tally.rejections_in_a_row);
        if in_a_row.unwrap_or(0) + 1 >= MOST_IN_A_ROW {
            return Err(error
                .clone()
                .context(format!("{MOST_IN_A_ROW} rejections in a row, too many to dead-letter")));
        }
        let unless_written = (!self.skips_duplicate_check.get()).then_some(events.first);
        let was_known = dead_letter::append(path, &view.name, error, unless_written, events.lines)?;
        self.skips_duplicate_check.set(!was_known);
        view.counts.failures.add(1);
        log::warn!(
            "dead-lettered {}, from {}, to {}: {}",
            units::count(events.count, "event"),
            events.first,
            path.display(),
            error.cause()
        );
        view.record(false, |position| {
            position.tally.rejections_in_a_row += 1;
            position.tally.dead_lettered += events.count;
            pass(position);
        })
    }
}
