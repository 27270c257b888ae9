//! The worker's bookkeeping: what is done with, what is failing, and what was rejected.
//!
//! It moves the position record as soon as anything is final, down to a single request, so that
//! no restart repeats more than the call that was in flight.

use std::sync::Arc;
use std::time::Duration;

use super::{Shared, dead_letter};
use crate::error::{Error, Kind, Result};
use crate::format::json::Encoder;
use crate::format::template::{Context, Template};
use crate::id::Mark;
use crate::lsn::Lsn;
use crate::model::transaction::{Body, Changes, Transaction};
use crate::retry::Retry;
use crate::sink::{Courier, Parcel};
use crate::state::position::Tally;
use crate::state::status;
use crate::{clock, shutdown, units};

/// So many rejections in a row are a fault of the sink or the settings, not of the events.
const MOST_REJECTIONS: u32 = 10;
/// How long a failing sink may keep a snapshot, and so the tables' locks, waiting.
const SNAPSHOT_PATIENCE: Duration = Duration::from_secs(10);

pub struct Clerk {
    pub shared: Arc<Shared>,
    /// How far the current job has got.
    pub delivered: Option<Lsn>,
    /// Retries end sooner than `--retry-for` says, because a snapshot is open.
    pub impatient: bool,
    patience: Duration,
    /// This transaction is being delivered by itself, so a failure is surely its own.
    pub alone: Option<Lsn>,
    retry: Retry,
    /// The status shows an error of ours.
    failing: bool,
    /// The last event that went out in a parcel.
    sent: Option<Mark>,
    /// The last event that was dead-lettered because `--when` failed on it.
    undecided: Option<Mark>,
    /// Whether the latest rejection was of that kind.
    condition_failed_last: bool,
}

impl Clerk {
    pub fn new(shared: Arc<Shared>) -> Self {
        Clerk {
            shared,
            delivered: None,
            impatient: false,
            patience: SNAPSHOT_PATIENCE,
            alone: None,
            retry: Retry::new(None),
            failing: false,
            sent: None,
            undecided: None,
            condition_failed_last: false,
        }
    }

    pub fn begin(&mut self, holding_locks: bool) {
        let limit = self.shared.options.retry_for;
        self.impatient = holding_locks && limit.is_none_or(|limit| limit > self.patience);
        self.retry = Retry::new(if self.impatient { Some(self.patience) } else { limit });
        (self.delivered, self.sent, self.undecided) = (None, None, None);
        self.alone = None;
    }

    /// Ends only this snapshot, for the locks' sake, and not the run. A sink that took some of it
    /// is not down but slow, perhaps by a rate limit, and must get through in the end.
    pub fn abandon_snapshot(&mut self, error: Error) -> Error {
        if self.sent.is_some() {
            self.patience *= 2;
        }
        error.with_kind(Kind::Temporary).context("the snapshot must be taken again")
    }

    pub fn retry<T>(&mut self, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
        loop {
            match attempt() {
                Ok(value) => {
                    self.recovered();
                    return Ok(value);
                }
                Err(error) => self.wait_out(error)?,
            }
        }
    }

    pub fn wait_out(&mut self, mut error: Error) -> Result<()> {
        if error.kind() == Kind::Temporary {
            // A receiver may fail on this one for ever, and `--skip` needs its position.
            if let Some(lsn) = self.alone {
                error = error.context(format!("the transaction {lsn}"));
            }
            self.failing = true;
            self.shared.status.update(|status| status.sink_error = Some(status::summary(&error)));
        }
        self.retry.wait_out(error)
    }

    pub fn recovered(&mut self) {
        self.retry.recovered();
        if std::mem::take(&mut self.failing) {
            self.shared.status.update(|status| status.sink_error = None);
        }
    }

    /// Everything up to `through` is done with.
    pub fn finish(&mut self, through: Lsn, had_events: bool) -> Result<()> {
        if self.delivered == Some(through) {
            return Ok(());
        }
        self.record(Mark { lsn: through, seq: 0 }, true, had_events && self.sent.is_none())
    }

