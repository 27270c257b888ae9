//! Chooses a route's events: drops messages whose prefix is not the route's `--outbox` and events
//! for which `--when` is false, and removes the excluded columns.
//!
//! A transaction's events are all chosen before any is delivered, since only then is its last event
//! known.

use std::cell::Cell;
use std::path::Path;
use std::sync::Arc;

use super::rejections::{Rejected, Rejections};
use super::requests;
use crate::content::exclusions::Exclusions;
use crate::error::{Error, Kind, Result};
use crate::format::lines::Encoding;
use crate::model::id::Tag;
use crate::model::transaction::{Body, Changes, Transaction};
use crate::model::{Change, Event};
use crate::runtime::shutdown;
use crate::state::position::Position;
use crate::template::{Context, Template};

pub struct Filter {
    pub when: Option<Template>,
    pub outbox: Option<String>,
    /// The route's event format, which its dead letters use too.
    pub encoding: Encoding,
    pub exclusions: Exclusions,
    pub spill_folder: Arc<Path>,
    /// The latest rejection was an error in `--when`, so the next event that `--when` can evaluate
    /// resets the count of rejections in a row. Any answer of the sink clears this.
    pub failed_last: Cell<bool>,
}

impl Filter {
    /// Gives the transactions that have any events left, or `None` if the batch stays as it is.
    pub fn choose(
        &mut self,
        batch: &[Transaction],
        tag: Tag,
        rejections: &Rejections,
    ) -> Result<Option<Vec<Transaction>>> {
        let has_messages = batch.iter().filter_map(Transaction::changes).any(|it| it.has_messages);
        let has_excluded = self.exclusions.examine(batch)?;
        if self.when.is_none() && !has_messages && !has_excluded {
            return Ok(None);
        }
        let mut chosen = Vec::new();
        for transaction in batch {
            let changes = self.choose_changes(transaction, tag, rejections)?;
            let Transaction { lsn, commit, .. } = *transaction;
            if !changes.is_empty() {
                chosen.push(Transaction { lsn, commit, body: Body::Changes(changes) });
            }
        }
        Ok(Some(chosen))
    }

    fn choose_changes(
        &mut self,
        transaction: &Transaction,
        tag: Tag,
        rejections: &Rejections,
    ) -> Result<Changes> {
        // Finish a partly sent transaction under its first outbox prefix, or its ids would shift.
        let begun = rejections.view.position.read(|position| position.begun.clone()).flatten();
        let begun = begun.filter(|begun| begun.lsn == transaction.lsn);
        let outbox = begun.map_or_else(|| self.outbox.clone(), |begun| begun.outbox);
        let mut changes = Changes::new(self.spill_folder.clone());
        changes.replay_of = transaction.replay_of();
        let mut seq = 0;
        let mut rows = Vec::new();
        transaction.events(tag, |event| {
            shutdown::check()?;
            // Drop other outboxes' messages. A replay's messages were filtered at first delivery.
            if let (Change::Message { prefix, .. }, None) = (event.change, event.replay_of)
                && outbox.as_deref().map(str::as_bytes) != Some(prefix)
            {
                return Ok(());
            }
            let projection = self.exclusions.projection(&event)?;
            let mut event = match &projection {
                Some(it) => Event { change: it.apply(event.change, &mut rows)?, ..event },
                None => event,
            };
            seq = event.replay_of.map_or(seq + 1, |original| original.mark.seq);
            event.id.mark.seq = seq;
            match self.when.as_ref().map_or(Ok(true), |when| when.holds(&Context::of(&event))) {
                Ok(holds) => {
                    if self.failed_last.take() {
                        rejections.view.record(false, |it| it.tally.rejections_in_a_row = 0)?;
                    }
                    if holds {
                        changes.push_as(seq, event.wal_record, event.change)
                    } else {
                        Ok(())
                    }
                }
                Err(error) if error.kind() == Kind::Rejected => {
                    self.reject(&event, error, rejections)
                }
                // A query on the source has failed, through no fault of this event.
                Err(error) => Err(error),
            }
        })?;
        Ok(changes)
    }

    /// Dead-letters an event for which `--when` gave an error. The position record remembers the
    /// event (as `undecided`), so that no restart dead-letters it again.
    fn reject(&self, event: &Event<'_>, error: Error, rejections: &Rejections) -> Result<()> {
        let mark = event.id.mark;
        let is_done = |position: &Position| {
            let begun = position.begun.as_ref().filter(|begun| begun.lsn == mark.lsn);
            position.has_sent(mark) || begun.is_some_and(|begun| mark.seq <= begun.undecided)
        };
        if rejections.view.position.read(is_done) == Some(true) {
            return Ok(());
        }
        let request = requests::of_event(event, &mut self.encoding.encoder());
        let events = Rejected { first: event.id, count: 1, lines: &|write| write(&request.lines) };
        rejections.dead_letter(&events, &error, |position| {
            position.begin(mark.lsn, self.outbox.as_deref()).undecided = mark.seq;
        })?;
        self.failed_last.set(true);
        Ok(())
    }
}
