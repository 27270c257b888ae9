//! Reads large values that Postgres did not send again from the table itself, by the rows' keys.
//!
//! They are the present values, in the text that the stream would give. Nothing is read that the
//! publication would not send now. `row_security` is off, so no policy can make a row seem gone.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::BytesMut;
use postgres::Row;
use postgres::error::SqlState;

use super::catalog::Catalog;
use super::present_table::{PresentColumn, PresentTable, advise_privileges};
use super::{Source, lookup, visibility};
use crate::error::{Error, Kind, Result};
use crate::model::table::{Column, Name, ValueType};
use crate::model::unchanged::{IncompleteRow, PresentValue};
use crate::pg::client::{Client, field};
use crate::pg::connection::{Connection, Conversion};
use crate::pg::{failure, quote, search_path};
use crate::protocol::pgoutput::{Attribute, Oid};
use crate::runtime::memory;

/// How long a table's description is reused, for the transactions that its query could see.
const CACHE_LIFETIME: Duration = Duration::from_secs(1);

const NO_TABLE: &str = "the table has gone";
const NO_ROW: &str = "the row has gone, or has another key";
const NO_COLUMN: &str = "the column was dropped, or cannot be told from others after a migration";
const NO_KEY_COLUMN: &str = "a migration has changed the table's key";
const UNPUBLISHED: &str = "the column is no longer published";
const ALTERED: &str = "the table was altered meanwhile";

/// Each selected column's value as text, or `None` for null.
type Texts = Vec<Option<Vec<u8>>>;

#[derive(Default)]
pub struct UnchangedReader {
    tables: HashMap<(Oid, Name), CachedTable>,
    formats: HashMap<Oid, ValueType>,
    conversion: Option<Conversion>,
}

struct CachedTable {
    table: Arc<PresentTable>,
    at: Instant,
    /// The description is reused for this transaction even if its snapshot does not see it.
    asked_for: Option<u32>,
}

/// The present columns that stand for a row's key, and for each value that is asked for.
#[derive(PartialEq)]
struct Mapping<'a> {
    key: Vec<&'a PresentColumn>,
    values: Vec<Result<&'a PresentColumn, &'static str>>,
}

/// One query's worth of rows.
struct Selection<'a> {
    table: &'a PresentTable,
    columns: &'a [&'a PresentColumn],
    /// Finds the row after the one at `previous.place`, among `count` rows.
    condition: String,
    count: usize,
    budget: usize,
    conversion: &'a Conversion,
}

impl UnchangedReader {
    /// Reads one value for each of the column `indexes`, for `rows` of one version of a table. It
    /// answers for the first row, and for as many of the next as one query can read before their
    /// values exceed `budget` bytes. An error is about the first row, which is rejected if it cannot
    /// be read for lack of a key or a privilege. `hidden` gives the numbers of a table's columns
    /// that the rows lack, and that must never be read.
    pub fn read(
        &mut self,
        sql: &mut Client,
        source: &Source,
        rows: &[&IncompleteRow],
        indexes: &[usize],
        budget: usize,
        hidden: impl FnOnce(Oid) -> Result<BTreeSet<usize>>,
    ) -> Result<Vec<Vec<PresentValue>>> {
        let unknown = |cause| vec![PresentValue::Unknown(cause); indexes.len()];
        let Some(first) = rows.first() else { return Ok(Vec::new()) };
        let Some(table) = self.present_table(sql, source, first)? else {
            return Ok(vec![unknown(NO_TABLE); rows.len()]);
        };
        if first.key.is_empty() {
            return Err(Error::rejected("the event has no whole key to find the row by")
                .fix("`walstep doctor` says how later events can have such values"));
        }
        let hidden = hidden(table.oid)?;
        let mapping = Mapping::of(&table, first, indexes, &hidden);
        let is_alike = |row: &&&IncompleteRow| {
            let is_visible = row.xid.is_none_or(|xid| table.snapshot.sees(xid));
            let maps_alike = || is_visible && Mapping::of(&table, row, indexes, &hidden) == mapping;
            !row.key.is_empty() && (row.xid == first.xid || maps_alike())
        };
        let rows = &rows[..rows.iter().take_while(is_alike).count()];
        let Some(Mapping { key, values: columns }) = mapping else {
            return Ok(vec![unknown(NO_KEY_COLUMN); rows.len()]);
        };
        let wanted: Vec<_> = columns.iter().flatten().copied().collect();

        let mut found = vec![Some(Texts::new()); rows.len()];
        if !wanted.is_empty() {
            let missing =
                table.missing_privileges(&[&key[..], &wanted].concat(), &source.info.user);
            if !missing.is_empty() {
                let cause = format!("the role {} may not read it", source.info.user);
                return Err(Error::rejected(&cause)
                    .with_redacted(cause)
                    .with_sqlstate(SqlState::INSUFFICIENT_PRIVILEGE)
                    .fix(advise_privileges(&missing)));
            }
            let selection = Selection {
                table: &table,
                columns: &wanted,
                condition: self.condition(source, &table, rows, &key)?,
                count: rows.len(),
                budget,
                conversion: &self.conversion(source, &table)?,
            };
            found = selection.run(sql, source).inspect_err(|_| self.tables.clear())?;
        }
        let values_of = |texts: Option<Texts>| {
            let Some(mut texts) = texts.map(Vec::into_iter) else { return Ok(unknown(NO_ROW)) };
            let value = |(&index, &column)| match column {
                Err(cause) => Ok(PresentValue::Unknown(cause)),
                Ok(column) => texts.next().flatten().map_or(Ok(PresentValue::Null), |text| {
                    let columns: &[Column] = &first.table.columns;
                    Ok(PresentValue::Text(self.format(source, &columns[index], column)?, text))
                }),
            };
            indexes.iter().zip(&columns).map(value).collect()
        };
        found.into_iter().map(values_of).collect()
    }

