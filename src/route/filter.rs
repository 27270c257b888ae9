//! Chooses a route's events, and gives them their shape. In order:
//!
//! 1. Messages whose prefix is not the route's `--outbox` are dropped, and events are numbered.
//! 2. Excluded columns are removed.
//! 3. Large values that Postgres left out are read from the source, if the settings ask for that.
//! 4. `--rows` drops an event, cuts its `before`, or makes it a delete.
//! 5. `--when` drops an event.
//!
//! From the first row that lacks a value, events wait after step 2, so that many rows can be read
//! at once. A transaction's events are all chosen before any is delivered, since only then is its
//! last event known.

use std::cell::Cell;
use std::path::Path;
use std::sync::Arc;

use super::message_numbers::MessageNumbers;
use super::rejections::{Rejected, Rejections};
use super::{requests, trace};
use crate::content::exclusions::Exclusions;
use crate::content::lookups::Lookups;
use crate::content::matching_rows::MatchingRows;
use crate::content::whole_rows::{Completed, RowQueue};
use crate::error::{Error, Kind, Result};
use crate::format::lines::Encoding;
use crate::model::id::{Mark, Tag};
use crate::model::transaction::{Body, Changes, Transaction};
use crate::model::unchanged::IncompleteRow;
use crate::model::{Change, Event};
use crate::runtime::{shutdown, units};
use crate::state::position::Position;
use crate::template::{Context, Template};

pub struct Filter {
    pub when: Option<Arc<Template>>,
    pub rows: Option<MatchingRows>,
    pub whole_rows: bool,
    /// Even without `whole_rows`, a row that gets another key has its large values read, as far as
    /// the role may. The receiver may never have had that row under its old key.
    pub completes_key_changes: bool,
    pub lookups: Arc<Lookups>,
    /// How many rows have lacked a value that the source no longer had.
    pub incomplete_rows: u64,
    pub outbox: Option<String>,
    pub message_numbers: Option<Arc<MessageNumbers>>,
    /// The route's event format, which its dead letters use too.
    pub encoding: Encoding,
    pub exclusions: Exclusions,
    pub spill_folder: Arc<Path>,
    /// The latest rejection was an error in a filter, so the next event that can be evaluated
    /// resets the count of rejections in a row. Any answer of the sink clears this.
    pub failed_last: Cell<bool>,
}

/// A batch on its way through the filter.
struct Choosing<'a> {
    batch: &'a [Transaction],
    tag: Tag,
    rejections: &'a Rejections,
    /// The events that wait until the rows in `queue` have been read. Not every such event has a row there.
    waiting: BatchEvents,
    /// The waiting events that are the last of their transactions.
    ends: Vec<Mark>,
    queue: RowQueue,
    chosen: BatchEvents,
    /// Hold an event's rows after step 3, and after step 4.
    buffers: [Vec<u8>; 2],
}

/// Some events of a batch. Each transaction comes with its index in the batch.
#[derive(Default)]
struct BatchEvents(Vec<(usize, Changes)>);

impl BatchEvents {
    fn push(
        &mut self,
        batch: &[Transaction],
        index: usize,
        event: &Event<'_>,
        spill_folder: &Arc<Path>,
    ) -> Result<()> {
        let last = self.0.pop_if(|(last, _)| *last == index).map(|(_, changes)| changes);
        let mut changes = last.unwrap_or_else(|| Changes::new(spill_folder.clone()));
        changes.replay_of = batch[index].replay_of();
        changes.push_as(event.id.mark.seq, event.wal_record, event.change)?;
        self.0.push((index, changes));
        Ok(())
    }

    fn into_transactions(
        self,
        batch: &[Transaction],
    ) -> impl Iterator<Item = (usize, Transaction)> {
        self.0.into_iter().map(|(index, changes)| {
            let Transaction { lsn, commit, .. } = batch[index];
            (index, Transaction { lsn, commit, body: Body::Changes(changes) })
        })
    }
}

