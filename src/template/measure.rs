//! Measures values and lists, and counts the work on them against the [budget](super::budget).

use minijinja::Value;
use minijinja::value::ValueKind;

use super::budget::{ITEM_SIZE, Result, allow, build, failure, read};
use super::document::Document;
use super::unchanged::LazyRow;
use crate::format::decimal::Decimal;

/// Walking JSON or a number costs about this many times as much as scanning text.
const COST_OF_WALKING: usize = 8;

/// The limit on nesting, since walking and dropping a value recurse.
const DEEPEST: usize = 64;

/// Counts one scan of a whole value.
pub fn read_value(value: &Value) -> Result<()> {
    read(match value.as_str() {
        Some(text) => text.len(),
        None => size_of(value)? * COST_OF_WALKING,
    })
}

/// The size of a value with all that it holds. Fails if that exceeds the limits.
pub fn size_of(value: &Value) -> Result<usize> {
    let mut size = 0;
    add_size(value, 0, &mut size).map(|()| size)
}

fn add_size(value: &Value, depth: usize, size: &mut usize) -> Result<()> {
    if let Some(text) = value.as_str() {
        *size += text.len();
    } else if let Some(document) = value.downcast_object_ref::<Document>() {
        *size += document.size() + std::mem::size_of::<Document>();
    } else if let Some(decimal) = value.downcast_object_ref::<Decimal>() {
        *size += decimal.size();
    } else if let Some(row) = value.downcast_object_ref::<LazyRow>() {
        // Measuring must not fetch unchanged TOAST values. Each is counted when it is fetched.
        add_size(&row.sent, depth, size)?;
    } else if let Some(pairs) = value.as_object().and_then(|object| object.try_iter_pairs()) {
        if depth == DEEPEST {
            return Err(failure(format!("it nests values more than {DEEPEST} deep")));
        }
        for (key, item) in pairs {
            read(ITEM_SIZE)?;
            *size += ITEM_SIZE;
            add_size(&key, depth + 1, size)?;
            add_size(&item, depth + 1, size)?;
        }
    }
    allow(*size)
}

/// The items of a value, each counted as read when it is taken.
pub fn items(value: &Value) -> Result<impl Iterator<Item = Result<Value>>> {
    Ok(value.try_iter()?.map(|item| read(ITEM_SIZE).map(|()| item)))
}

/// Counts the cost of building a list of `value`'s items, before the list is built.
pub fn build_list_of(value: &Value) -> Result<()> {
    let mut count = 0;
    let mut size = 0;
    for item in items(value)? {
        count += 1;
        size += ITEM_SIZE + size_of(&item?)?;
        allow(size)?;
    }
    // A JSON `Document` builds its items on demand. Any other list's items are only shared.
    let is_document = value.downcast_object_ref::<Document>().is_some();
    build(if is_document { size } else { count * ITEM_SIZE })
}

pub fn collect(value: &Value) -> Result<Vec<Value>> {
    build_list_of(value)?;
    Ok(value.try_iter()?.collect())
}

pub fn is_list(value: &Value) -> bool {
    matches!(value.kind(), ValueKind::Seq | ValueKind::Iterable)
}
