//! The routes of a stream: offers them their work, in the order that [`Turns`] decides.
//!
//! A route that fails takes the work that it failed on to a thread of its own, and retries there
//! while the other routes go on: it is left behind. A link is one replication connection. The
//! route's position holds back the ACK, so the slot keeps the WAL that the route still needs.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender, unbounded};

use super::turns::{Round, Standing, Turns};
use super::work::Work;
use super::{Goal, Shared};
use crate::copy::Pending;
use crate::error::{Error, Kind, Result};
use crate::model::transaction::Transaction;
use crate::protocol::lsn::Lsn;
use crate::route::Route;
use crate::route::delivery::Delivery;
use crate::route::opening::Opening;
use crate::route::view::RouteView;
use crate::runtime::{shutdown, watchdog};
use crate::state::last_commit::LastCommit;
use crate::state::requests::{self, Answer};

const TICK: Duration = Duration::from_millis(100);

struct Member {
    view: Arc<RouteView>,
    /// `None` while the route is on a thread of its own, or `--route` names another route.
    route: Option<Box<Route>>,
    /// After a failure that needs a person to fix it: the work, which is offered again each minute.
    failed_work: Option<Work>,
    /// The route's record has been checked against the slot. Until then, the slot must not move.
    checked: bool,
    /// Why the route last needed a person or was given up, until the route works again.
    error: Option<Error>,
}

/// What a route's own thread gives back.
struct Returned {
    index: usize,
    route: Box<Route>,
    work: Work,
    outcome: Result<()>,
}

pub struct Routes {
    shared: Arc<Shared>,
    members: Vec<Member>,
    turns: Turns,
    /// The source's last commit seen on this link. Routes save it to recognise a restored source.
    last_commit: LastCommit,
    /// What the routes were opened with on this link, for a route that must be opened again.
    opening: Option<Arc<Opening>>,
    returning: Sender<Returned>,
    returned: Receiver<Returned>,
}

impl Routes {
    /// With `only`, the other routes are left out. `selection` hashes the publication and outboxes.
    pub fn new(
        shared: Arc<Shared>,
        routes: Vec<Route>,
        only: Option<&str>,
        selection: u32,
    ) -> Self {
        let member = |route: Route| Member {
            view: route.view.clone(),
            route: only.is_none_or(|only| only == &*route.view.name).then(|| Box::new(route)),
            failed_work: None,
            checked: false,
            error: None,
        };
        let members: Vec<Member> = routes.into_iter().map(member).collect();
        let turns = Turns::new(members.iter().map(|member| member.route.is_some()));
        let (returning, returned) = unbounded();
        let last_commit = LastCommit::none_since(Lsn(0), selection);
        Routes { shared, members, turns, last_commit, opening: None, returning, returned }
    }

    /// Gives where the link must start. `moved` says that the slot is not where we left it.
    pub fn open(&mut self, opening: Arc<Opening>, moved: bool) -> Result<Lsn> {
        self.take_back(Duration::ZERO)?;
        for (index, member) in self.members.iter_mut().enumerate() {
            let saved = member.view.position.get();
            let is_contradicted = saved.is_some_and(|saved| opening.history.contradicts(&saved));
            // A route that was opened before it was left behind would go on without noticing.
            if self.turns.is_left_behind(index) && (moved || (member.checked && is_contradicted)) {
                let cause = "the slot has moved while a route was left behind";
                return Err(Error::new(Kind::GaveUp, cause).fix("The next run checks every route"));
            }
            if self.turns.standing(index) == Standing::LeftOut {
                member.checked = !is_contradicted;
            }
        }
        let slot = opening.history.slot;
        self.opening = Some(opening.clone());
        self.offer_to_all(&Work::Open(opening), None)?;
        self.fail_if_all_have_failed()?;
        let start = self.turns.start_link(slot);
        self.last_commit = LastCommit::none_since(start, self.last_commit.selection);
        Ok(start)
    }

    /// Returns when all routes that keep up have the delivery, or waits until any route keeps up.
    /// `patience` bounds the wait for a stream's only route.
    pub fn deliver(&mut self, delivery: Delivery, patience: Option<Duration>) -> Result<()> {
        let last = delivery.transactions().last();
        if let Some(Transaction { lsn, commit: Some(commit), .. }) = last {
            self.last_commit.note_commit(*lsn, *commit);
        }
        let last = last.map(|transaction| transaction.lsn);
        let through = delivery.through;
        let work = Work::Deliver(delivery, self.note_idle(through));
        let mut wait = Duration::ZERO;
        loop {
            self.take_back(wait)?;
            self.offer_to_all(&work, patience)?;
            self.fail_if_all_have_failed()?;
            if self.turns.any(Turns::keeps_up) || self.wants_to_read_again() {
                self.turns.note_handed_over(last, through, Instant::now());
                return Ok(());
            }
            shutdown::check()?;
            self.shared.lease.check()?;
            wait = TICK;
        }
    }

