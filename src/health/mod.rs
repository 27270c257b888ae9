//! Whether a stream is healthy, and telling others so.
//!
//! [`checks`] is the one list of what can be wrong. `status` and `doctor` go through it once. In a
//! running instance the [`monitor`] does so again and again, and all that it tells follows from
//! those findings.

pub mod check;
pub mod checks;
pub mod evidence;
mod findings;
pub mod monitor;
mod options;

pub use options::{Limits, Options};
