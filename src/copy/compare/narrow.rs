//! Finds the rows that differ, within the chunks that may.
//!
//! Rows fall into buckets by the hash of their key, so a row is in the same bucket on both servers.
//! Each server sums its buckets, and then lists the hashes of the rows in the buckets that differ. The
//! two lists are sorted and merged. Equal rows pair off one to one, so they may repeat.

use super::hashing::{Hashing, number};
use super::sorter::{Entry, Sorted, Sorter};
use super::sweep::{Swept, Unproven};
use super::{Comparer, Pair};
use crate::error::Result;
use crate::model::comparison::{Comparison, Rows};
use crate::model::range::Range;
use crate::pg::quote;
use crate::protocol::copy_text;
use crate::source::chunks::{Query, Scan, Session};

const MOST_BUCKETS: u64 = 1 << 12;
const ROWS_PER_BUCKET: u64 = 64;
const EXAMPLES: usize = 5;
const LONGEST_KEY: usize = 60;

/// A row that one side has and the other lacks. A row with other values is one of each.
#[derive(Clone, Copy)]
pub enum Unmatched {
    /// `range` is an index into the source's ranges. Only a hash finds this row, since the source's
    /// role may not be allowed to read `ctid`.
    Source { range: u64, key_hash: i64, row_hash: i64 },
    /// `address` is the row's `ctid` in the table or partition `leaf`.
    Copy { leaf: u64, address: u64 },
}

/// The buckets whose rows are listed: those whose number, `key_hash & mask`, is among `chosen`.
struct Buckets {
    mask: u64,
    chosen: Vec<u64>,
}

/// The work of one server.
struct Side<'a> {
    pair: &'a Pair,
    hashing: Hashing,
    scan: &'a Scan,
    ranges: &'a [Range],
}

/// One kind of difference, with the first few of its rows.
#[derive(Default)]
struct Tally {
    count: u64,
    examples: Vec<Unmatched>,
}

