//! What the source's catalog shows now, and which of its tables a person wants loaded anew.

use crate::error::Result;
use crate::id::Origin;
use crate::lsn::Lsn;
use crate::model::definition::Definition;
use crate::model::table::Name;
use crate::pg::client::Client;
use crate::source::publication;

pub struct SourceTables {
    pub tables: Vec<Definition>,
    pub all_operations: bool,
    /// Where the stream stands, for a copy that has no position yet.
    pub position: Lsn,
    /// Changes were lost in this history, and the user has accepted that.
    pub gap: Option<Origin>,
    pub reload: Reload,
}

impl SourceTables {
    pub fn of(
        sql: &mut Client,
        publication: &str,
        position: Lsn,
        gap: Option<Origin>,
        reload: Reload,
    ) -> Result<Self> {
        let all_operations = publication::require(sql, publication)?.all_operations;
        Ok(SourceTables {
            tables: publication::tables(sql, publication)?,
            all_operations,
            position,
            gap,
            reload,
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reload {
    Nothing,
    All,
    /// Naming a table also allows replacing rows that we did not load.
    Named(Vec<Name>),
}

impl Reload {
    pub fn includes(&self, table: &Name) -> bool {
        *self == Reload::All || self.names(table)
    }

    pub fn names(&self, table: &Name) -> bool {
        matches!(self, Reload::Named(names) if names.contains(table))
    }
}
