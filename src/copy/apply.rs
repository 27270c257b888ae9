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
//! Statements travel together, and each must touch exactly the rows that it should.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::queue::{Queue, Run};
use super::state::{CopyState, State};
use super::statement::{Form, Mapping};
use super::target::{Target, refusal};
use super::target_table::TargetTable;
use crate::error::{Error, Result};
use crate::lsn::Lsn;
use crate::model::table::{Name, Table};
use crate::model::transaction::{Body, Transaction};
use crate::model::{Cell, Change, filled};
use crate::pg::client::Client;
use crate::protocol::copy_text;
use crate::protocol::pgoutput::Oid;

/// When the runs hold this many bytes, all of them are sent.
const MOST_GATHERED: usize = 512 << 10;

/// Where an attempt failed, for a second one that finds the row to blame.
#[derive(Default)]
pub struct Failure {
    /// This many changes had been applied without fault.
    after: u64,
    pub row_by_row: bool,
}

/// Gathers one table's changes.
struct TableWriter<'a> {
    table: Arc<Table>,
    mapping: Mapping<'a>,
    run: Option<Run>,
}

struct Applier<'a> {
    state: &'a CopyState,
    tables: &'a HashMap<Name, TargetTable>,
    queue: Queue<'a>,
    /// `None` for a table whose changes are ignored.
    writers: BTreeMap<Oid, Option<TableWriter<'a>>>,
    /// Tables that one TRUNCATE must cover, as foreign keys may link them.
    truncated: Vec<&'a TargetTable>,
    gathered: usize,
}

impl Target {
    pub(super) fn apply(
        &mut self,
        batch: &[Transaction],
        through: Lsn,
        failure: &mut Failure,
    ) -> Result<()> {
        let Target { sql, state, tables, .. } = self;
        if state.position.is_some_and(|(_, lsn)| lsn >= through) {
            return Ok(());
        }
        state.begin(sql, through, include_str!("../../sql/copy_apply_settings.sql"))?;
        mark_changed_tables(sql, state, batch)?;
        let queue = Queue::new(sql);
        let mut applier = Applier {
            state,
            tables,
            queue,
            writers: BTreeMap::new(),
            truncated: Vec::new(),
            gathered: 0,
        };
        let suspect = failure.after;
        let mut count = 0;
        for transaction in batch {
            transaction.for_each(|event| {
                applier.add(event.change)?;
                count += 1;
                let alone = failure.row_by_row
                    && count >= suspect
                    && !matches!(event.change, Change::Truncate { .. });
                if alone || applier.gathered > MOST_GATHERED {
                    let blame = |error: Error| {
                        if alone && count > suspect {
                            let gist = error.gist();
                            error.context(describe(event.change)).with_gist(gist.cause())
                        } else {
                            error
                        }
                    };
                    applier.end_runs().and_then(|()| applier.queue.send()).map_err(blame)?;
                    failure.after = count;
                }
                Ok(())
            })?;
        }
        applier.end_runs()?;
        applier.queue.send()?;
        let last_table =
            applier.writers.into_values().flatten().next_back().map(|writer| writer.table);
        applier.queue.commit().map_err(|error| match last_table {
            Some(table) => refusal(error, &table.name),
            None => error,
        })
    }
}

/// A table needs a reload if it appears with other columns or under another name than it was loaded
/// with, or with a row that lacks a value. Its state commits together with the position that passes
/// its ignored changes.
fn mark_changed_tables(
    sql: &mut Client,
    state: &mut CopyState,
    batch: &[Transaction],
) -> Result<()> {
    let mut seen: Vec<&Arc<Table>> = Vec::new();
    for transaction in batch {
        let Body::Changes(changes) = &transaction.body else { continue };
        for table in &changes.incomplete {
            state.mark_stale(sql, table)?;
        }
        for table in &changes.tables {
            if seen.iter().any(|known| Arc::ptr_eq(known, table)) {
                continue;
            }
            if !state.following(&table.name).is_some_and(|loaded| loaded.describes(table)) {
                state.mark_stale(sql, table)?;
            }
            seen.push(table);
        }
    }
    Ok(())
}

impl<'a> Applier<'a> {
    fn add(&mut self, change: Change<'_>) -> Result<()> {
        let Some(table) = change.table() else { return Ok(()) };
        if let Change::Truncate { .. } = change {
            return self.truncate(&table.name);
        }
        self.end_truncate();
        self.prepare_writer(table)?;
        let ordered = self.writers[&table.oid]
            .as_ref()
            .is_some_and(|writer| writer.mapping.target.fires_on_replicas);
        if ordered {
            self.end_runs()?;
        }
        let Some(Some(writer)) = self.writers.get_mut(&table.oid) else { return Ok(()) };
        let (size, may_grow) = writer.add(change, &mut self.queue)?;
        self.gathered += size;
        if ordered || !may_grow { writer.end_run(&mut self.queue) } else { Ok(()) }
    }

