//! Gives the copy's tables the names that the source's have now. A table is known by its OID.
//!
//! If the target refuses, the tables are loaded under their new names instead.

use std::collections::HashMap;
use std::sync::Arc;

use super::{Alteration, Note, PlanInput, Step};
use crate::copy::record::TableState;
use crate::copy::table::ddl;
use crate::model::table::Name;
use crate::pg::quote::identifier;

/// All renames are one step, since tables may have swapped their names.
pub fn plan(input: &PlanInput<'_>) -> Vec<Step> {
    let PlanInput { record, target, .. } = input;
    let published: HashMap<_, _> = input.published().map(|table| (table.oid, table)).collect();
    let mut tables = HashMap::new();
    let mut partitions = HashMap::new();
    let mut followed = Vec::new();
    for (name, existing) in &target.tables {
        let Some(entry) = record.own(name).filter(|it| it.copy_oid == Some(existing.oid)) else {
            continue;
        };
        let Some(loaded) = entry.definition.as_ref().filter(|_| entry.hidden_as.is_none()) else {
            continue;
        };
        let Some(present) =
            published.get(&loaded.oid).filter(|_| entry.state == TableState::Loaded)
        else {
            continue;
        };
        tables.extend((present.name != *name).then_some((name, &present.name)));
        // Only a mirror has the source's partitions.
        for part in
            loaded.parts.iter().filter(|_| target.facts.is_mirror && loaded.parts != present.parts)
        {
            let now =
                present.parts.iter().find(|it| it.oid == part.oid).and_then(|it| it.name.as_ref());
            partitions.extend(part.name.as_ref().zip(now).filter(|(from, to)| from != to));
        }
        followed.push((name, entry, loaded));
    }
    let mut renames: HashMap<_, _> = tables.into_iter().chain(partitions).collect();
    let is_taken = |renames: &HashMap<&Name, &Name>, to: &Name| {
        target.tables.contains_key(to) && !renames.contains_key(to)
    };
    while let Some((&from, _)) = renames.iter().find(|(_, to)| is_taken(&renames, to)) {
        renames.remove(from);
    }
    let mut ordered = Vec::from_iter(renames.iter().map(|(from, to)| (*from, *to)));
    ordered.sort_by_key(|(from, _)| (&from.schema, &from.table));
    let script = input.create_schemas(ordered.iter().map(|(_, to)| &to.schema)) + &script(&ordered);
    if renames.is_empty() || input.refusal_of(&script).is_some() {
        return Vec::new();
    }

    let mut notes = Vec::new();
    for (name, entry, loaded) in followed {
        let mut entry = entry.clone();
        let mut renamed = (**loaded).clone();
        for part in renamed.parts.iter_mut().filter_map(|part| part.name.as_mut()) {
            *part = renames.get(part).map_or(&*part, |to| *to).clone();
        }
        let to = renames.get(name).copied().unwrap_or(name);
        if to != name || renamed != **loaded {
            entry.definition = Some(Arc::new(renamed));
            notes.extend([name, to].map(|name| Note::Forget(name.clone())));
            notes.push(Note::Table(to.clone(), entry));
            notes.extend(record.positions.get(name).map(|lsn| Note::Position(to.clone(), *lsn)));
        }
    }
    let told: Vec<_> = ordered.iter().map(|(from, to)| format!("{from} is now {to}")).collect();
    vec![Step::Now(vec![Alteration {
        script,
        notes,
        on_success: Some((log::Level::Info, told.join(", "))),
        on_refusal: Some((log::Level::Debug, "cannot rename tables in the copy".into())),
    }])]
}

/// Each table goes by way of a name that no other has.
fn script(renames: &[(&Name, &Name)]) -> String {
    let mut away = String::new();
    let mut back = String::new();
    for (number, (from, to)) in renames.iter().enumerate() {
        let interim = format!("walstep_renaming_{number}");
        away += &ddl::rename(from, &interim);
        let [old_schema, schema] = [from, to].map(|name| identifier(&name.schema));
        if from.schema != to.schema {
            back += &format!("ALTER TABLE {old_schema}.{interim} SET SCHEMA {schema};");
        }
        back += &format!("ALTER TABLE {schema}.{interim} RENAME TO {};", identifier(&to.table));
    }
    away + &back
}
