//! A look at the source's catalog: all that a plan knows of the source.
//!
//! A new look reads only the tables whose versions have changed, and keeps the rest of the last one.

use std::collections::HashMap;
use std::sync::Arc;

use serde::Deserialize;

use super::versions::{self, AT_ONCE, Version};
use crate::copy::mirror::Fingerprint;
use crate::copy::record::is_own_table;
use crate::copy::record::types::TypeRecord;
use crate::error::Result;
use crate::model::definition::Definition;
use crate::model::table::Name;
use crate::model::transaction::Transaction;
use crate::pg::client::{Client, field, parsed};
use crate::protocol::lsn::Lsn;
use crate::protocol::pgoutput::Oid;
use crate::runtime::digest::digest;
use crate::source::publication;
use crate::source::xid_snapshot::XidSnapshot;

pub struct Look {
    /// The published tables, in the order of their names.
    pub tables: Vec<Arc<Definition>>,
    /// The types and collations that their columns need, each ahead of those that are built on it.
    pub types: Vec<SourceType>,
    /// The publication carries inserts, updates, deletes and truncates.
    pub all_operations: bool,
    /// For a mirror: a published table with triggers or foreign keys, or the database if it has an
    /// event trigger.
    pub with_triggers: Option<String>,
    /// For a mirror: of the whole schema.
    pub fingerprint: Fingerprint,
    /// The tables that the stream has altered in a commit which the catalog does not show yet.
    pub unseen: Vec<Oid>,
    /// A transaction that ends after this has seen every change that this look shows.
    pub seen_at: Lsn,
    /// Once the stream has passed this, no row is older than these types and this fingerprint.
    pub changed_at: Lsn,
    /// Once the stream has passed this, no row is older than this look.
    pub flushed: Lsn,
    pub(super) snapshot: XidSnapshot,
    pub(super) publication: Oid,
    pub(super) publication_version: String,
    pub(super) versions: HashMap<Oid, Version>,
}

/// A type or a collation (`sql/copy/schema/needed_types.sql`).
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct SourceType {
    #[serde(flatten)]
    pub record: TypeRecord,
    /// The published tables that use it.
    pub tables: Vec<Oid>,
    /// Its name, as Postgres prints it.
    pub printed: String,
    pub extension: Option<String>,
    /// A domain's base type, collation and checks.
    pub base: String,
    pub collation: Option<String>,
    pub checks: Vec<String>,
    /// A collation's.
    pub options: String,
}

/// Before the first look, no table is known.
impl Default for Look {
    fn default() -> Self {
        Look {
            tables: Vec::new(),
            types: Vec::new(),
            all_operations: true,
            with_triggers: None,
            fingerprint: Fingerprint::default(),
            unseen: Vec::new(),
            seen_at: Lsn(0),
            changed_at: Lsn(0),
            flushed: Lsn(0),
            snapshot: XidSnapshot::default(),
            publication: 0,
            publication_version: String::new(),
            versions: HashMap::new(),
        }
    }
}

impl Look {
    /// Takes a new look. `batch` has the transactions that are about to be applied.
    pub fn next(
        &self,
        sql: &mut Client,
        publication: &str,
        batch: &[Transaction],
        for_mirror: bool,
    ) -> Result<Look> {
        let unseen = self.altered_unseen(sql, batch)?;
        let found = publication::require(sql, publication)?;
        let first = sql
            .row(include_str!("../../../sql/copy/schema/publication_version.sql"), &[&found.oid])?;
        let mut look = Look {
            unseen,
            all_operations: found.all_operations,
            snapshot: parsed(&first, "snapshot")?.unwrap_or_default(),
            publication: found.oid,
            publication_version: field::<Option<String>>(&first, "version")?.unwrap_or_default(),
            // Ahead of the types, or a label that came in between would look like a new type.
            fingerprint: if for_mirror { Fingerprint::read(sql)? } else { Fingerprint::default() },
            versions: versions::at_source(sql, found.oid, None)?,
            ..Look::default()
        };
        look.tables = look.read_tables(sql, publication, self)?;
        let oids: Vec<_> = look.tables.iter().map(|table| table.oid).collect();
        look.types =
            sql.json_rows(include_str!("../../../sql/copy/schema/needed_types.sql"), &[&oids])?;

        let mirrored = if for_mirror { &oids[..] } else { &[] };
        let last =
            sql.row(include_str!("../../../sql/copy/schema/source_facts.sql"), &[&mirrored])?;
        if field(&last, "is_copy")? {
            look.read_feeders(sql)?;
        }
        look.with_triggers =
            field::<Option<String>>(&last, "with_triggers")?.filter(|_| for_mirror);
        look.seen_at = parsed(&last, "seen_at")?.unwrap_or(Lsn(u64::MAX));
        let is_same = look.types == self.types && look.fingerprint == self.fingerprint;
        look.flushed = parsed(&last, "flushed")?.unwrap_or(Lsn(0));
        look.changed_at = if is_same { self.changed_at } else { look.flushed };
        Ok(look)
    }

