//! Decides which of a mirror's tables are made, detached or dropped.
//!
//! A table is dropped only if its rows will be loaded anew, or the source has dropped it. A followed
//! table that cannot be altered to match is handed back for a resync. A partition that a user has added
//! is detached at once, since a resync, a TRUNCATE or a drop of its parent would take its rows.

use std::collections::HashSet;
use std::sync::Arc;

use super::{Action, ObjectChange, ObjectsInput, Planner, Standing};
use crate::copy::mirror::compare::Difference;
use crate::copy::mirror::object::Object;
use crate::model::table::Name;

impl<'a> ObjectsInput<'a> {
    /// Whether a user has made this table, which the source lacks.
    fn is_users_table(&self, table: &Object) -> bool {
        !self.dropped_at_source.contains(&table.key) && !self.was_followed(table)
    }

    /// Whether the copy's record has the table, by itself or as a partition. It alone knows of one that
    /// was renamed and then dropped between two comparisons.
    fn was_followed(&self, table: &Object) -> bool {
        let Some((name, ancestors)) = table.tables.split_first() else { return false };
        let loaded = ancestors.iter().filter_map(|it| self.record.own(it)?.definition.as_ref());
        let mut parts = loaded.flat_map(|it| &it.parts).flat_map(|part| &part.name);
        self.standings.contains_key(name) || parts.any(|it| it == name)
    }

    /// A user's own partitions whose parents came from the source.
    pub(super) fn added_partitions(&self) -> Vec<&'a Arc<Object>> {
        let extra = self.differences.list.iter().filter(|it| matches!(it, Difference::Extra(_)));
        let tables = extra.map(Difference::object).filter(|it| it.is(&["TABLE"]));
        let mut users_tables = Vec::from_iter(tables.filter(|it| self.is_users_table(it)));
        let names: HashSet<_> = users_tables.iter().flat_map(|it| it.tables.first()).collect();
        // A comparison of some tables may have left out a parent that is the user's too.
        let is_mirrored =
            |it: &Name| self.differences.tables.contains_key(it) && !names.contains(it);
        users_tables.retain(|it| it.tables.get(1).is_some_and(is_mirrored));
        users_tables
    }
}

impl Planner<'_> {
    /// A difference in a table itself, or in a detail that only comes with a new table.
    pub(super) fn plan_table(&mut self, difference: &Difference) {
        let ObjectsInput { differences, has_caught_up, .. } = *self.input;
        let object = difference.object();
        let Some(name) = object.tables.first() else { return };
        let is_table = object.is(&["TABLE"]);
        let is_gone = is_table && matches!(difference, Difference::Extra(_));
        if is_gone && self.input.is_users_table(object) {
            let is_added = self.added_partitions.iter().any(|it| it.key == object.key);
            return self.add(ObjectChange::detaching(object).filter(|_| is_added));
        }
        if is_table && matches!(difference, Difference::Missing(_)) {
            return self.plan_new_table(difference, name);
        }
        if differences.is_implied(difference) {
            return;
        }
        // It has become a partition of a table that is about to be loaded.
        let joins_a_load = difference.theirs().is_some_and(|it| self.is(it, Standing::Due));
        let (name, action) = match self.followed(object) {
            Some((root, Standing::Due)) => (root, Action::Drop),
            // The table would lack the rows that leave with a user's partition.
            Some((root, Standing::Following)) if has_caught_up || self.awaits_detach(root) => {
                return self.resync(root, format!("the {} cannot be altered in place", object.key));
            }
            Some((_, Standing::Following | Standing::Busy)) => return,
            _ if is_gone && !has_caught_up && !self.must_go_early(difference) => return,
            Some((_, Standing::Unpublished)) if is_gone && self.input.was_followed(object) => {
                (name, Action::Drop)
            }
            _ if is_table && is_detached(difference) => {
                return self.add(ObjectChange::detaching(object));
            }
            Some((_, Standing::Unpublished)) if joins_a_load => (name, Action::Drop),
            _ => (name, Action::DropUnlessOccupied),
        };
        let Some(table) = differences.tables.get(name) else { return };
        if self.awaits_detach(name) {
            return;
        }
        // Here it is still a partition, whose rows belong to a table that has kept them at the source.
        for root in table.tables.iter().skip(1) {
            match self.input.standings.get(root) {
                Some(Standing::Busy) => return self.plan.not_ready.extend([name.clone()]),
                Some(Standing::Following) => {
                    self.resync(
                        root,
                        format!("another table has the name of its partition {name}"),
                    );
                }
                _ => {}
            }
        }
        // Its partitions may be followed one by one. They go with it, and are loaded anew.
        let partitions = self.replaceable_partitions(name, joins_a_load);
        if partitions.iter().any(|it| self.input.standings.get(it) == Some(&Standing::Busy)) {
            self.plan.is_unfinished = true;
            return self.plan.not_ready.extend([name.clone()]);
        }
        let change = ObjectChange::dropping(table);
        self.add(change.map(|it| ObjectChange { action, dropped_partitions: partitions, ..it }));
    }

    fn plan_new_table(&mut self, difference: &Difference, name: &Name) {
        let mut change = self.change(difference);
        match (&mut change, self.followed(difference.object())) {
            (_, Some((root, Standing::Due))) if self.awaits_detach(root) => return,
            // The rows of a new partition may still lie in the default one.
            (Some(change), Some((root, Standing::Due))) if root != name => {
                let last = change.scripts.last().cloned().unwrap_or_default();
                change.scripts.push(format!("DELETE FROM {}; {last}", root.sql()));
            }
            (_, Some((root, Standing::Following))) if root == name => {
                self.resync(root, "the mirror lacks it".into());
            }
            // With no partitions on record, nothing else would notice that rows are missing.
            (_, Some((root, Standing::Following)))
                if self.awaits_detach(root)
                    && self
                        .input
                        .record
                        .own(root)
                        .is_some_and(|it| it.filled_parts().is_empty()) =>
            {
                self.resync(root, format!("the rows of {name} may lie in another partition"));
            }
            _ => {}
        }
        self.add(change);
    }

    /// Whether a user's partition has yet to leave the table.
    fn awaits_detach(&self, table: &Name) -> bool {
        self.added_partitions.iter().any(|it| it.tables.contains(table))
    }

    /// The table's partitions in the target, at any level, whose rows a load has brought and would again.
    fn replaceable_partitions(&self, table: &Name, joins_a_load: bool) -> Vec<Name> {
        let is_replaceable = |name: &&Name| {
            self.input
                .standings
                .get(name)
                .is_some_and(|it| *it != Standing::Unpublished || joins_a_load)
        };
        let tables = self.input.differences.tables.iter();
        let partitions = tables.filter(|(name, it)| *name != table && it.tables.contains(table));
        partitions.map(|(name, _)| name).filter(is_replaceable).cloned().collect()
    }
}

/// Whether the object's table is a partition in the target alone.
fn is_detached(difference: &Difference) -> bool {
    difference.object().root().is_some()
        && difference.theirs().is_some_and(|it| it.root().is_none())
}
