//! Reads an event file backwards, to find where its last whole transaction ends.
//!
//! Only the two ends of a line are looked at, so a line of any length costs no memory. A line is
//! ours if its id starts with one of the route's tags (id prefixes). No other whole line is cut.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;

use serde::de::IgnoredAny;

use crate::format::{debezium, json};
use crate::model::id::{Id, Tag};
use crate::runtime::watchdog::watch_disk;

const BLOCK: u64 = 64 << 10;

/// How the lines of one format start and end.
struct LineShape {
    start: &'static [u8],
    /// The shape of the id text after `start`, where `x` stands for any hexadecimal digit.
    pattern: &'static [u8],
    /// Parses the event's id from the bytes after `start`.
    id: fn(&[u8]) -> Option<Id>,
    /// How the line of a transaction's last event ends. Other events end in `end_of_other`.
    end_of_last: &'static [u8],
    end_of_other: &'static [u8],
}

/// A file may hold lines of both shapes, if `--format` was changed.
const SHAPES: [LineShape; 2] = [
    LineShape {
        start: json::START,
        pattern: b"xxxxxxxx-xxxxxxxxxxxxxxxx-",
        id: |text| Id::parse(text.get(..Id::WIDTH)?),
        end_of_last: json::END_OF_LAST,
        end_of_other: json::END_OF_OTHER,
    },
    LineShape {
        start: debezium::START,
        pattern: b"xxxxxxxx",
        id: |text| debezium::parse_head(text).map(|(id, _)| id),
        end_of_last: debezium::END_OF_LAST,
        end_of_other: debezium::END_OF_OTHER,
    },
];

/// How many bytes are read at each end of a line: enough for either format's id and ending.
const END: u64 = debezium::HEAD as u64;

enum Line {
    /// The beginning of an event, with no newline.
    Torn,
    Event {
        id: Id,
        last: bool,
    },
    Foreign,
}

/// How a file ends, counting only the lines that have one of the given tags.
pub struct Tail {
    /// The last event of the last whole transaction.
    pub whole: Option<Id>,
    /// The latest event after `whole`.
    pub unfinished: Option<Id>,
    /// The latest event that [`Tail::cut`] leaves. It is later than `whole` where other lines
    /// follow an unfinished transaction.
    pub kept: Option<Id>,
    /// The file's length after [`Tail::cut`].
    keep: u64,
    length: u64,
}

impl Tail {
    pub fn read(file: &File, tags: &[Tag]) -> io::Result<Self> {
        let length = file.metadata()?.len();
        let mut reader = Backwards { file, offset: length, block: Vec::new() };
        let mut tail = Tail { whole: None, unfinished: None, kept: None, keep: length, length };
        let mut end = length;
        while end > 0 && tail.whole.is_none() {
            let start = reader.start_of_line(end)?;
            match reader.classify(start, end, tags)? {
                Line::Event { id, last: true } => {
                    tail.whole = Some(id);
                    tail.kept.get_or_insert(id);
                }
                Line::Event { id, last: false } => {
                    tail.unfinished.get_or_insert(id);
                    if tail.keep == end {
                        tail.keep = start;
                    } else {
                        tail.kept.get_or_insert(id);
                    }
                }
                Line::Torn => tail.keep = start,
                Line::Foreign => {}
            }
            end = start;
        }
        Ok(tail)
    }

    /// Cuts an unfinished transaction off the end of the file that was read.
    pub fn cut(&self, file: &File) -> io::Result<()> {
        let _watch = watch_disk("cutting the event file");
        if self.keep < self.length {
            let bytes = self.length - self.keep;
            log::info!("cutting {bytes} bytes of an unfinished transaction off the event file");
            file.set_len(self.keep)?;
        }
        // The lines that stay may have been written by a process that died before its sync.
        file.sync_data()
    }
}

