//! Which tables the user wants loaded again from a new snapshot of the source.

use std::sync::Arc;

use super::definition::Definition;
use super::table::{Name, Table};
use crate::protocol::pgoutput::Oid;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Resync {
    #[default]
    Nothing,
    All,
    /// Naming a table also lets walstep replace rows in the target table that it did not load.
    Named(Vec<Name>),
    /// What is left of a snapshot that has begun. Each table may have a new name or a new OID.
    Rest(Vec<(Oid, Name)>),
}

impl Resync {
    pub fn of(tables: &[Arc<Table>]) -> Self {
        match tables {
            [] => Resync::Nothing,
            rest => Resync::Rest(rest.iter().map(|it| (it.oid, it.name.clone())).collect()),
        }
    }

    pub fn includes(&self, table: &Definition) -> bool {
        match self {
            Resync::Nothing => false,
            Resync::All => true,
            Resync::Named(names) => names.contains(&table.name),
            Resync::Rest(rest) => {
                rest.iter().any(|(oid, name)| *oid == table.oid || *name == table.name)
            }
        }
    }

    pub fn names(&self, table: &Name) -> bool {
        matches!(self, Resync::Named(names) if names.contains(table))
    }
}
