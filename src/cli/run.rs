//! `run`, and the steps that `snapshot`, `verify` and `cutover` share with `run`.

use std::io::{self, IsTerminal};
use std::process::ExitCode;
use std::sync::Arc;

use super::{guards, instance, refusal};
use crate::config::{Config, Settings};
use crate::error::{Kind, Result};
use crate::health::monitor::Monitor;
use crate::model::comparison::Comparison;
use crate::pipeline::{Goal, Pipeline, StreamOptions};

pub fn run(settings: &Settings, goal: Goal) -> Result<ExitCode> {
    let report = |error: &_| refusal::report(settings, error);
    let config = settings.config(goal != Goal::Follow).inspect_err(report)?;
    guards::refuse_other_database(&config).inspect_err(report)?;
    let StreamOptions { folder, source, .. } = &config.stream;
    let note = instance::note(settings, "run", None);
    let Some(holder) = instance::lock_or_holder(folder, &note, source).inspect_err(report)? else {
        return run_pipeline(settings, config, None, goal).map(|_| ExitCode::SUCCESS);
    };
    // Log only at a terminal: cron may start `run` every minute, and mails whatever is printed.
    if io::stderr().is_terminal() {
        log::info!("already running, as process {}", holder.pid);
    }
    Ok(if goal == Goal::Follow { ExitCode::SUCCESS } else { Kind::Temporary.exit_code().into() })
}

/// Stops any `run`, and runs the pipeline for one route until `goal` is reached.
pub fn run_for_route(
    settings: &Settings,
    config: Config,
    command: &str,
    route: Option<&str>,
    goal: Goal,
) -> Result<Vec<Comparison>> {
    let route = guards::chosen_route(&config, route)?.name.clone();
    // Taking the lock stops a running `run`, so check first. `prepare` checks again under the lock.
    guards::check(&config, Some(&route), &goal)?;
    guards::refuse_other_database(&config)?;
    take_over_for(settings, &config.stream, command, &route)?;
    run_pipeline(settings, config, Some(&route), goal)
}

/// Takes the lock from any running `run`, for a command that reads the stream for one route.
pub fn take_over_for(
    settings: &Settings,
    stream: &StreamOptions,
    command: &str,
    route: &str,
) -> Result<()> {
    let note = instance::note(settings, command, Some(route));
    instance::take_over_as(&stream.folder, &note, &stream.source)
}

/// Runs the pipeline and its monitor. `only` limits them to one route. The caller holds the lock.
pub fn run_pipeline(
    settings: &Settings,
    config: Config,
    only: Option<&str>,
    goal: Goal,
) -> Result<Vec<Comparison>> {
    settings.ignored().iter().for_each(|problem| log::warn!("{problem}"));
    let folder = config.stream.folder.to_path_buf();
    let (pipeline, monitor) = prepare(config, only, goal).inspect_err(|error| {
        if only.is_none() {
            refusal::report_under_lock(settings, folder, error);
        }
    })?;
    monitor.finish(pipeline.run())
}

fn prepare(config: Config, only: Option<&str>, goal: Goal) -> Result<(Pipeline, Arc<Monitor>)> {
    guards::check(&config, only, &goal)?;
    let Config { stream, routes, health } = config;
    let pipeline = Pipeline::new(stream, routes, only, goal)?;
    let monitor = Monitor::start(pipeline.shared.clone(), health)?;
    Ok((pipeline, monitor))
}
