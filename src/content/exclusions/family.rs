//! The family of an exclusion: the tables in which it applies, with a verdict on each column.
//!
//! A table joins the family by its name, as a partition or child, or as a lookalike: a table that
//! only resembles a member, as does the copy ("shadow") that an online schema change makes. A
//! suspect is a column that may hold the excluded column's values. Column numbers count from 0.
//!
//! A column is marked as excluded or suspect when it is first seen under a name that shows this,
//! and keeps the mark through any rename. Nothing here touches a socket.

use std::collections::{BTreeSet, HashMap};

use super::ColumnName;
use super::layout::{Layout, Layouts};
use crate::model::table::Name;
use crate::protocol::pgoutput::Oid;
use crate::source::migration_names::{
    fewest_shared, has_word, is_named_after, is_named_as_a_copy, is_telling, is_twin,
};
use crate::state::columns::ColumnHistory;
use crate::state::columns::suspects::Suspicion;

/// How many dropped tables are remembered. A forgotten table joins again if a row of it arrives.
const MOST_DROPPED_TABLES: usize = 1000;

/// From the weakest to the strongest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    Shown,
    Suspect(Suspicion),
    Excluded,
}

/// Whether a table is a lookalike, from the weakest answer to the strongest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Resemblance {
    Unrelated,
    Doubtful,
    Sure,
}

pub struct Family<'a> {
    pub exclusion: &'a ColumnName,
    pub tables: Vec<ColumnHistory>,
    /// Every name that the excluded column has had, in any of the tables.
    pub excluded_names: BTreeSet<String>,
    suspected_names: BTreeSet<String>,
    /// Every name of the unmarked columns that are as old as the exclusion.
    safe_names: BTreeSet<String>,
}

/// A name under which a column is seen for the first time.
pub(super) struct NewName {
    /// The table's index in the family.
    pub table: usize,
    pub number: usize,
    pub name: String,
}

impl<'a> Family<'a> {
    pub fn new(exclusion: &'a ColumnName, tables: &[ColumnHistory]) -> Self {
        let mut family = Family {
            exclusion,
            tables: tables.to_vec(),
            excluded_names: BTreeSet::new(),
            suspected_names: BTreeSet::new(),
            safe_names: BTreeSet::new(),
        };
        family.mark(&[]);
        family
    }

    pub fn table(&self, oid: Oid) -> Option<&ColumnHistory> {
        self.tables.iter().find(|table| table.oid == oid)
    }

    /// Records the layouts of the family's tables, and adds the tables that must join. Gives
    /// whether anything changed.
    pub fn learn(&mut self, layouts: &Layouts) -> bool {
        let is_first_read = self.tables.is_empty();
        let known: HashMap<_, _> = self.tables.iter().map(|table| table.oid).zip(0..).collect();
        let mut layouts: Vec<_> = layouts.values().collect();
        layouts.sort_by_key(|layout| layout.oid);
        let mut new_names = Vec::new();
        let mut has_changed = false;
        for layout in layouts {
            let index = match known.get(&layout.oid) {
                Some(&index) => index,
                None if layout.is_in_family => self.push(layout.oid, false),
                None => continue,
            };
            let before = self.tables[index].clone();
            self.read_layout(index, layout, &mut new_names);
            has_changed |= self.tables[index] != before;
        }
        if is_first_read {
            self.tables.iter_mut().for_each(|table| table.later.clear());
        }
        if has_changed {
            self.mark(&new_names);
        }
        has_changed
    }

    /// `layouts` must have each table of the family that still exists.
    pub fn forget_oldest_dropped(&mut self, layouts: &Layouts) {
        let is_dropped = |table: &ColumnHistory| {
            !layouts.contains_key(&table.oid)
                && !table.names.iter().any(|name| self.exclusion.names(name))
        };
        let dropped = self.tables.iter().filter(|table| is_dropped(table)).map(|table| table.oid);
        let surplus: BTreeSet<_> = dropped.rev().skip(MOST_DROPPED_TABLES).collect();
        self.tables.retain(|table| !surplus.contains(&table.oid));
    }

    /// Adds a table to the family, if the exclusion applies in it. `name` and the column names in
    /// `row` are as the stream gave them. `is_new` says that the table is newer than the exclusion.
    pub fn admit(&mut self, oid: Oid, name: &Name, row: &[&str], layouts: &Layouts, is_new: bool) {
        let layout = layouts.get(&oid);
        let mut names = std::iter::once(name).chain(layout.map(|layout| &layout.name));
        let mut index = self.tables.iter().position(|table| table.oid == oid);
        let is_successor = index.is_none_or(|index| self.tables[index].is_lookalike)
            && names.any(|name| self.is_name_of_the_table(name));
        let resemblance = match index {
            Some(_) => Resemblance::Unrelated,
            None if is_successor => Resemblance::Sure,
            None => self.resemblance(oid, name, row, layouts, is_new),
        };
        if resemblance != Resemblance::Unrelated {
            let joined = self.push(oid, true);
            self.tables[joined].is_doubtful = resemblance == Resemblance::Doubtful;
            let mut new_names = Vec::new();
            match layout {
                Some(layout) => self.read_layout(joined, layout, &mut new_names),
                None => new_names.extend(row.iter().map(|name| self.append(joined, name))),
            }
            self.mark(&new_names);
            index = Some(joined);
        }
        let Some(table) = index.map(|index| &mut self.tables[index]) else { return };
        table.is_lookalike &= !is_successor;
        if !table.names.contains(name) {
            table.names.insert(0, name.clone());
        }
    }

