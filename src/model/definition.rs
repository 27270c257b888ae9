//! A published table as the source's catalog describes it (`sql/published_tables.sql`).
//!
//! A copy stores the definition that it loaded each table under, so this is a stored format.

use serde::{Deserialize, Serialize};

use super::table::{Name, Table};
use crate::protocol::pgoutput::Oid;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Definition {
    pub oid: Oid,
    #[serde(flatten)]
    pub name: Name,
    /// Only those that are published.
    pub columns: Vec<ColumnDefinition>,
    pub primary_key: Vec<String>,
    pub primary_key_deferrable: bool,
    /// The columns of the replica identity's index; none under FULL.
    pub identity: Vec<String>,
    pub identity_full: bool,
    pub row_filter: Option<String>,
    /// For a partitioned table, changes when a partition comes, goes or is truncated.
    pub partitions: Option<String>,
    /// Changes when the table leaves the publication and returns, or the publication is altered.
    pub membership: String,
    /// Changes when the table is rewritten or truncated.
    pub file: Oid,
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
}

impl Definition {
    /// Whether rows may have changed without an event since `loaded` described the table.
    pub fn outdates(&self, loaded: &Definition) -> bool {
        let columns = || self.columns.iter().zip(&loaded.columns);
        // ALTER … TYPE … USING can keep the type. It shows as a new file together with an altered
        // column; TRUNCATE and VACUUM FULL bring only the one, SET DEFAULT only the other.
        let rewritten = self.file != loaded.file && columns().any(|(a, b)| a.version != b.version);
        rewritten
            || self.columns.len() != loaded.columns.len()
            || columns().any(|(a, b)| a.number != b.number || a.shape() != b.shape())
            || (self.oid, &self.row_filter) != (loaded.oid, &loaded.row_filter)
            || (&self.partitions, &self.membership) != (&loaded.partitions, &loaded.membership)
            || !self.has_keys_of(loaded)
    }

    pub fn has_keys_of(&self, other: &Definition) -> bool {
        self.unique_keys() == other.unique_keys()
            && self.primary_key_deferrable == other.primary_key_deferrable
    }

    /// Whether rows of this shape are rows of the table as it is defined here.
    pub fn describes(&self, table: &Table) -> bool {
        let shapes = table.columns.iter().map(|c| (c.name.as_str(), c.type_oid, c.type_modifier));
        (self.oid, &self.name) == (table.oid, &table.name)
            && self.columns.iter().map(ColumnDefinition::shape).eq(shapes)
    }

    /// The primary key and the identity's index, where they differ and are wholly published.
    pub fn unique_keys(&self) -> Vec<&[String]> {
        let mut keys = vec![self.primary_key.as_slice(), self.identity.as_slice()];
        keys.dedup();
        keys.retain(|key| !key.is_empty() && key.iter().all(|name| self.column(name).is_some()));
        keys
    }

    pub fn column(&self, name: &str) -> Option<&ColumnDefinition> {
        self.columns.iter().find(|column| column.name == name)
    }
}

impl ColumnDefinition {
    fn shape(&self) -> (&str, Oid, i32) {
        (&self.name, self.type_oid, self.type_modifier)
    }
}
