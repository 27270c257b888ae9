//! Reads tables as they stood in an exported snapshot, and holds their locks meanwhile.

use std::time::{Duration, Instant};

use super::{Source, condition, publication};
use crate::error::{Error, Kind, Result, SqlState};
use crate::model::definition::Definition;
use crate::model::transaction::{CopyFormat, TableReader};
use crate::pg::client::{self, ByteWriter, Client, field};
use crate::pg::connection::{Connection, Conversion};
use crate::pg::{quote, search_path};
use crate::runtime::watchdog::GRACE;
use crate::runtime::{shutdown, units};

/// The log target for progress lines, each of which replaces the line before.
pub const LIVE: &str = "walstep::live";

pub struct Rows {
    source: Source,
    connection: Connection,
    conversion: Conversion,
    /// Added to each table's query: a `--where`, whose functions need the role's `search_path`
    /// throughout, or else the condition that empties the path.
    extra_condition: String,
    /// Whether to log progress. If not, the caller shows it.
    pub shows_progress: bool,
}

impl Rows {
    /// `source` names the one server that has exported the snapshot.
    pub fn open(source: &Source, snapshot: &str) -> Result<Self> {
        let mut connection = Connection::connect(&source.info, source.timeout)?;
        let conversion = connection.conversion()?;
        // Let the server's own timeout strike first, since its error says more than ours.
        connection.wire.timeout += GRACE;
        let [] = connection.ask(&format!(
            "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET TRANSACTION SNAPSHOT {}; \
             SET LOCAL statement_timeout = {}",
            quote::literal(snapshot),
            client::millis(source.timeout),
        ))?;
        Ok(Rows {
            source: source.clone(),
            connection,
            conversion,
            extra_condition: search_path::EMPTY_FOR_ROWS.to_owned(),
            shows_progress: true,
        })
    }

    /// Locks the tables and their partitions by planning a query on each, which also checks that we
    /// may read every row.
    pub fn lock(&mut self, tables: &[Definition]) -> Result<()> {
        // After the locks, only lack of progress bounds the reading.
        const NO_TIMEOUT: &str = "SET LOCAL statement_timeout = 0";
        self.connection.announce(tables.iter().map(planning_query).chain([NO_TIMEOUT.to_owned()]));
        for table in tables {
            shutdown::check()?;
            let locked = self.connection.ask(&planning_query(table));
            let [] = locked.map_err(|error| unreadable(error, table, &self.source))?;
        }
        self.connection.ask(NO_TIMEOUT).map(|[]| ())
    }

    fn copy_command(&self, table: &Definition, format: CopyFormat) -> String {
        let options = match (format, &self.conversion) {
            (CopyFormat::Binary, _) => " (FORMAT binary)",
            (CopyFormat::Text, Conversion::Server) => "",
            (CopyFormat::Text, Conversion::Nobody | Conversion::Client(_)) => {
                " (ENCODING 'SQL_ASCII')"
            }
        };
        let query = query(table, &self.extra_condition);
        format!("{} COPY ({query}) TO STDOUT{options}", search_path::OWN)
    }
}

impl TableReader for Rows {
    fn announce(&mut self, tables: &[&Definition]) {
        let commands: Vec<_> =
            tables.iter().map(|table| self.copy_command(table, CopyFormat::Text)).collect();
        self.connection.announce(commands);
    }

    fn narrow(&mut self, condition: &str) {
        self.extra_condition = condition::enclosed(condition);
    }

    fn has_binary(&self) -> bool {
        matches!(self.conversion, Conversion::Server)
    }

