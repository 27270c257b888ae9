//! `--exclude-column` for a copy. The [exclusions](crate::content::exclusions) say what is hidden.
//!
//! Every definition that the copy learns, from a look or a snapshot, passes through here, and has
//! those columns moved out of its `columns`. So nothing creates, reads or compares them. The stream's
//! rows are judged too, since they can show what the catalog does not: a passing name, or a value.
//!
//! Only `run` brings a column back. Other commands also obey the exclusions that `run` last had.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::record::CopyRecord;
use crate::content::exclusions::{ColumnName, Exclusions, Rules};
use crate::error::{Error, Result};
use crate::model::definition::{ColumnDefinition, Definition};
use crate::model::id::Origin;
use crate::model::table::Table;
use crate::model::transaction::Transaction;
use crate::source::rows::Rows;
use crate::source::{Source, publication};

/// What the copy is opened for.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Purpose {
    Run,
    /// `verify`, `snapshot` or `cutover` delivers in place of `run`.
    StandIn,
    /// `doctor` finds what `run` would do, and holds no lock.
    Rehearsal,
    /// `verify` reads by itself, and holds no lock.
    #[default]
    Survey,
}

/// A copy's exclusions, which the stream's thread shares with the loads and the comparisons.
#[derive(Clone, Default)]
pub struct Hiding {
    /// `None` if nothing is excluded.
    exclusions: Option<Arc<Mutex<Exclusions>>>,
    purpose: Purpose,
    /// The exclusions have changed, and `run` has yet to [search](super::search) the copied tables.
    pub owes_search: bool,
}

/// The tables of a batch that have hidden columns, and for each column, whether it is shown.
#[derive(Default)]
pub struct HiddenInBatch(HashMap<*const Table, (Arc<Table>, Vec<bool>)>);

impl Purpose {
    fn may_lift_exclusions(self) -> bool {
        matches!(self, Purpose::Run | Purpose::Rehearsal)
    }

    fn holds_the_lock(self) -> bool {
        matches!(self, Purpose::Run | Purpose::StandIn)
    }
}

impl Hiding {
    /// Fails if the copy must not run with these exclusions.
    pub fn open(rules: &Rules, source: &Source, origin: &Origin, purpose: Purpose) -> Result<Self> {
        let rules = if purpose.may_lift_exclusions() {
            rules.clone()
        } else {
            rules.with_those_in_force()?
        };
        let has_exclusions = !rules.excluded.is_empty();
        if has_exclusions {
            rules.queries.reconnect_to(source);
            let published =
                rules.queries.ask(|sql, _| publication::tables(sql, &source.publication))?;
            rules.check(origin, &published)?;
            if purpose.holds_the_lock() {
                rules.queries.save_columns()?;
            }
        }
        let mut owes_search = false;
        if purpose.holds_the_lock() {
            let is_searched = rules.save_as_in_force()?;
            owes_search = has_exclusions && !is_searched && purpose == Purpose::Run;
            rules.save_answers()?;
        }
        let new = if purpose.holds_the_lock() { Exclusions::new } else { Exclusions::read_only };
        let exclusions = has_exclusions.then(|| Arc::new(Mutex::new(new(rules))));
        Ok(Hiding { exclusions, purpose, owes_search })
    }

    pub fn is_active(&self) -> bool {
        self.exclusions.is_some()
    }

    /// For the tables of a look, which keeps sharing those that stay as they are.
    pub fn hide_in_look(&self, tables: &mut [Arc<Definition>]) -> Result<()> {
        let hidden = self.hidden_in(&Vec::from_iter(tables.iter().map(Arc::as_ref)))?;
        for (table, numbers) in tables.iter_mut().zip(hidden) {
            if table.hidden_numbers() != numbers {
                Arc::make_mut(table).hide(&numbers);
            }
            check_key(table)?;
        }
        Ok(())
    }

    pub fn hide(&self, tables: &mut [Definition]) -> Result<()> {
        let hidden = self.hidden_in(&Vec::from_iter(tables.iter()))?;
        tables.iter_mut().zip(hidden).for_each(|(table, numbers)| table.hide(&numbers));
        Ok(())
    }

    /// As [`Self::hide`], and also hides each column in which the snapshot shows whole rows of an
    /// excluded column's table. That takes a scan of the tables.
    pub fn search_and_hide(
        &self,
        tables: &mut [Definition],
        rows: &mut Rows,
        may_go_on: &mut dyn FnMut() -> Result<()>,
    ) -> Result<()> {
        let Some(exclusions) = &self.exclusions else { return Ok(()) };
        self.hide(tables)?;
        let mut search = exclusions.lock().start_search();
        search.run(rows, tables, may_go_on)?;
        exclusions.lock().end_search(search);
        self.hide(tables)
    }

