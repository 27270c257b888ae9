//! Gives the target's sequences the values of the source's.
//!
//! A sequence that nobody has used in the target takes the source's value, even a lower one. A
//! sequence that someone has moved there is never moved back.

use std::collections::HashMap;

use super::item::Item;
use crate::error::{Result, SqlState};
use crate::model::table::Name;
use crate::pg::client::{Client, field};
use crate::pg::quote;
use crate::protocol::malformed;
use crate::runtime::units::count;

/// Sequences are read and set this many to a transaction, which locks each of them.
const AT_ONCE: usize = 1000;

#[derive(Clone, PartialEq)]
pub struct Sequence {
    name: Name,
    increment: i64,
    start: i64,
    last_value: i64,
    is_called: bool,
}

impl Sequence {
    /// What `nextval` would give, negated for a sequence that counts down.
    fn progress(&self) -> i128 {
        let step = if self.is_called { self.increment } else { 0 };
        (i128::from(self.last_value) + i128::from(step)) * i128::from(self.increment.signum())
    }

    fn is_unused(&self) -> bool {
        !self.is_called && self.last_value == self.start
    }
}

pub fn read(sql: &mut Client) -> Result<Vec<Sequence>> {
    let mut sequences = Vec::new();
    for rows in
        sql.query(include_str!("../../../sql/copy/cutover/sequences.sql"), &[])?.chunks(AT_ONCE)
    {
        let name = |row| Ok(Name { schema: field(row, "schema")?, table: field(row, "name")? });
        let names = rows.iter().map(name).collect::<Result<Vec<_>>>()?;
        let select =
            |name: &Name| format!("SELECT concat(is_called, last_value) FROM {};", name.sql());
        let states = sql.texts(&names.iter().map(select).collect::<String>()).map_err(|error| {
            error.fix_if(
                SqlState::INSUFFICIENT_PRIVILEGE,
                "GRANT SELECT ON ALL SEQUENCES IN SCHEMA … to walstep's role",
            )
        })?;
        for ((name, row), state) in names.into_iter().zip(rows).zip(states) {
            let (is_called, last_value) = state.split_at_checked(1).unwrap_or_default();
            sequences.push(Sequence {
                name,
                increment: field(row, "increment")?,
                start: field(row, "start")?,
                last_value: last_value
                    .parse()
                    .map_err(|_| malformed("an unreadable value of a sequence"))?,
                is_called: is_called == "t",
            });
        }
    }
    Ok(sequences)
}

/// Sets nothing yet, since a cutover that fails must leave the sequences unused. Gives the scripts
/// that set them.
pub fn plan(target: &mut Client, wanted: &[Sequence]) -> Result<(Item, Vec<String>)> {
    const FORBIDDEN: &str =
        "SELECT name FROM unnest($1::text[]) name WHERE NOT has_sequence_privilege(name, 'UPDATE')";
    let held = read(target)?;
    let held: HashMap<_, _> = held.iter().map(|it| (&it.name, it)).collect();
    let mut faults = Vec::new();
    let mut to_set = Vec::new();
    for theirs in wanted {
        match held.get(&theirs.name) {
            None => faults.push(format!("{} is not in the mirror", theirs.name)),
            Some(ours) if ours.progress() == theirs.progress() => {}
            Some(ours) if ours.progress() > theirs.progress() && !ours.is_unused() => {}
            Some(_) => to_set.push(theirs),
        }
    }
    let names: Vec<_> = to_set.iter().map(|it| it.name.sql()).collect();
    let forbidden = target.column::<String>(FORBIDDEN, &[&names])?.into_iter();
    faults
        .extend(forbidden.map(|name| format!("GRANT UPDATE ON SEQUENCE {name} to walstep's role")));
    let set = |it: &&Sequence| {
        format!(
            "SELECT setval({}, {}, {});",
            quote::literal(&it.name.sql()),
            it.last_value,
            it.is_called
        )
    };
    let scripts = to_set.chunks(AT_ONCE).map(|some| some.iter().map(set).collect()).collect();
    let good = format!("{} at or past the source's", count(wanted.len() as u64, "sequence"));
    Ok((Item::judge("sequences", faults, good, "not all can be set"), scripts))
}