    /// The row's table, in a catalog that shows the row's commit.
    fn present_table(
        &mut self,
        sql: &mut Client,
        source: &Source,
        row: &IncompleteRow,
    ) -> Result<Option<Arc<PresentTable>>> {
        let IncompleteRow { table, xid, .. } = row;
        let shows_the_commit = |now: &PresentTable| xid.is_none_or(|xid| now.snapshot.sees(xid));
        let id = (table.oid, table.name.clone());
        self.tables.retain(|_, cached| cached.at.elapsed() < CACHE_LIFETIME);
        if let Some(cached) = self.tables.get(&id)
            && (cached.asked_for == *xid || shows_the_commit(&cached.table))
        {
            return Ok(Some(cached.table.clone()));
        }
        // A table from a file of events has no OID.
        let name = (table.oid == 0).then_some(&table.name);
        let mut present = PresentTable::read(sql, source, &[table.oid], name)?.pop();
        if let Some(xid) = xid.filter(|_| !present.as_ref().is_some_and(shows_the_commit)) {
            visibility::wait_for_commit(sql, source, xid)?;
            present = PresentTable::read(sql, source, &[table.oid], name)?.pop();
        }
        let Some(table) = present.map(Arc::new) else { return Ok(None) };
        self.tables
            .insert(id, CachedTable { table: table.clone(), at: Instant::now(), asked_for: *xid });
        Ok(Some(table))
    }

    /// The SQL condition that finds the next row by its key, if the row still passes the row filter.
    fn condition(
        &mut self,
        source: &Source,
        table: &PresentTable,
        rows: &[&IncompleteRow],
        key: &[&PresentColumn],
    ) -> Result<String> {
        let mut condition = format!("({})", table.row_filter.as_deref().unwrap_or("true"));
        for (place, column) in key.iter().enumerate() {
            let PresentColumn { base_type, operator_schema, .. } = column;
            let name = quote::identifier(column.name());
            condition += &format!(" AND {name}::{base_type} OPERATOR({operator_schema}.=) (ARRAY[");
            for row in rows {
                let (index, text) = &row.key[place];
                let then = &row.table.columns[*index];
                if then.is_from_a_file() {
                    let format = self.format(source, then, column)?;
                    quote::push_literal(&mut condition, &text_of_json(&format, text));
                } else {
                    quote::push_literal(&mut condition, text);
                }
                condition.push(',');
            }
            condition.pop();
            condition += &format!("])[previous.place + 1]::{base_type}");
        }
        Ok(format!("{condition} AND {}", search_path::EMPTY_FOR_ROWS))
    }

    /// The column's present type, which may differ from the event's. A file does not give a type.
    fn format(&mut self, source: &Source, then: &Column, now: &PresentColumn) -> Result<ValueType> {
        let type_oid = now.type_oid;
        if type_oid == then.type_oid {
            return Ok(then.format.clone());
        }
        if !self.formats.contains_key(&type_oid) {
            let name = then.name.clone();
            let attribute = Attribute { name, identity: false, type_oid, type_modifier: -1 };
            let columns = Catalog::new(source.sql()?).columns(vec![attribute])?;
            self.formats.extend(columns.into_iter().map(|column| (type_oid, column.format)));
        }
        Ok(self.formats.get(&type_oid).cloned().unwrap_or(ValueType::Text))
    }

    fn conversion(&mut self, source: &Source, table: &PresentTable) -> Result<Conversion> {
        if table.encoding == "UTF8" {
            return Ok(Conversion::Server);
        }
        if let Some(conversion) = &self.conversion {
            return Ok(conversion.clone());
        }
        let mut connection = Connection::connect(&source.info, source.timeout)?;
        Ok(self.conversion.insert(connection.conversion()?).clone())
    }
}

impl<'a> Mapping<'a> {
    /// `None` if a column of the key is not to be found.
    fn of(
        table: &'a PresentTable,
        row: &IncompleteRow,
        indexes: &[usize],
        hidden: &BTreeSet<usize>,
    ) -> Option<Self> {
        let find = |index: usize| table.find(&row.table, index, row.xid, hidden);
        let key = row.key.iter().map(|(index, _)| find(*index)).collect::<Option<_>>()?;
        let values = indexes.iter().map(|&index| match find(index) {
            Some(column) if table.publishes(column) => Ok(column),
            Some(_) => Err(UNPUBLISHED),
            None => Err(NO_COLUMN),
        });
        Some(Mapping { key, values: values.collect() })
    }
}

