//! Brings a snapshot's rows into empty tables of the copy.
//!
//! A COPY is the fastest way for many rows, but takes three round trips. So the rows of small tables
//! become INSERTs, and those of many tables travel together.

use std::sync::atomic::Ordering::Relaxed;

use postgres::types::Type;

use super::order::{LoadSnapshot, Progress};
use crate::copy::background::check_wanted;
use crate::copy::table::{TargetTable, with_columns};
use crate::error::Result;
use crate::model::definition::{ColumnDefinition, Definition};
use crate::pg::client::{ByteWriter, Client};
use crate::pg::quote;
use crate::protocol::copy_text;
use crate::source::chunks::Scan;
use crate::source::rows::{CopyFormat, Reading};

/// What is held here before it is sent, of one table's lines and of statements.
const MOST_HELD: usize = 512 << 10;

/// The copy reads these a third faster in binary, and that form of theirs is the same on any server.
const PORTABLE: [Type; 16] = [
    Type::BOOL,
    Type::BPCHAR,
    Type::BYTEA,
    Type::DATE,
    Type::FLOAT4,
    Type::FLOAT8,
    Type::INT2,
    Type::INT4,
    Type::INT8,
    Type::JSONB,
    Type::NUMERIC,
    Type::TEXT,
    Type::TIMESTAMP,
    Type::TIMESTAMPTZ,
    Type::UUID,
    Type::VARCHAR,
];

/// The rows of one table, and where they go.
pub struct Filling<'a> {
    progress: &'a Progress,
    table: &'a Definition,
    /// The source's columns, but for those that the copy generates itself.
    columns: String,
    destination: String,
    /// An INSERT would do what a COPY does: there is a column to name, and no rule to obey.
    may_insert: bool,
    /// Each column has the same portable type on both sides.
    is_portable: bool,
}

impl<'a> Filling<'a> {
    pub fn new(
        progress: &'a Progress,
        table: &'a Definition,
        target: Option<&TargetTable>,
    ) -> Self {
        let own = |column: &ColumnDefinition| target.and_then(|target| target.column(&column.name));
        let written = table.columns.iter().filter(|it| own(it).is_none_or(|own| !own.generated));
        let names = written.clone().map(|column| &column.name);
        let is_portable = |column: &ColumnDefinition| {
            PORTABLE.iter().any(|portable| portable.oid() == column.type_oid)
                && own(column).is_none_or(|own| own.type_name == column.type_name)
        };
        let columns = quote::identifiers(names.clone());
        Filling {
            is_portable: written.clone().all(is_portable),
            progress,
            table,
            destination: with_columns(&table.name, names),
            may_insert: !columns.is_empty() && !target.is_some_and(|it| it.fires_on_replicas),
            columns,
        }
    }

    fn reading(&self) -> Reading {
        Reading { scan: Scan::published(self.table, None), columns: self.columns.clone() }
    }

    /// One COPY for each chunk, which only lack of progress bounds. `after_chunk` comes between two of
    /// them, and may commit.
    pub fn copy(
        &self,
        sql: &mut Client,
        snapshot: &mut LoadSnapshot<'_>,
        after_chunk: &mut dyn FnMut(&mut Client) -> Result<()>,
    ) -> Result<()> {
        let is_binary = self.is_portable && !sql.sql_ascii && snapshot.rows.speaks_utf8();
        let format = if is_binary { CopyFormat::Binary } else { CopyFormat::Text };
        let cancelled = snapshot.cancelled;
        snapshot.rows.read(&mut [self.reading()], format, |chunks| {
            while let Some(chunk) =
                chunks.next(|| check_wanted(cancelled).and_then(|()| sql.keep_alive()))?
            {
                let rows = |write: ByteWriter<'_>| {
                    chunk.for_each(|_, line| check_wanted(cancelled).and_then(|()| write(line)))
                };
                sql.with_own_search_path(|sql| {
                    sql.without_statement_timeout(|sql| match format {
                        CopyFormat::Binary => sql.copy_in_binary(&self.destination, rows),
                        CopyFormat::Text => sql.copy_in(&self.destination, rows),
                    })
                })?;
                self.progress.rows.fetch_add(chunk.rows, Relaxed);
                if chunk.finished == 0 {
                    after_chunk(sql)?;
                }
            }
            Ok(())
        })
    }

    /// Sends these lines, or adds them to `script`. The table need not be as small as it seemed.
    fn take(&self, sql: &mut Client, lines: &mut Vec<u8>, script: &mut String) -> Result<()> {
        if lines.is_empty() {
            return Ok(());
        }
        if self.may_insert && lines.len() <= MOST_HELD {
            push_insert(script, &self.destination, lines);
        } else {
            sql.without_statement_timeout(|sql| {
                sql.copy_in(&self.destination, |write| write(lines))
            })?;
        }
        lines.clear();
        if script.len() > MOST_HELD { sql.execute(&std::mem::take(script)) } else { Ok(()) }
    }
}

/// For small tables, which share their statements.
pub fn insert_all(
    sql: &mut Client,
    snapshot: &mut LoadSnapshot<'_>,
    fillings: &[Filling<'_>],
) -> Result<()> {
    let cancelled = snapshot.cancelled;
    let mut readings = Vec::from_iter(fillings.iter().map(Filling::reading));
    let (mut table, mut lines, mut script) = (0, Vec::new(), String::new());
    sql.with_own_search_path(|sql| {
        snapshot.rows.read(&mut readings, CopyFormat::Text, |chunks| {
            while let Some(chunk) =
                chunks.next(|| check_wanted(cancelled).and_then(|()| sql.keep_alive()))?
            {
                check_wanted(cancelled)?;
                chunk.for_each(|index, line| {
                    if index != table || lines.len() > MOST_HELD {
                        fillings[table].take(sql, &mut lines, &mut script)?;
                        table = index;
                    }
                    fillings[index].progress.rows.fetch_add(1, Relaxed);
                    lines.extend_from_slice(line);
                    Ok(())
                })?;
            }
            fillings[table].take(sql, &mut lines, &mut script)?;
            sql.execute(&script)
        })
    })
}

/// A literal has no type of its own, so it is read by its column's, as a field of a COPY is.
fn push_insert(script: &mut String, destination: &str, lines: &[u8]) {
    script.extend(["INSERT INTO ", destination, " OVERRIDING SYSTEM VALUE VALUES "]);
    let mut value = Vec::new();
    for (row, line) in lines.split_inclusive(|&byte| byte == b'\n').enumerate() {
        script.push_str(if row == 0 { "(" } else { "),(" });
        for (column, field) in copy_text::fields(line).enumerate() {
            script.push_str(if column == 0 { "" } else { "," });
            if field == b"\\N" {
                script.push_str("NULL");
            } else {
                value.clear();
                copy_text::unescape(field, &mut value);
                quote::push_literal(script, &value);
            }
        }
    }
    script.push_str(");");
}
