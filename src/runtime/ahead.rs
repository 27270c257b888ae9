//! Lets a thread work one item ahead of its caller, so that two servers are busy at once, and so
//! that one of them never waits in mid-statement for the other.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, bounded};

use super::{log_scope, shutdown};
use crate::error::{Error, Result};

const TICK: Duration = Duration::from_millis(100);

/// The producer's end.
pub struct Outlet<'a, T> {
    items: Sender<Result<T>>,
    is_abandoned: &'a AtomicBool,
}

/// The consumer's end.
pub struct Inlet<T>(Receiver<Result<T>>);

/// Returns when both have ended. The producer's error reaches the consumer in place of an item.
pub fn run<T: Send, R>(
    produce: impl FnOnce(&Outlet<'_, T>) -> Result<()> + Send,
    consume: impl FnOnce(&Inlet<T>) -> Result<R>,
) -> Result<R> {
    let (items, received) = bounded(0);
    let is_abandoned = &AtomicBool::new(false);
    let route = log_scope::current();
    thread::scope(|scope| {
        let producer = move || {
            let _scope = log_scope::enter(route);
            let outlet = Outlet { items, is_abandoned };
            if let Err(error) = produce(&outlet) {
                drop(outlet.items.send(Err(error)));
            }
        };
        let spawned = thread::Builder::new().name("ahead".into()).spawn_scoped(scope, producer);
        spawned.map_err(|error| Error::cannot_start("a thread", &error))?;
        let outcome = consume(&Inlet(received));
        is_abandoned.store(true, SeqCst);
        outcome
    })
}

impl<T> Outlet<'_, T> {
    /// Waits until the consumer takes the item.
    pub fn send(&self, item: T) -> Result<()> {
        self.items.send(Ok(item)).map_err(|_| Error::stopped())
    }

    /// Fails once the consumer has ended, or the process is to end.
    pub fn check(&self) -> Result<()> {
        if self.is_abandoned.load(SeqCst) { Err(Error::stopped()) } else { shutdown::check() }
    }
}

impl<T> Inlet<T> {
    /// Gives `None` after the last item. Calls `waiting` at each tick, and fails if that does.
    pub fn next(&self, mut waiting: impl FnMut() -> Result<()>) -> Result<Option<T>> {
        loop {
            match self.0.recv_timeout(TICK) {
                Ok(item) => return item.map(Some),
                Err(RecvTimeoutError::Disconnected) => return Ok(None),
                Err(RecvTimeoutError::Timeout) => waiting()?,
            }
        }
    }
}
