//! `doctor`: tries once what `run` would need, and changes nothing.
//!
//! It calls the very checks that `init` and `run` use, so its findings and their errors agree.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::ExitCode;

use super::{exit_code, guards, say};
use crate::config::{Config, Settings};
use crate::copy::source_tables::{Reload, SourceTables};
use crate::error::{Error, Result, SqlState};
use crate::model::table::Name;
use crate::pg::client::Client;
use crate::pg::quote;
use crate::pipeline::Options;
use crate::route::config::{RouteConfig, Target, first_tag};
use crate::route::continuity::{self, History};
use crate::sink::file::check_writable;
use crate::sink::{Stored, Stream};
use crate::source::link::Link;
use crate::source::{Source, publication, server, slot, snapshot};
use crate::state::position::Position;
use crate::state::status::Status;
use crate::state::{lock, record};
use crate::units;

#[derive(Default)]
struct Findings {
    failures: u64,
    warnings: u64,
    /// Names the route that is being examined, if there are several.
    prefix: String,
}

impl Findings {
    /// Something without which `run` cannot work.
    fn need<T>(&mut self, subject: &str, outcome: Result<T>) -> Option<T> {
        self.failures += u64::from(outcome.is_err());
        show("FAIL", &format!("{}{subject}", self.prefix), outcome)
    }

    fn want(&mut self, subject: &str, outcome: Result<()>) {
        self.warnings += u64::from(outcome.is_err());
        show("warn", &format!("{}{subject}", self.prefix), outcome);
    }
}

fn show<T>(level: &str, subject: &str, outcome: Result<T>) -> Option<T> {
    match &outcome {
        Ok(_) => say(format!("ok    {subject}")),
        Err(error) => {
            say(format!("{level}  {subject}: {}", error.cause()));
            say(format!(
                "      fix: {}",
                error.advice().unwrap_or("Mend that, then run `walstep doctor` again")
            ));
        }
    }
    outcome.ok()
}

pub fn run(settings: &Settings) -> Result<ExitCode> {
    let Config { stream: options, mut routes, health } = settings.config(false)?;
    let findings = &mut Findings::default();
    if let Some(path) = &settings.file {
        findings.want("config file", check_private(path));
        findings.want("values in the config file", settings.check_comments());
    }
    for problem in &settings.unknown_variables {
        findings.want("variables", Err(Error::usage(problem).fix("Rename or unset it")));
    }
    findings
        .need(&format!("state folder {}", options.folder.display()), check_state(&options.folder));
    if let Err(error) = guards::refuse_missing_routes(&options.folder, &routes) {
        findings.need::<()>("routes", Err(error));
    }
    if let Ok(Some(status)) = record::read::<Status>(&options.folder)
        && let Some(error) = status.last_error()
    {
        // Some faults show only in a delivery, such as a row that the sink refuses.
        let fix = "Unless that is mended already, do as it says";
        findings.want("the last run", Err(Error::fatal(error).fix(fix)));
    }
    if let Some(ping) = &health.ping {
        findings.want("ping URL", ping.probe());
    }
    let mut source = examine_source(&options, &routes, health.max_lag, findings);
    let several = routes.len() > 1;
    for route in &mut routes {
        findings.prefix = if several { format!("route {}: ", route.name) } else { String::new() };
        examine_route(&options, route, source.as_mut(), findings);
    }
    let (failures, warnings) =
        (units::count(findings.failures, "failure"), units::count(findings.warnings, "warning"));
    say(format!(
        "{failures}, {warnings}: `walstep run` {}.",
        if findings.failures == 0 { "can work" } else { "cannot work yet" }
    ));
    Ok(exit_code(findings.failures == 0))
}

