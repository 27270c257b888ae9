//! Finds the names in a template or a filter that no event of the publication can match.
//!
//! These are warnings, since a table may be published later, and the backlog may hold a column
//! that has gone.

use super::exclusions::ColumnName;
use crate::error::{Error, Result};
use crate::model::definition::Definition;
use crate::pg::client::Client;
use crate::pg::quote;
use crate::source::table_checks::identity::advise_full;
use crate::template::Uses;

const OPERATIONS: [&str; 6] = ["insert", "update", "delete", "truncate", "read", "message"];

/// `uses` has the name of each template's setting, with what that template reads.
pub fn check(
    sql: &mut Client,
    published: &[Definition],
    uses: &[(&'static str, Uses)],
    excluded: &[ColumnName],
) -> Result<Vec<Error>> {
    let mut warnings = Vec::new();
    let tables = || published.iter().map(|it| it.name.table.as_str());
    let schemas = || published.iter().map(|it| it.name.schema.as_str());
    for (setting, uses) in uses {
        let mut warn = |cause: String, fix: String| {
            warnings.push(Error::usage(format!("{setting} {cause}")).fix(fix));
        };
        for table in uses.tables.iter().filter(|name| !tables().any(|known| known == *name)) {
            let bare = table.rsplit('.').next().unwrap_or_default();
            let add = || format!("Add it with `walstep init --table {}`", quote::shell_word(table));
            let cause = format!("names the table {table}, which is not published");
            warn(cause, suggest(bare, tables()).unwrap_or_else(add));
        }
        for schema in uses.schemas.iter().filter(|name| !schemas().any(|known| known == *name)) {
            let cause = format!("names the schema {schema}, which has no published table");
            warn(
                cause,
                suggest(schema, schemas()).unwrap_or_else(|| "Check the schema's name".into()),
            );
        }
        for op in uses.operations.iter().filter(|op| !OPERATIONS.contains(&op.as_str())) {
            let cause = format!("names the operation {op}, which no event has");
            warn(cause, format!("Use one of {}", OPERATIONS.join(", ")));
        }
        for &(row, column) in &uses.columns {
            if let Some((fault, fix)) = check_column(sql, published, excluded, row, column)? {
                warn(format!("uses {row}.{column}, {fault}"), fix);
            }
        }
    }
    Ok(warnings)
}

/// Gives why no event has `column` in `row` (`key`, `before` or `after`), and the fix.
fn check_column(
    sql: &mut Client,
    published: &[Definition],
    excluded: &[ColumnName],
    row: &str,
    column: &str,
) -> Result<Option<(&'static str, String)>> {
    let mut tables: Vec<_> = published.iter().filter(|it| it.column(column).is_some()).collect();
    if tables.is_empty() {
        let columns = published.iter().flat_map(|it| &it.columns).map(|it| it.name.as_str());
        let usual = || "Check the column's name, and any column list in the publication".into();
        let fix = suggest(column, columns).unwrap_or_else(usual);
        return Ok(Some(("and no published table has that column", fix)));
    }
    tables.retain(|table| !excluded.iter().any(|it| it.is(&table.name, column)));
    let Some(first) = tables.first() else {
        let fix = "Remove the column from this setting, or from --exclude-column";
        return Ok(Some(("which --exclude-column hides", fix.into())));
    };
    let is_key_of = |table: &&Definition| table.event_key().iter().any(|name| name == column);
    Ok(match row {
        "key" if !tables.iter().any(is_key_of) => {
            Some(("which is in no table's key", format!("Use after.{column}")))
        }
        "before" if !tables.iter().any(|table| table.identity_full || is_key_of(table)) => {
            let fix = advise_full(sql, &[first.name.sql()])?;
            Some(("whose old values Postgres does not log", fix))
        }
        _ => None,
    })
}

fn suggest<'a>(typed: &str, known: impl Iterator<Item = &'a str>) -> Option<String> {
    let typed = typed.to_lowercase();
    let distance = |name: &str| strsim::damerau_levenshtein(&typed, &name.to_lowercase());
    let (steps, nearest) = known.map(|name| (distance(name), name)).min()?;
    (steps <= 2 && steps * 2 < typed.len()).then(|| format!("Did you mean {nearest}?"))
}
