//! Notices a route that falls behind because each small call has to wait for its answer.
//!
//! Each `WINDOW`, compares the time spent delivering transactions with the span of their commit
//! times, so our clock and the source's need not agree. The caller passes the current time.

use std::time::{Duration, Instant};

use crate::runtime::units;

const WINDOW: Duration = Duration::from_secs(5);
/// `--batch` gains little if calls are quicker than `QUICK`, or average `MANY_EVENTS` events.
const QUICK: Duration = Duration::from_millis(2);
const MANY_EVENTS: u64 = 100;

/// A delivery that succeeded at its first attempt.
pub struct TimedDelivery {
    pub started: Instant,
    pub ended: Instant,
    pub transactions: u64,
    pub events: u64,
    /// The commit time of the delivery's last transaction, in microseconds.
    pub committed_at: i64,
}

#[derive(Debug, PartialEq, Eq)]
pub enum PaceVerdict {
    KeepsUp,
    /// Holds a sentence for the user, with the measured figures.
    FallsBehind(String),
}

#[derive(Default)]
pub struct Pace {
    /// When the window began, and when the last transaction before the window was committed.
    start: Option<(Instant, i64)>,
    busy: Duration,
    calls: u32,
    transactions: u64,
    events: u64,
}

impl Pace {
    /// Gives a verdict at the end of each window.
    pub fn note(&mut self, call: &TimedDelivery) -> Option<PaceVerdict> {
        let next = Pace { start: Some((call.ended, call.committed_at)), ..Pace::default() };
        let Some((since, committed_at)) = self.start else {
            *self = next;
            return None;
        };
        self.busy += call.ended - call.started;
        self.calls += 1;
        self.transactions += call.transactions;
        self.events += call.events;
        let took = call.ended - since;
        if took < WINDOW {
            return None;
        }
        let Pace { busy, calls, transactions, events, .. } = std::mem::replace(self, next);
        let span = call.committed_at.saturating_sub(committed_at).max(0).unsigned_abs();
        let span = Duration::from_micros(span);
        let waits = busy > took / 2 && busy / calls > QUICK;
        if !waits || span > took * 9 / 10 || events >= MANY_EVENTS * u64::from(calls) {
            return Some(PaceVerdict::KeepsUp);
        }
        Some(PaceVerdict::FallsBehind(format!(
            "the sink takes {} for each call, so what was committed within {} took {} to deliver ({})",
            units::duration(busy / calls),
            units::duration(span),
            units::duration(took),
            units::count(transactions, "transaction"),
        )))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The first verdict on calls of one transaction each, with all times in milliseconds.
    fn verdict(call: u64, between_calls: u64, between_commits: i64, events: u64) -> PaceVerdict {
        let start = Instant::now();
        let mut pace = Pace::default();
        let call = |number: u64| TimedDelivery {
            started: start + Duration::from_millis(number * between_calls),
            ended: start + Duration::from_millis(number * between_calls + call),
            transactions: 1,
            events,
            committed_at: number as i64 * between_commits * 1000,
        };
        (0..10_000).find_map(|number| pace.note(&call(number))).unwrap()
    }

    #[test]
    fn only_a_route_whose_own_small_calls_are_too_slow_is_said_to_fall_behind() {
        let PaceVerdict::FallsBehind(why) = verdict(50, 50, 5, 1) else { panic!("it keeps up") };
        assert!(why.contains("takes 50 ms") && why.contains("100 transactions"), "{why}");
        assert_eq!(verdict(50, 60, 60, 1), PaceVerdict::KeepsUp, "the source is slower");
        assert_eq!(verdict(5, 50, 5, 1), PaceVerdict::KeepsUp, "another route is to blame");
        assert_eq!(verdict(50, 50, 5, 1000), PaceVerdict::KeepsUp, "the calls are large");
        assert_eq!(verdict(1, 1, 0, 1), PaceVerdict::KeepsUp, "the calls are quick");
    }
}
