//! Cuts the server's byte stream into frames: protocol messages of a tag, a length and a body.
//!
//! Bytes stay in the buffer until their frame is whole, so a read that times out or is interrupted
//! loses nothing. The buffer grows with the bytes that arrive, never with the length a peer claims.
//! If memory cannot hold a frame, only its start is kept, and the stream goes on after it.
//!
//! `postgres-protocol`'s parser cannot serve here: it reserves whatever length the peer claims.

use super::{Cursor, malformed};
use crate::error::Result;

const HEADER: usize = 5;
/// Postgres cannot build a larger message.
const LARGEST: usize = 1 << 30;
/// How many bytes of buffer are offered to each read.
const READ_SIZE: usize = 128 << 10;
/// Once this much of a frame has arrived, memory is reserved for the whole frame.
const LARGE: usize = 1 << 20;
/// How much is kept of a frame that memory cannot hold: enough to tell its kind and its table.
const KEPT_START: usize = 4096;

#[derive(Debug, PartialEq, Eq)]
pub struct Frame<'a> {
    pub tag: u8,
    pub body: &'a [u8],
    /// How many bytes are missing from the end of `body`, for want of memory.
    pub dropped: usize,
}

/// Given a buffer's capacity and a number of extra bytes, says whether memory allows the growth.
pub type HasRoom = fn(usize, usize) -> bool;

pub struct Frames {
    buffer: Vec<u8>,
    start: usize,
    end: usize,
    has_room: HasRoom,
    /// How many bytes are discarded from the end of the next frame, for lack of memory.
    dropped: usize,
    /// How many of the `dropped` bytes have yet to arrive.
    dropping: usize,
}

impl Frames {
    pub fn new(has_room: HasRoom) -> Self {
        Frames { buffer: Vec::new(), start: 0, end: 0, has_room, dropped: 0, dropping: 0 }
    }

    /// The next whole frame, or `None` if more bytes are needed.
    pub fn pop(&mut self) -> Result<Option<Frame<'_>>> {
        let Some(size) = self.ready_size()? else { return Ok(None) };
        let frame = &self.buffer[self.start..self.start + size];
        self.start += size;
        let dropped = std::mem::take(&mut self.dropped);
        Ok(Some(Frame { tag: frame[0], body: &frame[HEADER..], dropped }))
    }

    /// The tag of the next frame, if all of that frame is here.
    pub fn next_tag(&self) -> Result<Option<u8>> {
        Ok(self.ready_size()?.map(|_| self.buffer[self.start]))
    }

    fn ready_size(&self) -> Result<Option<usize>> {
        Ok(self.claimed_size()?.filter(|&size| size <= self.end - self.start && self.dropping == 0))
    }

    fn claimed_size(&self) -> Result<Option<usize>> {
        let unread = &self.buffer[self.start..self.end];
        let Some(&[_, a, b, c, d]) = unread.first_chunk() else { return Ok(None) };
        let length = u32::from_be_bytes([a, b, c, d]) as usize;
        if !(4..=LARGEST + 4).contains(&length) {
            return Err(malformed(format!("a frame that claims {length} bytes")));
        }
        Ok(Some(length + 1))
    }

    /// The buffer for the next read. Pass the number of bytes that were read to [`Frames::filled`].
    pub fn room(&mut self) -> &mut [u8] {
        self.compact();
        if self.end > LARGE
            && let Ok(Some(size)) = self.claimed_size()
            && size > self.end
        {
            self.reserve_or_cut(size);
        }
        if self.buffer.len() < self.end + READ_SIZE {
            self.buffer.resize(self.end + READ_SIZE, 0);
        }
        &mut self.buffer[self.end..self.end + READ_SIZE]
    }

    pub fn filled(&mut self, count: usize) {
        let dropped = count.min(self.dropping);
        if dropped > 0 {
            self.buffer.copy_within(self.end + dropped..self.end + count, self.end);
            self.dropping -= dropped;
        }
        self.end += count - dropped;
    }

    /// Reserves memory for a frame of `size` bytes, or else cuts the frame short. The buffer must
    /// hold the first part of that frame, and nothing else.
    fn reserve_or_cut(&mut self, size: usize) {
        let capacity = self.buffer.capacity();
        let wanted = size + READ_SIZE;
        let fits = wanted <= capacity
            || (self.has_room)(capacity, wanted - capacity)
                && self.buffer.try_reserve_exact(wanted - self.buffer.len()).is_ok();
        if !fits {
            self.dropped = size - KEPT_START;
            self.dropping = size - self.end;
            self.end = KEPT_START;
            self.buffer[1..HEADER].copy_from_slice(&(KEPT_START as u32 - 1).to_be_bytes());
        }
    }

    /// Gives back the memory that a large frame took.
    pub fn release(&mut self) {
        if self.buffer.len() > 8 * READ_SIZE && self.end - self.start <= READ_SIZE {
            self.compact();
            self.buffer.truncate(2 * READ_SIZE);
            self.buffer.shrink_to_fit();
        }
    }

    fn compact(&mut self) {
        if self.start > 0 {
            self.buffer.copy_within(self.start..self.end, 0);
            self.end -= self.start;
            self.start = 0;
        }
    }
}

/// An ErrorResponse or NoticeResponse.
#[derive(Debug, Default)]
pub struct Report {
    pub sqlstate: String,
    pub message: String,
    pub detail: Option<String>,
    pub hint: Option<String>,
    /// The file of the server's source code that raised the report. No locale changes this name.
    pub file: Option<String>,
}

impl Report {
    pub fn parse(body: &[u8]) -> Result<Self> {
        let mut cursor = Cursor(body);
        let mut report = Report::default();
        loop {
            match cursor.u8()? {
                0 => return Ok(report),
                b'C' => report.sqlstate = cursor.string()?,
                b'M' => report.message = cursor.string()?,
                b'D' => report.detail = Some(cursor.string()?),
                b'H' => report.hint = Some(cursor.string()?),
                b'F' => report.file = Some(cursor.string()?),
                _ => drop(cursor.terminated()?),
            }
        }
    }
}

/// The fields of a DataRow, with null as the empty string.
pub fn data_row(body: &[u8]) -> Result<Vec<String>> {
    let mut cursor = Cursor(body);
    (0..cursor.u16()?)
        .map(|_| match cursor.u32()? {
            u32::MAX => Ok(String::new()),
            length => Ok(String::from_utf8_lossy(cursor.bytes(length as usize)?).into_owned()),
        })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_without_room_loses_its_end_and_the_next_one_is_whole() {
        let frame = |size: usize, byte| {
            [&b"d"[..], &(size as u32 + 4).to_be_bytes(), &vec![byte; size]].concat()
        };
        let stream = [frame(2 << 20, 1), frame(9 << 20, 2), frame(3, 3)].concat();
        let mut frames = Frames::new(|capacity, more| capacity + more < 4 << 20);
        let mut found = Vec::new();
        for piece in stream.chunks(100_003) {
            frames.room()[..piece.len()].copy_from_slice(piece);
            frames.filled(piece.len());
            while let Some(Frame { body, dropped, .. }) = frames.pop().unwrap() {
                assert!(body.iter().all(|byte| *byte == body[0]));
                found.push((body[0], body.len() + dropped, dropped > 0));
            }
        }
        assert_eq!(found, [(1, 2 << 20, false), (2, 9 << 20, true), (3, 3, false)]);
    }
}
