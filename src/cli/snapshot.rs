//! `snapshot`, and `snapshot --cancel`, which gives up an unfinished snapshot.

use std::process::ExitCode;

use super::report::say;
use super::{guards, run};
use crate::config::Settings;
use crate::error::{Error, Result};
use crate::health::owner;
use crate::pipeline::{Goal, StreamOptions};
use crate::runtime::retry::Retry;
use crate::source::condition;
use crate::state::{lock, routes, snapshots};

pub fn run(
    settings: &Settings,
    route: Option<&str>,
    tables: Vec<String>,
    condition: Option<&str>,
) -> Result<ExitCode> {
    let config = settings.config(true)?;
    if let Some(condition) = condition {
        if !guards::chosen_route(&config, route)?.kind.takes_events() {
            return Err(Error::usage("a copy must hold every row, so it takes no --where").fix(
                "Leave out --where, or give the publication a row filter on columns of the replica \
                 identity",
            ));
        }
        let StreamOptions { source, retry_for, .. } = &config.stream;
        Retry::new(*retry_for).run(|| condition::check(source, &tables, condition))?;
    }
    let goal = Goal::Snapshot { tables, condition: condition.map(str::to_owned) };
    run::run_for_route(settings, config, "snapshot", route, goal).map(|()| ExitCode::SUCCESS)
}

/// `snapshot --cancel`. `run` may go on, since only `snapshot` writes the list of snapshots.
pub fn cancel(settings: &Settings, route: Option<&str>) -> Result<ExitCode> {
    let folder = settings.folder()?;
    let note = lock::holder(&folder)?.and_then(|holder| holder.note(&folder));
    if let Some(note) = note.filter(|note| note.command == "snapshot") {
        let cause = format!("`walstep snapshot` is at work, as process {}", note.pid);
        return Err(Error::temporary(cause).fix("End it with `walstep stop`, and run this again"));
    }
    let known = routes::known(&folder)?;
    let name = match (route, known.as_slice()) {
        (None, [only]) => only,
        (route, _) => route.unwrap_or(routes::DEFAULT),
    };
    if !known.is_empty() && !known.iter().any(|known| known == name) {
        return Err(Error::usage(format!("this stream has no route {name}"))
            .fix(format!("Name one with --route: {}", known.join(", "))));
    }
    let of_route = routes::folder(&folder, name);
    if known.is_empty() || snapshots::unfinished(&of_route).is_ok_and(|all| all.is_empty()) {
        say("No snapshot is unfinished.");
        return Ok(ExitCode::SUCCESS);
    }
    if let Ok(source) = settings.source() {
        owner::check_folder_if_reachable(&source, &folder)?;
    }
    snapshots::forget(&of_route)?;
    say("Gave up the snapshot. Its receiver keeps the rows that it got, and lacks the rest.");
    Ok(ExitCode::SUCCESS)
}
