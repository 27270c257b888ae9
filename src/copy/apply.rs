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
//! Statements travel together in a script, and each must touch exactly the rows that it should.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;

use super::script::Script;
use super::state::{CopyState, State};
use super::statement::{Form, Plan};
use super::target_table::TargetTable;
use super::{Target, refusal};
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

/// Changes of one form, as lines of COPY text: first the finders, then the values.
pub struct Run {
    pub form: Form,
    pub text: Vec<u8>,
    pub rows: Vec<Range<usize>>,
    /// For updates, the place in `rows` of each key.
    places: HashMap<Vec<u8>, usize>,
}

struct Lane<'a> {
    table: Arc<Table>,
    plan: Plan<'a>,
    run: Option<Run>,
}

struct Applier<'a> {
    ledger: &'a CopyState,
    shapes: &'a HashMap<Name, TargetTable>,
    script: Script<'a>,
    /// `None` for a table whose changes are ignored.
    lanes: BTreeMap<Oid, Option<Lane<'a>>>,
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
        let Target { sql, ledger, shapes, prepared, .. } = self;
        if ledger.position.is_some_and(|(_, lsn)| lsn >= through) {
            return Ok(());
        }
        ledger.begin(sql, through)?;
        mark_changed_tables(sql, ledger, batch)?;
        let script = Script::new(sql, prepared);
        let mut applier = Applier {
            ledger,
            shapes,
            script,
            lanes: BTreeMap::new(),
            truncated: Vec::new(),
            gathered: 0,
        };
        let (suspect, mut count) = (failure.after, 0);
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
                            error.context(describe(event.change))
                        } else {
                            error
                        }
                    };
                    applier.end_runs().and_then(|()| applier.script.send()).map_err(blame)?;
                    failure.after = count;
                }
                Ok(())
            })?;
        }
        applier.end_runs()?;
        applier.script.send()?;
        let last_table = applier.lanes.into_values().flatten().next_back().map(|lane| lane.table);
        sql.execute("COMMIT").map_err(|error| match last_table {
            Some(table) => refusal(error, &table.name),
            None => error,
        })
    }
}

/// A table is owed a reload if it appears in another shape or under another name than it was loaded
/// with, or with a row that lacks a value. The mark commits together with the position that passes
/// its ignored changes.
fn mark_changed_tables(
    sql: &mut Client,
    ledger: &mut CopyState,
    batch: &[Transaction],
) -> Result<()> {
    let mut seen: Vec<&Arc<Table>> = Vec::new();
    for transaction in batch {
        let Body::Changes(changes) = &transaction.body else { continue };
        for table in &changes.incomplete {
            ledger.mark_owed(sql, table)?;
        }
        for table in &changes.tables {
            if seen.iter().any(|known| Arc::ptr_eq(known, table)) {
                continue;
            }
            if !ledger.following(&table.name).is_some_and(|loaded| loaded.describes(table)) {
                ledger.mark_owed(sql, table)?;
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
        self.prepare_lane(table)?;
        let ordered =
            self.lanes[&table.oid].as_ref().is_some_and(|lane| lane.plan.shape.fires_on_replicas);
        if ordered {
            self.end_runs()?;
        }
        let Some(Some(lane)) = self.lanes.get_mut(&table.oid) else { return Ok(()) };
        let (size, may_grow) = lane.add(change, &mut self.script)?;
        self.gathered += size;
        if ordered || !may_grow { lane.end_run(&mut self.script) } else { Ok(()) }
    }

    fn prepare_lane(&mut self, table: &Arc<Table>) -> Result<()> {
        match self.lanes.get_mut(&table.oid) {
            Some(None) => return Ok(()),
            Some(Some(lane)) if Arc::ptr_eq(&lane.table, table) => return Ok(()),
            Some(Some(lane)) => lane.end_run(&mut self.script)?,
            None => {}
        }
        let lane = match (self.ledger.following(&table.name), self.shapes.get(&table.name)) {
            (None, _) => None,
            (Some(_), Some(shape)) => {
                Some(Lane { table: table.clone(), plan: Plan::new(table, shape)?, run: None })
            }
            (Some(_), None) => {
                return Err(Error::rejected(format!("{} has been dropped", table.name))
                    .fix("The next run loads it again, if it is still published"));
            }
        };
        self.lanes.insert(table.oid, lane);
        Ok(())
    }

    /// A table that awaits its reload is truncated too, or its foreign keys would stop the others.
    fn truncate(&mut self, name: &Name) -> Result<()> {
        if self.truncated.is_empty() {
            self.end_runs()?;
        }
        if self.ledger.own(name).is_some_and(|entry| entry.state != State::New) {
            self.truncated.extend(
                self.shapes
                    .get(name)
                    .filter(|shape| !self.truncated.iter().any(|known| known.name == shape.name)),
            );
        }
        Ok(())
    }

    fn end_truncate(&mut self) {
        if !self.truncated.is_empty() {
            self.script.truncate(&std::mem::take(&mut self.truncated));
        }
    }

    fn end_runs(&mut self) -> Result<()> {
        self.end_truncate();
        self.gathered = 0;
        self.lanes.values_mut().flatten().try_for_each(|lane| lane.end_run(&mut self.script))
    }
}

impl<'a> Lane<'a> {
    /// Gives the bytes that it added, and whether more changes may join the run.
    fn add(&mut self, change: Change<'_>, script: &mut Script<'a>) -> Result<(usize, bool)> {
        let (old, new) = change.rows();
        let new = new.map(|new| filled(new, old));
        let (form, finders) = match change {
            Change::Update { .. } | Change::Delete { .. } => self.find(change)?,
            _ => (Form::Insert, Vec::new()),
        };
        if self.run.as_ref().is_some_and(|run| run.form != form) {
            self.end_run(script)?;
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
            .filter(|(index, _)| self.plan.writes(&run.form, *index));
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
            Form::Update { moves, .. } => self.plan.updates_commute && !moves,
            Form::Delete { .. } => self.plan.keyed,
        };
        Ok((run.text.len() - start, may_grow))
    }

    /// The form of an update or a delete, and the values that find its row.
    fn find<'c>(&self, change: Change<'c>) -> Result<(Form, Vec<Cell<'c>>)> {
        let Plan { finders, keyed, .. } = &self.plan;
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
        let probes = pairs()
            .filter(|&(index, cell)| !keyed && *cell != Cell::Null && self.plan.is_indexed(index));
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

    fn end_run(&mut self, script: &mut Script<'a>) -> Result<()> {
        self.run.take().map_or(Ok(()), |run| script.add(&self.plan, &run))
    }
}

/// Such as "cannot update public.products (id)=(7)".
fn describe(change: Change<'_>) -> String {
    let (Some(table), (old, new)) = (change.table(), change.rows()) else { return String::new() };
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
