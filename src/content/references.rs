//! What a route's settings name on the source: the tables and columns in its templates, its
//! lookups, and its excluded columns. `run` and `doctor` check them all here.

use std::sync::Arc;

use super::exclusions::{Exclusions, Rules};
use super::lookups::{LookupCall, Lookups};
use super::queries::Queries;
use super::template_check::TemplateCheck;
use super::{large_values, template_names};
use crate::error::{Error, Result};
use crate::model::id::Origin;
use crate::source::{Source, publication};
use crate::template::{Template, Uses};

pub struct References {
    queries: Arc<Queries>,
    lookups: Arc<Lookups>,
    rules: Rules,
    /// The name of each template's setting, with what that template reads.
    uses: Vec<(&'static str, Uses)>,
    calls: Vec<LookupCall>,
    /// The cluster, database and timeline against which the check last passed.
    checked_in: Option<Origin>,
    /// What the check found, such as a name that can never match.
    pub warnings: Vec<Error>,
    /// The findings that only `doctor` reports.
    pub advice: Vec<Error>,
}

impl References {
    pub fn new(queries: Arc<Queries>, lookups: Arc<Lookups>, rules: Rules) -> Self {
        References {
            queries,
            lookups,
            rules,
            uses: vec![],
            calls: vec![],
            checked_in: None,
            warnings: vec![],
            advice: vec![],
        }
    }

    pub fn add(&mut self, template: &Template) {
        let setting = template.name();
        if template.uses().concerns_the_source() {
            self.uses.push((setting, template.uses().clone()));
        }
        let calls = template.calls().iter();
        self.calls.extend(calls.map(|&(name, arguments)| LookupCall { setting, name, arguments }));
    }

    pub fn is_empty(&self) -> bool {
        self.uses.is_empty() && self.rules.excluded.is_empty() && self.lookups.is_empty()
    }

    /// Leaves the templates' tables and columns unchecked. Those in a replayed file may be gone.
    pub fn ignore_template_names(&mut self) {
        self.uses.clear();
    }

    pub fn exclusions(&self) -> Exclusions {
        Exclusions::new(self.rules.clone())
    }

    pub fn rules(&self) -> &Rules {
        &self.rules
    }

    /// Call this after each connect to the source. It checks the settings once for each `origin`,
    /// and fails if the route must not run with them. It writes nothing.
    pub fn check(&mut self, source: &Source, origin: &Origin) -> Result<()> {
        self.queries.reconnect_to(source);
        if self.checked_in.as_ref() == Some(origin) {
            return Ok(());
        }
        self.lookups.check(&self.calls)?;
        if !self.uses.is_empty() || !self.rules.excluded.is_empty() {
            let published = self.queries.ask(|sql, _| {
                let mut tables = publication::tables(sql, &source.publication)?;
                for table in tables.iter_mut().filter(|table| table.partitions.is_some()) {
                    let query = include_str!("../../sql/content/any_partition_is_full.sql");
                    table.identity_full = sql.value(query, &[&table.oid])?;
                }
                Ok(tables)
            })?;
            self.rules.check(origin, &published)?;
            self.warnings.clear();
            self.advice.clear();
            let References { queries, uses, rules, warnings, advice, .. } = self;
            let (published, excluded) = (&published, &rules.excluded);
            let check = &mut TemplateCheck { source, uses, published, excluded, warnings, advice };
            queries.ask(|sql, _| {
                large_values::check(sql, check)?;
                template_names::check(sql, check)
            })?;
        }
        // Most routes make no more queries, so the connection is closed.
        self.queries.reconnect_to(source);
        self.checked_in = Some(origin.clone());
        Ok(())
    }

    /// Saves what the check has learned. The caller must hold the stream's lock.
    pub fn remember(&self) -> Result<()> {
        if !self.rules.excluded.is_empty() {
            self.queries.save_columns()?;
        }
        self.rules.save_answers()
    }
}
