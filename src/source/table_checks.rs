//! What can be wrong with published tables, each finding with its fix.
//!
//! These only read the catalog. They wait for no table's lock, so `status` can ask them while a
//! migration runs.

use crate::error::{Error, Result};
use crate::model::table::Name;
use crate::pg::client::{Client, field};

/// A query about some tables and their partitions.
macro_rules! on_family {
    ($file:literal) => {
        concat!(
            include_str!("../../sql/table_family.sql"),
            include_str!(concat!("../../sql/", $file))
        )
    };
}

/// Refuses tables on which the application's UPDATE and DELETE fail once they are published.
pub fn check_identities(sql: &mut Client, publication: &str, tables: &[Name]) -> Result<()> {
    let keyless: Vec<String> =
        sql.column(on_family!("tables_without_identity.sql"), &[&quoted(tables), &false])?;
    if !keyless.is_empty() {
        return Err(Error::fatal(format!(
            "{} has no usable replica identity, so UPDATE and DELETE fail on it while it is \
             published",
            listed(&keyless)
        ))
        .fix(format!(
            "Add a primary key that is not deferrable, or give `walstep init` --identity-full, \
             which runs: {}",
            make_full(&keyless)
        )));
    }
    check_generated_identities(sql, publication, tables, &[])?;
    check_lists_and_filters(sql, publication, tables)
}

/// The tables and partitions that need `REPLICA IDENTITY FULL`, unless that would not help them.
pub fn needing_full(sql: &mut Client, publication: &str, tables: &[Name]) -> Result<Vec<String>> {
    let keyless =
        sql.column(on_family!("tables_without_identity.sql"), &[&quoted(tables), &true])?;
    check_generated_identities(sql, publication, tables, &keyless)?;
    Ok(keyless)
}

pub fn make_full(tables: &[String]) -> String {
    let alter = |table| format!("ALTER TABLE {table} REPLICA IDENTITY FULL;");
    tables.iter().map(alter).collect::<Vec<_>>().join(" ")
}

/// From 18 on, Postgres refuses to change a row whose identity it would not send whole.
fn check_generated_identities(
    sql: &mut Client,
    publication: &str,
    tables: &[Name],
    soon_full: &[String],
) -> Result<()> {
    if sql.version < 180_000 {
        return Ok(());
    }
    let query = on_family!("tables_with_generated_identity.sql");
    finding(
        sql.column(query, &[&quoted(tables), &publication, &soon_full])?,
        |generated: &[String]| {
            Error::fatal(format!(
            "the replica identity of {} has a generated column, so UPDATE and DELETE fail on it \
             while it is published",
            listed(generated)
        ))
        .fix(
            "Choose other columns with ALTER TABLE … REPLICA IDENTITY USING INDEX, or create the \
             publication yourself WITH (publish_generated_columns = stored)",
        )
        },
    )
}

/// Postgres accepts such a column list or row filter, and objects only at the next UPDATE.
fn check_lists_and_filters(sql: &mut Client, publication: &str, tables: &[Name]) -> Result<()> {
    let query = on_family!("unfit_lists_and_filters.sql");
    let mut faults = Vec::new();
    for row in sql.query(query, &[&quoted(tables), &publication])? {
        let fault = match (field(&row, "list_fails")?, field(&row, "is_full")?) {
            (true, true) => "has both REPLICA IDENTITY FULL and a column list",
            (true, false) => "has a column list that leaves out part of its replica identity",
            (false, _) => "has a row filter on a column outside its replica identity",
        };
        faults.push(format!("{} {fault}", field::<String>(&row, "name")?));
    }
    finding(faults, |faults| {
        Error::fatal(format!("{}, so UPDATE and DELETE fail on it", faults.join(", and "))).fix(
            "Publish it whole with `walstep init --remove-table NAME` and then `--table NAME`, or \
             give it a replica identity that lies within the list and takes in the filter",
        )
    })
}

/// Before 18, Postgres sends such a key without its generated column, and so it is no key.
pub fn check_keys(sql: &mut Client, publication: &str, tables: &[Name]) -> Result<()> {
    if sql.version >= 180_000 {
        return Ok(());
    }
    let query = on_family!("tables_with_generated_identity.sql");
    let none: &[String] = &[];
    finding(
        sql.column(query, &[&quoted(tables), &publication, &none])?,
        |generated: &[String]| {
            Error::fatal(format!(
                "the key of {} has a generated column, which Postgres does not send, so its events \
             have no key",
                listed(generated)
            ))
            .fix("To tell its rows apart by their old values: ALTER TABLE … REPLICA IDENTITY FULL")
        },
    )
}

/// Postgres refuses to publish such a table, but takes it as a partition without a word.
pub fn check_partitions(sql: &mut Client, tables: &[Name]) -> Result<()> {
    finding(
        sql.column(on_family!("unlogged_partitions.sql"), &[&quoted(tables)])?,
        |unlogged: &[String]| {
            Error::fatal(format!(
                "changes to the unlogged or foreign partition {} are never delivered",
                listed(unlogged)
            ))
            .fix("Run ALTER TABLE … SET LOGGED on it, or detach it")
        },
    )
}

/// A partition does not inherit its root's replica identity.
pub fn check_old_rows(sql: &mut Client, tables: &[Name]) -> Result<()> {
    finding(sql.column(on_family!("partitions_not_full.sql"), &[&quoted(tables)])?, |lacking| {
        Error::fatal(format!(
            "the partition {} lacks the REPLICA IDENTITY FULL of its root, so `before` holds only \
             its key",
            listed(lacking)
        ))
        .fix(format!("As its owner: {}", make_full(lacking)))
    })
}

/// A query on a parent shows its children's rows, but a publication of it does not.
pub fn check_children(sql: &mut Client, published: &[Name]) -> Result<()> {
    let rows = sql.query(on_family!("unpublished_children.sql"), &[&quoted(published)])?;
    finding(rows.iter().map(name_in).collect::<Result<_>>()?, |children: &[Name]| {
        Error::fatal(format!(
            "{} inherits from a published table and is not published, so its changes are never \
             delivered",
            listed(children)
        ))
        .fix(format!("Add it with `walstep init {}`", flags(children)))
    })
}

/// The name in a row's fields `schema` and `table`.
pub fn name_in(row: &postgres::Row) -> Result<Name> {
    Ok(Name { schema: field(row, "schema")?, table: field(row, "table")? })
}

/// For a sentence. A command that mends them names them all.
pub fn listed(tables: &[impl ToString]) -> String {
    const MOST_NAMED: usize = 20;
    let names: Vec<_> = tables.iter().take(MOST_NAMED).map(ToString::to_string).collect();
    match tables.len() - names.len() {
        0 => names.join(", "),
        more => format!("{} and {more} more", names.join(", ")),
    }
}

pub fn flags(tables: &[Name]) -> String {
    tables.iter().map(Name::flag).collect::<Vec<_>>().join(" ")
}

fn quoted(tables: &[Name]) -> Vec<String> {
    tables.iter().map(Name::sql).collect()
}

fn finding<T>(found: Vec<T>, describe: impl FnOnce(&[T]) -> Error) -> Result<()> {
    if found.is_empty() { Ok(()) } else { Err(describe(&found)) }
}