    /// Whether the exclusion names this table, or names a table that was later renamed to it.
    pub fn is_name_of_the_table(&self, name: &Name) -> bool {
        let has_taken = |table: &ColumnHistory| {
            let mut since = table.names.iter().skip_while(|name| !self.exclusion.names(name));
            since.any(|taken| taken == name)
        };
        self.exclusion.names(name) || self.tables.iter().any(has_taken)
    }

    /// Compares a table that has the columns `names` with the [`Self::originals`]. A table
    /// that is older than the exclusion is doubtful at most, so that the user is asked.
    pub fn resemblance_by_names(&self, table: &Name, names: &[&str], is_new: bool) -> Resemblance {
        let has = |aliases: &&BTreeSet<String>| names.iter().any(|name| aliases.contains(*name));
        let compare = |known: &ColumnHistory| {
            let shared = known.original_columns().filter(has).count();
            let all = known.original_columns().count();
            let own: BTreeSet<_> = names.iter().filter(|name| !known.had(name)).collect();
            let telling =
                || known.original_columns().filter(|it| it.iter().any(|it| is_telling(it)));
            let (shared_telling, all_telling) = (telling().filter(has).count(), telling().count());
            let has_half = shared >= fewest_shared(all);
            let has_telling_half = shared_telling >= fewest_shared(all_telling).max(1);
            let has_four_fifths = shared * 5 >= all * 4 && (shared_telling > 0 || own.is_empty())
                || shared_telling * 5 >= all_telling.max(1) * 4;
            let is_named_a_copy = known.names.iter().any(|name| is_named_as_a_copy(table, name));
            let is_namesake = known.names.iter().any(|name| is_named_after(table, name));
            let has_other_name = known.names.iter().all(|name| name.table != table.table);

            let is_shadow = shared == all
                && (shared_telling > 0 || own.is_empty() || is_named_a_copy)
                || is_namesake && has_half && (has_telling_half || is_named_a_copy);
            let is_extract = own.is_empty() && names.contains(&"id") && has_half;
            let is_similar = shared == all
                || is_extract
                || has_telling_half && (is_namesake || shared >= own.len());
            let is_archive = is_namesake && has_other_name && has_four_fifths;
            if is_new && is_shadow {
                Resemblance::Sure
            } else if (is_new || is_named_a_copy || is_archive) && (is_shadow || is_similar) {
                Resemblance::Doubtful
            } else {
                Resemblance::Unrelated
            }
        };
        let originals = self.originals().filter(|_| self.has_the_column(names));
        originals.map(compare).max().unwrap_or(Resemblance::Unrelated)
    }

    pub fn has_the_column(&self, names: &[&str]) -> bool {
        names.iter().any(|name| self.excluded_names.contains(*name))
    }

    pub fn has_a_parent(&self) -> bool {
        self.tables.iter().any(|table| table.is_parent)
    }

    /// The fewest columns, besides the excluded one, that any of the [`Self::originals`] has.
    pub fn fewest_other_columns(&self) -> usize {
        self.originals().map(|table| table.original_columns().count()).min().unwrap_or(0)
    }

    /// The verdict on a column that is known only by its name, and is in one of `tables`.
    pub fn judge_name(&self, tables: &[&ColumnHistory], name: &str) -> Verdict {
        let columns = tables
            .iter()
            .flat_map(|table| table.called(name).map(|number| recorded_verdict(table, number)));
        match columns.max() {
            _ if name == self.exclusion.column => Verdict::Excluded,
            Some(verdict) => verdict,
            None if self.excluded_names.contains(name) => Verdict::Excluded,
            None if self.is_suspicious(name) && !self.safe_names.contains(name) => {
                Verdict::Suspect(Suspicion::Name)
            }
            None => Verdict::Shown,
        }
    }

    /// The tables that have, or once had, the excluded column.
    fn tables_with_the_column(&self) -> impl Iterator<Item = &ColumnHistory> {
        self.tables.iter().filter(|table| !table.excluded.is_empty())
    }

    /// The tables with which a possible shadow is compared. Lookalikes are left out: a lookalike
    /// may have so few columns that many tables would look like it in turn.
    pub fn originals(&self) -> impl Iterator<Item = &ColumnHistory> {
        self.tables_with_the_column().filter(|table| !table.is_lookalike)
    }

