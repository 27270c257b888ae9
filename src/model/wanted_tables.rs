//! Which tables the user wants read from a new snapshot of the source.

use std::sync::Arc;

use super::definition::Definition;
use super::table::{Name, Table};
use crate::protocol::pgoutput::Oid;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum WantedTables {
    #[default]
    Nothing,
    All,
    /// Naming a table also lets walstep replace rows in the target table that it did not load.
    Named(Vec<Name>),
    /// What is left of a snapshot that has begun. Each table may have a new name or a new OID.
    Rest(Vec<(Oid, Name)>),
}

impl WantedTables {
    pub fn of(tables: &[Arc<Table>]) -> Self {
        match tables {
            [] => WantedTables::Nothing,
            rest => WantedTables::Rest(rest.iter().map(|it| (it.oid, it.name.clone())).collect()),
        }
    }

    pub fn includes(&self, table: &Definition) -> bool {
        match self {
            WantedTables::Nothing => false,
            WantedTables::All => true,
            WantedTables::Named(names) => names.contains(&table.name),
            WantedTables::Rest(rest) => {
                rest.iter().any(|(oid, name)| *oid == table.oid || *name == table.name)
            }
        }
    }

    pub fn names(&self, table: &Name) -> bool {
        matches!(self, WantedTables::Named(names) if names.contains(table))
    }
}
