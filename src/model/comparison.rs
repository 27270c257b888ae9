//! How a table of a copy stands to that of its source.

use super::table::Name;

#[derive(Debug)]
pub struct Comparison {
    pub name: Name,
    pub source_rows: u64,
    pub copy_rows: u64,
    pub equal: bool,
    /// The columns that the examples show.
    pub key: Vec<String>,
    pub missing: Rows,
    pub extra: Rows,
    pub changed: Rows,
    /// If not, there were too many differences to count them all.
    pub exhaustive: bool,
}

#[derive(Debug, Default)]
pub struct Rows {
    pub count: u64,
    pub examples: Vec<String>,
}
