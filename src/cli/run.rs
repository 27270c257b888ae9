//! `run` and `snapshot`.

use std::io::{self, IsTerminal};
use std::process::ExitCode;
use std::sync::Arc;

use super::guards;
use super::instance::{self, Claim};
use crate::config::{Config, Settings};
use crate::error::{Error, Kind, Result};
use crate::health::alert;
use crate::health::monitor::{self, Monitor};
use crate::model::comparison::Comparison;
use crate::pipeline::{Goal, Options, Pipeline};
use crate::retry::Retry;
use crate::route::destination::Purpose;
use crate::source::condition;
use crate::state::lock::{self, Lock};

pub fn run(settings: &Settings, goal: Goal) -> Result<ExitCode> {
    let config = settings.config(goal != Goal::Follow);
    let config = config.inspect_err(|error| alert_of_mistake(settings, error))?;
    match instance::claim(&config.stream.folder, "run", &config.stream.source)? {
        Claim::Ours(lock) => {
            keep(lock);
            pursue(settings, config, None, goal).map(|_| ExitCode::SUCCESS)
        }
        // Cron comes by every minute, and mails whatever is printed.
        Claim::Theirs(holder, _) => {
            if io::stderr().is_terminal() {
                log::info!("already running, as process {}", holder.pid);
            }
            Ok(match goal {
                Goal::Follow => ExitCode::SUCCESS,
                _ => Kind::Temporary.exit_code().into(),
            })
        }
    }
}

pub fn snapshot(
    settings: &Settings,
    route: Option<&str>,
    tables: Vec<String>,
    condition: Option<&str>,
) -> Result<ExitCode> {
    let config = settings.config(true)?;
    if let Some(condition) = condition {
        if !guards::chosen_route(&config, route)?.kind.takes_events() {
            return Err(Error::usage("a copy must hold every row, so it takes no --where")
                .fix("Leave it out, or use a row filter in the publication"));
        }
        let Options { source, retry_for, .. } = &config.stream;
        Retry::new(*retry_for).run(|| condition::check(source, &tables, condition))?;
    }
    let goal = Goal::Snapshot { tables, condition: condition.map(str::to_owned) };
    interrupt_for(settings, config, "snapshot", route, goal).map(|_| ExitCode::SUCCESS)
}

/// Pursues a goal for one route, in place of any running `run`.
pub fn interrupt_for(
    settings: &Settings,
    config: Config,
    command: &str,
    route: Option<&str>,
    goal: Goal,
) -> Result<Vec<Comparison>> {
    let route = guards::chosen_route(&config, route)?.name.clone();
    // Also before the lock, so that a mistake stops nobody.
    guards::check(&config, Some(&route), &goal)?;
    let stream = config.stream.clone();
    in_place_of_run(&stream, command, || pursue(settings, config, Some(&route), goal))
}

/// Takes the lock from any running `run`, and does the work of a command that ends.
pub fn in_place_of_run<T>(
    stream: &Options,
    command: &str,
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    keep(instance::take_over(&stream.folder, command, &stream.source)?);
    work()
}

/// The worker may outlive a stop that could not wait for it, so the lock ends with the process.
fn keep(lock: Lock) {
    std::mem::forget(lock);
}

/// The caller holds the lock.
pub fn pursue(
    settings: &Settings,
    config: Config,
    only: Option<&str>,
    goal: Goal,
) -> Result<Vec<Comparison>> {
    settings.ignored().iter().for_each(|problem| log::warn!("{problem}"));
    let is_run = goal.purpose() == Purpose::Run;
    let (pipeline, monitor) = prepare(config, only, goal).inspect_err(|error| {
        if is_run {
            alert_of_refusal(settings, error);
        }
    })?;
    monitor.finish(pipeline.run())
}

fn prepare(config: Config, only: Option<&str>, goal: Goal) -> Result<(Pipeline, Arc<Monitor>)> {
    guards::check(&config, only, &goal)?;
    let Config { stream, mut routes, health } = config;
    monitor::warn_of_routes(&stream, &mut routes, health.limits);
    let pipeline = Pipeline::new(stream, routes, only, goal)?;
    let monitor = Monitor::start(pipeline.shared(), health)?;
    Ok((pipeline, monitor))
}

/// Under cron, a mistake in the settings would stop the stream unseen. At a terminal, it is seen.
fn alert_of_refusal(settings: &Settings, error: &Error) {
    if let Some(options) = settings.alert_despite_mistakes()
        && !io::stderr().is_terminal()
    {
        alert::tell_of_refusal(options, settings.source().ok(), error);
    }
}

/// The same without the lock. A stream that is running has the settings that it read before.
pub fn alert_of_mistake(settings: &Settings, error: &Error) {
    let database = settings.source().map(|source| source.info.to_string()).unwrap_or_default();
    if let Some(options) = settings.alert_despite_mistakes()
        && let Ok(Some(_held)) = lock::try_take(&options.folder, "run", &database)
    {
        alert_of_refusal(settings, error);
    }
}