    fn resemblance(
        &self,
        oid: Oid,
        name: &Name,
        row: &[&str],
        layouts: &Layouts,
        is_new: bool,
    ) -> Resemblance {
        let layout = layouts.get(&oid);
        let mut names = row.to_vec();
        names.extend(layout.into_iter().flat_map(Layout::column_names));
        if !self.has_the_column(&names) {
            return Resemblance::Unrelated;
        }
        let may_carry_the_familys_rows = match layout {
            // The rows of a partition arrive under the name of its partitioned table.
            Some(_) => self.tables_with_the_column().any(|table| {
                layouts.get(&table.oid).is_some_and(|known| known.ancestors.contains(&oid))
            }),
            // A dropped table may have been a partition, which the catalog no longer shows.
            None => self.has_a_parent(),
        };
        if may_carry_the_familys_rows {
            return Resemblance::Sure;
        }
        self.resemblance_by_names(name, &names, is_new)
    }

    fn push(&mut self, oid: Oid, is_lookalike: bool) -> usize {
        self.tables.push(ColumnHistory { oid, is_lookalike, ..ColumnHistory::default() });
        self.tables.len() - 1
    }

    /// Adds a column to a table whose layout the catalog no longer has.
    pub(super) fn append(&mut self, index: usize, name: &str) -> NewName {
        let table = &mut self.tables[index];
        let number = table.columns.len();
        table.columns.push(BTreeSet::from([name.to_owned()]));
        table.later.insert(number);
        NewName { table: index, number, name: name.to_owned() }
    }

    fn read_layout(&mut self, index: usize, layout: &Layout, new_names: &mut Vec<NewName>) {
        let table = &mut self.tables[index];
        table.is_parent |= layout.is_parent;
        table.is_lookalike &= !layout.is_in_family;
        if !table.names.contains(&layout.name) {
            table.names.push(layout.name.clone());
        }
        for (number, column) in layout.columns.iter().enumerate() {
            if number == table.columns.len() {
                table.columns.push(BTreeSet::new());
                table.later.insert(number);
            }
            if column.name.is_none() || column.is_generated {
                table.absent.insert(number);
            }
            if let Some(name) = &column.name
                && table.columns[number].insert(name.clone())
            {
                new_names.push(NewName { table: index, number, name: name.clone() });
            }
        }
    }

    /// Marks the columns of all tables as excluded or suspect, by their names.
    ///
    /// An earlier name of the excluded column counts only for a column that newly takes the name,
    /// or in a table with no excluded column. So a column that had the name before stays unmarked.
    pub(super) fn mark(&mut self, new_names: &[NewName]) {
        for table in &mut self.tables {
            let called: Vec<_> = table.called(&self.exclusion.column).collect();
            table.excluded.extend(called);
        }
        self.collect_names();
        for NewName { table, number, name } in new_names {
            let table = &mut self.tables[*table];
            if self.excluded_names.contains(name) {
                table.excluded.insert(*number);
            } else if self.safe_names.contains(name) && table.columns[*number].len() == 1 {
                table.later.remove(number);
            }
        }
        for table in self.tables.iter_mut().filter(|table| table.excluded.is_empty()) {
            let renamed = self.excluded_names.iter().flat_map(|name| table.called(name));
            table.excluded = renamed.collect();
        }
        self.collect_names();
        for index in 0..self.tables.len() {
            let table = &self.tables[index];
            let is_suspect = |number: &usize| {
                table.columns[*number].iter().any(|name| {
                    table.later.contains(number) && self.is_suspicious(name)
                        || self.excluded_names.iter().any(|excluded| is_twin(name, excluded))
                })
            };
            let others = (0..table.columns.len()).filter(|it| !table.excluded.contains(it));
            let suspects: Vec<_> = others.filter(is_suspect).collect();
            self.tables[index].suspected.extend(suspects);
        }
        self.collect_names();
    }

    fn collect_names(&mut self) {
        let mut excluded = BTreeSet::from([&self.exclusion.column]);
        let mut suspected = BTreeSet::new();
        let mut safe = BTreeSet::new();
        for table in &self.tables {
            for (number, names) in table.columns.iter().enumerate() {
                match recorded_verdict(table, number) {
                    Verdict::Excluded => excluded.extend(names),
                    Verdict::Suspect(_) => suspected.extend(names),
                    Verdict::Shown if table.later.contains(&number) => {}
                    Verdict::Shown => safe.extend(names),
                }
            }
        }
        self.excluded_names = excluded.into_iter().cloned().collect();
        self.suspected_names = suspected.into_iter().cloned().collect();
        self.safe_names = safe.into_iter().cloned().collect();
    }

    fn is_suspicious(&self, name: &str) -> bool {
        self.suspected_names.contains(name)
            || self.excluded_names.iter().any(|excluded| has_word(name, excluded))
    }
}

pub(super) fn recorded_verdict(table: &ColumnHistory, number: usize) -> Verdict {
    if table.excluded.contains(&number) {
        Verdict::Excluded
    } else if table.suspected.contains(&number) {
        Verdict::Suspect(Suspicion::Name)
    } else {
        Verdict::Shown
    }
}
