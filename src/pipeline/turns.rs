//! Whose turn it is: which routes get the next work, which are behind, and which are left behind.
//!
//! ```text
//!              fails                     needs a person
//! Present ─────────────▶ Retrying ◀──────────────────────▶ Failed
//!    ▲                      │         once a minute
//!    └──────────────────────┘ the work that failed has passed
//! ```
//!
//! A route that is present again is *behind* if it has missed a transaction, and gets no more
//! until the reader has gone back for that transaction.
//!
//! Routes are known here by their index only. A link is one replication connection.

use std::ops::Range;
use std::time::{Duration, Instant};

use super::hangs::{GRACE, Hangs};
use super::reread::RereadBackoff;
use crate::protocol::lsn::Lsn;

const BETWEEN_OFFERS: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// The worker has the route, which has been offered every transaction up to `offered`.
    Present { offered: Lsn },
    /// The route is on a thread of its own. It had had `failures` failures when it went there.
    Retrying { since: Instant, failures: u64 },
    /// The route's error needs a person to fix it, or its retries have run out.
    Failed { at: Instant },
    /// `--route` names another route.
    LeftOut,
}

struct Turn {
    standing: Standing,
    reread: RereadBackoff,
    hangs: Hangs,
}

pub struct Turns {
    turns: Vec<Turn>,
    /// A route that has been offered less than this has missed a transaction of this link.
    needed: Lsn,
    /// The end of the furthest hand-over on any link. Up to here, the WAL is being read again.
    furthest: Lsn,
}

/// One piece of work on its way through the routes.
#[derive(Default)]
pub struct Round {
    /// The routes that took the work to threads of their own, each with when to stop waiting for
    /// that route. A route with no fault so far has `None`, and is waited for until it fails.
    pub awaited: Vec<(usize, Option<Instant>)>,
    /// When the wait for failing routes ends. They share one `GRACE`, however many they are.
    grace_ends: Option<Instant>,
    has_hung: bool,
}

impl Round {
    pub fn grace_ends(&mut self, now: Instant) -> Instant {
        *self.grace_ends.get_or_insert(now + GRACE)
    }
}

impl Turns {
    /// `take_part` is false for each route that is left out.
    pub fn new(take_part: impl Iterator<Item = bool>) -> Self {
        let turn = |takes_part| Turn {
            standing: if takes_part {
                Standing::Present { offered: Lsn(0) }
            } else {
                Standing::LeftOut
            },
            reread: RereadBackoff::default(),
            hangs: Hangs::default(),
        };
        Turns { turns: take_part.map(turn).collect(), needed: Lsn(0), furthest: Lsn(0) }
    }

    pub fn indexes(&self) -> Range<usize> {
        0..self.turns.len()
    }

    pub fn standing(&self, route: usize) -> Standing {
        self.turns[route].standing
    }

    pub fn set(&mut self, route: usize, standing: Standing) {
        self.turns[route].standing = standing;
    }

    pub fn is_present(&self, route: usize) -> bool {
        matches!(self.standing(route), Standing::Present { .. })
    }

    pub fn is_retrying(&self, route: usize) -> bool {
        matches!(self.standing(route), Standing::Retrying { .. })
    }

    pub fn is_left_behind(&self, route: usize) -> bool {
        matches!(self.standing(route), Standing::Retrying { .. } | Standing::Failed { .. })
    }

    pub fn keeps_up(&self, route: usize) -> bool {
        matches!(self.standing(route), Standing::Present { offered } if offered >= self.needed)
    }

    pub fn is_behind(&self, route: usize) -> bool {
        self.is_present(route) && !self.keeps_up(route)
    }

    /// Whether a predicate such as [`Self::keeps_up`] holds for any route.
    pub fn any(&self, holds: fn(&Self, usize) -> bool) -> bool {
        self.indexes().any(|route| holds(self, route))
    }

    /// A stream's only route is never left behind: the worker waits for it in place.
    pub fn has_one_route(&self) -> bool {
        self.turns.iter().filter(|turn| turn.standing != Standing::LeftOut).count() == 1
    }

    /// The routes have been opened. Gives where the link must start.
    pub fn start_link(&mut self, slot: Lsn) -> Lsn {
        let offered = self.turns.iter().filter_map(|turn| match turn.standing {
            Standing::Present { offered } => Some(offered),
            _ => None,
        });
        self.needed = offered.min().unwrap_or(slot);
        self.needed
    }

    /// The routes have been given a batch. `last` is the end of its last transaction, if any.
    pub fn note_handed_over(&mut self, last: Option<Lsn>, through: Lsn, now: Instant) {
        self.needed = last.map_or(self.needed, |last| self.needed.max(last));
        if through >= self.furthest {
            self.furthest = through;
            self.turns.iter_mut().for_each(|turn| turn.reread.end(now));
        }
    }

    /// Whether a route is behind, and may have the reader go back for it now.
    pub fn wants_to_read_again(&self, now: Instant) -> bool {
        let may_read_again =
            |route: usize| self.turns[route].reread.allows(now) || !self.any(Self::keeps_up);
        self.indexes().any(|route| self.is_behind(route) && may_read_again(route))
    }

    pub fn note_reading_again(&mut self, route: usize, now: Instant) {
        self.turns[route].reread.begin(now);
    }

