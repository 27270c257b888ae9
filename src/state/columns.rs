//! What `--exclude-column` remembers: the tables that each is about, and every name that each of
//! their columns has been seen under.
//!
//! The stream names a column as it was called at that row, and the catalog only as it is called
//! now. A column's number lasts, but the stream does not give it. So it is inferred from the names
//! and their order, and where that leaves a doubt, each column that it could be counts.
//!
//! The record only grows, so each write replaces the file by a rename, and a crash leaves it whole.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::record::Record;
use crate::id::Origin;
use crate::model::table::Name;
use crate::protocol::pgoutput::Oid;

#[derive(Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Columns {
    /// The cluster and the database. Elsewhere an oid means another table.
    database: Option<(u64, String)>,
    /// By the exclusion, as it prints.
    families: BTreeMap<String, Vec<History>>,
    #[serde(skip)]
    pub is_unsaved: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct History {
    pub oid: Oid,
    pub names: Vec<Name>,
    /// It has had partitions or children.
    pub is_parent: bool,
    /// The names of each column, in the order of their numbers, dropped ones too.
    columns: Vec<BTreeSet<String>>,
}

/// A table as the catalog shows it now (`sql/excluded_columns.sql`).
#[derive(Deserialize)]
pub struct Layout {
    pub oid: Oid,
    pub name: Name,
    pub is_parent: bool,
    /// `None` is one that was dropped.
    pub columns: Vec<Option<String>>,
}

impl Record for Columns {
    const FILE: &'static str = "columns";
    const FORMAT: u32 = 1;
    const SIZE: usize = 1;
}

impl Columns {
    pub fn forget_if_not_of(&mut self, origin: &Origin) {
        let database = Some((origin.system_id, origin.database.clone()));
        if self.database != database {
            *self = Columns { database, ..Columns::default() };
        }
    }

    /// Empty for an exclusion that was never accepted.
    pub fn family(&self, exclusion: &str) -> &[History] {
        self.families.get(exclusion).map_or(&[], Vec::as_slice)
    }

    pub fn set_family(&mut self, exclusion: &str, family: Vec<History>) {
        self.is_unsaved |= self.family(exclusion) != family;
        self.families.insert(exclusion.to_owned(), family);
    }
}

/// Adds what the catalog shows to what is known.
pub fn learn(family: &mut Vec<History>, layout: Layout) {
    let place = family.iter().position(|it| it.oid == layout.oid).unwrap_or_else(|| {
        family.push(History { oid: layout.oid, ..History::default() });
        family.len() - 1
    });
    let history = &mut family[place];
    history.is_parent |= layout.is_parent;
    if !history.names.contains(&layout.name) {
        history.names.push(layout.name);
    }
    history.columns.resize(layout.columns.len().max(history.columns.len()), BTreeSet::new());
    for (names, name) in history.columns.iter_mut().zip(layout.columns) {
        names.extend(name);
    }
}

impl History {
    pub fn had(&self, name: &str) -> bool {
        self.is_alias(name, name)
    }

    /// Whether a column that was ever called `name` was ever called `excluded`.
    pub fn is_alias(&self, name: &str, excluded: &str) -> bool {
        self.columns.iter().any(|names| names.contains(name) && names.contains(excluded))
    }

    /// For each of a row's columns, whether it may be one that was ever called `excluded`. It
    /// also learns from the row.
    pub fn find(&mut self, row: &[&str], excluded: &str) -> Vec<bool> {
        let candidates = self.candidates(row, excluded);
        // The catalog may never have shown that name, if it came and went within the backlog.
        // A guess must not hide a column for good, so it may only fall on those that are dropped.
        for (_, numbers) in row.iter().zip(&candidates).filter(|(name, _)| **name == excluded) {
            if numbers.len() == 1 || numbers.iter().all(|it| self.columns[*it].is_empty()) {
                numbers.iter().for_each(|it| _ = self.columns[*it].insert(excluded.to_owned()));
            }
        }
        let is_excluded = |number: &usize| self.columns[*number].contains(excluded);
        let marked = row.iter().zip(candidates);
        marked.map(|(name, numbers)| *name == excluded || numbers.iter().any(is_excluded)).collect()
    }

