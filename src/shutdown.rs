//! The request to stop. The first signal lets the call in flight end; the second exits at once.

use std::sync::{Condvar, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use crate::error::{Error, Result};

static REQUESTED_AT: OnceLock<Instant> = OnceLock::new();
static SLEEPERS: (Mutex<()>, Condvar) = (Mutex::new(()), Condvar::new());

pub fn handle_signals() -> Result<()> {
    // A file size limit should fail the write, as a full disk does, and not kill the process.
    // SAFETY: ignoring a signal installs no handler.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
    ctrlc::set_handler(|| {
        if REQUESTED_AT.set(Instant::now()).is_err() {
            exit_now(0);
        }
        let _no_sleeper_is_between_check_and_wait = SLEEPERS.0.lock();
        SLEEPERS.1.notify_all();
    })
    .map_err(|error| Error::temporary(format!("cannot handle signals: {error}")))
}

pub fn requested() -> bool {
    REQUESTED_AT.get().is_some()
}

/// Whether the request has been waiting for longer than this.
pub fn overdue(patience: Duration) -> bool {
    REQUESTED_AT.get().is_some_and(|at| at.elapsed() > patience)
}

pub fn check() -> Result<()> {
    if requested() { Err(Error::stopped()) } else { Ok(()) }
}

/// Sleeps, unless or until a stop is requested.
pub fn sleep(span: Duration) -> Result<()> {
    let guard = SLEEPERS.0.lock().unwrap_or_else(PoisonError::into_inner);
    drop(SLEEPERS.1.wait_timeout_while(guard, span, |()| !requested()));
    check()
}

/// Exits without waiting for any thread or buffer. Always safe: nothing undelivered is ever
/// acknowledged.
pub fn exit_now(code: u8) -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(code.into()) }
}
