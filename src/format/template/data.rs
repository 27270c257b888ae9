//! JSON into template values and back out, with every digit kept.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use minijinja::Value;
use minijinja::value::{DynObject, Object, ObjectRepr, ValueKind};
use serde_json::value::RawValue;

use crate::format::decimal::Decimal;

/// JSON that nests deeper stays text, which bounds our recursion.
const DEEPEST: usize = 48;

impl Object for Decimal {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn is_true(self: &Arc<Self>) -> bool {
        !self.is_zero()
    }

    fn custom_cmp(self: &Arc<Self>, other: &DynObject) -> Option<Ordering> {
        Some(self.compare(other.downcast_ref()?))
    }

    fn render(self: &Arc<Self>, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

pub fn from_json(json: &str, depth: usize) -> Value {
    let nested = |raw: &RawValue| from_json(raw.get(), depth + 1);
    let value = match json.as_bytes().first() {
        Some(b'{' | b'[') if depth > DEEPEST => None,
        Some(b'{') => serde_json::from_str::<BTreeMap<String, &RawValue>>(json)
            .map(|map| map.into_iter().map(|(key, raw)| (key, nested(raw))).collect())
            .ok(),
        Some(b'[') => serde_json::from_str::<Vec<&RawValue>>(json)
            .map(|list| list.into_iter().map(nested).collect())
            .ok(),
        Some(b'-' | b'0'..=b'9') => Decimal::parse(json).map(number),
        _ => serde_json::from_str(json).ok(),
    };
    value.unwrap_or_else(|| Value::from(json))
}

/// A whole number is one of minijinja's own, so that it can index and count.
pub fn number(decimal: Decimal) -> Value {
    match decimal.to_string().parse::<i128>() {
        Ok(whole) => i64::try_from(whole).map_or(Value::from(whole), Value::from),
        Err(_) => Value::from_object(decimal),
    }
}

/// A float, such as a literal in the template, counts as the shortest decimal that prints it.
pub fn as_decimal(value: &Value) -> Option<Decimal> {
    match value.downcast_object_ref::<Decimal>() {
        Some(decimal) => Some(decimal.clone()),
        None => value.is_number().then(|| Decimal::parse(&value.to_string()))?,
    }
}

/// For what only minijinja can do, such as division: decimals become floats.
pub fn approximate(value: &Value) -> Value {
    match (value.downcast_object_ref::<Decimal>(), value.kind(), value.try_iter()) {
        (Some(decimal), ..) => Value::from(decimal.to_string().parse().unwrap_or(f64::NAN)),
        (None, ValueKind::Seq | ValueKind::Iterable, Ok(items)) => {
            items.map(|item| approximate(&item)).collect()
        }
        _ => value.clone(),
    }
}

pub fn is_missing(value: &Value) -> bool {
    value.is_none() || value.is_undefined()
}

/// What `{{ value }}` prints: nothing for null, a string as it is, and JSON for the rest.
pub fn to_text(value: &Value) -> String {
    match value.as_str() {
        Some(text) => text.to_owned(),
        None if is_missing(value) => String::new(),
        None => to_json(value),
    }
}

pub fn to_json(value: &Value) -> String {
    let quoted = |text: String| serde_json::Value::String(text).to_string();
    let join = |each: &dyn Fn(Value) -> String| {
        value.try_iter().into_iter().flatten().map(each).collect::<Vec<_>>().join(",")
    };
    let member = |key: Value| {
        format!("{}:{}", quoted(to_text(&key)), to_json(&value.get_item(&key).unwrap_or_default()))
    };
    match value.kind() {
        ValueKind::Undefined | ValueKind::None => "null".to_owned(),
        ValueKind::Bool => value.is_true().to_string(),
        ValueKind::Map => format!("{{{}}}", join(&member)),
        ValueKind::Seq | ValueKind::Iterable => format!("[{}]", join(&|item| to_json(&item))),
        _ => {
            as_decimal(value).map_or_else(|| quoted(value.to_string()), |number| number.to_string())
        }
    }
}
