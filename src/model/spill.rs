//! A list of byte records that takes bounded memory, and can be read any number of times.
//!
//! Past a small limit, records go to an unlinked file. A crash leaves nothing behind, and loses
//! nothing: the server still has every transaction that we have not acknowledged.

use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use crate::error::{Error, Result};
use crate::protocol::Cursor;
use crate::runtime::memory;
use crate::runtime::watchdog::watch_disk;

const MEMORY_LIMIT: usize = 1 << 20;

pub struct Spill {
    folder: Arc<Path>,
    /// The file with the earlier records, and its size.
    spilled: Option<(File, u64)>,
    /// The later records, each preceded by its 32-bit length.
    recent: Vec<u8>,
    memory_limit: usize,
}

impl Spill {
    pub fn new(folder: Arc<Path>) -> Self {
        Spill { folder, spilled: None, recent: Vec::new(), memory_limit: MEMORY_LIMIT }
    }

    /// For records that wait beside the stream's own, and should add little to its memory.
    pub fn small(folder: Arc<Path>) -> Self {
        Spill { memory_limit: MEMORY_LIMIT / 8, ..Spill::new(folder) }
    }

    pub fn size(&self) -> u64 {
        self.spilled.as_ref().map_or(0, |(_, size)| *size) + self.recent.len() as u64
    }

    /// Adds one record, given in parts. After an error the spill is of no use.
    pub fn push(&mut self, parts: &[&[u8]]) -> Result<()> {
        let length: usize = parts.iter().map(|part| part.len()).sum();
        let prefix = (length as u32).to_be_bytes();
        if self.recent.len() + length < self.memory_limit {
            self.recent.reserve(prefix.len() + length);
            self.recent.extend_from_slice(&prefix);
            parts.iter().for_each(|part| self.recent.extend_from_slice(part));
            return Ok(());
        }
        self.write_out(&prefix, parts).map_err(|error| {
            Error::disk(format!("spill rows to {}", self.folder.display()), &error)
        })
    }

    fn write_out(&mut self, prefix: &[u8], parts: &[&[u8]]) -> io::Result<()> {
        let watch = watch_disk("writing the spill file");
        let (file, size) = match &mut self.spilled {
            Some(spilled) => spilled,
            none => none.insert((tempfile::tempfile_in(&self.folder)?, 0)),
        };
        let all = [self.recent.as_slice(), prefix].into_iter().chain(parts.iter().copied());
        for piece in all.flat_map(|part| part.chunks(MEMORY_LIMIT)) {
            file.write_all(piece)?;
            *size += piece.len() as u64;
            watch.progress();
        }
        self.recent.clear();
        Ok(())
    }

    pub fn for_each(&self, mut visit: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        if let Some((file, size)) = &self.spilled {
            let unreadable = |error| Error::disk("read the spill file", &error);
            let mut reader = BufReader::with_capacity(64 << 10, SpillReader { file, offset: 0 });
            let mut record = Vec::new();
            let mut left = *size;
            while left > 0 {
                let mut prefix = [0; 4];
                reader.read_exact(&mut prefix).map_err(unreadable)?;
                let length = u32::from_be_bytes(prefix) as usize;
                if !memory::prepare(&mut record, length) {
                    return Err(memory::too_large("a row", length));
                }
                record.resize(length, 0);
                reader.read_exact(&mut record).map_err(unreadable)?;
                left = left.saturating_sub((prefix.len() + record.len()) as u64);
                visit(&record)?;
            }
        }
        let mut cursor = Cursor(&self.recent);
        while !cursor.0.is_empty() {
            visit(cursor.counted()?)?;
        }
        Ok(())
    }
}

/// Keeps its own offset, since routes on different threads may read the file at the same time.
struct SpillReader<'a> {
    file: &'a File,
    offset: u64,
}

impl Read for SpillReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let _watch = watch_disk("reading the spill file");
        let piece = buffer.len().min(MEMORY_LIMIT);
        let count = self.file.read_at(&mut buffer[..piece], self.offset)?;
        self.offset += count as u64;
        Ok(count)
    }
}
