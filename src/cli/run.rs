//! `run` and `snapshot`.

use std::io::{self, IsTerminal};
use std::process::ExitCode;

use super::delivery;
use super::instance::{self, Claim};
use crate::config::values::Settings;
use crate::copy::verify::Comparison;
use crate::error::{Kind, Result};
use crate::pipeline::{self, Goal, Options};
use crate::sink::Sink;
use crate::state::lock::Lock;
use crate::state::record;

pub fn run(settings: &Settings, goal: &Goal) -> Result<ExitCode> {
    let (options, sink) = delivery::build(settings, settings.retry_for(*goal != Goal::Follow)?)?;
    match instance::claim(&options.folder, "run", &options.source)? {
        Claim::Ours(lock) => pursue(settings, lock, options, sink, goal).map(|_| ExitCode::SUCCESS),
        // Cron comes by every minute, and mails whatever is printed.
        Claim::Theirs(holder, _) => {
            if io::stderr().is_terminal() {
                log::info!("already running, as process {}", holder.pid);
            }
            Ok(if *goal == Goal::Follow {
                ExitCode::SUCCESS
            } else {
                Kind::Temporary.exit_code().into()
            })
        }
    }
}

pub fn snapshot(settings: &Settings, tables: Vec<String>) -> Result<ExitCode> {
    interrupt_for(settings, "snapshot", &Goal::Snapshot(tables)).map(|_| ExitCode::SUCCESS)
}

/// Pursues a goal in place of any running `run`.
pub fn interrupt_for(settings: &Settings, command: &str, goal: &Goal) -> Result<Vec<Comparison>> {
    let (options, sink) = delivery::build(settings, settings.retry_for(true)?)?;
    // Also before the lock, so that a mistake stops nobody.
    delivery::refuse_forgotten_sink(settings, record::read(&options.folder)?.as_ref())?;
    let lock = instance::take_over(&options.folder, command, &options.source)?;
    pursue(settings, lock, options, sink, goal).inspect_err(|error| {
        if error.kind() == Kind::Stopped && crate::shutdown::requested() {
            log::warn!("`walstep {command}` was stopped before it had finished");
        }
    })
}

fn pursue(
    settings: &Settings,
    lock: Lock,
    options: Options,
    sink: Box<dyn Sink>,
    goal: &Goal,
) -> Result<Vec<Comparison>> {
    delivery::refuse_forgotten_sink(settings, record::read(&options.folder)?.as_ref())?;
    // The worker may outlive a stop that could not wait for it, so the lock ends with the process.
    std::mem::forget(lock);
    pipeline::run(options, sink, goal)
}
