//! A table as the catalog shows it now, and how an older event's columns map to its columns.
//!
//! The stream gives a column's name at the time, and not its number. So a column is found only
//! where the catalog leaves no doubt, and never among the columns that the route hides.

use std::collections::BTreeSet;

use serde::Deserialize;

use super::Source;
use super::xid_snapshot::XidSnapshot;
use crate::error::Result;
use crate::model::table::{Column, Name, Table};
use crate::pg::client::Client;
use crate::pg::quote;
use crate::protocol::pgoutput::Oid;

#[derive(Deserialize)]
pub struct PresentTable {
    pub oid: Oid,
    pub name: Name,
    /// The transactions that were visible when the table was read.
    pub snapshot: XidSnapshot,
    /// The database's encoding.
    pub encoding: String,
    pub is_partitioned: bool,
    pub row_filter: Option<String>,
    /// The published columns, if the publication has a row filter or a column list for the table.
    published: Option<Vec<String>>,
    may_use_schema: bool,
    has_row_security: bool,
    /// In the order of their numbers, including dropped columns.
    pub columns: Vec<PresentColumn>,
}

#[derive(Deserialize, PartialEq)]
pub struct PresentColumn {
    /// `None` if it was dropped.
    name: Option<String>,
    /// The transaction that added the column, or last altered it.
    pub xmin: u32,
    is_generated: bool,
    may_select: bool,
    pub type_oid: Oid,
    /// The type's name in SQL, seen through any domains.
    pub base_type: String,
    /// The schema of the column's `=` operator, quoted for SQL.
    pub operator_schema: String,
}

impl PresentColumn {
    pub fn name(&self) -> &str {
        self.name.as_deref().unwrap_or_default()
    }
}

impl PresentTable {
    /// The tables with these OIDs or this name, as far as they exist.
    pub fn read(
        sql: &mut Client,
        source: &Source,
        oids: &[Oid],
        name: Option<&Name>,
    ) -> Result<Vec<Self>> {
        let (schema, table) = name.map(|name| (&name.schema, &name.table)).unzip();
        let query = include_str!("../../sql/source/present_table.sql");
        sql.json_rows(query, &[&oids, &schema, &table, &source.publication])
    }

    /// Whether the table and its columns still have these names and types.
    pub fn is_current(&self, sql: &mut Client, source: &Source) -> Result<bool> {
        let now = PresentTable::read(sql, source, &[self.oid], None)?.pop();
        Ok(now.is_some_and(|now| now.name == self.name && now.columns == self.columns))
    }

    pub fn column(&self, name: &str) -> Option<&PresentColumn> {
        self.columns.iter().find(|column| column.name.as_deref() == Some(name))
    }

    pub fn publishes(&self, column: &PresentColumn) -> bool {
        let is_listed = |names: &Vec<String>| names.iter().any(|name| name == column.name());
        column.name.is_some() && self.published.as_ref().is_none_or(is_listed)
    }

    /// The present column for column `index` of `table`, which is the shape of a row that
    /// transaction `xid` wrote. The row lacks the `hidden` columns, which are numbered from 0.
    pub fn find(
        &self,
        table: &Table,
        index: usize,
        xid: Option<u32>,
        hidden: &BTreeSet<usize>,
    ) -> Option<&PresentColumn> {
        let wanted = &table.columns[index];
        let shown = self.columns.iter().enumerate().filter(|(number, _)| !hidden.contains(number));
        let shown: Vec<_> = shown.map(|(_, column)| column).collect();
        // A file keeps no order of columns.
        let Some(xid) = xid.filter(|_| !wanted.is_from_a_file()) else {
            return shown.into_iter().find(|column| column.name() == wanted.name);
        };
        let is_altered = |column: &PresentColumn| self.snapshot.is_between(xid, column.xmin);
        let unaltered = |then: &Column| {
            shown.iter().position(|now| now.name() == then.name && !is_altered(now))
        };
        if let Some(now) = unaltered(wanted) {
            return Some(shown[now]);
        }

        // Columns keep their order. So the row's columns between two unaltered neighbours are among
        // the altered columns between the same neighbours.
        let neighbour = |index: usize| Some((index, unaltered(&table.columns[index])?));
        let left = (0..index).rev().find_map(neighbour);
        let right = (index + 1..table.columns.len()).find_map(neighbour);
        let (first_then, first_now) = left.map_or((0, 0), |(then, now)| (then + 1, now + 1));
        let (end_then, end_now) = right.unwrap_or((table.columns.len(), shown.len()));
        let count = end_then - first_then;
        let between = shown.get(first_now..end_now)?;
        let altered: Vec<_> = between.iter().copied().filter(|column| is_altered(column)).collect();
        // A migration may begin before the row's transaction, with a lower id, and end after it.
        let candidates = if altered.len() < count { between } else { &altered };
        let (first, surplus) = candidates.split_at_checked(count)?;

        // Surplus columns were added later, unless the row may lack one of the first candidates.
        let is_always_sent =
            |column: &&PresentColumn| self.publishes(column) && !column.is_generated;
        let skips_none = first.iter().all(is_always_sent);
        let found = first[index - first_then];
        let is_sure = surplus.is_empty() || (right.is_none() && skips_none);
        let resembles = found.name() == wanted.name || found.type_oid == wanted.type_oid;
        (is_sure && resembles && found.name.is_some()).then_some(found)
    }

    /// Whether the role lacks a grant that it needs to read the published columns.
    pub fn lacks_grant(&self) -> bool {
        !self.may_use_schema || self.columns.iter().any(|it| self.publishes(it) && !it.may_select)
    }

    /// The statements that would let the role read these columns of any row. Empty if it may.
    pub fn missing_privileges(&self, columns: &[&PresentColumn], role: &str) -> Vec<String> {
        let role = quote::identifier(role);
        let mut statements = Vec::new();
        if !self.may_use_schema {
            let schema = quote::identifier(&self.name.schema);
            statements.push(format!("GRANT USAGE ON SCHEMA {schema} TO {role};"));
        }
        if columns.iter().any(|column| !column.may_select) {
            let names = quote::identifiers(columns.iter().map(|column| column.name()));
            statements.push(format!("GRANT SELECT ({names}) ON {} TO {role};", self.name.sql()));
        }
        if self.has_row_security {
            statements.push(format!("ALTER ROLE {role} BYPASSRLS;"));
        }
        statements
    }
}

pub fn advise_privileges(statements: &[String]) -> String {
    let needs_superuser = statements.iter().any(|statement| statement.starts_with("ALTER ROLE"));
    let who = if needs_superuser { "a superuser" } else { "the owner" };
    format!("As {who}: {}", statements.join(" "))
}