impl Filter {
    /// Gives the transactions that have any events left, or `None` if the batch stays as it is.
    pub fn choose(
        &mut self,
        batch: &[Transaction],
        tag: Tag,
        rejections: &Rejections,
    ) -> Result<Option<Vec<Transaction>>> {
        let changes = || batch.iter().filter_map(Transaction::changes);
        let has_messages = changes().any(|it| it.has_messages);
        let has_excluded = self.exclusions.examine(batch)?;
        let may_read_values =
            (self.whole_rows || self.completes_key_changes) && changes().any(|it| it.has_unchanged);
        let has_filter = self.when.is_some() || self.rows.is_some();
        if !(has_filter || has_messages || has_excluded || may_read_values) {
            return Ok(None);
        }
        let (waiting, ends, queue, chosen, buffers) = Default::default();
        let mut choosing =
            Choosing { batch, tag, rejections, waiting, ends, queue, chosen, buffers };
        for index in 0..batch.len() {
            self.admit(index, &mut choosing)?;
        }
        self.decide_waiting(&mut choosing)?;
        Ok(Some(choosing.chosen.into_transactions(batch).map(|(_, chosen)| chosen).collect()))
    }

    /// Takes the batch's transaction at `index` through steps 1 and 2.
    fn admit(&mut self, index: usize, choosing: &mut Choosing<'_>) -> Result<()> {
        let Choosing { batch, tag, rejections, .. } = *choosing;
        let transaction = &batch[index];
        // Finish a partly sent transaction under its first outbox prefix, or its ids would shift.
        let begun = rejections.view.position.read(|position| position.begun.clone()).flatten();
        let begun = begun.filter(|begun| begun.lsn == transaction.lsn);
        let outbox = begun.map_or_else(|| self.outbox.clone(), |begun| begun.outbox);
        let mut seq = 0;
        let mut rows = Vec::new();
        transaction.events(tag, |event| {
            shutdown::check()?;
            // Drop other outboxes' messages. A replay's messages were filtered at first delivery.
            if let (Change::Message { prefix, .. }, None) = (event.change, event.replay_of)
                && outbox.as_deref().map(str::as_bytes) != Some(prefix)
            {
                trace::transactions([transaction], "a message filtered out by --outbox");
                return Ok(());
            }
            let projection = self.exclusions.projection(&event)?;
            let mut event = match &projection {
                Some(it) => Event { change: it.apply(event.change, &mut rows)?, ..event },
                None => event,
            };
            seq = event.replay_of.map_or(seq + 1, |original| original.mark.seq);
            let number_among_all = std::mem::replace(&mut event.id.mark.seq, seq);
            if let (Change::Message { .. }, Some(numbers)) = (event.change, &self.message_numbers) {
                numbers.note(event.id.mark, number_among_all);
            }
            if let Some(row) = self.row_to_read(&event) {
                choosing.queue.push(event.id.mark, row);
            }
            if choosing.queue.is_empty() {
                return self.decide(index, &event, choosing);
            }
            choosing.waiting.push(batch, index, &event, &self.spill_folder)?;
            choosing.ends.extend(event.last.then_some(event.id.mark));
            if choosing.queue.is_full() { self.decide_waiting(choosing) } else { Ok(()) }
        })
    }

    /// The event's row, if it lacks values that the route needs.
    fn row_to_read(&self, event: &Event<'_>) -> Option<IncompleteRow> {
        // An insert lacks values only if a new key has brought its row into a row filter.
        let has_new_key =
            || event.change.changes_key() || matches!(event.change, Change::Insert { .. });
        if !(self.whole_rows || self.completes_key_changes && has_new_key()) {
            return None;
        }
        let row = IncompleteRow::of(event).filter(|row| self.whole_rows || !row.key.is_empty())?;
        let is_ruled_out = self.rows.as_ref().is_some_and(|rows| rows.rules_out(event));
        (!is_ruled_out && !self.ignores_table_of(event)).then_some(row)
    }

    fn ignores_table_of(&self, event: &Event<'_>) -> bool {
        let both = self.when.as_ref().zip(event.change.table());
        both.is_some_and(|(when, table)| when.never_holds_for_table(&table.name))
    }

    fn decide_waiting(&mut self, choosing: &mut Choosing<'_>) -> Result<()> {
        let ends = std::mem::take(&mut choosing.ends);
        let waiting = std::mem::take(&mut choosing.waiting);
        for (index, transaction) in waiting.into_transactions(choosing.batch) {
            transaction.events(choosing.tag, |event| {
                shutdown::check()?;
                let last = ends.binary_search(&event.id.mark).is_ok();
                self.decide(index, &Event { last, ..event }, choosing)
            })?;
        }
        Ok(())
    }

