//! Finds the excluded column in a row of the stream, and the suspects: the columns that may hold
//! its values. `Family` is the tables in which the exclusion applies.
//!
//! The row may be older than any number of migrations, and so have column names that the catalog
//! never showed. Nothing here touches a socket.

use super::family::{Family, NewName, Verdict, recorded_verdict};
use super::layout::Layout;
use crate::protocol::pgoutput::Oid;
use crate::state::columns::ColumnHistory;

/// The columns that a table had when a row was written.
pub struct RowLayout<'a> {
    pub oid: Oid,
    pub names: &'a [&'a str],
    pub is_key: &'a [bool],
    /// The transaction that wrote the row, if the row is from the stream.
    pub xid: Option<u32>,
}

impl Family<'_> {
    /// Gives a verdict for each of the row's columns, and records their names. `layout` is `None`
    /// if the table was dropped.
    pub fn judge_row(&mut self, row: &RowLayout<'_>, layout: Option<&Layout>) -> Vec<Verdict> {
        let Some(index) = self.tables.iter().position(|table| table.oid == row.oid) else {
            return vec![Verdict::Shown; row.names.len()];
        };
        let mut candidates = self.tables[index].candidates(row.names, &self.exclusion.column);
        let before = self.tables[index].clone();
        let new_names = self.learn_names(index, row.names, &mut candidates, layout.is_some());
        let in_doubt = columns_in_doubt(&self.tables[index], row, &candidates, layout);
        let heirs = heirs_of_dropped_columns(&self.tables[index], row, &candidates, layout);
        self.tables[index].suspected.extend(in_doubt.into_iter().chain(heirs));
        if self.tables[index] != before {
            self.mark(&new_names);
        }
        let table = &self.tables[index];
        let judge = |(name, numbers): (&&str, &Vec<usize>)| {
            let by_number = numbers.iter().map(|&number| recorded_verdict(table, number)).max();
            let is_known = numbers.iter().any(|&number| table.columns[number].contains(*name));
            let by_name = !is_known || *name == self.exclusion.column;
            by_number.max(by_name.then(|| self.judge_name(&[], name))).unwrap_or(Verdict::Shown)
        };
        row.names.iter().zip(&candidates).map(judge).collect()
    }

    /// Records the row's `names`. `candidates` has the numbers of the columns that each name could
    /// stand for. A guess must not exclude a column for good. So a name is recorded for several
    /// columns only if all are dropped. Otherwise those columns become suspects at most.
    fn learn_names(
        &mut self,
        index: usize,
        names: &[&str],
        candidates: &mut [Vec<usize>],
        is_in_catalog: bool,
    ) -> Vec<NewName> {
        let mut new_names = Vec::new();
        for (&name, numbers) in names.iter().zip(candidates) {
            if numbers.is_empty() && !is_in_catalog {
                let appended = self.append(index, name);
                numbers.push(appended.number);
                new_names.push(appended);
            }
            if numbers.iter().any(|&number| self.tables[index].columns[number].contains(name)) {
                continue;
            }
            let by_name = self.judge_name(&[], name);
            let table = &mut self.tables[index];
            let is_sure = numbers.len() == 1 && (is_in_catalog || by_name == Verdict::Excluded);
            let are_dropped = numbers.iter().all(|&number| table.columns[number].is_empty());
            if is_sure || are_dropped && by_name != Verdict::Shown {
                for &number in numbers.iter() {
                    table.columns[number].insert(name.to_owned());
                    new_names.push(NewName { table: index, number, name: name.to_owned() });
                }
                continue;
            }
            let is_shown = |number: &usize| {
                recorded_verdict(table, *number) == Verdict::Shown && !table.absent.contains(number)
            };
            // The name is excluded or suspect, and no hidden or dropped column can account for it.
            // So it belonged to one of these columns, which was renamed since.
            if by_name != Verdict::Shown && numbers.iter().all(is_shown) {
                table.suspected.extend(numbers.iter().filter(|it| table.later.contains(it)));
            }
        }
        new_names
    }
}

