//! How a table in the copy (the database that walstep replicates into) differs from the source.

use super::table::Name;

#[derive(Debug)]
pub struct Comparison {
    pub name: Name,
    pub source_rows: u64,
    pub copy_rows: u64,
    pub equal: bool,
    /// The names of the key columns, whose values identify the rows in [`Rows::examples`].
    pub key: Vec<String>,
    /// The rows that only the source has.
    pub missing: Rows,
    /// The rows that only the copy has.
    pub extra: Rows,
    /// The rows that both have under the same key, but with different values.
    pub changed: Rows,
    /// Whether every difference was counted. False if there were too many.
    pub exhaustive: bool,
}

#[derive(Debug, Default)]
pub struct Rows {
    pub count: u64,
    pub examples: Vec<String>,
}
