//! The routes of a stream, and what becomes of one that fails.
//!
//! ```text
//!              fails                     needs a person
//! Present ─────────────▶ Retrying ◀──────────────────────▶ Failed
//!    ▲                      │         once a minute
//!    └──────────────────────┘ the work that failed has passed
//! ```
//!
//! A route that fails takes the work that it failed on to a thread of its own, and retries it
//! there while the others go on. Its position holds back the ACK, so the slot keeps its WAL. Once
//! it is present again it is *behind* if it has missed a transaction, and gets no more until the
//! reader has gone back for it. A stream's only route is never left: it is waited for in place.

use std::mem::replace;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender, unbounded};

use super::goal::{Goal, Shared};
use super::ration::Ration;
use crate::error::{Error, Kind, Result};
use crate::lsn::Lsn;
use crate::model::transaction::Transaction;
use crate::route::destination::{Opening, Pending};
use crate::route::view::View;
use crate::route::{self, Route};
use crate::{shutdown, watchdog};

/// The others wait this long for a failure to pass, which is cheaper than reading the WAL again.
const GRACE: Duration = Duration::from_millis(500);
const BETWEEN_OFFERS: Duration = Duration::from_secs(60);
const TICK: Duration = Duration::from_millis(100);

/// What every route is asked to do. It is safe to ask again.
#[derive(Clone)]
pub enum Work {
    Open(Arc<Opening>),
    Deliver { batch: Arc<Vec<Transaction>>, through: Lsn, urgent: bool },
    Settle,
}

impl Work {
    fn perform(&self, route: &mut Route, patience: Option<Duration>) -> Result<()> {
        match self {
            Work::Open(opening) => route.open(opening, patience),
            Work::Deliver { batch, through, urgent } => {
                route.deliver(batch, *through, *urgent, patience)
            }
            Work::Settle => route.settle(patience),
        }
    }
}

enum State {
    Present(Box<Route>),
    Retrying,
    Failed {
        route: Box<Route>,
        work: Work,
        at: Instant,
    },
    /// `--route` names another.
    LeftOut,
}

struct Member {
    view: Arc<View>,
    state: State,
    /// Its record has been checked against the slot. Until then, the slot must stay where it is.
    checked: bool,
    /// Why it last needed a person or was given up, until it works again.
    error: Option<Error>,
    ration: Ration,
}

/// What a route's own thread gives back, with its place among the members.
type Return = (usize, Box<Route>, Work, Result<()>);

pub struct Roster {
    shared: Arc<Shared>,
    members: Vec<Member>,
    /// A route that has been offered less than this has missed a transaction of this link.
    needed: Lsn,
    returning: Sender<Return>,
    returned: Receiver<Return>,
}

impl Roster {
    pub fn new(shared: Arc<Shared>, routes: Vec<Route>, only: Option<&str>) -> Self {
        let member = |route: Route| {
            let view = route.view.clone();
            let wanted = only.is_none_or(|only| only == &*view.name);
            let state = if wanted { State::Present(Box::new(route)) } else { State::LeftOut };
            Member { view, state, checked: false, error: None, ration: Ration::default() }
        };
        let members = routes.into_iter().map(member).collect();
        let (returning, returned) = unbounded();
        Roster { shared, members, needed: Lsn(0), returning, returned }
    }

    /// Gives where the stream must start. `moved` says that the slot is not where we left it.
    pub fn open(&mut self, opening: Arc<Opening>, moved: bool) -> Result<Lsn> {
        self.take_back(Duration::ZERO)?;
        if moved && self.is_any_away() {
            let cause = "the slot has moved while a route was left behind";
            return Err(Error::new(Kind::GaveUp, cause).fix("The next run checks every route"));
        }
        let slot = opening.history.slot;
        let work = Work::Open(opening);
        for index in 0..self.members.len() {
            self.offer(index, &work, None)?;
        }
        self.check_any_is_left()?;
        self.needed = self.present().map(Route::offered).min().unwrap_or(slot);
        Ok(self.needed)
    }

    /// Returns when all routes that keep up have the batch. If there is none, it waits for one.
    /// `patience` bounds the wait for a route that is alone.
    pub fn deliver(
        &mut self,
        batch: Vec<Transaction>,
        through: Lsn,
        urgent: bool,
        patience: Option<Duration>,
    ) -> Result<()> {
        let last = batch.last().map(|transaction| transaction.lsn);
        let work = Work::Deliver { batch: Arc::new(batch), through, urgent };
        let mut wait = Duration::ZERO;
        loop {
            self.take_back(wait)?;
            for index in 0..self.members.len() {
                if self.keeps_up(&self.members[index]) {
                    self.offer(index, &work, patience)?;
                }
            }
            self.check_any_is_left()?;
            if self.members.iter().any(|member| self.keeps_up(member)) || self.wants_to_read_again()
            {
                self.needed = last.map_or(self.needed, |last| self.needed.max(last));
                return Ok(());
            }
            shutdown::check()?;
            self.shared.lease.check()?;
            wait = TICK;
        }
    }

