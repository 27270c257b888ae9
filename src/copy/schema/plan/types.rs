//! Gives the copy the enums, domains and collations that its columns need, and follows enum labels.
//!
//! A label's rename sends no event, yet rows carry the old text before it and the new text after.
//! So the copy keeps the old label until a row is refused for the new one, or the stream has caught
//! up. Where one text may have stood for two labels, the tables that use the enum are resynced.
//!
//! A type that the copy will not take is passed over with a warning, since no row may need it. The
//! row or the table that does will say so.

use std::collections::HashSet;

use super::{Alteration, Note, PlanInput, Step, TableResync, labels};
use crate::copy::record::types::{TypeKind, TypeRecord};
use crate::copy::schema::look::SourceType;
use crate::copy::table::SET_ASIDE;
use crate::pg::quote;
use crate::protocol::pgoutput::Oid;

#[derive(Default)]
pub struct TypesPlan {
    /// One for each type, since a new label can be used only once it is committed.
    pub steps: Vec<Step>,
    /// The source's tables that need a type which the copy will still lack.
    pub lacking: HashSet<Oid>,
    /// The types that the steps create, as Postgres prints their names.
    pub coming: HashSet<String>,
    /// A label's rename waits for its point in the stream.
    pub renames_wait: bool,
}

struct Planner<'a> {
    input: &'a PlanInput<'a>,
    /// The source's tables whose rows, from here on, have the present labels.
    up_to_date: HashSet<Oid>,
    resyncs: Vec<TableResync>,
    /// The schemas that the steps need.
    schemas: Vec<&'a String>,
    plan: TypesPlan,
}

pub fn plan(input: &PlanInput<'_>) -> TypesPlan {
    let has_caught_up = input.has_caught_up();
    let refused_label = input.refused_row.filter(|row| row.is_for_a_label()).map(|row| &row.table);
    let tables =
        input.look.tables.iter().filter(|it| has_caught_up || Some(&it.name) == refused_label);
    let up_to_date = tables.chain(input.due()).map(|table| table.oid).collect();
    let mut planner = Planner {
        input,
        up_to_date,
        resyncs: Vec::new(),
        schemas: Vec::new(),
        plan: TypesPlan::default(),
    };
    input.look.types.iter().for_each(|now| planner.plan_type(now));

    let Planner { resyncs, schemas, mut plan, .. } = planner;
    let schemas = input.create_schemas(schemas.into_iter());
    if !schemas.is_empty() && input.refusal_of(&schemas).is_none() {
        plan.steps.insert(0, Step::Now(vec![Alteration::of_script(schemas)]));
    }
    plan.steps.splice(0..0, Step::resync(resyncs));
    plan
}

impl<'a> Planner<'a> {
    fn plan_type(&mut self, now: &'a SourceType) {
        let PlanInput { record, target, .. } = self.input;
        let before = record.types.get(&now.record.oid);
        let labels_of = |it: &TypeRecord| target.facts.labels.get(&it.title());
        let may_create = !target.facts.is_mirror && now.record.kind != TypeKind::Other;
        match (labels_of(&now.record), before.and_then(|it| Some((it, labels_of(it)?)))) {
            // The source has replaced a type that we made, and ours might round or cut the values.
            (Some(_), _) if before.is_none() && may_create && self.set_namesake_aside(now) => {}
            (Some(labels), _) => {
                // Under another name, it is not the type that was recorded.
                let before = before.filter(|before| before.title() == now.record.title());
                self.follow(now, before, labels, String::new());
            }
            (None, Some((before, labels))) => {
                let script = move_type(before, &now.record, now.extension.as_deref());
                if !self.follow(now, Some(before), labels, script) {
                    self.plan.lacking.extend(&now.tables);
                }
            }
            (None, None) if may_create && self.create(now) => {}
            (None, None) => self.plan.lacking.extend(&now.tables),
        }
    }

    /// Gives whether there is such a type to set aside. The next plan then creates the new one.
    fn set_namesake_aside(&mut self, now: &'a SourceType) -> bool {
        let is_namesake = |old: &&TypeRecord| {
            old.created
                && old.title() == now.record.title()
                && (old.kind == TypeKind::Domain || now.record.kind == TypeKind::Domain)
                && self.input.look.types.iter().all(|it| it.record.oid != old.oid)
        };
        let Some(old) = self.input.record.types.values().find(is_namesake) else { return false };
        let aside = TypeRecord { name: format!("{SET_ASIDE}{}", old.oid), ..old.clone() };
        self.add(now, move_type(old, &aside, None), aside, Vec::new())
    }

