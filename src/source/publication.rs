//! The publication, and the tables in it.

use crate::error::{Error, Result, SqlState};
use crate::model::definition::Definition;
use crate::model::table::Name;
use crate::pg::client::{Client, field};
use crate::pg::quote;

pub struct Publication {
    /// Insert, update, delete and truncate.
    pub all_operations: bool,
    /// It publishes updates or deletes, which then fail on a table with no replica identity.
    pub needs_identity: bool,
    comment: Option<String>,
}

impl Publication {
    pub fn was_created_for(&self, slot: &str) -> bool {
        self.comment == Some(signature(slot))
    }
}

/// The comment by which `drop` knows a publication that `init` made. A stored format.
fn signature(slot: &str) -> String {
    format!("Created by walstep init for slot {slot}")
}

pub fn find(sql: &mut Client, name: &str) -> Result<Option<Publication>> {
    let Some(row) = sql.optional_row(include_str!("../../sql/publication.sql"), &[&name])? else {
        return Ok(None);
    };
    Ok(Some(Publication {
        all_operations: field(&row, "all_operations")?,
        needs_identity: field(&row, "needs_identity")?,
        comment: field(&row, "comment")?,
    }))
}

pub fn require(sql: &mut Client, name: &str) -> Result<Publication> {
    find(sql, name)?.ok_or_else(|| {
        Error::fatal(format!("the publication {name:?} does not exist"))
            .fix("Create it with `walstep init --table NAME`, or name another with --publication")
    })
}

pub fn tables(sql: &mut Client, name: &str) -> Result<Vec<Definition>> {
    let rows = sql.column::<String>(include_str!("../../sql/published_tables.sql"), &[&name]);
    let rows = rows.map_err(|error| match error.sqlstate() {
        Some(&SqlState::QUERY_CANCELED) => error.context("cannot list the published tables").fix(
            "Another session may hold an exclusive lock on one. If they are very many, raise \
             --timeout",
        ),
        _ => error,
    })?;
    let unreadable = |error| Error::fatal(format!("cannot read the source's catalog: {error}"));
    rows.iter().map(|json| serde_json::from_str(json).map_err(unreadable)).collect()
}

pub fn create(
    sql: &mut Client,
    name: &str,
    slot: &str,
    tables: &[Name],
    insert_only: bool,
) -> Result<()> {
    let name = quote::identifier(name);
    let comment = quote::literal(&signature(slot));
    let publish = if insert_only { "insert" } else { "insert, update, delete, truncate" };
    sql.execute(&format!(
        "CREATE PUBLICATION {name} FOR TABLE {} WITH (publish = '{publish}', \
         publish_via_partition_root = true);
         COMMENT ON PUBLICATION {name} IS {comment}",
        tables.iter().map(only).collect::<Vec<_>>().join(", ")
    ))
}

/// The statement that adds a table, for us to run or to hand to a role that may.
pub fn addition(name: &str, table: &Name) -> String {
    format!("ALTER PUBLICATION {} ADD TABLE {}", quote::identifier(name), only(table))
}

pub fn remove(sql: &mut Client, name: &str) -> Result<()> {
    sql.execute(&format!("DROP PUBLICATION {}", quote::identifier(name)))
}

/// ONLY keeps out the children of an inheritance parent, whose identities nobody has checked.
/// Partitions come along regardless.
fn only(table: &Name) -> String {
    format!("ONLY {}", table.sql())
}

/// Reads a table's name as SQL does.
pub fn resolve(sql: &mut Client, typed: &str) -> Result<Name> {
    const HOW: &str = "Name it as in SQL: --table shop.orders, or --table '\"Odd Name\"'";
    let row = sql.optional_row(include_str!("../../sql/resolve_table.sql"), &[&typed]);
    let row = row.or_else(|error| match error.sqlstate() {
        Some(&SqlState::SYNTAX_ERROR)
        | Some(&SqlState::INVALID_NAME)
        | Some(&SqlState::FEATURE_NOT_SUPPORTED) => Ok(None),
        _ => Err(error),
    })?;
    let row = row.ok_or_else(|| Error::fatal(format!("there is no table {typed}")).fix(HOW))?;
    let name = Name { schema: field(&row, "schema")?, table: field(&row, "table")? };
    if !field::<bool>(&row, "publishable")? {
        return Err(Error::fatal(format!("{name} is not a table that can be published"))
            .fix("Name an ordinary or partitioned table of your own that is not UNLOGGED"));
    }
    Ok(name)
}

/// Refuses tables on which the application's UPDATE and DELETE fail once they are published.
pub fn check_identities(sql: &mut Client, publication: &str, tables: &[Name]) -> Result<()> {
    let names: Vec<String> = tables.iter().map(Name::sql).collect();
    let keyless: Vec<String> =
        sql.column(include_str!("../../sql/tables_without_identity.sql"), &[&names])?;
    if !keyless.is_empty() {
        let fixes: Vec<_> = keyless
            .iter()
            .map(|name| format!("ALTER TABLE {name} REPLICA IDENTITY FULL;"))
            .collect();
        return Err(Error::fatal(format!(
            "{} has no usable replica identity, so UPDATE and DELETE fail on it while it is \
             published",
            keyless.join(", ")
        ))
        .fix(format!("Add a primary key that is not deferrable, or run: {}", fixes.join(" "))));
    }
    let query = include_str!("../../sql/tables_with_generated_identity.sql");
    let generated: Vec<String> = sql.column(query, &[&names, &publication])?;
    if !generated.is_empty() {
        return Err(Error::fatal(format!(
            "the replica identity of {} has a generated column, so UPDATE and DELETE fail on it \
             while it is published",
            generated.join(", ")
        ))
        .fix(
            "Choose other columns with ALTER TABLE … REPLICA IDENTITY USING INDEX, or create the \
             publication yourself WITH (publish_generated_columns = stored)",
        ));
    }
    Ok(())
}

/// Postgres refuses to publish such a table, but takes it as a partition without a word.
pub fn check_partitions(sql: &mut Client, tables: &[Name]) -> Result<()> {
    let names: Vec<String> = tables.iter().map(Name::sql).collect();
    let query = include_str!("../../sql/unlogged_partitions.sql");
    match sql.column::<String>(query, &[&names])?.join(", ") {
        list if list.is_empty() => Ok(()),
        list => Err(Error::fatal(format!(
            "changes to the unlogged or foreign partition {list} are never delivered"
        ))
        .fix("Run ALTER TABLE … SET LOGGED on it, or detach it")),
    }
}
