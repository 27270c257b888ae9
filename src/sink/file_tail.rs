//! Reads an event file backwards, to find where its last whole transaction ends.
//!
//! Only the two ends of a line are looked at, so a line of any length costs no memory. A line is
//! ours if it starts with our tag, in either format; nothing else is ever cut.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;

use crate::format::{debezium, json};
use crate::id::{Id, Mark, Tag};
use crate::watchdog::watch_disk;

const BLOCK: u64 = 64 << 10;

/// How the lines of one format start and end.
struct Form {
    start: &'static [u8],
    /// Reads what follows `start`, which opens with the tag.
    id: fn(&[u8]) -> Option<Id>,
    end_of_last: &'static [u8],
    end_of_other: &'static [u8],
}

/// A file may hold both, if `--format` was changed.
const FORMS: [Form; 2] = [
    Form {
        start: json::START,
        id: |text| Id::parse(text.get(..Id::WIDTH)?),
        end_of_last: json::END_OF_LAST,
        end_of_other: json::END_OF_OTHER,
    },
    Form {
        start: debezium::START,
        id: debezium::id_of,
        end_of_last: debezium::END_OF_LAST,
        end_of_other: debezium::END_OF_OTHER,
    },
];

/// So much of each end of a line holds all that either form puts there.
const END: u64 = debezium::HEAD as u64;

enum Line {
    /// Ours, or the beginning of ours, with no newline.
    Torn,
    Event {
        mark: Mark,
        last: bool,
    },
    Foreign,
}

/// The lines that follow the event at `held`.
pub fn after(held: Mark, mut lines: &[u8]) -> &[u8] {
    let id = |line: &[u8]| FORMS.iter().find_map(|form| (form.id)(line.strip_prefix(form.start)?));
    while let Some(line) = lines.split_inclusive(|&byte| byte == b'\n').next()
        && id(line).is_some_and(|id| id.mark <= held)
    {
        lines = &lines[line.len()..];
    }
    lines
}

/// Cuts an unfinished transaction off the tail, and gives the end of the last whole one.
pub fn mend(file: &File, tag: Tag) -> io::Result<Option<Mark>> {
    let length = file.metadata()?.len();
    let mut reader = Backwards { file, offset: length, block: Vec::new() };
    let (mut end, mut keep, mut held) = (length, length, None);
    while end > 0 && held.is_none() {
        let start = reader.start_of_line(end)?;
        match reader.classify(start, end, tag)? {
            Line::Event { mark, last: true } => held = Some(mark),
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
        let head = self.read(start, end.min(start + END))?;
        let tail = self.read(start.max(end.saturating_sub(END)), end)?;
        let Some(tail) = tail.strip_suffix(b"\n") else {
            let tag = format!("{:08x}", tag.0);
            let is_ours = |form: &Form| {
                form.start.iter().chain(tag.as_bytes()).zip(&head).all(|(a, b)| a == b)
            };
            return Ok(if FORMS.iter().any(is_ours) { Line::Torn } else { Line::Foreign });
        };
        let event = |form: &Form| {
            let id = (form.id)(head.strip_prefix(form.start)?)?;
            let last = tail.ends_with(form.end_of_last);
            let is_ours = id.tag == tag && (last || tail.ends_with(form.end_of_other));
            is_ours.then_some(Line::Event { mark: id.mark, last })
        };
        Ok(FORMS.iter().find_map(event).unwrap_or(Line::Foreign))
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
