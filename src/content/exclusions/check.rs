//! Checks a route's exclusions at its start. An exclusion's family is the tables in which it
//! applies, and a suspect is a column that is hidden because it may hold excluded values.

use super::ColumnName;
use super::catalog;
use super::family::Family;
use super::layout::Layouts;
use super::row::RowLayout;
use super::rules::Rules;
use crate::error::{Error, Result};
use crate::model::definition::Definition;
use crate::model::id::Origin;
use crate::source::slot;
use crate::state::columns::ColumnHistory;
use crate::state::columns::suspects::Suspects;
use crate::state::routes;

impl Rules {
    /// Refuses a key column, and a column that was never seen: a typo in the name would leak the
    /// column that was meant. Writes nothing.
    pub fn check(&self, origin: &Origin, published: &[Definition]) -> Result<()> {
        for exclusion in &self.excluded {
            let key = exclusion.to_string();
            let answers_a_suspect = self.answers_a_suspect(exclusion)?;
            self.queries.with_columns(|columns| {
                columns.forget_if_not_of(origin);
                let mut family = Family::new(exclusion, columns.family(&key));
                let is_new = family.tables.is_empty();
                let layouts = catalog::read_family(&self.queries, &mut family, &[])?;
                note_unpublished_columns(&mut family, &layouts, published);
                // The suspect may be in a key, or in the backlog of a table that has gone.
                if !answers_a_suspect {
                    if is_new {
                        self.look_in_the_backlog(&mut family, &layouts);
                        check_name(&family, &layouts, published)?;
                    }
                    check_keys(&family, &layouts, published)?;
                }
                if columns.older_tables(&key).is_none() {
                    let older = self.queries.ask(|sql, _| catalog::tables_like(sql, &family))?;
                    columns.set_older_tables(&key, older);
                }
                columns.set_family(&key, family.tables);
                Ok(())
            })?;
        }
        Ok(())
    }

    /// Whether the exclusion names a suspect. All routes are searched, as the flag may be global.
    fn answers_a_suspect(&self, exclusion: &ColumnName) -> Result<bool> {
        let stream = &self.queries.folder;
        for route in routes::known(stream)? {
            let mut suspects = Suspects::read(&routes::folder(stream, &route))?.all.into_iter();
            if suspects.any(|it| exclusion.is(&it.table, &it.column)) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Looks for the column in the changes that the slot still holds, since it may have been
    /// dropped or renamed before anyone excluded it.
    fn look_in_the_backlog(&self, family: &mut Family, layouts: &Layouts) {
        if family.tables.is_empty() || family.tables.iter().any(|it| !it.excluded.is_empty()) {
            return;
        }
        let peeked = self.queries.ask(|sql, source| slot::peek_at_relations(source, sql));
        let peeked = peeked.inspect_err(|error| log::debug!("cannot peek at the slot: {error}"));
        for relation in peeked.unwrap_or_default() {
            let attributes = relation.attributes.iter();
            let (names, is_key): (Vec<_>, Vec<_>) =
                attributes.map(|it| (it.name.as_str(), it.identity)).unzip();
            let row = RowLayout { oid: relation.oid, names: &names, is_key: &is_key, xid: None };
            family.judge_row(&row, layouts.get(&relation.oid));
        }
    }
}

fn definition<'a>(table: &ColumnHistory, published: &'a [Definition]) -> Option<&'a Definition> {
    published.iter().find(|definition| definition.oid == table.oid)
}

fn note_unpublished_columns(family: &mut Family, layouts: &Layouts, published: &[Definition]) {
    for table in &mut family.tables {
        let (Some(definition), Some(layout)) =
            (definition(table, published), layouts.get(&table.oid))
        else {
            continue;
        };
        let is_unlisted = |number: &usize| {
            let name = layout.columns[*number].name.as_ref();
            name.is_some_and(|name| definition.column(name).is_none())
        };
        table.unlisted = (0..layout.columns.len()).filter(is_unlisted).collect();
    }
}

/// The tables against which the exclusion is checked: the family's published tables, or if there
/// are none, its unpublished tables.
fn tables_to_check<'a>(family: &'a Family, published: &[Definition]) -> Vec<&'a ColumnHistory> {
    let tables = family.tables.iter().filter(|table| !table.is_lookalike);
    let (in_publication, others): (Vec<_>, _) =
        tables.partition(|table| definition(table, published).is_some());
    if in_publication.is_empty() { others } else { in_publication }
}

fn check_name(family: &Family, layouts: &Layouts, published: &[Definition]) -> Result<()> {
    let exclusion = family.exclusion;
    let tables = tables_to_check(family, published);
    if tables.is_empty() {
        let error = refusal(exclusion, "there is no such table");
        return Err(error.fix("Check the table's name, which is read as in SQL"));
    }
    let ancestors =
        |table: &&ColumnHistory| layouts.get(&table.oid).map(|layout| &layout.ancestors);
    let ancestors: Vec<_> = tables.iter().filter_map(ancestors).flatten().collect();
    let is_outside = |table: &&Definition| family.table(table.oid).is_none();
    if let Some(root) = published.iter().filter(is_outside).find(|it| ancestors.contains(&&it.oid))
    {
        let cause = format!("the partition's rows are published as those of {}", root.name);
        let fix = format!("Exclude {}", ColumnName::of(&root.name, &exclusion.column));
        return Err(refusal(exclusion, &cause).fix(fix));
    }
    if tables.iter().any(|table| table.had(&exclusion.column)) {
        return Ok(());
    }
    Err(refusal(exclusion, "the table has no such column").fix(
        "Check the column's name, and put a name with capitals in double quotes. If the column was \
         renamed, give its new name. If the table is not published yet, give its schema too",
    ))
}

fn check_keys(family: &Family, layouts: &Layouts, published: &[Definition]) -> Result<()> {
    for table in tables_to_check(family, published) {
        let Some(layout) = layouts.get(&table.oid) else { continue };
        let key = layout.columns.iter().enumerate().filter(|(_, column)| column.is_key);
        let mut excluded = key.filter(|(number, _)| table.excluded.contains(number));
        if let Some(name) = excluded.find_map(|(_, column)| column.name.as_ref()) {
            let cause = format!("{name} is in the key of {}", layout.name);
            let fix = "Events and copies need the key, so give the table another key, or remove this \
                       --exclude-column";
            return Err(refusal(family.exclusion, &cause).fix(fix));
        }
    }
    Ok(())
}

fn refusal(exclusion: &ColumnName, cause: &str) -> Error {
    Error::usage(format!("--exclude-column {exclusion}: {cause}"))
}
