//! How a run ended: what `status` is told, and what advice the error gets.

use super::{Goal, Shared};
use crate::error::{Error, Kind, Result};
use crate::runtime::{shutdown, units, watchdog};
use crate::source::{Source, slot};

/// Leaves the outcome for `status`, and adds advice and the slot's pinned WAL to an error.
pub fn conclude<T>(shared: &Shared, outcome: Result<T>) -> Result<T> {
    let error = match outcome.and_then(|result| shared.finish_snapshot().map(|()| result)) {
        Ok(result) => {
            shared.status.record_success(shared.is_a_whole_once());
            return Ok(result);
        }
        Err(error) if is_cut_short(shared, &error) => error.with_kind(Kind::GaveUp),
        Err(error) => error,
    };
    let source = &shared.options.source;
    if error.kind() == Kind::Stopped {
        shared.status.record_stop();
        if shutdown::requested() && !shutdown::is_for_reload() {
            log::info!("stopped{}", pinned_wal(source));
        }
        return Err(error);
    }
    shared.show(Some(&error));
    if error.kind() == Kind::Usage {
        return Err(error);
    }
    let advice = error
        .advice()
        .unwrap_or("Nothing undelivered was acknowledged, so it is safe to run again");
    let fix = format!("{advice}{}", pinned_wal(source));
    Err(error.fix(fix))
}

/// Whether the reader of stdout has gone before a finite command, such as `--once`, was done.
fn is_cut_short(shared: &Shared, error: &Error) -> bool {
    error.kind() == Kind::Stopped && !shutdown::requested() && shared.goal != Goal::Follow
}

/// Every stop says how much WAL the slot pins, since an unread slot fills the source's disk.
fn pinned_wal(source: &Source) -> String {
    let asked = source.clone();
    let is_late = shutdown::overdue(source.timeout);
    let patience = if is_late { watchdog::GRACE / 8 } else { source.timeout.min(watchdog::GRACE) };
    match watchdog::abandon_after(patience, move || slot::find(&mut asked.sql()?, &asked.slot)) {
        Ok(Some(slot)) if !slot.lost => format!(
            " (the slot {} pins {} of WAL until a run resumes)",
            source.slot,
            units::size(slot.retained_bytes)
        ),
        _ => String::new(),
    }
}
