//! Compares or mends the tables of a round, once both of their sides are fixed.
//!
//! Any error ends its worker, since it may have ended a snapshot. What was finished until then counts.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::copy::background::{Background, check_wanted};
use crate::copy::compare::{Comparer, Control, Mending, Pair, Suspects};
use crate::copy::record::{CopyRecord, cutover};
use crate::copy::table::TargetTable;
use crate::error::{Error, Kind, Result};
use crate::model::comparison::{Bookmark, Comparison, Exception};
use crate::model::definition::Definition;
use crate::model::table::Name;
use crate::pg::client::Client;
use crate::pg::search_path;
use crate::protocol::lsn::Lsn;
use crate::protocol::pgoutput::Oid;
use crate::runtime::log_scope;
use crate::source::chunks;
use crate::source::rows::Rows;

/// A snapshot on the copy is given up once another connection has waited this long to get in.
const LONGEST_IN_THE_WAY: Duration = Duration::from_millis(500);
const MOST_IN_A_GROUP: usize = 100;

/// The work on one table, which may take several rounds.
pub struct Task {
    /// At the source.
    pub oid: Oid,
    pub name: Name,
    pub bookmark: Bookmark,
    /// What an earlier round has found to differ.
    pub to_mend: Option<(Comparison, Option<Suspects>)>,
    pub outcome: Option<Outcome>,
    /// This round has finished the table, or has moved its bookmark.
    pub has_advanced: bool,
    pub failures: u32,
}

pub struct Outcome {
    pub comparison: Comparison,
    pub suspects: Option<Suspects>,
    /// How the table differed before it was mended.
    pub mended: Option<Comparison>,
}

/// What a round's threads and the route's thread tell each other.
#[derive(Default)]
pub struct Shared {
    pub cancelled: AtomicBool,
    pub rows: AtomicU64,
    pub expected_rows: AtomicU64,
    pub blockers: Mutex<Option<String>>,
    pub has_yielded: AtomicBool,
}

pub struct Table<'a> {
    pub task: &'a mut Task,
    pub definition: &'a Definition,
    pub copy: &'a TargetTable,
    /// `None` if a snapshot fixes the copy's side.
    pub frozen_at: Option<Lsn>,
}

pub struct Work<'a> {
    pub background: &'a Background,
    pub except: &'a [Exception],
    pub shared: &'a Shared,
    pub until: Option<Instant>,
}

/// One large table, or several small ones.
type Group<'a> = Vec<(Table<'a>, Pair)>;

impl Task {
    pub fn new(table: &Definition) -> Self {
        Task::named(table.oid, table.name.clone())
    }

    pub fn named(oid: Oid, name: Name) -> Self {
        let (bookmark, to_mend, outcome) = Default::default();
        Task { oid, name, bookmark, to_mend, outcome, has_advanced: false, failures: 0 }
    }

    fn finish(&mut self, outcome: Outcome) {
        self.outcome = Some(outcome);
        self.has_advanced = true;
    }
}