    /// Ends a run that has reached its end, once no route is being retried. Gives false if one has
    /// to be caught up first. If one is still busy, nothing ends yet.
    pub fn finish(&mut self, through: Lsn) -> Result<bool> {
        loop {
            self.deliver(Vec::new(), through, true, None)?;
            if self.present().any(|route| route.offered() < self.needed) {
                return Ok(false);
            }
            if !self.settle_routes(None)? {
                return Ok(true);
            }
            if !self.members.iter().any(|member| matches!(member.state, State::Retrying)) {
                break;
            }
            shutdown::check()?;
            self.shared.lease.check()?;
            self.take_back(TICK)?;
        }
        for member in &mut self.members {
            let State::Present(route) = &mut member.state else { continue };
            match route.close() {
                // The routes after it are still closed.
                Err(error) if matches!(error.kind(), Kind::GaveUp | Kind::Fatal) => {
                    route::show(&member.view, &self.shared.status, Some(&error));
                    member.error = Some(error);
                }
                closed => closed.map_err(|error| member.view.name_in(error))?,
            }
        }
        self.worst_error().map_or(Ok(true), Err)
    }

    /// Tells the routes that the run has reached its end. Gives whether none is busy after that.
    pub fn settle_routes(&mut self, patience: Option<Duration>) -> Result<bool> {
        for index in 0..self.members.len() {
            self.offer(index, &Work::Settle, patience)?;
        }
        Ok(!self.is_busy())
    }

    /// Whether a route needs the stream to go on, as a copy does while it loads a table.
    pub fn is_busy(&self) -> bool {
        self.present().any(|route| route.pending() != Pending::Nothing)
    }

    /// Records how far each route has got, before a stop. One that is left behind may have a call
    /// in flight, and gets as long as any other to end it.
    pub fn stop(&mut self) {
        let mut away = self.members.iter().filter(|it| matches!(it.state, State::Retrying)).count();
        let patience = self.shared.options.source.timeout + watchdog::GRACE / 4;
        while away > 0 && shutdown::requested() && !shutdown::overdue(patience) {
            away -= usize::from(self.returned.recv_timeout(TICK).is_ok());
        }
        for member in &mut self.members {
            if let State::Present(route) = &mut member.state {
                route.stop();
            }
        }
    }

    /// Whether a route is behind, and may have the reader go back for it now.
    pub fn wants_to_read_again(&self) -> bool {
        self.members.iter().any(|member| match &member.state {
            State::Present(route) if route.offered() < self.needed => {
                member.ration.allows(Instant::now())
            }
            State::Present(route) => route.pending() == Pending::ReadAgain,
            _ => false,
        })
    }

    pub fn note_reading_again(&mut self) {
        for member in &mut self.members {
            if let State::Present(route) = &member.state
                && route.offered() < self.needed
            {
                let _scope = member.view.log_scope();
                log::info!("catching up from {}", route.offered());
                member.ration.spend(Instant::now());
            }
        }
    }

    /// How far each route has finished.
    pub fn positions(&self) -> Vec<Lsn> {
        let position = |member: &Member| {
            let counts = member.checked || matches!(member.state, State::LeftOut);
            member.view.position.recorded().filter(|_| counts).unwrap_or(Lsn(0))
        };
        self.members.iter().map(position).collect()
    }

    /// The first route that keeps up and satisfies `wanted`.
    pub fn find(&self, wanted: impl Fn(&Route) -> bool) -> Option<(usize, &Route)> {
        self.members.iter().enumerate().find_map(|(index, member)| match &member.state {
            State::Present(route) if self.keeps_up(member) && wanted(route) => {
                Some((index, &**route))
            }
            _ => None,
        })
    }

    /// Work for one route that cannot be retried later, since it reads a snapshot. If it fails,
    /// the route is left to be opened anew.
    pub fn with_route<T>(
        &mut self,
        index: usize,
        again: &Work,
        work: impl FnOnce(&mut Route) -> Result<T>,
    ) -> Result<Option<T>> {
        let State::Present(route) = &mut self.members[index].state else { return Ok(None) };
        match work(route) {
            Ok(result) => Ok(Some(result)),
            Err(error) => self.leave(index, again, error).map(|()| None),
        }
    }

    fn present(&self) -> impl Iterator<Item = &Route> {
        self.members.iter().filter_map(|member| match &member.state {
            State::Present(route) => Some(&**route),
            _ => None,
        })
    }

    fn keeps_up(&self, member: &Member) -> bool {
        matches!(&member.state, State::Present(route) if route.offered() >= self.needed)
    }

    fn is_any_away(&self) -> bool {
        self.members.iter().any(|it| matches!(it.state, State::Retrying | State::Failed { .. }))
    }

    fn is_alone(&self) -> bool {
        self.members.iter().filter(|it| !matches!(it.state, State::LeftOut)).count() == 1
    }