impl Comparer<'_> {
    /// Gives `each` every row that differs.
    pub(super) fn narrow(
        &mut self,
        pair: &Pair,
        swept: &Swept,
        each: impl FnMut(Unmatched) -> Result<()>,
    ) -> Result<Comparison> {
        let mut comparison = Comparison::of_equal(&pair.source.name, swept.equal_rows);
        comparison.source_rows += swept.source.rows;
        comparison.copy_rows += swept.copy.rows;
        if swept.source.ranges.is_empty() {
            return Ok(comparison);
        }
        let hashing = self.hashing;
        let side = |scan, unproven| Side::new(pair, hashing, scan, unproven);
        let (source, copy) = (side(&pair.source, &swept.source), side(&pair.copy, &swept.copy));
        let buckets = self.unequal_buckets(&source, &copy, swept)?;
        let [theirs, ours] = [(); 2].map(|()| Sorter::new(self.source.spill_folder.clone()));
        let (theirs, ours) = self.on_both(
            |session, may_go_on| source.list(session, &buckets, false, theirs, may_go_on),
            |session, may_go_on| copy.list(session, &buckets, true, ours, may_go_on),
        )?;
        let [missing, extra, changed] = self.merge(theirs, ours, each)?;
        comparison.key = pair.key().to_vec();
        comparison.missing = self.name_examples(missing, &source)?;
        comparison.extra = self.name_examples(extra, &source)?;
        comparison.changed = self.name_examples(changed, &source)?;
        self.require_unaltered(pair).map(|()| comparison)
    }

    fn unequal_buckets(
        &mut self,
        source: &Side<'_>,
        copy: &Side<'_>,
        swept: &Swept,
    ) -> Result<Buckets> {
        let (theirs, ours) = (swept.source.rows, swept.copy.rows);
        let count = (theirs.max(ours) / ROWS_PER_BUCKET).next_power_of_two().min(MOST_BUCKETS);
        // Then nearly every bucket differs.
        if count == 1 || theirs.abs_diff(ours) > count * 2 {
            return Ok(Buckets { mask: 0, chosen: vec![0] });
        }
        let mask = count - 1;
        let (theirs, ours) = self.on_both(
            |session, may_go_on| source.sum_buckets(session, mask, may_go_on),
            |session, may_go_on| copy.sum_buckets(session, mask, may_go_on),
        )?;
        let differs = |bucket: &u64| theirs[*bucket as usize] != ours[*bucket as usize];
        Ok(Buckets { mask, chosen: (0..count).filter(differs).collect() })
    }

    /// Gives the rows that are missing, extra and changed.
    fn merge(
        &mut self,
        mut theirs: Sorted,
        mut ours: Sorted,
        mut each: impl FnMut(Unmatched) -> Result<()>,
    ) -> Result<[Tally; 3]> {
        let [mut missing, mut extra, mut changed] = [(); 3].map(|()| Tally::default());
        // The latest unmatched row and its key's hash, until the next shows whether it is a changed one.
        let mut held: Option<(u64, Unmatched)> = None;
        let mut count_alone = |row: Unmatched| match row {
            Unmatched::Source { .. } => missing.add(row),
            Unmatched::Copy { .. } => extra.add(row),
        };
        for step in 0_u64.. {
            if step % (1 << 16) == 0 {
                (self.control.may_go_on)().and_then(|()| self.copy.keep_alive())?;
            }
            let (key, row) = match (theirs.peek(), ours.peek()) {
                (None, None) => break,
                (Some(a), Some(b)) if a[..2] == b[..2] => {
                    theirs.pop().and(ours.pop())?;
                    continue;
                }
                (Some(a @ [key, row, range, _]), b) if b.is_none_or(|b| a < b) => {
                    theirs.pop()?;
                    (key, Unmatched::Source { range, key_hash: key as i64, row_hash: row as i64 })
                }
                _ => {
                    let [key, _, leaf, address] = ours.pop()?.unwrap_or_default();
                    (key, Unmatched::Copy { leaf, address })
                }
            };
            each(row)?;
            match (held.take(), row) {
                (Some((same, Unmatched::Source { .. })), ours @ Unmatched::Copy { .. })
                | (Some((same, ours @ Unmatched::Copy { .. })), Unmatched::Source { .. })
                    if same == key =>
                {
                    changed.add(ours)
                }
                (earlier, _) => {
                    earlier.into_iter().for_each(|(_, row)| count_alone(row));
                    held = Some((key, row));
                }
            }
        }
        held.into_iter().for_each(|(_, row)| count_alone(row));
        Ok([missing, extra, changed])
    }

    fn name_examples(&mut self, tally: Tally, source: &Side<'_>) -> Result<Rows> {
        let Side { pair, hashing, ranges, .. } = source;
        let key = quote::identifiers(pair.key());
        let mut examples = Vec::new();
        for row in tally.examples {
            let (session, query): (&mut dyn Session, Query) = match row {
                Unmatched::Source { range, key_hash, .. } => {
                    let found = format!("{} = '{key_hash}'", hashing.of(pair.key()));
                    (self.source, pair.source.select_where(&key, &ranges[range as usize], &found))
                }
                Unmatched::Copy { leaf, address } => {
                    (self.copy, pair.copy.select_where(&key, &Range::All, &at(leaf, &[address])))
                }
            };
            session.lines(&query.within(|rows| format!("{rows} LIMIT 1")), &mut |line| {
                examples.push(readable(line));
                Ok(())
            })?;
        }
        examples.sort_by(|a, b| (a.len(), a).cmp(&(b.len(), b)));
        Ok(Rows { count: tally.count, examples })
    }
}

impl<'a> Side<'a> {
    fn new(pair: &'a Pair, hashing: Hashing, scan: &'a Scan, unproven: &'a Unproven) -> Self {
        Side { pair, hashing, scan, ranges: &unproven.ranges }
    }

