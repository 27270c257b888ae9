//! Finds out whether `run` could start with new settings, while the old ones go on delivering.
//!
//! A trial changes nothing, and never opens the lock file, since its caller may hold the lock. A sink
//! that is merely down passes, as it would at a start. So does a route that already fails and has not
//! been changed, or one broken route would block every change to the others. Only a fault that would
//! end the whole process at a start is refused even there.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

use crate::config::{Config, Settings};
use crate::error::{Error, Kind, Result};
use crate::health::checks::routes as checks;
use crate::health::evidence::{Evidence, SelectedRoute};
use crate::health::listen;
use crate::model::id::Origin;
use crate::pipeline::{Shared, StreamOptions};
use crate::protocol::lsn::Lsn;
use crate::route::config::{RouteConfig, Target};
use crate::route::continuity::{self, AcceptedGaps, History};
use crate::runtime::watchdog;
use crate::sink::SinkPosition;
use crate::source::Source;
use crate::state::position::Position;
use crate::state::{record, routes};

/// What a running process has in force.
#[derive(Clone)]
pub struct SettingsInForce {
    pub settings: Settings,
    pub shared: Arc<Shared>,
    pub listen: Option<SocketAddr>,
}

/// Gives warnings. A fault that no retry would mend is an error of kind `Usage`.
pub fn run(
    settings: &Settings,
    in_force: Option<&SettingsInForce>,
    dropped_route: Option<&str>,
) -> Result<Vec<String>> {
    settings.mistake.clone().map_or(Ok(()), Err)?;
    let limit = settings.timeout()?.saturating_mul(watchdog::LONG);
    let (settings, in_force) = (settings.clone(), in_force.cloned());
    let dropped_route = dropped_route.map(str::to_owned);
    let trial = move || try_settings(&settings, in_force.as_ref(), dropped_route.as_deref());
    watchdog::abandon_after(limit, trial).map_err(|error| match error.kind() {
        Kind::Fatal | Kind::Rejected => error.with_kind(Kind::Usage),
        _ => error,
    })
}

fn try_settings(
    settings: &Settings,
    in_force: Option<&SettingsInForce>,
    dropped_route: Option<&str>,
) -> Result<Vec<String>> {
    let Config { stream, mut routes, health } = settings.config(false)?;
    if let Some(in_force) = in_force {
        refuse_other_stream(&stream, &in_force.shared.options)?;
    }
    let mut kept = routes::known(&stream.folder)?;
    kept.retain(|name| Some(name.as_str()) != dropped_route);
    checks::refuse_missing(kept, &routes)?;
    if let Some(address) = health.listen {
        try_listening(address, in_force.and_then(|in_force| in_force.listen))?;
    }

    let status = in_force.map(|it| it.shared.status.update(|_| ())).unwrap_or_default();
    let mut evidence = Evidence::own(&stream.source, &stream.folder, health.limits, status);
    evidence.routes = &mut routes;
    let mut warnings = settings.ignored();
    warnings.extend(try_source(&mut evidence, in_force)?.map(|outage| outage.to_string()));
    let origin = origin_of_source(&mut evidence, in_force);
    for index in 0..evidence.routes.len() {
        evidence.selected = SelectedRoute { index, ..SelectedRoute::default() };
        let name = evidence.routes[index].name.clone();
        let changes = in_force.and_then(|it| settings.changes_of_route(&it.settings, &name));
        let has_several = evidence.routes.len() > 1;
        let named = |it: Error| if has_several { it.context(format!("route {name}")) } else { it };
        let found = try_names(&mut evidence.routes[index], &stream.source, origin.as_ref());
        let found = found.and_then(|found| {
            try_route(&mut evidence, changes.as_deref(), in_force.is_some()).map(|()| found)
        });
        match found.map_err(named) {
            Ok(found) => warnings.extend(found.into_iter().map(|it| named(it).to_string())),
            Err(outage) if outage.kind().is_transient() => warnings.push(outage.to_string()),
            Err(error) => return Err(error),
        }
    }
    Ok(warnings)
}

fn refuse_other_stream(new: &StreamOptions, old: &StreamOptions) -> Result<()> {
    let place = |folder: &Path| folder.canonicalize().unwrap_or_else(|_| folder.to_owned());
    let (flag, was) = if new.source.slot != old.source.slot {
        ("--slot", old.source.slot.clone())
    } else if place(&new.folder) != place(&old.folder) {
        ("--state-dir", crate::state::parent(&old.folder).display().to_string())
    } else {
        return Ok(());
    };
    Err(Error::usage(format!("{flag} names the stream, so a reload cannot change it"))
        .fix(format!("Set it back to {was}. Another stream needs a `walstep run` of its own")))
}

fn try_listening(mut address: SocketAddr, present: Option<SocketAddr>) -> Result<()> {
    // This process has the port itself, and gives it up in time.
    if present.is_some_and(|present| present.port() == address.port()) {
        address.set_port(0);
    }
    listen::bind(&address).map(drop)
}

