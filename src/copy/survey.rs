//! What `walstep verify` finds out by itself, where the stream cannot take the copy to a point.

use std::collections::HashMap;

use super::background::Background;
use super::load::Loads;
use super::record::{Lock, is_own_table};
use super::schema::{Hints, SchemaFollower, Turn};
use super::table;
use super::verify::work::{Shared, Table, Task, Work};
use crate::error::{Error, Result};
use crate::model::comparison::Comparison;
use crate::model::table::Name;
use crate::model::wanted_tables::WantedTables;
use crate::pg::client::{Client, field};
use crate::pg::quote;
use crate::protocol::lsn::Lsn;
use crate::source::chunks;
use crate::source::snapshot::{self, Exported};
use crate::state::requests::VerifyOrder;

/// It writes nothing.
pub struct Survey {
    pub(super) background: Background,
    pub(super) hints: Hints,
}

impl Survey {
    /// For a repair: the tables that hold rows which walstep did not load. Fails if anything else feeds
    /// one of the tables.
    pub fn tables_to_take_over(&mut self, order: &VerifyOrder) -> Result<Vec<Name>> {
        let target = &mut self.background.connect()?;
        let mut schema = SchemaFollower::new(self.hints.clone());
        let found = target.read_record(Lock::Nothing).and_then(|()| {
            let (loads, background) = (&mut Loads::default(), &self.background);
            let turn = &mut Turn { target, loads, background, position: Lsn(0) };
            let foreign = schema.with_foreign_rows(turn, |name| order.covers(name))?;
            let names = schema.published().iter().map(|table| &table.name);
            refuse_subscribed(&mut target.sql, names.filter(|name| order.covers(name)))?;
            Ok(foreign)
        });
        self.background.connector.conclude(found)
    }

    /// Compares the copy as it stands with the source as it is now. Tables that it lacks are left out.
    pub fn compare(&mut self, order: &VerifyOrder) -> Result<Vec<Comparison>> {
        let Background { source, spill_folder, .. } = &self.background;
        let wanted = if order.tables.is_empty() {
            WantedTables::All
        } else {
            WantedTables::Named(order.tables.clone())
        };
        let (exported, _) =
            snapshot::export(source, spill_folder.clone(), None, &wanted, |_| Ok(()))?;
        let Exported { tables: mut definitions, mut rows, .. } = exported.require_all()?;
        definitions.retain(|table| order.covers(&table.name) && !is_own_table(&table.name));
        self.background.hiding.hide(&mut definitions)?;
        let mut tasks = Vec::from_iter(definitions.iter().map(Task::new));
        let copy = &mut self.background.connect()?.sql;
        let compare = || {
            copy.begin_snapshot(None)?;
            let mut existing = HashMap::new();
            for some in definitions.chunks(table::MOST_LOCKED) {
                existing.extend(table::read(copy, some.iter().map(|table| &table.name))?);
            }
            // No query may reach a foreign partition.
            existing.retain(|_, table| table.foreign_partition.is_none());
            let tables = tasks.iter_mut().zip(&definitions).filter_map(|(task, definition)| {
                Some(Table {
                    task,
                    definition,
                    copy: existing.get(&definition.name)?,
                    frozen_at: None,
                })
            });
            let shared = &Shared::default();
            let work =
                Work { background: &self.background, except: &order.except, shared, until: None };
            work.compare(&mut rows, copy, tables.collect(), 1)?;
            let comparisons = tasks.into_iter().zip(&definitions).filter_map(|(task, table)| {
                let copy = existing.get(&table.name)?;
                let is_lacking =
                    |name: &String| copy.column(name).is_none() && !work.excepts(table, name);
                let lacking =
                    table.columns.iter().map(|it| it.name.clone()).filter(is_lacking).collect();
                Some(Comparison { lacking, ..task.outcome?.comparison })
            });
            Ok(comparisons.collect())
        };
        let outcome = compare().map_err(chunks::blame_migration);
        self.background.connector.conclude(outcome)
    }
}

fn refuse_subscribed<'a>(sql: &mut Client, tables: impl Iterator<Item = &'a Name>) -> Result<()> {
    let tables = Vec::from_iter(tables.map(Name::sql));
    let query = include_str!("../../sql/copy/subscribed.sql");
    let Some(row) = sql.optional_row(query, &[&tables])? else { return Ok(()) };
    let (table, subscription): (String, String) =
        (field(&row, "table")?, field(&row, "subscription")?);
    Err(Error::fatal(format!("{table} is fed by the subscription {subscription}")).fix(format!(
        "If walstep is to take its place, run there: ALTER SUBSCRIPTION {} DISABLE;",
        quote::identifier(&subscription)
    )))
}
