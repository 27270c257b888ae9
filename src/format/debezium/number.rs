//! Floats as Java prints them, and `numeric` and `money` in each of Debezium's three modes.

use std::str::FromStr;

use num_bigint::{BigInt, Sign};

use super::primitive::{write_base64, write_integer};
use crate::format::value::write_string;

/// Debezium's `decimal.handling.mode`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Decimals {
    #[default]
    Precise,
    String,
    Double,
}

impl FromStr for Decimals {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.to_lowercase().as_str() {
            "precise" => Ok(Decimals::Precise),
            "string" => Ok(Decimals::String),
            "double" => Ok(Decimals::Double),
            _ => Err("expected precise, string or double"),
        }
    }
}

pub fn write_float(number: f64, out: &mut Vec<u8>) {
    if number.is_nan() {
        return write_string(b"NaN", out);
    }
    if number.is_infinite() {
        return write_string(if number > 0.0 { b"Infinity" } else { b"-Infinity" }, out);
    }
    let is_plain = number == 0.0 || (1e-3..1e7).contains(&number.abs());
    let mut text = if is_plain { number.to_string() } else { format!("{number:E}") };
    if !text.contains('.') {
        text.insert_str(text.find('E').unwrap_or(text.len()), ".0");
    }
    out.extend_from_slice(text.as_bytes());
}

/// The scale of a `numeric`: the low eleven bits of `modifier - 4`, as a signed number.
pub fn scale(modifier: i32) -> Option<i32> {
    (modifier >= 4).then(|| (((modifier - 4) & 0x7ff) ^ 0x400) - 0x400)
}

pub fn write_decimal(
    text: &str,
    scale: Option<i32>,
    decimals: Decimals,
    out: &mut Vec<u8>,
) -> Option<()> {
    match (decimals, text) {
        (Decimals::Double, _) => write_float(text.parse().ok()?, out),
        (Decimals::String, "NaN") => write_string(b"NAN", out),
        (Decimals::String, "Infinity") => write_string(b"POSITIVE_INFINITY", out),
        (Decimals::String, "-Infinity") => write_string(b"NEGATIVE_INFINITY", out),
        (Decimals::String, _) => write_string(text.as_bytes(), out),
        (Decimals::Precise, "NaN" | "Infinity" | "-Infinity") => out.extend_from_slice(b"null"),
        (Decimals::Precise, _) => write_precise(text, scale, out)?,
    }
    Some(())
}

/// Writes the unscaled integer as base64 of its big-endian two's complement. If the column declares
/// no scale, writes an object that also has the value's own scale.
fn write_precise(text: &str, scale: Option<i32>, out: &mut Vec<u8>) -> Option<()> {
    let negative = text.starts_with('-');
    let unsigned = &text[usize::from(negative)..];
    let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
    let fraction = fraction.trim_end_matches('0');
    let places = scale.unwrap_or(i32::try_from(fraction.len()).ok()?);
    // A negative scale leaves off the whole part's last digits, which are zeros.
    let count = whole.len().saturating_add_signed(places as isize);
    let mut digits = whole.bytes().chain(fraction.bytes()).chain(std::iter::repeat(b'0'));
    let kept: Vec<u8> = digits.by_ref().take(count).map(|digit| digit.wrapping_sub(b'0')).collect();
    let sign = if negative { Sign::Minus } else { Sign::Plus };
    let bytes = BigInt::from_radix_be(sign, &kept, 10)?.to_signed_bytes_be();
    digits.take(whole.len() + fraction.len()).all(|digit| digit == b'0').then_some(())?;
    if scale.is_some() {
        write_base64(&bytes, out);
    } else {
        out.extend_from_slice(br#"{"scale":"#);
        write_integer(places, out);
        out.extend_from_slice(br#","value":"#);
        write_base64(&bytes, out);
        out.push(b'}');
    }
    Some(())
}
