//! `replay`: sends the events of a file to one route again.

use std::fs::Metadata;
use std::path::Path;
use std::process::ExitCode;

use super::{guards, instance};
use crate::config::{Config, Settings};
use crate::error::{Error, Kind, Result};
use crate::format::lines::Format;
use crate::pg::quote;
use crate::replay::{Input, Replay};
use crate::route::config::{EventsConfig, RouteConfig, Target};
use crate::runtime::shutdown;
use crate::sink::Unit;
use crate::sink::file_id::FileId;
use crate::state;

pub fn run(settings: &Settings, route: Option<&str>, file: &str) -> Result<ExitCode> {
    match replay(settings, route, file) {
        // A replay cannot resume, so a stop by a signal or a closed pipe is a failure.
        Err(error) if error.kind() == Kind::Stopped => Err(shutdown::unfinished("replay")),
        outcome => outcome.map(|()| ExitCode::SUCCESS),
    }
}

fn replay(settings: &Settings, route: Option<&str>, file: &str) -> Result<()> {
    let config = settings.config_to_replay()?;
    let name = guards::chosen_route(&config, route)?.name.clone();
    let Config { stream, mut routes, .. } = config;
    let route = routes.remove(routes.iter().position(|it| it.name == name).unwrap_or(0));

    // Taking the lock stops a running `run`, so check everything first.
    let input = Input::open(Path::new(file), &stream.folder)?;
    let format = check_route(&route, file, &input.metadata()?)?;
    let replay = Replay::new(input, &route, !routes.is_empty(), format)?;
    if replay.is_empty() {
        log::info!("{file} holds no events");
        return Ok(());
    }

    if !route.kind.only_prints {
        instance::take_over(&stream.folder, "replay", &stream.source)?;
    }
    settings.ignored().iter().for_each(|problem| log::warn!("{problem}"));
    state::create_folder(&route.folder)?;
    replay.run(&stream, route)
}

/// Refuses a route that cannot take this file. Gives the format that the file must have.
fn check_route(route: &RouteConfig, file: &str, input: &Metadata) -> Result<Format> {
    let Target::Events(events) = &route.target else {
        let cause = "a copy takes no replay, since old events would overwrite its rows";
        return Err(
            Error::usage(cause).fix("Load a table anew with `walstep snapshot --table NAME`")
        );
    };
    if events.format != Format::Walstep {
        check_debezium_route(events)?;
    }
    let is_input = |other: FileId| Some(other) == FileId::of(input);
    if events.sink.file().is_some_and(is_input) {
        return Err(Error::usage(format!("{file} is also the sink, and would get its own events"))
            .fix("Name another --sink"));
    }
    if let Some(path) = &events.dead_letter
        && FileId::at(path).is_some_and(is_input)
    {
        let current = path.display().to_string();
        let mut numbered = (1..).map(|number| format!("{current}.{number}"));
        let aside = numbered.find(|name| !Path::new(name).exists()).unwrap_or_default();
        let [current, aside] = [current, aside].map(|name| quote::shell_word(&name));
        let cause =
            format!("{file} is also the file for dead letters, and would get its own events");
        return Err(Error::usage(cause).fix(format!(
            "Set it aside with `mv {current} {aside}` and replay that, or name another \
             --dead-letter"
        )));
    }
    Ok(events.format)
}

/// Refuses a Debezium-format route that needs more than a file of Debezium records can give: values
/// for `--when` in walstep's own form, or each record's key.
fn check_debezium_route(events: &EventsConfig) -> Result<()> {
    if events.when.as_ref().is_some_and(|when| when.uses.has_values()) {
        let cause = "--when reads values, which a Debezium record has in another form";
        return Err(
            Error::usage(cause).fix("Replay the file with settings that have no such --when")
        );
    }
    if events.rows.is_some() {
        let cause = "--rows needs each row's key and values, which a Debezium record lacks or has \
                     in another form";
        return Err(Error::usage(cause).fix("Replay the file with settings that have no --rows"));
    }
    if events.sink.unit() == Unit::Entry {
        let cause = "this sink stores each record with its key, which the file lacks";
        return Err(Error::usage(cause)
            .fix("Send the rows as they are now, with `walstep snapshot --table T --where SQL`"));
    }
    Ok(())
}
