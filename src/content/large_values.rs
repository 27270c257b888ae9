//! A startup check of the large (TOASTed) values that a route's settings read. Postgres omits such
//! a value from an update that leaves it unchanged, so walstep must fetch it from the table. This
//! finds the tables where that would fail, for lack of a key or of a privilege.

use std::collections::BTreeMap;

use super::exclusions::ColumnName;
use crate::error::{Error, Result};
use crate::model::definition::Definition;
use crate::model::table::Name;
use crate::pg::client::Client;
use crate::protocol::pgoutput::Oid;
use crate::source::present_table::{PresentTable, advise_privileges};
use crate::source::table_checks::identity::{self, advise_full};
use crate::source::{Source, table_checks};
use crate::template::Uses;

/// The settings of a route that may read a large value.
pub struct Readers<'a> {
    /// The name of each template's setting, with what that template reads.
    pub uses: &'a [(&'static str, Uses)],
    /// `--rows` or `--whole-rows`, if the route reads every large value that an update leaves out.
    pub reads_whole_rows: Option<&'static str>,
    pub excluded: &'a [ColumnName],
    /// Whether `--when` drops every event of the table.
    pub ignores: &'a dyn Fn(&Name) -> bool,
}

#[derive(Default)]
pub struct Findings {
    pub warnings: Vec<Error>,
    /// What only `doctor` reports.
    pub advice: Vec<Error>,
}

pub fn check(
    sql: &mut Client,
    source: &Source,
    published: &[Definition],
    readers: Readers<'_>,
) -> Result<Findings> {
    let Readers { uses, reads_whole_rows, excluded, ignores } = readers;
    let (mut keyless, mut stored) = (Vec::new(), Vec::new());
    let setting_that_reads = |table: &Definition, column: &str| {
        let is_excluded = excluded.iter().any(|it| it.is(&table.name, column));
        let is_shown = table.column(column).is_some() && !is_excluded;
        let is_in_key = table.identity.iter().any(|name| name == column);
        let reader = uses.iter().find(|(_, uses)| uses.may_read_after(column));
        reads_whole_rows.or(reader.map(|(setting, _)| *setting)).filter(|_| is_shown && !is_in_key)
    };
    let is_read = |table: &&Definition| {
        table.columns.iter().any(|column| setting_that_reads(table, &column.name).is_some())
            && !ignores(&table.name)
    };
    let oids: Vec<Oid> = published.iter().filter(is_read).map(|table| table.oid).collect();
    if oids.is_empty() {
        return Ok(Findings::default());
    }
    let present = PresentTable::read(sql, source, &oids, None)?;
    let mut unreadable = Vec::new();
    let mut statements = Vec::new();
    let query = include_str!("../../sql/content/large_columns.sql");
    let rows: Vec<(Oid, Vec<String>, bool)> =
        sql.json_rows(query, &[&oids, &source.publication])?;
    for (oid, mut columns, stores_any) in rows {
        let table = published.iter().find(|table| table.oid == oid);
        let Some((table, present)) = table.zip(present.iter().find(|now| now.oid == oid)) else {
            continue;
        };
        columns.retain(|column| setting_that_reads(table, column).is_some());
        let Some(setting) = columns.first().and_then(|column| setting_that_reads(table, column))
        else {
            continue;
        };
        let reads = Reads { setting, column: columns[0].clone(), table };
        let key = table.event_key();
        if !table.has_whole_event_key() {
            keyless.push(reads);
            continue;
        }
        let is_matched_on = |column: &&String| {
            let is_excluded = excluded.iter().any(|it| it.is(&table.name, column));
            let is_read =
                uses.iter().any(|(by, uses)| *by == "--rows" && uses.may_read_row(column));
            is_read && !is_excluded && !key.contains(column) && !columns.contains(column)
        };
        let matched_on = table.columns.iter().map(|column| &column.name).filter(is_matched_on);
        let needed = Vec::from_iter(
            key.iter().chain(&columns).chain(matched_on).filter_map(|it| present.column(it)),
        );
        let missing = present.missing_privileges(&needed, &source.info.user);
        if !missing.is_empty() {
            unreadable.push(&table.name);
            statements.retain(|statement| !missing.contains(statement));
            statements.extend(missing);
        }
        if stores_any {
            stored.push(reads);
        }
    }
    let rejection = ", whose events have no whole key, so an update that leaves a large value \
                     unchanged there is a rejection";
    let mut warnings = findings(sql, keyless, rejection)?;
    let present_value = ". A large value that an update left unchanged is read from the table, so \
                         it is the present value. Only REPLICA IDENTITY FULL gives the value at the \
                         commit";
    let advice = findings(sql, stored, present_value)?;
    if !unreadable.is_empty() {
        let cause = format!(
            "the role {} may not read {}, so an update is a rejection if {} reads a large value \
             that it left unchanged",
            source.info.user,
            table_checks::listed(&unreadable),
            reads_whole_rows.unwrap_or("a template or --when")
        );
        warnings.push(Error::usage(cause).fix(advise_privileges(&statements)));
    }
    Ok(Findings { warnings, advice })
}

/// A setting that reads a large column.
struct Reads<'a> {
    setting: &'a str,
    column: String,
    table: &'a Definition,
}

/// One finding for each setting, however many tables it reads. The tables that must not be given
/// `REPLICA IDENTITY FULL` get a finding of their own, so that the others keep their fix.
fn findings(sql: &mut Client, all: Vec<Reads<'_>>, consequence: &str) -> Result<Vec<Error>> {
    let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for reads in all {
        let parts = identity::parts(sql, &[reads.table.name.sql()], None)?;
        let allows_full = parts.iter().all(identity::Part::allows_full);
        groups.entry((reads.setting, allows_full)).or_default().push(reads);
    }
    let mut findings = Vec::new();
    for ((setting, _), group) in groups {
        let columns = group.iter().map(|it| format!("after.{} of {}", it.column, it.table.name));
        let columns = table_checks::listed(&Vec::from_iter(columns));
        let fix = advise_full(sql, &Vec::from_iter(group.iter().map(|it| it.table.name.sql())))?;
        findings.push(Error::usage(format!("{setting} reads {columns}{consequence}")).fix(fix));
    }
    Ok(findings)
}
