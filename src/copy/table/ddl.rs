//! The statements that make a table of the copy match the source's. Nothing here talks to a server.
//!
//! Outside a mirror, a column that the source has dropped stays, without its values, so that the
//! queries of the copy's readers keep working.

use std::collections::HashSet;

use super::widening::{TEXT, widens};
use super::{TargetColumn, TargetTable};
use crate::model::definition::{ColumnDefinition, Definition};
use crate::model::table::Name;
use crate::pg::quote::{self, identifier};

/// What gives a column values, or asks for them.
const FILLING_PROPERTIES: [&str; 3] = ["IDENTITY IF EXISTS", "DEFAULT", "NOT NULL"];

/// Why a table must be resynced.
pub type Reason = String;

/// What decides how a column is written in this target.
#[derive(Clone, Copy)]
pub struct Dialect<'a> {
    pub mirror: bool,
    /// Those of the source's collations that the copy has.
    pub collations: &'a HashSet<String>,
}

impl Dialect<'_> {
    fn type_of(self, column: &ColumnDefinition, own: Option<&TargetColumn>) -> String {
        let wanted = column.collation.as_ref().filter(|name| self.collations.contains(*name));
        // A change of type would take the user's own collation away.
        let kept = own.filter(|_| !self.mirror && widens(column.type_oid, TEXT));
        with_collation(&column.type_name, wanted.or(kept.and_then(|own| own.collation.as_ref())))
    }
}

fn with_collation(type_name: &str, collation: Option<&String>) -> String {
    collation.map_or(type_name.to_owned(), |collation| format!("{type_name} COLLATE {collation}"))
}

pub fn create(table: &Definition, dialect: Dialect<'_>) -> String {
    let column =
        |it: &ColumnDefinition| format!("{} {}", identifier(&it.name), dialect.type_of(it, None));
    let columns: Vec<_> = table.columns.iter().map(column).collect();
    format!("CREATE TABLE {} ({});", table.name.sql(), columns.join(", "))
}

pub fn rename(table: &Name, to: &str) -> String {
    format!("ALTER TABLE {} RENAME TO {};", table.sql(), identifier(to))
}

/// Takes the column's indexes and constraints along, but no view.
pub fn drop_column(table: &TargetTable, column: &str) -> String {
    format!("ALTER TABLE {} DROP COLUMN IF EXISTS {};", table.name.sql(), identifier(column))
}

/// Leaves a column null in every row, the future ones too, and in the planner's statistics.
pub fn empty_column(table: &TargetTable, column: &str) -> String {
    let (table, rows, name) = (table.name.sql(), table.rows(), identifier(column));
    let loosen = |property| format!("ALTER TABLE {table} ALTER COLUMN {name} DROP {property};");
    let loosened = FILLING_PROPERTIES.map(loosen).concat();
    format!(
        "{loosened} UPDATE {rows} SET {name} = NULL WHERE num_nonnulls({name}) > 0; \
         ANALYZE {table} ({name});"
    )
}

pub fn add_keys(table: &Definition) -> String {
    let name = table.name.sql();
    let add = |key: &[String]| {
        let (kind, timing) = match (key == table.primary_key, table.primary_key_deferrable) {
            (true, true) => ("PRIMARY KEY", "DEFERRABLE"),
            (true, false) => ("PRIMARY KEY", ""),
            (false, _) => ("UNIQUE", ""),
        };
        format!("ALTER TABLE {name} ADD {kind} ({}) {timing};", quote::identifiers(key))
    };
    let identity = quote::identifiers(table.identity_columns().map(|column| &column.name));
    match table.unique_keys() {
        keys if keys.is_empty() && !identity.is_empty() => {
            format!("CREATE INDEX ON {name} ({identity});")
        }
        keys => keys.into_iter().map(add).collect(),
    }
}

