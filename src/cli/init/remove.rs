//! `init --remove-table`.

use std::path::Path;
use std::slice;

use super::publish::{advise_owner, whole_schemas};
use crate::cli::report::say;
use crate::error::{Error, Result};
use crate::model::table::Name;
use crate::pg::client::Client;
use crate::source::followed::{self, Followed, NamedTable};
use crate::source::publication::{self, Member};
use crate::source::published::Published;

/// Takes a table out of the publication, and notes that it is not expected there.
pub fn table(sql: &mut Client, published: &Published, folder: &Path, typed: &str) -> Result<()> {
    let Published { publication: existing, members, .. } = published;
    let (followed, _) = published.followed(sql, folder)?;
    let name = &existing.name;
    let table = match publication::look_up(sql, typed)? {
        Some((table, _)) => table,
        None => dropped_table(sql, &followed, typed)?,
    };
    let listed = members.iter().any(|member| member.name == table);
    let current = followed::tables_by_name(sql, &[&table], members)?.remove(&table);
    let whole = if listed && existing.all_tables {
        Some("all tables".to_owned())
    } else if listed && existing.schemas.contains(&table.schema) {
        Some(whole_schemas(slice::from_ref(&table.schema)))
    } else if !listed && current.as_ref().is_some_and(NamedTable::arrives) {
        Some("the table that it is a partition of".to_owned())
    } else {
        None
    };
    if let Some(whole) = whole {
        return Err(Error::fatal(format!(
            "the publication {name} takes in {whole}, so {table} cannot be removed alone"
        ))
        .fix("Leave its events out with --when, or start a stream that lists its tables"));
    }
    if listed {
        let removal = publication::removal(name, &table);
        sql.execute(&removal).map_err(|error| {
            advise_owner(error, name, format!("As the publication's owner: {removal};"))
        })?;
        say(format!("Removed {table} from the publication {name}."));
    } else {
        say(format!("{table} is not in the publication {name}, and is not expected there."));
    }
    let restriction = followed.table(&table).map(|known| known.restriction.clone());
    let oid = current.map_or(0, |current| current.oid);
    let table = Member { oid, name: table, restriction: restriction.unwrap_or_default() };
    Followed::edit(sql, existing, folder, |followed| followed.mark_removed(table))
}

/// The followed table that `typed` means, although no table has that name now.
fn dropped_table(sql: &mut Client, followed: &Followed, typed: &str) -> Result<Name> {
    let parts = publication::split_name(sql, typed)?;
    let mut meant = followed.names().filter(|name| match parts.as_slice() {
        [table] => name.table == *table,
        [schema, table] => name.schema == *schema && name.table == *table,
        _ => false,
    });
    match (meant.next(), meant.next()) {
        (Some(name), None) => Ok(name.clone()),
        _ => Err(publication::no_such_table(typed)),
    }
}
