//! The debug log of what becomes of each transaction on a route.
//!
//! Every line has the `lsn` that the transaction's events show, so one search follows a change
//! through all routes. No line has a row's values, and nothing is done unless the log is on.

use std::fmt::Display;

use log::{Level, debug, log_enabled};

use crate::model::Event;
use crate::model::id::Mark;
use crate::model::transaction::Transaction;

pub fn is_on() -> bool {
    log_enabled!(Level::Debug)
}

pub fn transactions<'a>(all: impl IntoIterator<Item = &'a Transaction>, outcome: &str) {
    if is_on() {
        all.into_iter().for_each(|transaction| debug!("{transaction}: {outcome}"));
    }
}

pub fn event(event: &Event<'_>, outcome: impl Display) {
    debug!("the transaction {}: event {} ({event}) {outcome}", event.lsn(), event.id.mark.seq);
}

/// One line for each transaction of `batch` that has events from `first` to `last`.
pub fn events(batch: &[Transaction], first: Mark, last: Mark, outcome: &str) {
    if !is_on() {
        return;
    }
    for transaction in between(batch, first, last) {
        let Some(changes) = transaction.changes() else {
            debug!("{transaction}: rows {} to {} {outcome}", first.seq, last.seq);
            continue;
        };
        let from = if transaction.lsn == first.lsn { first.seq } else { changes.first_seq };
        let to = if transaction.lsn == last.lsn { last.seq } else { changes.last_seq };
        if from == to {
            debug!("{transaction}: event {from} {outcome}");
        } else {
            debug!("{transaction}: events {from} to {to} {outcome}");
        }
    }
}

/// The transactions of `batch` that have events from `first` to `last`.
pub fn between(batch: &[Transaction], first: Mark, last: Mark) -> &[Transaction] {
    let batch = &batch[batch.partition_point(|it| it.lsn < first.lsn)..];
    &batch[..batch.partition_point(|it| it.lsn <= last.lsn)]
}
