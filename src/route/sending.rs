//! The one loop that sends events to a sink: group them into requests, send each, commit.
//!
//! The sink's [`Unit`] decides when an event is final, that is, safely delivered:
//!
//! | unit                           | final at              | retried   | position record moves |
//! |--------------------------------|-----------------------|-----------|-----------------------|
//! | `Event`, `Transaction`, `Body` | its request           | each call | after each request    |
//! | `Entry`                        | a flush or the commit | each call | after the commit      |
//! | `HandOver`                     | the commit            | the loop  | after the commit      |
//!
//! So a crash repeats at most the events that were not final yet.

use std::cell::Cell;
use std::collections::BTreeSet;

use super::delivery::{Delivered, Delivery};
use super::filter::Filter;
use super::limit::Limiter;
use super::parts::Parts;
use super::rejections::{Rejected, Rejections};
use super::view::RouteView;
use super::{requests, trace};
use crate::error::{Error, Kind, Result};
use crate::model::id::{Id, Mark, Tag};
use crate::model::transaction::Transaction;
use crate::pg::client::ByteWriter;
use crate::protocol::lsn::Lsn;
use crate::runtime::retry::Retry;
use crate::runtime::{clock, shutdown};
use crate::sink::{Request, Sink, Unit};
use crate::state::position::Position;

/// One delivery on its way to a sink.
pub struct Sending<'a> {
    pub sink: &'a mut dyn Sink,
    pub filter: &'a Filter,
    pub limiter: &'a Limiter,
    pub rejections: &'a Rejections,
    pub view: &'a RouteView,
    pub tag: Tag,
    pub delivery: &'a Delivery,
    /// What the filter has left of the delivery's transactions.
    pub chosen: &'a [Transaction],
}

/// The events that the sink has taken in one run of the loop.
#[derive(Default)]
struct Taken {
    /// The events that are final, and have been added to the route's counts.
    counted: u64,
    /// All the events taken, whether final or not.
    all: u64,
    /// The value of `all` at the latest rejection.
    before_rejection: u64,
    /// For the debug log alone: the transactions with events that are final only at the commit.
    uncommitted: BTreeSet<Lsn>,
    /// The latest request did not end its transaction.
    is_within_transaction: bool,
}

