//! Bytes in, messages out. No sockets, files, threads or clock.
//!
//! Every parser borrows from its input, never trusts a length, and answers bad input with an error.

pub mod charset;
pub mod copy_text;
pub mod frame;
pub mod lsn;
pub mod pgoutput;
pub mod replication;
pub mod tuple;

use bytes::Buf;

use crate::error::{Error, Result};
use lsn::Lsn;

/// Reads big-endian fields off the front of a message.
#[derive(Clone)]
pub struct Cursor<'a>(pub &'a [u8]);

impl<'a> Cursor<'a> {
    #[inline]
    pub fn bytes(&mut self, count: usize) -> Result<&'a [u8]> {
        self.0.split_off(..count).ok_or_else(cut_short)
    }

    #[inline]
    pub fn u8(&mut self) -> Result<u8> {
        self.0.try_get_u8().map_err(|_| cut_short())
    }

    #[inline]
    pub fn u16(&mut self) -> Result<u16> {
        self.0.try_get_u16().map_err(|_| cut_short())
    }

    #[inline]
    pub fn u32(&mut self) -> Result<u32> {
        self.0.try_get_u32().map_err(|_| cut_short())
    }

    #[inline]
    pub fn u64(&mut self) -> Result<u64> {
        self.0.try_get_u64().map_err(|_| cut_short())
    }

    pub fn lsn(&mut self) -> Result<Lsn> {
        self.u64().map(Lsn)
    }

    /// A Postgres timestamp, as microseconds since the Unix epoch.
    pub fn time(&mut self) -> Result<i64> {
        Ok((self.u64()? as i64).saturating_add(POSTGRES_EPOCH))
    }

    /// Reads a 32-bit length, and then that many bytes.
    #[inline]
    pub fn counted(&mut self) -> Result<&'a [u8]> {
        let length = self.u32()?;
        self.bytes(length as usize)
    }

    /// Gives the bytes before the next NUL, and skips the NUL.
    pub fn terminated(&mut self) -> Result<&'a [u8]> {
        let length = self.0.iter().position(|&byte| byte == 0).ok_or_else(cut_short)?;
        Ok(&self.bytes(length + 1)?[..length])
    }

    pub fn string(&mut self) -> Result<String> {
        Ok(String::from_utf8_lossy(self.terminated()?).into_owned())
    }
}

/// 2000-01-01, in microseconds since the Unix epoch.
const POSTGRES_EPOCH: i64 = 946_684_800_000_000;

#[cold]
fn cut_short() -> Error {
    malformed("a message that ends too early")
}

#[cold]
pub fn malformed(what: impl std::fmt::Display) -> Error {
    Error::fatal(format!("the server sent {what}"))
        .fix("Check that the address is that of PostgreSQL 14 or later, with no proxy in between")
}

#[cold]
pub fn unexpected(place: &str, tag: u8) -> Error {
    malformed(format!("an unexpected '{}' in {place}", tag.escape_ascii()))
}
