//! Prints the report of `walstep status` as plain text.

use std::time::Duration;

use super::report::{CutoverReport, Report, RouteReport};
use crate::cli::report::say;
use crate::runtime::{clock, units};
use crate::state::routes;

pub fn print(report: &Report) {
    let line = |label: &str, text: String| say(format!("{label:<15}{text}"));
    say(if report.healthy { "healthy" } else { "UNHEALTHY" });
    report.problems.iter().for_each(|problem| say(format!("  {problem}")));
    if let Some(CutoverReport { target, at, .. }) = &report.cutover {
        line("cutover", format!("the mirror {target} has taken over, at {at}"));
    }
    let process = match (report.pid, report.command.as_deref()) {
        (None, _) => "not running".to_owned(),
        (Some(pid), None | Some("run")) => format!("running, pid {pid}"),
        (Some(pid), Some(command)) => format!("running `walstep {command}`, pid {pid}"),
    };
    line("process", process);
    let confirmed = report.confirmed_lsn.map(|lsn| format!(", confirmed at {lsn}"));
    line("slot", report.slot.clone() + &confirmed.unwrap_or_default());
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
        _ if report.caught_up_at.is_some() => line("caught up", ago(report.caught_up_at)),
        _ => {}
    }
    line("last delivery", ago(report.delivered_at));
    if let Some(oldest) = report.routes.iter().filter_map(|route| route.verified_since).min() {
        line("verified", ago(Some(oldest)));
    }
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
            (None, _) if route.is_waiting => "HELD",
            (None, Some(_)) => "ok",
            (None, None) => "new",
        };
        [
            route.name.clone(),
            route.sink.clone().unwrap_or_else(|| "-".to_owned()),
            state.to_owned(),
            route.lag_bytes.map_or("-".to_owned(), units::size),
            ago(route.delivered_at),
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

fn ago(time: Option<i64>) -> String {
    match time {
        None => "none yet".to_owned(),
        Some(time) if clock::is_future(time) => "before the clock was set back".to_owned(),
        Some(time) => format!("{} ago", units::duration(clock::since(time))),
    }
}
