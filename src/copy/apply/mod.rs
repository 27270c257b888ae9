//! Applies a batch in few round trips, with the result of applying it row by row.
//!
//! The batch is one transaction in which, as a rule, no trigger fires, so the order between tables
//! cannot be observed. Each table therefore gathers a *run* of changes of the same form, which ends
//! when another form comes; within a table, runs keep their order. A run is one statement:
//! - inserts, and deletes by key, are independent of each other;
//! - updates that keep their keys are too, if no other unique index is at stake, and of several
//!   updates to one row only the last matters;
//! - anything else is a run of one, and so is each change to a table with triggers that do fire.
//!
//! Statements travel together, and each must touch exactly the rows that it should. An ordinary
//! batch takes one round trip, with its BEGIN, the move of the position and its COMMIT.

pub mod missed;
mod queue;
mod resolver;
mod statement;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use super::hiding::HiddenInBatch;
use super::record::explain_moved;
use super::record::history::Columns;
use super::table::TargetTable;
use super::target::Target;
use crate::error::{Error, Result};
use crate::model::table::{Name, Table};
use crate::model::transaction::Transaction;
use crate::model::{Cell, Change, filled};
use crate::protocol::copy_text;
use crate::protocol::lsn::Lsn;
use crate::protocol::pgoutput::Oid;
use queue::{Queue, Run};
use resolver::{Destination, Resolution, Resolved, TableResolver};
use statement::{Form, Mapping};

/// When the runs hold this many bytes, all of them are sent.
const MOST_GATHERED: usize = 1 << 20;

/// Where an attempt failed, for a second one that finds the row to blame.
#[derive(Default)]
pub struct Failure {
    /// This many changes had been applied without fault.
    after: u64,
    pub row_by_row: bool,
    /// The table of the row to blame.
    pub table: Option<Name>,
    /// That row may be older than a migration which the table has been through.
    pub amid_migration: bool,
}

/// Some transactions. Nothing else lies between them and `through`.
pub struct Pass<'a> {
    pub batch: &'a [Transaction],
    pub through: Lsn,
    pub move_if_idle: bool,
    /// A comparison is under way, which must learn if it keeps this batch out of a pool.
    pub is_comparing: bool,
    /// The tables at these positions take no changes for now.
    pub waiting: HashSet<Lsn>,
    /// The copy's tables, each under its name at the source.
    pub tables: &'a HashMap<Name, TargetTable>,
    pub hidden: &'a HiddenInBatch,
}

/// Gathers one table's changes.
struct TableWriter<'a> {
    table: Arc<Table>,
    mapping: Mapping<'a>,
    run: Option<Run>,
}

struct Applier<'a> {
    resolver: TableResolver<'a>,
    tables: &'a HashMap<Name, TargetTable>,
    queue: Queue<'a>,
    resolved: Resolved,
    /// Of the tables whose changes are applied.
    writers: BTreeMap<Oid, TableWriter<'a>>,
    /// Tables that one TRUNCATE must cover, as foreign keys may link them.
    truncated: Vec<&'a TargetTable>,
    gathered: usize,
}

impl Target {
    pub(super) fn apply(&mut self, pass: &Pass<'_>, failure: &mut Failure) -> Result<()> {
        self.write(pass, failure).map_err(explain_moved)
    }

    fn write(&mut self, pass: &Pass<'_>, failure: &mut Failure) -> Result<()> {
        let Pass { batch, through, waiting, tables, hidden, .. } = pass;
        let Target { sql, record, .. } = self;
        let before = record.lsn().unwrap_or(Lsn(0));
        let is_new = *through > before;
        let is_level = *through >= before;
        let moves =
            |own: &Lsn| !waiting.contains(own) && (own < through || (own == through && is_level));
        let movers = record.positions.iter().filter(|(_, own)| moves(own));
        let movers: Vec<_> = movers.map(|(name, _)| name.clone()).collect();
        let is_wanted = !batch.is_empty() || pass.move_if_idle;
        if !(if movers.is_empty() { is_new && is_wanted } else { is_level || is_wanted }) {
            return Ok(());
        }
        let settings = include_str!("../../../sql/copy/apply_settings.sql");
        record.begin_moving(sql, before.max(*through), settings)?;
        // Neither the wait for a pool nor an error of the position may pass for a statement's.
        if pass.is_comparing || failure.row_by_row {
            sql.await_begin()?;
        }
        // A table's state commits together with the position that passes its ignored changes.
        for (name, reason) in
            (TableResolver { record, before, waiting, hidden }).tables_to_resync(batch)
        {
            record.mark_stale(sql, &name, reason)?;
        }
        let mut applier = Applier {
            resolver: TableResolver { record, before, waiting, hidden },
            tables,
            queue: Queue::new(sql, failure.row_by_row),
            resolved: Resolved::default(),
            writers: BTreeMap::new(),
            truncated: Vec::new(),
            gathered: 0,
        };
        applier.apply(batch, failure)?;
        let rest = applier.queue.finish()?;
        let movers = movers.into_iter().filter(|name| record.positions.contains_key(name));
        record.advance(sql, &movers.collect::<Vec<_>>(), *through)?;
        rest.commit(sql)
    }
}

