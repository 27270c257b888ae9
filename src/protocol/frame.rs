//! Cuts the server's byte stream into frames.
//!
//! Bytes stay in the buffer until their frame is whole, so a read that times out or is interrupted
//! loses nothing. The buffer grows with the bytes that arrive, never with the length a peer claims.

use super::{Cursor, malformed};
use crate::error::Result;

const HEADER: usize = 5;
/// Postgres cannot build a larger message.
const LARGEST: usize = 1 << 30;
/// The room offered to each read.
const READ: usize = 128 << 10;

#[derive(Debug, PartialEq, Eq)]
pub struct Frame<'a> {
    pub tag: u8,
    pub body: &'a [u8],
}

#[derive(Default)]
pub struct Frames {
    buffer: Vec<u8>,
    start: usize,
    end: usize,
}

impl Frames {
    /// The next whole frame, or `None` if more bytes are needed.
    pub fn pop(&mut self) -> Result<Option<Frame<'_>>> {
        let Some(size) = self.ready()? else { return Ok(None) };
        let frame = &self.buffer[self.start..self.start + size];
        self.start += size;
        Ok(Some(Frame { tag: frame[0], body: &frame[HEADER..] }))
    }

    /// The tag of the next frame, if all of that frame is here.
    pub fn next_tag(&self) -> Result<Option<u8>> {
        Ok(self.ready()?.map(|_| self.buffer[self.start]))
    }

    /// The size of the next frame, if all of it is here.
    fn ready(&self) -> Result<Option<usize>> {
        let unread = &self.buffer[self.start..self.end];
        let Some(&[_, a, b, c, d]) = unread.first_chunk() else { return Ok(None) };
        let length = u32::from_be_bytes([a, b, c, d]) as usize;
        if !(4..=LARGEST + 4).contains(&length) {
            return Err(malformed(format!("a frame that claims {length} bytes")));
        }
        Ok((unread.len() > length).then_some(length + 1))
    }

    /// Room for the next read. Report what it brought to [`Frames::filled`].
    pub fn room(&mut self) -> &mut [u8] {
        self.compact();
        if self.buffer.len() < self.end + READ {
            self.buffer.resize(self.end + READ, 0);
        }
        &mut self.buffer[self.end..self.end + READ]
    }

    pub fn filled(&mut self, count: usize) {
        self.end += count;
    }

    /// Gives back the memory that a large frame took.
    pub fn release(&mut self) {
        if self.buffer.len() > 8 * READ && self.end - self.start <= READ {
            self.compact();
            self.buffer.truncate(2 * READ);
            self.buffer.shrink_to_fit();
        }
    }

    fn compact(&mut self) {
        if self.start > 0 {
            self.buffer.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
        }
    }
}

/// An ErrorResponse or NoticeResponse.
#[derive(Debug, Default)]
pub struct Report {
    pub sqlstate: String,
    pub message: String,
    pub detail: Option<String>,
}

impl Report {
    pub fn parse(body: &[u8]) -> Result<Self> {
        let (mut cursor, mut report) = (Cursor(body), Report::default());
        loop {
            match cursor.u8()? {
                0 => return Ok(report),
                b'C' => report.sqlstate = cursor.string()?,
                b'M' => report.message = cursor.string()?,
                b'D' => report.detail = Some(cursor.string()?),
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
