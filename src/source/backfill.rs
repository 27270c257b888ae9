//! Reads a backfill's tables, in [chunks](super::chunks) that follow the key.
//!
//! Each chunk has a short transaction and a snapshot of its own, and says which transactions it has
//! seen. So nothing here holds back vacuum, or needs a slot.

use std::path::Path;
use std::slice;
use std::sync::Arc;
use std::time::Instant;

use crossbeam_channel::{Receiver, bounded};

use super::catalog::Catalog;
use super::chunks::{self, Scan, Session, Stride};
use super::condition::RowCondition;
use super::row_snapshot::RowSnapshot;
use super::rows::{CopyFormat, Reading, Rows};
use super::table_checks::identity;
use super::type_versions::TypeVersions;
use super::{Source, condition, publication, restriction_guard};
use crate::error::{Error, Result, SqlState};
use crate::model::definition::{ColumnDefinition, Definition};
use crate::model::range::{Key, Range};
use crate::model::table::{Column, Name, Table};
use crate::model::transaction::Changes;
use crate::model::{Change, Tuple};
use crate::pg::client::Client;
use crate::pg::quote;
use crate::protocol::lsn::Lsn;
use crate::protocol::pgoutput::Oid;
use crate::protocol::{Cursor, copy_text};
use crate::runtime::digest::digest;
use crate::runtime::wait::wait_until;
use crate::runtime::{log_scope, shutdown, together, units, watchdog};
use crate::state::backfill::BackfillCursor;
use crate::state::requests::BackfillOrder;

pub const MOST_ROWS: u64 = 20_000;

pub struct BackfillChunk {
    pub table: Arc<Table>,
    /// Each is a `Read`, so that they can be a part as they are.
    pub rows: Changes,
    /// The columns that the rows are in the order of. Empty if the chunk is a whole table in no order.
    pub key: Vec<usize>,
    /// The end of the chunk's range. `None` is the end of the table.
    pub through: Option<Key>,
    pub snapshot: RowSnapshot,
    /// From before the rows were read.
    pub types: Option<TypeVersions>,
    /// What the rows were chosen by, if the table has no key.
    pub condition: Option<Arc<RowCondition>>,
    /// Serves as each row's LSN, since no change that is still to come lies before it.
    pub restart_lsn: Lsn,
    /// A [`mark`] that is later than the snapshot, and when it was made.
    pub mark: Option<(Lsn, Instant)>,
    /// These three are as in a [`BackfillCursor`].
    pub table_index: usize,
    pub key_digest: u64,
    pub estimated_rows: u64,
}

impl BackfillChunk {
    /// Adds a row of this chunk's table to `rows`.
    pub fn push_to(&self, rows: &mut Changes, new: Tuple<'_>) -> Result<()> {
        rows.push(self.restart_lsn, Change::Read { table: &self.table, new })
    }
}

