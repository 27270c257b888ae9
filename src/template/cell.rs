//! A column's value as a template sees it.

use minijinja::Value;

use super::{document, number};
use crate::format::value;
use crate::model::table::ValueType;

/// A value from the text that Postgres prints for it.
pub fn of_text(format: &ValueType, text: &[u8]) -> Value {
    let as_text = || Value::from(&*String::from_utf8_lossy(text));
    match format {
        ValueType::Text => as_text(),
        ValueType::Number => {
            str::from_utf8(text).ok().and_then(number::parse).unwrap_or_else(as_text)
        }
        _ => {
            let mut json = Vec::new();
            value::write(format, text, &mut json);
            String::from_utf8(json).map_or_else(|_| as_text(), document::parse)
        }
    }
}