    fn prepare_writer(&mut self, table: &Arc<Table>) -> Result<()> {
        match self.writers.get_mut(&table.oid) {
            Some(None) => return Ok(()),
            Some(Some(writer)) if Arc::ptr_eq(&writer.table, table) => return Ok(()),
            Some(Some(writer)) => writer.end_run(&mut self.queue)?,
            None => {}
        }
        let writer = match (self.state.following(&table.name), self.tables.get(&table.name)) {
            (None, _) => None,
            (Some(_), Some(target)) => Some(TableWriter {
                table: table.clone(),
                mapping: Mapping::new(table, target)?,
                run: None,
            }),
            (Some(_), None) => {
                return Err(Error::rejected(format!("{} has been dropped", table.name))
                    .fix("The next run loads it again, if it is still published"));
            }
        };
        self.writers.insert(table.oid, writer);
        Ok(())
    }

    /// A table that awaits its reload is truncated too, or its foreign keys would stop the others.
    fn truncate(&mut self, name: &Name) -> Result<()> {
        if self.truncated.is_empty() {
            self.end_runs()?;
        }
        if self.state.own(name).is_some_and(|entry| entry.state != State::New) {
            self.truncated.extend(
                self.tables
                    .get(name)
                    .filter(|target| !self.truncated.iter().any(|known| known.name == target.name)),
            );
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
        self.writers.values_mut().flatten().try_for_each(|writer| writer.end_run(&mut self.queue))
    }
}

impl<'a> TableWriter<'a> {
    /// Gives the bytes that it added, and whether more changes may join the run.
    fn add(&mut self, change: Change<'_>, queue: &mut Queue<'a>) -> Result<(usize, bool)> {
        let (old, new) = change.rows();
        let new = new.map(|new| filled(new, old));
        let (form, finders) = match change {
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
            .enumerate()
            .filter(|(index, _)| self.mapping.writes(&run.form, *index));
        let start = run.text.len();
        copy_text::write_line(
            finders.iter().copied().chain(values.map(|(_, cell)| cell)),
            &mut run.text,
        );
        let row = start..run.text.len();

        let mut place = run.rows.len();
        if let Form::Update { .. } = run.form {
            let mut key = Vec::new();
            copy_text::write_line(finders.into_iter(), &mut key);
            place = *run.places.entry(key).or_insert(place);
        }
        match run.rows.get_mut(place) {
            Some(superseded) => *superseded = row,
            None => run.rows.push(row),
        }
        let may_grow = match run.form {
            Form::Insert => !self.table.columns.is_empty(),
            Form::Update { moves, .. } => self.mapping.updates_commute && !moves,
            Form::Delete { .. } => self.mapping.keyed,
        };
        Ok((run.text.len() - start, may_grow))
    }

    /// The form of an update or a delete, and the values that find its row.
    fn find<'c>(&self, change: Change<'c>) -> Result<(Form, Vec<Cell<'c>>)> {
        let Mapping { finders, keyed, .. } = &self.mapping;
        let (old, new) = change.rows();
        let after: Vec<_> = new.into_iter().flat_map(|new| filled(new, old)).collect();
        let before: Option<Vec<_>> = old.map(|old| old.tuple.cells().collect());
        let found: Vec<_> =
            finders.iter().map(|&index| before.as_ref().unwrap_or(&after)[index]).collect();
        if (found.is_empty() && !self.table.identity_full) || found.contains(&Cell::Unchanged) {
            let name = &self.table.name;
            let cause = format!("the source does not say which row of {name} changed");
            return Err(Error::rejected(cause).fix(format!(
                "Give {name} and its partitions the same replica identity, then run \
                 `walstep snapshot {}`",
                name.flag()
            )));
        }
        let pairs = || finders.iter().copied().zip(&found);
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

/// Such as "cannot update public.products (id)=(7)".
fn describe(change: Change<'_>) -> String {
    let Some(table) = change.table() else { return String::new() };
    let (old, new) = change.rows();
    let keyless = !table.columns.iter().any(|column| column.key);
    let cells = old.map(|old| old.tuple).or(new).into_iter().flat_map(|row| row.cells());
    let key = table.columns.iter().zip(cells).filter(|(column, _)| column.key || keyless);
    let text = |cell| match cell {
        Cell::Text(text) => String::from_utf8_lossy(&text[..text.len().min(80)]).into_owned(),
        Cell::Null | Cell::Unchanged => "null".to_owned(),
    };
    let (names, values): (Vec<_>, Vec<_>) =
        key.map(|(column, cell)| (column.name.as_str(), text(cell))).unzip();
    format!("cannot {} {} ({})=({})", change.op(), table.name, names.join(", "), values.join(", "))
}
