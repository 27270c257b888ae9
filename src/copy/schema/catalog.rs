//! The target's catalog: all that a plan knows of the target, besides the copy's own record.
//!
//! Like a look at the source, it reads only the tables whose versions have changed.

use std::collections::{HashMap, HashSet};

use super::look::Look;
use super::versions::{self, AT_ONCE, Version};
use crate::copy::record::{self, CopyRecord, TableState};
use crate::copy::table::{self, TargetTable};
use crate::copy::target::{self, Kinship, Target};
use crate::error::Result;
use crate::model::definition::Definition;
use crate::model::table::Name;
use crate::pg::client::{Client, field};

#[derive(Default)]
pub struct TargetCatalog {
    /// The tables that the source publishes or the record has, each under its name at the source.
    pub tables: HashMap<Name, TargetTable>,
    pub(super) versions: HashMap<Name, Version>,
    pub facts: Facts,
}

/// What is asked anew for each plan, about the few tables that it may have to make or alter.
#[derive(Default)]
pub struct Facts {
    pub is_mirror: bool,
    /// This role may turn off triggers and foreign keys.
    pub replica_role: bool,
    /// As in `server_version_num`.
    pub version: i32,
    pub schemas: HashSet<String>,
    /// The tables that hold rows, among those that walstep has not loaded as they stand.
    pub occupied: HashSet<Name>,
    /// Those of them that the mirror has made or filled, or an extension has made.
    pub made_by_mirror: HashSet<Name>,
    /// Those of the source's collations that exist here.
    pub collations: HashSet<String>,
    pub missing_types: HashSet<String>,
    /// The statements that would let this role create the tables that are absent.
    pub missing_grants: Vec<String>,
    /// Says which view, foreign table or the like has the name of a table that is absent.
    pub not_a_table: Option<String>,
    /// The types and collations that exist, by [`record::types::TypeRecord::title`], with an enum's labels.
    pub labels: HashMap<String, Vec<String>>,
    /// The streams by which the source gets tables from this very database.
    pub own_streams: HashSet<String>,
    /// In a mirror, a table that another stream feeds.
    pub of_another_stream: Option<Name>,
    /// In a mirror, the statements that drop the views and triggers in the way of a column's new type.
    pub in_the_way: HashMap<Name, String>,
}

impl TargetCatalog {
    /// Leaves the `busy` tables alone, since another connection may keep them locked.
    pub fn refresh(
        &mut self,
        target: &mut Target,
        look: &Look,
        busy: &HashSet<Name>,
    ) -> Result<()> {
        let Target { sql, record, mirror, replica_role, .. } = target;
        let published = || look.tables.iter().map(|it| &**it).filter(|it| !busy.contains(&it.name));
        // The tables that a plan may have to make or alter.
        let unsettled: Vec<_> = published()
            .filter(|table| {
                record.following(&table.name).is_none_or(|loaded| loaded.is_altered_in(table))
            })
            .collect();
        let mut facts = Facts {
            is_mirror: *mirror,
            replica_role: *replica_role,
            version: sql.version,
            ..Facts::default()
        };
        sql.transaction(|sql| {
            // A version does not show the views that have come to depend on a column.
            for table in unsettled.iter().filter(|table| record.following(&table.name).is_some()) {
                self.versions.remove(&table.name);
            }
            let recorded = record.tables.keys().filter(|name| record.own(name).is_some());
            let names = recorded.chain(look.tables.iter().map(|table| &table.name));
            self.read_tables(sql, record, names.filter(|name| !busy.contains(name)))?;
            facts.read_for_tables(sql, record, look, &unsettled, &self.tables)?;
            facts.read_types(sql, record, look)?;
            facts.read_streams(sql, record, look)
        })?;
        let is_unproven = |(name, table): &(&Name, &TargetTable)| {
            let is_ours = |it: &record::TableRecord| {
                it.state != TableState::New && it.copy_oid == Some(table.oid)
            };
            // No query may reach a foreign partition.
            !record.own(name).is_some_and(is_ours) && table.foreign_partition.is_none()
        };
        let existing = published().filter_map(|table| self.tables.get_key_value(&table.name));
        let (names, unproven): (Vec<_>, Vec<_>) = existing.filter(is_unproven).unzip();
        let with_rows = table::with_rows(sql, &unproven)?;
        let occupied = names.into_iter().filter(|name| with_rows.contains(&record.location(name)));
        facts.occupied = occupied.cloned().collect();
        if record.is_mirror && !facts.occupied.is_empty() {
            let by_sql: HashMap<_, _> =
                facts.occupied.iter().map(|name| (name.sql(), name)).collect();
            let query = include_str!("../../../sql/copy/schema/own_tables.sql");
            let made: Vec<String> = sql.column(query, &[&Vec::from_iter(by_sql.keys())])?;
            facts.made_by_mirror =
                made.iter().filter_map(|it| by_sql.get(it).copied()).cloned().collect();
        }
        self.facts = facts;
        Ok(())
    }

