//! walstep delivers a PostgreSQL database's committed transactions, in commit order.
//!
//! The product is the binary. This library exists for the tests and is not a public API.

pub mod sandbox;
