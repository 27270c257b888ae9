//! Checks of a route's settings and of its destination.

use std::path::Path;

use crate::error::{Error, Result};
use crate::health::check::{Outcomes, failures, outcome};
use crate::health::evidence::Evidence;
use crate::pipeline::recheck;
use crate::route::config::{RouteConfig, Target};
use crate::route::continuity;
use crate::sink::SinkPosition;
use crate::sink::file::check_writable;
use crate::source::sink_note::Sinks;
use crate::state::position::Position;
use crate::state::routes;
use crate::state::selection::Selection;

/// Refuses settings that lack one of the stream's routes, since the slot would move on without it.
pub fn refuse_missing_routes(folder: &Path, configured: &[RouteConfig]) -> Result<()> {
    refuse_missing(routes::known(folder)?, configured)
}

pub fn refuse_missing(known: Vec<String>, configured: &[RouteConfig]) -> Result<()> {
    let mut known = known.into_iter();
    let Some(name) = known.find(|name| configured.iter().all(|route| route.name != *name)) else {
        return Ok(());
    };
    let keep = match name.as_str() {
        routes::DEFAULT => "To keep its position, call one [[route]] \"default\"",
        _ => "Give the --config that has that route",
    };
    Err(Error::usage(format!("this stream has the route {name}, and the settings lack it"))
        .fix(format!("{keep}. To give that route up, run `walstep drop --route {name} --yes`")))
}

/// Fails if no sink is named, although the state folder or the source shows that the stream had one.
pub fn sink_is_remembered(evidence: &mut Evidence<'_>) -> Outcomes {
    let route = evidence.route()?;
    if let Some(saved) = evidence.position()
        && let Err(error) = refuse_forgotten_sink(route, &saved)
    {
        return failures([error]);
    }
    let sinks = Sinks::of([route.sink_is_named.then_some(route.kind.name)].into_iter());
    if route.name != routes::DEFAULT || evidence.published().is_none() {
        return None;
    }
    let source = evidence.source;
    failures(sinks.refuse_forgotten_sink(evidence.sql()?, source).err())
}

/// Refuses to default to stdout after another sink: a forgotten `--config` would consume events.
pub fn refuse_forgotten_sink(route: &RouteConfig, saved: &Position) -> Result<()> {
    if route.sink_is_named || saved.sink == route.kind.name {
        return Ok(());
    }
    let cause = format!("this stream last went to a {} sink, and now no sink is named", saved.sink);
    Err(Error::usage(cause)
        .fix("Give its --config or --sink, or say --sink stdout to consume the events here"))
}

pub fn dead_letter_file(evidence: &mut Evidence<'_>) -> Outcomes {
    let Target::Events(events) = &evidence.route()?.target else { return None };
    outcome(check_writable(events.dead_letter.as_ref()?))
}

pub fn describe(evidence: &Evidence<'_>) -> String {
    evidence.route().map(|route| route.target.describe()).unwrap_or_default()
}

pub fn sink_warnings(evidence: &mut Evidence<'_>) -> Outcomes {
    let is_usable = evidence.try_stored()?.is_ok();
    match &mut evidence.routes.get_mut(evidence.selected.index)?.target {
        Target::Events(events) if is_usable => failures(events.sink.warnings()),
        Target::Events(_) => None,
        Target::Copy(copy) => failures(copy.warnings()),
    }
}

/// Checks for a *gap*: changes that the route has not had, and that the slot can no longer send.
pub fn no_gap(evidence: &mut Evidence<'_>) -> Outcomes {
    // A running instance has passed this check, and moves the positions while we read them.
    if !evidence.is_still_free() {
        return None;
    }
    let history = evidence.history()?;
    let tag = evidence.stream()?.tag;
    let stored = evidence.try_stored()?.unwrap_or(SinkPosition::Nothing);
    let saved = evidence.position();
    let (source, folder) = (evidence.source, evidence.folder);
    let outboxes = evidence.routes.iter().filter_map(|it| it.choice.outbox.clone()).collect();
    let selection = Selection { publication: source.publication.clone(), outboxes };
    let route = evidence.routes.get_mut(evidence.selected.index)?;
    // Ask the destination too: the state folder may have been restored along with the source.
    let last_commit = match &mut route.target {
        Target::Events(events) => events.sink.own_position().and_then(|it| it.last_commit()),
        Target::Copy(copy) => copy.checked_last_commit,
    };
    let at_the_slot = Position::new(history.origin.clone(), tag, route.kind.name, history.slot);
    let of_destination = last_commit.map(|_| Position { last_commit, ..at_the_slot });
    let positions: Vec<_> = saved.iter().chain(&of_destination).cloned().collect();
    outcome(recheck::without_the_slot(source, folder, &selection, &history, &positions).and_then(
        |history| {
            let position = of_destination.filter(|it| history.contradicts(it)).or(saved);
            continuity::resume(&history, tag, position.as_ref(), &stored, &route.accept_gap)
        },
    ))
}
