//! Numbers as template values, with every digit kept.

use std::cmp::Ordering;
use std::fmt;
use std::sync::Arc;

use minijinja::Value;
use minijinja::value::{DynObject, Object, ObjectRepr};

use crate::format::decimal::Decimal;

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

pub fn parse(text: &str) -> Option<Value> {
    text.parse::<i64>().ok().map(Value::from).or_else(|| Decimal::parse(text).map(from_decimal))
}

/// A whole number becomes a native minijinja integer, so that it can index and count. A quotient
/// such as `2.0` becomes a native float, which holds and prints it exactly.
pub fn from_decimal(decimal: Decimal) -> Value {
    let text = decimal.to_string();
    if let Ok(whole) = text.parse::<i128>() {
        return i64::try_from(whole).map_or(Value::from(whole), Value::from);
    }
    match text.strip_suffix(".0").and_then(|whole| whole.parse::<i32>().ok()) {
        Some(whole) => Value::from(f64::from(whole)),
        None => Value::from_object(decimal),
    }
}

/// A float, such as the result of `| float`, counts as the shortest decimal that prints it.
pub fn as_decimal(value: &Value) -> Option<Decimal> {
    match value.downcast_object_ref::<Decimal>() {
        Some(decimal) => Some(decimal.clone()),
        None => value.is_number().then(|| Decimal::parse(&value.to_string()))?,
    }
}

pub fn is_number(value: &Value) -> bool {
    value.is_number() || value.downcast_object_ref::<Decimal>().is_some()
}

/// Turns a decimal into a float, for an operation that only minijinja has, such as a root.
pub fn approximate(value: &Value) -> Value {
    match value.downcast_object_ref::<Decimal>() {
        Some(decimal) => Value::from(decimal.to_string().parse().unwrap_or(f64::NAN)),
        None => value.clone(),
    }
}
