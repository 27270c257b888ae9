//! Decides what may be done now about the differences between two schemas. It is pure.
//!
//! The catalog is newer than the stream. So *early* come the objects that rows need, and the rules on
//! who may read them. All else could refuse a row, and waits until the stream has caught up.

mod change;
mod renames;
mod tables;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::compare::{Difference, Differences};
use super::object::{COMMENTS, GRANTS, KEYS, Key, LATE, Object, ROW_SECURITY};
use super::record::Problem;
use crate::copy::record::CopyRecord;
use crate::copy::table::SET_ASIDE;
use crate::error::{Kind, Result};
use crate::model::table::Name;
pub use change::{Action, ObjectChange, Refusals};

/// The kinds of object that cannot have the same name as a table.
pub const NAMED_LIKE_TABLES: [&str; 8] =
    ["TABLE", "FOREIGN TABLE", "VIEW", "MATERIALIZED VIEW", "SEQUENCE", "INDEX", "TYPE", "DOMAIN"];

/// What the copy is doing with a table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    Following,
    /// Its load is about to start, so its rows count for nothing.
    Due,
    /// Being loaded, renamed or altered: it is not to be touched.
    Busy,
    /// It was followed, and is published no longer.
    Unpublished,
}

/// A table that is absent was never followed.
pub type Standings = HashMap<Name, Standing>;

pub struct ObjectsInput<'a> {
    pub differences: &'a Differences,
    /// Those of the target's extra objects that came from the source.
    pub dropped_at_source: &'a HashSet<Key>,
    /// The changes that the target has refused.
    pub refused: &'a Refusals,
    pub record: &'a CopyRecord,
    pub standings: &'a Standings,
    /// Every table has all rows from before this schema, so nothing has to wait.
    pub has_caught_up: bool,
}

#[derive(Default)]
pub struct ObjectsPlan {
    pub changes: Vec<ObjectChange>,
    /// These come before the changes. Each has its reason.
    pub resyncs: HashMap<Name, String>,
    /// For each table that is due, what its load is to build after the rows.
    pub keys: HashMap<Name, Vec<String>>,
    /// The tables that must take no rows, since a change that they need has met a lock.
    pub not_ready: HashSet<Name>,
    /// What the target has refused, or is for a person to make.
    pub problems: Vec<Problem>,
    /// A difference has to wait for a table, or to be tried again.
    pub is_unfinished: bool,
}

/// Fails if a table that is due cannot be made.
pub fn plan(input: &ObjectsInput<'_>) -> Result<ObjectsPlan> {
    let mut planner = Planner::new(input);
    let skipped = planner.plan_renames();
    for difference in &input.differences.list {
        let Object { key, parent, .. } = &**difference.object();
        if !parent.iter().chain([key]).any(|it| skipped.contains(it)) {
            planner.plan_difference(difference);
        }
    }
    planner.close_exposed();
    planner.set_refused_aside()?;
    planner.plan.problems.extend(input.differences.unusable_roles.iter().map(|(role, advice)| {
        Problem {
            key: Key { kind: "ROLE".into(), identity: role.as_str().into() },
            cause: advice.clone(),
        }
    }));
    Ok(planner.plan)
}

struct Planner<'a> {
    input: &'a ObjectsInput<'a>,
    /// The statement that gives a new object its owner.
    owners: HashMap<&'a Key, &'a str>,
    /// The objects whose definition, owner, row security or policies are not the source's yet, each with
    /// whether the difference will last. They get no grants.
    unguarded: HashMap<Key, bool>,
    /// The names of the relations and types that the target lacks.
    needed_names: HashSet<&'a str>,
    /// The tables to which the target has refused to add a partition. An old one may have its bounds.
    refusing_roots: HashSet<&'a Name>,
    /// The partitions that a user has added to the source's tables.
    added_partitions: Vec<&'a Arc<Object>>,
    planned: HashSet<Key>,
    plan: ObjectsPlan,
}

impl<'a> Planner<'a> {
    fn new(input: &'a ObjectsInput<'a>) -> Self {
        let Differences { list, tables, .. } = input.differences;
        let mut owners = HashMap::new();
        let mut unguarded = HashMap::new();
        for difference in list {
            let object = difference.object();
            if let (Difference::Missing(_), Some(parent)) = (difference, &object.parent)
                && object.is(&["OWNER"])
            {
                owners.extend(object.create.as_deref().map(|statement| (parent, statement)));
            }
            if hides_something(difference) {
                let table = object.tables.first().and_then(|name| tables.get(name));
                let guarded =
                    object.parent.as_ref().or(table.map(|table| &table.key)).unwrap_or(&object.key);
                let is_refused = input.refused.contains_key(&object.key);
                *unguarded.entry(guarded.clone()).or_default() |= is_refused;
            }
        }
        let missing =
            list.iter().filter(|it| matches!(it, Difference::Missing(_))).map(Difference::object);
        let named = missing.clone().filter(|it| it.is(&NAMED_LIKE_TABLES));
        let refused = missing.filter(|it| it.is(&["TABLE"]) && input.refused.contains_key(&it.key));
        Planner {
            input,
            owners,
            needed_names: named.map(|it| &*it.key.identity).collect(),
            refusing_roots: refused.filter_map(|it| it.root()).collect(),
            added_partitions: input.added_partitions(),
            unguarded,
            planned: HashSet::new(),
            plan: ObjectsPlan::default(),
        }
    }

