//! Opens a route: finds where the route resumes, and checks that the slot has every later change.
//! If it has not, the lost changes are called a gap. A tag is the prefix of a route's event ids.

use std::sync::atomic::Ordering;
use std::time::Duration;

use super::destination::Destination;
use super::opening::{Goal, Opening};
use super::view::RouteView;
use super::{Route, config, continuity};
use crate::error::{Error, Result};
use crate::model::id::{Origin, Tag};
use crate::protocol::lsn::Lsn;
use crate::sink::kinds::Place;
use crate::sink::{SinkPosition, Stream};
use crate::source::Source;
use crate::state::position::Position;

impl Route {
    /// Retries temporary failures for up to `patience`, and then returns the error.
    pub fn open(&mut self, opening: &Opening, patience: Option<Duration>) -> Result<()> {
        let _scope = self.view.log_scope();
        let Route { view, destination, retry, accept_gap, backfill, .. } = self;
        let Opening { source, history, goal, .. } = opening;
        let origin = &history.origin;
        let saved = view.position.get();
        let first_tag = || config::first_tag(origin.system_id, &source.slot, &view.name);
        let tag = saved.as_ref().map_or_else(first_tag, |saved| saved.tag);
        let (slot, is_new_route) = (source.slot.clone(), saved.is_none());
        let stream = Stream { origin: origin.clone(), slot, tag, replay: false, is_new_route };

        retry.limit_waits(patience, None);
        let stored = retry.run(|| destination.open(&stream, source))?;
        let resume = continuity::resume(history, tag, saved.as_ref(), &stored, accept_gap)?;
        if resume.gap.is_some() {
            let stream = Stream { tag: resume.tag, is_new_route: false, ..stream };
            retry.run(|| destination.open(&stream, source))?;
        } else if let Some(saved) = &saved {
            notice_changed_sink(view, saved, &stored, goal)?;
        }
        // Resume first: once the new position is saved, a Postgres copy could not learn of a gap.
        retry.run(|| destination.resume(opening, &resume))?;

        let mut position = Position::new(origin.clone(), resume.tag, view.kind.name, resume.from);
        if let Some(mut saved) = saved {
            if resume.gap.is_none() {
                saved.change_sink(view.kind.name);
                position.partial = saved.partial;
                position.begun = saved.begun;
                position.last_commit = saved
                    .last_commit
                    .filter(|last| history.descends_from(&saved.origin, last.through));
            }
            position.last_run = saved.last_run;
            position.tally = saved.tally;
        }
        if goal.is_run() {
            let last_run = position.last_run.replace(self.choice.clone());
            if last_run.is_some_and(|last_run| last_run.rows != self.choice.rows) {
                log::warn!(
                    "--rows has changed since the last run, and applies to a row only when that \
                     row changes. To bring the receiver in step, empty it and run `walstep backfill`"
                );
            }
        }
        // The source's last commit is saved in order to recognise a restored source. Prefer the one
        // that the destination stored if that is later: the state folder may be an old backup.
        let known_through =
            position.last_commit.map_or(history.slot, |last| last.through.max(history.slot));
        let later_commit = destination
            .last_commit()
            .filter(|last| resume.from > history.slot && last.through > known_through);
        position.last_commit = later_commit.or(position.last_commit);
        // After a reconnect, do not resend what the sink still holds, such as a pipe's lines.
        let keeps_offered = view.kind.position == Place::StateFolder && resume.gap.is_none();
        retry.run(|| view.position.start_at(position.clone(), keeps_offered))?;
        if later_commit.is_some() && *goal != Goal::Serve {
            // Deliver nothing until the adopted commit has been found in the source's WAL.
            view.awaits_recheck.store(true, Ordering::SeqCst);
        }
        if let Destination::Events(_) = destination {
            retry.run(|| backfill.open(opening, resume.gap.is_some()))?;
        }
        // Clear `status`'s error if its LSN is delivered, or beyond the WAL (another history).
        let is_over = |failed_at| failed_at <= resume.from || failed_at > history.flushed;
        view.status.note_progress(&view.name, is_over);
        Ok(())
    }

    /// Opens the route for events from a file, which have positions of their own, from zero up.
    /// Gives the `Stream` that the sink was opened with, for [`Self::retag`].
    pub fn open_for_replay(&mut self, source: &Source, tag: Tag) -> Result<Stream> {
        let Route { view, destination: Destination::Events(events), retry, .. } = self else {
            return Err(Error::usage("a copy takes no replay"));
        };
        let saved = view.position.get();
        // A replay does not ask the source for its origin, so use the route's saved origin, if any.
        let unknown = || Origin { system_id: 0, database: source.info.dbname.clone(), timeline: 0 };
        let stream = Stream {
            origin: saved.as_ref().map_or_else(unknown, |saved| saved.origin.clone()),
            slot: source.slot.clone(),
            tag,
            replay: true,
            is_new_route: saved.is_none(),
        };
        // Open as a live run first, to cut a crash's partial lines before the replay appends.
        if let Some(saved) = saved.filter(|saved| saved.sink == view.kind.name) {
            let live = Stream { tag: saved.tag, replay: false, ..stream.clone() };
            retry.run(|| events.open(&live))?;
        }
        retry.run(|| events.open(&stream))?;
        retry.run(|| events.prepare(source, &stream.origin, Lsn(0), false))?;
        let position = Position::new(stream.origin.clone(), tag, view.kind.name, Lsn(0));
        view.position.start_at(position, false).map(|()| stream)
    }

    /// Reopens the sink, so that the ids of the replay's remaining events start with `tag`.
    pub fn retag(&mut self, replay: &Stream, tag: Tag) -> Result<()> {
        let stream = Stream { tag, is_new_route: false, ..replay.clone() };
        let Destination::Events(events) = &mut self.destination else { return Ok(()) };
        self.retry.run(|| events.open(&stream)).map(drop)
    }
}

/// Fails if `verify` names a copy that has no position. Warns of a sink that has lost events, or is
/// of another kind than in the last run. A stream is consumed only once, so the former sink never
/// gets what the new sink takes.
fn notice_changed_sink(
    view: &RouteView,
    saved: &Position,
    stored: &SinkPosition,
    goal: &Goal,
) -> Result<()> {
    if *goal == Goal::Serve && *stored == SinkPosition::Nothing {
        let cause = format!("this stream has gone to another sink, not to {}", view.destination);
        return Err(Error::usage(cause)
            .fix("Check --sink and --slot. A new copy is started by `walstep run`"));
    }
    if let SinkPosition::Rewound(end) = stored {
        log::warn!(
            "{} has lost what followed {end}; sending that again from the slot, which has no rows \
             of a snapshot",
            view.destination
        );
    }
    if saved.sink != view.kind.name {
        log::warn!(
            "this stream last went to a {} sink, which will not get what is delivered now",
            saved.sink
        );
    }
    Ok(())
}
