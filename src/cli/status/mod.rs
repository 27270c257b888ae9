//! `status`: the health checks, with figures from the state folder and from the slot.

mod text;

use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;

use super::report::{exit_code, say};
use crate::config::Settings;
use crate::error::{Error, Result};
use crate::health::evidence::{Caller, Evidence};
use crate::health::{Limits, checks};
use crate::protocol::lsn::Lsn;
use crate::runtime::{clock, watchdog};
use crate::source::Source;
use crate::source::slot::Slot;
use crate::state::lock::Note;
use crate::state::position::Position;
use crate::state::status::{Load, Status};
use crate::state::{record, routes};

/// The JSON is a contract: fields may be added, and never changed.
#[derive(Default, Serialize)]
struct Report {
    healthy: bool,
    running: bool,
    pid: Option<i32>,
    command: Option<String>,
    slot: String,
    sink: Option<String>,
    confirmed_lsn: Option<Lsn>,
    lag_bytes: Option<u64>,
    lag_seconds: f64,
    behind_seconds: Option<u64>,
    retained_bytes: Option<u64>,
    last_delivery_at: Option<String>,
    dead_lettered: u64,
    last_error: Option<String>,
    problems: Vec<String>,
    routes: Vec<RouteReport>,
    loads: Vec<Load>,
    #[serde(skip)]
    delivered_at: Option<i64>,
    #[serde(skip)]
    caught_up_at: Option<i64>,
}

#[derive(Serialize)]
struct RouteReport {
    name: String,
    sink: Option<String>,
    delivered_lsn: Option<Lsn>,
    lag_bytes: Option<u64>,
    dead_lettered: u64,
    last_error: Option<String>,
    #[serde(skip)]
    delivered_at: Option<i64>,
    #[serde(skip)]
    needs_person: bool,
    #[serde(skip)]
    is_held: bool,
}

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

/// What one pass through the health checks has shown.
#[derive(Default)]
struct CheckResults {
    problems: Vec<String>,
    /// The state folder is another stream's, so nothing in it is reported.
    is_foreign: bool,
    pid: Option<i32>,
    note: Option<Note>,
    status: Status,
    caught_up_at: Option<i64>,
    slot: Option<Arc<Slot>>,
}

/// Runs the checks. If the source hangs, they run again without it, so that the rest is reported.
fn examine(
    source: &Source,
    folder: &Path,
    limits: Limits,
    mistake: Option<Error>,
) -> Result<CheckResults> {
    let pass = {
        let source = source.clone();
        let folder = folder.to_owned();
        move |sql| {
            let mut evidence =
                Evidence::read(Caller::Status, &source, &folder, limits)?.with_connection(sql);
            evidence.mistake = mistake;
            let findings: Vec<_> = checks::of_stream(&mut evidence).collect();
            let slot = evidence.slot();
            if let Some(foreign) =
                findings.iter().find(|it| it.check.subject == checks::FOLDER_SOURCE)
            {
                let problems = foreign.sentence().into_iter().collect();
                return Ok(CheckResults {
                    problems,
                    is_foreign: true,
                    slot,
                    ..CheckResults::default()
                });
            }
            Ok(CheckResults {
                problems: findings.iter().filter_map(|finding| finding.sentence()).collect(),
                is_foreign: false,
                pid: evidence.holder.ok().flatten(),
                note: evidence.note,
                status: evidence.status,
                caught_up_at: evidence.caught_up_at,
                slot,
            })
        }
    };
    let whole = pass.clone();
    watchdog::abandon_after(source.timeout + watchdog::GRACE / 2, move || whole(None))
        .or_else(|error| pass(Some(Err(error))))
}

/// The settings' routes in their order, and then any other route that the stream has. With no
/// config file, the settings have the default route whether or not the stream does.
fn route_names(settings: &Settings, folder: &Path, status: &Status) -> Vec<String> {
    let mut known = routes::known(folder);
    known.extend(status.routes.keys().cloned());
    let mut names: Vec<String> = settings.route_names().map(str::to_owned).collect();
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

fn gather(settings: &Settings) -> Result<Report> {
    let folder = settings.folder()?;
    if let Some(mistake) = &settings.mistake
        && (settings.is_source_in_doubt() || !settings.is_folder_certain())
    {
        return Err(mistake.clone());
    }
    let source = settings.source().map_err(|error| settings.mistake.clone().unwrap_or(error))?;
    let CheckResults { problems, is_foreign, pid, note, status, caught_up_at, slot } =
        examine(&source, &folder, settings.limits()?, settings.mistake_for_run(&folder))?;
    let names = route_names(settings, &folder, &status);
    let read = |name: &String| {
        record::read(&routes::folder(&folder, name)).ok().flatten().filter(|_| !is_foreign)
    };
    let positions: Vec<Option<Position>> = names.iter().map(read).collect();
    let tallies = || positions.iter().flatten().map(|position| &position.tally);
    let last_delivery_at = tallies().filter_map(|tally| tally.last_delivery_at).max();
    let wal_end = slot.as_ref().and_then(|slot| slot.wal_end());
    let route = |(name, position): (&String, &Option<Position>)| {
        let delivered_lsn = position.as_ref().map(|position| position.delivered);
        RouteReport {
            name: name.clone(),
            sink: position.as_ref().map(|position| position.sink.clone()),
            delivered_lsn,
            lag_bytes: wal_end.zip(delivered_lsn).map(|(end, lsn)| end.0.saturating_sub(lsn.0)),
            dead_lettered: position.as_ref().map_or(0, |position| position.tally.dead_lettered),
            last_error: status.routes.get(name).map(|trouble| trouble.error.clone()),
            delivered_at: position.as_ref().and_then(|it| it.tally.last_delivery_at),
            is_held: note.as_ref().is_some_and(|note| note.holds_up(name)),
            needs_person: status.routes.get(name).is_some_and(|trouble| trouble.needs_person),
        }
    };
    let waited = status.waiting_since.map_or(Duration::ZERO, clock::since);
    Ok(Report {
        healthy: problems.is_empty(),
        running: pid.is_some(),
        pid,
        command: note.as_ref().map(|note| note.command.clone()),
        slot: source.slot,
        sink: positions.iter().flatten().next().map(|position| position.sink.clone()),
        confirmed_lsn: slot.as_ref().and_then(|slot| slot.confirmed),
        lag_bytes: slot.as_ref().map(|slot| slot.lag_bytes),
        lag_seconds: waited.as_millis() as f64 / 1000.0,
        behind_seconds: caught_up_at
            .filter(|&time| !clock::is_future(time))
            .map(|time| clock::since(time).as_secs()),
        retained_bytes: slot.as_ref().map(|slot| slot.retained_bytes),
        last_delivery_at: last_delivery_at.map(|time| format!("{:.6}", clock::display(time))),
        dead_lettered: tallies().map(|tally| tally.dead_lettered).sum(),
        last_error: status.last_error().map(str::to_owned),
        problems,
        routes: names.iter().zip(&positions).map(route).collect(),
        loads: if pid.is_some() { status.loads.clone() } else { Vec::new() },
        delivered_at: last_delivery_at,
        caught_up_at,
    })
}
