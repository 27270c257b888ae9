//! What a template may ask of the source. `content/` answers.

use crate::error::Result;
use crate::model::unchanged::{IncompleteRow, PresentValue};
use crate::source::lookup::Argument;

/// The queries that a template can run on the source database.
pub trait Lookups: Send + Sync {
    /// Whether `--lookup` defines a function of this name.
    fn has(&self, name: &str) -> bool;

    /// Gives the lookup's row as JSON, if there is a row. The query must see the transaction `xid`.
    fn call(
        &self,
        name: &str,
        arguments: Vec<Argument>,
        xid: Option<u32>,
    ) -> Result<Option<String>>;

    /// Reads from the source the current values of the row's columns at `indexes`.
    fn read_unchanged(&self, row: &IncompleteRow, indexes: &[usize]) -> Result<Vec<PresentValue>>;
}
