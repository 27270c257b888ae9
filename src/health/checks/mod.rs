//! The list of health checks. A new check is a row here, with a function in this folder if it
//! is longer than a line.
//!
//! Most checks call the code that `init` and `run` use, so that findings and errors agree. No check
//! depends on another having run, and a check changes nothing unless its caller holds the lock.

mod cutover;
mod process;
pub mod routes;
mod server;
mod state;
mod suspects;
mod tables;

use super::check::Frequency::{Poll, Tick};
use super::check::Grade::{Advice, Loss, Needed, Risk, Trouble, Vital};
use super::check::{Check, Finding, failures, outcome};
use super::evidence::{Evidence, SelectedRoute};
use crate::error::Error;
use crate::runtime::units;

/// The subject of the check whose alert is sent at once, even after another alert.
pub const SLOT_AT_RISK: &str = "room for the slot's WAL";

/// The subject of the check that fails if the state folder belongs to another stream.
pub const FOLDER_SOURCE: &str = "the state folder's source";

/// The subject of the check that repeats recorded errors, which other checks may find again.
pub const LAST_RUN: &str = "the last run";

const DELIVERY: Check = Check::stream(Vital, "delivery", state::delivery).every(Tick);

/// Every check, in the order in which its findings are printed. The order has no other effect.
#[rustfmt::skip]
pub static CHECKS: &[Check] = &[
    Check::stream(Vital, FOLDER_SOURCE, process::folder_source),
    Check::stream(Vital, "the running process's source", process::holder_source),
    Check::stream(Vital, "the last run's source", process::same_server),
    Check::stream(Vital, "settings", process::settings),
    Check::stream(Trouble, "settings in force", process::settings_in_force).every(Tick),
    Check::stream(Vital, "state folder", |it| outcome(state::check_folder(it.folder))).every(Poll)
        .titled(|it| format!("state folder {}", it.folder.display())),
    Check::stream(Vital, "state folder", state::readable),
    Check::stream(Needed, "routes",
        |it| failures(routes::refuse_missing_routes(it.folder, it.routes).err())),
    Check::stream(Vital, "cutover", cutover::unfinished).every(Poll),
    Check::stream(Vital, "the old server", cutover::later_writes),
    DELIVERY,
    Check::stream(Trouble, "the next run", process::next_run),
    Check::stream(Trouble, "heartbeat", process::heartbeat),
    Check::stream(Trouble, "waiting routes", process::waiting_routes),
    Check::stream(Trouble, "snapshots", state::unfinished_snapshots).every(Poll),
    Check::stream(Trouble, "loads", state::loads).every(Tick),
    Check::stream(Trouble, "a mirror's objects", state::unfollowed_objects).every(Tick),
    Check::stream(Trouble, "comparisons", state::comparisons).every(Poll),
    Check::stream(Trouble, "delay", state::delay).every(Tick),
    Check::stream(Advice, LAST_RUN, state::last_errors),
    Check::stream(Advice, "pace", |it| failures(it.status.slow.values().map(Error::temporary))),

    Check::stream(Vital, "source", |it| outcome(it.connection())).every(Poll)
        .worded_by(server::unusable).titled(|it| format!("source {}", it.source.info)),
    Check::stream(Needed, "wal_level",
        |it| outcome(it.try_facts()?.and_then(|facts| facts.check_wal_level()))),
    Check::stream(Advice, "max_slot_wal_keep_size", |it| outcome(it.facts()?.check_wal_limit())),
    Check::stream(Advice, "synchronous_standby_names",
        |it| outcome(it.facts()?.check_synchronous_standby())),
    Check::stream(Advice, "free slots and senders", |it| outcome(it.facts()?.check_room())),
    Check::stream(Needed, "replication login", server::replication_login),
    Check::stream(Vital, "slot", |it| outcome(it.try_slot()?)).every(Poll)
        .worded_by(server::unusable).titled(|it| format!("slot {}", it.source.slot)),
    Check::stream(Vital, "the slot's position", process::no_gap),
    Check::stream(Needed, "no other reader", server::no_other_reader),
    Check::stream(Advice, "failover", server::failover),
    Check::stream(Trouble, "synchronized standbys", server::awaited_standbys).every(Poll),
    Check::stream(Trouble, "lag", server::lag).every(Poll),
    Check::stream(Trouble, SLOT_AT_RISK, server::room_for_wal).every(Poll),

    Check::stream(Needed, "publication", |it| outcome(it.try_published()?))
        .titled(|it| format!("publication {}", it.source.publication)),
    Check::stream(Advice, "published tables", tables::not_empty)
        .titled(|it| units::count(it.table_count() as u64, "published table")),
    Check::stream(Risk, "noting the tables", |it| outcome(it.save_followed_tables()?)).every(Poll),
    Check::stream(Loss, "followed tables", tables::followed).every(Poll),
    Check::stream(Loss, "columns hidden on suspicion", suspects::unanswered).every(Poll),
    Check::stream(Trouble, "tables that were asked for", tables::asked_for),
    Check::stream(Trouble, "unlogged and foreign tables", tables::logged),
    Check::stream(Advice, "pg_repack", |it| failures(it.published()?.check_repack(it.sql()?).err())),
    Check::stream(Risk, "old rows of partitions", tables::old_rows),
    Check::stream(Risk, "keys", tables::keys),
    Check::stream(Trouble, "replica identities", tables::identities),
    Check::stream(Advice, "reading the tables, for snapshots", |it| tables::readable(it, false)),
    Check::stream(Needed, "reading the tables", |it| tables::readable(it, true)),
    Check::stream(Needed, "timelines", |it| failures(it.try_history()?.err())),

    Check::route(Needed, "sink", routes::sink_is_remembered),
    Check::route(Needed, "dead-letter file", routes::dead_letter_file),
    Check::route(Needed, "templates, lookups and excluded columns",
        |it| outcome(it.try_references()?)),
    Check::route(Advice, "names in templates",
        |it| failures(it.try_references()?.ok()?.warnings.clone())),
    Check::route(Advice, "large values in templates",
        |it| failures(it.try_references()?.ok()?.advice.clone())),
    Check::route(Needed, "destination", |it| outcome(it.try_stored()?)).titled(routes::describe),
    Check::route(Advice, "destination", routes::sink_warnings).titled(routes::describe),
    Check::route(Needed, "no gap", routes::no_gap),
];

/// Wraps an error that no check can see as a finding: why a `run` was refused, or was cut short.
pub fn process_failure(error: Error) -> Finding {
    Finding { check: &DELIVERY, title: DELIVERY.subject.to_owned(), outcome: Err(error) }
}

/// Runs the stream's checks that concern the caller.
pub fn of_stream(evidence: &mut Evidence<'_>) -> impl Iterator<Item = Finding> {
    let caller = evidence.caller;
    let checks = CHECKS.iter().filter(move |check| !check.is_per_route && check.concerns(caller));
    checks.flat_map(|check| check.run(evidence))
}

/// Runs the checks of the route with this index in `evidence.routes`.
pub fn of_route(evidence: &mut Evidence<'_>, index: usize) -> impl Iterator<Item = Finding> {
    evidence.selected = SelectedRoute { index, ..SelectedRoute::default() };
    CHECKS.iter().filter(|check| check.is_per_route).flat_map(|check| check.run(evidence))
}
