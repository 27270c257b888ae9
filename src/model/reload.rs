//! Which tables the user wants loaded again.

use super::table::Name;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Reload {
    #[default]
    Nothing,
    All,
    /// Naming a table also lets a Postgres copy replace rows that walstep did not load.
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
