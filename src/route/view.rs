//! The part of a route that other threads may look at while it works.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::clock;
use crate::error::{Error, Result};
use crate::log_scope::{self, Scope};
use crate::sink::kinds::SinkKind;
use crate::state::position::{Position, PositionFile};

pub struct View {
    pub name: Arc<str>,
    /// The stream has other routes, so logs and errors must name this one.
    pub one_of_several: bool,
    pub kind: &'static SinkKind,
    /// Where it delivers to, for logs.
    pub destination: String,
    pub position: PositionFile,
    pub counts: Counts,
}

/// Since the start of the process.
#[derive(Default)]
pub struct Counts {
    pub transactions: Counter,
    pub events: Counter,
    pub failures: Counter,
}

#[derive(Default)]
pub struct Counter(AtomicU64);

impl Counter {
    pub fn add(&self, amount: u64) {
        self.0.fetch_add(amount, Ordering::Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

impl View {
    pub fn log_scope(&self) -> Scope {
        log_scope::enter(self.one_of_several.then(|| self.name.clone()))
    }

    pub fn name_in(&self, error: Error) -> Error {
        if self.one_of_several { error.context(format!("route {}", self.name)) } else { error }
    }

    /// Moves the position record. `accepted` says that the destination has just taken something.
    pub fn record(&self, accepted: bool, change: impl FnOnce(&mut Position)) -> Result<()> {
        self.position.update(|position| {
            change(position);
            if accepted {
                position.tally.last_delivery_at = Some(clock::now());
                position.tally.rejections_in_a_row = 0;
            }
        })
    }
}
