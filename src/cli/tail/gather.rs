//! Gathers what several routes make of one transaction, so that a terminal shows each row once.
//!
//! The routes take a transaction in turn, so its rows wait here until the last route has had it.
//! Memory and waiting are both bounded: past either bound, the results that are there are shown,
//! and the other routes' follow under the same rows again.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::item::{Events, Item, Outcome, each_line};
use crate::format::decode::Line;
use crate::model::id::Mark;
use crate::protocol::lsn::Lsn;
use crate::route::message_numbers::{MessageNumbers, Place};

const MOST_BYTES: usize = 16 << 20;
/// How long a transaction waits for a route that makes no progress, such as a route whose lookup fails.
const PATIENCE: Duration = Duration::from_secs(3);

/// What one route makes of one change, or of a whole transaction.
pub(super) struct RouteResult {
    pub route: usize,
    /// One JSON line, or in Debezium's format up to three. Empty for a transaction or a digest.
    pub lines: Vec<u8>,
    pub outcome: Outcome,
}

pub(super) enum Entry {
    Change(Vec<RouteResult>),
    /// `kind` is "transaction" or "digest".
    Summary {
        kind: &'static str,
        text: String,
        results: Vec<RouteResult>,
    },
}

#[derive(Default)]
pub struct Gathered {
    changes: BTreeMap<Place, Vec<RouteResult>>,
    summaries: Vec<Entry>,
    bytes: usize,
    last_added: Option<Instant>,
    /// Some results were shown before every route had had the transaction, or are still to come.
    pub is_partial: bool,
}

impl Gathered {
    pub(super) fn entries(self) -> impl Iterator<Item = Entry> {
        self.changes.into_values().map(Entry::Change).chain(self.summaries)
    }
}

#[derive(Default)]
pub struct Gatherer {
    waiting: BTreeMap<Lsn, Gathered>,
    /// By route.
    messages: BTreeMap<usize, Arc<MessageNumbers>>,
    /// The size of all that is waiting.
    bytes: usize,
    /// The latest transaction of which anything has been given out.
    shown_through: Option<Lsn>,
}

impl Gatherer {
    /// Gives the record in which the route is to note its messages.
    pub fn message_numbers(&mut self, route: usize) -> Arc<MessageNumbers> {
        self.messages.entry(route).or_default().clone()
    }

    fn make_room(&mut self, lsn: Lsn, bytes: usize, now: Instant) -> &mut Gathered {
        self.bytes += bytes;
        let gathered = self.waiting.entry(lsn).or_default();
        gathered.bytes += bytes;
        gathered.last_added = Some(now);
        gathered
    }

    pub(super) fn add(&mut self, item: &Item<'_>, now: Instant) {
        let route = item.route;
        let result = |lines: Vec<u8>| RouteResult { route, lines, outcome: item.outcome.clone() };
        let size = item.outcome.size() + size_of::<RouteResult>();
        match item.events {
            Events::Lines(lines) => {
                let numbers = self.message_numbers(route);
                let mut mark = Mark { lsn: Lsn(0), seq: 0 };
                for line in each_line(lines) {
                    // Debezium's tombstone has no id, and belongs to the line before it.
                    mark = Line::parse(line).map_or(mark, |event| event.id.mark);
                    let place = numbers.place(mark);
                    let gathered = self.make_room(mark.lsn, line.len() + size, now);
                    let results = gathered.changes.entry(place).or_default();
                    let line = [line, b"\n"].concat();
                    match results.iter_mut().find(|result| result.route == route) {
                        Some(earlier) => earlier.lines.extend(line),
                        None => results.push(result(line)),
                    }
                }
            }
            Events::Counted { first, subject, .. } => {
                let kind = if subject.is_digest { "digest" } else { "transaction" };
                let text = subject.summary.to_string();
                let summaries = &mut self.make_room(first.mark.lsn, size, now).summaries;
                let same = summaries.iter_mut().find_map(|entry| match entry {
                    Entry::Summary { kind: its_kind, text: its_text, results } => {
                        (*its_kind == kind && *its_text == text).then_some(results)
                    }
                    Entry::Change(_) => None,
                });
                match same {
                    Some(results) => results.push(result(Vec::new())),
                    None => {
                        let results = vec![result(Vec::new())];
                        summaries.push(Entry::Summary { kind, text, results });
                    }
                }
            }
        }
    }

    /// Gives the next transaction, if it is to be shown now. Every route has had all up to
    /// `offered`. With no `now`, nothing more is coming.
    pub fn take_due(&mut self, offered: Lsn, now: Option<Instant>) -> Option<Gathered> {
        let first = self.waiting.first_entry()?;
        let is_recent =
            now.zip(first.get().last_added).is_some_and(|(now, at)| now - at < PATIENCE);
        if *first.key() > offered && is_recent && self.bytes <= MOST_BYTES {
            return None;
        }
        let (lsn, gathered) = first.remove_entry();
        self.bytes -= gathered.bytes;
        let is_partial = lsn > offered || Some(lsn) <= self.shown_through;
        self.shown_through = self.shown_through.max(Some(lsn));
        Some(Gathered { is_partial, ..gathered })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::id::{Id, Tag};

    fn add(gatherer: &mut Gatherer, route: usize, text: &str, now: Instant) {
        let id = Id { tag: Tag(1), mark: Mark { lsn: Lsn(10), seq: 1 } };
        let line = format!(r#"{{"id":"{id}","op":"insert","last":true,"after":{{"a":"{text}"}}}}"#);
        let events = Events::Lines(line.as_bytes());
        gatherer.add(&Item { route, events, outcome: Outcome::AsItIs }, now);
    }

    #[test]
    fn a_row_waits_for_the_last_route_but_not_for_long_and_not_in_much_memory() {
        let now = Instant::now();
        for (text, later) in [(String::new(), now + PATIENCE), ("x".repeat(MOST_BYTES), now)] {
            let mut gatherer = Gatherer::default();
            add(&mut gatherer, 0, "", now);
            assert!(gatherer.take_due(Lsn(9), Some(now)).is_none());
            add(&mut gatherer, 1, &text, now);
            assert!(gatherer.take_due(Lsn(9), Some(later)).unwrap().is_partial);
            add(&mut gatherer, 2, "", later);
            assert!(gatherer.take_due(Lsn(10), Some(later)).unwrap().is_partial);
            assert_eq!(gatherer.bytes, 0);
        }
    }
}
