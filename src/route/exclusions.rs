//! `--exclude-column`: which columns of each table in the stream a route must not see.
//!
//! The catalog is asked once for each shape that a table has in the stream. What it shows is saved
//! before any row of that shape is delivered, so a later run still knows the column.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Weak};

use super::queries::Queries;
use crate::error::{Error, Result};
use crate::id::Origin;
use crate::model::Change;
use crate::model::definition::Definition;
use crate::model::projection::Projection;
use crate::model::table::{Name, Table};
use crate::model::transaction::{Body, Transaction};
use crate::pg::quote;
use crate::protocol::pgoutput::Oid;
use crate::source::slot;
use crate::state::columns::{self, Columns, History};

/// The oid of a table that was read from a file of events, and is known only by its name.
const NO_OID: Oid = 0;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Exclusion {
    /// With none, it holds in every schema.
    schema: Option<String>,
    table: String,
    pub column: String,
}

impl Exclusion {
    /// Reads the names as SQL does.
    pub fn parse(text: &str) -> std::result::Result<Self, &'static str> {
        const EXPECTED: &str = "expected one TABLE.COLUMN or SCHEMA.TABLE.COLUMN";
        let mut names = vec![String::new()];
        let mut is_quoted = false;
        let mut letters = text.chars().peekable();
        while let Some(letter) = letters.next() {
            let letter = match letter {
                '"' if is_quoted && letters.next_if_eq(&'"').is_some() => letter,
                '"' => {
                    is_quoted = !is_quoted;
                    continue;
                }
                _ if is_quoted => letter,
                '.' => {
                    names.push(String::new());
                    continue;
                }
                ',' | ' ' => return Err(EXPECTED),
                _ => letter.to_ascii_lowercase(),
            };
            names.last_mut().ok_or(EXPECTED)?.push(letter);
        }
        if is_quoted || names.len() > 3 || names.iter().any(String::is_empty) {
            return Err(EXPECTED);
        }
        let column = names.pop().ok_or(EXPECTED)?;
        let table = names.pop().ok_or(EXPECTED)?;
        Ok(Exclusion { schema: names.pop(), table, column })
    }

    pub fn names(&self, name: &Name) -> bool {
        self.table == name.table && self.schema.as_ref().is_none_or(|it| *it == name.schema)
    }

    fn refusal(&self, cause: &str) -> Error {
        Error::usage(format!("--exclude-column {self}: {cause}"))
    }
}

impl fmt::Display for Exclusion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let as_typed = |name: &String| {
            let is_plain = |byte: u8| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_');
            if name.bytes().all(is_plain) { name.clone() } else { quote::identifier(name) }
        };
        let names = self.schema.iter().chain([&self.table, &self.column]);
        f.write_str(&names.map(as_typed).collect::<Vec<_>>().join("."))
    }
}

pub struct Exclusions {
    queries: Arc<Queries>,
    excluded: Vec<Exclusion>,
    /// By the address of the table, which the `Weak` keeps any other from taking.
    shapes: HashMap<usize, (Weak<Table>, Option<Arc<Projection>>)>,
}

impl Exclusions {
    pub fn new(queries: Arc<Queries>, excluded: Vec<Exclusion>) -> Self {
        Exclusions { queries, excluded, shapes: HashMap::new() }
    }

    /// Refuses a key column, and one that was never seen: a slip in its name would leak it.
    pub fn check(&self, origin: &Origin, published: &[Definition]) -> Result<()> {
        for exclusion in &self.excluded {
            self.queries.with_columns(|columns| {
                columns.forget_if_not_of(origin);
                let is_new = columns.family(&exclusion.to_string()).is_empty();
                let mut family = self.family_now(exclusion, columns, &[])?;
                if is_new
                    && !family.is_empty()
                    && !family.iter().any(|it| it.had(&exclusion.column))
                {
                    self.look_in_the_backlog(exclusion, &mut family);
                }
                let members: Vec<_> = family
                    .iter()
                    .filter_map(|it| {
                        Some((it, published.iter().find(|table| table.oid == it.oid)?))
                    })
                    .collect();
                check_members(exclusion, &members, is_new)?;
                columns.set_family(&exclusion.to_string(), family);
                Ok(())
            })?;
        }
        Ok(())
    }

    /// Comes before any [`Self::projection`] of the batch. Gives whether it has an excluded column.
    pub fn examine(&mut self, batch: &[Transaction]) -> Result<bool> {
        if self.excluded.is_empty() {
            return Ok(false);
        }
        let tables: Vec<_> = batch.iter().flat_map(tables_of).collect();
        let mut new = tables.clone();
        new.retain(|table| !self.shapes.contains_key(&key(table)));
        if !new.is_empty() {
            self.learn(&new)?;
        }
        Ok(tables.into_iter().any(|table| self.of_table(table).is_some()))
    }

    /// `None` if the change may be shown as it is.
    pub fn projection(&self, change: Change<'_>) -> Option<Arc<Projection>> {
        self.of_table(change.table()?).cloned()
    }

    /// The column may have been dropped or renamed before anyone excluded it.
    fn look_in_the_backlog(&self, exclusion: &Exclusion, family: &mut [History]) {
        let peeked = self.queries.ask(|sql, source| slot::peek_at_relations(source, sql));
        let peeked = peeked.inspect_err(|error| log::debug!("cannot peek at the slot: {error}"));
        for relation in peeked.unwrap_or_default() {
            let row: Vec<_> = relation.attributes.iter().map(|it| it.name.as_str()).collect();
            if let Some(history) = family.iter_mut().find(|it| it.oid == relation.oid) {
                history.find(&row, &exclusion.column);
            }
        }
    }

