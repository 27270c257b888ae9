//! Compares a table of the copy with a snapshot of its source, and if asked, writes what differs.
//!
//! | step | on each server, both at once | leaves |
//! |---|---|---|
//! | [`sweep`] | sums the hashes of each chunk's rows | the chunks that may differ |
//! | [`narrow`] | sums those by buckets, and lists the hashes in the buckets that differ | the rows that differ |
//! | [`mend`] | deletes the copy's, and copies the source's | an equal table |
//!
//! The caller keeps both sides still: the source by its snapshot, and the copy by a snapshot or by
//! leaving the table behind. Memory is flat, and no row that is equal leaves its server.

mod hashing;
mod mend;
mod narrow;
mod sorter;
mod sweep;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use super::table::TargetTable;
use crate::error::{Error, Kind, Result};
use crate::model::comparison::{Bookmark, Comparison};
use crate::model::definition::Definition;
use crate::model::range::Range;
use crate::pg::client::Client;
use crate::runtime::ahead::{self, Inlet, Outlet};
use crate::runtime::digest::digest;
use crate::source::chunks::{self, Scan, Session};
use crate::source::rows::Rows;
use hashing::{Hashing, Sum};
pub use mend::Mending;

/// One table on both servers.
pub struct Pair {
    pub source: Scan,
    pub copy: Scan,
    /// The columns that are compared.
    columns: Vec<String>,
    /// The copy may hold a row whose key is null.
    has_nullable_key: bool,
}

/// The ranges of a key outside which a table was equal. They stay the same at a later point.
pub struct Suspects {
    key_digest: u64,
    ranges: Vec<Range>,
}

/// How a caller watches a comparison, and ends it.
#[derive(Clone, Copy)]
pub struct Control<'a> {
    /// Comes between chunks, and fails if the work is to end.
    pub may_go_on: &'a dyn Fn() -> Result<()>,
    /// Counts the source's rows as they are first read.
    pub rows: &'a AtomicU64,
    /// After this, a table that can go on at a later point is left at its bookmark.
    pub until: Option<Instant>,
}

pub struct Comparer<'a> {
    source: &'a mut Rows,
    pub copy: &'a mut Client,
    hashing: Hashing,
    control: Control<'a>,
}

impl Pair {
    /// Only the source's columns count, unless they are left out.
    pub fn new(table: &Definition, copy: &TargetTable, is_left_out: impl Fn(&str) -> bool) -> Self {
        let names = table.columns.iter().map(|column| column.name.clone());
        let columns = Vec::from_iter(names.filter(|name| !is_left_out(name)));
        let mut source = Scan::published(table, None);
        if !source.key.iter().all(|name| columns.contains(name)) {
            source.key.clear();
        }
        let is_nullable = |name: &String| copy.column(name).is_some_and(|own| !own.not_null);
        Pair {
            has_nullable_key: source.key.iter().any(is_nullable),
            copy: Scan::new(copy.oid, &copy.name, copy.partitioned, source.key.clone()),
            source,
            columns,
        }
    }

    /// Also compares these columns, which the stream does not carry.
    pub fn including<'a>(mut self, columns: impl Iterator<Item = &'a String>) -> Self {
        let unpublished =
            Vec::from_iter(columns.filter(|name| !self.columns.contains(name)).cloned());
        self.columns.extend(unpublished);
        self
    }

    /// Of the larger side.
    pub fn bytes(&self) -> u64 {
        self.source.layout.bytes.max(self.copy.layout.bytes)
    }

    /// The columns that name a row. With no key, that takes all of them.
    fn key(&self) -> &[String] {
        if self.source.key.is_empty() { &self.columns } else { &self.source.key }
    }

    fn key_digest(&self) -> u64 {
        let Scan { oid, key, layout, .. } = &self.source;
        digest(format!("{oid} {key:?} {:?}", layout.key_types))
    }
}

impl<'a> Comparer<'a> {
    pub fn new(source: &'a mut Rows, copy: &'a mut Client, control: Control<'a>) -> Result<Self> {
        Ok(Comparer { hashing: Hashing::agree(source, copy)?, source, copy, control })
    }

