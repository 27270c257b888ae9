//! What can be wrong with published tables, each finding with its fix.
//!
//! The checks read only the catalog and wait for no lock, so `status` works during a migration.

use crate::error::{Error, Result};
use crate::model::table::Name;
use crate::pg::client::{Client, field};
use identity::Part;
use names::quoted;
pub use names::{flags, listed, removal_flags};

/// A query about some tables and their partitions.
macro_rules! with_partitions {
    ($file:literal) => {
        concat!(
            include_str!(concat!(
                env!("CARGO_MANIFEST_DIR"),
                "/sql/source/table_checks/with_partitions.sql"
            )),
            include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/sql/source/table_checks/", $file))
        )
    };
}

pub mod identity;
mod names;

const WITHOUT_IDENTITY: &str = with_partitions!("tables_without_identity.sql");

/// Refuses tables on which the application's UPDATE and DELETE fail once they are published.
pub fn check_identities(sql: &mut Client, publication: &str, tables: &[Name]) -> Result<()> {
    check_keyless(sql, publication, tables)?;
    // From 18 on, Postgres refuses to change a row whose identity it would not send whole.
    if sql.version >= 180_000
        && let Some((names, columns)) = generated_identities(sql, publication, tables)?
    {
        return Err(Error::fatal(format!(
            "the replica identity of {columns} has a generated column, so UPDATE and DELETE fail \
             on it while it is published"
        ))
        .fix(identity::advise_repair(&identity::named(sql, &names, Some(publication))?)));
    }
    check_lists_and_filters(sql, publication, tables)
}

/// The tables and partitions that lack a replica identity, and to which `FULL` does no harm.
pub fn needing_full(sql: &mut Client, publication: &str, tables: &[Name]) -> Result<Vec<Part>> {
    let keyless: Vec<String> = sql.column(WITHOUT_IDENTITY, &[&quoted(tables), &true])?;
    let mut parts = identity::named(sql, &keyless, Some(publication))?;
    parts.retain(Part::allows_full);
    Ok(parts)
}

fn check_keyless(sql: &mut Client, publication: &str, tables: &[Name]) -> Result<()> {
    let keyless: Vec<String> = sql.column(WITHOUT_IDENTITY, &[&quoted(tables), &false])?;
    if keyless.is_empty() {
        return Ok(());
    }
    let parts = identity::named(sql, &keyless, Some(publication))?;
    let fix = if parts.iter().all(Part::allows_full) {
        format!(
            "Add a primary key that is not deferrable, or give `walstep init` --identity-full, \
             which runs: {}",
            parts.iter().map(Part::make_full).collect::<Vec<_>>().join(" ")
        )
    } else {
        identity::advise_repair(&parts)
    };
    Err(Error::fatal(format!(
        "{} has no usable replica identity, so UPDATE and DELETE fail on it while it is published",
        listed(&keyless)
    ))
    .fix(fix))
}

/// The tables whose identity has a generated column that is not sent, and those columns in words.
fn generated_identities(
    sql: &mut Client,
    publication: &str,
    tables: &[Name],
) -> Result<Option<(Vec<String>, String)>> {
    let query = with_partitions!("tables_with_generated_identity.sql");
    let mut names = Vec::new();
    let mut columns = Vec::new();
    for row in sql.query(query, &[&quoted(tables), &publication])? {
        let name: String = field(&row, "name")?;
        columns.push(format!("{name} ({})", field::<String>(&row, "generated")?));
        names.push(name);
    }
    Ok((!names.is_empty()).then(|| (names, listed(&columns))))
}

/// Refuses a column list or row filter that does not fit the replica identity. Postgres accepts
/// either, and objects only at the next UPDATE.
fn check_lists_and_filters(sql: &mut Client, publication: &str, tables: &[Name]) -> Result<()> {
    let query = with_partitions!("unfit_lists_and_filters.sql");
    let mut names = Vec::new();
    let mut faults = Vec::new();
    for row in sql.query(query, &[&quoted(tables), &publication])? {
        let fault = match (field(&row, "list_fails")?, field(&row, "is_full")?) {
            (true, true) => "has both REPLICA IDENTITY FULL and a column list",
            (true, false) => "has a column list that leaves out part of its replica identity",
            (false, _) => "has a row filter on a column outside its replica identity",
        };
        let name: String = field(&row, "name")?;
        faults.push(format!("{name} {fault}"));
        names.push(name);
    }
    if faults.is_empty() {
        return Ok(());
    }
    Err(Error::fatal(format!("{}, so UPDATE and DELETE fail on it", faults.join(", and ")))
        .fix(identity::advise_repair(&identity::named(sql, &names, None)?)))
}

/// Reports a key with a generated column. Postgres before 18 sends the key without that column, and
/// the rest is not unique.
pub fn check_keys(sql: &mut Client, publication: &str, tables: &[Name]) -> Result<()> {
    if sql.version >= 180_000 {
        return Ok(());
    }
    let Some((names, columns)) = generated_identities(sql, publication, tables)? else {
        return Ok(());
    };
    Err(Error::fatal(format!(
        "the key of {columns} has a generated column, which Postgres does not send, so its events \
         have no key, and only whole old rows would tell its rows apart"
    ))
    .fix(identity::advise_full(sql, &names)?))
}

/// Reports a partition without its root's `REPLICA IDENTITY FULL`, which is not inherited.
pub fn check_old_rows(sql: &mut Client, tables: &[Name]) -> Result<()> {
    let lacking: Vec<String> =
        sql.column(with_partitions!("partitions_not_full.sql"), &[&quoted(tables)])?;
    if lacking.is_empty() {
        return Ok(());
    }
    Err(Error::fatal(format!(
        "the partition {} lacks the REPLICA IDENTITY FULL of its root, so `before` holds only its \
         key",
        listed(&lacking)
    ))
    .fix(identity::advise_full(sql, &lacking)?))
}

/// The unlogged and foreign partitions. Postgres refuses to publish such a table, but accepts it as
/// a partition of a published table.
pub fn unlogged_partitions(sql: &mut Client, published: &[Name]) -> Result<Vec<Name>> {
    sql.json_rows(with_partitions!("unlogged_partitions.sql"), &[&quoted(published)])
}

/// The unpublished inheritance children. A query on a parent shows its children's rows, but a
/// publication of the parent does not carry them.
pub fn unpublished_children(sql: &mut Client, published: &[Name]) -> Result<Vec<Name>> {
    sql.json_rows(with_partitions!("unpublished_children.sql"), &[&quoted(published)])
}
