//! Reads the text that Postgres prints for an array.

#[derive(Debug, PartialEq, Eq)]
pub enum Token<'a> {
    Open,
    Close,
    Delimiter,
    Null,
    Element(&'a [u8]),
}

/// Postgres's own limit.
const MOST_DIMENSIONS: usize = 6;

type Emit<'e> = &'e mut dyn FnMut(Token<'_>);

/// Emits the tokens in order, or gives `None` part way if this is no array. Bounds such as
/// `[0:1]=` are dropped, as `to_jsonb` drops them.
pub fn parse(text: &[u8], delimiter: u8, emit: Emit<'_>) -> Option<()> {
    let bounds =
        if text.starts_with(b"[") { text.iter().position(|&byte| byte == b'=')? + 1 } else { 0 };
    list(&text[bounds..], delimiter, MOST_DIMENSIONS, emit)?.is_empty().then_some(())
}

/// Each of these gives the text that follows what it read.
fn list<'a>(text: &'a [u8], delimiter: u8, depth: usize, emit: Emit<'_>) -> Option<&'a [u8]> {
    let mut rest = text.strip_prefix(b"{")?;
    emit(Token::Open);
    let mut more = !rest.starts_with(b"}");
    while more {
        rest = match rest.first()? {
            b'{' => list(rest, delimiter, depth.checked_sub(1)?, emit)?,
            b'"' => quoted(&rest[1..], emit)?,
            _ => bare(rest, delimiter, emit)?,
        };
        more = rest.first() == Some(&delimiter);
        if more {
            emit(Token::Delimiter);
            rest = &rest[1..];
        }
    }
    emit(Token::Close);
    rest.strip_prefix(b"}")
}

fn quoted<'a>(text: &'a [u8], emit: Emit<'_>) -> Option<&'a [u8]> {
    let mut element = Vec::new();
    let rest = unquote(text, &mut element)?;
    emit(Token::Element(&element));
    Some(rest)
}

/// Reads from just after an opening quote through the closing one.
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

fn bare<'a>(text: &'a [u8], delimiter: u8, emit: Emit<'_>) -> Option<&'a [u8]> {
    let (element, rest) = text.split_at(text.iter().position(|&b| b == delimiter || b == b'}')?);
    emit(match element {
        b"" => return None,
        b"NULL" => Token::Null,
        _ => Token::Element(element),
    });
    Some(rest)
}
