//! Reads the source's tables as they stood in one snapshot.
//!
//! A chunk is taken whole from the server before any of it is passed on. So its lock lasts only as long
//! as the reading, however slow the receiver is.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use super::chunks::{self, MOST_TABLES, Query, Scan, Session, Stride};
use super::present_table::PresentTable;
use super::row_snapshot::RowSnapshot;
use super::{Source, publication};
use crate::error::{Error, Kind, Result, SqlState};
use crate::model::definition::Definition;
use crate::model::range::Range;
use crate::model::spill::Spill;
use crate::pg::client::{self, ByteWriter, Client, field};
use crate::pg::connection::{Connection, Conversion};
use crate::pg::quote;
use crate::protocol::lsn::Lsn;
use crate::protocol::{Cursor, malformed};
use crate::runtime::ahead::{self, Inlet, Outlet};
use crate::runtime::watchdog::GRACE;
use crate::runtime::{shutdown, units};

const BEGIN: &str = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY";

pub struct Rows {
    /// The level of the log line for each table that has been read.
    log_level: log::Level,
    /// Names the one server that has the snapshot.
    pub source: Source,
    pub spill_folder: Arc<Path>,
    connection: Connection,
    conversion: Conversion,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CopyFormat {
    /// A line for each row.
    Text,
    /// A chunk's first row comes with a header, and after its last comes a trailer.
    Binary,
}

/// A table, and which of its columns to read.
pub struct Reading {
    pub scan: Scan,
    pub columns: String,
}

/// Some rows of one table, or all rows of several small ones.
pub struct Chunk {
    /// Each line follows its table's index.
    lines: Spill,
    pub rows: u64,
    /// With this chunk, so many tables have been read to their end.
    pub finished: usize,
}

impl Chunk {
    /// Gives each line with the index of its table.
    pub fn for_each(&self, mut visit: impl FnMut(usize, &[u8]) -> Result<()>) -> Result<()> {
        self.lines.for_each(|record| {
            let mut record = Cursor(record);
            visit(record.u32()? as usize, record.0)
        })
    }
}

impl Rows {
    pub fn connect(source: &Source, spill_folder: Arc<Path>) -> Result<Self> {
        let mut connection = Connection::connect(&source.info, source.timeout)?;
        let conversion = connection.conversion()?;
        // Let the server's own timeout strike first, since its error says more than ours.
        connection.wire.timeout += GRACE;
        Ok(Rows {
            log_level: log::Level::Info,
            source: source.clone(),
            spill_folder,
            connection,
            conversion,
        })
    }

    pub fn import(&mut self, snapshot: &str) -> Result<()> {
        let snapshot = quote::literal(snapshot);
        self.connection.ask(&format!("{BEGIN}; SET TRANSACTION SNAPSHOT {snapshot}")).map(|[]| ())
    }

    /// Begins a transaction with a snapshot of its own. Also gives the `restart_lsn` of the stream's slot.
    pub fn begin_own_snapshot(&mut self) -> Result<(RowSnapshot, Lsn)> {
        const POSITION: &str = "CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() \
                                ELSE pg_current_wal_insert_lsn() END";
        let [is_standby, before] =
            self.connection.ask(&format!("SELECT pg_is_in_recovery(), {POSITION}"))?;
        let [xids, after, restart_lsn] = self.connection.ask(&format!(
            "{BEGIN}; SELECT pg_current_snapshot(), {POSITION}, coalesce(min(restart_lsn), '0/0') \
             FROM pg_replication_slots WHERE slot_name = {}",
            quote::literal(&self.source.slot)
        ))?;
        let (Ok(xids), Ok(before), Ok(after), Ok(restart_lsn)) =
            (xids.parse(), before.parse(), after.parse(), restart_lsn.parse())
        else {
            return Err(malformed("a snapshot that cannot be read"));
        };
        let replayed = (is_standby == "t").then_some(before..after);
        Ok((RowSnapshot { xids, replayed }, restart_lsn))
    }

    /// Gives a name by which another connection can import the same snapshot, while this one has it.
    pub fn export(&mut self) -> Result<String> {
        self.connection.ask("SELECT pg_export_snapshot()").map(|[name]| name)
    }

    /// Gives the snapshot up, so that it holds back no vacuum and no `CREATE INDEX CONCURRENTLY`.
    pub fn end(&mut self) -> Result<()> {
        self.connection.ask("ROLLBACK").map(|[]| ())
    }

    /// Fails unless we may read every row of these tables.
    pub fn check_readable(&mut self, tables: &[Definition]) -> Result<()> {
        let limit =
            format!("SET LOCAL statement_timeout = {}", client::millis(self.source.timeout));
        // Afterwards, only lack of progress bounds the reading.
        const NO_LIMIT: &str = "SET LOCAL statement_timeout = 0";
        let plans = tables.iter().map(|table| planning_query(table).for_value());
        self.connection.announce([limit.clone()].into_iter().chain(plans).chain([NO_LIMIT.into()]));
        let [] = self.connection.ask(&limit)?;
        for table in tables {
            shutdown::check()?;
            let planned = self.connection.ask(&planning_query(table).for_value());
            let [] = planned.map_err(|error| unreadable(error, table, tables, &self.source))?;
        }
        self.connection.ask(NO_LIMIT).map(|[]| ())
    }

