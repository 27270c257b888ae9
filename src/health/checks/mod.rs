//! The list of health checks. A new check is a function in this folder, and a row here.
//!
//! Most checks call the code that `init` and `run` use, so that findings and errors agree. No check
//! depends on another having run, and a check changes nothing unless its caller holds the lock.

mod process;
pub mod routes;
mod server;
mod state;
mod suspects;
mod tables;

use super::check::Frequency::{Poll, Tick};
use super::check::Grade::{Advice, Loss, Needed, Risk, Trouble, Vital};
use super::check::{Check, Finding};
use super::evidence::Evidence;
use crate::error::Error;
use crate::runtime::units;

/// The subject of the check whose alert is sent at once, even after another alert.
pub const SLOT_AT_RISK: &str = "room for the slot's WAL";

/// The subject of the check that fails if the state folder belongs to another stream.
pub const FOLDER_SOURCE: &str = "the state folder's source";

const DELIVERY: Check = Check::stream(Vital, "delivery", state::delivery).every(Tick);

/// The order is only that of the output.
#[rustfmt::skip]
pub static CHECKS: &[Check] = &[
    Check::stream(Vital, FOLDER_SOURCE, process::folder_source),
    Check::stream(Vital, "the running process's source", process::holder_source),
    Check::stream(Vital, "the last run's source", process::same_server),
    Check::stream(Vital, "settings", process::settings),
    Check::stream(Vital, "state folder", state::writable).every(Poll)
        .titled(|it| format!("state folder {}", it.folder.display())),
    Check::stream(Vital, "state folder", state::readable),
    Check::stream(Needed, "routes", routes::all_configured),
    DELIVERY,
    Check::stream(Trouble, "the next run", process::next_run),
    Check::stream(Trouble, "heartbeat", process::reporting),
    Check::stream(Trouble, "held routes", process::held_routes),
    Check::stream(Trouble, "snapshots", state::unfinished_snapshots).every(Poll),
    Check::stream(Trouble, "loads", state::loads).every(Tick),
    Check::stream(Trouble, "delay", state::delay).every(Tick),
    Check::stream(Advice, "the last run", state::last_errors),
    Check::stream(Advice, "pace", state::slow_routes),

    Check::stream(Vital, "source", server::connection).every(Poll).worded_by(server::unusable)
        .titled(|it| format!("source {}", it.source.info)),
    Check::stream(Needed, "wal_level", server::wal_level),
    Check::stream(Advice, "max_slot_wal_keep_size", server::wal_limit),
    Check::stream(Advice, "synchronous_standby_names", server::synchronous_standby),
    Check::stream(Advice, "free slots and senders", server::room),
    Check::stream(Needed, "replication login", server::replication_login),
    Check::stream(Vital, "slot", server::slot).every(Poll).worded_by(server::unusable)
        .titled(|it| format!("slot {}", it.source.slot)),
    Check::stream(Vital, "the slot's position", process::continuous),
    Check::stream(Needed, "no other reader", server::no_other_reader),
    Check::stream(Advice, "failover", server::failover),
    Check::stream(Trouble, "synchronized standbys", server::standbys).every(Poll),
    Check::stream(Trouble, "lag", server::lag).every(Poll),
    Check::stream(Trouble, SLOT_AT_RISK, server::room_for_wal).every(Poll),

    Check::stream(Needed, "publication", tables::publication)
        .titled(|it| format!("publication {}", it.source.publication)),
    Check::stream(Advice, "published tables", tables::any)
        .titled(|it| units::count(it.table_count() as u64, "published table")),
    Check::stream(Risk, "noting the tables", tables::remembered).every(Poll),
    Check::stream(Loss, "followed tables", tables::followed).every(Poll),
    Check::stream(Loss, "columns hidden on suspicion", suspects::unanswered).every(Poll),
    Check::stream(Trouble, "tables that were asked for", tables::asked_for),
    Check::stream(Trouble, "unlogged and foreign tables", tables::logged),
    Check::stream(Advice, "pg_repack", tables::repack),
    Check::stream(Risk, "old rows of partitions", tables::old_rows),
    Check::stream(Risk, "keys", tables::keys),
    Check::stream(Trouble, "replica identities", tables::identities),
    Check::stream(Advice, "reading the tables, for snapshots", tables::readable_for_snapshots),
    Check::stream(Needed, "reading the tables", tables::readable_for_a_copy),
    Check::stream(Needed, "timelines", server::timelines),

    Check::route(Needed, "sink", routes::sink_is_remembered),
    Check::route(Needed, "dead-letter file", routes::dead_letter_file),
    Check::route(Needed, "templates, lookups and excluded columns", routes::references),
    Check::route(Advice, "names in templates", routes::names_in_templates),
    Check::route(Advice, "large values in templates", routes::large_values),
    Check::route(Needed, "destination", routes::destination).titled(routes::describe),
    Check::route(Advice, "destination", routes::sink_warnings).titled(routes::describe),
    Check::route(Needed, "no gap", routes::no_gap),
];

/// A finding for what no check can see: why a `run` was refused, or was cut short.
pub fn process_failure(error: Error) -> Finding {
    Finding { check: &DELIVERY, title: DELIVERY.subject.to_owned(), outcome: Err(error) }
}

/// Runs the stream's checks that concern the caller, each when the iterator reaches it.
pub fn of_stream(evidence: &mut Evidence<'_>) -> impl Iterator<Item = Finding> {
    let caller = evidence.caller;
    let checks = CHECKS.iter().filter(move |check| !check.is_per_route && check.concerns(caller));
    checks.flat_map(|check| check.run(evidence))
}

/// Runs the checks of the route with this index in `evidence.routes`.
pub fn of_route(evidence: &mut Evidence<'_>, index: usize) -> impl Iterator<Item = Finding> {
    evidence.select_route(index);
    CHECKS.iter().filter(|check| check.is_per_route).flat_map(|check| check.run(evidence))
}
