//! Looking at, creating and dropping replication slots.

use std::time::{Duration, Instant};

use serde::Deserialize;

use super::Source;
use super::link::{self, Link};
use crate::error::{Error, Result, SqlState};
use crate::pg::client::{Client, parsed};
use crate::pg::quote;
use crate::protocol::lsn::Lsn;
use crate::protocol::malformed;
use crate::protocol::pgoutput::{Message, Relation};
use crate::runtime::wait::poll_until;
use crate::runtime::{shutdown, units};
use crate::state::selection::Selection;

#[derive(Deserialize)]
pub struct Slot {
    /// What kind of slot this is, unless it is a pgoutput slot of this database.
    other_kind: Option<String>,
    /// The server has given the slot up, and it can never be read again.
    pub lost: bool,
    /// The server's word for why the slot is lost, from Postgres 17 on.
    invalidation_reason: Option<String>,
    /// The slots of the disconnected standbys that this slot must wait for.
    awaited_standbys: Option<String>,
    pub failover: bool,
    pub active_pid: Option<i32>,
    /// `None` while the slot is being created.
    pub confirmed: Option<Lsn>,
    pub lag_bytes: u64,
    pub retained_bytes: u64,
    /// How much more WAL may be written before the slot can be lost. `None` is no limit.
    pub safe_bytes: Option<u64>,
}

impl Slot {
    /// Where the source's WAL ended when the slot was looked at.
    pub fn wal_end(&self) -> Option<Lsn> {
        Some(Lsn(self.confirmed?.0 + self.lag_bytes))
    }

    fn why_lost(&self) -> String {
        let cause = match self.invalidation_reason.as_deref() {
            None | Some("wal_removed") => "the server has removed WAL that it needs",
            Some("rows_removed") => {
                "the primary has removed catalog rows that it needs, which hot_standby_feedback \
                 prevents"
            }
            Some("wal_level_insufficient") => "the primary's wal_level fell below logical",
            Some("idle_timeout") => "it went unused for longer than idle_replication_slot_timeout",
            Some(_) => "the server has invalidated it",
        };
        match &self.invalidation_reason {
            Some(reason) => format!("{cause} (invalidation_reason {reason})"),
            None => cause.to_owned(),
        }
    }

    /// A failover slot sends nothing that the standbys in `synchronized_standby_slots` lack.
    pub fn check_standbys(&self) -> Result<()> {
        let Some(slots) = &self.awaited_standbys else { return Ok(()) };
        Err(Error::temporary(format!(
            "the source holds changes back for a standby that is not connected: \
             synchronized_standby_slots names {slots}"
        ))
        .fix(link::AWAITED_STANDBY))
    }
}

/// The whole cluster shares slot names, so a slot of another database or plugin is an error.
pub fn find(sql: &mut Client, name: &str) -> Result<Option<Slot>> {
    let slot: Option<Slot> =
        sql.json_rows(include_str!("../../sql/source/slot.sql"), &[&name])?.pop();
    if let Some(Slot { other_kind: Some(description), .. }) = &slot {
        return Err(Error::fatal(format!("the name {name} is taken by a {description}"))
            .fix("Check the database in --source, or choose another name with --slot"));
    }
    Ok(slot)
}

/// The slot, if it can be streamed from.
pub fn require(sql: &mut Client, name: &str) -> Result<Slot> {
    match find(sql, name)? {
        None => Err(Error::fatal(format!("the replication slot {name} does not exist")).fix(
            "Create the slot with `walstep init --table NAME`, or with no --table if the \
             publication exists",
        )),
        Some(slot) if slot.lost => Err(Error::fatal(format!(
            "the replication slot {name} is lost: {}, so some changes can never be delivered",
            slot.why_lost()
        ))
        .fix("Replace the slot with `walstep init`; the next run says how to accept the gap")),
        Some(slot) => Ok(slot),
    }
}

