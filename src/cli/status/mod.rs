//! `status`: the health checks, with figures from the state folder and from the slot.

mod report;
mod text;

use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use super::report::{exit_code, say};
use crate::config::Settings;
use crate::error::Result;
use crate::health::checks;
use crate::health::evidence::{Caller, Evidence};
use crate::runtime::{clock, watchdog};
use crate::state::comparisons::Comparisons;
use crate::state::position::Position;
use crate::state::status::{Load, Status};
use crate::state::{backfill, record, routes};
use report::{CutoverReport, Report, RouteReport};

pub fn run(settings: &Settings, json: bool) -> Result<ExitCode> {
    let report = gather(settings);
    match &report {
        Ok(report) if json => print_json(report),
        Ok(report) => text::print(report),
        // A program reads only stdout, so the JSON must also report a mistake in the settings.
        Err(error) if json => print_json(&Report {
            slot: settings.slot().unwrap_or_default(),
            problems: vec![error.to_string()],
            ..Report::default()
        }),
        Err(_) => {}
    }
    report.map(|report| exit_code(report.healthy))
}

fn print_json(report: &Report) {
    let json = serde_json::to_string(report).unwrap_or_default();
    say(json.replace(|letter: char| letter.is_control(), " "));
}

/// Runs the checks. If the source hangs, runs them again without the source, to report the rest.
fn gather(settings: &Settings) -> Result<Report> {
    let folder = settings.folder()?;
    if let Some(mistake) = &settings.mistake
        && (settings.is_source_in_doubt() || !settings.is_folder_certain())
    {
        return Err(mistake.clone());
    }
    let source = settings.source().map_err(|error| settings.mistake.clone().unwrap_or(error))?;
    let patience = source.timeout + watchdog::GRACE / 2;
    let limits = settings.limits()?;
    let mistake = settings.mistake_for_run(&folder);
    let pending_changes = super::reload::pending_changes(&folder);
    let configured = settings.route_names().map(str::to_owned).collect();
    let check = move |sql| {
        let mut evidence = Evidence::read(Caller::Status, &source, &folder, limits)?;
        evidence.sql = sql;
        evidence.mistake = mistake;
        evidence.pending_changes = pending_changes;
        Ok(report(evidence, configured))
    };
    let with_source = check.clone();
    watchdog::abandon_after(patience, move || with_source(None))
        .or_else(|error| check(Some(Err(error))))
}

/// The configured routes in order, then any other route in the state folder. Settings without a
/// `[[route]]` always list the default route, which is left out if the folder has only others.
fn route_names(evidence: &Evidence<'_>, mut names: Vec<String>) -> Vec<String> {
    let mut known = routes::known(evidence.folder).unwrap_or_default();
    known.extend(evidence.status.routes.keys().cloned());
    if names == [routes::DEFAULT] && !known.is_empty() {
        names.clear();
    }
    for name in known {
        if !names.contains(&name) {
            names.push(name);
        }
    }
    names
}

/// A running process says only why a backfill fails. How far it has got is in the state folder.
fn add_backfills(loads: &mut Vec<Load>, folder: &Path, route: &str) {
    let mut unfinished = backfill::unfinished(folder, route);
    if let Some(first) = unfinished.first_mut() {
        first.error = loads.extract_if(.., |load| load.route == route).find_map(|load| load.error);
    }
    loads.append(&mut unfinished);
}

fn report(mut evidence: Evidence<'_>, configured: Vec<String>) -> Report {
    let mut findings: Vec<_> = checks::of_stream(&mut evidence).collect();
    let slot = evidence.slot();
    // If the state folder is another stream's, nothing in the folder is reported.
    let is_foreign = findings.iter().any(|it| it.check.subject == checks::FOLDER_SOURCE);
    if is_foreign {
        findings.retain(|it| it.check.subject == checks::FOLDER_SOURCE);
        evidence =
            Evidence::own(evidence.source, evidence.folder, evidence.limits, Status::default());
    }
    let problems: Vec<_> = findings.iter().filter_map(|finding| finding.sentence()).collect();
    let names = route_names(&evidence, configured);
    let cutover =
        evidence.taken_over().pop().filter(|_| !is_foreign).map(|journal| CutoverReport {
            at: format!("{:.0}", clock::display(journal.since)),
            route: journal.route,
            target: journal.target,
        });
    let Evidence { source, folder, holder, note, status, caught_up_at, .. } = evidence;
    let pid = holder.ok().flatten().filter(|_| !is_foreign);
    let wal_end = slot.as_ref().and_then(|slot| slot.wal_end());
    let route = |name: String| {
        let position = record::read(&routes::folder(folder, &name)).ok().flatten();
        let position: Option<Position> = position.filter(|_| !is_foreign);
        let delivered_lsn = position.as_ref().map(|position| position.delivered);
        let comparisons =
            Comparisons::read(&routes::folder(folder, &name)).ok().filter(|_| !is_foreign);
        let verified_since = comparisons.and_then(|record| record.verified_at());
        RouteReport {
            verified_at: verified_since.map(|time| format!("{:.6}", clock::display(time))),
            verified_since,
            delivered_lsn,
            lag_bytes: wal_end.zip(delivered_lsn).map(|(end, lsn)| end.0.saturating_sub(lsn.0)),
            dead_lettered: position.as_ref().map_or(0, |position| position.tally.dead_lettered),
            delivered_at: position.as_ref().and_then(|it| it.tally.last_delivery_at),
            sink: position.map(|position| position.sink),
            last_error: status.routes.get(&name).map(|trouble| trouble.error.clone()),
            needs_person: status.routes.get(&name).is_some_and(|trouble| trouble.needs_person),
            is_waiting: note.as_ref().is_some_and(|note| note.holds_up(&name)),
            name,
        }
    };
    let mut loads = if pid.is_some() { status.loads.clone() } else { Vec::new() };
    for name in names.iter().filter(|_| !is_foreign) {
        add_backfills(&mut loads, folder, name);
    }
    let routes: Vec<_> = names.into_iter().map(route).collect();
    let delivered_at = routes.iter().filter_map(|route| route.delivered_at).max();
    let waited = status.waiting_since.map_or(Duration::ZERO, clock::since);
    Report {
        healthy: problems.is_empty(),
        running: pid.is_some(),
        pid,
        command: note.map(|note| note.command),
        slot: source.slot.clone(),
        sink: routes.iter().find_map(|route| route.sink.clone()),
        confirmed_lsn: slot.as_ref().and_then(|slot| slot.confirmed),
        lag_bytes: slot.as_ref().map(|slot| slot.lag_bytes),
        lag_seconds: waited.as_millis() as f64 / 1000.0,
        behind_seconds: caught_up_at
            .filter(|&time| !clock::is_future(time))
            .map(|time| clock::since(time).as_secs()),
        retained_bytes: slot.as_ref().map(|slot| slot.retained_bytes),
        last_delivery_at: delivered_at.map(|time| format!("{:.6}", clock::display(time))),
        dead_lettered: routes.iter().map(|route| route.dead_lettered).sum(),
        last_error: status.last_error().map(str::to_owned),
        problems,
        routes,
        loads,
        cutover,
        delivered_at,
        caught_up_at,
    }
}
