//! The copy's own record, in its `walstep` schema: the stream's position, and each table's state.
//!
//! Every write transaction starts by moving the position from the value that it expects. That
//! locks the row, so transactions of an abandoned connection and of its successor take turns, and
//! whichever comes second finds the position moved and fails.

use std::collections::HashMap;

use super::cutover_record;
use crate::error::{Error, Result, SqlState};
use crate::id::Origin;
use crate::lsn::Lsn;
use crate::model::definition::Definition;
use crate::model::table::{Name, Table};
use crate::pg::client::{Client, field, parsed};
use crate::pg::quote;

const FORMAT: i32 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// To be loaded, provided that it is empty.
    New,
    /// To be loaded, whatever it holds. Its changes are being ignored.
    Stale,
    Loaded,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub stream: String,
    pub state: State,
    pub created: bool,
    pub copy_oid: Option<u32>,
    pub definition: Option<Definition>,
}

impl Entry {
    pub fn new(stream: &str) -> Self {
        let stream = stream.to_owned();
        Entry { stream, state: State::New, created: false, copy_oid: None, definition: None }
    }

    pub fn stop_following(&mut self) {
        if self.state == State::Loaded {
            self.state = State::Stale;
        }
    }
}

pub struct CopyState {
    pub stream: String,
    /// The timeline and the LSN, once this stream has any.
    pub position: Option<(u32, Lsn)>,
    /// Those of other streams too.
    pub tables: HashMap<Name, Entry>,
    /// Whether its own tables have been created.
    pub exists: bool,
}

/// How a stream is known in the copy.
pub fn stream_name(origin: &Origin, slot: &str) -> String {
    format!("{}/{slot}/{}", origin.system_id, origin.database)
}

/// A source may itself be a copy, and publish all its tables.
pub fn is_own_table(name: &Name) -> bool {
    name.schema == "walstep" && ["streams", "tables"].contains(&name.table.as_str())
}

impl CopyState {
    /// With `settle`, first waits for any write transaction of this stream to end.
    pub fn read(sql: &mut Client, stream: String, settle: bool) -> Result<Self> {
        let exists = sql.value("SELECT to_regclass('walstep.streams') IS NOT NULL", &[])?;
        let mut read = CopyState { stream, position: None, tables: HashMap::new(), exists };
        if !exists {
            return Ok(read);
        }
        let format: Option<i32> = sql.value("SELECT max(format) FROM walstep.streams", &[])?;
        if format == Some(cutover_record::FORMAT) {
            return Err(cutover_record::refusal(sql)?);
        }
        if let Some(format) = format.filter(|&format| format > FORMAT) {
            return Err(Error::fatal(format!(
                "its walstep schema has format {format}, from a later walstep"
            ))
            .fix("Run that release, or a later one"));
        }
        let lock = if settle { "FOR UPDATE" } else { "" };
        let query = format!(
            "SELECT timeline::text, lsn::text FROM walstep.streams WHERE stream = $1 {lock}"
        );
        if let Some(row) = sql.optional_row(&query, &[&read.stream])? {
            read.position = parsed(&row, "timeline")?.zip(parsed(&row, "lsn")?);
        }
        for row in sql.query("SELECT *, definition::text AS json FROM walstep.tables", &[])? {
            let name =
                Name { schema: field(&row, "schema_name")?, table: field(&row, "table_name")? };
            let json: Option<String> = field(&row, "json")?;
            let definition = json.and_then(|json| serde_json::from_str(&json).ok());
            let state = match field::<String>(&row, "state")?.as_str() {
                "new" => State::New,
                "loaded" if definition.is_some() => State::Loaded,
                _ => State::Stale,
            };
            let stream = field(&row, "stream")?;
            let created = field(&row, "created")?;
            read.tables.insert(
                name,
                Entry { stream, state, created, copy_oid: field(&row, "copy_oid")?, definition },
            );
        }
        Ok(read)
    }

    /// This stream's entry for a table.
    pub fn own(&self, name: &Name) -> Option<&Entry> {
        self.tables.get(name).filter(|entry| entry.stream == self.stream)
    }

    /// The definition of a table whose changes are being applied.
    pub fn following(&self, name: &Name) -> Option<&Definition> {
        self.own(name).filter(|entry| entry.state == State::Loaded)?.definition.as_ref()
    }

    /// Begins a transaction that takes the copy to `to`, under these further settings.
    pub fn begin(&mut self, sql: &mut Client, to: Lsn, settings: &str) -> Result<()> {
        let Some((_, from)) = &mut self.position else { return Err(moved()) };
        // This form of literal does not depend on a setting.
        let stream = quote::literal(&self.stream.replace('\\', r"\\"));
        let count = sql.begin_with(&format!(
            "{settings}
             UPDATE walstep.streams SET lsn = '{to}' WHERE stream = E{stream} AND lsn = '{from}'"
        ))?;
        *from = to;
        if count == 1 { Ok(()) } else { Err(moved()) }
    }

    /// Begins a transaction that puts the copy at this position, creating the schema if need be.
    pub fn begin_at(&mut self, sql: &mut Client, timeline: u32, lsn: Lsn) -> Result<()> {
        if self.position.is_some() {
            self.begin(sql, lsn, "")?;
        } else {
            sql.begin()?;
        }
        if !self.exists {
            create_schema(sql, "walstep")?;
            // Another stream may be doing the same at this moment.
            sql.execute(include_str!("../../sql/copy_schema.sql")).map_err(|error| match error
                .sqlstate()
            {
                Some(&SqlState::UNIQUE_VIOLATION) | Some(&SqlState::DUPLICATE_TABLE) => moved(),
                _ => error,
            })?;
        }
        let record = include_str!("../../sql/copy_record_stream.sql");
        sql.query(record, &[&self.stream, &FORMAT, &i64::from(timeline), &lsn.to_string()])?;
        self.position = Some((timeline, lsn));
        self.exists = true;
        Ok(())
    }

    /// Stops following whatever was loaded from this table, or under its name.
    pub fn mark_stale(&mut self, sql: &mut Client, table: &Table) -> Result<()> {
        let concerned = |name: &Name| {
            self.following(name)
                .is_some_and(|loaded| loaded.oid == table.oid || *name == table.name)
        };
        let stale = self.tables.iter().filter(|(name, _)| concerned(name));
        let entries: Vec<_> = stale
            .map(|(name, entry)| (name.clone(), Entry { state: State::Stale, ..entry.clone() }))
            .collect();
        entries.into_iter().try_for_each(|(name, entry)| self.record(sql, &name, entry))
    }

    pub fn record(&mut self, sql: &mut Client, name: &Name, entry: Entry) -> Result<()> {
        let state = match entry.state {
            State::New => "new",
            State::Stale => "owed",
            State::Loaded => "loaded",
        };
        let json =
            entry.definition.as_ref().and_then(|definition| serde_json::to_string(definition).ok());
        let record = include_str!("../../sql/copy_record_table.sql");
        sql.query(
            record,
            &[
                &name.schema,
                &name.table,
                &entry.stream,
                &state,
                &entry.created,
                &entry.copy_oid,
                &json,
            ],
        )?;
        self.tables.insert(name.clone(), entry);
        Ok(())
    }
}

/// `IF NOT EXISTS` would ask for the right to create it even where it exists.
pub fn create_schema(sql: &mut Client, schema: &str) -> Result<()> {
    if sql.value("SELECT NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = $1)", &[&schema])? {
        sql.execute(&format!("CREATE SCHEMA {}", quote::identifier(schema)))?;
    }
    Ok(())
}

fn moved() -> Error {
    Error::temporary("another connection moved its position")
}