    /// The hash of a row's key, and that of the whole row.
    fn hashes(&self) -> [String; 2] {
        [self.pair.key(), &self.pair.columns].map(|columns| self.hashing.of(columns))
    }

    fn sum_buckets(
        &self,
        session: &mut dyn Session,
        mask: u64,
        may_go_on: &dyn Fn() -> Result<()>,
    ) -> Result<Vec<i128>> {
        let [key, row] = self.hashes();
        let mut sums = vec![0_i128; mask as usize + 1];
        for range in self.ranges {
            may_go_on()?;
            let query = self.scan.select(&format!("{key} & {mask}, {row}"), range).within(|rows| {
                format!("SELECT bucket, pg_catalog.sum(hash) FROM ({rows}) each_row (bucket, hash) GROUP BY 1")
            });
            session.lines(&query, &mut |line| {
                let [bucket, sum] = fields(line);
                let total = &mut sums[(number::<u64>(bucket)? & mask) as usize];
                *total = total.wrapping_add(number(sum)?);
                Ok(())
            })?;
        }
        Ok(sums)
    }

    /// Each entry has a row's two hashes, and then its address or else the index of its range.
    fn list(
        &self,
        session: &mut dyn Session,
        Buckets { mask, chosen }: &Buckets,
        with_addresses: bool,
        mut sorter: Sorter,
        may_go_on: &dyn Fn() -> Result<()>,
    ) -> Result<Sorted> {
        let [key, row] = self.hashes();
        let list = format!("{key}, {row}{}", if with_addresses { ", tableoid, ctid" } else { "" });
        let is_chosen = match mask {
            0 => "true".to_owned(),
            _ => format!("{key} & {mask} = ANY ({})", quote::array(chosen)),
        };
        for (index, range) in (0..).zip(self.ranges) {
            may_go_on()?;
            session.lines(&self.scan.select_where(&list, range, &is_chosen), &mut |line| {
                let [key, row, leaf, ctid] = fields(line);
                let [key, row] = [number::<i64>(key)?, number(row)?].map(i64::cast_unsigned);
                let entry: Entry = match with_addresses {
                    true => [key, row, number(leaf)?, address(ctid)?],
                    false => [key, row, index, 0],
                };
                sorter.push(entry)
            })?;
        }
        sorter.finish()
    }
}

impl Tally {
    fn add(&mut self, row: Unmatched) {
        self.count += 1;
        self.examples.extend((self.examples.len() < EXAMPLES).then_some(row));
    }
}

/// The first fields of a line. Those that it lacks are empty.
fn fields<const N: usize>(line: &[u8]) -> [&[u8]; N] {
    let mut fields = copy_text::fields(line);
    std::array::from_fn(|_| fields.next().unwrap_or_default())
}

/// Turns `(block,item)` into one number.
fn address(ctid: &[u8]) -> Result<u64> {
    let mut parts = ctid.split(|byte| b"(,)".contains(byte)).skip(1);
    let [block, item] = [(); 2].map(|()| number::<u32>(parts.next().unwrap_or_default()));
    Ok(u64::from(block?) << 16 | u64::from(item?))
}

/// The SQL condition for the copy's rows at these addresses.
pub fn at(leaf: u64, addresses: &[u64]) -> String {
    let ctids = addresses.iter().map(|it| format!("\"({},{})\"", it >> 16, it & 0xffff));
    format!("tableoid = '{leaf}' AND ctid = ANY ({})", quote::array(ctids))
}

fn readable(line: &[u8]) -> String {
    let key = line.strip_suffix(b"\n").unwrap_or(line);
    let text = String::from_utf8_lossy(&key[..key.len().min(LONGEST_KEY)]);
    let fields = text.split('\t').map(|field| if field == "\\N" { "null" } else { field });
    fields.collect::<Vec<_>>().join(", ") + if key.len() > LONGEST_KEY { "…" } else { "" }
}