impl Sending<'_> {
    pub fn run(mut self, retry: &mut Retry) -> Result<Delivered> {
        let delivery = self.delivery;
        if self.sink.unit() != Unit::HandOver {
            return self.send_and_commit(Some(retry));
        }
        let outcome = retry.run(|| {
            self.view.lease.check()?;
            self.send_and_commit(None).map_err(|error| delivery.reopen_if_snapshot(error))
        });
        match outcome {
            Err(error) if error.kind() == Kind::Rejected => {
                let Some(whole) = self.whole_transaction() else { return Err(error) };
                retry.run(|| self.dead_letter(&whole, &error))?;
                Ok(Delivered { through: delivery.through, transactions: 0, accepted: false })
            }
            outcome => outcome,
        }
    }

    /// With no `retry`, any failure ends the loop, and the caller repeats the whole loop.
    fn send_and_commit(&mut self, mut retry: Option<&mut Retry>) -> Result<Delivered> {
        let Sending { view, filter, tag, delivery, chosen, .. } = *self;
        let unit = self.sink.unit();
        let last_stored = self.sink.own_position().and_then(|position| position.last_stored());
        let passed_over = Cell::new(0);
        let is_sent = |event: Mark| {
            let is_sent = if unit.is_final_when_sent() {
                view.position.has_sent(event)
            } else {
                let is_stored = Some(event) <= last_stored;
                passed_over.update(|count| count + u64::from(is_stored));
                is_stored
            };
            if is_sent {
                trace::events(chosen, event, event, "passed over: dealt with before");
            }
            is_sent
        };
        let mut taken = Taken::default();
        let mut parts = Parts::default();
        let send = |request: &Request| match retry.as_deref_mut() {
            None => self.sink.send(request).map(|()| self.note_taken(request, &mut taken)),
            Some(retry) if unit == Unit::Entry => {
                self.send(request, &mut taken, retry)?;
                if parts.add(request.lines.len(), request.complete) {
                    self.flush(request, retry)?;
                    self.count(&mut taken);
                }
                Ok(())
            }
            Some(retry) => self.send_within_limit(request, &mut taken, retry),
        };
        let sent = requests::for_each_request(chosen, tag, &filter.encoding, unit, is_sent, send);
        let committed = sent.and_then(|()| match retry {
            None => self.sink.commit(delivery.through),
            Some(retry) => self.call(retry, |sink| sink.commit(delivery.through)),
        });
        let through = committed.inspect_err(|_| self.sink.abort())?;
        self.count(&mut taken);
        trace::transactions(
            chosen.iter().filter(|it| taken.uncommitted.contains(&it.lsn)),
            "delivered",
        );
        view.counts.passed_over.add(passed_over.get());
        let accepted = taken.all > 0 && !unit.is_final_when_sent();
        Ok(Delivered { through, transactions: chosen.len() as u64, accepted })
    }

    /// Sends a request that needs no commit, unless `--limit` holds the request back.
    fn send_within_limit(
        &mut self,
        request: &Request,
        taken: &mut Taken,
        retry: &mut Retry,
    ) -> Result<()> {
        if std::mem::replace(&mut taken.is_within_transaction, !request.complete) {
            shutdown::check_within_transaction()?;
        } else {
            shutdown::check()?;
        }
        let now = clock::now();
        self.limiter.send_digest_if_due(self.sink, self.tag, now, retry)?;
        if self.limiter.is_reached(now) {
            self.trace(request, "held back by --limit");
            return self.view.record_with_retry(retry, false, |position| {
                self.limiter.hold_back(position, request, now);
                self.pass(position, request);
            });
        }
        let was_taken = self.send(request, taken, retry)?;
        self.filter.failed_last.set(false);
        retry.recovered();
        if !was_taken {
            return Ok(());
        }
        self.count(taken);
        let sent_at = clock::now();
        self.view.record_with_retry(retry, true, |position| {
            self.limiter.note_sent(position, sent_at);
            self.pass(position, request);
        })
    }

    /// Gives false if the request was rejected and has become a dead letter.
    fn send(&mut self, request: &Request, taken: &mut Taken, retry: &mut Retry) -> Result<bool> {
        match self.call(retry, |sink| sink.send(request)) {
            Ok(()) => self.note_taken(request, taken),
            Err(error) if error.kind() == Kind::Rejected => {
                // An accepted entry resets `rejections_in_a_row` only at the commit. So reset the
                // count here if the sink has accepted an entry since the last rejection.
                let breaks_the_series = taken.all > taken.before_rejection
                    && !self.sink.unit().is_final_when_sent()
                    && !self.view.position.has_sent(request.first.mark);
                taken.before_rejection = taken.all;
                if breaks_the_series {
                    let reset = |position: &mut Position| position.tally.rejections_in_a_row = 0;
                    self.view.record_with_retry(retry, false, reset)?;
                }
                retry.run_step(|| self.dead_letter(request, &error))?;
                return Ok(false);
            }
            Err(error) => return Err(error),
        }
        Ok(true)
    }

    /// Has the sink store its entries, of which `latest` is the last.
    fn flush(&mut self, latest: &Request, retry: &mut Retry) -> Result<()> {
        shutdown::check_within_transaction()?;
        if !latest.complete {
            // Save `--outbox`, so that the transaction's other events keep their ids if it changes.
            self.view.record_with_retry(retry, false, |position| {
                position.begin(latest.last.mark.lsn, self.filter.outbox.as_deref());
            })?;
        }
        self.call(retry, |sink| sink.own_position().map_or(Ok(()), |position| position.flush()))?;
        retry.recovered();
        Ok(())
    }

    fn call<T>(
        &mut self,
        retry: &mut Retry,
        mut call: impl FnMut(&mut dyn Sink) -> Result<T>,
    ) -> Result<T> {
        retry.run_step(|| {
            self.view.lease.check()?;
            call(self.sink).map_err(|error| self.delivery.name_in(error))
        })
    }

    fn note_taken(&self, request: &Request, taken: &mut Taken) {
        taken.all += request.count;
        if !trace::is_on() {
            return;
        }
        if self.sink.unit().is_final_when_sent() {
            return self.trace(request, "delivered");
        }
        let covered = trace::between(self.chosen, request.first.mark, request.last.mark);
        taken.uncommitted.extend(covered.iter().map(|transaction| transaction.lsn));
    }

    fn trace(&self, request: &Request, outcome: &str) {
        trace::events(self.chosen, request.first.mark, request.last.mark, outcome);
    }

    fn count(&self, taken: &mut Taken) {
        self.view.counts.events.add(taken.all - taken.counted);
        taken.counted = taken.all;
    }

    /// A request with no lines that covers the batch. `None` unless the batch is one transaction.
    fn whole_transaction(&self) -> Option<Request<'static>> {
        let [only] = self.chosen else { return None };
        let changes = only.changes()?;
        let first = Id { tag: self.tag, mark: Mark { lsn: only.lsn, seq: changes.first_seq } };
        let last = Id { mark: Mark { seq: changes.last_seq, ..first.mark }, ..first };
        Some(Request { last, count: changes.count(), complete: true, ..Request::empty(first) })
    }

    /// Makes one attempt. A request that an earlier attempt has dead-lettered is passed over.
    fn dead_letter(&self, request: &Request, error: &Error) -> Result<()> {
        let Request { first, count, .. } = *request;
        if self.view.position.has_sent(first.mark) {
            return Ok(());
        }
        let lines = |write: ByteWriter<'_>| match &request.lines[..] {
            [] => requests::lines_from(self.chosen, first, &self.filter.encoding, write),
            _ => write(&requests::dead_letters(request, &self.filter.encoding)),
        };
        let events = Rejected { first, count, lines: &lines };
        self.rejections.dead_letter(&events, error, |position| self.pass(position, request))?;
        self.trace(request, "dead-lettered");
        Ok(())
    }

    /// Moves the position past a request that needs no more work. An entry never finishes its
    /// transaction, since the sink has yet to store the earlier entries.
    fn pass(&self, position: &mut Position, request: &Request) {
        let last = request.last.mark;
        if request.complete && self.sink.unit() != Unit::Entry {
            position.finish(last.lsn);
        } else {
            position.partial = Some(last);
            position.begin(last.lsn, self.filter.outbox.as_deref());
        }
    }
}
