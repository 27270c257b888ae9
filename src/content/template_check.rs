//! What a route's templates are checked against at its start, and what the checks find.

use super::exclusions::ColumnName;
use crate::error::Error;
use crate::model::definition::Definition;
use crate::source::Source;
use crate::template::Uses;

pub struct TemplateCheck<'a> {
    pub source: &'a Source,
    /// The name of each template's setting, with what that template reads.
    pub uses: &'a [(&'static str, Uses)],
    pub published: &'a [Definition],
    pub excluded: &'a [ColumnName],
    pub warnings: &'a mut Vec<Error>,
    /// The findings that only `doctor` reports.
    pub advice: &'a mut Vec<Error>,
}

/// The columns that make up the `key` of the table's events.
pub fn key_of(table: &Definition) -> &[String] {
    if table.identity_full { &table.primary_key } else { &table.identity }
}
