//! `init`: the publication first, then the slot. In the other order, a change in between could
//! never be decoded. Each step looks before it acts, so all of it is safe to repeat.

use std::process::ExitCode;

use super::say;
use crate::config::Settings;
use crate::error::{Error, Result, SqlState};
use crate::model::table::Name;
use crate::pg::client::Client;
use crate::pg::quote;
use crate::retry::Retry;
use crate::shutdown;
use crate::source::link::Link;
use crate::source::{Source, publication, server, slot};

pub fn run(settings: &Settings, tables: &[String], insert_only: bool) -> Result<ExitCode> {
    let source = settings.source()?;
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
        let existing = slot::find(&mut sql, &source.slot)?;
        publish(
            &source,
            &mut sql,
            tables,
            insert_only,
            existing.as_ref().is_some_and(|slot| !slot.lost),
        )?;
        provide_slot(&source, &mut link, &mut sql, existing, failover)?;
        for risk in [facts.check_wal_limit(), facts.check_synchronous_standby()]
            .into_iter()
            .filter_map(Result::err)
        {
            log::warn!("{risk}");
        }
        Ok(ExitCode::SUCCESS)
    };
    shutdown::must_finish("init", || Retry::new(settings.retry_for(true)?).run(attempt))
}

fn publish(
    source: &Source,
    sql: &mut Client,
    typed: &[String],
    insert_only: bool,
    has_slot: bool,
) -> Result<()> {
    let name = &source.publication;
    let mut tables: Vec<Name> = Vec::new();
    for typed in typed {
        let table = publication::resolve(sql, typed)?;
        if !tables.contains(&table) {
            tables.push(table);
        }
    }
    publication::check_partitions(sql, &tables).unwrap_or_else(|risk| log::warn!("{risk}"));
    let Some(existing) = publication::find(sql, name)? else {
        if tables.is_empty() {
            return Err(Error::usage(format!(
                "the publication {name:?} does not exist, and no table is named"
            ))
            .fix("Add --table NAME"));
        }
        if !insert_only {
            publication::check_identities(sql, name, &tables).map_err(|error| {
                let fix = format!(
                    "{} Or publish inserts alone, with --insert-only",
                    error.advice().unwrap_or_default()
                );
                error.fix(fix)
            })?;
        }
        publication::create(sql, name, &source.slot, &tables, insert_only)
            .map_err(|error| advise(error, source))?;
        say(format!(
            "Created the publication {name} for {}{}.",
            if insert_only { "inserts into " } else { "" },
            tables.iter().map(Name::to_string).collect::<Vec<_>>().join(", ")
        ));
        if has_slot {
            log::warn!(
                "the slot is older than the publication; if these tables were written in \
                 between, `walstep run` will say how to recover"
            );
        }
        return Ok(());
    };

    if existing.needs_identity {
        publication::check_identities(sql, name, &tables)?;
    }
    if insert_only && existing.needs_identity {
        return Err(Error::fatal(format!(
            "the publication {name:?} publishes updates or deletes, and init never changes that"
        ))
        .fix("Leave out --insert-only, or start a second stream with another --slot"));
    }
    let published = publication::tables(sql, name)?;
    tables.retain(|table| !published.iter().any(|published| published.name == *table));
    if tables.is_empty() {
        say(format!("Kept the publication {name} as it is."));
    }
    for table in &tables {
        let addition = publication::addition(name, table);
        match sql.execute(&addition) {
            // A partitioned table, in a publication that lists its partitions.
            Err(error) if error.sqlstate() == Some(&SqlState::DUPLICATE_OBJECT) => {}
            Err(error) if error.sqlstate() == Some(&SqlState::INSUFFICIENT_PRIVILEGE) => {
                let table = table.sql();
                let user = quote::identifier(&source.info.user);
                return Err(error.fix(format!(
                    "As the owner of both: {addition}; GRANT SELECT ON {table} TO {user};"
                )));
            }
            Err(error) => return Err(advise(error, source)),
            Ok(()) => say(format!("Added {table} to the publication {name}.")),
        }
    }
    if !existing.all_operations && !insert_only {
        log::warn!("the publication {name} leaves out some of insert, update, delete and truncate");
    }
    Ok(())
}

fn advise(error: Error, source: &Source) -> Error {
    match error.sqlstate() {
        Some(&SqlState::INSUFFICIENT_PRIVILEGE) => error.fix(format!(
            "Publishing takes the tables' owner, with CREATE on the database. As that role: \
             CREATE PUBLICATION {} FOR TABLE … WITH (publish_via_partition_root); then run \
             `walstep init` with no --table",
            quote::identifier(&source.publication)
        )),
        Some(&SqlState::QUERY_CANCELED) => {
            error.fix("Another session may hold a lock on the table")
        }
        _ => error,
    }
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
