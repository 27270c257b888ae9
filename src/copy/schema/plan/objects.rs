//! Fits the work on a mirror's objects in with its tables: no table is loaded, and none takes rows
//! after a change to its partitions or its readers' rights, until the early changes have been made.

use std::collections::HashSet;
use std::sync::Arc;

use super::{Alteration, Note, Plan, PlanInput, Step, loads, obstacles};
use crate::copy::mirror::compare::Difference;
use crate::copy::mirror::plan::{
    self, Action, NAMED_LIKE_TABLES, ObjectChange, ObjectsInput, ObjectsPlan, Standing, Standings,
};
use crate::copy::mirror::{Compared, Knowledge};
use crate::copy::record::LoadedAs;
use crate::error::{Error, Result};
use crate::model::definition::Definition;
use crate::model::table::Name;
use crate::protocol::pgoutput::Oid;

/// `without_type` are the source's tables that need a type which the mirror lacks.
pub fn plan(input: &PlanInput<'_>, without_type: &HashSet<Oid>, plan: &mut Plan) -> Result<()> {
    let Some((knowledge, refused)) = input.objects else { return Ok(()) };
    let is_blocked = |table: &&Arc<Definition>| {
        let entry =
            input.record.own(&table.name).filter(|_| input.record.following(&table.name).is_some());
        entry.is_some_and(|it| {
            it.prepared_for != table.prerequisites() || without_type.contains(&table.oid)
        })
    };
    plan.blocked = input.published().filter(is_blocked).map(|table| table.name.clone()).collect();
    plan.due = input.due().map(|table| table.name.clone()).collect();
    let has_caught_up = input.has_caught_up() && plan.blocked.is_empty();
    if input.position < input.look.changed_at {
        plan.steps.push(Step::After(input.look.changed_at));
    }
    let compared = match knowledge {
        Knowledge::Awaited => return Ok(()),
        Knowledge::Unknown { has_early_work } => {
            let is_needed =
                has_early_work || has_caught_up || !plan.due.is_empty() || !plan.blocked.is_empty();
            plan.steps.extend(is_needed.then_some(Step::CompareObjects));
            return Ok(());
        }
        Knowledge::Compared(compared) => compared,
    };
    let standings = standings(input, compared, without_type);
    let has_caught_up = has_caught_up && compared.loading.is_empty();
    let objects = plan::plan(&ObjectsInput {
        differences: &compared.comparison.differences,
        dropped_at_source: &compared.comparison.dropped_at_source,
        refused,
        record: input.record,
        standings: &standings,
        has_caught_up,
    })?;
    let resyncs = objects.resyncs.iter().filter_map(|(name, reason)| input.resync(name, reason));
    let dangling = input.published().filter(|table| names_replaced_objects(table, compared));
    let reason = "a column names objects of the schema, and one of those was made anew";
    let resyncs = resyncs.chain(dangling.filter_map(|table| input.resync(&table.name, reason)));
    let missing = missing_tables(compared);
    let lacking_partitions =
        input.published().filter(|table| has_lost_partition(input, table, &missing));
    let reason = "the mirror has lost one of its partitions";
    let resyncs =
        resyncs.chain(lacking_partitions.filter_map(|table| input.resync(&table.name, reason)));
    if let Some(resyncs) = Step::resync(resyncs) {
        plan.steps.push(resyncs);
    } else if !objects.changes.is_empty() {
        let at_stake = at_stake(input, &objects.changes);
        plan.steps.push(Step::ChangeObjects { changes: objects.changes, at_stake });
    } else if !has_caught_up {
        let steps = release(input, &standings, without_type, objects, plan)?;
        plan.steps.extend(steps);
    } else if !compared.is_concluded {
        plan.steps.push(Step::Conclude {
            problems: objects.problems,
            is_complete: !objects.is_unfinished,
        });
    }
    Ok(())
}

