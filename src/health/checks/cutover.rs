//! Checks of what a cutover has left.

use crate::health::check::{Outcomes, failures, outcome};
use crate::health::evidence::{Caller, Evidence};
use crate::source::later_writes;
use crate::state::cutover;

/// Finds a cutover that has ended halfway, and so may have left the application paused.
pub fn unfinished(evidence: &mut Evidence<'_>) -> Outcomes {
    failures(cutover::abandoned(evidence.folder).unwrap_or_else(Some))
}

/// This decodes all WAL since the cutover, which is too much for a running process to repeat.
pub fn later_writes(evidence: &mut Evidence<'_>) -> Outcomes {
    let journal = evidence.taken_over().pop().filter(|_| evidence.caller != Caller::Run)?;
    let (source, drop) = (evidence.source, cutover::drop_command(evidence.folder, &journal.route));
    outcome(later_writes::require_none(evidence.sql()?, source, journal.position, &drop))
}
