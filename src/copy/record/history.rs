//! Maps the columns of a row in the backlog onto those that its table has now.
//!
//! The copy follows the source's catalog, which is ahead of the stream. The stream names a row's
//! columns but does not number them, and names prove nothing: one can be dropped and given to
//! another column. What holds is the order. A row's columns are those that existed at some moment
//! between an earlier look at the catalog and the latest, in the order of their numbers. If more
//! than one such reading fits, there is no mapping, and the table is resynced.

use serde::{Deserialize, Serialize};

use crate::copy::table::widening::{TEXT, TIMESTAMP, TIMESTAMPTZ, VARCHAR, widens};
use crate::model::definition::{ColumnDefinition, Definition};
use crate::model::table::Table;
use crate::protocol::lsn::Lsn;
use crate::protocol::pgoutput::Oid;

/// A table's columns before a change that the copy has followed in place.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Earlier {
    /// The number and the type of each.
    pub columns: Vec<(i16, Oid)>,
    pub highest_number: i16,
    /// No transaction that ends after this can have them.
    pub until: Lsn,
}

impl Earlier {
    pub fn of(table: &Definition, until: Lsn) -> Self {
        let columns = table.streamed().iter().map(|it| (it.number, it.type_oid)).collect();
        Earlier { columns, highest_number: table.highest_number(), until }
    }
}

/// For each column of a row, the present column, unless that is dropped or hidden.
pub type Columns<'a> = Vec<Option<&'a ColumnDefinition>>;

/// `since` is the latest look that the row cannot be older than, unless that is `present` itself.
pub fn align<'a>(
    row: &Table,
    since: Option<&Earlier>,
    present: &'a Definition,
) -> Option<Columns<'a>> {
    let Some(since) = since else {
        let seen = row.columns.iter().map(|it| (&it.name, it.type_oid, it.type_modifier));
        let streamed = present.streamed();
        let known = streamed.iter().map(|it| (&it.name, it.type_oid, it.type_modifier));
        let shown = streamed.iter().map(|it| Some(*it).filter(|it| !present.hides(it.number)));
        return seen.eq(known).then(|| shown.collect());
    };
    let types: Vec<_> = row.columns.iter().map(|column| column.type_oid).collect();
    let columns = only_reading(&types, &candidates(since, present))?;
    let fits = |(column, from): (&Option<&ColumnDefinition>, &Oid)| {
        column.is_none_or(|column| widens(*from, column.type_oid))
    };
    columns.iter().zip(&types).all(fits).then_some(columns)
}

/// A column that the row may have.
struct Candidate<'a> {
    /// `None` if it has been dropped, or is hidden.
    now: Option<&'a ColumnDefinition>,
    is_dropped: bool,
    /// A type that it has had, if we saw one.
    type_oid: Option<Oid>,
    is_new: bool,
}

fn candidates<'a>(since: &Earlier, present: &'a Definition) -> Vec<Candidate<'a>> {
    let streamed = |number: i16| {
        present.numbered(number).or_else(|| present.hidden.iter().find(|it| it.number == number))
    };
    let old = since.columns.iter().map(|&(number, type_oid)| Candidate {
        now: present.numbered(number),
        is_dropped: streamed(number).is_none(),
        type_oid: Some(type_oid),
        is_new: false,
    });
    let new = (since.highest_number + 1..=present.highest_number()).map(|number| Candidate {
        now: present.numbered(number),
        is_dropped: streamed(number).is_none(),
        type_oid: streamed(number).map(|column| column.type_oid),
        is_new: true,
    });
    old.chain(new).collect()
}

