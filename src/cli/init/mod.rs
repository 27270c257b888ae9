//! `init`: creates the publication, then the slot. In the other order, a change in between could
//! never be decoded. Each step looks before it acts, so `init` is safe to repeat.

mod choice;
mod publish;
mod remove;
mod restrict;

use std::path::Path;
use std::process::ExitCode;

use clap::ArgMatches;

use super::report::say;
use crate::config::Settings;
use crate::error::{Error, Result};
use crate::health::owner;
use crate::pg::client::Client;
use crate::runtime::retry::Retry;
use crate::source::link::Link;
use crate::source::published::Published;
use crate::source::{Source, publication, server, slot};
use choice::PublishRequest;

pub fn request(flags: &ArgMatches) -> PublishRequest {
    let names = |flag| flags.get_many::<String>(flag).into_iter().flatten().cloned().collect();
    PublishRequest {
        tables: names("table"),
        schemas: names("schema"),
        all_tables: flags.get_flag("all-tables"),
        removed: names("remove-table"),
        insert_only: flags.get_flag("insert-only"),
        identity_full: flags.get_flag("identity-full"),
    }
}

pub fn run(settings: &Settings, request: &PublishRequest) -> Result<ExitCode> {
    let source = settings.source()?;
    let folder = settings.folder()?;
    let failover = settings.failover()?;
    let attempt = || {
        let mut sql = source.sql()?;
        let facts = server::Facts::read(&mut sql, &source.info.application_name)?;
        facts.check_wal_level()?;
        if failover && sql.version < 170_000 {
            return Err(Error::fatal("a failover slot needs PostgreSQL 17 or later")
                .fix("Leave out --failover"));
        }
        let (mut link, mut sql) = source.connect().map_err(|error| facts.advise_on_login(error))?;
        let folder = owner::folder_for_init(&mut sql, &source, &folder)?;
        let existing = slot::find(&mut sql, &source.slot)?;
        let has_slot = existing.as_ref().is_some_and(|slot| !slot.lost);
        provide_publication(&source, &mut sql, &folder, request, has_slot)?;
        provide_slot(&source, &mut link, &mut sql, existing, failover)?;
        let risks = [facts.check_wal_limit().err(), facts.check_synchronous_standby().err()];
        risks.iter().flatten().for_each(|risk| log::warn!("{risk}"));
        Ok(ExitCode::SUCCESS)
    };
    Retry::new(settings.retry_for(true)?).run(attempt)
}

fn provide_publication(
    source: &Source,
    sql: &mut Client,
    folder: &Path,
    request: &PublishRequest,
    has_slot: bool,
) -> Result<()> {
    if publication::find(sql, &source.publication)?.is_some() {
        // Record any table that has lost its column list or row filter, before that is repaired.
        let _reported_by_the_review =
            Published::read(sql, &source.publication)?.remember(sql, folder);
    }
    for typed in &request.removed {
        let published = Published::read(sql, &source.publication)?;
        remove::table(sql, &published, folder, typed)?;
    }
    match publication::find(sql, &source.publication)? {
        Some(_) => publish::extend(source, sql, folder, request)?,
        None => {
            publish::create(source, sql, folder, request)?;
            if has_slot {
                log::warn!(
                    "the slot is older than the publication; if these tables were written in \
                     between, `walstep run` will say how to recover"
                );
            }
        }
    }
    Published::read(sql, &source.publication)?.review(sql, folder);
    Ok(())
}

fn provide_slot(
    source: &Source,
    link: &mut Link,
    sql: &mut Client,
    existing: Option<slot::Slot>,
    failover: bool,
) -> Result<()> {
    let name = &source.slot;
    match &existing {
        Some(slot) if slot.lost => {
            slot::remove(sql, name)?;
            log::warn!(
                "the slot {name} was lost, and is being replaced; changes since then are gone"
            );
        }
        Some(slot) if slot.confirmed.is_none() => {
            return Err(Error::temporary(format!("the slot {name} is still being created")));
        }
        Some(slot) if failover && !slot.failover => {
            slot::enable_failover(source, link, slot)?;
            say(format!("Made {name} a failover slot."));
            return Ok(());
        }
        Some(_) => {
            say(format!("Kept the slot {name}."));
            return Ok(());
        }
        None => {}
    }
    let point =
        slot::create(source, link, sql, failover || existing.is_some_and(|lost| lost.failover))?;
    say(format!(
        "Created the slot {name} at {point}. It keeps WAL from now on, until `walstep run` \
         delivers it or `walstep drop` removes it."
    ));
    Ok(())
}