impl LineShape {
    /// Whether a last line with no newline was torn by a crash. Under another tag, such as a
    /// replay's, a line that lacks only its newline is whole.
    fn is_torn(&self, head: &[u8], tail: &[u8], tags: &[Tag]) -> bool {
        let (start, rest) = head.split_at(head.len().min(self.start.len()));
        let fits = |(expected, byte): (&u8, &u8)| match expected {
            b'x' => byte.is_ascii_hexdigit(),
            _ => expected == byte,
        };
        let is_ours = tags.iter().any(|tag| rest.starts_with(format!("{:08x}", tag.0).as_bytes()));
        let is_whole = tail.ends_with(self.end_of_last) || tail.ends_with(self.end_of_other);
        self.start.starts_with(start)
            && self.pattern.iter().zip(rest).all(fits)
            && (is_ours || !is_whole)
    }
}

/// The id of the event in a line of either format.
pub fn id_of(line: &[u8]) -> Option<Id> {
    let head = &line[..line.len().min(END as usize)];
    SHAPES.iter().find_map(|shape| (shape.id)(head.strip_prefix(shape.start)?))
}

/// The `seq` of each whole line in the same transaction as `event`, in descending order. The search
/// stops at an earlier transaction with the same tag.
pub fn seqs_in_transaction(file: &File, event: Id) -> io::Result<Vec<u64>> {
    let mut end = file.metadata()?.len();
    let mut reader = Backwards { file, offset: end, block: Vec::new() };
    let mut seqs = Vec::new();
    while end > 0 {
        let start = reader.start_of_line(end)?;
        match id_of(&reader.read(start, end.min(start + END))?).filter(|id| id.tag == event.tag) {
            Some(id) if id.mark.lsn < event.mark.lsn => break,
            Some(id) if id.mark.lsn == event.mark.lsn => {
                let is_whole = serde_json::from_slice::<IgnoredAny>(&reader.read(start, end)?);
                seqs.extend(is_whole.ok().map(|_| id.mark.seq));
            }
            _ => {}
        }
        end = start;
    }
    seqs.sort_unstable_by(|a, b| b.cmp(a));
    Ok(seqs)
}

/// Adds a newline to a last line that another program left open, so that the next line is not
/// joined to it. Gives the file's length.
pub fn ensure_final_newline(mut file: &File) -> io::Result<u64> {
    let _watch = watch_disk("writing to a file");
    let length = file.metadata()?.len();
    let mut last = [b'\n'];
    if length > 0 {
        file.read_exact_at(&mut last, length - 1)?;
    }
    if last == [b'\n'] { Ok(length) } else { file.write_all(b"\n").map(|()| length + 1) }
}

struct Backwards<'a> {
    file: &'a File,
    /// The file offset at which `block` starts.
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
            self.block = self.read(start, self.offset)?;
            self.offset = start;
        }
    }

    fn classify(&self, start: u64, end: u64, tags: &[Tag]) -> io::Result<Line> {
        let head = self.read(start, end.min(start + END))?;
        let tail = self.read(start.max(end.saturating_sub(END)), end)?;
        let Some(tail) = tail.strip_suffix(b"\n") else {
            let is_torn = SHAPES.iter().any(|shape| shape.is_torn(&head, &tail, tags));
            return Ok(if is_torn { Line::Torn } else { Line::Foreign });
        };
        let event = |shape: &LineShape| {
            let id = (shape.id)(head.strip_prefix(shape.start)?)?;
            let last = tail.ends_with(shape.end_of_last);
            let is_ours = tags.contains(&id.tag) && (last || tail.ends_with(shape.end_of_other));
            is_ours.then_some(Line::Event { id, last })
        };
        Ok(SHAPES.iter().find_map(event).unwrap_or(Line::Foreign))
    }

    fn read(&self, start: u64, end: u64) -> io::Result<Vec<u8>> {
        let within = |offset: u64| offset.checked_sub(self.offset).map(|at| at as usize);
        let cached = within(start).zip(within(end)).and_then(|(from, to)| self.block.get(from..to));
        if let Some(bytes) = cached {
            return Ok(bytes.to_vec());
        }
        let _watch = watch_disk("reading the event file");
        let mut bytes = vec![0; (end - start) as usize];
        self.file.read_exact_at(&mut bytes, start)?;
        Ok(bytes)
    }
}
