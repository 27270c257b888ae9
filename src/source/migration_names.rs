//! Tells from names alone whether a column or a table may be a migration's copy of another.

use crate::model::table::Name;

/// The words with which migrations and their tools mark a copy of a column or a table.
const COPY_WORDS: [&str; 10] =
    ["new", "old", "tmp", "temp", "copy", "backup", "bak", "shadow", "repack", "v2"];

/// Whether `word`, which may have underscores of its own, stands in `name` between underscores or
/// the name's ends.
pub fn has_word(name: &str, word: &str) -> bool {
    let word = word.trim_matches('_').to_lowercase();
    !word.is_empty() && format!("_{}_", name.to_lowercase()).contains(&format!("_{word}_"))
}

/// Whether `column` is named as a migration's copy of `original`: `_pgroll_new_hash` and `hash_tmp`
/// are such twins of `hash`, but `hash_kind` is not.
pub fn is_twin(column: &str, original: &str) -> bool {
    let rest = column.to_lowercase().replacen(&original.to_lowercase(), "", 1);
    let only_marks = || rest.split('_').all(|word| word.is_empty() || COPY_WORDS.contains(&word));
    let is_marked = column.starts_with('_') && !original.starts_with('_') || only_marks();
    column != original && has_word(column, original) && is_marked
}

/// Whether a column's name says anything about its table. Most tables have an id and timestamps.
pub fn is_telling(column: &str) -> bool {
    let name = column.to_lowercase();
    let stem = name.strip_suffix("at").unwrap_or(&name);
    let is_time = ["_at", "_on", "timestamp"].iter().any(|end| name.ends_with(end));
    !(name == "id" || is_time || ["created", "updated", "modified", "deleted"].contains(&stem))
}

/// Whether a table has a name that migrations give to a copy, as `_users_gho`, `users2`, `tmp_1`
/// and `repack.table_9` have. `users_invites` has not, nor has the same name in another schema.
pub fn is_named_as_a_copy(table: &Name, original: &Name) -> bool {
    let is_marked =
        table.table.starts_with('_') || table.table.ends_with(|it: char| it.is_ascii_digit());
    table.table != original.table && is_marked && is_named_after(table, original)
        || COPY_WORDS.iter().any(|word| has_word(&table.table, word) || table.schema == *word)
}

/// For example, `users_new`, `_users_tmp` and `users2` are named after `users`.
pub fn is_named_after(table: &Name, original: &Name) -> bool {
    let unnumbered = table.table.trim_end_matches(|letter: char| letter.is_ascii_digit());
    has_word(&table.table, &original.table) || has_word(unnumbered, &original.table)
}

/// Whether `table` may be a shadow: a migration's copy of `original`, which has `columns` columns.
/// A shadow may lack the columns that its migration drops or renames, so half of them are enough
/// for a table that is named after the original.
pub fn is_shadow(table: &Name, original: &Name, shared_columns: usize, columns: usize) -> bool {
    shared_columns == columns
        || shared_columns >= fewest_shared(columns) && is_named_after(table, original)
}

/// How many of the original's columns a shadow has at least.
pub fn fewest_shared(columns: usize) -> usize {
    columns.div_ceil(2)
}
