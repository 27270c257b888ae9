//! Recognises a value that holds a row with an excluded column, as an audit trigger writes it with
//! `to_jsonb(NEW)`, `hstore(NEW)` or `NEW::text`. Nothing here touches a socket.

use std::collections::BTreeSet;

use super::family::Family;
use crate::model::{Cell, Tuple};
use crate::source::migration_names::fewest_shared;

/// The names by which the rows of one exclusion's tables are known.
pub struct RowPattern {
    /// The exclusion's text.
    pub exclusion: String,
    excluded: BTreeSet<String>,
    /// The other columns of the tables.
    others: BTreeSet<String>,
    fewest_others: usize,
    /// Each table's names, with and without the schema.
    tables: BTreeSet<String>,
}

impl RowPattern {
    pub fn of(family: &Family) -> Self {
        let others = family.originals().flat_map(|table| table.original_columns().flatten());
        let names = family.originals().flat_map(|table| &table.names);
        RowPattern {
            exclusion: family.exclusion.to_string(),
            excluded: family.excluded_names.clone(),
            others: others.cloned().collect(),
            fewest_others: family.fewest_other_columns(),
            tables: names.flat_map(|name| [name.table.clone(), name.to_string()]).collect(),
        }
    }

    /// Whether `value`, a cell of `row`, may hold the excluded column. Many documents have a key
    /// such as `email`, and many texts have parentheses. So it takes a second sign: the table's name
    /// in another cell, half of the table's other columns as keys, or a type that has been dropped.
    pub fn matches(&self, value: &[u8], row: Tuple<'_>, has_unknown_type: bool) -> bool {
        if !matches!(value.first(), Some(b'{' | b'[' | b'(' | b'"')) {
            return false;
        }
        let value = String::from_utf8_lossy(value);
        let has = |key: &&String| has_key(&value, key);
        if self.excluded.iter().any(|key| has(&key)) {
            let shared = self.others.iter().filter(has).count();
            if shared >= fewest_shared(self.fewest_others) || self.is_named_in(row) {
                return true;
            }
        }
        is_record(&value)
            && value.matches(',').count() >= self.fewest_others
            && (has_unknown_type || self.is_named_in(row))
    }

    fn is_named_in(&self, row: Tuple<'_>) -> bool {
        row.cells().any(|cell| {
            let Cell::Text(text) = cell else { return false };
            // In a file of events, a text is in quotes.
            let text = str::from_utf8(text).unwrap_or_default();
            self.tables.contains(text) || self.tables.contains(text.trim_matches('"'))
        })
    }
}

/// Whether JSON or an hstore has this key at any depth, even inside a quoted string.
fn has_key(text: &str, key: &str) -> bool {
    text.match_indices(key).any(|(at, _)| {
        let rest = text[at + key.len()..].trim_start_matches(['\\', '"', ' ']);
        text[..at].ends_with('"') && (rest.starts_with(':') || rest.starts_with("=>"))
    })
}

/// Postgres prints a row in parentheses, alone or as the first element of an array or a range that
/// is not null.
fn is_record(text: &str) -> bool {
    let is_framing = |letter: char| "{}[]\"\\,:=-0123456789NULnul".contains(letter);
    text.trim_start_matches(is_framing).starts_with('(')
}
