//! The request to stop. The first signal lets the call in flight end; the second exits at once.
//!
//! A reload asks for the same stop, and a signal then turns the reload into a plain stop.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering};
use std::time::{Duration, Instant};

use nix::sys::signal::{SigHandler, Signal, signal};
use parking_lot::{Condvar, Mutex};

use crate::error::{Error, Kind, Result};

static SIGNALLED_AT: OnceLock<Instant> = OnceLock::new();
static RELOAD: OnceLock<Reload> = OnceLock::new();
static SLEEPERS: (Mutex<()>, Condvar) = (Mutex::new(()), Condvar::new());
/// The exit code after a second signal.
static EXIT_CODE: AtomicU8 = AtomicU8::new(0);
static IS_HELD: AtomicBool = AtomicBool::new(false);

struct Reload {
    /// When the reload asked for the stop, or a call has last made progress since.
    progressed_at: Mutex<Instant>,
    /// How much longer than after a signal a call may stall.
    longest_stall: Duration,
}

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
        if SIGNALLED_AT.set(Instant::now()).is_err() && !IS_HELD.load(Ordering::SeqCst) {
            exit_now(EXIT_CODE.load(Ordering::Relaxed));
        }
        wake_sleepers();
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

/// Asks for a stop that sits out each call until it has stalled for `longest_stall`, since a call that
/// is cut short is repeated.
pub fn request_reload(longest_stall: Duration) {
    RELOAD.get_or_init(|| Reload { progressed_at: Mutex::new(Instant::now()), longest_stall });
    wake_sleepers();
}

/// A receiver has taken more of a call, so a reload goes on waiting.
pub fn note_progress() {
    if let Some(reload) = RELOAD.get() {
        *reload.progressed_at.lock() = Instant::now();
    }
}

pub fn is_for_reload() -> bool {
    RELOAD.get().is_some() && SIGNALLED_AT.get().is_none()
}

/// Call before an `exec`, which would forget a signal that has been caught. From now on a signal ends
/// the process. Fails with `Stopped` if one has come already.
pub fn stop_catching_signals() -> Result<()> {
    for which in [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP] {
        // SAFETY: this installs no handler, and the earlier handler is never called.
        if matches!(unsafe { signal(which, SigHandler::SigDfl) }, Ok(SigHandler::SigIgn)) {
            ignore(which);
        }
    }
    // A caught signal reaches us by way of another thread.
    std::thread::sleep(Duration::from_millis(5));
    check_signal()
}

fn wake_sleepers() {
    let _no_sleeper_is_between_check_and_wait = SLEEPERS.0.lock();
    SLEEPERS.1.notify_all();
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
    SIGNALLED_AT.get().is_some() || RELOAD.get().is_some()
}

/// Whether a signal came more than `patience` ago, or a reload has waited in vain for that long.
pub fn overdue(patience: Duration) -> bool {
    SIGNALLED_AT.get().is_some_and(|at| at.elapsed() > patience)
        || RELOAD.get().is_some_and(|reload| {
            reload.progressed_at.lock().elapsed() > patience.saturating_add(reload.longest_stall)
        })
}

/// As [`check`], while a sink has a part of a transaction. A reload lets the sink have the rest, for
/// as long as it would wait for one call.
pub fn check_within_transaction() -> Result<()> {
    if overdue(Duration::ZERO) { Err(Error::stopped()) } else { check_signal() }
}

/// As [`check`], for a wait that a reload must sit out.
pub fn check_signal() -> Result<()> {
    if SIGNALLED_AT.get().is_some() { Err(Error::stopped()) } else { Ok(()) }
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
