//! Runs two calls at the same time, so that their round trips overlap.

use std::{panic, thread};

use super::log_scope;
use crate::error::{Error, Result};

/// Returns when both calls have ended, so each must bound its own waits. `second` gets a thread.
pub fn run<A, B: Send>(
    first: impl FnOnce() -> A,
    second: impl FnOnce() -> B + Send,
) -> Result<(A, B)> {
    let route = log_scope::current();
    thread::scope(|scope| {
        let spawned = thread::Builder::new().name("together".into()).spawn_scoped(scope, || {
            let _scope = log_scope::enter(route);
            second()
        });
        let second = spawned.map_err(|error| Error::cannot_start("a thread", &error))?;
        Ok((first(), second.join().unwrap_or_else(|cause| panic::resume_unwind(cause))))
    })
}
