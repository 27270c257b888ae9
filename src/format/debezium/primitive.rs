//! Integers and bytes in JSON.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

pub fn write_integer(number: impl Into<i128> + serde::Serialize, out: &mut Vec<u8>) {
    let _cannot_fail = serde_json::to_writer(out, &number);
}

pub fn write_base64(bytes: &[u8], out: &mut Vec<u8>) {
    out.push(b'"');
    let start = out.len();
    out.resize(start + bytes.len().div_ceil(3) * 4, 0);
    let _cannot_fail = STANDARD.encode_slice(bytes, &mut out[start..]);
    out.push(b'"');
}

pub fn from_hex(text: &[u8]) -> Option<Vec<u8>> {
    let digit = |byte: &u8| char::from(*byte).to_digit(16);
    let byte = |pair: &[u8]| Some((digit(pair.first()?)? << 4 | digit(pair.get(1)?)?) as u8);
    text.chunks(2).map(byte).collect()
}
