//! Turns the text that Postgres prints for an array into JSON.

/// Postgres's limit on the dimensions of an array.
const MOST_DIMENSIONS: usize = 6;

/// Writes the text of one element as JSON.
type WriteElement<'w> = &'w dyn Fn(&[u8], &mut Vec<u8>);

/// Gives `None`, with a part of the output written, if `text` is not an array. Bounds such as
/// `[0:1]=` are dropped, as `to_jsonb` drops them.
pub fn write(text: &[u8], delimiter: u8, out: &mut Vec<u8>, element: WriteElement) -> Option<()> {
    let bounds =
        if text.starts_with(b"[") { text.iter().position(|&byte| byte == b'=')? + 1 } else { 0 };
    write_list(&text[bounds..], delimiter, MOST_DIMENSIONS, out, element)?.is_empty().then_some(())
}

/// Reads `{…}`, and gives the text that follows it.
fn write_list<'a>(
    text: &'a [u8],
    delimiter: u8,
    depth: usize,
    out: &mut Vec<u8>,
    element: WriteElement,
) -> Option<&'a [u8]> {
    let mut rest = text.strip_prefix(b"{")?;
    out.push(b'[');
    let mut more = !rest.starts_with(b"}");
    while more {
        rest = match rest.first()? {
            b'{' => write_list(rest, delimiter, depth.checked_sub(1)?, out, element)?,
            b'"' => {
                let mut unquoted = Vec::new();
                let rest = unquote(&rest[1..], &mut unquoted)?;
                element(&unquoted, out);
                rest
            }
            _ => {
                let end = rest.iter().position(|&byte| byte == delimiter || byte == b'}')?;
                match &rest[..end] {
                    b"" => return None,
                    b"NULL" => out.extend_from_slice(b"null"),
                    bare => element(bare, out),
                }
                &rest[end..]
            }
        };
        more = rest.first() == Some(&delimiter);
        if more {
            out.push(b',');
            rest = &rest[1..];
        }
    }
    out.push(b']');
    rest.strip_prefix(b"}")
}

/// Reads from just after an opening quote through the closing quote, and gives what follows.
pub fn unquote<'a>(text: &'a [u8], word: &mut Vec<u8>) -> Option<&'a [u8]> {
    let mut bytes = text.iter();
    loop {
        match bytes.next()? {
            b'"' => return Some(bytes.as_slice()),
            b'\\' => word.push(*bytes.next()?),
            &byte => word.push(byte),
        }
    }
}
