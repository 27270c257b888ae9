//! What a Relation message omits about a table's key, read from the catalog in few round trips.
//!
//! The server describes each table again on each link, so descriptions come in bursts. In a burst,
//! one query also reads the neighbouring tables. An answer is reused for each transaction that its
//! query could see.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::xid_snapshot::XidSnapshot;
use crate::error::Result;
use crate::pg::client::{Client, field, parsed};
use crate::protocol::pgoutput::Oid;
use crate::runtime::wait::wait_until;

/// Queries that follow each other within this time are a burst.
const BURST: Duration = Duration::from_secs(1);
/// How many tables a query in a burst reads to either side, in the order of their OIDs.
const NEIGHBOURS: i64 = 250;
/// How long an answer is reused. There must be a limit, since transaction ids wrap around.
const LIFETIME: Duration = Duration::from_secs(60);
/// How long to wait until a commit is visible. A commit that waits for a synchronous standby stays
/// invisible, and that standby might be walstep.
const LONGEST_WAIT: Duration = Duration::from_secs(1);

const HAS_ENDED: &str =
    "SELECT NOT EXISTS (SELECT FROM pg_locks WHERE transactionid::text = $1 AND granted)";

#[derive(Clone, Default)]
pub struct Identity {
    /// In the key's own order.
    pub primary_key: Vec<String>,
    /// The columns of the index that `REPLICA IDENTITY USING INDEX` names, in the index's order.
    pub index: Vec<String>,
    /// The columns of the replica identity that are generated, or outside a column list.
    pub perhaps_unsent: Vec<String>,
    /// The key is deferrable, in the table or in one of its partitions.
    pub deferrable_key: bool,
    /// Whether all partitions send whole old rows, if there are any.
    pub partitions_full: Option<bool>,
}

#[derive(Default)]
pub struct Identities {
    known: HashMap<Oid, (Identity, Arc<CatalogRead>)>,
    asked_at: Option<Instant>,
    /// The transaction that was last waited for.
    awaited: Option<u32>,
}

struct CatalogRead {
    at: Instant,
    /// The answer is reused for this transaction even if the snapshot does not see it.
    asked_for: u32,
    xid_snapshot: XidSnapshot,
}

impl Identities {
    /// The table's identity as transaction `xid` left it, or newer. Waits briefly until the catalog
    /// shows that transaction's DDL.
    pub fn of(&mut self, sql: &mut Client, table: Oid, xid: u32) -> Result<Identity> {
        let serves = |read: &CatalogRead| {
            read.at.elapsed() < LIFETIME && (read.asked_for == xid || read.xid_snapshot.sees(xid))
        };
        if !self.known.get(&table).is_some_and(|(_, answer)| serves(answer))
            && !self.ask(sql, table, xid)?
            && self.awaited.replace(xid) != Some(xid)
        {
            wait_until(LONGEST_WAIT, || sql.value(HAS_ENDED, &[&xid.to_string()]))?;
            self.ask(sql, table, xid)?;
        }
        Ok(self.known.get(&table).map(|(identity, _)| identity.clone()).unwrap_or_default())
    }

    /// Reads the catalog, and gives whether transaction `xid` had ended. The stream delivers a
    /// commit a moment before its transaction ends.
    fn ask(&mut self, sql: &mut Client, table: Oid, xid: u32) -> Result<bool> {
        let is_burst = self.asked_at.is_some_and(|at| at.elapsed() < BURST);
        let neighbours = if is_burst { NEIGHBOURS } else { 0 };
        let query = include_str!("../../sql/source/table_identity.sql");
        let rows = sql.query(query, &[&table, &neighbours, &xid.to_string()])?;
        let Some(first) = rows.first() else { return Ok(true) };
        let xid_snapshot: XidSnapshot = parsed(first, "snapshot")?.unwrap_or_default();
        let has_ended = xid_snapshot.sees(xid) && !field::<bool>(first, "running")?;
        let answer = Arc::new(CatalogRead { at: Instant::now(), asked_for: xid, xid_snapshot });
        for row in &rows {
            let identity = Identity {
                primary_key: field(row, "primary_key")?,
                index: field(row, "index")?,
                perhaps_unsent: field(row, "perhaps_unsent")?,
                deferrable_key: field(row, "deferrable_key")?,
                partitions_full: field(row, "partitions_full")?,
            };
            self.known.insert(field(row, "oid")?, (identity, answer.clone()));
        }
        self.asked_at = Some(answer.at);
        Ok(has_ended)
    }
}
