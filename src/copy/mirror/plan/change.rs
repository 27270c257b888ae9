//! The statements that make, replace, rename or drop one object of a mirror. It is pure.

use std::collections::HashMap;
use std::sync::Arc;

use crate::copy::mirror::object::{KEYS, Key, Object};
use crate::copy::mirror::{record, script};
use crate::copy::table::SET_ASIDE;
use crate::error::Error;
use crate::model::table::Name;
use crate::runtime::digest::digest;

pub struct ObjectChange {
    pub object: Arc<Object>,
    pub action: Action,
    /// Ways to make the change, each one transaction. The first that succeeds is enough.
    pub scripts: Vec<String>,
    /// It comes ahead of the rows, and so is quick enough to share a transaction with other changes.
    pub is_early: bool,
    /// For a table's drop: the partitions that go with it, and are then loaded anew.
    pub dropped_partitions: Vec<Name>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Create,
    Alter,
    Detach,
    Drop,
    /// Drops a table, provided that it has no rows but those of [`ObjectChange::dropped_partitions`].
    DropUnlessOccupied,
}

/// Why the target has refused a change. Another change to the same object is worth a try.
#[derive(Clone)]
pub struct Refusal {
    pub error: Error,
    /// The digest of the change's scripts.
    scripts: u64,
}

pub type Refusals = HashMap<Key, Refusal>;

impl ObjectChange {
    pub fn refused(&self, error: Error) -> Refusal {
        Refusal { error, scripts: digest(self.scripts.concat()) }
    }

    /// Why the target has refused this very change, if it has.
    pub fn refusal_in<'a>(&self, refusals: &'a Refusals) -> Option<&'a Error> {
        let refusal = refusals.get(&self.object.key)?;
        (refusal.scripts == digest(self.scripts.concat())).then_some(&refusal.error)
    }

    /// The tables that it alters, or takes along.
    pub fn tables(&self) -> impl Iterator<Item = &Name> {
        self.object.tables.iter().chain(&self.dropped_partitions)
    }

    fn new(object: &Arc<Object>, action: Action, scripts: Vec<String>) -> Self {
        ObjectChange {
            object: object.clone(),
            action,
            scripts,
            is_early: false,
            dropped_partitions: Vec::new(),
        }
    }

    /// `owner` is the statement that gives the object its owner.
    pub fn creating(theirs: &Arc<Object>, owner: Option<&str>) -> Self {
        let script = create(theirs);
        let with_owner = owner.map(|owner| format!("{script}{owner}"));
        // The target may not offer the source's version.
        let any_version =
            theirs.is(&["EXTENSION"]).then(|| format!("{}{}", theirs.text, record::made(theirs)));
        let scripts = [with_owner, Some(script), any_version].into_iter().flatten().collect();
        ObjectChange::new(theirs, Action::Create, scripts)
    }

    pub fn replacing(theirs: &Arc<Object>, ours: &Object) -> Self {
        let create = create(theirs);
        // Altering spares what depends on the object, where Postgres allows that.
        let in_place = match &*theirs.key.kind {
            "FUNCTION" | "PROCEDURE" | "AGGREGATE" | "VIEW" => {
                Some(create.replacen("CREATE ", "CREATE OR REPLACE ", 1))
            }
            "EXTENSION" => script::move_extension(&theirs.text),
            "RULE" if theirs.text.starts_with("CREATE OR REPLACE VIEW") => Some(create.clone()),
            "NOT NULL" if !theirs.name.is_empty() && theirs.name != ours.name => {
                rename(ours, &theirs.name)
            }
            _ => None,
        };
        let anew = format!("{}{create}", ours.drop.as_deref().unwrap_or_default());
        let beside = set_aside(ours, &create).into_iter().map(|script| script + &create);
        let scripts = in_place
            .into_iter()
            .chain([anew])
            .chain(beside)
            .chain(amend_part(theirs, ours))
            .collect();
        ObjectChange::new(theirs, Action::Alter, scripts)
    }

    pub fn renaming(ours: &Object, theirs: &Arc<Object>) -> Option<Self> {
        let script = match ours.tables.first() {
            // A unique index may have a part that is a constraint.
            Some(table) if ours.is(&["INDEX"]) && theirs.is(&["CONSTRAINT"]) => format!(
                "ALTER TABLE {} ADD CONSTRAINT {} UNIQUE USING INDEX {};",
                table.sql(),
                theirs.name,
                ours.name
            ),
            _ => rename(ours, &theirs.name)?,
        } + &record::made(theirs);
        Some(ObjectChange::new(theirs, Action::Alter, vec![script]))
    }

    pub fn moving_aside(ours: &Arc<Object>, name: &str) -> Option<Self> {
        Some(ObjectChange::new(ours, Action::Alter, vec![rename(ours, name)?]))
    }

    pub fn dropping(ours: &Arc<Object>) -> Option<Self> {
        Some(ObjectChange::new(ours, Action::Drop, vec![ours.drop.as_deref()?.to_owned()]))
    }

    pub fn detaching(ours: &Arc<Object>) -> Option<Self> {
        let [partition, parent, ..] = &*ours.tables else { return None };
        let script = format!("ALTER TABLE {} DETACH PARTITION {};", parent.sql(), partition.sql());
        Some(ObjectChange::new(ours, Action::Detach, vec![script]))
    }

    /// For a drop that is to free a name: a type that is still in use takes another name instead.
    pub fn or_setting_aside(mut self) -> Self {
        self.scripts.extend(set_aside(&self.object, ""));
        self
    }

    /// Leaves the object to its owner alone.
    pub fn revoking(ours: &Object) -> Option<Self> {
        let grants = Arc::new(ours.child(Key::new("ACL", &ours.key.to_string())));
        Some(ObjectChange::new(&grants, Action::Drop, vec![ours.extras().revoke.clone()?]))
    }
}

