//! The background check: says which tables are due, and keeps their comparisons to a share of the time.
//!
//! A round compares for a few seconds, and is followed by a rest. A table that takes longer keeps a
//! bookmark, and goes on at the next round's point. So no snapshot is held for long.

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use super::round::{Ended, MOST_SETBACKS, RoundOrder, Standing};
use super::work::Task;
use crate::error::{Error, Result};
use crate::model::comparison::Exception;
use crate::model::table::Name;
use crate::protocol::pgoutput::Oid;
use crate::runtime::{clock, units};
use crate::source::chunks::MOST_TABLES;
use crate::state::comparisons::{Compared, Comparisons, PutOff};
use crate::state::{record, status};

/// Comparing gets one part in this of the time.
const SHARE_OF_TIME: i64 = 20;
const ROUND: Duration = Duration::from_secs(3);
const BETWEEN_LOOKS: Duration = Duration::from_millis(250);
const PERIODS_UNTIL_OVERDUE: i64 = 3;

#[derive(Clone, Default)]
pub struct VerifyOptions {
    /// `None` turns the background check off.
    pub every: Option<Duration>,
    pub except: Vec<Exception>,
}

/// What time the background check may use.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Share {
    None,
    /// Its share as the time passes.
    Steady,
    /// In a run that ends by itself: also its share of the time in which it was due and nothing ran.
    Saved,
}

pub struct Schedule {
    pub options: VerifyOptions,
    folder: PathBuf,
    share: Share,
    record: Comparisons,
    /// What the file holds. `None` until it has been read.
    saved: Option<Comparisons>,
    pub verified_at: Option<i64>,
    next_look: Instant,
    /// When the first table of the latest round became due.
    due_at: i64,
    /// The latest round has got further, and may have left time for another.
    may_go_on: bool,
}

impl Schedule {
    pub fn new(options: VerifyOptions, folder: PathBuf) -> Self {
        Schedule {
            options,
            folder,
            share: Share::None,
            record: Comparisons::default(),
            saved: None,
            verified_at: None,
            next_look: Instant::now(),
            due_at: 0,
            may_go_on: false,
        }
    }

    pub fn open(&mut self, share: Share) -> Result<()> {
        self.share = share;
        if self.saved.is_none() {
            self.record = Comparisons::read(&self.folder)?;
            self.saved = Some(self.record.clone());
            self.verified_at = self.record.verified_at();
        }
        Ok(())
    }

    /// Whether a run that could end should wait for another round.
    pub fn wants_more(&self) -> bool {
        self.share == Share::Saved && self.may_go_on
    }

    /// After failures or setbacks, the tables take turns alone, since one of them may be to blame.
    pub fn next_round(
        &mut self,
        standing: &Standing<'_>,
        failures: u32,
        setbacks: u32,
    ) -> Option<RoundOrder> {
        let is_time = std::mem::take(&mut self.may_go_on) || Instant::now() >= self.next_look;
        if !is_time || self.share == Share::None {
            return None;
        }
        self.next_look = Instant::now() + BETWEEN_LOOKS;
        self.follow_tables(standing);
        let period = self.options.every.map(micros);
        let now = clock::now();
        let is_due = |it: &&Compared| {
            let may_be_meant = it.differing_rows > 0 && it.except != self.options.except;
            period.is_some_and(|period| {
                it.at + period <= now || clock::is_future(it.at) || may_be_meant
            })
        };
        let mut due = Vec::from_iter(self.record.tables.iter().filter(is_due).cloned());
        self.record.put_off.take_if(|_| due.is_empty());
        self.save();
        // Once the clock has been set back, the end of the rest means nothing.
        let is_resting =
            now < self.record.rests_until && !due.iter().any(|it| clock::is_future(it.at));
        let oldest = due.iter().min_by_key(|table| table.at).filter(|_| !is_resting)?.name.clone();
        due.retain(|table| !standing.has_loads && (standing.is_ready)(&table.name));
        if due.is_empty() {
            self.put_off(format!("{oldest} is waiting for a load or a migration"));
            self.save();
        }
        due.sort_by_key(|table| table.at);
        self.due_at = (due.first()?.at + period?).min(now);
        let (first, count) = match (failures, setbacks) {
            (0, ..MOST_SETBACKS) => (0, MOST_TABLES),
            _ => ((failures + setbacks) as usize % due.len(), 1),
        };
        let task = |Compared { oid, name, bookmark, .. }| Task {
            bookmark: Option::unwrap_or_default(bookmark),
            ..Task::named(oid, name)
        };
        Some(RoundOrder {
            tasks: due.into_iter().skip(first).take(count).map(task).collect(),
            except: self.options.except.clone(),
            lasts: Some(ROUND),
            patience: Some(Duration::from_secs(1 << failures.min(6))),
            workers: 1,
            ..RoundOrder::default()
        })
    }