/// The columns under whose names the excluded column may appear in this row.
///
/// If no name in the row leads to the excluded column, it was dropped before the row, or it appears
/// under another column's name. The latter needs both columns to have been altered since the row.
///
/// A migration with a lower transaction id than the row's may still have committed after the row.
/// That doubt is raised only for a column that the row need not have: an added or a dropped one.
fn columns_in_doubt(
    table: &ColumnHistory,
    row: &RowLayout<'_>,
    candidates: &[Vec<usize>],
    layout: Option<&Layout>,
) -> Vec<usize> {
    let Some(xid) = row.xid else { return Vec::new() };
    let column = |number: usize| layout?.columns.get(number);
    let may_be_altered = |number| column(number).is_none_or(|it| it.may_be_altered_since(xid));
    let may_be_in_backlog = |number| column(number).is_none_or(|it| it.may_be_in_backlog);
    let already_had_the_name = |name: &str| {
        let mut columns = layout.iter().flat_map(|layout| &layout.columns);
        columns.any(|it| it.name.as_deref() == Some(name) && !it.may_be_altered_since(xid))
    };
    let may_be_missing = |number: &usize| {
        (table.later.contains(number) || table.absent.contains(number))
            && may_be_in_backlog(*number)
    };
    let is_sent =
        |number: &usize| !table.absent.contains(number) && !table.unlisted.contains(number);
    let mut in_doubt = Vec::new();
    for &excluded in table.excluded.difference(&table.unlisted) {
        let is_found = candidates.iter().any(|numbers| numbers.contains(&excluded));
        // For a dropped table, only earlier reads of the catalog show that the column was gone.
        let had_gone = layout.is_none() && table.absent.contains(&excluded);
        if is_found || had_gone {
            continue;
        }
        let first_place = layout.map_or(0, |_| (0..excluded).filter(is_sent).count());
        for (place, numbers) in candidates.iter().enumerate().take(excluded + 1).skip(first_place) {
            let is_newer = may_be_altered(excluded) && !already_had_the_name(row.names[place]);
            let may_overlap = may_be_in_backlog(excluded) && numbers.iter().any(may_be_missing);
            if !row.is_key[place] && (is_newer || may_overlap) {
                in_doubt.extend(numbers);
            } else if matches!(numbers[..], [number] if number > excluded && !may_be_altered(number))
            {
                // Columns keep their order, so the excluded column cannot follow this one.
                break;
            }
        }
    }
    in_doubt
}

/// The columns that may have borne the name of a dropped excluded column in this row.
///
/// The catalog cannot show that the row is older than the drop, since a rewrite of the table alters a
/// dropped column again. So the name may belong to the first column that fits its place, is nowhere
/// else in the row, and was altered since.
fn heirs_of_dropped_columns(
    table: &ColumnHistory,
    row: &RowLayout<'_>,
    candidates: &[Vec<usize>],
    layout: Option<&Layout>,
) -> Vec<usize> {
    let (Some(xid), Some(layout)) = (row.xid, layout) else { return Vec::new() };
    let was_dropped = |number: &usize| {
        table.excluded.contains(number)
            && layout.columns.get(*number).is_some_and(|it| it.name.is_none())
    };
    let is_unaccounted = |number: &usize| {
        !table.absent.contains(number)
            && !table.unlisted.contains(number)
            && !candidates.iter().any(|numbers| numbers.contains(number))
    };
    let heir = |place: usize| {
        let start = candidates[..place].iter().flatten().max().map_or(0, |number| number + 1);
        let end = candidates[place + 1..].iter().flatten().min().copied();
        let first = (start..end.unwrap_or(layout.columns.len())).find(is_unaccounted)?;
        layout.columns.get(first)?.may_be_altered_since(xid).then_some(first)
    };
    let is_orphan = |place: &usize| {
        !candidates[*place].is_empty() && candidates[*place].iter().all(was_dropped)
    };
    (0..candidates.len()).filter(is_orphan).filter_map(heir).collect()
}

#[cfg(test)]
mod tests {
    use super::super::ColumnName;
    use super::super::layout::{LayoutColumn, Layouts};
    use super::*;
    use crate::model::table::Name;

    /// The rows are written by this transaction.
    const XID: u32 = 100;

    /// `-` is a dropped column, and `*` follows a column that was altered after the rows. `~` follows
    /// one that was altered by a transaction with a lower id, which may have committed after them.
    fn layouts(columns: &str) -> Layouts {
        let column = |text: &str| LayoutColumn {
            name: Some(text.trim_end_matches(['*', '~']).to_owned()).filter(|name| name != "-"),
            altered_by: Some(if text.ends_with('*') { XID + 1 } else { XID - 1 }),
            may_be_in_backlog: text.ends_with(['*', '~']),
            ..LayoutColumn::default()
        };
        let layout = Layout {
            oid: 1,
            name: Name { schema: "public".into(), table: "users".into() },
            is_in_family: true,
            is_parent: false,
            ancestors: Vec::new(),
            columns: columns.split(' ').map(column).collect(),
        };
        Layouts::from([(1, layout)])
    }

