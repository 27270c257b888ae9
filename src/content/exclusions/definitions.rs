//! Applies the exclusions to tables as the catalog defines them, for a copy. A definition is judged
//! like any version of a table in the stream.
//!
//! A copy's loads move rows that no one parses. So a column that holds whole rows of an excluded
//! table, which only its values show, is searched for before its table is loaded.

use std::collections::HashSet;
use std::sync::Arc;

use postgres::types::Type;

use super::Exclusions;
use super::values::RowPattern;
use super::version::TableVersion;
use crate::error::Result;
use crate::model::definition::{ColumnDefinition, Definition};
use crate::model::table::{BaseType, Column, Table, ValueType};
use crate::model::{Cell, Tuple};
use crate::pg::quote;
use crate::protocol::pgoutput::{Attribute, FIRST_USER_OID, Oid};
use crate::protocol::{Cursor, copy_text};
use crate::source::chunks::Scan;
use crate::source::rows::{Reading, Rows};

/// The built-in types that can hold any text.
const TEXTUAL: [Type; 10] = [
    Type::TEXT,
    Type::TEXT_ARRAY,
    Type::VARCHAR,
    Type::VARCHAR_ARRAY,
    Type::BPCHAR,
    Type::BPCHAR_ARRAY,
    Type::JSON,
    Type::JSON_ARRAY,
    Type::JSONB,
    Type::JSONB_ARRAY,
];

/// A search for the columns that hold whole rows. It needs no access to its [`Exclusions`].
pub struct HolderSearch {
    patterns: Vec<RowPattern>,
    /// See [`Exclusions::row_holders`].
    known: HashSet<(Oid, String, String)>,
    /// See [`Exclusions::found_holders`].
    found: HashSet<(Oid, i16, String)>,
}

impl Exclusions {
    /// Gives the numbers of the columns to hide in each table.
    pub fn hidden_in(&mut self, definitions: &[&Definition]) -> Result<Vec<Vec<i16>>> {
        for (oid, number, exclusion) in &self.found_holders {
            let columns =
                definitions.iter().filter(|it| it.oid == *oid).flat_map(|it| it.streamed());
            let found = columns.filter(|column| column.number == *number);
            self.row_holders.extend(found.map(|it| (*oid, it.name.clone(), exclusion.clone())));
        }
        let tables = Vec::from_iter(definitions.iter().map(|it| Arc::new(version_of(it))));
        self.decide(tables.iter().map(|table| TableVersion::new(table, None)).collect())?;
        let hidden = |(definition, table): (&&Definition, &Arc<Table>)| {
            let marked = definition.streamed().into_iter().zip(self.shown(table).unwrap_or(&[]));
            marked.filter(|(_, is_shown)| !**is_shown).map(|(column, _)| column.number).collect()
        };
        Ok(definitions.iter().zip(&tables).map(hidden).collect())
    }

    /// Comes after [`Self::hidden_in`], which makes the patterns.
    pub fn start_search(&self) -> HolderSearch {
        HolderSearch {
            patterns: self.patterns.clone(),
            known: self.row_holders.clone(),
            found: HashSet::new(),
        }
    }

    pub fn end_search(&mut self, search: HolderSearch) {
        self.found_holders.extend(search.found);
    }
}

impl HolderSearch {
    /// Reads only the rows that the server cannot rule out.
    pub fn run(
        &mut self,
        rows: &mut Rows,
        tables: &[Definition],
        may_go_on: &mut dyn FnMut() -> Result<()>,
    ) -> Result<()> {
        let with_reading = |table| Some((table, self.reading(table)?));
        let (tables, mut readings): (Vec<_>, Vec<_>) =
            tables.iter().filter_map(with_reading).unzip();
        if readings.is_empty() {
            return Ok(());
        }
        let mut tuple = Vec::new();
        rows.search(&mut readings, |chunks| {
            while let Some(chunk) = chunks.next(&mut *may_go_on)? {
                may_go_on()?;
                chunk.for_each(|index, line| {
                    tuple.clear();
                    copy_text::to_tuple(line, tables[index].columns.len() as u16, &mut tuple);
                    self.examine(tables[index], Tuple::parse(&mut Cursor(&tuple))?);
                    Ok(())
                })?;
            }
            Ok(())
        })
    }

    /// `None` if no column of the table is in question.
    fn reading(&self, table: &Definition) -> Option<Reading> {
        let mut conditions = Vec::new();
        for column in table.columns.iter().filter(|column| can_hold_rows(column)) {
            let open = self.patterns.iter().filter(|it| !self.is_known(table, column, it));
            conditions.extend(open.map(|pattern| pattern.may_match(&column.name)));
        }
        (!conditions.is_empty()).then(|| Reading {
            scan: Scan::published(table, Some(&format!("({})", conditions.join(" OR ")))),
            columns: quote::identifiers(table.columns.iter().map(|column| &column.name)),
        })
    }

    fn is_known(&self, table: &Definition, column: &ColumnDefinition, of: &RowPattern) -> bool {
        self.known.contains(&(table.oid, column.name.clone(), of.exclusion.clone()))
    }

    fn examine(&mut self, table: &Definition, row: Tuple<'_>) {
        for (column, cell) in table.columns.iter().zip(row.cells()) {
            let Cell::Text(value) = cell else { continue };
            for pattern in
                self.patterns.iter().filter(|it| it.matches(value, &table.name, row, false))
            {
                self.found.insert((table.oid, column.number, pattern.exclusion.clone()));
            }
        }
    }
}

fn can_hold_rows(column: &ColumnDefinition) -> bool {
    column.type_oid >= FIRST_USER_OID || TEXTUAL.iter().any(|it| it.oid() == column.type_oid)
}

/// The table as the stream would describe it, as far as a verdict depends on that.
fn version_of(definition: &Definition) -> Table {
    let Definition { oid, name, identity_full, primary_key, identity, .. } = definition;
    let key = if *identity_full { primary_key } else { identity };
    let column = |it: &ColumnDefinition| {
        let attribute = Attribute {
            name: it.name.clone(),
            identity: key.contains(&it.name),
            type_oid: it.type_oid,
            type_modifier: it.type_modifier,
        };
        Column::new(attribute, ValueType::Text, BaseType::default())
    };
    Table {
        oid: *oid,
        name: name.clone(),
        identity_full: *identity_full,
        partial_key: false,
        deferrable_key: false,
        columns: definition.streamed().into_iter().map(column).collect(),
    }
}
