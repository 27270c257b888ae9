//! The request to stop. The first signal lets the call in flight end; the second exits at once.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering};
use std::time::{Duration, Instant};

use nix::sys::signal::{SigHandler, Signal, signal};
use parking_lot::{Condvar, Mutex};

use crate::error::{Error, Kind, Result};

static REQUESTED_AT: OnceLock<Instant> = OnceLock::new();
static SLEEPERS: (Mutex<()>, Condvar) = (Mutex::new(()), Condvar::new());
/// The exit code after a second signal.
static EXIT_CODE: AtomicU8 = AtomicU8::new(0);
static IS_HELD: AtomicBool = AtomicBool::new(false);

/// While this guard lives, a second signal does no more than the first.
#[must_use]
pub struct Held;

pub fn hold_signals() -> Held {
    IS_HELD.store(true, Ordering::SeqCst);
    Held
}

impl Drop for Held {
    fn drop(&mut self) {
        IS_HELD.store(false, Ordering::SeqCst);
    }
}

pub fn handle_signals() -> Result<()> {
    // A file size limit should fail the write, as a full disk does, and not kill the process.
    ignore(Signal::SIGXFSZ);
    let under_nohup = ignore(Signal::SIGHUP);
    ctrlc::set_handler(|| {
        if REQUESTED_AT.set(Instant::now()).is_err() && !IS_HELD.load(Ordering::SeqCst) {
            exit_now(EXIT_CODE.load(Ordering::Relaxed));
        }
        let _no_sleeper_is_between_check_and_wait = SLEEPERS.0.lock();
        SLEEPERS.1.notify_all();
    })
    .map_err(|error| match error {
        ctrlc::Error::System(error) => Error::cannot_start("a thread for signals", &error),
        error => Error::temporary(format!("cannot handle signals: {error}")),
    })?;
    if under_nohup {
        ignore(Signal::SIGHUP);
    }
    Ok(())
}

/// Gives whether the signal was ignored already.
fn ignore(which: Signal) -> bool {
    // SAFETY: ignoring a signal installs no handler, and the earlier handler is never called.
    matches!(unsafe { signal(which, SigHandler::SigIgn) }, Ok(SigHandler::SigIgn))
}

/// Runs a command whose exit 0 says that its work is done. A signal makes the command exit 75.
pub fn must_finish<T>(command: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
    EXIT_CODE.store(Kind::GaveUp.exit_code(), Ordering::Relaxed);
    work().map_err(|error| match error.kind() {
        Kind::Stopped if requested() => unfinished(command),
        _ => error,
    })
}

pub fn unfinished(command: &str) -> Error {
    let cause = format!("`walstep {command}` was stopped before it had finished");
    Error::new(Kind::GaveUp, cause).fix("Run it again")
}

pub fn requested() -> bool {
    REQUESTED_AT.get().is_some()
}

/// Whether a stop was requested more than `patience` ago.
pub fn overdue(patience: Duration) -> bool {
    REQUESTED_AT.get().is_some_and(|at| at.elapsed() > patience)
}

pub fn check() -> Result<()> {
    if requested() { Err(Error::stopped()) } else { Ok(()) }
}

/// Sleeps for `span`. Fails with `Stopped` as soon as a stop is requested.
pub fn sleep(span: Duration) -> Result<()> {
    SLEEPERS.1.wait_while_for(&mut SLEEPERS.0.lock(), |()| !requested(), span);
    check()
}

/// Exits without waiting for any thread or buffer. Always safe: nothing undelivered is ever
/// acknowledged.
pub fn exit_now(code: u8) -> ! {
    // SAFETY: `_exit` has no preconditions. `nix` has no wrapper for it.
    unsafe { nix::libc::_exit(code.into()) }
}