/// Visits a chunk's rows. A row that is too large to deliver is left for its delivery to reject.
pub fn for_each_row(rows: &Changes, mut visit: impl FnMut(Tuple<'_>) -> Result<()>) -> Result<()> {
    rows.for_each(0, |_, _, _, change| change.rows().1.map_or(Ok(()), &mut visit))
}

/// Reads from the cursor on, on a thread that stays one chunk ahead. `None` follows the last chunk.
/// The thread ends at its first error, or once nobody listens.
pub fn spawn(
    source: Source,
    stream_folder: Arc<Path>,
    order: BackfillOrder,
    cursor: BackfillCursor,
) -> Result<Receiver<Result<Option<BackfillChunk>>>> {
    let (sender, chunks) = bounded(0);
    let route = log_scope::current();
    watchdog::spawn("backfill", move || {
        let _scope = log_scope::enter(route);
        let mut send = |chunk| sender.send(Ok(Some(chunk))).map_err(|_| Error::stopped());
        let outcome = Reader::connect(source, stream_folder, &order)
            .and_then(|mut reader| reader.read_from(cursor, &mut send));
        drop(sender.send(outcome.map(|()| None)));
    })?;
    Ok(chunks)
}

/// Gives a position that is later than every commit so far, and that the stream will come to.
pub fn mark(sql: &mut Client) -> Result<Lsn> {
    let lsn: i64 = sql.value(include_str!("../../sql/source/backfill_mark.sql"), &[])?;
    Ok(Lsn(lsn.cast_unsigned()))
}

/// Refuses a table whose changes do not say which row they are about. Rows that were read could not be
/// brought up to date, so under updates the reading would start over for ever.
pub fn check_changes_name_rows(
    sql: &mut Client,
    source: &Source,
    table: &Definition,
) -> Result<()> {
    let key = if table.has_whole_event_key() { table.event_key() } else { &[] };
    if table.partitions.is_none() && !key.is_empty() {
        return Ok(());
    }
    let query = include_str!("../../sql/source/unidentified_changes.sql");
    let lacking: Vec<String> = sql.column(query, &[&table.oid, &key, &source.publication])?;
    if lacking.is_empty() {
        return Ok(());
    }
    Err(Error::fatal(format!(
        "the changes of {} carry neither its whole key nor whole old rows, so a backfill cannot \
         tell which rows they change",
        table.name
    ))
    .fix(format!(
        "Use `walstep snapshot` for this table, or have it log whole old rows. {}",
        identity::advise_full(sql, &lacking)?
    )))
}

struct Reader<'a> {
    source: Source,
    stream_folder: Arc<Path>,
    order: &'a BackfillOrder,
    catalog: Catalog,
    rows: Rows,
}

/// How one table is read.
struct TablePlan {
    index: usize,
    definition: Definition,
    table: Arc<Table>,
    /// Ranges are found among all rows, so that a rare `--where` cannot make a chunk long.
    all: Scan,
    wanted: Reading,
    /// As [`BackfillChunk::key`].
    key: Vec<usize>,
    types: Option<TypeVersions>,
    condition: Option<Arc<RowCondition>>,
}

impl TablePlan {
    /// A cursor means nothing in another table, or once the key has other columns, types, collations or
    /// labels.
    fn key_digest(&self) -> u64 {
        let table = &self.definition;
        let columns = table.event_key().iter().filter_map(|name| table.column(name));
        let key = Vec::from_iter(columns.map(|it| (it.number, it.type_oid, &it.collation)));
        let types = self.types.as_ref().map(|types| &types.text);
        digest(serde_json::json!([table.oid, key, types]).to_string())
    }
}

impl<'a> Reader<'a> {
    fn connect(source: Source, stream_folder: Arc<Path>, order: &'a BackfillOrder) -> Result<Self> {
        let catalog = Catalog::new(source.sql()?);
        let rows = Rows::connect(&source, stream_folder.clone())?;
        Ok(Reader { source, stream_folder, order, catalog, rows })
    }

    fn read_from(
        &mut self,
        cursor: BackfillCursor,
        send: &mut dyn FnMut(BackfillChunk) -> Result<()>,
    ) -> Result<()> {
        for (index, (oid, name)) in self.order.tables.iter().enumerate().skip(cursor.table) {
            let Some(table) = self.find(*oid, name)? else {
                log::warn!("the backfill passes over {name}, which is no longer published");
                continue;
            };
            let sql = &mut self.catalog.sql;
            restriction_guard::check_table(sql, &self.source, &self.stream_folder, &table.name)?;
            check_changes_name_rows(sql, &self.source, &table)?;
            let mut plan = self.plan(index, table)?;
            self.await_committers(&plan)?;
            let goes_on = index == cursor.table && cursor.key_digest == plan.key_digest();
            let mut after = cursor.after.clone().filter(|_| goes_on);
            let mut stride = Stride::default();
            loop {
                let started = Instant::now();
                let chunk = self.read_chunk(&mut plan, after, stride.0)?;
                stride.adapt(started.elapsed(), chunk.rows.size());
                after = chunk.through.clone();
                send(chunk)?;
                if after.is_none() {
                    break;
                }
            }
        }
        Ok(())
    }

