//! The copy's own record, in its `walstep` schema: the stream's position, and each table's state.
//!
//! Every write transaction of the stream starts by moving the position from the value that it
//! expects. That locks the row, so transactions of an abandoned connection and of its successor take
//! turns, and whichever comes second finds the position moved and fails. A load locks the rows of
//! its tables instead, and the stream leaves those alone.

pub mod cutover;
pub mod history;
mod table;
pub mod types;

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::json;

use super::table::MOST_LOCKED;
use crate::error::{Error, Result, SqlState};
use crate::model::definition::Definition;
use crate::model::id::Origin;
use crate::model::table::{Name, Table};
use crate::pg::client::{Client, field, parsed};
use crate::pg::{abort, quote};
use crate::protocol::lsn::Lsn;
use crate::protocol::pgoutput::Oid;
use crate::state::last_commit::LastCommit;
pub use table::{TableRecord, TableState};
use types::TypeRecord;

const FORMAT: i32 = 2;
const MOVED: &str = "another connection moved its position";

/// The tables of the `walstep` schema.
const OWN_TABLES: [&str; 7] =
    ["streams", "tables", "positions", "types", "objects", "mirror", "cutover"];

#[derive(Default)]
pub struct CopyRecord {
    pub stream: String,
    /// The timeline and the LSN, once this stream has any.
    pub position: Option<(u32, Lsn)>,
    /// Stored with each move of the position.
    pub last_commit: Option<LastCommit>,
    /// The tables of every stream that feeds this database.
    pub tables: HashMap<Name, TableRecord>,
    /// This stream's loaded tables that stand at a position of their own.
    pub positions: HashMap<Name, Lsn>,
    /// This stream's types, by their OIDs at the source.
    pub types: HashMap<Oid, TypeRecord>,
    /// A stream has run with `--mirror` against this database.
    pub is_mirror: bool,
    /// A table's record has changed, or a table has caught up, since the last plan.
    pub has_changed: bool,
    /// Whether the tables of format 1 have been created.
    pub exists: bool,
    has_positions: bool,
    has_types: bool,
    has_last_commit: bool,
    /// The column for the last commit can be added: this role owns the record, and no reader was
    /// in the way. If not, the stream does without the column until the record is next read.
    may_alter: bool,
    /// The format in this stream's row.
    format: i32,
}

/// How a stream is known in the copy.
pub fn stream_name(origin: &Origin, slot: &str) -> String {
    format!("{}/{slot}/{}", origin.system_id, origin.database)
}

/// Gives the source's system id, the slot and the source's database.
pub fn parse_stream_name(stream: &str) -> Option<(u64, &str, &str)> {
    let mut parts = stream.splitn(3, '/');
    Some((parts.next()?.parse().ok()?, parts.next()?, parts.next()?))
}

/// A source may itself be a copy, and publish all its tables. Its record is not the user's data.
pub fn is_own_table(name: &Name) -> bool {
    name.schema == "walstep" && OWN_TABLES.contains(&name.table.as_str())
}

/// Tables, each with the source's OID for the table that is loaded into it, if one is.
pub type LoadedAs = Vec<(Name, Option<Oid>)>;

/// What to wait for before the record is read.
#[derive(Clone, Copy)]
pub enum Lock<'a> {
    Nothing,
    /// Any write transaction of this stream, but for the loads of these tables.
    Stream(&'a [Name]),
}

