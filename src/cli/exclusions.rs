//! Keeps `init` from publishing a table while a running walstep lacks its `--exclude-column`.
//!
//! A running walstep rereads its settings only at a reload, but gets a table's rows once it is published.

use std::collections::BTreeSet;

use crate::config::Settings;
use crate::content::exclusions::ColumnName;
use crate::error::{Error, Kind, Result};
use crate::runtime::retry::Retry;
use crate::source::published::Published;
use crate::source::{Source, slot};
use crate::state::lock;
use crate::state::note::ExcludedColumns;

pub fn check_in_force(settings: &Settings) -> Result<()> {
    let wanted = settings.excluded_columns();
    let all: BTreeSet<&str> = wanted.values().flatten().map(String::as_str).collect();
    if all.is_empty() {
        return Ok(());
    }
    let folder = settings.folder()?;
    let Some(holder) = lock::holder(&folder)? else {
        let source = settings.source()?;
        return Retry::new(settings.retry_for(true)?).run(|| check_unknown_reader(&source, &all));
    };
    let lacking = match holder.note(&folder).and_then(|note| note.excluded) {
        Some(in_force) => lacking(&wanted, &in_force),
        None => all,
    };
    if lacking.is_empty() {
        return Ok(());
    }
    let cause = format!(
        "process {} is running and has not recorded --exclude-column {}, so it could send that \
         column of a table that is published now",
        holder.pid,
        Vec::from_iter(lacking).join(", ")
    );
    Err(Error::fatal(cause).fix(
        "Put the exclusion in that process's config file, run `walstep reload`, and then this \
         command again. If it has no config file, end it with `walstep stop` instead",
    ))
}

/// Gives the wanted exclusions that the running process lacks. A running route that is not in the
/// settings may have been renamed, so it needs every exclusion.
fn lacking<'a>(wanted: &'a ExcludedColumns, in_force: &ExcludedColumns) -> BTreeSet<&'a str> {
    let mut lacking = BTreeSet::new();
    for (running, has) in in_force {
        let counts = |route: &String| route == running || !wanted.contains_key(running);
        let columns = wanted.iter().filter(|(route, _)| counts(route)).flat_map(|(_, all)| all);
        lacking.extend(columns.filter(|column| !has.contains(*column)).map(String::as_str));
    }
    lacking
}

/// Fails if the slot stays in use while an excluded column's table is not published yet. The reader
/// may be another user's process or on another machine, so its exclusions are unknown.
fn check_unknown_reader(source: &Source, excluded: &BTreeSet<&str>) -> Result<()> {
    let sql = &mut source.sql()?;
    if slot::find(sql, &source.slot)?.is_none_or(|slot| slot.active_pid.is_none()) {
        return Ok(());
    }
    let published = Published::read(sql, &source.publication)?.names;
    let is_published = |text: &str| {
        ColumnName::parse(text)
            .is_ok_and(|exclusion| published.iter().any(|it| exclusion.names(it)))
    };
    let Some(column) = excluded.iter().find(|text| !is_published(text)) else { return Ok(()) };
    slot::await_free(sql, &source.slot).map(drop).map_err(|error| match error.kind() {
        Kind::Temporary => Error::fatal(format!(
            "{}, whose reader may not have --exclude-column {column}",
            error.cause()
        ))
        .fix(
            "Stop that walstep where it runs, run this again, and then start it with the exclusion",
        ),
        _ => error,
    })
}
