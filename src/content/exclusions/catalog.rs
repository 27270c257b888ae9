//! The catalog queries of `--exclude-column`. The catalog shows the present, which may be far ahead
//! of the rows in the stream. An exclusion's family is the tables in which it applies.

use std::collections::{BTreeSet, HashMap};

use super::ColumnName;
use super::family::Family;
use super::layout::{Layout, Layouts};
use crate::content::queries::Queries;
use crate::error::Result;
use crate::model::table::Name;
use crate::pg::client::Client;
use crate::protocol::pgoutput::Oid;
use crate::source::migration_names;

/// Updates the family from the catalog. Gives the layouts of its tables and of `others`.
pub fn read_family(queries: &Queries, family: &mut Family, others: &[Oid]) -> Result<Layouts> {
    let oids = |is_lookalike: bool| {
        let tables = family.tables.iter().filter(move |table| table.is_lookalike == is_lookalike);
        tables.map(|table| table.oid)
    };
    let roots: Vec<_> = oids(false).collect();
    let others: Vec<_> = oids(true).chain(others.iter().copied()).collect();
    let layouts = query_layouts(queries, Some(family.exclusion), &roots, &others)?;
    family.learn(&layouts);
    family.forget_oldest_dropped(&layouts);
    Ok(layouts)
}

/// As [`read_family`], but reads only `relations` if all are known, unchanged, and in the family by
/// name or descent. Reading all partitions for each partition would be quadratic.
pub fn read_tables(queries: &Queries, family: &mut Family, relations: &[Oid]) -> Result<Layouts> {
    if relations.iter().all(|&oid| family.table(oid).is_some_and(|table| !table.is_lookalike)) {
        let layouts = layouts(queries, relations)?;
        if !family.learn(&layouts) {
            return Ok(layouts);
        }
    }
    read_family(queries, family, relations)
}

/// Leaves out the relations that were dropped.
pub fn layouts(queries: &Queries, oids: &[Oid]) -> Result<Layouts> {
    query_layouts(queries, None, &[], oids)
}

fn query_layouts(
    queries: &Queries,
    named: Option<&ColumnName>,
    roots: &[Oid],
    others: &[Oid],
) -> Result<Layouts> {
    let schema = named.and_then(|name| name.schema.as_ref());
    let table = named.map(|name| &name.table);
    let query = include_str!("../../../sql/content/excluded_columns.sql");
    let layouts = queries.ask(|sql, source| {
        sql.json_rows::<Layout>(query, &[&schema, &table, &roots, &others, &source.slot])
    });
    let layouts = layouts.map_err(|error| error.context("--exclude-column"))?;
    Ok(layouts.into_iter().map(|layout| (layout.oid, layout)).collect())
}

/// The relations with enough of the family's column names to be taken for a shadow table: the copy
/// that an online schema change makes.
pub fn tables_like(sql: &mut Client, family: &Family) -> Result<BTreeSet<Oid>> {
    let names = family.tables.iter().flat_map(|table| table.columns.iter().flatten());
    let names: Vec<_> = names.collect::<BTreeSet<_>>().into_iter().collect();
    let fewest = migration_names::fewest_shared(family.fewest_other_columns()) as i64;
    let query = include_str!("../../../sql/content/tables_with_like_columns.sql");
    Ok(sql.column::<Oid>(query, &[&names, &fewest])?.into_iter().collect())
}

/// Gives the relations whose rows each type can hold, or `None` if the type or a part of it was
/// dropped. `xid` is the oldest transaction whose rows are examined.
pub fn type_contents(
    sql: &mut Client,
    types: &[Oid],
    xid: Option<u32>,
) -> Result<HashMap<Oid, Option<Vec<Oid>>>> {
    if types.is_empty() {
        return Ok(HashMap::new());
    }
    let query = include_str!("../../../sql/content/rows_in_types.sql");
    Ok(sql.json_rows(query, &[&types, &xid.map(i64::from)])?.into_iter().collect())
}

/// The oid of the table that has this name now, and the type of each of its columns.
pub fn column_types(sql: &mut Client, name: &Name) -> Result<(Option<Oid>, HashMap<String, Oid>)> {
    let query = include_str!("../../../sql/content/column_types_by_name.sql");
    Ok(sql.json_rows(query, &[&name.schema, &name.table])?.pop().unwrap_or_default())
}
