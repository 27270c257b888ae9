//! Where events go.
//!
//! A sink makes one attempt and classifies its failure. The route does the filtering, the retries,
//! the positions and the dead letters. A new sink is a file here and a row in [`kinds::KINDS`].

mod contract;
pub mod file;
pub mod file_id;
pub mod handler;
pub mod kinds;
pub mod ntfy;
pub mod options;
mod redis;
pub mod stdout;
mod webhook;

pub use contract::{Inspect, Request, Sink, SinkPosition, Stream, Subject, Unit};
