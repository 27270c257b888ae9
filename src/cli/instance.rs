//! Dealing with another process that holds the stream's lock, and the `stop` command.

use std::path::Path;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use super::report::say;
use crate::config::Settings;
use crate::error::{Error, Result};
use crate::source::Source;
use crate::state::lock::{self, Holder, Lock, Note};
use crate::watchdog::GRACE;
use crate::{shutdown, units};

pub enum Claim {
    Ours(Lock),
    Theirs(Holder, Option<Note>),
}

pub fn claim(folder: &Path, command: &str, source: &Source) -> Result<Claim> {
    let database = source.info.to_string();
    loop {
        if let Some(lock) = lock::try_take(folder, command, &database)? {
            return Ok(Claim::Ours(lock));
        }
        // If it has gone this very moment, the lock is free again.
        let Some(holder) = lock::holder(folder)? else { continue };
        return match holder.note(folder) {
            Some(note) if note.source != database => Err(Error::usage(format!(
                "{} is in use by process {}, which reads another source, {}",
                folder.display(),
                holder.pid,
                note.source
            ))
            .fix("Give each stream its own --slot or --state-dir")),
            note => Ok(Claim::Theirs(holder, note)),
        };
    }
}

/// Takes the lock from a running `run`. Cron may start another before we have it, so this repeats.
pub fn take_over(folder: &Path, command: &str, source: &Source) -> Result<Lock> {
    for _ in 0..5 {
        match claim(folder, command, source)? {
            Claim::Ours(lock) => return Ok(lock),
            Claim::Theirs(holder, Some(note)) if note.command != "run" => {
                return Err(Error::temporary(format!(
                    "`walstep {}` is at work, as process {}",
                    note.command, holder.pid
                ))
                .fix("Wait for it, or end it with `walstep stop`"));
            }
            Claim::Theirs(holder, _) => {
                log::info!(
                    "asking the running instance (process {}) to stop; start it again \
                     afterwards, unless cron does",
                    holder.pid
                );
                end(folder, &holder, source.timeout)?;
            }
        }
    }
    Err(Error::temporary("something keeps starting `walstep run` again")
        .fix("Pause that supervisor first"))
}

pub fn stop(settings: &Settings) -> Result<ExitCode> {
    let folder = settings.folder()?;
    match lock::holder(&folder)? {
        Some(holder) => {
            end(&folder, &holder, settings.timeout()?)?;
            say(format!("Stopped process {}.", holder.pid));
        }
        None => say(format!("Nothing is running on {}.", folder.display())),
    }
    Ok(ExitCode::SUCCESS)
}

/// The holder's timeout may be longer than ours, so the wait is generous.
fn end(folder: &Path, holder: &Holder, timeout: Duration) -> Result<()> {
    let (started, patience) = (Instant::now(), timeout.max(Duration::from_secs(5)) * 4 + GRACE * 5);
    holder.terminate()?;
    while lock::holder(folder)?.is_some_and(|now| now.pid == holder.pid) {
        if started.elapsed() > patience {
            return Err(Error::temporary(format!(
                "process {} has not stopped in {}",
                holder.pid,
                units::duration(patience)
            ))
            .fix(format!("`kill -9 {}` is safe, and loses nothing", holder.pid)));
        }
        shutdown::sleep(Duration::from_millis(10))?;
    }
    Ok(())
}
