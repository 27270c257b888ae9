//! `--exclude-column`: which columns of each table in the stream a route must not see.
//!
//! A version of a table is its name and columns as the stream describes them at some point. The
//! catalog is read for each version, and again after a migration. What the catalog shows is saved
//! before any row of that version is delivered, so a later run still knows the column.

mod catalog;
mod check;
mod definitions;
mod family;
mod layout;
mod name;
mod row;
mod rules;
mod values;
mod version;

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Weak};

use crate::error::Result;
use crate::model::projection::Projection;
use crate::model::table::Table;
use crate::model::transaction::{Body, Transaction};
use crate::model::{Cell, Change, Event};
use crate::protocol::pgoutput::Oid;
use crate::state::columns::suspects::{Suspect, Suspects, Suspicion};
pub use family::{Family, Verdict};
pub use name::ColumnName;
pub use row::RowLayout;
pub use rules::{Rules, question};
pub use values::RowPattern;
use version::TableVersion;

pub struct Exclusions {
    rules: Rules,
    /// Keyed by the address of the `Table` that describes a version.
    decisions: HashMap<usize, Decision>,
    /// For each exclusion, how to recognise a value that holds a whole row of its tables.
    patterns: Vec<RowPattern>,
    /// The columns in which a value has looked like a row: the table, the column and the exclusion.
    row_holders: HashSet<(Oid, String, String)>,
    /// Those that a search has found, by their numbers, since a copy follows a rename in place.
    found_holders: HashSet<(Oid, i16, String)>,
    /// What is learned goes to the state folder, for which the caller holds the stream's lock.
    saves: bool,
}

/// Which columns are hidden in one version of a table.
struct Decision {
    /// Keeps the address from being reused for another `Table`.
    table: Weak<Table>,
    /// The table's oid. For events from a file, the oid of the table that has the name now.
    oid: Oid,
    projection: Option<Arc<Projection>>,
    is_shown: Vec<bool>,
    /// For each column, whether the catalog no longer describes its type.
    has_unknown_type: Vec<bool>,
    /// A migration that keeps the column names and types could change this decision.
    may_go_stale: bool,
}

/// The verdicts of all of a route's exclusions on one version of a table.
#[derive(Clone, Default)]
struct Verdicts {
    /// For each column, the strongest verdict and the index of the exclusion that gave it.
    by_column: Vec<(Verdict, usize)>,
    may_go_stale: bool,
}

impl Exclusions {
    pub fn new(rules: Rules) -> Self {
        let (decisions, patterns, row_holders, found_holders) = Default::default();
        Exclusions { rules, decisions, patterns, row_holders, found_holders, saves: true }
    }

    /// For a command that does not hold the stream's lock.
    pub fn read_only(rules: Rules) -> Self {
        Exclusions { saves: false, ..Exclusions::new(rules) }
    }

    /// For each column of a table that has been examined, whether it may be shown. `None` if all may.
    pub fn shown(&self, table: &Arc<Table>) -> Option<&[bool]> {
        let decision = self.decision(table).filter(|decision| decision.projection.is_some())?;
        Some(&decision.is_shown)
    }

    /// Decides what to hide in the batch's tables. Gives whether the route has any exclusion, so
    /// that each event must go through [`Self::projection`].
    pub fn examine(&mut self, batch: &[Transaction]) -> Result<bool> {
        if self.rules.excluded.is_empty() {
            return Ok(false);
        }
        // After a migration a table can have the same column names as before, on other columns.
        let described = batch.iter().filter_map(Transaction::changes).filter(|it| it.described);
        for table in described.flat_map(|changes| &changes.tables) {
            if self.decision(table).is_some_and(|decision| decision.may_go_stale) {
                self.decisions.remove(&address(table));
            }
        }
        let mut seen = HashSet::new();
        let mut undecided = Vec::new();
        for transaction in batch {
            let xid = transaction.commit.map(|commit| commit.xid);
            let is_new = |it: &&Arc<Table>| self.decision(it).is_none() && seen.insert(address(it));
            let tables = tables_of(transaction).filter(is_new);
            undecided.extend(tables.map(|table| TableVersion::new(table, xid)));
        }
        if !undecided.is_empty() {
            self.decide(undecided)?;
        }
        Ok(true)
    }

    /// The columns of the event that may be shown. `None` if all may be.
    pub fn projection(&mut self, event: &Event<'_>) -> Result<Option<Arc<Projection>>> {
        let Some(table) = event.change.table() else { return Ok(None) };
        if self.finds_new_row_holder(table, event.change) {
            // If this fails, the retry must not find the earlier decision.
            self.decisions.remove(&address(table));
            self.decide(vec![TableVersion::new(table, event.commit.map(|commit| commit.xid))])?;
        }
        Ok(self.decision(table).and_then(|decision| decision.projection.clone()))
    }

    fn decision(&self, table: &Arc<Table>) -> Option<&Decision> {
        self.decisions.get(&address(table))
    }

