//! Loads tables from a snapshot: makes each like the source's, and then fills it if it is empty, or
//! else [mends](crate::copy::compare) it.
//!
//! All of it is one transaction, which also records the tables as loaded at the snapshot's point. So a
//! crash leaves the old rows and states, and readers see the old rows until the commit. The exception is
//! a first load that is committed in [parts](super::parts).
//!
//! Tiny tables take each step together, so that the round trips do not grow with their number.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::fill::{self, Filling};
use super::matching;
use super::order::{LoadSnapshot, Order};
use super::parts::{self, Parts};
use crate::copy::background::check_wanted;
use crate::copy::compare::{Comparer, Control, Mending, Pair};
use crate::copy::record::{TableRecord, TableState};
use crate::copy::table::ddl::{self, Dialect, OldRows, Reshaping};
use crate::copy::table::{self, TargetTable};
use crate::copy::target::{Target, refusal};
use crate::error::{Error, Kind, Result};
use crate::model::comparison::Comparison;
use crate::model::definition::Definition;
use crate::model::table::Name;
use crate::pg::client::Client;
use crate::pg::search_path;
use crate::runtime::units;
use crate::source::chunks;
use crate::state::status::Stage;

/// A table on its way through a load.
struct Item<'a> {
    order: &'a Order,
    /// As the snapshot shows it.
    table: &'a Definition,
    /// As the load has found it.
    entry: TableRecord,
}

/// What [`Target::prepare`] has made of a table.
struct Prepared {
    has_rows: bool,
    /// No reader has seen the table yet, since walstep is making it.
    is_new: bool,
    created: bool,
    /// The script that builds its keys, and puts back any constraint that was lifted.
    after_rows: String,
}

impl Target {
    /// Gives false, and leaves the tables to the stream's next look, if their record or their source has
    /// changed. After the `last` tables, the snapshot is given up.
    pub(super) fn load(
        &mut self,
        snapshot: &mut LoadSnapshot<'_>,
        orders: &[&Order],
        is_last: bool,
    ) -> Result<bool> {
        let started = Instant::now();
        let in_snapshot = |order: &&Order| {
            let table = snapshot.tables.iter().find(|table| table.oid == order.table.oid)?;
            let is_prepared = !self.mirror || table.prerequisites() == order.table.prerequisites();
            // Only a plan takes a newly hidden column out of the copy's table, or admits a new one.
            let hides_the_same = !snapshot.has_exclusions
                || (table.hidden_numbers(), table.last_number)
                    == (order.table.hidden_numbers(), order.table.last_number);
            (table.name == order.table.name && is_prepared && hides_the_same).then_some(table)
        };
        let Some(tables) = orders.iter().map(in_snapshot).collect::<Option<Vec<_>>>() else {
            return Ok(false);
        };
        let names: Vec<_> = tables.iter().map(|table| table.name.clone()).collect();
        if !parts::begin(&mut self.sql, &mut self.record, &names)? {
            return self.sql.commit().map(|()| false);
        }
        let items = orders.iter().zip(tables).filter_map(|(&order, table)| {
            Some(Item { order, table, entry: self.record.own(&table.name)?.clone() })
        });
        let items = Vec::from_iter(items);
        let groups = Vec::from_iter(items.chunk_by(|a, b| a.order.is_tiny && b.order.is_tiny));
        let mut entries = Vec::new();
        for (number, group) in (1..).zip(&groups) {
            check_wanted(snapshot.cancelled)?;
            let loaded = self.load_group(
                snapshot,
                group,
                items.len() == 1,
                is_last && number == groups.len(),
            );
            entries.extend(loaded.map_err(|error| match group {
                [Item { table: Definition { name, .. }, .. }] => {
                    refusal(error, name).context(format!("cannot load {name}"))
                }
                _ => error,
            })?);
        }
        self.record.write_tables(&mut self.sql, entries)?;
        self.record.place(&mut self.sql, &names, snapshot.point)?;
        check_wanted(snapshot.cancelled)?;
        // Deferred constraints are checked now, and take time in proportion to the load.
        let limit = self.limit + started.elapsed() * 4;
        self.sql.with_limit(limit, |sql| sql.commit_after(search_path::OWN)).map(|()| true)
    }

