//! Waits until a query can see a transaction that the stream has delivered.
//!
//! A commit reaches us before other sessions see it: a moment before, or for as long as the commit
//! waits for a synchronous standby.

use std::time::{Duration, Instant};

use super::xid_snapshot::XidSnapshot;
use super::{Source, server};
use crate::error::{Error, Result};
use crate::pg::client::{Client, field, parsed};
use crate::runtime::wait::wait_until;
use crate::runtime::{shutdown, units};

/// If walstep is the only standby and may be synchronous, a commit that is pending for this long is
/// taken to wait for walstep.
const SELF_WAIT_AFTER: Duration = Duration::from_millis(250);

/// Waits until `xid` is visible, and fails temporarily after `--timeout`. If the commit may be
/// waiting for walstep itself, this only warns.
pub fn wait_for_commit(sql: &mut Client, source: &Source, xid: u32) -> Result<()> {
    const SNAPSHOT: &str = "SELECT pg_current_snapshot()::text AS snapshot";
    const PENDING: &str = include_str!("../../sql/source/commit_is_pending.sql");
    let started = Instant::now();
    let may_go_on = || -> Result<bool> {
        shutdown::check()?;
        let xid_snapshot = parsed::<XidSnapshot>(&sql.row(SNAPSHOT, &[])?, "snapshot")?;
        if xid_snapshot.is_some_and(|xid_snapshot| xid_snapshot.sees(xid)) {
            return Ok(true);
        }
        let state = sql.row(PENDING, &[&xid.to_string(), &source.slot])?;
        // The transaction has just ended, or it is replayed from a file and is another cluster's.
        if !field::<bool>(&state, "is_pending")? {
            return Ok(true);
        }
        let waited = started.elapsed();
        let is_overdue = waited >= source.timeout;
        let is_alone = waited >= SELF_WAIT_AFTER && field(&state, "is_only_sender")?;
        if (is_overdue || is_alone) && !field::<bool>(&state, "another_is_synchronous")? {
            let facts = server::Facts::read(sql, &source.info.application_name)?;
            if let Err(risk) = facts.check_synchronous_standby() {
                log::warn!(
                    "transaction {xid} is not visible yet, so what is read from the source \
                     misses its changes: {risk}"
                );
                return Ok(true);
            }
        }
        if is_overdue {
            let timeout = units::duration(source.timeout);
            let cause = format!("transaction {xid} is still not visible after {timeout}");
            return Err(Error::temporary(cause).fix("Check the source's synchronous standbys"));
        }
        Ok(false)
    };
    // The closure enforces the timeout, since its last look may still let the caller go on.
    wait_until(Duration::MAX, may_go_on).map(drop)
}
