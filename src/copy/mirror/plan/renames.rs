//! Renames a mirror's indexes and constraints: one that only has another name, which saves building
//! it, and a part of a partitioned index whose name the source gives to another index.
//!
//! Postgres names such parts itself, so two indexes on the same columns compete for the same names.

use std::collections::{HashMap, HashSet};
use std::iter;
use std::sync::Arc;

use super::{ObjectChange, Planner, Standing};
use crate::copy::mirror::compare::Difference;
use crate::copy::mirror::object::{KEYS, Key, Object};
use crate::copy::mirror::script;
use crate::runtime::digest::digest;

/// The target's indexes that differ from the source's, by their qualified names.
#[derive(Default)]
struct Indexes<'a> {
    /// Those that the source lacks.
    extra: HashSet<String>,
    /// Those of them that have never been seen at the source.
    unknown: HashSet<String>,
    /// For each part, the partitioned index to which it is attached.
    parents: HashMap<&'a str, &'a str>,
}

impl Indexes<'_> {
    /// A part belongs to whoever made the index at the top.
    fn belongs_to_user(&self, index: &str) -> bool {
        let top = iter::successors(Some(index), |it| self.parents.get(it).copied()).last();
        top.is_some_and(|it| self.unknown.contains(it))
    }

    /// Whether the attached part has a name that the source gives to another index.
    fn is_misnamed(&self, attachment: &Difference) -> bool {
        let Some((parent, part)) = parent_and_part(attachment.object()) else { return false };
        let has_other_parent = matches!(attachment, Difference::Changed { .. });
        // An extra parent of the source's is only about to be renamed or dropped.
        let is_crossed = has_other_parent && !self.extra.contains(parent);
        is_crossed || (self.belongs_to_user(part) && !self.unknown.contains(part))
    }

    fn free_name(&self, attachment: &Object) -> Option<String> {
        let mut names = (0..=self.extra.len())
            .map(|n| format!("walstep_renamed_{:x}", digest(format!("{}{n}", attachment.text))));
        names.find(|name| !self.extra.iter().any(|it| it.contains(name)))
    }
}

impl<'a> Planner<'a> {
    /// Gives the objects whose differences are settled by this, on both sides.
    pub(super) fn plan_renames(&mut self) -> HashSet<Key> {
        let mut settled = HashSet::new();
        if self.input.has_caught_up {
            let list = self.input.differences.list.iter();
            let list = Vec::from_iter(list.filter(|it| !self.is(it.object(), Standing::Busy)));
            let indexes = self.indexes(&list);
            self.rename_misnamed_parts(&list, &indexes, &mut settled);
            self.rename_equals(&list, &indexes, &mut settled);
        }
        settled
    }

    fn indexes(&self, list: &[&'a Difference]) -> Indexes<'a> {
        let mut indexes = Indexes::default();
        for difference in list.iter().filter(|it| it.object().is(&KEYS)) {
            let ours = difference.object();
            match (difference, parent_and_part(ours)) {
                (Difference::Missing(_), _) => {}
                (_, Some((parent, part))) => _ = indexes.parents.insert(part, parent),
                (Difference::Extra(_), _) => {
                    indexes.extra.insert(index_name(ours));
                    indexes.unknown.extend(self.is_unknown(ours).then(|| index_name(ours)));
                }
                _ => {}
            }
        }
        indexes
    }

    /// A table cannot have a second primary key, so whichever it has counts as the source's.
    fn is_unknown(&self, ours: &Arc<Object>) -> bool {
        !self.came_from_source(ours) && !script::is_primary_key(&ours.text)
    }

    fn rename_misnamed_parts(
        &mut self,
        list: &[&Difference],
        indexes: &Indexes<'_>,
        settled: &mut HashSet<Key>,
    ) {
        let ours = list.iter().filter(|it| !matches!(it, Difference::Missing(_)));
        for attachment in ours.filter(|it| indexes.is_misnamed(it)).map(|it| it.object()) {
            if let Some(name) = indexes.free_name(attachment)
                && let Some(change) = ObjectChange::renaming_part(attachment, &name)
            {
                settled.extend(attachment.parent.iter().chain([&attachment.key]).cloned());
                self.add(Some(change));
            }
        }
    }

    fn rename_equals(
        &mut self,
        list: &[&'a Difference],
        indexes: &Indexes<'_>,
        settled: &mut HashSet<Key>,
    ) {
        let nameless = |object: &'a Object| {
            let text = object.text.replacen(&format!(" {} ", object.name), " ", 1);
            (&object.key.kind, &object.tables, text)
        };
        // For the parts on both sides, the partitioned index to which each is attached.
        let objects = list.iter().map(|it| it.object());
        let parents: HashMap<&Key, &str> =
            objects.filter_map(|it| Some((it.parent.as_ref()?, parent_and_part(it)?.0))).collect();
        let mut spare: HashMap<_, Vec<_>> = HashMap::new();
        for difference in list {
            let object = difference.object();
            match difference {
                _ if object.is(&["NOT NULL", "INDEX ATTACH"]) || settled.contains(&object.key) => {}
                Difference::Extra(ours) if self.may_rename(ours, indexes) => {
                    spare.entry(nameless(ours)).or_default().push(ours);
                }
                Difference::Missing(theirs) => {
                    let parent = parents.get(&theirs.key);
                    // A part cannot stand in for an index of its own, but for a table's one primary key.
                    let takes_any = parent.is_some() || script::is_primary_key(&theirs.text);
                    let fits = spare.get(&nameless(theirs)).into_iter().flatten().filter(|ours| {
                        !settled.contains(&ours.key)
                            && (takes_any || !parents.contains_key(&ours.key))
                    });
                    if let Some(ours) = fits.min_by_key(|ours| parents.get(&ours.key) != parent) {
                        settled.extend([ours.key.clone(), theirs.key.clone()]);
                        self.add(ObjectChange::renaming(ours, theirs));
                    }
                }
                _ => {}
            }
        }
    }

    fn may_rename(&self, ours: &Arc<Object>, indexes: &Indexes<'_>) -> bool {
        ours.rename.is_some()
            && match ours.is(&KEYS) {
                true => {
                    script::is_primary_key(&ours.text)
                        || !indexes.belongs_to_user(&index_name(ours))
                }
                false => !self.is_unknown(ours),
            }
    }
}

fn parent_and_part(object: &Object) -> Option<(&str, &str)> {
    object.is(&["INDEX ATTACH"]).then(|| script::parent_and_part(&object.text))?
}

/// The qualified name of an index, or of the index behind a key.
fn index_name(object: &Object) -> String {
    format!("{}.{}", object.schema.as_deref().unwrap_or_default(), object.name)
}