    /// Adds to `row_holders` each shown column whose value in this change looks like a row.
    fn finds_new_row_holder(&mut self, table: &Arc<Table>, change: Change<'_>) -> bool {
        let Some(decision) = self.decisions.get(&address(table)) else { return false };
        let known = self.row_holders.len();
        let (old, new) = change.rows();
        for row in old.map(|old| old.tuple).into_iter().chain(new) {
            for (index, cell) in row.cells().enumerate().filter(|it| decision.is_shown[it.0]) {
                let Cell::Text(value) = cell else { continue };
                let has_unknown_type = decision.has_unknown_type[index];
                for pattern in self
                    .patterns
                    .iter()
                    .filter(|it| it.matches(value, &table.name, row, has_unknown_type))
                {
                    let column = table.columns[index].name.clone();
                    self.row_holders.insert((decision.oid, column, pattern.exclusion.clone()));
                }
            }
        }
        self.row_holders.len() > known
    }

    fn decide(&mut self, mut versions: Vec<TableVersion<'_>>) -> Result<()> {
        if self.patterns.is_empty() {
            let recorded = Suspects::read(&self.rules.folder())?.all.into_iter();
            let holders = recorded.filter(|suspect| suspect.reason == Suspicion::RowType);
            self.row_holders.extend(holders.map(|it| (it.oid, it.column, it.exclusion)));
        }
        self.rules.queries.ask(|sql, _| version::read_contents(sql, &mut versions))?;
        let all_verdicts = self.judge(&versions)?;
        // A suspect is a column that may hold the values of an excluded column.
        let mut suspects = Vec::new();
        let mut in_a_key = None;
        for (version, Verdicts { by_column, .. }) in versions.iter().zip(&all_verdicts) {
            for (column, &(verdict, exclusion)) in version.table.columns.iter().zip(by_column) {
                let Verdict::Suspect(reason) = verdict else { continue };
                if column.key {
                    in_a_key.get_or_insert(suspects.len());
                }
                suspects.push(Suspect {
                    oid: version.oid,
                    table: version.table.name.clone(),
                    column: column.name.clone(),
                    exclusion: self.rules.excluded[exclusion].to_string(),
                    reason,
                    is_answered: false,
                });
            }
        }
        if self.saves {
            self.rules.queries.save_columns()?;
            self.rules.report(&suspects)?;
        }
        if let Some(index) = in_a_key {
            return Err(rules::key_error(&suspects[index]));
        }
        self.decisions.retain(|_, decision| decision.table.strong_count() > 0);
        for (version, verdicts) in versions.iter().zip(&all_verdicts) {
            self.decisions.insert(address(version.table), Decision::new(version, verdicts));
        }
        Ok(())
    }

    /// Gives the verdicts on each version. For each exclusion, it also updates its pattern, and the
    /// record of its family: the tables in which the exclusion applies.
    fn judge(&mut self, versions: &[TableVersion<'_>]) -> Result<Vec<Verdicts>> {
        let rules = &self.rules;
        let relations = versions.iter().flat_map(|it| it.relations_inside().chain([it.oid]));
        let relations: Vec<_> = relations.collect();
        let mut all_verdicts = vec![Verdicts::default(); versions.len()];
        let mut patterns = Vec::new();
        for (index, exclusion) in rules.excluded.iter().enumerate() {
            let key = exclusion.to_string();
            rules.queries.with_columns(|columns| {
                let mut family = Family::new(exclusion, columns.family(&key));
                let layouts = catalog::read_tables(&rules.queries, &mut family, &relations)?;
                let older = columns.older_tables(&key).cloned().unwrap_or_default();
                for (version, combined) in versions.iter().zip(&mut all_verdicts) {
                    let has_held_rows = |column: &str| {
                        self.row_holders.contains(&(version.oid, column.to_owned(), key.clone()))
                    };
                    let verdicts =
                        version.judge(rules, &mut family, &layouts, &older, has_held_rows);
                    combined.may_go_stale |= version.may_go_stale(&family);
                    combined.by_column.resize(verdicts.len(), (Verdict::Shown, index));
                    for (strongest, verdict) in combined.by_column.iter_mut().zip(verdicts) {
                        if verdict > strongest.0 {
                            *strongest = (verdict, index);
                        }
                    }
                }
                patterns.push(RowPattern::of(&family));
                columns.set_family(&key, family.tables);
                Ok(())
            })?;
        }
        self.patterns = patterns;
        Ok(all_verdicts)
    }
}

impl Decision {
    fn new(version: &TableVersion<'_>, verdicts: &Verdicts) -> Self {
        let is_shown = Vec::from_iter(verdicts.by_column.iter().map(|it| it.0 == Verdict::Shown));
        let projection = || Arc::new(Projection::new(version.table, is_shown.clone()));
        Decision {
            table: Arc::downgrade(version.table),
            oid: version.oid,
            projection: is_shown.contains(&false).then(projection),
            is_shown,
            has_unknown_type: version.contents.iter().map(Option::is_none).collect(),
            may_go_stale: verdicts.may_go_stale,
        }
    }
}

fn tables_of(transaction: &Transaction) -> impl Iterator<Item = &Arc<Table>> {
    match &transaction.body {
        Body::Changes(changes) => changes.tables.iter(),
        Body::Snapshot(snapshot) => snapshot.tables.iter(),
    }
}

fn address(table: &Arc<Table>) -> usize {
    Arc::as_ptr(table) as usize
}
