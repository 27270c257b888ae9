//! Ends the process when a call hangs in spite of its own timeout.
//!
//! The `postgres` crate, a slow HTTP write and a disk sync can each outlast their own timeouts, and
//! a blocked thread cannot be interrupted. So such a call holds a [`Watch`]; if it shows no
//! progress within its limit, the watchdog names it and exits 75, for cron to start afresh.
//!
//! Time is counted in the watchdog's own ticks. A watch therefore costs no clock reading, and a
//! suspended VM does not wake up to find every call overdue.

mod panics;

use std::cell::Cell;
use std::io;
use std::os::fd::AsFd;
use std::sync::{Arc, OnceLock, Weak};
use std::thread;
use std::time::{Duration, Instant};

use crossbeam_channel::Receiver;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use parking_lot::Mutex;

use super::{shutdown, units};
use crate::error::{Error, Kind, Result};
pub use panics::catch_shortage;

const TICK: Duration = Duration::from_millis(250);
const NEVER: Duration = Duration::MAX.saturating_sub(TICK);

/// Added to a watch's limit so that the call's own timeout, which can be retried, fires first.
pub const GRACE: Duration = Duration::from_secs(2);

/// The limit on one read, write or sync of a local file.
const DISK: Duration = Duration::from_secs(60);

/// A multiplier for the timeout of work that is slow by nature.
pub const LONG: u32 = 12;

struct WatchedCall {
    what: &'static str,
    limit: Duration,
    waited: Duration,
    fatal: bool,
}

type ExpiryHook = Box<dyn Fn(&Error) + Send + Sync>;

static CALLS: Mutex<Vec<Option<WatchedCall>>> = Mutex::new(Vec::new());
static EXPIRY_HOOK: OnceLock<ExpiryHook> = OnceLock::new();

thread_local! {
    /// This thread runs under [`abandon_after`], so its calls need no other limit.
    static ABANDONABLE: Cell<bool> = const { Cell::new(false) };
}

/// The watchdog times a call for as long as this guard lives. Holds the call's index in `CALLS`.
#[must_use]
pub struct Watch(usize);

/// Ends the process if `what` makes no progress for `limit`.
pub fn watch(what: &'static str, limit: Duration) -> Watch {
    let limit = if ABANDONABLE.get() { NEVER } else { limit };
    Watch::new(WatchedCall { what, limit, waited: Duration::ZERO, fatal: true })
}

pub fn watch_disk(what: &'static str) -> Watch {
    watch(what, DISK)
}

/// Warns once after `limit`, and never ends the process. For a wait that the user has caused.
pub fn warn_after(what: &'static str, limit: Duration) -> Watch {
    Watch::new(WatchedCall { what, limit, waited: Duration::ZERO, fatal: false })
}

impl Watch {
    fn new(call: WatchedCall) -> Self {
        let mut calls = CALLS.lock();
        let free = calls.iter().position(Option::is_none).unwrap_or_else(|| {
            calls.push(None);
            calls.len() - 1
        });
        calls[free] = Some(call);
        Watch(free)
    }

    pub fn progress(&self) {
        if let Some(call) = &mut CALLS.lock()[self.0] {
            call.waited = Duration::ZERO;
        }
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        CALLS.lock()[self.0] = None;
    }
}

pub fn start() -> Result<()> {
    panics::abort_on_panic();
    spawn("watchdog", || {
        loop {
            thread::sleep(TICK);
            let Some((error, fatal)) = tick() else { continue };
            if fatal {
                expire(error);
            }
            // Another thread logs the warning, since stderr may be the very pipe that is full.
            let _ = spawn("warning", move || log::warn!("{error}; waiting"));
        }
    })
}

/// Registers what to do with the error, besides logging it, before the watchdog exits.
pub fn on_expiry(hook: impl Fn(&Error) + Send + Sync + 'static) {
    let _ = EXPIRY_HOOK.set(Box::new(hook));
}