    /// `is_alone` says that the group's one table has the transaction to itself.
    fn load_group(
        &mut self,
        snapshot: &mut LoadSnapshot<'_>,
        group: &[Item<'_>],
        is_alone: bool,
        is_last: bool,
    ) -> Result<Vec<(Name, TableRecord)>> {
        let names: Vec<_> = group.iter().map(|item| &item.table.name).collect();
        let existed = self.describe(&names)?;
        let prepared = self.prepare(group, &existed)?;
        let started = Instant::now();
        let reshaped = self.describe(&Vec::from_iter(existed.keys()))?;
        let show = |stage| group.iter().for_each(|item| *item.order.progress.stage.lock() = stage);
        show(Stage::Reading);
        let limit = self.limit_for(reshaped.values())?;

        let Target { sql, record, mirror, .. } = self;
        let mut parts = (is_alone && prepared[0].is_new)
            .then(|| Parts::new(record, group[0].table, *mirror, snapshot.point));
        let on_part = snapshot.on_part;
        let after_chunk = &mut |sql: &mut Client| {
            parts.as_mut().map_or(Ok(()), |it| it.commit_if_due(sql, on_part))
        };
        let with_rows =
            |has_rows| group.iter().zip(&prepared).filter(move |(_, it)| it.has_rows == has_rows);
        let fillings = with_rows(false).map(|(item, _)| {
            Filling::new(&item.order.progress, item.table, reshaped.get(&item.table.name))
        });
        match &Vec::from_iter(fillings)[..] {
            [] => {}
            [only] => only.copy(sql, snapshot, after_chunk)?,
            several => fill::insert_all(sql, snapshot, several)?,
        }
        let occupied =
            with_rows(true).filter_map(|(it, _)| Some((it, reshaped.get(&it.table.name)?)));
        mend(sql, snapshot, &Vec::from_iter(occupied), &existed, limit, after_chunk)?;
        if is_last {
            snapshot.rows.end()?;
        }

        // Building an index afterwards is faster than keeping it up row by row.
        show(Stage::Indexing);
        let limit = limit + started.elapsed() * 10;
        self.sql.with_limit(limit, |sql| add_keys(sql, group, &prepared))?;
        self.conclude(group, &prepared)
    }

    /// Makes each table, or gives it the source's columns.
    fn prepare(
        &mut self,
        group: &[Item<'_>],
        existed: &HashMap<Name, TargetTable>,
    ) -> Result<Vec<Prepared>> {
        let occupied = table::with_rows(&mut self.sql, &Vec::from_iter(existed.values()))?;
        let collations =
            table::collations(&mut self.sql, group.iter().flat_map(|it| it.table.collations()))?;
        let dialect = Dialect { mirror: self.mirror, collations: &collations };
        let limit = self.limit_for(existed.values())?;
        let mut all = Vec::new();
        let mut script = String::new();
        for Item { order, table, entry } in group {
            let existing = existed.get(&table.name);
            let mut has_rows = occupied.contains(&table.name);
            if has_rows && entry.state == TableState::New {
                return Err(table::foreign_rows(&table.name));
            }
            // A mirror's table was made to match the source just before it was ordered.
            let shape = if self.mirror { Some(&*order.table) } else { entry.definition.as_deref() };
            let created = !self.mirror && (entry.created || existing.is_none());
            let lacks_keys =
                entry.partial.is_some() || shape.is_some_and(|it| !table.has_keys_of(it));
            let rekey = existing.is_none() || (created && lacks_keys);
            let reshape =
                |existing, rows| ddl::reshape(existing, shape, table, rekey, dialect, rows);
            let mut after_rows = String::new();
            match existing {
                None => script += &ddl::create(table, dialect),
                Some(existing) if !has_rows => {
                    script += &reshape(existing, OldRows::Deleted).before_rows
                }
                Some(existing) => {
                    let (of, key) =
                        (entry.definition.as_deref(), matching::former_key(entry, table));
                    let ways = [None, Some(&key[..])]
                        .map(|casts_only| reshape(existing, OldRows::Kept { of, casts_only }));
                    match self.sql.with_limit(limit, |sql| first_accepted(sql, ways))? {
                        Ok(way) => after_rows = way.after_rows,
                        Err(error) => {
                            log::warn!(
                                "{} is loaded anew, since its rows cannot be matched with the source's: {}",
                                table.name,
                                error.redacted().cause()
                            );
                            script += &format!("DELETE FROM {};", existing.rows());
                            script += &reshape(existing, OldRows::Deleted).before_rows;
                            has_rows = false;
                        }
                    }
                }
            }
            let is_new = match self.mirror {
                true => entry.partial.is_some() || (entry.definition.is_none() && !has_rows),
                false => entry.hidden_as.is_some() || existing.is_none(),
            };
            after_rows.extend(rekey.then(|| ddl::add_keys(table)));
            all.push(Prepared { has_rows, is_new, created, after_rows });
        }
        self.sql.with_limit(limit, |sql| sql.with_own_search_path(|sql| sql.execute(&script)))?;
        Ok(all)
    }

    /// Hides the tables that are to appear later, and gives each table's new record.
    fn conclude(
        &mut self,
        group: &[Item<'_>],
        prepared: &[Prepared],
    ) -> Result<Vec<(Name, TableRecord)>> {
        let names = Vec::from_iter(group.iter().map(|item| item.table.name.sql()));
        let oids: Vec<u32> = self.sql.column("SELECT unnest($1)::regclass::oid", &[&names])?;
        let mut renames = String::new();
        let mut entries = Vec::new();
        for ((Item { order, table, entry }, prepared), oid) in group.iter().zip(prepared).zip(oids)
        {
            let hidden_as = (order.hidden && prepared.is_new).then(|| parts::hidden_name(oid));
            renames.extend(hidden_as.iter().map(|hidden_as| ddl::rename(&table.name, hidden_as)));
            let is_as_ordered = *order.table == **table;
            let entry = TableRecord {
                state: TableState::Loaded,
                created: prepared.created,
                copy_oid: Some(oid),
                definition: Some(if is_as_ordered {
                    order.table.clone()
                } else {
                    Arc::new((*table).clone())
                }),
                prepared_for: table.prerequisites(),
                hidden_as,
                ..TableRecord::new(&entry.stream)
            };
            entries.push((table.name.clone(), entry));
        }
        self.sql.execute(&renames)?;
        Ok(entries)
    }

    fn describe(&mut self, names: &[&Name]) -> Result<HashMap<Name, TargetTable>> {
        // Planning the description takes longer than loading a small table.
        const ANY: &str = "SELECT count(to_regclass(name)) > 0 FROM unnest($1) name";
        let quoted = Vec::from_iter(names.iter().map(|name| name.sql()));
        if names.is_empty() || !self.sql.value(ANY, &[&quoted])? {
            return Ok(HashMap::new());
        }
        table::read(&mut self.sql, names.iter().copied())
    }
}

/// Whether the failure of several tables' load may be the fault of one of those tables.
pub fn may_be_one_tables_fault(error: &Error) -> bool {
    !matches!(
        (error.kind(), error.sqlstate()),
        (Kind::Stopped | Kind::GaveUp, _) | (Kind::Temporary, None)
    )
}

/// Runs the first of two scripts that the server accepts.
fn first_accepted(sql: &mut Client, ways: [Reshaping; 2]) -> Result<Result<Reshaping>> {
    let mut attempt = |way: Reshaping| match way.before_rows.is_empty() {
        true => Ok(Ok(way)),
        false => Ok(sql.with_own_search_path(|sql| sql.attempt(&way.before_rows))?.map(|()| way)),
    };
    let [first, second] = ways;
    attempt(first)?.map_or_else(|_| attempt(second), |way| Ok(Ok(way)))
}

/// Unless a repair leaves it out, every published column is compared, since the table may have missed
/// changes to any of them.
fn mend(
    sql: &mut Client,
    snapshot: &mut LoadSnapshot<'_>,
    tables: &[(&Item<'_>, &TargetTable)],
    existed: &HashMap<Name, TargetTable>,
    limit: Duration,
    after_chunk: &mut dyn FnMut(&mut Client) -> Result<()>,
) -> Result<()> {
    let Some((first, _)) = tables.first() else { return Ok(()) };
    let cancelled = snapshot.cancelled;
    let control = Control {
        may_go_on: &|| check_wanted(cancelled),
        rows: &first.order.progress.rows,
        until: None,
    };
    let pair = |&(Item { table, .. }, copy): &(&Item<'_>, &TargetTable)| {
        let asked = snapshot.kept.iter().filter(|(name, _)| *name == table.name);
        let except = Vec::from_iter(asked.flat_map(|(_, except)| except));
        Pair::new(table, copy, |column| {
            let type_in = |table: &TargetTable| table.column(column).map(|it| it.type_name.clone());
            except.iter().any(|it| it.names(&table.name, Some(column)))
                && existed.get(&table.name).and_then(type_in) == type_in(copy)
                && !table.key().iter().any(|it| it == column)
        })
    };
    let mut pairs = Vec::from_iter(tables.iter().map(pair));
    let mut comparer = Comparer::new(&mut snapshot.rows, sql, control)?;
    comparer.lock(tables.iter().map(|(_, copy)| *copy))?;
    comparer.measure(pairs.iter_mut())?;
    let are_small = pairs.len() > 1 && pairs.iter().all(|pair| pair.bytes() <= chunks::MOST_BYTES);
    let equal = match are_small {
        true => comparer.equal_among(&Vec::from_iter(&pairs))?,
        false => vec![None; pairs.len()],
    };
    for ((&(Item { order, table, entry }, copy), pair), equal) in
        tables.iter().zip(&pairs).zip(equal)
    {
        let started = Instant::now();
        let comparison = match equal {
            Some(rows) => Comparison::of_equal(&table.name, rows),
            None => {
                let key = &comparer
                    .copy
                    .with_limit(limit, |sql| matching::key(sql, entry, table, copy))?;
                comparer.mend(Mending { pair, table, copy, key, suspects: None, after_chunk })?
            }
        };
        let (rows, took) =
            (units::count(comparison.source_rows, "row"), units::duration(started.elapsed()));
        log::info!("read {rows} of {} in {took}: {}", table.name, comparison.writes());
        *order.progress.mended.lock() = Some(comparison);
    }
    Ok(())
}

fn add_keys(sql: &mut Client, group: &[Item<'_>], prepared: &[Prepared]) -> Result<()> {
    sql.execute(&prepared.iter().map(|it| it.after_rows.as_str()).collect::<String>())?;
    let [Item { order, table, .. }] = group else {
        let scripts = group.iter().flat_map(|item| &item.order.after_rows);
        return sql.execute(&scripts.map(|script| format!("{script}\n;")).collect::<String>());
    };
    for script in &order.after_rows {
        if let Err(error) = sql.attempt(script)? {
            log::debug!("{} goes without a key for now: {}", table.name, error.cause());
        }
    }
    Ok(())
}
