//! One table that an exclusion applies to, and every name that its columns have been seen under.
//!
//! The stream names a column as it was called when the row was written, and the catalog only as it
//! is called at present. A column's number never changes, but the stream does not give the number.
//! So the number is inferred from the names and their order. Where that leaves a doubt, every
//! possible column counts.

use std::collections::BTreeSet;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::model::table::Name;
use crate::protocol::pgoutput::Oid;

/// Columns are numbered from 0. Format 1 has only `oid`, `names`, `is_parent` and `columns`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ColumnHistory {
    pub oid: Oid,
    /// The table's names, oldest first.
    pub names: Vec<Name>,
    /// The table has had partitions or children.
    pub is_parent: bool,
    /// The table is covered only because its columns look like those of the excluded table.
    pub is_lookalike: bool,
    /// The likeness may be chance, so the user is asked whether to hide the table's column.
    pub is_doubtful: bool,
    /// The names of each column, in the order of their numbers, dropped ones too.
    pub columns: Vec<BTreeSet<String>>,
    /// The columns that are known to be the excluded column.
    pub excluded: BTreeSet<usize>,
    /// The columns that may hold the excluded column's values.
    pub suspected: BTreeSet<usize>,
    /// The columns that are newer than the exclusion.
    pub later: BTreeSet<usize>,
    /// The columns that are dropped or generated, which a row may lack.
    pub absent: BTreeSet<usize>,
    /// The columns that the publication's column list left out at the last start.
    pub unlisted: BTreeSet<usize>,
}

impl ColumnHistory {
    /// The columns that were ever called `name`.
    pub fn called<'a>(&'a self, name: &'a str) -> impl Iterator<Item = usize> + 'a {
        (0..self.columns.len()).filter(move |&number| self.columns[number].contains(name))
    }

    pub fn had(&self, name: &str) -> bool {
        self.called(name).next().is_some()
    }

    /// The names of each shown column that is as old as the exclusion. A copy of the table is
    /// recognised by these columns.
    pub fn original_columns(&self) -> impl Iterator<Item = &BTreeSet<String>> {
        let marks = [&self.excluded, &self.suspected, &self.later, &self.absent];
        let is_essential = move |number: &usize| !marks.iter().any(|mark| mark.contains(number));
        let columns = (0..self.columns.len()).filter(is_essential).map(|it| &self.columns[it]);
        columns.filter(|names| !names.is_empty())
    }

    /// Gives, for each name in a row, the numbers of the columns that the name could stand for.
    pub fn candidates(&self, row: &[&str], excluded: &str) -> Vec<Vec<usize>> {
        let count = self.columns.len();
        let called = |name: &str, among: Range<usize>| -> Vec<usize> {
            among.filter(|&number| self.columns[number].contains(name)).collect()
        };
        let sole = |name: &&str| match called(name, 0..count)[..] {
            [number] => Some(number),
            _ => None,
        };
        let mut claimed: Vec<_> = row.iter().map(sole).collect();
        // If the excluded name stands out of order, it belongs to another column, provided that
        // some column fits that place.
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

/// Gives the numbers, of `count` in all, that lie between the sure neighbours of `place` in a row.
fn between(sure: &[Option<usize>], place: usize, count: usize) -> Range<usize> {
    let start = sure[..place].iter().flatten().next_back().map_or(0, |number| number + 1);
    start..sure[place + 1..].iter().flatten().next().copied().unwrap_or(count)
}