/// Takes a table that holds the rows of `loaded` to `present`, with the values that the source has.
pub fn migrate(
    existing: &TargetTable,
    loaded: &Definition,
    present: &Definition,
    dialect: Dialect<'_>,
) -> Result<String, Reason> {
    let mut editor = Editor::new(existing, dialect);
    editor.drop_and_rename(loaded, present)?;
    for column in &present.columns {
        match loaded.numbered(column.number) {
            Some(old) => editor.alter(old, column, loaded.last_number > 0)?,
            // Format 1 does not say which numbers were taken.
            None if (1..column.number).contains(&loaded.last_number) => editor.add(column)?,
            None => return Err(format!("its column {} may not be new", identifier(&column.name))),
        }
    }
    match editor.finish() {
        script if existing.inherits && !script.is_empty() => {
            Err("its columns have changed, and it shares them with another table".into())
        }
        script => Ok(script),
    }
}

/// What becomes of a table's rows when it is reshaped.
#[derive(Clone, Copy)]
pub enum OldRows<'a> {
    Deleted,
    /// They are to be mended. `of` is the definition that they were copied under.
    Kept {
        of: Option<&'a Definition>,
        /// If given, a column of another type that is not among these is null until the mend.
        casts_only: Option<&'a [String]>,
    },
}

#[derive(Default)]
pub struct Reshaping {
    pub before_rows: String,
    pub after_rows: String,
}

/// Gives a table the source's columns, ahead of a load. With `rekey`, it loses the keys that we gave it.
pub fn reshape(
    existing: &TargetTable,
    loaded: Option<&Definition>,
    table: &Definition,
    rekey: bool,
    dialect: Dialect<'_>,
    rows: OldRows<'_>,
) -> Reshaping {
    let mut editor = Editor::new(existing, dialect);
    let mut loaded = loaded.cloned();
    if let Some(loaded) = &mut loaded {
        if rekey {
            editor.drop_keys(loaded);
        }
        let mut renamed = editor.clone();
        let same_table = (loaded.oid, &loaded.membership) == (table.oid, &table.membership);
        // A column that an index or a key depends on serves its successor of the same name.
        let is_replaced = |old: &ColumnDefinition| {
            table.numbered(old.number).is_none()
                && table.column(&old.name).is_some()
                && existing.column(&old.name).is_some_and(|own| own.has_dependents)
        };
        let by_name = existing.inherits || loaded.columns.iter().any(is_replaced);
        if same_table && !by_name && renamed.drop_and_rename(loaded, table).is_ok() {
            editor = renamed;
            loaded.columns.retain_mut(|old| {
                table.numbered(old.number).map(|new| old.name.clone_from(&new.name)).is_some()
            });
        }
        editor.loosen(loaded, table);
    }
    let current = editor.table.clone();
    let mut after_rows = String::new();
    for column in TargetTable::outdated_columns(Some(&current), table, loaded.as_ref()) {
        let name = identifier(&column.name);
        let own = current.column(&column.name);
        let kind = dialect.type_of(column, own);
        match (own, rows, &column.missing) {
            // The old rows then show what the source's do, and need no mending for this.
            (None, OldRows::Kept { .. }, Some(value)) => {
                editor.add_showing(&column.name, &kind, &quote::literal(value))
            }
            (None, ..) => editor.act(format!("ADD COLUMN {name} {kind}")),
            (Some(own), ..) if own.generated => {
                editor.act(format!("ALTER COLUMN {name} TYPE {kind}"))
            }
            (Some(_), OldRows::Kept { casts_only, .. }, _)
                if casts_only.is_none_or(|it| it.contains(&column.name)) =>
            {
                let cast = format!("{name}::text::{}", column.type_name);
                editor.act(format!("ALTER COLUMN {name} TYPE {kind} USING {cast}"))
            }
            (Some(own), ..) => {
                let old = loaded.as_ref().and_then(|it| it.column(&column.name));
                if own.not_null && matches!(rows, OldRows::Kept { .. }) {
                    editor.drop_not_null(&column.name);
                    if column.not_null || old.is_none_or(|old| !old.not_null) {
                        after_rows += &format!(
                            "ALTER TABLE {} ALTER COLUMN {name} SET NOT NULL;",
                            current.name.sql()
                        );
                    }
                }
                editor.act(format!("ALTER COLUMN {name} TYPE {kind} USING NULL"))
            }
        }
        editor.dropped.retain(|own| own.name != column.name);
    }
    let mut script = editor.finish();
    // No comparison would look at a column that is published no longer.
    if let OldRows::Kept { of: Some(former), .. } = rows {
        let gone = former.columns.iter().filter(|old| table.column(&old.name).is_none());
        for own in gone.filter_map(|old| current.column(&old.name)).filter(|own| !own.generated) {
            let (rows, name) = (current.rows(), identifier(&own.name));
            script +=
                &format!("UPDATE {rows} SET {name} = DEFAULT WHERE num_nonnulls({name}) > 0;");
        }
    }
    Reshaping { before_rows: script, after_rows }
}

