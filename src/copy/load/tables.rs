//! Loads tables from a snapshot: makes each like the source's, empties it, and fills it.
//!
//! All of it is one transaction, which also records them as loaded at the snapshot's point. A crash
//! leaves the old rows and states, and readers see the old rows until the commit. For their sake the
//! emptying is a DELETE: a TRUNCATE would lock them out, and would refuse a table that a foreign key
//! points to.
//!
//! Tiny tables take each step together, so that the round trips do not grow with their number.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use super::fill::Filling;
use super::order::{LoadSnapshot, Order};
use crate::copy::record::{TableRecord, TableState};
use crate::copy::table::ddl::{self, Dialect};
use crate::copy::table::{self, TargetTable};
use crate::copy::target::{Target, refusal};
use crate::error::{Error, Kind, Result};
use crate::model::definition::Definition;
use crate::model::table::Name;
use crate::pg::client::Client;
use crate::pg::search_path;

/// An order, and its table as the snapshot shows it.
type Item<'a> = (&'a Order, &'a Definition);

/// What is to become of a table before and after its rows.
struct Plan {
    before: String,
    keys: String,
    created: bool,
}

impl Target {
    /// Leaves the tables to the stream's next look if their record or their source has changed.
    pub(super) fn load(&mut self, snapshot: &LoadSnapshot<'_>, orders: &[&Order]) -> Result<()> {
        let started = Instant::now();
        let in_snapshot = |order: &Order| {
            let mut tables = snapshot.rows.tables.iter().map(|(table, _)| table);
            let table = tables.find(|table| table.oid == order.table.oid)?;
            let is_prepared = !self.mirror || table.prerequisites() == order.table.prerequisites();
            (table.name == order.table.name && is_prepared).then_some(table)
        };
        let items = orders.iter().map(|&order| Some((order, in_snapshot(order)?)));
        let Some(items) = items.collect::<Option<Vec<Item>>>() else { return Ok(()) };
        let names: Vec<_> = items.iter().map(|(_, table)| table.name.clone()).collect();
        self.sql.begin_with("SET CONSTRAINTS ALL DEFERRED;")?;
        if !self.record.claim(&mut self.sql, &names)? {
            return self.sql.commit();
        }
        let mut entries = Vec::new();
        for group in items.chunk_by(|(one, _), (next, _)| one.is_tiny && next.is_tiny) {
            snapshot.check()?;
            entries.extend(self.load_group(snapshot, group).map_err(|error| match group {
                [(_, Definition { name, .. })] => {
                    refusal(error, name).context(format!("cannot load {name}"))
                }
                _ => error,
            })?);
        }
        self.record.write_tables(&mut self.sql, entries)?;
        self.record.place(&mut self.sql, &names, snapshot.point)?;
        snapshot.check()?;
        // Deferred constraints are checked now, and take time in proportion to the load.
        self.sql.with_limit(self.limit + started.elapsed() * 4, |sql| {
            sql.commit_after(search_path::OWN)
        })
    }

