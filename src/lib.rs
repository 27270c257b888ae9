//! walstep delivers a PostgreSQL database's committed transactions, in commit order.
//!
//! The product is the binary. This library exists for the tests and is not a public API.
//! Each module uses only those listed after it.

pub mod cli;

pub mod demo;

pub mod config;

pub mod health;

pub mod replay;

pub mod pipeline;

pub mod route;

pub mod copy;

pub mod content;

pub mod sink;

pub mod template;

pub mod format;

pub mod source;

pub mod state;

pub mod model;

pub mod pg;

pub mod net;

pub mod protocol;

pub mod runtime;

pub mod error;
