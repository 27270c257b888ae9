//! What a route's settings name on the source: the tables and columns in its templates, its
//! lookups, and its excluded columns. `run` and `doctor` check them all here.

use std::sync::Arc;

use super::large_values::{self, Findings, Readers};
use super::lookups::{LookupCall, Lookups};
use super::{matching_rows, template_names};
use crate::error::{Error, Result};
use crate::model::id::Origin;
use crate::model::table::Name;
use crate::source::{Source, publication};
use crate::template::{Template, Uses};

pub struct References {
    pub lookups: Arc<Lookups>,
    /// The name of each template's setting, with what that template reads.
    pub uses: Vec<(&'static str, Uses)>,
    /// `--rows` or `--whole-rows`, if the route reads every large value that an update leaves out.
    pub reads_whole_rows: Option<&'static str>,
    /// The route has `--rows`.
    pub needs_keys: bool,
    pub when: Option<Arc<Template>>,
    calls: Vec<LookupCall>,
    /// The cluster, database and timeline against which the check last passed.
    checked_in: Option<Origin>,
    /// What the check found, such as a name that can never match.
    pub warnings: Vec<Error>,
    /// The findings that only `doctor` reports.
    pub advice: Vec<Error>,
}

impl References {
    pub fn new(lookups: Lookups) -> Self {
        let (uses, calls, warnings, advice) = Default::default();
        References {
            lookups: Arc::new(lookups),
            uses,
            reads_whole_rows: None,
            needs_keys: false,
            when: None,
            calls,
            checked_in: None,
            warnings,
            advice,
        }
    }

    /// Leaves the tables and columns that the settings name or need unchecked.
    pub fn skip_tables(&mut self) {
        self.uses.clear();
        (self.reads_whole_rows, self.needs_keys) = (None, false);
    }

    /// Whether `--when` drops every event of the table.
    pub fn ignores(&self, table: &Name) -> bool {
        self.when.as_ref().is_some_and(|when| when.never_holds_for_table(table))
    }

    fn concerns_tables(&self) -> bool {
        !self.uses.is_empty()
            || self.reads_whole_rows.is_some()
            || !self.lookups.rules.excluded.is_empty()
    }

    pub fn add(&mut self, template: &Template) {
        if template.uses.concerns_the_source() {
            self.uses.push((template.name, template.uses.clone()));
        }
        let call = |&(name, arguments)| LookupCall { setting: template.name, name, arguments };
        self.calls.extend(template.calls.iter().map(call));
    }

    pub fn is_empty(&self) -> bool {
        !self.concerns_tables() && self.lookups.sql_by_name.is_empty()
    }

    /// Call this after each connect to the source. It checks the settings once for each `origin`,
    /// and fails if the route must not run with them. It writes nothing.
    pub fn check(&mut self, source: &Source, origin: &Origin) -> Result<()> {
        let rules = &self.lookups.rules.clone();
        rules.queries.reconnect_to(source);
        if self.checked_in.as_ref() == Some(origin) {
            return Ok(());
        }
        self.lookups.check(&self.calls)?;
        if self.concerns_tables() {
            let published = rules.queries.ask(|sql, _| {
                let mut tables = publication::tables(sql, &source.publication)?;
                for table in tables.iter_mut().filter(|table| table.partitions.is_some()) {
                    let query = include_str!("../../sql/content/any_partition_is_full.sql");
                    table.identity_full = sql.value(query, &[&table.oid])?;
                }
                Ok(tables)
            })?;
            rules.check(origin, &published)?;
            if self.needs_keys {
                matching_rows::check(&published, |table| self.ignores(table))?;
            }
            let (uses, excluded) = (&self.uses[..], &rules.excluded[..]);
            let ignores = &|table: &Name| self.ignores(table);
            let readers =
                Readers { uses, reads_whole_rows: self.reads_whole_rows, excluded, ignores };
            let Findings { warnings, advice } = rules.queries.ask(|sql, _| {
                let mut findings = large_values::check(sql, source, &published, readers)?;
                findings.warnings.extend(template_names::check(sql, &published, uses, excluded)?);
                Ok(findings)
            })?;
            (self.warnings, self.advice) = (warnings, advice);
        }
        // Most routes make no more queries, so the connection is closed.
        rules.queries.reconnect_to(source);
        self.checked_in = Some(origin.clone());
        Ok(())
    }

    /// Saves what the check has learned. The caller must hold the stream's lock.
    pub fn remember(&self) -> Result<()> {
        let rules = &self.lookups.rules;
        if !rules.excluded.is_empty() {
            rules.queries.save_columns()?;
        }
        rules.save_answers()
    }
}
