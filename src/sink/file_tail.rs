//! Reads an event file backwards, to find where its last whole transaction ends.
//!
//! Only the two ends of a line are looked at, so a line of any length costs no memory. A line is
//! ours if it starts with an id that has our tag; nothing else is ever cut.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;

use crate::format::json::{END_OF_LAST, END_OF_OTHER, START};
use crate::id::{Id, Mark, Tag};
use crate::lsn::Lsn;
use crate::watchdog::watch_disk;

const BLOCK: u64 = 64 << 10;

enum Line {
    /// Ours, or the beginning of ours, with no newline.
    Torn,
    Event {
        lsn: Lsn,
        last: bool,
    },
    Foreign,
}

/// Cuts an unfinished transaction off the tail, and gives the position of the last whole one.
pub fn mend(file: &File, tag: Tag) -> io::Result<Option<Lsn>> {
    let length = file.metadata()?.len();
    let mut reader = Backwards { file, offset: length, block: Vec::new() };
    let (mut end, mut keep, mut held) = (length, length, None);
    while end > 0 && held.is_none() {
        let start = reader.start_of_line(end)?;
        match reader.classify(start, end, tag)? {
            Line::Event { lsn, last: true } => held = Some(lsn),
            Line::Torn | Line::Event { last: false, .. } if keep == end => keep = start,
            Line::Torn | Line::Event { .. } | Line::Foreign => {}
        }
        end = start;
    }
    let _watch = watch_disk("cutting the event file");
    if keep < length {
        log::info!(
            "cutting {} bytes of an unfinished transaction off the event file",
            length - keep
        );
        file.set_len(keep)?;
    }
    // What we found may have been written by a process that died before its sync.
    file.sync_data()?;
    Ok(held)
}

/// Ends a last line that someone else left open, so that ours is not joined to it. Gives the
/// file's length.
pub fn end_line(mut file: &File) -> io::Result<u64> {
    let _watch = watch_disk("writing to a file");
    let (length, mut last) = (file.metadata()?.len(), [b'\n']);
    if length > 0 {
        file.read_exact_at(&mut last, length - 1)?;
    }
    if last == [b'\n'] { Ok(length) } else { file.write_all(b"\n").map(|()| length + 1) }
}

struct Backwards<'a> {
    file: &'a File,
    /// Where `block` starts.
    offset: u64,
    block: Vec<u8>,
}

impl Backwards<'_> {
    fn start_of_line(&mut self, end: u64) -> io::Result<u64> {
        loop {
            let before = (end - 1).saturating_sub(self.offset).min(self.block.len() as u64);
            if let Some(at) = self.block[..before as usize].iter().rposition(|&byte| byte == b'\n')
            {
                return Ok(self.offset + at as u64 + 1);
            }
            if self.offset == 0 {
                return Ok(0);
            }
            let start = self.offset.saturating_sub(BLOCK);
            (self.block, self.offset) = (self.read(start, self.offset)?, start);
        }
    }

    fn classify(&self, start: u64, end: u64, tag: Tag) -> io::Result<Line> {
        let head = self.read(start, end.min(start + (START.len() + Id::WIDTH) as u64))?;
        let tail = self.read(start.max(end.saturating_sub(END_OF_OTHER.len() as u64 + 1)), end)?;
        let Some(tail) = tail.strip_suffix(b"\n") else {
            let any_id = Id { tag, mark: Mark { lsn: Lsn(0), seq: 0 } }.text();
            let ours = START.iter().chain(&any_id[..9]).zip(&head).all(|(a, b)| a == b);
            return Ok(if ours { Line::Torn } else { Line::Foreign });
        };
        let last = tail.ends_with(END_OF_LAST);
        Ok(match head.strip_prefix(START).and_then(Id::parse) {
            Some(id) if id.tag == tag && (last || tail.ends_with(END_OF_OTHER)) => {
                Line::Event { lsn: id.mark.lsn, last }
            }
            _ => Line::Foreign,
        })
    }

    fn read(&self, start: u64, end: u64) -> io::Result<Vec<u8>> {
        let within = |offset: u64| offset.checked_sub(self.offset).map(|at| at as usize);
        let cached = within(start).zip(within(end)).and_then(|(from, to)| self.block.get(from..to));
        if let Some(bytes) = cached {
            return Ok(bytes.to_vec());
        }
        let (mut bytes, _watch) =
            (vec![0; (end - start) as usize], watch_disk("reading the event file"));
        self.file.read_exact_at(&mut bytes, start)?;
        Ok(bytes)
    }
}
