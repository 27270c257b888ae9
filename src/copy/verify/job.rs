//! Serves one `walstep verify`: each table is compared, and for a repair, mended if it differs.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::round::{Ended, MOST_SETBACKS, Round, RoundOrder, Standing};
use super::work::{Outcome, Task};
use crate::error::Result;
use crate::model::comparison::Comparison;
use crate::model::definition::Definition;
use crate::protocol::pgoutput::Oid;
use crate::runtime::units;
use crate::source::chunks::MOST_TABLES;
use crate::state::requests::{Answer, Inbox, Request, Verified, VerifyOrder};
use crate::state::status;

/// So many tables are compared at once.
const WORKERS: usize = 4;

pub struct Job {
    pub request: Request,
    pub order: VerifyOrder,
    /// The tables that a round has left unfinished, or has found in need of mending.
    begun: HashMap<Oid, Task>,
    done: BTreeMap<Oid, Comparison>,
    repaired: Vec<Comparison>,
    /// How many tables there are in all.
    tables: usize,
    /// The asker gives up if this lasts. So it ends as soon as a round reads rows, unless several such
    /// rounds have failed.
    trouble: Option<String>,
    /// The rounds that have read rows and then failed, since one has last got anywhere.
    late_failures: u32,
}

impl Job {
    pub fn new(request: Request, order: VerifyOrder) -> Self {
        let (begun, done, repaired) = Default::default();
        Job { request, order, begun, done, repaired, tables: 0, trouble: None, late_failures: 0 }
    }

    fn remaining<'a>(&self, standing: &Standing<'a>) -> impl Iterator<Item = &'a Arc<Definition>> {
        let is_left =
            |it: &&Arc<Definition>| self.order.covers(&it.name) && !self.done.contains_key(&it.oid);
        standing.published.iter().filter(is_left)
    }

    /// Tables are mended as soon as they are found to differ. One whose round has failed goes last.
    pub fn next_round(&mut self, standing: &Standing<'_>) -> Option<RoundOrder> {
        let mut tables = Vec::from_iter(self.remaining(standing));
        self.tables = self.done.len() + tables.len();
        tables.retain(|table| (standing.is_ready)(&table.name));
        let rank = |table: &Definition| {
            self.begun
                .get(&table.oid)
                .map_or((0, true), |task| (task.failures, task.to_mend.is_none()))
        };
        tables.sort_by_key(|table| rank(table));
        let only_compares = rank(tables.first()?).1;
        tables.retain(|table| rank(table).1 == only_compares);
        let task = |table: &&Arc<Definition>| {
            let begun = self.begun.remove(&table.oid);
            Task { name: table.name.clone(), ..begun.unwrap_or_else(|| Task::new(table)) }
        };
        Some(RoundOrder {
            tasks: tables.iter().take(MOST_TABLES).map(task).collect(),
            except: self.order.except.clone(),
            mends: !only_compares,
            workers: WORKERS,
            ..RoundOrder::default()
        })
    }

    /// Fails if the round's error needs a person. `is_stuck` says that several rounds have got nowhere.
    pub fn take_ended(
        &mut self,
        Ended { tasks, outcome, rows, .. }: Ended,
        is_stuck: bool,
    ) -> Result<()> {
        if tasks.iter().any(|task| task.has_advanced) {
            (self.trouble, self.late_failures) = (None, 0);
        } else if let Err(error) = &outcome {
            log::debug!("a comparison has to be tried again: {error}");
            self.trouble = Some(status::summary(error));
            self.late_failures += u32::from(rows > 0);
        } else if let Some(task) = tasks.first().filter(|_| is_stuck) {
            self.trouble =
                Some(format!("{} is altered or truncated before each comparison", task.name));
        }
        for mut task in tasks {
            task.has_advanced = false;
            match task.outcome.take() {
                Some(Outcome { comparison, suspects, mended: None })
                    if self.order.repair && !comparison.is_equal() =>
                {
                    self.begun
                        .insert(task.oid, Task { to_mend: Some((comparison, suspects)), ..task });
                }
                Some(Outcome { comparison, mended, .. }) => {
                    self.repaired.extend(mended);
                    self.done.insert(task.oid, comparison);
                }
                None => drop(self.begun.insert(task.oid, task)),
            }
        }
        outcome.or_else(|error| if error.kind().is_transient() { Ok(()) } else { Err(error) })
    }

    /// What was known of the table is void, and it is compared anew.
    pub fn note_loaded(&mut self, table: Oid, mended: Option<Comparison>) {
        self.begun.remove(&table);
        self.repaired.extend(mended.filter(|it| self.order.repair && !it.is_equal()));
    }

    pub fn report(&mut self, round: Option<&Round>, inbox: &mut Inbox) {
        let is_reading = round.is_some_and(|round| round.shared.rows.load(Relaxed) > 0);
        if is_reading && self.late_failures < MOST_SETBACKS {
            self.trouble = None;
        }
        inbox.report(&self.request, round.map(|round| self.progress(round)), self.trouble.clone());
    }

    fn progress(&self, round: &Round) -> String {
        if let Some(blockers) = round.blockers() {
            return format!("waiting for open write transactions to end: {blockers}");
        }
        let [rows, expected] =
            [&round.shared.rows, &round.shared.expected_rows].map(|it| it.load(Relaxed));
        let in_round = round.tables.len() as f64 * rows as f64 / expected.max(rows).max(1) as f64;
        let bar = units::bar((self.done.len() as f64 + in_round) / self.tables.max(1) as f64);
        let rows = rows + self.done.values().map(|table| table.source_rows).sum::<u64>();
        format!("{bar}, {} compared", units::count(rows, "row"))
    }

    pub fn is_done(&self, standing: &Standing<'_>) -> bool {
        self.remaining(standing).next().is_none()
    }

    pub fn into_answer(self) -> Answer {
        let mut tables = Vec::from_iter(self.done.into_values());
        tables.sort_by_cached_key(|table| table.name.to_string());
        Answer::Verified(Verified { tables, repaired: self.repaired })
    }
}
