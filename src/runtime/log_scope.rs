//! The route (a sink with its filters) that this thread works for, so each log line can name it.

use std::cell::RefCell;
use std::sync::Arc;

/// The log target for progress lines, each of which replaces the line before.
pub const LIVE: &str = "walstep::live";

thread_local! {
    static ROUTE: RefCell<Option<Arc<str>>> = const { RefCell::new(None) };
}

/// The log names the route until this guard is dropped. Holds the previous route, to restore it.
#[must_use]
pub struct LogScope(Option<Arc<str>>);

/// `route` is `None` for a stream's only route, which needs no name in the log.
pub fn enter(route: Option<Arc<str>>) -> LogScope {
    LogScope(ROUTE.replace(route))
}

pub fn current() -> Option<Arc<str>> {
    ROUTE.with_borrow(Clone::clone)
}

impl Drop for LogScope {
    fn drop(&mut self) {
        ROUTE.set(self.0.take());
    }
}
