//! `status`: the health checks, with figures from the state folder and from the slot.

use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;

use super::report::{exit_code, say};
use crate::config::Settings;
use crate::error::Result;
use crate::health::evidence::{Asker, Evidence};
use crate::health::{Limits, checks};
use crate::lsn::Lsn;
use crate::source::Source;
use crate::source::slot::Slot;
use crate::state::position::Position;
use crate::state::status::{Load, Status};
use crate::state::{record, routes};
use crate::{clock, units, watchdog};

/// The JSON is a contract: fields may be added, and never changed.
#[derive(Serialize)]
struct Report {
    healthy: bool,
    running: bool,
    pid: Option<i32>,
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
    since_delivery: Option<Duration>,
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
    since_delivery: Option<Duration>,
    #[serde(skip)]
    needs_person: bool,
}

pub fn run(settings: &Settings, json: bool) -> Result<ExitCode> {
    let report = gather(settings)?;
    if json {
        say(serde_json::to_string(&report)
            .unwrap_or_default()
            .replace(|letter: char| letter.is_control(), " "));
    } else {
        print(&report);
    }
    Ok(exit_code(report.healthy))
}

/// What one pass through the health checks has shown.
struct Examined {
    problems: Vec<String>,
    pid: Option<i32>,
    status: Status,
    caught_up_at: Option<i64>,
    slot: Option<Arc<Slot>>,
}

/// A source that stops answering in the middle must not keep the rest from being told.
fn examine(source: &Source, folder: &Path, limits: Limits) -> Examined {
    let pass = {
        let source = source.clone();
        let folder = folder.to_owned();
        move |sql| {
            let mut evidence =
                Evidence::read(Asker::Status, &source, &folder, limits).with_connection(sql);
            Examined {
                problems: checks::of_stream(&mut evidence).filter_map(|it| it.sentence()).collect(),
                slot: evidence.slot(),
                pid: evidence.holder.ok().flatten(),
                status: evidence.status,
                caught_up_at: evidence.caught_up_at,
            }
        }
    };
    let whole = pass.clone();
    watchdog::abandon_after(source.timeout + watchdog::GRACE / 2, move || Ok(whole(None)))
        .unwrap_or_else(|error| pass(Some(Err(error))))
}

/// Those of the settings in their order, and then any other that the stream has. With no config
/// file, the settings have the default route whether or not the stream does.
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
    let source = settings.source()?;
    let folder = settings.folder()?;
    let Examined { problems, pid, status, caught_up_at, slot } =
        examine(&source, &folder, settings.limits()?);
    let names = route_names(settings, &folder, &status);
    let read = |name: &String| record::read(&routes::folder(&folder, name)).ok().flatten();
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
            since_delivery: position
                .as_ref()
                .and_then(|it| it.tally.last_delivery_at)
                .map(clock::since),
            needs_person: status.routes.get(name).is_some_and(|trouble| trouble.needs_person),
        }
    };
    let waited = status.waiting_since.map_or(Duration::ZERO, clock::since);
    Ok(Report {
        healthy: problems.is_empty(),
        running: pid.is_some(),
        pid,
        slot: source.slot,
        sink: positions.iter().flatten().next().map(|position| position.sink.clone()),
        confirmed_lsn: slot.as_ref().and_then(|slot| slot.confirmed),
        lag_bytes: slot.as_ref().map(|slot| slot.lag_bytes),
        lag_seconds: waited.as_millis() as f64 / 1000.0,
        behind_seconds: caught_up_at.map(|time| clock::since(time).as_secs()),
        retained_bytes: slot.as_ref().map(|slot| slot.retained_bytes),
        last_delivery_at: last_delivery_at.map(|time| format!("{:.6}", clock::display(time))),
        dead_lettered: tallies().map(|tally| tally.dead_lettered).sum(),
        last_error: status.last_error().map(str::to_owned),
        problems,
        routes: names.iter().zip(&positions).map(route).collect(),
        loads: if pid.is_some() { status.loads.clone() } else { Vec::new() },
        since_delivery: last_delivery_at.map(clock::since),
    })
}

fn print(report: &Report) {
    let line = |label: &str, text: String| say(format!("{label:<15}{text}"));
    say(if report.healthy { "healthy" } else { "UNHEALTHY" });
    report.problems.iter().for_each(|problem| say(format!("  {problem}")));
    line(
        "process",
        report.pid.map_or("not running".to_owned(), |pid| format!("running, pid {pid}")),
    );
    line(
        "slot",
        report.slot.clone()
            + &report.confirmed_lsn.map_or(String::new(), |lsn| format!(", confirmed at {lsn}")),
    );
    let has_routes = report.routes.iter().any(|route| route.name != routes::DEFAULT);
    if !has_routes {
        line("sink", report.sink.clone().unwrap_or_else(|| "none yet".to_owned()));
    }
    if let (Some(lag), Some(retained)) = (report.lag_bytes, report.retained_bytes) {
        let waited =
            Some(report.lag_seconds).filter(|&seconds| seconds > 0.0).map(Duration::from_secs_f64);
        let age = waited.map_or(String::new(), |waited| {
            format!(", the oldest commit {} ago", units::duration(waited))
        });
        line("behind", format!("{} of WAL{age}", units::size(lag)));
        line("WAL pinned", units::size(retained));
    }
    match report.behind_seconds {
        Some(0..=1) => line("caught up", "just now".to_owned()),
        Some(seconds) => line("caught up", ago(Some(Duration::from_secs(seconds)))),
        None => {}
    }
    line("last delivery", ago(report.since_delivery));
    if report.dead_lettered > 0 {
        line("dead letters", units::count(report.dead_lettered, "event"));
    }
    if has_routes {
        say("");
        print_routes(&report.routes);
    }
    for load in &report.loads {
        let route = if has_routes { format!(" (route {})", load.route) } else { String::new() };
        line("loading", format!("{load}{route}"));
    }
}

fn print_routes(routes: &[RouteReport]) {
    let heading = ["route", "sink", "state", "behind", "last delivery", "dead letters"];
    let cells = |route: &RouteReport| {
        let state = match (&route.last_error, route.delivered_lsn) {
            (Some(_), _) if route.needs_person => "NEEDS A PERSON",
            (Some(_), _) => "FAILING",
            (None, Some(_)) => "ok",
            (None, None) => "new",
        };
        [
            route.name.clone(),
            route.sink.clone().unwrap_or_else(|| "-".to_owned()),
            state.to_owned(),
            route.lag_bytes.map_or("-".to_owned(), units::size),
            ago(route.since_delivery),
            route.dead_lettered.to_string(),
        ]
    };
    let rows = std::iter::once(heading.map(str::to_owned)).chain(routes.iter().map(cells));
    let rows: Vec<_> = rows.collect();
    let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0) + 2;
    for row in &rows {
        let cells = row.iter().enumerate().map(|(at, cell)| format!("{cell:<0$}", width(at)));
        say(cells.collect::<String>().trim_end());
    }
}

fn ago(span: Option<Duration>) -> String {
    span.map_or("none yet".to_owned(), |span| format!("{} ago", units::duration(span)))
}
