//! The settings for watching a stream.

use crate::net::http::Endpoint;

pub struct Options {
    pub limits: Limits,
    pub ping: Option<Endpoint>,
}

/// Past one of these, the stream is unhealthy.
#[derive(Clone, Copy)]
pub struct Limits {
    pub max_lag: u64,
}
