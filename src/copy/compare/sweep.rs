//! Finds the chunks of a table that may differ, from one sum of hashes for each chunk and side.
//!
//! Ranges of a key hold the same rows on both servers, so each range is judged alone, and the sweep can
//! pause. Blocks do not, so only the sums of the whole table can be compared.
//!
//! Two servers may order text differently. Equal sums still prove equal rows, as long as the copy's
//! ranges neither overlap nor leave a gap. But a row may then lie in one range here and in another
//! there, so unequal ranges of text mean something only all together, and at one point.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use super::hashing::Sum;
use super::{Comparer, Pair, Suspects};
use crate::error::Result;
use crate::model::comparison::Bookmark;
use crate::model::range::{self, Range};
use crate::pg::quote;
use crate::source::chunks::{Query, Scan, Session, Stride};

#[derive(Default)]
pub struct Swept {
    pub source: Unproven,
    pub copy: Unproven,
    /// The rows outside those ranges.
    pub equal_rows: u64,
    /// The time was up before the end of the table.
    pub is_partial: bool,
    /// The ranges are of a key that every server orders alike.
    pub is_by_portable_keys: bool,
}

/// The ranges of one side that were not found equal.
#[derive(Default)]
pub struct Unproven {
    pub ranges: Vec<Range>,
    pub rows: u64,
}

impl Unproven {
    fn add(&mut self, range: &Range, sum: Sum) {
        self.ranges.push(range.clone());
        self.rows += sum.rows;
    }
}

impl Comparer<'_> {
    /// Gives `None` if all was equal until the time was up.
    pub(super) fn sweep(
        &mut self,
        pair: &Pair,
        suspects: Option<&Suspects>,
        bookmark: &mut Bookmark,
    ) -> Result<Option<Swept>> {
        let Pair { source, copy, .. } = pair;
        let key_digest = pair.key_digest();
        if bookmark.key_digest != key_digest {
            *bookmark = Bookmark { key_digest, ..Bookmark::default() };
        }
        let by_keys = source.has_key_ranges()
            && source.layout.key_types == copy.layout.key_types
            && (self.source.speaks_utf8() || !source.has_text_key());
        let suspects = suspects.filter(|it| it.key_digest == key_digest).map(|it| &it.ranges[..]);
        let swept = if by_keys { self.sweep_keys(pair, suspects, bookmark)? } else { None };
        let swept = swept.map_or_else(|| self.sweep_whole(pair), Ok)?;
        self.require_unaltered(pair)?;
        Ok(Some(swept).filter(|it| !it.is_partial || !it.source.ranges.is_empty()))
    }

    /// Gives `None` if ranges of the key cannot settle the matter.
    fn sweep_keys(
        &mut self,
        pair: &Pair,
        suspects: Option<&[Range]>,
        bookmark: &mut Bookmark,
    ) -> Result<Option<Swept>> {
        let hashing = self.hashing;
        let is_text = pair.source.has_text_key();
        let start = bookmark.after.clone();
        let is_resumed = start.is_some();
        let mut swept =
            Swept { equal_rows: bookmark.rows, is_by_portable_keys: !is_text, ..Swept::default() };
        self.in_step(
            |source, sums| {
                let send = |source: &mut dyn Session, range: Range| {
                    let started = Instant::now();
                    let sum = source.value_of(hashing.sum(&pair.source, &pair.columns, &range))?;
                    let took = started.elapsed();
                    sums.send((range, sum.parse::<Sum>()?)).map(|()| took)
                };
                if let Some(ranges) = suspects {
                    return ranges.iter().try_for_each(|it| send(source, it.clone()).map(drop));
                }
                let mut stride = Stride::default();
                let mut range = pair.source.next_keys(source, start, stride.0)?;
                loop {
                    stride.adapt(send(source, range.clone())?, 0);
                    if range.is_last() {
                        break;
                    }
                    range = pair.source.next_range(source, Some(&range), stride.0)?;
                }
                if pair.has_nullable_key { send(source, Range::NullKeys).map(drop) } else { Ok(()) }
            },
            |side| {
                while let Some((range, theirs)) = side.next()? {
                    let mut queries = vec![hashing.sum(&pair.copy, &pair.columns, &range)];
                    queries.extend(is_in_order(&pair.copy, &range).filter(|_| is_text));
                    let answers = side.sql.values(&queries)?;
                    let ours: Sum = answers.first().map_or("", String::as_str).parse()?;
                    let is_disordered = answers.get(1).is_some_and(|answer| answer != "true");
                    if is_disordered || (ours != theirs && is_text && is_resumed) {
                        return Ok(None);
                    }
                    side.control.rows.fetch_add(theirs.rows, Relaxed);
                    if ours == theirs {
                        swept.equal_rows += ours.rows;
                    } else {
                        swept.source.add(&range, theirs);
                        swept.copy.add(&range, ours);
                    }
                    let Range::Keys { through: through @ Some(_), .. } = range else { continue };
                    let is_equal = swept.source.ranges.is_empty();
                    if is_equal {
                        bookmark.after = through;
                        bookmark.rows = swept.equal_rows;
                    }
                    let is_time_up =
                        side.control.until.is_some_and(|until| Instant::now() >= until);
                    if is_time_up && (is_equal || !is_text) {
                        return Ok(Some(Swept { is_partial: true, ..swept }));
                    }
                }
                Ok(Some(swept))
            },
        )
    }

    fn sweep_whole(&mut self, pair: &Pair) -> Result<Swept> {
        let (hashing, counter) = (self.hashing, self.control.rows);
        let total = |session: &mut dyn Session, scan: &Scan, each: &dyn Fn(Sum) -> Result<()>| {
            let ranges = scan.all_ranges(session)?;
            let mut total = Sum::default();
            for range in &ranges {
                let sum = session.value_of(hashing.sum(scan, &pair.columns, range))?.parse()?;
                each(sum)?;
                total.add(sum);
            }
            Ok((total, Unproven { ranges, rows: total.rows }))
        };
        let ((theirs, source), (ours, copy)) = self.on_both(
            |session, may_go_on| {
                total(session, &pair.source, &|sum| {
                    counter.fetch_add(sum.rows, Relaxed);
                    may_go_on()
                })
            },
            |session, may_go_on| total(session, &pair.copy, &|_| may_go_on()),
        )?;
        Ok(if theirs == ours {
            Swept { equal_rows: ours.rows, ..Swept::default() }
        } else {
            Swept { source, copy, ..Swept::default() }
        })
    }
}

/// Asks whether the range's bounds rise on this server too. The empty query lends its collations.
fn is_in_order(scan: &Scan, range: &Range) -> Option<Query> {
    let Range::Keys { after: Some(after), through: Some(through) } = range else { return None };
    let columns = quote::identifiers(&scan.key);
    let [after, through] = [after, through].map(|key| range::literals(key));
    Some(scan.select_where(&columns, &Range::All, "false").within(|none| {
        format!(
            "SELECT (({columns}) < ({through}))::pg_catalog.text \
             FROM ({none} UNION ALL SELECT {after}) lower_bound"
        )
    }))
}
