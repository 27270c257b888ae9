//! The SQL that applies changes to one table. Nothing here talks to the server.
//!
//! A statement takes its rows as one text array for each column, so the same prepared statement
//! serves one row or a thousand. The arrays are first the columns that find the old row, `k0…`,
//! then the values to write, `v0…`.

use crate::copy::record::history::Columns;
use crate::copy::table::{TargetColumn, TargetTable, with_columns};
use crate::error::{Error, Result};
use crate::model::Cell;
use crate::model::definition::{ColumnDefinition, Definition};
use crate::model::table::Table;
use crate::pg::abort;
use crate::pg::quote::identifier;

/// How a table of the source maps onto the copy's.
pub struct Mapping<'a> {
    pub target: &'a TargetTable,
    /// For each column of the row, the copy's, unless it has been dropped or the copy generates it.
    /// Then those that were added after the row.
    columns: Vec<Option<&'a TargetColumn>>,
    /// The values that the source shows in those that were added.
    pub added: Vec<Cell<'a>>,
    /// The source's columns by which an old row is found.
    pub lookup_columns: Vec<usize>,
    /// Whether a unique index finds it. If not, we search for one row with the same text.
    pub keyed: bool,
    /// Whether the source sends whole old rows.
    whole_rows: bool,
    /// Whether updates of different rows can be applied at once. With a second unique index they
    /// cannot: one row may take a value that another has only just given up.
    pub updates_commute: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Form {
    Insert,
    /// `unchanged` columns are left alone. `moves` says that the key changes.
    Update {
        unchanged: Vec<usize>,
        moves: bool,
        probes: Vec<usize>,
    },
    /// For a search, `probes` are the lookup_columns that are indexed and not null.
    Delete {
        probes: Vec<usize>,
    },
}

/// A statement that changes rows, in parts.
enum Statement {
    Write(String),
    /// The `query` gives a row for each row that was found. `steps` are its WITH queries, if any.
    Select {
        steps: Vec<String>,
        query: String,
    },
}

impl Statement {
    /// Its text. With `rows`, the server fails the statement unless it finds that many.
    fn text(self, rows: Option<&str>) -> String {
        let (mut steps, mut query) = match (self, rows) {
            (Statement::Write(write), None) => return write,
            (Statement::Write(write), Some(_)) => (Vec::new(), format!("{write} RETURNING 1")),
            (Statement::Select { steps, query }, _) => (steps, query),
        };
        if let Some(rows) = rows {
            steps.push(format!("touched AS ({query})"));
            let abort = abort::because("a row is not there, or several rows match");
            query = format!("SELECT {abort} FROM touched HAVING pg_catalog.count(*) <> {rows}");
        }
        if steps.is_empty() { query } else { format!("WITH {} {query}", steps.join(", ")) }
    }
}

