//! Opens a view of some tables exactly as they stood at one point of the stream.
//!
//! A temporary slot fixes the point, and exports its snapshot. No table stays locked, so DDL may come at
//! any time. A table's definition counts only if the snapshot's catalog and the present one agree on
//! it, and from then on each [chunk](super::chunks) is checked.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::catalog::Catalog;
use super::chunks::{self, Scan};
use super::rows::{CopyFormat, Reading, Rows};
use super::{Source, condition, publication, slot};
use crate::error::{Error, Kind, Result};
use crate::model::definition::Definition;
use crate::model::id::Origin;
use crate::model::transaction::{RowVisitor, Snapshot, TableReader};
use crate::model::wanted_tables::WantedTables;
use crate::pg::client::Client;
use crate::pg::quote;
use crate::protocol::lsn::Lsn;
use crate::protocol::pgoutput::Oid;
use crate::runtime::log_scope::LIVE;
use crate::runtime::{shutdown, units};

const TICK: Duration = Duration::from_millis(250);

/// Snapshots are exported in turn, so that one spare slot is enough.
static SPARE_SLOT: Mutex<()> = Mutex::new(());

/// How far [`export`] has got.
pub enum Step<'a> {
    /// The point is about to be asked for, and will be later than all that the stream has seen so far.
    Asking,
    /// The point has to wait for this.
    Waiting(&'a str),
    Fixed(&'a Origin, Lsn),
}

pub struct Exported {
    pub origin: Origin,
    pub point: Lsn,
    restart_lsn: Lsn,
    /// Those of the wanted tables that have not been altered since the point.
    pub tables: Vec<Definition>,
    has_all: bool,
    pub rows: Rows,
}

/// Exports a snapshot of the published tables that are `wanted`, and `among` these OIDs. `observe`
/// may end the work at each step. Also gives a connection to the same server.
pub fn export(
    source: &Source,
    spill_folder: Arc<Path>,
    among: Option<&[Oid]>,
    wanted: &WantedTables,
    mut observe: impl FnMut(Step<'_>) -> Result<()>,
) -> Result<(Exported, Client)> {
    let turn = loop {
        match SPARE_SLOT.try_lock_for(TICK) {
            Some(turn) => break turn,
            None => shutdown::check().and_then(|()| observe(Step::Waiting("another snapshot")))?,
        }
    };
    let (mut link, mut present) = source.connect()?;
    let same_server = Source { info: source.info.only(&link.server), ..source.clone() };
    let mut past = same_server.sql()?;
    let mut rows = Rows::connect(&same_server, spill_folder)?;
    observe(Step::Asking)?;
    let waiting = &mut |blockers: &str| observe(Step::Waiting(blockers));
    let slot::ExportedSnapshot { name, point, restart_lsn } =
        slot::export_snapshot(source, &mut link, &mut present, waiting)?;
    observe(Step::Fixed(&link.origin, point))?;
    past.begin_snapshot(Some(&name))?;
    rows.import(&name)?;
    slot::release_snapshot(source, &mut link)?;
    let origin = link.origin.clone();
    drop(link);

    let describe = |sql: &mut Client| -> Result<Vec<Definition>> {
        let mut tables = publication::tables_among(sql, &source.publication, among)?;
        tables.retain(|table| wanted.includes(table));
        Ok(tables)
    };
    let mut tables = describe(&mut past)?;
    drop((past, turn));
    let now = describe(&mut present)?;
    let has_all = tables == now;
    if !has_all {
        tables.retain(|table| now.contains(table));
    }
    rows.check_readable(&tables)
        .map_err(|error| if chunks::is_missing_name(&error) { altered() } else { error })?;
    Ok((Exported { origin, point, restart_lsn, tables, has_all, rows }, present))
}

impl Exported {
    pub fn require_all(self) -> Result<Self> {
        if self.has_all { Ok(self) } else { Err(altered()) }
    }
}

fn altered() -> Error {
    Error::temporary("a table was altered while its snapshot was being taken")
}

/// Takes a snapshot whose rows are to be delivered as events. `condition` is the user's `--where`.
pub fn take(
    source: &Source,
    spill_folder: Arc<Path>,
    wanted: &WantedTables,
    condition: Option<&str>,
) -> Result<(Origin, Lsn, Snapshot)> {
    let (exported, sql) = export(source, spill_folder, None, wanted, |_| Ok(()))?;
    let Exported { origin, point, restart_lsn, tables, rows, .. } = exported.require_all()?;
    if let WantedTables::Named(names) = wanted
        && let Some(gone) = names.iter().find(|name| !tables.iter().any(|it| it.name == **name))
    {
        return Err(Error::fatal(format!(
            "{gone} was renamed or dropped before its snapshot began"
        ))
        .fix("Run `walstep snapshot` again, with the names that the tables have now"));
    }
    let condition = condition.map(condition::enclosed);
    let reading = |table: &Definition| Reading {
        scan: Scan::published(table, condition.as_deref()),
        columns: quote::identifiers(table.columns.iter().map(|column| &column.name)),
    };
    let reader = EventRows { rows, tables: tables.iter().map(reading).collect() };
    let mut catalog = Catalog::new(sql);
    let shape = |table| catalog.table_of_definition(table).map(Arc::new);
    let tables = tables.iter().map(shape).collect::<Result<_>>()?;
    Ok((origin, point, Snapshot::new(tables, restart_lsn, Box::new(reader))))
}

struct EventRows {
    rows: Rows,
    tables: Vec<Reading>,
}

impl TableReader for EventRows {
    fn read(&mut self, visit: RowVisitor<'_>) -> Result<usize> {
        let names = Vec::from_iter(self.tables.iter().map(|table| table.scan.name.clone()));
        let mut finished = 0;
        let (mut table, mut rows, mut shown) = (0, 0, Instant::now());
        let mut visit = |index: usize, line: &[u8]| {
            shutdown::check()?;
            visit(index, line)?;
            rows = if std::mem::replace(&mut table, index) == index { rows + 1 } else { 1 };
            // Past the first rows, look at the clock only now and then.
            if (rows < 10_000 || rows % 256 == 0) && shown.elapsed() > TICK {
                shown = Instant::now();
                let rows = units::count(rows, "row");
                log::info!(target: LIVE, "reading {}: {rows} so far", names[index]);
            }
            Ok(())
        };
        let outcome = self.rows.read(&mut self.tables, CopyFormat::Text, |chunks| {
            while let Some(chunk) = chunks.next(shutdown::check)? {
                chunk.for_each(&mut visit)?;
                finished = chunk.finished;
            }
            Ok(())
        });
        match outcome {
            Err(error) if error.kind() == Kind::Busy && finished > 0 => {
                log::info!("{error}; it and the remaining tables follow in another snapshot");
            }
            Err(error) if error.kind() == Kind::Busy => {
                return Err(error.with_kind(Kind::Temporary));
            }
            outcome => outcome?,
        }
        Ok(finished)
    }
}
