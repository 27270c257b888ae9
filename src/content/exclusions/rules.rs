//! One route's `--exclude-column` and `--keep-column`, and the suspects that they leave open.
//!
//! A suspect is a column that may hold an excluded column's values. It is hidden until one of the
//! two flags names it, which "answers" it. An exclusion's family is the tables in which it applies.
//! A lookalike is in the family only because it resembles one of them. Column numbers count from 0.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use super::family::{Family, Verdict};
use super::{ColumnName, catalog};
use crate::content::queries::Queries;
use crate::error::{Error, Result};
use crate::model::table::Name;
use crate::pg::quote;
use crate::protocol::pgoutput::Oid;
use crate::state::columns::ColumnHistory;
use crate::state::columns::in_force::ExclusionsInForce;
use crate::state::columns::suspects::{Suspect, Suspects, Suspicion};
use crate::state::{record, routes};

#[derive(Clone)]
pub struct Rules {
    /// The connection to the source, and the saved column names of each family.
    pub queries: Arc<Queries>,
    pub route: String,
    pub excluded: Vec<ColumnName>,
    pub kept: Vec<ColumnName>,
}

/// What `--keep-column` needs to know of a column.
pub struct ColumnInfo<'a> {
    /// The names that its table has in the stream and in the catalog.
    pub table_names: &'a [&'a Name],
    /// Its table's past column names. Events from a file match by name, so several tables may fit.
    pub histories: &'a [&'a ColumnHistory],
    pub name: &'a str,
    pub is_key: bool,
}

impl Rules {
    pub(super) fn folder(&self) -> PathBuf {
        routes::folder(&self.queries.folder, &self.route)
    }

    /// These rules, and also those that the route was last run with.
    pub fn with_those_in_force(&self) -> Result<Rules> {
        let ExclusionsInForce { excluded, kept, .. } =
            record::read(&self.folder())?.unwrap_or_default();
        let mut rules = self.clone();
        for (names, texts) in [(&mut rules.excluded, excluded), (&mut rules.kept, kept)] {
            for name in texts.iter().filter_map(|text| ColumnName::parse(text).ok()) {
                if !names.contains(&name) {
                    names.push(name);
                }
            }
        }
        Ok(rules)
    }

    /// Gives whether the copy has been searched under these rules. The caller must hold the stream's lock.
    pub fn save_as_in_force(&self) -> Result<bool> {
        let in_force = self.in_force();
        let is_same = |a: &[String], b: &[String]| BTreeSet::from_iter(a) == BTreeSet::from_iter(b);
        // `run` must be able to replace a record that cannot be read.
        if let Ok(saved) =
            record::read::<ExclusionsInForce>(&self.folder()).map(Option::unwrap_or_default)
            && is_same(&saved.excluded, &in_force.excluded)
            && is_same(&saved.kept, &in_force.kept)
        {
            return Ok(saved.is_searched);
        }
        self.queries.storage.write(&self.folder(), &in_force).map(|()| false)
    }

    /// The caller must hold the stream's lock.
    pub fn save_as_searched(&self) -> Result<()> {
        let in_force = ExclusionsInForce { is_searched: true, ..self.in_force() };
        self.queries.storage.write(&self.folder(), &in_force)
    }

    fn in_force(&self) -> ExclusionsInForce {
        let texts = |names: &[ColumnName]| names.iter().map(ColumnName::to_string).collect();
        ExclusionsInForce {
            excluded: texts(&self.excluded),
            kept: texts(&self.kept),
            is_searched: false,
        }
    }

    /// Gives the verdict after `--keep-column`, which can show a suspect or the column of a
    /// lookalike, but never the column that an exclusion names.
    pub(super) fn apply_keep(
        &self,
        family: &Family,
        column: &ColumnInfo,
        verdict: Verdict,
    ) -> Verdict {
        let is_named = || column.table_names.iter().any(|name| family.is_name_of_the_table(name));
        let is_lookalike = || column.histories.iter().all(|it| it.is_lookalike) && !is_named();
        match verdict {
            Verdict::Shown => verdict,
            Verdict::Excluded if !is_lookalike() => verdict,
            _ if self.kept.iter().any(|kept| keeps(kept, family, column, verdict)) => {
                Verdict::Shown
            }
            Verdict::Excluded
                if column.is_key || column.histories.iter().any(|it| it.is_doubtful) =>
            {
                Verdict::Suspect(Suspicion::Lookalike)
            }
            Verdict::Excluded | Verdict::Suspect(_) => verdict,
        }
    }

    /// The numbers of the table's columns that are hidden, whatever they are called by now.
    pub fn hidden_numbers(&self, oid: Oid) -> Result<BTreeSet<usize>> {
        let mut hidden = BTreeSet::new();
        for exclusion in &self.excluded {
            self.queries.with_columns(|columns| {
                let family = columns.family(&exclusion.to_string());
                let Some(table) = family.iter().find(|table| table.oid == oid) else {
                    return Ok(());
                };
                let may_be_kept = |number: &usize| {
                    (table.is_lookalike || !table.excluded.contains(number))
                        && self
                            .kept
                            .iter()
                            .any(|kept| table.columns[*number].contains(&kept.column))
                };
                hidden.extend(table.excluded.union(&table.suspected).filter(|it| !may_be_kept(it)));
                Ok(())
            })?;
        }
        Ok(hidden)
    }

    /// Saves the suspects, and logs those that are new.
    pub(super) fn report(&self, suspects: &[Suspect]) -> Result<()> {
        if suspects.is_empty() {
            return Ok(());
        }
        let mut recorded = Suspects::read(&self.folder())?;
        let new: Vec<_> = suspects.iter().filter(|suspect| recorded.add(suspect)).collect();
        if !new.is_empty() {
            self.queries.storage.write(&self.folder(), &recorded)?;
        }
        for suspect in new {
            log::warn!("{}", question(suspect));
        }
        Ok(())
    }