impl Work<'_> {
    /// Unless the tables are frozen, `copy` has opened its snapshot.
    pub fn compare(
        &self,
        rows: &mut Rows,
        copy: &mut Client,
        tables: Vec<Table<'_>>,
        workers: usize,
    ) -> Result<()> {
        let has_snapshot = tables.iter().all(|table| table.frozen_at.is_none());
        let may_go_on = &|| self.may_go_on(has_snapshot);
        let mut pairs = Vec::from_iter(tables.iter().map(|table| self.pair(table)));
        Comparer::new(rows, copy, self.control(may_go_on))?.measure(pairs.iter_mut())?;
        let expected = pairs.iter().map(|pair| pair.source.layout.rows).sum();
        self.shared.expected_rows.store(expected, SeqCst);
        let groups = into_groups(tables.into_iter().zip(pairs));
        let helpers = if has_snapshot { workers.min(groups.len()).saturating_sub(1) } else { 0 };
        let groups = Mutex::new(groups.into_iter());
        let drain = |rows: &mut Rows, copy: &mut Client| {
            let mut comparer = Comparer::new(rows, copy, self.control(may_go_on))?;
            let has_time = || self.until.is_none_or(|until| Instant::now() < until);
            let next = || groups.lock().next().filter(|_| has_time());
            let outcome =
                std::iter::from_fn(next).try_for_each(|group| compare_group(&mut comparer, group));
            copy.roll_back();
            outcome
        };
        if helpers == 0 {
            return drain(rows, copy);
        }
        let snapshots = [rows.export()?, copy.value("SELECT pg_export_snapshot()", &[])?];
        let (source, route) = (rows.source.clone(), log_scope::current());
        let join = || -> Result<(Rows, Client)> {
            let mut copy = self.background.clone().connect()?.sql;
            copy.begin_snapshot(Some(&snapshots[1]))?;
            let mut rows = Rows::connect(&source, self.background.spill_folder.clone())?;
            rows.import(&snapshots[0]).map(|()| (rows, copy))
        };
        // A helper that cannot start leaves its tables to the others.
        let help = || {
            let _scope = log_scope::enter(route.clone());
            join().map_or(Ok(()), |(mut rows, mut copy)| drain(&mut rows, &mut copy))
        };
        thread::scope(|scope| {
            let spawn =
                |_| thread::Builder::new().name("verify".into()).spawn_scoped(scope, help).ok();
            let helpers = Vec::from_iter((0..helpers).filter_map(spawn));
            let own = drain(rows, copy);
            helpers.into_iter().filter_map(|helper| helper.join().ok()).fold(own, Result::and)
        })
    }

    /// The tables are frozen. Each is mended in a transaction of its own, and then compared once more.
    pub fn mend(&self, rows: &mut Rows, copy: &mut Client, tables: Vec<Table<'_>>) -> Result<()> {
        let may_go_on = &|| self.may_go_on(false);
        let mut comparer = Comparer::new(rows, copy, self.control(may_go_on))?;
        for table in tables {
            let outcome = self.mend_table(&mut comparer, &table).map_err(|error| {
                table.task.failures += 1;
                let error = error.context(format!("cannot repair {}", table.task.name));
                match (error.kind(), error.sqlstate(), error.advice()) {
                    (Kind::Fatal, Some(_), None) => error.fix(
                        "If the copy's types or constraints differ from the source's, alter them",
                    ),
                    _ => error,
                }
            })?;
            table.task.finish(outcome);
        }
        Ok(())
    }

    fn mend_table(&self, comparer: &mut Comparer<'_>, table: &Table<'_>) -> Result<Outcome> {
        let Table { task, definition, copy, frozen_at } = table;
        let (Some((found, suspects)), Some(position)) = (&task.to_mend, frozen_at) else {
            return Err(Error::fatal("it is not frozen"));
        };
        let (started, suspects) = (Instant::now(), suspects.as_ref());
        self.background.await_lease(&self.shared.cancelled)?;
        comparer.copy.begin_with("SET CONSTRAINTS ALL DEFERRED;")?;
        cutover::refuse_if_recorded(comparer.copy)?;
        CopyRecord::lock_position(comparer.copy, &task.name, *position)?;
        let pair = &mut self.pair(table);
        let key = &definition.key();
        if pair.source.key != *key {
            return Err(Error::usage(
                "a column of its key is left out, so its rows cannot be told apart",
            )
            .fix("Repair it without that --verify-except"));
        }
        comparer.lock([*copy].into_iter())?;
        comparer.measure([&mut *pair].into_iter())?;
        let after_chunk = &mut |_: &mut Client| Ok(());
        let mended =
            comparer.mend(Mending { pair, table: definition, copy, key, suspects, after_chunk })?;
        check_wanted(&self.shared.cancelled)?;
        let limit = comparer.copy.limit() + started.elapsed() * 4;
        comparer.copy.with_limit(limit, |sql| sql.commit_after(search_path::OWN))?;
        log::info!("repaired {}: {}", task.name, mended.writes());

        let compared = comparer.compare(pair, suspects, &mut Bookmark::default())?;
        let (left, _) = compared.ok_or_else(Error::stopped)?;
        // Only the suspect ranges may have been counted this time.
        let with_all_rows = |part: Comparison| Comparison {
            source_rows: found.source_rows,
            copy_rows: (found.source_rows + part.extra.count).saturating_sub(part.missing.count),
            ..part
        };
        Ok(Outcome {
            comparison: with_all_rows(left),
            suspects: None,
            mended: Some(with_all_rows(mended)),
        })
    }

    fn pair(&self, Table { definition, copy, .. }: &Table<'_>) -> Pair {
        let is_left_out =
            |column: &str| copy.column(column).is_none() || self.excepts(definition, column);
        // A mirror computes these itself, and must get the source's values.
        let stored = definition
            .stored
            .iter()
            .filter(|it| self.background.connector.mirror && !is_left_out(it));
        Pair::new(definition, copy, is_left_out).including(stored)
    }

    pub fn excepts(&self, table: &Definition, column: &str) -> bool {
        self.except.iter().any(|it| it.names(&table.name, Some(column)))
    }

    fn control<'c>(&'c self, may_go_on: &'c dyn Fn() -> Result<()>) -> Control<'c> {
        Control { may_go_on, rows: &self.shared.rows, until: self.until }
    }

    /// An open transaction keeps a connection of the target's pool, which may be its only one.
    fn may_go_on(&self, has_snapshot: bool) -> Result<()> {
        if has_snapshot
            && self.background.connector.waiting_room.longest_wait() > LONGEST_IN_THE_WAY
        {
            self.shared.has_yielded.store(true, SeqCst);
            return Err(Error::new(Kind::Busy, "other work needs its connections"));
        }
        check_wanted(&self.shared.cancelled)
    }
}

