//! Loads tables from a snapshot: makes each like the source's, empties it, and fills it.
//!
//! All of it is one transaction, which also records them as loaded at the snapshot's point. A crash
//! leaves the old rows and states, and readers see the old rows until the commit. For their sake the
//! emptying is a DELETE: a TRUNCATE would lock them out, and would refuse a table that a foreign key
//! points to.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use super::ddl::{self, Style};
use super::state::{Entry, State};
use super::target::{Target, refusal};
use super::target_table::{self, TargetTable};
use super::{diff, hidden, statement};
use crate::error::{Error, Result};
use crate::lsn::Lsn;
use crate::model::definition::Definition;
use crate::model::table::Name;
use crate::model::transaction::Snapshot;
use crate::pg::client::Client;
use crate::protocol::copy_text;
use crate::shutdown;
use crate::state::status::Stage;

/// A table to load.
pub struct Order {
    /// As the latest look at the source showed it. The snapshot's may be newer.
    pub table: Definition,
    pub entry: Entry,
    /// It is to stay out of sight when it is finished.
    pub hidden: bool,
    /// Scripts that build its keys, in a mirror. One that is refused is passed over.
    pub after_rows: Vec<String>,
    pub progress: Arc<Progress>,
}

/// What a load's thread tells the stream's.
#[derive(Default)]
pub struct Progress {
    pub rows: AtomicU64,
    pub stage: Mutex<Stage>,
    /// Why it is being tried again.
    pub error: Mutex<Option<String>>,
    /// The thread is done with it. Only the copy's record says whether it was loaded.
    pub ended: AtomicBool,
}

pub fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The rows to load, and their point in the stream.
pub struct Supply<'a> {
    pub snapshot: &'a Snapshot,
    pub point: Lsn,
    /// The stream has lost interest in them.
    pub cancelled: &'a AtomicBool,
}

impl Supply<'_> {
    pub fn check(&self) -> Result<()> {
        if self.cancelled.load(Relaxed) { Err(Error::stopped()) } else { shutdown::check() }
    }
}

impl Target {
    /// Leaves the tables to the stream's next look if their record or their source has changed.
    pub(super) fn load(&mut self, supply: &Supply<'_>, orders: &[Order]) -> Result<()> {
        let started = Instant::now();
        let in_snapshot = |order: &Order| {
            let mut tables = supply.snapshot.tables.iter().map(|(table, _)| table);
            tables.find(|table| (table.oid, &table.name) == (order.table.oid, &order.table.name))
        };
        let Some(tables) = orders.iter().map(in_snapshot).collect::<Option<Vec<_>>>() else {
            return Ok(());
        };
        let names: Vec<_> = tables.iter().map(|table| table.name.clone()).collect();
        self.sql.begin_with("SET CONSTRAINTS ALL DEFERRED;")?;
        if !self.state.claim(&mut self.sql, &names)? {
            return self.sql.commit();
        }
        let mut entries = Vec::new();
        for (order, table) in orders.iter().zip(tables) {
            supply.check()?;
            let name = &table.name;
            let entry = self.load_table(supply, order, table);
            let blame = |error| refusal(error, name).context(format!("cannot load {name}"));
            entries.push((name.clone(), entry.map_err(blame)?));
        }
        self.state.record(&mut self.sql, entries)?;
        self.state.place(&mut self.sql, &names, supply.point)?;
        supply.check()?;
        // Deferred constraints are checked now, and take time in proportion to the load.
        self.sql.with_limit(self.limit + started.elapsed() * 4, |sql| {
            sql.commit_after("SET LOCAL search_path TO DEFAULT;")
        })
    }

