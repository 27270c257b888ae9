//! Finds out whether a stream is healthy, and reports that.
//!
//! [`checks`] is the one list of what can be wrong. `status` and `doctor` run the checks once. A
//! running instance's [`monitor`] repeats them, and its pings, alerts and metrics use the findings.

pub mod alert;
pub mod check;
pub mod checks;
mod delay;
pub mod evidence;
mod findings;
pub mod inspector;
pub mod listen;
mod metrics;
pub mod monitor;
pub mod owner;
