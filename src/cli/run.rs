//! `run`, and the steps that `snapshot`, `verify` and `cutover` share with `run`.

use std::io::{self, IsTerminal};
use std::process::ExitCode;
use std::sync::Arc;

use clap::ArgMatches;

use super::reload::handover::{AcceptedReload, Handover};
use super::reload::service::{self, Service, SettingsInForce};
use super::{drop, guards, instance, refusal};
use crate::config::{Config, Settings};
use crate::error::{Kind, Result};
use crate::health::monitor::Monitor;
use crate::pipeline::{Goal, Pipeline, StreamOptions};
use crate::state::lock::{self, Note};

pub fn run(settings: &Settings, arguments: &ArgMatches, goal: Goal) -> Result<ExitCode> {
    let settings = &settings.clone().with_ca_files();
    let report = |error: &_| refusal::report(settings, error);
    let config = settings.config(goal != Goal::Follow).inspect_err(report)?;
    guards::refuse_other_database(&config).inspect_err(report)?;
    let StreamOptions { folder, source, .. } = &config.stream;
    let note = note(settings, &config, &goal);
    let Some(holder) = instance::lock_or_holder(folder, &note, source).inspect_err(report)? else {
        return match goal {
            Goal::Follow => follow(settings, arguments, config, None),
            _ => start(settings, config, None, goal)?().map(|()| ExitCode::SUCCESS),
        };
    };
    // Log only at a terminal: cron may start `run` every minute, and mails whatever is printed.
    if io::stderr().is_terminal() {
        log::info!("already running, as process {}", holder.pid);
    }
    Ok(if goal == Goal::Follow { ExitCode::SUCCESS } else { Kind::Temporary.exit_code().into() })
}

/// The start of a `run` that has reloaded, and so has the lock already.
pub fn resume(settings: &Settings, arguments: &ArgMatches, handover: Handover) -> Result<ExitCode> {
    let Handover { accepted, lock: descriptors, .. } = handover;
    let folder = settings.folder()?;
    let take_settings = || {
        let config = settings.config(false)?;
        lock::inherit(&folder, &note(settings, &config, &Goal::Follow), descriptors)?;
        accepted.dropped_route.iter().try_for_each(|route| drop::forget(&folder, route))?;
        Ok(config)
    };
    let config = take_settings().inspect_err(|error| {
        service::report_end(&folder, &accepted, error);
        refusal::report_under_lock(settings, folder.clone(), error);
    })?;
    follow(settings, arguments, config, Some(accepted))
}

fn note(settings: &Settings, config: &Config, goal: &Goal) -> Note {
    let reloads = *goal == Goal::Follow;
    Note {
        reloads: Some(reloads),
        watches_files: reloads && settings.files.can_change(),
        ..instance::note(settings, "run", None).serving(config.copies())
    }
}

/// Delivers until a stop or a reload. `reload` is set if a reload has led to this start.
fn follow(
    settings: &Settings,
    arguments: &ArgMatches,
    config: Config,
    reload: Option<AcceptedReload>,
) -> Result<ExitCode> {
    let folder = config.stream.folder.clone();
    let (listen, pending_changes) = (config.health.listen, config.health.pending_changes.clone());
    let (pipeline, monitor) =
        prepare(settings, config, None, Goal::Follow).inspect_err(|error| {
            reload.iter().for_each(|reload| service::report_end(&folder, reload, error));
        })?;
    let in_force =
        SettingsInForce { settings: settings.clone(), shared: pipeline.shared.clone(), listen };
    let service = Service::start(in_force, arguments.clone(), pending_changes, reload)?;
    monitor.finish(pipeline.run()).map(|()| ExitCode::SUCCESS).map_err(|end| service.finish(end))
}

/// Stops any `run`, and runs the pipeline for one route until `goal` is reached.
pub fn run_for_route(
    settings: &Settings,
    config: Config,
    command: &str,
    route: Option<&str>,
    goal: Goal,
) -> Result<()> {
    let route = guards::chosen_route(&config, route)?.name.clone();
    // Taking the lock stops a running `run`, so check first. `prepare` checks again under the lock.
    guards::check(&config, Some(&route), &goal)?;
    guards::refuse_other_database(&config)?;
    let note = instance::note(settings, command, Some(&route)).serving(config.copies());
    instance::take_over_as(&config.stream.folder, &note, &config.stream.source)?;
    start(settings, config, Some(&route), goal)?()
}

/// Starts the monitor, and gives the function that runs the pipeline. `only` limits both to one route.
/// The caller holds the lock.
pub fn start(
    settings: &Settings,
    config: Config,
    only: Option<&str>,
    goal: Goal,
) -> Result<impl FnOnce() -> Result<()> + Send + use<>> {
    let (pipeline, monitor) = prepare(settings, config, only, goal)?;
    Ok(move || monitor.finish(pipeline.run()))
}

fn prepare(
    settings: &Settings,
    config: Config,
    only: Option<&str>,
    goal: Goal,
) -> Result<(Pipeline, Arc<Monitor>)> {
    settings.ignored().iter().for_each(|problem| log::warn!("{problem}"));
    let folder = config.stream.folder.to_path_buf();
    build(config, only, goal).inspect_err(|error| {
        if only.is_none() {
            refusal::report_under_lock(settings, folder, error);
        }
    })
}

fn build(config: Config, only: Option<&str>, goal: Goal) -> Result<(Pipeline, Arc<Monitor>)> {
    guards::check(&config, only, &goal)?;
    let Config { stream, routes, health } = config;
    let pipeline = Pipeline::new(stream, routes, only, goal)?;
    let monitor = Monitor::start(pipeline.shared.clone(), health)?;
    Ok((pipeline, monitor))
}
