//! What `status` reports, as JSON or as text.

use serde::Serialize;

use crate::protocol::lsn::Lsn;
use crate::state::status::Load;

/// The JSON is a contract: fields may be added, and never changed.
#[derive(Default, Serialize)]
pub struct Report {
    pub healthy: bool,
    pub running: bool,
    pub pid: Option<i32>,
    pub command: Option<String>,
    pub slot: String,
    pub sink: Option<String>,
    pub confirmed_lsn: Option<Lsn>,
    pub lag_bytes: Option<u64>,
    pub lag_seconds: f64,
    pub behind_seconds: Option<u64>,
    pub retained_bytes: Option<u64>,
    pub last_delivery_at: Option<String>,
    pub dead_lettered: u64,
    pub last_error: Option<String>,
    pub problems: Vec<String>,
    pub routes: Vec<RouteReport>,
    pub loads: Vec<Load>,
    pub cutover: Option<CutoverReport>,
    #[serde(skip)]
    pub delivered_at: Option<i64>,
    #[serde(skip)]
    pub caught_up_at: Option<i64>,
}

/// A mirror has replaced the source.
#[derive(Serialize)]
pub struct CutoverReport {
    pub route: String,
    pub target: String,
    pub at: String,
}

#[derive(Serialize)]
pub struct RouteReport {
    pub name: String,
    pub sink: Option<String>,
    pub delivered_lsn: Option<Lsn>,
    pub lag_bytes: Option<u64>,
    pub dead_lettered: u64,
    pub last_error: Option<String>,
    pub verified_at: Option<String>,
    #[serde(skip)]
    pub verified_since: Option<i64>,
    #[serde(skip)]
    pub delivered_at: Option<i64>,
    #[serde(skip)]
    pub needs_person: bool,
    #[serde(skip)]
    /// The route gets no events until the command that holds the lock, such as `snapshot`, ends.
    pub is_waiting: bool,
}
