//! Notices when the text by which a table's rows are known changes with no event.
//!
//! Renaming an enum's label changes every row that has it, and so does renaming a table that a
//! `regclass` names. A row that was read before the rename would not be recognised in a later change.

use super::chunks::was_altered;
use crate::error::Result;
use crate::model::definition::Definition;
use crate::model::table::Table;
use crate::pg::client::Client;
use crate::protocol::pgoutput::{FIRST_USER_OID, Oid};

/// Of the types in a table's [identifying columns](Table::identifying_columns).
#[derive(Clone, PartialEq, Eq)]
pub struct TypeVersions {
    types: Vec<Oid>,
    pub text: String,
    /// Those of the columns that name objects.
    pub naming_columns: Vec<String>,
}

impl TypeVersions {
    /// Gives `None` if no migration can change how those types print.
    pub fn read(sql: &mut Client, table: &Table, definition: &Definition) -> Result<Option<Self>> {
        let columns = || table.identifying_columns().filter_map(|it| definition.column(&it.name));
        let changeable = columns().filter(|it| it.type_oid >= FIRST_USER_OID || it.names_objects());
        let types = Vec::from_iter(changeable.map(|column| column.type_oid));
        if types.is_empty() {
            return Ok(None);
        }
        let text = present_text(sql, &types)?;
        let naming_columns =
            columns().filter(|it| it.names_objects()).map(|it| it.name.clone()).collect();
        Ok((!text.is_empty()).then_some(TypeVersions { types, text, naming_columns }))
    }

    pub fn require_unaltered(&self, sql: &mut Client, table: &Table) -> Result<()> {
        let is_same = present_text(sql, &self.types)? == self.text;
        if is_same { Ok(()) } else { Err(was_altered(&table.name)) }
    }
}

fn present_text(sql: &mut Client, types: &[Oid]) -> Result<String> {
    sql.value(include_str!("../../sql/source/type_versions.sql"), &[&types])
}