impl<'a> Mapping<'a> {
    /// `now` has for each column of `table` the one that it is in `present`.
    pub fn new(
        table: &Table,
        now: &Columns<'a>,
        present: &'a Definition,
        target: &'a TargetTable,
    ) -> Result<Self> {
        let own = |column: Option<&ColumnDefinition>| {
            let Some(ColumnDefinition { name, .. }) = column else { return Ok(None) };
            let own = target.column(name).ok_or_else(|| {
                Error::rejected(format!("{} lacks the column {name:?}", table.name))
                    .fix("The next run adds it, and resyncs the table")
            })?;
            Ok(Some(own).filter(|own| !own.generated))
        };
        let newest = now.iter().flatten().map(|column| column.number).max();
        let added = present.columns.iter().filter(|column| Some(column.number) > newest);
        let value = |column: &'a ColumnDefinition| {
            column.missing.as_ref().map_or(Cell::Null, |text| Cell::Text(text.as_bytes()))
        };
        let columns = now.iter().copied().chain(added.clone().map(Some));
        let columns: Vec<_> = columns.map(own).collect::<Result<_>>()?;
        let usable = (0..now.len()).filter(|&index| columns[index].is_some());
        // The stream describes a partitioned table, but its partitions' keys shape the old rows.
        let by_partitions = !table.identity_full && !present.partition_identity.is_empty();
        let is_key = |&index: &usize| match by_partitions {
            true => present.identity_columns().any(|finder| Some(finder) == now[index]),
            false => table.columns[index].key,
        };
        let key: Vec<_> = usable.clone().filter(is_key).collect();
        // A temporal key is unique, but its index offers no equality to find a row by.
        let finds = |name: &String| {
            let mut key = key.iter().filter_map(|&index| columns[index]);
            key.any(|own| own.name == *name && own.equals.is_some())
        };
        let keyed = target.keys.iter().any(|own| own.identifies && own.columns.iter().all(finds));
        let lookup_columns = if table.identity_full && !keyed { usable.collect() } else { key };
        Ok(Mapping {
            target,
            columns,
            added: added.map(value).collect(),
            lookup_columns,
            keyed,
            whole_rows: table.identity_full,
            updates_commute: keyed && target.keys.len() == 1,
        })
    }

    pub fn has_columns(&self) -> bool {
        self.columns.iter().any(Option::is_some)
    }

    pub fn is_indexed(&self, column: usize) -> bool {
        self.columns[column].is_some_and(|own| own.equals.is_some())
    }

    pub fn writes(&self, form: &Form, column: usize) -> bool {
        self.columns[column].is_some()
            && match form {
                Form::Insert => true,
                Form::Update { unchanged, .. } => {
                    !unchanged.contains(&column) && column < self.columns.len() - self.added.len()
                }
                Form::Delete { .. } => false,
            }
    }

    fn values(&self, form: &Form) -> Vec<(usize, &'a TargetColumn)> {
        let written = (0..self.columns.len()).filter(|&index| self.writes(form, index));
        written.filter_map(|index| Some((index, self.columns[index]?))).collect()
    }

    /// The table and columns for a COPY of inserted rows.
    pub fn destination(&self) -> String {
        with_columns(&self.target.name, self.columns.iter().flatten().map(|own| &own.name))
    }

    /// The statement, and the number of arrays that it takes. If it `checks_itself`, it fails
    /// unless it touches one row for each that it is given.
    pub fn statement(&self, form: &Form, checks_itself: bool) -> (String, usize) {
        let values = self.values(form);
        let lookup_columns = self
            .lookup_columns
            .iter()
            .filter(|_| *form != Form::Insert)
            .map(|index| format!("k{index}"));
        let names: Vec<_> =
            lookup_columns.chain(values.iter().map(|(index, _)| format!("v{index}"))).collect();
        let unnest = |number| format!("pg_catalog.unnest(${number}::text[])");
        let arrays = join((1..=names.len()).map(unnest), ", ");
        // With no column at all there is no array, and such rows are sent one at a time.
        let (given, rows) = if names.is_empty() {
            ("(SELECT) given".to_owned(), "1")
        } else {
            let given = format!("ROWS FROM ({arrays}) given ({})", names.join(", "));
            (given, "pg_catalog.cardinality($1::text[])")
        };
        let statement = match form {
            Form::Insert => Statement::Write(format!(
                "INSERT INTO {} OVERRIDING SYSTEM VALUE SELECT {} FROM {given}",
                self.destination(),
                join(values.iter().map(value), ", ")
            )),
            Form::Delete { probes } => Statement::Write(format!(
                "DELETE FROM {} t USING {given} WHERE {}",
                self.target.rows(),
                self.found(probes)
            )),
            Form::Update { moves, probes, .. } => {
                self.update(&values, *moves, &given, &self.found(probes))
            }
        };
        (statement.text(checks_itself.then_some(rows)), names.len())
    }

    /// An identity column that is GENERATED ALWAYS cannot be in SET. In the rare case that its
    /// value does change, the row is deleted and inserted again.
    fn update(
        &self,
        values: &[(usize, &TargetColumn)],
        moves: bool,
        given: &str,
        found: &str,
    ) -> Statement {
        let rows = self.target.rows();
        let (fixed, free): (Vec<(usize, &TargetColumn)>, Vec<_>) =
            values.iter().copied().partition(|(_, own)| own.always_identity);
        let set = join(
            free.iter().map(|pair| format!("{} = {}", identifier(&pair.1.name), value(pair))),
            ", ",
        );
        let in_place = |condition: &str, returning: &str| match set.as_str() {
            "" => format!("SELECT 1 FROM {rows} t, {given} WHERE {condition}"),
            _ => format!("UPDATE {rows} t SET {set} FROM {given} WHERE {condition}{returning}"),
        };
        if fixed
            .iter()
            .all(|(index, _)| self.keyed && !moves && self.lookup_columns.contains(index))
        {
            let query = in_place(found, "");
            return if set.is_empty() {
                Statement::Select { steps: Vec::new(), query }
            } else {
                Statement::Write(query)
            };
        }
        let same = join(
            fixed.iter().map(|pair| format!("t.{} = {}", identifier(&pair.1.name), value(pair))),
            " AND ",
        );
        let stored = self.target.columns.iter().filter(|own| !own.generated);
        let new_row =
            stored.clone().map(|own| match values.iter().find(|pair| pair.1.name == own.name) {
                Some(pair) => format!("{} AS {}", value(pair), identifier(&own.name)),
                None => format!("t.{}", identifier(&own.name)),
            });
        let steps = vec![
            format!("kept AS ({})", in_place(&format!("{found} AND {same}"), " RETURNING 1")),
            format!(
                "gone AS (DELETE FROM {rows} t USING {given} WHERE {found} AND NOT ({same}) \
                 RETURNING {})",
                join(new_row, ", ")
            ),
            format!(
                "back AS (INSERT INTO {} OVERRIDING SYSTEM VALUE TABLE gone RETURNING 1)",
                with_columns(&self.target.name, stored.map(|own| &own.name))
            ),
        ];
        Statement::Select { steps, query: "SELECT FROM kept UNION ALL SELECT FROM back".to_owned() }
    }

    /// The condition that `t` is the old row.
    fn found(&self, probes: &[usize]) -> String {
        let lookup_columns =
            self.lookup_columns.iter().filter_map(|&index| Some((index, self.columns[index]?)));
        let equal = |alias: &str, own: &TargetColumn, value: &str| {
            let name = identifier(&own.name);
            let equals = own.equals.as_deref()?;
            // An enum's equality does not take a domain over it.
            let kind = own.base_type.as_ref().unwrap_or(&own.bare_type);
            Some(format!("{alias}.{name}::{kind} {equals} {value}::{kind}"))
        };
        if self.keyed {
            let tests = lookup_columns
                .filter_map(|(index, own)| equal("t", own, &format!("given.k{index}")));
            return join(tests, " AND ");
        }
        // A search is for one row, and takes its values past `given`. If it depended on that, the
        // server would search again for each row of `t`.
        let mut indexed = String::new();
        let mut same = String::new();
        for (number, (index, own)) in (1..).zip(lookup_columns) {
            let name = identifier(&own.name);
            let value = format!("(${number}::text[])[1]");
            let probe = equal("s", own, &value).filter(|_| probes.contains(&index));
            indexed.extend(probe.map(|probe| probe + " AND "));
            // As a row's text, a value matches null, needs no equality, and tells 1.0 from 1.00.
            same += &format!(
                " AND ROW(s.{name})::text = (SELECT ROW({value}::{})::text)",
                own.type_name
            );
        }
        // IS TRUE keeps the planner from reordering the columns. The first is usually short and
        // usually differs, whereas the planner takes a text, however large, to be the cheapest.
        let search = format!(
            "SELECT s.tableoid, s.ctid FROM {} s WHERE {indexed}(true{same}) IS TRUE",
            self.target.rows()
        );
        // Rows that are equal in all columns can stand for each other. Rows that are equal in what
        // we know of their key cannot, so a second match must show in the count.
        match self.whole_rows {
            true => format!("(t.tableoid, t.ctid) = ({search} LIMIT 1)"),
            false => format!("(t.tableoid, t.ctid) IN ({search} LIMIT 2)"),
        }
    }
}

fn value((index, own): &(usize, &TargetColumn)) -> String {
    format!("given.v{index}::{}", own.bare_type)
}

fn join(parts: impl Iterator<Item = String>, separator: &str) -> String {
    parts.collect::<Vec<_>>().join(separator)
}