    /// `complete` says that all of `mark`'s transaction is done with, and `accepted` that the sink
    /// has just taken something.
    fn record(&mut self, mark: Mark, complete: bool, accepted: bool) -> Result<()> {
        let shared = self.shared.clone();
        self.retry(|| {
            shared.position.update(|position| {
                if complete {
                    position.delivered = position.delivered.max(mark.lsn);
                    position.partial = position.partial.filter(|partial| partial.lsn > mark.lsn);
                } else {
                    position.partial = Some(mark);
                }
                if accepted {
                    position.tally.last_delivery_at = Some(clock::now());
                    position.tally.rejections_in_a_row = 0;
                }
            })
        })?;
        self.delivered = self.delivered.max(complete.then_some(mark.lsn));
        Ok(())
    }

    /// The events for which `--when` holds. They are all chosen before any is delivered, since only
    /// then is it known which one is last.
    pub fn choose(
        &mut self,
        batch: &[Transaction],
        condition: &Template,
    ) -> Result<Vec<Transaction>> {
        let mut chosen = Vec::new();
        for transaction in batch {
            let mut changes = Changes::new(self.shared.options.folder.clone());
            transaction.for_each(|event| {
                shutdown::check()?;
                match condition.holds(&Context::of(&event)) {
                    Ok(holds) => {
                        if std::mem::take(&mut self.condition_failed_last) {
                            self.tally(|tally| tally.rejections_in_a_row = 0)?;
                        }
                        if holds {
                            changes.push_as(event.id.mark.seq, event.change)
                        } else {
                            Ok(())
                        }
                    }
                    Err(_)
                        if Some(event.id.mark) <= self.undecided
                            || self.has_sent(event.id.mark) =>
                    {
                        Ok(())
                    }
                    Err(error) => {
                        self.reject(&Parcel::of(&event, &mut Encoder::default()), error)?;
                        (self.undecided, self.condition_failed_last) = (Some(event.id.mark), true);
                        Ok(())
                    }
                }
            })?;
            let Transaction { tag, lsn, commit, .. } = *transaction;
            if !changes.is_empty() {
                chosen.push(Transaction { tag, lsn, commit, body: Body::Changes(changes) });
            }
        }
        Ok(chosen)
    }

    /// Dead-letters the parcel, or gives the error back if that is not allowed.
    fn reject(&mut self, parcel: &Parcel, error: Error) -> Result<()> {
        let shared = self.shared.clone();
        let Some(path) = shared.options.dead_letter.as_ref().filter(|_| self.alone.is_some())
        else {
            return Err(error);
        };
        if self.tally(|tally| tally.rejections_in_a_row)? + 1 >= MOST_REJECTIONS {
            return Err(error.context(format!(
                "{MOST_REJECTIONS} rejections in a row, too many to dead-letter"
            )));
        }
        self.retry(|| dead_letter::append(path, parcel, &error))?;
        self.tally(|tally| {
            tally.rejections_in_a_row += 1;
            tally.dead_lettered += parcel.count;
        })?;
        let (events, first) =
            (units::count(parcel.count, "event"), parcel.span.map(|(first, _)| first.to_string()));
        log::warn!(
            "dead-lettered {events}, from {}, to {}: {}",
            first.unwrap_or_default(),
            path.display(),
            error.cause()
        );
        Ok(())
    }

    fn tally<T: Default>(&self, change: impl FnOnce(&mut Tally) -> T) -> Result<T> {
        self.shared.position.update(|position| change(&mut position.tally))
    }
}

impl Courier for Clerk {
    fn has_sent(&self, event: Mark) -> bool {
        let within = |partial: Mark| partial.lsn == event.lsn && event.seq <= partial.seq;
        Some(event) <= self.sent || self.shared.position.partial().is_some_and(within)
    }

    fn send(&mut self, parcel: &Parcel, attempt: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        let Some((_, last)) = parcel.span else { return Ok(()) };
        shutdown::check()?;
        let accepted = match self.retry(attempt) {
            Ok(()) => true,
            Err(error) if error.kind() == Kind::Rejected => {
                self.reject(parcel, error)?;
                self.recovered();
                false
            }
            Err(error) => return Err(error),
        };
        (self.sent, self.condition_failed_last) = (Some(last.mark), false);
        self.record(last.mark, parcel.complete, accepted)
    }
}