/// Gives what it takes to look further, if the source could be streamed from.
fn examine_source(
    options: &Options,
    routes: &[RouteConfig],
    max_lag: u64,
    findings: &mut Findings,
) -> Option<(History, Client)> {
    let source = &options.source;
    let connected = source.sql().and_then(|mut sql| {
        Ok((server::Facts::read(&mut sql, &source.info.application_name)?, sql))
    });
    let (facts, mut sql) = findings.need(&format!("source {}", source.info), connected)?;
    findings.need("wal_level", facts.check_wal_level());
    findings.want("max_slot_wal_keep_size", facts.check_wal_limit());
    findings.want("synchronous_standby_names", facts.check_synchronous_standby());
    findings.want("free slots and senders", facts.check_room());
    let running = lock::holder(&options.folder).is_ok_and(|holder| holder.is_some());
    let link = match Link::connect(&source.info, source.timeout)
        .map_err(|error| facts.advise_on_login(error))
    {
        // The running instance may have the last sender.
        Err(error) if running && error.sqlstate() == Some(&SqlState::TOO_MANY_CONNECTIONS) => None,
        outcome => findings.need("replication login", outcome),
    };

    let slot =
        findings.need(&format!("slot {}", source.slot), slot::require(&mut sql, &source.slot));
    if let Some(slot) = &slot {
        if !running {
            findings.need("no other reader", slot::await_free(&mut sql, &source.slot));
        }
        if slot.failover {
            findings.want("failover", facts.check_standbys_keep_up());
        }
        let lag = format!(
            "{} of WAL is unacknowledged, more than --max-lag",
            units::size(slot.lag_bytes)
        );
        let fix = "Run walstep, or if this stream is over, `walstep drop --yes`";
        findings.want(
            "lag",
            if slot.lag_bytes > max_lag { Err(Error::fatal(lag).fix(fix)) } else { Ok(()) },
        );
    }
    let name = &source.publication;
    let found = publication::require(&mut sql, name)
        .and_then(|found| Ok((found, publication::tables(&mut sql, name)?)));
    let (publication, tables) = findings.need(&format!("publication {name}"), found)?;
    let none =
        || Error::fatal("the publication has none").fix("Add one with `walstep init --table NAME`");
    findings.want(
        &units::count(tables.len() as u64, "published table"),
        if tables.is_empty() && routes.iter().all(|route| route.choice.outbox.is_none()) {
            Err(none())
        } else {
            Ok(())
        },
    );
    let names: Vec<Name> = tables.iter().map(|table| table.name.clone()).collect();
    findings.want("partitions", publication::check_partitions(&mut sql, &names));
    if publication.needs_identity {
        findings.want("replica identities", publication::check_identities(&mut sql, name, &names));
    }
    let readable = tables.iter().try_for_each(|table| snapshot::lock(source, &mut sql, table));
    match routes.iter().all(|route| route.kind.takes_events()) {
        true => findings.want("reading the tables, for snapshots", readable),
        false => drop(findings.need("reading the tables", readable)),
    }
    let history = History::read(&mut link?, slot?.confirmed?);
    Some((history.map_or_else(|error| findings.need("timelines", Err(error)), Some)?, sql))
}

fn examine_route(
    options: &Options,
    route: &mut RouteConfig,
    source: Option<&mut (History, Client)>,
    findings: &mut Findings,
) {
    let saved = record::read::<Position>(&route.folder)
        .unwrap_or_else(|error| findings.need("saved position", Err(error)));
    if let Some(Err(error)) = saved.as_ref().map(|it| guards::refuse_forgotten_sink(route, it)) {
        findings.need::<()>("sink", Err(error));
    }
    if let Target::Events(events) = &route.target
        && let Some(path) = &events.dead_letter
    {
        findings.need("dead-letter file", check_writable(path));
    }
    let destination = route.target.describe();
    let Some((history, sql)) = source else {
        let checked = match &mut route.target {
            Target::Events(events) => events.sink.check(None),
            Target::Copy(copy) => copy.check(None),
        };
        return drop(findings.need(&destination, checked));
    };
    let Source { slot, publication, .. } = &options.source;
    let first_tag = || first_tag(history.origin.system_id, slot, &route.name);
    let tag = saved.as_ref().map_or_else(first_tag, |saved| saved.tag);
    let stream = Stream { origin: history.origin.clone(), slot: slot.clone(), tag };
    let checked = match &mut route.target {
        Target::Events(events) => events.sink.check(Some(&stream)),
        Target::Copy(copy) => {
            SourceTables::of(sql, publication, history.slot, None, Reload::Nothing)
                .and_then(|tables| copy.check(Some((&stream, &tables))))
        }
    };
    let stored = findings.need(&destination, checked);
    if let (Some(_), Target::Events(events)) = (&stored, &mut route.target) {
        events.sink.warnings().into_iter().for_each(|it| findings.want(&destination, Err(it)));
    }
    let stored = stored.unwrap_or(Stored::Nothing);
    // A running instance has passed this check, and moves the positions while we read them.
    if lock::holder(&options.folder).is_ok_and(|holder| holder.is_none()) {
        let resumed = continuity::resume(history, tag, saved.as_ref(), &stored, &route.accept_gap);
        findings.need("no gap", resumed);
    }
}

fn check_state(folder: &Path) -> Result<()> {
    const SOME_ROOM: u128 = 1 << 20;
    let nearest = folder.ancestors().find(|path| path.exists()).unwrap_or(Path::new("."));
    let elsewhere =
        |error: Error| error.fix("Mend that, or choose another folder with --state-dir");
    if !nearest.is_dir() {
        return Err(elsewhere(Error::fatal(format!("{} is not a folder", nearest.display()))));
    }
    for name in ["lock", "position"] {
        check_writable(&nearest.join(name)).map_err(elsewhere)?;
    }
    if free_bytes(nearest).is_some_and(|free| free < SOME_ROOM) {
        return Err(Error::fatal("its disk is full").fix("Free some space there"));
    }
    Ok(())
}

fn free_bytes(folder: &Path) -> Option<u128> {
    let stats = nix::sys::statvfs::statvfs(folder).ok()?;
    Some(u128::from(stats.blocks_available()) * u128::from(stats.fragment_size()))
}

fn check_private(path: &Path) -> Result<()> {
    match path.metadata() {
        Ok(metadata) if metadata.permissions().mode() & 0o044 != 0 => Err(Error::fatal(format!(
            "other users can read {}, and any password in it",
            path.display()
        ))
        .fix(format!("chmod 600 {}", quote::shell_word(&path.to_string_lossy())))),
        _ => Ok(()),
    }
}
