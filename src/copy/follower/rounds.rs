//! The follower's part in a [round](crate::copy::verify::round) of comparisons: it takes the tables to
//! the round's point, and fixes them there.

use std::time::Instant;

use super::Follower;
use super::batches::PATIENCE;
use crate::copy::record::CopyRecord;
use crate::copy::target::Target;
use crate::copy::verify::Standing;
use crate::copy::verify::round::{Fixed, Reaching, Stage};
use crate::error::Result;
use crate::model::comparison::Exception;
use crate::model::table::Name;
use crate::model::transaction::Transaction;
use crate::protocol::lsn::Lsn;

impl Follower {
    /// Comes before anything is applied, so that no change slips past a point that is being asked for.
    pub(super) fn poll_verifier(&mut self, at_once: bool) {
        self.verifier.poll(&mut self.inbox);
        if self.inbox.refresh(at_once) {
            if self.verifier.serve(&mut self.inbox) {
                self.look_again();
            }
            self.schema.takes_over =
                self.inbox.orders().flat_map(|(_, order)| order.takes_over.clone()).collect();
        }
    }

    /// Applies the transactions up to the round's point, if the batch reaches it. Gives the rest.
    pub(super) fn meet_round<'a>(
        &mut self,
        batch: &'a [Transaction],
        through: Lsn,
    ) -> Result<&'a [Transaction]> {
        self.await_point(batch);
        self.hold_tables()?;
        let point = match self.verifier.round.as_ref().map(|round| &round.stage) {
            Some(Stage::Reaching(reaching)) if reaching.point <= through => reaching.point,
            _ => return Ok(batch),
        };
        let (before, after) = batch.split_at(batch.partition_point(|it| it.lsn <= point));
        self.apply_and_note(before, point.max(self.cursor), true)?;
        self.fix_tables(point)?;
        Ok(after)
    }

    /// Waits a moment for the point, if the batch would take one of the round's tables past it.
    fn await_point(&mut self, batch: &[Transaction]) {
        let (Some(round), Some(Target { record, .. })) =
            (&mut self.verifier.round, &self.connection.target)
        else {
            return;
        };
        let Stage::Asking { since } = round.stage else { return };
        let deadline = since + PATIENCE;
        let mut written = batch.iter().filter_map(Transaction::changes).flat_map(|it| &it.tables);
        let is_compared = |name: &Name| round.tables.contains(name);
        if !round.leaves_behind
            && Instant::now() < deadline
            && written.any(|table| record.present_name(table).is_some_and(is_compared))
        {
            round.hear(deadline);
        }
    }

    /// Leaves behind the tables that the round wants kept still, and lets the others go on.
    fn hold_tables(&mut self) -> Result<()> {
        let held = self.verifier.round.as_ref().map_or(&[][..], |round| round.held());
        if self.schema.held == held {
            return Ok(());
        }
        let held = held.to_vec();
        self.with_turn(self.cursor, None, |_, turn| {
            let Target { sql, record, .. } = turn.target;
            let is_level = |name: &&Name| {
                record.following(name).is_some() && !record.positions.contains_key(name)
            };
            let level = Vec::from_iter(held.iter().filter(is_level).cloned());
            let Some(position) = record.lsn().filter(|_| !level.is_empty()) else { return Ok(()) };
            record.begin(sql)?;
            record.place(sql, &level, position)?;
            sql.commit()
        })?;
        self.schema.held = held;
        self.look_again();
        Ok(())
    }

    /// The stream has reached the point. Tables that were left behind may have yet to.
    fn fix_tables(&mut self, point: Lsn) -> Result<()> {
        let Some(names) = self.verifier.round.as_ref().map(|round| round.tables.clone()) else {
            return Ok(());
        };
        let positions = &self.target()?.record.positions;
        if names.iter().any(|name| positions.get(name).is_some_and(|own| *own < point)) {
            return Ok(());
        }
        // A migration from before the point may have sent no event.
        self.look_again();
        self.take_turn(&[])?;
        let record = &self.target()?.record;
        let mut fixed =
            Vec::from_iter(names.iter().filter_map(|name| self.at_point(record, name, point)));
        let Some(round) = &mut self.verifier.round else { return Ok(()) };
        let frozen =
            fixed.iter().filter(|_| round.freezes).map(|it| it.definition.name.clone()).collect();
        let Stage::Reaching(reaching) =
            std::mem::replace(&mut round.stage, Stage::Comparing { frozen })
        else {
            return Ok(());
        };
        let Reaching { mut copy, reply, .. } = *reaching;
        let outcome = if round.freezes {
            self.hold_tables()
        } else {
            fixed.iter_mut().for_each(|table| table.frozen_at = None);
            copy.sql.begin_snapshot(None)
        };
        drop(reply.send(outcome.map(|()| (copy, fixed))));
        Ok(())
    }

    /// `None` unless the table holds exactly the source's rows at the point.
    fn at_point(&self, record: &CopyRecord, name: &Name, point: Lsn) -> Option<Fixed> {
        record.following(name)?;
        let position = record.lsn_of(name)?;
        // While the WAL is being read again, the latest changes have yet to be seen.
        let is_unchanged_since =
            self.cursor >= position && self.missed.last_change(record, name) <= point;
        if !(position == point || (position > point && is_unchanged_since))
            || !self.schema.is_settled(name)
        {
            return None;
        }
        Some(Fixed {
            definition: record.own(name)?.definition.clone()?,
            copy: self.schema.tables().get(name)?.clone(),
            frozen_at: Some(position),
        })
    }

    pub(super) fn advance_verifier(&mut self) -> Result<()> {
        let Some(Target { record, needs_look: false, .. }) = &self.connection.target else {
            return Ok(());
        };
        let is_ready = |name: &Name| {
            record.following(name).is_some()
                && record.location(name) == *name
                && !record.positions.contains_key(name)
                && self.schema.is_settled(name)
        };
        let standing = Standing {
            published: self.schema.published(),
            is_ready: &is_ready,
            has_loads: !self.loads.is_empty(),
        };
        let Some(order) = self.verifier.next_round(&standing, &mut self.inbox) else {
            return Ok(());
        };
        self.verifier.start_round(self.background()?, order)
    }

    /// See [`Background::kept`](crate::copy::background::Background::kept).
    pub(super) fn kept_by_repairs(&self) -> Vec<(Name, Vec<Exception>)> {
        let orders = self.inbox.orders().map(|(_, order)| order);
        let mut kept = Vec::new();
        for order in orders.filter(|order| order.repair && !order.except.is_empty()) {
            let tables = order.takes_over.iter().chain(&self.verifier.stopped_at);
            kept.extend(tables.map(|table| (table.clone(), order.except.clone())));
        }
        // A takeover goes on after its repair has been killed.
        let except = self.verifier.except();
        if let Some(Target { record, .. }) =
            self.connection.target.as_ref().filter(|_| !except.is_empty())
        {
            let was_never_loaded = |name: &&Name| {
                record.own(name).is_some_and(|it| it.definition.is_none() && it.partial.is_none())
            };
            let names = self.schema.published().iter().map(|table| &table.name);
            kept.extend(names.filter(was_never_loaded).map(|name| (name.clone(), except.to_vec())));
        }
        kept
    }
}
