//! Tells a mirror what the copy is doing with each table.

use std::collections::{HashMap, HashSet};

use super::sides::Sides;
use crate::copy::mirror::{Situation, Standing, Standings};
use crate::copy::state::{CopyState, State};
use crate::copy::target::Target;
use crate::copy::target_table;
use crate::error::{Error, Result};
use crate::model::definition::Definition;
use crate::model::table::Name;
use crate::protocol::pgoutput::Oid;

/// The source has had this `fingerprint`. The tables that are `due` are about to be loaded.
pub fn read(
    sides: &mut Sides<'_>,
    publication: &str,
    fingerprint: String,
    due: &[Name],
) -> Result<Situation> {
    refuse_other_streams(sides.target)?;
    let published = sides.published(publication)?;
    let state = &sides.target.state;
    let standings = standings(state, published, due, sides.loading);
    Ok(Situation { stream: state.stream.clone(), fingerprint, standings })
}

/// `published` may be newer than the copy's latest look. A table that has changed since is left alone.
fn standings(
    state: &CopyState,
    published: Vec<Definition>,
    due: &[Name],
    loading: &HashMap<Name, Oid>,
) -> Standings {
    let oids: HashSet<_> = published.iter().map(|table| table.oid).collect();
    let due: HashSet<_> = due.iter().collect();
    let mut standings = HashMap::new();
    for name in state.tables.keys().filter(|name| state.own(name).is_some()) {
        let is_renamed = state.following(name).is_some_and(|it| oids.contains(&it.oid));
        standings.insert(name.clone(), if is_renamed { Standing::Busy } else { Standing::Left });
    }
    for table in published {
        let standing = match state.following(&table.name) {
            None if due.contains(&table.name) => Standing::Due,
            Some(loaded) if has_same_columns(loaded, &table) => Standing::Following,
            _ => Standing::Busy,
        };
        standings.insert(table.name, standing);
    }
    standings.extend(loading.keys().map(|name| (name.clone(), Standing::Busy)));
    standings
}

fn has_same_columns(loaded: &Definition, present: &Definition) -> bool {
    let [before, after] = [loaded, present].map(|table| {
        table.columns.iter().map(|it| (it.number, &it.name, &it.type_name, &it.collation))
    });
    loaded.oid == present.oid && before.eq(after)
}

/// Each of two mirrors would drop what the other has made.
fn refuse_other_streams(target: &mut Target) -> Result<()> {
    let Target { sql, state, .. } = target;
    let entries = state.tables.iter();
    let foreign = entries.filter(|(_, it)| it.stream != state.stream && it.state == State::Loaded);
    let foreign: HashMap<_, _> = foreign.collect();
    if foreign.is_empty() {
        return Ok(());
    }
    let existing = target_table::read(sql, foreign.keys().copied())?;
    let Some((name, entry)) = foreign.iter().find(|(name, _)| existing.contains_key(name)) else {
        return Ok(());
    };
    Err(Error::fatal(format!("{name} is fed by another stream, {}", entry.stream))
        .fix("A mirror needs a database of its own. If that stream is over, drop its tables there"))
}
