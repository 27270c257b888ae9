//! Makes a table equal to its source, in the caller's transaction.
//!
//! Every row that differs is deleted first, and only then are the source's inserted. So no unique index
//! sees an old row beside a new one, in whatever way the rows have swapped their values. Foreign keys
//! are not checked in a copy.
//!
//! A changed row keeps its values in the columns that were not compared. For that, the old and the new
//! rows meet in two scratch tables, which no other session ever sees.

use std::collections::HashMap;
use std::time::Instant;

use super::hashing::number;
use super::narrow::{self, Unmatched};
use super::sorter::{Sorted, Sorter};
use super::{Comparer, Pair, Suspects};
use crate::copy::table::{TargetTable, with_columns};
use crate::error::{Error, Result};
use crate::model::comparison::{Bookmark, Comparison};
use crate::model::definition::Definition;
use crate::model::range::Range;
use crate::model::spill::Spill;
use crate::model::table::Name;
use crate::pg::client::Client;
use crate::pg::quote;
use crate::source::chunks::{self, Session};

/// The most rows that one statement names.
const AT_ONCE: usize = 1 << 15;

/// What is to be written, and where.
pub struct Mending<'a> {
    pub pair: &'a Pair,
    pub table: &'a Definition,
    pub copy: &'a TargetTable,
    /// A new row takes the kept values of the old row that has the same values in these columns.
    pub key: &'a [String],
    pub suspects: Option<&'a Suspects>,
    /// Comes after each chunk of new rows. It may commit, and begin the next transaction.
    pub after_chunk: &'a mut dyn FnMut(&mut Client) -> Result<()>,
}

/// The scratch tables, for a table with columns whose values are kept.
///
/// They are temporary if the role may make such tables. Postgres can fail its first start after a
/// crash that closely follows the rollback of a new unlogged table, and a logged one may be published.
struct Scratch {
    persistence: &'static str,
    old: Name,
    new: Name,
    key: Vec<String>,
    kept: Vec<String>,
}

impl Comparer<'_> {
    /// Keeps other writers out of the table, so that each row stays at its address. Readers go on. It
    /// comes before [`Self::measure`].
    pub fn lock<'t>(&mut self, tables: impl Iterator<Item = &'t TargetTable>) -> Result<()> {
        let tables = Vec::from_iter(tables.map(TargetTable::rows)).join(", ");
        self.copy.execute(&format!("LOCK {tables} IN SHARE ROW EXCLUSIVE MODE"))
    }

    /// Gives how the table differed.
    pub fn mend(&mut self, mending: Mending<'_>) -> Result<Comparison> {
        let Mending { pair, table, copy, key, suspects, after_chunk } = mending;
        let started = Instant::now();
        let swept = self.sweep(pair, suspects, &mut Bookmark::default())?;
        let swept = swept.filter(|it| !it.is_partial).ok_or_else(Error::stopped)?;
        let [mut surplus, mut lacking] =
            [(); 2].map(|()| Sorter::new(self.source.spill_folder.clone()));
        let comparison = self.narrow(pair, &swept, |row| match row {
            Unmatched::Copy { leaf, address } => surplus.push([leaf, address, 0, 0]),
            Unmatched::Source { range, row_hash, .. } => {
                lacking.push([range, row_hash as u64, 0, 0])
            }
        })?;
        if comparison.is_equal() {
            return Ok(comparison);
        }
        let is_written = |name: &String| copy.column(name).is_some_and(|own| !own.generated);
        let names = table.columns.iter().map(|column| column.name.clone());
        let written = Vec::from_iter(names.filter(is_written));
        let Comparison { changed, missing, extra, .. } = &comparison;
        let replaces_rows = changed.count + missing.count.min(extra.count) > 0;
        let may_keep = replaces_rows && !key.is_empty() && key.iter().all(is_written);
        let scratch = if may_keep { Scratch::new(self.copy, pair, copy, key)? } else { None };
        if let Some(scratch) = &scratch {
            self.copy.with_own_search_path(|sql| sql.execute(&scratch.create(copy, &written)))?;
        }
        self.delete(copy, scratch.as_ref(), surplus.finish()?)?;
        let ranges = &swept.source.ranges;
        let Some(scratch) = scratch else {
            self.insert(pair, ranges, &copy.name, &written, lacking.finish()?, after_chunk)?;
            return Ok(comparison);
        };
        self.insert(pair, ranges, &scratch.new, &written, lacking.finish()?, &mut |_| Ok(()))?;
        let script = scratch.empty_into(copy, &written);
        self.copy.with_limit(self.copy.limit() + started.elapsed() * 10, |sql| {
            sql.with_own_search_path(|sql| sql.execute(&script))
        })?;
        Ok(comparison)
    }

    fn delete(
        &mut self,
        copy: &TargetTable,
        scratch: Option<&Scratch>,
        mut rows: Sorted,
    ) -> Result<()> {
        while let Some((leaf, entries)) = rows.pop_group(AT_ONCE)? {
            (self.control.may_go_on)()?;
            let addresses = Vec::from_iter(entries.iter().map(|[_, address, ..]| *address));
            let mut delete =
                format!("DELETE FROM {} WHERE {}", copy.rows(), narrow::at(leaf, &addresses));
            if let Some(scratch) = scratch {
                let (columns, old) = (scratch.old_columns(), scratch.old.sql());
                delete = format!(
                    "WITH gone AS ({delete} RETURNING {columns}) INSERT INTO {old} TABLE gone"
                );
            }
            // The planner might rather read the whole table for each of these statements.
            let script = format!(
                "SET LOCAL enable_seqscan = off; {delete}; SET LOCAL enable_seqscan TO DEFAULT"
            );
            self.copy.with_own_search_path(|sql| sql.execute(&script))?;
        }
        Ok(())
    }

    /// Copies the source's rows that have these hashes, each as often as its hash is listed.
    fn insert(
        &mut self,
        pair: &Pair,
        ranges: &[Range],
        destination: &Name,
        columns: &[String],
        mut rows: Sorted,
        after_chunk: &mut dyn FnMut(&mut Client) -> Result<()>,
    ) -> Result<()> {
        let hash = self.hashing.of(&pair.columns);
        let list = [hash.clone()].into_iter().chain(columns.iter().map(|it| quote::identifier(it)));
        let list = Vec::from_iter(list).join(", ");
        let destination = with_columns(destination, columns.iter());
        self.in_step(
            |source, chunks| {
                while let Some((range, entries)) = rows.pop_group(AT_ONCE)? {
                    let mut wanted: HashMap<i64, u32> = HashMap::new();
                    for [_, row_hash, ..] in entries {
                        *wanted.entry(row_hash.cast_signed()).or_default() += 1;
                    }
                    let is_wanted = format!("{hash} = ANY ({})", quote::array(wanted.keys()));
                    let query =
                        pair.source.select_where(&list, &ranges[range as usize], &is_wanted);
                    let mut chunk = Spill::new(source.spill_folder.clone());
                    source.lines(&query, &mut |line| {
                        let end = line.iter().position(|byte| b"\t\n".contains(byte)).unwrap_or(0);
                        let row = line[end..].strip_prefix(b"\t").unwrap_or(b"\n");
                        match wanted.get_mut(&number(&line[..end])?) {
                            Some(left @ 1..) => chunk.push(&[row]).map(|()| *left -= 1),
                            _ => Ok(()),
                        }
                    })?;
                    chunks::require_unaltered(source, &[&pair.source])?;
                    chunks.send(chunk)?;
                }
                Ok(())
            },
            |side| {
                while let Some(chunk) = side.next()? {
                    side.sql.with_own_search_path(|sql| {
                        sql.without_statement_timeout(|sql| {
                            sql.copy_in(&destination, |write| chunk.for_each(write))
                        })
                    })?;
                    after_chunk(side.sql)?;
                }
                Ok(())
            },
        )
    }
}