    /// The table through which the copy follows this object's table, which may be its partition.
    fn followed<'o>(&self, object: &'o Object) -> Option<(&'o Name, Standing)> {
        let known =
            object.tables.iter().filter_map(|name| Some((name, *self.input.standings.get(name)?)));
        known.min_by_key(|(_, standing)| *standing == Standing::Unpublished)
    }

    fn is(&self, object: &Object, standing: Standing) -> bool {
        self.followed(object).is_some_and(|(_, found)| found == standing)
    }

    fn add(&mut self, change: Option<ObjectChange>) {
        let is_new = |change: &ObjectChange| self.planned.insert(change.object.key.clone());
        let is_early = !self.input.has_caught_up;
        self.plan.changes.extend(change.filter(is_new).map(|it| ObjectChange { is_early, ..it }));
    }

    fn plan_difference(&mut self, difference: &Difference) {
        let object = difference.object();
        let is_for_a_person =
            difference.is_hidden() || difference.theirs().is_some_and(|it| it.create.is_none());
        match self.followed(object) {
            Some((_, Standing::Busy)) => self.plan.is_unfinished = true,
            _ if object.is(&["TABLE", "GENERATED COLUMN", "PARTITION KEY"]) => {
                self.plan_table(difference)
            }
            _ if is_for_a_person => self.plan_advice(difference),
            // The next round shows what the new table or domain has not brought along.
            _ if self.input.differences.is_implied(difference) && !object.is(&KEYS) => {}
            _ if shows_something(difference) && self.is_unguarded(object) => {}
            _ if self.input.has_caught_up
                || comes_early(difference)
                || self.must_go_early(difference) =>
            {
                self.add(self.change(difference))
            }
            Some((table, Standing::Due)) => self.plan_load(difference, table),
            _ => {}
        }
    }

    /// Whether this is an extra object that is in a new one's way, or a view that has the wrong owner.
    fn must_go_early(&self, difference: &Difference) -> bool {
        let Difference::Extra(ours) = difference else { return false };
        let is_in_refusing_root = ours.root().is_some_and(|it| self.refusing_roots.contains(it));
        self.has_needed_name(ours)
            || (ours.is(&["TABLE"]) && is_in_refusing_root)
            || self.input.differences.without_owner.contains(&ours.key)
    }

    fn has_needed_name(&self, ours: &Object) -> bool {
        ours.is(&NAMED_LIKE_TABLES) && self.needed_names.contains(&*ours.key.identity)
    }

    fn is_unguarded(&self, object: &Object) -> bool {
        let table = object.tables.first().and_then(|name| self.input.differences.tables.get(name));
        let keys = object.parent.iter().chain(table.map(|table| &table.key));
        keys.into_iter().any(|key| self.unguarded.contains_key(key))
    }

    /// Takes from all other roles what cannot be guarded as it is at the source.
    fn close_exposed(&mut self) {
        let lasting = self.unguarded.iter().filter(|(_, lasts)| **lasts);
        let open: Vec<_> =
            lasting.filter_map(|(key, _)| self.input.differences.open.get(key)).collect();
        open.into_iter().for_each(|object| self.add(ObjectChange::revoking(object)));
    }

    fn plan_advice(&mut self, difference: &Difference) {
        // Of a hidden object that both sides have, only a cutover must be sure.
        let is_only_hidden =
            difference.is_hidden() && !matches!(difference, Difference::Missing(_));
        if let Some(advice) = difference.advice().filter(|_| !is_only_hidden) {
            let key = difference.object().key.clone();
            self.plan.problems.push(Problem { key, cause: advice.to_owned() });
        }
    }

    fn resync(&mut self, table: &Name, reason: String) {
        self.plan.resyncs.insert(table.clone(), reason);
    }

    /// Before a load, what is out of date goes, as it might refuse the rows. Keys come after them.
    fn plan_load(&mut self, difference: &Difference, table: &Name) {
        match difference {
            Difference::Missing(theirs) if theirs.is(&KEYS) => {
                self.plan.keys.entry(table.clone()).or_default().push(change::create(theirs));
            }
            Difference::Changed { ours, .. } if ours.is(&["CONSTRAINT", "INDEX", "CHECK"]) => {
                self.add(ObjectChange::dropping(ours));
            }
            Difference::Extra(_) => self.add(self.change(difference)),
            _ => {}
        }
    }

    fn change(&self, difference: &Difference) -> Option<ObjectChange> {
        match difference {
            Difference::Missing(theirs) => {
                Some(ObjectChange::creating(theirs, self.owners.get(&theirs.key).copied()))
            }
            Difference::Changed { theirs, ours } if is_only_unattached(theirs, ours) => None,
            Difference::Changed { theirs, ours } => Some(ObjectChange::replacing(theirs, ours)),
            Difference::Extra(ours) => {
                let may_go =
                    self.came_from_source(ours) && !self.input.differences.is_implied(difference);
                let change = ObjectChange::dropping(ours).filter(|_| may_go)?;
                Some(if self.has_needed_name(ours) { change.or_setting_aside() } else { change })
            }
        }
    }

    /// Whether an object that only the target has is not a user's own.
    fn came_from_source(&self, ours: &Arc<Object>) -> bool {
        ours.parent.is_some()
            || ours.is(&["COMMENT", "POLICY"])
            || self.input.dropped_at_source.contains(&ours.key)
            || self.input.differences.without_owner.contains(&ours.key)
            || ours.key.identity.contains(SET_ASIDE)
    }

    /// Turns each change that the target has refused into a problem, a resync or an error.
    fn set_refused_aside(&mut self) -> Result<()> {
        let refused = self.input.refused;
        let changes = std::mem::take(&mut self.plan.changes);
        let (failed, left): (Vec<_>, Vec<_>) =
            changes.into_iter().partition(|change| change.refusal_in(refused).is_some());
        self.plan.changes = left;
        let failures = || failed.iter().filter_map(|it| Some((it, it.refusal_in(refused)?)));
        for (ObjectChange { object, action, .. }, error) in failures() {
            let key = &object.key;
            self.plan.is_unfinished = true;
            match self.followed(object) {
                // A change that has yet to run may be all that this one needs.
                _ if !self.plan.changes.is_empty() => {}
                Some((table, _))
                    if error.kind() == Kind::Temporary && !self.input.has_caught_up =>
                {
                    self.plan.not_ready.insert(table.clone());
                }
                Some((table, Standing::Following))
                    if object.is(&["TABLE"])
                        && *action != Action::Detach
                        && error.kind() != Kind::Temporary =>
                {
                    self.resync(table, format!("the {key} cannot be added: {}", error.cause()));
                }
                Some((_, Standing::Due)) if object.is(&["TABLE"]) || object.is(&ROW_SECURITY) => {
                    // The first failure, such as an extension that is not installed, is the likely cause.
                    let error = match failures().find(|(it, _)| !it.object.is(&["OWNER"])) {
                        Some((first, cause)) if first.object.key != *key => error
                            .clone()
                            .context(format!("the {}: {}; then", first.object.key, cause.cause())),
                        _ => error.clone(),
                    };
                    let verb = if *action == Action::Detach { "detach" } else { "make" };
                    return Err(error.context(format!("cannot {verb} the {key}")));
                }
                _ => self
                    .plan
                    .problems
                    .push(Problem { key: key.clone(), cause: error.cause().to_owned() }),
            }
        }
        Ok(())
    }
}

