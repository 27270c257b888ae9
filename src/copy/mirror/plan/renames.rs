//! Renames a mirror's indexes and constraints: one that only has another name, which saves building
//! it, and a part of a user's partitioned index that has a name which the source uses.
//!
//! Postgres names such parts itself, so two indexes on the same columns compete for the same names.

use std::collections::{HashMap, HashSet};
use std::iter;
use std::sync::Arc;

use super::{ObjectChange, Planner, Standing};
use crate::copy::mirror::compare::Difference;
use crate::copy::mirror::object::{Key, Object};
use crate::copy::mirror::script;

/// Tells a user's objects from the source's, by their qualified names.
struct Ownership<'a> {
    /// The target's objects that have a name, and have never been seen at the source.
    unknown: HashSet<String>,
    /// For an index of the target's that is attached otherwise than at the source, its parent.
    parents: HashMap<&'a str, &'a str>,
}

impl Ownership<'_> {
    /// A part belongs to whoever made the index at the top.
    fn is_users(&self, name: &str) -> bool {
        let top = iter::successors(Some(name), |it| self.parents.get(it).copied()).last();
        top.is_some_and(|it| self.unknown.contains(it))
    }
}

impl<'a> Planner<'a> {
    /// Gives the objects whose differences are settled by this, on both sides.
    pub(super) fn plan_renames(&mut self) -> HashSet<Key> {
        let list = self.input.differences.list.iter().filter(|_| self.input.has_caught_up);
        let differences = Vec::from_iter(list.filter(|it| !self.is(it.object(), Standing::Busy)));
        let ownership = self.ownership();
        let attachments = differences.iter().filter(|it| it.object().is(&["INDEX ATTACH"]));
        let mut renamed = HashSet::new();
        let mut parts = HashSet::new();
        for difference in attachments {
            let attachment = difference.object();
            parts.extend(&attachment.parent);
            if !matches!(difference, Difference::Missing(_))
                && let Some((_, part)) = script::parent_and_part(&attachment.text)
                && ownership.is_users(part)
                && !ownership.unknown.contains(part)
            {
                renamed.extend(attachment.parent.iter().chain([&attachment.key]).cloned());
                self.add(Some(ObjectChange::vacating(attachment, part)));
            }
        }

        let nameless = |object: &'a Object| {
            let text = object.text.replacen(&format!(" {} ", object.name), " ", 1);
            let is_part = parts.contains(&object.key) && !script::is_primary_key(&text);
            (&object.key.kind, &object.tables, text, is_part)
        };
        let mut spare = HashMap::new();
        for difference in differences {
            let object = difference.object();
            match difference {
                _ if object.is(&["NOT NULL"]) || renamed.contains(&object.key) => {}
                Difference::Extra(ours)
                    if ours.rename.is_some() && !ownership.is_users(&qualified_name(ours)) =>
                {
                    spare.insert(nameless(ours), ours);
                }
                Difference::Missing(theirs) => {
                    let Some(ours) = spare.remove(&nameless(theirs)) else { continue };
                    renamed.extend([ours.key.clone(), theirs.key.clone()]);
                    self.add(ObjectChange::renaming(ours, theirs));
                }
                _ => {}
            }
        }
        renamed
    }

    fn ownership(&self) -> Ownership<'a> {
        // A table cannot have a second primary key, so whichever it has counts as the source's.
        let is_unknown = |ours: &Arc<Object>| {
            ours.rename.is_some()
                && !self.came_from_source(ours)
                && !script::is_primary_key(&ours.text)
        };
        let mut ownership = Ownership { unknown: HashSet::new(), parents: HashMap::new() };
        for difference in &self.input.differences.list {
            let ours = difference.object();
            match difference {
                Difference::Missing(_) => {}
                _ if ours.is(&["INDEX ATTACH"]) => {
                    let names = script::parent_and_part(&ours.text);
                    ownership.parents.extend(names.map(|(parent, part)| (part, parent)));
                }
                Difference::Extra(_) if is_unknown(ours) => {
                    ownership.unknown.insert(qualified_name(ours));
                }
                _ => {}
            }
        }
        ownership
    }
}

/// For a constraint, this is also the name of its index.
fn qualified_name(object: &Object) -> String {
    format!("{}.{}", object.schema.as_deref().unwrap_or_default(), object.name)
}
