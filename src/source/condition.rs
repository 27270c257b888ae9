//! The condition of `--where`.
//!
//! The condition is the user's own SQL. It is read under the role's own `search_path`, so that a
//! function, a type or an extension's operator means what it means in psql. It can only narrow a
//! table: it must be one whole expression, and it runs in a read-only transaction.

use std::collections::HashSet;

use super::{Source, publication};
use crate::error::{Error, Kind, Result};
use crate::model::definition::{ColumnDefinition, Definition};
use crate::model::table::Name;
use crate::pg::client::Client;
use crate::pg::{quote, search_path};
use crate::runtime::watchdog::LONG;

/// Refuses a condition that Postgres cannot apply to each of these tables.
pub fn check(source: &Source, typed_tables: &[String], condition: &str) -> Result<()> {
    let mut sql = source.sql()?;
    for typed in typed_tables {
        let table = publication::resolve(&mut sql, typed)?;
        sql.execute("BEGIN READ ONLY; SET LOCAL search_path TO DEFAULT")?;
        plan(&mut sql, &table, condition).map_err(|error| match error.kind() {
            Kind::Fatal => refusal(&table, error),
            _ => error,
        })?;
        sql.execute("ROLLBACK")?;
    }
    Ok(())
}

/// The condition in parentheses, so that it may follow `AND`. The line break ends a `--` comment.
pub fn enclosed(condition: &str) -> String {
    format!("({condition}\n)")
}

/// The condition, for rows that come from the stream. It knows only the published columns.
#[derive(Clone)]
pub struct RowCondition {
    query: String,
}

impl RowCondition {
    pub fn new(table: &Definition, condition: &str) -> Self {
        let column = |(place, column): (usize, &ColumnDefinition)| {
            let collate = column.collation.as_ref().map(|name| format!(" COLLATE {name}"));
            format!(
                "(walstep_cells ->> {place})::{}{} AS {}",
                column.type_name,
                collate.unwrap_or_default(),
                quote::identifier(&column.name)
            )
        };
        let query = format!(
            "SELECT walstep_place::int - 1 FROM json_array_elements($1::text::json) \
             WITH ORDINALITY walstep_rows (walstep_cells, walstep_place), \
             LATERAL (SELECT {}) {} WHERE {}",
            Vec::from_iter(table.columns.iter().enumerate().map(column)).join(", "),
            quote::identifier(&table.name.table),
            enclosed(condition),
        );
        RowCondition { query }
    }

    /// The indexes of the `rows` for which it holds. It may take as long as a reading of the table.
    pub fn matches(&self, sql: &mut Client, rows: &[Vec<Option<&str>>]) -> Result<HashSet<i32>> {
        let ask = |sql: &mut Client| {
            sql.execute(&format!("SET TRANSACTION READ ONLY; {}", search_path::OWN))?;
            sql.column(&self.query, &[&serde_json::json!(rows).to_string()])
        };
        sql.with_limit(sql.limit() * LONG, |sql| sql.rolled_back(ask)).map(HashSet::from_iter)
    }
}

/// Plans the condition with and without parentheses. A condition that parses both ways cannot close
/// our parenthesis, as `true) OR (true` would. A prepared query holds only one statement.
fn plan(sql: &mut Client, table: &Name, condition: &str) -> Result<()> {
    for form in [enclosed(condition), format!("{condition}\n")] {
        sql.query(&format!("SELECT FROM {} WHERE {form} LIMIT 0", table.sql()), &[])?;
    }
    Ok(())
}

fn refusal(table: &Name, error: Error) -> Error {
    Error::usage(format!("--where cannot be applied to {table}: {}", error.cause())).fix(
        "Write one SQL condition, with no WHERE and no semicolon: --where \"region = 'north'\"",
    )
}