/// Whether our index needs no more than the `INDEX ATTACH` that makes theirs a part.
fn is_only_unattached(theirs: &Object, ours: &Object) -> bool {
    let [is_their_part, is_our_part] = [theirs, ours].map(|it| it.extras().root_index.is_some());
    is_their_part && !is_our_part && theirs.text == ours.text
}

/// Whether a role could read less once this difference is gone.
fn hides_something(difference: &Difference) -> bool {
    let object = difference.object();
    match difference {
        Difference::Missing(_) => {
            object.is(&ROW_SECURITY) || (object.is(&["POLICY"]) && !object.extras().is_permissive)
        }
        Difference::Changed { .. } => {
            object.is(&["POLICY", "OWNER"]) || object.extras().runs_as_owner
        }
        Difference::Extra(_) => object.extras().is_permissive,
    }
}

/// Whether a role could read more once this difference is gone.
fn shows_something(difference: &Difference) -> bool {
    let object = difference.object();
    object.is(&["ACL"])
        || (object.is(&["POLICY"]) || object.is(&ROW_SECURITY)) && !hides_something(difference)
}

/// Whether rows may need this, or it says who may read them. None of it can refuse a row.
fn comes_early(difference: &Difference) -> bool {
    let object = difference.object();
    if object.is(&["OWNER", "ACL", "POLICY", "TABLE ATTACH"]) || object.is(&ROW_SECURITY) {
        return true;
    }
    let stands_alone = object.tables.is_empty()
        && object.parent.is_none()
        && ![&KEYS[..], &LATE, &COMMENTS, &GRANTS].iter().any(|kinds| object.is(kinds));
    match difference {
        Difference::Missing(_) => stands_alone,
        // An enum's labels are followed in place, at their point in the stream.
        Difference::Changed { .. } => {
            stands_alone && !(object.is(&["TYPE"]) && object.text.contains(" AS ENUM ("))
        }
        Difference::Extra(_) => object.is(&["DATABASE GRANT"]),
    }
}
