//! Orders the loads that are due, and lets the tables of a first load appear together.
//!
//! Outside a mirror, a finished table takes another name, and follows the stream under it. Once all
//! are level with the stream, they get their own names in one transaction. A crash keeps the
//! finished ones, and the committed parts of the others.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::{Alteration, Note, PlanInput, Step};
use crate::copy::load::{Order, Unit};
use crate::copy::record::{TableRecord, TableState};
use crate::copy::table::{MOST_LOCKED, ddl};
use crate::model::definition::Definition;
use crate::model::table::Name;

/// For a copy that is no mirror.
pub fn plan(input: &PlanInput<'_>) -> Vec<Step> {
    let record = input.record;
    let mut hidden: Vec<_> = record.hidden().collect();
    hidden.sort_by_key(|name| (&name.schema, &name.table));
    let published: HashSet<_> = input.look.tables.iter().map(|table| &table.name).collect();
    let is_unwanted = |name: &&Name| !published.contains(name) && !input.busy.names.contains(name);
    let unwanted: Vec<_> = hidden.iter().copied().filter(is_unwanted).collect();
    if !unwanted.is_empty() {
        return unwanted.chunks(MOST_LOCKED).map(|some| discard(input, some)).collect();
    }
    if input.due().next().is_some() {
        // Loads that made a schema at the same time would wait for each other.
        let schemas = input.create_schemas(input.due().map(|table| &table.name.schema));
        if !schemas.is_empty() && input.refusal_of(&schemas).is_none() {
            return vec![Step::Now(vec![Alteration::of_script(schemas)])];
        }
        return vec![order(input, input.due(), HashMap::new())];
    }
    let is_level =
        |name: &&Name| record.following(name).is_some() && !record.positions.contains_key(name);
    if input.busy.is_any_hidden || !hidden.iter().all(is_level) {
        return Vec::new();
    }
    hidden.chunks(MOST_LOCKED).map(|some| reveal(input, some)).collect()
}

/// Drops hidden tables. If they are still published, they start anew.
fn discard(input: &PlanInput<'_>, names: &[&Name]) -> Step {
    let tables: Vec<_> = names.iter().map(|name| input.record.location(name).sql()).collect();
    let script = format!("DROP TABLE IF EXISTS {};", tables.join(", "));
    // A table that cannot be dropped stays behind under its hidden name.
    let script = if input.refusal_of(&script).is_some() { String::new() } else { script };
    Step::Now(vec![Alteration {
        script,
        notes: names.iter().map(|&name| Note::Forget(name.clone())).collect(),
        on_success: None,
        on_refusal: Some((log::Level::Warn, format!("cannot drop {}", tables.join(", ")))),
    }])
}

fn reveal(input: &PlanInput<'_>, names: &[&Name]) -> Step {
    let record = input.record;
    let script: String =
        names.iter().map(|name| ddl::rename(&record.location(name), &name.table)).collect();
    if input.refusal_of(&script).is_some() {
        return discard(input, names);
    }
    let shown = |&name: &&Name| {
        Some(Note::Table(
            name.clone(),
            TableRecord { hidden_as: None, ..record.own(name)?.clone() },
        ))
    };
    Step::Now(vec![Alteration {
        script,
        notes: names.iter().filter_map(shown).collect(),
        on_success: None,
        on_refusal: Some((log::Level::Warn, "the first load starts again".into())),
    }])
}

/// Each table is loaded alone. But outside a mirror, new tables appear together: they are hidden until
/// all are finished, or where the user has made some, they share a transaction.
///
/// `keys` has the scripts that build a mirror's keys after the rows.
pub fn order<'a>(
    input: &PlanInput<'_>,
    due: impl Iterator<Item = &'a Arc<Definition>> + Clone,
    mut keys: HashMap<Name, Vec<String>>,
) -> Step {
    let PlanInput { record, target, busy, .. } = input;
    let is_first = |name: &Name| {
        !target.facts.is_mirror
            && record
                .own(name)
                .is_some_and(|it| it.state == TableState::New || it.hidden_as.is_some())
    };
    let first = due.clone().filter(|table| is_first(&table.name));
    let is_users = |name: &Name| target.tables.get(name).is_some_and(|own| own.name == *name);
    let share = first.clone().any(|table| is_users(&table.name));
    let hide =
        !share && (first.count() > 1 || busy.is_any_hidden || record.hidden().next().is_some());
    let mut units = Vec::new();
    let mut shared: Vec<Unit> = Vec::new();
    for table in due {
        let is_first = is_first(&table.name);
        let order = Order {
            table: table.clone(),
            version: input.look.version_for(table.oid),
            hidden: is_first && hide,
            is_tiny: false,
            after_rows: keys.remove(&table.name).unwrap_or_default(),
            progress: Arc::default(),
        };
        match shared.last_mut() {
            _ if !(is_first && share) => units.push(vec![order]),
            Some(unit) if unit.len() < MOST_LOCKED => unit.push(order),
            _ => shared.push(vec![order]),
        }
    }
    units.extend(shared);
    Step::Load(units)
}
