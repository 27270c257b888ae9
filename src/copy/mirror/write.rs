//! Runs a plan's changes to a mirror's objects, each in a transaction of its own.
//!
//! A change may need a later one, so those that are refused are tried again while any other
//! succeeds. A crash leaves only work, since the next plan starts from what the target holds.
//!
//! No transaction lets a role read more than before: what it creates is for its owner alone until a
//! later change grants it, and a table that loses a restrictive policy loses its others too.

use std::collections::HashSet;
use std::ops::RangeInclusive;

use super::object::Key;
use super::plan::{Action, ObjectChange, Refusals};
use super::{record, schema};
use crate::copy::record::{CopyRecord, LoadedAs, cutover};
use crate::error::{Error, Kind, Result, SqlState};
use crate::model::table::Name;
use crate::pg::client::{Client, field};
use crate::pg::search_path;

/// So many new objects may share a transaction, and with it their round trips.
const TOGETHER: RangeInclusive<usize> = 10..=100;

#[derive(Default)]
pub struct Written {
    pub done: HashSet<Key>,
    pub refused: Refusals,
}

pub struct Writer<'a> {
    pub sql: &'a mut Client,
    pub record: &'a CopyRecord,
    /// The tables that a drop may empty, as they were when the changes were planned.
    pub at_stake: &'a LoadedAs,
    /// Comes before each transaction, and fails if the work is to end.
    pub may_go_on: &'a dyn Fn() -> Result<()>,
    pub written: &'a mut Written,
}

impl Writer<'_> {
    pub fn run(&mut self, changes: &[ObjectChange]) -> Result<()> {
        let mut left: Vec<_> = changes.iter().collect();
        loop {
            let before = self.written.done.len();
            for some in left.chunks(*TOGETHER.end()) {
                if !self.create_together(some)? {
                    some.iter().try_for_each(|change| self.run_alone(change))?;
                }
            }
            let refused = &self.written.refused;
            left.retain(|change| {
                refused.get(&change.object.key).is_some_and(|it| !is_costly(&it.error))
            });
            if left.is_empty() || self.written.done.len() == before {
                return Ok(());
            }
        }
    }

    /// Gives false if the changes must be run one by one.
    fn create_together(&mut self, changes: &[&ObjectChange]) -> Result<bool> {
        let may_share = |change: &&ObjectChange| {
            change.action == Action::Create
                && change.is_early
                && !self.written.refused.contains_key(&change.object.key)
        };
        if !TOGETHER.contains(&changes.len()) || !changes.iter().all(may_share) {
            return Ok(false);
        }
        let scripts: Vec<_> = changes.iter().filter_map(|it| it.scripts.first()).cloned().collect();
        match self.run_script(&scripts.join("\n"), false) {
            Ok(()) => changes.iter().for_each(|change| self.note_done(change)),
            Err(error) if is_refusal(&error) => return Ok(false),
            Err(error) => return Err(error),
        }
        Ok(true)
    }

    fn run_alone(&mut self, change: &ObjectChange) -> Result<()> {
        let Err(error) = self.try_scripts(change) else {
            self.note_done(change);
            return Ok(());
        };
        self.written.refused.insert(change.object.key.clone(), change.refused(error.clone()));
        if is_refusal(&error) { Ok(()) } else { Err(error) }
    }

    fn try_scripts(&mut self, change: &ObjectChange) -> Result<()> {
        if change.action == Action::DropUnlessOccupied {
            self.refuse_if_occupied(change)?;
        }
        let mut outcome = Ok(());
        let forget = (change.action == Action::Drop).then(|| record::dropped(&change.object));
        for script in &change.scripts {
            let script = script.clone() + forget.as_deref().unwrap_or_default();
            outcome = self.run_script(&script, change.action != Action::Create);
            // A harsher way is no answer to a lock.
            if !outcome.as_ref().is_err_and(|error| error.kind() == Kind::Fatal) {
                break;
            }
        }
        outcome
    }

    /// Looks table by table, since a query on the parent would reach its foreign children.
    fn refuse_if_occupied(&mut self, change: &ObjectChange) -> Result<()> {
        let Some(table) = change.object.tables.first() else { return Ok(()) };
        let query = include_str!("../../../sql/copy/mirror/local_family.sql");
        let replaceable = Vec::from_iter(change.dropped_partitions.iter().map(Name::sql));
        let family: Vec<String> = self.sql.column(query, &[&table.sql(), &replaceable])?;
        let probes: String =
            family.iter().map(|member| format!("SELECT FROM ONLY {member} LIMIT 1;")).collect();
        let counts = self.sql.with_own_search_path(|sql| sql.counts(&probes))?;
        let Some((occupied, _)) = family.iter().zip(counts).find(|(_, count)| *count > 0) else {
            return Ok(());
        };
        Err(Error::fatal(format!("it holds rows that walstep does not follow, in {occupied}"))
            .with_sqlstate(SqlState::DEPENDENT_OBJECTS_STILL_EXIST))
    }

    /// Only under our own settings is each name sure to mean what pg_dump meant. But a function's
    /// body may rely on the role's path, and a check on its time zone.
    fn run_script(&mut self, script: &str, drops: bool) -> Result<()> {
        (self.may_go_on)()?;
        match self.commit_script(script, drops) {
            Err(error) if needs_usual_settings(&error) => {
                self.commit_script(&(usual_settings() + script), drops)
            }
            outcome => outcome,
        }
    }

    /// This process may freeze at any point, and wake up after a successor has loaded a table.
    /// So the record is checked last, when the script's locks keep any further load out.
    fn commit_script(&mut self, script: &str, drops: bool) -> Result<()> {
        self.sql.transaction(|sql| {
            run_guarded(sql, script, drops)?;
            if drops { self.record.refuse_newly_loaded(sql, self.at_stake) } else { Ok(()) }
        })
    }

    fn note_done(&mut self, change: &ObjectChange) {
        let key = &change.object.key;
        match change.action {
            Action::Create => log::debug!("the mirror gains the {key}"),
            Action::Detach => log::info!("the mirror detaches the {key}"),
            Action::Alter => log::debug!("the mirror follows a change of the {key}"),
            _ if change.object.is(&["TABLE"]) => log::info!("the mirror drops the {key}"),
            Action::Drop | Action::DropUnlessOccupied => log::debug!("the mirror drops the {key}"),
        }
        self.written.refused.remove(key);
        self.written.done.insert(key.clone());
    }
}

