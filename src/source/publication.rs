//! The publication, and the tables in it.

use serde::{Deserialize, Serialize};

use super::table_checks::name_in;
use crate::error::{Error, Result, SqlState};
use crate::model::definition::Definition;
use crate::model::table::Name;
use crate::pg::client::{Client, field};
use crate::pg::quote;
use crate::protocol::pgoutput::Oid;

pub struct Publication {
    pub oid: Oid,
    pub name: String,
    /// Insert, update, delete and truncate.
    pub all_operations: bool,
    /// It publishes updates or deletes, which then fail on a table with no replica identity.
    pub needs_identity: bool,
    /// It takes in every table, also those made later.
    pub all_tables: bool,
    /// Likewise, for these schemas.
    pub schemas: Vec<String>,
    /// This role owns it, and the server is no standby.
    pub(super) alterable: bool,
    pub(super) comment: String,
}

/// A table that a publication takes in. [`super::followed`] stores it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    pub oid: Oid,
    #[serde(flatten)]
    pub name: Name,
}

/// What a statement puts into a publication.
#[derive(Clone, Copy)]
pub enum Content<'a> {
    AllTables,
    Listed { tables: &'a [Name], schemas: &'a [String] },
}

impl Publication {
    pub fn was_created_for(&self, slot: &str) -> bool {
        self.comment.lines().any(|line| line == signature(slot))
    }

    /// Its tables, without the partitions that come along with them. This waits for no lock.
    pub fn members(&self, sql: &mut Client) -> Result<Vec<Member>> {
        let query = include_str!("../../sql/publication_members.sql");
        let member = |row| Ok(Member { oid: field(row, "oid")?, name: name_in(row)? });
        sql.query(query, &[&self.name, &self.schemas])?.iter().map(member).collect()
    }
}

impl Content<'_> {
    fn sql(self) -> String {
        let Content::Listed { tables, schemas } = self else { return "ALL TABLES".to_owned() };
        // ONLY keeps out the children of an inheritance parent, whose identities nobody has
        // checked. Partitions come along regardless.
        let only: Vec<_> = tables.iter().map(|table| format!("ONLY {}", table.sql())).collect();
        let tables = (!tables.is_empty()).then(|| format!("TABLE {}", only.join(", ")));
        let schemas = (!schemas.is_empty())
            .then(|| format!("TABLES IN SCHEMA {}", quote::identifiers(schemas)));
        tables.into_iter().chain(schemas).collect::<Vec<_>>().join(", ")
    }
}

pub fn names(members: &[Member]) -> Vec<Name> {
    members.iter().map(|member| member.name.clone()).collect()
}

/// The line of its comment by which `drop` knows a publication that `init` made. A stored format.
fn signature(slot: &str) -> String {
    format!("Created by walstep init for slot {slot}")
}

pub fn find(sql: &mut Client, name: &str) -> Result<Option<Publication>> {
    let Some(row) = sql.optional_row(include_str!("../../sql/publication.sql"), &[&name])? else {
        return Ok(None);
    };
    Ok(Some(Publication {
        oid: field(&row, "oid")?,
        name: name.to_owned(),
        all_operations: field(&row, "all_operations")?,
        needs_identity: field(&row, "needs_identity")?,
        all_tables: field(&row, "all_tables")?,
        schemas: field(&row, "schemas")?,
        alterable: field(&row, "alterable")?,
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
    tables_among(sql, name, None)
}

/// With `among`, only those, which is cheaper if there are thousands of others.
pub fn tables_among(
    sql: &mut Client,
    name: &str,
    among: Option<&[Oid]>,
) -> Result<Vec<Definition>> {
    let query = include_str!("../../sql/published_tables.sql");
    let rows = sql.column::<String>(query, &[&name, &among]);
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
    content: Content<'_>,
    insert_only: bool,
) -> Result<()> {
    let name = quote::identifier(name);
    let comment = quote::literal(&signature(slot));
    let publish = if insert_only { "insert" } else { "insert, update, delete, truncate" };
    sql.execute(&format!(
        "CREATE PUBLICATION {name} FOR {} WITH (publish = '{publish}', \
         publish_via_partition_root = true);
         COMMENT ON PUBLICATION {name} IS {comment}",
        content.sql()
    ))
}

/// The statement that adds tables or schemas, for us to run or to hand to a role that may.
pub fn addition(name: &str, tables: &[Name], schemas: &[String]) -> String {
    let content = Content::Listed { tables, schemas }.sql();
    format!("ALTER PUBLICATION {} ADD {content}", quote::identifier(name))
}

pub fn removal(name: &str, table: &Name) -> String {
    format!("ALTER PUBLICATION {} DROP TABLE ONLY {}", quote::identifier(name), table.sql())
}

pub fn remove(sql: &mut Client, name: &str) -> Result<()> {
    sql.execute(&format!("DROP PUBLICATION {}", quote::identifier(name)))
}

/// Reads a table's name as SQL does, and refuses what cannot be published.
pub fn resolve(sql: &mut Client, typed: &str) -> Result<Name> {
    match look_up(sql, typed)? {
        Some((name, true)) => Ok(name),
        Some((name, false)) => {
            Err(Error::fatal(format!("{name} is not a table that can be published"))
                .fix("Name an ordinary or partitioned table of your own that is not UNLOGGED"))
        }
        None => Err(no_such_table(typed)),
    }
}

/// Reads a name as SQL does. Gives it in full, and whether it can be published.
pub fn look_up(sql: &mut Client, typed: &str) -> Result<Option<(Name, bool)>> {
    let row = sql.optional_row(include_str!("../../sql/resolve_table.sql"), &[&typed]);
    let found = |row| Ok((name_in(&row)?, field(&row, "publishable")?));
    unless_no_name(row)?.map(found).transpose()
}

/// The parts of a name that need not exist, as SQL reads them.
pub fn split_name(sql: &mut Client, typed: &str) -> Result<Vec<String>> {
    Ok(unless_no_name(sql.value("SELECT parse_ident($1)", &[&typed]))?.unwrap_or_default())
}

pub fn no_such_table(typed: &str) -> Error {
    Error::fatal(format!("there is no table {typed}"))
        .fix("Name it as in SQL: --table shop.orders, or --table '\"Odd Name\"'")
}

pub fn resolve_schema(sql: &mut Client, typed: &str) -> Result<String> {
    let query = "SELECT (SELECT nspname::text FROM pg_namespace WHERE oid = to_regnamespace($1))";
    unless_no_name(sql.value(query, &[&typed]))?.ok_or_else(|| {
        Error::fatal(format!("there is no schema {typed}"))
            .fix("Name it as in SQL: --schema shop, or --schema '\"Odd Name\"'")
    })
}

/// The tables that exist now in these schemas, or in all if none is named. Each comes with whether
/// it is logged, since only then can it be published.
pub fn tables_in(sql: &mut Client, schemas: &[String]) -> Result<Vec<(Name, bool)>> {
    let rows = sql.query(include_str!("../../sql/tables_in_schemas.sql"), &[&schemas])?;
    rows.iter().map(|row| Ok((name_in(row)?, field(row, "logged")?))).collect()
}

/// Text that is no name at all names nothing.
fn unless_no_name<T>(found: Result<Option<T>>) -> Result<Option<T>> {
    found.or_else(|error| match error.sqlstate() {
        Some(
            &SqlState::SYNTAX_ERROR
            | &SqlState::INVALID_NAME
            | &SqlState::INVALID_PARAMETER_VALUE
            | &SqlState::FEATURE_NOT_SUPPORTED,
        ) => Ok(None),
        _ => Err(error),
    })
}
