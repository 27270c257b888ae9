//! Whether this process may deliver: only while it holds the slot.
//!
//! The replication reader grants the lease when streaming starts, renews it with each status
//! update, and revokes it when the connection is lost. The lease also lapses when the server would
//! have timed out, so a frozen process does not wake up and deliver beside its successor.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::error::{Error, Kind, Result};

/// Holds the time at which the lease lapses, or `None` if it is not granted.
#[derive(Default)]
pub struct Lease(Mutex<Option<Instant>>);

impl Lease {
    /// A lease that never lapses, for a replay, which does not use the slot.
    pub fn unlimited() -> Self {
        let lease = Lease::default();
        lease.grant(None);
        lease
    }

    /// With no `term`, the lease lasts until it is revoked.
    pub fn grant(&self, term: Option<Duration>) {
        const TEN_YEARS: Duration = Duration::from_secs(3650 * 86_400);
        *self.0.lock() = Some(Instant::now() + term.unwrap_or(TEN_YEARS));
    }

    pub fn revoke(&self) {
        *self.0.lock() = None;
    }

    pub fn is_held(&self) -> bool {
        self.0.lock().is_some_and(|until| Instant::now() < until)
    }

    /// Fails unless the lease is held. Comes before each call to a sink.
    pub fn check(&self) -> Result<()> {
        if self.is_held() {
            return Ok(());
        }
        Err(Error::new(Kind::LinkLost, "the replication link may have been lost"))
    }
}