/// Gathers statements, and keeps track of the columns that they leave.
#[derive(Clone)]
struct Editor<'a> {
    table: TargetTable,
    dialect: Dialect<'a>,
    script: String,
    /// The assignments that all rows need in the end.
    fills: Vec<String>,
    /// The columns to add again, without their values, unless their name is taken by then.
    dropped: Vec<TargetColumn>,
}

impl<'a> Editor<'a> {
    fn new(table: &TargetTable, dialect: Dialect<'a>) -> Self {
        let table = table.clone();
        Editor { table, dialect, script: String::new(), fills: Vec::new(), dropped: Vec::new() }
    }

    fn act(&mut self, action: String) {
        self.script += &format!("ALTER TABLE {} {action};", self.table.name.sql());
    }

    fn take(&mut self, name: &str) -> Option<TargetColumn> {
        let place = self.table.columns.iter().position(|own| own.name == name)?;
        Some(self.table.columns.remove(place))
    }

    fn drop_not_null(&mut self, name: &str) {
        if self.table.column(name).is_some_and(|own| own.not_null) {
            self.act(format!("ALTER COLUMN {} DROP NOT NULL", identifier(name)));
        }
    }

    fn drop_and_rename(&mut self, loaded: &Definition, present: &Definition) -> Result<(), Reason> {
        let mut renamed = Vec::new();
        for old in &loaded.columns {
            match present.numbered(old.number) {
                None => self.drop(&old.name),
                Some(new) if new.name == old.name => {}
                // By way of another name, since two columns may have swapped theirs.
                Some(new) => {
                    let own = self.take(&old.name).ok_or_else(|| lacks(&old.name))?;
                    let interim = format!("walstep_renaming_{}", old.number);
                    self.act(format!("RENAME COLUMN {} TO {interim}", identifier(&old.name)));
                    renamed.push((interim, TargetColumn { name: new.name.clone(), ..own }));
                }
            }
        }
        for (interim, own) in renamed {
            if !self.make_room(&own.name) {
                return Err(taken(&own.name));
            }
            self.act(format!("RENAME COLUMN {interim} TO {}", identifier(&own.name)));
            self.table.columns.push(own);
        }
        Ok(())
    }

    /// Dropping a column and adding it again empties it without touching a row.
    fn drop(&mut self, column: &str) {
        let Some(own) = self.table.column(column).cloned() else { return };
        let name = identifier(column);
        if self.dialect.mirror {
            self.act(format!("DROP COLUMN {name} CASCADE"));
            self.take(column);
        } else if !own.has_dependents {
            self.act(format!("DROP COLUMN {name}"));
            self.take(column);
            self.dropped.push(own);
        } else if !own.generated {
            for property in FILLING_PROPERTIES {
                self.act(format!("ALTER COLUMN {name} DROP {property}"));
            }
            self.fills.push(format!("{name} = NULL"));
        }
    }

    /// Frees a name, if all that has it is a column with nothing to it, such as a dropped one.
    fn make_room(&mut self, name: &str) -> bool {
        self.dropped.retain(|own| own.name != name);
        let Some(own) = self.table.column(name) else { return true };
        if own.has_dependents || own.has_default || own.not_null {
            return false;
        }
        self.act(format!("DROP COLUMN {}", identifier(name)));
        self.take(name);
        true
    }

