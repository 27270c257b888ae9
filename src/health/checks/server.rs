//! Checks of the source's server, and of the slot.

use crate::error::{Error, Kind, SqlState};
use crate::health::check::{Outcomes, failures, outcome};
use crate::health::evidence::Evidence;
use crate::runtime::units;
use crate::source::slot::await_free;

/// Words an error of the source for `status`.
pub fn unusable(error: &Error) -> String {
    match error.kind() {
        Kind::Fatal => format!("The source cannot be used: {error}"),
        _ => format!("The source is unreachable: {error}"),
    }
}

pub fn replication_login(evidence: &mut Evidence<'_>) -> Outcomes {
    let running = evidence.is_running();
    match evidence.try_link()? {
        // The running instance may be using the last of `max_wal_senders`.
        Err(error) if running && error.sqlstate() == Some(&SqlState::TOO_MANY_CONNECTIONS) => None,
        link => outcome(link),
    }
}

pub fn no_other_reader(evidence: &mut Evidence<'_>) -> Outcomes {
    evidence.slot().filter(|_| !evidence.is_running())?;
    let name = &evidence.source.slot;
    outcome(await_free(evidence.sql()?, name))
}

pub fn awaited_standbys(evidence: &mut Evidence<'_>) -> Outcomes {
    outcome(evidence.slot().filter(|slot| slot.failover)?.check_standbys())
}

pub fn failover(evidence: &mut Evidence<'_>) -> Outcomes {
    evidence.slot().filter(|slot| slot.failover)?;
    outcome(evidence.facts()?.check_standbys_keep_up())
}

pub fn lag(evidence: &mut Evidence<'_>) -> Outcomes {
    let lag = evidence.slot()?.lag_bytes;
    let limit = evidence.limits.max_lag;
    if lag <= limit {
        return outcome(Ok(()));
    }
    let cause = format!(
        "{} of WAL is unacknowledged, more than --max-lag ({})",
        units::size(lag),
        units::size(limit)
    );
    failures([Error::fatal(cause).fix(how_to_catch_up(evidence))])
}

/// Fails once half of what `max_slot_wal_keep_size` allows is used, which leaves time to act.
pub fn room_for_wal(evidence: &mut Evidence<'_>) -> Outcomes {
    let slot = evidence.slot()?;
    let left = slot.safe_bytes?;
    if left >= slot.retained_bytes {
        return outcome(Ok(()));
    }
    let cause = format!(
        "the slot keeps {} of WAL, and after {} more the server gives it up, with every change \
         that is not delivered",
        units::size(slot.retained_bytes),
        units::size(left)
    );
    // The slot also keeps delivered WAL, from the start of the oldest open write transaction.
    let fix = if evidence.is_running() && slot.lag_bytes < slot.retained_bytes / 2 {
        "Most of that is delivered, so look in pg_stat_activity for a write transaction that has \
         long been open"
    } else {
        how_to_catch_up(evidence)
    };
    let fix = format!("{fix}. To gain time, raise max_slot_wal_keep_size");
    failures([Error::fatal(cause).fix(fix)])
}

fn how_to_catch_up(evidence: &Evidence<'_>) -> &'static str {
    if evidence.is_running() {
        "Fix the sink, or raise --batch if the sink is only slow"
    } else {
        "Start `walstep run`, or if this stream is over, run `walstep drop --yes`"
    }
}