    /// Adds what is left of the event to the chosen events, or rejects the event.
    fn decide(
        &mut self,
        index: usize,
        event: &Event<'_>,
        choosing: &mut Choosing<'_>,
    ) -> Result<()> {
        let Choosing { batch, rejections, queue, chosen, buffers, .. } = choosing;
        match self.shape(event, queue, buffers) {
            Ok(shaped) => {
                if self.failed_last.take() {
                    rejections.view.record(false, |it| it.tally.rejections_in_a_row = 0)?;
                }
                shaped.map_or(Ok(()), |it| chosen.push(batch, index, &it, &self.spill_folder))
            }
            Err(error) if error.kind() == Kind::Rejected => self.reject(event, error, rejections),
            // A query on the source has failed, through no fault of this event.
            Err(error) => Err(error),
        }
    }

    /// Takes an event through steps 3 to 5.
    fn shape<'a>(
        &mut self,
        event: &Event<'a>,
        queue: &mut RowQueue,
        [whole, matching]: &'a mut [Vec<u8>; 2],
    ) -> Result<Option<Event<'a>>> {
        let completed =
            queue.complete(event, &self.lookups, self.rows.as_ref(), !self.whole_rows, whole);
        let Completed { change, missing } = completed
            .map_err(|error| error.context(format!("reading the unchanged values of {event}")))?;
        if let Some((column, cause)) = missing {
            self.note_missing(event, column, cause);
        }
        let mut event = Event { change, ..*event };
        match self.rows.as_ref().map(|rows| rows.apply(&event, matching)) {
            None => {}
            Some(Ok(Some(change))) => {
                if change.op() != event.change.op() {
                    trace::event(&event, "made a delete by --rows");
                }
                event.change = change;
            }
            Some(Ok(None)) => {
                trace::event(&event, "filtered out by --rows");
                return Ok(None);
            }
            // `--when` drops the event below.
            Some(Err(_)) if self.ignores_table_of(&event) => {}
            Some(Err(error)) => return Err(error),
        }
        let holds = self.when.as_ref().map_or(Ok(true), |when| when.holds(&Context::of(&event)))?;
        if !holds {
            trace::event(&event, "filtered out by --when");
        }
        Ok(holds.then_some(event))
    }

    /// A backlog can hold many updates of rows that have gone, so the warnings grow rarer.
    fn note_missing(&mut self, event: &Event<'_>, column: &str, cause: &str) {
        trace::event(event, format_args!("lacks {column}: {cause}"));
        self.incomplete_rows += 1;
        if self.incomplete_rows.is_power_of_two() {
            let count = units::count(self.incomplete_rows, "such row");
            log::warn!("{column} stays unchanged in {event}: {cause} ({count} so far)");
        }
    }

    /// Dead-letters an event on which a filter has failed. The position record remembers the
    /// event (as `undecided`), so that no restart dead-letters it again.
    fn reject(&self, event: &Event<'_>, error: Error, rejections: &Rejections) -> Result<()> {
        // If the sink rejected the part's other rows, this row would come again under another id.
        if rejections.will_be_split {
            return Err(error);
        }
        let mark = event.id.mark;
        let is_done = |position: &Position| {
            let begun = position.begun.as_ref().filter(|begun| begun.lsn == mark.lsn);
            position.has_sent(mark) || begun.is_some_and(|begun| mark.seq <= begun.undecided)
        };
        if rejections.view.position.read(is_done) == Some(true) {
            trace::event(event, "passed over: dealt with before");
            return Ok(());
        }
        let request = requests::of_event(event, &mut self.encoding.encoder());
        let letters = requests::dead_letters(&request, &self.encoding);
        let events = Rejected { first: event.id, count: 1, lines: &|write| write(&letters) };
        rejections.dead_letter(&events, &error, |position| {
            position.begin(mark.lsn, self.outbox.as_deref()).undecided = mark.seq;
        })?;
        trace::event(event, "dead-lettered");
        self.failed_last.set(true);
        Ok(())
    }
}
