//! Sorts any number of small entries in flat memory: sorted runs go to an unlinked file, and are merged.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use crate::error::{Error, Result};
use crate::runtime::watchdog::watch_disk;

pub type Entry = [u64; 4];

const ENTRY_BYTES: usize = size_of::<Entry>();
/// The entries in a run, and in one read of a run.
const RUN: usize = 1 << 15;
const READ: usize = 1 << 6;

pub struct Sorter {
    folder: Arc<Path>,
    file: Option<File>,
    /// How many runs the file holds.
    runs: usize,
    recent: Vec<Entry>,
}

/// The entries, least first.
pub struct Sorted {
    file: Option<File>,
    /// For each run, the entries that are in memory, greatest first, and those still in the file.
    runs: Vec<(Vec<Entry>, Range<usize>)>,
    /// The least entry that is left of each run.
    heads: BinaryHeap<Reverse<(Entry, usize)>>,
}

impl Sorter {
    pub fn new(folder: Arc<Path>) -> Self {
        Sorter { folder, file: None, runs: 0, recent: Vec::new() }
    }

    pub fn push(&mut self, entry: Entry) -> Result<()> {
        self.recent.push(entry);
        if self.recent.len() < RUN {
            return Ok(());
        }
        self.write_run().map_err(|error| {
            Error::disk(format!("sort hashes in {}", self.folder.display()), &error)
        })
    }

    fn write_run(&mut self) -> io::Result<()> {
        let _watch = watch_disk("writing sorted hashes");
        self.recent.sort_unstable();
        let bytes = Vec::from_iter(self.recent.drain(..).flatten().flat_map(u64::to_ne_bytes));
        let file = match &mut self.file {
            Some(file) => file,
            none => none.insert(tempfile::tempfile_in(&self.folder)?),
        };
        self.runs += 1;
        file.write_all(&bytes)
    }

    pub fn finish(mut self) -> Result<Sorted> {
        self.recent.sort_unstable_by_key(|entry| Reverse(*entry));
        let written = (0..self.runs).map(|run| (Vec::new(), run * RUN..(run + 1) * RUN));
        let runs = written.chain([(self.recent, 0..0)]).collect();
        let mut sorted = Sorted { file: self.file, runs, heads: BinaryHeap::new() };
        (0..=self.runs).try_for_each(|run| sorted.advance(run))?;
        Ok(sorted)
    }
}

impl Sorted {
    pub fn peek(&self) -> Option<Entry> {
        self.heads.peek().map(|Reverse((entry, _))| *entry)
    }

    pub fn pop(&mut self) -> Result<Option<Entry>> {
        let Some(Reverse((entry, run))) = self.heads.pop() else { return Ok(None) };
        self.advance(run).map(|()| Some(entry))
    }

    /// The next entries, at most `most`, as long as their first number is the same.
    pub fn pop_group(&mut self, most: usize) -> Result<Option<(u64, Vec<Entry>)>> {
        let Some([group, ..]) = self.peek() else { return Ok(None) };
        let mut entries = Vec::new();
        while entries.len() < most && self.peek().is_some_and(|[first, ..]| first == group) {
            entries.extend(self.pop()?);
        }
        Ok(Some((group, entries)))
    }

    fn advance(&mut self, run: usize) -> Result<()> {
        let (held, unread) = &mut self.runs[run];
        if let Some(file) =
            self.file.as_ref().filter(|_| held.is_empty() && unread.start < unread.end)
        {
            let _watch = watch_disk("reading sorted hashes");
            let mut bytes = [0; READ * ENTRY_BYTES];
            let read = file.read_exact_at(&mut bytes, (unread.start * ENTRY_BYTES) as u64);
            read.map_err(|error| Error::disk("read sorted hashes", &error))?;
            unread.start += READ;
            let numbers =
                Vec::from_iter(bytes.as_chunks().0.iter().copied().map(u64::from_ne_bytes));
            held.extend(numbers.as_chunks().0.iter().rev());
        }
        self.heads.extend(held.pop().map(|entry| Reverse((entry, run))));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn entries_come_back_in_order_from_several_runs() {
        let entry = |number: u64| [number.wrapping_mul(0x9E37_79B9_7F4A_7C15) % 1000, number, 0, 7];
        let mut entries = Vec::from_iter((0..RUN as u64 * 2 + 5).map(entry));
        let mut sorter = Sorter::new(std::env::temp_dir().into());
        entries.iter().for_each(|entry| sorter.push(*entry).unwrap());
        let mut sorted = sorter.finish().unwrap();
        entries.sort_unstable();
        assert!(std::iter::from_fn(|| sorted.pop().unwrap()).eq(entries));
    }
}
