//! A table's *restriction* is the column list and row filter with which `init` publishes it: those
//! that a table of its name last had, or else its ancestors'. If they do not fit the table, `init`
//! refuses, since to go on without them would expose what somebody chose to keep out.

use std::collections::HashMap;
use std::slice;

use crate::error::{Error, Result};
use crate::model::table::Name;
use crate::pg::client::Client;
use crate::protocol::pgoutput::Oid;
use crate::source::followed::{self, Followed, NamedTable, Withheld};
use crate::source::migration_names::{fewest_shared, is_named_after, is_shadow};
use crate::source::publication::restriction::{Listing, Restriction, RowFilter};
use crate::source::publication::{self, Member};
use crate::source::table_checks::identity::{self, Part};
use crate::source::table_checks::removal_flags;

struct Restrictions<'a> {
    publication: &'a str,
    /// The publication has updates or deletes.
    needs_identity: bool,
    restricted: Vec<&'a Member>,
    withheld: &'a [Withheld],
    /// The tables that now have the restricted names, and the names that are to be published.
    by_name: HashMap<Name, NamedTable>,
}

/// How each of `tables` is to be published.
pub fn listings(
    sql: &mut Client,
    publication: &str,
    needs_identity: bool,
    followed: &Followed,
    tables: &[Name],
) -> Result<Vec<Listing>> {
    let restricted = followed.restricted();
    let mut names: Vec<&Name> = restricted.iter().map(|table| &table.name).collect();
    if !names.is_empty() {
        names.extend(tables);
    }
    let by_name = followed::tables_by_name(sql, &names, &[])?;
    let known = Restrictions {
        publication,
        needs_identity,
        restricted,
        withheld: &followed.withheld,
        by_name,
    };
    let listing =
        |name: &Name| Ok(Listing { name: name.clone(), restriction: known.of(sql, name)? });
    tables.iter().map(listing).collect()
}

/// The error for a table that cannot be published as `listing` says.
pub fn refusal(publication: &str, listing: &Listing, why: &str) -> Error {
    let Listing { name, restriction } = listing;
    Error::fatal(format!("{name} must be published as{}, but {why}", restriction.sql())).fix(
        format!(
            "Alter the table to suit, and run this again. Or leave it out with `walstep init {}`. Or \
             add it to the publication {publication} yourself, with a column list that holds its \
             key and a row filter on that key: without them, every column and row is sent",
            removal_flags(slice::from_ref(name))
        ),
    )
}