    /// Saves which of the recorded suspects these settings answer. The caller must hold the
    /// stream's lock.
    pub fn save_answers(&self) -> Result<()> {
        let recorded = Suspects::read(&self.folder())?;
        let answered = self.answer(&recorded)?;
        if answered == recorded {
            Ok(())
        } else {
            self.queries.storage.write(&self.folder(), &answered)
        }
    }

    /// Gives the recorded suspects, each with `is_answered` set by these settings.
    pub fn answer(&self, recorded: &Suspects) -> Result<Suspects> {
        let mut suspects = recorded.clone();
        suspects.all.iter_mut().for_each(|suspect| suspect.is_answered = true);
        if suspects.all.is_empty() || self.excluded.is_empty() {
            return Ok(suspects);
        }
        let oids: Vec<_> = suspects.all.iter().map(|suspect| suspect.oid).collect();
        let layouts = catalog::layouts(&self.queries, &oids)?;
        self.queries.with_columns(|columns| {
            let family = |name| Family::new(name, columns.family(&ColumnName::to_string(name)));
            let families: Vec<_> = self.excluded.iter().map(family).collect();
            for suspect in &mut suspects.all {
                let name_now = layouts.get(&suspect.oid).map_or(&suspect.table, |it| &it.name);
                let verdict = |family| self.verdict_now(family, suspect, name_now);
                let strongest = families.iter().map(verdict).max();
                suspect.is_answered = !matches!(strongest, Some(Verdict::Suspect(_)));
            }
            Ok(())
        })?;
        Ok(suspects)
    }

    /// The verdict on a recorded suspect under the present settings. Its table is now `name_now`.
    fn verdict_now(&self, family: &Family, suspect: &Suspect, name_now: &Name) -> Verdict {
        let table_names = [&suspect.table, name_now];
        let histories: Vec<_> = family.table(suspect.oid).into_iter().collect();
        let is_named = table_names.iter().any(|name| family.exclusion.names(name));
        let is_excluded = (is_named || !histories.is_empty())
            && family.judge_name(&histories, &suspect.column) == Verdict::Excluded;
        let verdict = if is_excluded {
            Verdict::Excluded
        } else if family.exclusion.to_string() == suspect.exclusion {
            Verdict::Suspect(suspect.reason)
        } else {
            Verdict::Shown
        };
        // Not the real key: `apply_keep` needs `is_key` to keep a `Lookalike` suspect a suspect.
        let is_key = suspect.reason == Suspicion::Lookalike;
        let column = ColumnInfo {
            table_names: &table_names,
            histories: &histories,
            name: &suspect.column,
            is_key,
        };
        self.apply_keep(family, &column, verdict)
    }
}

/// Whether `kept` covers the column, which stays kept when it or its table is renamed. A suspect
/// that is kept in the table which the exclusion names is also kept in the rest of the family.
fn keeps(kept: &ColumnName, family: &Family, column: &ColumnInfo, verdict: Verdict) -> bool {
    let had_the_kept_name = |table: &&ColumnHistory| {
        table.called(column.name).any(|number| table.columns[number].contains(&kept.column))
    };
    if kept.column != column.name && !column.histories.iter().any(had_the_kept_name) {
        return false;
    }
    let earlier_names = column.histories.iter().flat_map(|table| &table.names);
    let names: Vec<_> = earlier_names.chain(column.table_names.iter().copied()).collect();
    let is_kept_in_the_named_table = || {
        let mut all_names = family.tables.iter().flat_map(|table| &table.names);
        all_names.any(|name| kept.names(name) && family.is_name_of_the_table(name))
    };
    // An exclusion with no schema names a table in each schema, and each needs its own answer.
    let is_unnamed_in_family =
        !column.histories.is_empty() && !names.iter().any(|name| family.exclusion.names(name));
    names.iter().any(|name| kept.names(name))
        || verdict != Verdict::Excluded && is_unnamed_in_family && is_kept_in_the_named_table()
}

/// Says why a suspect is hidden, and names the two flags that answer it.
pub fn question(suspect: &Suspect) -> Error {
    let (exclude, keep) = answering_flags(suspect);
    Error::fatal(format!(
        "{} is left out of events and copies: {}",
        column_of(suspect),
        reason(suspect)
    ))
    .fix(format!(
        "Add {exclude} to the settings if it is secret, or {keep} to send it, and run again"
    ))
}

/// The error for a suspect in a key. Events with no key are of little use, so the user must choose.
pub(super) fn key_error(suspect: &Suspect) -> Error {
    let (exclude, keep) = answering_flags(suspect);
    let column = column_of(suspect);
    let reason = reason(suspect);
    Error::fatal(format!("{column} is in its table's key, and {reason}")).fix(format!(
        "Add {keep} to the settings to send it, or {exclude} to send that table's events with no \
         key, and run again"
    ))
}

fn column_of(suspect: &Suspect) -> ColumnName {
    ColumnName::of(&suspect.table, &suspect.column)
}

fn answering_flags(suspect: &Suspect) -> (String, String) {
    let column = quote::shell_word(&column_of(suspect).to_string());
    (format!("`--exclude-column {column}`"), format!("`--keep-column {column}`"))
}

fn reason(suspect: &Suspect) -> String {
    let excluded = &suspect.exclusion;
    match suspect.reason {
        Suspicion::Name => format!("it may hold the values of the excluded {excluded}"),
        Suspicion::RowType => format!("it may hold whole rows, with the excluded {excluded}"),
        Suspicion::Lookalike => format!("it may be a copy of the excluded {excluded}"),
    }
}