    /// Whether the server sends all text as UTF-8, and takes it back. [`CopyFormat::Binary`] needs that.
    pub fn speaks_utf8(&self) -> bool {
        matches!(self.conversion, Conversion::Server)
    }

    /// Reads the tables in turn, one chunk ahead of `consume`. Fails with `Busy` at a chunk whose table
    /// has been altered.
    pub fn read<R>(
        &mut self,
        tables: &mut [Reading],
        format: CopyFormat,
        consume: impl FnOnce(&Inlet<Chunk>) -> Result<R>,
    ) -> Result<R> {
        chunks::measure(self, tables.iter_mut().map(|table| &mut table.scan))?;
        ahead::run(|chunks| self.read_chunks(tables, format, chunks), consume)
    }

    /// As [`Self::read`], for rows that are only looked at. The log does not count them as read.
    pub fn search<R>(
        &mut self,
        tables: &mut [Reading],
        consume: impl FnOnce(&Inlet<Chunk>) -> Result<R>,
    ) -> Result<R> {
        self.log_level = log::Level::Debug;
        let outcome = self.read(tables, CopyFormat::Text, consume);
        self.log_level = log::Level::Info;
        outcome
    }

    fn read_chunks(
        &mut self,
        tables: &[Reading],
        format: CopyFormat,
        chunks: &Outlet<'_, Chunk>,
    ) -> Result<()> {
        let mut first = 0;
        while first < tables.len() {
            let began = Instant::now();
            let mut stride = Stride::default();
            let some = &tables[first..first + sharing_a_chunk(&tables[first..], stride.0)];
            let mut counts = vec![0; some.len()];
            let mut before: Option<Range> = None;
            while !before.as_ref().is_some_and(Range::is_last) {
                let started = Instant::now();
                let range = some[0].scan.next_range(self, before.as_ref(), stride.0)?;
                let mut chunk = self.read_chunk(some, first, &range, format, &mut counts)?;
                stride.adapt(started.elapsed(), chunk.lines.size());
                if range.is_last() {
                    chunk.finished += some.len();
                    for (Reading { scan, .. }, &rows) in some.iter().zip(&counts) {
                        let took = units::duration(began.elapsed());
                        let rows = units::count(rows, "row");
                        log::log!(self.log_level, "read {rows} of {} in {took}", scan.name);
                    }
                }
                chunks.send(chunk)?;
                before = Some(range);
            }
            first += some.len();
        }
        Ok(())
    }

    /// `first` is the index of the first table. Adds each table's rows to its place in `counts`.
    fn read_chunk(
        &mut self,
        tables: &[Reading],
        first: usize,
        range: &Range,
        format: CopyFormat,
        counts: &mut [u64],
    ) -> Result<Chunk> {
        let queries = Vec::from_iter(tables.iter().map(|it| it.scan.select(&it.columns, range)));
        let options = self.copy_options(format);
        self.connection.announce(queries.iter().map(|query| query.for_copy(options)));
        let mut chunk =
            Chunk { lines: Spill::new(self.spill_folder.clone()), rows: 0, finished: first };
        for ((index, query), count) in (first as u32..).zip(&queries).zip(counts) {
            let mut lines = 0;
            self.copy_out(query, options, &mut |line| {
                lines += 1;
                chunk.lines.push(&[&index.to_be_bytes(), line])
            })?;
            let rows = lines - u64::from(format == CopyFormat::Binary);
            *count += rows;
            chunk.rows += rows;
        }
        chunks::require_unaltered(self, &Vec::from_iter(tables.iter().map(|it| &it.scan)))?;
        Ok(chunk)
    }

    fn copy_options(&self, format: CopyFormat) -> &'static str {
        match format {
            CopyFormat::Binary => " (FORMAT binary)",
            CopyFormat::Text if self.speaks_utf8() => "",
            CopyFormat::Text => " (ENCODING 'SQL_ASCII')",
        }
    }

    fn copy_out(&mut self, query: &Query, options: &str, consume: ByteWriter<'_>) -> Result<()> {
        let mut has_consumer_failed = false;
        let each = |line: &[u8]| {
            shutdown::check()?;
            consume(line).inspect_err(|_| has_consumer_failed = true)
        };
        let (command, silence) = (query.for_copy(options), self.source.stall_limit());
        let outcome = self.connection.copy_out(&command, &self.conversion, silence, each);
        outcome.map_err(|error| if has_consumer_failed { error } else { failed(error, query) })
    }
}

impl Session for Rows {
    fn values(&mut self, queries: &[Query]) -> Result<Vec<String>> {
        self.connection.announce(queries.iter().map(Query::for_value));
        let ask = |query: &Query| {
            let answer = self.connection.ask_within(&query.for_value(), self.source.stall_limit());
            answer.map(|[value]| value).map_err(|error| failed(error, query))
        };
        queries.iter().map(ask).collect()
    }

