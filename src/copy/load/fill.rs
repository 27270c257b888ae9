//! Brings a snapshot's rows into tables of the copy that are ready for them.
//!
//! A COPY is the fastest way for many rows, but takes three round trips. So the rows of small tables
//! become INSERTs, and those of many tables travel together.

use std::sync::atomic::Ordering::Relaxed;

use postgres::types::Type;

use super::order::{LoadSnapshot, Progress};
use crate::copy::table::{TargetTable, with_columns};
use crate::error::Result;
use crate::model::definition::{ColumnDefinition, Definition};
use crate::model::transaction::CopyFormat;
use crate::pg::client::{ByteWriter, Client};
use crate::pg::quote;
use crate::protocol::copy_text;
use crate::state::status::Stage;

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
    snapshot: &'a LoadSnapshot<'a>,
    progress: &'a Progress,
    table: &'a Definition,
    /// For each of the source's columns. The copy may generate one itself.
    written: Vec<bool>,
    destination: String,
    /// An INSERT would do what a COPY does: there is a column to name, and no rule to obey.
    may_insert: bool,
    /// Each column has the same portable type on both sides.
    is_portable: bool,
}

impl<'a> Filling<'a> {
    pub fn new(
        snapshot: &'a LoadSnapshot<'a>,
        progress: &'a Progress,
        table: &'a Definition,
        target: Option<&TargetTable>,
    ) -> Self {
        let generated =
            |name: &str| target.and_then(|it| it.column(name)).is_some_and(|own| own.generated);
        let names = table.columns.iter().map(|column| &column.name);
        let written: Vec<bool> = names.clone().map(|name| !generated(name)).collect();
        let is_portable = |column: &ColumnDefinition| {
            let own = target.and_then(|target| target.column(&column.name));
            PORTABLE.iter().any(|portable| portable.oid() == column.type_oid)
                && own.is_none_or(|own| own.type_name == column.type_name && !own.generated)
        };
        Filling {
            is_portable: table.columns.iter().all(is_portable),
            snapshot,
            progress,
            table,
            destination: with_columns(&table.name, names.filter(|it| !generated(it))),
            may_insert: written.contains(&true) && !target.is_some_and(|it| it.fires_on_replicas),
            written,
        }
    }

    /// One COPY, which only lack of progress bounds.
    pub fn stream(&self, sql: &mut Client) -> Result<()> {
        if !self.is_portable || sql.sql_ascii || !self.snapshot.rows.reader().has_binary() {
            return self.stream_text(sql);
        }
        let rows = |write: ByteWriter<'_>| self.read(CopyFormat::Binary, write);
        sql.without_statement_timeout(|sql| sql.copy_in_binary(&self.destination, rows)).map(drop)
    }

    fn stream_text(&self, sql: &mut Client) -> Result<()> {
        let rows = |write: ByteWriter<'_>| self.read(CopyFormat::Text, write);
        sql.without_statement_timeout(|sql| sql.copy_in(&self.destination, rows)).map(drop)
    }

    /// Adds to `script`, which the caller must run in the end. The table need not be as small as it
    /// seemed.
    pub fn gather(&self, sql: &mut Client, script: &mut String) -> Result<()> {
        if !self.may_insert {
            return self.stream_text(sql);
        }
        let mut lines = Vec::new();
        self.read(CopyFormat::Text, &mut |line| {
            if lines.len() + line.len() <= MOST_HELD {
                lines.extend_from_slice(line);
            } else {
                sql.copy_in(&self.destination, |write| write(&lines).and_then(|()| write(line)))?;
                lines.clear();
            }
            Ok(())
        })?;
        if !lines.is_empty() {
            push_insert(script, &self.destination, &lines);
        }
        if script.len() > MOST_HELD { sql.execute(&std::mem::take(script)) } else { Ok(()) }
    }

    /// Gives each row whole.
    fn read(&self, form: CopyFormat, write: ByteWriter<'_>) -> Result<()> {
        *self.progress.stage.lock() = Stage::Reading;
        let all = !self.written.contains(&false);
        // The binary form ends with a message that is no row.
        let mut rows = if form == CopyFormat::Binary { -1 } else { 0_i64 };
        self.snapshot.rows.reader().read(self.table, form, &mut |line| {
            self.snapshot.check()?;
            rows += 1;
            self.progress.rows.store(rows.unsigned_abs(), Relaxed);
            if all {
                return write(line);
            }
            let fields = copy_text::fields(line).zip(&self.written).filter(|(_, it)| **it);
            let mut kept = fields.map(|(field, _)| field).collect::<Vec<_>>().join(&b'\t');
            kept.push(b'\n');
            write(&kept)
        })?;
        *self.progress.stage.lock() = Stage::Indexing;
        Ok(())
    }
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
