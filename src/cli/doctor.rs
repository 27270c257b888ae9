//! `doctor`: tries once what `run` would need, and changes nothing.
//!
//! It calls the very checks that `init` and `run` use, so its findings and their errors agree.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::ExitCode;

use super::{delivery, exit_code, say};
use crate::config::values::Settings;
use crate::error::{Error, Result, SqlState};
use crate::id::Tag;
use crate::lsn::Lsn;
use crate::model::table::Name;
use crate::pg::client::Client;
use crate::pg::quote;
use crate::pipeline::{Options, continuity};
use crate::sink::file::check_writable;
use crate::sink::{Reload, Sink, SinkKind, SourceTables, Stored, Stream};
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
}

impl Findings {
    /// Something without which `run` cannot work.
    fn need<T>(&mut self, subject: &str, outcome: Result<T>) -> Option<T> {
        self.failures += u64::from(outcome.is_err());
        show("FAIL", subject, outcome)
    }

    fn want(&mut self, subject: &str, outcome: Result<()>) {
        self.warnings += u64::from(outcome.is_err());
        show("warn", subject, outcome);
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
    let (options, mut sink) = delivery::build(settings, None)?;
    let findings = &mut Findings::default();
    if let Some(path) = &settings.config {
        findings.want("config file", check_private(path));
        findings.want("values in the config file", settings.check_comments());
    }
    let saved = findings
        .need(&format!("state folder {}", options.folder.display()), read_state(&options.folder))
        .flatten();
    if let Ok(Some(status)) = record::read::<Status>(&options.folder)
        && let Some(error) = status.last_error()
    {
        // Some faults show only in a delivery, such as a row that the sink refuses.
        let fix = "Unless that is mended already, do as it says";
        findings.want("the last run", Err(Error::fatal(error).fix(fix)));
    }
    if let Some(path) = &options.dead_letter {
        findings.need("dead-letter file", check_writable(path));
    }
    if let Some(ping) = &options.ping {
        findings.want("ping URL", ping.probe());
    }
    if let Err(error) = delivery::refuse_forgotten_sink(settings, saved.as_ref()) {
        findings.need::<()>("sink", Err(error));
    }
    match examine_source(&options, findings) {
        Some(source) => examine_stream(&options, source, sink.as_mut(), saved.as_ref(), findings),
        None => drop(findings.need(&sink.describe(), sink.check(None))),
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
fn examine_source(options: &Options, findings: &mut Findings) -> Option<(Link, Client, Lsn)> {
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
            if slot.lag_bytes > options.max_lag { Err(Error::fatal(lag).fix(fix)) } else { Ok(()) },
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
        if tables.is_empty() && options.outbox.is_none() { Err(none()) } else { Ok(()) },
    );
    let names: Vec<Name> = tables.iter().map(|table| table.name.clone()).collect();
    findings.want("partitions", publication::check_partitions(&mut sql, &names));
    if publication.needs_identity {
        findings.want("replica identities", publication::check_identities(&mut sql, name, &names));
    }
    let readable = tables.iter().try_for_each(|table| snapshot::lock(source, &mut sql, table));
    match options.sink {
        SinkKind::Copy => drop(findings.need("reading the tables", readable)),
        _ => findings.want("reading the tables, for snapshots", readable),
    }
    Some((link?, sql, slot?.confirmed?))
}

fn examine_stream(
    options: &Options,
    (mut link, mut sql, confirmed): (Link, Client, Lsn),
    sink: &mut dyn Sink,
    saved: Option<&Position>,
    findings: &mut Findings,
) {
    let Source { slot, publication, .. } = &options.source;
    let tag = saved.map_or_else(|| Tag::of(link.origin.system_id, slot), |saved| saved.tag);
    let stream = Stream { origin: link.origin.clone(), slot: slot.clone(), tag };
    let survey = SourceTables::of(&mut sql, publication, confirmed, None, Reload::Nothing);
    let held = findings
        .need(&sink.describe(), survey.and_then(|survey| sink.check(Some((&stream, &survey)))));
    // A running instance has passed this check, and moves the positions while we read them.
    if lock::holder(&options.folder).is_ok_and(|holder| holder.is_none()) {
        let held = held.unwrap_or(Stored::Nothing);
        findings.need(
            "no gap",
            continuity::resume(&mut link, confirmed, tag, saved, &held, options.accept_gap),
        );
    }
}

fn read_state(folder: &Path) -> Result<Option<Position>> {
    const SOME_ROOM: u64 = 1 << 20;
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
    record::read(folder)
}

fn free_bytes(folder: &Path) -> Option<u64> {
    use std::os::fd::AsRawFd;
    let (folder, mut stats) = (std::fs::File::open(folder).ok()?, std::mem::MaybeUninit::uninit());
    // SAFETY: the descriptor is open, and the call fills `stats` if it returns 0.
    let stats = unsafe {
        (libc::fstatvfs(folder.as_raw_fd(), stats.as_mut_ptr()) == 0)
            .then(|| stats.assume_init())?
    };
    (stats.f_bavail as u128 * stats.f_frsize as u128).try_into().ok()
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