impl CopyRecord {
    /// Runs in the caller's transaction, which keeps the locks.
    pub fn read(sql: &mut Client, stream: String, lock: Lock<'_>) -> Result<Self> {
        let existing =
            sql.row(include_str!("../../../sql/copy/record/existing_record.sql"), &[])?;
        let mut read = CopyRecord {
            stream,
            exists: field(&existing, "streams")?,
            has_positions: field(&existing, "positions")?,
            has_last_commit: field(&existing, "last_commit")?,
            may_alter: field(&existing, "may_alter")?,
            has_types: field(&existing, "types")?,
            is_mirror: field(&existing, "mirror")?,
            has_changed: true,
            ..CopyRecord::default()
        };
        if !read.exists {
            return Ok(read);
        }
        let format: Option<i32> = sql.value("SELECT max(format) FROM walstep.streams", &[])?;
        if format == Some(cutover::FORMAT) && cutover::read(sql)?.is_some() {
            return Err(cutover::refusal(sql)?);
        }
        if let Some(format) = format.filter(|&format| format > FORMAT) {
            return Err(Error::fatal(format!(
                "its walstep schema has format {format}, from a later walstep"
            ))
            .fix("Run that release, or a later one"));
        }
        let query = format!(
            "SELECT format, timeline::text, lsn::text, {}::text AS last_commit \
             FROM walstep.streams WHERE stream = $1 {}",
            if read.has_last_commit { "last_commit" } else { "NULL" },
            if let Lock::Stream(_) = lock { "FOR UPDATE" } else { "" }
        );
        if let Some(row) = sql.optional_row(&query, &[&read.stream])? {
            read.position = parsed(&row, "timeline")?.zip(parsed(&row, "lsn")?);
            read.format = field(&row, "format")?;
            let last_commit: Option<String> = field(&row, "last_commit")?;
            read.last_commit = last_commit.and_then(|json| serde_json::from_str(&json).ok());
        }
        if let Lock::Stream(loading) = lock {
            read.lock_tables(sql, loading, false)?;
        }
        read.read_tables(sql, None)?;
        read.read_types(sql)?;
        // A load may have committed. It counts only once it is known to have ended.
        if let Lock::Stream(loading) = lock {
            for name in loading {
                if let Some(entry) = read.tables.get_mut(name) {
                    entry.stop_following();
                    entry.hidden_as = None;
                }
                read.positions.remove(name);
            }
        }
        Ok(read)
    }

    /// Reads what loads that have ended made of these tables. Waits for a commit in flight.
    pub fn read_loaded(&mut self, sql: &mut Client, names: &[Name]) -> Result<()> {
        self.has_changed = true;
        sql.transaction(|sql| {
            self.lock_tables(sql, names, true)?;
            self.read_tables(sql, Some(names))
        })
    }

    /// For a load, which reads no more than it must.
    pub fn unread(stream: String) -> Self {
        CopyRecord { stream, ..CopyRecord::default() }
    }

    /// Locks and reads the tables' records for a load. Gives false if a table awaits its load no longer.
    pub fn claim(&mut self, sql: &mut Client, names: &[Name]) -> Result<bool> {
        let claimed = self.lock_tables(sql, names, true)?;
        self.read_tables(sql, Some(names)).map(|()| claimed == names.len())
    }

    /// Fails if one of the `known` tables has since been loaded, or holds another table of the source.
    pub fn refuse_newly_loaded(&self, sql: &mut Client, known: &LoadedAs) -> Result<()> {
        let (names, oids): (Vec<_>, Vec<_>) = known.iter().cloned().unzip();
        let (schemas, tables) = parts(&names);
        let query = include_str!("../../../sql/copy/record/newly_loaded.sql");
        if !known.is_empty() && sql.value(query, &[&self.stream, &schemas, &tables, &oids])? {
            return Err(Error::temporary("another process has loaded a table meanwhile"));
        }
        Ok(())
    }

    /// Fails unless the table is still left behind at `lsn`, and keeps it there until the commit.
    pub fn lock_position(sql: &mut Client, name: &Name, lsn: Lsn) -> Result<()> {
        let query = "SELECT FROM walstep.positions \
                     WHERE (schema_name, table_name, lsn) = ($1, $2, $3::pg_lsn) FOR UPDATE";
        let found = sql.optional_row(query, &[&name.schema, &name.table, &lsn.to_string()])?;
        found.map(drop).ok_or_else(moved)
    }

    fn lock_tables(&self, sql: &mut Client, names: &[Name], among: bool) -> Result<usize> {
        let (schemas, tables) = parts(names);
        let query = include_str!("../../../sql/copy/record/lock_tables.sql");
        Ok(sql.query(query, &[&self.stream, &schemas, &tables, &among])?.len())
    }

