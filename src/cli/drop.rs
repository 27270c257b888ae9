//! `drop`: removes what `init` and `run` made. The position goes after the slot, so that a crash in
//! between can never make the stream repeat itself.

use std::path::Path;
use std::process::ExitCode;

use super::{instance, say};
use crate::config::values::Settings;
use crate::error::{Error, Result, SqlState};
use crate::pg::client::Client;
use crate::pg::quote;
use crate::retry::Retry;
use crate::sink::file::LastFile;
use crate::source::{Source, publication, slot};
use crate::state::position::Position;
use crate::state::record;
use crate::state::status::Status;

pub fn run(settings: &Settings, confirmed: bool) -> Result<ExitCode> {
    let (source, folder) = (settings.source()?, settings.folder()?);
    if !confirmed {
        return Err(Error::usage(format!(
            "this removes the slot {} on {}, and with it all undelivered changes",
            source.slot, source.info
        ))
        .fix("To go ahead, add --yes"));
    }
    let _lock = instance::take_over(&folder, "drop", &source)?;
    Retry::new(settings.retry_for(true)?).run(|| {
        let sql = &mut source.sql()?;
        if slot::find(sql, &source.slot)?.is_some() {
            slot::remove(sql, &source.slot).map_err(|error| match error.sqlstate() {
                Some(&SqlState::OBJECT_IN_USE) => {
                    error.fix("Stop whatever reads it, such as a walstep on another machine")
                }
                _ => error,
            })?;
            say(format!("Dropped the slot {}.", source.slot));
        } else {
            refuse_other_source(sql, &source, &folder)?;
            say(format!("There is no slot {} on {}.", source.slot, source.info));
        }
        record::remove::<Position>(&folder)?;
        record::remove::<Status>(&folder)?;
        record::remove::<LastFile>(&folder)?;
        say(format!("Cleared {}.", folder.display()));
        let name = &source.publication;
        match publication::find(sql, name)? {
            Some(found) if found.was_created_for(&source.slot) => {
                publication::remove(sql, name).map_err(|error| match error.sqlstate() {
                    Some(&SqlState::INSUFFICIENT_PRIVILEGE) => error.fix(format!(
                        "As its owner: DROP PUBLICATION {};",
                        quote::identifier(name)
                    )),
                    _ => error,
                })?;
                say(format!("Dropped the publication {name}."));
            }
            Some(_) => {
                say(format!("Kept the publication {name}, which init did not make for this slot."))
            }
            None => {}
        }
        Ok(ExitCode::SUCCESS)
    })
}

/// With a mistyped source, the real slot lives on, and still needs its position.
fn refuse_other_source(sql: &mut Client, source: &Source, folder: &Path) -> Result<()> {
    let Ok(Some(Position { origin, .. })) = record::read(folder) else { return Ok(()) };
    let query =
        "SELECT system_identifier = $1 AND current_database() = $2 FROM pg_control_system()";
    if sql.value(query, &[&(origin.system_id as i64), &origin.database])? {
        return Ok(());
    }
    Err(Error::fatal(format!(
        "there is no slot {} on {}, and the saved position is of another cluster or database",
        source.slot, source.info
    ))
    .fix(format!(
        "Check --source. If the former one is gone, `rm -r {}` and run this again",
        quote::shell_word(&folder.to_string_lossy())
    )))
}