impl<'a> Applier<'a> {
    fn apply(&mut self, batch: &[Transaction], failure: &mut Failure) -> Result<()> {
        let suspect = failure.after;
        let mut count = 0;
        for transaction in batch {
            transaction.for_each(|event| {
                count += 1;
                let alone = failure.row_by_row
                    && count >= suspect
                    && !matches!(event.change, Change::Truncate { .. });
                let mut outcome = self.add(event.change, transaction.lsn);
                if outcome.is_ok() && (alone || self.gathered > MOST_GATHERED) {
                    outcome = self.end_runs().and_then(|()| self.queue.send());
                    failure.after = if outcome.is_ok() { count } else { failure.after };
                }
                outcome.map_err(|error| match event.change.table() {
                    Some(table) if alone && count > suspect => {
                        let destination = self.resolver.resolve(table, transaction.lsn).0;
                        failure.amid_migration =
                            destination.as_ref().is_some_and(|it| it.is_migrated);
                        failure.table = destination.as_ref().map(|it| it.name.clone());
                        let columns = destination.and_then(|it| it.columns).unwrap_or_default();
                        let redacted = error.redacted();
                        error
                            .context(describe(event.change, &columns))
                            .with_redacted(redacted.cause())
                    }
                    _ => error,
                })
            })?;
        }
        self.end_runs()
    }

    fn add(&mut self, change: Change<'_>, transaction: Lsn) -> Result<()> {
        let Some(table) = change.table() else { return Ok(()) };
        self.prepare_writer(table, transaction)?;
        let Some(target) = self.writers.get(&table.oid).map(|writer| writer.mapping.target) else {
            return Ok(());
        };
        if let Change::Truncate { .. } = change {
            return self.truncate(target);
        }
        self.end_truncate();
        let ordered = target.fires_on_replicas;
        if ordered {
            self.end_runs()?;
        }
        let Some(writer) = self.writers.get_mut(&table.oid) else { return Ok(()) };
        let (size, may_grow) = writer.add(change, &mut self.queue)?;
        self.gathered += size;
        if ordered || !may_grow { writer.end_run(&mut self.queue) } else { Ok(()) }
    }

    fn prepare_writer(&mut self, table: &Arc<Table>, transaction: Lsn) -> Result<()> {
        let resolution = self.resolved.next(&self.resolver, table, transaction);
        if let Resolution::Unchanged = resolution {
            return Ok(());
        }
        if let Some(mut former) = self.writers.remove(&table.oid) {
            former.end_run(&mut self.queue)?;
        }
        let Resolution::Write(Destination { name, present, columns: Some(columns), .. }) =
            resolution
        else {
            return Ok(());
        };
        let target = self.tables.get(name).ok_or_else(|| {
            Error::rejected(format!("{name} has been dropped"))
                .fix("The next run loads it again, if it is still published")
        })?;
        let mapping = Mapping::new(table, &columns, present, target)?;
        self.writers.insert(table.oid, TableWriter { table: table.clone(), mapping, run: None });
        Ok(())
    }

    fn truncate(&mut self, target: &'a TargetTable) -> Result<()> {
        if self.truncated.is_empty() {
            self.end_runs()?;
        }
        if self.truncated.iter().all(|known| known.oid != target.oid) {
            self.truncated.push(target);
        }
        Ok(())
    }

    fn end_truncate(&mut self) {
        if !self.truncated.is_empty() {
            self.queue.truncate(&std::mem::take(&mut self.truncated));
        }
    }

    fn end_runs(&mut self) -> Result<()> {
        self.end_truncate();
        self.gathered = 0;
        self.writers.values_mut().try_for_each(|writer| writer.end_run(&mut self.queue))
    }
}

