//! Refuses settings that contradict the stream's saved state, and so could lose changes.

use super::instance;
use crate::config::Config;
use crate::copy::PgCopy;
use crate::error::{Error, Result};
use crate::health::checks::routes::{refuse_forgotten_sink, refuse_missing_routes};
use crate::health::owner;
use crate::pipeline::{Goal, StreamOptions};
use crate::route::config::{RouteConfig, Target};
use crate::route::continuity::History;
use crate::source::slot;
use crate::state::position::Position;
use crate::state::{lock, record, routes};

/// The route that `--route` names, or the only one.
pub fn chosen_route<'a>(config: &'a Config, name: Option<&str>) -> Result<&'a RouteConfig> {
    choose(&config.routes, |route| &route.name, name)
}

fn choose<'a, T>(routes: &'a [T], name_of: fn(&T) -> &str, name: Option<&str>) -> Result<&'a T> {
    let cause = match (name, routes) {
        (None, [only]) => return Ok(only),
        (None, _) => "there are several routes".to_owned(),
        (Some(name), routes) => match routes.iter().find(|route| name_of(route) == name) {
            Some(route) => return Ok(route),
            None => format!("there is no route {name}"),
        },
    };
    let names: Vec<_> = routes.iter().map(name_of).collect();
    Err(Error::usage(cause).fix(format!("Name one with --route: {}", names.join(", "))))
}

/// The name of the route that is meant, for a command that needs none of the route's settings. With no
/// `[[route]]` in the settings, the stream's own routes count.
pub fn stream_route(config: &Config, name: Option<&str>) -> Result<String> {
    let known = routes::known(&config.stream.folder)?;
    let has_no_routes = matches!(&config.routes[..], [only] if only.name == routes::DEFAULT);
    if has_no_routes && !known.is_empty() {
        return choose(&known, String::as_str, name).cloned();
    }
    chosen_route(config, name).map(|route| route.name.clone())
}

/// As [`chosen_route`], but with no `name`, the only copy will do. Gives `None` for another kind of route.
pub fn chosen_copy<'a>(
    config: &'a Config,
    name: Option<&str>,
) -> Result<Option<(&'a RouteConfig, &'a PgCopy)>> {
    let copies = config.copies();
    let only = copies.keys().next().filter(|_| copies.len() == 1).map(String::as_str);
    let route = chosen_route(config, name.or(only))?;
    Ok(match &route.target {
        Target::Copy(copy) => Some((route, copy)),
        Target::Events(_) => None,
    })
}

/// Refuses settings that contradict a route's saved position. `only` limits this to one route.
pub fn check(config: &Config, only: Option<&str>, goal: &Goal) -> Result<()> {
    refuse_missing_routes(&config.stream.folder, &config.routes)?;
    for route in config.routes.iter().filter(|it| only.is_none_or(|only| only == it.name)) {
        let Some(saved) = record::read(&route.folder)? else { continue };
        refuse_forgotten_sink(route, &saved)?;
        if let Goal::Snapshot { .. } = goal {
            refuse_other_filter(route, &saved)?;
        }
    }
    Ok(())
}

/// For a command that stands in for `run`: refuses settings that choose other events.
pub fn check_like_last_run(config: &Config) -> Result<()> {
    for route in &config.routes {
        let last_run = record::read::<Position>(&route.folder)?.and_then(|saved| saved.last_run);
        if last_run.is_some_and(|last_run| last_run != route.choice) {
            let cause = format!("the route {} last ran with another filter", route.name);
            return Err(Error::usage(cause).fix("Start `walstep run`, or give its --config"));
        }
    }
    check(config, None, &Goal::CatchUp)
}

/// Refuses a source that is not the database which the state folder belongs to. Call this before
/// taking the lock or writing any state. `--accept-gap` hands the folder over to the new database.
pub fn refuse_other_database(Config { stream, routes, .. }: &Config) -> Result<()> {
    let StreamOptions { source, folder, .. } = stream;
    if owner::guest_folder(source, folder).is_none() {
        return Ok(());
    }
    if let Some(note) = lock::holder(folder)?.and_then(|holder| holder.note(folder)) {
        instance::check_source(folder, &note, source)?;
    }
    let (mut link, mut sql) = source.connect()?;
    let slot = slot::await_free(&mut sql, &source.slot)?;
    if routes.iter().any(|it| [it.accept_gap.stream, it.accept_gap.route].contains(&Some(slot))) {
        return Ok(());
    }
    owner::refuse_gap(&History::read(&mut link, slot)?, &owner::positions(folder))
}

/// Refuses a snapshot whose `--when`, `--rows` or `--outbox` is not the last `run`'s. A snapshot also
/// consumes the changes that wait in the slot, so any that it filters out would be lost.
fn refuse_other_filter(route: &RouteConfig, saved: &Position) -> Result<()> {
    let Some(last_run) = &saved.last_run else { return Ok(()) };
    let given = &route.choice;
    let (cause, flag) = if given.when.is_some() && given.when != last_run.when {
        ("--when is not the filter that `run` last used", "--when")
    } else if given.rows != last_run.rows {
        ("--rows is not the expression that `run` last used", "--rows")
    } else if last_run.outbox.is_some() && given.outbox != last_run.outbox {
        ("--outbox is not the prefix that `run` last used", "--outbox")
    } else {
        return Ok(());
    };
    Err(Error::usage(format!("{cause}, so the snapshot would drop changes that are still to come"))
        .fix(format!(
            "Give `snapshot` the same {flag} as `run`. To choose rows, use --table and --where"
        )))
}
