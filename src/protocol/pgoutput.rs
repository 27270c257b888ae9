//! pgoutput, protocol version 1, with text values.
//!
//! This module only turns bytes into structs; `source::assembler` gives them meaning.

use super::lsn::Lsn;
use super::tuple::Tuple;
use super::{Cursor, malformed, unexpected};
use crate::error::Result;

pub type Oid = u32;

/// Postgres's `FirstNormalObjectId`. The types below it come with Postgres.
pub const FIRST_USER_OID: Oid = 16384;

#[derive(Debug, PartialEq, Eq)]
pub enum Message<'a> {
    /// `commit_lsn` is where the commit record starts. It is never a position to acknowledge.
    Begin { commit_lsn: Lsn, committed_at: i64, xid: u32 },
    /// `end_lsn` is where the commit record ends: the position of the transaction.
    Commit { end_lsn: Lsn, committed_at: i64 },
    /// Follows the Begin of a transaction that was replicated from another server.
    Origin { commit_lsn: Lsn, name: &'a [u8] },
    /// Describes a table before its first change on this connection, and again after DDL.
    Relation(Relation),
    /// Names a type that is not built in; for a domain, it names the base type.
    Type { oid: Oid, schema: String, name: String },
    /// `relation` is the OID from an earlier Relation message, here and below.
    Insert { relation: Oid, new: Tuple<'a> },
    /// Has `old` under REPLICA IDENTITY FULL, or if the key changed or is stored out of line.
    Update { relation: Oid, old: Option<Old<'a>>, new: Tuple<'a> },
    /// `old` holds the replica identity of the deleted row.
    Delete { relation: Oid, old: Old<'a> },
    /// Lists every published table that one statement truncated.
    Truncate { relations: Vec<Oid> },
    /// From `pg_logical_emit_message`.
    Emitted { transactional: bool, prefix: &'a [u8], content: &'a [u8] },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Old<'a> {
    pub tuple: Tuple<'a>,
    /// Whether the row has every column. If not, the columns outside the identity are sent as null.
    pub whole: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Relation {
    pub oid: Oid,
    pub schema: String,
    pub name: String,
    pub identity_full: bool,
    pub attributes: Vec<Attribute>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Attribute {
    pub name: String,
    pub identity: bool,
    pub type_oid: Oid,
    pub type_modifier: i32,
}

impl<'a> Message<'a> {
    pub fn parse(payload: &'a [u8]) -> Result<Self> {
        let cursor = &mut Cursor(payload);
        let message = match cursor.u8()? {
            b'B' => Message::Begin {
                commit_lsn: cursor.lsn()?,
                committed_at: cursor.time()?,
                xid: cursor.u32()?,
            },
            b'C' => {
                let _flags = cursor.u8()?;
                let _commit_lsn = cursor.lsn()?;
                Message::Commit { end_lsn: cursor.lsn()?, committed_at: cursor.time()? }
            }
            b'O' => Message::Origin { commit_lsn: cursor.lsn()?, name: cursor.terminated()? },
            b'R' => Message::Relation(relation(cursor)?),
            b'Y' => Message::Type {
                oid: cursor.u32()?,
                schema: schema(cursor)?,
                name: cursor.string()?,
            },
            b'I' => Message::Insert { relation: cursor.u32()?, new: new_row(cursor)? },
            b'U' => {
                let relation = cursor.u32()?;
                let old = if cursor.0.starts_with(b"N") { None } else { Some(old_row(cursor)?) };
                Message::Update { relation, old, new: new_row(cursor)? }
            }
            b'D' => Message::Delete { relation: cursor.u32()?, old: old_row(cursor)? },
            b'T' => {
                let count = cursor.u32()?;
                let _options = cursor.u8()?;
                let relations = (0..count).map(|_| cursor.u32()).collect::<Result<_>>()?;
                Message::Truncate { relations }
            }
            b'M' => {
                let transactional = cursor.u8()? & 1 == 1;
                let _lsn = cursor.lsn()?;
                let prefix = cursor.terminated()?;
                let content = cursor.counted()?;
                Message::Emitted { transactional, prefix, content }
            }
            tag => return Err(unexpected("pgoutput", tag)),
        };
        if !cursor.0.is_empty() {
            return Err(malformed("a pgoutput message with bytes left over"));
        }
        Ok(message)
    }
}

/// What a message is about, as far as its first bytes tell.
pub enum MessageSubject<'a> {
    Row { relation: Oid },
    Emitted { transactional: bool, prefix: &'a [u8] },
}

impl<'a> MessageSubject<'a> {
    /// Reads the start of a row change or an emitted message. No other message can be large.
    pub fn parse(start: &'a [u8]) -> Result<Self> {
        let cursor = &mut Cursor(start);
        match cursor.u8()? {
            b'I' | b'U' | b'D' => Ok(MessageSubject::Row { relation: cursor.u32()? }),
            b'M' => {
                let transactional = cursor.u8()? & 1 == 1;
                let _lsn = cursor.lsn()?;
                let prefix = cursor.0.split(|&byte| byte == 0).next().unwrap_or_default();
                Ok(MessageSubject::Emitted { transactional, prefix })
            }
            tag => Err(unexpected("a very large pgoutput message", tag)),
        }
    }
}

fn relation(cursor: &mut Cursor<'_>) -> Result<Relation> {
    Ok(Relation {
        oid: cursor.u32()?,
        schema: schema(cursor)?,
        name: cursor.string()?,
        identity_full: cursor.u8()? == b'f',
        attributes: (0..cursor.u16()?).map(|_| attribute(cursor)).collect::<Result<_>>()?,
    })
}

fn attribute(cursor: &mut Cursor<'_>) -> Result<Attribute> {
    Ok(Attribute {
        identity: cursor.u8()? & 1 == 1,
        name: cursor.string()?,
        type_oid: cursor.u32()?,
        type_modifier: cursor.u32()? as i32,
    })
}

fn schema(cursor: &mut Cursor<'_>) -> Result<String> {
    let name = cursor.string()?;
    Ok(if name.is_empty() { "pg_catalog".to_owned() } else { name })
}

fn new_row<'a>(cursor: &mut Cursor<'a>) -> Result<Tuple<'a>> {
    match cursor.u8()? {
        b'N' => Tuple::parse(cursor),
        tag => Err(unexpected("place of a new row", tag)),
    }
}

fn old_row<'a>(cursor: &mut Cursor<'a>) -> Result<Old<'a>> {
    match cursor.u8()? {
        tag @ (b'K' | b'O') => Ok(Old { tuple: Tuple::parse(cursor)?, whole: tag == b'O' }),
        tag => Err(unexpected("place of an old row", tag)),
    }
}
