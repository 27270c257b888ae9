//! Says by which columns a resync knows an old row of the copy again among the source's, so that the
//! row keeps its values in columns of the copy's own.

use crate::copy::record::TableRecord;
use crate::copy::table::TargetTable;
use crate::error::Result;
use crate::model::definition::{ColumnDefinition, Definition};
use crate::pg::client::Client;
use crate::pg::quote;

/// The source's key, unless that is new and does not tell the copy's rows apart yet.
pub fn key(
    sql: &mut Client,
    entry: &TableRecord,
    table: &Definition,
    copy: &TargetTable,
) -> Result<Vec<String>> {
    let (key, former) = (table.key(), former_key(entry, table));
    let has_own_columns = copy.columns.iter().any(|own| table.column(&own.name).is_none());
    if key == former || key.is_empty() || !has_own_columns {
        return Ok(former);
    }
    let columns = quote::identifiers(&key);
    let query = format!(
        "SELECT count(DISTINCT ROW({columns})::text) FILTER (WHERE num_nulls({columns}) = 0) = count(*) FROM {}",
        copy.rows()
    );
    Ok(if sql.value(&query, &[])? { key } else { former })
}

/// The key that the rows were copied under, by today's names, if all of it is left. If there was none,
/// all the columns that are left as they were.
pub fn former_key(entry: &TableRecord, table: &Definition) -> Vec<String> {
    let Some(former) = &entry.definition else { return table.key() };
    let successor = |old: &ColumnDefinition| {
        table.numbered(old.number).filter(|_| former.oid == table.oid).or(table.column(&old.name))
    };
    if former.key().is_empty() {
        let unchanged = |old| successor(old).filter(|new| new.type_name == old.type_name);
        return former.columns.iter().filter_map(unchanged).map(|it| it.name.clone()).collect();
    }
    let name_now = |name: &String| Some(successor(former.column(name)?)?.name.clone());
    former.key().iter().map(name_now).collect::<Option<_>>().unwrap_or_else(|| table.key())
}
