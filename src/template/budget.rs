//! The bounds on what one run of a template may build and read, whatever the data.
//!
//! minijinja counts instructions, but one instruction can copy or scan any amount. So each such
//! step is counted here first, and is refused before it asks for the memory. The counts are in
//! bytes, never in time, so an event passes or fails alike on every machine.

use std::cell::Cell;
use std::fmt;

use minijinja::value::ValueKind;
use minijinja::{Error, ErrorKind, Value};

use super::document::Document;
use super::unchanged::LazyRow;
use crate::format::decimal::Decimal;

pub type Result<T> = std::result::Result<T, Error>;

/// How much larger than its event a template's output, or any one text or list in it, may be.
pub const HEADROOM: usize = 16 << 20;

/// The bytes that an item of a list takes, besides its own text.
pub const ITEM_SIZE: usize = 32;

/// How much one run may build and read in total, in multiples of the size limit for one value.
const BUILT_IN_ALL: usize = 4;
const READ_IN_ALL: usize = 32;

/// Walking JSON or a number costs about this many times as much as scanning text.
const COST_OF_WALKING: usize = 8;

/// The limit on nesting, since walking and dropping a value recurse.
const DEEPEST: usize = 64;

// Thread-local, since minijinja passes a filter no state of ours, and a run stays on one thread.
thread_local! {
    static LARGEST: Cell<usize> = const { Cell::new(0) };
    static LEFT_TO_EMIT: Cell<usize> = const { Cell::new(0) };
    static LEFT_TO_BUILD: Cell<usize> = const { Cell::new(0) };
    static LEFT_TO_READ: Cell<usize> = const { Cell::new(0) };
}

pub fn reset(event_size: usize) {
    let largest = event_size + HEADROOM;
    LARGEST.set(largest);
    LEFT_TO_EMIT.set(largest);
    LEFT_TO_BUILD.set(largest.saturating_mul(BUILT_IN_ALL));
    LEFT_TO_READ.set(largest.saturating_mul(READ_IN_ALL));
}

/// Raises the limits, since fetched TOAST values have made the event `size` bytes larger.
pub fn grow(size: usize) {
    let add =
        |left: &Cell<usize>, times| left.set(left.get().saturating_add(size.saturating_mul(times)));
    LARGEST.with(|left| add(left, 1));
    LEFT_TO_EMIT.with(|left| add(left, 1));
    LEFT_TO_BUILD.with(|left| add(left, BUILT_IN_ALL));
    LEFT_TO_READ.with(|left| add(left, READ_IN_ALL));
}

pub fn failure(cause: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.into())
}

pub fn too_large() -> Error {
    failure("it builds too much; the limit is 16 MiB beyond the event's own size")
}

/// Fails if `size` exceeds the limit for one value. Uses up none of the budget.
pub fn allow(size: usize) -> Result<()> {
    if size <= LARGEST.get() { Ok(()) } else { Err(too_large()) }
}

/// Counts a text or a list that is about to be built.
pub fn build(size: usize) -> Result<()> {
    allow(size)?;
    LEFT_TO_BUILD.set(LEFT_TO_BUILD.get().checked_sub(size).ok_or_else(too_large)?);
    Ok(())
}

/// Counts bytes that the template is about to print.
pub fn emit(size: usize) -> Result<()> {
    LEFT_TO_EMIT.set(LEFT_TO_EMIT.get().checked_sub(size).ok_or_else(too_large)?);
    Ok(())
}

/// Counts bytes that are about to be scanned.
pub fn read(size: usize) -> Result<()> {
    let left = LEFT_TO_READ.get().checked_sub(size);
    LEFT_TO_READ.set(left.ok_or_else(|| failure("it goes over its data too many times"))?);
    Ok(())
}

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

/// Builds a text whose size is not known beforehand.
pub fn text(write: impl FnOnce(&mut dyn fmt::Write) -> fmt::Result) -> Result<String> {
    struct Bounded(String);

    impl fmt::Write for Bounded {
        fn write_str(&mut self, piece: &str) -> fmt::Result {
            allow(self.0.len() + piece.len()).map_err(|_| fmt::Error)?;
            self.0.write_str(piece)
        }
    }

    let mut text = Bounded(String::new());
    write(&mut text).map_err(|_| too_large())?;
    build(text.0.len()).map(|()| text.0)
}