/// The slot's position, once nobody is reading it. A walsender takes a moment to notice that its
/// client has gone, which is not worth a warning.
pub fn await_free(sql: &mut Client, name: &str) -> Result<Lsn> {
    let mut reader = None;
    let free = poll_until(Duration::from_secs(1), || {
        shutdown::check()?;
        let Slot { active_pid, confirmed, .. } = require(sql, name)?;
        reader = active_pid;
        Ok::<_, Error>(confirmed.filter(|_| active_pid.is_none()))
    })?;
    free.ok_or_else(|| {
        let user = reader.map_or(String::new(), |pid| format!(" by the server's process {pid}"));
        Error::temporary(format!("the slot {name} is in use{user}"))
            .fix("Unless that is a lost connection of ours, give each consumer its own --slot")
    })
}

/// A replication connection (`link`), an SQL connection to the same server, and the slot to read.
pub struct SlotLink {
    pub link: Link,
    pub sql: Client,
    pub slot: String,
    /// The slot's position when we connected.
    pub confirmed: Lsn,
}

impl SlotLink {
    /// Connects to a temporary copy of the slot, which can be made while the slot is in use. The
    /// server drops the copy when the link ends, in whatever way.
    pub fn to_a_copy(source: &Source) -> Result<Self> {
        let (mut link, mut sql) = source.connect()?;
        require(&mut sql, &source.slot)?;
        let slot = format!("walstep_tail_{}", link.pid);
        let [original, copy] = [&source.slot, &slot].map(|name| quote::literal(name));
        let command =
            format!("SELECT lsn FROM pg_copy_logical_replication_slot({original}, {copy}, true)");
        let row = link.run_within(&command, source.timeout);
        let row = row.map_err(|error| advise_on_limit(error.context("cannot copy the slot")))?;
        let confirmed = link::parse(row.first().map_or("", String::as_str))?;
        // A running instance may have moved the slot since the link asked where the WAL ends.
        link.flushed = link.flushed.max(confirmed);
        Ok(SlotLink { link, sql, slot, confirmed })
    }

    /// Starts the stream. Another reader could move the slot until then, so that is checked last.
    pub fn start(&mut self, selection: &Selection, from: Lsn) -> Result<()> {
        let Selection { publication, outboxes } = selection;
        self.link.start(&self.slot, publication, from, !outboxes.is_empty())?;
        // A temporary slot is gone if the stream has failed already, and the link then says why.
        if find(&mut self.sql, &self.slot)?.and_then(|slot| slot.confirmed) > Some(self.confirmed) {
            return Err(Error::temporary("the slot moved while we were connecting"));
        }
        Ok(())
    }
}

pub fn remove(sql: &mut Client, name: &str) -> Result<()> {
    let dropped = sql.query("SELECT pg_drop_replication_slot($1)::text", &[&name]);
    dropped.map(drop).map_err(|error| error.context(format!("cannot drop the slot {name}")))
}

pub fn create(source: &Source, link: &mut Link, sql: &mut Client, failover: bool) -> Result<Lsn> {
    // Postgres 14 knows only the older syntax, and failover exists only in the newer.
    let options =
        if failover { "(SNAPSHOT 'nothing', FAILOVER true)" } else { "NOEXPORT_SNAPSHOT" };
    let definition = format!("{} LOGICAL pgoutput {options}", quote::identifier(&source.slot));
    Ok(create_and_wait(source, link, sql, &definition, &mut |_| Ok(()))?.0)
}

pub fn enable_failover(source: &Source, link: &mut Link, slot: &Slot) -> Result<()> {
    if slot.active_pid.is_some() {
        return Err(Error::fatal("the slot cannot be altered while it is in use")
            .fix("Run `walstep stop`, then repeat this command"));
    }
    let command =
        format!("ALTER_REPLICATION_SLOT {} (FAILOVER true)", quote::identifier(&source.slot));
    link.run_within(&command, source.timeout).map(drop)
}

pub struct ExportedSnapshot {
    pub name: String,
    /// The snapshot shows the database at this point of the stream.
    pub point: Lsn,
    /// Every transaction that commits after `point` wrote all its changes after this position.
    pub restart_lsn: Lsn,
}

