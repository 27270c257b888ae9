//! From the slot to the routes.
//!
//! ```text
//! Postgres ──pgoutput──▶ reader ──bounded(0)──▶ worker ──▶ route ──▶ sink
//!     ▲                  │    ▲                   │   └──▶ route ──▶ sink
//!     └─────── ACK ──────┘    └────── reply ──────┘
//! ```
//!
//! The calling thread runs a [`session`], which connects and reads until its goal is met.

pub mod batch;
pub mod connection;
pub mod hangs;
pub mod liveness;
mod outcome;
pub mod progress;
mod reader;
pub mod recheck;
pub mod reread;
mod routes;
mod session;
mod shared;
mod turns;
mod work;
mod worker;

pub use crate::route::config::StreamOptions;
pub use crate::route::opening::Goal;
pub use session::Pipeline;
pub use shared::Shared;