/// The script that makes an object, and records that. A detail goes with its parent, and needs no
/// record.
pub fn create(theirs: &Object) -> String {
    let script = theirs.under_its_path(theirs.create.as_deref().unwrap_or_default());
    if theirs.parent.is_some() { script } else { format!("{script}\n{}", record::made(theirs)) }
}

/// A part of a partitioned index cannot be dropped. But what its table uses it for can be altered.
fn amend_part(theirs: &Object, ours: &Object) -> Option<String> {
    let table = ours.tables.first().filter(|_| ours.is(&KEYS) && ours.root().is_some())?.sql();
    let [(definition, wanted), (our_definition, present)] =
        [theirs, ours].map(|it| script::split_definition(&it.text));
    let undoings = [("CLUSTER", "SET WITHOUT CLUSTER"), ("REPLICA", "REPLICA IDENTITY DEFAULT")];
    let needed = undoings.iter().filter(|(keyword, _)| script::through(present, keyword).is_some());
    let script: String =
        needed.map(|(_, action)| format!("ALTER TABLE {table} {action};")).collect();
    (definition.trim() == our_definition.trim() && wanted != present).then(|| script + wanted)
}

/// The ways to give a type a name that is free. The tables that use the type then differ from the
/// source's, and are resynced.
fn set_aside(ours: &Object, successor: &str) -> Vec<String> {
    let name = format!("{SET_ASIDE}{:x}", digest(&*ours.text) ^ digest(successor));
    let alone = rename(ours, &name).filter(|_| ours.is(&["TYPE", "DOMAIN", "COLLATION"]));
    let Some(alone) = alone else { return Vec::new() };
    let parts = ours.extras().renames_of_parts.iter().map(|lead| format!("{lead}{name}_part;"));
    // Only a superuser may rename a range's constructors.
    let mut scripts = vec![String::from_iter(parts) + &alone, alone];
    scripts.dedup();
    scripts
}

fn rename(ours: &Object, name: &str) -> Option<String> {
    ours.rename.as_ref().map(|lead| format!("{lead}{name};"))
}
