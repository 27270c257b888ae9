//! `--limit`: holds back notifications over the limit, and later sends a digest that counts them.
//!
//! The counts are a part of the position record. A crash between a digest and the next write of
//! that record repeats that digest.

use std::sync::Arc;

use super::requests;
use super::view::RouteView;
use crate::error::{Kind, Result};
use crate::model::id::Tag;
use crate::runtime::retry::Retry;
use crate::runtime::{clock, shutdown, units};
use crate::sink::{Request, Sink};
use crate::state::limit::{HeldBack, Limit, Period};
use crate::state::position::Position;

pub struct Limiter {
    pub limit: Option<Limit>,
    pub view: Arc<RouteView>,
    /// With a dead-letter file, the route goes on after a rejection.
    pub has_dead_letters: bool,
}

impl Limiter {
    pub fn is_reached(&self, now: i64) -> bool {
        let Some(limit) = self.limit else { return false };
        let is_full = |position: &Position| match &position.tally.period {
            Some(period) if !period.is_over(limit, now) => period.sent >= limit.most,
            _ => limit.most == 0,
        };
        self.view.position.read(is_full) == Some(true)
    }

    pub fn note_sent(&self, position: &mut Position, now: i64) {
        if let Some(period) = self.period(position, now) {
            period.sent += 1;
        }
    }

    pub fn hold_back(&self, position: &mut Position, request: &Request, now: i64) {
        let (Some(period), Some(subject)) = (self.period(position, now), &request.subject) else {
            return;
        };
        if period.held.is_none() {
            log::info!("--limit is reached: counting notifications for a digest, and sending none");
        }
        period.hold_back(&subject.summary, request.last.mark);
    }

    /// The held-back notifications for which a digest is due now, or because the run ends.
    pub fn owed(&self, now: i64, run_ends: bool) -> Option<HeldBack> {
        self.view.position.read(|position| {
            position.tally.period.as_ref()?.owes_digest(self.limit, now, run_ends).cloned()
        })?
    }

    /// Sends the digest of a period that is over, if one is owed.
    pub fn send_digest_if_due(
        &self,
        sink: &mut dyn Sink,
        tag: Tag,
        now: i64,
        retry: &mut Retry,
    ) -> Result<()> {
        let owed = self.owed(now, false).filter(|_| !shutdown::requested());
        owed.map_or(Ok(()), |held| retry.run(|| self.send_digest(sink, &held, tag)))
    }

    /// Makes one attempt. If the sink cannot take the digest, the log gets the digest instead.
    pub fn send_digest(&self, sink: &mut dyn Sink, held: &HeldBack, tag: Tag) -> Result<()> {
        self.view.lease.check()?;
        let count = units::count(held.count, "notification");
        let news = format!("--limit has held back {count} ({})", held.events);
        let digest = requests::of_digest(held, tag);
        // `render` gives `None` if the route has since changed to a sink that takes no digest.
        match sink.render(&digest).transpose().map(|body| body.and_then(|_| sink.send(&digest))) {
            Some(Ok(())) => {}
            Some(Err(error)) if error.kind() != Kind::Rejected => {
                return Err(error.context("the digest"));
            }
            Some(Err(error)) if !self.has_dead_letters => {
                return Err(error.context("the digest was rejected").with_kind(Kind::Fatal).fix(
                    "Give --digest in the form that the receiver takes, as in \
                     '{\"content\": \"{{ count }} more\"}'",
                ));
            }
            Some(Err(error)) => log::warn!("{news}, and the digest was rejected: {error}"),
            None => log::warn!("{news}, and this sink takes no digest"),
        }
        self.view.record(false, |position| {
            let period = &mut position.tally.period;
            period.take_if(|it| self.limit.is_none_or(|limit| it.is_over(limit, clock::now())));
            if let Some(period) = period {
                period.note_digest();
            }
        })
    }

    /// Gives `--limit`'s present period. Starts a new one if the last has ended and owes no digest.
    fn period<'a>(&self, position: &'a mut Position, now: i64) -> Option<&'a mut Period> {
        let limit = self.limit?;
        position.tally.period.take_if(|it| it.is_over(limit, now) && it.held.is_none());
        Some(position.tally.period.get_or_insert_with(|| Period::begin(now)))
    }
}
