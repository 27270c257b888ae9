//! Finds the rows that the stream never carried: those of unpublished and unlogged tables, those
//! behind a row filter or a column list, and large objects.
//!
//! They are compared, not merely listed, so that a cutover passes once they were copied by hand.

use super::item::{Item, Verdict, refused};
use crate::copy::record::is_own_table;
use crate::error::Result;
use crate::model::table::Name;
use crate::pg::client::{Client, field};
use crate::pg::{quote, search_path};
use crate::runtime::shutdown;
use crate::runtime::units::count;

const LARGE_OBJECTS: &str = "pg_largeobject_metadata";
const NO_TRIGGERS: &str = "SET session_replication_role = replica;";

pub fn compare_the_rest(
    source: &mut Client,
    target: &mut Client,
    publication: &str,
    [source_url, target_url]: &[String; 2],
) -> Result<Item> {
    let pipe = |what: &str, first: &str| {
        let [from, to, first] = [source_url, target_url, first].map(quote::shell_word);
        format!("pg_dump --data-only {what} {from} | psql -1 -c {first} -f - {to}")
    };
    let mut faults = Vec::new();
    let mut equal = Vec::new();
    for row in
        source.query(include_str!("../../../sql/copy/cutover/unpublished.sql"), &[&publication])?
    {
        let name = Name { schema: field(&row, "schema")?, table: field(&row, "name")? };
        if is_own_table(&name) {
            continue;
        }
        let why: String = field(&row, "why")?;
        let columns = quote::identifiers(field::<Vec<String>>(&row, "columns")?);
        let rows = format!("ONLY {}", name.sql());
        let Some(difference) = difference(source, target, &columns, &rows, "row")? else {
            equal.push(format!("{name} {why}, and is the same on both sides"));
            continue;
        };
        faults.push(format!("{name} {why}: {difference}"));
        faults.push(if why == "has generated columns" {
            "  to mend it: have the source compute them anew, with an UPDATE of those rows".into()
        } else if field(&row, "published")? {
            "  to mend it: publish all its rows and columns, which reloads it, and which sends them \
             to every other reader of the publication too".into()
        } else {
            let what = format!("--table {}", quote::shell_word(&name.to_string()));
            format!("  to copy it: {}", pipe(&what, &format!("{NO_TRIGGERS} DELETE FROM {rows}")))
        });
    }
    // Their contents are read only if there are as many on both sides.
    for columns in ["oid", "oid, md5(lo_get(oid))"] {
        if let Some(difference) = difference(source, target, columns, LARGE_OBJECTS, "object")? {
            faults.push(format!("large objects are not streamed: {difference}"));
            let unlink = format!("SELECT count(lo_unlink(oid)) FROM {LARGE_OBJECTS}");
            let what = "--blobs --exclude-table '*.*'";
            faults.push(format!("  to copy them: {}", pipe(what, &unlink)));
            break;
        }
    }
    let item = Item::judge("other data", faults, "none is missing".into(), "some was never copied");
    Ok(if item.verdict == Verdict::Good { Item { details: equal, ..item } } else { item })
}

fn difference(
    source: &mut Client,
    target: &mut Client,
    columns: &str,
    rows: &str,
    noun: &str,
) -> Result<Option<String>> {
    shutdown::check()?;
    let query = format!(
        include_str!("../../../sql/copy/cutover/rows_digest.sql"),
        columns = columns,
        rows = rows,
        empty_path = search_path::EMPTY_FOR_ROWS
    );
    let digest = |sql: &mut Client| {
        refused(sql.with_own_search_path(|sql| sql.row(&query, &[])).and_then(|row| {
            Ok((field::<i64>(&row, "rows")?.unsigned_abs(), field::<String>(&row, "hash")?))
        }))
    };
    Ok(match (digest(source)?, digest(target)?) {
        (Ok(in_source), Ok(in_mirror)) if in_source == in_mirror => None,
        (Ok((source_rows, _)), Ok((mirror_rows, _))) if source_rows == mirror_rows => {
            Some("the values differ".into())
        }
        (Ok((source_rows, _)), Ok((mirror_rows, _))) => {
            Some(format!("{} in the source, {mirror_rows} in the mirror", count(source_rows, noun)))
        }
        (Err(cause), _) => Some(format!("in the source, {cause}")),
        (_, Err(cause)) => Some(format!("in the mirror, {cause}")),
    })
}
