//! Finds how two schemas differ. It reads no record, so the cutover can rest on it.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use super::object::{Key, Object};
use super::schema::Schema;
use super::script::unquoted;
use crate::error::Result;
use crate::model::table::Name;

#[derive(Clone)]
pub enum Difference {
    /// Only the source has the object.
    Missing(Arc<Object>),
    Changed {
        theirs: Arc<Object>,
        ours: Arc<Object>,
    },
    /// Only the target has the object.
    Extra(Arc<Object>),
}

#[derive(Default)]
pub struct Differences {
    /// What is to go comes first, dependents ahead of what they depend on.
    pub list: Vec<Difference>,
    /// The differences that only follow from another: the object's table or parent is on one side alone.
    pub implied: HashSet<Key>,
    /// The target's tables.
    pub tables: HashMap<Name, Arc<Object>>,
    /// The target's objects that a role besides the owner may use.
    pub open: HashMap<Key, Arc<Object>>,
    /// As in [`Schema`], of the source.
    pub unusable_roles: BTreeMap<String, String>,
    pub without_owner: HashSet<Key>,
}

impl Difference {
    /// The target's object, or else the source's.
    pub fn object(&self) -> &Arc<Object> {
        match self {
            Difference::Missing(object) | Difference::Extra(object) => object,
            Difference::Changed { ours, .. } => ours,
        }
    }

    pub fn theirs(&self) -> Option<&Arc<Object>> {
        match self {
            Difference::Missing(theirs) | Difference::Changed { theirs, .. } => Some(theirs),
            Difference::Extra(_) => None,
        }
    }

    pub fn ours(&self) -> Option<&Arc<Object>> {
        match self {
            Difference::Extra(ours) | Difference::Changed { ours, .. } => Some(ours),
            Difference::Missing(_) => None,
        }
    }

    /// One of the two roles may not read all of the object.
    pub fn is_hidden(&self) -> bool {
        self.theirs().into_iter().chain([self.object()]).any(|object| object.extras().is_hidden)
    }

    /// What a person can do about it, if the catalog tells.
    pub fn advice(&self) -> Option<&str> {
        let objects = self.theirs().into_iter().chain([self.object()]);
        objects.flat_map(|object| object.extras().advice.as_deref()).next()
    }
}

/// A foreign table joins its partitioned table only at the cutover. Until then, no statement on the
/// mirror's table can reach another database.
pub fn attaches_foreign_partition(object: &Object) -> bool {
    object.is(&["TABLE ATTACH"])
}

impl Differences {
    /// `mean_the_same` is asked about two objects whose texts differ.
    pub fn between(
        source: &Schema,
        target: &Schema,
        mut mean_the_same: impl FnMut(&Object, &Object) -> Result<bool>,
    ) -> Result<Self> {
        let lacks_owner =
            |it: &Object| source.without_owner.contains(it.parent.as_ref().unwrap_or(&it.key));
        let wanted =
            source.objects.iter().filter(|it| !attaches_foreign_partition(it) && !lacks_owner(it));
        let theirs: HashSet<_> = wanted.clone().map(|object| &object.key).collect();
        let ours: HashMap<_, _> = target.objects.iter().map(|it| (&it.key, it)).collect();
        // Where the source has no owner to give, the target's is as good as any.
        let may_stay = |it: &Object| it.is(&["OWNER", "EXTENSION VERSION", "EXTENSION TABLE"]);
        let extra =
            target.objects.iter().rev().filter(|it| !theirs.contains(&it.key) && !may_stay(it));
        let mut list: Vec<_> = extra.cloned().map(Difference::Extra).collect();
        for object in wanted {
            match ours.get(&object.key) {
                None if object.is(&["EXTENSION VERSION"]) => {}
                None => list.push(Difference::Missing(object.clone())),
                Some(&own) if are_equal(object, own, &mut mean_the_same)? => {}
                Some(&own) => {
                    list.push(Difference::Changed { theirs: object.clone(), ours: own.clone() })
                }
            }
        }

        let tables = target.objects.iter().filter(|object| object.is(&["TABLE"]));
        let tables: HashMap<_, _> = tables
            .filter_map(|table| Some((table.tables.first()?.clone(), table.clone())))
            .collect();
        let is_shared = |key: &Key| theirs.contains(key) && ours.contains_key(key);
        let is_implied = |object: &&Arc<Object>| {
            let table = object.tables.first().filter(|_| !object.is(&["TABLE"]));
            object.parent.as_ref().is_some_and(|parent| !is_shared(parent))
                || table.is_some_and(|name| tables.get(name).is_none_or(|it| !is_shared(&it.key)))
        };
        let implied = list.iter().map(Difference::object).filter(is_implied);
        let open = target.objects.iter().filter(|object| object.extras().revoke.is_some());
        Ok(Differences {
            implied: implied.map(|object| object.key.clone()).collect(),
            open: open.map(|object| (object.key.clone(), object.clone())).collect(),
            unusable_roles: source.unusable_roles.clone(),
            without_owner: source.without_owner.clone(),
            list,
            tables,
        })
    }

    pub fn is_implied(&self, difference: &Difference) -> bool {
        self.implied.contains(&difference.object().key)
    }
}

fn are_equal(
    theirs: &Object,
    ours: &Object,
    mean_the_same: &mut impl FnMut(&Object, &Object) -> Result<bool>,
) -> Result<bool> {
    // No statement takes an extension back, and a later server may not offer the earlier version.
    if theirs.is(&["EXTENSION VERSION"]) {
        return Ok(version_numbers(&ours.text) >= version_numbers(&theirs.text));
    }
    let [their_extras, our_extras] = [theirs, ours].map(Object::extras);
    // The operators of a table or a domain belong to its details.
    let has_same_operators =
        their_extras.search_path == our_extras.search_path || theirs.is(&["TABLE", "DOMAIN"]);
    let has_other_root = their_extras.root_index != our_extras.root_index;
    if !has_same_operators || has_other_root || their_extras.is_hidden || our_extras.is_hidden {
        return Ok(false);
    }
    Ok(theirs.text == ours.text
        || unquoted(&theirs.text) == unquoted(&ours.text)
        || mean_the_same(theirs, ours)?)
}

fn version_numbers(version: &str) -> Vec<u64> {
    version.split(|sign: char| !sign.is_ascii_digit()).flat_map(str::parse).collect()
}