    /// What is shown of the last row, with `?` before each suspect.
    fn shown(first_read: &str, second_read: &str, rows: &[&str]) -> String {
        let exclusion = ColumnName::parse("users.hash").unwrap();
        let mut family = Family::new(&exclusion, &[]);
        let now = layouts(second_read);
        family.learn(&layouts(first_read));
        family.learn(&now);
        let mut shown = Vec::new();
        for row in rows {
            let names: Vec<_> = row.split(' ').collect();
            let is_key: Vec<_> = names.iter().map(|name| *name == "id").collect();
            let row = RowLayout { oid: 1, names: &names, is_key: &is_key, xid: Some(XID) };
            let show = |(name, verdict): (&&str, Verdict)| match verdict {
                Verdict::Shown => Some(name.to_string()),
                Verdict::Suspect(_) => Some(format!("?{name}")),
                Verdict::Excluded => None,
            };
            shown =
                names.iter().zip(family.judge_row(&row, now.get(&1))).filter_map(show).collect();
        }
        shown.join(" ")
    }

    #[test]
    fn a_column_is_found_under_names_that_the_catalog_never_showed() {
        for (now, row, expected) in [
            ("id secret note", "id secret note", "id note"),
            ("id secret* note", "id passing note", "id note"),
            ("id -* note", "id passing note", "id note"),
            ("id - note", "id note", "id note"),
            ("id - note more*", "id note passing", "id note passing"),
            ("id - - note", "id note", "id note"),
            ("id -~ note~ town~", "id note town", "id note town"),
            ("id hash remark*", "id hash passing", "id passing"),
            ("id secret note hash", "id secret note hash", "id note"),
            // The two have swapped their names.
            ("id note hash", "id note hash", "id"),
            ("id hash* note*", "id note hash", "id"),
            // Either could be the excluded column.
            ("id secret* remark*", "id this that", "id"),
        ] {
            assert_eq!(shown("id hash note", now, &[row]), expected, "{row}, and now {now}");
        }
    }

    #[test]
    fn a_column_that_had_the_name_only_in_the_backlog_stays_hidden() {
        let rows = ["id note hash", "id note secret"];
        assert_eq!(shown("id hash note", "id - note secret*", &rows), "id note");
    }

    #[test]
    fn a_column_that_may_have_taken_the_name_of_the_dropped_column_is_a_suspect() {
        let rows = ["id note hash", "id note secret"];
        assert_eq!(shown("id note hash", "id note - secret*", &rows), "id note ?secret");
        let rows = ["id hash note", "id note town"];
        assert_eq!(shown("id hash note", "id -* note town*", &rows), "id note town");
    }

    #[test]
    fn a_name_that_another_column_has_or_had_is_trusted_only_if_the_row_is_newer() {
        for (now, row, expected) in [
            ("id note -* town*", "id note town", "id note ?town"),
            ("id note secret* town*", "id note town", "id note ?town"),
            ("id -* -*", "id note", "id ?note"),
            ("id note -~ town~", "id note town", "id note ?town"),
            ("id -~ -~", "id note", "id ?note"),
            ("id note - town", "id note town", "id note town"),
            ("id note - town*", "id note town", "id note town"),
            // The excluded column was added after the row.
            ("id note* hash*", "id note", "id note"),
        ] {
            assert_eq!(shown("id note hash", now, &[row]), expected, "{row}, and now {now}");
        }
    }

    #[test]
    fn a_later_column_is_a_suspect_if_a_name_of_the_excluded_column_is_a_word_of_its_name() {
        for (now, rows, expected) in [
            (
                "id hash hash_kind _new_hash",
                &["id hash hash_kind _new_hash"][..],
                "id hash_kind ?_new_hash",
            ),
            (
                "id hash hash_type rehash hashes",
                &["id hash hash_type rehash hashes"],
                "id hash_type rehash hashes",
            ),
            (
                "id pass_word kind Old_Pass_Word_2 pass",
                &["id pass_word kind Old_Pass_Word_2 pass"],
                "id kind ?Old_Pass_Word_2 pass",
            ),
            ("id hash kind -*", &["id hash kind hash_2"], "id kind ?hash_2"),
            (
                "id hash kind digest*",
                &["id hash kind hash_2", "id hash kind digest"],
                "id kind ?digest",
            ),
            (
                "id hash kind -* town*",
                &["id hash kind hash_2", "id hash kind town"],
                "id kind town",
            ),
        ] {
            assert_eq!(shown("id hash hash_kind", now, rows), expected, "now {now}");
        }
    }
}
