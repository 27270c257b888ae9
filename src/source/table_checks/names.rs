//! Lists of tables, for a message, a command or a query.

use crate::model::table::Name;
use crate::pg::quote;

/// Lists the first tables, for a sentence. A command that fixes them must name them all.
pub fn listed(tables: &[impl ToString]) -> String {
    const MOST_NAMED: usize = 20;
    let names: Vec<_> = tables.iter().take(MOST_NAMED).map(ToString::to_string).collect();
    match tables.len() - names.len() {
        0 => names.join(", "),
        more => format!("{} and {more} more", names.join(", ")),
    }
}

/// `--table NAME` for each table, quoted for a shell.
pub fn flags(tables: &[Name]) -> String {
    tables.iter().map(Name::flag).collect::<Vec<_>>().join(" ")
}

pub fn removal_flags(tables: &[Name]) -> String {
    let flag = |name: &Name| format!("--remove-table {}", quote::shell_word(&name.to_string()));
    tables.iter().map(flag).collect::<Vec<_>>().join(" ")
}

pub fn quoted(tables: &[Name]) -> Vec<String> {
    tables.iter().map(Name::sql).collect()
}