    fn alter(
        &mut self,
        old: &ColumnDefinition,
        new: &ColumnDefinition,
        knows_collation: bool,
    ) -> Result<(), Reason> {
        let own = self.table.column(&new.name).cloned().ok_or_else(|| lacks(&new.name))?;
        let name = identifier(&new.name);
        let retyped = (old.type_oid, old.type_modifier) != (new.type_oid, new.type_modifier);
        if !widens(old.type_oid, new.type_oid) {
            return Err(format!("its column {name} has another type"));
        }
        if retyped && ![&old.type_name, &new.type_name].contains(&&own.type_name) {
            return Err(format!("its column {name} was widened, and has another type in the copy"));
        }
        let recollated =
            knows_collation && old.collation != new.collation && own.collation == old.collation;
        if (retyped && own.type_name != new.type_name)
            || (recollated && own.type_name == new.type_name)
        {
            let kind = self.dialect.type_of(new, Some(&own).filter(|_| !recollated));
            self.act(format!("ALTER COLUMN {name} TYPE {kind}"));
        }
        if old.not_null && !new.not_null {
            self.drop_not_null(&new.name);
        }
        Ok(())
    }

    /// The rows that are there get the value that the source's show.
    fn add(&mut self, column: &ColumnDefinition) -> Result<(), Reason> {
        let name = identifier(&column.name);
        let value = match &column.missing {
            Some(value) => quote::literal(value),
            None if column.has_missing => {
                return Err(format!("the default of its new column {name} cannot be read"));
            }
            None => "NULL".to_owned(),
        };
        if self.make_room(&column.name) {
            self.add_showing(&column.name, &self.dialect.type_of(column, None), &value);
            return Ok(());
        }
        match self.table.column(&column.name) {
            Some(own) if own.type_name == column.type_name && !own.generated => {
                self.fills.retain(|fill| *fill != format!("{name} = NULL"));
                self.fills.push(format!("{name} = {value}"));
                Ok(())
            }
            _ => Err(taken(&column.name)),
        }
    }

    /// Even a null is spelled out, since a domain may have a default of its own.
    fn add_showing(&mut self, column: &str, kind: &str, value: &str) {
        let name = identifier(column);
        self.act(format!("ADD COLUMN {name} {kind} DEFAULT {value}"));
        self.act(format!("ALTER COLUMN {name} DROP DEFAULT"));
    }

    fn drop_keys(&mut self, loaded: &Definition) {
        let ours = loaded.unique_keys();
        for key in self.table.keys.clone() {
            if let Some(name) = key.constraint.filter(|_| ours.contains(&key.columns.as_slice())) {
                self.act(format!("DROP CONSTRAINT {}", identifier(&name)));
            }
        }
        // A primary key leaves its NOT NULL behind.
        ours.concat().iter().for_each(|name| self.drop_not_null(name));
    }

    /// Takes away what the source's table has lost, and what would therefore refuse its rows.
    fn loosen(&mut self, loaded: &Definition, table: &Definition) {
        for old in &loaded.columns {
            if table.column(&old.name).is_none_or(|new| old.not_null && !new.not_null) {
                self.drop_not_null(&old.name);
            }
        }
        // A generated column that appears in the stream is no longer generated at the source.
        for new in table.columns.iter().filter(|new| loaded.column(&new.name).is_none()) {
            if self.table.column(&new.name).is_some_and(|own| own.generated) {
                self.act(format!("ALTER COLUMN {} DROP EXPRESSION", identifier(&new.name)));
            }
        }
    }

    fn finish(mut self) -> String {
        for own in std::mem::take(&mut self.dropped) {
            let kind = with_collation(&own.type_name, own.collation.as_ref());
            self.add_showing(&own.name, &kind, "NULL");
        }
        if !self.fills.is_empty() {
            self.script += &format!("UPDATE {} SET {};", self.table.rows(), self.fills.join(", "));
        }
        self.script
    }
}

fn lacks(column: &str) -> Reason {
    format!("the copy lacks its column {}", identifier(column))
}

fn taken(column: &str) -> Reason {
    format!("the copy has a column {} of its own", identifier(column))
}