    /// Keeps one entry for each table that is to be compared.
    fn follow_tables(&mut self, standing: &Standing<'_>) {
        let is_excepted = |name: &Name| self.options.except.iter().any(|it| it.names(name, None));
        let wanted = || standing.published.iter().filter(|table| !is_excepted(&table.name));
        let known = self.record.tables.iter().map(|it| (it.oid, &it.name));
        if known.eq(wanted().map(|it| (it.oid, &it.name))) {
            return;
        }
        let mut known: HashMap<_, _> =
            self.record.tables.drain(..).map(|it| (it.oid, it)).collect();
        for table in wanted() {
            let entry =
                known.remove(&table.oid).unwrap_or_else(|| first_seen(table.oid, &table.name));
            self.record.tables.push(Compared { name: table.name.clone(), ..entry });
        }
    }

    /// The table has been compared or loaded just now, with these exceptions or else with our own.
    pub fn note(
        &mut self,
        oid: Oid,
        name: &Name,
        differing_rows: u64,
        except: Option<&[Exception]>,
    ) {
        let except = if differing_rows > 0 {
            except.unwrap_or(&self.options.except).to_vec()
        } else {
            Vec::new()
        };
        let entry = Compared { is_verified: true, differing_rows, except, ..first_seen(oid, name) };
        match self.record.tables.iter_mut().find(|table| table.oid == oid) {
            Some(known) => *known = entry,
            None => self.record.tables.push(entry),
        }
    }

    pub fn take_ended(&mut self, Ended { tasks, outcome, worked, .. }: &Ended) {
        let (now, period) = (clock::now(), self.options.every.map_or(0, micros));
        let earned_from =
            if self.share == Share::Saved { self.due_at } else { now - micros(*worked) };
        let Comparisons { tables, rests_until, put_off } = &mut self.record;
        *rests_until = earned_from.max((*rests_until).min(now)) + micros(*worked) * SHARE_OF_TIME;
        for task in tasks.iter().filter(|task| task.has_advanced) {
            match (&task.outcome, tables.iter_mut().find(|table| table.oid == task.oid)) {
                (Some(outcome), _) => {
                    let rows = units::count(outcome.comparison.source_rows, "row");
                    log::debug!("the background check has compared {rows} of {}", task.name);
                }
                (None, Some(table)) => table.bookmark = Some(task.bookmark.clone()),
                (None, None) => {}
            }
        }
        self.may_go_on = tasks.iter().any(|task| task.has_advanced);
        // The tables that are due go oldest first, so only a stuck one stays older than a finished round.
        let is_stuck = |table: &Compared| {
            put_off.as_ref().is_some_and(|put_off| table.at + period <= put_off.since)
                && !tasks.iter().any(|task| task.oid == table.oid && task.has_advanced)
        };
        if self.may_go_on {
            let has_stuck = tables.iter().min_by_key(|table| table.at).is_some_and(is_stuck);
            put_off.take_if(|_| !has_stuck);
        } else {
            let passed = Error::temporary("the stream has passed its point");
            let cause = status::summary(&outcome.as_ref().err().unwrap_or(&passed).redacted());
            log::debug!("the background check is put off: {cause}");
            self.put_off(cause);
        }
    }

    fn put_off(&mut self, cause: String) {
        let since = self.record.put_off.as_ref().map_or_else(clock::now, |it| it.since);
        let overdue_at = since + self.options.every.map_or(0, micros) * PERIODS_UNTIL_OVERDUE;
        self.record.put_off = Some(PutOff { since, overdue_at, cause });
    }

    /// A failed write is tried again with the next change. `status` finds a folder that cannot be written.
    pub fn save(&mut self) {
        if self.saved.as_ref().is_none_or(|saved| *saved == self.record) {
            return;
        }
        self.verified_at = self.record.verified_at();
        match record::replace(&self.folder, &self.record) {
            Ok(()) => self.saved = Some(self.record.clone()),
            Err(error) => log::debug!("{error}"),
        }
    }
}

fn first_seen(oid: Oid, name: &Name) -> Compared {
    let (name, at, except) = (name.clone(), clock::now(), Vec::new());
    Compared { oid, name, at, is_verified: false, differing_rows: 0, except, bookmark: None }
}

fn micros(span: Duration) -> i64 {
    span.as_micros() as i64
}
