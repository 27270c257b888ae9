//! Checks of the process that holds the state folder's lock, and of whether a next one could start.

use std::time::Duration;

use crate::error::Error;
use crate::health::check::{Outcomes, failures, outcome};
use crate::health::evidence::{Caller, Evidence};
use crate::health::owner::{self, SEPARATE_STREAMS};
use crate::runtime::units;
use crate::state::record::Record;
use crate::state::routes;
use crate::state::status::Status;

/// A process writes a heartbeat each second. After this long without one, it counts as frozen.
const LONGEST_SILENCE: Duration = Duration::from_secs(10);
/// With no `--max-delay`, the next `run --once` is overdue after this many times the usual pause
/// between runs, but never sooner than [`SHORTEST_OVERDUE`].
const PAUSES_UNTIL_OVERDUE: u32 = 3;
const SHORTEST_OVERDUE: Duration = Duration::from_secs(600);

/// Checks that the state folder belongs to this source. With nothing running, `run` and `doctor`
/// skip this, and report another database's folder as lost changes, which `--accept-gap` excuses.
pub fn folder_source(evidence: &mut Evidence<'_>) -> Outcomes {
    let applies_to_caller = match evidence.caller {
        Caller::Status => true,
        Caller::Doctor => evidence.is_running(),
        Caller::Run => false,
    };
    let folder = applies_to_caller.then_some(evidence.folder)?;
    if owner::is_folder_of(evidence.sql()?, folder).ok()?? {
        return None;
    }
    let cause = format!(
        "the state in {} is of another source than {}",
        folder.display(),
        evidence.source.info
    );
    failures([Error::fatal(cause).fix(format!(
        "{SEPARATE_STREAMS}. If this source has replaced the other, `walstep run` says how to go on"
    ))])
}

/// Checks that the lock's holder reads this source, even if it reaches it at another address.
pub fn holder_source(evidence: &mut Evidence<'_>) -> Outcomes {
    let Evidence { source, folder, .. } = *evidence;
    let note = evidence.note.clone().filter(|note| !owner::has_same_address(note, source))?;
    if folder_source(evidence).is_some() {
        return None;
    }
    outcome(owner::check_holder(Ok(evidence.sql()?), source, folder, &note))
}

/// Reports a mistake in the settings, unless the last run has recorded that mistake already.
pub fn settings(evidence: &mut Evidence<'_>) -> Outcomes {
    let recorded = evidence.status.run_error.as_deref().unwrap_or_default();
    let mistake = evidence.mistake.clone().filter(|mistake| !recorded.contains(mistake.cause()));
    let context = if evidence.is_running() {
        "The process keeps the settings that it has, but its next start will fail"
    } else {
        "`walstep run` cannot start"
    };
    failures(mistake.map(|mistake| mistake.context(context)))
}

/// Finds settings that wait for a reload.
pub fn settings_in_force(evidence: &mut Evidence<'_>) -> Outcomes {
    match (evidence.pending_changes.clone(), evidence.caller) {
        (Some(changes), _) => failures([changes]),
        // The log says when the files agree again.
        (None, Caller::Run) => outcome(Ok(())),
        (None, Caller::Status | Caller::Doctor) => None,
    }
}

/// Finds a process that has stopped writing its state files, which would still say all is well.
pub fn heartbeat(evidence: &mut Evidence<'_>) -> Outcomes {
    let (Caller::Status, Ok(Some(pid))) = (evidence.caller, &evidence.holder) else {
        return None;
    };
    let note_of_run = evidence.note.as_ref().filter(|note| note.command == "run");
    let is_silent = note_of_run.and_then(|note| note.started).is_some_and(|started| {
        !evidence
            .record
            .heartbeat
            .iter()
            .chain([&started])
            .any(|sign| sign.is_within(LONGEST_SILENCE))
    });
    if !is_silent && evidence.folder.join(Status::FILE).exists() {
        return None;
    }
    let cause = format!("process {pid} is not reporting: it is frozen, or cannot write its state");
    let fix = "Check the state folder's disk. If this lasts, end the process with `kill -9`, which \
               loses nothing";
    failures([Error::temporary(cause).fix(fix)])
}

/// Finds the routes that get no changes while another command has taken the place of `run`.
pub fn waiting_routes(evidence: &mut Evidence<'_>) -> Outcomes {
    let note = evidence.note.as_ref()?;
    let mut routes = routes::known(evidence.folder).ok()?;
    routes.retain(|route| note.holds_up(route));
    let waiting = match routes.as_slice() {
        [] => return None,
        [only] if only == routes::DEFAULT => "no change is delivered".to_owned(),
        [only] => format!("the route {only} gets no change"),
        several => format!("the routes {} get no change", several.join(", ")),
    };
    let cause = format!("`walstep {}` is at work, and {waiting} until it ends", note.command);
    failures([Error::temporary(cause).fix("Wait for it, or end it with `walstep stop`")])
}

/// Finds that whatever started `run --once` has stopped doing so.
pub fn next_run(evidence: &mut Evidence<'_>) -> Outcomes {
    let span = |micros: i64| Duration::from_micros(micros.try_into().unwrap_or(0));
    let idle = span(evidence.record.idle_for()?);
    let usual = span(evidence.record.pause.unwrap_or(0));
    let is_overdue = idle > SHORTEST_OVERDUE.max(usual * PAUSES_UNTIL_OVERDUE);
    if !is_overdue || !evidence.is_between_runs() || evidence.limits.max_delay.is_some() {
        return None;
    }
    let cause = format!("walstep is not running, and last ran {} ago", units::duration(idle));
    failures([Error::fatal(cause).fix(
        "Check that something starts `walstep run`. If so long a pause is meant, give --max-delay",
    )])
}

/// Between two runs of `--once`, checks that a source at another address is the very server that
/// was read, and not a clone of it.
pub fn same_server(evidence: &mut Evidence<'_>) -> Outcomes {
    let given = evidence.source.info.to_string();
    let read = evidence.record.source.clone().filter(|read| *read != given)?;
    let started_at = evidence.record.server_started_at.filter(|_| evidence.is_between_runs())?;
    if owner::server_started_at(evidence.sql()?).ok()? == started_at {
        return None;
    }
    let cause = format!("the last run read {read}, and nothing shows that source to be {given}");
    failures([Error::fatal(cause).fix(format!(
        "{SEPARATE_STREAMS}. If both are one database, spell --source as `run` does"
    ))])
}

/// While no `run --once` is at work, finds changes lost from the slot, which would fail the next.
pub fn no_gap(evidence: &mut Evidence<'_>) -> Outcomes {
    if !evidence.is_between_runs() || folder_source(evidence).is_some() {
        return None;
    }
    let saved = owner::positions(evidence.folder);
    let history = evidence.history()?;
    // A run that has started meanwhile may have moved the slot and the positions.
    if !evidence.is_still_free() || saved != owner::positions(evidence.folder) {
        return None;
    }
    outcome(owner::refuse_gap(&history, &saved))
}
