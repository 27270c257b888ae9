//! A route numbers only its own outbox's messages, so each one shifts that route's later ids. This
//! record of those messages lets `tail` match the events of routes that have different outboxes.

use parking_lot::Mutex;

use crate::model::id::Mark;
use crate::protocol::lsn::Lsn;

/// An event's place in its transaction, the same for all routes: how many changes of rows reach up
/// to the event, and for a message its number among all of the transaction's events.
pub type Place = (u64, u64);

/// The messages that one route has numbered in its current transaction.
#[derive(Default)]
pub struct MessageNumbers(Mutex<Numbered>);

#[derive(Default)]
struct Numbered {
    lsn: Option<Lsn>,
    /// Each message's number in the route, and its number among all of the transaction's events.
    numbers: Vec<(u64, u64)>,
}

impl MessageNumbers {
    pub(super) fn note(&self, mark: Mark, number_among_all: u64) {
        let Numbered { lsn, numbers } = &mut *self.0.lock();
        // A transaction may be offered again, and is then numbered from its start.
        if lsn.replace(mark.lsn) != Some(mark.lsn) {
            numbers.clear();
        }
        numbers.truncate(numbers.partition_point(|(seq, _)| *seq < mark.seq));
        numbers.push((mark.seq, number_among_all));
    }

    pub fn place(&self, Mark { lsn, seq }: Mark) -> Place {
        let numbered = self.0.lock();
        let numbers = if numbered.lsn == Some(lsn) { &numbered.numbers[..] } else { &[] };
        let so_far = &numbers[..numbers.partition_point(|(message, _)| *message <= seq)];
        let itself = so_far.last().filter(|(message, _)| *message == seq);
        (seq.saturating_sub(so_far.len() as u64), itself.map_or(0, |(_, number)| *number))
    }
}