    /// Notes that the link has shown no further commit up to `through`, and gives its last commit.
    pub fn note_idle(&mut self, through: Lsn) -> LastCommit {
        self.last_commit.note_idle(through);
        self.last_commit
    }

    /// Ends a run that has reached its end, once no route is being retried. Gives false if a route
    /// has to be caught up first. While a route is busy, nothing is closed yet.
    pub fn finish(&mut self, through: Lsn) -> Result<bool> {
        loop {
            self.deliver(Delivery::idle(through, true), None)?;
            if self.turns.any(Turns::is_behind) {
                return Ok(false);
            }
            self.offer_to_all(&Work::Settle, None)?;
            if self.is_busy() {
                return Ok(true);
            }
            if !self.turns.any(Turns::is_retrying) {
                break;
            }
            shutdown::check()?;
            self.shared.lease.check()?;
            self.take_back(TICK)?;
        }
        for (index, member) in self.members.iter_mut().enumerate() {
            let Some(route) = member.route.as_mut().filter(|_| self.turns.is_present(index)) else {
                continue;
            };
            match route.close() {
                // Keep the error for later, and go on to close the remaining routes.
                Err(error) if matches!(error.kind(), Kind::GaveUp | Kind::Fatal) => {
                    member.view.show(Some(&error));
                    member.error = Some(error);
                }
                closed => closed.map_err(|error| member.view.name_in(error))?,
            }
        }
        self.worst_error().map_or(Ok(true), Err)
    }

    /// Whether a route needs the stream to go on, as a copy does while it loads a table.
    pub fn is_busy(&self) -> bool {
        self.routes_where(Turns::is_present).any(|(_, route)| route.pending() != Pending::Nothing)
    }

    /// Records how far each route has got, before a stop. A route that is left behind may have a
    /// call in flight, and gets as long as any other route to end that call.
    pub fn stop(&mut self) {
        let is_away =
            |&index: &usize| self.turns.is_retrying(index) && self.members[index].route.is_none();
        let mut retrying = self.turns.indexes().filter(is_away).count();
        let patience = self.shared.options.source.timeout + watchdog::GRACE / 4;
        while retrying > 0 && shutdown::requested() && !shutdown::overdue(patience) {
            if let Ok(Returned { index, route, .. }) = self.returned.recv_timeout(TICK) {
                self.members[index].route = Some(route);
                retrying -= 1;
            }
        }
        if shutdown::is_for_reload() {
            let routes = self.members.iter_mut().filter_map(|member| member.route.as_mut());
            routes.for_each(|route| route.close_for_reload());
        }
        for (index, member) in self.members.iter_mut().enumerate() {
            if let Some(route) = member.route.as_mut().filter(|_| self.turns.is_present(index)) {
                route.stop();
            }
        }
    }

    /// Whether the reader is to go back, for a route that is behind or for a table that was loaded.
    pub fn wants_to_read_again(&self) -> bool {
        self.turns.wants_to_read_again(Instant::now())
            || self.keeping_up().any(|(_, route)| route.pending() == Pending::ReadAgain)
    }

    pub fn note_reading_again(&mut self) {
        for (index, Member { view, .. }) in self.members.iter().enumerate() {
            if self.turns.is_behind(index) {
                let _scope = view.log_scope();
                log::info!("catching up from {}", view.position.lsns().reached);
                self.turns.note_reading_again(index, Instant::now());
            }
        }
    }

    /// How far the slot may be acknowledged for each route.
    pub fn recorded(&self) -> Vec<Lsn> {
        let recorded = |member: &Member| {
            let may_count = member.checked && !member.view.awaits_recheck();
            member.view.position.lsns().recorded.filter(|_| may_count).unwrap_or(Lsn(0))
        };
        self.members.iter().map(recorded).collect()
    }

    /// The routes that are on this thread and have missed no transaction, each with its index.
    pub fn keeping_up(&self) -> impl Iterator<Item = (usize, &Route)> {
        self.routes_where(Turns::keeps_up)
    }

