//! The text format of COPY: a row is one line, with tabs between its fields.

use super::tuple::Cell;

/// The fields of a line, still escaped.
pub fn fields(line: &[u8]) -> impl Iterator<Item = &[u8]> {
    line.strip_suffix(b"\n").unwrap_or(line).split(|&byte| byte == b'\t')
}

/// Converts a line that COPY TO wrote into pgoutput's TupleData, and appends that to `out`.
pub fn to_tuple(line: &[u8], column_count: u16, out: &mut Vec<u8>) {
    out.extend(column_count.to_be_bytes());
    for field in fields(line).take(column_count.into()) {
        let cell = if field == b"\\N" { Cell::Null } else { Cell::Text(field) };
        cell.write(out, unescape);
    }
}

/// Appends a field without its escapes. COPY TO never writes the octal or hexadecimal escapes that
/// COPY FROM reads, so they are not handled.
pub fn unescape(mut field: &[u8], out: &mut Vec<u8>) {
    while let Some(at) = field.iter().position(|&byte| byte == b'\\') {
        out.extend_from_slice(&field[..at]);
        out.extend(field.get(at + 1).map(|&escaped| match escaped {
            b'b' => 0x08,
            b'f' => 0x0c,
            b'n' => b'\n',
            b'r' => b'\r',
            b't' => b'\t',
            b'v' => 0x0b,
            other => other,
        }));
        field = field.get(at + 2..).unwrap_or_default();
    }
    out.extend_from_slice(field);
}

/// Appends a line for COPY FROM.
pub fn write_line<'a>(cells: impl Iterator<Item = Cell<'a>>, out: &mut Vec<u8>) {
    for (index, cell) in cells.enumerate() {
        if index > 0 {
            out.push(b'\t');
        }
        let Cell::Text(mut text) = cell else {
            out.extend(b"\\N");
            continue;
        };
        while let Some(at) = text.iter().position(|byte| b"\\\t\n\r".contains(byte)) {
            out.extend_from_slice(&text[..at]);
            out.extend(match text[at] {
                b'\t' => b"\\t",
                b'\n' => b"\\n",
                b'\r' => b"\\r",
                _ => b"\\\\",
            });
            text = &text[at + 1..];
        }
        out.extend_from_slice(text);
    }
    out.push(b'\n');
}
