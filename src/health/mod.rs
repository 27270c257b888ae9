//! Whether a stream is healthy, and telling others so.

pub mod monitor;

use crate::net::http::Endpoint;

pub struct Options {
    pub ping: Option<Endpoint>,
    pub max_lag: u64,
}