    fn read_tables(&mut self, sql: &mut Client, only: Option<&[Name]>) -> Result<()> {
        let positions = if self.has_positions {
            "LEFT JOIN walstep.positions USING (schema_name, table_name)"
        } else {
            "CROSS JOIN (SELECT NULL) none (lsn)"
        };
        let query = format!(
            "SELECT schema_name, table_name, stream, state, created, copy_oid, definition::text, \
             lsn::text FROM walstep.tables {positions} \
             WHERE $1 OR (schema_name, table_name) IN (SELECT * FROM unnest($2, $3))"
        );
        let (schemas, tables) = parts(only.unwrap_or_default());
        for name in only.unwrap_or_default() {
            self.tables.remove(name);
        }
        for row in sql.query(&query, &[&only.is_none(), &schemas, &tables])? {
            let name =
                Name { schema: field(&row, "schema_name")?, table: field(&row, "table_name")? };
            let entry = TableRecord::read(&row)?;
            if entry.stream == self.stream && entry.state == TableState::Loaded {
                self.positions.extend(parsed(&row, "lsn")?.map(|lsn| (name.clone(), lsn)));
            }
            self.tables.insert(name, entry);
        }
        Ok(())
    }

    fn read_types(&mut self, sql: &mut Client) -> Result<()> {
        if self.has_types {
            let query = "SELECT definition::text FROM walstep.types WHERE stream = $1";
            let types: Vec<TypeRecord> = sql.json_rows(query, &[&self.stream])?;
            self.types = types.into_iter().map(|it| (it.oid, it)).collect();
        }
        Ok(())
    }

    /// Saves memory, and time in later comparisons: a definition that the source still has is kept
    /// once.
    pub fn share_definitions(&mut self, tables: &[Arc<Definition>]) {
        for table in tables {
            let recorded = self.tables.get_mut(&table.name).and_then(|it| it.definition.as_mut());
            if let Some(recorded) = recorded.filter(|recorded| *recorded == table) {
                *recorded = table.clone();
            }
        }
    }

    /// This stream's record of a table.
    pub fn own(&self, name: &Name) -> Option<&TableRecord> {
        self.tables.get(name).filter(|entry| entry.stream == self.stream)
    }

    /// The definition of a table whose changes are being applied.
    pub fn following(&self, name: &Name) -> Option<&Definition> {
        self.own(name).filter(|entry| entry.state == TableState::Loaded)?.definition.as_deref()
    }

    /// The tables that wait under another name for the rest of their first load.
    pub fn hidden(&self) -> impl Iterator<Item = &Name> {
        let is_hidden =
            |entry: &TableRecord| entry.hidden_as.is_some() && entry.stream == self.stream;
        self.tables.iter().filter(move |(_, entry)| is_hidden(entry)).map(|(name, _)| name)
    }

    /// The name that a table has in the copy.
    pub fn location(&self, name: &Name) -> Name {
        let hidden_as = self.tables.get(name).and_then(|entry| entry.hidden_as.as_ref());
        Name { schema: name.schema.clone(), table: hidden_as.unwrap_or(&name.table).clone() }
    }

    /// The present name of a table in the stream, if the table's changes are being applied.
    pub fn present_name(&self, table: &Table) -> Option<&Name> {
        let follows = |(_, entry): &(&Name, &TableRecord)| {
            entry.definition.as_ref().is_some_and(|it| it.oid == table.oid)
                && entry.state == TableState::Loaded
                && entry.stream == self.stream
        };
        let same_name = self.tables.get_key_value(&table.name);
        same_name.into_iter().chain(&self.tables).find(follows).map(|(name, _)| name)
    }

    pub fn lsn(&self) -> Option<Lsn> {
        self.position.map(|(_, lsn)| lsn)
    }

    /// A loaded table has every transaction that ends at or before this.
    pub fn lsn_of(&self, name: &Name) -> Option<Lsn> {
        self.positions.get(name).copied().or(self.lsn())
    }

    /// Every loaded table has got this far.
    pub fn least_lsn(&self) -> Option<Lsn> {
        Some(self.positions.values().copied().fold(self.lsn()?, Lsn::min))
    }

