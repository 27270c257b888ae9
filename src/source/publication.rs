//! Reads, creates and alters the publication, and resolves the table names that the user types.

pub mod comment;
pub mod readers;
pub mod restriction;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result, SqlState};
use crate::model::definition::Definition;
use crate::model::table::Name;
use crate::pg::client::Client;
use crate::pg::quote;
use crate::protocol::pgoutput::Oid;
use restriction::{Listing, Restriction};

#[derive(Deserialize)]
pub struct Publication {
    pub oid: Oid,
    pub name: String,
    /// Whether inserts, updates, deletes and truncations are all published.
    pub all_operations: bool,
    /// Updates or deletes are published, and so fail on a table with no replica identity.
    pub needs_identity: bool,
    /// `FOR ALL TABLES`, which covers later tables too.
    pub all_tables: bool,
    /// The schemas of `FOR TABLES IN SCHEMA`, which covers their later tables too.
    pub schemas: Vec<String>,
    /// This role owns the publication, and the server is not a standby.
    alterable: bool,
    comment: String,
}

/// A published table. [`super::followed`] stores it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    pub oid: Oid,
    #[serde(flatten)]
    pub name: Name,
    #[serde(flatten)]
    pub restriction: Restriction,
}

impl Publication {
    pub fn was_created_for(&self, slot: &str) -> bool {
        self.comment.lines().any(|line| line == comment::signature(slot))
    }

    /// Whether a logged table of this name is published without being listed.
    pub fn covers(&self, table: &Name) -> bool {
        self.all_tables || self.schemas.contains(&table.schema)
    }

    /// The published tables, without the partitions that come along with them. Waits for no lock.
    pub fn members(&self, sql: &mut Client) -> Result<Vec<Member>> {
        let query = include_str!("../../sql/source/publication_members.sql");
        sql.json_rows(query, &[&self.name, &self.schemas])
    }
}

/// The SQL that names these tables and schemas in `CREATE PUBLICATION` or `ALTER PUBLICATION`.
pub fn content(tables: &[Listing], schemas: &[String]) -> String {
    // ONLY keeps out the children of an inheritance parent, whose identities nobody has checked.
    // Partitions come along regardless.
    let only = |it: &Listing| format!("ONLY {}{}", it.name.sql(), it.restriction.sql());
    let only: Vec<_> = tables.iter().map(only).collect();
    let tables = (!tables.is_empty()).then(|| format!("TABLE {}", only.join(", ")));
    let schemas =
        (!schemas.is_empty()).then(|| format!("TABLES IN SCHEMA {}", quote::identifiers(schemas)));
    tables.into_iter().chain(schemas).collect::<Vec<_>>().join(", ")
}

pub fn find(sql: &mut Client, name: &str) -> Result<Option<Publication>> {
    Ok(sql.json_rows(include_str!("../../sql/source/publication.sql"), &[&name])?.pop())
}

pub fn require(sql: &mut Client, name: &str) -> Result<Publication> {
    find(sql, name)?.ok_or_else(|| {
        Error::fatal(format!("the publication {name:?} does not exist"))
            .fix("Run `walstep init --table NAME`, or name another with --publication")
    })
}

pub fn tables(sql: &mut Client, name: &str) -> Result<Vec<Definition>> {
    tables_among(sql, name, None)
}

/// As [`tables`], but only the OIDs in `among`, which is cheaper if there are thousands of others.
pub fn tables_among(
    sql: &mut Client,
    name: &str,
    among: Option<&[Oid]>,
) -> Result<Vec<Definition>> {
    let query = include_str!("../../sql/source/published_tables.sql");
    sql.json_rows(query, &[&name, &among]).map_err(|error| match error.sqlstate() {
        Some(&SqlState::QUERY_CANCELED) => error.context("cannot list the published tables").fix(
            "Another session may hold an exclusive lock on a table. If the tables are very many, \
             raise --timeout",
        ),
        _ => error,
    })
}

