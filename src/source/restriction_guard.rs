//! Keeps out of the stream what a table's column list or row filter was meant to keep out, when a
//! migration has swapped the table and published the new one without them.
//!
//! The stream stops before the table's first change. Once the publication is repaired, the WAL
//! still gives the earlier changes whole. They are cut to the column list. Only Postgres can apply
//! a row filter, so under a filter they are withheld.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::published::{Published, refuse_widened};
use crate::error::Result;
use crate::model::table::{Name, Table};
use crate::model::transaction::Changes;
use crate::model::{Change, Tuple};
use crate::pg::client::Client;
use crate::protocol::Cursor;
use crate::protocol::lsn::Lsn;
use crate::protocol::pgoutput::Oid;
use crate::source::followed::Followed;
use crate::source::{Source, visibility};
use crate::state::Storage;

/// Tables are described in bursts, so what is stored is read again only after this long.
const CACHE_LIFETIME: Duration = Duration::from_secs(1);

pub struct RestrictionGuard {
    source: Source,
    folder: PathBuf,
    storage: Storage,
    followed: Followed,
    /// Each table name that has a column list or row filter, and the OID of the table that had it.
    restricted: HashMap<Name, Oid>,
    read_at: Instant,
    too_wide: HashMap<Oid, TooWide>,
    /// The tables of which the open transaction has had a change withheld, or cut too far.
    pub incomplete: HashSet<Name>,
}

/// A table whose changes before `until` may hold more than its name's list and filter allow.
struct TooWide {
    until: Lsn,
    /// The table with only the listed columns, and which those are. `None` withholds the changes.
    cut: Option<(Arc<Table>, Vec<bool>)>,
    /// Its changes are withheld, or may lose a listed column that had another name then.
    needs_snapshot: bool,
    has_warned: bool,
}

