//! Decides what is to be done in the copy. Nothing in this folder talks to a server.
//!
//! A plan goes through these parts in turn. Each needs the target as the parts before it leave it, so
//! the first that has steps ends the plan, and the executor then asks for the next.
//!
//! | part | takes the target to |
//! |---|---|
//! | [`renames`] | the source's names for its tables |
//! | [`hidden`] | tables without the columns that are excluded |
//! | [`types`] | the enums, domains and collations that columns need |
//! | [`tables`] | the source's columns, in place or by a resync |
//! | [`refusal`] | a schema that takes the row which it has refused |
//! | [`objects`] | in a mirror, all other objects |
//! | [`loads`] | a load for each table that is due |

mod harmless;
mod hidden;
mod labels;
mod loads;
mod objects;
mod obstacles;
mod refusal;
mod renames;
pub mod tables;
#[cfg(test)]
mod tests;
mod types;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use super::catalog::TargetCatalog;
use super::look::Look;
use super::new_columns::NewColumns;
use crate::copy::load::Unit;
use crate::copy::mirror::Knowledge;
use crate::copy::mirror::plan::{ObjectChange, Refusals};
use crate::copy::mirror::record::Problem;
use crate::copy::record::types::TypeRecord;
use crate::copy::record::{CopyRecord, LoadedAs, TableRecord};
use crate::error::{Error, Result};
use crate::model::definition::Definition;
use crate::model::table::Name;
use crate::model::wanted_tables::WantedTables;
use crate::pg::quote;
use crate::protocol::lsn::Lsn;
use crate::protocol::pgoutput::Oid;
pub use refusal::RefusedRow;

pub struct PlanInput<'a> {
    pub look: &'a Look,
    pub record: &'a CopyRecord,
    pub target: &'a TargetCatalog,
    /// The stream has got this far.
    pub position: Lsn,
    pub new_columns: &'a NewColumns,
    pub busy: &'a Busy,
    /// The tables that the user wants loaded again.
    pub requested: &'a WantedTables,
    /// The tables whose rows the user has given up to the copy, although walstep did not load them.
    pub takes_over: &'a [Name],
    /// The scripts that the target has refused since the look, each with its reason.
    pub refused_scripts: &'a HashMap<String, String>,
    pub refused_row: Option<&'a RefusedRow>,
    /// For a mirror: how the two schemas differ, and the changes that the target has refused.
    pub objects: Option<(Knowledge<'a>, &'a Refusals)>,
    pub hints: &'a Hints,
}

/// The tables that another thread has in hand. A plan leaves them alone.
#[derive(Default)]
pub struct Busy {
    pub names: HashSet<Name>,
    /// At the source, where a table may have another name by now.
    pub oids: HashSet<Oid>,
    /// One of the loads is to stay hidden until the others have finished.
    pub is_any_hidden: bool,
}

/// What the fixes in errors are made from.
#[derive(Clone, Default)]
pub struct Hints {
    pub source_url: String,
    pub target_url: String,
    /// walstep's role in the target.
    pub role: String,
}

#[derive(Default)]
pub struct Plan {
    pub steps: Vec<Step>,
    /// The tables that can take no rows until a later plan.
    pub blocked: HashSet<Name>,
    /// The tables whose loads cannot start until a later plan.
    pub due: Vec<Name>,
}

pub enum Step {
    /// One transaction on the stream's connection, ahead of the next rows.
    Now(Vec<Alteration>),
    /// There is more to do once the stream has passed this position.
    After(Lsn),
    /// Stops following these tables until they have been loaded again.
    Resync(Vec<TableResync>),
    Load(Vec<Unit>),
    /// For a mirror: find how the schemas differ, beside the stream.
    CompareObjects,
    /// For a mirror: compare again if the target has changed since the comparison, or else fail.
    CompareAgainOrFail(Error),
    /// For a mirror: make these changes, beside the stream.
    ChangeObjects {
        changes: Vec<ObjectChange>,
        at_stake: LoadedAs,
    },
    /// For a mirror: record that nothing is left to do.
    Conclude {
        problems: Vec<Problem>,
        is_complete: bool,
    },
}

/// A script, and what the record says once it has run. The two commit together, so after a crash
/// they still agree. If the target refuses the script, the next plan knows that.
#[derive(Default)]
pub struct Alteration {
    /// Empty if only the record changes.
    pub script: String,
    pub notes: Vec<Note>,
    /// What the log says if the script has run, and if it was refused.
    pub on_success: Option<(log::Level, String)>,
    pub on_refusal: Option<(log::Level, String)>,
}