/// Runs a script in the open transaction, and takes back what it would expose.
fn run_guarded(sql: &mut Client, script: &str, drops: bool) -> Result<()> {
    const RESTRICTIVE: &str = "SELECT coalesce(array_agg(oid), '{}') AS policies, \
        coalesce(array_agg(polrelid), '{}') AS tables FROM pg_policy WHERE NOT polpermissive";
    cutover::refuse_if_recorded(sql)?;
    let restrictive = drops.then(|| sql.row(RESTRICTIVE, &[])).transpose()?;
    // As in pg_dump's own script, a function may name what is made after it.
    sql.execute(&format!(
        "SET LOCAL check_function_bodies = off;\n{script}\nSET LOCAL search_path TO '';"
    ))?;
    let mut guards: String = schema::revokes(sql, true)?.into_values().collect();
    if let Some(row) = restrictive {
        let [policies, tables] = ["policies", "tables"].map(|name| field::<Vec<u32>>(&row, name));
        let query = include_str!("../../../sql/copy/mirror/unguarded_policies.sql");
        guards.extend(sql.column::<String>(query, &[&policies?, &tables?])?);
    }
    sql.execute(&guards)
}

/// Tells a statement that the server has refused from a connection that has failed.
pub fn is_refusal(error: &Error) -> bool {
    error.sqlstate().is_some_and(|state| !state.code().starts_with("57P"))
}

/// The path and the time zone that any other session of this role has.
pub fn usual_settings() -> String {
    format!("{} SET LOCAL TimeZone TO DEFAULT;\n", search_path::OWN)
}

pub fn needs_usual_settings(error: &Error) -> bool {
    matches!(
        error.sqlstate(),
        Some(
            &SqlState::UNDEFINED_FUNCTION
                | &SqlState::UNDEFINED_OBJECT
                | &SqlState::UNDEFINED_TABLE
                | &SqlState::CHECK_VIOLATION
        )
    )
}

/// Whether another try would only read the table, or wait for it, once more.
pub fn is_costly(error: &Error) -> bool {
    error.kind() == Kind::Temporary
        || matches!(
            error.sqlstate(),
            Some(&SqlState::UNIQUE_VIOLATION | &SqlState::FOREIGN_KEY_VIOLATION)
        )
}