/// Finds every way to pair `types` with candidates, in order, and gives it if they all agree.
fn only_reading<'a>(types: &[Oid], candidates: &[Candidate<'a>]) -> Option<Columns<'a>> {
    let pairs = |taken: usize, next: usize| {
        taken < types.len() && may_be(types[taken], candidates[next].type_oid)
    };
    // A column that exists now is absent only if it was added after all those of the row.
    let skips = |taken: usize, next: usize| {
        candidates[next].is_dropped || (candidates[next].is_new && taken == types.len())
    };
    // Whether the columns from `taken` on can be paired with the candidates from `next` on.
    let mut completes = vec![vec![false; types.len() + 2]; candidates.len() + 1];
    completes[candidates.len()][types.len()] = true;
    for next in (0..candidates.len()).rev() {
        for taken in 0..=types.len() {
            completes[next][taken] = (pairs(taken, next) && completes[next + 1][taken + 1])
                || (skips(taken, next) && completes[next + 1][taken]);
        }
    }

    let mut reading = vec![None; types.len()];
    let mut reached = if completes[0][0] { vec![0] } else { return None };
    for (next, candidate) in candidates.iter().enumerate() {
        let mut further = Vec::new();
        for taken in reached {
            if skips(taken, next) && completes[next + 1][taken] {
                further.push(taken);
            }
            if pairs(taken, next) && completes[next + 1][taken + 1] {
                if *reading[taken].get_or_insert(candidate.now) != candidate.now {
                    return None;
                }
                further.push(taken + 1);
            }
        }
        further.dedup();
        reached = further;
    }
    reading.into_iter().collect()
}

/// Whether one column can have had both types. The table was not rewritten, so they must be stored
/// alike. We know that of the common built-in types, and assume it of all others.
fn may_be(seen: Oid, known: Option<Oid>) -> bool {
    let storage = |oid: Oid| match oid {
        VARCHAR => Some(TEXT),
        TIMESTAMPTZ => Some(TIMESTAMP),
        // bool, bytea, int8, int2, int4, json, float4, float8, date, numeric, uuid and jsonb.
        16 | 17 | 20 | 21 | 23 | 114 | 700 | 701 | 1082 | 1700 | 2950 | 3802 => Some(oid),
        TEXT | TIMESTAMP => Some(oid),
        _ => None,
    };
    storage(seen).zip(known.and_then(storage)).is_none_or(|(seen, known)| seen == known)
}

#[cfg(test)]
mod tests {
    use super::*;

    const INT: Oid = 23;

    /// `candidates` has a word for each: its type, after `+` if it is new, before `-` if it has been
    /// dropped. The result has a candidate's place for each column of the row.
    fn read(candidates: &str, row: &[Oid]) -> Option<String> {
        let words: Vec<_> = candidates.split(' ').collect();
        let column = |place: usize| ColumnDefinition { number: place as i16, ..Default::default() };
        let columns: Vec<_> = (0..words.len()).map(column).collect();
        let candidates = words.iter().zip(&columns).map(|(word, column)| Candidate {
            now: (!word.ends_with('-')).then_some(column),
            is_dropped: word.ends_with('-'),
            type_oid: [("int", INT), ("text", TEXT)]
                .into_iter()
                .find_map(|(name, oid)| word.contains(name).then_some(oid)),
            is_new: word.starts_with('+'),
        });
        let reading = only_reading(row, &candidates.collect::<Vec<_>>())?;
        Some(reading.iter().map(|it| it.map_or("-".into(), |it| it.number.to_string())).collect())
    }

    #[test]
    fn a_row_is_mapped_only_if_every_possible_reading_agrees() {
        let cases: [(&str, &[Oid], Option<&str>); 12] = [
            ("int text", &[INT, VARCHAR], Some("01")),
            ("int text", &[INT], None),
            ("int +text +text", &[INT], Some("0")),
            ("int +text +text", &[INT, TEXT], Some("01")),
            ("int text- text", &[INT, TEXT, TEXT], Some("0-2")),
            ("int text- text", &[INT, TEXT], Some("02")),
            ("int text- text-", &[INT, TEXT], Some("0-")),
            ("int int- +text", &[INT, INT], Some("0-")),
            ("int text- +text", &[INT, TEXT], None),
            ("int text- +text", &[INT, TEXT, TEXT], Some("0-2")),
            ("int +- +text", &[INT, TEXT], None),
            ("int text- int text-", &[INT, INT, TEXT], Some("02-")),
        ];
        for (candidates, row, reading) in cases {
            assert_eq!(read(candidates, row).as_deref(), reading, "{row:?} among {candidates}");
        }
    }
}
