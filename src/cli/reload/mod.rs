//! `reload`: a running `run` takes new settings, in the same process and under the same lock.
//!
//! ```text
//! asker ──request──▶ service ──▶ trial ──▶ stop, as for a signal ──▶ handover ──exec──▶ run
//!   ▲                              │ refused                                            │ in force
//!   └──────────────────────────────┴────────────────────────────────────────────────────┘
//! ```
//!
//! The process executes its own program again, so every setting takes effect by the one path that a
//! start takes, and no thread, however stuck, outlives the old settings. A crash at any point is a
//! crash of `run`. This file is the asker's side.

pub mod handover;
pub mod service;
mod trial;

use std::path::Path;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use super::instance;
use super::report::say;
use crate::config::Settings;
use crate::error::{Error, Result};
use crate::runtime::wait::poll_until;
use crate::runtime::{shutdown, units};
use crate::state::lock::{self, Note};
use crate::state::requests::{Answer, Ask, Posted, ReloadOrder, WHOLE_STREAM};
use crate::state::routes;

/// A process looks for requests ten times a second, and at once says that it has seen one.
const LONGEST_SILENCE: Duration = Duration::from_secs(10);
/// Beyond the trial and the calls in flight, each of which has its own bound.
const LONGEST_RELOAD: Duration = Duration::from_secs(600);
/// How long `status` waits for the process to compare its settings.
const LONGEST_COMPARISON: Duration = Duration::from_secs(1);

pub fn run(settings: &Settings) -> Result<ExitCode> {
    let folder = settings.folder()?;
    if let Some(mistake) = settings.mistake.clone().filter(|_| !settings.is_folder_certain()) {
        return Err(mistake);
    }
    let Some(note) = await_run(settings, &folder)? else {
        return check_for_next_run(settings, &folder).map(|()| ExitCode::SUCCESS);
    };
    ask(settings, &folder, &note, None)?;
    say(format!("Process {} has reloaded its settings.", note.pid));
    Ok(ExitCode::SUCCESS)
}

/// Has the holder of the lock reload, and first forget `dropped_route`.
pub fn ask(
    settings: &Settings,
    folder: &Path,
    holder: &Note,
    dropped_route: Option<&str>,
) -> Result<()> {
    instance::check_is_meant(settings, folder, holder)?;
    let order = ReloadOrder {
        config: settings.config_file_id.clone(),
        dropped_route: dropped_route.map(str::to_owned),
        given: if dropped_route.is_none() { settings.given() } else { Vec::new() },
    };
    let request = Posted::new(folder, WHOLE_STREAM, Ask::Reload(order))?;
    let pid = holder.pid;
    let started = Instant::now();
    let warnings = poll_until(LONGEST_RELOAD, || {
        shutdown::check()?;
        // In this order, a process that has ended has written its last answer.
        let is_running =
            lock::holder(folder)?.is_some_and(|it| it.pid as u32 == pid || it.pid <= 0);
        match request.answer()? {
            Some(Answer::InForce { warnings }) => Ok(Some(warnings)),
            Some(Answer::Failed(failure)) => Err(failure.into()),
            _ if !is_running => {
                Err(Error::temporary(format!("process {pid} has ended before it had reloaded"))
                    .fix("The next `walstep run` reads the settings anew"))
            }
            Some(Answer::Awaited { progress: None, .. }) if started.elapsed() > LONGEST_SILENCE => {
                Err(Error::temporary(format!("process {pid} does not answer, and seems frozen"))
                    .fix(format!("`kill -9 {pid}` is safe, and loses nothing")))
            }
            _ => Ok(None),
        }
    })?;
    let warnings = warnings.ok_or_else(|| {
        let waited = units::duration(LONGEST_RELOAD);
        Error::temporary(format!("process {pid} has not reloaded in {waited}"))
            .fix("`walstep status` shows when the settings are in force")
    })?;
    warnings.iter().for_each(|warning| log::warn!("{warning}"));
    Ok(())
}

/// Asks a running `run` whether its files still give the settings in force. Only that process can
/// tell: it may read files that the asker cannot, and no secret or digest of one has to be stored.
/// A process that cannot answer fails other checks.
pub fn pending_changes(folder: &Path) -> Option<Error> {
    lock::holder(folder).ok()??.note(folder).filter(|note| note.watches_files)?;
    let request = Posted::new(folder, WHOLE_STREAM, Ask::CompareSettings).ok()?;
    let is_final = |answer: &Answer| !matches!(answer, Answer::Awaited { .. });
    match poll_until(LONGEST_COMPARISON, || request.answer().map(|it| it.filter(is_final))) {
        Ok(Some(Answer::Failed(changes))) => Some(changes.into()),
        _ => None,
    }
}

/// Gives the note of the `run` that holds the lock, or `None` once the lock is free. Any other
/// holder, such as `run --once`, keeps its settings to its end, and gets `--retry-for` to reach it.
fn await_run(settings: &Settings, folder: &Path) -> Result<Option<Note>> {
    let mut at_work = String::new();
    let patience = settings.retry_for(true).unwrap_or_default().unwrap_or(LONGEST_RELOAD);
    let found = poll_until(patience, || {
        shutdown::check()?;
        let Some(holder) = lock::holder(folder)? else { return Ok(Some(None)) };
        let pid = holder.pid;
        // A holder in another container has another pid there.
        let note = if pid > 0 { holder.note(folder) } else { lock::last_note(folder) };
        let command = match note {
            Some(note) if note.reloads == Some(true) => return Ok(Some(Some(note))),
            Some(Note { reloads: None, command, .. }) if command == "run" => {
                let cause = format!("process {pid} is of an earlier release, which cannot reload");
                return Err(Error::fatal(cause).fix("Run `walstep stop`, and start it again"));
            }
            Some(note) if note.command == "run" => "walstep run --once".to_owned(),
            Some(note) => format!("walstep {}", note.command),
            None => "walstep".to_owned(),
        };
        if at_work.is_empty() {
            settings.config(false)?;
            log::info!("waiting for `{command}`, which keeps the settings that it started with");
        }
        at_work = format!("`{command}` is at work, as process {pid}, and cannot reload");
        Ok(None)
    })?;
    found.ok_or_else(|| {
        Error::temporary(at_work).fix("The next `walstep run` after it reads the settings anew")
    })
}

/// With no process, no old setting is in force, and all that is left to do is the check.
fn check_for_next_run(settings: &Settings, folder: &Path) -> Result<()> {
    settings.mistake.clone().map_or(Ok(()), Err)?;
    if routes::known(folder)?.is_empty() {
        return Err(Error::usage(format!("no stream has run on {}", folder.display())).fix(
            "Check --slot and --state-dir, which a reload cannot change. A new stream is started \
             by `walstep run`",
        ));
    }
    trial::run(settings, None, None)?.iter().for_each(|warning| log::warn!("{warning}"));
    say(format!(
        "Nothing is running on {}. The settings are sound, and the next `walstep run` takes them.",
        folder.display()
    ));
    Ok(())
}
