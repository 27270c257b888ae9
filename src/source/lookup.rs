//! Runs the user's own queries for `--lookup`, each in a read-only transaction.
//!
//! Arguments are bound, never written into the SQL.

use bytes::BytesMut;
use postgres::types::{Format, IsNull, Kind as TypeKind, ToSql, Type, to_sql_checked};
use serde_json::value::RawValue;

use crate::error::{Error, Kind, Result, SqlState};
use crate::pg::client::{Client, first_field};
use crate::pg::failure;

/// In bytes of JSON. A template could make no use of a larger row.
const LARGEST_ROW: usize = 16 << 20;

/// An argument. The server reads its text as the type that the query implies for the parameter.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Argument {
    Null,
    /// A text or a number, as it prints.
    Text(String),
    /// A list or a map, as JSON.
    Json(String),
}

/// Lets the server check a query and the right to run it. Gives the number of its arguments.
pub fn check(sql: &mut Client, query: &str) -> Result<usize> {
    let query = first_row_as_json(query, 0);
    let checked = read_only(sql, |sql| {
        let count = sql.parameter_count(&query)?;
        match sql.query_inferring(&query, &vec![&Argument::Null as _; count]) {
            // The argument's domain may forbid null.
            Err(error) if !is_about_the_data(&error) => Err(error),
            _ => Ok(count),
        }
    });
    checked.map_err(refuse_write)
}

/// Runs the query, and gives its first row as JSON.
pub fn run(sql: &mut Client, query: &str, arguments: &[Argument]) -> Result<Option<String>> {
    let query = first_row_as_json(query, 1);
    let arguments: Vec<_> = arguments.iter().map(|argument| argument as _).collect();
    let rows = read_only(sql, |sql| sql.query_inferring(&query, &arguments));
    let row = rows.and_then(|rows| rows.first().map(first_field::<String>).transpose());
    // The user's functions can put an argument into the message of any error.
    match row.map_err(failure::may_quote_a_row) {
        Ok(Some(row)) if row.len() > LARGEST_ROW => {
            Err(Error::rejected("its row is larger than the limit of 16 MiB"))
        }
        // The query has passed its check, so a syntax error is an argument's, as in `to_tsquery`.
        Err(error)
            if is_about_the_data(&error) || error.sqlstate() == Some(&SqlState::SYNTAX_ERROR) =>
        {
            Err(error.with_kind(Kind::Rejected))
        }
        outcome => outcome.map_err(refuse_write),
    }
}

/// Runs `work` read-only, where the user's query finds tables and rows as it would in psql. After
/// an error, the connection is of no more use.
fn read_only<T>(sql: &mut Client, work: impl FnOnce(&mut Client) -> Result<T>) -> Result<T> {
    sql.execute(
        "BEGIN READ ONLY; SET LOCAL search_path TO DEFAULT; SET LOCAL row_security TO DEFAULT",
    )?;
    let result = work(sql)?;
    // This also undoes any setting that the query made.
    sql.execute("ROLLBACK")?;
    Ok(result)
}

/// Wraps the user's query. As a subquery, it can be nothing but one statement that reads.
fn first_row_as_json(query: &str, rows: u8) -> String {
    let query = query.trim_end_matches(|letter: char| letter == ';' || letter.is_whitespace());
    let row =
        format!("pg_catalog.left(pg_catalog.row_to_json(lookup.*)::text, {})", LARGEST_ROW + 1);
    format!("SELECT {row} FROM (\n{query}\n) lookup LIMIT {rows}")
}

/// Whether other arguments might have worked.
fn is_about_the_data(error: &Error) -> bool {
    let classes = [
        SqlState::CARDINALITY_VIOLATION,
        SqlState::DATA_EXCEPTION,
        SqlState::INTEGRITY_CONSTRAINT_VIOLATION,
        SqlState::PROGRAM_LIMIT_EXCEEDED,
        SqlState::PLPGSQL_ERROR,
    ];
    let class = error.sqlstate().and_then(|state| state.code().get(..2));
    classes.iter().any(|known| known.code().get(..2) == class)
}

/// Makes an attempt to write fatal. Elsewhere its SQLSTATE means a standby, and so is temporary.
fn refuse_write(error: Error) -> Error {
    match error.sqlstate() {
        Some(&SqlState::READ_ONLY_SQL_TRANSACTION) => {
            error.with_kind(Kind::Fatal).fix("A lookup may only read")
        }
        _ => error,
    }
}

type BoxedError = Box<dyn std::error::Error + Sync + Send>;

impl ToSql for Argument {
    fn to_sql(&self, kind: &Type, out: &mut BytesMut) -> Result<IsNull, BoxedError> {
        match (self, kind.kind()) {
            (Argument::Null, _) => return Ok(IsNull::Yes),
            (Argument::Json(json), TypeKind::Array(_)) => write_array(json, out),
            (Argument::Text(text) | Argument::Json(text), _) => {
                out.extend_from_slice(text.as_bytes())
            }
        }
        Ok(IsNull::No)
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    fn encode_format(&self, _: &Type) -> Format {
        Format::Text
    }

    to_sql_checked!();
}

/// Appends a JSON list as the text of an array. The recursion is bounded, since a template's values
/// nest only to a bounded depth.
pub(super) fn write_array(json: &str, out: &mut BytesMut) {
    let Ok(items) = serde_json::from_str::<Vec<Option<&RawValue>>>(json) else {
        let text = serde_json::from_str(json).unwrap_or_else(|_| json.to_owned());
        return out
            .extend(format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"")).bytes());
    };
    out.extend_from_slice(b"{");
    for (index, item) in items.into_iter().enumerate() {
        out.extend_from_slice(if index == 0 { b"" } else { b"," });
        match item {
            Some(item) => write_array(item.get(), out),
            None => out.extend_from_slice(b"NULL"),
        }
    }
    out.extend_from_slice(b"}");
}
