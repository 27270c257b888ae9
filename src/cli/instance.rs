//! Dealing with another process that holds the stream's lock, and the `stop` command.

use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use super::report::say;
use crate::config::Settings;
use crate::error::{Error, Result};
use crate::health::owner;
use crate::runtime::wait::wait_until;
use crate::runtime::watchdog::GRACE;
use crate::runtime::{shutdown, units};
use crate::source::Source;
use crate::state::lock::{self, Holder, Note};

/// The description of this process that is written into the lock file.
pub fn note(settings: &Settings, command: &str, route: Option<&str>) -> Note {
    let source = settings.source().map(|source| source.info.to_string());
    Note {
        route: route.map(str::to_owned),
        config: settings.config_file_id.clone(),
        excluded: Some(settings.excluded_columns()),
        ..Note::new(command, source.unwrap_or_default())
    }
}

/// Takes the lock and gives `None`, or gives its holder. Fails if the holder reads another source.
pub fn lock_or_holder(folder: &Path, ours: &Note, source: &Source) -> Result<Option<Holder>> {
    loop {
        if let Some(lock) = lock::try_take(folder, ours)? {
            lock.keep();
            return Ok(None);
        }
        // If the holder has just ended, the lock is free again.
        let Some(holder) = lock::holder(folder)? else { continue };
        holder.note(folder).map_or(Ok(()), |note| check_source(folder, &note, source))?;
        return Ok(Some(holder));
    }
}

/// Fails if the lock's holder reads another source. A holder with an empty source is a `run` that
/// holds the lock only to record why it could not start.
pub fn check_source(folder: &Path, holder: &Note, source: &Source) -> Result<()> {
    if holder.source.is_empty() || owner::has_same_address(holder, source) {
        return Ok(());
    }
    let mut sql = source.sql();
    owner::check_holder(sql.as_mut().map_err(|error| error.clone()), source, folder, holder)
}

/// Takes the lock from a running `run`, for a command that does not read the stream.
pub fn take_over(folder: &Path, command: &str, source: &Source) -> Result<()> {
    take_over_as(folder, &Note::new(command, source.info.to_string()), source)
}

/// Stops any `run` and takes the lock. Tries five times, since cron may start a new `run` first.
pub fn take_over_as(folder: &Path, ours: &Note, source: &Source) -> Result<()> {
    for _ in 0..5 {
        let Some(holder) = lock_or_holder(folder, ours, source)? else { return Ok(()) };
        let pid = holder.pid;
        if let Some(note) = holder.note(folder).filter(|note| note.command != "run") {
            let cause = format!("`walstep {}` is at work, as process {pid}", note.command);
            return Err(Error::temporary(cause).fix("Wait for it, or end it with `walstep stop`"));
        }
        log::info!(
            "asking the running instance (process {pid}) to stop; start it again afterwards, \
             unless cron does"
        );
        stop_holder(folder, &holder, source.timeout)?;
    }
    Err(Error::temporary("something keeps starting `walstep run` again")
        .fix("Pause that supervisor first"))
}

/// `stop`. Works despite a mistake in the settings, unless the mistake hides which stream is meant.
pub fn stop(settings: &Settings) -> Result<ExitCode> {
    let folder = settings.folder()?;
    if let Some(mistake) = &settings.mistake {
        if !settings.is_folder_certain() {
            let fix =
                "That mistake hides which stream to stop. Fix it, or give --slot and --state-dir";
            return Err(Error::usage(mistake.to_string()).fix(fix));
        }
        log::warn!("{mistake}");
    }
    let Some(holder) = lock::holder(&folder)? else {
        say(format!("Nothing is running on {}.", folder.display()));
        return Ok(ExitCode::SUCCESS);
    };
    if let Some(note) = holder.note(&folder) {
        check_is_meant(settings, &folder, &note).map_err(|error| {
            let fix = format!("To stop process {0} all the same, run `kill {0}`", holder.pid);
            Error::new(error.kind(), error.to_string()).fix(fix)
        })?;
    }
    stop_holder(&folder, &holder, settings.timeout().unwrap_or_default())?;
    say(format!("Stopped process {}.", holder.pid));
    Ok(ExitCode::SUCCESS)
}

/// Fails if the lock's holder reads another source than the settings name. A holder that was
/// started with the same config file passes, since the file's source may have been edited.
pub fn check_is_meant(settings: &Settings, folder: &Path, holder: &Note) -> Result<()> {
    let has_this_file = holder.has_config(settings.config_file_id.as_ref());
    if !settings.names_a_source() || (has_this_file && settings.has_source_in_file()) {
        return Ok(());
    }
    if let Some(mistake) = settings.mistake.clone().filter(|_| settings.is_source_in_doubt()) {
        return Err(mistake);
    }
    check_source(folder, holder, &settings.source_despite_mistakes()?)
}

/// Signals the holder and waits for it to exit. Its `--timeout` may exceed ours, so wait longer.
fn stop_holder(folder: &Path, holder: &Holder, timeout: Duration) -> Result<()> {
    let patience = timeout.max(Duration::from_secs(5)) * 4 + GRACE * 5;
    holder.terminate()?;
    let has_ended = wait_until(patience, || {
        shutdown::check()?;
        lock::holder(folder).map(|current| current.is_none_or(|current| current.pid != holder.pid))
    })?;
    if has_ended {
        return Ok(());
    }
    let cause = format!("process {} has not stopped in {}", holder.pid, units::duration(patience));
    Err(Error::temporary(cause).fix(format!("`kill -9 {}` is safe, and loses nothing", holder.pid)))
}
