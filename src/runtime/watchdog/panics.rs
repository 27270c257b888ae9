//! A panic aborts the process, since other threads would wait for the dead thread for ever.
//!
//! The exception is a crate that panics when the system refuses it a descriptor or a thread. No
//! check beforehand could prevent that, as another thread may take the last descriptor in between.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::{io, process};

use crate::error::{Error, Result};

thread_local! {
    static CATCHING: Cell<bool> = const { Cell::new(false) };
}

pub(super) fn abort_on_panic() {
    let print = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        if !CATCHING.get() || shortage(panic.payload().downcast_ref()).is_none() {
            print(panic);
            process::abort();
        }
    }));
}

/// Turns a panic caused by a lack of file descriptors or threads into an error. `call` must share
/// no state that it could leave half changed.
pub fn catch_shortage<T>(call: impl FnOnce() -> T) -> Result<T> {
    CATCHING.set(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(call));
    CATCHING.set(false);
    outcome.map_err(|payload| {
        shortage(payload.downcast_ref()).unwrap_or_else(|| panic::resume_unwind(payload))
    })
}

/// Finds the system's error in a panic's text, where an `unwrap` has printed it with `Debug`.
fn shortage(message: Option<&String>) -> Option<Error> {
    let (_, rest) = message?.split_once("Os { code: ")?;
    let error = io::Error::from_raw_os_error(rest.split_once(',')?.0.parse().ok()?);
    Some(match error.kind() {
        io::ErrorKind::WouldBlock => Error::cannot_start("a thread", &error),
        _ => Error::temporary(error.to_string()),
    })
}
