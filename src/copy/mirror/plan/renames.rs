//! Gives a mirror's indexes and constraints the source's names, which saves building them.
//!
//! A partitioned index has a *part* on each partition, which Postgres makes and names with the partition.
//! A part cannot be dropped alone, and its name depends on what other indexes there are. So it is known
//! by its table and its root index. One whose name the source uses for another index moves aside first.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::{ObjectChange, Planner, Standing};
use crate::copy::mirror::compare::Difference;
use crate::copy::mirror::object::{KEYS, Key, Object};
use crate::copy::mirror::script;
use crate::model::table::Name;
use crate::runtime::digest::digest;

impl<'a> Planner<'a> {
    /// Gives the objects that need nothing else in this round, on both sides.
    pub(super) fn plan_renames(&mut self) -> HashSet<Key> {
        let list = self.input.differences.list.iter().filter(|it| it.object().rename.is_some());
        let list = Vec::from_iter(list.filter(|it| !self.is(it.object(), Standing::Busy)));
        let mut settled = self.rename_equals(&list);
        let parts = self.rename_parts(&list, &settled);
        settled.extend(parts);
        settled
    }

    /// Pairs the objects that differ only in name. A user's own is left alone, unless it is a primary
    /// key, of which a table cannot have two.
    fn rename_equals(&mut self, list: &[&'a Difference]) -> HashSet<Key> {
        let nameless = |object: &'a Object| {
            let text = object.text.replacen(&format!(" {} ", object.name), " ", 1);
            (&object.key.kind, &object.tables, text)
        };
        let our_parts: HashSet<_> = list.iter().filter_map(|it| place(it.ours()?)).collect();
        let mut spare = HashMap::new();
        let mut settled = HashSet::new();
        for difference in list.iter().filter(|_| self.input.has_caught_up) {
            match difference {
                _ if difference.object().is(&["NOT NULL"]) => {}
                Difference::Extra(ours)
                    if place(ours).is_none()
                        && (self.came_from_source(ours) || script::is_primary_key(&ours.text)) =>
                {
                    spare.insert(nameless(ours), ours);
                }
                Difference::Missing(theirs)
                    if place(theirs).is_none_or(|it| !our_parts.contains(&it)) =>
                {
                    let Some(ours) = spare.remove(&nameless(theirs)) else { continue };
                    settled.extend([ours.key.clone(), theirs.key.clone()]);
                    self.add(ObjectChange::renaming(ours, theirs));
                }
                _ => {}
            }
        }
        settled
    }

    /// `renamed` has the objects that are no parts, and are renamed in this round.
    fn rename_parts(&mut self, list: &[&'a Difference], renamed: &HashSet<Key>) -> HashSet<Key> {
        let keys = || list.iter().filter(|it| it.object().is(&KEYS));
        let missing = keys().filter(|it| it.ours().is_none()).map(|it| it.object());
        let needed_names: HashSet<_> = missing.clone().map(|it| index_name(it)).collect();
        let taken_names: HashSet<_> = keys().flat_map(|it| it.ours()).map(|it| &*it.name).collect();
        let extra = keys().filter(|it| it.theirs().is_none()).map(|it| it.object());
        let leaving = extra.filter(|it| self.came_from_source(it) || renamed.contains(&it.key));
        let leaving_roots: HashSet<_> = leaving.map(|it| index_name(it)).collect();

        let mut settled = HashSet::new();
        let mut changes = Vec::new();
        // The part in each place, unless it moves aside.
        let mut parts = HashMap::new();
        // The next round shows whether a part of theirs is on these tables already.
        let mut unsettled_tables = HashSet::new();
        for difference in keys() {
            let Some(ours) = difference.ours() else { continue };
            let Some((table, root)) = place(ours) else { continue };
            let is_in_the_way = match difference.theirs() {
                Some(theirs) if place(theirs) == place(ours) => continue,
                // Its table is about to leave its tree, and that settles the part.
                Some(theirs)
                    if theirs.tables.first() == Some(table) && theirs.tables != ours.tables =>
                {
                    settled.insert(ours.key.clone());
                    continue;
                }
                Some(_) => true,
                None => needed_names.contains(&index_name(ours)),
            };
            settled.insert(ours.key.clone());
            parts.insert((table, root), (!is_in_the_way).then_some(ours));
            unsettled_tables.extend(leaving_roots.contains(root).then_some(table));
            if is_in_the_way {
                changes.push(ObjectChange::moving_aside(ours, &free_name(ours, &taken_names)));
            }
        }
        // The source has attached an index that stands alone here. It goes if a part has its place.
        for difference in keys() {
            if let Difference::Changed { theirs, ours } = difference
                && place(ours).is_none()
                && place(theirs).is_some_and(|it| parts.contains_key(&it))
            {
                settled.insert(ours.key.clone());
                changes.push(ObjectChange::dropping(ours));
            }
        }
        for theirs in missing.filter(|it| !renamed.contains(&it.key)) {
            let Some(place @ (table, _)) = place(theirs) else { continue };
            if let Some(Some(ours)) = parts.get(&place) {
                changes.push(ObjectChange::renaming(ours, theirs));
            }
            if parts.contains_key(&place) || unsettled_tables.contains(table) {
                settled.insert(theirs.key.clone());
            }
        }
        changes.into_iter().filter(|_| self.input.has_caught_up).for_each(|it| self.add(it));
        settled
    }
}

/// For a part, its table and its root index.
fn place(object: &Arc<Object>) -> Option<(&Name, &str)> {
    object.tables.first().zip(object.extras().root_index.as_deref())
}

/// The qualified name of an index, or of the index behind a key.
fn index_name(object: &Object) -> String {
    format!("{}.{}", object.schema.as_deref().unwrap_or_default(), object.name)
}

fn free_name(part: &Object, taken_names: &HashSet<&str>) -> String {
    let mut number = digest(&*part.text);
    loop {
        let name = format!("\"walstep_renamed_{number:x}\"");
        if !taken_names.contains(&*name) {
            return name;
        }
        number = number.wrapping_add(1);
    }
}
