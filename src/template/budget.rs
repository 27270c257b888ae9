//! The bounds on what one run of a template may build and read, whatever the data.
//!
//! minijinja counts instructions, but one instruction can copy or scan any amount. So each such
//! step is counted here first, and is refused before it asks for the memory. The counts are in
//! bytes, never in time, so an event passes or fails alike on every machine.

use std::cell::Cell;
use std::fmt;

use minijinja::{Error, ErrorKind};

pub type Result<T> = std::result::Result<T, Error>;

/// How much larger than its event a template's output, or any one text or list in it, may be.
pub const HEADROOM: usize = 16 << 20;

/// The bytes that an item of a list takes, besides its own text.
pub const ITEM_SIZE: usize = 32;

/// How much one run may build and read in total, in multiples of the size limit for one value.
const BUILT_IN_ALL: usize = 4;
const READ_IN_ALL: usize = 32;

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
