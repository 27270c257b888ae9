//! Recognises a value that holds a row with an excluded column, as an audit trigger writes it with
//! `to_jsonb(NEW)`, `hstore(NEW)` or `NEW::text`. Nothing here touches a socket.

use std::collections::BTreeSet;

use serde_json::{Map, Value};

use super::family::Family;
use crate::model::table::Name;
use crate::model::{Cell, Tuple};
use crate::pg::quote;
use crate::source::migration_names::{fewest_shared, is_named_after, is_telling};

/// The names by which the rows of one exclusion's tables are known.
#[derive(Clone)]
pub struct RowPattern {
    /// The value of `--exclude-column`.
    pub exclusion: String,
    excluded: BTreeSet<String>,
    /// The tables' other columns. A JSON object or hstore needs `fewest_keys` of them to be a row.
    /// An id and timestamps count only if there is nothing else, and must then all be there.
    others: BTreeSet<String>,
    fewest_keys: usize,
    /// All the tables' other columns, with an id and timestamps.
    columns: BTreeSet<String>,
    /// The fewest columns, besides the excluded one, that any of the tables has.
    fewest_others: usize,
    originals: Vec<Name>,
    /// The names in `originals` (the tables that have the column), with and without the schema.
    tables: BTreeSet<String>,
}

impl RowPattern {
    pub fn of(family: &Family) -> Self {
        let others = family.originals().flat_map(|table| table.original_columns().flatten());
        let columns: BTreeSet<String> = others.cloned().collect();
        let names = Vec::from_iter(family.originals().flat_map(|table| table.names.clone()));
        let telling = family.originals().map(|table| {
            table.original_columns().filter(|names| names.iter().any(|it| is_telling(it))).count()
        });
        let telling = telling.min().unwrap_or(0);
        let fewest_others = family.fewest_other_columns();
        RowPattern {
            exclusion: family.exclusion.to_string(),
            excluded: family.excluded_names.clone(),
            others: columns.iter().filter(|it| telling == 0 || is_telling(it)).cloned().collect(),
            columns,
            fewest_keys: if telling == 0 { fewest_others } else { fewest_shared(telling) },
            fewest_others,
            tables: names.iter().flat_map(|name| [name.table.clone(), name.to_string()]).collect(),
            originals: names,
        }
    }

    /// Whether `value`, a cell of `row` in the table `holder`, may hold the excluded column. Many
    /// documents have a key such as `email`, and many texts have parentheses. So it takes a second
    /// sign: the table's name in another cell or in the holder's name, half of the table's other
    /// columns as keys of the same object, or a type that has been dropped.
    pub fn matches(
        &self,
        value: &[u8],
        holder: &Name,
        row: Tuple<'_>,
        has_unknown_type: bool,
    ) -> bool {
        if !matches!(value.first(), Some(b'{' | b'[' | b'(' | b'"')) {
            return false;
        }
        let value = String::from_utf8_lossy(value);
        let is_named = || self.is_named_in(row) || self.is_named_after_a_table(holder);
        let has_excluded_key = self.excluded.iter().any(|key| has_key(&value, key));
        has_excluded_key && (is_named() || self.text_has_row(&value))
            || is_record(&value)
                && value.matches(',').count() >= self.fewest_others
                && (has_unknown_type || is_named())
    }

    /// An SQL condition that holds for each value of `column` which [`Self::matches`].
    pub fn may_match(&self, column: &str) -> String {
        let text =
            format!("{}::pg_catalog.text COLLATE pg_catalog.\"C\"", quote::identifier(column));
        let signs = self.excluded.iter().map(|key| format!("\"{key}")).chain(["(".to_owned()]);
        let has =
            |sign: String| format!("pg_catalog.strpos({text}, {}) > 0", quote::literal(&sign));
        let has_a_sign = Vec::from_iter(signs.map(has)).join(" OR ");
        format!("pg_catalog.substr({text}, 1, 1) IN ('{{', '[', '(', '\"') AND ({has_a_sign})")
    }

    fn text_has_row(&self, text: &str) -> bool {
        match serde_json::from_str(text) {
            Ok(json) => self.json_has_row(&json),
            Err(_) => self.are_keys_of_a_row(|key| has_key(text, key)),
        }
    }

    fn json_has_row(&self, json: &Value) -> bool {
        match json {
            Value::Object(object) => {
                self.are_keys_of_a_row(|key| object.contains_key(key))
                    || self.is_part_of_a_row(object)
                    || object.values().any(|inner| self.json_has_row(inner))
            }
            Value::Array(items) => items.iter().any(|item| self.json_has_row(item)),
            Value::String(text) => self.text_has_row(text),
            _ => false,
        }
    }

    fn are_keys_of_a_row(&self, has: impl Fn(&str) -> bool) -> bool {
        self.excluded.iter().any(|key| has(key))
            && self.others.iter().filter(|key| has(key)).count() >= self.fewest_keys
    }

    /// Some triggers log only the changed columns, of which most may be an id and timestamps.
    fn is_part_of_a_row(&self, object: &Map<String, Value>) -> bool {
        let excluded = object.keys().filter(|key| self.excluded.contains(*key)).count();
        let others = object.keys().filter(|key| self.columns.contains(*key)).count();
        excluded > 0
            && others >= fewest_shared(self.fewest_others)
            && excluded + others >= object.len()
    }

    fn is_named_after_a_table(&self, holder: &Name) -> bool {
        !self.tables.contains(&holder.table)
            && self.originals.iter().any(|original| is_named_after(holder, original))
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