    fn read_tables(
        &self,
        sql: &mut Client,
        publication: &str,
        former: &Look,
    ) -> Result<Vec<Arc<Definition>>> {
        let is_unchanged = |oid: &Oid| {
            self.publication_version == former.publication_version
                && self.versions.get(oid).is_some_and(|now| former.versions.get(oid) == Some(now))
        };
        let mut tables: Vec<_> =
            former.tables.iter().filter(|it| is_unchanged(&it.oid)).cloned().collect();
        let changed: Vec<_> =
            self.versions.keys().copied().filter(|oid| !is_unchanged(oid)).collect();
        for some in changed.chunks(AT_ONCE) {
            let read = publication::tables_among(sql, publication, Some(some))?;
            tables
                .extend(read.into_iter().filter(|table| !is_own_table(&table.name)).map(Arc::new));
        }
        tables
            .sort_by(|a, b| (&a.name.schema, &a.name.table).cmp(&(&b.name.schema, &b.name.table)));
        Ok(tables)
    }

    /// For a source that is itself a copy, notes the streams that bring it each table.
    fn read_feeders(&mut self, sql: &mut Client) -> Result<()> {
        let mut feeders = HashMap::new();
        for row in sql.query(include_str!("../../../sql/copy/schema/feeders.sql"), &[])? {
            let name =
                Name { schema: field(&row, "schema_name")?, table: field(&row, "table_name")? };
            feeders.insert(name, field(&row, "streams")?);
        }
        for table in &mut self.tables {
            let fed_by: Vec<String> = feeders.remove(&table.name).unwrap_or_default();
            if table.fed_by != fed_by {
                Arc::make_mut(table).fed_by = fed_by;
            }
        }
        Ok(())
    }

    /// The transactions in which the stream describes a table, and which are newer than this look.
    fn newer<'a>(&self, batch: &'a [Transaction]) -> impl Iterator<Item = (u32, &'a Transaction)> {
        let described =
            batch.iter().filter(|it| it.changes().is_some_and(|changes| changes.described));
        let with_xid =
            described.filter_map(|transaction| Some((transaction.commit?.xid, transaction)));
        with_xid.filter(|(xid, _)| self.versions.is_empty() || !self.snapshot.sees(*xid))
    }

    /// Whether a table in `batch` may have been altered since this look.
    pub fn is_outdated_by(&self, sql: &mut Client, batch: &[Transaction]) -> Result<bool> {
        let tables = self.newer(batch).filter_map(|(_, it)| it.changes()).flat_map(|it| &it.tables);
        let mut oids: Vec<_> = tables.map(|table| table.oid).collect();
        oids.sort_unstable();
        oids.dedup();
        if oids.is_empty() {
            return Ok(false);
        }
        if !self.altered_unseen(sql, batch)?.is_empty() {
            return Ok(true);
        }
        let now = versions::at_source(sql, self.publication, Some(&oids))?;
        let is_known = |oid: &Oid| self.tables.iter().any(|table| table.oid == *oid);
        Ok(oids.iter().any(|oid| now.get(oid) != self.versions.get(oid) || !is_known(oid)))
    }

    /// Whether the stream describes a table in `batch` after this look.
    pub fn may_be_outdated_by(&self, batch: &[Transaction]) -> bool {
        self.newer(batch).next().is_some()
    }

    /// A commit that waits for a synchronous standby reaches us before other sessions can see it.
    fn altered_unseen(&self, sql: &mut Client, batch: &[Transaction]) -> Result<Vec<Oid>> {
        let xids: Vec<_> = self.newer(batch).map(|(xid, _)| xid.to_string()).collect();
        let query = include_str!("../../../sql/copy/schema/altered_unseen.sql");
        if xids.is_empty() { Ok(Vec::new()) } else { sql.column(query, &[&xids]) }
    }

    /// Changes with all at the source that decides how this table is loaded.
    pub fn version_for(&self, table: Oid) -> u64 {
        let version = self.versions.get(&table);
        digest(format!("{version:?} {} {}", self.publication_version, self.changed_at))
    }
}
