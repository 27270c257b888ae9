//! The follower's part in applying a batch: it leaves behind the tables that are not ready, and answers
//! the rows and the loads that the copy refuses.
//!
//! A batch commits whole or not at all, so it is tried again after each answer.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use super::Follower;
use crate::copy::apply::{Failure, Pass};
use crate::copy::load::FailedLoad;
use crate::copy::record::CopyRecord;
use crate::copy::schema::{RefusedRow, SchemaFollower};
use crate::copy::target::Target;
use crate::error::{Error, Kind, Result, SqlState};
use crate::model::table::Name;
use crate::model::transaction::Transaction;
use crate::protocol::lsn::Lsn;
use crate::runtime::shutdown;

/// The stream waits this long for work on a table's schema. Then it leaves that table behind.
pub const PATIENCE: Duration = Duration::from_millis(700);
/// With this many tables, the dumps would outlast [`PATIENCE`], so the wait is a short one.
const MANY_TABLES: usize = 1000;
const SHORT_PATIENCE: Duration = Duration::from_millis(50);

impl Follower {
    pub(super) fn apply_and_note(
        &mut self,
        batch: &[Transaction],
        through: Lsn,
        move_if_idle: bool,
    ) -> Result<()> {
        self.apply(batch, through, move_if_idle)?;
        for transaction in batch {
            for table in transaction.changes().iter().flat_map(|changes| &changes.tables) {
                self.missed.note(table.oid, transaction.lsn);
                self.last_change = self.last_change.max(transaction.lsn);
            }
        }
        self.cursor = through;
        Ok(())
    }

    /// Applies in bulk. If a lone transaction is rejected, goes through the part that failed row by
    /// row, which finds the row to blame.
    fn apply(&mut self, batch: &[Transaction], through: Lsn, move_if_idle: bool) -> Result<()> {
        let hidden = &self.hiding()?.examine(batch)?;
        let ends_a_wait = self.schema.new_columns.note_examined(through);
        if ends_a_wait || hidden.is_news_to(self.schema.published()) {
            self.look_again();
        }
        let mut failure = Failure::default();
        loop {
            if !(shutdown::requested() && batch.is_empty()) {
                self.take_turn(batch)?;
                self.leave_blocked_behind(batch)?;
            }
            let Follower { connection, stream: Some(stream), loads, schema, missed, .. } = self
            else {
                return Err(Error::fatal("the copy was not opened"));
            };
            let outcome = connection.attempt(stream, loads, Some(through), |target, _| {
                target.record.last_commit = self.last_commit;
                let waiting =
                    &missed.waiting(&target.record) | &blocked_positions(&target.record, schema);
                target.apply(
                    &Pass {
                        batch,
                        through,
                        move_if_idle,
                        is_comparing: self.verifier.round.is_some(),
                        waiting,
                        tables: schema.tables(),
                        hidden,
                    },
                    &mut failure,
                )
            });
            let error = match outcome {
                Err(error) if error.kind() == Kind::Rejected && batch.len() == 1 => error,
                outcome => return outcome,
            };
            if !std::mem::replace(&mut failure.row_by_row, true) {
                continue;
            }
            let Failure { table, amid_migration, .. } = std::mem::take(&mut failure);
            let is_answered = match table.clone() {
                Some(table) => self.answer_refusal(table, &error, amid_migration)?,
                None => false,
            };
            if !is_answered && !self.repair_stopped(table, &error)? {
                return Err(error);
            }
        }
    }

