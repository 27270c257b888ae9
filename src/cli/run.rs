//! `run`, and the steps that `snapshot`, `verify` and `cutover` share with `run`.

use std::io::{self, IsTerminal};
use std::process::ExitCode;
use std::sync::Arc;

use super::{guards, instance, refusal};
use crate::config::{Config, Settings};
use crate::error::{Kind, Result};
use crate::health::monitor::Monitor;
use crate::pipeline::{Goal, Pipeline, StreamOptions};

pub fn run(settings: &Settings, goal: Goal) -> Result<ExitCode> {
    let report = |error: &_| refusal::report(settings, error);
    let config = settings.config(goal != Goal::Follow).inspect_err(report)?;
    guards::refuse_other_database(&config).inspect_err(report)?;
    let StreamOptions { folder, source, .. } = &config.stream;
    let note = instance::note(settings, "run", None).serving(config.copies());
    let Some(holder) = instance::lock_or_holder(folder, &note, source).inspect_err(report)? else {
        return start(settings, config, None, goal)?().map(|()| ExitCode::SUCCESS);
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
    settings.ignored().iter().for_each(|problem| log::warn!("{problem}"));
    let folder = config.stream.folder.to_path_buf();
    let (pipeline, monitor) = prepare(config, only, goal).inspect_err(|error| {
        if only.is_none() {
            refusal::report_under_lock(settings, folder, error);
        }
    })?;
    Ok(move || monitor.finish(pipeline.run()))
}

fn prepare(config: Config, only: Option<&str>, goal: Goal) -> Result<(Pipeline, Arc<Monitor>)> {
    guards::check(&config, only, &goal)?;
    let Config { stream, routes, health } = config;
    let pipeline = Pipeline::new(stream, routes, only, goal)?;
    let monitor = Monitor::start(pipeline.shared.clone(), health)?;
    Ok((pipeline, monitor))
}
