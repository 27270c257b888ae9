//! What a publication keeps out of a table: its column list and its row filter. No I/O.

use std::fmt::Write;

use serde::{Deserialize, Serialize};

use crate::model::table::Name;
use crate::pg::quote;

/// The default restricts nothing. [`crate::source::followed`] stores restrictions.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Restriction {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub columns: Option<Vec<String>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub filter: Option<RowFilter>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RowFilter {
    /// `None` while the table is locked, since Postgres locks a table to print its filter.
    pub condition: Option<String>,
    pub reads: Vec<String>,
}

/// A table as a statement puts it into a publication.
#[derive(Clone)]
pub struct Listing {
    pub name: Name,
    pub restriction: Restriction,
}

impl Restriction {
    pub fn is_whole(&self) -> bool {
        self.columns.is_none() && self.filter.is_none()
    }

    /// `WHERE (true)` is how the user says that a table is to have no list and no filter.
    pub fn is_whole_on_purpose(&self) -> bool {
        let is_true = |filter: &RowFilter| {
            filter.reads.is_empty() && filter.condition.as_ref().is_none_or(|it| it == "true")
        };
        self.columns.is_none() && self.filter.as_ref().is_some_and(is_true)
    }

    /// Whether this lacks the list or the filter that `earlier` has, and does not say that it may.
    pub fn forgets(&self, earlier: &Restriction) -> bool {
        let lacks_list = self.columns.is_none() && earlier.columns.is_some();
        let lacks_filter = self.filter.is_none() && earlier.filter.is_some();
        (lacks_list || lacks_filter)
            && !self.is_whole_on_purpose()
            && !earlier.is_whole_on_purpose()
    }

    pub fn named_columns(&self) -> impl Iterator<Item = &String> {
        self.columns.iter().flatten().chain(self.filter.iter().flat_map(|filter| &filter.reads))
    }

    /// The SQL that follows the table's name, with its leading space. A filter whose condition is
    /// not known lets no row through.
    pub fn sql(&self) -> String {
        let mut sql = String::new();
        if let Some(columns) = &self.columns {
            let _ = write!(sql, " ({})", quote::identifiers(columns));
        }
        if let Some(filter) = &self.filter {
            let _ = write!(sql, " WHERE ({})", filter.known_condition().unwrap_or("false"));
        }
        sql
    }

    pub fn grant(&self, table: &Name, role: &str) -> String {
        let mut columns: Vec<_> = self.named_columns().collect();
        columns.sort();
        columns.dedup();
        let list = self.columns.as_ref().map(|_| format!(" ({})", quote::identifiers(columns)));
        let role = quote::identifier(role);
        format!("GRANT SELECT{} ON {} TO {role};", list.unwrap_or_default(), table.sql())
    }
}

impl RowFilter {
    /// The condition, if it cannot reach beyond its parentheses. A stored condition may have been
    /// edited by a role with fewer privileges than the role that runs it.
    pub fn known_condition(&self) -> Option<&str> {
        self.condition.as_deref().filter(|condition| is_one_expression(condition))
    }
}

/// Whether the text has balanced parentheses and plain quotes alone, as Postgres prints an
/// expression: no comments, `E''` or dollar quotes.
fn is_one_expression(text: &str) -> bool {
    let mut depth = 0_usize;
    let mut open_quote = None;
    let mut previous = ' ';
    for letter in text.chars() {
        match (open_quote, previous, letter) {
            (Some(quote), _, _) if letter == quote => open_quote = None,
            (Some(_), _, _) => {}
            (None, 'e' | 'E', '\'') | (None, '-', '-') | (None, '/', '*') => return false,
            (None, _, ';' | '$' | '\\') => return false,
            (None, _, '\'' | '"') => open_quote = Some(letter),
            (None, _, '(') => depth += 1,
            (None, _, ')') if depth == 0 => return false,
            (None, _, ')') => depth -= 1,
            (None, _, _) => {}
        }
        previous = letter;
    }
    depth == 0 && open_quote.is_none()
}

#[cfg(test)]
mod tests {
    use super::is_one_expression;

    #[test]
    fn a_stored_filter_cannot_reach_beyond_its_parentheses() {
        assert!(is_one_expression(r#"(("a)'" <> 'the''s; -- \'::text) AND (id > '-1'::integer))"#));
        for text in
            ["true), secrets WHERE (true", "true; SELECT 1", r"E'\''", "$$'$$", "a --", "('"]
        {
            assert!(!is_one_expression(text), "{text}");
        }
    }
}