    fn read_tables<'a>(
        &mut self,
        sql: &mut Client,
        record: &CopyRecord,
        names: impl Iterator<Item = &'a Name>,
    ) -> Result<()> {
        let by_location: HashMap<_, _> = names.map(|name| (record.location(name), name)).collect();
        let found = versions::in_target(sql, by_location.keys())?;
        let versions: HashMap<_, _> = found
            .iter()
            .filter_map(|(location, version)| {
                Some(((*by_location.get(location)?).clone(), *version))
            })
            .collect();
        let former = std::mem::take(&mut self.versions);
        self.tables
            .retain(|name, _| versions.get(name).is_some_and(|now| former.get(name) == Some(now)));
        let changed: Vec<_> = versions
            .keys()
            .filter(|name| !self.tables.contains_key(name))
            .map(|name| record.location(name))
            .collect();
        for some in changed.chunks(AT_ONCE) {
            let read = table::read(sql, some.iter())?.into_iter();
            self.tables.extend(read.filter_map(|(location, table)| {
                Some(((*by_location.get(&location)?).clone(), table))
            }));
        }
        self.versions = versions;
        Ok(())
    }
}

impl Facts {
    fn read_for_tables(
        &mut self,
        sql: &mut Client,
        record: &CopyRecord,
        look: &Look,
        unsettled: &[&Definition],
        existing: &HashMap<Name, TargetTable>,
    ) -> Result<()> {
        let columns = unsettled.iter().flat_map(|table| &table.columns);
        let types: HashSet<_> =
            columns.map(|column| &column.type_name).filter(|_| !self.is_mirror).collect();
        let absent = unsettled.iter().filter(|table| !existing.contains_key(&table.name));
        let absent = absent.map(|table| (table.name.schema.as_str(), table.name.table.as_str()));
        let (schemas, tables): (Vec<_>, Vec<_>) =
            absent.chain((!record.exists).then_some(("walstep", "streams"))).unzip();
        let query = include_str!("../../../sql/copy/schema/target_facts.sql");
        let row = sql.row(query, &[&Vec::from_iter(types), &schemas, &tables])?;
        self.schemas = HashSet::from_iter(field::<Vec<String>>(&row, "schemas")?);
        self.missing_types = HashSet::from_iter(field::<Vec<String>>(&row, "missing_types")?);
        self.missing_grants = field(&row, "missing_grants")?;
        self.not_a_table = field(&row, "not_a_table")?;

        let of_domains = look.types.iter().filter_map(|it| it.collation.as_ref());
        let of_columns = unsettled.iter().flat_map(|table| table.collations());
        self.collations = table::collations(sql, of_columns.chain(of_domains))?;
        for table in unsettled.iter().filter(|_| self.is_mirror) {
            let Some(loaded) = record.following(&table.name) else { continue };
            let retyped = loaded.columns.iter().filter(|old| {
                let new = table.numbered(old.number);
                new.is_some_and(|new| {
                    (&new.type_name, &new.collation) != (&old.type_name, &old.collation)
                })
            });
            let retyped: Vec<_> = retyped.map(|column| &column.name).collect();
            if !retyped.is_empty() {
                let query = include_str!("../../../sql/copy/schema/column_dependents.sql");
                let drops: Vec<String> = sql.column(query, &[&table.name.sql(), &retyped])?;
                self.in_the_way.insert(table.name.clone(), drops.concat());
            }
        }
        Ok(())
    }

    /// Looks for each type under its present name, and under the name that it was recorded with.
    fn read_types(&mut self, sql: &mut Client, record: &CopyRecord, look: &Look) -> Result<()> {
        let present = look.types.iter().map(|it| &it.record);
        let former = present.clone().filter_map(|it| record.types.get(&it.oid));
        let wanted: Vec<_> = present.chain(former).collect();
        if wanted.is_empty() {
            return Ok(());
        }
        let (schemas, names): (Vec<_>, Vec<_>) =
            wanted.iter().map(|it| (&it.schema, &it.name)).unzip();
        let kinds: Vec<_> = wanted.iter().map(|it| it.keyword()).collect();
        let query = include_str!("../../../sql/copy/schema/target_types.sql");
        let found: Vec<Option<Vec<String>>> = sql.column(query, &[&schemas, &names, &kinds])?;
        self.labels = wanted
            .iter()
            .zip(found)
            .filter_map(|(it, labels)| Some((it.title(), labels?)))
            .collect();
        Ok(())
    }

    fn read_streams(&mut self, sql: &mut Client, record: &CopyRecord, look: &Look) -> Result<()> {
        let feeders: HashSet<_> = look.tables.iter().flat_map(|table| &table.fed_by).collect();
        for stream in feeders {
            if let Some((system_id, slot, database)) = record::parse_stream_name(stream)
                && target::kinship(sql, system_id, database, slot)? == Kinship::Same
            {
                self.own_streams.insert(stream.clone());
            }
        }
        let others = record
            .tables
            .iter()
            .filter(|(_, it)| it.stream != record.stream && it.state == TableState::Loaded);
        let others: Vec<_> = others.map(|(name, _)| name).collect();
        if self.is_mirror && !others.is_empty() {
            self.of_another_stream =
                versions::in_target(sql, others.into_iter())?.into_keys().next();
        }
        Ok(())
    }
}