    /// Does work for one route that cannot be retried later, since the work reads a snapshot. If
    /// the work fails, the route is left behind to be opened again, and this gives `None`.
    pub fn with_route<T>(
        &mut self,
        index: usize,
        work: impl FnOnce(&mut Route) -> Result<T>,
    ) -> Result<Option<T>> {
        let Some(reopening) = self.opening.clone().map(Work::Open) else { return Ok(None) };
        match self.call(index, work) {
            Some(Err(error)) => self.leave_behind(index, &reopening, error).map(|()| None),
            outcome => outcome.transpose(),
        }
    }

    fn routes_where(
        &self,
        holds: fn(&Turns, usize) -> bool,
    ) -> impl Iterator<Item = (usize, &Route)> {
        let indexes = self.turns.indexes().filter(move |&index| holds(&self.turns, index));
        indexes.filter_map(|index| Some((index, self.members[index].route.as_deref()?)))
    }

    /// Calls a route on this thread. Gives `None` if the route is left behind or left out.
    fn call<T>(&mut self, index: usize, work: impl FnOnce(&mut Route) -> T) -> Option<T> {
        let route = self.members[index].route.as_mut().filter(|_| self.turns.is_present(index))?;
        let outcome = work(route);
        self.turns.set(index, Standing::Present { offered: route.offered() });
        Some(outcome)
    }

    /// Returns when each route that takes part has done the work, or has been left behind.
    /// `patience` bounds the wait for a stream's only route.
    fn offer_to_all(&mut self, work: &Work, patience: Option<Duration>) -> Result<()> {
        let has_one_route = self.turns.has_one_route();
        let mut round = Round::default();
        for index in self.turns.indexes() {
            let takes_part = match work {
                Work::Deliver(..) => self.turns.keeps_up(index),
                Work::Open(_) | Work::Settle => self.turns.is_present(index),
            };
            if takes_part && has_one_route {
                self.offer_in_place(index, work, patience)?;
            } else if takes_part {
                self.offer_among_others(index, work, &mut round)?;
            }
        }
        self.await_round(work, round)
    }

    fn offer_among_others(&mut self, index: usize, work: &Work, round: &mut Round) -> Result<()> {
        let started = Instant::now();
        let route = self.members[index].route.as_deref();
        let may_stall = matches!(work, Work::Deliver(..))
            && route.is_some_and(|route| route.may_stall(work.has_transactions()));
        if self.turns.starts_on_own_thread(index, may_stall, round, started) {
            self.members[index].checked &= !work.is_opening();
            return self.send_to_own_thread(index, work.clone());
        }
        self.offer_in_place(index, work, Some(Duration::ZERO))?;
        if self.turns.is_retrying(index) {
            self.turns.note_failure(index, round, started, Instant::now());
        }
        Ok(())
    }

    fn offer_in_place(
        &mut self,
        index: usize,
        work: &Work,
        patience: Option<Duration>,
    ) -> Result<()> {
        let Some(outcome) = self.call(index, |route| work.perform(route, patience)) else {
            return Ok(());
        };
        self.members[index].checked = outcome.is_ok() || !work.is_opening();
        outcome.or_else(|error| self.leave_behind(index, work, error))
    }

    /// Waits for the routes that took the work to threads of their own, each until it is overdue.
    fn await_round(&mut self, work: &Work, mut round: Round) -> Result<()> {
        while let Some(&(index, deadline)) = round.awaited.last() {
            let Standing::Retrying { failures, .. } = self.turns.standing(index) else {
                round.awaited.pop();
                continue;
            };
            let view = &self.members[index].view;
            let now = Instant::now();
            let has_failed = view.counts.failures.get() > failures;
            let deadline = deadline.or_else(|| has_failed.then(|| round.grace_ends(now)));
            let left = deadline.map_or(TICK, |at| at.saturating_duration_since(now));
            if left.is_zero() {
                let _scope = view.log_scope();
                log::info!("leaving it behind, while the other routes go on");
                round.awaited.pop();
                continue;
            }
            shutdown::check()?;
            if !work.is_opening() {
                self.shared.lease.check()?;
            }
            self.take_back(left.min(TICK))?;
        }
        Ok(())
    }

    /// Leaves a route behind, or gives the error back if the error concerns the whole stream.
    fn leave_behind(&mut self, index: usize, work: &Work, error: Error) -> Result<()> {
        let is_link_lost = !work.is_opening() && !self.shared.lease.is_held();
        if self.turns.has_one_route() || (error.kind().is_transient() && is_link_lost) {
            let view = &self.members[index].view;
            if matches!(error.kind(), Kind::Rejected | Kind::Fatal) {
                view.show(Some(&error));
            }
            return Err(view.name_in(error));
        }
        self.react_to(error, index, work.clone())
    }