impl Restrictions<'_> {
    fn of(&self, sql: &mut Client, name: &Name) -> Result<Restriction> {
        let Some(table) = self.by_name.get(name) else { return Ok(Restriction::default()) };
        let by_name = self.restricted.iter().find(|known| known.name == *name);
        let own = by_name.or_else(|| self.restricted.iter().find(|known| known.oid == table.oid));
        let mut parts = identity::parts(sql, &[name.sql()], None)?;
        parts.retain(|part| part.has_rows && part.logged);
        let restriction = match own {
            Some(own) => own.restriction.clone(),
            None => self.inherited(sql, table, &parts)?,
        };
        if restriction.is_whole() {
            return self.refuse_lookalike(name, table, &parts).map(|()| restriction);
        }
        let listing = Listing { name: name.clone(), restriction };
        match self.conflict(&listing.restriction, table, &parts) {
            None => Ok(listing.restriction),
            Some(why) => {
                let error = refusal(self.publication, &listing, &why);
                Err(self.with_statement(error, listing, table, &parts))
            }
        }
    }

    /// The restriction that a table gets from its ancestors. It passes the rows that every
    /// ancestor's filter passes. Its columns are the listed ones and the key, less any that a list
    /// keeps out.
    fn inherited(
        &self,
        sql: &mut Client,
        table: &NamedTable,
        parts: &[Part],
    ) -> Result<Restriction> {
        let query = include_str!("../../../sql/cli/table_ancestors.sql");
        let oids: Vec<Oid> = sql.column(query, &[&table.oid])?;
        let mut lists = Vec::new();
        let mut filters = Vec::new();
        for known in &self.restricted {
            if let Some(ancestor) = self.by_name.get(&known.name)
                && oids.contains(&ancestor.oid)
            {
                lists.extend(known.restriction.columns.as_ref().map(|list| (list, ancestor)));
                filters.extend(&known.restriction.filter);
            }
        }
        let is_published = |column: &&String| {
            let is_kept_out = |(list, ancestor): &(&Vec<String>, &NamedTable)| {
                ancestor.columns.contains(column) && !list.contains(column)
            };
            let is_listed = lists.iter().any(|(list, _)| list.contains(column));
            let is_key = parts.iter().any(|part| part.identity.contains(column));
            (is_listed || is_key) && !lists.iter().any(is_kept_out)
        };
        let columns = table.columns.iter().filter(is_published).cloned().collect();
        let conditions: Option<Vec<_>> =
            filters.iter().map(|filter| Some(format!("({})", filter.known_condition()?))).collect();
        let filter = RowFilter {
            condition: conditions.map(|conditions| conditions.join(" AND ")),
            reads: filters.iter().flat_map(|filter| filter.reads.clone()).collect(),
        };
        Ok(Restriction {
            columns: (!lists.is_empty()).then_some(columns),
            filter: (!filters.is_empty()).then_some(filter),
        })
    }

    /// Refuses a table that looks like a copy of a restricted one. A migration's shadow table or a
    /// detached partition holds what the original keeps out, and only the user can tell such a
    /// table from one that merely has the same columns.
    fn refuse_lookalike(&self, name: &Name, table: &NamedTable, parts: &[Part]) -> Result<()> {
        let is_original = |known: &&&Member| {
            let Some(original) = self.by_name.get(&known.name) else { return false };
            let Restriction { columns: list, filter } = &known.restriction;
            let all = original.columns.len();
            let shared = original.columns.iter().filter(|column| table.columns.contains(column));
            let is_kept_out = |column| list.as_ref().is_some_and(|list| !list.contains(column));
            let hides_columns = shared.clone().any(is_kept_out);
            let shared = shared.count();
            let own = table.columns.len() - shared;
            let is_mostly_shared = shared >= fewest_shared(all) && shared > own;
            // Unrelated tables often share all of a narrow table's columns, so that proves little.
            let hides_rows = filter.is_some()
                && if is_named_after(name, &known.name) {
                    shared == all || is_mostly_shared
                } else {
                    own == 0 && shared * 2 > all
                };
            hides_rows
                || hides_columns && (is_mostly_shared || is_shadow(name, &known.name, shared, all))
        };
        let Some(original) = self.restricted.iter().find(is_original) else { return Ok(()) };
        let error = Error::fatal(format!(
            "{name} looks like a copy of {}, which is published only as{}",
            original.name,
            original.restriction.sql()
        ))
        .fix(format!(
            "Leave it out with `walstep init {}`. Or, if every column and row of it may be sent, add \
             it to the publication {} yourself",
            removal_flags(slice::from_ref(name)),
            self.publication
        ));
        let listing = Listing { name: name.clone(), restriction: original.restriction.clone() };
        Err(self.with_statement(error, listing, table, parts))
    }

    /// Why the table cannot have this restriction.
    fn conflict(
        &self,
        restriction: &Restriction,
        table: &NamedTable,
        parts: &[Part],
    ) -> Option<String> {
        let Restriction { columns: list, filter } = restriction;
        if let Some(column) = table.lacks(restriction.named_columns()) {
            return Some(format!("it has no column {column}"));
        }
        if list.as_ref().is_some_and(Vec::is_empty) {
            return Some("no column is left".to_owned());
        }
        if filter.as_ref().is_some_and(|filter| filter.known_condition().is_none()) {
            return Some("its row filter could not be read".to_owned());
        }
        let breaks = |part: &&Part| {
            let list_fails = |list: &Vec<String>| {
                part.identity.is_empty() || part.identity.iter().any(|key| !list.contains(key))
            };
            // A table with no key needs REPLICA IDENTITY FULL anyway, which suits any filter.
            let filter_fails = |filter: &RowFilter| {
                !part.identity.is_empty()
                    && filter.reads.iter().any(|read| !part.identity.contains(read))
            };
            list.as_ref().is_some_and(list_fails) || filter.as_ref().is_some_and(filter_fails)
        };
        let part = parts.iter().find(breaks).filter(|_| self.needs_identity)?;
        let identity = match part.identity.as_slice() {
            [] if part.is_full => "FULL".to_owned(),
            [] => "missing".to_owned(),
            columns => format!("({})", columns.join(", ")),
        };
        Some(format!(
            "UPDATE and DELETE would then fail on {}, whose replica identity is {identity}",
            part.name
        ))
    }

    /// If it is safe, adds to the fix a statement that publishes those listed columns that exist.
    fn with_statement(
        &self,
        error: Error,
        mut listing: Listing,
        table: &NamedTable,
        parts: &[Part],
    ) -> Error {
        if let Some(list) = &mut listing.restriction.columns {
            list.retain(|column| table.columns.contains(column));
        }
        let has_identity = |part: &Part| part.is_full || !part.identity.is_empty();
        let is_safe = self.conflict(&listing.restriction, table, parts).is_none()
            && (!self.needs_identity || parts.iter().all(has_identity));
        if !is_safe {
            return error;
        }
        let mut addition = publication::addition(self.publication, slice::from_ref(&listing), &[]);
        // The table is published already, without its restriction, so it must be removed first.
        if self.withheld.iter().any(|it| it.oid == table.oid && it.until.is_none()) {
            let removal = publication::removal(self.publication, &listing.name);
            addition = format!("BEGIN; {removal}; {addition}; COMMIT");
        }
        let advice = error.advice().unwrap_or_default();
        let fix = format!(
            "{advice}. To publish it with that list and filter, less any column that it lacks: \
             {addition};"
        );
        error.fix(fix)
    }
}
