//! A table and its columns as the catalog shows them now, with the columns that were dropped.

use std::collections::HashMap;

use serde::Deserialize;

use crate::model::table::Name;
use crate::protocol::pgoutput::Oid;

/// A row of `sql/content/excluded_columns.sql`.
#[derive(Deserialize)]
pub struct Layout {
    pub oid: Oid,
    pub name: Name,
    /// The exclusion names the table, or the table descends from a table of the family.
    pub is_in_family: bool,
    pub is_parent: bool,
    /// The tables of which this table is a partition.
    pub ancestors: Vec<Oid>,
    pub columns: Vec<LayoutColumn>,
}

#[derive(Default, Deserialize)]
pub struct LayoutColumn {
    /// `None` if the column was dropped.
    pub name: Option<String>,
    pub is_generated: bool,
    pub is_key: bool,
    /// The transaction that last added, altered or dropped the column. `None` if that was so long
    /// ago that the transaction's id has wrapped around.
    pub altered_by: Option<u32>,
    /// That transaction may have committed after rows that the slot still holds, whatever its id.
    pub may_be_in_backlog: bool,
}

pub type Layouts = HashMap<Oid, Layout>;

impl Layout {
    pub fn column_names(&self) -> impl Iterator<Item = &str> {
        self.columns.iter().filter_map(|column| column.name.as_deref())
    }
}

impl LayoutColumn {
    /// Transaction `xid` itself counts, since the stream does not say where in it the DDL stood.
    pub fn may_be_altered_since(&self, xid: u32) -> bool {
        self.altered_by.is_some_and(|altered_by| altered_by.wrapping_sub(xid).cast_signed() >= 0)
    }
}