    /// The table, under any name. If it has gone, the table that has taken its name.
    fn find(&mut self, oid: Oid, name: &Name) -> Result<Option<Definition>> {
        if let Some(table) = describe(&mut self.catalog.sql, &self.source, oid)? {
            return Ok(Some(table));
        }
        let published = publication::tables(&mut self.catalog.sql, &self.source.publication)?;
        Ok(published.into_iter().find(|table| table.name == *name))
    }

    /// The stream has a commit before any snapshot sees it. The route keeps such changes only from the
    /// start of this reading on, so the first snapshot must see all that were delivered earlier. It must
    /// also see all that were made before the plan's types, since those come with the labels of their time.
    fn await_committers(&mut self, plan: &TablePlan) -> Result<()> {
        let (table, awaits_all) = (&plan.definition, plan.types.is_some());
        let query = include_str!("../../sql/source/possible_committers.sql");
        let mut committers =
            || self.catalog.sql.column::<String>(query, &[&&[table.oid][..], &awaits_all]);
        let mut awaited = committers()?;
        let patience = self.source.stall_limit();
        wait_until(patience, || -> Result<bool> {
            shutdown::check()?;
            if !awaited.is_empty() {
                let still_open = committers()?;
                awaited.retain(|xid| still_open.contains(xid));
            }
            Ok(awaited.is_empty())
        })?;
        awaited.first().map_or(Ok(()), |xid| {
            let (name, patience) = (&table.name, units::duration(patience));
            let error = Error::temporary(format!(
                "transaction {xid} has written to {name}, and has not ended within {patience}"
            ));
            if awaits_all {
                return Err(error.fix("End it"));
            }
            let user = quote::identifier(&self.source.info.user);
            Err(error.fix(format!(
                "End it. If it is idle or prepared, this lets walstep see so: \
                 GRANT pg_read_all_stats TO {user};"
            )))
        })
    }