    /// Waits a moment for the tables in `batch` whose schema is being worked on. Those that are not
    /// ready by then get a position of their own, and the others go on.
    fn leave_blocked_behind(&mut self, batch: &[Transaction]) -> Result<()> {
        loop {
            let record = &self.target()?.record;
            let Some(position) = record.lsn().filter(|_| !self.schema.blocked().is_empty()) else {
                return Ok(());
            };
            let new = batch.iter().filter(|it| it.lsn > position).filter_map(Transaction::changes);
            let written = new
                .flat_map(|changes| &changes.tables)
                .filter_map(|table| record.present_name(table));
            let is_stuck = |name: &&Name| {
                self.schema.blocked().contains(name) && !record.positions.contains_key(name)
            };
            let stuck: HashSet<_> = written.filter(is_stuck).cloned().collect();
            if stuck.is_empty() {
                return Ok(());
            }
            let patience =
                if record.tables.len() < MANY_TABLES { PATIENCE } else { SHORT_PATIENCE };
            let deadline = self.schema.blocked_since() + patience;
            if Instant::now() < deadline
                && self.schema.mirror().is_some_and(|it| it.await_job(deadline))
            {
                self.take_turn(batch)?;
                continue;
            }
            return self.with_turn(self.cursor, None, |_, turn| {
                let Target { sql, record, .. } = turn.target;
                record.begin(sql)?;
                record.place(sql, &Vec::from_iter(stuck), position)?;
                sql.commit()
            });
        }
    }

    /// Gives whether the row or the load that the copy has refused is worth another try.
    fn answer_refusal(&mut self, table: Name, error: &Error, amid_migration: bool) -> Result<bool> {
        let row = RefusedRow { table, error: error.clone(), amid_migration, drop_rule: None };
        self.with_turn(self.cursor, None, |schema, turn| schema.answer_refusal(turn, row))
    }

    /// Fails if a load has, unless that load is worth ordering again. Its snapshot may be much later
    /// than the schema that was made for it.
    pub(super) fn answer_refused_load(&mut self) -> Result<()> {
        let Some(FailedLoad { table, version, error }) = self.loads.take_failure() else {
            return Ok(());
        };
        let is_refusal = error.kind() == Kind::Fatal && error.sqlstate().is_some();
        let is_worth_it = is_refusal
            && (self.answer_refusal(table.name.clone(), &error, false)?
                || self.schema.version_for(table.oid) != version);
        if !is_worth_it {
            return Err(error);
        }
        log::info!("{}; it is loaded again", error.cause());
        Ok(())
    }

    /// The stream has stopped at a row that shows the copy to be wrong. If someone has asked for that
    /// table's repair, it is resynced. Gives whether the row is worth another try.
    fn repair_stopped(&mut self, table: Option<Name>, error: &Error) -> Result<bool> {
        // A deferred constraint fails at the commit, when only the server can name the table.
        let named = error.object().schema.clone().zip(error.object().table.clone());
        let Some(table) = table.or(named.map(|(schema, table)| Name { schema, table })) else {
            return Ok(false);
        };
        let is_about_rows = matches!(
            error.sqlstate(),
            None | Some(&SqlState::UNIQUE_VIOLATION | &SqlState::EXCLUSION_VIOLATION)
        );
        self.poll_verifier(true);
        // No exception can keep a table out at which the stream has stopped.
        let mut orders = self.inbox.orders().map(|(_, order)| order);
        let is_asked_for =
            orders.any(|it| it.repair && (it.tables.is_empty() || it.covers(&table)));
        drop(orders);
        if !is_about_rows || !is_asked_for {
            return Ok(false);
        }
        self.verifier.stopped_at.push(table.clone());
        self.with_turn(self.cursor, None, |_, turn| {
            let Target { sql, record, .. } = turn.target;
            let is_followed = record.following(&table).is_some();
            record.begin(sql)?;
            record.mark_stale(
                sql,
                &table,
                "the stream has stopped at it, and its repair was asked for",
            )?;
            sql.commit().map(|()| is_followed)
        })
    }
}

/// The positions at which tables are left behind until the work on their schema, or a round, has ended.
pub fn blocked_positions(record: &CopyRecord, schema: &SchemaFollower) -> HashSet<Lsn> {
    schema
        .blocked()
        .iter()
        .chain(&schema.held)
        .filter_map(|name| record.positions.get(name))
        .copied()
        .collect()
}
