//! Turns a value's text into what Debezium gives for its type, under its default settings.
//!
//! The text is what Postgres prints under `sql/pg/pin_settings.sql`. A type that Debezium does not
//! know, and text that does not look as its type should, are written as strings.

use postgres::types::Type;

use super::number::{self, Decimals, scale, write_decimal};
use super::primitive::{from_hex, write_base64};
use super::{extension, time, unchanged};
use crate::format::array;
use crate::format::value::{self as native, write_string};
use crate::model::Cell;
use crate::model::table::{BaseType, Column, ValueType};

pub fn write(column: &Column, cell: Cell<'_>, decimals: Decimals, out: &mut Vec<u8>) {
    match cell {
        Cell::Null => out.extend_from_slice(b"null"),
        Cell::Text(json) if column.is_from_a_file() => native::write(&ValueType::Json, json, out),
        Cell::Text(text) => write_text(&column.format, &column.base, text, decimals, out),
        Cell::Unchanged => unchanged::write(column, decimals, out),
    }
}

fn write_text(
    format: &ValueType,
    base: &BaseType,
    text: &[u8],
    decimals: Decimals,
    out: &mut Vec<u8>,
) {
    let start = out.len();
    let written = match format {
        ValueType::Array { element, delimiter } => {
            array::write(text, *delimiter, out, &|text, out| {
                write_text(element, base, text, decimals, out)
            })
        }
        _ => write_scalar(base, text, decimals, out),
    };
    if written.is_none() {
        out.truncate(start);
        write_string(text, out);
    }
}

/// Gives `None` for a value that must be written as a string.
fn write_scalar(base: &BaseType, text: &[u8], decimals: Decimals, out: &mut Vec<u8>) -> Option<()> {
    let utf8 = || str::from_utf8(text).ok();
    let modifier = base.modifier;
    match Type::from_oid(base.oid) {
        Some(Type::BOOL) => native::write(&ValueType::Boolean, text, out),
        Some(Type::INT2 | Type::INT4 | Type::INT8 | Type::OID) => {
            native::write(&ValueType::Number, text, out);
        }
        Some(Type::FLOAT4 | Type::FLOAT8) => number::write_float(utf8()?.parse().ok()?, out),
        Some(Type::NUMERIC) => write_decimal(utf8()?, scale(modifier), decimals, out)?,
        // Money prints as `-$1,234.50`.
        Some(Type::MONEY) => {
            write_decimal(&utf8()?.replace(['$', ','], ""), Some(2), decimals, out)?
        }
        Some(Type::DATE) => time::write_date(utf8()?, out)?,
        Some(Type::TIME) => time::write_time(utf8()?, modifier, out)?,
        Some(Type::TIMETZ) => time::write_zoned_time(utf8()?, out)?,
        Some(Type::TIMESTAMP) => time::write_timestamp(utf8()?, modifier, out)?,
        Some(Type::TIMESTAMPTZ) => time::write_zoned_timestamp(utf8()?, modifier, out)?,
        Some(Type::INTERVAL) => time::write_interval(utf8()?, out)?,
        Some(Type::BYTEA) => write_base64(&from_hex(text.strip_prefix(br"\x")?)?, out),
        Some(Type::BIT | Type::VARBIT) => write_bits(text, modifier, out),
        Some(Type::POINT) => write_point(utf8()?, out)?,
        Some(_) => return None,
        None => extension::write(&base.name, text, out)?,
    }
    Some(())
}

/// `bit(1)` is a boolean. Any other bit string is a little-endian number without high zero bytes.
fn write_bits(text: &[u8], length: i32, out: &mut Vec<u8>) {
    if length == 1 {
        return out.extend_from_slice(if text == b"1" { b"true" } else { b"false" });
    }
    let first_one = text.iter().position(|&bit| bit == b'1').unwrap_or(text.len());
    let byte_of = |bits: &[u8]| bits.iter().fold(0, |byte, bit| byte << 1 | bit & 1);
    let bytes: Vec<u8> = text[first_one..].rchunks(8).map(byte_of).collect();
    write_base64(&bytes, out);
}

fn write_point(text: &str, out: &mut Vec<u8>) -> Option<()> {
    const LITTLE_ENDIAN_POINT: [u8; 5] = [1, 1, 0, 0, 0];
    let (x, y) = text.strip_prefix('(')?.strip_suffix(')')?.split_once(',')?;
    let x: f64 = x.parse().ok()?;
    let y: f64 = y.parse().ok()?;
    out.extend_from_slice(br#"{"x":"#);
    number::write_float(x, out);
    out.extend_from_slice(br#","y":"#);
    number::write_float(y, out);
    out.extend_from_slice(br#","wkb":"#);
    write_base64(&[&LITTLE_ENDIAN_POINT[..], &x.to_le_bytes(), &y.to_le_bytes()].concat(), out);
    out.extend_from_slice(br#","srid":null}"#);
    Some(())
}