impl RestrictionGuard {
    /// Fails if a table is published too widely now, so that no snapshot or load reads it.
    pub fn new(sql: &mut Client, source: &Source, folder: &Path, storage: Storage) -> Result<Self> {
        let mut guard = RestrictionGuard {
            source: source.clone(),
            folder: folder.to_owned(),
            storage,
            restricted: HashMap::new(),
            followed: Followed::default(),
            too_wide: HashMap::new(),
            incomplete: HashSet::new(),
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
        match self.judge(table) {
            Some(too_wide) => self.too_wide.insert(table.oid, too_wide),
            None => self.too_wide.remove(&table.oid),
        };
        Ok(())
    }

    fn judge(&self, table: &Table) -> Option<TooWide> {
        let (restriction, until) = self.followed.escaped_restriction(table.oid, &table.name)?;
        let is_listed = |name| restriction.columns.as_ref().is_none_or(|list| list.contains(name));
        let kept = Vec::from_iter(table.columns.iter().map(|column| is_listed(&column.name)));
        let may_lack_filter = !self.followed.has_filter(table.oid);
        if !(kept.contains(&false) || restriction.filter.is_some() && may_lack_filter) {
            return None;
        }
        let mut cut = table.clone();
        cut.columns
            .retain(|column| restriction.columns.iter().flatten().any(|it| *it == column.name));
        let keeps_key = table.columns.iter().zip(&kept).all(|(column, kept)| *kept || !column.key);
        let cut = (restriction.filter.is_none() && keeps_key).then(|| (Arc::new(cut), kept));
        let is_absent = |name: &String| table.columns.iter().all(|column| column.name != *name);
        let needs_snapshot = cut.is_none() || restriction.columns.iter().flatten().any(is_absent);
        let until = Lsn(until.unwrap_or(u64::MAX));
        Some(TooWide { until, cut, needs_snapshot, has_warned: false })
    }

    /// Whether the table's change at `lsn` must be dropped, which is then noted.
    pub fn withholds(&mut self, table: &Table, lsn: Lsn) -> bool {
        let Some(wide) = self.too_wide.get_mut(&table.oid).filter(|it| lsn < it.until) else {
            return false;
        };
        if !std::mem::replace(&mut wide.has_warned, true) {
            let fate = if wide.cut.is_some() { "cut to the listed columns" } else { "withheld" };
            let fix = format!(". `walstep snapshot {}` sends its rows", table.name.flag());
            log::warn!(
                "{} may have been published without its column list or row filter for a while, so \
                 its changes of that time are {fate}{}",
                table.name,
                if wide.needs_snapshot { &fix } else { "" }
            );
        }
        if wide.needs_snapshot {
            self.incomplete.insert(table.name.clone());
        }
        wide.cut.is_none()
    }

    /// Adds `change` to `changes`, cut to the column list if need be, unless it must be withheld.
    pub fn push(&mut self, changes: &mut Changes, lsn: Lsn, change: Change<'_>) -> Result<()> {
        if change.table().is_some_and(|table| self.withholds(table, lsn)) {
            return Ok(());
        }
        let wide = change.table().and_then(|table| self.too_wide.get(&table.oid));
        let Some((table, kept)) = wide.filter(|it| lsn < it.until).and_then(|it| it.cut.as_ref())
        else {
            return changes.push(lsn, change);
        };
        let (mut old_row, mut new_row) = (Vec::new(), Vec::new());
        let mut change = change;
        match &mut change {
            Change::Insert { table: whole, new } | Change::Read { table: whole, new } => {
                (*whole, *new) = (table, cut(*new, kept, &mut new_row)?);
            }
            Change::Update { table: whole, old, new } => {
                (*whole, *new) = (table, cut(*new, kept, &mut new_row)?);
                if let Some(old) = old {
                    old.tuple = cut(old.tuple, kept, &mut old_row)?;
                }
            }
            Change::Delete { table: whole, old } => {
                (*whole, old.tuple) = (table, cut(old.tuple, kept, &mut old_row)?);
            }
            Change::Truncate { table: whole } => *whole = table,
            Change::Message { .. } => {}
        }
        changes.push(lsn, change)
    }

    fn read_stored(&mut self, sql: &mut Client) -> Result<()> {
        self.set_followed(Followed::stored_or_empty(sql, &self.source.publication, &self.folder)?);
        Ok(())
    }

    fn check(&mut self, sql: &mut Client) -> Result<()> {
        let published = Published::read(sql, &self.source.publication)?;
        if self.storage == Storage::Disk {
            let _reported_by_a_health_check = published.remember(sql, &self.folder);
        }
        let (followed, lapsed) = published.followed(sql, &self.folder)?;
        self.set_followed(followed);
        refuse_widened(&lapsed.widened)
    }

    fn set_followed(&mut self, mut followed: Followed) {
        // `tail` saves nothing, so only its memory knows when it first saw the repair.
        for table in followed.withheld.iter_mut().filter(|_| self.storage != Storage::Disk) {
            let mut earlier = self.followed.withheld.iter();
            let known =
                earlier.find(|it| (it.oid, it.seemed_sound) == (table.oid, table.seemed_sound));
            table.until = known.and_then(|known| known.until).or(table.until);
        }
        self.restricted =
            followed.restricted().iter().map(|it| (it.name.clone(), it.oid)).collect();
        self.followed = followed;
        self.read_at = Instant::now();
    }
}

fn cut<'a>(row: Tuple<'_>, kept: &[bool], buffer: &'a mut Vec<u8>) -> Result<Tuple<'a>> {
    row.write_only(kept, buffer);
    Tuple::parse(&mut Cursor(buffer))
}

/// Fails if this table is published too widely now. A backfill may read a table before the stream has
/// described it.
pub fn check_table(sql: &mut Client, source: &Source, folder: &Path, name: &Name) -> Result<()> {
    let stored = Followed::stored_or_empty(sql, &source.publication, folder)?;
    if stored.restricted().iter().all(|table| table.name != *name) {
        return Ok(());
    }
    let (_, mut lapsed) = Published::read(sql, &source.publication)?.followed(sql, folder)?;
    lapsed.widened.retain(|widened| widened == name);
    refuse_widened(&lapsed.widened)
}
