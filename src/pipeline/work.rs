//! What every route is asked to do, and the thread on which a failing route repeats that work.

use std::sync::Arc;
use std::time::Duration;

use crate::error::{Kind, Result};
use crate::route::Route;
use crate::route::delivery::Delivery;
use crate::route::opening::Opening;
use crate::runtime::shutdown;
use crate::state::last_commit::LastCommit;

const TICK: Duration = Duration::from_millis(100);

/// A route may safely be asked for the same work again.
#[derive(Clone)]
pub enum Work {
    Open(Arc<Opening>),
    /// With the source's last commit up to the delivery's end, which the route saves.
    Deliver(Delivery, LastCommit),
    Settle,
}

impl Work {
    pub fn has_transactions(&self) -> bool {
        matches!(self, Work::Deliver(delivery, _) if !delivery.transactions().is_empty())
    }

    /// Opening comes before the stream starts, and so needs no lease (the right to deliver).
    pub fn is_opening(&self) -> bool {
        matches!(self, Work::Open(_))
    }

    /// Retries temporary failures for up to `patience`, and then returns the error.
    pub fn perform(&self, route: &mut Route, patience: Option<Duration>) -> Result<()> {
        match self {
            Work::Open(opening) => route.open(opening, patience),
            Work::Deliver(delivery, last_commit) => {
                route.view.position.note_last_commit(*last_commit);
                route.deliver(delivery, patience)
            }
            Work::Settle => route.settle(patience),
        }
    }

    /// For a route on its own thread: retries all transient errors, even across reconnects.
    pub fn perform_across_links(&self, route: &mut Route) -> Result<()> {
        loop {
            match self.perform(route, None) {
                // The route waits out its sink's outages itself, so a spill file was unreadable.
                Err(error) if error.kind() == Kind::Temporary => route.plan_retry(error)?,
                Err(error) if error.kind().is_transient() => {
                    shutdown::sleep(TICK)?;
                    while !route.view.lease.is_held() {
                        shutdown::sleep(TICK)?;
                    }
                }
                outcome => return outcome,
            }
        }
    }
}
