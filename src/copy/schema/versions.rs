//! Tells which tables have changed on either server, without reading them.

use std::collections::HashMap;

use crate::error::Result;
use crate::model::table::Name;
use crate::pg::client::{Client, Params, field};
use crate::protocol::pgoutput::Oid;

/// Tables are read this many at a time, which bounds the memory for the answer.
pub const AT_ONCE: usize = 500;

/// Changes when anything that the copy reads about a table does.
pub type Version = i64;

/// Of the tables that the publication may cover: all, or those `among` these.
pub fn at_source(
    sql: &mut Client,
    publication: Oid,
    among: Option<&[Oid]>,
) -> Result<HashMap<Oid, Version>> {
    let tables = include_str!("../../../sql/copy/schema/publishable_tables.sql");
    let rows = read(sql, tables, &[&publication, &among])?;
    rows.iter().map(|row| Ok((field(row, "oid")?, field(row, "version")?))).collect()
}

/// Of those of the named tables that exist.
pub fn in_target<'a>(
    sql: &mut Client,
    names: impl Iterator<Item = &'a Name>,
) -> Result<HashMap<Name, Version>> {
    const NAMED: &str = "SELECT c.oid FROM unnest($1::text[], $2::text[]) named (schema_name, table_name) \
        JOIN pg_namespace n ON n.nspname = schema_name::name \
        JOIN pg_class c ON c.relnamespace = n.oid AND c.relname = table_name::name AND c.relkind IN ('r', 'p')";
    let (schemas, tables): (Vec<_>, Vec<_>) = names.map(|name| (&name.schema, &name.table)).unzip();
    let named = |row| {
        let name = Name { schema: field(row, "schema")?, table: field(row, "table")? };
        Ok((name, field(row, "version")?))
    };
    read(sql, NAMED, &[&schemas, &tables])?.iter().map(named).collect()
}

fn read(sql: &mut Client, tables: &str, params: Params<'_>) -> Result<Vec<postgres::Row>> {
    let query =
        format!(include_str!("../../../sql/copy/schema/table_versions.sql"), tables = tables);
    sql.query(&query, params)
}