/// `content` is `ALL TABLES`, or comes from [`content`].
pub fn create(
    sql: &mut Client,
    name: &str,
    slot: &str,
    content: &str,
    insert_only: bool,
) -> Result<()> {
    let name = quote::identifier(name);
    let comment = quote::literal(&comment::signature(slot));
    let publish = if insert_only { "insert" } else { "insert, update, delete, truncate" };
    sql.execute(&format!(
        "CREATE PUBLICATION {name} FOR {content} WITH (publish = '{publish}', \
         publish_via_partition_root = true);
         COMMENT ON PUBLICATION {name} IS {comment}"
    ))
}

/// The statement that adds tables or schemas, for us to run or to hand to a role that may.
pub fn addition(name: &str, tables: &[Listing], schemas: &[String]) -> String {
    format!("ALTER PUBLICATION {} ADD {}", quote::identifier(name), content(tables, schemas))
}

pub fn removal(name: &str, table: &Name) -> String {
    format!("ALTER PUBLICATION {} DROP TABLE ONLY {}", quote::identifier(name), table.sql())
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

/// As [`resolve`], for names that must be among the `published` tables.
pub fn resolve_published(
    sql: &mut Client,
    published: &[Definition],
    typed: &[String],
) -> Result<Vec<Name>> {
    let resolve = |typed: &String| match resolve(sql, typed)? {
        name if published.iter().any(|table| table.name == name) => Ok(name),
        name => Err(Error::fatal(format!("{name} is not in the publication"))
            .fix(format!("Add it with `walstep init {}`", name.flag()))),
    };
    typed.iter().map(resolve).collect()
}

/// Reads a table's name as SQL does. Gives the full name, and whether the table can be published.
pub fn look_up(sql: &mut Client, typed: &str) -> Result<Option<(Name, bool)>> {
    let found = sql.json_rows(include_str!("../../sql/source/resolve_table.sql"), &[&typed]);
    none_if_malformed(found.map(|mut rows| rows.pop()))
}

/// Splits a name into its parts as SQL does. The named object need not exist.
pub fn split_name(sql: &mut Client, typed: &str) -> Result<Vec<String>> {
    Ok(none_if_malformed(sql.value("SELECT parse_ident($1)", &[&typed]))?.unwrap_or_default())
}

pub fn no_such_table(typed: &str) -> Error {
    Error::fatal(format!("there is no table {typed}"))
        .fix("Name it as in SQL: --table shop.orders, or --table '\"Odd Name\"'")
}

pub fn resolve_schema(sql: &mut Client, typed: &str) -> Result<String> {
    let query = "SELECT (SELECT nspname::text FROM pg_namespace WHERE oid = to_regnamespace($1))";
    none_if_malformed(sql.value(query, &[&typed]))?.ok_or_else(|| {
        Error::fatal(format!("there is no schema {typed}"))
            .fix("Name it as in SQL: --schema shop, or --schema '\"Odd Name\"'")
    })
}

/// The tables that exist now, logged or not, in these schemas, or in all if none is named. Also
/// gives whether the schema `walstep`, in which a copy keeps its own records, was left out.
pub fn choosable_tables(sql: &mut Client, schemas: &[String]) -> Result<(Vec<Name>, bool)> {
    let query = include_str!("../../sql/source/tables_in_schemas.sql");
    let mut tables: Vec<Name> = sql.json_rows(query, &[&schemas])?;
    let is_ours = |name: &Name| name.schema == "walstep";
    let is_copy =
        schemas.is_empty() && tables.iter().any(|name| is_ours(name) && name.table == "streams");
    tables.retain(|name| !(is_copy && is_ours(name)));
    Ok((tables, is_copy))
}

/// Turns the server's refusal of a malformed name into "not found".
fn none_if_malformed<T>(found: Result<Option<T>>) -> Result<Option<T>> {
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
