//! The database that we follow.

pub mod assembler;
pub mod backfill;
pub mod catalog;
pub mod chunks;
pub mod condition;
pub mod followed;
mod identities;
pub mod later_writes;
pub mod link;
pub mod lookup;
pub mod migration_names;
mod partitions;
pub mod present_table;
pub mod publication;
pub mod published;
pub mod restriction_guard;
pub mod row_snapshot;
pub mod rows;
pub mod server;
pub mod sink_note;
pub mod slot;
pub mod snapshot;
pub mod table_checks;
pub mod type_versions;
pub mod unchanged;
pub mod visibility;
pub mod xid_snapshot;

use std::time::Duration;

use crate::error::Result;
use crate::pg::client::Client;
use crate::pg::conninfo::ConnInfo;
use crate::runtime::together;
use crate::runtime::watchdog::LONG;
use link::Link;

const QUERY: &str = "a query on the source";

#[derive(Clone)]
pub struct Source {
    pub info: ConnInfo,
    pub slot: String,
    pub publication: String,
    pub timeout: Duration,
}

impl Source {
    pub fn sql(&self) -> Result<Client> {
        Client::connect(&self.info, self.timeout, QUERY)
    }

    /// A replication link, and an ordinary connection to the same server.
    pub fn connect(&self) -> Result<(Link, Client)> {
        let Source { info, timeout, .. } = self;
        if info.servers.len() > 1 {
            let link = Link::connect(info, *timeout)?;
            let sql = Client::connect(&info.only(&link.server), *timeout, QUERY)?;
            return Ok((link, sql));
        }
        // The session gets no settings until the link has shown that no pooler is in the way.
        let (link, sql) = together::run(
            || Link::connect(info, *timeout),
            || Client::connect_pooled(info, *timeout, QUERY),
        )?;
        Ok((link?, sql?.with_own_session()?))
    }

    /// How long slow work, such as reading a table or creating a slot, may go without progress.
    pub fn stall_limit(&self) -> Duration {
        self.timeout * LONG
    }
}
