//! Asks the source whether anything is writing to it, and how far it has been written.

use std::time::Duration;

use super::item::Item;
use crate::error::{Error, Result};
use crate::pg::client::{Client, parsed};
use crate::protocol::lsn::Lsn;
use crate::runtime::shutdown;
use crate::runtime::wait::wait_until;

/// Every transaction that has committed so far ends at or before this, and the stream will reach it.
pub fn wal_end(source: &mut Client) -> Result<Lsn> {
    let row = source.row(include_str!("../../../sql/copy/cutover/wal_end.sql"), &[])?;
    parsed(&row, "lsn")?.ok_or_else(|| Error::fatal("the source does not say where its WAL ends"))
}

/// The write transactions that are still open after `patience`.
pub fn open(source: &mut Client, patience: Duration) -> Result<Vec<String>> {
    let mut open = Vec::new();
    wait_until(patience, || {
        open = source.column(include_str!("../../../sql/copy/cutover/open_writes.sql"), &[])?;
        if open.is_empty() || patience.is_zero() {
            Ok(true)
        } else {
            shutdown::check().map(|()| false)
        }
    })?;
    Ok(open)
}

/// After a cutover: waits until the slot holds every commit so far, and gives the write transactions
/// that are still open.
pub fn await_flush(source: &mut Client, patience: Duration) -> Result<Vec<String>> {
    const IS_FLUSHED: &str = "SELECT CASE WHEN pg_is_in_recovery() THEN true \
                              ELSE pg_current_wal_flush_lsn() >= $1::pg_lsn END";
    let open = open(source, Duration::ZERO)?;
    let end = wal_end(source)?.to_string();
    wait_until(patience, || source.value(IS_FLUSHED, &[&end])).map(|_| open)
}

/// `signs` are those that writes have not stopped.
pub fn judge(signs: Vec<String>) -> Item {
    let bad = "writes still arrive at the source. Stop every writer, and run this again";
    Item::judge("writes", signs, "none arrive at the source".into(), bad)
}