    /// The columns that each name in a row could stand for.
    fn candidates(&self, row: &[&str], excluded: &str) -> Vec<Vec<usize>> {
        let count = self.columns.len();
        let called = |name: &str, among: Range<usize>| -> Vec<usize> {
            among.filter(|&number| self.columns[number].contains(name)).collect()
        };
        let sole = |name: &&str| match called(name, 0..count)[..] {
            [number] => Some(number),
            _ => None,
        };
        let mut claimed: Vec<_> = row.iter().map(sole).collect();
        // Out of order, the excluded name is that of another column, if there is one in its place.
        if let Some(place) = row.iter().position(|name| *name == excluded)
            && in_order(&claimed)[place].is_none()
        {
            let claim = claimed[place].take();
            if between(&in_order(&claimed), place, count).is_empty() {
                claimed[place] = claim;
            }
        }
        let sure = in_order(&claimed);
        let candidates = |(place, name): (usize, &&str)| {
            let possible = between(&sure, place, count);
            let known = called(name, possible.clone());
            if known.is_empty() || sure[place] != claimed[place] {
                possible.collect()
            } else {
                known
            }
        };
        row.iter().enumerate().map(candidates).collect()
    }
}

/// Leaves out the numbers that stand out of order, whose names have belonged to other columns too.
fn in_order(numbers: &[Option<usize>]) -> Vec<Option<usize>> {
    let checked = |place: usize| {
        numbers[place].filter(|number| {
            numbers[..place].iter().flatten().all(|earlier| earlier < number)
                && numbers[place + 1..].iter().flatten().all(|later| later > number)
        })
    };
    (0..numbers.len()).map(checked).collect()
}

/// The numbers, of `count` in all, that its neighbours leave for a place in a row.
fn between(sure: &[Option<usize>], place: usize, count: usize) -> Range<usize> {
    let start = sure[..place].iter().flatten().next_back().map_or(0, |number| number + 1);
    start..sure[place + 1..].iter().flatten().next().copied().unwrap_or(count)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each layout is a look at the catalog, with `-` for a dropped column.
    fn history(layouts: &[&str]) -> History {
        let mut family = Vec::new();
        for layout in layouts {
            let columns = layout.split(' ').map(|it| (it != "-").then(|| it.to_owned())).collect();
            let name = Name { schema: "public".into(), table: "users".into() };
            learn(&mut family, Layout { oid: 1, name, is_parent: false, columns });
        }
        family.remove(0)
    }

    fn shown(history: &mut History, row: &str) -> String {
        let row: Vec<_> = row.split(' ').collect();
        let marked = row.iter().zip(history.find(&row, "hash"));
        marked.filter(|(_, hidden)| !hidden).map(|(name, _)| *name).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn a_column_is_found_under_names_that_the_catalog_never_showed() {
        for (now, row, expected) in [
            ("id secret note", "id secret note", "id note"),
            ("id secret note", "id passing note", "id note"),
            ("id - note", "id passing note", "id note"),
            ("id - note", "id note", "id note"),
            ("id - note more", "id note passing", "id note passing"),
            ("id - - note", "id note", "id note"),
            ("id hash remark", "id hash passing", "id passing"),
            ("id secret note hash", "id secret note hash", "id note"),
            // The two have swapped their names.
            ("id note hash", "id note hash", "id"),
            ("id hash note", "id note hash", "id"),
            // Either could be it.
            ("id secret remark", "id this that", "id"),
        ] {
            let history = &mut history(&["id hash note", now]);
            assert_eq!(shown(history, row), expected, "{row}, and now {now}");
        }
    }

    #[test]
    fn a_column_that_had_the_name_only_in_the_backlog_stays_hidden() {
        let history = &mut history(&["id hash note", "id - note secret"]);
        assert_eq!(shown(history, "id note hash"), "id note");
        assert_eq!(shown(history, "id note secret"), "id note");
    }
}
