//! Template values as text and as JSON.
//!
//! In a template that makes JSON, all that is inserted is escaped for use inside a string. Only the
//! template's own text and the result of `tojson` are marked as safe, and so pass as they are.

use std::borrow::Cow;
use std::fmt::{self, Write};

use minijinja::value::ValueKind;
use minijinja::{AutoEscape, Output, State, Value};

use super::budget::{self, Result};
use super::measure;
use super::number::as_decimal;

pub const JSON_STRING: AutoEscape = AutoEscape::Custom("a JSON string");

pub fn is_missing(value: &Value) -> bool {
    value.is_none() || value.is_undefined()
}

/// What `{{ value }}` prints: nothing for null, a string as it is, and JSON for the rest.
pub fn to_text(value: &Value) -> Result<Cow<'_, str>> {
    match value.as_str() {
        Some(text) => Ok(text.into()),
        None if is_missing(value) => Ok("".into()),
        None => to_json(value).map(Cow::Owned),
    }
}

pub fn to_json(value: &Value) -> Result<String> {
    measure::size_of(value)?;
    budget::text(|out| write_json(value, out))
}

/// minijinja's formatter, through which all output goes.
pub fn emit(out: &mut Output<'_>, state: &State<'_, '_>, value: &Value) -> Result<()> {
    let mut text = to_text(value)?;
    if state.auto_escape() == JSON_STRING && !value.is_safe() {
        text = budget::text(|out| write_escaped(&text, out))?.into();
    }
    budget::emit(text.len())?;
    Ok(out.write_str(&text)?)
}

fn write_json(value: &Value, out: &mut dyn Write) -> fmt::Result {
    let pairs = || value.as_object().and_then(|it| it.try_iter_pairs()).into_iter().flatten();
    match value.kind() {
        ValueKind::Undefined | ValueKind::None => out.write_str("null"),
        ValueKind::Bool => write!(out, "{}", value.is_true()),
        ValueKind::Map => {
            out.write_char('{')?;
            for (place, (key, item)) in pairs().enumerate() {
                out.write_str(if place == 0 { "" } else { "," })?;
                write_string(&to_text(&key).map_err(|_| fmt::Error)?, out)?;
                out.write_char(':')?;
                write_json(&item, out)?;
            }
            out.write_char('}')
        }
        ValueKind::Seq | ValueKind::Iterable => {
            out.write_char('[')?;
            for (place, (_, item)) in pairs().enumerate() {
                out.write_str(if place == 0 { "" } else { "," })?;
                write_json(&item, out)?;
            }
            out.write_char(']')
        }
        _ if value.is_integer() => write!(out, "{value}"),
        _ => match (value.as_str(), as_decimal(value)) {
            (Some(text), _) => write_string(text, out),
            (None, Some(number)) => write!(out, "{number}"),
            (None, None) => write_string(&value.to_string(), out),
        },
    }
}

fn write_string(text: &str, out: &mut dyn Write) -> fmt::Result {
    out.write_char('"')?;
    write_escaped(text, out)?;
    out.write_char('"')
}

fn write_escaped(text: &str, out: &mut dyn Write) -> fmt::Result {
    let mut written = 0;
    let special = |letter: char| letter.is_control() || matches!(letter, '"' | '\\');
    for (at, letter) in text.char_indices().filter(|(_, letter)| special(*letter)) {
        out.write_str(&text[written..at])?;
        written = at + letter.len_utf8();
        match letter {
            '"' | '\\' | '\n' | '\r' | '\t' => write!(out, "{}", letter.escape_default())?,
            _ => write!(out, "\\u{:04x}", u32::from(letter))?,
        }
    }
    out.write_str(&text[written..])
}
