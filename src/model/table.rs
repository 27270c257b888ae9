//! A table's shape at one point in the stream.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::pg::quote;
use crate::protocol::pgoutput::{Attribute, Oid};

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Name {
    pub schema: String,
    pub table: String,
}

impl Name {
    pub fn sql(&self) -> String {
        quote::qualified(&self.schema, &self.table)
    }

    /// The `--table` flag that names this table in a shell.
    pub fn flag(&self) -> String {
        format!("--table {}", quote::shell_word(&self.to_string()))
    }

    /// The command that makes a copy of this table equal to its source.
    pub fn repair_command(&self) -> String {
        format!("walstep verify --repair {}", self.flag())
    }
}

/// As a person would type the name: a part is quoted only if its characters require that.
impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [schema, table] = [&self.schema, &self.table].map(|part| {
            let plain = part.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'))
                && !part.starts_with(|letter: char| letter.is_ascii_digit());
            if plain { part.clone() } else { quote::identifier(part) }
        });
        write!(f, "{schema}.{table}")
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Table {
    pub oid: Oid,
    pub name: Name,
    /// Whether updates and deletes carry the whole old row.
    pub identity_full: bool,
    /// Postgres does not send every column of the key, so the key may match several rows. Also set
    /// for a replayed Debezium record that does not name its key.
    pub partial_key: bool,
    /// Rows may share a key until their transaction commits, so a delete by key may hit another row.
    pub deferrable_key: bool,
    pub columns: Vec<Column>,
}

impl Table {
    /// Whether the table comes from a replayed record that does not say which columns are the key.
    pub fn is_key_unknown(&self) -> bool {
        self.partial_key && self.columns.iter().any(Column::is_from_a_file)
    }

    pub fn has_whole_key(&self) -> bool {
        !self.partial_key && self.columns.iter().any(|column| column.key)
    }

    /// The columns that tell a change's row from all others: the key, unless rows may share it.
    pub fn identifying_columns(&self) -> impl Iterator<Item = &Column> {
        let is_unique = self.has_whole_key() && !self.deferrable_key;
        self.columns.iter().filter(move |column| column.key || !is_unique)
    }

    /// Orders the key's columns like the first of `indexes` that has the most of them. The catalog
    /// may be ahead of the stream, so a column that was renamed since takes the place left over.
    pub fn with_key_order(mut self, indexes: &[&[String]]) -> Self {
        let key = self.columns.iter().filter(|column| column.key);
        let key: Vec<String> = key.map(|column| column.name.clone()).collect();
        let lacking = |index: &&[String]| key.iter().filter(|name| !index.contains(name)).count();
        let index = indexes.iter().copied().min_by_key(lacking).unwrap_or_default();
        let mut left_over =
            (0..).filter(|&place| index.get(place).is_none_or(|it| !key.contains(it)));
        for column in self.columns.iter_mut().filter(|column| column.key) {
            let place = index.iter().position(|name| *name == column.name);
            column.place_in_key = place.or_else(|| left_over.next()).unwrap_or_default();
        }
        self
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Column {
    pub name: String,
    pub type_oid: Oid,
    pub type_modifier: i32,
    /// Whether the column is in the replica identity (for REPLICA IDENTITY FULL, the primary key).
    pub key: bool,
    /// For a column of the key, its place in the key's own order, which may not be the table's.
    pub place_in_key: usize,
    pub format: ValueType,
    pub base: BaseType,
    /// `"name":`, ready for JSON.
    pub label: Vec<u8>,
}

/// The type of a column's values or of their elements, seen through any domains.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct BaseType {
    pub oid: Oid,
    pub name: String,
    /// The column's own modifier, or else that of its domain; -1 for none.
    pub modifier: i32,
}

impl BaseType {
    /// This type with the modifier of a column or a domain, unless that modifier is -1.
    pub fn modified(self, modifier: i32) -> Self {
        if modifier < 0 { self } else { BaseType { modifier, ..self } }
    }
}

impl Column {
    /// Whether the column comes from a replayed file. Its values are then the file's JSON.
    pub fn is_from_a_file(&self) -> bool {
        self.type_oid == 0
    }

    pub fn new(attribute: Attribute, format: ValueType, base: BaseType) -> Self {
        let Attribute { name, identity: key, type_oid, type_modifier } = attribute;
        let mut label = serde_json::to_vec(&name).unwrap_or_default();
        label.push(b':');
        let base = base.modified(type_modifier);
        Column { name, type_oid, type_modifier, key, place_in_key: 0, format, base, label }
    }
}

/// The structure of a column's type, as far as it decides how values are written.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ValueType {
    Text,
    Boolean,
    Number,
    Timestamp,
    Json,
    Array {
        element: Box<ValueType>,
        delimiter: u8,
    },
    /// `int2vector` and `oidvector`: arrays that print with spaces and no braces.
    Vector(Box<ValueType>),
}

impl ValueType {
    /// For a type that is neither a domain nor an ordinary array. These OIDs never change.
    pub fn of_base_type(oid: Oid) -> Self {
        match oid {
            16 => ValueType::Boolean,
            20 | 21 | 23 | 700 | 701 | 1700 => ValueType::Number,
            1114 | 1184 => ValueType::Timestamp,
            114 | 3802 => ValueType::Json,
            22 => ValueType::Vector(Box::new(ValueType::Number)),
            30 => ValueType::Vector(Box::new(ValueType::Text)),
            _ => ValueType::Text,
        }
    }
}
