//! The four LSNs of a route. Between two deliveries:
//!
//! ```text
//! recorded ≤ delivered ≤ reached ≤ offered
//! ```
//!
//! A delivery that has failed midway may leave the first three beyond `offered`, until that
//! delivery is offered again and passes.

use crate::protocol::lsn::Lsn;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RouteLsns {
    /// What the position record says, and so all that may be acknowledged. `None` with no record.
    pub recorded: Option<Lsn>,
    /// What the position in memory says. It is ahead of `recorded` only after a failed write.
    pub delivered: Lsn,
    /// The destination lacks nothing up to here. This may be ahead of `delivered`, which moves only
    /// at intervals while there is nothing to deliver.
    pub reached: Lsn,
    /// The route has been given every transaction up to here. This is ahead of `reached` while the
    /// destination, such as the reader of a pipe, has yet to take the rest.
    pub offered: Lsn,
}

impl RouteLsns {
    /// The LSNs of a process that has just read the record, and has offered nothing yet.
    pub fn saved(recorded: Option<Lsn>) -> Self {
        let delivered = recorded.unwrap_or(Lsn(0));
        RouteLsns { recorded, delivered, reached: delivered, offered: Lsn(0) }
    }

    /// The route was opened, and has recorded that it goes on at `from`. With `keeps_offered`, its
    /// destination still has what an earlier link has offered.
    pub fn opened(&mut self, from: Lsn, keeps_offered: bool) {
        let offered = if keeps_offered { self.offered.max(from) } else { from };
        *self = RouteLsns { offered, ..RouteLsns::saved(Some(from)) };
    }

    /// A delivery up to `through` has succeeded. `taken` is how far the destination says that it
    /// has got, or `None` if the destination was not called.
    pub fn offer(&mut self, through: Lsn, taken: Option<Lsn>) {
        let lacked_nothing = self.reached >= self.offered;
        if let Some(reached) = taken.or(lacked_nothing.then_some(through)) {
            self.reached = reached.max(self.delivered);
        }
        self.offered = self.offered.max(through);
    }

    pub fn deliver(&mut self, delivered: Lsn) {
        self.delivered = delivered;
        self.reached = self.reached.max(delivered);
    }

    /// Notes that `delivered` has been written to the position record.
    pub fn record(&mut self) {
        self.recorded = Some(self.delivered);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn all(lsns: RouteLsns) -> [u64; 4] {
        [lsns.recorded.unwrap(), lsns.delivered, lsns.reached, lsns.offered].map(|lsn| lsn.0)
    }

    fn opened_at(from: u64) -> RouteLsns {
        let mut lsns = RouteLsns::saved(None);
        lsns.opened(Lsn(from), true);
        lsns
    }

    #[test]
    fn an_idle_turn_moves_reached_and_leaves_the_record() {
        let mut lsns = opened_at(10);
        lsns.offer(Lsn(20), None);
        assert_eq!(all(lsns), [10, 10, 20, 20]);
    }

    #[test]
    fn an_idle_turn_does_not_hide_events_that_a_pipe_still_holds() {
        let mut lsns = opened_at(10);
        lsns.offer(Lsn(20), Some(Lsn(15)));
        lsns.offer(Lsn(30), None);
        assert_eq!(all(lsns), [10, 10, 15, 30]);
    }

    #[test]
    fn a_delivery_is_not_recorded_until_its_write_has_passed() {
        let mut lsns = opened_at(10);
        lsns.offer(Lsn(20), Some(Lsn(20)));
        lsns.deliver(Lsn(20));
        assert_eq!(all(lsns), [10, 20, 20, 20]);
        lsns.record();
        assert_eq!(all(lsns), [20, 20, 20, 20]);
    }

    #[test]
    fn a_new_link_offers_again_only_what_the_destination_may_lack() {
        for (keeps_offered, offered) in [(true, 30), (false, 10)] {
            let mut lsns = opened_at(10);
            lsns.offer(Lsn(30), Some(Lsn(10)));
            lsns.opened(Lsn(10), keeps_offered);
            assert_eq!(all(lsns), [10, 10, 10, offered]);
        }
    }
}