impl<'a> TableWriter<'a> {
    /// Gives the bytes that it added, and whether more changes may join the run.
    fn add(&mut self, change: Change<'_>, queue: &mut Queue<'a>) -> Result<(usize, bool)> {
        let (old, new) = change.rows();
        let new = new.map(|new| filled(new, old));
        let (form, lookup_columns) = match change {
            Change::Update { .. } | Change::Delete { .. } => self.find(change)?,
            _ => (Form::Insert, Vec::new()),
        };
        if self.run.as_ref().is_some_and(|run| run.form != form) {
            self.end_run(queue)?;
        }
        let run = self.run.get_or_insert_with(|| Run {
            form,
            text: Vec::new(),
            rows: Vec::new(),
            places: HashMap::new(),
        });
        let values = new
            .into_iter()
            .flatten()
            .chain(self.mapping.added.iter().copied())
            .enumerate()
            .filter(|(index, _)| self.mapping.writes(&run.form, *index));
        let start = run.text.len();
        copy_text::write_line(
            lookup_columns.iter().copied().chain(values.map(|(_, cell)| cell)),
            &mut run.text,
        );
        let row = start..run.text.len();

        let mut place = run.rows.len();
        if let Form::Update { .. } = run.form {
            let mut key = Vec::new();
            copy_text::write_line(lookup_columns.into_iter(), &mut key);
            place = *run.places.entry(key).or_insert(place);
        }
        match run.rows.get_mut(place) {
            Some(superseded) => *superseded = row,
            None => run.rows.push(row),
        }
        let may_grow = match run.form {
            Form::Insert => self.mapping.has_columns(),
            Form::Update { moves, .. } => self.mapping.updates_commute && !moves,
            Form::Delete { .. } => self.mapping.keyed,
        };
        Ok((run.text.len() - start, may_grow))
    }

    /// The form of an update or a delete, and the values that find its row.
    fn find<'c>(&self, change: Change<'c>) -> Result<(Form, Vec<Cell<'c>>)> {
        let Mapping { lookup_columns, keyed, .. } = &self.mapping;
        let (old, new) = change.rows();
        let after: Vec<_> = new.into_iter().flat_map(|new| filled(new, old)).collect();
        let before: Option<Vec<_>> = old.map(|old| old.tuple.cells().collect());
        let found: Vec<_> =
            lookup_columns.iter().map(|&index| before.as_ref().unwrap_or(&after)[index]).collect();
        if (found.is_empty() && !self.table.identity_full) || found.contains(&Cell::Unchanged) {
            let name = &self.table.name;
            let cause = format!("the source does not say which row of {name} changed");
            return Err(Error::rejected(cause).fix(format!(
                "Give {name} and its partitions the same key as their replica identity, with no \
                 generated column and within any publication's column list, then run \
                 `{}`",
                name.repair_command()
            )));
        }
        let pairs = || lookup_columns.iter().copied().zip(&found);
        let probes = pairs().filter(|&(index, cell)| {
            !keyed && *cell != Cell::Null && self.mapping.is_indexed(index)
        });
        let probes = probes.map(|(index, _)| index).collect();
        let form = match new {
            None => Form::Delete { probes },
            Some(_) => Form::Update {
                unchanged: (0..after.len())
                    .filter(|&index| after[index] == Cell::Unchanged)
                    .collect(),
                moves: pairs().any(|(index, cell)| after[index] != *cell),
                probes,
            },
        };
        Ok((form, found))
    }

    fn end_run(&mut self, queue: &mut Queue<'a>) -> Result<()> {
        self.run.take().map_or(Ok(()), |run| queue.add(&self.mapping, &run))
    }
}

/// Such as "cannot update public.products (id)=(7)". It shows only the `columns` that the copy has.
fn describe(change: Change<'_>, columns: &Columns<'_>) -> String {
    let Some(table) = change.table() else { return String::new() };
    let (old, new) = change.rows();
    let keyless = !table.columns.iter().any(|column| column.key);
    let cells = old.map(|old| old.tuple).or(new).into_iter().flat_map(|row| row.cells());
    let copied = table.columns.iter().zip(cells).zip(columns).filter(|(_, now)| now.is_some());
    let key = copied.map(|(pair, _)| pair).filter(|(column, _)| column.key || keyless);
    let text = |cell| match cell {
        Cell::Text(text) => String::from_utf8_lossy(&text[..text.len().min(80)]).into_owned(),
        Cell::Null | Cell::Unchanged => "null".to_owned(),
    };
    let (names, values): (Vec<_>, Vec<_>) =
        key.map(|(column, cell)| (column.name.as_str(), text(cell))).unzip();
    format!("cannot {} {} ({})=({})", change.op(), table.name, names.join(", "), values.join(", "))
}