impl Scratch {
    /// `None` if there is nothing to keep.
    fn new(
        sql: &mut Client,
        pair: &Pair,
        copy: &TargetTable,
        key: &[String],
    ) -> Result<Option<Self>> {
        let kept =
            copy.columns.iter().filter(|own| !own.generated && !pair.columns.contains(&own.name));
        let kept = Vec::from_iter(kept.map(|own| own.name.clone()));
        if kept.is_empty() {
            return Ok(None);
        }
        let query = "SELECT has_database_privilege(current_database(), 'TEMPORARY')";
        let (persistence, schema) =
            if sql.value(query, &[])? { ("TEMPORARY", "pg_temp") } else { ("UNLOGGED", "walstep") };
        let [old, new] = ["old", "new"]
            .map(|age| Name { schema: schema.into(), table: format!("{age}_rows_{}", copy.oid) });
        Ok(Some(Scratch { persistence, old, new, key: key.to_vec(), kept }))
    }

    fn old_columns(&self) -> String {
        quote::identifiers(self.key.iter().chain(&self.kept))
    }

    fn create(&self, copy: &TargetTable, written: &[String]) -> String {
        let tables = [(&self.old, self.old_columns()), (&self.new, quote::identifiers(written))];
        let create = |(name, columns): (&Name, String)| {
            format!(
                "CREATE {} TABLE {} AS SELECT {columns} FROM {} WITH NO DATA;",
                self.persistence,
                name.sql(),
                copy.rows()
            )
        };
        tables.map(create).concat()
    }

    /// Inserts the changed rows with their kept values, and then the rows that were missing.
    fn empty_into(&self, copy: &TargetTable, written: &[String]) -> String {
        let of = |alias: &str, name: &String| format!("{alias}.{}", quote::identifier(name));
        let key_of = |alias: &str| {
            let columns = Vec::from_iter(self.key.iter().map(|name| of(alias, name)));
            format!("ROW({})::pg_catalog.text", columns.join(", "))
        };
        let copied = || written.iter().filter(|name| !self.kept.contains(name));
        let values = copied().map(|name| of("fresh", name));
        let values = values.chain(self.kept.iter().map(|name| of("former", name)));
        format!(
            include_str!("../../../sql/copy/mend_keeping.sql"),
            all_columns = with_columns(&copy.name, copied().chain(&self.kept)),
            values = Vec::from_iter(values).join(", "),
            source_columns = with_columns(&copy.name, written.iter()),
            old = self.old.sql(),
            new = self.new.sql(),
            old_key = key_of("former"),
            new_key = key_of("fresh"),
        )
    }
}
