//! A published table as the source's catalog describes it (`sql/source/published_tables.sql`).
//!
//! A copy (a database that walstep replicates into) stores each table's definition as it was when
//! the table was loaded. So this is a stored format: each field added since format 1 has a default.

use serde::{Deserialize, Serialize};

use super::table::Name;
use crate::protocol::pgoutput::Oid;
use crate::runtime::digest::digest;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Definition {
    pub oid: Oid,
    #[serde(flatten)]
    pub name: Name,
    /// Only the published columns, and of those, not the `hidden` ones.
    pub columns: Vec<ColumnDefinition>,
    /// The published columns that a copy leaves out. The stream's rows still have them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub hidden: Vec<ColumnDefinition>,
    /// The highest column number, counting dropped and unpublished columns. 0 in format 1.
    #[serde(default)]
    pub last_number: i16,
    /// The numbers of the generated columns, which as a rule are not published.
    #[serde(default)]
    pub generated: Vec<i16>,
    /// The names of the generated columns that are stored.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub stored: Vec<String>,
    pub primary_key: Vec<String>,
    pub primary_key_deferrable: bool,
    /// The columns of the replica identity's index; none under FULL.
    pub identity: Vec<String>,
    pub identity_full: bool,
    /// The columns of the partitions' replica identities, if all partitions have the same columns.
    #[serde(default)]
    pub partition_identity: Vec<String>,
    pub row_filter: Option<String>,
    /// For a partitioned table, changes when a partition comes, goes or is truncated.
    pub partitions: Option<String>,
    /// The table's partitions, at every level.
    #[serde(default)]
    pub parts: Vec<Partition>,
    /// Changes when the table leaves the publication and returns, or the publication is altered.
    pub membership: String,
    /// Identifies the table's data file. Changes when the table is rewritten or truncated.
    pub file: Oid,
    /// The TOAST table, which `SET UNLOGGED` replaces and `TRUNCATE` and `VACUUM FULL` keep. 0 if
    /// there is none, or if the publication lists the table, which then cannot be made unlogged.
    #[serde(default)]
    pub toast: Oid,
    /// `None` if the publication lists the table. Otherwise the table can leave the publication and
    /// return with no change to `membership`, and this changes if it does so by way of another schema.
    #[serde(default)]
    pub unlisted: Option<String>,
    /// If the source is itself a copy, the walstep streams that feed this table, nearest first.
    #[serde(default)]
    pub fed_by: Vec<String>,
    /// Changes with the owner, grants, row security or policies of the table or a partition.
    #[serde(default)]
    pub access: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Partition {
    pub oid: Oid,
    /// `None` in the records of earlier releases.
    #[serde(default)]
    pub name: Option<Name>,
    /// 0 if the partition holds no rows itself, since it is partitioned or foreign.
    pub file: Oid,
    #[serde(default)]
    pub is_foreign: bool,
    /// Changes when the partition is detached and attached again.
    pub attachment: String,
    /// The partition was created with `PARTITION OF`, so it has never had rows outside its parent.
    pub never_attached: bool,
    /// The partition was attached, and its file has no page.
    pub blank: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ColumnDefinition {
    pub number: i16,
    pub name: String,
    pub type_oid: Oid,
    pub type_modifier: i32,
    pub type_name: String,
    /// Changes with any ALTER of the column.
    pub version: String,
    #[serde(default)]
    pub not_null: bool,
    /// `None` if the column has its type's collation.
    #[serde(default)]
    pub collation: Option<String>,
    /// The column was added with a default, which older rows show without storing it.
    #[serde(default)]
    pub has_missing: bool,
    /// The default that those older rows show, unless it is too long or not valid text.
    #[serde(default)]
    pub missing: Option<String>,
    /// Changes when an attribute of a composite type in the column's type is added or dropped.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub composites: Option<String>,
    /// The types in the column's type that store an object's OID and print its name, as `regclass` does.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub naming_types: Vec<String>,
}

impl ColumnDefinition {
    pub fn names_objects(&self) -> bool {
        !self.naming_types.is_empty()
    }
}

impl Definition {
    /// A digest of what a `--mirror` copy must have before it takes this table's rows: the
    /// partitions, and the rules on who may read the rows.
    pub fn prerequisites(&self) -> u64 {
        let parts = self.parts.iter().map(|part| format!(" {} {}", part.oid, part.attachment));
        digest(self.access.clone() + &parts.collect::<String>())
    }

    /// Whether any column was added, dropped, altered or hidden by `later`, even if that was then undone.
    pub fn is_altered_in(&self, later: &Definition) -> bool {
        let [before, after] = [self, later].map(|table| {
            table.columns.iter().chain(&table.hidden).map(|it| (it.number, &it.version))
        });
        !before.eq(after)
            || self.hidden.len() != later.hidden.len()
            || (self.last_number > 0 && self.last_number != later.last_number)
    }

    /// The columns of the stream's rows, in their order: the hidden ones too.
    pub fn streamed(&self) -> Vec<&ColumnDefinition> {
        let mut all = Vec::from_iter(self.columns.iter().chain(&self.hidden));
        all.sort_by_key(|column| column.number);
        all
    }

    /// The columns that make up the `key` of the table's events.
    pub fn event_key(&self) -> &[String] {
        if self.identity_full { &self.primary_key } else { &self.identity }
    }

    /// Whether the table's events have a key, all of whose columns are published.
    pub fn has_whole_event_key(&self) -> bool {
        let key = self.event_key();
        !key.is_empty() && key.iter().all(|name| self.column(name).is_some())
    }

    /// Whether the key of the table's events is declared deferrable. A partition's may be so besides.
    pub fn has_deferrable_event_key(&self) -> bool {
        self.identity_full && self.primary_key_deferrable
    }

    pub fn hidden_numbers(&self) -> Vec<i16> {
        self.hidden.iter().map(|column| column.number).collect()
    }

    pub fn hides(&self, number: i16) -> bool {
        self.hidden.iter().any(|column| column.number == number)
    }

    /// Hides exactly these columns. They lose `missing`, which is one of their values.
    pub fn hide(&mut self, numbers: &[i16]) {
        let all = self.streamed().into_iter().cloned();
        (self.hidden, self.columns) = all.partition(|column| numbers.contains(&column.number));
        for column in &mut self.hidden {
            column.missing = None;
            self.stored.retain(|name| *name != column.name);
        }
    }

    /// The collations of the columns that do not use their type's default collation.
    pub fn collations(&self) -> impl Iterator<Item = &String> {
        self.columns.iter().filter_map(|column| column.collation.as_ref())
    }

    /// Whether the keys agree both by name and by number, since another column may have been given
    /// a key column's name.
    pub fn has_keys_of(&self, other: &Definition) -> bool {
        self.unique_keys() == other.unique_keys()
            && self.key_numbers() == other.key_numbers()
            && self.primary_key_deferrable == other.primary_key_deferrable
    }

    /// The published columns of the replica identity. They may match several rows, if the key has a
    /// generated column or belongs to the partitions alone.
    pub fn identity_columns(&self) -> impl Iterator<Item = &ColumnDefinition> {
        let key = match self.partition_identity.as_slice() {
            [] => &self.identity,
            of_partitions => of_partitions,
        };
        key.iter().filter_map(|name| self.column(name))
    }

    /// The primary key and the replica identity's index, without repeats, each if wholly published.
    pub fn unique_keys(&self) -> Vec<&[String]> {
        let mut keys = vec![self.primary_key.as_slice(), self.identity.as_slice()];
        keys.dedup();
        keys.retain(|key| !key.is_empty() && key.iter().all(|name| self.column(name).is_some()));
        keys
    }

    /// The columns that best tell the rows apart. None of them is ever null. Empty if there are none.
    pub fn key(&self) -> Vec<String> {
        let identity = || self.identity_columns().map(|column| column.name.clone()).collect();
        self.unique_keys().first().map_or_else(identity, |key| key.to_vec())
    }

    /// Whether a copy that was made to match this definition has the rows and columns of `other`.
    pub fn is_level_with(&self, other: &Definition) -> bool {
        let [ours, theirs] = [self, other].map(|it| {
            (it.oid, &it.name, it.file, &it.partitions, &it.membership, &it.row_filter, it.key())
        });
        let [own, others] = [self, other].map(|it| it.columns.iter().map(|it| &it.composites));
        ours == theirs && !self.is_altered_in(other) && own.eq(others)
    }

    /// The column numbers of [`Self::unique_keys`], which a rename does not change.
    pub fn key_numbers(&self) -> Vec<Vec<i16>> {
        let number = |name: &String| self.column(name).map(|column| column.number);
        self.unique_keys().iter().map(|key| key.iter().filter_map(number).collect()).collect()
    }

    pub fn column(&self, name: &str) -> Option<&ColumnDefinition> {
        self.columns.iter().find(|column| column.name == name)
    }

    /// A column keeps its number when it is renamed, and no other column ever gets that number.
    pub fn numbered(&self, number: i16) -> Option<&ColumnDefinition> {
        self.columns.iter().find(|column| column.number == number)
    }

    pub fn highest_number(&self) -> i16 {
        self.columns.iter().map(|column| column.number).fold(self.last_number, i16::max)
    }
}