    pub fn is_at(&self, timeline: u32, lsn: Lsn) -> bool {
        let is_migrated = self.has_positions
            && self.format >= FORMAT
            && (self.has_last_commit || !self.may_alter);
        self.position == Some((timeline, lsn)) && is_migrated
    }

    /// Begins a transaction that leaves the position where it is.
    pub fn begin(&mut self, sql: &mut Client) -> Result<()> {
        self.begin_moving(sql, self.lsn().ok_or_else(moved)?, "")?;
        sql.await_begin().map_err(explain_moved)
    }

    /// Begins a transaction that takes the stream to `to`, under these further settings. It goes
    /// with the next call (see [`Client::begin_later`]), whose error needs [`explain_moved`].
    pub fn begin_moving(&mut self, sql: &mut Client, to: Lsn, settings: &str) -> Result<()> {
        let Some((_, from)) = &mut self.position else { return Err(moved()) };
        let stream = quote::escape_literal(&self.stream);
        let last_commit = match self.last_commit.filter(|_| self.has_last_commit) {
            Some(last) => {
                format!(", last_commit = {}", quote::escape_literal(&json!(last).to_string()))
            }
            None => String::new(),
        };
        sql.begin_later(&format!(
            "{settings}
             WITH moved AS (UPDATE walstep.streams SET lsn = '{to}'{last_commit}
                            WHERE stream = {stream} AND lsn = '{from}' RETURNING 1)
             SELECT {abort} WHERE NOT EXISTS (TABLE moved)",
            abort = abort::because(MOVED)
        ));
        *from = to;
        Ok(())
    }

    /// Begins a transaction that puts the stream at this position, and the schema in our format.
    pub fn begin_at(&mut self, sql: &mut Client, timeline: u32, lsn: Lsn) -> Result<()> {
        if self.position.is_some() { self.begin(sql) } else { sql.begin() }?;
        // Another stream may be doing the same at this moment.
        self.create_tables(sql).map_err(|error| match error.sqlstate() {
            Some(&SqlState::UNIQUE_VIOLATION | &SqlState::DUPLICATE_TABLE) => moved(),
            _ => error,
        })?;
        let record = include_str!("../../../sql/copy/record/record_stream.sql");
        sql.query(record, &[&self.stream, &FORMAT, &i64::from(timeline), &lsn.to_string()])?;
        // After a gap or on another timeline, the last commit says nothing of the WAL.
        if self.position.replace((timeline, lsn)) != Some((timeline, lsn)) && self.has_last_commit {
            self.last_commit = None;
            let forget = "UPDATE walstep.streams SET last_commit = NULL WHERE stream = $1";
            sql.query(forget, &[&self.stream])?;
        }
        self.format = FORMAT;
        Ok(())
    }

    fn create_tables(&mut self, sql: &mut Client) -> Result<()> {
        if !std::mem::replace(&mut self.exists, true) {
            // `IF NOT EXISTS` would ask for the right to create a schema even where it exists.
            if sql.value("SELECT to_regnamespace('walstep') IS NULL", &[])? {
                sql.execute("CREATE SCHEMA walstep")?;
            }
            sql.execute(include_str!("../../../sql/copy/record/schema.sql"))?;
        }
        if !std::mem::replace(&mut self.has_positions, true) {
            sql.execute(include_str!("../../../sql/copy/record/positions_schema.sql"))?;
        }
        if self.may_alter && !self.has_last_commit {
            self.has_last_commit = add_last_commit(sql)?;
            self.may_alter = self.has_last_commit;
        }
        Ok(())
    }

    pub fn write_tables(
        &mut self,
        sql: &mut Client,
        entries: Vec<(Name, TableRecord)>,
    ) -> Result<()> {
        for some in entries.chunks(MOST_LOCKED) {
            let rows: Vec<_> = some.iter().map(|(name, entry)| entry.to_row(name)).collect();
            let record = include_str!("../../../sql/copy/record/record_tables.sql");
            sql.query(record, &[&json!(rows).to_string()])?;
        }
        self.assume(entries);
        Ok(())
    }

