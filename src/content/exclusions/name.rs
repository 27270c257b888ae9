//! A column as `--exclude-column` and `--keep-column` name it.

use std::fmt;

use crate::model::table::Name;
use crate::pg::quote;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ColumnName {
    /// With `None`, the name applies in every schema.
    pub schema: Option<String>,
    pub table: String,
    pub column: String,
}

impl ColumnName {
    /// Parses `[SCHEMA.]TABLE.COLUMN`, with SQL's rules for case and double quotes.
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        const EXPECTED: &str = "expected one TABLE.COLUMN or SCHEMA.TABLE.COLUMN";
        let mut names = quote::split_dotted(text).filter(|it| it.len() <= 3).ok_or(EXPECTED)?;
        let column = names.pop().ok_or(EXPECTED)?;
        let table = names.pop().ok_or(EXPECTED)?;
        Ok(ColumnName { schema: names.pop(), table, column })
    }

    pub fn of(table: &Name, column: &str) -> Self {
        let Name { schema, table } = table.clone();
        ColumnName { schema: Some(schema), table, column: column.to_owned() }
    }

    /// Whether this is a column of the table `name`.
    pub fn names(&self, name: &Name) -> bool {
        self.table == name.table && self.schema.as_ref().is_none_or(|schema| *schema == name.schema)
    }

    pub fn is(&self, table: &Name, column: &str) -> bool {
        self.names(table) && self.column == column
    }
}

impl fmt::Display for ColumnName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let as_typed = |name: &String| {
            let is_plain = |byte: u8| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_');
            if name.bytes().all(is_plain) { name.clone() } else { quote::identifier(name) }
        };
        let names = self.schema.iter().chain([&self.table, &self.column]);
        f.write_str(&names.map(as_typed).collect::<Vec<_>>().join("."))
    }
}