    /// Like a table, a domain comes without its default and its NOT NULL.
    fn create(&mut self, now: &'a SourceType) -> bool {
        let name = now.record.sql();
        let script = match now.record.kind {
            TypeKind::Collation => format!("CREATE COLLATION {name} ({});", now.options),
            TypeKind::Domain => {
                let known = now
                    .collation
                    .as_ref()
                    .filter(|it| self.input.target.facts.collations.contains(*it));
                // The next plan knows whether the collation could be created.
                if now.collation.is_some() && known.is_none() && !self.plan.steps.is_empty() {
                    return self.plan.coming.insert(now.printed.clone());
                }
                let collate =
                    known.map_or(String::new(), |collation| format!(" COLLATE {collation}"));
                format!("CREATE DOMAIN {name} AS {}{collate};", now.base)
            }
            TypeKind::Enum | TypeKind::Other => {
                let labels: Vec<_> =
                    now.record.labels.iter().map(|it| quote::literal(&it.text)).collect();
                format!("CREATE TYPE {name} AS ENUM ({});", labels.join(", "))
            }
        };
        // A check that needs a function of the source's is left out. The rows have passed it there.
        let checks = now.checks.iter().map(|check| Alteration {
            on_refusal: Some((log::Level::Info, format!("the copy's {name} goes without {check}"))),
            ..Alteration::of_script(format!("ALTER DOMAIN {name} ADD {check};"))
        });
        let created = TypeRecord { created: true, ..now.record.clone() };
        let is_planned = self.add(now, script, created, checks.collect());
        self.plan.coming.extend(is_planned.then(|| now.printed.clone()));
        is_planned
    }

    /// `held` are the labels in the copy. Gives false if the target has refused the change.
    fn follow(
        &mut self,
        now: &'a SourceType,
        before: Option<&TypeRecord>,
        held: &[String],
        mut script: String,
    ) -> bool {
        let is_used_by = |tables: &HashSet<Oid>| now.tables.iter().any(|it| tables.contains(it));
        let recorded = before.map(|before| before.labels.as_slice());
        let labels =
            labels::compare(recorded, &now.record.labels, held, is_used_by(&self.up_to_date));
        // A table that is being loaded cannot be marked for another load.
        if labels.unsure && is_used_by(&self.input.busy.oids) {
            return true;
        }
        if labels.unsure {
            let reason =
                format!("the labels of {} may have changed their meaning", now.record.sql());
            let followed = self.input.record.tables.keys();
            let users = followed.filter(|name| {
                self.input.record.following(name).is_some_and(|it| now.tables.contains(&it.oid))
            });
            self.resyncs.extend(users.filter_map(|name| self.input.resync(name, &reason)));
        }
        self.plan.renames_wait |= labels.result != now.record.labels;
        for action in labels.actions {
            script += &format!("ALTER TYPE {} {action};", now.record.sql());
        }
        let created = before.is_some_and(|before| before.created);
        let after = TypeRecord { labels: labels.result, created, ..now.record.clone() };
        (script.is_empty() && before == Some(&after)) || self.add(now, script, after, Vec::new())
    }

    /// Gives false if the target has refused this script.
    fn add(
        &mut self,
        now: &'a SourceType,
        script: String,
        after: TypeRecord,
        further: Vec<Alteration>,
    ) -> bool {
        if self.input.refusal_of(&script).is_some() {
            return false;
        }
        self.schemas.push(&now.record.schema);
        let on_refusal =
            Some((log::Level::Warn, format!("the copy cannot follow {}", after.sql())));
        let first =
            Alteration { script, notes: vec![Note::Type(after)], on_success: None, on_refusal };
        self.plan.steps.push(Step::Now([first].into_iter().chain(further).collect()));
        true
    }
}

fn move_type(before: &TypeRecord, now: &TypeRecord, extension: Option<&str>) -> String {
    let mut script = String::new();
    if before.name != now.name {
        script += &format!("ALTER {} RENAME TO {};", before.title(), quote::identifier(&now.name));
    }
    if before.schema != now.schema {
        // Moved alone, a type would keep its extension from ever following it.
        let what = match extension {
            Some(extension) => format!("EXTENSION {}", quote::identifier(extension)),
            None => format!("{} {}", now.keyword(), quote::qualified(&before.schema, &now.name)),
        };
        script += &format!("ALTER {what} SET SCHEMA {};", quote::identifier(&now.schema));
    }
    script
}
