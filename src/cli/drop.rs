//! `drop`: removes what `init` and `run` made. The position goes after the slot, so that a crash in
//! between can never make the stream repeat itself.

use std::process::ExitCode;

use super::settings::Settings;
use super::{instance, say};
use crate::error::{Error, Result};
use crate::pg::quote;
use crate::pipeline::retry::Retry;
use crate::sink::file::LastFile;
use crate::source::{publication, slot};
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
                "55006" => {
                    error.fix("Stop whatever reads it, such as a walstep on another machine")
                }
                _ => error,
            })?;
            say(format!("Dropped the slot {}.", source.slot));
        } else {
            // With a mistyped source, the real slot lives on, and keeps WAL.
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
                    "42501" => error.fix(format!(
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