    /// Decides by the kind of a route's error where the route goes next.
    fn react_to(&mut self, error: Error, index: usize, work: Work) -> Result<()> {
        let follows = self.shared.goal == Goal::Follow;
        let member = &mut self.members[index];
        match error.kind() {
            Kind::Temporary | Kind::LinkLost | Kind::Reopen | Kind::Busy => {
                return self.send_to_own_thread(index, work);
            }
            Kind::Stopped | Kind::Usage => return Err(member.view.name_in(error)),
            Kind::GaveUp if follows => return Err(member.view.name_in(error)),
            Kind::GaveUp | Kind::Rejected | Kind::Fatal => {}
        }
        let _scope = member.view.log_scope();
        let shown = if follows { with_advice_to_reload(error.clone()) } else { error.clone() };
        member.view.show(Some(&shown));
        if follows && member.error.as_ref().is_none_or(|known| known.cause() != error.cause()) {
            log::warn!("{shown}");
        }
        for request in requests::pending(&self.shared.options.folder, &member.view.name) {
            request.answer(Answer::failed(&error));
        }
        member.error = Some(error);
        member.failed_work = Some(work);
        self.turns.set(index, Standing::Failed { at: Instant::now() });
        Ok(())
    }

    fn send_to_own_thread(&mut self, index: usize, work: Work) -> Result<()> {
        let Some(mut route) = self.members[index].route.take() else { return Ok(()) };
        let failures = route.view.counts.failures.get();
        self.turns.set(index, Standing::Retrying { since: Instant::now(), failures });
        let returning = self.returning.clone();
        watchdog::spawn("retry", move || {
            let outcome = work.perform_across_links(&mut route);
            drop(returning.send(Returned { index, route, work, outcome }));
        })
        .map_err(|error| error.with_kind(Kind::GaveUp))
    }

    /// Takes back the routes whose threads have ended, waiting up to `patience` for the first, and
    /// offers the routes that need a person their work again.
    fn take_back(&mut self, patience: Duration) -> Result<()> {
        if !self.turns.any(Turns::is_left_behind) {
            return if patience.is_zero() { Ok(()) } else { shutdown::sleep(patience) };
        }
        let mut next = self.returned.recv_timeout(patience).ok();
        while let Some(returned) = next {
            self.receive(returned)?;
            next = self.returned.try_recv().ok();
        }
        for index in self.turns.indexes() {
            let Member { view, failed_work, .. } = &mut self.members[index];
            // A repair may be just what the route needs.
            let is_asked =
                || !requests::pending(&self.shared.options.folder, &view.name).is_empty();
            let is_due =
                self.shared.goal == Goal::Follow && self.turns.is_due_again(index, Instant::now());
            if let Some(work) = failed_work.take_if(|_| is_due || is_asked()) {
                self.send_to_own_thread(index, work)?;
            }
        }
        Ok(())
    }

    fn receive(&mut self, Returned { index, route, work, outcome }: Returned) -> Result<()> {
        let member = &mut self.members[index];
        let failures = member.view.counts.failures.get();
        self.turns.note_return(index, failures, work.has_transactions(), Instant::now());
        let offered = route.offered();
        member.route = Some(route);
        if let Err(error) = outcome {
            self.turns.set(index, Standing::Failed { at: Instant::now() });
            return self.react_to(error, index, work);
        }
        let _scope = member.view.log_scope();
        if member.error.take().is_some() {
            log::info!("this route works again");
        }
        member.view.show(None);
        member.checked = true;
        self.turns.set(index, Standing::Present { offered });
        Ok(())
    }

    fn fail_if_all_have_failed(&self) -> Result<()> {
        if self.turns.any(Turns::is_present) || self.turns.any(Turns::is_retrying) {
            return Ok(());
        }
        self.worst_error().map_or(Ok(()), Err)
    }

    /// Picks the error that ends the run, preferring one that needs a person, and logs the others.
    fn worst_error(&self) -> Option<Error> {
        let named = |member: &Member| Some(member.view.name_in(member.error.clone()?));
        let mut errors: Vec<Error> = self.members.iter().filter_map(named).collect();
        errors.sort_by_key(|error| error.kind() != Kind::GaveUp);
        let worst = errors.pop();
        errors.iter().for_each(|error| log::error!("{error}"));
        worst
    }
}

/// Adds advice to the error of a route that fails while the process goes on for the other routes.
fn with_advice_to_reload(error: Error) -> Error {
    let advice = error.advice().unwrap_or("Fix the cause");
    let fix = format!(
        "The route is tried again each minute. After changing a setting, run `walstep reload`. {advice}"
    );
    error.fix(fix)
}
