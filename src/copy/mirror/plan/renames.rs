//! Gives a mirror's indexes and constraints the source's names, which saves building them.
//!
//! A partitioned index has a *part* on each partition, which Postgres makes and names with the partition.
//! A part cannot be dropped alone, and its name depends on what other indexes there are. So it is known
//! by its table and its root index. A primary key is known by its table alone, and counts as no part.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::{ObjectChange, Planner, Standing};
use crate::copy::mirror::compare::Difference;
use crate::copy::mirror::object::{KEYS, Key, Object};
use crate::copy::mirror::script;
use crate::model::table::Name;
use crate::runtime::digest::digest;

/// A table, and the root index of which it has a part.
type Place<'a> = (&'a Name, &'a str);

impl<'a> Planner<'a> {
    /// Gives the objects, on both sides, that need nothing else or must wait for the next round.
    pub(super) fn plan_renames(&mut self) -> HashSet<Key> {
        let list = self.input.differences.list.iter().filter(|it| it.object().rename.is_some());
        let list = Vec::from_iter(list.filter(|it| !self.is(it.object(), Standing::Busy)));
        let renamed = self.rename_equals(&list);
        let keys = Vec::from_iter(list.into_iter().filter(|it| it.object().is(&KEYS)));
        let moved = self.move_aside(&keys, &renamed);
        let parts = self.rename_parts(&keys, &renamed, &moved);
        renamed.into_iter().chain(moved).chain(parts).collect()
    }

    fn add_if_caught_up(&mut self, change: Option<ObjectChange>) {
        self.add(change.filter(|_| self.input.has_caught_up));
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
        let mut renamed = HashSet::new();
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
                    renamed.extend([ours.key.clone(), theirs.key.clone()]);
                    self.add(ObjectChange::renaming(ours, theirs));
                }
                _ => {}
            }
        }
        renamed
    }

    /// Frees each name that the source has for another index, if ours cannot or must not be dropped.
    fn move_aside(&mut self, keys: &[&'a Difference], renamed: &HashSet<Key>) -> HashSet<Key> {
        let missing = keys.iter().filter(|it| it.ours().is_none());
        let needed_names: HashSet<_> = missing.map(|it| index_name(it.object())).collect();
        let taken_names: HashSet<_> =
            keys.iter().flat_map(|it| it.ours()).map(|it| &*it.name).collect();
        let mut moved = HashSet::new();
        for difference in keys.iter().filter(|it| !renamed.contains(&it.object().key)) {
            let ours = difference.object();
            let is_in_the_way = match difference {
                Difference::Missing(_) => false,
                Difference::Changed { theirs, .. } => {
                    place(ours).is_some()
                        && place(ours) != place(theirs)
                        && !changes_tree(difference)
                }
                Difference::Extra(_) => {
                    (place(ours).is_some() || !self.came_from_source(ours))
                        && needed_names.contains(&index_name(ours))
                }
            };
            if is_in_the_way {
                moved.insert(ours.key.clone());
                self.add_if_caught_up(ObjectChange::moving_aside(
                    ours,
                    &free_name(ours, &taken_names),
                ));
            }
        }
        moved
    }

    /// Gives each part the name of the source's in its place, and keeps a second one from being made.
    fn rename_parts(
        &mut self,
        keys: &[&'a Difference],
        renamed: &HashSet<Key>,
        moved: &HashSet<Key>,
    ) -> HashSet<Key> {
        let is_misplaced = |it: &&&Difference| {
            it.theirs().is_none_or(|theirs| place(theirs) != place(it.object()))
        };
        let misplaced = keys.iter().filter(is_misplaced).flat_map(|it| it.ours());
        let our_parts: HashMap<_, _> = misplaced.filter_map(|it| Some((place(it)?, it))).collect();
        let extra = keys.iter().filter(|it| it.theirs().is_none()).map(|it| it.object());
        let leaving = extra.filter(|it| self.came_from_source(it) || renamed.contains(&it.key));
        let leaving_roots: HashSet<_> = leaving.map(|it| index_name(it)).collect();
        // Once such a root is renamed or dropped, the next round shows which parts these tables lack.
        let with_leaving_root = our_parts.keys().filter(|(_, root)| leaving_roots.contains(*root));
        let waiting_tables: HashSet<_> = with_leaving_root.map(|(table, _)| *table).collect();

        let mut skipped: HashSet<_> = our_parts.values().map(|it| it.key.clone()).collect();
        for difference in keys.iter().filter(|it| !renamed.contains(&it.object().key)) {
            let Some(wanted @ (table, _)) = difference.theirs().and_then(place) else { continue };
            let change = match (difference, our_parts.get(&wanted)) {
                (Difference::Missing(theirs), Some(ours)) if !moved.contains(&ours.key) => {
                    ObjectChange::renaming(ours, theirs)
                }
                (Difference::Missing(_), Some(_)) => None,
                (Difference::Missing(_), None) if waiting_tables.contains(table) => None,
                // The source has attached an index that stands alone here, where another has its place.
                (Difference::Changed { ours, .. }, Some(_)) if place(ours).is_none() => {
                    ObjectChange::dropping(ours)
                }
                _ => continue,
            };
            skipped.insert(difference.object().key.clone());
            self.add_if_caught_up(change);
        }
        skipped
    }
}

/// `None` unless it is a part.
fn place(object: &Arc<Object>) -> Option<Place<'_>> {
    object.tables.first().zip(object.extras().root_index.as_deref())
}

/// Whether the object's table has other parents at the source. Following that settles its parts too.
fn changes_tree(difference: &Difference) -> bool {
    let ours = &difference.object().tables;
    difference.theirs().is_some_and(|it| it.tables.first() == ours.first() && it.tables != *ours)
}

/// The qualified name of an index, or of the index behind a key.
fn index_name(object: &Object) -> String {
    format!("{}.{}", object.schema.as_deref().unwrap_or_default(), object.name)
}

fn free_name(index: &Object, taken_names: &HashSet<&str>) -> String {
    let mut number = digest(&*index.text);
    loop {
        let name = format!("\"walstep_renamed_{number:x}\"");
        if !taken_names.contains(&*name) {
            return name;
        }
        number = number.wrapping_add(1);
    }
}