    /// Call before the look under which the batch is applied, so that the look hides every column that
    /// the batch has shown to be excluded.
    pub fn examine(&self, batch: &[Transaction]) -> Result<HiddenInBatch> {
        let mut hidden = HiddenInBatch::default();
        let Some(exclusions) = &self.exclusions else { return Ok(hidden) };
        let exclusions = &mut *exclusions.lock();
        exclusions.examine(batch)?;
        for transaction in batch {
            transaction.for_each(|event| exclusions.projection(&event).map(drop))?;
        }
        for table in batch.iter().filter_map(Transaction::changes).flat_map(|it| &it.tables) {
            if let Some(is_shown) = exclusions.shown(table) {
                let entry = hidden.0.entry(Arc::as_ptr(table));
                entry.or_insert_with(|| (table.clone(), is_shown.to_vec()));
            }
        }
        Ok(hidden)
    }

    pub fn refuse_mirror(&self) -> Result<()> {
        if self.is_active() { Err(exclusion_in_a_mirror()) } else { Ok(()) }
    }

    /// Keeps any command but `run` from bringing a column back, even if it lacks `run`'s state folder.
    pub fn refuse_return(&self, record: &CopyRecord, tables: &[Arc<Definition>]) -> Result<()> {
        if self.purpose.may_lift_exclusions() {
            return Ok(());
        }
        let recorded = record.tables.keys().filter_map(|it| record.own(it)?.definition.as_deref());
        for loaded in recorded.filter(|loaded| !loaded.hidden.is_empty()) {
            for table in tables.iter().filter(|it| it.oid == loaded.oid || it.name == loaded.name) {
                let shown = |old: &ColumnDefinition| {
                    if table.oid == loaded.oid {
                        table.numbered(old.number)
                    } else {
                        table.column(&old.name)
                    }
                };
                let Some(column) = loaded.hidden.iter().find_map(shown) else { continue };
                let column = ColumnName::of(&table.name, &column.name);
                let cause =
                    format!("it leaves out {column}, and these settings would bring it back");
                return Err(Error::usage(cause).fix(
                    "Give this command the --exclude-column that `run` has. If the column is to \
                     come back, run `walstep run --once` first",
                ));
            }
        }
        Ok(())
    }

    /// Gives nothing if nothing is excluded.
    fn hidden_in(&self, tables: &[&Definition]) -> Result<Vec<Vec<i16>>> {
        match &self.exclusions {
            Some(exclusions) if !tables.is_empty() => exclusions.lock().hidden_in(tables),
            _ => Ok(Vec::new()),
        }
    }
}

impl HiddenInBatch {
    /// The places, in the table's rows, of the columns that are hidden.
    pub fn places(&self, table: &Table) -> impl Iterator<Item = usize> {
        let is_shown = self.0.get(&std::ptr::from_ref(table)).map_or(&[][..], |it| &it.1);
        (0..is_shown.len()).filter(move |&place| !is_shown[place])
    }

    /// Whether the batch hides a column under a name that these tables do not hide.
    pub fn is_news_to(&self, tables: &[Arc<Definition>]) -> bool {
        self.0.values().any(|(row, _)| {
            let Some(table) = tables.iter().find(|table| table.oid == row.oid) else {
                return false;
            };
            let is_known = |place: usize| {
                table.hidden.iter().any(|column| column.name == row.columns[place].name)
            };
            !self.places(row).all(is_known)
        })
    }
}

pub fn exclusion_in_a_mirror() -> Error {
    Error::usage("a mirror gets every published column, since it may take its source's place").fix(
        "Make a plain copy instead, without --mirror and in a database that has never been a \
         mirror. If the mirror may have the column, put exclude-column inside each of the other routes",
    )
}

/// The stream names an old row by its replica identity alone.
fn check_key(table: &Definition) -> Result<()> {
    let is_in_key = |column: &&ColumnDefinition| {
        table.identity.iter().chain(&table.partition_identity).any(|name| *name == column.name)
    };
    let Some(column) = table.hidden.iter().find(is_in_key) else { return Ok(()) };
    let column = ColumnName::of(&table.name, &column.name);
    Err(Error::fatal(format!(
        "{column} is excluded, and is in the key that finds its table's rows"
    ))
    .fix(format!(
        "Give the table another key, or give it up with `walstep init --remove-{}`",
        table.name.flag().trim_start_matches('-')
    )))
}