    /// Whether a route that needs a person is to be offered its work again.
    pub fn is_due_again(&self, route: usize, now: Instant) -> bool {
        matches!(self.standing(route), Standing::Failed { at } if now - at >= BETWEEN_OFFERS)
    }

    /// A call cannot be interrupted, so a route that is likely to hang makes even its first attempt
    /// on a thread of its own: a route that `may_stall`, a route that has hung lately, and any
    /// whose turn comes after a hang. If this route must, adds it to the round and gives true.
    pub fn starts_on_own_thread(
        &self,
        route: usize,
        may_stall: bool,
        round: &mut Round,
        now: Instant,
    ) -> bool {
        let patience = self.turns[route].hangs.patience(may_stall, now);
        let is_likely_to_hang = patience.is_some() || round.has_hung;
        if is_likely_to_hang {
            round.awaited.push((route, patience.map(|patience| now + patience)));
        }
        is_likely_to_hang
    }

    /// The attempt that the route began in place at `started` has failed.
    pub fn note_failure(
        &mut self,
        route: usize,
        round: &mut Round,
        started: Instant,
        now: Instant,
    ) {
        round.has_hung = self.turns[route].hangs.note_failure(now - started, now);
        let grace_ends = round.grace_ends(now);
        round.awaited.push((route, Some(grace_ends)));
    }

    /// Learns from the end of a route's own thread whether the route hangs, or how long it takes.
    /// `failures` counts the route's failures so far.
    pub fn note_return(&mut self, route: usize, failures: u64, had_events: bool, now: Instant) {
        let Turn { standing, hangs, .. } = &mut self.turns[route];
        let Standing::Retrying { since, failures: before } = *standing else { return };
        if failures > before {
            hangs.note_failure(now - since, now);
        } else if had_events {
            hangs.note_success(now - since);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn present_at(offered: &[u64]) -> Turns {
        let mut turns = Turns::new(offered.iter().map(|_| true));
        for (route, &lsn) in offered.iter().enumerate() {
            turns.set(route, Standing::Present { offered: Lsn(lsn) });
        }
        turns
    }

    #[test]
    fn a_link_starts_at_the_least_present_route_or_else_at_the_slot() {
        let now = Instant::now();
        let mut turns = present_at(&[30, 20]);
        assert_eq!(turns.start_link(Lsn(5)), Lsn(20));
        turns.set(1, Standing::Failed { at: now });
        assert_eq!(turns.start_link(Lsn(5)), Lsn(30));
        turns.set(0, Standing::Retrying { since: now, failures: 0 });
        assert_eq!(turns.start_link(Lsn(5)), Lsn(5));
    }

    #[test]
    fn a_route_is_behind_only_if_it_has_missed_a_transaction() {
        let now = Instant::now();
        let mut turns = present_at(&[50, 10]);
        turns.start_link(Lsn(10));
        turns.note_handed_over(None, Lsn(40), now);
        assert!(turns.keeps_up(1) && !turns.wants_to_read_again(now));
        turns.note_handed_over(Some(Lsn(50)), Lsn(50), now);
        assert!(turns.is_behind(1) && turns.wants_to_read_again(now));
    }

    #[test]
    fn a_second_reading_waits_unless_no_other_route_keeps_up() {
        let now = Instant::now();
        let mut turns = present_at(&[50, 10]);
        turns.note_reading_again(1, now);
        turns.note_handed_over(Some(Lsn(50)), Lsn(50), now + SECOND);
        assert!(!turns.wants_to_read_again(now + SECOND * 4));
        assert!(turns.wants_to_read_again(now + SECOND * 5));
        turns.set(0, Standing::Failed { at: now });
        assert!(turns.wants_to_read_again(now + SECOND));
    }

    #[test]
    fn a_route_that_needs_a_person_is_offered_its_work_again_after_a_minute() {
        let now = Instant::now();
        let mut turns = present_at(&[0, 0]);
        turns.set(1, Standing::Failed { at: now });
        assert!(!turns.is_due_again(1, now + SECOND * 59));
        assert!(turns.is_due_again(1, now + SECOND * 60));
        assert!(!turns.is_due_again(0, now + SECOND * 60));
    }

    #[test]
    fn routes_that_fail_at_once_share_one_grace_and_a_hang_sends_the_rest_apart() {
        let now = Instant::now();
        let mut turns = present_at(&[0, 0, 0, 0]);
        let mut round = Round::default();
        turns.note_failure(0, &mut round, now, now);
        assert!(!turns.starts_on_own_thread(1, false, &mut round, now));
        turns.note_failure(1, &mut round, now, now + SECOND * 5);
        assert!(turns.starts_on_own_thread(2, false, &mut round, now + SECOND * 5));
        assert_eq!(round.awaited, [(0, Some(now + GRACE)), (1, Some(now + GRACE)), (2, None)]);

        let mut next = Round::default();
        let later = now + SECOND * 6;
        assert!(turns.starts_on_own_thread(1, false, &mut next, later));
        assert!(!turns.starts_on_own_thread(3, false, &mut next, later));
        assert_eq!(next.awaited, [(1, Some(later + GRACE))]);
    }

    #[test]
    fn a_route_that_is_left_out_does_not_count_as_company() {
        assert!(Turns::new([false, true].into_iter()).has_one_route());
        assert!(!present_at(&[0, 0]).has_one_route());
    }
}
