//! What all modules share: bounds on waiting, retries, signals, clocks, memory and units.

pub mod ahead;
pub mod clock;
pub mod digest;
pub mod env;
pub mod log_scope;
pub mod memory;
pub mod retry;
pub mod secret;
pub mod shutdown;
pub mod together;
pub mod units;
pub mod unread;
pub mod wait;
pub mod watchdog;
