//! One version of a table (its name and columns at some point of the stream), and one exclusion's
//! verdicts on its columns. An exclusion's family is the tables in which it applies.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::catalog;
use super::family::{Family, Resemblance, Verdict};
use super::layout::Layouts;
use super::row::RowLayout;
use super::rules::{ColumnInfo, Rules};
use crate::error::Result;
use crate::model::table::{Column, Table};
use crate::pg::client::Client;
use crate::protocol::pgoutput::{FIRST_USER_OID, Oid};
use crate::state::columns::ColumnHistory;
use crate::state::columns::suspects::Suspicion;

/// The oid of a table or a type in a file of events, which has only names.
const NO_OID: Oid = 0;

pub struct TableVersion<'a> {
    pub table: &'a Arc<Table>,
    /// The batch's first transaction with a row of this version. `None` for a snapshot or a file.
    pub xid: Option<u32>,
    /// For a table from a file, the oid of the table that has its name now.
    pub oid: Oid,
    /// For each column, the relations whose rows its type can hold. `None` if the catalog no longer
    /// describes the type.
    pub contents: Vec<Option<Vec<Oid>>>,
}

impl<'a> TableVersion<'a> {
    pub fn new(table: &'a Arc<Table>, xid: Option<u32>) -> Self {
        let xid = xid.filter(|_| table.oid != NO_OID);
        TableVersion { table, xid, oid: table.oid, contents: Vec::new() }
    }

    pub fn is_from_a_file(&self) -> bool {
        self.table.oid == NO_OID
    }

    /// The relations whose rows the table's columns can hold.
    pub fn relations_inside(&self) -> impl Iterator<Item = Oid> {
        self.contents.iter().flatten().flatten().copied()
    }

    /// Gives a verdict for each column. `older` are the tables that are older than the exclusion.
    /// `has_held_rows` says whether a value of the named column has looked like a row of the family.
    pub fn judge(
        &self,
        rules: &Rules,
        family: &mut Family,
        layouts: &Layouts,
        older: &BTreeSet<Oid>,
        has_held_rows: impl Fn(&str) -> bool,
    ) -> Vec<Verdict> {
        let table = &**self.table;
        let columns = table.columns.iter();
        let (names, is_key): (Vec<_>, Vec<_>) = columns.map(|it| (&*it.name, it.key)).unzip();
        let layout = layouts.get(&self.oid);
        let is_new = !older.contains(&self.oid);
        for inside in self.relations_inside().filter_map(|oid| layouts.get(&oid)) {
            family.admit(inside.oid, &inside.name, &[], layouts, !older.contains(&inside.oid));
        }
        let by_names = if self.is_from_a_file() {
            self.judge_from_a_file(family, &names, is_new)
        } else {
            family.admit(self.oid, &table.name, &names, layouts, is_new);
            let row = RowLayout { oid: self.oid, names: &names, is_key: &is_key, xid: self.xid };
            family.judge_row(&row, layout)
        };
        let histories = self.histories(family);
        let table_names = [&table.name, layout.map_or(&table.name, |layout| &layout.name)];
        let decide = |((column, contents), by_name): ((&Column, &Option<Vec<Oid>>), Verdict)| {
            let mut inside = contents.iter().flatten().filter_map(|&oid| family.table(oid));
            let holds_rows =
                inside.any(|it| !it.excluded.is_empty()) || has_held_rows(&column.name);
            let by_type =
                if holds_rows { Verdict::Suspect(Suspicion::RowType) } else { Verdict::Shown };
            let (name, is_key) = (&column.name, column.key);
            let column =
                ColumnInfo { table_names: &table_names, histories: &histories, name, is_key };
            rules.apply_keep(family, &column, by_name.max(by_type))
        };
        table.columns.iter().zip(&self.contents).zip(by_names).map(decide).collect()
    }

    /// Whether a migration that keeps the table's column names and types could change a verdict.
    pub fn may_go_stale(&self, family: &Family) -> bool {
        let names: Vec<_> = self.table.columns.iter().map(|column| &*column.name).collect();
        family.table(self.oid).is_some()
            || family.has_the_column(&names)
            || self.relations_inside().next().is_some()
    }

    fn histories<'f>(&self, family: &'f Family) -> Vec<&'f ColumnHistory> {
        if self.is_from_a_file() {
            family.tables.iter().filter(|table| table.names.contains(&self.table.name)).collect()
        } else {
            family.table(self.oid).into_iter().collect()
        }
    }

    fn judge_from_a_file(&self, family: &Family, names: &[&str], is_new: bool) -> Vec<Verdict> {
        let histories = self.histories(family);
        let may_be_a_partition = self.oid == NO_OID && family.has_a_parent();
        let is_in_family = !histories.is_empty()
            || family.exclusion.names(&self.table.name)
            || may_be_a_partition && family.has_the_column(names)
            || family.resemblance_by_names(&self.table.name, names, is_new)
                != Resemblance::Unrelated;
        if !is_in_family {
            return vec![Verdict::Shown; names.len()];
        }
        names.iter().map(|name| family.judge_name(&histories, name)).collect()
    }
}

/// Fills in each version's `contents` from the catalog, and its `oid` if it is from a file.
pub fn read_contents(sql: &mut Client, versions: &mut [TableVersion<'_>]) -> Result<()> {
    let mut types: Vec<Vec<Option<Oid>>> = Vec::new();
    for version in versions.iter_mut() {
        let columns = version.table.columns.iter();
        if version.is_from_a_file() {
            let (oid, by_name) = catalog::column_types(sql, &version.table.name)?;
            version.oid = oid.unwrap_or(NO_OID);
            types.push(columns.map(|column| by_name.get(&column.name).copied()).collect());
        } else {
            types.push(columns.map(|column| Some(type_to_look_up(column))).collect());
        }
    }
    let of_users = types.iter().flatten().flatten().filter(|&&oid| oid >= FIRST_USER_OID);
    let of_users: Vec<_> = of_users.copied().collect();
    let known =
        catalog::type_contents(sql, &of_users, versions.iter().find_map(|version| version.xid))?;
    let contents =
        |type_oid: Option<Oid>| known.get(&type_oid?).cloned().unwrap_or(Some(Vec::new()));
    for (version, types) in versions.iter_mut().zip(types) {
        version.contents = types.into_iter().map(contents).collect();
    }
    Ok(())
}

/// Prefers a domain's built-in base type, which the stream names even if the domain is dropped.
fn type_to_look_up(column: &Column) -> Oid {
    if (1..FIRST_USER_OID).contains(&column.base.oid) { column.base.oid } else { column.type_oid }
}
