//! `backfill`: leaves a request for a route's rows, which `run` then delivers beside the stream.

use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use super::asking::{self, Patience};
use super::report::say;
use super::{guards, instance, run};
use crate::config::{Config, Settings};
use crate::error::{Error, Result};
use crate::health::owner;
use crate::pipeline::{Goal, StreamOptions};
use crate::runtime::log_scope::LIVE;
use crate::runtime::retry::Retry;
use crate::runtime::{shutdown, units};
use crate::sink::kinds;
use crate::source::backfill::check_changes_name_rows;
use crate::source::{Source, condition, publication, rows, slot};
use crate::state::position::Position;
use crate::state::requests::{self, Ask, BackfillOrder, BackfillState, OpenBackfill, Posted};
use crate::state::{backfill, lock, record, routes, status};

const BETWEEN_LOOKS: Duration = Duration::from_millis(100);

pub struct Flags<'a> {
    pub route: Option<&'a str>,
    pub tables: Vec<String>,
    pub condition: Option<&'a str>,
    pub wait: bool,
}

pub fn run(settings: &Settings, flags: &Flags<'_>) -> Result<ExitCode> {
    let config = settings.config(true)?;
    let StreamOptions { source, folder, retry_for, .. } = &config.stream;
    let route = guards::stream_route(&config, flags.route)?;
    refuse_copy(&config, &route)?;
    let order = Retry::new(*retry_for).run(|| order(source, folder, flags))?;
    let configured = config.routes.iter().find(|it| it.name == route);
    if let Some(warning) = configured.and_then(|it| it.target.backfill_warning()) {
        log::warn!("{warning}");
    }
    let tables = match order.tables.as_slice() {
        [(_, only)] => only.to_string(),
        tables => units::count(tables.len() as u64, "table"),
    };
    let earlier = requests::backfills(folder, &route).into_iter().rfind(|(_, it)| *it == order);
    let earlier = earlier.map(|(request, _)| OpenBackfill::of(request)).transpose()?.flatten();
    let request = match earlier {
        None => Posted::new(folder, &route, Ask::Backfill(order))?.leave()?,
        Some(request) => {
            log::warn!(
                "this backfill was asked for before, and goes on where it stands; to start it \
                 over, give it up with --cancel first"
            );
            request
        }
    };
    if flags.wait {
        wait(settings, &config, &route, request)?;
        log::info!("the route {route} has the rows of {tables}");
    } else {
        let next = match lock::holder(folder)? {
            Some(_) => "`walstep status` shows how far it has got",
            None => "The next `walstep run` delivers them",
        };
        say(format!("Asked for the rows of {tables}. {next}."));
    }
    Ok(ExitCode::SUCCESS)
}

/// `backfill --cancel`
pub fn cancel(settings: &Settings, route: Option<&str>) -> Result<ExitCode> {
    let config = settings.config(true)?;
    let StreamOptions { source, folder, .. } = &config.stream;
    let unfinished = requests::backfills(folder, &guards::stream_route(&config, route)?);
    if unfinished.is_empty() {
        say("No backfill is unfinished.");
        return Ok(ExitCode::SUCCESS);
    }
    owner::check_folder_if_reachable(source, folder)?;
    unfinished.iter().try_for_each(|(request, _)| request.remove())?;
    say("Gave up the backfill. Its receiver keeps the rows that it got, and lacks the rest.");
    Ok(ExitCode::SUCCESS)
}

/// The settings of `run` may be its flags, so the route's last sink counts if ours name none.
fn refuse_copy(config: &Config, name: &str) -> Result<()> {
    let named = config.routes.iter().find(|route| route.name == name && route.sink_is_named);
    let saved = record::read::<Position>(&routes::folder(&config.stream.folder, name))?;
    let last = saved.and_then(|saved| kinds::KINDS.iter().find(|kind| kind.name == saved.sink));
    if named.map(|route| route.kind).or(last).is_none_or(|kind| kind.takes_events()) {
        return Ok(());
    }
    Err(Error::usage("a copy loads its tables by itself, so it takes no backfill")
        .fix("To make it equal to its source, run `walstep verify --repair`"))
}

/// Finds the tables, and whatever would keep `run` from reading them.
fn order(source: &Source, folder: &Path, flags: &Flags<'_>) -> Result<BackfillOrder> {
    let sql = &mut source.sql()?;
    owner::check_folder(sql, source, folder)?;
    publication::require(sql, &source.publication)?;
    slot::require(sql, &source.slot)?;
    let mut tables = publication::tables(sql, &source.publication)?;
    let named = publication::resolve_published(sql, &tables, &flags.tables)?;
    tables.retain(|table| named.is_empty() || named.contains(&table.name));
    rows::check_readable(source, sql, &tables)?;
    tables.iter().try_for_each(|table| check_changes_name_rows(sql, source, table))?;
    if let Some(condition) = flags.condition {
        condition::check(source, &flags.tables, condition)?;
    }
    Ok(BackfillOrder {
        tables: tables.into_iter().map(|table| (table.oid, table.name)).collect(),
        condition: flags.condition.map(str::to_owned),
    })
}

/// Follows the request to its end. While no process holds the stream, this process acts as `run --once`.
fn wait(
    settings: &Settings,
    config: &Config,
    route: &str,
    mut request: OpenBackfill,
) -> Result<()> {
    let StreamOptions { source, folder, retry_for, .. } = &config.stream;
    let note = instance::note(settings, "run", None).serving(config.copies());
    let mut patience = Patience::new(*retry_for);
    while request.state()? == BackfillState::Unfinished {
        if lock::holder(folder)?.is_none() {
            guards::check_like_last_run(config)
                .map_err(|error| error.context("no `walstep run` is there to do the backfill"))?;
        }
        let Some(holder) = instance::lock_or_holder(folder, &note, source)? else {
            run::start(settings, settings.config(true)?, None, Goal::CatchUp)?()?;
            break;
        };
        if let Some(stored) =
            status::stored(folder).routes.remove(route).filter(|it| it.needs_person)
        {
            return Err(Error::fatal(stored.error));
        }
        let trouble = holder.note(folder).map(|note| asking::trouble(folder, route, &note));
        patience.note(trouble.transpose()?.flatten()).map_err(|error| {
            error.fix("The request stays. `walstep status` shows how it goes on")
        })?;
        if let Some(load) = backfill::unfinished(folder, route).first() {
            log::info!(target: LIVE, "{load}");
        }
        shutdown::sleep(BETWEEN_LOOKS)?;
    }
    if request.state()? == BackfillState::Finished {
        return Ok(());
    }
    Err(Error::fatal("the backfill was cancelled").fix("To start it anew, run this again"))
}
