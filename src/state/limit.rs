//! The state of `--limit`, such as `20/1h`: how many notifications were sent in the current period,
//! and which were held back for being over the limit. A held-back notification is never sent. One
//! later notification, the digest, sums them all up.
//!
//! A period begins with its first notification. The [`Period`] is saved with the route's position,
//! so one write both counts an event and advances the position: a crash neither loses nor repeats a
//! count. The caller passes the current time, so the tests need no clock.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::model::id::Mark;
use crate::model::summary::Summary;
use crate::runtime::units;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limit {
    pub most: u64,
    pub period: Duration,
}

impl Limit {
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        let (most, period) = text.split_once('/').unwrap_or_default();
        let period = units::parse_duration(period.trim()).ok().filter(|period| !period.is_zero());
        let limit = most.trim().parse().ok().zip(period);
        let (most, period) = limit.ok_or("expected a number and a duration, such as 20/1h")?;
        Ok(Limit { most, period })
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Period {
    /// In microseconds since the Unix epoch.
    began_at: i64,
    pub sent: u64,
    /// Whether a digest was already sent before this period was over, at the end of a `--once` run.
    digested: bool,
    pub held: Option<HeldBack>,
}

/// The notifications that were held back, and that no digest has reported yet.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HeldBack {
    pub count: u64,
    pub events: Summary,
    pub last: Mark,
}

impl Period {
    pub fn begin(now: i64) -> Self {
        Period { began_at: now, ..Period::default() }
    }

    /// The period is also over if the clock was set back to a whole period or more before its
    /// start. Otherwise the route would stay silent until the clock caught up.
    pub fn is_over(&self, limit: Limit, now: i64) -> bool {
        u128::from(now.abs_diff(self.began_at)) >= limit.period.as_micros()
    }

    pub fn hold_back(&mut self, events: &Summary, last: Mark) {
        let held = self.held.get_or_insert(HeldBack { count: 0, events: Summary::default(), last });
        held.count += 1;
        held.last = last;
        held.events.merge(events);
    }

    /// Gives what was held back, if its digest is due. It is due when the period is over, or when
    /// `--limit` is no longer set. It is also due when a run ends (`run_ends`), but only once in a
    /// period, because cron may start a run every minute.
    pub fn owes_digest(&self, limit: Option<Limit>, now: i64, run_ends: bool) -> Option<&HeldBack> {
        let is_over = limit.is_none_or(|limit| self.is_over(limit, now));
        self.held.as_ref().filter(|_| is_over || (run_ends && !self.digested))
    }

    pub fn note_digest(&mut self) {
        self.held = None;
        self.digested = true;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::lsn::Lsn;

    const LIMIT: Limit = Limit { most: 2, period: Duration::from_micros(100) };

    fn hold_back(period: &mut Period, table: &str, op: &str) {
        let mut events = Summary::default();
        events.add_as(table, op, 1);
        period.hold_back(&events, Mark { lsn: Lsn(1), seq: 1 });
    }

    #[test]
    fn a_period_has_one_digest_when_a_run_ends_and_one_for_the_rest_when_it_is_over() {
        let mut period = Period::begin(1000);
        assert_eq!(period.owes_digest(Some(LIMIT), 1100, true), None);
        hold_back(&mut period, "a", "insert");
        assert_eq!(period.owes_digest(Some(LIMIT), 1099, false), None);
        assert_eq!(period.owes_digest(Some(LIMIT), 1001, true).unwrap().count, 1);
        period.note_digest();
        hold_back(&mut period, "a", "insert");
        assert_eq!(period.owes_digest(Some(LIMIT), 1099, true), None);
        assert!(period.owes_digest(None, 1001, false).is_some());
        for now in [1100, 900] {
            assert_eq!(period.owes_digest(Some(LIMIT), now, false).unwrap().count, 1);
        }
    }

    #[test]
    fn a_summary_of_many_tables_is_bounded_and_loses_no_count() {
        let mut period = Period::begin(0);
        for (table, op) in [("b", "update"), ("a", "insert"), ("b", "insert"), ("b", "update")] {
            hold_back(&mut period, table, op);
        }
        let summary = |period: &Period| period.held.as_ref().unwrap().events.to_string();
        assert_eq!(summary(&period), "a: 1 insert; b: 1 insert, 2 updates");
        (0..100).for_each(|table| hold_back(&mut period, &format!("t{table}"), "delete"));
        assert!(summary(&period).ends_with("t9: 1 delete; 83 other events"));
    }

    #[test]
    fn a_limit_is_a_count_and_a_duration() {
        assert_eq!(
            Limit::parse("20/1h"),
            Ok(Limit { most: 20, period: Duration::from_secs(3600) })
        );
        for bad in ["", "20", "20/", "/1h", "-1/1h", "20/0", "20/h", "1.5/1h"] {
            assert!(Limit::parse(bad).is_err(), "{bad}");
        }
    }
}