    /// Comes before all other work on these tables.
    pub fn measure<'p>(&mut self, pairs: impl Iterator<Item = &'p mut Pair>) -> Result<()> {
        let (theirs, ours): (Vec<_>, Vec<_>) =
            pairs.map(|it| (&mut it.source, &mut it.copy)).unzip();
        chunks::measure(self.source, theirs.into_iter())?;
        chunks::measure(self.copy, ours.into_iter())
    }

    /// For small tables, which share their round trips: the number of rows of each that is equal.
    pub fn equal_among(&mut self, pairs: &[&Pair]) -> Result<Vec<Option<u64>>> {
        let hashing = self.hashing;
        let sums = |session: &mut dyn Session, side: fn(&Pair) -> &Scan| {
            let sum = |pair: &&Pair| hashing.sum(side(pair), &pair.columns, &Range::All);
            let sums = session.values(&Vec::from_iter(pairs.iter().map(sum)))?;
            let altered =
                chunks::altered(session, &Vec::from_iter(pairs.iter().map(|it| side(it))))?;
            let known = |(sum, is_altered): (&String, bool)| {
                sum.parse::<Sum>().ok().filter(|_| !is_altered)
            };
            Ok(Vec::from_iter(sums.iter().zip(altered).map(known)))
        };
        let (theirs, ours) = self.on_both(
            |source, _| sums(source, |pair| &pair.source),
            |copy, _| sums(copy, |pair| &pair.copy),
        )?;
        let equal = theirs.into_iter().zip(ours).map(|(a, b)| Some(a.filter(|_| a == b)?.rows));
        let equal = Vec::from_iter(equal);
        self.control.rows.fetch_add(equal.iter().flatten().sum(), Relaxed);
        Ok(equal)
    }

    /// Goes on from `bookmark`, or with `suspects`, looks only there. Gives `None` if the time was up
    /// first, and fails with `Busy` if the table has been altered.
    pub fn compare(
        &mut self,
        pair: &Pair,
        suspects: Option<&Suspects>,
        bookmark: &mut Bookmark,
    ) -> Result<Option<(Comparison, Option<Suspects>)>> {
        let Some(swept) = self.sweep(pair, suspects, bookmark)? else { return Ok(None) };
        let comparison = self.narrow(pair, &swept, |_| Ok(()))?;
        let suspects = Suspects { key_digest: pair.key_digest(), ranges: swept.source.ranges };
        Ok(Some((comparison, swept.is_by_portable_keys.then_some(suspects))))
    }

    fn require_unaltered(&mut self, pair: &Pair) -> Result<()> {
        chunks::require_unaltered(self.source, &[&pair.source])?;
        chunks::require_unaltered(self.copy, &[&pair.copy])
    }

    /// Has the source work one item ahead of the copy.
    fn in_step<T: Send, R>(
        &mut self,
        on_source: impl FnOnce(&mut Rows, &Outlet<'_, T>) -> Result<()> + Send,
        on_copy: impl FnOnce(&mut CopySide<'_, T>) -> Result<R>,
    ) -> Result<R> {
        let Comparer { source, copy, control, .. } = self;
        ahead::run(
            |outlet| on_source(source, outlet),
            |inlet| {
                let outcome = on_copy(&mut CopySide { sql: copy, inlet, control: *control });
                // The stream may need this very connection, and the source may take long to end.
                if outcome.as_ref().is_err_and(|error| error.kind() == Kind::Busy) {
                    copy.roll_back();
                }
                outcome
            },
        )
    }

    /// Has both servers work at once. Each gets a function to call between two chunks.
    fn on_both<T: Send>(
        &mut self,
        on_source: impl FnOnce(&mut dyn Session, &dyn Fn() -> Result<()>) -> Result<T> + Send,
        on_copy: impl FnOnce(&mut dyn Session, &dyn Fn() -> Result<()>) -> Result<T>,
    ) -> Result<(T, T)> {
        self.in_step(
            |source, outlet| outlet.send(on_source(source, &|| outlet.check())?),
            |side| {
                let ours = on_copy(side.sql, side.control.may_go_on)?;
                Ok((side.next()?.ok_or_else(Error::stopped)?, ours))
            },
        )
    }
}

/// The copy's part in [`Comparer::in_step`].
struct CopySide<'a, T> {
    sql: &'a mut Client,
    inlet: &'a Inlet<T>,
    control: Control<'a>,
}

impl<T> CopySide<'_, T> {
    /// The source's next item.
    fn next(&mut self) -> Result<Option<T>> {
        let may_go_on = self.control.may_go_on;
        may_go_on()?;
        self.inlet.next(|| may_go_on().and_then(|()| self.sql.keep_alive()))
    }
}
