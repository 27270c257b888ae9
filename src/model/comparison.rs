//! How a copy's table differs from the source's table.

use super::table::Name;

#[derive(Debug)]
pub struct Comparison {
    pub name: Name,
    pub source_rows: u64,
    pub copy_rows: u64,
    pub equal: bool,
    /// The names of the key columns, whose values identify the rows in [`Rows::examples`].
    pub key: Vec<String>,
    pub missing: Rows,
    pub extra: Rows,
    pub changed: Rows,
    /// Whether every difference was counted. False if there were too many.
    pub exhaustive: bool,
}

#[derive(Debug, Default)]
pub struct Rows {
    pub count: u64,
    pub examples: Vec<String>,
}