    /// Changes these records in memory alone.
    pub fn assume(&mut self, entries: Vec<(Name, TableRecord)>) {
        for (name, entry) in entries {
            self.has_changed = true;
            if entry.state != TableState::Loaded {
                self.positions.remove(&name);
            }
            self.tables.insert(name, entry);
        }
    }

    pub fn write_type(&mut self, sql: &mut Client, record: TypeRecord) -> Result<()> {
        if !std::mem::replace(&mut self.has_types, true) {
            sql.execute(include_str!("../../../sql/copy/record/types_schema.sql"))?;
        }
        let query = include_str!("../../../sql/copy/record/record_type.sql");
        sql.query(query, &[&self.stream, &record.oid, &json!(record).to_string()])?;
        self.types.insert(record.oid, record);
        Ok(())
    }

    /// Stops following a table until it has been loaded again, and tells the log why.
    pub fn mark_stale(&mut self, sql: &mut Client, name: &Name, reason: &str) -> Result<()> {
        let Some(entry) = self.own(name).filter(|entry| entry.state == TableState::Loaded) else {
            return Ok(());
        };
        log::info!("{name} needs a resync: {reason}");
        self.write_tables(sql, vec![(name.clone(), entry.stale())])
    }

    pub fn forget(&mut self, sql: &mut Client, names: &[Name]) -> Result<()> {
        if names.is_empty() {
            return Ok(());
        }
        let (schemas, tables) = parts(names);
        sql.query(
            include_str!("../../../sql/copy/record/forget_tables.sql"),
            &[&schemas, &tables],
        )?;
        for name in names {
            self.has_changed = true;
            self.tables.remove(name);
            self.positions.remove(name);
        }
        Ok(())
    }

    /// Gives the tables a position of their own.
    pub fn place(&mut self, sql: &mut Client, names: &[Name], lsn: Lsn) -> Result<()> {
        let (schemas, tables) = parts(names);
        let record = include_str!("../../../sql/copy/record/record_positions.sql");
        sql.query(record, &[&schemas, &tables, &lsn.to_string()])?;
        self.positions.extend(names.iter().map(|name| (name.clone(), lsn)));
        Ok(())
    }

    /// Moves tables from their own positions to `to`. Where that is the stream's, they join it.
    pub fn advance(&mut self, sql: &mut Client, names: &[Name], to: Lsn) -> Result<()> {
        if names.is_empty() {
            return Ok(());
        }
        let (schemas, tables) = parts(names);
        let expected = names.iter().map(|name| Some(self.positions.remove(name)?.to_string()));
        let expected: Vec<_> = expected.collect();
        let take = include_str!("../../../sql/copy/record/take_positions.sql");
        if sql.query(take, &[&schemas, &tables, &expected])?.len() != names.len() {
            return Err(moved());
        }
        let join = self.lsn() == Some(to);
        self.has_changed |= join;
        if join { Ok(()) } else { self.place(sql, names, to) }
    }
}

/// Gives false if another session has the table open, as `pg_dump` may for hours.
fn add_last_commit(sql: &mut Client) -> Result<bool> {
    const ADD: &str = "SAVEPOINT migration; LOCK walstep.streams NOWAIT; \
                       ALTER TABLE walstep.streams ADD COLUMN IF NOT EXISTS last_commit text";
    match sql.execute(ADD) {
        Err(error) if error.sqlstate() == Some(&SqlState::LOCK_NOT_AVAILABLE) => {
            sql.execute("ROLLBACK TO migration").map(|()| false)
        }
        outcome => outcome.map(|()| true),
    }
}

fn parts(names: &[Name]) -> (Vec<&String>, Vec<&String>) {
    names.iter().map(|name| (&name.schema, &name.table)).unzip()
}

fn moved() -> Error {
    Error::temporary(MOVED)
}

/// Words the error by which the server ends a transaction that finds the position moved.
pub fn explain_moved(error: Error) -> Error {
    if abort::was_because(&error, MOVED) { moved() } else { error }
}
