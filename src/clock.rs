//! Wall-clock times, as microseconds since the Unix epoch. Deadlines use `Instant` instead.

use std::fmt::Display;
use std::time::Duration;

use jiff::Timestamp;

pub fn now() -> i64 {
    Timestamp::now().as_microsecond()
}

pub fn since(time: i64) -> Duration {
    Duration::from_micros(now().saturating_sub(time).try_into().unwrap_or(0))
}

/// Prints as RFC 3339, in UTC. The format's precision chooses the digits of the fraction.
pub fn display(time: i64) -> impl Display {
    Timestamp::from_microsecond(time).unwrap_or(Timestamp::UNIX_EPOCH)
}
