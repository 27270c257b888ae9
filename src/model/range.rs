//! A part of a table that one short statement can read.

use crate::pg::quote;

/// The text of a key's columns. Only Postgres orders keys.
pub type Key = Vec<String>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Range {
    All,
    /// These blocks of the table's file, or of each partition's. `end` is not among them.
    Blocks {
        start: u32,
        end: Option<u32>,
    },
    Keys {
        after: Option<Key>,
        through: Option<Key>,
    },
    /// The rows that are in no range of keys, since a column of their key is null.
    NullKeys,
}

impl Range {
    pub fn is_last(&self) -> bool {
        !matches!(self, Range::Blocks { end: Some(_), .. } | Range::Keys { through: Some(_), .. })
    }

    /// The SQL condition for these rows, in a table with this key.
    pub fn condition(&self, key: &[String]) -> String {
        let columns = || key.iter().map(|name| quote::identifier(name));
        match self {
            Range::All => "true".to_owned(),
            Range::Blocks { start, end: None } => format!("ctid >= '({start},0)'"),
            Range::Blocks { start, end: Some(end) } => {
                format!("ctid >= '({start},0)' AND ctid < '({end},0)'")
            }
            Range::NullKeys => {
                let tests = Vec::from_iter(columns().map(|column| column + " IS NULL"));
                format!("({})", tests.join(" OR "))
            }
            Range::Keys { after, through } => {
                let mut tests = Vec::from_iter(columns().map(|column| column + " IS NOT NULL"));
                // A scan of the index ends by the first column of a row comparison alone.
                let shared = after.iter().zip(through).flat_map(|(low, high)| low.iter().zip(high));
                let shared = shared.take(key.len() - 1).take_while(|(low, high)| low == high);
                let equal = |(column, (value, _)): (String, (&String, _))| {
                    format!("{column} = {}", quote::literal(value))
                };
                tests.extend(columns().zip(shared.clone()).map(equal));
                let rest = shared.count();
                for (operator, bound) in [(">", after), ("<=", through)] {
                    let Some(bound) = bound else { continue };
                    let columns = quote::identifiers(&key[rest..]);
                    tests.push(format!("({columns}) {operator} ({})", literals(&bound[rest..])));
                }
                tests.join(" AND ")
            }
        }
    }
}

pub fn literals(key: &[String]) -> String {
    Vec::from_iter(key.iter().map(|value| quote::literal(value))).join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_that_both_bounds_share_become_equalities() {
        let condition = |after: &[&str], through: &[&str]| {
            let key = |values: &[&str]| Some(values.iter().map(|it| it.to_string()).collect());
            let range = Range::Keys { after: key(after), through: key(through) };
            range
                .condition(&["a".into(), "b".into()])
                .replace('"', "")
                .replace("a IS NOT NULL AND b IS NOT NULL AND ", "")
        };
        assert_eq!(
            condition(&["1", "x"], &["2", "'"]),
            "(a, b) > ('1', 'x') AND (a, b) <= ('2', '''')"
        );
        assert_eq!(condition(&["1", "x"], &["1", "y"]), "a = '1' AND (b) > ('x') AND (b) <= ('y')");
    }
}
