//! The changes of a column's type that the copy follows in place.

use crate::protocol::pgoutput::Oid;

pub const TEXT: Oid = 25;
pub const VARCHAR: Oid = 1043;
pub const TIMESTAMP: Oid = 1114;
pub const TIMESTAMPTZ: Oid = 1184;

/// Whether a change of type that rewrites nothing also leaves the meaning of each value's text.
pub fn widens(from: Oid, to: Oid) -> bool {
    from == to || matches!((from, to), (TEXT | VARCHAR, TEXT | VARCHAR) | (TIMESTAMP, TIMESTAMPTZ))
}
