//! A row's values, in pgoutput's TupleData layout.
//!
//! Rows keep this layout from the socket to the sink, even when buffered on disk, so that a value
//! is copied and never re-encoded. A snapshot's rows are converted to this layout.

use super::{Cursor, unexpected};
use crate::error::Result;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cell<'a> {
    Null,
    /// A TOASTed value that Postgres omitted, because the update did not change it.
    Unchanged,
    Text(&'a [u8]),
}

impl Cell<'_> {
    pub fn append_to(self, out: &mut Vec<u8>) {
        self.write(out, |text, out| out.extend_from_slice(text));
    }

    /// Appends the cell. `convert` appends a text's bytes.
    pub fn write(self, out: &mut Vec<u8>, convert: impl FnOnce(&[u8], &mut Vec<u8>)) {
        match self {
            Cell::Null => out.push(b'n'),
            Cell::Unchanged => out.push(b'u'),
            Cell::Text(text) => {
                out.extend(b"t\0\0\0\0");
                let start = out.len();
                convert(text, out);
                let length = (out.len() - start) as u32;
                out[start - 4..start].copy_from_slice(&length.to_be_bytes());
            }
        }
    }
}

/// A row. It is checked when it is parsed, so that reading its cells cannot fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tuple<'a> {
    width: u16,
    cells: &'a [u8],
    has_unchanged: bool,
}

impl<'a> Tuple<'a> {
    pub fn parse(cursor: &mut Cursor<'a>) -> Result<Self> {
        let width = cursor.u16()?;
        let cells = cursor.0;
        let mut has_unchanged = false;
        for _ in 0..width {
            has_unchanged |= matches!(cell(cursor)?, Cell::Unchanged);
        }
        Ok(Tuple { width, cells: &cells[..cells.len() - cursor.0.len()], has_unchanged })
    }

    pub fn has_unchanged(self) -> bool {
        self.has_unchanged
    }

    /// The number of columns.
    pub fn width(self) -> usize {
        self.width.into()
    }

    pub fn cells(self) -> impl Iterator<Item = Cell<'a>> + Clone {
        let mut cursor = Cursor(self.cells);
        (0..self.width).map_while(move |_| cell(&mut cursor).ok())
    }

    /// Appends a tuple of only the cells for which `kept` is true.
    pub fn write_only(self, kept: &[bool], out: &mut Vec<u8>) {
        let cells = self.cells().zip(kept).filter_map(|(cell, kept)| kept.then_some(cell));
        Self::write(cells.clone().count(), cells, out);
    }

    /// Appends a tuple of `width` cells.
    pub fn write(width: usize, cells: impl Iterator<Item = Cell<'a>>, out: &mut Vec<u8>) {
        out.extend_from_slice(&(width as u16).to_be_bytes());
        cells.for_each(|cell| cell.append_to(out));
    }

    /// The two pieces that, written one after the other, parse as this tuple.
    pub fn encoded(self) -> ([u8; 2], &'a [u8]) {
        (self.width.to_be_bytes(), self.cells)
    }
}

#[inline]
fn cell<'a>(cursor: &mut Cursor<'a>) -> Result<Cell<'a>> {
    match cursor.u8()? {
        b't' => Ok(Cell::Text(cursor.counted()?)),
        b'n' => Ok(Cell::Null),
        b'u' => Ok(Cell::Unchanged),
        tag => Err(unexpected("a row", tag)),
    }
}