/// The snapshot lasts until the link's next command, and its slot as long as the link. `waiting` is
/// told now and then what the server waits for, and may end the wait.
pub fn export_snapshot(
    source: &Source,
    link: &mut Link,
    sql: &mut Client,
    waiting: &mut dyn FnMut(&str) -> Result<()>,
) -> Result<ExportedSnapshot> {
    let slot = snapshot_slot(link);
    let definition = format!("{slot} TEMPORARY LOGICAL pgoutput EXPORT_SNAPSHOT");
    let (point, name) = create_and_wait(source, link, sql, &definition, waiting)?;
    let query = "SELECT restart_lsn::text FROM pg_replication_slots WHERE slot_name = $1";
    let row = sql.optional_row(query, &[&slot])?;
    let restart_lsn = row.map(|row| parsed(&row, "restart_lsn")).transpose()?.flatten();
    let restart_lsn = restart_lsn
        .ok_or_else(|| Error::temporary("the server dropped the snapshot's temporary slot"))?;
    Ok(ExportedSnapshot { name, point, restart_lsn })
}

/// Frees the snapshot's slot now. The end of the link would free it too late for the next snapshot.
pub fn release_snapshot(source: &Source, link: &mut Link) -> Result<()> {
    let command = format!("DROP_REPLICATION_SLOT {}", snapshot_slot(link));
    link.run_within(&command, source.timeout).map(drop)
}

fn snapshot_slot(link: &Link) -> String {
    format!("walstep_snapshot_{}", link.pid)
}

/// Creates a slot, and gives its position and its snapshot's name. The server waits silently for
/// every write transaction that is open in the cluster, so we name the transactions in a warning.
fn create_and_wait(
    source: &Source,
    link: &mut Link,
    sql: &mut Client,
    definition: &str,
    waiting: &mut dyn FnMut(&str) -> Result<()>,
) -> Result<(Lsn, String)> {
    const WARN_AFTER: Duration = Duration::from_secs(2);
    let pid = link.pid;
    let mut since = Instant::now();
    let mut warned = false;
    let mut waiting_for = Vec::new();
    let command = format!("CREATE_REPLICATION_SLOT {definition}");
    let answer = link.run(&command, Duration::from_millis(250), || {
        shutdown::check()?;
        let blockers: Vec<String> =
            sql.column(include_str!("../../sql/source/blockers.sql"), &[&pid])?;
        let pids: Vec<_> =
            blockers.iter().map(|text| text.split(',').next().map(str::to_owned)).collect();
        if pids != waiting_for {
            waiting_for = pids;
            since = Instant::now();
            warned = false;
        }
        let blockers =
            if blockers.is_empty() { "the server".to_owned() } else { blockers.join("; ") };
        if since.elapsed() > source.stall_limit() {
            let waited = units::duration(source.stall_limit());
            return Err(Error::temporary(format!(
                "creating a slot waited {waited} for {blockers}"
            ))
            .fix("Commit or end that transaction"));
        }
        if !warned && since.elapsed() > WARN_AFTER.min(source.timeout) {
            warned = true;
            log::warn!("creating a slot waits for open write transactions to end: {blockers}");
        }
        waiting(&blockers)
    });
    let row = answer.map_err(|error| {
        // A waiting walsender does not notice that we have gone, and would finish the slot later.
        let _ = sql.query("SELECT pg_cancel_backend($1)", &[&pid]);
        advise_on_limit(error)
    })?;
    match row.as_slice() {
        [_name, point, snapshot, ..] => Ok((link::parse(point)?, snapshot.clone())),
        _ => Err(malformed("no position for the new slot")),
    }
}

fn advise_on_limit(error: Error) -> Error {
    let fix = "Drop an unused slot, or raise max_replication_slots";
    error.fix_if(SqlState::CONFIGURATION_LIMIT_EXCEEDED, fix)
}

/// The Relation messages at the start of the slot's backlog. Fails while the slot is being read.
pub fn peek_at_relations(source: &Source, sql: &mut Client) -> Result<Vec<Relation>> {
    let query = include_str!("../../sql/source/relations_in_backlog.sql");
    let messages = sql.column::<Vec<u8>>(query, &[&source.slot, &source.publication])?;
    let relation = |message: &Vec<u8>| match Message::parse(message) {
        Ok(Message::Relation(relation)) => Some(relation),
        _ => None,
    };
    Ok(messages.iter().filter_map(relation).collect())
}