fn tick() -> Option<(Error, bool)> {
    let mut calls = CALLS.lock();
    calls.iter_mut().flatten().for_each(|call| call.waited += TICK);
    let late = calls.iter_mut().flatten().find(|call| call.waited > call.limit + TICK)?;
    let limit = std::mem::replace(&mut late.limit, NEVER);
    let cause = format!("{} made no progress for {}", late.what, units::duration(limit));
    Some((Error::temporary(cause), late.fatal))
}

fn expire(error: Error) -> ! {
    let error = error.fix("Exiting, so that the next start finds fresh connections");
    // The log or the disk may be what is stuck, so logging and the hook get one second.
    let line = format!("{error}\n");
    let finished = spawn_for_answer("last words", move || {
        log::error!("{error}");
        EXPIRY_HOOK.get().map(|hook| hook(&error))
    });
    match finished {
        Ok(finished) => drop(finished.recv_timeout(Duration::from_secs(1))),
        Err(_no_thread) => write_unless_stderr_is_full(&line),
    }
    shutdown::exit_now(Kind::GaveUp.exit_code())
}

/// Bypasses the log and the lock on stderr, which a stuck thread may hold.
fn write_unless_stderr_is_full(line: &str) {
    let stderr = io::stderr();
    if poll(&mut [PollFd::new(stderr.as_fd(), PollFlags::POLLOUT)], PollTimeout::ZERO) == Ok(1) {
        let _ = nix::unistd::write(&stderr, line.as_bytes());
    }
}

/// When each call was abandoned, and whether its thread still runs.
static ABANDONED: Mutex<Vec<(Instant, Weak<()>)>> = Mutex::new(Vec::new());

/// Fails if too many abandoned calls still run. Many routes may time out at once, so a call counts
/// only once it has outlived its timeout by [`GRACE`].
fn refuse_if_many_are_stuck() -> Result<()> {
    const MOST_STUCK: usize = 16;
    let mut abandoned = ABANDONED.lock();
    abandoned.retain(|(_, running)| running.strong_count() > 0);
    let stuck = abandoned.iter().filter(|(at, _)| at.elapsed() > GRACE).count();
    if stuck >= MOST_STUCK {
        let cause = format!("{stuck} earlier attempts are still waiting for an answer");
        return Err(Error::new(Kind::GaveUp, cause));
    }
    Ok(())
}

/// Bounds a call that has no timeout of its own and is harmless to leave behind, such as a name
/// lookup or a login, by running it on a thread that we can stop waiting for.
pub fn abandon_after<T: Send + 'static>(
    limit: Duration,
    call: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let started = Instant::now();
    abandon_once(|| if started.elapsed() < limit { Ok(()) } else { Err(timed_out(limit)) }, call)
}

/// As [`abandon_after`], but waits until `may_wait` fails.
pub fn abandon_once<T: Send + 'static>(
    may_wait: impl Fn() -> Result<()>,
    call: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    const BETWEEN_LOOKS: Duration = Duration::from_millis(20);
    refuse_if_many_are_stuck()?;
    let running = Arc::new(());
    let is_running = Arc::downgrade(&running);
    let answered = spawn_for_answer("abandonable", move || {
        ABANDONABLE.set(true);
        let _until_the_call_ends = running;
        call()
    })?;
    loop {
        if let Ok(answer) = answered.recv_timeout(BETWEEN_LOOKS) {
            return answer;
        }
        may_wait().inspect_err(|_| ABANDONED.lock().push((Instant::now(), is_running.clone())))?;
    }
}

pub fn timed_out(limit: Duration) -> Error {
    Error::temporary(format!("timed out after {}", units::duration(limit)))
}

pub fn spawn_for_answer<T: Send + 'static>(
    name: &str,
    call: impl FnOnce() -> T + Send + 'static,
) -> Result<Receiver<T>> {
    let (answer, answered) = crossbeam_channel::bounded(1);
    spawn(name, move || drop(answer.send(call()))).map(|()| answered)
}

/// Starts a thread that nobody joins, so the process may exit at any point in `body`.
pub fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> Result<()> {
    let spawned = thread::Builder::new().name(name.to_owned()).spawn(body);
    spawned.map(drop).map_err(|error| Error::cannot_start("a thread", &error))
}
