//! The followed tables: what the user has asked a publication to carry. That is more than Postgres
//! remembers.
//!
//! A publication holds tables by OID. A table that is dropped and made again, or swapped in by two
//! renames, has the old name but is not published, and its column list and row filter are gone. So
//! we remember each name with its list and filter, even after its table has gone. We also remember
//! `--all-tables`, `--schema`, and the tables that the user has removed.

mod store;

use std::collections::{BTreeMap, HashMap, HashSet};

use serde::{Deserialize, Serialize};

use super::publication::restriction::Restriction;
use super::publication::{Member, Publication};
use crate::error::Result;
use crate::model::table::Name;
use crate::pg::client::{Client, field};
use crate::protocol::pgoutput::Oid;

/// The most names without a published table that are kept, so that a schema whose tables come and
/// go cannot grow the record without end. The oldest names are forgotten first.
const MOST_ABSENT_NAMES: usize = 10_000;
/// How many OIDs of replaced tables are kept in `Followed::predecessors`.
const MOST_PREDECESSORS: usize = 100;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Followed {
    publication: Oid,
    /// In the state folder: the digest of our line in the publication's comment, as last merged.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    note: Option<u64>,
    /// In the state folder: the database that the record is of. A stored record may lack it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub database: Option<(u64, String)>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    all_tables: bool,
    /// Each schema that was asked for, with its OID if it was published as a whole.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    schemas: BTreeMap<String, Option<Oid>>,
    tables: Vec<FollowedTable>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub withheld: Vec<Withheld>,
    /// The tables that earlier had a name whose present table has a column list or row filter.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    predecessors: Vec<Oid>,
}

/// A table that was published without the column list or row filter remembered for its name. The
/// WAL has its changes of that time unfiltered, even after a repair. They must not be sent so.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Withheld {
    pub oid: Oid,
    /// The end of the WAL when the publication was found repaired. `None` until then.
    pub until: Option<u64>,
    /// The table was sound when first seen, at `until`, but may have been repaired just before. Only
    /// a change that has a column outside the list shows that.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub seemed_sound: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct FollowedTable {
    /// The table that had the name when it was last published, or removed.
    #[serde(flatten)]
    table: Member,
    /// The user has taken the table out, so that its absence is no alarm.
    #[serde(rename = "let_go", default, skip_serializing_if = "std::ops::Not::not")]
    removed: bool,
}

/// The table that has some name now.
#[derive(Deserialize)]
pub struct NamedTable {
    pub oid: Oid,
    /// Whether the table is published, by itself or as a partition of a published table.
    pub published: bool,
    pub persistence: Persistence,
    pub in_extension: bool,
    pub columns: Vec<String>,
}

/// Only the changes of a logged table reach the WAL.
#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
pub enum Persistence {
    Logged,
    Unlogged,
    Foreign,
}

/// The names that were followed, and whose tables are no longer published as they were.
#[derive(Default)]
pub struct LapsedNames {
    /// Another table has the name.
    pub replaced: Vec<Name>,
    /// `DROP COLUMN … CASCADE` took the table out, with the list or filter that named the column.
    pub cascaded: Vec<Name>,
    /// Another table has the name, and is published without the name's column list or row filter.
    pub widened: Vec<Name>,
}

impl Followed {
    pub fn names(&self) -> impl Iterator<Item = &Name> {
        self.tables.iter().map(|entry| &entry.table.name)
    }

    pub fn table(&self, name: &Name) -> Option<&Member> {
        self.tables.iter().map(|entry| &entry.table).find(|table| table.name == *name)
    }

    /// The tables that have a column list or a row filter, or had one when last published.
    pub fn restricted(&self) -> Vec<&Member> {
        let tables = self.tables.iter().map(|entry| &entry.table);
        tables.filter(|table| !table.restriction.is_whole()).collect()
    }

    /// The column list and row filter that the table's changes may have escaped, and the LSN where
    /// those changes end: `None` if the table had its name only between two catalog reads.
    pub fn escaped_restriction(
        &self,
        oid: Oid,
        name: &Name,
    ) -> Option<(&Restriction, Option<u64>)> {
        let ends = self.withheld.iter().filter(|it| it.oid == oid);
        let until = ends.map(|it| it.until.unwrap_or(u64::MAX)).max();
        let mut tables = self.tables.iter().map(|entry| &entry.table);
        let by_name = self.table(name).filter(|known| !known.restriction.is_whole());
        let known =
            by_name.or_else(|| tables.find(|it| it.oid == oid && !it.restriction.is_whole()))?;
        let is_stranger = ![0, oid].contains(&known.oid) && !self.predecessors.contains(&oid);
        let is_doubtful = until.is_some() || is_stranger;
        (is_doubtful && !known.restriction.is_whole_on_purpose())
            .then_some((&known.restriction, until))
    }

