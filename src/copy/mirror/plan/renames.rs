//! Finds the indexes and constraints that only have another name. Renaming one saves building it.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::{ObjectChange, Planner, Standing};
use crate::copy::mirror::compare::Difference;
use crate::copy::mirror::object::{Key, Object};
use crate::copy::mirror::script;

impl<'a> Planner<'a> {
    /// Gives the objects whose differences are settled by this, on both sides.
    pub(super) fn plan_renames(&mut self) -> HashSet<Key> {
        let differences = &self.input.differences.list;
        let nameless = |object: &'a Object| {
            let text = object.text.replacen(&format!(" {} ", object.name), " ", 1);
            (&object.key.kind, &object.tables, text)
        };
        let attachments =
            differences.iter().map(Difference::object).filter(|it| it.is(&["INDEX ATTACH"]));
        let attached: HashSet<_> = attachments.flat_map(|it| &it.parent).collect();
        let mut spare = HashMap::new();
        let mut renamed = HashSet::new();
        for difference in differences.iter().filter(|_| self.input.has_caught_up) {
            let object = difference.object();
            match difference {
                _ if self.is(object, Standing::Busy) || object.is(&["NOT NULL"]) => {}
                Difference::Extra(ours) if self.may_rename(ours) => {
                    spare.insert(nameless(ours), ours);
                }
                Difference::Missing(theirs) => {
                    let Some(ours) = spare.remove(&nameless(theirs)) else { continue };
                    let change = ObjectChange::renaming(ours, theirs);
                    self.add(
                        match (attached.contains(&ours.key), attached.contains(&theirs.key)) {
                            // A part of a partitioned index cannot stand alone.
                            (true, false) => continue,
                            (false, _) if self.is_users_key(ours) => {
                                change.map(|it| it.keeping(ours))
                            }
                            _ => change,
                        },
                    );
                    renamed.extend([ours.key.clone(), theirs.key.clone()]);
                }
                _ => {}
            }
        }
        renamed
    }

    /// Postgres chooses the names of a new partition's keys, whether or not the partition is followed.
    fn may_rename(&self, ours: &Arc<Object>) -> bool {
        let is_in_our_care = self.is(ours, Standing::Following)
            || ours.root().is_some()
            || self.came_from_source(ours);
        ours.rename.is_some() && is_in_our_care
    }

    /// Whether a user has made this index or constraint, and it can stand beside an equal one.
    fn is_users_key(&self, ours: &Arc<Object>) -> bool {
        !self.came_from_source(ours) && !script::is_primary_key(&ours.text)
    }
}