impl Selection<'_> {
    /// Answers for one row or more, in order. An answer is `None` unless exactly one row has the key.
    fn run(mut self, sql: &mut Client, source: &Source) -> Result<Vec<Option<Texts>>> {
        let mut largest = memory::LARGE;
        loop {
            let rows = match query_read_only(sql, source, self.table, &self.query(largest)) {
                Ok(rows) if !rows.is_empty() => rows,
                Err(error) if error.kind() != Kind::Rejected || self.count == 1 => {
                    return Err(error);
                }
                Ok(_) if self.count == 1 => return Ok(vec![None]),
                // The server has refused some row, which may not be the first.
                _ => {
                    self.count = 1;
                    continue;
                }
            };
            let mut found = Vec::new();
            for row in rows {
                if !field::<bool>(&row, "is_as_described")? {
                    return Err(Error::temporary(ALTERED));
                }
                let texts = field::<Option<Texts>>(&row, "texts")?;
                if let (Some(size), None) = (field::<Option<i32>>(&row, "size")?, &texts) {
                    largest = size.unsigned_abs() as usize;
                    break;
                }
                let decoded = |text: Option<Vec<u8>>| text.map(|it| decode(self.conversion, it));
                found.push(texts.map(|texts| texts.into_iter().map(decoded).collect()));
            }
            if !found.is_empty() {
                return Ok(found);
            }
            // The first row's values were held back for their size. They are read alone.
            self.count = 1;
            if !memory::has_room(0, largest.saturating_mul(memory::AS_STATEMENT)) {
                return Err(memory::too_large("the value", largest));
            }
        }
    }

    /// For a row whose values have more than `largest` bytes, the query gives only their size.
    fn query(&self, largest: usize) -> String {
        let Selection { table, columns, conversion, .. } = *self;
        let encoding = if matches!(conversion, Conversion::Server) { "UTF8" } else { "SQL_ASCII" };
        // `concat` gives the type's own output, which a cast to text does not for some types.
        // `num_nulls` stands in for `IS NULL`, which is also true of a composite value of nulls.
        let text = |column: &&PresentColumn| {
            let name = quote::identifier(column.name());
            format!(
                "CASE WHEN pg_catalog.num_nulls({name}) = 0 \
                 THEN pg_catalog.convert_to(pg_catalog.concat({name}), '{encoding}') END"
            )
        };
        let versions = Vec::from_iter(table.columns.iter().map(|column| column.xmin.to_string()));
        let only = if table.is_partitioned { "" } else { "ONLY " };
        format!(
            include_str!("../../sql/source/present_values.sql"),
            oid = table.oid,
            name = quote::literal(&table.name.sql()),
            versions = versions.join(","),
            largest = largest,
            count = self.count,
            budget = self.budget,
            texts = Vec::from_iter(columns.iter().map(text)).join(", "),
            table = format_args!("{only}{}", table.name.sql()),
            condition = self.condition,
        )
    }
}

/// Gives no rows if a key is not a valid value of its column's present type.
fn query_read_only(
    sql: &mut Client,
    source: &Source,
    table: &PresentTable,
    query: &str,
) -> Result<Vec<Row>> {
    const DATA_EXCEPTION: &str = "22";
    sql.execute(&format!("BEGIN READ ONLY; {}", search_path::OWN))?;
    let refusal = match sql.query(query, &[]) {
        Ok(rows) => return sql.execute("ROLLBACK").map(|()| rows),
        Err(error) if error.kind() == Kind::Fatal && error.sqlstate().is_some() => error,
        Err(error) => return Err(error),
    };
    sql.execute("ROLLBACK")?;
    if !table.is_current(sql, source)? {
        Err(Error::temporary(ALTERED))
    } else if refusal.sqlstate().is_some_and(|state| state.code().starts_with(DATA_EXCEPTION)) {
        Ok(Vec::new())
    } else {
        Err(failure::may_quote_a_row(refusal).with_kind(Kind::Rejected))
    }
}

fn decode(conversion: &Conversion, text: Vec<u8>) -> Vec<u8> {
    let Conversion::Client(charset) = conversion else { return text };
    let mut decoded = Vec::with_capacity(text.len());
    charset.decode(&text, &mut decoded);
    decoded
}

/// Converts a value from an event's JSON back to text that Postgres can read.
fn text_of_json(format: &ValueType, json: &[u8]) -> Vec<u8> {
    match format {
        ValueType::Json => json.to_vec(),
        ValueType::Array { .. } => {
            let mut text = BytesMut::new();
            lookup::write_array(&String::from_utf8_lossy(json), &mut text);
            text.into()
        }
        _ => serde_json::from_slice(json).map_or_else(|_| json.to_vec(), String::into_bytes),
    }
}