    fn read(
        &mut self,
        table: &Definition,
        format: CopyFormat,
        consume: ByteWriter<'_>,
    ) -> Result<()> {
        shutdown::check()?;
        let started = Instant::now();
        let mut shown = started;
        let mut rows = 0;
        let mut consumer_failed = false;
        let each = |line: &[u8]| {
            shutdown::check()?;
            consume(line).inspect_err(|_| consumer_failed = true)?;
            rows += 1;
            // Past the first rows, look at the clock only now and then.
            let checks_clock = self.shows_progress && (rows < 10_000 || rows % 256 == 0);
            if checks_clock && shown.elapsed() > Duration::from_millis(250) {
                shown = Instant::now();
                let rows = units::count(rows, "row");
                log::info!(target: LIVE, "reading {}: {rows} so far", table.name);
            }
            Ok(())
        };
        let command = self.copy_command(table, format);
        match self.connection.copy_out(&command, &self.conversion, self.source.patience(), each) {
            // Elsewhere this code means a standby, which may yet be promoted.
            Err(error)
                if !consumer_failed
                    && error.sqlstate() == Some(&SqlState::READ_ONLY_SQL_TRANSACTION) =>
            {
                Err(Error::fatal(format!("--where tries to write: {}", error.cause())))
            }
            // The SQLSTATE is dropped, so that a copy does not take this for the target's error.
            Err(error) if !consumer_failed && error.kind() != Kind::Stopped => Err(Error::new(
                error.kind(),
                format!("cannot read {} from the source: {error}", table.name),
            )),
            Err(error) => Err(error),
            Ok(()) => {
                let rows = rows - u64::from(format == CopyFormat::Binary);
                let took = units::duration(started.elapsed());
                log::info!("read {} of {} in {took}", units::count(rows, "row"), table.name);
                Ok(())
            }
        }
    }
}

/// Fails unless a snapshot could read every row of the table.
pub fn check_readable(source: &Source, sql: &mut Client, table: &Definition) -> Result<()> {
    let planned = sql.execute(&planning_query(table));
    planned.map_err(|error| unreadable(error, table, source))
}

fn planning_query(table: &Definition) -> String {
    format!("{} {} LIMIT 0", search_path::OWN, query(table, "true"))
}

/// Reads what the stream would: the published columns, the row filter, no inheritance children and
/// no foreign partitions.
fn query(table: &Definition, condition: &str) -> String {
    let select = |from: String| {
        format!(
            "SELECT {} FROM {from} WHERE ({}) AND {condition}",
            quote::identifiers(table.columns.iter().map(|column| &column.name)),
            table.row_filter.as_deref().unwrap_or("true"),
        )
    };
    if !table.parts.iter().any(|part| part.is_foreign) {
        let only = if table.partitions.is_some() { "" } else { "ONLY " };
        return select(format!("{only}{}", table.name.sql()));
    }
    // A query on the root would reach another database, so each local partition is read alone.
    let local = table.parts.iter().filter(|part| part.file != 0).flat_map(|part| &part.name);
    let alias = quote::identifier(&table.name.table);
    let members = [&table.name].into_iter().chain(local);
    let selects = members.map(|name| select(format!("ONLY {} {alias}", name.sql())));
    selects.collect::<Vec<_>>().join(" UNION ALL ")
}

fn unreadable(error: Error, table: &Definition, source: &Source) -> Error {
    let error = error.context(format!("cannot read {}", table.name));
    match error.sqlstate() {
        Some(&SqlState::INSUFFICIENT_PRIVILEGE) => match advise_access(table, source) {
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
fn advise_access(table: &Definition, source: &Source) -> Result<String> {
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
    let members = publication::require(sql, &source.publication)?.members(sql)?;
    let member = members.into_iter().find(|member| member.oid == table.oid);
    let restriction = member.map(|member| member.restriction).unwrap_or_default();
    let rows = match restriction.filter {
        Some(_) => "A grant also covers the rows outside the row filter. ",
        None => "",
    };
    Ok(format!(
        "{rows}As its owner: GRANT USAGE ON SCHEMA {} TO {user}; {}",
        quote::identifier(&table.name.schema),
        restriction.grant(&table.name, &source.info.user)
    ))
}