/// A change to the copy's record.
pub enum Note {
    Table(Name, TableRecord),
    Position(Name, Lsn),
    Forget(Name),
    Type(TypeRecord),
}

pub struct TableResync {
    pub name: Name,
    pub record: TableRecord,
    pub reason: String,
}

/// Fails if something would stop a load, so that this is known before any table is written to.
pub fn plan(input: &PlanInput<'_>) -> Result<Plan> {
    obstacles::check_source(input)?;
    let mut plan = Plan { steps: renames::plan(input), ..Plan::default() };
    if !plan.steps.is_empty() {
        return Ok(plan);
    }
    let types = types::plan(input);
    // A mirror's types come with its other objects, so a table that needs a new one has to wait.
    let without_type = if input.objects.is_some() { types.lacking } else { HashSet::new() };
    let unproven = hidden::with_unproven_defaults(input);
    let postponed = without_type.iter().copied().chain(unproven.iter().map(|(table, _)| table.oid));
    let tables = tables::plan(input, &postponed.collect())?;
    obstacles::check_target(input, &types.coming)?;
    let parts = [hidden::plan(input)?, types.steps, tables, refusal::plan(input)];
    plan.steps = parts.into_iter().find(|steps| !steps.is_empty()).unwrap_or_default();
    if !plan.steps.is_empty() {
        return Ok(plan);
    }
    match input.objects {
        Some(_) => objects::plan(input, &without_type, &mut plan)?,
        None => match input.due().filter_map(|it| input.new_columns.load_waits_for(it)).max() {
            Some(position) => {
                plan.due = input.due().map(|table| table.name.clone()).collect();
                plan.steps.push(Step::After(position));
            }
            None => plan.steps = loads::plan(input),
        },
    }
    for (table, position) in unproven {
        plan.blocked.insert(table.name.clone());
        plan.steps.push(Step::After(position));
    }
    if types.renames_wait && input.position < input.look.changed_at {
        plan.steps.push(Step::After(input.look.changed_at));
    }
    Ok(plan)
}

impl PlanInput<'_> {
    /// The published tables that no other thread has in hand.
    fn published(&self) -> impl Iterator<Item = &Arc<Definition>> + Clone {
        let Busy { names, oids, .. } = self.busy;
        self.look
            .tables
            .iter()
            .filter(|table| !names.contains(&table.name) && !oids.contains(&table.oid))
    }

    /// The tables that await a load.
    fn due(&self) -> impl Iterator<Item = &Arc<Definition>> + Clone {
        let is_due =
            |name| self.record.own(name).is_some() && self.record.following(name).is_none();
        self.published().filter(move |table| is_due(&table.name))
    }

    /// Whether every table has all the rows that are older than the look.
    fn has_caught_up(&self) -> bool {
        self.position >= self.look.changed_at
            && self.busy.names.is_empty()
            && self.record.positions.is_empty()
            && self.due().next().is_none()
    }

    /// `None` unless the table is being followed.
    fn resync(&self, name: &Name, reason: impl Into<String>) -> Option<TableResync> {
        self.record.following(name)?;
        Some(TableResync {
            name: name.clone(),
            record: self.record.own(name)?.stale(),
            reason: reason.into(),
        })
    }

    /// Why the target has refused this script, if it has.
    fn refusal_of(&self, script: &str) -> Option<&String> {
        self.refused_scripts.get(script)
    }

    /// The statements that create those of these schemas that the target lacks. `IF NOT EXISTS` would
    /// ask for the right to create a schema even where it exists.
    fn create_schemas<'s>(&self, wanted: impl Iterator<Item = &'s String>) -> String {
        let absent = wanted.filter(|schema| !self.target.facts.schemas.contains(*schema));
        let absent: BTreeSet<_> = absent.collect();
        absent
            .iter()
            .map(|schema| format!("CREATE SCHEMA {};", quote::identifier(schema)))
            .collect()
    }
}

impl Alteration {
    fn of_script(script: String) -> Self {
        Alteration { script, ..Alteration::default() }
    }

    fn of_notes(notes: Vec<Note>) -> Self {
        Alteration { notes, ..Alteration::default() }
    }
}

impl Step {
    /// `None` if there are no resyncs. Of several for one table, the first counts.
    fn resync(resyncs: impl IntoIterator<Item = TableResync>) -> Option<Step> {
        let mut tables = HashSet::new();
        let resyncs =
            Vec::from_iter(resyncs.into_iter().filter(|it| tables.insert(it.name.clone())));
        (!resyncs.is_empty()).then_some(Step::Resync(resyncs))
    }
}
