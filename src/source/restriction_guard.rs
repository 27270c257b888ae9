//! Keeps out of the stream what a table's column list or row filter was meant to keep out, when a
//! migration has swapped the table and published the new one without them.
//!
//! The stream stops before the table's first change. Once the publication is repaired, the changes
//! that the table had by then are dropped, since the WAL still gives them whole.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::published::Published;
use crate::error::{Error, Result};
use crate::model::table::{Name, Table};
use crate::pg::client::Client;
use crate::protocol::lsn::Lsn;
use crate::protocol::pgoutput::Oid;
use crate::source::followed::{Followed, Withheld};
use crate::source::table_checks::{flags, listed};
use crate::source::{Source, publication, visibility};
use crate::state::Storage;

/// Tables are described in bursts, so what is stored is read again only after this long.
const CACHE_LIFETIME: Duration = Duration::from_secs(1);

pub struct RestrictionGuard {
    source: Source,
    folder: PathBuf,
    storage: Storage,
    /// Each name that has a list or a filter, and the table that had them.
    restricted: HashMap<Name, Oid>,
    withheld: Vec<Withheld>,
    read_at: Instant,
}

impl RestrictionGuard {
    /// Fails if a table is published too widely now, so that no snapshot or load reads it.
    pub fn new(sql: &mut Client, source: &Source, folder: &Path, storage: Storage) -> Result<Self> {
        let mut guard = RestrictionGuard {
            source: source.clone(),
            folder: folder.to_owned(),
            storage,
            restricted: HashMap::new(),
            withheld: Vec::new(),
            read_at: Instant::now(),
        };
        guard.read_stored(sql)?;
        if !guard.restricted.is_empty() {
            guard.check(sql)?;
        }
        Ok(guard)
    }

    /// Call this for each table that transaction `xid` describes.
    pub fn admit(&mut self, sql: &mut Client, table: &Table, xid: u32) -> Result<()> {
        if self.read_at.elapsed() > CACHE_LIFETIME {
            self.read_stored(sql)?;
        }
        if self.restricted.get(&table.name).is_some_and(|&oid| oid != table.oid) {
            visibility::wait_for_commit(sql, &self.source, xid)?;
            self.check(sql)?;
        }
        Ok(())
    }

    /// Whether the table's change at `lsn` must be dropped.
    pub fn withholds(&self, table: &Table, lsn: Lsn) -> bool {
        self.withheld
            .iter()
            .any(|it| it.oid == table.oid && it.until.is_some_and(|end| lsn.0 < end))
    }

    /// A missing publication and an unreadable record are reported by the health checks.
    fn read_stored(&mut self, sql: &mut Client) -> Result<()> {
        let publication = publication::find(sql, &self.source.publication)?;
        let stored = publication.and_then(|it| Followed::stored(&it, &self.folder).ok());
        self.take(stored.unwrap_or_default());
        Ok(())
    }

    fn check(&mut self, sql: &mut Client) -> Result<()> {
        let published = Published::read(sql, &self.source.publication)?;
        if self.storage == Storage::Disk {
            let _reported_by_a_health_check = published.remember(sql, &self.folder);
        }
        let (followed, lapsed) = published.followed(sql, &self.folder)?;
        self.take(followed);
        refuse_widened(&lapsed.widened)
    }

    fn take(&mut self, followed: Followed) {
        self.restricted =
            followed.restricted().iter().map(|it| (it.name.clone(), it.oid)).collect();
        self.withheld = followed.withheld;
        self.read_at = Instant::now();
    }
}

pub fn refuse_widened(tables: &[Name]) -> Result<()> {
    if tables.is_empty() {
        return Ok(());
    }
    Err(Error::fatal(format!(
        "{} was swapped or made anew, and the new table is published without the column list or \
         row filter of the old table",
        listed(tables)
    ))
    .fix(format!(
        "Restore them with `walstep init {0}`. The table's changes until then are not delivered: a \
         copy loads it, and `walstep snapshot {0}` gives any other sink its rows. Or, to send all \
         of it, drop it from the publication and add it with WHERE (true), in one transaction",
        flags(tables)
    )))
}