/// Gives the error of an outage that the old settings would meet as well.
fn try_source(
    evidence: &mut Evidence<'_>,
    in_force: Option<&SettingsInForce>,
) -> Result<Option<Error>> {
    let address = evidence.source.info.to_string();
    let has_moved = in_force.is_some_and(|it| it.shared.options.source.info.to_string() != address);
    let is_streaming = || in_force.is_some_and(|it| it.shared.lease.is_held());
    let was_streaming = is_streaming();
    let reached = evidence.connection().map(drop).and_then(|()| {
        evidence.try_published().transpose()?;
        evidence.try_slot().transpose()
    });
    let slot = match reached.map_err(|error| error.context("the source")) {
        Ok(slot) => slot,
        Err(error) if has_moved && was_streaming => return Err(error.with_kind(Kind::Usage)),
        Err(error) if was_streaming || !error.kind().is_transient() => return Err(error),
        Err(outage) => return Ok(Some(outage)),
    };
    let is_slot_idle = slot.is_some_and(|slot| slot.active_pid.is_none());
    if has_moved && is_slot_idle && was_streaming && is_streaming() {
        return Err(Error::usage(format!("{address} is not the server that this stream reads"))
            .fix("Check --source. To move to another server, run `walstep stop` first"));
    }
    // The stream itself may be using the source's last walsender.
    match evidence.try_link() {
        Some(Err(error)) if !error.kind().is_transient() => Err(error),
        _ => Ok(None),
    }
}

/// `None` if the source is out of reach. If the source only lacks a walsender, the stream's origin counts.
fn origin_of_source(
    evidence: &mut Evidence<'_>,
    in_force: Option<&SettingsInForce>,
) -> Option<Origin> {
    evidence.published()?;
    let saved = || Some(in_force?.shared.routes.iter().find_map(|it| it.position.get())?.origin);
    evidence.history().map(|history| history.origin.clone()).or_else(saved)
}

/// Checks the tables and columns that a route's settings name, and gives warnings. A migration may
/// have made them wrong since the start, so this is for an unchanged route too.
fn try_names(
    route: &mut RouteConfig,
    source: &Source,
    origin: Option<&Origin>,
) -> Result<Vec<Error>> {
    let Some(origin) = origin else { return Ok(Vec::new()) };
    match &mut route.target {
        Target::Copy(copy) => copy.check_exclusions(source, origin).map(|()| Vec::new()),
        Target::Events(events) => {
            events.references.check(source, origin)?;
            Ok(std::mem::take(&mut events.references.warnings))
        }
    }
}

/// `changes` are the route's settings that differ from those in force. `None` for a new route.
fn try_route(
    evidence: &mut Evidence<'_>,
    changes: Option<&[&str]>,
    is_running: bool,
) -> Result<()> {
    let Some(route) = evidence.route() else { return Ok(()) };
    let is_unchanged = changes.is_some_and(<[_]>::is_empty);
    let is_failing = evidence.status.routes.contains_key(&route.name);
    let has_new_sink = changes.is_none_or(|changes| changes.contains(&"sink"));
    // A copy that this process feeds is at work, and has nothing to show that its route does not.
    let needs_check = !is_unchanged || (route.kind.takes_events() && !is_failing);
    // A damaged position would end the process.
    record::read::<Position>(&route.folder)?;
    checks::sink_is_remembered(evidence).into_iter().flatten().collect::<Result<()>>()?;
    if is_unchanged && is_failing {
        return Ok(());
    }
    checks::dead_letter_file(evidence).into_iter().flatten().collect::<Result<()>>()?;
    let stored = if needs_check { evidence.try_stored() } else { None };
    // The position in a sink that is being written to moves while it is read.
    let new_position = stored.clone().and_then(Result::ok).filter(|_| has_new_sink);
    refuse_gap(
        evidence,
        &new_position.unwrap_or(SinkPosition::Nothing),
        is_running && !is_failing,
    )?;
    stored.transpose().map(drop)
}

fn refuse_gap(
    evidence: &mut Evidence<'_>,
    stored: &SinkPosition,
    is_slot_moving: bool,
) -> Result<()> {
    let (Some(history), Some(stream)) = (evidence.history(), evidence.stream()) else {
        return Ok(());
    };
    let (Some(route), saved) = (evidence.route(), evidence.position()) else { return Ok(()) };
    // The stream has gone on since the end of the WAL was read.
    let history = History { flushed: Lsn(u64::MAX), ..History::clone(&history) };
    let resume = |accepted: &AcceptedGaps| {
        continuity::resume(&history, stream.tag, saved.as_ref(), stored, accepted)
    };
    if !is_slot_moving {
        return resume(&route.accept_gap).map(drop);
    }
    // `--accept-gap` names the slot's position, which would be another by the time of the reload.
    resume(&AcceptedGaps::default()).map(drop).map_err(|gap| {
        gap.fix(
            "Check --source and --sink. To go on regardless, run `walstep stop`, and then \
             `walstep run`, which prints the --accept-gap to add",
        )
    })
}