fn into_groups<'a>(tables: impl Iterator<Item = (Table<'a>, Pair)>) -> Vec<Group<'a>> {
    let mut groups: Vec<Group<'a>> = Vec::new();
    for (table, pair) in tables {
        let has_room = |group: &&mut Group<'_>| {
            let bytes: u64 = group.iter().map(|(_, pair)| pair.bytes()).sum();
            group.len() < MOST_IN_A_GROUP && bytes + pair.bytes() <= chunks::MOST_BYTES
        };
        match groups.last_mut().filter(has_room) {
            Some(group) => group.push((table, pair)),
            None => groups.push(vec![(table, pair)]),
        }
    }
    groups
}

fn compare_group(comparer: &mut Comparer<'_>, group: Group<'_>) -> Result<()> {
    let equal = match group.len() {
        1 => vec![None],
        _ => comparer.equal_among(&Vec::from_iter(group.iter().map(|(_, pair)| pair)))?,
    };
    let mut tables = Vec::from_iter(group.into_iter().zip(equal));
    tables.sort_by_key(|(_, equal)| equal.is_none());
    for ((Table { task, frozen_at, .. }, pair), equal) in tables {
        let before = task.bookmark.after.clone();
        let compared = match equal {
            Some(rows) => Ok(Some((Comparison::of_equal(&task.name, rows), None))),
            None => comparer.compare(&pair, None, &mut task.bookmark),
        };
        task.has_advanced = task.bookmark.after.is_some() && task.bookmark.after != before;
        let Some((comparison, suspects)) = compared.inspect_err(|_| task.failures += 1)? else {
            continue;
        };
        if let Some(position) = frozen_at {
            CopyRecord::lock_position(comparer.copy, &task.name, position)?;
        }
        task.finish(Outcome { comparison, suspects, mended: None });
    }
    Ok(())
}