    /// Whether the table was seen with its name's row filter of that time, and never without.
    pub fn has_filter(&self, oid: Oid) -> bool {
        let is_filtered =
            |it: &FollowedTable| it.table.oid == oid && it.table.restriction.filter.is_some();
        (self.predecessors.contains(&oid) || self.tables.iter().any(is_filtered))
            && self.withheld.iter().all(|it| it.oid != oid || it.seemed_sound)
    }

    /// The schemas whose tables were all asked for, if there are any. An empty list means all.
    pub fn scope(&self) -> Option<Vec<String>> {
        if self.all_tables {
            return Some(Vec::new());
        }
        (!self.schemas.is_empty()).then(|| self.schemas.keys().cloned().collect())
    }

    pub fn ask_for(&mut self, all_tables: bool, schemas: &[String]) {
        self.all_tables |= all_tables;
        for schema in schemas {
            self.schemas.entry(schema.clone()).or_default();
        }
    }

    /// Neither a rename nor a swap brings back a table that was removed.
    pub fn is_removed(&self, name: &Name, oid: Oid) -> bool {
        let mut removed = self.tables.iter().filter(|entry| entry.removed);
        removed.any(|entry| entry.table.oid == oid || entry.table.name == *name)
    }

    pub fn mark_removed(&mut self, table: Member) {
        self.tables.retain(|entry| entry.table.name != table.name);
        self.tables.insert(0, FollowedTable { table, removed: true });
    }

    /// What outlives a dropped publication: its tables' column lists and row filters.
    pub fn without_publication(mut self) -> Self {
        self.tables.retain(|entry| !entry.table.restriction.is_whole());
        for entry in &mut self.tables {
            entry.removed = true;
        }
        Followed { tables: self.tables, ..Followed::default() }
    }

    /// Brings the record up to date with the publication, and gives the names that need attention.
    fn update(
        &mut self,
        sql: &mut Client,
        publication: &Publication,
        members: &[Member],
    ) -> Result<LapsedNames> {
        self.update_scope(sql, publication)?;
        let published: HashSet<&Name> = members.iter().map(|member| &member.name).collect();
        let (mut earlier, absent): (Vec<_>, Vec<_>) =
            self.tables.drain(..).partition(|entry| published.contains(&entry.table.name));
        let names: Vec<&Name> = absent.iter().map(|entry| &entry.table.name).collect();
        let by_name = tables_by_name(sql, &names, members)?;
        let mut lapsed = LapsedNames::default();
        let mut excess = absent.len().saturating_sub(MOST_ABSENT_NAMES);
        for mut entry in absent {
            let FollowedTable { table, removed } = &mut entry;
            match by_name.get(&table.name) {
                None if excess > 0 && table.restriction.is_whole() => {
                    excess -= 1;
                    continue;
                }
                // Dropped or renamed, so the name may come back.
                None => {}
                // A partition, which is followed under its root's name.
                Some(current) if current.arrives() && table.restriction.is_whole() => continue,
                Some(current) if *removed || current.published => {}
                // Made since the members were read.
                Some(current)
                    if current.persistence == Persistence::Logged
                        && publication.covers(&table.name) => {}
                Some(current) if current.oid != table.oid => {
                    lapsed.replaced.push(table.name.clone())
                }
                // SET UNLOGGED has unpublished the table, which `check_logged` reports.
                Some(current) if current.persistence != Persistence::Logged => {}
                Some(current) if current.lacks(table.restriction.named_columns()).is_some() => {
                    lapsed.cascaded.push(table.name.clone());
                }
                // Taken out of the publication on purpose.
                Some(_) => *removed = true,
            }
            self.tables.push(entry);
        }
        let mut sound_successors = Vec::new();
        for member in members.iter().filter(|member| !member.restriction.is_whole()) {
            let mut tables = earlier.iter().map(|entry| &entry.table);
            let replaced =
                tables.find(|table| table.name == member.name && table.oid != member.oid);
            self.add_predecessors(replaced.map(|table| table.oid));
            let has_list = |table: &Member| table.oid != 0 && table.restriction.columns.is_some();
            if replaced.is_some_and(has_list) && has_list(member) {
                sound_successors.push(member.oid);
            }
        }
        earlier.retain(|entry| !entry.removed && !entry.table.restriction.is_whole());
        let mut widened = Vec::new();
        for member in members {
            let is_widened = |FollowedTable { table, .. }: &&FollowedTable| {
                let is_predecessor =
                    table.name == member.name && ![0, member.oid].contains(&table.oid);
                is_predecessor && member.restriction.forgets(&table.restriction)
            };
            if let Some(predecessor) = earlier.iter().find(is_widened)
                && !publication.covers(&member.name)
            {
                widened.push(member.oid);
                lapsed.widened.push(member.name.clone());
                self.tables.push(predecessor.clone());
                continue;
            }
            let mut table = member.clone();
            if let Some(filter) = &mut table.restriction.filter
                && filter.condition.is_none()
                && let Some(known) = earlier.iter().find(|entry| entry.table.oid == member.oid)
                && let Some(known) = &known.table.restriction.filter
            {
                filter.condition.clone_from(&known.condition);
            }
            self.tables.push(FollowedTable { table, removed: false });
        }
        self.update_withheld(sql, &widened, members)?;
        sound_successors.into_iter().try_for_each(|oid| self.note_sound_successor(sql, oid))?;
        Ok(lapsed)
    }