    fn of_table(&self, table: &Arc<Table>) -> Option<&Arc<Projection>> {
        self.shapes.get(&key(table))?.1.as_ref()
    }

    fn learn(&mut self, tables: &[&Arc<Table>]) -> Result<()> {
        let mut kept: Vec<_> = tables.iter().map(|it| vec![true; it.columns.len()]).collect();
        for exclusion in &self.excluded {
            self.queries.with_columns(|columns| {
                let mut family = match tables.iter().all(|table| table.oid == NO_OID) {
                    true => columns.family(&exclusion.to_string()).to_vec(),
                    false => self.family_now(exclusion, columns, tables)?,
                };
                for (table, kept) in tables.iter().zip(&mut kept) {
                    let hidden = self.find(exclusion, &mut family, table)?;
                    kept.iter_mut().zip(hidden).for_each(|(kept, hidden)| *kept &= !hidden);
                }
                columns.set_family(&exclusion.to_string(), family);
                Ok(())
            })?;
        }
        self.queries.save_columns()?;
        self.shapes.retain(|_, (table, _)| table.strong_count() > 0);
        for (&table, kept) in tables.iter().zip(kept) {
            let projection = kept.contains(&false).then(|| Arc::new(Projection::new(table, kept)));
            self.shapes.insert(key(table), (Arc::downgrade(table), projection));
        }
        Ok(())
    }

    /// For each of the table's columns, whether this exclusion hides it.
    fn find(
        &self,
        exclusion: &Exclusion,
        family: &mut [History],
        table: &Table,
    ) -> Result<Vec<bool>> {
        let excluded = exclusion.column.as_str();
        let row: Vec<_> = table.columns.iter().map(|column| column.name.as_str()).collect();
        if let Some(history) = family.iter_mut().find(|it| it.oid == table.oid) {
            return Ok(history.find(&row, excluded));
        }
        let is_named = exclusion.names(&table.name);
        let relatives: Vec<_> = match table.oid {
            NO_OID => family.iter().filter(|it| it.names.contains(&table.name)).collect(),
            _ => family.iter().filter(|it| is_named || it.is_parent).collect(),
        };
        let is_hidden = |name: &&str| {
            (is_named && *name == excluded)
                || relatives.iter().any(|it| it.is_alias(name, excluded))
        };
        let hidden: Vec<_> = row.iter().map(is_hidden).collect();
        if is_named || table.oid == NO_OID || !hidden.contains(&true) {
            return Ok(hidden);
        }
        // A table that has gone may have been a partition, which nothing can tell any more.
        const EXISTS: &str = "SELECT EXISTS (SELECT FROM pg_class WHERE oid = $1)";
        let exists: bool = self.queries.ask(|sql, _| sql.value(EXISTS, &[&table.oid]))?;
        Ok(if exists { Vec::new() } else { hidden })
    }

    /// What is remembered of an exclusion's tables, and what the catalog adds to that.
    fn family_now(
        &self,
        exclusion: &Exclusion,
        columns: &Columns,
        at_hand: &[&Arc<Table>],
    ) -> Result<Vec<History>> {
        let mut family = columns.family(&exclusion.to_string()).to_vec();
        let mut oids: Vec<Oid> = family.iter().map(|history| history.oid).collect();
        let mut name = Some(&exclusion.table);
        // Reading all partitions for each of them would take the square of their number.
        if !at_hand.is_empty() && at_hand.iter().all(|table| oids.contains(&table.oid)) {
            oids = at_hand.iter().map(|table| table.oid).collect();
            name = None;
        }
        let query = include_str!("../../sql/excluded_columns.sql");
        let layouts = self
            .queries
            .ask(|sql, _| sql.column::<String>(query, &[&exclusion.schema, &name, &oids]));
        for json in layouts.map_err(|error| error.context("--exclude-column"))? {
            let unreadable = |error| Error::fatal(format!("unreadable table layout: {error}"));
            columns::learn(&mut family, serde_json::from_str(&json).map_err(unreadable)?);
        }
        Ok(family)
    }
}

/// `members` are the published tables that the exclusion is about.
fn check_members(
    exclusion: &Exclusion,
    members: &[(&History, &Definition)],
    is_new: bool,
) -> Result<()> {
    let excluded = &exclusion.column;
    if is_new && members.is_empty() {
        return Err(exclusion.refusal("no such table is published").fix(
            "Check its name, which is read as in SQL. For a partition, name its partitioned table",
        ));
    }
    if is_new && !members.iter().any(|(history, _)| history.had(excluded)) {
        return Err(exclusion.refusal("the table has no such column").fix(
            "Check its name, and put one with capitals in double quotes. If it was renamed, give \
             its new name",
        ));
    }
    for (history, table) in members {
        let mut key = table.primary_key.iter().chain(&table.identity);
        if let Some(name) = key.find(|name| history.is_alias(name, excluded)) {
            let cause = format!("{name} is in the key of {}", table.name);
            return Err(exclusion.refusal(&cause).fix("Events need their key, so leave it in"));
        }
    }
    Ok(())
}

fn tables_of(transaction: &Transaction) -> Vec<&Arc<Table>> {
    match &transaction.body {
        Body::Changes(changes) => changes.tables.iter().collect(),
        Body::Snapshot(snapshot) => snapshot.tables.iter().map(|(_, table)| table).collect(),
    }
}

fn key(table: &Arc<Table>) -> usize {
    Arc::as_ptr(table) as usize
}