    fn load_table(
        &mut self,
        supply: &Supply<'_>,
        order: &Order,
        table: &Definition,
    ) -> Result<Entry> {
        let Order { entry, progress, .. } = order;
        let name = &table.name;
        *locked(&progress.stage) = Stage::Reading;
        let existed = self.describe(name)?;
        let unproven = Vec::from_iter(existed.iter().filter(|_| entry.state == State::New));
        if !target_table::with_rows(&mut self.sql, &unproven)?.is_empty() {
            return Err(diff::foreign_rows(name));
        }
        // A mirror's table was made to match the source just before it was ordered.
        let shape = if self.mirror { Some(&order.table) } else { entry.definition.as_ref() };
        let created = !self.mirror && (entry.created || existed.is_none());
        let rekey =
            existed.is_none() || (created && shape.is_some_and(|it| !table.has_keys_of(it)));
        let collations = target_table::collations(&mut self.sql, [table].into_iter())?;
        let style = Style { mirror: self.mirror, collations: &collations };
        let script = match &existed {
            Some(existing) => {
                let reshape = ddl::reshape(existing, shape, table, rekey, style);
                format!("DELETE FROM {}; {reshape}", existing.rows())
            }
            None => ddl::create(table, style),
        };
        let limit = self.limit_for(existed.iter())?;
        self.sql.with_limit(limit, |sql| sql.with_own_search_path(|sql| sql.execute(&script)))?;

        let started = Instant::now();
        let reshaped = if existed.is_some() { self.describe(name)? } else { None };
        self.fill(supply, progress, table, reshaped.as_ref())?;
        *locked(&progress.stage) = Stage::Indexing;
        // Building an index afterwards is faster than keeping it up row by row.
        self.sql.with_limit(self.limit + started.elapsed() * 10, |sql| {
            if rekey {
                sql.execute(&ddl::add_keys(table))?;
            }
            for script in &order.after_rows {
                if let Err(error) = sql.attempt(script)? {
                    log::debug!("{name} goes without a key for now: {}", error.cause());
                }
            }
            Ok(())
        })?;
        let copy_oid = self.sql.value("SELECT $1::regclass::oid", &[&name.sql()])?;
        let hidden_as = (order.hidden && existed.is_none()).then(|| hidden::name_for(copy_oid));
        if let Some(hidden_as) = &hidden_as {
            self.sql.execute(&hidden::rename(name, hidden_as))?;
        }
        Ok(Entry {
            state: State::Loaded,
            created,
            copy_oid: Some(copy_oid),
            definition: Some(table.clone()),
            hidden_as,
            ..Entry::new(&entry.stream)
        })
    }

    fn describe(&mut self, name: &Name) -> Result<Option<TargetTable>> {
        // Planning the description takes longer than loading a small table.
        if self.sql.value("SELECT to_regclass($1) IS NULL", &[&name.sql()])? {
            return Ok(None);
        }
        Ok(target_table::read(&mut self.sql, [name].into_iter())?.remove(name))
    }

    /// The source's lines pass through as they are, unless the copy generates one of the columns.
    fn fill(
        &mut self,
        supply: &Supply<'_>,
        progress: &Progress,
        table: &Definition,
        target: Option<&TargetTable>,
    ) -> Result<()> {
        let generated =
            |name: &str| target.and_then(|it| it.column(name)).is_some_and(|own| own.generated);
        let written: Vec<bool> =
            table.columns.iter().map(|column| !generated(&column.name)).collect();
        let names = table.columns.iter().map(|column| &column.name).filter(|name| !generated(name));
        let destination = statement::with_columns(&table.name, names);
        let all = !written.contains(&false);
        let mut rows = 0;
        let copy = |sql: &mut Client| {
            sql.copy_in(&destination, |write| {
                supply.snapshot.read(table, &mut |line| {
                    supply.check()?;
                    rows += 1;
                    progress.rows.store(rows, Relaxed);
                    if all {
                        return write(line);
                    }
                    let fields =
                        copy_text::fields(line).zip(&written).filter(|(_, written)| **written);
                    write(&fields.map(|(field, _)| field).collect::<Vec<_>>().join(&b'\t'))?;
                    write(b"\n")
                })
            })
        };
        self.sql.without_statement_timeout(|sql| sql.with_own_search_path(copy)).map(drop)
    }
}