    fn lines(&mut self, query: &Query, consume: ByteWriter<'_>) -> Result<()> {
        self.copy_out(query, self.copy_options(CopyFormat::Text), consume)
    }
}

/// How many tables, from the first on, fit in one chunk. At least the first does.
fn sharing_a_chunk(tables: &[Reading], room: u64) -> usize {
    let mut bytes = 0;
    let fits = |table: &&Reading| {
        bytes += table.scan.layout.bytes;
        bytes <= room
    };
    tables.iter().take(MOST_TABLES).take_while(fits).count().max(1)
}

/// The SQLSTATE is dropped, so that a copy does not take this for the target's error.
fn failed(error: Error, query: &Query) -> Error {
    let error = match error.sqlstate() {
        _ if error.kind() == Kind::Stopped => return error,
        // Elsewhere this code means a standby, which may yet be promoted.
        Some(&SqlState::READ_ONLY_SQL_TRANSACTION) => {
            return Error::fatal(format!("--where tries to write: {}", error.cause()));
        }
        _ => chunks::blame_migration(error),
    };
    let what = query.table.as_ref().map_or("the catalog".to_owned(), ToString::to_string);
    let word = |error: &Error| format!("cannot read {what} from the source: {error}");
    Error::new(error.kind(), word(&error)).with_redacted(word(&error.redacted()))
}

/// Fails unless a snapshot could read every row of the tables.
pub fn check_readable(source: &Source, sql: &mut Client, tables: &[Definition]) -> Result<()> {
    tables.iter().try_for_each(|table| {
        let planned = sql.transaction(|sql| sql.value_of(planning_query(table)));
        planned.map(drop).map_err(|error| unreadable(error, table, tables, source))
    })
}

fn planning_query(table: &Definition) -> Query {
    let columns = quote::identifiers(table.columns.iter().map(|column| &column.name));
    let rows = Scan::published(table, Some("true")).select(&columns, &Range::All);
    rows.within(|rows| format!("SELECT '' FROM ({rows} LIMIT 0) none"))
}

fn unreadable(error: Error, table: &Definition, wanted: &[Definition], source: &Source) -> Error {
    let error = error.context(format!("cannot read {}", table.name));
    match error.sqlstate() {
        Some(&SqlState::INSUFFICIENT_PRIVILEGE) => match advise_access(table, wanted, source) {
            Ok(fix) => error.fix(fix),
            Err(_) => error.fix("`walstep doctor` names the privilege that this role lacks"),
        },
        Some(&SqlState::QUERY_CANCELED) => {
            error.fix("Another session may hold an exclusive lock on the table")
        }
        _ => error,
    }
}

/// The fix for a table that we may not read. A policy and a missing grant share one SQLSTATE, so
/// this asks which it was, on a new connection, since the failed session answers no more.
fn advise_access(table: &Definition, wanted: &[Definition], source: &Source) -> Result<String> {
    let sql = &mut source.sql()?;
    let user = quote::identifier(&source.info.user);
    let policy = sql.row(include_str!("../../sql/source/hidden_by_policy.sql"), &[&table.oid])?;
    if field(&policy, "hidden")? {
        return Ok(if field(&policy, "writes")? {
            format!(
                "Give walstep a role of its own, with BYPASSRLS. {user} also writes, and BYPASSRLS \
                 would lift row security for whatever else logs in as {user}"
            )
        } else {
            format!(
                "If only walstep logs in as {user}, let it read the rows that row security hides, \
                 in each table that it may read. As a superuser: ALTER ROLE {user} BYPASSRLS;"
            )
        });
    }
    // Other wanted tables that lack a grant would be the next to fail, so one fix covers them all.
    let mut members = publication::require(sql, &source.publication)?.members(sql)?;
    let oids = Vec::from_iter(wanted.iter().map(|table| table.oid));
    let present = PresentTable::read(sql, source, &oids, None)?;
    let lacking =
        BTreeSet::from_iter(present.iter().filter(|it| it.lacks_grant()).map(|it| it.oid));
    members.retain(|member| member.oid == table.oid || lacking.contains(&member.oid));
    if members.is_empty() {
        return Err(Error::fatal("the table is no longer published"));
    }
    let has_filter = members.iter().any(|member| member.restriction.filter.is_some());
    let rows =
        if has_filter { "A grant also covers the rows outside the row filter. " } else { "" };
    let who = match members.len() {
        1 => "As its owner".to_owned(),
        count => format!("{count} published tables lack a grant. As their owner"),
    };
    let schemas = BTreeSet::from_iter(members.iter().map(|member| &member.name.schema));
    let grants = members.iter().map(|it| it.restriction.grant(&it.name, &source.info.user));
    Ok(format!(
        "{rows}{who}: GRANT USAGE ON SCHEMA {} TO {user}; {}",
        quote::identifiers(schemas),
        Vec::from_iter(grants).join(" ")
    ))
}
