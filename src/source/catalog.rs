//! What the stream does not say about a table: what its types are made of, and its primary key.
//!
//! The catalog shows the present, and the stream may be far behind. So whatever the stream says
//! wins, and the catalog only fills in the rest.

use std::collections::HashMap;

use postgres::types::{Kind, Type};

use super::identities::{Identities, Identity};
use crate::error::Result;
use crate::model::definition::Definition;
use crate::model::table::{BaseType, Column, Name, Table, ValueType};
use crate::pg::client::{Client, field};
use crate::protocol::pgoutput::{Attribute, Oid, Relation};

pub struct Catalog {
    pub sql: Client,
    /// A type's structure never changes while its OID lives.
    structures: HashMap<Oid, (ValueType, BaseType)>,
    /// The schema and name that the stream gave for a type.
    pub type_names: HashMap<Oid, (String, String)>,
    identities: Identities,
}

impl Catalog {
    pub fn new(sql: Client) -> Self {
        Catalog {
            sql,
            structures: HashMap::new(),
            type_names: HashMap::new(),
            identities: Identities::default(),
        }
    }

    /// Completes a Relation message from the catalog. `xid` is the transaction that it came in.
    pub fn table_of_relation(&mut self, relation: Relation, xid: u32) -> Result<Table> {
        let Relation { oid, schema, name, mut identity_full, mut attributes } = relation;
        let Identity { primary_key, index, perhaps_unsent, deferrable_key, partitions_full } =
            self.identities.of(&mut self.sql, oid, xid)?;
        let mut partial_key = false;
        if identity_full || !attributes.iter().any(|attribute| attribute.identity) {
            let keyed = identity_full && covers(&attributes, &primary_key);
            for attribute in &mut attributes {
                attribute.identity = keyed && primary_key.contains(&attribute.name);
            }
            // The message describes the root, but a partition's own identity shapes its old rows.
            identity_full = partitions_full.unwrap_or(identity_full);
        } else {
            partial_key = !covers(&attributes, &perhaps_unsent);
        }
        let name = Name { schema, table: name };
        let columns = self.columns(attributes)?;
        let table = Table { oid, name, identity_full, partial_key, deferrable_key, columns };
        Ok(table.with_key_order(&[&primary_key, &index]))
    }

    pub fn table_of_definition(&mut self, definition: &Definition) -> Result<Table> {
        let Definition { oid, name, identity_full, primary_key, identity, columns, .. } =
            definition;
        let key = if *identity_full { primary_key } else { identity };
        let whole_key = key.iter().all(|name| definition.column(name).is_some());
        let keyed = whole_key || !identity_full;
        let attributes = columns.iter().map(|column| Attribute {
            name: column.name.clone(),
            identity: keyed && key.contains(&column.name),
            type_oid: column.type_oid,
            type_modifier: column.type_modifier,
        });
        let table = Table {
            oid: *oid,
            name: name.clone(),
            identity_full: *identity_full,
            partial_key: keyed && !whole_key,
            deferrable_key: definition.has_deferrable_event_key(),
            columns: self.columns(attributes.collect())?,
        };
        Ok(table.with_key_order(&[primary_key, identity]))
    }

    pub(super) fn columns(&mut self, attributes: Vec<Attribute>) -> Result<Vec<Column>> {
        let column = |attribute: Attribute| {
            let (format, base) = self.structure(attribute.type_oid)?;
            Ok(Column::new(attribute, format, base))
        };
        attributes.into_iter().map(column).collect()
    }

    fn structure(&mut self, oid: Oid) -> Result<(ValueType, BaseType)> {
        if let Some(structure) = self.structures.get(&oid) {
            return Ok(structure.clone());
        }
        // Postgres's own base types have fixed OIDs, so they need no round trip.
        if let Some(built_in) = Type::from_oid(oid).filter(|it| *it.kind() == Kind::Simple) {
            let base = BaseType { oid, name: built_in.name().to_owned(), modifier: -1 };
            return Ok((ValueType::of_base_type(oid), base));
        }
        let (schema, name) = self.type_names.get(&oid).cloned().unwrap_or_default();
        let query = include_str!("../../sql/source/type_structure.sql");
        let structure = match self.sql.optional_row(query, &[&oid, &schema, &name])? {
            Some(row) => match (field(&row, "base")?, field(&row, "element")?) {
                (Some(base), _) => {
                    let (format, base) = self.structure(base)?;
                    (format, base.modified(field(&row, "modifier")?))
                }
                (None, Some(element)) => {
                    let (element, base) = self.structure(element)?;
                    let delimiter = field::<i8>(&row, "delimiter")? as u8;
                    (ValueType::Array { element: Box::new(element), delimiter }, base)
                }
                (None, None) => {
                    let oid = field(&row, "oid")?;
                    let base = BaseType { oid, name: field(&row, "name")?, modifier: -1 };
                    (ValueType::of_base_type(oid), base)
                }
            },
            // The type was dropped. An array type's name is `_` and then its element's name.
            None if name.starts_with('_') => {
                let element = Box::new(ValueType::Text);
                (ValueType::Array { element, delimiter: b',' }, BaseType::default())
            }
            None => (ValueType::Text, BaseType::default()),
        };
        self.structures.insert(oid, structure.clone());
        Ok(structure)
    }
}

fn covers(attributes: &[Attribute], names: &[String]) -> bool {
    names.iter().all(|name| attributes.iter().any(|attribute| attribute.name == *name))
}
