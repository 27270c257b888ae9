//! How far behind a healthy stream may be.

use std::time::Duration;

/// Past one of these, the stream is unhealthy.
#[derive(Clone, Copy)]
pub struct Limits {
    pub max_lag: u64,
    pub max_delay: Option<Duration>,
}