/// The early changes have been made, so the tables that waited for them may go on.
fn release(
    input: &PlanInput<'_>,
    standings: &Standings,
    without_type: &HashSet<Oid>,
    objects: ObjectsPlan,
    plan: &Plan,
) -> Result<Vec<Step>> {
    let is_ready = |name: &Name, standing| {
        standings.get(name) == Some(&standing) && !objects.not_ready.contains(name)
    };
    let mut notes = Vec::new();
    let mut resyncs = Vec::new();
    for table in input.published().filter(|table| plan.blocked.contains(&table.name)) {
        let name = &table.name;
        if without_type.contains(&table.oid) {
            resyncs.extend(input.resync(name, "the mirror cannot make a type that it needs"));
        } else if let Some(entry) =
            input.record.own(name).filter(|_| is_ready(name, Standing::Following))
        {
            obstacles::check_partitions(input, name)?;
            notes.push(Note::Table(name.clone(), entry.prepared(table)));
        }
    }
    let mut steps = Vec::from_iter(Step::resync(resyncs));
    steps.extend((!notes.is_empty()).then(|| Step::Now(vec![Alteration::of_notes(notes)])));
    let due = input.due().filter(|table| is_ready(&table.name, Standing::Due));
    if !steps.is_empty() || due.clone().next().is_none() {
        return Ok(steps);
    }
    for Definition { name, .. } in due.clone().map(|table| &**table) {
        obstacles::check_partitions(input, name)?;
        // No change creates the table, so it was dropped after the comparison, or no dump shows it.
        if !input.target.tables.contains_key(name) {
            return Ok(vec![Step::CompareAgainOrFail(left_out_of_dumps(name))]);
        }
    }
    Ok(vec![loads::order(input, due, objects.keys)])
}

/// The source's tables that the mirror lacks.
fn missing_tables(compared: &Compared) -> HashSet<&Name> {
    let differences = compared.comparison.differences.list.iter();
    let missing =
        differences.filter(|it| matches!(it, Difference::Missing(_))).map(Difference::object);
    missing.filter(|it| it.is(&["TABLE"])).filter_map(|it| it.tables.first()).collect()
}

/// Whether a partition that may have taken rows is `missing`. To make it again would leave it empty.
fn has_lost_partition(input: &PlanInput<'_>, table: &Definition, missing: &HashSet<&Name>) -> bool {
    let Some(entry) = input.record.own(&table.name).filter(|_| !missing.is_empty()) else {
        return false;
    };
    let filled = entry.filled_parts();
    let parts = table.parts.iter().filter(|part| filled.contains(&part.oid));
    parts.flat_map(|part| &part.name).any(|name| missing.contains(name))
}

/// Each table whose rows the `changes` may take, with the source's table that is loaded into it.
fn at_stake(input: &PlanInput<'_>, changes: &[ObjectChange]) -> LoadedAs {
    let dropped =
        changes.iter().filter(|it| it.object.is(&["TABLE"]) && it.action != Action::Create);
    let names = dropped.flat_map(ObjectChange::tables).chain(input.due().map(|it| &it.name));
    names.map(|name| (name.clone(), input.record.following(name).map(|it| it.oid))).collect()
}

/// A value of `regclass`, `regconfig` and their kin is stored as the OID of the object that it names.
fn names_replaced_objects(table: &Definition, compared: &Compared) -> bool {
    let may_name = |naming_type: &str, kind: &str| match naming_type {
        "regconfig" | "regdictionary" => kind.starts_with("TEXT SEARCH"),
        "regproc" | "regprocedure" | "regoper" | "regoperator" => {
            ["FUNCTION", "PROCEDURE", "AGGREGATE", "OPERATOR"].contains(&kind)
        }
        "regclass" | "regtype" => NAMED_LIKE_TABLES.contains(&kind),
        "regnamespace" => kind == "SCHEMA",
        "regcollation" => kind == "COLLATION",
        _ => false,
    };
    let mut types = table.columns.iter().flat_map(|column| &column.naming_types);
    types.any(|naming_type| compared.replaced.iter().any(|kind| may_name(naming_type, kind)))
}

fn left_out_of_dumps(name: &Name) -> Error {
    Error::fatal(format!(
        "{name} belongs to an extension, so pg_dump leaves it out, and the mirror lacks it"
    ))
    .fix(format!(
        "Create it in the target as the extension did at the source, or by hand and then with \
             `ALTER EXTENSION … ADD TABLE {name}`"
    ))
}

fn standings(input: &PlanInput<'_>, compared: &Compared, without_type: &HashSet<Oid>) -> Standings {
    let PlanInput { look, record, busy, .. } = input;
    let published: HashSet<_> = look.tables.iter().map(|table| table.oid).collect();
    let mut standings = Standings::new();
    for name in record.tables.keys().filter(|name| record.own(name).is_some()) {
        let is_renamed = record.following(name).is_some_and(|it| published.contains(&it.oid));
        standings
            .insert(name.clone(), if is_renamed { Standing::Busy } else { Standing::Unpublished });
    }
    standings.extend(look.tables.iter().map(|table| (table.name.clone(), Standing::Busy)));
    for table in input.published() {
        let standing = match record.following(&table.name) {
            None => Standing::Due,
            Some(_) if without_type.contains(&table.oid) => Standing::Busy,
            Some(_) => Standing::Following,
        };
        standings.insert(table.name.clone(), standing);
    }
    standings.extend(
        busy.names.iter().chain(&compared.loading).map(|name| (name.clone(), Standing::Busy)),
    );
    standings
}
