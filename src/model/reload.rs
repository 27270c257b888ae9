//! Which tables the user wants loaded again from a new snapshot of the source.

use super::table::Name;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Reload {
    #[default]
    Nothing,
    All,
    /// Naming a table also lets walstep replace rows in the target table that it did not load.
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