    fn note_sound_successor(&mut self, sql: &mut Client, oid: Oid) -> Result<()> {
        if self.withheld.iter().all(|known| known.oid != oid) {
            self.withheld.push(Withheld { oid, until: Some(wal_end(sql)?), seemed_sound: true });
        }
        let oldest = self.predecessors.last().copied().unwrap_or(0);
        let is_forgotten = |oid| self.predecessors.len() == MOST_PREDECESSORS && oid < oldest;
        self.withheld.retain(|it| !(it.seemed_sound && is_forgotten(it.oid)));
        Ok(())
    }

    fn add_predecessors(&mut self, oids: impl IntoIterator<Item = Oid>) {
        self.predecessors.extend(oids);
        self.predecessors.sort_by_key(|&oid| std::cmp::Reverse(oid));
        self.predecessors.dedup();
        self.predecessors.truncate(MOST_PREDECESSORS);
    }

    fn update_withheld(
        &mut self,
        sql: &mut Client,
        widened: &[Oid],
        members: &[Member],
    ) -> Result<()> {
        for Withheld { oid, mut until, seemed_sound } in std::mem::take(&mut self.withheld) {
            let is_allowed = |it: &Member| it.oid == oid && it.restriction.is_whole_on_purpose();
            if until.is_none() {
                if widened.contains(&oid) || members.iter().any(is_allowed) {
                    continue;
                }
                until = Some(wal_end(sql)?);
            }
            self.withheld.push(Withheld { oid, until, seemed_sound });
        }
        self.withheld.extend(widened.iter().map(|&oid| Withheld {
            oid,
            until: None,
            seemed_sound: false,
        }));
        Ok(())
    }

    /// A schema that left the publication and still exists was taken out on purpose.
    fn update_scope(&mut self, sql: &mut Client, publication: &Publication) -> Result<()> {
        self.ask_for(publication.all_tables, &publication.schemas);
        if self.schemas.is_empty() {
            return Ok(());
        }
        let names: Vec<&String> = self.schemas.keys().collect();
        let query = "SELECT nspname::text, oid FROM pg_namespace WHERE nspname = ANY ($1::text[])";
        for row in sql.query(query, &[&names])? {
            let schema: String = field(&row, "nspname")?;
            let oid = Some(field(&row, "oid")?);
            if publication.schemas.contains(&schema) {
                self.schemas.insert(schema, oid);
            } else if self.schemas.get(&schema) == Some(&oid) {
                self.schemas.remove(&schema);
            }
        }
        Ok(())
    }
}

fn wal_end(sql: &mut Client) -> Result<u64> {
    sql.value(include_str!("../../sql/source/wal_end.sql"), &[]).map(i64::cast_unsigned)
}

impl NamedTable {
    /// Whether the publication carries the table's changes.
    pub fn arrives(&self) -> bool {
        self.published && self.persistence == Persistence::Logged
    }

    /// The first of these columns that the table does not have.
    pub fn lacks<'a>(&self, columns: impl IntoIterator<Item = &'a String>) -> Option<&'a String> {
        columns.into_iter().find(|column| !self.columns.contains(column))
    }
}

/// The table that has each name now. A name that no table has is left out.
pub fn tables_by_name(
    sql: &mut Client,
    names: &[&Name],
    members: &[Member],
) -> Result<HashMap<Name, NamedTable>> {
    if names.is_empty() {
        return Ok(HashMap::new());
    }
    let schemas: Vec<&str> = names.iter().map(|name| name.schema.as_str()).collect();
    let tables: Vec<&str> = names.iter().map(|name| name.table.as_str()).collect();
    let members: Vec<Oid> = members.iter().map(|member| member.oid).collect();
    let query = include_str!("../../sql/source/tables_by_name.sql");
    Ok(sql.json_rows(query, &[&schemas, &tables, &members])?.into_iter().collect())
}