    /// The key of the events, since a row could pass the cursor unseen in any other. Empty if its text
    /// is no bound, or if the role's `search_path` has no `<` for it, as for a domain over an enum. Any
    /// other failure is left to the reading, which words it.
    fn sortable_key<'t>(&mut self, table: &'t Definition, shape: &Table) -> &'t [String] {
        let key = table.event_key();
        // A composite's text has no type of its own, and an object's name may change at any time.
        let has_odd_text = |(defined, column): (&ColumnDefinition, &Column)| {
            column.key && (defined.composites.is_some() || defined.names_objects())
        };
        if key.is_empty() || table.columns.iter().zip(&shape.columns).any(has_odd_text) {
            return &[];
        }
        let mut scan = Scan::published(table, None);
        scan.key = key.to_vec();
        let sorted = scan.select_in_order(&quote::identifiers(key), &Range::All);
        let plan = sorted.within(|rows| format!("SELECT '' FROM ({rows} LIMIT 0) none"));
        let refusal = self.catalog.sql.transaction(|sql| sql.value_of(plan)).err();
        match refusal.as_ref().and_then(Error::sqlstate) {
            Some(&SqlState::UNDEFINED_FUNCTION | &SqlState::AMBIGUOUS_FUNCTION) => &[],
            _ => key,
        }
    }

    fn plan(&mut self, index: usize, definition: Definition) -> Result<TablePlan> {
        let table = Arc::new(self.catalog.table_of_definition(&definition)?);
        let key = self.sortable_key(&definition, &table);
        let condition = self.order.condition.as_deref().map(condition::enclosed);
        let [mut all, mut scan] = [None, condition.as_deref()].map(|condition| {
            let mut scan = Scan::published(&definition, condition);
            scan.key = key.to_vec();
            scan
        });
        self.catalog.sql.transaction(|sql| chunks::measure(sql, [&mut all].into_iter()))?;
        scan.layout = all.layout.clone();
        let columns = quote::identifiers(definition.columns.iter().map(|column| &column.name));
        // A key's text must go back to the server as the cursor.
        let is_ascii = all.has_key_ranges() && !all.has_text_key();
        let place = |name: &String| table.columns.iter().position(|column| column.name == *name);
        let places: Option<Vec<usize>> = key.iter().map(place).collect();
        let key = places.filter(|_| self.rows.speaks_utf8() || is_ascii).unwrap_or_default();
        let types = TypeVersions::read(&mut self.catalog.sql, &table, &definition)?;
        let wanted = Reading { scan, columns };
        let condition = self.order.condition.as_deref().filter(|_| !table.has_whole_key());
        let condition = condition.map(|it| Arc::new(RowCondition::new(&definition, it)));
        Ok(TablePlan { index, definition, table, all, wanted, key, types, condition })
    }

    fn read_chunk(
        &mut self,
        plan: &mut TablePlan,
        after: Option<Key>,
        bytes: u64,
    ) -> Result<BackfillChunk> {
        let (snapshot, restart_lsn) = self.rows.begin_own_snapshot()?;
        let mut chunk = BackfillChunk {
            table: plan.table.clone(),
            rows: Changes::for_backfill(self.rows.spill_folder.clone()),
            key: plan.key.clone(),
            through: None,
            snapshot,
            types: plan.types.clone(),
            condition: plan.condition.clone(),
            restart_lsn,
            mark: None,
            table_index: plan.index,
            key_digest: plan.key_digest(),
            estimated_rows: plan.all.layout.rows,
        };
        let Reader { source, catalog, rows, .. } = self;
        let oid = plan.definition.oid;
        let (read, beside) = together::run(
            || read_rows(rows, plan, after, bytes, &mut chunk),
            || -> Result<_> {
                let mark = (mark(&mut catalog.sql)?, Instant::now());
                Ok((mark, describe(&mut catalog.sql, source, oid)?))
            },
        )?;
        let (mark, present) = beside?;
        chunk.mark = Some(mark);
        // The plan's definition is older than the snapshot, and the present one is newer.
        if present.as_ref() != Some(&plan.definition) {
            return Err(chunks::was_altered(&plan.definition.name));
        }
        if let Some(types) = &plan.types {
            types.require_unaltered(&mut catalog.sql, &plan.table)?;
        }
        read.and_then(|()| rows.end()).map(|()| chunk)
    }
}

fn read_rows(
    rows: &mut Rows,
    TablePlan { all, wanted, .. }: &mut TablePlan,
    after: Option<Key>,
    bytes: u64,
    chunk: &mut BackfillChunk,
) -> Result<()> {
    let mut tuple = Vec::new();
    let mut keep = |line: &[u8]| {
        tuple.clear();
        copy_text::to_tuple(line, chunk.table.columns.len() as u16, &mut tuple);
        let new = Tuple::parse(&mut Cursor(&tuple))?;
        chunk.rows.push(chunk.restart_lsn, Change::Read { table: &chunk.table, new })
    };
    if chunk.key.is_empty() {
        return rows.read(slice::from_mut(wanted), CopyFormat::Text, |pieces| {
            while let Some(piece) = pieces.next(shutdown::check)? {
                piece.for_each(|_, line| keep(line))?;
            }
            Ok(())
        });
    }
    let range = all.next_rows(rows, after, all.rows_in(bytes).min(MOST_ROWS))?;
    rows.lines(&wanted.scan.select_in_order(&wanted.columns, &range), &mut keep)?;
    if let Range::Keys { through, .. } = range {
        chunk.through = through;
    }
    chunks::require_unaltered(rows, &[all])
}

fn describe(sql: &mut Client, source: &Source, oid: Oid) -> Result<Option<Definition>> {
    Ok(publication::tables_among(sql, &source.publication, Some(&[oid]))?.pop())
}