    fn offer(&mut self, index: usize, work: &Work, patience: Option<Duration>) -> Result<()> {
        let patience = if self.is_alone() { patience } else { Some(GRACE) };
        let member = &mut self.members[index];
        let State::Present(route) = &mut member.state else { return Ok(()) };
        let outcome = work.perform(route, patience);
        member.checked = outcome.is_ok() || !matches!(work, Work::Open(_));
        outcome.or_else(|error| self.leave(index, work, error))
    }

    /// Leaves a route behind, or gives the error back if it is not that route's alone.
    fn leave(&mut self, index: usize, work: &Work, error: Error) -> Result<()> {
        let link_is_lost = !matches!(work, Work::Open(_)) && !self.shared.lease.is_held();
        if self.is_alone() || (error.kind() == Kind::Deferred && link_is_lost) {
            return Err(self.members[index].view.name_in(error));
        }
        match replace(&mut self.members[index].state, State::Retrying) {
            State::Present(route) => self.settle((index, route, work.clone(), Err(error))),
            _ => Ok(()),
        }
    }

    /// Decides by its last attempt where a route goes next.
    fn settle(&mut self, (index, route, work, outcome): Return) -> Result<()> {
        let follows = self.shared.goal == Goal::Follow;
        let member = &mut self.members[index];
        let _scope = member.view.log_scope();
        let error = match outcome {
            Ok(()) => {
                if member.error.take().is_some() {
                    log::info!("it works again");
                }
                route::show(&member.view, &self.shared.status, None);
                member.checked = true;
                member.state = State::Present(route);
                return Ok(());
            }
            Err(error) => error,
        };
        match error.kind() {
            Kind::Temporary | Kind::Deferred => {
                log::info!("leaving it behind, while the other routes go on");
                return self.retry_apart(index, route, work);
            }
            Kind::Stopped | Kind::Usage => return Err(member.view.name_in(error)),
            Kind::GaveUp if follows => return Err(member.view.name_in(error)),
            Kind::GaveUp | Kind::Rejected | Kind::Fatal => {}
        }
        let shown = if follows { while_running(error.clone()) } else { error.clone() };
        route::show(&member.view, &self.shared.status, Some(&shown));
        if follows && member.error.as_ref().is_none_or(|known| known.cause() != error.cause()) {
            log::warn!("{shown}");
        }
        member.error = Some(error);
        member.state = State::Failed { route, work, at: Instant::now() };
        Ok(())
    }

    fn retry_apart(&mut self, index: usize, mut route: Box<Route>, work: Work) -> Result<()> {
        let returning = self.returning.clone();
        let lease = self.shared.lease.clone();
        self.members[index].state = State::Retrying;
        watchdog::spawn("retry", move || {
            let outcome = loop {
                match work.perform(&mut route, None) {
                    // The reader has let go of the slot, and will soon have it again.
                    Err(error) if error.kind() == Kind::Deferred => {
                        while shutdown::sleep(TICK).is_ok() && !lease.is_held() {}
                        if shutdown::requested() {
                            break Err(Error::stopped());
                        }
                    }
                    outcome => break outcome,
                }
            };
            drop(returning.send((index, route, work, outcome)));
        })
        .map_err(|error| error.with_kind(Kind::GaveUp))
    }

    /// Takes back the routes whose threads have ended, waiting up to `patience` for the first, and
    /// offers those that need a person their work again.
    fn take_back(&mut self, patience: Duration) -> Result<()> {
        if !self.is_any_away() {
            return if patience.is_zero() { Ok(()) } else { shutdown::sleep(patience) };
        }
        let mut returned = self.returned.recv_timeout(patience).ok();
        while let Some(route) = returned {
            self.settle(route)?;
            returned = self.returned.try_recv().ok();
        }
        for index in 0..self.members.len() {
            let state = &mut self.members[index].state;
            if self.shared.goal == Goal::Follow
                && matches!(state, State::Failed { at, .. } if at.elapsed() >= BETWEEN_OFFERS)
                && let State::Failed { route, work, .. } = replace(state, State::Retrying)
            {
                self.retry_apart(index, route, work)?;
            }
        }
        Ok(())
    }

    fn check_any_is_left(&self) -> Result<()> {
        let is_left = |member: &Member| matches!(member.state, State::Present(_) | State::Retrying);
        match self.members.iter().any(is_left) {
            true => Ok(()),
            false => self.worst_error().map_or(Ok(()), Err),
        }
    }

    /// The error that the run ends with: one that needs a person, if any does. The rest are logged.
    fn worst_error(&self) -> Option<Error> {
        let named = |member: &Member| Some(member.view.name_in(member.error.clone()?));
        let mut errors: Vec<Error> = self.members.iter().filter_map(named).collect();
        errors.sort_by_key(|error| error.kind() != Kind::GaveUp);
        let worst = errors.pop();
        errors.iter().for_each(|error| log::error!("{error}"));
        worst
    }
}

/// The process goes on for the other routes, and a changed setting reaches only the next one.
fn while_running(error: Error) -> Error {
    let advice = error.advice().unwrap_or("Mend the cause");
    let fix = format!(
        "It is offered again each minute. To change a setting, run `walstep stop` first. {advice}"
    );
    error.fix(fix)
}