    fn load_group(
        &mut self,
        snapshot: &LoadSnapshot<'_>,
        group: &[Item],
    ) -> Result<Vec<(Name, TableRecord)>> {
        let names: Vec<_> = group.iter().map(|(_, table)| &table.name).collect();
        let existed = self.describe(&names)?;
        let new = group.iter().filter(|(order, _)| order.entry.state == TableState::New);
        let unproven: Vec<_> = new.filter_map(|(_, table)| existed.get(&table.name)).collect();
        if let Some(name) = table::with_rows(&mut self.sql, &unproven)?.iter().next() {
            return Err(table::foreign_rows(name));
        }
        let collations =
            table::collations(&mut self.sql, group.iter().flat_map(|it| it.1.collations()))?;
        let dialect = Dialect { mirror: self.mirror, collations: &collations };
        let plan = |&item: &Item| plan(item, existed.get(&item.1.name), dialect);
        let plans: Vec<_> = group.iter().map(plan).collect();
        let before: String = plans.iter().map(|plan| plan.before.as_str()).collect();
        let limit = self.limit_for(existed.values())?;
        self.sql.with_limit(limit, |sql| sql.with_own_search_path(|sql| sql.execute(&before)))?;

        let started = Instant::now();
        let reshaped = self.describe(&Vec::from_iter(existed.keys()))?;
        self.sql.with_own_search_path(|sql| fill(sql, snapshot, group, &reshaped))?;
        // Building an index afterwards is faster than keeping it up row by row.
        let limit = self.limit + started.elapsed() * 10;
        self.sql.with_limit(limit, |sql| add_keys(sql, group, &plans))?;

        let oids: Vec<u32> =
            self.sql.column("SELECT unnest($1)::regclass::oid", &[&quoted(&names)])?;
        let mut renames = String::new();
        let mut entries = Vec::new();
        for (((order, table), Plan { created, .. }), oid) in group.iter().zip(plans).zip(oids) {
            let name = &table.name;
            let hides = order.hidden && !existed.contains_key(name);
            let hidden_as = hides.then(|| format!("walstep_loading_{oid}"));
            renames.extend(hidden_as.iter().map(|hidden_as| ddl::rename(name, hidden_as)));
            let entry = TableRecord {
                state: TableState::Loaded,
                created,
                copy_oid: Some(oid),
                definition: Some(if *order.table == **table {
                    order.table.clone()
                } else {
                    Arc::new((*table).clone())
                }),
                prepared_for: table.prerequisites(),
                hidden_as,
                ..TableRecord::new(&order.entry.stream)
            };
            entries.push((name.clone(), entry));
        }
        self.sql.execute(&renames)?;
        Ok(entries)
    }

    fn describe(&mut self, names: &[&Name]) -> Result<HashMap<Name, TargetTable>> {
        // Planning the description takes longer than loading a small table.
        const ANY: &str = "SELECT count(to_regclass(name)) > 0 FROM unnest($1) name";
        if names.is_empty() || !self.sql.value(ANY, &[&quoted(names)])? {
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

fn plan((order, table): Item, existing: Option<&TargetTable>, dialect: Dialect<'_>) -> Plan {
    // A mirror's table was made to match the source just before it was ordered.
    let shape =
        if dialect.mirror { Some(&*order.table) } else { order.entry.definition.as_deref() };
    let created = !dialect.mirror && (order.entry.created || existing.is_none());
    let rekey = existing.is_none() || (created && shape.is_some_and(|it| !table.has_keys_of(it)));
    let before = match existing {
        Some(existing) => {
            let reshape = ddl::reshape(existing, shape, table, rekey, dialect);
            format!("DELETE FROM {}; {reshape}", existing.rows())
        }
        None => ddl::create(table, dialect),
    };
    Plan { before, keys: if rekey { ddl::add_keys(table) } else { String::new() }, created }
}

fn fill(
    sql: &mut Client,
    snapshot: &LoadSnapshot<'_>,
    group: &[Item],
    existing: &HashMap<Name, TargetTable>,
) -> Result<()> {
    let mut fillings = group.iter().map(|(order, table)| {
        Filling::new(snapshot, &order.progress, table, existing.get(&table.name))
    });
    if group.len() == 1 {
        return fillings.try_for_each(|filling| filling.stream(sql));
    }
    snapshot.rows.reader().announce(&Vec::from_iter(group.iter().map(|(_, table)| *table)));
    let mut script = String::new();
    fillings.try_for_each(|filling| filling.gather(sql, &mut script))?;
    sql.execute(&script)
}

fn add_keys(sql: &mut Client, group: &[Item], plans: &[Plan]) -> Result<()> {
    sql.execute(&plans.iter().map(|plan| plan.keys.as_str()).collect::<String>())?;
    let [(order, table)] = group else {
        let scripts = group.iter().flat_map(|(order, _)| &order.after_rows);
        return sql.execute(&scripts.map(|script| format!("{script}\n;")).collect::<String>());
    };
    for script in &order.after_rows {
        if let Err(error) = sql.attempt(script)? {
            log::debug!("{} goes without a key for now: {}", table.name, error.cause());
        }
    }
    Ok(())
}

fn quoted(names: &[&Name]) -> Vec<String> {
    names.iter().map(|name| name.sql()).collect()
}
